//! The identity and replication services of csi-addons. The control plane's calls are safe to repeat.

use std::collections::HashMap;

use tonic::{Code, Request, Response, Status};
use varve_proto::{
    admin::Client,
    v1::{self as api, Side, Steer},
};

use self::{
    identity::capability::{Service, Type, VolumeReplication, service, volume_replication},
    replication::{
        Done, InfoRequest, InfoResponse, ReplicationSource, ResyncResponse, RoleRequest, SwitchRequest, info_response,
    },
};
use crate::{Handle, Reply, identity::Identity, signed};

/// Generated from `addons/identity.proto`.
pub mod identity {
    tonic::include_proto!("identity");
}

/// Generated from `addons/replication.proto`.
pub mod replication {
    tonic::include_proto!("replication");
}

// The parameters of a VolumeReplicationClass.
const POLICY: &str = "replication_policy";
/// Which copy is this site's, where one control plane has both.
const CLUSTER: &str = "cluster_id";

#[tonic::async_trait]
impl identity::identity_server::Identity for Identity {
    async fn get_identity(&self, _: Request<identity::GetIdentityRequest>) -> Reply<identity::GetIdentityResponse> {
        let (name, vendor_version) = (self.driver_name.clone(), env!("CARGO_PKG_VERSION").into());
        Ok(Response::new(identity::GetIdentityResponse { name, vendor_version }))
    }

