//! What a new volume is to be a clone of.

use tonic::Status;
use varve_crds::volume_state::Resolved;
use varve_proto::v1::create_volume_request;

use super::Controller;
use crate::{
    Handle,
    handle::SnapshotHandle,
    reduction::Reduction,
    v1::{self, volume_content_source::Type},
};

/// The handles of a snapshot and of a volume, as a [`Resolved`] has them. At most one is set.
pub(super) fn asked_for(request: &v1::CreateVolumeRequest) -> Result<[Option<String>; 2], Status> {
    match request.volume_content_source.as_ref().map(|source| &source.r#type) {
        None => Ok([None, None]),
        Some(Some(Type::Snapshot(source))) => Ok([Some(source.snapshot_id.clone()), None]),
        Some(Some(Type::Volume(source))) => Ok([None, Some(source.volume_id.clone())]),
        Some(None) => Err(Status::invalid_argument("volume_content_source names neither a snapshot nor a volume")),
    }
}

pub(super) fn recorded(resolved: &Resolved) -> Result<Option<create_volume_request::Source>, Status> {
    Ok(match (&resolved.source_snapshot, &resolved.source_volume) {
        (Some(id), _) => {
            Some(create_volume_request::Source::FromSnapshot(SnapshotHandle::parse("snapshot_id", id)?.key))
        }
        (_, Some(id)) => Some(create_volume_request::Source::FromVolume(Handle::parse(id)?.volume.to_string())),
        (None, None) => None,
    })
}

pub(super) struct Source {
    pub(super) cluster: String,
    /// As Kubernetes knows it.
    pub(super) size_bytes: u64,
    pub(super) reduction: Reduction,
}

impl Controller {
    pub(super) async fn inspect_source(&self, source: &[Option<String>; 2]) -> Result<Option<Source>, Status> {
        let (cluster, size_bytes, options) = match source {
            [Some(id), _] => {
                let snapshot = self.client.get_snapshot(SnapshotHandle::parse("snapshot_id", id)?.request()).await?;
                (snapshot.cluster_id, snapshot.size_bytes, snapshot.options)
            }
            [_, Some(id)] => {
                let volume = self.client.get_volume(Handle::parse(id)?.request()).await?;
                (volume.cluster_id, volume.size_bytes, volume.options)
            }
            [None, None] => return Ok(None),
        };
        let reduction = Reduction::of(options);
        Ok(Some(Source { cluster, size_bytes: reduction.inner(size_bytes), reduction }))
    }
}
