//! Nodes and devices, which join by showing up.

use std::collections::BTreeSet;

use varve_proto::{
    limits::{MAX_DEVICES, MAX_NODES},
    names::check_name,
};
use varve_types::NodeId;

use super::{Decision, MAX_CHANGES, Refusal, check_room};
use crate::model::{Change, Cluster, Device, Duty, Node, Record};

pub fn find_node<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Node, Refusal> {
    check_name("node", name)?;
    cluster.node_named(name).ok_or(Refusal::NotFound { kind: "node", name: name.into() })
}

/// Records a node that has dialled in. It is known by its name, so `node.id` is used only for a new one. Its number is given here.
pub fn join(cluster: &Cluster, mut node: Node) -> Result<Decision<NodeId>, Refusal> {
    match cluster.node_named(&node.name) {
        Some(known) => (node.id, node.number) = (known.id, known.number),
        None => {
            check_room("nodes in a cluster", cluster.nodes.len(), MAX_NODES)?;
            node.number = cluster.nodes.len().try_into().expect("it is below the limit");
        }
    }
    let id = node.id;
    if cluster.nodes.get(&id) == Some(&node) {
        return Ok(Decision::unchanged(cluster, id));
    }
    Ok(Decision::put(cluster, Record::Node(node), id))
}

/// Records devices where they are now reported. Repeat it until it asks for no change.
///
/// A device stays with a node that still reports it, so a copy of a disk cannot take the place of the one in use.
pub fn adopt_devices(cluster: &Cluster) -> Decision<()> {
    let reporting = || cluster.presence.iter().filter(|(_, presence)| presence.is_reporting());
    let still_held = |device: &Device| {
        let owner = cluster.presence.get(&device.node);
        owner.is_some_and(|owner| owner.is_reporting() && owner.devices.contains_key(&device.id))
    };
    let mut room = MAX_DEVICES.saturating_sub(cluster.devices.len());
    let mut claimed = BTreeSet::new();
    let mut changes = Vec::new();
    for (node, report) in reporting().flat_map(|(id, presence)| presence.devices.values().map(|report| (*id, report))) {
        let known = cluster.devices.get(&report.id);
        let (duty, removed, fresh) = known.map_or((Duty::Active, false, true), |d| (d.duty, d.removed, d.fresh));
        let seen = Device {
            id: report.id,
            node,
            path: report.path.clone(),
            size_bytes: report.size_bytes,
            duty,
            removed,
            fresh,
            has_moved: known.is_some_and(|known| known.has_moved || known.node != node),
        };
        let wanted = match known {
            Some(known) => *known != seen && (known.node == node || !still_held(known)),
            None => room > 0,
        };
        if wanted && changes.len() < MAX_CHANGES && claimed.insert(seen.id) {
            room -= usize::from(known.is_none());
            changes.push(Change::Put(Record::Device(seen)));
        }
    }
    Decision::new(cluster, changes, ())
}
