//! The calls of the controller service.

use std::{path::PathBuf, sync::Arc};

use kube::Api;
use tonic::{Request, Response, Status};
use varve_crds::PillarStore;
use varve_proto::{
    dial::{Credentials, DialError},
    pools,
    turns::Turns,
};

use super::{Controller, Handle, from_agent, provision::access};
use crate::{
    Reply, claims, required, signed,
    v1::{
        self,
        controller_service_capability::{Rpc, rpc::Type},
        validate_volume_capabilities_response::Confirmed,
    },
};

pub(crate) struct Plugin {
    controller: Arc<Controller>,
    turns: Turns,
}

impl Plugin {
    pub(crate) fn start(kubernetes: kube::Client, tls_dir: PathBuf) -> Result<Self, DialError> {
        Credentials::load(&tls_dir)?;
        let controller = Arc::new(Controller { states: Api::all(kubernetes.clone()), kubernetes, tls_dir });
        let sweeper = controller.clone();
        tokio::spawn(async move { claims::sweep_for_ever(&sweeper.kubernetes, |bound| sweeper.sweep(bound)).await });
        Ok(Self { controller, turns: Turns::default() })
    }
}

fn not_offered<T>() -> Reply<T> {
    Err(Status::unimplemented("the volumes of LVM and ZFS pools do not have this call"))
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
            Type::PublishReadonly,
            Type::GetCapacity,
            Type::ExpandVolume,
            Type::CreateDeleteSnapshot,
            Type::CloneVolume,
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

    async fn create_snapshot(&self, request: Request<v1::CreateSnapshotRequest>) -> Reply<v1::CreateSnapshotResponse> {
        in_turn!(self.take_snapshot(request.source_volume_id))
    }

    async fn delete_snapshot(&self, request: Request<v1::DeleteSnapshotRequest>) -> Reply<v1::DeleteSnapshotResponse> {
        in_turn!(self.drop_snapshot(request.snapshot_id))
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<v1::ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<v1::ValidateVolumeCapabilitiesResponse> {
        let v1::ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities } = request.into_inner();
        required("volume_id", &volume_id)?;
        if volume_capabilities.is_empty() {
            return Err(Status::invalid_argument("volume_capabilities is missing"));
        }
        Handle::parse(&volume_id)?.state(&self.controller.states).await?;
        let refusal = volume_capabilities.iter().find_map(|it| access(Some(it)).err());
        let confirmed = refusal.is_none().then_some(Confirmed { volume_capabilities });
        let message = refusal.map(|status| status.message().into()).unwrap_or_default();
        Ok(Response::new(v1::ValidateVolumeCapabilitiesResponse { confirmed, message }))
    }

    async fn get_capacity(&self, request: Request<v1::GetCapacityRequest>) -> Reply<v1::GetCapacityResponse> {
        // They are optional here, and without them no volume can be made.
        if request.get_ref().parameters.is_empty() {
            return Ok(Response::new(v1::GetCapacityResponse { available_capacity: 0, maximum_volume_size: None }));
        }
        let binding = self.controller.binding(&request.get_ref().parameters).await?;
        let store = self.controller.named::<PillarStore>(&binding.store_ref).await?.spec;
        let described = self
            .controller
            .agent(&store.agent_ref)
            .await?
            .client
            .describe(pools::Empty {})
            .await
            .map_err(from_agent)?;
        let is_it = |pool: &&pools::description::Pool| {
            (&*pool.backend, &*pool.name) == (store.backend.token(), store.backend.pool())
        };
        let available_capacity =
            signed(described.get_ref().pools.iter().find(is_it).map_or(0, |pool| pool.available_bytes));
        Ok(Response::new(v1::GetCapacityResponse { available_capacity, maximum_volume_size: None }))
    }

    async fn controller_modify_volume(
        &self,
        _: Request<v1::ControllerModifyVolumeRequest>,
    ) -> Reply<v1::ControllerModifyVolumeResponse> {
        not_offered()
    }

    async fn controller_get_volume(
        &self,
        _: Request<v1::ControllerGetVolumeRequest>,
    ) -> Reply<v1::ControllerGetVolumeResponse> {
        not_offered()
    }

    async fn list_volumes(&self, _: Request<v1::ListVolumesRequest>) -> Reply<v1::ListVolumesResponse> {
        not_offered()
    }

    async fn list_snapshots(&self, _: Request<v1::ListSnapshotsRequest>) -> Reply<v1::ListSnapshotsResponse> {
        not_offered()
    }
}
