//! Backups, replication and recovery, as they are stored. The order of fields and variants is the format.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use varve_backup::retention::Retention;
use varve_types::{
    BackupStore, ClusterId, GroupId, Route, SecretText, SnapshotId, TransferId, TransferReport, VolumeId,
};

use super::{Cluster, Snapshot, SnapshotState, Volume};

/// What a cluster has for all its volumes.
#[derive(Clone, Debug, Default)]
pub struct Provisions {
    pub store: Option<BackupStore>,
    pub backup_policies: BTreeMap<String, BackupPolicy>,
    pub pairs: BTreeMap<String, Pair>,
    pub replication_policies: BTreeMap<String, ReplicationPolicy>,
    pub recovery: RecoveryRecord,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupPolicy {
    pub id: Uuid,
    pub name: String,
    pub retention: Retention,
    pub last_backup: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pair {
    pub id: Uuid,
    pub name: String,
    pub partner: Partner,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Partner {
    /// Of this control plane. Its pair has the same name.
    Local(ClusterId),
    Remote(Remote),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub urls: Vec<String>,
    pub authority: String,
    pub certificate: String,
    pub key: SecretText,
    /// Empty for the usual one.
    pub server_name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicationPolicy {
    pub id: Uuid,
    pub name: String,
    pub pair: String,
    pub cadence: Cadence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cadence {
    pub interval: Duration,
    /// How many rounds the replica keeps.
    pub retention: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryRecord {
    pub stage: Option<RecoveryStage>,
    /// New groups get higher ids. A device that missed the recovery may hold groups that nobody has heard of.
    pub last_spent_group: GroupId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RecoveryStage {
    /// A copy of the records is being written.
    Importing,
    AwaitingDevices,
}

/// What one volume has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    pub labels: BTreeMap<String, String>,
    /// Each with the time from which its next backup counts.
    pub backup_policies: BTreeMap<String, Duration>,
    pub is_restoring: bool,
    /// If it is or was a replica, the volume whose UUID it shows to hosts.
    pub original: Option<VolumeId>,
    pub mirror: Option<Mirror>,
}

/// One of the two copies of a replicated volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mirror {
    pub pair: String,
    pub policy: String,
    /// In force unless this cluster has the policy.
    pub cadence: Cadence,
    pub group: Option<String>,
    pub side: Side,
    pub at_origin: bool,
    /// The origin's promotions give even ones and the target's odd ones, so two primaries never tie.
    pub term: u64,
    /// The round from which it was last promoted.
    pub began_at: Option<SnapshotId>,
    pub partner: Option<(ClusterId, VolumeId)>,
    /// The moment that the last complete round shows.
    pub synced_at: Option<Duration>,
}

/// With `hands_over`, the other copy promotes itself once it has the last round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    Primary,
    /// It takes no new host, and is demoted once the last has gone.
    Leaving {
        hands_over: bool,
    },
    /// Nothing has been written since `last` was ordered.
    Demoted {
        last: SnapshotId,
        hands_over: bool,
    },
    /// It equals `rests_on`, if that is set. If it `is_complete`, so does the other copy.
    Secondary {
        rests_on: Option<SnapshotId>,
        is_complete: bool,
    },
    /// It may have writes that the other copy lacks, so nothing overwrites it until it is resynced.
    Deposed,
}

/// Why a snapshot was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    #[default]
    User,
    /// It has the backup's id.
    Backup,
    /// `number` orders the rounds that this copy has. Those of a group's volumes that show one moment share a `cut`.
    Round { number: u64, cut: Uuid },
}

impl Side {
    /// Whether it sends.
    pub fn leads(self) -> bool {
        matches!(self, Self::Primary | Self::Leaving { .. } | Self::Demoted { .. })
    }
}

impl Volume {
    pub fn identity(&self) -> VolumeId {
        self.protection.original.unwrap_or(self.id)
    }

    pub fn side(&self) -> Option<Side> {
        self.protection.mirror.as_ref().map(|mirror| mirror.side)
    }

    /// Why it takes no host, and no snapshot or other order from a user. It reads on from the volume's name.
    pub fn why_unusable(&self) -> Option<&'static str> {
        match self.side() {
            _ if self.protection.is_restoring => Some("is still being restored"),
            None | Some(Side::Primary | Side::Leaving { .. }) => None,
            Some(Side::Demoted { .. }) => Some("has been demoted: promote it, or use its replica"),
            Some(Side::Secondary { .. }) => Some("is a replica: promote it, or clone one of its snapshots"),
            Some(Side::Deposed) => Some("has been replaced by its replica: use that, or fail back"),
        }
    }

    /// The snapshot of the round that it is sending.
    pub fn offered(&self) -> Option<SnapshotId> {
        self.agenda.transfers.values().find_map(|(route, _)| match route {
            Route::Offer { snapshot, .. } => Some(*snapshot),
            _ => None,
        })
    }
}

impl Cluster {
    pub fn is_recovering(&self) -> bool {
        self.provisions.recovery.stage.is_some()
    }

    /// The rounds that a copy has, oldest first, each with its number and its cut.
    pub fn rounds_of(&self, volume: VolumeId) -> Vec<(u64, Uuid, &Snapshot)> {
        let round = |snapshot| match snapshot {
            &Snapshot { purpose: Purpose::Round { number, cut }, name: Some(_), .. } => Some((number, cut, snapshot)),
            _ => None,
        };
        let mut rounds: Vec<_> = self.snapshots_of(volume).filter_map(round).collect();
        rounds.sort_by_key(|(number, ..)| *number);
        rounds
    }

    /// Those that are whole.
    pub fn ready_rounds_of(&self, volume: VolumeId) -> Vec<(u64, Uuid, &Snapshot)> {
        self.rounds_of(volume).into_iter().filter(|(.., round)| round.state == SnapshotState::Ready).collect()
    }

    pub fn cadence_of(&self, mirror: &Mirror) -> Cadence {
        let own = self.provisions.replication_policies.get(&mirror.policy).filter(|policy| policy.pair == mirror.pair);
        own.map_or(mirror.cadence, |policy| policy.cadence)
    }

    pub fn transfer_report(&self, volume: &Volume, id: TransferId) -> Option<&TransferReport> {
        self.progress_of(volume)?.transfers.get(&id)
    }
}
