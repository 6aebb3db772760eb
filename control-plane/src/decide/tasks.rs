//! What all tasks share: their ids, progress, cancellation and history.

use std::{cell::LazyCell, collections::BTreeMap, time::Duration};

use varve_proto::limits::{MAX_FINISHED_TASKS, MAX_RUNNING_TASKS};

use super::{
    Decision, Ensured, Refusal, backups,
    batch::Batch,
    check_room, evacuate,
    handovers::{self, Mover},
    migrate, rebalance, rework, scrub,
};
use crate::model::{Change, Cluster, Device, Duty, Outcome, Record, Tally, Task, TaskId, TaskNote, Work};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub done: Tally,
    /// An estimate while the task runs, and never less than what is done.
    pub total_bytes: u64,
    pub time_left: Option<Duration>,
    /// Set if nothing of the task is moving, or something that it needs is lacking.
    pub waiting_for: Option<String>,
}

/// The handovers that a task has under way.
#[derive(Default)]
struct Flight {
    done_bytes: u64,
    total_bytes: u64,
    at_work: bool,
    obstacle: Option<String>,
}

/// The outcome is the task, unless there is nothing to do.
pub(super) type Started = Result<Decision<Option<Ensured<TaskId>>>, Refusal>;

/// A task that a caller asks for, of which only so many may run.
pub(super) fn start(cluster: &Cluster, work: Work, subject: String) -> Result<(Record, Ensured<TaskId>), Refusal> {
    check_room("running tasks", cluster.running_tasks().count(), MAX_RUNNING_TASKS)?;
    let task = new(cluster, 0, work, subject);
    let outcome = Ensured { id: task.id, created: true };
    Ok((Record::Task(task), outcome))
}

pub(super) fn found(cluster: &Cluster, task: Option<&Task>) -> Started {
    Ok(Decision::unchanged(cluster, task.map(|task| Ensured { id: task.id, created: false })))
}

/// `earlier` counts the tasks that the same decision has made before this one.
pub(super) fn new(cluster: &Cluster, earlier: u64, work: Work, subject: String) -> Task {
    let id = TaskId(cluster.tasks.keys().next_back().map_or(0, |last| last.0) + earlier + 1);
    Task { id, work, subject, started: cluster.now, tally: Tally::default(), end: None }
}

pub fn find(cluster: &Cluster, id: TaskId) -> Result<&Task, Refusal> {
    cluster.tasks.get(&id).ok_or(Refusal::UnknownTask(id.0))
}

/// The task starts nothing new. Handovers that have begun run to their end, and a drain's subject is in use again.
/// The outcome is whether the task was running.
pub fn cancel(cluster: &Cluster, id: TaskId) -> Result<Decision<bool>, Refusal> {
    let (task, mut batch) = (find(cluster, id)?, Batch::default());
    if task.end.is_some() {
        return Ok(batch.decide(cluster, false));
    }
    batch.put(Record::Task(task.ended(cluster.now, Outcome::Cancelled, "")));
    match task.work {
        Work::Repair(device) | Work::DrainDevice(device) if cluster.devices[&device].duty == Duty::Drained => {
            batch.put(Record::Device(Device { duty: Duty::Active, ..cluster.devices[&device].clone() }));
        }
        Work::DrainNode(node) => batch.push(Change::RemoveDrained(node)),
        Work::Rebalance => rebalance::settle(cluster, &mut batch),
        Work::Scrub { only: None, .. } => batch.put(Record::ScrubbedAt(cluster.now)),
        Work::Flatten(volume) => {
            if let Some(mut volume) = cluster.volumes.get(&volume).cloned() {
                volume.agenda.is_flattening = false;
                batch.put(Record::Volume(volume));
            }
        }
        Work::Backup { .. } | Work::Restore { .. } => {
            backups::undo(cluster, task).into_iter().for_each(|it| batch.push(it))
        }
        Work::Recode(_) => return Err(Refusal::Irrevocable(id.0)),
        Work::Repair(_) | Work::DrainDevice(_) | Work::Migrate { .. } | Work::Scrub { .. } | Work::Verify(_) => {}
    }
    Ok(batch.decide(cluster, true))
}

/// The newest scrub of all devices that ran to its end.
pub(super) fn last_scrub(cluster: &Cluster) -> Option<&Task> {
    let done = |task: &Task| task.end.as_ref().is_some_and(|end| end.outcome == Outcome::Done);
    cluster.tasks.values().rev().find(|task| matches!(task.work, Work::Scrub { only: None, .. }) && done(task))
}

