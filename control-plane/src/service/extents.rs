//! Asking a volume's head which blocks a snapshot has. An inquiry lasts for as long as its caller waits.

use tonic::Status;
use varve_proto::v1;
use varve_types::{BLOCK_BYTES, ClusterId, Inquiry, InquiryId, VolumeId};

use super::{
    publish::deadline,
    snapshots::{conclude, overdue},
};
use crate::{
    decide::{Refusal, snapshots::find_ready},
    model::Cluster,
    plane::{Plane, Reach},
};

const BLOCK: u64 = BLOCK_BYTES as u64;

struct Asked<'a> {
    plane: &'a Plane,
    cluster: ClusterId,
    volume: VolumeId,
    id: InquiryId,
}

impl Asked<'_> {
    /// False if the volume has too many.
    fn pose(&self, inquiry: Inquiry) -> bool {
        self.plane.update(|current| {
            let open = current.state.cluster_mut(self.cluster).inquiries.entry(self.volume).or_default();
            (Reach::Nodes, open.len() < Inquiry::MAX_OPEN && open.insert(self.id, inquiry).is_none())
        })
    }
}

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        self.plane.update(|current| {
            let inquiries = &mut current.state.cluster_mut(self.cluster).inquiries;
            inquiries.entry(self.volume).or_default().remove(&self.id);
            (Reach::Nodes, inquiries.retain(|_, open| !open.is_empty()))
        });
    }
}

pub(super) async fn list(
    plane: &Plane,
    cluster: ClusterId,
    request: v1::ListExtentsRequest,
) -> Result<v1::ListExtentsResponse, Status> {
    let (volume, size_bytes, inquiry) = plane.read(cluster, |cluster| {
        let snapshot = find_ready(cluster, &request.snapshot)?;
        let base = (!request.base.is_empty()).then(|| find_ready(cluster, &request.base)).transpose()?;
        if base.is_some_and(|base| base.volume != snapshot.volume) {
            let why = format!("is not of the same volume as {}", request.snapshot);
            return Err(Refusal::SnapshotUnfit { name: request.base.clone(), why });
        }
        let from_block = request.offset.min(snapshot.size_bytes) / BLOCK;
        Ok((
            snapshot.volume,
            snapshot.size_bytes,
            Inquiry { snapshot: snapshot.id, base: base.map(|it| it.id), from_block },
        ))
    })?;
    let id = getrandom::u64().map(InquiryId).map_err(|error| Status::internal(format!("no entropy: {error}")))?;
    let asked = Asked { plane, cluster, volume, id };
    if !asked.pose(inquiry) {
        return Err(Status::resource_exhausted(format!("a volume answers {} such calls at once", Inquiry::MAX_OPEN)));
    }
    let judge = |cluster: &Cluster| {
        let volume =
            cluster.volumes.get(&volume).ok_or_else(|| Status::aborted("the snapshot was deleted meanwhile"))?;
        match cluster.progress_of(volume).and_then(|progress| progress.answers.get(&id)) {
            Some(answer) => answer.clone().map_err(|why| Status::aborted(format!("volume {}: {why}", volume.name))),
            None => Err(overdue(cluster, volume, "the extents are not listed yet")),
        }
    };
    let found = conclude(plane, cluster, deadline(None), judge).await?;
    // The base may be of a time when the volume was larger.
    let bytes = |block: u64| block.saturating_mul(BLOCK).min(size_bytes);
    let extents = found
        .ranges
        .iter()
        .map(|range| v1::Range { start: bytes(range.start.max(inquiry.from_block)), end: bytes(range.end) });
    Ok(v1::ListExtentsResponse {
        extents: extents.filter(|range| range.start < range.end).collect(),
        next_offset: found.resume_at.map(bytes).filter(|offset| *offset < size_bytes),
        size_bytes,
    })
}
