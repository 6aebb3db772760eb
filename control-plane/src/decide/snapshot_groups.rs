//! Giving the heads of a group's volumes their cues, and judging the group as a whole.
//!
//! All cues of a group change in one transaction, on reports that were all there at one moment.

use std::collections::BTreeMap;

use varve_types::{Action, Cue, Epoch, Poise};

use super::batch::Batch;
use crate::model::{Cluster, Membership, Record, Snapshot, SnapshotState};

pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    let mut groups = BTreeMap::<&str, Vec<&Snapshot>>::new();
    // A group becomes ready all at once.
    for snapshot in cluster.snapshots.values().filter(|snapshot| snapshot.state != SnapshotState::Ready) {
        snapshot.group.iter().for_each(|group| groups.entry(&group.name).or_default().push(snapshot));
    }
    for members in groups.into_values() {
        if !batch.has_room_for(members.len()) {
            return;
        }
        let changed = advance(cluster, &members).into_iter().zip(&members).filter(|(new, old)| new != **old);
        changed.for_each(|(new, _)| batch.put(Record::Snapshot(new)));
    }
}

/// The members as they should be now, or none if they have to wait.
fn advance(cluster: &Cluster, members: &[&Snapshot]) -> Vec<Snapshot> {
    let all_in =
        |state: SnapshotState| members.iter().map(|it| Snapshot { state: state.clone(), ..(*it).clone() }).collect();
    if let Some(failed) = members.iter().find(|member| matches!(member.state, SnapshotState::Failed(_))) {
        return all_in(failed.state.clone());
    }
    if members.iter().all(|member| member.state == SnapshotState::Cut) {
        return all_in(SnapshotState::Ready);
    }
    let next = |member: &&Snapshot| {
        let (group, (poise, epoch)) = (member.group.as_ref()?, poise(cluster, member)?);
        let cue = match (group.cue, poise) {
            (Cue::Arm, Poise::Armed) => Cue::Cut,
            (Cue::Cut, Poise::Holding) => Cue::Release(epoch),
            _ => return None,
        };
        Some(Snapshot { group: Some(Membership { cue, ..group.clone() }), ..(*member).clone() })
    };
    members.iter().map(next).collect::<Option<_>>().unwrap_or_default()
}

fn poise(cluster: &Cluster, snapshot: &Snapshot) -> Option<(Poise, Epoch)> {
    let volume = &cluster.volumes[&snapshot.volume];
    let progress = cluster.progress_of(volume)?;
    let (number, poise) = progress.poise?;
    volume.agenda.orders.contains(&(number, Action::Take(snapshot.id))).then_some((poise, progress.epoch))
}

/// For the order that takes it.
pub(super) fn cue(snapshot: Option<&Snapshot>) -> Option<Cue> {
    match snapshot {
        Some(Snapshot { state: SnapshotState::Failed(_), .. }) | None => Some(Cue::Abort),
        Some(snapshot) => snapshot.group.as_ref().map(|group| group.cue),
    }
}
