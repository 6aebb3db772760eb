//! The controller, group controller and snapshot metadata services.
//!
//! Each step is recorded in the volume's VolumeState before it is taken. Every write there is a compare-and-swap, and
//! the control plane refuses calls from an earlier generation, so a controller that was replaced can do no harm.

mod abandoned;
mod attach;
mod exports;
mod inspect;
mod metadata;
mod placement;
mod provision;
mod records;
mod reverts;
mod snapshots;
mod source;

use std::sync::Arc;

use futures_util::{StreamExt, future::ready};
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, reflector, watcher},
};
use tonic::{Request, Response, Status};
use varve_crds::{NFSExport, StorageNode};
use varve_proto::admin::Client;

use self::records::Records;
use crate::{
    Reply, unless_gone,
    v1::{
        self,
        controller_service_capability::{Rpc, rpc::Type},
        group_controller_service_capability as group_capability,
    },
};
use varve_proto::turns::Turns;

struct Controller {
    client: Client,
    kubernetes: kube::Client,
    records: Records,
    /// `None` unless shared filesystems are switched on.
    exports: Option<Api<NFSExport>>,
    storage_nodes: reflector::Store<StorageNode>,
}

impl Controller {
    /// The name of a storage node of the cluster on that worker, or else nothing.
    fn storage_node_on(&self, worker: &str, cluster_name: &str) -> String {
        let is_it = |node: &StorageNode| node.spec.worker_node == worker && node.spec.cluster_ref == cluster_name;
        self.storage_nodes.state_filter(is_it).iter().map(|node| node.name_any()).min().unwrap_or_default()
    }
}

fn present<T>(field: Option<T>) -> Result<T, Status> {
    field.ok_or_else(|| Status::internal("the control plane's answer is incomplete"))
}

pub(crate) struct Plugin {
    controller: Arc<Controller>,
    turns: Turns,
}

impl Plugin {
    pub(crate) fn start(
        client: Client,
        kubernetes: kube::Client,
        namespace: &str,
        exports: Option<Api<NFSExport>>,
    ) -> Self {
        let (storage_nodes, writer) = reflector::store();
        let events = watcher(Api::namespaced(kubernetes.clone(), namespace), watcher::Config::default());
        tokio::spawn(events.default_backoff().reflect(writer).for_each(|event| {
            if let Err(error) = event {
                tracing::warn!("cannot watch the storage nodes: {error}");
            }
            ready(())
        }));
        let records = Records::new(kubernetes.clone());
        let controller = Arc::new(Controller { client, kubernetes, records, exports, storage_nodes });
        tokio::spawn(controller.clone().sweep_for_ever());
        tokio::spawn(controller.clone().revert_for_ever());
        Self { controller, turns: Turns::default() }
    }
}

