//! The devices' sightings, sorted by what they are of.

use std::collections::{BTreeMap, BTreeSet};

use varve_types::{DeviceId, Epoch, Generation, GroupId, Layout, Sighting, StoredState, VolumeId};

#[derive(Default)]
pub(super) struct Traces {
    pub(super) surveyed: BTreeSet<DeviceId>,
    pub(super) groups: BTreeMap<GroupId, GroupTraces>,
    pub(super) volumes: BTreeMap<VolumeId, VolumeTraces>,
}

#[derive(Default)]
pub(super) struct GroupTraces {
    /// The newest that any device has heard of.
    pub(super) generation: Generation,
    pub(super) layout: Option<Layout>,
    pub(super) seats: Vec<Seat>,
}

#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) device: DeviceId,
    pub(super) slot: usize,
    pub(super) generation: Generation,
    pub(super) shards: u64,
}

#[derive(Default)]
pub(super) struct VolumeTraces {
    /// The newest that is known to have been activated, and the newest that was granted.
    pub(super) activated: Epoch,
    pub(super) granted: Epoch,
    pub(super) holders: BTreeSet<DeviceId>,
    pub(super) epochs: BTreeMap<Epoch, EpochTraces>,
}

#[derive(Default)]
pub(super) struct EpochTraces {
    pub(super) root: Option<Vec<u8>>,
    /// The members that were found, how many there were, and the write quorum.
    pub(super) journal: Option<(Vec<DeviceId>, u8, u8)>,
    pub(super) state: StoredState,
}

fn keep_newer<T: Clone>(ours: &mut Option<(u64, T)>, theirs: Option<&(u64, T)>) {
    if theirs.map(|(sequence, _)| sequence) > ours.as_ref().map(|(sequence, _)| sequence) {
        *ours = theirs.cloned();
    }
}

impl Traces {
    pub(super) fn gather(answers: &BTreeMap<DeviceId, Vec<Sighting>>) -> Self {
        let mut traces = Self { surveyed: answers.keys().copied().collect(), ..Self::default() };
        answers.iter().for_each(|(device, sightings)| sightings.iter().for_each(|it| traces.add(*device, it)));
        traces
    }

    fn group(&mut self, id: GroupId, generation: Generation) -> &mut GroupTraces {
        let group = self.groups.entry(id).or_default();
        group.generation = group.generation.max(generation);
        group
    }

    fn volume(&mut self, id: VolumeId, device: DeviceId, activated: Epoch, granted: Epoch) -> &mut VolumeTraces {
        let volume = self.volumes.entry(id).or_default();
        (volume.activated, volume.granted) = (volume.activated.max(activated), volume.granted.max(granted));
        volume.holders.insert(device);
        volume
    }

    fn add(&mut self, device: DeviceId, sighting: &Sighting) {
        let (found, state) = match *sighting {
            Sighting::Seat { group, slot, layout, generation, shards } => {
                let group = self.group(group, generation);
                if *group.layout.get_or_insert(layout) == layout {
                    group.seats.push(Seat { device, slot: slot.into(), generation, shards });
                }
                return;
            }
            Sighting::Floor { group, generation } => {
                self.group(group, generation);
                return;
            }
            Sighting::Shards { volume, epoch } => {
                self.volume(volume, device, epoch, epoch);
                return;
            }
            Sighting::Journal { volume, epoch, fence, members, write_quorum, was_activated, ref state } => {
                let activated = if was_activated { epoch } else { Epoch(0) };
                let found = self.volume(volume, device, activated, fence.max(epoch)).epochs.entry(epoch).or_default();
                found.journal.get_or_insert((Vec::new(), members, write_quorum)).0.push(device);
                (found, state)
            }
            Sighting::Root { volume, epoch, ref root, ref state } => {
                let found = self.volume(volume, device, epoch, epoch).epochs.entry(epoch).or_default();
                found.root.get_or_insert_with(|| root.clone());
                (found, state)
            }
        };
        keep_newer(&mut found.state.outline, state.outline.as_ref());
        keep_newer(&mut found.state.label, state.label.as_ref());
    }
}
