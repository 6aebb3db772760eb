//! What a clone starts from, and when it stops needing that.

use varve_proto::limits::MAX_CLONE_DEPTH;
use varve_types::{SnapshotId, VolumeId};

use super::{Decision, Refusal, batch::Batch, check_room, check_usable, snapshots, unfit, volumes};
use crate::model::{Change, Cluster, Loan, Record, Snapshot, Source, Volume};

/// By name.
#[derive(Clone, Debug)]
pub enum CloneOf {
    Snapshot(String),
    /// With an id for the snapshot that is taken for the purpose.
    Volume(String, SnapshotId),
}

impl CloneOf {
    /// Whether an existing volume is what this asks for. A source that is gone can be told only by its id.
    pub(super) fn fits(asked: Option<&Self>, cluster: &Cluster, source: Option<Source>) -> bool {
        match (asked, source) {
            (None, None) => true,
            (Some(Self::Snapshot(name)), Some(Source::Snapshot(id))) => {
                cluster.snapshot_names.get(name).copied().or(name.parse().ok()) == Some(id)
            }
            (Some(Self::Volume(name, _)), Some(Source::Volume(id))) => {
                cluster.volume_names.get(name).copied().or(name.parse().ok()) == Some(id)
            }
            _ => false,
        }
    }
}

pub(super) struct Origin<'a> {
    pub(super) source: Source,
    pub(super) owner: &'a Volume,
    pub(super) snapshot: Snapshot,
    /// To be stored together with the clone.
    pub(super) changes: Vec<Change>,
}

pub(super) fn origin<'a>(cluster: &'a Cluster, asked: &CloneOf) -> Result<Origin<'a>, Refusal> {
    let origin = match asked {
        CloneOf::Snapshot(name) => {
            let snapshot = snapshots::find_ready(cluster, name)?.clone();
            let (source, owner) = (Source::Snapshot(snapshot.id), &cluster.volumes[&snapshot.volume]);
            // What stood in the way may have passed, while a clone that nobody waited for keeps the refusal on record.
            let asked_again = matches!(snapshot.loan, Loan::Refused(_))
                .then(|| Change::Put(Record::Snapshot(Snapshot { loan: Loan::None, ..snapshot.clone() })));
            Origin { source, owner, snapshot, changes: asked_again.into_iter().collect() }
        }
        CloneOf::Volume(name, id) => {
            let owner = volumes::find(cluster, name)?;
            check_usable(owner)?;
            let (volume, snapshot) = snapshots::begin(cluster, owner, *id)?;
            let changes = [Record::Volume(volume), Record::Snapshot(snapshot.clone())].map(Change::Put).into();
            Origin { source: Source::Volume(owner.id), owner, snapshot, changes }
        }
    };
    // Both move blocks, which a loan forbids.
    if origin.owner.agenda.is_flattening || origin.owner.agenda.former_scheme.is_some() {
        return Err(unfit(origin.owner, "is being flattened or given another scheme: wait for that task"));
    }
    let depth = cluster.lineage(origin.owner).count() - 1;
    check_room("clones of clones in a row without flattening", depth, MAX_CLONE_DEPTH)?;
    Ok(origin)
}

/// Removes a clone that could not be made. It never had data, so it needs no tombstone, and its id stays usable.
pub fn discard_failed(cluster: &Cluster, id: VolumeId) -> Decision<()> {
    let origin = cluster.volumes.get(&id).and_then(|volume| cluster.awaited_origin(volume));
    Decision::new(
        cluster,
        origin.and_then(Snapshot::failure).map(|_| Change::RemoveVolume(id)).into_iter().collect(),
        (),
    )
}

pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    for volume in cluster.restless() {
        let Some(origin) = cluster.origin_of(volume).filter(|_| !batch.is_full()) else { continue };
        // Its source may have been formatted between the request and the cut.
        if volume.format < origin.format {
            batch.put(Record::Volume(Volume { format: origin.format, ..volume.clone() }));
        } else if cluster.progress_of(volume).is_some_and(|progress| !progress.borrows) {
            batch.put(Record::Volume(Volume { origin: None, ..volume.clone() }));
        }
    }
}
