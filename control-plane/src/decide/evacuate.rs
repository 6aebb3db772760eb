//! Repair and drain: moves every slot off the devices that are out of use, and then removes them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use varve_types::{DeviceId, NodeId};

use super::{
    batch::Batch,
    duties::is_lost,
    handovers::{Mover, next_generation},
    heads::keeps_hosts,
    survey::{Survey, total},
};
use crate::model::{Cluster, Device, Duty, Group, Outcome, Record, Task, TaskId, Volume, Work};

/// The handovers with data that a drain gives one device at a time. A repair starts all of its own at once, since a
/// group takes no writes while it has a lost device.
const DRAINS_PER_TARGET: usize = 4;

/// The devices whose slots are to be moved, each with the task that does it. A removed one needs no task: the groups
/// that still name it were empty, and get another device whenever there is one for them.
fn leavers(cluster: &Cluster) -> BTreeMap<DeviceId, Option<TaskId>> {
    let (mut by_device, mut by_node) = (BTreeMap::new(), BTreeMap::new());
    for task in cluster.running_tasks() {
        match task.work {
            Work::Repair(device) | Work::DrainDevice(device) => _ = by_device.insert(device, task.id),
            Work::DrainNode(node) => _ = by_node.insert(node, task.id),
            _ => {}
        }
    }
    let leaver = |device: &Device| {
        let task = by_device.get(&device.id).or(by_node.get(&device.node)).copied();
        let go = match cluster.duty(device.id) {
            Duty::Active => false,
            Duty::Lost => is_lost(cluster, device.id),
            Duty::Drained | Duty::Condemned => true,
        };
        (go && (task.is_some() || device.removed)).then_some((device.id, task))
    };
    cluster.devices.values().filter_map(leaver).collect()
}

/// A device that is being filled finishes that first, unless it is lost.
fn can_leave(cluster: &Cluster, group: &Group, slot: usize) -> bool {
    !group.handovers.contains_key(&slot) || is_lost(cluster, group.slots[slot])
}

pub(super) fn start_moves(cluster: &Cluster, batch: &mut Batch) {
    let leavers = leavers(cluster);
    let leaving = |group: &Group| group.slots.iter().filter(|device| leavers.contains_key(device)).count();
    let mut groups: Vec<_> =
        cluster.groups.values().filter(|group| !leavers.is_empty() && leaving(group) > 0).collect();
    if groups.is_empty() {
        return;
    }
    let mut mover = Mover::new(cluster);
    // Room goes first to the groups that are closest to losing data, and to large slots before small ones.
    groups.sort_by_cached_key(|group| {
        let down = group.slots.iter().filter(|device| !cluster.is_device_online(**device)).count();
        (!mover.survey.may_hold_data(group), Reverse(down), Reverse(mover.survey.slot_bytes(group)))
    });
    for group in groups {
        if batch.is_full() {
            return;
        }
        let mut next = next_generation(group);
        for (slot, device) in group.slots.iter().enumerate() {
            let Some(task) = leavers.get(device).filter(|_| can_leave(cluster, group, slot)) else { continue };
            let Ok(to) = mover.choose(&next, slot) else { continue };
            // An empty narrow group is there to do without certain domains. In others it would only double another.
            if !mover.survey.is_needed(group)
                && !group.handovers.contains_key(&slot)
                && cluster.domain_of(to) != cluster.domain_of(*device)
            {
                continue;
            }
            let has_turn = mover.filling.of(to) < DRAINS_PER_TARGET || !mover.survey.may_hold_data(group);
            if has_turn || is_lost(cluster, *device) {
                mover.begin(&mut next, slot, to, *task);
            }
        }
        if next.slots != group.slots {
            batch.put(Record::Group(next));
        }
    }
}

/// Marks as removed the devices that nothing depends on any more.
pub(super) fn remove_emptied(cluster: &Cluster, batch: &mut Batch) {
    let out_of_use = cluster.devices.values().filter(|d| !d.removed && cluster.duty(d.id) != Duty::Active);
    let mut emptied: BTreeSet<_> = out_of_use.map(|device| device.id).collect();
    if emptied.is_empty() {
        return;
    }
    let survey = Survey::new(cluster);
    for group in cluster.groups.values().filter(|group| !group.handovers.is_empty() || survey.is_needed(group)) {
        group.holders().for_each(|holder| _ = emptied.remove(&holder));
    }
    for tenure in cluster.volumes.values().filter_map(Volume::open_tenure) {
        tenure.journal.members.iter().for_each(|member| _ = emptied.remove(member));
    }
    for device in emptied {
        if batch.is_full() {
            return;
        }
        batch.put(Record::Device(Device { removed: true, fresh: false, ..cluster.devices[&device].clone() }));
    }
}

