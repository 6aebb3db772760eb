//! Long work, as it is stored. The order of fields and variants is the stored format.

use std::{collections::BTreeSet, fmt, time::Duration};

use serde::{Deserialize, Serialize};
use varve_types::{BackupId, DeviceId, NodeId, VolumeId};

/// Counts a cluster's tasks from 1. The newest is never removed, so no id is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskId(pub u64);

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    pub work: Work,
    /// What it is about, in words that outlast the thing itself.
    pub subject: String,
    pub started: Duration,
    /// Of the parts that are over. Nodes report those under way.
    pub tally: Tally,
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    Repair(DeviceId),
    DrainDevice(DeviceId),
    DrainNode(NodeId),
    Rebalance,
    Migrate {
        volume: VolumeId,
        to: NodeId,
        /// How long the node may take to be online and reached by the volume's hosts.
        patience: Duration,
    },
    /// Its pass has the number of the task.
    Scrub {
        owing: BTreeSet<DeviceId>,
        /// Devices that were away for too long, or were taken out of use.
        skipped: u32,
        /// If it is of one device, it says nothing of the cluster and does not put the next scrub off.
        only: Option<DeviceId>,
    },
    Flatten(VolumeId),
    Recode(VolumeId),
    Backup {
        of: BackupRef,
        policy: Option<String>,
    },
    Restore {
        from: BackupRef,
        to: VolumeId,
    },
    Verify(BackupRef),
}

/// A backup, by its place in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupRef {
    pub volume: VolumeId,
    pub id: BackupId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub bytes: u64,
    /// Shards that a scrub mended.
    pub repaired: u64,
    /// Shards that could not be made whole.
    pub lost: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub at: Duration,
    pub outcome: Outcome,
    /// Why it ended so, or empty.
    pub note: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Failed,
    Cancelled,
}

impl Work {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Repair(_) => "repair",
            Self::DrainDevice(_) | Self::DrainNode(_) => "drain",
            Self::Rebalance => "rebalance",
            Self::Migrate { .. } => "migrate",
            Self::Scrub { .. } => "scrub",
            Self::Flatten(_) => "flatten",
            Self::Recode(_) => "recode",
            Self::Backup { .. } => "backup",
            Self::Restore { .. } => "restore",
            Self::Verify(_) => "verify",
        }
    }
}

impl Tally {
    /// The counts come from nodes, so their sum may be anything.
    pub fn add(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.repaired = self.repaired.saturating_add(other.repaired);
        self.lost = self.lost.saturating_add(other.lost);
    }
}

impl Task {
    pub fn ended(&self, at: Duration, outcome: Outcome, note: impl Into<String>) -> Self {
        Self { end: Some(End { at, outcome, note: note.into() }), ..self.clone() }
    }
}
