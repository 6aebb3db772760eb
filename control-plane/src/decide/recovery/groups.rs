//! Groups, from the shards that the devices have of each slot.

use std::{cmp::Reverse, collections::BTreeMap};

use itertools::Itertools;
use varve_types::{DeviceId, Generation, GroupId, Layout};

use super::{
    Findings,
    traces::{GroupTraces, Seat, Traces},
};
use crate::model::{Cluster, Group, Handover, Record};

pub(super) fn adopt(cluster: &Cluster, traces: &Traces, findings: &mut Findings) {
    for (id, found) in &traces.groups {
        let (recorded, generation) = (cluster.groups.get(id), Generation(found.generation.0.saturating_add(1)));
        let group = match (recorded, found.layout) {
            // A change of members leaves a higher generation on the devices before any shard goes by it.
            (Some(recorded), layout)
                if recorded.generation >= found.generation && layout.is_none_or(|it| it == recorded.layout) =>
            {
                None
            }
            (_, Some(layout)) => rebuild((*id, generation, layout), recorded, found, traces, findings),
            (recorded, None) => recorded.map(|empty| Group { generation, handovers: BTreeMap::new(), ..empty.clone() }),
        };
        group.into_iter().for_each(|group| findings.put(Record::Group(group)));
    }
}

/// Where it cannot be told which holder of a slot has all its shards, a handover gathers them.
fn rebuild(
    (id, generation, layout): (GroupId, Generation, Layout),
    recorded: Option<&Group>,
    found: &GroupTraces,
    traces: &Traces,
    findings: &mut Findings,
) -> Option<Group> {
    // A device has at most one slot. What it has of another is from an earlier generation, and was copied then.
    let seats =
        found.seats.iter().sorted_by_key(|seat| Reverse((seat.generation, seat.shards))).unique_by(|seat| seat.device);
    let by_slot: BTreeMap<usize, Vec<&Seat>> = seats.into_group_map_by(|seat| seat.slot).into_iter().collect();
    let count = |seats: &[&Seat]| seats.iter().map(|seat| seat.shards).max().unwrap_or(0);
    let k = usize::from(layout.scheme.data());
    let usual_count = by_slot.values().map(|seats| count(seats)).sorted_by_key(|count| Reverse(*count)).nth(k - 1);
    if usual_count.is_none() {
        findings.warn(format!("group {id} has shards in only {} of its slots, too few to be read", by_slot.len()));
        // Left out, its shards stay as they are. With an old record, they could be taken for strays.
        recorded?;
    }

    let (mut slots, mut handovers) = (Vec::new(), BTreeMap::new());
    for slot in 0..usize::from(layout.scheme.width()) {
        let seats = by_slot.get(&slot).map_or(&[][..], Vec::as_slice);
        let mut holders: Vec<DeviceId> = seats.iter().map(|seat| seat.device).collect();
        if holders.is_empty() {
            let away = recorded.and_then(|old| old.slots.get(slot).copied()).filter(|it| !traces.surveyed.contains(it));
            holders.push(away.unwrap_or_else(|| findings.stand_in(slot)));
        } else if found.generation > Generation(1) && usual_count.is_some_and(|usual| count(seats) < usual) {
            // It was being filled from a device that has gone.
            holders.push(findings.stand_in(slot));
        }
        holders.truncate(1 + varve_types::Handover::MAX_SOURCES);
        slots.push(holders.remove(0));
        handovers
            .extend((!holders.is_empty()).then_some((slot, Handover { from: holders, since: generation, task: None })));
    }
    Some(Group { id, generation, layout, slots, handovers })
}
