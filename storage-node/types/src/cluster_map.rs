//! Where things are. The control plane owns the map and every node caches it.

use std::{collections::BTreeMap, net::SocketAddr};

use crate::{DeviceId, Generation, GroupId, Layout, NodeId};

/// Changes with membership and liveness, never with usage, so an idle or a busy cluster sends none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterMap {
    pub nodes: BTreeMap<NodeId, NodeEntry>,
    pub devices: BTreeMap<DeviceId, DeviceEntry>,
    /// Stored addresses name groups, so a group stays for as long as any segment may be in it.
    pub groups: BTreeMap<GroupId, Group>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeEntry {
    pub name: String,
    pub peer_address: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceEntry {
    pub node: NodeId,
    pub size_bytes: u64,
    /// Whether the control plane hears from it. Only a hint: I/O goes by what a node can reach.
    pub online: bool,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupSlot {
    pub device: DeviceId,
}
