//! Takes devices and nodes out of use, and back into it. [`super::evacuate`] then moves what they hold.

use std::time::Duration;

use varve_types::{DeviceId, NodeId};

use super::{Decision, Ensured, Refusal, batch::Batch, members::find_node, tasks};
use crate::model::{Change, Cluster, Device, DeviceStatus, Duty, Outcome, Record, Standing, Task, TaskId, Work};

/// A node that is up without one of its devices may still be looking for it.
const MISSING_GRACE: Duration = Duration::from_secs(10);

/// Whether it is time to stop waiting for the device.
pub(super) fn is_lost(cluster: &Cluster, device: DeviceId) -> bool {
    let grace = cluster.spec.settings.repair_grace;
    match cluster.device_status(device) {
        _ if cluster.devices[&device].duty == Duty::Condemned => true,
        DeviceStatus::Online => false,
        DeviceStatus::Failed(_) => true,
        _ if cluster.devices[&device].duty == Duty::Lost => {
            cluster.is_device_away_for(device, grace.min(super::handovers::ARRIVAL_TIME))
                || cluster.is_device_broken(device)
        }
        DeviceStatus::Missing => cluster.is_device_away_for(device, grace.min(MISSING_GRACE)),
        DeviceStatus::Offline | DeviceStatus::Stalled => cluster.is_device_away_for(device, grace),
    }
}

/// The running task that is about this device alone.
fn own_task(cluster: &Cluster, device: DeviceId) -> Option<&Task> {
    cluster.running_tasks().find(|task| matches!(task.work, Work::Repair(d) | Work::DrainDevice(d) if d == device))
}

fn node_task(cluster: &Cluster, node: NodeId) -> Option<&Task> {
    cluster.running_tasks().find(|task| task.work == Work::DrainNode(node))
}

/// Gives up on devices that are lost, and takes back those that have returned.
pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    let mut made = 0;
    for device in cluster.devices.values() {
        if batch.is_full() {
            return;
        }
        match cluster.duty(device.id) {
            Duty::Lost if cluster.is_device_online(device.id) => {
                batch.put(Record::Device(Device { duty: Duty::Active, ..device.clone() }));
            }
            Duty::Active if is_lost(cluster, device.id) => {
                batch.put(Record::Device(Device { duty: Duty::Lost, ..device.clone() }));
                if !device.removed && own_task(cluster, device.id).is_none() {
                    let task = tasks::new(cluster, made, Work::Repair(device.id), cluster.device_name(device.id));
                    batch.put(Record::Task(task));
                    made += 1;
                }
            }
            Duty::Active if device.removed && cluster.is_device_online(device.id) => {
                batch.put(Record::Device(Device { removed: false, fresh: true, ..device.clone() }));
            }
            _ => {}
        }
    }
}

pub fn find_device(cluster: &Cluster, id: DeviceId) -> Result<&Device, Refusal> {
    cluster.devices.get(&id).ok_or(Refusal::UnknownDevice(id))
}

/// The outcome is the task that empties it, unless it is removed already.
pub fn drain_device(cluster: &Cluster, id: DeviceId) -> Result<Decision<Option<Ensured<TaskId>>>, Refusal> {
    let duty = if find_device(cluster, id)?.duty == Duty::Condemned { Duty::Condemned } else { Duty::Drained };
    take_out(cluster, id, duty, Work::DrainDevice(id))
}

/// Declares that the device will not come back: its repair begins at once, and gives up the shards that only it had.
pub fn fail_device(cluster: &Cluster, id: DeviceId) -> Result<Decision<Option<Ensured<TaskId>>>, Refusal> {
    take_out(cluster, id, Duty::Condemned, Work::Repair(id))
}

fn take_out(
    cluster: &Cluster,
    id: DeviceId,
    duty: Duty,
    work: Work,
) -> Result<Decision<Option<Ensured<TaskId>>>, Refusal> {
    let (device, mut batch) = (find_device(cluster, id)?, Batch::default());
    if device.duty != duty {
        batch.put(Record::Device(Device { duty, ..device.clone() }));
    }
    let task = match own_task(cluster, id) {
        Some(task) => Some(Ensured { id: task.id, created: false }),
        None if device.removed => None,
        None => Some(start(cluster, &mut batch, work, cluster.device_name(id))?),
    };
    Ok(batch.decide(cluster, task))
}

fn start(cluster: &Cluster, batch: &mut Batch, work: Work, subject: String) -> Result<Ensured<TaskId>, Refusal> {
    let (task, outcome) = tasks::start(cluster, work, subject)?;
    batch.put(task);
    Ok(outcome)
}

/// The outcome is the task that empties it, unless that has been done.
pub fn drain_node(cluster: &Cluster, name: &str) -> Result<Decision<Option<Ensured<TaskId>>>, Refusal> {
    let (node, mut batch) = (find_node(cluster, name)?.id, Batch::default());
    let is_empty =
        || cluster.load.exports.of(node) == 0 && cluster.devices.values().all(|d| d.node != node || d.removed);
    let task = match node_task(cluster, node) {
        Some(task) => Some(Ensured { id: task.id, created: false }),
        None if cluster.drained.contains(&node) && is_empty() => None,
        None => {
            batch.put(Record::Drained(node));
            Some(start(cluster, &mut batch, Work::DrainNode(node), format!("node {name}"))?)
        }
    };
    Ok(batch.decide(cluster, task))
}

/// Undoes a drain or a declared failure. The outcome is whether there was one.
pub fn resume_device(cluster: &Cluster, id: DeviceId) -> Result<Decision<bool>, Refusal> {
    let (device, mut batch) = (find_device(cluster, id)?, Batch::default());
    if cluster.drained.contains(&device.node) {
        return Err(Refusal::NodeDrained(cluster.node_of(id).name.clone()));
    }
    let resumed = matches!(device.duty, Duty::Drained | Duty::Condemned);
    if resumed {
        batch.put(Record::Device(Device { duty: Duty::Active, fresh: true, ..device.clone() }));
        end_early(cluster, &mut batch, own_task(cluster, id));
    }
    Ok(batch.decide(cluster, resumed))
}

/// Undoes a drain and a suspension. The outcome is whether there was either.
pub fn resume_node(cluster: &Cluster, name: &str) -> Result<Decision<bool>, Refusal> {
    let (node, mut batch) = (find_node(cluster, name)?.id, Batch::default());
    let resumed = cluster.drained.contains(&node);
    if resumed {
        batch.push(Change::RemoveDrained(node));
        end_early(cluster, &mut batch, node_task(cluster, node));
    }
    if let Some(standing) = cluster.standings.get(&node).filter(|standing| standing.is_suspended) {
        batch.put(Record::Standing(Standing { is_suspended: false, ..standing.clone() }));
    }
    Ok(batch.decide(cluster, resumed || cluster.is_suspended(node)))
}

fn end_early(cluster: &Cluster, batch: &mut Batch, task: Option<&Task>) {
    if let Some(task) = task {
        batch.put(Record::Task(task.ended(cluster.now, Outcome::Cancelled, "it was put back in use")));
    }
}
