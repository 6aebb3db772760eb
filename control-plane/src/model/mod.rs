//! The state of every cluster.
//!
//! - Stored state changes only through [`State::apply`].
//! - Every id in a record names another record of the same cluster. Nodes, devices and groups are never removed.

mod presence;
mod records;
mod settings;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use presence::{News, Presence, Stage};
pub use records::{Activated, ClusterSpec, Device, Export, Group, Node, Pool, Record, Tenure, Volume};
pub use settings::Settings;
use varve_types::{ClusterId, DeviceId, DeviceReport, DeviceState, GroupId, Layout, NodeId, PoolId, VolumeId};

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly every change is a put, and none is kept")]
pub enum Change {
    Put(Record),
    RemovePool(PoolId),
    RemoveVolume(VolumeId),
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
    pub volumes: BTreeMap<VolumeId, Volume>,
    pub volume_names: BTreeMap<String, VolumeId>,
    pub tombstones: BTreeSet<VolumeId>,
    pub presence: BTreeMap<NodeId, Presence>,
    /// When it was last observed.
    pub now: Duration,
}

/// What fails together. A label never equals an unlabelled node, whatever their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Domain<'a> {
    Label(&'a str),
    Node(NodeId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceStatus<'a> {
    Online,
    /// Its node is not heard from.
    Offline,
    /// Its node is heard from, and does not have it.
    Missing,
    Failed(&'a str),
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
            volumes: BTreeMap::new(),
            volume_names: BTreeMap::new(),
            tombstones: BTreeSet::new(),
            presence: BTreeMap::new(),
            now: Duration::ZERO,
        }
    }

    /// Notes since when things have been as they are. `now` counts from an origin that outlasts restarts.
    pub fn observe(&mut self, now: Duration) {
        self.now = self.now.max(now);
    }

    /// Takes over what is kept in memory only, from the copy that this one replaces.
    pub fn inherit(&mut self, old: Self) {
        (self.presence, self.now) = (old.presence, old.now);
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Put(Record::Cluster(spec)) => self.spec = spec,
            Change::Put(Record::Node(node)) => _ = self.nodes.insert(node.id, node),
            Change::Put(Record::Device(device)) => _ = self.devices.insert(device.id, device),
            Change::Put(Record::Pool(pool)) => _ = self.pools.insert(pool.id, pool),
            Change::Put(Record::Group(group)) => _ = self.groups.insert(group.id, group),
            Change::Put(Record::Volume(volume)) => {
                self.volume_names.insert(volume.name.clone(), volume.id);
                self.volumes.insert(volume.id, volume);
            }
            Change::Put(Record::Tombstone(volume)) => _ = self.tombstones.insert(volume),
            Change::RemovePool(pool) => _ = self.pools.remove(&pool),
            Change::RemoveVolume(volume) => {
                if let Some(volume) = self.volumes.remove(&volume) {
                    self.volume_names.remove(&volume.name);
                }
            }
        }
    }

    /// Whether every id in a record names another record. Lookups rely on it.
    pub fn is_consistent(&self) -> bool {
        let node = |id: &NodeId| self.nodes.contains_key(id);
        let devices = |ids: &[DeviceId]| ids.iter().all(|id| self.devices.contains_key(id));
        let group = |group: &Group| group.slots.len() == group.layout.scheme.width().into() && devices(&group.slots);
        let volume = |volume: &Volume| {
            let mut tenures = volume.granted.iter().chain(volume.open_tenure());
            self.pools.contains_key(&volume.pool)
                && volume.exports.iter().all(|export| node(&export.node))
                && volume.exports.iter().any(|export| export.node == volume.head)
                && tenures.all(|tenure| node(&tenure.node) && devices(&tenure.journal.members))
        };
        self.devices.values().all(|device| node(&device.node))
            && self.groups.values().all(group)
            && self.volumes.values().all(volume)
    }

    pub fn node_named(&self, name: &str) -> Option<&Node> {
        self.nodes.values().find(|node| node.name == name)
    }

    pub fn pool_named(&self, name: &str) -> Option<&Pool> {
        self.pools.values().find(|pool| pool.name == name)
    }

    pub fn volume_named(&self, name: &str) -> Option<&Volume> {
        self.volume_names.get(name).map(|id| &self.volumes[id])
    }

    pub fn presence_mut(&mut self, node: NodeId) -> &mut Presence {
        self.presence.entry(node).or_default()
    }

    pub fn is_node_online(&self, node: NodeId) -> bool {
        self.presence.get(&node).is_some_and(|presence| presence.stage == Stage::Online)
    }

    pub fn node_of(&self, device: DeviceId) -> &Node {
        &self.nodes[&self.devices[&device].node]
    }

    pub fn domain_of(&self, device: DeviceId) -> Domain<'_> {
        let node = self.node_of(device);
        node.failure_domain.as_deref().map_or(Domain::Node(node.id), Domain::Label)
    }

    /// The last that its node said of it, which may be from a session that has ended.
    pub fn device_report(&self, device: DeviceId) -> Option<&DeviceReport> {
        self.presence.get(&self.devices[&device].node)?.devices.get(&device)
    }

    pub fn device_status(&self, device: DeviceId) -> DeviceStatus<'_> {
        let Some(presence) = self.presence.get(&self.devices[&device].node).filter(|node| node.is_reporting()) else {
            return DeviceStatus::Offline;
        };
        match presence.devices.get(&device).map(|report| &report.state) {
            None => DeviceStatus::Missing,
            Some(DeviceState::Failed { reason }) => DeviceStatus::Failed(reason),
            Some(DeviceState::Online) if presence.stage == Stage::Online => DeviceStatus::Online,
            Some(DeviceState::Online | DeviceState::Stalled) => DeviceStatus::Offline,
        }
    }

    pub fn is_device_online(&self, device: DeviceId) -> bool {
        self.device_status(device) == DeviceStatus::Online
    }

    /// The devices not known to be lost. An offline one is expected back.
    pub fn usable_devices(&self) -> impl Iterator<Item = &Device> {
        let usable = |id| matches!(self.device_status(id), DeviceStatus::Online | DeviceStatus::Offline);
        self.devices.values().filter(move |device| usable(device.id))
    }

    /// The failure domains that have a usable device.
    pub fn domain_count(&self) -> usize {
        self.usable_devices().map(|device| self.domain_of(device.id)).collect::<BTreeSet<_>>().len()
    }

    /// Whether a moved device or a changed label has broken the group's placement: two slots in one failure domain or,
    /// without parity, slots on two nodes. New data there would not survive what its scheme promises.
    pub fn is_retired(&self, group: &Group) -> bool {
        let slots = group.slots.iter();
        if group.layout.scheme.parity() == 0 {
            slots.map(|device| self.devices[device].node).collect::<BTreeSet<_>>().len() > 1
        } else {
            slots.map(|device| self.domain_of(*device)).collect::<BTreeSet<_>>().len() < group.slots.len()
        }
    }

    /// The groups that may hold a volume with this layout and head. A writer falls back on narrower groups with the
    /// same parity, and without parity it keeps to the head's own.
    pub fn groups_for(&self, layout: Layout, head: NodeId) -> impl Iterator<Item = &Group> {
        let parity = layout.scheme.parity();
        self.groups.values().filter(move |group| {
            (group.layout.strip, group.layout.scheme.parity()) == (layout.strip, parity)
                && group.layout.scheme.data() <= layout.scheme.data()
                && (parity > 0 || group.slots.iter().any(|device| self.devices[device].node == head))
        })
    }
}
