//! The controller service for volumes in the LVM and ZFS pools of pillar agents.
//!
//! Each step is recorded in the volume's PillarVolumeState before it is taken. Every write there is a compare-and-swap,
//! and an agent refuses calls from an earlier generation, so a controller that was replaced can do no harm.

mod attach;
pub mod export;
mod handle;
mod layers;
mod provision;
mod resolve;
mod service;

use std::{net::SocketAddr, path::PathBuf};

use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tonic::Status;
use varve_crds::{
    PillarAgent, PillarVolumeState,
    pillar::volume::{ExportSpec, PillarVolumeStateStatus},
};
use varve_proto::{
    dial::{Credentials, explain},
    pools,
};

pub(crate) use self::{handle::Handle, service::Plugin};
use crate::{
    fencing::{self, status},
    from_kubernetes,
};

struct Controller {
    kubernetes: kube::Client,
    states: Api<PillarVolumeState>,
    /// It is read at each call, so a certificate can be renewed.
    tls_dir: PathBuf,
}

/// One agent, for the calls about one volume.
struct Agent {
    client: pools::Client,
    address: SocketAddr,
}

/// What went wrong on the way must not look like the agent's own answer.
fn from_agent(status: Status) -> Status {
    match std::error::Error::source(&status) {
        Some(_) => Status::unavailable(format!("cannot reach the agent: {}", explain(&status))),
        None => status,
    }
}

impl Agent {
    fn export_spec(&self, state: &PillarVolumeState) -> ExportSpec {
        let nvme = state.spec.resolved.as_ref().map(|it| it.protocol.nvme()).unwrap_or_default();
        let (bind_address, in_capsule_data_size) = (self.address.ip().to_string(), nvme.tuning.in_capsule_data_size);
        status(state).export_spec.unwrap_or(ExportSpec {
            bind_address,
            port: nvme.port,
            acl_enabled: nvme.acl,
            in_capsule_data_size,
        })
    }

    /// Brings the export to what the record says.
    async fn export(&mut self, state: &PillarVolumeState) -> Result<(), Status> {
        let export = export::request(state, &self.export_spec(state));
        self.client.set_export(export).await.map(drop).map_err(from_agent)
    }
}

impl Controller {
    async fn named<K>(&self, name: &str) -> Result<K, Status>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug,
    {
        let found = Api::<K>::all(self.kubernetes.clone()).get_opt(name).await.map_err(from_kubernetes)?;
        found.ok_or_else(|| Status::failed_precondition(format!("there is no {} {name:.253}", K::kind(&()))))
    }

    async fn agent(&self, name: &str) -> Result<Agent, Status> {
        let address = self.named::<PillarAgent>(name).await?.status.and_then(|it| it.resolved_address?.parse().ok());
        let address =
            address.ok_or_else(|| Status::unavailable(format!("the PillarAgent {name} has no address yet")))?;
        let client = Credentials::load(&self.tls_dir).and_then(|credentials| pools::client(credentials, address));
        Ok(Agent { client: client.map_err(|error| Status::unavailable(error.to_string()))?, address })
    }

    async fn update(
        &self,
        state: PillarVolumeState,
        next: PillarVolumeStateStatus,
    ) -> Result<PillarVolumeState, Status> {
        fencing::update(&self.states, state, next).await
    }
}
