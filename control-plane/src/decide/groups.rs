//! Makes groups for every layout in use, and the narrower ones that its volumes fall back on.
//!
//! Reads go to data slots. So each full set of devices becomes several groups, rotated by m slots at a time, in which
//! every member holds parity equally often. That stays true whatever sets are added later.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

use varve_proto::limits::MAX_GROUPS;
use varve_types::{DeviceId, Generation, GroupId, Layout, NodeId, Scheme};

use super::{
    Decision, MAX_CHANGES,
    cover::Cover,
    spread::{Candidate, Set, Spread},
};
use crate::model::{Change, Cluster, Device, Duty, Group, Record, Task, Work};

/// A repair that can begin its handovers has done so within this time.
const REPAIR_START: Duration = Duration::from_secs(1);

/// Groups to add, each set of them whole or not at all.
struct Additions {
    room: usize,
    last_id: GroupId,
    changes: Vec<Change>,
}

impl Additions {
    /// Returns whether there was room.
    fn add(&mut self, layout: Layout, orders: Vec<Vec<DeviceId>>) -> bool {
        let fits = self.changes.len() + orders.len() <= self.room;
        for slots in orders.into_iter().filter(|_| fits) {
            self.last_id.0 += 1;
            let group =
                Group { id: self.last_id, generation: Generation(1), layout, slots, handovers: BTreeMap::new() };
            self.changes.push(Change::Put(Record::Group(group)));
        }
        fits
    }
}

/// Adds groups that are lacking. Repeat it until it asks for no change.
pub fn extend(cluster: &Cluster) -> Decision<()> {
    if cluster.is_recovering() {
        return Decision::unchanged(cluster, ());
    }
    let mut in_use = cluster.layouts_in_use();
    let mut layouts: BTreeSet<_> = in_use.keys().copied().chain([cluster.spec.layout]).collect();
    // Groups that lack a device are about to get another, so new ones in their place would only be more of the same.
    let repair_is_near = is_repair_near(cluster);
    if repair_is_near || is_drain_at_work(cluster) {
        cluster.groups.values().for_each(|group| _ = layouts.remove(&group.layout));
    }
    // A drain may take hours, which is too long to go without groups to fall back on.
    in_use.retain(|layout, _| !repair_is_near || layouts.contains(layout));
    let devices: Vec<_> = cluster.usable_devices().collect();
    let digest = digest(cluster, &devices, (&layouts, &in_use));
    if cluster.watch.groups_complete.get() == Some(digest) {
        return Decision::unchanged(cluster, ());
    }

    let mut additions = Additions {
        room: MAX_CHANGES.min(MAX_GROUPS.saturating_sub(cluster.groups.len())),
        last_id: cluster
            .groups
            .keys()
            .next_back()
            .copied()
            .unwrap_or(GroupId(0))
            .max(cluster.provisions.recovery.last_spent_group),
        changes: Vec::new(),
    };
    add_full(cluster, &devices, layouts, &mut additions);
    for (layout, min_copies) in in_use.into_iter().filter(|(layout, _)| layout.scheme.parity() > 0) {
        if additions.changes.is_empty() {
            add_fallbacks(cluster, &devices, layout, min_copies, &mut additions);
        }
    }
    if additions.changes.is_empty() {
        cluster.watch.groups_complete.set(Some(digest));
    }
    Decision::new(cluster, additions.changes, ())
}

/// Whether a device is about to be given up, or its handovers about to begin. That lasts seconds.
fn is_repair_near(cluster: &Cluster) -> bool {
    let about_to_be_lost = |device: &Device| {
        !device.removed && cluster.duty(device.id) == Duty::Active && cluster.is_device_broken(device.id)
    };
    let just_begun = |task: &Task| {
        matches!(task.work, Work::Repair(_) | Work::DrainDevice(_) | Work::DrainNode(_))
            && !cluster.has_lasted(task.started, REPAIR_START)
    };
    cluster.devices.values().any(about_to_be_lost) || cluster.running_tasks().any(just_begun)
}

/// With a device down it may be waiting instead, for any length of time.
fn is_drain_at_work(cluster: &Cluster) -> bool {
    let drains = |task: &Task| task.end.is_none() && matches!(task.work, Work::DrainDevice(_) | Work::DrainNode(_));
    let handovers = cluster.groups.values().flat_map(|group| group.handovers.values());
    handovers.filter_map(|handover| cluster.tasks.get(&handover.task?)).any(drains)
        && cluster.devices.values().all(|device| device.removed || cluster.is_device_online(device.id))
}

