//! What one node should be doing.

use std::{collections::BTreeSet, sync::Arc};

use varve_types::{
    ClusterMap, DesiredState, DeviceEntry, Encoding, ExportPath, Group, GroupSlot, Handover, NodeEntry, NodeId, Plan,
    Quality, Recovery, Role, VolumeAssignment, VolumeId, VolumeSpec,
};

use super::{allowances, orders};
use crate::model::{Change, Cluster, Duty, Record, Volume};

/// Only a positive record kills: a volume that is merely unknown is left alone.
pub fn tombstones(cluster: &Cluster, node: NodeId) -> BTreeSet<VolumeId> {
    let held = cluster.presence.get(&node).into_iter().flat_map(|presence| {
        presence.devices.values().flat_map(|device| &device.volumes).chain(presence.heads.keys()).copied()
    });
    held.filter(|volume| cluster.tombstones.contains(volume)).collect()
}

pub fn for_node(cluster: &Cluster, node: NodeId, revision: u64) -> DesiredState {
    let mut state = DesiredState {
        revision,
        cluster: cluster.spec.id,
        node,
        peer_key: cluster.spec.peer_key.clone(),
        map: map(cluster),
        volumes: cluster.exported_by(node).filter_map(|volume| assignment(cluster, volume, node)).collect(),
        tombstones: tombstones(cluster, node),
        scrubs: (cluster.running_scrub().into_iter())
            .flat_map(|(task, owing)| owing.iter().map(|device| (*device, task.id.0)))
            .filter(|(device, _)| cluster.devices[device].node == node)
            .collect(),
        allowances: allowances::for_node(cluster, node),
        is_stopped: cluster.is_told_to_stop(node),
        recovery: None,
    };
    // The records may be out of date. By an old group, a device would delete shards that a newer one has given it.
    if cluster.is_recovering() {
        (state.volumes, state.map.groups, state.scrubs, state.allowances, state.is_stopped) = Default::default();
        state.recovery = Some(Recovery { survey: cluster.memo.survey.as_ref().map(|survey| survey.number) });
    }
    state
}

/// The only nodes whose desired states the change could alter. `None` stands for all.
pub fn concerned_by(cluster: &Cluster, change: &Change) -> Option<Vec<NodeId>> {
    match change {
        Change::Put(Record::Volume(new)) => {
            let old = cluster.volumes.get(&new.id);
            let versions = || old.into_iter().chain([new]);
            let is_relabelled = new.is_assigned() && cluster.label_for(new) != cluster.label_of(new.id);
            let differs = |node: &NodeId| {
                *node == new.head && is_relabelled
                    || old.and_then(|old| assignment(cluster, old, *node)) != assignment(cluster, new, *node)
            };
            let part = |volume: &Volume| allowances::is_shared(cluster, volume).then_some(volume.head);
            let exporters = versions().flat_map(|volume| &volume.exports).map(|export| export.node);
            (old.and_then(part) == part(new)).then(|| exporters.filter(differs).collect())
        }
        // A head is told the cues and the names of its snapshots.
        Change::RemoveSnapshot(id) => Some(vec![cluster.volumes.get(&cluster.snapshots.get(id)?.volume)?.head]),
        Change::Put(Record::Snapshot(new)) => Some(vec![cluster.volumes.get(&new.volume)?.head]),
        _ => None,
    }
}

fn map(cluster: &Cluster) -> ClusterMap {
    let nodes = (cluster.nodes.values()).map(|node| {
        (node.id, NodeEntry { name: node.name.clone(), peer_address: node.peer_address, reactors: node.reactors })
    });
    let devices = cluster.devices.values().map(|device| {
        let online = cluster.is_device_online(device.id);
        (
            device.id,
            DeviceEntry {
                node: device.node,
                size_bytes: device.size_bytes,
                online,
                condemned: cluster.duty(device.id) == Duty::Condemned,
            },
        )
    });
    let groups = cluster.groups.values().map(|group| {
        let handover = |slot| group.handovers.get(&slot).map(|h| Handover { from: h.from.clone(), since: h.since });
        let slots =
            (0..).zip(&group.slots).map(|(slot, &device)| GroupSlot { device, handover: handover(slot) }).collect();
        let retired = cluster.is_retired(group);
        (group.id, Group { generation: group.generation, layout: group.layout, slots, retired })
    });
    ClusterMap {
        nodes: nodes.collect(),
        devices: devices.collect(),
        groups: Arc::clone(cluster.mapped_groups.get_or_init(|| Arc::new(groups.collect()))),
        peer_tls: cluster.spec.settings.peer_tls,
        node_affinity: cluster.spec.settings.node_affinity,
    }
}

fn assignment(cluster: &Cluster, volume: &Volume, node: NodeId) -> Option<VolumeAssignment> {
    let export = volume.exports.iter().find(|export| export.node == node).filter(|_| volume.is_assigned())?;
    let path = |node| ExportPath { node, address: cluster.nodes[&node].nvme_address };
    let role = match volume.successor {
        _ if volume.head != node => Role::Standby,
        Some(_) => Role::Leaving,
        None => Role::Head,
    };
    let (options, key) = (volume.options, volume.key.as_ref().map(|key| key.id));
    Some(VolumeAssignment {
        spec: VolumeSpec {
            id: volume.id,
            size_bytes: volume.size_bytes,
            layout: volume.layout,
            min_copies: volume.min_copies,
            encoding: Encoding { sector: options.sector, is_compressed: options.is_compressed, key },
        },
        name: volume.name.clone(),
        nqn: volume.nqn.clone(),
        identity: volume.identity(),
        role,
        rejournal: volume.rejournal.filter(|_| role == Role::Head),
        hosts: volume.hosts.clone(),
        readers: volume.readers.clone(),
        authenticates: options.is_authenticated,
        sharing: volume.sharing,
        quality: Quality { pool: volume.pool, ceilings: options.ceilings, priority: options.priority },
        key: key.and_then(|id| cluster.unwrapped.keys.get(&id)).cloned(),
        plan: if role == Role::Standby { Plan::default() } else { orders::plan(cluster, volume) },
        controller_ids: export.controller_ids.clone(),
        paths: volume.exports.iter().map(|export| path(export.node)).collect(),
    })
}
