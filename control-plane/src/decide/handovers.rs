//! Gives a group's slot to another device. Repair, drain and rebalancing are all done this way.
//!
//! - The new device is in a failure domain that no holder of another slot is in, and has room for the slot.
//! - No holder is dropped while it may have a shard that the new device lacks, unless it is known to be gone for good.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use varve_types::{CopyState, DeviceId, Generation, Handover as Bounds};

use super::{batch::Batch, survey::Survey};
use crate::model::{Cluster, Counts, Duty, Group, Handover, Record, Tally, Task, TaskId, Volume};

/// A device that is merely offline may be about to dial in to a control plane that has just started.
pub(super) const ARRIVAL_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Obstacle {
    #[error("no device is online in a failure domain that group {0} can take: add one")]
    NoDomain(u32),
    #[error("no device that group {0} can take has room for its data: add one, or delete volumes")]
    NoRoom(u32),
    #[error("group {0} has no parity, so its data stays on its node, which has no other device for it")]
    NoSibling(u32),
    #[error("too few devices of group {0} are online to rebuild from")]
    NoSource(u32),
    #[error("group {0} has too many earlier holders of one slot: declare one gone with `varve device fail`")]
    TooManySources(u32),
}

/// A device that may be given slots, with all that it has been given so far counted in.
#[derive(Clone, Copy)]
struct Target {
    size_bytes: u64,
    room_bytes: u64,
}

/// Starts handovers one after another.
pub(super) struct Mover<'a> {
    cluster: &'a Cluster,
    pub(super) survey: Survey,
    targets: BTreeMap<DeviceId, Target>,
    slots: Counts<DeviceId>,
    /// The handovers to each device that have data to copy.
    pub(super) filling: Counts<DeviceId>,
}

impl<'a> Mover<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        let ready = cluster.devices.keys().filter(|device| cluster.is_device_ready(**device));
        let targets = (ready.filter_map(|device| cluster.device_report(*device)))
            .map(|report| (report.id, Target { size_bytes: report.size_bytes, room_bytes: report.room_bytes }))
            .collect();
        let (slots, filling) = Default::default();
        let mut mover = Self { cluster, survey: Survey::new(cluster), targets, slots, filling };
        for group in cluster.groups.values() {
            group.slots.iter().for_each(|device| mover.slots.add(*device, 1));
            group.handovers.keys().for_each(|slot| mover.promise(group, group.slots[*slot]));
        }
        mover
    }

    /// What the device has yet to store of the group.
    fn lacking_bytes(&self, group: &Group, device: DeviceId) -> u64 {
        let held = self.cluster.device_report(device).and_then(|report| report.group_bytes.get(&group.id));
        self.survey.slot_bytes(group).saturating_sub(held.copied().unwrap_or(0))
    }

    fn promise(&mut self, group: &Group, device: DeviceId) {
        let bytes = self.lacking_bytes(group, device);
        if let Some(target) = self.targets.get_mut(&device) {
            target.room_bytes = target.room_bytes.saturating_sub(bytes);
        }
        self.filling.add(device, self.survey.may_hold_data(group).into());
    }

    /// The ready devices that placement allows in the slot.
    fn allowed(&self, group: &Group, slot: usize) -> impl Iterator<Item = DeviceId> {
        let cluster = self.cluster;
        let others: Vec<_> =
            (0..group.slots.len()).filter(|other| *other != slot).flat_map(|other| group.holders_of(other)).collect();
        let domains: BTreeSet<_> = others.iter().map(|device| cluster.domain_of(*device)).collect();
        let (present, coded) = (group.slots[slot], group.layout.scheme.parity() > 0);
        self.targets.keys().copied().filter(move |device| match coded {
            _ if *device == present => false,
            true => !domains.contains(&cluster.domain_of(*device)),
            false => cluster.devices[device].node == cluster.devices[&present].node && !others.contains(device),
        })
    }

    fn fits(&self, group: &Group, device: DeviceId) -> bool {
        self.targets.get(&device).is_some_and(|target| target.room_bytes >= self.lacking_bytes(group, device))
    }

    pub(super) fn can_take(&self, group: &Group, slot: usize, device: DeviceId) -> bool {
        self.fits(group, device) && self.allowed(group, slot).any(|allowed| allowed == device)
    }

    /// An earlier holder of the slot if one can take it back, or else the device that would be left emptiest. An empty
    /// group stays in its domains if it can, since it was made to do without the others.
    pub(super) fn choose(&self, group: &Group, slot: usize) -> Result<DeviceId, Obstacle> {
        let (cluster, id) = (self.cluster, group.id.0);
        let mut allowed = self.allowed(group, slot).peekable();
        if allowed.peek().is_none() {
            let coded = group.layout.scheme.parity() > 0;
            return Err(if coded { Obstacle::NoDomain(id) } else { Obstacle::NoSibling(id) });
        }
        let rank = |device: &DeviceId| {
            let Target { size_bytes, room_bytes } = self.targets[device];
            let per_size = |amount: u64| (u128::from(amount) << 32) / u128::from(size_bytes.max(1));
            let is_new = !group.holders_of(slot).any(|holder| holder == *device);
            let slots = per_size((self.slots.of(*device) as u64) << 20);
            match self.survey.slot_bytes(group) {
                0 => (is_new, (cluster.domain_of(*device) != cluster.domain_of(group.slots[slot])).into(), slots),
                bytes => (is_new, per_size(size_bytes.saturating_sub(room_bytes).saturating_add(bytes)), slots),
            }
        };
        let device = allowed.filter(|device| self.fits(group, *device)).min_by_key(rank).ok_or(Obstacle::NoRoom(id))?;
        if self.sources(group, slot, device).len() > Bounds::MAX_SOURCES {
            return Err(Obstacle::TooManySources(id));
        }
        // While too much is away, waiting costs nothing, and whatever returns needs no copy.
        let present = |slot: &usize| group.holders_of(*slot).any(|holder| cluster.is_device_online(holder));
        let readable = (0..group.slots.len()).filter(present).count() >= group.layout.scheme.data().into();
        let may_return = !cluster.is_device_broken(group.slots[slot]) && !is_gone_for_good(cluster, group.slots[slot]);
        if !readable && !present(&slot) && may_return && self.survey.may_hold_data(group) {
            return Err(Obstacle::NoSource(id));
        }
        Ok(device)
    }

    fn sources(&self, group: &Group, slot: usize, to: DeviceId) -> Vec<DeviceId> {
        let mut from: Vec<_> = group.holders_of(slot).filter(|holder| *holder != to).collect();
        if from.len() > Bounds::MAX_SOURCES
            && let Some(gone) = from.iter().rposition(|holder| is_gone_for_good(self.cluster, *holder))
        {
            from.remove(gone);
        }
        from
    }

    /// `group` has the generation that the change will be stored with.
    pub(super) fn begin(&mut self, group: &mut Group, slot: usize, to: DeviceId, task: Option<TaskId>) {
        let from = self.sources(group, slot, to);
        self.slots.add(group.slots[slot], -1);
        self.slots.add(to, 1);
        self.promise(group, to);
        group.slots[slot] = to;
        group.handovers.insert(slot, Handover { from, since: group.generation, task });
    }
}

