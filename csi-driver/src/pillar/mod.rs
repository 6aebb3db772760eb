//! The controller service for volumes in the LVM and ZFS pools of pillar agents.
//!
//! Each step is recorded in the volume's PillarVolumeState before it is taken. Every write there is a compare-and-swap,
//! and an agent refuses calls from an earlier generation, so a controller that was replaced can do no harm.

mod attach;
mod handle;
mod layers;
mod provision;
mod resolve;
mod service;

use std::{net::SocketAddr, path::PathBuf};

use kube::{Api, Resource, ResourceExt, api::PostParams};
use serde::de::DeserializeOwned;
use tonic::Status;
use varve_crds::{
    PillarAgent, PillarVolumeState,
    names::fingerprint,
    pillar::volume::{ExportSpec, PillarVolumeStateStatus},
};
use varve_proto::{
    dial::{Credentials, explain},
    pools,
};

pub(crate) use self::{handle::Handle, service::Plugin};
use crate::from_kubernetes;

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

fn status(state: &PillarVolumeState) -> PillarVolumeStateStatus {
    state.status.clone().unwrap_or_default()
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
    async fn export(&mut self, handle: &Handle, state: &PillarVolumeState) -> Result<(), Status> {
        let (spec, status) = (self.export_spec(state), status(state));
        let export = pools::Export {
            volume: Some(handle.name.clone()),
            generation: status.publication_generation,
            identity: fingerprint(&state.spec.volume_id).to_string(),
            address: spec.address().map(|address| address.to_string()).unwrap_or_default(),
            open: !spec.acl_enabled,
            hosts: status.granted(),
            capsule_bytes: spec.in_capsule_data_size,
        };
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

    /// Writes the status, unless the record has changed since it was read.
    async fn update(
        &self,
        state: PillarVolumeState,
        mut next: PillarVolumeStateStatus,
    ) -> Result<PillarVolumeState, Status> {
        let before = status(&state);
        if (&before.published_nodes, before.deleting) != (&next.published_nodes, next.deleting) {
            next.publication_generation = next.publication_generation.saturating_add(1);
        }
        if next == before {
            return Ok(state);
        }
        let state = PillarVolumeState { status: Some(next), ..state };
        self.states.replace_status(&state.name_any(), &PostParams::default(), &state).await.map_err(from_kubernetes)
    }
}
