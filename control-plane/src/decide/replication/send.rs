//! The rounds of a copy that leads: when one is due, beginning it, and what follows from its end.

use std::{collections::BTreeMap, time::Duration};

use uuid::Uuid;
use varve_types::{Cue, LinkKey, Route, SnapshotId, TransferId, VolumeId};

use super::{drop_round, mirror_mut, take_round};
use crate::{
    decide::{Decision, Refusal, batch::Batch, snapshots, unfit},
    model::{Cluster, Membership, Record, Side, SnapshotState, Volume},
};

/// What a volume needs for a new round.
#[derive(Clone)]
pub struct Ticket {
    pub volume: VolumeId,
    pub snapshot: SnapshotId,
    pub key: LinkKey,
}

fn due(cluster: &Cluster, volume: &Volume) -> Option<Duration> {
    let mirror = volume.protection.mirror.as_ref()?;
    let regular = mirror.synced_at.map_or(Duration::ZERO, |at| at.saturating_add(cluster.cadence_of(mirror).interval));
    match mirror.side {
        Side::Secondary { .. } | Side::Deposed => None,
        _ if volume.offered().is_some() => Some(Duration::ZERO),
        Side::Leaving { .. } if volume.hosts.is_empty() => Some(Duration::ZERO),
        Side::Primary | Side::Leaving { .. } => Some(regular),
        Side::Demoted { last, hands_over } => {
            let is_sent = cluster.snapshots.get(&last).is_some_and(|last| mirror.synced_at == Some(last.created));
            (hands_over || !is_sent).then_some(Duration::ZERO)
        }
    }
}

/// The volumes that are sent together, and when they are next due.
pub fn convoys(cluster: &Cluster) -> Vec<(Duration, Vec<VolumeId>)> {
    let (mut alone, mut groups) = (Vec::new(), BTreeMap::<_, (Duration, Vec<_>)>::new());
    for (volume, mirror) in cluster.protected().filter_map(|volume| Some((volume, volume.protection.mirror.as_ref()?)))
    {
        match (due(cluster, volume), mirror.group.as_ref().filter(|_| mirror.side == Side::Primary)) {
            (None, _) => {}
            (Some(due), None) => alone.push((due, vec![volume.id])),
            (Some(due), Some(group)) => {
                let (first, members) = groups.entry((&mirror.pair, group)).or_insert((due, Vec::new()));
                *first = due.min(*first);
                members.push(volume.id);
            }
        }
    }
    alone.into_iter().chain(groups.into_values()).collect()
}

/// Begins a round for all, unless one of them has a round to finish. The outcome is the volumes that have one now.
pub fn begin(cluster: &Cluster, tickets: &[Ticket], cut: Uuid) -> Result<Decision<Vec<VolumeId>>, Refusal> {
    if cluster.is_recovering() {
        return Err(Refusal::Recovering);
    }
    let members = tickets.iter().filter_map(|ticket| Some((cluster.volumes.get(&ticket.volume)?, ticket)));
    let members: Vec<_> = members.filter(|(volume, _)| volume.side().is_some_and(Side::leads)).collect();
    let unfinished: Vec<_> =
        members.iter().filter(|(volume, _)| volume.offered().is_some()).map(|(volume, _)| volume.id).collect();
    if !unfinished.is_empty() {
        return Ok(Decision::unchanged(cluster, unfinished));
    }
    let mut batch = Batch::default();
    for &(volume, Ticket { snapshot, key, .. }) in &members {
        if batch.is_full() {
            return Err(unfit(volume, "does not fit in one transaction with the others of its group"));
        }
        let (mut volume, snapshot) = match volume.side() {
            Some(Side::Demoted { last, .. }) => (volume.clone(), last),
            _ => {
                let (volume, mut round) = take_round(cluster, volume, *snapshot, cut)?;
                round.group = (members.len() > 1).then(|| Membership { name: format!("round.{cut}"), cue: Cue::Arm });
                batch.put(Record::Snapshot(round));
                (volume, *snapshot)
            }
        };
        // The plan that orders the snapshot has no host, so no write is acknowledged after the cut.
        if let (Some(Side::Leaving { hands_over }), true) = (volume.side(), volume.hosts.is_empty()) {
            mirror_mut(&mut volume).side = Side::Demoted { last: snapshot, hands_over };
        }
        volume.agenda.transfers.insert(TransferId(snapshot.0), (Route::Offer { snapshot, key: key.clone() }, 0));
        batch.put(Record::Volume(volume));
    }
    Ok(batch.decide(cluster, members.iter().map(|(volume, _)| volume.id).collect()))
}

/// Gives up the rounds whose snapshots have failed or gone. The outcome is why, if there were any.
pub fn drop_failed(cluster: &Cluster, volumes: &[VolumeId]) -> Decision<Option<String>> {
    let (mut batch, mut reason) = (Batch::default(), None);
    for (volume, offered) in
        volumes.iter().filter_map(|id| cluster.volumes.get(id)).filter_map(|it| Some((it, it.offered()?)))
    {
        let snapshot = cluster.snapshots.get(&offered).filter(|snapshot| snapshot.name.is_some());
        reason = match snapshot.map(|snapshot| &snapshot.state) {
            _ if batch.is_full() => break,
            Some(SnapshotState::Failed(why)) => Some(why.clone()),
            None => Some("it has gone".into()),
            Some(_) => continue,
        };
        discard(cluster, volume, &mut batch);
    }
    batch.decide(cluster, reason)
}

/// For a round that the replica cannot get. A later one may lack the block that is lost.
///
/// A group's is tried again as it is, since new rounds of the other members would push out the last that all have.
pub fn give_up(cluster: &Cluster, volume: VolumeId) -> Decision<()> {
    let is_alone = |volume: &&Volume| volume.protection.mirror.as_ref().is_some_and(|mirror| mirror.group.is_none());
    let mut batch = Batch::default();
    cluster.volumes.get(&volume).filter(is_alone).into_iter().for_each(|volume| discard(cluster, volume, &mut batch));
    batch.decide(cluster, ())
}

fn discard(cluster: &Cluster, volume: &Volume, batch: &mut Batch) {
    let Some(offered) = volume.offered() else { return };
    let mut volume = volume.clone();
    drop_round(&mut volume);
    if let Some(Side::Demoted { hands_over, .. }) = volume.side() {
        mirror_mut(&mut volume).side = Side::Leaving { hands_over };
    }
    let snapshot = cluster.snapshots.get(&offered).filter(|snapshot| snapshot.name.is_some());
    snapshot.into_iter().for_each(|snapshot| batch.push(snapshots::deleted(snapshot)));
    batch.put(Record::Volume(volume));
}

/// For a round that the replica has, as have those of its whole group. Only that round is kept here.
pub fn end(cluster: &Cluster, volume: VolumeId, sent: SnapshotId) -> Decision<()> {
    let found =
        cluster.volumes.get(&volume).filter(|volume| volume.offered() == Some(sent)).zip(cluster.snapshots.get(&sent));
    let Some((volume, snapshot)) = found else { return Decision::unchanged(cluster, ()) };
    let (mut batch, mut volume) = (Batch::default(), volume.clone());
    for (.., older) in cluster.rounds_of(volume.id).into_iter().filter(|(.., round)| round.id != sent) {
        if !batch.is_full() {
            batch.push(snapshots::deleted(older));
        }
    }
    drop_round(&mut volume);
    mirror_mut(&mut volume).synced_at = Some(snapshot.created);
    batch.put(Record::Volume(volume));
    batch.decide(cluster, ())
}
