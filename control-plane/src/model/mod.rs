//! The state of every cluster.
//!
//! - Stored state changes only through [`State::apply`].
//! - Every id in a record names another record of the same cluster. Nodes, devices and groups are never removed.

mod attention;
mod devices;
mod events;
mod index;
mod keys;
mod label;
mod load;
mod memo;
mod options;
mod presence;
mod protection;
mod records;
mod settings;
mod snapshots;
mod tasks;
mod volume_watch;
mod watch;

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

pub use devices::{DeviceStatus, Domain, Fullness};
pub use events::{Event, Events, Severity};
pub(crate) use keys::cipher;
pub use keys::{Keyring, Unwrapped, WrappedKey, Wrapper};
pub use label::Label;
pub use load::{Counts, Load};
pub use memo::{Memo, Survey, TaskNote};
pub use options::{Options, Reduction, Wishes};
pub use presence::{News, Presence, Stage};
pub use protection::{
    BackupPolicy, Cadence, Mirror, Pair, Partner, Protection, Provisions, Purpose, RecoveryRecord, RecoveryStage,
    Remote, ReplicationPolicy, Side,
};
pub use records::{
    Activated, ClusterSpec, Device, Duty, Export, Format, Group, Handover, Node, Pool, PoolLimits, Record, Standing,
    Tenure, Volume,
};
pub use settings::Settings;
pub use snapshots::{Agenda, Loan, Membership, Occasion, Snapshot, SnapshotState, Source};
pub use tasks::{BackupRef, End, Outcome, Tally, Task, TaskId, Work};
use varve_proto::limits::MAX_NODES;
use varve_types::{
    ClusterId, CopyReport, DeviceId, GroupId, Inquiry, InquiryId, NodeId, PoolId, ScrubReport, SnapshotId, VolumeId,
};
pub use volume_watch::{BackOff, VolumeWatch};
pub use watch::{NodeWatch, Watch};

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly every change is a put, and none is kept")]
pub enum Change {
    Put(Record),
    RemovePool(PoolId),
    RemoveVolume(VolumeId),
    RemoveDrained(NodeId),
    RemoveTask(TaskId),
    RemoveSnapshot(SnapshotId),
    RemoveBackupPolicy(String),
    RemovePair(String),
    RemoveReplicationPolicy(String),
}

#[derive(Clone, Debug, Default)]
pub struct State {
    pub clusters: BTreeMap<ClusterId, Cluster>,
}

#[derive(Clone, Debug)]
pub struct Cluster {
    pub spec: ClusterSpec,
    pub nodes: BTreeMap<NodeId, Node>,
    pub devices: BTreeMap<DeviceId, Device>,
    pub pools: BTreeMap<PoolId, Pool>,
    pub groups: BTreeMap<GroupId, Group>,
    /// The groups as nodes are told of them. It follows from the records of groups, devices and nodes alone.
    pub mapped_groups: OnceCell<Arc<BTreeMap<GroupId, varve_types::Group>>>,
    pub volumes: BTreeMap<VolumeId, Volume>,
    /// Without the hidden ones.
    pub volume_names: BTreeMap<String, VolumeId>,
    pub snapshots: BTreeMap<SnapshotId, Snapshot>,
    pub snapshot_names: BTreeMap<String, SnapshotId>,
    pub tombstones: BTreeSet<VolumeId>,
    pub drained: BTreeSet<NodeId>,
    pub standings: BTreeMap<NodeId, Standing>,
    pub tasks: BTreeMap<TaskId, Task>,
    pub scrubbed_at: Option<Duration>,
    pub keyring: Keyring,
    pub provisions: Provisions,
    labels: BTreeMap<VolumeId, Arc<[u8]>>,
    /// The closed volumes that have data, and whose label on the devices is out of date.
    pub unlabelled: BTreeSet<VolumeId>,
    pub memo: Memo,
    pub load: Load,
    index: index::Index,
    attention: attention::Attention,
    pub unwrapped: Unwrapped,
    /// One for each caller that waits for an answer. No volume has an empty list.
    pub inquiries: BTreeMap<VolumeId, BTreeMap<InquiryId, Inquiry>>,
    pub presence: BTreeMap<NodeId, Presence>,
    pub watch: Watch,
    /// When it was last observed.
    pub now: Duration,
}

