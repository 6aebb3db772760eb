//! The calls that wait for a volume's head to act.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;
use tonic::Status;
use tracing::info;
use varve_proto::v1;
use varve_types::{ClusterId, NodeId, VolumeId};

use super::describe;
use crate::{
    decide::{
        health::{Activity, activity, head_obstacle},
        options,
        publications::{self, Publication},
        volumes,
    },
    model::{Cluster, Format, Volume, Wishes},
    plane::Plane,
};

const USUAL_WAIT: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// For a change or a deletion, which stand whether or not the head confirms them.
pub(super) const COURTESY_WAIT: Duration = Duration::from_secs(10);

enum Confirmation {
    Applied,
    Offline,
    TimedOut,
}

pub(super) async fn publish(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::PublishVolumeRequest,
) -> Result<v1::PublishVolumeResponse, Status> {
    let v1::PublishVolumeRequest { name, host_nqn: host, timeout_ms, generation, preferred_node, read_only, .. } =
        request;
    let deadline = deadline(timeout_ms);
    let head_online = |cluster: &Cluster| cluster.volume_named(&name).is_none_or(|v| cluster.is_node_online(v.head));
    plane.settle(cluster, head_online).await;
    let publication = Publication { generation, is_read_only: read_only, ..Publication::new(&name, &host) };
    let id =
        plane.change(cluster, move |cluster| publications::publish(cluster, &publication, &preferred_node)).await?;
    info!(volume = name, host, "host allowed");

    let withdrawn = || Status::aborted(format!("volume {name} was deleted or unpublished by another caller"));
    let exports = plane.read(cluster, |cluster| cluster.volumes.get(&id).map(|volume| volume.exports.clone()));
    // The first revision is the lowest, and every export is sent that one or a later one.
    let revision = exports.into_iter().flatten().map(|export| plane.demand_revision(cluster, export.node)).min();
    let revision = revision.ok_or_else(withdrawn)?;
    let obstacle = |cluster: &Cluster| {
        let volume = cluster.volumes.get(&id).filter(|volume| volume.hosts.contains(&host)).ok_or_else(withdrawn)?;
        Ok::<_, Status>(obstacle(cluster, volume, revision))
    };
    plane.wait_for(cluster, deadline, |cluster| (!matches!(obstacle(cluster), Ok(Some(_)))).then_some(())).await;
    plane.read(cluster, |cluster| match obstacle(cluster)? {
        None => Ok(v1::PublishVolumeResponse { volume: Some(describe::volume(cluster, &cluster.volumes[&id])) }),
        Some(obstacle) => Err(Status::deadline_exceeded(format!(
            "volume {name} is not served yet: {obstacle}; the host stays allowed, so publish again to keep waiting"
        ))),
    })
}

/// Why a host that was allowed at `revision` cannot connect yet.
fn obstacle(cluster: &Cluster, volume: &Volume, revision: u64) -> Option<String> {
    let head = &cluster.nodes[&volume.head].name;
    let is_barred = volume.agenda.is_reverting() || cluster.progress_of(volume).is_some_and(|it| it.barred);
    Some(match activity(cluster, volume) {
        Activity::Serving if is_barred => format!("its head {head} has not finished with it"),
        Activity::Serving if has_applied(cluster, volume.head, revision) => {
            // A standby that has not heard of the host refuses it, and Linux does not try that path again.
            let lags = |node: &NodeId| cluster.is_node_online(*node) && !has_applied(cluster, *node, revision);
            format!("its standby {} has not confirmed the host", cluster.nodes[&volume.standbys().find(lags)?].name)
        }
        Activity::Serving => format!("its head {head} has not confirmed the host"),
        Activity::Closing => format!("its head {head} is still closing it"),
        Activity::Opening { waiting_for: "" } | Activity::Closed => format!("its head {head} is still opening it"),
        Activity::Offline | Activity::Blocked | Activity::Opening { .. } => head_obstacle(cluster, volume)?,
    })
}

pub(super) async fn unpublish(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::UnpublishVolumeRequest,
) -> Result<v1::UnpublishVolumeResponse, Status> {
    let v1::UnpublishVolumeRequest { name, host_nqn: host, timeout_ms, generation, .. } = request;
    let deadline = deadline(timeout_ms);
    let publication = Publication { generation, ..Publication::new(&name, &host) };
    let outcome = plane.change(cluster, move |cluster| publications::unpublish(cluster, &publication)).await?;
    let Some((id, removed)) = outcome else { return Ok(v1::UnpublishVolumeResponse::default()) };
    info!(volume = name, host, "host removed");

    // A repeat waits too: the first call's answer may have been lost before the head acted.
    let head = plane.read(cluster, |cluster| cluster.volumes.get(&id).map(|volume| volume.head));
    let Some(head) = head else { return Ok(v1::UnpublishVolumeResponse { removed, ..Default::default() }) };
    let head_offline = match confirm(plane, cluster, head, deadline).await {
        Confirmation::Applied => false,
        Confirmation::Offline => true,
        Confirmation::TimedOut => {
            return Err(Status::deadline_exceeded(format!(
                "the head of volume {name} has not confirmed the removal; it is on record, so unpublish again to keep \
                 waiting"
            )));
        }
    };
    Ok(v1::UnpublishVolumeResponse { volume: described(plane, cluster, id).ok(), removed, head_offline })
}

