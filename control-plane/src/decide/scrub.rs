//! One pass of every device over all its shards, on a schedule or on demand.

use std::{collections::BTreeSet, time::Duration};

use varve_types::DeviceId;

use super::{Decision, Ensured, Refusal, batch::Batch, duties::find_device, survey::total, tasks};
use crate::model::{Cluster, Duty, Outcome, Record, Tally, Task, TaskId, Work};

/// Long enough for a node to restart. Its scrub then begins again.
const AWAY_PATIENCE: Duration = Duration::from_secs(30);

fn new_task(cluster: &Cluster) -> Task {
    let owing = cluster.devices.values().filter(|device| !device.removed).map(|device| device.id).collect();
    tasks::new(cluster, 0, Work::Scrub { owing, skipped: 0, only: None }, "all devices".into())
}

/// The outcome is the scrub that runs now.
pub fn begin(cluster: &Cluster) -> Decision<Ensured<TaskId>> {
    if let Some((task, _)) = cluster.running_scrub() {
        return Decision::unchanged(cluster, Ensured { id: task.id, created: false });
    }
    let task = new_task(cluster);
    let outcome = Ensured { id: task.id, created: true };
    Decision::put(cluster, Record::Task(task), outcome)
}

/// Of one device or of all. Unlike [`begin`], it takes no other scrub for the one that was asked for.
pub fn begin_exactly(cluster: &Cluster, device: Option<DeviceId>) -> Result<Decision<Ensured<TaskId>>, Refusal> {
    device.map(|device| find_device(cluster, device)).transpose()?;
    let running = cluster.running_scrub().map(|(task, _)| task);
    if let Some(other) = running.filter(|task| !matches!(task.work, Work::Scrub { only, .. } if only == device)) {
        return Err(Refusal::Scrubbing(other.id.0));
    }
    let (Some(device), None) = (device, running) else { return Ok(begin(cluster)) };
    let work = Work::Scrub { owing: [device].into(), skipped: 0, only: Some(device) };
    let task = tasks::new(cluster, 0, work, cluster.device_name(device));
    let outcome = Ensured { id: task.id, created: true };
    Ok(Decision::put(cluster, Record::Task(task), outcome))
}

pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    match cluster.running_scrub() {
        Some((task, _)) => follow(cluster, batch, task),
        None if cluster.volumes.is_empty() => {}
        None => schedule(cluster, batch),
    }
}

fn schedule(cluster: &Cluster, batch: &mut Batch) {
    let interval = cluster.spec.settings.scrub_interval;
    let Some(last) = cluster.scrubbed_at else { return batch.put(Record::ScrubbedAt(cluster.now)) };
    // Handovers read the same devices and matter more. With no node online, every device would be skipped.
    let is_calm =
        || cluster.groups.values().all(|group| group.handovers.is_empty()) && cluster.online_domain_count() > 0;
    if !interval.is_zero() && cluster.has_lasted(last, interval) && is_calm() {
        batch.put(Record::Task(new_task(cluster)));
    }
}

fn follow(cluster: &Cluster, batch: &mut Batch, task: &Task) {
    let mut next = task.clone();
    let Work::Scrub { owing, skipped, only } = &mut next.work else { return };
    let is_partial = only.is_some();
    let patience = cluster.spec.settings.repair_grace.min(AWAY_PATIENCE);
    // No device's time away counts while no node at all is heard.
    let nobody = !cluster.nodes.keys().any(|node| cluster.is_node_online(*node))
        && cluster.has_lasted(task.started.max(cluster.watch.last_heard), patience);
    let is_away = |device: DeviceId| {
        let given_up = cluster.is_device_broken(device) || cluster.duty(device) == Duty::Condemned;
        !cluster.is_device_online(device) && (given_up || nobody || cluster.is_device_away_for(device, patience))
    };
    owing.retain(|&device| match cluster.scrub_report(task.id, device).filter(|report| report.finished) {
        Some(report) => {
            next.tally.add(Tally { bytes: report.done_bytes, repaired: report.repaired, lost: report.lost });
            false
        }
        None if is_away(device) => {
            *skipped += 1;
            false
        }
        None => true,
    });
    if owing.is_empty() {
        let note = if *skipped > 0 { format!("{skipped} device(s) were away and not checked") } else { String::new() };
        let checked_nothing =
            *skipped > 0 && (is_partial || cluster.online_domain_count() == 0) && next.tally.bytes == 0;
        next = next.ended(cluster.now, if checked_nothing { Outcome::Failed } else { Outcome::Done }, note);
        if !is_partial {
            batch.put(Record::ScrubbedAt(cluster.now));
        }
    }
    if next != *task {
        batch.put(Record::Task(next));
    }
}

/// The counts of the devices that have not finished, all that they have to read, and one that is being waited for.
pub(super) fn outlook(cluster: &Cluster, task: TaskId, owing: &BTreeSet<DeviceId>) -> (Tally, u64, Option<String>) {
    let mut so_far = Tally::default();
    for report in owing.iter().filter_map(|device| cluster.scrub_report(task, *device)) {
        so_far.add(Tally { bytes: report.done_bytes, repaired: report.repaired, lost: report.lost });
    }
    let to_read = |device: &DeviceId| match cluster.scrub_report(task, *device) {
        Some(report) => report.total_bytes,
        None => total(cluster.device_report(*device).into_iter().flat_map(|r| r.group_bytes.values().copied())),
    };
    let away = owing.first().filter(|_| !owing.iter().any(|device| cluster.is_device_online(*device)));
    (so_far, total(owing.iter().map(to_read)), away.map(|device| format!("{} is away", cluster.device_name(*device))))
}
