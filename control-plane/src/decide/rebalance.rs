//! Gives fresh devices their share of the data.
//!
//! A slot moves only from a device above the average to a fresh one below it, and only if that narrows the gap between
//! the two. Fresh devices give nothing away, so no slot moves twice and the task ends.

use std::collections::BTreeMap;

use varve_types::DeviceId;

use super::{
    Decision, Ensured, MAX_CHANGES,
    batch::Batch,
    handovers::{Mover, next_generation},
    survey::{Survey, total},
    tasks,
};
use crate::model::{Cluster, Device, Duty, Group, Outcome, Record, Task, TaskId, Work};

/// Few, so that a cancelled task stops soon.
const MOVES_PER_TARGET: usize = 2;
const SUBJECT: &str = "the cluster";

/// How the data is spread over the devices that are ready.
struct Scales<'a> {
    cluster: &'a Cluster,
    shares: BTreeMap<DeviceId, u64>,
    all_bytes: u64,
    all_size: u64,
}

impl<'a> Scales<'a> {
    fn new(cluster: &'a Cluster, survey: &Survey) -> Self {
        let known = survey.shares(cluster);
        let ready = cluster.devices.keys().filter(|device| cluster.is_device_ready(**device));
        let shares: BTreeMap<_, _> = ready.map(|id| (*id, known.get(id).copied().unwrap_or(0))).collect();
        let all_size = total(shares.keys().map(|device| cluster.devices[device].size_bytes));
        Self { cluster, all_bytes: total(shares.values().copied()), all_size, shares }
    }

    fn fair_share(&self, device: DeviceId) -> u64 {
        let size = u128::from(self.cluster.devices[&device].size_bytes);
        u64::try_from(size * u128::from(self.all_bytes) / u128::from(self.all_size.max(1))).unwrap_or(u64::MAX)
    }

    fn shortfall(&self, device: DeviceId) -> u64 {
        self.shares.get(&device).map_or(0, |share| self.fair_share(device).saturating_sub(*share))
    }

    /// How full it would be with `more` bytes, as a fixed-point fraction.
    fn level(&self, device: DeviceId, more: u64) -> u128 {
        let bytes = u128::from(self.shares[&device]) + u128::from(more);
        (bytes << 32) / u128::from(self.cluster.devices[&device].size_bytes.max(1))
    }

    /// The slot to give to `to`: the largest that the fullest device can spare.
    fn best_move(&self, mover: &Mover<'_>, to: DeviceId, moved: &[Group]) -> Option<(&'a Group, usize)> {
        let (cluster, shortfall) = (self.cluster, Some(self.shortfall(to)).filter(|bytes| *bytes > 0)?);
        let mut candidates = Vec::new();
        for group in cluster.groups.values().filter(|group| group.handovers.is_empty()) {
            let bytes = mover.survey.slot_bytes(group);
            if bytes == 0 || bytes / 2 >= shortfall || !group.slots.iter().all(|d| self.shares.contains_key(d)) {
                continue;
            }
            for (slot, from) in group.slots.iter().enumerate() {
                let can_spare = !cluster.devices[from].fresh && self.shares[from] > self.fair_share(*from);
                if can_spare && self.level(to, bytes) < self.level(*from, 0) {
                    candidates.push((self.level(*from, 0), bytes, group.id, slot));
                }
            }
        }
        candidates.sort_unstable();
        let mut best_first = candidates.into_iter().rev().map(|(.., group, slot)| (&cluster.groups[&group], slot));
        best_first.find(|(group, slot)| moved.iter().all(|m| m.id != group.id) && mover.can_take(group, *slot, to))
    }
}

fn running(cluster: &Cluster) -> Option<&Task> {
    cluster.running_tasks().find(|task| task.work == Work::Rebalance)
}

fn fresh(cluster: &Cluster) -> impl Iterator<Item = &Device> {
    cluster.devices.values().filter(|device| device.fresh)
}

