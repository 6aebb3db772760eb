//! Every decision, as a function from the state to the changes to store.
//!
//! Ids and keys come in as arguments. A refusal changes nothing, and a decision that is repeated once its changes are
//! applied asks for no more.

mod allowances;
pub mod backups;
pub(crate) mod batch;
pub mod clones;
pub mod clusters;
mod cover;
pub mod desired;
pub mod duties;
pub mod epochs;
mod evacuate;
mod exports;
pub mod groups;
mod handovers;
mod heads;
pub mod health;
mod journals;
pub mod keyring;
pub mod members;
pub mod migrate;
pub mod options;
pub mod orders;
pub mod outage;
pub mod publications;
pub mod rebalance;
pub mod recovery;
mod redundancy;
mod refusal;
pub mod replication;
pub mod rework;
pub mod scrub;
mod snapshot_groups;
pub mod snapshots;
mod spread;
pub mod standing;
pub mod steer;
mod survey;
pub mod tasks;
pub mod transfers;
pub mod volumes;

pub use refusal::Refusal;
pub use survey::total;
use varve_types::{ClusterId, VolumeId};

use crate::model::{Change, Cluster, Record, Volume};

/// The most changes in one decision. It leaves room in a store transaction.
pub const MAX_CHANGES: usize = 120;

/// Changes to one cluster that are stored together or not at all, and the answer once they are.
#[derive(Debug)]
#[must_use]
pub struct Decision<T> {
    pub cluster: ClusterId,
    pub changes: Vec<Change>,
    pub outcome: T,
}

impl<T> Decision<T> {
    fn new(cluster: &Cluster, changes: Vec<Change>, outcome: T) -> Self {
        Self { cluster: cluster.spec.id, changes, outcome }
    }

    fn unchanged(cluster: &Cluster, outcome: T) -> Self {
        Self::new(cluster, Vec::new(), outcome)
    }

    pub fn map<U>(self, map: impl FnOnce(T) -> U) -> Decision<U> {
        Decision { cluster: self.cluster, changes: self.changes, outcome: map(self.outcome) }
    }

    /// The last version of that volume among its changes.
    fn volume_mut(&mut self, id: VolumeId) -> Option<&mut Volume> {
        self.changes.iter_mut().rev().find_map(|change| match change {
            Change::Put(Record::Volume(volume)) if volume.id == id => Some(volume),
            _ => None,
        })
    }

    fn put(cluster: &Cluster, record: Record, outcome: T) -> Self {
        Self::new(cluster, vec![Change::Put(record)], outcome)
    }
}

/// Something that exists as asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ensured<Id> {
    pub id: Id,
    /// False if it was there already.
    pub created: bool,
}

fn unfit(volume: &Volume, why: impl Into<String>) -> Refusal {
    Refusal::VolumeUnfit { name: volume.name.clone(), why: why.into() }
}

fn check_usable(volume: &Volume) -> Result<(), Refusal> {
    volume.why_unusable().map_or(Ok(()), |why| Err(unfit(volume, why)))
}

fn check_room(what: &'static str, count: usize, limit: usize) -> Result<(), Refusal> {
    if count < limit { Ok(()) } else { Err(Refusal::Limit { what, limit }) }
}