pub(super) async fn record_format(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::RecordFormatRequest,
) -> Result<v1::Volume, Status> {
    let format = match request.format() {
        v1::Format::Begun => Format::Begun,
        v1::Format::Done => Format::Done,
        v1::Format::Unspecified | v1::Format::Never => {
            return Err(Status::invalid_argument("a format is begun or done"));
        }
    };
    let record =
        move |cluster: &Cluster| publications::record_format(cluster, &request.name, &request.host_nqn, format);
    let id = plane.change(cluster, record).await?;
    described(plane, cluster, id)
}

pub(super) async fn resize(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::ResizeVolumeRequest,
) -> Result<v1::ResizeVolumeResponse, Status> {
    let v1::ResizeVolumeRequest { name, size_bytes, .. } = request;
    let id = plane.change(cluster, move |cluster| volumes::resize(cluster, &name, size_bytes)).await?;
    let (volume, is_applied) = until_applied(plane, cluster, id).await?;
    Ok(v1::ResizeVolumeResponse { volume: Some(volume), pending: !is_applied })
}

pub(super) async fn update(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    name: String,
    wishes: Wishes,
    labels: BTreeMap<String, String>,
) -> Result<v1::Volume, Status> {
    let id = plane.change(cluster, move |cluster| options::update(cluster, &name, wishes, &labels)).await?;
    Ok(until_applied(plane, cluster, id).await?.0)
}

/// The volume, and whether its head goes by what is stored or has no need to.
async fn until_applied(plane: &Plane, cluster: ClusterId, id: VolumeId) -> Result<(v1::Volume, bool), Status> {
    let head = plane.read(cluster, |cluster| cluster.volumes.get(&id).filter(|v| v.is_assigned()).map(|v| v.head));
    let is_applied = match head {
        Some(head) => {
            matches!(confirm(plane, cluster, head, Instant::now() + COURTESY_WAIT).await, Confirmation::Applied)
        }
        None => true,
    };
    Ok((described(plane, cluster, id)?, is_applied))
}

pub(super) async fn delete(
    plane: &Arc<Plane>,
    cluster: ClusterId,
    request: v1::DeleteVolumeRequest,
) -> Result<v1::DeleteVolumeResponse, Status> {
    let v1::DeleteVolumeRequest { name, force, id, .. } = request;
    let only = volume_id(id)?;
    let deleted = plane.change(cluster, move |cluster| volumes::delete(cluster, &name, only, force)).await?;
    if let Some(volume) = &deleted {
        info!(volume = volume.name, id = %volume.id, "volume deleted");
        if !volume.hosts.is_empty() {
            confirm(plane, cluster, volume.head, Instant::now() + COURTESY_WAIT).await;
        }
    }
    Ok(v1::DeleteVolumeResponse { deleted: deleted.is_some() })
}

pub(super) fn volume_id(text: Option<String>) -> Result<Option<VolumeId>, Status> {
    text.map(|id| id.parse()).transpose().map_err(|_| Status::invalid_argument("a volume id is a UUID"))
}

pub(super) fn deadline(timeout_ms: Option<u32>) -> Instant {
    Instant::now() + timeout_ms.map_or(USUAL_WAIT, |ms| Duration::from_millis(ms.into())).min(LONGEST_WAIT)
}

pub(super) fn described(plane: &Plane, cluster: ClusterId, id: VolumeId) -> Result<v1::Volume, Status> {
    let shown =
        |cluster: &Cluster| cluster.volumes.get(&id).filter(|it| !it.is_hidden).map(|it| describe::volume(cluster, it));
    plane.read(cluster, shown).ok_or_else(|| Status::aborted("the volume was deleted meanwhile"))
}

fn has_applied(cluster: &Cluster, node: NodeId, revision: u64) -> bool {
    cluster.presence.get(&node).is_some_and(|presence| presence.applied_revision >= revision)
}

/// Waits for a node to put everything that is stored by now in force.
async fn confirm(plane: &Plane, cluster: ClusterId, node: NodeId, deadline: Instant) -> Confirmation {
    let revision = plane.demand_revision(cluster, node);
    plane.settle(cluster, |cluster| cluster.is_node_online(node)).await;
    let check = |cluster: &Cluster| match has_applied(cluster, node, revision) {
        true => Some(Confirmation::Applied),
        false => (!cluster.is_node_online(node)).then_some(Confirmation::Offline),
    };
    plane.wait_for(cluster, deadline, check).await.unwrap_or(Confirmation::TimedOut)
}
