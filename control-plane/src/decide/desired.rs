//! What one node should be doing.

use varve_types::{
    ClusterMap, DesiredState, DeviceEntry, ExportPath, Group, GroupSlot, NodeEntry, NodeId, Role, VolumeAssignment,
    VolumeSpec,
};

use crate::model::{Cluster, Volume};

pub fn for_node(cluster: &Cluster, node: NodeId, revision: u64) -> DesiredState {
    let held = cluster.presence.get(&node).into_iter().flat_map(|presence| {
        presence.devices.values().flat_map(|device| &device.volumes).chain(presence.heads.keys()).copied()
    });
    DesiredState {
        revision,
        cluster: cluster.spec.id,
        node,
        peer_key: cluster.spec.peer_key.clone(),
        map: map(cluster),
        volumes: cluster.volumes.values().filter_map(|volume| assignment(cluster, volume, node)).collect(),
        // Only a positive record kills: a volume that is merely unknown is left alone.
        tombstones: held.filter(|volume| cluster.tombstones.contains(volume)).collect(),
        scrubs: Default::default(),
    }
}

fn map(cluster: &Cluster) -> ClusterMap {
    let nodes = (cluster.nodes.values())
        .map(|node| (node.id, NodeEntry { name: node.name.clone(), peer_address: node.peer_address }));
    let devices = cluster.devices.values().map(|device| {
        let online = cluster.is_device_online(device.id);
        (device.id, DeviceEntry { node: device.node, size_bytes: device.size_bytes, online })
    });
    let groups = cluster.groups.values().map(|group| {
        let slots = group.slots.iter().map(|&device| GroupSlot::new(device)).collect();
        let retired = cluster.is_retired(group);
        (group.id, Group { generation: group.generation, layout: group.layout, slots, retired })
    });
    ClusterMap { nodes: nodes.collect(), devices: devices.collect(), groups: groups.collect() }
}

fn assignment(cluster: &Cluster, volume: &Volume, node: NodeId) -> Option<VolumeAssignment> {
    let export = volume.exports.iter().find(|export| export.node == node).filter(|_| volume.is_assigned())?;
    let path = |node| ExportPath { node, address: cluster.nodes[&node].nvme_address };
    Some(VolumeAssignment {
        spec: VolumeSpec::new(volume.id, volume.size_bytes, volume.layout),
        name: volume.name.clone(),
        nqn: volume.nqn.clone(),
        role: if volume.head == node { Role::Head } else { Role::Standby },
        rejournal: None,
        hosts: volume.hosts.clone(),
        controller_ids: export.controller_ids.clone(),
        paths: volume.exports.iter().map(|export| path(export.node)).collect(),
    })
}
