//! Makes groups for every layout in use. Existing groups are never changed.
//!
//! Reads go to data slots. So each set of devices becomes several groups, rotated by m slots at a time, in which every
//! member holds parity equally often. That stays true whatever sets are added later.

use std::collections::{BTreeMap, BTreeSet};

use varve_proto::limits::MAX_GROUPS;
use varve_types::{DeviceId, Generation, GroupId, Layout, NodeId, Scheme};

use super::{
    Decision, MAX_CHANGES,
    spread::{Candidate, Set, Spread},
};
use crate::model::{Change, Cluster, Device, Group, Record};

/// Adds groups that are lacking. Repeat it until it asks for no change.
pub fn extend(cluster: &Cluster) -> Decision<()> {
    let room = MAX_CHANGES.min(MAX_GROUPS.saturating_sub(cluster.groups.len()));
    let mut id = cluster.groups.keys().next_back().copied().unwrap_or(GroupId(0));
    let mut changes = Vec::new();
    for (layout, devices) in demands(cluster) {
        for set in new_sets(cluster, layout, &devices) {
            let orders = rotations(set.iter().map(|index| devices[*index].id).collect(), layout.scheme);
            if changes.len() + orders.len() > room {
                return Decision::new(cluster, changes, ());
            }
            for slots in orders {
                id = GroupId(id.0 + 1);
                changes.push(Change::Put(Record::Group(Group {
                    id,
                    generation: Generation(1),
                    layout,
                    slots,
                    handovers: BTreeMap::new(),
                })));
            }
        }
    }
    Decision::new(cluster, changes, ())
}

/// Each layout that groups are needed in, with the devices to make them from.
fn demands(cluster: &Cluster) -> Vec<(Layout, Vec<&Device>)> {
    let in_use: BTreeSet<_> =
        cluster.volumes.values().map(|volume| volume.layout).chain([cluster.spec.layout]).collect();
    let (local, coded): (Vec<_>, Vec<_>) = in_use.into_iter().partition(|layout| layout.scheme.parity() == 0);
    let mut demands: Vec<_> = coded.into_iter().map(|layout| (layout, cluster.usable_devices().collect())).collect();

    let mut by_node = BTreeMap::<NodeId, Vec<&Device>>::new();
    for device in cluster.usable_devices() {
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
    let mut domains = BTreeMap::new();
    let mut candidates = Vec::new();
    for (index, device) in devices.iter().enumerate() {
        let domain = match layout.scheme.parity() {
            0 => index,
            _ => *domains.entry(cluster.domain_of(device.id)).or_insert(index),
        };
        candidates.push(Candidate { domain, size_bytes: device.size_bytes });
    }
    let indexes: BTreeMap<_, _> = devices.iter().enumerate().map(|(index, device)| (device.id, index)).collect();
    // A group with a lost member or a broken placement takes no writes, so it counts for nothing.
    let existing = (cluster.groups.values())
        .filter(|group| group.layout == layout && !cluster.is_retired(group))
        .filter_map(|group| {
            let mut set = group.slots.iter().map(|device| indexes.get(device).copied()).collect::<Option<Set>>()?;
            set.sort_unstable();
            Some(set)
        });
    Spread::new(layout.scheme.width().into(), &candidates, existing.collect())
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
