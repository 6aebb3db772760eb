//! The service that the other cluster of a pair calls.

use std::sync::Arc;

use tonic::{Request, Response, Status};
use varve_pki::Identity;
use varve_proto::v1::{self, partner_service_server::PartnerService};
use varve_types::ClusterId;

use super::{caller, denied};
use crate::{
    decide::{clusters, replication::pairs},
    model::Partner,
    protect::{Protector, answers},
};

pub(crate) struct PartnerApi(pub(crate) Arc<Protector>);

impl PartnerApi {
    fn admit<T>(&self, request: &Request<T>) -> Result<(ClusterId, String), Status> {
        let (cluster, pair) = match caller(request)? {
            Identity::Partner { cluster, pair } => (cluster, pair),
            other => return Err(denied(&other, "a partner's")),
        };
        let current = self.0.plane.current();
        let cluster = clusters::find(&current.state, &cluster)?;
        match pairs::find(cluster, &pair)?.partner {
            Partner::Remote(_) => Ok((cluster.spec.id, pair)),
            Partner::Local(_) => {
                Err(Status::permission_denied(format!("pair {pair} is with a cluster of this control plane")))
            }
        }
    }
}

#[tonic::async_trait]
impl PartnerService for PartnerApi {
    async fn greet(&self, request: Request<v1::GreetRequest>) -> Result<Response<v1::CheckPairResponse>, Status> {
        let (cluster, pair) = self.admit(&request)?;
        answers::greet(&self.0, cluster, &pair, request.into_inner()).await.map(Response::new)
    }

    async fn receive(&self, request: Request<v1::ReceiveRequest>) -> Result<Response<v1::ReceiveResponse>, Status> {
        let (cluster, pair) = self.admit(&request)?;
        answers::receive(&self.0, cluster, &pair, request.into_inner()).await.map(Response::new)
    }

    async fn act(&self, request: Request<v1::ActRequest>) -> Result<Response<v1::ActResponse>, Status> {
        let (cluster, pair) = self.admit(&request)?;
        answers::act(&self.0, cluster, &pair, request.into_inner()).await.map(Response::new)
    }
}
