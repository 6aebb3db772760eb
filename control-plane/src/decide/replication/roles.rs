//! Promoting, demoting and resyncing one copy.

use varve_proto::limits::MAX_NAME_BYTES;
use varve_types::{Action, SnapshotId, VolumeId};

use super::{Standing, cut_off_hosts, drop_round, heard, mirror, mirror_mut, pairs};
use crate::{
    decide::{Decision, Refusal, batch::Batch, snapshots, unfit, volumes},
    model::{Change, Cluster, Mirror, Record, Side, Snapshot, SnapshotState, Volume},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    /// With force, writes that only the other copy has are given up.
    Promote {
        force: bool,
    },
    /// With force, hosts are cut off in place of being waited for.
    Demote {
        force: bool,
        hands_over: bool,
    },
    /// Repeat it until the copy is secondary. The id is for the snapshot that keeps what it has.
    Resync(SnapshotId),
    /// The other copy was demoted, and is about to take hosts again in that term.
    Withdraw {
        term: u64,
    },
    Delete,
    Disable,
}

fn find(cluster: &Cluster, id: VolumeId) -> Result<&Volume, Refusal> {
    let volume = cluster.volumes.get(&id).filter(|volume| !volume.is_hidden).ok_or(Refusal::UnknownVolume(id))?;
    if cluster.is_recovering() { Err(Refusal::Recovering) } else { mirror(volume).map(|_| volume) }
}

/// Takes note of where the other copy stands.
pub fn hear(cluster: &Cluster, id: VolumeId, other: &Standing) -> Result<Decision<()>, Refusal> {
    Ok(volumes::update(cluster, heard(find(cluster, id)?, other), ()))
}

/// The outcome is whether anything has changed.
pub fn act(cluster: &Cluster, id: VolumeId, act: Act) -> Result<Decision<bool>, Refusal> {
    let stored = find(cluster, id)?;
    let (mut volume, side) = (stored.clone(), mirror(stored)?.side);
    match (act, side) {
        (Act::Promote { .. }, Side::Primary | Side::Leaving { .. }) => mirror_mut(&mut volume).side = Side::Primary,
        (Act::Promote { force }, Side::Secondary { is_complete, .. }) => {
            return match (is_complete, force) {
                (false, false) => {
                    Err(unfit(stored, "may lack writes: demote the other copy first, or force the promotion"))
                }
                _ => promote(cluster, stored, is_complete),
            };
        }
        (Act::Promote { force: true }, Side::Demoted { .. } | Side::Deposed) => {
            drop_round(&mut volume);
            raise(mirror_mut(&mut volume), None);
        }
        (Act::Promote { .. }, _) => {
            return Err(unfit(stored, "may have been replaced by the other copy: fail back, or force the promotion"));
        }

        (Act::Demote { force, hands_over }, Side::Primary | Side::Leaving { .. }) => {
            mirror_mut(&mut volume).side = Side::Leaving { hands_over };
            if force {
                cut_off_hosts(&mut volume);
            }
        }
        (Act::Demote { hands_over: true, .. }, Side::Demoted { last, .. }) => {
            mirror_mut(&mut volume).side = Side::Demoted { last, hands_over: true };
        }
        (Act::Demote { .. }, _) | (Act::Resync(_), Side::Secondary { .. }) => {}

        (Act::Resync(snapshot), Side::Deposed) => return resync(cluster, volume, snapshot),
        (Act::Resync(_), _) => {
            return Err(unfit(stored, "has not been replaced by the other copy, so it is not overwritten"));
        }

        (Act::Withdraw { term }, Side::Secondary { rests_on, .. }) => {
            let mirror = mirror_mut(&mut volume);
            (mirror.side, mirror.term) = (Side::Secondary { rests_on, is_complete: false }, mirror.term.max(term));
        }
        (Act::Withdraw { .. }, _) => return Err(unfit(stored, "has been promoted meanwhile")),

        (Act::Delete, _) if side.leads() => return Err(unfit(stored, "is the copy that leads, so it is not deleted")),
        (Act::Delete, Side::Deposed) => return Err(unfit(stored, "may have the only copy of some writes")),
        (Act::Delete, _) => return Ok(Decision::new(cluster, volumes::removal(cluster, stored), true)),
        (Act::Disable, _) => return pairs::disable(cluster, stored),
    }
    let is_changed = volume != *stored;
    Ok(volumes::update(cluster, volume, is_changed))
}

