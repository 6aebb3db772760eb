//! The node service.

mod device;
mod fabrics;
mod filesystem;
mod mounts;
mod nfs;
mod paths;
mod pillar;
mod publish;
mod stage;
mod tools;
mod vdo;

use std::{io, sync::Arc};

use k8s_openapi::api::core::v1::Node;
use kube::{Api, ResourceExt};
use tokio::sync::Notify;
use tonic::{Request, Response, Status};
use varve_crds::{NFSExport, pillar::volume::Phase};
use varve_proto::admin::Client;

use self::{nfs::Sharing, stage::Staging};
use crate::{
    REGION_KEY, Reply, VDO_KEY, WORKER_KEY, ZONE_KEY, from_kubernetes,
    handle::identity_of,
    host_nqn,
    v1::{
        self,
        node_service_capability::{Rpc, rpc::Type},
    },
};
use varve_proto::turns::Turns;

/// One of the NQNs under which a worker connects to clusters' volumes.
struct Worker {
    name: String,
    host_nqn: String,
    client: Client,
    /// For a change to a volume's paths. None is held while an NFS server is waited for.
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
    identity_of(volume_id).map_or_else(|_| volume_id.into(), |volume| volume.to_string())
}

/// What stages the volumes.
#[derive(Clone)]
enum Stager {
    Clusters(Arc<Worker>, Option<Arc<Sharing>>),
    PillarAgents(Arc<pillar::Stager>),
}

impl Stager {
    async fn stage(self, request: v1::NodeStageVolumeRequest) -> Result<v1::NodeStageVolumeResponse, Status> {
        let staging = Staging::parse(&request)?;
        match (self, staging.access.is_exported) {
            (Self::Clusters(worker, sharing), false) => worker.stage(&request, &staging, sharing.as_deref()).await,
            (Self::Clusters(_, Some(sharing)), true) => sharing.stage(&staging).await,
            (Self::PillarAgents(stager), false) => stager.stage(&request.volume_id, &staging).await,
            (_, true) => Err(Status::failed_precondition("this plugin has no shared filesystems")),
        }
        .map(|()| v1::NodeStageVolumeResponse {})
    }

    async fn unstage(self, request: v1::NodeUnstageVolumeRequest) -> Result<v1::NodeUnstageVolumeResponse, Status> {
        let volume = stage::unmount(&request).await?;
        let (host_nqn, _turn) = match &self {
            Self::Clusters(worker, _) => (&worker.host_nqn, Some(worker.turns.take(&volume.to_string()).await?)),
            Self::PillarAgents(stager) => (&stager.host_nqn, None),
        };
        if let Self::Clusters(_, Some(sharing)) = &self {
            sharing.leave(volume).await;
        }
        stage::disconnect(volume, |host| host == host_nqn).await?;
        self.note(&request.volume_id, Phase::ControllerPublished).await;
        Ok(v1::NodeUnstageVolumeResponse {})
    }

    async fn note(&self, volume_id: &str, phase: Phase) {
        if let Self::PillarAgents(stager) = self {
            stager.note(volume_id, phase, None).await;
        }
    }
}

pub(crate) struct Plugin {
    name: String,
    stager: Stager,
    turns: Turns,
    nodes: Api<Node>,
}

impl Plugin {
    pub(crate) fn for_clusters(
        client: Client,
        kubernetes: kube::Client,
        name: String,
        exports: Option<Api<NFSExport>>,
    ) -> Result<Self, Status> {
        let (turns, staged) = Default::default();
        let worker = Arc::new(Worker { host_nqn: host_nqn(&name)?, name: name.clone(), client, turns, staged });
        tokio::spawn(worker.clone().tend_paths());
        let sharing = exports.map(|exports| Sharing::start(worker.clone(), exports));
        Ok(Self {
            name,
            stager: Stager::Clusters(worker, sharing),
            turns: Turns::default(),
            nodes: Api::all(kubernetes),
        })
    }

    pub(crate) fn for_pillar_agents(kubernetes: kube::Client, name: String) -> Result<Self, Status> {
        let stager = pillar::Stager { host_nqn: host_nqn(&name)?, states: Api::all(kubernetes.clone()) };
        Ok(Self {
            name,
            stager: Stager::PillarAgents(stager.into()),
            turns: Turns::default(),
            nodes: Api::all(kubernetes),
        })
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
        let node_id = self.name.clone();
        if matches!(self.stager, Stager::PillarAgents(_)) {
            return Ok(Response::new(v1::NodeGetInfoResponse { node_id, accessible_topology: None }));
        }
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
        let request = request.into_inner();
        self.turns.run("stage", turn_of(&request.volume_id), self.stager.clone().stage(request)).await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<v1::NodeUnstageVolumeRequest>,
    ) -> Reply<v1::NodeUnstageVolumeResponse> {
        let request = request.into_inner();
        self.turns.run("unstage", turn_of(&request.volume_id), self.stager.clone().unstage(request)).await
    }

    async fn node_publish_volume(
        &self,
        request: Request<v1::NodePublishVolumeRequest>,
    ) -> Reply<v1::NodePublishVolumeResponse> {
        let request = request.into_inner();
        let id = request.volume_id.clone();
        let response = self.turns.run("publish", turn_of(&id), blocking(|| publish::publish(request))).await?;
        self.stager.note(&id, Phase::NodePublished).await;
        Ok(response)
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<v1::NodeUnpublishVolumeRequest>,
    ) -> Reply<v1::NodeUnpublishVolumeResponse> {
        let request = request.into_inner();
        let id = request.volume_id.clone();
        let response = self.turns.run("unpublish", turn_of(&id), blocking(|| publish::unpublish(request))).await?;
        self.stager.note(&id, Phase::NodeStaged).await;
        Ok(response)
    }

    async fn node_expand_volume(
        &self,
        request: Request<v1::NodeExpandVolumeRequest>,
    ) -> Reply<v1::NodeExpandVolumeResponse> {
        let request = request.into_inner();
        self.turns.run("expand", turn_of(&request.volume_id), publish::expand(request)).await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<v1::NodeGetVolumeStatsRequest>,
    ) -> Reply<v1::NodeGetVolumeStatsResponse> {
        // A shared filesystem without a server does not answer, and each call would keep a thread.
        let request = request.into_inner();
        let turn = self.turns.take(&format!("{} at {}", request.volume_id, request.volume_path)).await?;
        blocking(|| {
            let _turn = turn;
            publish::stats(request)
        })
        .await
        .map(Response::new)
    }
}
