//! Snapshots, and the work that volumes' heads owe, as they are stored. The order of fields and variants is the format.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use varve_types::{Action, BackupId, Cue, OrderNumber, Progress, Route, Scheme, SnapshotId, TransferId, VolumeId};

use super::{Cluster, Format, Purpose, TaskId, Volume};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: SnapshotId,
    /// Without one it is deleted, or was taken only for a clone, and it ends with its last clone.
    pub name: Option<String>,
    pub volume: VolumeId,
    pub created: Duration,
    /// These two are no lower than the volume's were at the cut, once it is taken.
    pub size_bytes: u64,
    pub format: Format,
    pub group: Option<Membership>,
    pub state: SnapshotState,
    pub loan: Loan,
    pub purpose: Purpose,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub name: String,
    pub cue: Cue,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SnapshotState {
    Taking,
    /// It waits for the others of its group, and fails if one of them does.
    Cut,
    Ready,
    Failed(String),
}

/// Whether its head keeps a snapshot's data in place for clones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loan {
    None,
    Asked(OrderNumber),
    /// With the image that clones start from.
    Granted(Vec<u8>),
    Refused(String),
}

/// What a volume was asked to be made from. It may be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Source {
    Snapshot(SnapshotId),
    Volume(VolumeId),
    Backup(BackupId),
}

/// Whatever keeps a volume open beside its hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agenda {
    /// Those that its head has not confirmed, in order.
    pub orders: Vec<(OrderNumber, Action)>,
    pub last_order: OrderNumber,
    pub is_flattening: bool,
    /// Until all its data has been rewritten, some may still have this scheme.
    pub former_scheme: Option<Scheme>,
    /// It may have space to give back, and stays open until it has settled.
    pub is_tidying: bool,
    /// What it was last opened for without a host or an order.
    pub tidied_for: Occasion,
    /// Each with the block before which it is known to be done.
    pub transfers: BTreeMap<TransferId, (Route, u64)>,
}

/// What a closed volume may be opened for, whenever it is new.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Occasion {
    pub scrub: Option<TaskId>,
    /// The sum of the groups' generations, at a time when no device was away and no slot was being handed over, or
    /// when a handover waited for a head. A handover's start and its end each raise it.
    pub generations: Option<u64>,
}

impl Agenda {
    pub fn push(&mut self, action: Action) -> OrderNumber {
        self.last_order.0 += 1;
        self.orders.push((self.last_order, action));
        self.is_tidying |= !matches!(action, Action::Take(_) | Action::Lend(_));
        self.last_order
    }

    pub fn is_empty(&self) -> bool {
        self.orders.is_empty()
            && self.transfers.is_empty()
            && !self.is_flattening
            && self.former_scheme.is_none()
            && !self.is_tidying
    }

    pub fn is_reverting(&self) -> bool {
        self.orders.iter().any(|(_, action)| matches!(action, Action::Revert(_)))
    }
}

impl Snapshot {
    /// Why no clone can be made of it.
    pub fn failure(&self) -> Option<&str> {
        match (&self.state, &self.loan) {
            (SnapshotState::Failed(why), _) | (_, Loan::Refused(why)) => Some(why),
            _ => None,
        }
    }

    pub fn image(&self) -> Option<&[u8]> {
        if let Loan::Granted(image) = &self.loan { Some(image) } else { None }
    }
}

impl Cluster {
    /// An id does for a name, since no name looks like one.
    pub fn snapshot_named(&self, name: &str) -> Option<&Snapshot> {
        let id = self.snapshot_names.get(name).copied().or_else(|| name.parse().ok())?;
        self.snapshots.get(&id).filter(|snapshot| snapshot.name.is_some())
    }

    pub fn snapshot_group<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Snapshot> {
        let is_member = move |snapshot: &&Snapshot| snapshot.group.as_ref().is_some_and(|group| group.name == name);
        self.snapshots.values().filter(is_member)
    }

    pub fn origin_of(&self, volume: &Volume) -> Option<&Snapshot> {
        volume.origin.map(|origin| &self.snapshots[&origin])
    }

    /// The volume, and those whose segments it may read.
    pub fn lineage<'a>(&'a self, volume: &'a Volume) -> impl Iterator<Item = &'a Volume> {
        let source = |volume: &&Volume| self.origin_of(volume).map(|origin| &self.volumes[&origin.volume]);
        std::iter::successors(Some(volume), source).take(self.volumes.len() + 1)
    }

    /// The snapshot of a clone whose head has nothing to start from yet.
    pub fn awaited_origin(&self, volume: &Volume) -> Option<&Snapshot> {
        self.origin_of(volume).filter(|origin| origin.image().is_none())
    }

    pub fn progress_of(&self, volume: &Volume) -> Option<&Progress> {
        self.head_report(volume)?.progress.as_ref()
    }
}
