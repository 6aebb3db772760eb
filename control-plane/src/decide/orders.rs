//! The orders that follow from snapshots and clones, and what heads report of them.
//!
//! - A snapshot is lent before a clone of it opens, and is recalled or deleted only once no clone reads it.
//! - A deleted volume stays, hidden, for as long as it has snapshots. Only then does it get its tombstone.

use std::{cell::LazyCell, collections::BTreeSet};

use varve_proto::limits::MAX_ORDERS;
use varve_types::{Action, CopyState, HeadState, Order, OrderNumber, Outcome, Plan, Progress, VolumeId};

use super::{Decision, batch::Batch, snapshot_groups, transfers};
use crate::model::{Agenda, Change, Cluster, Loan, Occasion, Record, Snapshot, SnapshotState, Volume, Work};

/// How many volumes may be open for tidying before a further closed one has to wait.
const MAX_TIDYING: usize = 8;

pub(super) fn plan(cluster: &Cluster, volume: &Volume) -> Plan {
    let agenda = &volume.agenda;
    let order = |&(number, action): &(OrderNumber, Action)| {
        let cue = if let Action::Take(id) = action { snapshot_groups::cue(cluster.snapshots.get(&id)) } else { None };
        Order { number, action, cue }
    };
    let transfers = transfers::of(cluster, volume);
    let is_written = !volume.hosts.is_empty() || transfers.values().any(|transfer| transfer.route.writes());
    Plan {
        orders: agenda.orders.iter().map(order).collect(),
        flatten: agenda.is_flattening,
        inquiries: cluster.inquiries.get(&volume.id).cloned().unwrap_or_default(),
        keep_open: !agenda.is_empty(),
        barred: !is_written || agenda.is_reverting(),
        transfers,
        label: cluster.label_of(volume.id),
    }
}

/// Strikes off the orders that heads have carried out.
pub(super) fn collect(cluster: &Cluster, batch: &mut Batch) {
    for volume in cluster.restless() {
        let Some(progress) = cluster.progress_of(volume) else { continue };
        let mut collected = 0;
        for (number, action) in volume.agenda.orders.iter().take_while(|(number, _)| *number <= progress.orders_done) {
            if batch.is_full() {
                break;
            }
            if let Some(snapshot) = awaiting(cluster, progress, *number, *action) {
                let Some(outcome) = progress.outcomes.get(number) else { break };
                batch.put(Record::Snapshot(concluded(snapshot, volume, *action, outcome)));
            }
            collected += 1;
        }
        // A store that was restored from a backup is behind the head, which would skip the numbers that it has seen.
        if collected > 0 || volume.agenda.last_order < progress.orders_done && !batch.is_full() {
            let mut volume = volume.clone();
            volume.agenda.orders.drain(..collected);
            volume.agenda.last_order = volume.agenda.last_order.max(progress.orders_done);
            batch.put(Record::Volume(volume));
        }
    }
}

/// The snapshot that waits for the order's outcome.
fn awaiting<'a>(
    cluster: &'a Cluster,
    progress: &Progress,
    number: OrderNumber,
    action: Action,
) -> Option<&'a Snapshot> {
    match action {
        Action::Take(id) => cluster.snapshots.get(&id).filter(|snapshot| snapshot.state == SnapshotState::Taking),
        Action::Lend(id) => cluster.snapshots.get(&id).filter(|snapshot| snapshot.loan == Loan::Asked(number)),
        Action::Revert(id) if matches!(progress.outcomes.get(&number), Some(Outcome::Missed(_))) => {
            cluster.snapshots.get(&id)
        }
        _ => None,
    }
}

fn concluded(snapshot: &Snapshot, volume: &Volume, action: Action, outcome: &Outcome) -> Snapshot {
    let mut snapshot = snapshot.clone();
    match (action, outcome) {
        (Action::Take(_), Outcome::Taken) => {
            snapshot.state = if snapshot.group.is_some() { SnapshotState::Cut } else { SnapshotState::Ready };
            (snapshot.size_bytes, snapshot.format) = (volume.size_bytes, volume.format);
        }
        (Action::Lend(_), Outcome::Lent(image)) => snapshot.loan = Loan::Granted(image.clone()),
        (_, outcome) => {
            let why =
                if let Outcome::Missed(why) = outcome { why } else { "its head gave an answer that does not fit" };
            let why = format!("volume {}: {why}", volume.name);
            match action {
                Action::Take(_) | Action::Revert(_) => snapshot.state = SnapshotState::Failed(why),
                _ => snapshot.loan = Loan::Refused(why),
            }
        }
    }
    snapshot
}

