//! Making a volume, with its key.

use std::sync::Arc;

use tokio::time::Instant;
use tonic::Status;
use tracing::info;
use varve_proto::{
    ConvertError,
    v1::{self, create_volume_request::Source},
};
use varve_types::{ClusterId, SnapshotId, StripSize, VolumeId};

use super::{publish, snapshots};
use crate::{
    PlaneError,
    decide::{
        Ensured, Refusal,
        clones::CloneOf,
        volumes::{self, NewVolume},
    },
    keeper::Keeper,
    model::Cluster,
    plane::Plane,
    wire::wishes,
};

/// More than one is needed only if the wrapping key is replaced at that very moment.
const MOST_KEYS: usize = 3;

pub(super) async fn create_volume(
    plane: &Arc<Plane>,
    keeper: &Keeper,
    cluster: ClusterId,
    request: v1::CreateVolumeRequest,
) -> Result<v1::CreateVolumeResponse, Status> {
    let v1::CreateVolumeRequest {
        name,
        size_bytes,
        pool,
        scheme,
        strip_bytes,
        id,
        preferred_node,
        source,
        options,
        labels,
        ..
    } = request;
    let asked_id = publish::volume_id(id)?;
    let clone_of = source.map(|source| match source {
        Source::FromSnapshot(name) => CloneOf::Snapshot(name),
        Source::FromVolume(name) => CloneOf::Volume(name, SnapshotId::random()),
    });
    let scheme = scheme.map(TryInto::try_into).transpose()?;
    let strip = strip_bytes.map(StripSize::new).transpose().map_err(ConvertError::from)?;
    let id = asked_id.unwrap_or_else(VolumeId::random);
    let new = NewVolume {
        id,
        name: name.clone(),
        size_bytes,
        pool,
        scheme,
        strip,
        preferred_node,
        clone_of,
        wishes: wishes(options)?,
        key: None,
        labels: labels.into_iter().collect(),
    };
    plane.settle(cluster, Cluster::is_everyone_online).await;
    let Ensured { id, created } = record(plane, keeper, cluster, new).await?;
    if asked_id.is_some_and(|asked| asked != id) {
        return Err(Refusal::Exists { kind: "volume", name, differs: format!("the id {id}") }.into());
    }
    // Its layout may be new. If the caller leaves before this ends, publishing does the same.
    plane.reconcile(cluster).await?;
    snapshots::until_cloned(plane, cluster, id, Instant::now() + publish::COURTESY_WAIT).await?;
    let volume = publish::described(plane, cluster, id)?;
    if created {
        info!(volume = volume.name, %id, head = volume.head, "volume created");
    }
    Ok(v1::CreateVolumeResponse { volume: Some(volume), created })
}

/// The key store is asked only once all else is known to be in order.
async fn record(
    plane: &Arc<Plane>,
    keeper: &Keeper,
    cluster: ClusterId,
    mut new: NewVolume,
) -> Result<Ensured<VolumeId>, Status> {
    let mut keys = 0..MOST_KEYS;
    loop {
        let attempt = new.clone();
        match plane.change(cluster, move |cluster| volumes::create(cluster, &attempt)).await {
            Err(PlaneError::Refused(Refusal::NeedsKey)) if keys.next().is_some() => {
                new.key = Some(keeper.wrap(cluster, None).await?);
            }
            outcome => return Ok(outcome?),
        }
    }
}
