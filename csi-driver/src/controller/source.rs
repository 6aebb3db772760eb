//! What a new volume is to be a clone of.

use tonic::Status;
use varve_crds::volume_state::{Resolved, VolumeStateSpec};
use varve_proto::v1::{VolumeOptions, create_volume_request};
use varve_types::size::human;

use super::{Controller, unless_gone};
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

pub(super) struct Source {
    pub(super) cluster: String,
    /// As Kubernetes knows it.
    pub(super) size_bytes: u64,
    pub(super) reduction: Reduction,
    pub(super) vdo_limit_bytes: Option<u64>,
    options: VolumeOptions,
}

pub(super) fn vdo_limit(reduction: Reduction, spec: &VolumeStateSpec) -> Option<u64> {
    spec.resolved.vdo_limit_bytes.or(reduction.most(spec.capacity_bytes))
}

impl Source {
    /// A clone has its source's bytes, and so whatever gives them their meaning.
    pub(super) fn admit(&self, asked: VolumeOptions, size_bytes: u64) -> Result<(), Status> {
        let differences = [
            ("encryption", asked.encrypted.is_some_and(|it| it != self.options.encrypted())),
            ("sector_size", asked.sector_bytes.is_some_and(|it| it != self.options.sector_bytes())),
            ("use of dm-vdo", (Reduction::of(Some(asked)) == Reduction::None) != (self.reduction == Reduction::None)),
        ];
        if let Some((what, _)) = differences.iter().find(|(_, differs)| *differs) {
            return Err(Status::invalid_argument(format!("the class and the source differ in their {what}")));
        }
        match self.vdo_limit_bytes.filter(|most| size_bytes > *most) {
            Some(most) => Err(Status::out_of_range(format!("the source's dm-vdo can grow to {}", human(most)))),
            None => Ok(()),
        }
    }
}

impl Controller {
    pub(super) async fn recorded_source(
        &self,
        resolved: &Resolved,
    ) -> Result<Option<create_volume_request::Source>, Status> {
        Ok(match (&resolved.source_snapshot, &resolved.source_volume) {
            (Some(id), _) => {
                Some(create_volume_request::Source::FromSnapshot(SnapshotHandle::parse("snapshot_id", id)?.key))
            }
            (_, Some(id)) => {
                // It may be gone, if this is a repeat.
                let named = Handle::parse(id)?.request();
                let copy = unless_gone(self.client.locate_volume(named.clone()).await)?;
                Some(create_volume_request::Source::FromVolume(copy.map_or(named.name, |copy| copy.id)))
            }
            (None, None) => None,
        })
    }

    pub(super) async fn inspect_source(&self, source: &[Option<String>; 2]) -> Result<Option<Source>, Status> {
        let (volume, size_bytes, options) = match source {
            [Some(id), _] => {
                let snapshot = self.client.get_snapshot(SnapshotHandle::parse("snapshot_id", id)?.request()).await?;
                (Handle::behind(&snapshot)?, snapshot.size_bytes, snapshot.options)
            }
            [_, Some(id)] => {
                let volume = self.client.locate_volume(Handle::parse(id)?.request()).await?;
                (Handle::of(&volume)?, volume.size_bytes, volume.options)
            }
            [None, None] => return Ok(None),
        };
        let reduction = Reduction::of(options);
        let size_bytes = reduction.inner(size_bytes);
        // Without its record, only the least of all limits is certain.
        let mut vdo_limit_bytes = reduction.most(0).map(|least| least.max(size_bytes));
        if reduction != Reduction::None
            && let Some(state) = self.records.with_handle(volume).await?
        {
            vdo_limit_bytes = vdo_limit(reduction, &state.spec);
        }
        let (cluster, options) = (volume.cluster.to_string(), options.unwrap_or_default());
        Ok(Some(Source { cluster, size_bytes, reduction, vdo_limit_bytes, options }))
    }
}