/// Lends, recalls and deletes snapshots as their clones come and go, and buries hidden volumes that have none left.
pub(super) fn issue(cluster: &Cluster, batch: &mut Batch) {
    let has_clones = |snapshot: &Snapshot| cluster.clone_count(snapshot.id) > 0;
    for stored in cluster.restless() {
        if batch.is_full() {
            return;
        }
        let snapshots: Vec<_> = cluster.snapshots_of(stored.id).collect();
        if snapshots.is_empty() {
            if stored.is_hidden {
                batch.push(Change::RemoveVolume(stored.id));
                batch.put(Record::Tombstone(stored.id));
            }
            continue;
        }
        let mut agenda = stored.agenda.clone();
        // The whole of a hidden volume goes with its last snapshot, whether or not its head can be reached.
        let is_last = stored.is_hidden && snapshots.iter().all(|it| it.name.is_none() && !has_clones(it));
        for snapshot in snapshots {
            if batch.is_full() || agenda.orders.len() >= MAX_ORDERS && !is_last {
                break;
            }
            let with_loan = |loan| Record::Snapshot(Snapshot { loan, ..snapshot.clone() });
            match (has_clones(snapshot), &snapshot.loan) {
                (true, Loan::None) if snapshot.state == SnapshotState::Ready => {
                    batch.put(with_loan(Loan::Asked(agenda.push(Action::Lend(snapshot.id)))));
                }
                (false, _) if snapshot.name.is_none() => {
                    if !is_last {
                        agenda.push(Action::Delete(snapshot.id));
                    }
                    batch.push(Change::RemoveSnapshot(snapshot.id));
                }
                (false, Loan::Granted(_) | Loan::Refused(_)) => {
                    agenda.push(Action::Recall(snapshot.id));
                    batch.put(with_loan(Loan::None));
                }
                _ => {}
            }
        }
        if agenda != stored.agenda {
            batch.put(Record::Volume(Volume { agenda, ..stored.clone() }));
        }
    }
}

/// The volumes with a segment that a handover has met, and that only their heads can confirm.
fn awaited(cluster: &Cluster) -> BTreeSet<VolumeId> {
    let copies = cluster.groups.values().flat_map(|group| group.handovers.keys().map(move |slot| (group, *slot)));
    let states = copies.filter_map(|(group, slot)| Some(&cluster.copy_report(group, slot)?.state));
    states.filter_map(|state| if let CopyState::Waiting { volume, .. } = state { *volume } else { None }).collect()
}

fn occasion(cluster: &Cluster, is_awaited: bool) -> Occasion {
    let scrub = cluster.tasks.values().rev().find(|task| matches!(task.work, Work::Scrub { .. })).map(|task| task.id);
    let is_calm = cluster.groups.values().all(|group| group.handovers.is_empty())
        && cluster.devices.values().all(|device| device.removed || cluster.is_device_online(device.id));
    let generations = || cluster.groups.values().map(|group| u64::from(group.generation.0)).sum();
    Occasion { scrub, generations: (is_calm || is_awaited).then(generations) }
}

/// Opens some of the closed volumes whose labels are out of date, so that their roots get the new ones.
pub fn relabel(cluster: &Cluster, volumes: &BTreeSet<VolumeId>) -> Decision<()> {
    let can_open = |volume: &&Volume| cluster.is_node_online(volume.head) && cluster.awaited_origin(volume).is_none();
    let tidying = cluster.restless().filter(|it| it.agenda.is_tidying && it.hosts.is_empty()).filter(can_open).count();
    let due = volumes.intersection(&cluster.unlabelled).map(|id| &cluster.volumes[id]).filter(can_open);
    let mut batch = Batch::default();
    for volume in due.take(MAX_TIDYING.saturating_sub(tidying)) {
        if !batch.is_full() && !cluster.is_recovering() {
            batch.put(Record::Volume(Volume {
                agenda: Agenda { is_tidying: true, ..volume.agenda.clone() },
                ..volume.clone()
            }));
        }
    }
    batch.decide(cluster, ())
}

/// Lets volumes close once they have given their space back, and opens closed ones for a handover or an inquiry.
///
/// No host ever opens a hidden one, so this also does: for each scrub, after handovers, which may have copied dead
/// segments, and after an outage in which it wrote narrow ones.
pub(super) fn tidy(cluster: &Cluster, batch: &mut Batch) {
    let awaited = awaited(cluster);
    let occasions = [false, true].map(|is_awaited| LazyCell::new(move || occasion(cluster, is_awaited)));
    let is_idle_work = |volume: &&Volume| volume.agenda.is_tidying && volume.hosts.is_empty();
    let mut tidying = cluster.restless().filter(is_idle_work).count();
    let own_accord = cluster.restless().filter(|it| it.agenda.is_tidying || it.is_hidden).map(|volume| &volume.id);
    let may_be_due: BTreeSet<_> = own_accord.chain(&awaited).chain(cluster.inquiries.keys()).collect();
    for volume in may_be_due.into_iter().filter_map(|id| cluster.volumes.get(id)) {
        if batch.is_full() {
            return;
        }
        let (mut is_tidying, mut last) = (volume.agenda.is_tidying, volume.agenda.tidied_for);
        let now = *occasions[usize::from(awaited.contains(&volume.id))];
        let is_new = last.scrub != now.scrub || now.generations.is_some() && last.generations != now.generations;
        if cluster.inquiries.contains_key(&volume.id) {
            is_tidying |= volume.hosts.is_empty();
        } else if volume.is_assigned() {
            is_tidying &= !has_settled(cluster, volume);
            last.generations = last.generations.filter(|_| !volume.is_hidden || now.generations.is_some());
        } else if is_new && tidying < MAX_TIDYING {
            (is_tidying, last) = (true, now);
            tidying += 1;
        }
        if (is_tidying, last) != (volume.agenda.is_tidying, volume.agenda.tidied_for) {
            let agenda = Agenda { is_tidying, tidied_for: last, ..volume.agenda.clone() };
            batch.put(Record::Volume(Volume { agenda, ..volume.clone() }));
        }
    }
}

fn has_settled(cluster: &Cluster, volume: &Volume) -> bool {
    let Some((report, progress)) = cluster.head_report(volume).zip(cluster.progress_of(volume)) else { return false };
    let is_current =
        volume.open_tenure().is_some_and(|tenure| report.state == HeadState::Serving { epoch: tenure.epoch });
    is_current && report.stats.settled && progress.orders_done == volume.agenda.last_order
}
