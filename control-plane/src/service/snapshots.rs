//! The calls that wait for snapshots, clones and reverts, and how the API shows snapshots.

use std::{ops::Bound, sync::Arc};

use tokio::time::Instant;
use tonic::Status;
use tracing::info;
use varve_proto::{limits::PAGE_ITEMS, v1};
use varve_types::{ClusterId, SnapshotId, VolumeId};

use super::{describe, publish::deadline, tasks};
use crate::{
    decide::{Ensured, clones, health::activity, snapshots},
    model::{Cluster, Purpose, Snapshot, SnapshotState, Volume},
    plane::Plane,
    wire,
};

pub(super) async fn create(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::CreateSnapshotRequest,
) -> Result<v1::CreateSnapshotResponse, Status> {
    let (id, deadline, name) = (SnapshotId::random(), deadline(request.timeout_ms), request.name.clone());
    let create = move |cluster: &Cluster| snapshots::create(cluster, &request.volume, &request.name, id);
    let Ensured { id, created } = tasks::change(plane, cluster, create).await?;
    let snapshot = until_ready(plane, cluster, &name, vec![id], deadline).await?.pop();
    Ok(v1::CreateSnapshotResponse { snapshot, created })
}

pub(super) async fn create_group(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::CreateSnapshotGroupRequest,
) -> Result<v1::CreateSnapshotGroupResponse, Status> {
    let v1::CreateSnapshotGroupRequest { name, volumes, timeout_ms, .. } = request;
    let (deadline, group) = (deadline(timeout_ms), name.clone());
    let members: Vec<_> = volumes.into_iter().map(|volume| (volume, SnapshotId::random())).collect();
    let create = move |cluster: &Cluster| snapshots::create_group(cluster, &group, &members);
    let Ensured { id: ids, created } = tasks::change(plane, cluster, create).await?;
    Ok(v1::CreateSnapshotGroupResponse { snapshots: until_ready(plane, cluster, &name, ids, deadline).await?, created })
}

/// Those that fail are deleted.
async fn until_ready(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    name: &str,
    ids: Vec<SnapshotId>,
    deadline: Instant,
) -> Result<Vec<v1::Snapshot>, Status> {
    let judge = |cluster: &Cluster| -> Result<Vec<v1::Snapshot>, Status> {
        let found = ids.iter().map(|id| cluster.snapshots.get(id).filter(|snapshot| snapshot.name.is_some()));
        let found: Vec<_> =
            found.collect::<Option<_>>().ok_or_else(|| Status::aborted(format!("{name} was deleted meanwhile")))?;
        let is_open = |it: &&&Snapshot| matches!(it.state, SnapshotState::Taking | SnapshotState::Cut);
        if let Some(open) = found.iter().filter(is_open).min_by_key(|it| it.state == SnapshotState::Cut) {
            return Err(overdue(cluster, &cluster.volumes[&open.volume], &format!("snapshot {name} is not taken yet")));
        }
        if let Some(SnapshotState::Failed(why)) = found.first().map(|snapshot| &snapshot.state) {
            return Err(Status::aborted(format!("snapshot {name} has failed: {why}")));
        }
        Ok(described(cluster, found.into_iter()))
    };
    let outcome = conclude(plane, cluster, deadline, judge).await;
    match &outcome {
        Ok(_) => info!(snapshot = name, "snapshot taken"),
        Err(_) => plane.change(cluster, move |cluster| Ok(snapshots::discard_failed(cluster, &ids))).await?,
    }
    outcome
}

/// One that fails is deleted.
pub(super) async fn until_cloned(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    id: VolumeId,
    deadline: Instant,
) -> Result<(), Status> {
    let judge = |cluster: &Cluster| {
        let Some(volume) = cluster.volumes.get(&id) else { return Ok(()) };
        let Some(origin) = cluster.awaited_origin(volume) else { return Ok(()) };
        Err(match origin.failure() {
            Some(why) => Status::aborted(format!("volume {} cannot be cloned: {why}", volume.name)),
            None => {
                overdue(cluster, &cluster.volumes[&origin.volume], &format!("volume {} is not cloned yet", volume.name))
            }
        })
    };
    let outcome = conclude(plane, cluster, deadline, judge).await;
    if outcome.is_err() {
        plane.change(cluster, move |cluster| Ok(clones::discard_failed(cluster, id))).await?;
    }
    outcome
}