pub(super) fn next_generation(group: &Group) -> Group {
    let generation = Generation(group.generation.0.checked_add(1).expect("fewer than 2^32 changes to one group"));
    Group { generation, ..group.clone() }
}

/// Only an operator can say so. A device that has failed may be whole again after a restart, or in another slot.
fn is_gone_for_good(cluster: &Cluster, device: DeviceId) -> bool {
    cluster.duty(device) == Duty::Condemned
}

/// A group without parity may have no device left that could list its segments, so the new one counts a loss to be safe.
/// The records show when no volume can have written there.
fn is_known_empty(cluster: &Cluster, group: &Group) -> bool {
    let may_have_written = |volume: &Volume| {
        let is_near = |device| cluster.devices[&device].node == volume.head || cluster.devices[&device].has_moved;
        volume.granted.is_some()
            && (volume.min_copies == 1 || volume.agenda.former_scheme.is_some())
            && (volume.layout.scheme.parity() > 0 || group.holders().any(is_near))
    };
    group.layout.scheme.parity() == 0 && !cluster.volumes.values().any(may_have_written)
}

/// What the handover achieved if it can end now, or else what it waits for, unless it is simply at work.
pub(super) fn review(cluster: &Cluster, group: &Group, slot: usize) -> Result<Tally, Option<String>> {
    let device = group.slots[slot];
    if !cluster.is_device_online(device) {
        return Err(Some(format!("{} is not online to be filled", cluster.device_name(device))));
    }
    let copy = cluster.copy_report(group, slot).ok_or(None)?;
    match copy.state {
        CopyState::Running => Err(None),
        CopyState::Waiting { ref reason, .. } => Err(Some(format!("group {}: {reason}", group.id.0))),
        CopyState::Done { lost, heard_all } => {
            let hope = group.handovers[&slot].from.iter().find(|holder| !is_gone_for_good(cluster, **holder));
            match hope.filter(|_| lost > 0 && !heard_all) {
                None if lost > 0 && is_known_empty(cluster, group) => Ok(Tally::default()),
                None => Ok(Tally { bytes: copy.done_bytes, repaired: 0, lost }),
                Some(holder) => Err(Some(format!(
                    "{lost} shard(s) of group {} cannot be rebuilt without {}: bring it back, or give them up with \
                     `varve device fail`",
                    group.id.0,
                    cluster.device_name(*holder)
                ))),
            }
        }
    }
}

/// Ends the handovers that are done, and credits their tasks in the same transaction.
pub(super) fn finish(cluster: &Cluster, batch: &mut Batch) {
    /// Each is a change of its own at the end.
    const MOST_TASKS: usize = 3;
    let mut credited = BTreeMap::<TaskId, Task>::new();
    for group in cluster.groups.values().filter(|group| !group.handovers.is_empty()) {
        let mut next = next_generation(group);
        for (slot, handover) in &group.handovers {
            if credited.len() > MOST_TASKS || batch.is_full() {
                break;
            }
            let Ok(tally) = review(cluster, group, *slot) else { continue };
            next.handovers.remove(slot);
            if let Some(task) = handover.task.and_then(|task| cluster.tasks.get(&task)) {
                credited.entry(task.id).or_insert_with(|| task.clone()).tally.add(tally);
            }
        }
        if next.handovers.len() < group.handovers.len() {
            batch.put(Record::Group(next));
        }
    }
    credited.into_values().for_each(|task| batch.put(Record::Task(task)));
}
