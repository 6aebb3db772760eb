//! Snapshots and groups of them. The control plane's calls are safe to repeat, so these need no record.

use std::collections::BTreeSet;

use futures_util::TryStreamExt;
use tonic::Status;
use varve_proto::{limits::PAGE_ITEMS, v1 as api};

use super::{Controller, inspect::page_start, present, unless_gone};
use crate::{
    Handle,
    handle::{SnapshotHandle, stored_name},
    parameters::refuse_parameters,
    reduction::Reduction,
    required, signed,
    v1::{self, list_snapshots_response::Entry},
};

fn describe(snapshot: &api::Snapshot) -> v1::Snapshot {
    let cluster_id = &snapshot.cluster_id;
    v1::Snapshot {
        size_bytes: signed(Reduction::of(snapshot.options).inner(snapshot.size_bytes)),
        snapshot_id: SnapshotHandle::text(cluster_id, &snapshot.id),
        source_volume_id: Handle::behind(snapshot).map(|handle| handle.to_string()).unwrap_or_default(),
        creation_time: Some(v1::Timestamp { seconds: signed(snapshot.created_unix_seconds) }),
        ready_to_use: snapshot.state() == api::SnapshotState::Ready,
        group_snapshot_id: snapshot
            .group
            .as_ref()
            .map(|group| SnapshotHandle::text(cluster_id, group))
            .unwrap_or_default(),
    }
}

fn describe_group(members: &[api::Snapshot]) -> Option<v1::VolumeGroupSnapshotResponse> {
    let snapshots: Vec<_> = members.iter().map(describe).collect();
    let v1::Snapshot { group_snapshot_id, creation_time, ready_to_use, .. } = snapshots.first()?.clone();
    let group = v1::VolumeGroupSnapshot { group_snapshot_id, snapshots, creation_time, ready_to_use };
    Some(v1::VolumeGroupSnapshotResponse { group_snapshot: Some(group) })
}

impl Controller {
    pub(super) async fn take_snapshot(
        &self,
        request: v1::CreateSnapshotRequest,
    ) -> Result<v1::CreateSnapshotResponse, Status> {
        let name = stored_name(required("name", &request.name)?);
        let source = Handle::parse(required("source_volume_id", &request.source_volume_id)?)?;
        refuse_parameters(&request.parameters)?;
        let api::Volume { cluster_id: cluster, id: volume, .. } = self.client.locate_volume(source.request()).await?;
        let taken =
            self.client.create_snapshot(api::CreateSnapshotRequest { cluster, name, volume, timeout_ms: None }).await?;
        let snapshot =
            v1::Snapshot { source_volume_id: request.source_volume_id, ..describe(&present(taken.snapshot)?) };
        Ok(v1::CreateSnapshotResponse { snapshot: Some(snapshot) })
    }

    pub(super) async fn drop_snapshot(
        &self,
        request: v1::DeleteSnapshotRequest,
    ) -> Result<v1::DeleteSnapshotResponse, Status> {
        let Some(handle) = unless_gone(SnapshotHandle::parse("snapshot_id", &request.snapshot_id))? else {
            return Ok(v1::DeleteSnapshotResponse {});
        };
        match unless_gone(self.client.delete_snapshot(handle.request()).await) {
            // It is one of a group, for which CSI has this code.
            Err(status) if status.code() == tonic::Code::FailedPrecondition => {
                Err(Status::invalid_argument(status.message()))
            }
            outcome => outcome.map(|_| v1::DeleteSnapshotResponse {}),
        }
    }

