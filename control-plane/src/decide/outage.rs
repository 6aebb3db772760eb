//! Whether the volumes could do without some nodes or devices.
//!
//! A node that is stopping, and a device that was declared gone, count as down already. A volume without parity has no
//! say: it pauses whenever its node does, and would hold up every restart for ever.

use std::collections::BTreeSet;

use varve_types::{DeviceId, NodeId};

use super::{
    heads::keeps_hosts,
    redundancy::{self, Footings, Writable},
};
use crate::model::{Cluster, Duty, Volume};

/// The cluster as it would be. It is only looked at.
fn without(cluster: &Cluster, nodes: &[NodeId], devices: &[DeviceId]) -> Cluster {
    let mut after = cluster.clone();
    let is_condemned = |id: &DeviceId| cluster.devices.get(id).is_some_and(|device| device.duty == Duty::Condemned);
    for (node, presence) in &mut after.presence {
        if nodes.contains(node) || cluster.is_stopping(*node) {
            presence.leave();
        }
        presence.devices.retain(|id, _| !devices.contains(id) && !is_condemned(id));
    }
    after
}

/// The names of the nodes with a device that is down and still counts, and how many failure domains they are in.
fn lacking(cluster: &Cluster) -> (BTreeSet<&str>, usize) {
    let down = || cluster.devices.values().filter(|it| !it.removed && !cluster.is_device_online(it.id)).map(|it| it.id);
    (down().map(|device| cluster.node_of(device).name.as_str()).collect(), cluster.count_domains(down()))
}

fn shortfall(after: &Cluster, footings: &mut Footings<'_>, volume: &Volume) -> Option<&'static str> {
    let footing = footings.of(volume);
    let lacks_quorum = volume.open_tenure().is_some_and(|tenure| {
        let online = tenure.journal.members.iter().filter(|member| after.is_device_online(**member));
        online.count() < tenure.journal.write_quorum.into()
    });
    if footing.tolerance < 0 {
        Some("could not read all its data")
    } else if lacks_quorum || redundancy::of_journal(after, volume).is_some_and(|spare| spare < 0) {
        Some("would lack the quorum of its journal")
    } else {
        (footing.writable == Writable::Nothing).then_some("would have nowhere to write")
    }
}

fn strands_hosts(cluster: &Cluster, after: &Cluster, volume: &Volume) -> bool {
    let takes_over = |node| after.is_node_online(node) && keeps_hosts(cluster, volume, node);
    !cluster.hosts_on(volume, volume.head).is_empty() && !volume.standbys().any(takes_over)
}

/// Why they could not, if so.
pub fn obstacle(cluster: &Cluster, nodes: &[NodeId], devices: &[DeviceId]) -> Option<String> {
    let serves = |node: &NodeId| cluster.is_node_online(*node) && !cluster.is_told_to_stop(*node);
    let counts = |device: &DeviceId| !cluster.devices[device].removed;
    if !nodes.iter().any(serves) && !devices.iter().any(counts) {
        return None;
    }
    let (before, after) = (without(cluster, &[], &[]), without(cluster, nodes, devices));
    let ((others, domains_before), (_, domains)) = (lacking(&before), lacking(&after));
    let beside = match others.is_empty() {
        true => String::new(),
        false => format!(", with {} down or short of a device", Vec::from_iter(others.into_iter().take(4)).join(", ")),
    };
    let mut footings = Footings::new(&after);
    cluster.volumes.values().filter(|volume| volume.layout.scheme.parity() > 0).find_map(|volume| {
        // A group that is empty now may take data before the outage begins, so the count of domains has to do too.
        let is_beyond = domains > domains_before && domains > volume.layout.scheme.parity().into();
        let why = shortfall(&after, &mut footings, volume)
            .or(is_beyond.then_some("would lack more failure domains than its scheme tolerates"));
        match why {
            Some(why) => Some(format!("volume {} {why}{beside}", volume.name)),
            None => (nodes.contains(&volume.head) && strands_hosts(cluster, &after, volume))
                .then(|| format!("volume {} has a host that is connected to none of its other paths", volume.name)),
        }
    })
}
