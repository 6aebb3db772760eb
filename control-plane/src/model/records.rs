//! What is stored. The order of fields and variants here is the stored format: see `codec.rs` before changing it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::RangeInclusive,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use varve_types::{
    BackupStore, Ceilings, ClusterId, DeviceId, Epoch, Generation, GroupId, JournalSet, Layout, NodeId, PeerKey,
    PoolId, Scheme, Sharing, SnapshotId, VolumeId,
};

use super::{
    Agenda, BackupPolicy, Keyring, Options, Pair, Protection, RecoveryRecord, ReplicationPolicy, Settings, Snapshot,
    Source, Task, TaskId, WrappedKey,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a record is taken apart as soon as it is stored")]
pub enum Record {
    Cluster(ClusterSpec),
    Node(Node),
    Device(Device),
    Pool(Pool),
    Group(Group),
    Volume(Volume),
    /// Permanent: a device may come back with the volume's data at any time.
    Tombstone(VolumeId),
    /// A node that is to hold no data and no export.
    Drained(NodeId),
    Task(Task),
    /// What the next scheduled scrub counts from.
    ScrubbedAt(Duration),
    Snapshot(Snapshot),
    Keyring(Keyring),
    Standing(Standing),
    BackupStore(Option<BackupStore>),
    BackupPolicy(BackupPolicy),
    Pair(Pair),
    ReplicationPolicy(ReplicationPolicy),
    Recovery(RecoveryRecord),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterSpec {
    pub id: ClusterId,
    pub name: String,
    pub layout: Layout,
    #[serde(with = "StoredPeerKey")]
    pub peer_key: PeerKey,
    pub settings: Settings,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PeerKey")]
struct StoredPeerKey([u8; 32]);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: String,
    pub failure_domain: Option<String>,
    pub peer_address: SocketAddr,
    pub nvme_address: SocketAddr,
    /// How many nodes joined before it.
    pub number: u16,
    pub reactors: u8,
}

/// How far an operator has taken a node out of service, short of draining it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub node: NodeId,
    /// It is to head no volume.
    pub is_suspended: bool,
    /// It stays stopped for as long as there is any.
    pub stopped_for: BTreeSet<String>,
}

/// `node` and `path` say where it was last seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub id: DeviceId,
    pub node: NodeId,
    pub path: String,
    pub size_bytes: u64,
    pub duty: Duty,
    /// It is out of use and nothing depends on it any more. The record stays, in case it comes back.
    pub removed: bool,
    /// It may not have its share of the data yet.
    pub fresh: bool,
    /// It was once on another node, and may hold that node's volumes without parity.
    pub has_moved: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Duty {
    Active,
    /// Given up on by the control plane. It is active again as soon as it is online.
    Lost,
    /// To be emptied, by an operator's wish.
    Drained,
    /// Declared gone by an operator, so nothing waits for it.
    Condemned,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub id: PoolId,
    pub name: String,
    pub layout: Layout,
    /// Unless it is set, a write needs m+1 copies.
    pub min_copies: Option<u8>,
    pub limits: PoolLimits,
    /// For new volumes.
    pub defaults: Options,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolLimits {
    /// For the sum of its volumes' sizes.
    pub capacity_bytes: Option<u64>,
    pub max_volume_bytes: Option<u64>,
    /// For its volumes together.
    pub ceilings: Ceilings,
    /// Empty allows all.
    pub allowed_hosts: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub id: GroupId,
    pub generation: Generation,
    pub layout: Layout,
    /// The data slots, then the parity slots.
    pub slots: Vec<DeviceId>,
    /// For each slot whose device still lacks shards.
    pub handovers: BTreeMap<usize, Handover>,
}

/// [`varve_types::Handover`], and what it is for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    pub from: Vec<DeviceId>,
    pub since: Generation,
    /// The task that gets the credit. It may have been cancelled and forgotten.
    pub task: Option<TaskId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub name: String,
    pub pool: PoolId,
    pub size_bytes: u64,
    pub layout: Layout,
    /// From 1 to m+1.
    pub min_copies: u8,
    pub nqn: String,
    /// Always among the exports.
    pub head: NodeId,
    /// The standby that takes over once the head has resigned.
    pub successor: Option<NodeId>,
    pub exports: Vec<Export>,
    /// The range of controller ids to try first for the next export.
    pub next_id_range: u16,
    /// The open epoch, while its head is asked for a better journal set.
    pub rejournal: Option<Epoch>,
    pub hosts: BTreeSet<String>,
    /// The highest grant. Its epoch is never below the activated one.
    pub granted: Option<Tenure>,
    pub activated: Option<Activated>,
    pub format: Format,
    /// The highest that a caller has given with a change to `hosts`.
    pub generation: u64,
    pub source: Option<Source>,
    /// The snapshot whose blocks it reads, until it has been flattened.
    pub origin: Option<SnapshotId>,
    /// It is deleted, and kept for its snapshots. Its name is free.
    pub is_hidden: bool,
    pub agenda: Agenda,
    pub options: Options,
    /// Set if and only if it is encrypted.
    pub key: Option<WrappedKey>,
    pub sharing: Option<Sharing>,
    /// Those of `hosts` that may not write.
    pub readers: BTreeSet<String>,
    pub protection: Protection,
}

/// What whoever mounts a volume has recorded of it. It only ever advances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Format {
    Never,
    /// A filesystem is being made, and nothing has used it.
    Begun,
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub node: NodeId,
    pub controller_ids: RangeInclusive<u16>,
}