impl State {
    /// A cluster's own record comes before any other change to it.
    pub fn apply(&mut self, cluster: ClusterId, change: Change) {
        if let Change::Put(Record::Cluster(spec)) = &change {
            self.clusters.entry(cluster).or_insert_with(|| Cluster::new(spec.clone()));
        }
        self.cluster_mut(cluster).apply(change);
    }

    /// Clusters are never removed, so an id that was once looked up stays good.
    pub fn cluster_mut(&mut self, id: ClusterId) -> &mut Cluster {
        self.clusters.get_mut(&id).expect("a known cluster")
    }
}

impl Cluster {
    fn new(spec: ClusterSpec) -> Self {
        Self {
            spec,
            nodes: BTreeMap::new(),
            devices: BTreeMap::new(),
            pools: BTreeMap::new(),
            groups: BTreeMap::new(),
            mapped_groups: OnceCell::new(),
            volumes: BTreeMap::new(),
            volume_names: BTreeMap::new(),
            snapshots: BTreeMap::new(),
            snapshot_names: BTreeMap::new(),
            tombstones: BTreeSet::new(),
            drained: BTreeSet::new(),
            standings: BTreeMap::new(),
            tasks: BTreeMap::new(),
            scrubbed_at: None,
            keyring: Keyring::default(),
            provisions: Provisions::default(),
            labels: BTreeMap::new(),
            unlabelled: BTreeSet::new(),
            memo: Memo::default(),
            load: Load::default(),
            index: index::Index::default(),
            attention: attention::Attention::default(),
            unwrapped: Unwrapped::default(),
            inquiries: BTreeMap::new(),
            presence: BTreeMap::new(),
            watch: Watch::default(),
            now: Duration::ZERO,
        }
    }

    /// Takes over what is kept in memory only, from the copy that this one replaces.
    pub fn inherit(&mut self, old: Self) {
        (self.presence, self.watch, self.now) = (old.presence, old.watch, old.now);
        (self.unwrapped, self.inquiries, self.memo) = (old.unwrapped, old.inquiries, old.memo);
        self.watch.volumes.retain(|id, _| self.volumes.contains_key(id));
    }

    fn apply(&mut self, change: Change) {
        self.attend_to(&change);
        if matches!(change, Change::Put(Record::Group(_) | Record::Device(_) | Record::Node(_))) {
            self.mapped_groups.take();
        }
        let relabelled: Vec<_> = match &change {
            Change::Put(Record::Volume(Volume { id, .. })) | Change::RemoveVolume(id) => vec![*id],
            Change::Put(Record::Snapshot(snapshot)) => vec![snapshot.volume],
            Change::RemoveSnapshot(id) => self.snapshots.get(id).map(|snapshot| snapshot.volume).into_iter().collect(),
            Change::Put(Record::Pool(pool)) => {
                self.volumes.values().filter(|it| it.pool == pool.id).map(|it| it.id).collect()
            }
            _ => Vec::new(),
        };
        let provisions = &mut self.provisions;
        match change {
            Change::Put(Record::BackupStore(store)) => provisions.store = store,
            Change::Put(Record::BackupPolicy(it)) => _ = provisions.backup_policies.insert(it.name.clone(), it),
            Change::Put(Record::Pair(it)) => _ = provisions.pairs.insert(it.name.clone(), it),
            Change::Put(Record::ReplicationPolicy(it)) => {
                _ = provisions.replication_policies.insert(it.name.clone(), it)
            }
            Change::Put(Record::Recovery(recovery)) => provisions.recovery = recovery,
            Change::RemoveBackupPolicy(name) => _ = provisions.backup_policies.remove(&name),
            Change::RemovePair(name) => _ = provisions.pairs.remove(&name),
            Change::RemoveReplicationPolicy(name) => _ = provisions.replication_policies.remove(&name),
            Change::Put(Record::Cluster(spec)) => self.spec = spec,
            Change::Put(Record::Node(node)) => _ = self.nodes.insert(node.id, node),
            Change::Put(Record::Device(device)) => _ = self.devices.insert(device.id, device),
            Change::Put(Record::Pool(pool)) => _ = self.pools.insert(pool.id, pool),
            Change::Put(Record::Group(group)) => _ = self.groups.insert(group.id, group),
            Change::Put(Record::Volume(volume)) => {
                self.remove_volume(volume.id);
                self.volume_names.extend((!volume.is_hidden).then(|| (volume.name.clone(), volume.id)));
                self.load.replace(None, Some(&volume));
                self.index.add_volume(&volume);
                self.volumes.insert(volume.id, volume);
            }
            Change::Put(Record::Snapshot(snapshot)) => {
                self.remove_snapshot(snapshot.id);
                self.snapshot_names.extend(snapshot.name.clone().map(|name| (name, snapshot.id)));
                self.index.add_snapshot(&snapshot);
                self.snapshots.insert(snapshot.id, snapshot);
            }
            Change::Put(Record::Tombstone(volume)) => _ = self.tombstones.insert(volume),
            Change::Put(Record::Drained(node)) => _ = self.drained.insert(node),
            Change::Put(Record::Task(task)) => _ = self.tasks.insert(task.id, task),
            Change::Put(Record::ScrubbedAt(at)) => self.scrubbed_at = Some(at),
            Change::Put(Record::Keyring(keyring)) => self.keyring = keyring,
            Change::Put(Record::Standing(standing)) => _ = self.standings.insert(standing.node, standing),
            Change::RemoveDrained(node) => _ = self.drained.remove(&node),
            Change::RemoveTask(task) => _ = self.tasks.remove(&task),
            Change::RemovePool(pool) => _ = self.pools.remove(&pool),
            Change::RemoveVolume(volume) => self.remove_volume(volume),
            Change::RemoveSnapshot(snapshot) => self.remove_snapshot(snapshot),
        }
        relabelled.into_iter().for_each(|volume| self.relabel(volume));
    }