    async fn get_capabilities(
        &self,
        _: Request<identity::GetCapabilitiesRequest>,
    ) -> Reply<identity::GetCapabilitiesResponse> {
        let kinds = [
            Type::Service(Service { r#type: service::Type::ControllerService.into() }),
            Type::VolumeReplication(VolumeReplication { r#type: volume_replication::Type::VolumeReplication.into() }),
        ];
        let capabilities = kinds.map(|kind| identity::Capability { r#type: Some(kind) }).into();
        Ok(Response::new(identity::GetCapabilitiesResponse { capabilities }))
    }

    async fn probe(&self, _: Request<identity::ProbeRequest>) -> Reply<identity::ProbeResponse> {
        Ok(Response::new(identity::ProbeResponse { ready: Some(true) }))
    }
}

pub(crate) struct Replicator(pub(crate) Client);

fn side(volume: &api::Volume) -> Option<Side> {
    volume.replication.as_ref().map(api::Replication::side)
}

impl Replicator {
    /// This site's copy.
    async fn find(
        &self,
        id: String,
        source: Option<ReplicationSource>,
        parameters: &HashMap<String, String>,
    ) -> Result<api::Volume, Status> {
        let only_volumes =
            || Status::unimplemented("Varve replicates groups by their claims' label, and not through csi-addons");
        let id =
            source.map_or(Ok(id), |source| source.volume.map(|volume| volume.volume_id).ok_or_else(only_volumes))?;
        let volume = self.0.locate_volume(Handle::parse(&id)?.request()).await?;
        let Some(wanted) = parameters.get(CLUSTER).filter(|wanted| **wanted != volume.cluster_id) else {
            return Ok(volume);
        };
        let other =
            volume.replication.filter(|it| it.partner_cluster_id() == wanted).and_then(|it| it.partner_volume_id);
        let name = other
            .ok_or_else(|| Status::not_found(format!("the cluster with the id {wanted:.100} has no copy of it")))?;
        self.0.get_volume(api::GetVolumeRequest { cluster: wanted.clone(), name }).await
    }

    async fn steer(&self, volume: api::Volume, action: Steer, force: bool) -> Result<api::Replication, Status> {
        let (cluster, action) = (volume.cluster_id, action.into());
        let request =
            api::SteerReplicationRequest { cluster, volume: volume.id, action, force, timeout_ms: Some(5000) };
        Ok(self.0.steer_replication(request).await?.replication.unwrap_or_default())
    }
}

#[tonic::async_trait]
impl replication::controller_server::Controller for Replicator {
    async fn enable_volume_replication(&self, request: Request<SwitchRequest>) -> Reply<Done> {
        let SwitchRequest { volume_id, parameters, replication_source } = request.into_inner();
        let volume = self.find(volume_id, replication_source, &parameters).await?;
        if volume.replication.is_none() {
            let missing = || Status::invalid_argument(format!("the class lacks the parameter {POLICY}"));
            let (policy, group) = (parameters.get(POLICY).ok_or_else(missing)?.clone(), String::new());
            self.0
                .enable_replication(api::EnableReplicationRequest {
                    cluster: volume.cluster_id,
                    volume: volume.id,
                    policy,
                    group,
                })
                .await?;
        }
        Ok(Response::new(Done {}))
    }

    /// Only the primary's site ends it. The other site drops its resource whenever a workload has moved away.
    async fn disable_volume_replication(&self, request: Request<SwitchRequest>) -> Reply<Done> {
        let SwitchRequest { volume_id, parameters, replication_source } = request.into_inner();
        let volume = self.find(volume_id, replication_source, &parameters).await?;
        if side(&volume) == Some(Side::Primary) {
            let request =
                api::DisableReplicationRequest { cluster: volume.cluster_id, volume: volume.id, delete_standby: true };
            self.0.disable_replication(request).await?;
        }
        Ok(Response::new(Done {}))
    }

    /// The controller of csi-addons answers FAILED_PRECONDITION with force, so only a copy that needs force gets that.
    async fn promote_volume(&self, request: Request<RoleRequest>) -> Reply<Done> {
        let RoleRequest { volume_id, force, parameters, replication_source } = request.into_inner();
        let volume = self.find(volume_id, replication_source, &parameters).await?;
        let may_be_forced = side(&volume) == Some(Side::Secondary);
        match self.steer(volume, Steer::Promote, force).await {
            Err(status) if status.code() == Code::FailedPrecondition && !may_be_forced => {
                Err(Status::aborted(status.message()))
            }
            outcome => outcome.map(|_| Response::new(Done {})),
        }
    }

    async fn demote_volume(&self, request: Request<RoleRequest>) -> Reply<Done> {
        let RoleRequest { volume_id, force, parameters, replication_source } = request.into_inner();
        let volume = self.find(volume_id, replication_source, &parameters).await?;
        self.steer(volume, Steer::Demote, force).await.map(|_| Response::new(Done {}))
    }

    async fn resync_volume(&self, request: Request<RoleRequest>) -> Reply<ResyncResponse> {
        let RoleRequest { volume_id, parameters, replication_source, .. } = request.into_inner();
        let volume = self.find(volume_id, replication_source, &parameters).await?;
        // It has all writes, and nothing has replaced it yet.
        if side(&volume) == Some(Side::Demoted) {
            return Ok(Response::new(ResyncResponse { ready: true }));
        }
        let ready = self.steer(volume, Steer::Resync, false).await?.synced_unix_millis.is_some();
        Ok(Response::new(ResyncResponse { ready }))
    }

    async fn get_volume_replication_info(&self, request: Request<InfoRequest>) -> Reply<InfoResponse> {
        let InfoRequest { volume_id, replication_source } = request.into_inner();
        let replication = self.find(volume_id, replication_source, &HashMap::new()).await?.replication;
        let replication = replication.ok_or_else(|| Status::failed_precondition("it is not replicated"))?;
        let at = replication.synced_unix_millis.ok_or_else(|| Status::not_found("no round is complete yet"))?;
        let (status, status_message) = match (replication.side(), replication.trouble) {
            (Side::Deposed, _) => (info_response::Status::Error, "the other copy was promoted: resync this one".into()),
            (_, Some(trouble)) => (info_response::Status::Degraded, trouble),
            (_, None) => (info_response::Status::Healthy, String::new()),
        };
        let last_sync_time = Some(info_response::Timestamp { seconds: signed(at / 1000) });
        Ok(Response::new(InfoResponse { last_sync_time, status: status.into(), status_message }))
    }
}