/// One epoch: who got it, and where its journal is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenure {
    pub epoch: Epoch,
    pub node: NodeId,
    #[serde(with = "StoredJournalSet")]
    pub journal: JournalSet,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "JournalSet")]
struct StoredJournalSet {
    members: Vec<DeviceId>,
    write_quorum: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activated {
    pub tenure: Tenure,
    /// The epoch that it took over from. It tells a repeated activation from a different one.
    pub recovered: Epoch,
    /// Set once the epoch is closed, when it replaces the journal as the volume's newest state.
    pub root: Option<Vec<u8>>,
}

impl Pool {
    pub fn min_copies_for(&self, scheme: Scheme) -> u8 {
        self.min_copies.unwrap_or(u8::MAX).min(scheme.parity() + 1)
    }
}

impl Group {
    /// The devices that may hold the slot's shards, newest first.
    pub fn holders_of(&self, slot: usize) -> impl Iterator<Item = DeviceId> {
        let earlier = self.handovers.get(&slot).into_iter().flat_map(|handover| &handover.from);
        [self.slots[slot]].into_iter().chain(earlier.copied())
    }

    pub fn holders(&self) -> impl Iterator<Item = DeviceId> {
        self.slots.iter().chain(self.handovers.values().flat_map(|handover| &handover.from)).copied()
    }
}

impl Volume {
    /// How many it should have, if it has parity.
    pub const STANDBYS: usize = 2;

    pub fn standbys(&self) -> impl Iterator<Item = NodeId> {
        self.exports.iter().map(|export| export.node).filter(|node| *node != self.head)
    }

    pub fn is_exported_by(&self, node: NodeId) -> bool {
        self.exports.iter().any(|export| export.node == node)
    }

    pub fn most_journal_members(&self) -> usize {
        2 * usize::from(self.layout.scheme.parity()) + 1
    }

    /// The members of the highest grant, while that may be in use.
    pub fn granted_journal(&self) -> &[DeviceId] {
        self.granted.as_ref().filter(|_| self.is_assigned()).map_or(&[], |tenure| &tenure.journal.members)
    }

    /// The last activated epoch, or 0.
    pub fn epoch(&self) -> Epoch {
        self.activated.as_ref().map_or(Epoch(0), |activated| activated.tenure.epoch)
    }

    /// The last activated epoch, unless it was closed.
    pub fn open_tenure(&self) -> Option<&Tenure> {
        self.activated.as_ref().filter(|activated| activated.root.is_none()).map(|activated| &activated.tenure)
    }

    /// Whether it should be open.
    pub fn is_wanted(&self) -> bool {
        !self.hosts.is_empty() || !self.agenda.is_empty()
    }

    /// Whether its exporters have work to do, if only a journal to close.
    pub fn is_assigned(&self) -> bool {
        self.is_wanted() || self.open_tenure().is_some()
    }
}