#[tonic::async_trait]
impl v1::controller_server::Controller for Plugin {
    async fn controller_get_capabilities(
        &self,
        _: Request<v1::ControllerGetCapabilitiesRequest>,
    ) -> Reply<v1::ControllerGetCapabilitiesResponse> {
        let kinds = [
            Type::CreateDeleteVolume,
            Type::PublishUnpublishVolume,
            Type::ListVolumes,
            Type::ListVolumesPublishedNodes,
            Type::GetCapacity,
            Type::ExpandVolume,
            Type::CreateDeleteSnapshot,
            Type::ListSnapshots,
            Type::CloneVolume,
            Type::GetVolume,
            Type::VolumeCondition,
            Type::PublishReadonly,
            Type::ModifyVolume,
        ];
        let capabilities = kinds.map(|kind| v1::ControllerServiceCapability { rpc: Some(Rpc { r#type: kind.into() }) });
        Ok(Response::new(v1::ControllerGetCapabilitiesResponse { capabilities: capabilities.into() }))
    }

    async fn create_volume(&self, request: Request<v1::CreateVolumeRequest>) -> Reply<v1::CreateVolumeResponse> {
        in_turn!(self.create(request.name))
    }

    async fn delete_volume(&self, request: Request<v1::DeleteVolumeRequest>) -> Reply<v1::DeleteVolumeResponse> {
        in_turn!(self.delete(request.volume_id))
    }

    async fn controller_expand_volume(
        &self,
        request: Request<v1::ControllerExpandVolumeRequest>,
    ) -> Reply<v1::ControllerExpandVolumeResponse> {
        in_turn!(self.expand(request.volume_id))
    }

    async fn controller_modify_volume(
        &self,
        request: Request<v1::ControllerModifyVolumeRequest>,
    ) -> Reply<v1::ControllerModifyVolumeResponse> {
        in_turn!(self.modify(request.volume_id))
    }

    async fn controller_publish_volume(
        &self,
        request: Request<v1::ControllerPublishVolumeRequest>,
    ) -> Reply<v1::ControllerPublishVolumeResponse> {
        in_turn!(self.attach(request.volume_id))
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<v1::ControllerUnpublishVolumeRequest>,
    ) -> Reply<v1::ControllerUnpublishVolumeResponse> {
        in_turn!(self.detach(request.volume_id))
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<v1::ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<v1::ValidateVolumeCapabilitiesResponse> {
        self.controller.validate(request.into_inner()).await.map(Response::new)
    }

    async fn controller_get_volume(
        &self,
        request: Request<v1::ControllerGetVolumeRequest>,
    ) -> Reply<v1::ControllerGetVolumeResponse> {
        self.controller.get(request.into_inner()).await.map(Response::new)
    }

    async fn list_volumes(&self, request: Request<v1::ListVolumesRequest>) -> Reply<v1::ListVolumesResponse> {
        self.controller.list(request.into_inner()).await.map(Response::new)
    }

    async fn get_capacity(&self, request: Request<v1::GetCapacityRequest>) -> Reply<v1::GetCapacityResponse> {
        self.controller.capacity(request.into_inner()).await.map(Response::new)
    }

    async fn create_snapshot(&self, request: Request<v1::CreateSnapshotRequest>) -> Reply<v1::CreateSnapshotResponse> {
        self.controller.take_snapshot(request.into_inner()).await.map(Response::new)
    }

    async fn delete_snapshot(&self, request: Request<v1::DeleteSnapshotRequest>) -> Reply<v1::DeleteSnapshotResponse> {
        self.controller.drop_snapshot(request.into_inner()).await.map(Response::new)
    }

    async fn list_snapshots(&self, request: Request<v1::ListSnapshotsRequest>) -> Reply<v1::ListSnapshotsResponse> {
        self.controller.snapshots(request.into_inner()).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl v1::group_controller_server::GroupController for Plugin {
    async fn group_controller_get_capabilities(
        &self,
        _: Request<v1::GroupControllerGetCapabilitiesRequest>,
    ) -> Reply<v1::GroupControllerGetCapabilitiesResponse> {
        let rpc =
            group_capability::Rpc { r#type: group_capability::rpc::Type::CreateDeleteGetVolumeGroupSnapshot.into() };
        let capabilities = vec![v1::GroupControllerServiceCapability { rpc: Some(rpc) }];
        Ok(Response::new(v1::GroupControllerGetCapabilitiesResponse { capabilities }))
    }

    async fn create_volume_group_snapshot(
        &self,
        request: Request<v1::CreateVolumeGroupSnapshotRequest>,
    ) -> Reply<v1::VolumeGroupSnapshotResponse> {
        self.controller.take_group(request.into_inner()).await.map(Response::new)
    }

    async fn get_volume_group_snapshot(
        &self,
        request: Request<v1::VolumeGroupSnapshotRequest>,
    ) -> Reply<v1::VolumeGroupSnapshotResponse> {
        self.controller.group(request.into_inner()).await.map(Response::new)
    }

    async fn delete_volume_group_snapshot(
        &self,
        request: Request<v1::VolumeGroupSnapshotRequest>,
    ) -> Reply<v1::DeleteVolumeGroupSnapshotResponse> {
        self.controller.drop_group(request.into_inner()).await.map(Response::new)
    }
}