    fn remove_volume(&mut self, id: VolumeId) {
        let Some(volume) = self.volumes.remove(&id) else { return };
        // A recovery may have given its name to another already.
        if self.volume_names.get(&volume.name) == Some(&id) {
            self.volume_names.remove(&volume.name);
        }
        self.load.replace(Some(&volume), None);
        self.index.remove_volume(&volume);
    }

    fn remove_snapshot(&mut self, id: SnapshotId) {
        let Some(snapshot) = self.snapshots.remove(&id) else { return };
        self.index.remove_snapshot(&snapshot);
        if let Some(name) = snapshot.name.filter(|name| self.snapshot_names.get(name) == Some(&id)) {
            self.snapshot_names.remove(&name);
        }
    }

    /// Whether every id in a record names another record. Lookups rely on it.
    pub fn is_consistent(&self) -> bool {
        let node = |id: &NodeId| self.nodes.contains_key(id);
        let devices = |ids: &[DeviceId]| ids.iter().all(|id| self.devices.contains_key(id));
        let group = |group: &Group| {
            group.slots.len() == usize::from(group.layout.scheme.width())
                && group.handovers.keys().all(|slot| *slot < group.slots.len())
                && group.holders().all(|id| self.devices.contains_key(&id))
        };
        let volume = |volume: &Volume| {
            let mut tenures = volume.granted.iter().chain(volume.open_tenure());
            self.pools.contains_key(&volume.pool)
                && (1..=volume.layout.scheme.parity() + 1).contains(&volume.min_copies)
                && volume.exports.iter().all(|export| node(&export.node))
                && volume.origin.is_none_or(|origin| self.snapshots.contains_key(&origin))
                && volume.options.is_encrypted == volume.key.is_some()
                && volume.is_exported_by(volume.head)
                && volume.successor.is_none_or(|successor| volume.standbys().any(|node| node == successor))
                && tenures.all(|tenure| node(&tenure.node) && devices(&tenure.journal.members))
        };
        // A task may outlive its volume.
        let task = |task: &Task| match &task.work {
            Work::Repair(device) | Work::DrainDevice(device) => self.devices.contains_key(device),
            Work::DrainNode(id) | Work::Migrate { to: id, .. } => node(id),
            Work::Scrub { owing, .. } => owing.iter().all(|device| self.devices.contains_key(device)),
            Work::Rebalance | Work::Flatten(_) | Work::Recode(_) => true,
            Work::Backup { .. } | Work::Restore { .. } | Work::Verify(_) => true,
        };
        self.devices.values().all(|device| node(&device.node))
            && self.nodes.values().all(|node| usize::from(node.number) < MAX_NODES)
            && self.drained.iter().chain(self.standings.keys()).all(node)
            && self.groups.values().all(group)
            && self.volumes.values().all(volume)
            && self.snapshots.values().all(|snapshot| self.volumes.contains_key(&snapshot.volume))
            && self.tasks.values().all(task)
    }

