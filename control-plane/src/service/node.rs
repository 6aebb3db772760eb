//! The service that storage nodes call.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use tracing::info;
use varve_proto::{
    NodeHello, device_ids_from_wire, id_from_wire,
    v1::{self, follow_request::Message, node_service_server::NodeService},
};
use varve_types::{Activation, ClusterId, Epoch, NodeId, SurveyPage, VolumeId};

use super::{authorize_node, epoch_queue::EpochQueue, session::Session};
use crate::{
    decide::{
        Refusal, clusters,
        epochs::{self, Call},
        members,
    },
    model::Node,
    plane::{Plane, Reach},
};

const HELLO_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct NodeApi {
    plane: Arc<Plane>,
    epochs: Arc<EpochQueue>,
}

impl NodeApi {
    pub(crate) fn new(plane: Arc<Plane>) -> Self {
        Self { plane, epochs: Arc::default() }
    }

    fn member<T>(&self, request: &Request<T>) -> Result<(ClusterId, NodeId), Status> {
        let (cluster, name) = authorize_node(request)?;
        let current = self.plane.current();
        let cluster = clusters::find(&current.state, &cluster)?;
        let node = cluster.node_named(&name).ok_or(Refusal::NotFound { kind: "node", name })?;
        Ok((cluster.spec.id, node.id))
    }
}

#[tonic::async_trait]
impl NodeService for NodeApi {
    type FollowStream = ReceiverStream<Result<v1::DesiredState, Status>>;

    async fn follow(
        &self,
        request: Request<Streaming<v1::FollowRequest>>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let (cluster, name) = authorize_node(&request)?;
        let cluster = clusters::find(&self.plane.current().state, &cluster)?.spec.id;
        let mut requests = request.into_inner();
        let first = timeout(HELLO_DEADLINE, requests.message()).await.unwrap_or(Ok(None))?;
        let Some(Message::Hello(hello)) = first.and_then(|request| request.message) else {
            return Err(Status::invalid_argument("a session begins with a hello"));
        };
        let version = format!("{:.64}", varve_proto::names::one_line(&hello.version));
        let NodeHello { failure_domain, peer_address, nvme_address, reactors } = hello.try_into()?;
        // It follows from the name, so that a node which runs keeps it through a recovery from older records.
        let id = NodeId(uuid::Uuid::new_v5(&cluster.0, name.as_bytes()));
        let node = Node { id, name, failure_domain, peer_address, nvme_address, number: 0, reactors };
        let joining = node.clone();
        let id = self.plane.change(cluster, move |cluster| members::join(cluster, joining.clone())).await?;
        let number = self.plane.read(cluster, |cluster| cluster.nodes[&id].number);
        let session = Session::begin(Arc::clone(&self.plane), cluster, Node { id, number, ..node }, version)?;
        Ok(Response::new(session.spawn(requests)))
    }

    async fn grant_epoch(
        &self,
        request: Request<v1::GrantEpochRequest>,
    ) -> Result<Response<v1::GrantEpochResponse>, Status> {
        let (cluster, node) = self.member(&request)?;
        let volume = id_from_wire("a volume id", &request.get_ref().volume, VolumeId::from_bytes)?;
        if request.get_ref().avoid.len() > varve_proto::limits::MAX_DEVICES {
            return Err(Status::invalid_argument("it avoids more devices than a cluster can have"));
        }
        let avoid = device_ids_from_wire(&request.get_ref().avoid)?;
        // The first node back after a power cut would otherwise get a journal that cannot lose a member.
        self.plane.settle(cluster, |cluster| epochs::is_grant_due(cluster, volume)).await;
        let grant = self.epochs.call(&self.plane, cluster, node, Call::Grant { volume, avoid }).await?;
        Ok(Response::new(grant.expect("the answer to a grant").into()))
    }

    async fn activate_epoch(
        &self,
        request: Request<v1::ActivateEpochRequest>,
    ) -> Result<Response<v1::ActivateEpochResponse>, Status> {
        let (cluster, node) = self.member(&request)?;
        let activation = Activation::try_from(request.into_inner())?;
        self.epochs.call(&self.plane, cluster, node, Call::Activate(activation)).await?;
        info!(volume = %activation.volume, epoch = %activation.epoch, "epoch activated");
        Ok(Response::new(v1::ActivateEpochResponse {}))
    }

    async fn tell_survey(&self, request: Request<v1::SurveyPage>) -> Result<Response<v1::TellSurveyResponse>, Status> {
        let (cluster, node) = self.member(&request)?;
        let page = SurveyPage::try_from(request.into_inner())?;
        let is_taken = self.plane.update(|current| {
            let cluster = current.state.cluster_mut(cluster);
            let is_its_own = cluster.devices.get(&page.device).is_some_and(|device| device.node == node);
            (Reach::Waiters, is_its_own && cluster.memo.survey.as_mut().is_some_and(|survey| survey.take(page)))
        });
        let refusal = || Status::failed_precondition("that is not the page of a survey that comes next from this node");
        is_taken.then(|| Response::new(v1::TellSurveyResponse {})).ok_or_else(refusal)
    }

    async fn close_epoch(
        &self,
        request: Request<v1::CloseEpochRequest>,
    ) -> Result<Response<v1::CloseEpochResponse>, Status> {
        let (cluster, node) = self.member(&request)?;
        let v1::CloseEpochRequest { volume, epoch, root } = request.into_inner();
        let volume = id_from_wire("a volume id", &volume, VolumeId::from_bytes)?;
        self.plane.change(cluster, move |cluster| epochs::close(cluster, node, volume, Epoch(epoch), &root)).await?;
        info!(%volume, epoch, "epoch closed");
        Ok(Response::new(v1::CloseEpochResponse {}))
    }
}
