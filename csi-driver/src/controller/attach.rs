//! Granting a worker access to a volume, and revoking it.

use tonic::Status;
use varve_crds::{VolumeState, nfs_export::is_server_nqn, volume_state::VolumeStateStatus};
use varve_proto::v1 as api;

use super::{Controller, placement::allows, records::status, unless_gone};
use crate::{
    Handle,
    capability::Access,
    check_worker,
    handle::{request_for, worker_of},
    host_nqn,
    reduction::Reduction,
    required, v1,
};

/// Less than the attacher waits for a call, so that the reason reaches the pod's events.
const HEAD_PATIENCE_MS: u32 = 10_000;

/// The status, caught up with the control plane if the record is newer than the volume or was restored.
fn status_of(state: &VolumeState, volume: &api::Volume) -> VolumeStateStatus {
    let status = status(state);
    VolumeStateStatus { publication_generation: status.publication_generation.max(volume.generation), ..status }
}

impl Controller {
    pub(super) async fn attach(
        &self,
        request: v1::ControllerPublishVolumeRequest,
    ) -> Result<v1::ControllerPublishVolumeResponse, Status> {
        required("volume_id", &request.volume_id)?;
        let (worker, host_nqn) = (&request.node_id, host_nqn(&request.node_id)?);
        let access = Access::parse(request.volume_capability.as_ref())?;
        let volume = self.client.locate_volume(Handle::parse(&request.volume_id)?.request()).await?;
        let reduction = Reduction::of(volume.options);
        reduction.admit(&access)?;
        check_worker(&self.kubernetes, worker).await?;
        if access.is_exported {
            self.exports()?;
        }
        // The control plane would refuse it too, but only once the record keeps other workers out.
        let pool = api::GetPoolRequest { cluster: volume.cluster_id.clone(), name: volume.pool.clone() };
        if !volume.hosts.contains(&host_nqn) && !allows(&self.client.get_pool(pool).await?, &host_nqn) {
            return Err(Status::failed_precondition(format!("pool {} does not allow worker {worker}", volume.pool)));
        }

        let state = self.records.of(&volume).await?;
        let mut next = status_of(&state, &volume);
        // dm-vdo writes even when it is only read.
        let read_only = (request.readonly || access.is_read_only()) && reduction == Reduction::None;
        let others =
            volume.hosts.iter().filter(|host| **host != host_nqn && !(access.is_exported && is_server_nqn(host)));
        let mut rivals =
            others.filter(|host| !access.is_shared() || access.is_read_only() && !volume.readers.contains(host));
        // A raw writer would go behind the back of the filesystem's server.
        let server = volume.hosts.iter().find(|host| !access.is_exported && is_server_nqn(host));
        if let Some(other) = rivals.next().or(server) {
            let other = worker_of(other).unwrap_or(other);
            return Err(Status::failed_precondition(format!("the volume is still attached to {other}")));
        }
        if next.deleting {
            return Err(Status::not_found("the volume is being deleted"));
        }
        access.record(worker, request.readonly, &mut next.published_nodes)?;
        let state = self.records.update(state, next).await?;
        if access.is_exported {
            self.add_to_export(&state, &volume, &access, worker).await?;
        }

        let near = self.storage_node_on(worker, &self.cluster(&volume.cluster_id).await?.name);
        let grant = api::PublishVolumeRequest {
            cluster: volume.cluster_id,
            name: volume.id,
            host_nqn,
            timeout_ms: Some(HEAD_PATIENCE_MS),
            generation: Some(status(&state).publication_generation),
            read_only,
            preferred_node: state.spec.resolved.selected_storage_node.unwrap_or(near),
        };
        self.client.publish_volume(grant).await?;
        Ok(v1::ControllerPublishVolumeResponse {})
    }

    pub(super) async fn detach(
        &self,
        request: v1::ControllerUnpublishVolumeRequest,
    ) -> Result<v1::ControllerUnpublishVolumeResponse, Status> {
        let done = Ok(v1::ControllerUnpublishVolumeResponse {});
        let Some(handle) = unless_gone(Handle::parse(&request.volume_id))? else { return done };
        let (state, volume) = match unless_gone(self.client.locate_volume(handle.request()).await)? {
            Some(volume) => (self.records.of(&volume).await?, volume),
            None => match self.records.with_handle(handle).await? {
                Some(state) => (state, api::Volume::default()),
                None => return done,
            },
        };
        let is_leaving = |worker: &str| ["", worker].contains(&request.node_id.as_str());
        let mut next = status_of(&state, &volume);
        next.published_nodes.iter_mut().for_each(|it| it.revoking |= is_leaving(&it.node_id));
        let state = self.records.update(state, next).await?;

        let mut next = status(&state);
        let recorded = next.published_nodes.extract_if(.., |it| is_leaving(&it.node_id)).map(|it| it.initiator_id);
        let copy = if volume.id.is_empty() { handle.request() } else { request_for(&volume) };
        let unrecorded = volume.hosts.into_iter().filter(|host| worker_of(host).is_some_and(is_leaving));
        for host_nqn in recorded.chain(unrecorded).collect::<std::collections::BTreeSet<_>>() {
            let api::GetVolumeRequest { cluster, name } = copy.clone();
            let (timeout_ms, generation) = (Some(HEAD_PATIENCE_MS), Some(next.publication_generation));
            let revocation = api::UnpublishVolumeRequest { cluster, name, host_nqn, timeout_ms, generation };
            let outcome = unless_gone(self.client.unpublish_volume(revocation).await)?.unwrap_or_default();
            // A head that is cut off may go on serving the worker until a successor has fenced it.
            if outcome.head_offline && outcome.volume.is_some_and(|it| it.state() != api::VolumeState::Closed) {
                return Err(Status::unavailable("the volume's head is offline, and may still be serving the worker"));
            }
        }
        self.take_from_export(handle, is_leaving).await?;
        self.records.update(state, next).await?;
        done
    }
}