    /// All but its volumes and snapshots, each after those that it names.
    pub fn groundwork(&self) -> Vec<Record> {
        let Provisions { store, backup_policies, pairs, replication_policies, recovery: _ } = self.provisions.clone();
        [Record::Cluster(self.spec.clone()), Record::Keyring(self.keyring.clone()), Record::BackupStore(store)]
            .into_iter()
            .chain(self.nodes.values().cloned().map(Record::Node))
            .chain(self.devices.values().cloned().map(Record::Device))
            .chain(self.pools.values().cloned().map(Record::Pool))
            .chain(self.groups.values().cloned().map(Record::Group))
            .chain(self.tombstones.iter().copied().map(Record::Tombstone))
            .chain(self.drained.iter().copied().map(Record::Drained))
            .chain(self.standings.values().cloned().map(Record::Standing))
            .chain(self.tasks.values().cloned().map(Record::Task))
            .chain(self.scrubbed_at.map(Record::ScrubbedAt))
            .chain(backup_policies.into_values().map(Record::BackupPolicy))
            .chain(pairs.into_values().map(Record::Pair))
            .chain(replication_policies.into_values().map(Record::ReplicationPolicy))
            .collect()
    }

    pub fn node_named(&self, name: &str) -> Option<&Node> {
        self.nodes.values().find(|node| node.name == name)
    }

    pub fn pool_named(&self, name: &str) -> Option<&Pool> {
        self.pools.values().find(|pool| pool.name == name)
    }

    /// An id does for a name, since no name looks like one.
    pub fn volume_named(&self, name: &str) -> Option<&Volume> {
        let id = self.volume_names.get(name).copied().or_else(|| name.parse().ok())?;
        self.volumes.get(&id).filter(|volume| !volume.is_hidden)
    }

    pub fn presence_mut(&mut self, node: NodeId) -> &mut Presence {
        self.presence.entry(node).or_default()
    }

    pub fn is_node_online(&self, node: NodeId) -> bool {
        self.presence.get(&node).is_some_and(|presence| presence.stage == Stage::Online)
    }

    pub fn is_everyone_online(&self) -> bool {
        self.nodes.keys().all(|node| self.is_node_online(*node))
    }

    pub fn is_stopping(&self, node: NodeId) -> bool {
        self.presence.get(&node).is_some_and(|presence| presence.stopping) || self.is_told_to_stop(node)
    }

    pub fn is_told_to_stop(&self, node: NodeId) -> bool {
        self.standings.get(&node).is_some_and(|standing| !standing.stopped_for.is_empty())
    }

    pub fn is_suspended(&self, node: NodeId) -> bool {
        self.standings.get(&node).is_some_and(|standing| standing.is_suspended)
    }

    /// Whether an operator wants it to head no volume.
    pub fn sheds_heads(&self, node: NodeId) -> bool {
        self.drained.contains(&node) || self.is_suspended(node)
    }

    /// Whether it may be given an export or a head now.
    pub fn is_node_ready(&self, node: NodeId) -> bool {
        self.is_node_online(node) && !self.is_stopping(node) && !self.sheds_heads(node)
    }

    pub fn running_tasks(&self) -> impl Iterator<Item = &Task> {
        self.tasks.values().filter(|task| task.end.is_none())
    }

    /// There is at most one. With it come the devices that have yet to finish.
    pub fn running_scrub(&self) -> Option<(&Task, &BTreeSet<DeviceId>)> {
        self.running_tasks().find_map(|task| match &task.work {
            Work::Scrub { owing, .. } => Some((task, owing)),
            _ => None,
        })
    }

    pub fn scrub_report(&self, task: TaskId, device: DeviceId) -> Option<ScrubReport> {
        self.device_report(device)?.scrub.filter(|report| report.pass == task.0)
    }

    /// What the slot's device last said of its present handover.
    pub fn copy_report(&self, group: &Group, slot: usize) -> Option<&CopyReport> {
        let since = group.handovers.get(&slot)?.since;
        self.device_report(group.slots[slot])?.copies.iter().find(|copy| (copy.group, copy.since) == (group.id, since))
    }
}