/// Of everything that decides which groups are lacking.
fn digest(cluster: &Cluster, devices: &[&Device], demands: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    demands.hash(&mut hasher);
    for device in devices {
        (device.id, device.node, device.size_bytes, cluster.domain_of(device.id)).hash(&mut hasher);
    }
    cluster.groups.values().for_each(|group| group.generation.hash(&mut hasher));
    hasher.finish()
}

fn add_full(cluster: &Cluster, devices: &[&Device], layouts: BTreeSet<Layout>, additions: &mut Additions) {
    for (layout, devices) in demands(devices, layouts) {
        for set in new_sets(cluster, layout, &devices) {
            if !additions.add(layout, rotations(set.iter().map(|index| devices[*index].id).collect(), layout.scheme)) {
                return;
            }
        }
    }
}

/// Each layout that groups are needed in, with the devices to make them from.
fn demands<'a>(devices: &[&'a Device], layouts: BTreeSet<Layout>) -> Vec<(Layout, Vec<&'a Device>)> {
    let (local, coded): (Vec<_>, Vec<_>) = layouts.into_iter().partition(|layout| layout.scheme.parity() == 0);
    let mut demands: Vec<_> = coded.into_iter().map(|layout| (layout, devices.to_vec())).collect();

    let mut by_node = BTreeMap::<NodeId, Vec<&Device>>::new();
    for device in devices {
        by_node.entry(device.node).or_default().push(device);
    }
    for devices in by_node.into_values() {
        let count = u32::try_from(devices.len()).unwrap_or(u32::MAX);
        let narrow = |layout: &Layout| {
            let scheme = Scheme::new(count.min(layout.scheme.data().into()), 0).expect("1 to k devices");
            Layout { scheme, ..*layout }
        };
        let layouts: BTreeSet<_> = local.iter().map(narrow).collect();
        demands.extend(layouts.into_iter().map(|layout| (layout, devices.clone())));
    }
    demands
}

fn new_sets(cluster: &Cluster, layout: Layout, devices: &[&Device]) -> Spread {
    let domains = if layout.scheme.parity() == 0 { (0..devices.len()).collect() } else { domains(cluster, devices) };
    let candidates: Vec<_> = devices
        .iter()
        .zip(domains)
        .map(|(device, domain)| Candidate { domain, size_bytes: device.size_bytes })
        .collect();
    let existing = writable_sets(cluster, devices, |other| other == layout).into_iter().map(|(_, set)| set);
    Spread::new(layout.scheme.width().into(), &candidates, existing.collect())
}

fn add_fallbacks(cluster: &Cluster, devices: &[&Device], full: Layout, min_copies: u8, additions: &mut Additions) {
    let usable = |Layout { scheme, strip }| {
        strip == full.strip
            && scheme.data() <= full.scheme.data()
            && (min_copies - 1..=full.scheme.parity()).contains(&scheme.parity())
    };
    let cover = Cover::new(domains(cluster, devices), writable_sets(cluster, devices, usable));
    for (number, (scheme, set)) in cover.complete(full.scheme, min_copies).into_iter().enumerate() {
        let mut orders = rotations(set.iter().map(|index| devices[*index].id).collect(), scheme);
        // A narrow group is used for a short time only, so it does not pay to have it in every order.
        if scheme != full.scheme {
            orders = vec![orders.swap_remove(number % orders.len())];
        }
        if !additions.add(Layout { scheme, ..full }, orders) {
            return;
        }
    }
}

/// For each device, the number of its failure domain.
fn domains(cluster: &Cluster, devices: &[&Device]) -> Vec<usize> {
    let mut numbers = BTreeMap::new();
    let mut number = |device: &&Device| {
        let next = numbers.len();
        *numbers.entry(cluster.domain_of(device.id)).or_insert(next)
    };
    devices.iter().map(&mut number).collect()
}

/// A group with a lost member or a broken placement takes no writes, so it counts for nothing.
fn writable_sets(cluster: &Cluster, devices: &[&Device], wanted: impl Fn(Layout) -> bool) -> Vec<(Scheme, Set)> {
    let indexes: BTreeMap<_, _> = devices.iter().enumerate().map(|(index, device)| (device.id, index)).collect();
    let set = |group: &Group| {
        let mut set = group.slots.iter().map(|device| indexes.get(device).copied()).collect::<Option<Set>>()?;
        set.sort_unstable();
        (!cluster.is_misplaced(group)).then_some((group.layout.scheme, set))
    };
    cluster.groups.values().filter(|group| wanted(group.layout)).filter_map(set).collect()
}

fn rotations(first: Vec<DeviceId>, scheme: Scheme) -> Vec<Vec<DeviceId>> {
    let mut orders = Vec::new();
    let mut order = first.clone();
    loop {
        orders.push(order.clone());
        order.rotate_left(scheme.parity().into());
        if order == first {
            return orders;
        }
    }
}