/// The last scrub if it found something lost, and the tasks that have given something up since it began.
pub(super) fn with_losses(cluster: &Cluster) -> impl Iterator<Item = &Task> {
    let scrub = last_scrub(cluster);
    let stands = move |task: &&Task| {
        scrub.is_none_or(|scrub| task.id == scrub.id || task.end.as_ref().is_none_or(|end| end.at > scrub.started))
    };
    cluster.tasks.values().filter(|task| task.tally.lost > 0).filter(stands)
}

/// Forgets the tasks that ended longest ago. The newest task and the last scrub stay, and the last with a loss, since the
/// cluster's health has no other record of that.
pub(super) fn trim(cluster: &Cluster, batch: &mut Batch) {
    let mut ended: Vec<_> = cluster.tasks.values().filter_map(|task| Some((task.end.as_ref()?.at, task.id))).collect();
    let surplus = ended.len().saturating_sub(MAX_FINISHED_TASKS);
    if surplus == 0 {
        return;
    }
    ended.sort_unstable();
    let last_loss = with_losses(cluster).max_by_key(|task| task.end.as_ref().map(|end| end.at));
    let kept = [cluster.tasks.values().next_back(), last_scrub(cluster), last_loss].map(|task| task.map(|it| it.id));
    for (_, id) in ended.into_iter().filter(|(_, id)| !kept.contains(&Some(*id))).take(surplus) {
        if !batch.is_full() {
            batch.push(Change::RemoveTask(id));
        }
    }
}

pub fn progress<'a>(cluster: &'a Cluster, tasks: impl Iterator<Item = &'a Task>) -> Vec<(&'a Task, Progress)> {
    let mover = LazyCell::new(|| Mover::new(cluster));
    let flights = LazyCell::new(|| flights(cluster, &mover));
    let progress = |task: &Task| {
        if task.end.is_some() {
            return Progress { done: task.tally, total_bytes: task.tally.bytes, ..Progress::default() };
        }
        let none = Flight::default();
        let flight = flights.get(&task.id).unwrap_or(&none);
        let mut done = task.tally;
        done.add(Tally { bytes: flight.done_bytes, ..Tally::default() });
        let (more_bytes, obstacle) = match &task.work {
            Work::Repair(_) | Work::DrainDevice(_) | Work::DrainNode(_) => evacuate::outlook(cluster, &mover, task),
            Work::Rebalance => rebalance::outlook(cluster, &mover),
            Work::Migrate { volume, to, .. } => {
                (0, cluster.volumes.get(volume).and_then(|volume| migrate::obstacle(cluster, volume, *to)))
            }
            Work::Flatten(volume) | Work::Recode(volume) => {
                let outlook = cluster.volumes.get(volume).map(|volume| rework::outlook(cluster, task, volume));
                let (bytes, left, obstacle) = outlook.unwrap_or_default();
                done.add(Tally { bytes, ..Tally::default() });
                (bytes.saturating_add(left), obstacle)
            }
            Work::Backup { .. } | Work::Restore { .. } | Work::Verify(_) => {
                let TaskNote { done_bytes, total_bytes, waiting_for } = backups::outlook(cluster, task);
                done.add(Tally { bytes: done_bytes, ..Tally::default() });
                (total_bytes, waiting_for)
            }
            Work::Scrub { owing, .. } => {
                let (so_far, bytes, obstacle) = scrub::outlook(cluster, task.id, owing);
                done.add(so_far);
                (bytes, obstacle)
            }
        };
        let total_bytes = super::total([task.tally.bytes, flight.total_bytes, more_bytes]).max(done.bytes);
        let waiting_for = flight.obstacle.clone().or(obstacle).filter(|_| !flight.at_work);
        let time_left = cluster.time_for(task.id, total_bytes - done.bytes).filter(|_| waiting_for.is_none());
        Progress { done, total_bytes, time_left, waiting_for }
    };
    tasks.map(|task| (task, progress(task))).collect()
}

fn flights(cluster: &Cluster, mover: &Mover<'_>) -> BTreeMap<TaskId, Flight> {
    let mut flights = BTreeMap::<TaskId, Flight>::new();
    for group in cluster.groups.values() {
        for (slot, task) in group.handovers.iter().filter_map(|(slot, handover)| Some((*slot, handover.task?))) {
            let (flight, copy) = (flights.entry(task).or_default(), cluster.copy_report(group, slot));
            let counted = copy.map(|copy| copy.total_bytes).filter(|bytes| *bytes > 0);
            flight.total_bytes = flight.total_bytes.saturating_add(counted.unwrap_or(mover.survey.slot_bytes(group)));
            flight.done_bytes = flight.done_bytes.saturating_add(copy.map_or(0, |copy| copy.done_bytes));
            match handovers::review(cluster, group, slot) {
                Err(Some(obstacle)) => _ = flight.obstacle.get_or_insert(obstacle),
                Ok(_) | Err(None) => flight.at_work = true,
            }
        }
    }
    flights
}
