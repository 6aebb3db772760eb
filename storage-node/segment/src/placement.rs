//! Choosing the group for a new segment.

use std::{collections::BTreeSet, time::Duration};

use varve_device::{Priority, Request};
use varve_format::{MAX_ENTRY_UNITS, UNIT_BYTES};
use varve_types::{ClusterMap, DeviceId, Group, GroupId, Layout, Scheme, VolumeSpec};

use crate::{CreateError, SegmentPlan, SegmentStore};

/// Other nodes fill and free devices too, so what one said of its room is asked again after this long.
const ROOM_LIFETIME: Duration = Duration::from_secs(30);

fn size_units(map: &ClusterMap, device: DeviceId) -> u32 {
    let bytes = map.devices.get(&device).map_or(0, |device| device.size_bytes);
    u32::try_from(bytes / u64::from(UNIT_BYTES)).unwrap_or(u32::MAX)
}

fn devices(group: &Group) -> impl Iterator<Item = DeviceId> {
    group.slots.iter().map(|slot| slot.device)
}

/// Parity comes first, since a narrower row only costs room.
fn rank(scheme: Scheme) -> (u8, u8) {
    (scheme.parity(), scheme.data())
}

pub fn is_narrower(scheme: Scheme, than: Scheme) -> bool {
    rank(scheme) < rank(than)
}

impl SegmentStore {
    /// The groups that may take a volume's new segments: the best of those whose members all seem healthy.
    fn candidates<'a>(&self, map: &'a ClusterMap, spec: &VolumeSpec) -> Vec<(GroupId, &'a Group)> {
        let suits = |(id, group): &(GroupId, &Group)| {
            let (wanted, scheme) = (spec.layout.scheme, group.layout.scheme);
            !group.retired
                && group.slots.len() == usize::from(scheme.width())
                && group.layout.strip == spec.layout.strip
                && (spec.min_copies.saturating_sub(1)..=wanted.parity()).contains(&scheme.parity())
                && scheme.data() <= wanted.data()
                // Without parity, each further node would be one more whose loss takes the volume.
                && (scheme.parity() > 0 || devices(group).all(|device| self.peers.is_on_this_node(device)))
                && self.outdated.borrow().get(id).is_none_or(|known| *known <= group.generation)
                && !devices(group).any(|device| self.peers.is_suspect(device))
        };
        let mut groups: Vec<_> = map.groups.iter().map(|(id, group)| (*id, group)).filter(suits).collect();
        let best = groups.iter().map(|(_, group)| rank(group.layout.scheme)).max();
        groups.retain(|(_, group)| Some(rank(group.layout.scheme)) == best);
        groups
    }

    /// The scheme that a new segment would have now, if there can be one.
    pub fn best_scheme(&self, spec: &VolumeSpec) -> Option<Scheme> {
        self.candidates(&self.peers.map(), spec).first().map(|(_, group)| group.layout.scheme)
    }

    /// The room of each member, taking one that has not said yet to be empty.
    fn rooms_in(&self, map: &ClusterMap, group: &Group, priority: Priority) -> impl Iterator<Item = u32> {
        devices(group).map(move |device| match self.rooms.borrow().get(&device) {
            Some((room, _)) => room.units(priority),
            None => size_units(map, device),
        })
    }

    /// The shape that a new segment would have now, and the units that its shards should not exceed.
    ///
    /// A shard stays small beside its device, so that a few open segments cannot tie up a small cluster.
    pub fn shape(&self, spec: &VolumeSpec) -> (Layout, u32) {
        let map = self.peers.map();
        let groups = self.candidates(&map, spec);
        let smallest = groups.iter().flat_map(|(_, group)| devices(group)).map(|device| size_units(&map, device)).min();
        let units = smallest.map_or(1, |units| (units / 256).clamp(2, MAX_ENTRY_UNITS));
        (groups.first().map_or(spec.layout, |(_, group)| group.layout), units)
    }

    /// Whether even the emptiest group has room for only a few more segments of client data.
    pub fn is_short_of_room(&self, spec: &VolumeSpec) -> bool {
        let map = self.peers.map();
        let groups = self.candidates(&map, spec);
        !groups.is_empty()
            && groups.iter().all(|(_, group)| {
                let mut rooms = self.rooms_in(&map, group, Priority::Client).zip(devices(group));
                rooms.any(|(room, device)| room < (size_units(&map, device) / 48).max(8))
            })
    }

    /// Devices say what room they have only in answer to a change, so an idle node has to ask.
    pub async fn ask_for_room(&self, spec: &VolumeSpec) {
        let map = self.peers.map();
        let ask: BTreeSet<_> = self.candidates(&map, spec).iter().flat_map(|(_, group)| devices(group)).collect();
        self.try_changes(ask.into_iter().map(|device| (device, Request::Room))).await;
    }

    /// Keeps the groups in which this node has a data slot, if there are any with at least half the room of the best.
    /// So one busy node cannot fill its devices while others stay empty.
    fn keep_near(&self, map: &ClusterMap, groups: &mut Vec<(GroupId, &Group)>, priority: Priority) {
        let room = |group: &Group| self.rooms_in(map, group, priority).min().unwrap_or(0);
        let most = groups.iter().map(|(_, group)| room(group)).max().unwrap_or(0);
        let is_near = |(_, group): &(GroupId, &Group)| {
            let mut data = devices(group).take(group.layout.scheme.data().into());
            data.any(|device| self.peers.is_on_this_node(device)) && room(group) >= most / 2
        };
        if groups.iter().any(is_near) {
            groups.retain(is_near);
        }
    }

    pub(crate) async fn choose_group(&self, plan: &SegmentPlan) -> Result<(GroupId, Group), CreateError> {
        let map = self.peers.map();
        let mut groups = self.candidates(&map, &plan.volume);
        groups.retain(|(_, group)| plan.shard_units(group.layout).is_some());
        if groups.is_empty() {
            return Err(CreateError::NoGroup(plan.volume.layout.scheme));
        }
        let fits = |(_, group): &(GroupId, &Group)| {
            self.rooms_in(&map, group, plan.priority).min() >= plan.shard_units(group.layout)
        };
        let (now, full) = (self.peers.runtime().now(), !groups.iter().any(fits));
        let mut ask: BTreeSet<DeviceId> = groups.iter().flat_map(|(_, group)| devices(group)).collect();
        ask.retain(|device| full || self.rooms.borrow().get(device).is_some_and(|(_, at)| now - *at > ROOM_LIFETIME));
        let missed = self.try_changes(ask.into_iter().map(|device| (device, Request::Room))).await;
        groups.retain(|(_, group)| !devices(group).any(|device| missed.contains(&device)));
        if groups.is_empty() {
            return Err(CreateError::NoGroup(plan.volume.layout.scheme));
        }
        groups.retain(fits);
        if map.node_affinity {
            self.keep_near(&map, &mut groups, plan.priority);
        }

        // The better of two draws evens devices out, where a single weighted draw lets them drift apart.
        let total_room =
            |(_, group): &(GroupId, &Group)| self.rooms_in(&map, group, plan.priority).map(u64::from).sum::<u64>();
        let weights: Vec<u64> = groups.iter().map(total_room).collect();
        let draw = || {
            let mut point = self.peers.runtime().random().checked_rem(weights.iter().sum())?;
            weights.iter().position(|weight| point.checked_sub(*weight).map(|rest| point = rest).is_none())
        };
        let chosen = [draw(), draw()].into_iter().flatten().max_by_key(|index| weights[*index]);
        chosen.map(|index| (groups[index].0, groups[index].1.clone())).ok_or(CreateError::NoSpace)
    }
}