pub(super) async fn revert(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::RevertVolumeRequest,
) -> Result<v1::Volume, Status> {
    let v1::RevertVolumeRequest { name, snapshot, timeout_ms, .. } = request;
    let (deadline, names) = (deadline(timeout_ms), (name.clone(), snapshot.clone()));
    let (id, order) = plane.change(cluster, move |cluster| snapshots::revert(cluster, &names.0, &names.1)).await?;
    info!(volume = name, snapshot, "revert ordered");
    let judge = |cluster: &Cluster| {
        let volume = cluster.volumes.get(&id).filter(|volume| !volume.is_hidden);
        let volume = volume.ok_or_else(|| Status::aborted("the volume was deleted meanwhile"))?;
        if volume.agenda.orders.iter().any(|(number, _)| *number == order) {
            return Err(overdue(cluster, volume, &format!("volume {name} is not reverted yet")));
        }
        match cluster.snapshot_named(&snapshot).map(|snapshot| &snapshot.state) {
            Some(SnapshotState::Failed(why)) => Err(Status::aborted(format!("nothing was reverted: {why}"))),
            _ => Ok(describe::volume(cluster, volume)),
        }
    };
    conclude(plane, cluster, deadline, judge).await
}

/// Asks `judge` until it no longer answers with [`overdue`], or until the deadline.
pub(super) async fn conclude<T>(
    plane: &Plane,
    cluster: ClusterId,
    deadline: Instant,
    judge: impl Fn(&Cluster) -> Result<T, Status>,
) -> Result<T, Status> {
    let is_final =
        |outcome: &Result<T, Status>| !matches!(outcome, Err(status) if status.code() == tonic::Code::DeadlineExceeded);
    let outcome = plane.wait_for(cluster, deadline, |cluster| Some(judge(cluster)).filter(is_final)).await;
    outcome.unwrap_or_else(|| plane.read(cluster, judge))
}

pub(super) fn overdue(cluster: &Cluster, volume: &Volume, what: &str) -> Status {
    let why = activity(cluster, volume).hindrance().unwrap_or_else(|| "is still at work".into());
    let (name, head) = (&volume.name, &cluster.nodes[&volume.head].name);
    Status::deadline_exceeded(format!(
        "{what}: {head}, the head of volume {name}, {why}; repeat the command to keep waiting"
    ))
}

pub(super) fn list(cluster: &Cluster, request: &v1::ListSnapshotsRequest) -> v1::ListSnapshotsResponse {
    let is_wanted = |snapshot: &&Snapshot| {
        let (volume, asked) = (&cluster.volumes[&snapshot.volume], &request.volume);
        (asked.is_empty() || volume.name == *asked || asked.parse() == Ok(volume.id))
            && (request.group.is_empty() || snapshot.group.as_ref().is_some_and(|group| group.name == request.group))
    };
    let names = cluster.snapshot_names.range::<str, _>((Bound::Excluded(&*request.page_token), Bound::Unbounded));
    let snapshots = described(cluster, names.map(|(_, id)| &cluster.snapshots[id]).filter(is_wanted).take(PAGE_ITEMS));
    let next_page_token = snapshots.get(PAGE_ITEMS - 1).map(|last| last.name.clone()).unwrap_or_default();
    v1::ListSnapshotsResponse { snapshots, next_page_token }
}

pub(super) fn described<'a>(cluster: &Cluster, snapshots: impl Iterator<Item = &'a Snapshot>) -> Vec<v1::Snapshot> {
    let describe = |snapshot: &Snapshot| {
        let volume = &cluster.volumes[&snapshot.volume];
        let (state, failure) = match &snapshot.state {
            SnapshotState::Taking | SnapshotState::Cut => (v1::SnapshotState::Taking, None),
            SnapshotState::Ready => (v1::SnapshotState::Ready, None),
            SnapshotState::Failed(why) => (v1::SnapshotState::Failed, Some(why.clone())),
        };
        v1::Snapshot {
            id: snapshot.id.to_string(),
            name: snapshot.name.clone().unwrap_or_default(),
            state: state.into(),
            failure,
            volume: volume.name.clone(),
            volume_id: volume.id.to_string(),
            volume_identity: volume.identity().to_string(),
            volume_deleted: volume.is_hidden,
            size_bytes: snapshot.size_bytes,
            created_unix_seconds: snapshot.created.as_secs(),
            group: snapshot.group.as_ref().map(|group| group.name.clone()),
            clones: cluster.clone_count(snapshot.id) as u64,
            cluster_id: cluster.spec.id.to_string(),
            pool_id: volume.pool.to_string(),
            options: Some(wire::options(volume.options)),
            for_backup: snapshot.purpose == Purpose::Backup,
            cut: if let Purpose::Round { cut, .. } = snapshot.purpose { Some(cut.to_string()) } else { None },
        }
    };
    snapshots.map(describe).collect()
}