/// The devices that a repair or a drain has yet to empty.
fn remaining(cluster: &Cluster, task: &Task) -> BTreeSet<DeviceId> {
    let left = |id: &DeviceId| !cluster.devices[id].removed && cluster.duty(*id) != Duty::Active;
    match task.work {
        Work::Repair(device) | Work::DrainDevice(device) => [device].into_iter().filter(left).collect(),
        Work::DrainNode(node) => {
            cluster.devices.values().filter(|d| d.node == node).map(|d| d.id).filter(left).collect()
        }
        _ => BTreeSet::new(),
    }
}

pub(super) fn end_tasks(cluster: &Cluster, batch: &mut Batch) {
    let handovers = cluster.groups.values().flat_map(|group| group.handovers.values());
    let busy: BTreeSet<_> = handovers.filter_map(|handover| handover.task).collect();
    for task in cluster.running_tasks().filter(|task| !busy.contains(&task.id)) {
        if batch.is_full() {
            return;
        }
        let came_back = match task.work {
            Work::Repair(device) | Work::DrainDevice(device) => cluster.duty(device) == Duty::Active,
            Work::DrainNode(node) if cluster.load.exports.of(node) == 0 => false,
            _ => continue,
        };
        let (outcome, note) = match task.tally {
            _ if !remaining(cluster, task).is_empty() => continue,
            tally if tally.lost > 0 => (Outcome::Failed, format!("{} shard(s) could not be rebuilt", tally.lost)),
            tally if came_back && tally.bytes == 0 => (Outcome::Cancelled, "the device came back".into()),
            _ if came_back => (Outcome::Done, "the device came back, and is in use again".into()),
            _ => (Outcome::Done, String::new()),
        };
        batch.put(Record::Task(task.ended(cluster.now, outcome, note)));
    }
}

/// The bytes in slots that the task has not begun to move, and what keeps it from ending, if anything does.
pub(super) fn outlook(cluster: &Cluster, mover: &Mover<'_>, task: &Task) -> (u64, Option<String>) {
    let remaining = remaining(cluster, task);
    let needed = cluster.groups.values().filter(|group| !remaining.is_empty() && mover.survey.is_needed(group));
    let slots: Vec<_> = needed
        .flat_map(|group| (0..group.slots.len()).map(move |slot| (group, slot)))
        .filter(|(group, slot)| remaining.contains(&group.slots[*slot]))
        .collect();
    let unplaced =
        || slots.iter().find_map(|(group, slot)| mover.choose(group, *slot).err()).map(|why| why.to_string());
    let journal = || {
        let keeps = |members: &[DeviceId]| members.iter().any(|member| remaining.contains(member));
        let mut volumes = cluster.volumes.values().filter(|_| slots.is_empty() && !remaining.is_empty());
        let volume = volumes.find(|volume| volume.open_tenure().is_some_and(|open| keeps(&open.journal.members)))?;
        Some(format!("volume {} has yet to move its journal", volume.name))
    };
    let export = || if let Work::DrainNode(node) = task.work { export_obstacle(cluster, node) } else { None };
    let bytes = total(slots.iter().map(|(group, _)| mover.survey.slot_bytes(group)));
    (bytes, unplaced().or_else(export).or_else(journal))
}

fn export_obstacle(cluster: &Cluster, node: NodeId) -> Option<String> {
    let volume = cluster.volumes.values().find(|volume| volume.is_exported_by(node) && volume.successor.is_none())?;
    let mut standbys = volume.standbys().filter(|standby| cluster.is_node_ready(*standby)).peekable();
    let why = if volume.layout.scheme.parity() == 0 {
        "has no parity, so it cannot leave the node"
    } else if volume.head != node {
        "has a host that reaches it through this node and not through its head"
    } else if standbys.peek().is_none() {
        "has no other node to go to"
    } else if !standbys.any(|standby| keeps_hosts(cluster, volume, standby)) {
        "has a host that is connected to none of its other paths"
    } else {
        "has too few journal devices online to move"
    };
    Some(format!("volume {} {why}", volume.name))
}
