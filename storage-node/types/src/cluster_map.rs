//! Where things are. The control plane owns the map and every node caches it.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use crate::{DeviceId, Generation, GroupId, Layout, NodeId};

/// Changes with membership and liveness, never with usage, so an idle or a busy cluster sends none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterMap {
    pub nodes: BTreeMap<NodeId, NodeEntry>,
    pub devices: BTreeMap<DeviceId, DeviceEntry>,
    /// Stored addresses name groups, so a group stays for as long as any segment may be in it. They are most of a
    /// map and seldom change, so maps share them.
    pub groups: Arc<BTreeMap<GroupId, Group>>,
    /// Whether nodes dial each other with TLS, and refuse connections without.
    pub peer_tls: bool,
    /// Whether a head prefers groups in which one of its node's devices has a data slot, and copies what it reads often.
    pub node_affinity: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeEntry {
    pub name: String,
    pub peer_address: SocketAddr,
    /// With more than one, a link reaches a single device.
    pub reactors: u8,
}

impl NodeEntry {
    pub const MAX_REACTORS: u8 = 64;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceEntry {
    pub node: NodeId,
    pub size_bytes: u64,
    /// Whether the control plane hears from it. Only a hint: I/O goes by what a node can reach.
    pub online: bool,
    /// An operator has given it up, and with it whatever only it holds.
    pub condemned: bool,
}

/// The devices that a segment is coded over, each in a failure domain of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub generation: Generation,
    pub layout: Layout,
    /// Exactly k+m: the data slots, then the parity slots.
    pub slots: Vec<GroupSlot>,
    /// A retired group is still read, and gets no new segments.
    pub retired: bool,
}

/// No device is in two slots of one group, whether as `device` or in a handover.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupSlot {
    /// Takes the slot's shards of new segments.
    pub device: DeviceId,
    /// Set while `device` still lacks shards of older segments. Repair, drain and rebalancing are all this.
    pub handover: Option<Handover>,
}

/// The group's generation rises when one begins, changes or ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handover {
    /// Every earlier device of the slot that may hold its shards, newest first. One to [`Handover::MAX_SOURCES`].
    pub from: Vec<DeviceId>,
    /// The generation in which the slot got its present device.
    pub since: Generation,
}

impl Handover {
    pub const MAX_SOURCES: usize = 4;
}

impl GroupSlot {
    pub fn new(device: DeviceId) -> Self {
        Self { device, handover: None }
    }

    /// The devices that may hold the slot's shard of a segment, newest first.
    pub fn holders(&self) -> impl Iterator<Item = DeviceId> + Clone {
        [self.device].into_iter().chain(self.handover.iter().flat_map(|handover| &handover.from).copied())
    }
}

impl ClusterMap {
    /// Whether the cluster has not given the device up.
    pub fn awaits(&self, device: DeviceId) -> bool {
        self.devices.get(&device).is_none_or(|device| !device.condemned)
    }
}

impl Group {
    /// Each holder, after the number of its slot.
    pub fn holders_by_slot(&self) -> impl Iterator<Item = (u8, DeviceId)> + Clone {
        self.slots.iter().zip(0..).flat_map(|(it, slot)| it.holders().map(move |device| (slot, device)))
    }

    pub fn holders(&self) -> impl Iterator<Item = DeviceId> + Clone {
        self.slots.iter().flat_map(GroupSlot::holders)
    }
}
