//! Carrying out VolumeReverts, for which CSI has no call.
//!
//! A revert destroys what was written since, so it must never come later than its author expects. Only the replica that
//! gives a request its first status acts on it, and nothing is tried twice.

use std::sync::Arc;

use futures_util::{StreamExt, future::ready};
use k8s_openapi::{
    api::core::v1::{PersistentVolume, PersistentVolumeClaim},
    jiff::Timestamp,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tonic::{Code, Status};
use varve_crds::{
    VolumeRevert,
    volume_revert::{RevertPhase, VolumeRevertSpec, VolumeRevertStatus},
};
use varve_proto::v1 as api;

use super::Controller;
use crate::{Handle, from_kubernetes, handle::SnapshotHandle};

const MOST_AT_ONCE: usize = 16;
const OLDEST_SECONDS: i64 = 600;

impl Controller {
    pub(super) async fn revert_for_ever(self: Arc<Self>) {
        let requests = watcher(Api::<VolumeRevert>::all(self.kubernetes.clone()), watcher::Config::default());
        let new = requests.default_backoff().applied_objects().filter_map(|event| {
            let request = event.inspect_err(|error| tracing::warn!("cannot watch the VolumeReverts: {error}"));
            ready(request.ok().filter(|request| request.status.is_none()))
        });
        let take_on = |request: VolumeRevert| {
            let controller = self.clone();
            async move {
                if let Err(error) = controller.take_on(&request).await {
                    tracing::warn!(request = request.name_any(), "cannot write the status of a VolumeRevert: {error}");
                }
            }
        };
        new.for_each_concurrent(MOST_AT_ONCE, take_on).await;
    }

    async fn take_on(&self, request: &VolumeRevert) -> Result<(), kube::Error> {
        let (name, namespace) = (request.name_any(), request.namespace().unwrap_or_default());
        let (requests, params) =
            (Api::<VolumeRevert>::namespaced(self.kubernetes.clone(), &namespace), PatchParams::default());
        let patch = |only_if: Value, phase, message| {
            Patch::Merge(json!({"metadata": only_if, "status": VolumeRevertStatus { phase, message }}))
        };
        let claim = patch(json!({"resourceVersion": request.resource_version()}), RevertPhase::Running, None);
        match requests.patch_status(&name, &params, &claim).await {
            Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => return Ok(()),
            outcome => _ = outcome?,
        }
        let (phase, trouble) = match self.order_for(request, &namespace).await {
            Err(status) => (RevertPhase::Failed, Some(status)),
            Ok(order) => match self.client.revert_volume(order).await {
                Ok(_) => (RevertPhase::Succeeded, None),
                Err(status) if is_refusal(&status) => (RevertPhase::Failed, Some(status)),
                Err(status) => (RevertPhase::Unknown, Some(status)),
            },
        };
        let ending = patch(json!({"uid": request.uid()}), phase, trouble.map(|status| status.message().to_owned()));
        requests.patch_status(&name, &params, &ending).await.map(drop)
    }

    async fn order_for(&self, request: &VolumeRevert, namespace: &str) -> Result<api::RevertVolumeRequest, Status> {
        let VolumeRevertSpec { persistent_volume_claim_name: claim, volume_snapshot_name: snapshot } = &request.spec;
        let created = request.creation_timestamp().map_or(0, |time| time.0.as_second());
        if Timestamp::now().as_second() - created > OLDEST_SECONDS {
            return Err(Status::failed_precondition("no controller saw it within ten minutes: make it again"));
        }
        let api::Volume { cluster_id: cluster, id: name, .. } =
            self.client.locate_volume(self.volume_of(namespace, claim).await?.request()).await?;
        let snapshot = self.client.get_snapshot(self.snapshot_of(namespace, snapshot).await?.request()).await?;
        if snapshot.volume_id != name {
            return Err(Status::invalid_argument(format!(
                "the snapshot is not of claim {claim}: restore it to a new one"
            )));
        }
        Ok(api::RevertVolumeRequest { cluster, name, snapshot: snapshot.name, timeout_ms: None })
    }

    /// Whoever makes a claim can have it name any volume, so the volume has to name the claim too.
    async fn volume_of(&self, namespace: &str, name: &str) -> Result<Handle, Status> {
        let unbound = || Status::failed_precondition(format!("claim {name} is not bound to a volume"));
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.kubernetes.clone(), namespace);
        let claim = claims.get(name).await.map_err(from_kubernetes)?;
        let volume = claim.spec.and_then(|spec| spec.volume_name).ok_or_else(unbound)?;
        let volume =
            Api::<PersistentVolume>::all(self.kubernetes.clone()).get(&volume).await.map_err(from_kubernetes)?;
        let spec = volume.spec.filter(|spec| spec.claim_ref.as_ref().is_some_and(|it| it.uid == claim.metadata.uid));
        Handle::parse(&spec.and_then(|spec| spec.csi).ok_or_else(unbound)?.volume_handle)
    }

    async fn snapshot_of(&self, namespace: &str, name: &str) -> Result<SnapshotHandle, Status> {
        let unready = || Status::failed_precondition(format!("VolumeSnapshot {name} is not ready"));
        let resource = |kind| ApiResource::from_gvk(&GroupVersionKind::gvk("snapshot.storage.k8s.io", "v1", kind));
        let snapshots =
            Api::<DynamicObject>::namespaced_with(self.kubernetes.clone(), namespace, &resource("VolumeSnapshot"));
        let snapshot = snapshots.get(name).await.map_err(from_kubernetes)?.data;
        let content = snapshot["status"]["boundVolumeSnapshotContentName"].as_str().ok_or_else(unready)?;
        let contents = Api::<DynamicObject>::all_with(self.kubernetes.clone(), &resource("VolumeSnapshotContent"));
        let content = contents.get(content).await.map_err(from_kubernetes)?.data;
        SnapshotHandle::parse("snapshotHandle", content["status"]["snapshotHandle"].as_str().ok_or_else(unready)?)
    }
}

fn is_refusal(status: &Status) -> bool {
    use Code::{Aborted, FailedPrecondition, InvalidArgument, NotFound, PermissionDenied, ResourceExhausted};
    matches!(
        status.code(),
        Aborted | FailedPrecondition | InvalidArgument | NotFound | PermissionDenied | ResourceExhausted
    )
}
