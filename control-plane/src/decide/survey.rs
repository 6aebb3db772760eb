//! Where the data is, as far as the devices have said.
//!
//! A row is written to all of a group's devices, so any one of them can tell how much each slot holds.

use std::collections::{BTreeMap, BTreeSet};

use varve_types::{DeviceId, DeviceState, GroupId, Layout};

use crate::model::{Cluster, Group};

pub(super) struct Survey {
    /// The bytes in one slot, for the groups that may hold data. It is 0 where no device can say.
    filled: BTreeMap<GroupId, u64>,
    layouts_in_use: BTreeSet<Layout>,
}

impl Survey {
    pub(super) fn new(cluster: &Cluster) -> Self {
        let layouts_in_use: BTreeSet<_> = cluster.layouts_in_use().into_keys().collect();
        let mut filled = BTreeMap::new();
        for group in cluster.groups.values() {
            let reports = |device| cluster.device_report(device).filter(|report| report.state == DeviceState::Online);
            let held = group.holders().filter_map(|device| cluster.device_report(device)?.group_bytes.get(&group.id));
            let copied = group.handovers.keys().filter_map(|slot| cluster.copy_report(group, *slot));
            let bytes = held.copied().chain(copied.map(|copy| copy.total_bytes)).max().unwrap_or(0);
            let witnessed = || (0..group.slots.len()).any(|slot| group.holders_of(slot).all(|d| reports(d).is_some()));
            if bytes > 0 || (layouts_in_use.iter().any(|layout| could_use(*layout, group.layout)) && !witnessed()) {
                filled.insert(group.id, bytes);
            }
        }
        Self { filled, layouts_in_use }
    }

    pub(super) fn may_hold_data(&self, group: &Group) -> bool {
        self.filled.contains_key(&group.id)
    }

    pub(super) fn slot_bytes(&self, group: &Group) -> u64 {
        self.filled.get(&group.id).copied().unwrap_or(0)
    }

    /// Whether a volume would miss it: it may hold data, or it has a volume's own scheme with parity.
    pub(super) fn is_needed(&self, group: &Group) -> bool {
        self.may_hold_data(group) || (group.layout.scheme.parity() > 0 && self.layouts_in_use.contains(&group.layout))
    }

    /// For each device, the bytes that it holds once every handover has ended.
    pub(super) fn shares(&self, cluster: &Cluster) -> BTreeMap<DeviceId, u64> {
        let mut shares = BTreeMap::<DeviceId, u64>::new();
        for (group, bytes) in &self.filled {
            for device in &cluster.groups[group].slots {
                let share = shares.entry(*device).or_default();
                *share = share.saturating_add(*bytes);
            }
        }
        shares
    }
}

fn could_use(volume: Layout, group: Layout) -> bool {
    group.strip == volume.strip
        && group.scheme.data() <= volume.scheme.data()
        && group.scheme.parity() <= volume.scheme.parity()
}

/// Sizes come from nodes and callers, so their sum may be anything.
pub fn total(bytes: impl IntoIterator<Item = u64>) -> u64 {
    bytes.into_iter().fold(0, u64::saturating_add)
}
