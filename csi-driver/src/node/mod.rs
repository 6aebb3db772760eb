//! The node service.

mod device;
mod fabrics;
mod filesystem;
mod mounts;
mod paths;
mod publish;
mod stage;
mod vdo;

use std::{io, sync::Arc};

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use tokio::sync::Notify;
use tonic::{Request, Response, Status};
use varve_proto::admin::Client;

use crate::{
    Handle, REGION_KEY, Reply, VDO_KEY, WORKER_KEY, ZONE_KEY, from_kubernetes, host_nqn,
    turns::Turns,
    v1::{
        self,
        node_service_capability::{Rpc, rpc::Type},
    },
};

struct Worker {
    name: String,
    host_nqn: String,
    client: Client,
    turns: Turns,
    /// Has the paths of all volumes looked at.
    staged: Notify,
}

fn failed(action: impl std::fmt::Display) -> impl FnOnce(io::Error) -> Status {
    move |error| Status::internal(format!("cannot {action}: {error}"))
}

/// For system calls that may wait for a volume.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("it does not panic, and is never cancelled")
}

/// Turns are by the volume's own id, which is all that the kernel knows of it.
fn turn_of(volume_id: &str) -> String {
    Handle::parse(volume_id).map_or_else(|_| volume_id.into(), |handle| handle.volume.to_string())
}

pub(crate) struct Plugin {
    worker: Arc<Worker>,
    nodes: Api<Node>,
}

impl Plugin {
    pub(crate) fn start(client: Client, kubernetes: kube::Client, name: String) -> Result<Self, Status> {
        let (turns, staged) = Default::default();
        let worker = Arc::new(Worker { host_nqn: host_nqn(&name)?, name, client, turns, staged });
        tokio::spawn(worker.clone().tend_paths());
        Ok(Self { worker, nodes: Api::all(kubernetes) })
    }
}

#[tonic::async_trait]
impl v1::node_server::Node for Plugin {
    async fn node_get_capabilities(
        &self,
        _: Request<v1::NodeGetCapabilitiesRequest>,
    ) -> Reply<v1::NodeGetCapabilitiesResponse> {
        let kinds = [Type::StageUnstageVolume, Type::GetVolumeStats, Type::ExpandVolume, Type::VolumeCondition];
        let capabilities = kinds.map(|kind| v1::NodeServiceCapability { rpc: Some(Rpc { r#type: kind.into() }) });
        Ok(Response::new(v1::NodeGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }

    async fn node_get_info(&self, _: Request<v1::NodeGetInfoRequest>) -> Reply<v1::NodeGetInfoResponse> {
        let node_id = self.worker.name.clone();
        let mut labels = self.nodes.get_metadata(&node_id).await.map_err(from_kubernetes)?.labels().clone();
        labels.retain(|key, _| [ZONE_KEY, REGION_KEY].contains(&key.as_str()));
        // The kubelet makes a label of it, whose value has at most 63 characters.
        let own =
            (WORKER_KEY.to_owned(), node_id[..node_id.floor_char_boundary(63)].trim_end_matches(['.', '-']).into());
        let vdo = blocking(vdo::is_available).await.then(|| (VDO_KEY.into(), "true".into()));
        let segments = labels.into_iter().chain([own]).chain(vdo).collect();
        Ok(Response::new(v1::NodeGetInfoResponse { node_id, accessible_topology: Some(v1::Topology { segments }) }))
    }

    async fn node_stage_volume(
        &self,
        request: Request<v1::NodeStageVolumeRequest>,
    ) -> Reply<v1::NodeStageVolumeResponse> {
        let (worker, request) = (self.worker.clone(), request.into_inner());
        self.worker.turns.run("stage", turn_of(&request.volume_id), async move { worker.stage(request).await }).await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<v1::NodeUnstageVolumeRequest>,
    ) -> Reply<v1::NodeUnstageVolumeResponse> {
        let (worker, request) = (self.worker.clone(), request.into_inner());
        self.worker
            .turns
            .run("unstage", turn_of(&request.volume_id), async move { worker.unstage(request).await })
            .await
    }

    async fn node_publish_volume(
        &self,
        request: Request<v1::NodePublishVolumeRequest>,
    ) -> Reply<v1::NodePublishVolumeResponse> {
        let request = request.into_inner();
        self.worker.turns.run("publish", turn_of(&request.volume_id), blocking(|| publish::publish(request))).await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<v1::NodeUnpublishVolumeRequest>,
    ) -> Reply<v1::NodeUnpublishVolumeResponse> {
        let request = request.into_inner();
        self.worker.turns.run("unpublish", turn_of(&request.volume_id), blocking(|| publish::unpublish(request))).await
    }

    async fn node_expand_volume(
        &self,
        request: Request<v1::NodeExpandVolumeRequest>,
    ) -> Reply<v1::NodeExpandVolumeResponse> {
        let request = request.into_inner();
        self.worker.turns.run("expand", turn_of(&request.volume_id), publish::expand(request)).await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<v1::NodeGetVolumeStatsRequest>,
    ) -> Reply<v1::NodeGetVolumeStatsResponse> {
        blocking(|| publish::stats(request.into_inner())).await.map(Response::new)
    }
}