/// The lowest term above the present one that is this copy's to use.
pub fn next_term(mirror: &Mirror) -> u64 {
    mirror.term + if mirror.term.is_multiple_of(2) == mirror.at_origin { 2 } else { 1 }
}

fn raise(mirror: &mut Mirror, began_at: Option<SnapshotId>) {
    // Without a time of its last round it sends one at once, which is how the other copy hears of this.
    (mirror.side, mirror.term, mirror.began_at, mirror.synced_at) = (Side::Primary, next_term(mirror), began_at, None);
}

/// What an unfinished round has written is taken back.
pub(super) fn promoted_at(cluster: &Cluster, volume: Volume, round: SnapshotId) -> Result<Volume, Refusal> {
    let mut volume = snapshots::open_to_orders(cluster, &volume)?;
    if !matches!(volume.side(), Some(Side::Secondary { rests_on, .. }) if rests_on == Some(round)) {
        volume.agenda.push(Action::Revert(round));
    }
    drop_round(&mut volume);
    raise(mirror_mut(&mut volume), Some(round));
    Ok(volume)
}

/// Unless it has all writes, its whole group is promoted, as of the newest moment that each member has.
///
/// Only one that has just joined can lack a moment that all others have. It gets its own newest.
fn promote(cluster: &Cluster, volume: &Volume, is_complete: bool) -> Result<Decision<bool>, Refusal> {
    let is_standby = |other: &&Volume| {
        !is_complete
            && other.id != volume.id
            && matches!(other.side(), Some(Side::Secondary { is_complete: false, .. }))
    };
    let members = [volume].into_iter().chain(pairs::companions(cluster, mirror(volume)?).filter(is_standby));
    let members: Vec<_> =
        members.map(|it| (it, cluster.ready_rounds_of(it.id))).filter(|(_, rounds)| !rounds.is_empty()).collect();
    if members.first().is_none_or(|(first, _)| first.id != volume.id) {
        return Err(unfit(volume, "has not received a whole round yet"));
    }
    let holders =
        |cut: &_| members.iter().filter(|(_, rounds)| rounds.iter().any(|(_, other, _)| other == cut)).count();
    let cuts = members
        .iter()
        .flat_map(|(_, rounds)| rounds)
        .map(|(number, cut, round)| (holders(cut), round.created, *number, *cut));
    let (common, mut batch) = (cuts.max().map(|(.., cut)| cut), Batch::default());
    for (member, rounds) in &members {
        if batch.is_full() {
            return Err(unfit(member, "does not fit in one transaction with the others of its group"));
        }
        let (chosen, _, round) =
            rounds.iter().rfind(|(_, cut, _)| common == Some(*cut)).or(rounds.last()).expect("each has one");
        // As a base for a later round, one that it does not descend from would make that a full one.
        let later = cluster.rounds_of(member.id).into_iter().filter(|(number, ..)| number > chosen);
        later.take(2).for_each(|(.., later)| batch.push(snapshots::deleted(later)));
        batch.put(Record::Volume(promoted_at(cluster, (*member).clone(), round.id)?));
    }
    Ok(batch.decide(cluster, true))
}

fn resync(cluster: &Cluster, mut volume: Volume, id: SnapshotId) -> Result<Decision<bool>, Refusal> {
    let suffix = format!(".diverged.{}.{:.8}", mirror(&volume)?.term, volume.id.to_string());
    let name = format!("{}{suffix}", &volume.name[..volume.name.floor_char_boundary(MAX_NAME_BYTES - suffix.len())]);
    let changes = match cluster.snapshot_named(&name) {
        Some(other) if other.volume != volume.id => {
            return Err(Refusal::Exists { kind: "snapshot", name, differs: "another volume".into() });
        }
        Some(failed @ Snapshot { state: SnapshotState::Failed(_), .. }) => vec![snapshots::deleted(failed)],
        Some(Snapshot { state: SnapshotState::Taking | SnapshotState::Cut, .. }) => Vec::new(),
        Some(_) => {
            let mirror = mirror_mut(&mut volume);
            (mirror.side, mirror.synced_at) = (Side::Secondary { rests_on: None, is_complete: false }, None);
            vec![Change::Put(Record::Volume(volume))]
        }
        None => {
            let (volume, snapshot) = snapshots::begin(cluster, &volume, id)?;
            [Record::Volume(volume), Record::Snapshot(Snapshot { name: Some(name), ..snapshot })]
                .map(Change::Put)
                .into()
        }
    };
    Ok(Decision::new(cluster, changes, true))
}