    /// A token is the cluster and the name of the last snapshot that was listed.
    pub(super) async fn snapshots(
        &self,
        request: v1::ListSnapshotsRequest,
    ) -> Result<v1::ListSnapshotsResponse, Status> {
        let entry = |snapshot: &api::Snapshot| Entry { snapshot: Some(describe(snapshot)) };
        let (mut response, mut volume) = (v1::ListSnapshotsResponse::default(), String::new());
        if !request.source_volume_id.is_empty() {
            let Ok(source) = Handle::parse(&request.source_volume_id) else { return Ok(response) };
            let copy = unless_gone(self.client.locate_volume(source.request()).await)?;
            volume = copy.map_or(source.volume.to_string(), |copy| copy.id);
        }
        if !request.snapshot_id.is_empty() {
            let Ok(handle) = SnapshotHandle::parse("snapshot_id", &request.snapshot_id) else { return Ok(response) };
            let found = unless_gone(self.client.get_snapshot(handle.request()).await)?;
            response.entries.extend(found.filter(|it| volume.is_empty() || it.volume_id == volume).as_ref().map(entry));
            return Ok(response);
        }
        let ((most, first, after), mut last) =
            (page_start(request.max_entries, &request.starting_token)?, String::new());
        for cluster in self.cluster_ids_from(first).await? {
            let page_token = if cluster == first { after.to_owned() } else { String::new() };
            let request =
                api::ListSnapshotsRequest { cluster, page_token, volume: volume.clone(), group: String::new() };
            let mut snapshots = self.client.snapshots(request);
            while let Some(snapshot) = snapshots.try_next().await? {
                if snapshot.for_backup || snapshot.cut.is_some() {
                    continue;
                }
                if response.entries.len() == most {
                    return Ok(v1::ListSnapshotsResponse { next_token: last, ..response });
                }
                response.entries.push(entry(&snapshot));
                last = format!("{}/{}", snapshot.cluster_id, snapshot.name);
            }
        }
        Ok(response)
    }

    pub(super) async fn take_group(
        &self,
        request: v1::CreateVolumeGroupSnapshotRequest,
    ) -> Result<v1::VolumeGroupSnapshotResponse, Status> {
        let name = stored_name(required("name", &request.name)?);
        refuse_parameters(&request.parameters)?;
        let mut sources = Vec::new();
        for id in &request.source_volume_ids {
            sources.push(self.client.locate_volume(Handle::parse(id)?.request()).await?);
        }
        let cluster =
            sources.first().ok_or_else(|| Status::invalid_argument("source_volume_ids is missing"))?.cluster_id.clone();
        if sources.iter().any(|source| source.cluster_id != cluster) {
            return Err(Status::failed_precondition("the volumes of a group have to be in one cluster"));
        }
        let volumes = sources.into_iter().map(|source| source.id).collect();
        let taken = api::CreateSnapshotGroupRequest { cluster, name, volumes, timeout_ms: None };
        let mut response = present(describe_group(&self.client.create_snapshot_group(taken).await?.snapshots))?;
        // After a failover the copy is in another cluster and pool than the handle that Kubernetes has.
        let identity = |handle: &str| Handle::parse(handle).ok().map(|it| it.volume);
        for member in response.group_snapshot.iter_mut().flat_map(|group| &mut group.snapshots) {
            if let Some(asked) =
                request.source_volume_ids.iter().find(|it| identity(it) == identity(&member.source_volume_id))
            {
                member.source_volume_id.clone_from(asked);
            }
        }
        Ok(response)
    }

    /// A caller that names the group's snapshots has to name exactly those.
    pub(super) async fn group(
        &self,
        request: v1::VolumeGroupSnapshotRequest,
    ) -> Result<v1::VolumeGroupSnapshotResponse, Status> {
        const _: () = assert!(varve_proto::limits::MAX_GROUP_VOLUMES <= PAGE_ITEMS);
        let SnapshotHandle { cluster, key: group } =
            SnapshotHandle::parse("group_snapshot_id", &request.group_snapshot_id)?;
        let unknown = Status::not_found(format!("there is no group {group}"));
        let members =
            self.client.list_snapshots(api::ListSnapshotsRequest { cluster, group, ..Default::default() }).await?;
        let response = describe_group(&members.snapshots).ok_or(unknown)?;
        let ids: BTreeSet<_> = members.snapshots.iter().map(|snapshot| describe(snapshot).snapshot_id).collect();
        if !request.snapshot_ids.is_empty() && ids != request.snapshot_ids.into_iter().collect() {
            return Err(Status::invalid_argument("snapshot_ids are not those of the group"));
        }
        Ok(response)
    }

    pub(super) async fn drop_group(
        &self,
        request: v1::VolumeGroupSnapshotRequest,
    ) -> Result<v1::DeleteVolumeGroupSnapshotResponse, Status> {
        if unless_gone(self.group(request.clone()).await)?.is_some() {
            let handle = SnapshotHandle::parse("group_snapshot_id", &request.group_snapshot_id)?;
            self.client.delete_snapshot_group(handle.request()).await?;
        }
        Ok(v1::DeleteVolumeGroupSnapshotResponse {})
    }
}