/// Takes every device below the average for fresh. The outcome is the task, unless no move would help.
pub fn begin(cluster: &Cluster) -> Decision<Option<Ensured<TaskId>>> {
    if let Some(task) = running(cluster) {
        return Decision::unchanged(cluster, Some(Ensured { id: task.id, created: false }));
    }
    let (mover, mut batch) = (Mover::new(cluster), Batch::default());
    let scales = Scales::new(cluster, &mover.survey);
    for &device in scales.shares.keys() {
        if !batch.is_full() && scales.best_move(&mover, device, &[]).is_some() {
            batch.put(Record::Device(Device { fresh: true, ..cluster.devices[&device].clone() }));
        }
    }
    let task = (!batch.is_empty()).then(|| tasks::new(cluster, 0, Work::Rebalance, SUBJECT.into()));
    let outcome = task.as_ref().map(|task| Ensured { id: task.id, created: true });
    task.into_iter().for_each(|task| batch.put(Record::Task(task)));
    batch.decide(cluster, outcome)
}

/// No device is fresh after this, as far as one transaction goes.
pub(super) fn settle(cluster: &Cluster, batch: &mut Batch) {
    for device in fresh(cluster) {
        if !batch.is_full() {
            batch.put(Record::Device(Device { fresh: false, ..device.clone() }));
        }
    }
}

/// Why no move is begun now, whatever the balance.
fn hold(cluster: &Cluster, survey: &Survey) -> Option<&'static str> {
    let own =
        |task: Option<TaskId>| task.and_then(|id| cluster.tasks.get(&id)).is_none_or(|t| t.work == Work::Rebalance);
    let mut filled = cluster.groups.values().filter(|group| survey.may_hold_data(group));
    if filled.any(|group| group.handovers.values().any(|handover| !own(handover.task))) {
        return Some("a repair or a drain goes first");
    }
    let away = |d: &Device| cluster.duty(d.id) == Duty::Active && !d.removed && !cluster.is_device_ready(d.id);
    cluster.devices.values().any(away).then_some("a device is away")
}

pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    let task = running(cluster);
    if task.is_none() && fresh(cluster).next().is_none() {
        return;
    }
    let mut mover = Mover::new(cluster);
    if hold(cluster, &mover.survey).is_some() {
        return;
    }
    let mut scales = Scales::new(cluster, &mover.survey);
    let new_task = task.is_none().then(|| tasks::new(cluster, 0, Work::Rebalance, SUBJECT.into()));
    let id = task.or(new_task.as_ref()).map(|task| task.id);
    let mut moved = Vec::new();
    for to in fresh(cluster).map(|device| device.id) {
        while mover.filling.of(to) < MOVES_PER_TARGET
            && moved.len() < MAX_CHANGES / 2
            && let Some((group, slot)) = scales.best_move(&mover, to, &moved)
        {
            let (mut next, bytes) = (next_generation(group), mover.survey.slot_bytes(group));
            scales.shares.entry(group.slots[slot]).and_modify(|share| *share = share.saturating_sub(bytes));
            scales.shares.entry(to).and_modify(|share| *share = share.saturating_add(bytes));
            mover.begin(&mut next, slot, to, id);
            moved.push(next);
        }
    }
    if !moved.is_empty() {
        moved.into_iter().map(Record::Group).chain(new_task.map(Record::Task)).for_each(|record| batch.put(record));
    } else if cluster.groups.values().all(|group| group.handovers.is_empty()) {
        settle(cluster, batch);
        if let Some(task) = task.filter(|_| !batch.is_full()) {
            batch.put(Record::Task(match task.tally.lost {
                0 => task.ended(cluster.now, Outcome::Done, ""),
                lost => task.ended(cluster.now, Outcome::Failed, format!("{lost} shard(s) could not be rebuilt")),
            }));
        }
    }
}

/// About how many bytes it has yet to begin on, and why it does not.
pub(super) fn outlook(cluster: &Cluster, mover: &Mover<'_>) -> (u64, Option<String>) {
    let scales = Scales::new(cluster, &mover.survey);
    (total(fresh(cluster).map(|device| scales.shortfall(device.id))), hold(cluster, &mover.survey).map(Into::into))
}
