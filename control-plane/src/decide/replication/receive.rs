//! A secondary's part in a round. Each call of the primary takes it one step further, so it needs no driver of its own.

use std::{net::SocketAddr, time::Duration};

use uuid::Uuid;
use varve_proto::{limits::MAX_NAME_BYTES, names::replica_nqn};
use varve_types::{Action, KeyId, LinkKey, Route, SnapshotId, TransferId, TransferState};

use super::{Standing, copy_for, drop_round, heard, mirror_mut, roles, take_round};
use crate::{
    decide::{
        Decision, Refusal,
        batch::Batch,
        clusters::DEFAULT_POOL,
        health::head_obstacle,
        snapshots, transfers, unfit,
        volumes::{self, NewVolume},
    },
    model::{Cadence, Change, Cluster, Format, Mirror, Record, Side, Snapshot, SnapshotState, Volume},
};

/// What a primary offers.
#[derive(Clone)]
pub struct Round {
    /// The one of this cluster through which it has come.
    pub pair: String,
    pub from: Standing,
    /// The replica, if it has to be made.
    pub new: NewVolume,
    pub key_id: Option<KeyId>,
    pub policy: String,
    pub group: Option<String>,
    pub cadence: Cadence,
    pub snapshot: SnapshotId,
    pub cut: Uuid,
    pub taken: Duration,
    pub format: Format,
    pub bases: Vec<SnapshotId>,
    pub address: SocketAddr,
    pub link_key: LinkKey,
    pub is_last: bool,
    pub hands_over: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// With what holds it up.
    Working(Option<String>),
    Done,
    /// The copy is not secondary.
    Declined,
    /// The next call begins again.
    Failed(String),
}

/// While the outcome is `Working`, repeat it whenever anything has changed.
pub fn step(cluster: &Cluster, round: &Round) -> Result<Decision<Progress>, Refusal> {
    volumes::check_labels(&round.new.labels)?;
    let Some(stored) = copy_for(cluster, &round.pair, round.from.identity)? else {
        return Ok(create(cluster, round)?.map(|()| Progress::Working(None)));
    };
    let mut volume = heard(stored, &round.from);
    let Some(Side::Secondary { rests_on, .. }) = volume.side().filter(|_| round.from.role.leads()) else {
        return Ok(volumes::update(cluster, volume, Progress::Declined));
    };
    if volume.key.as_ref().map(|key| key.id) != round.key_id {
        return Err(unfit(&volume, "has another key than the volume that it is to be a replica of"));
    }
    let mirror = mirror_mut(&mut volume);
    (mirror.policy, mirror.group, mirror.cadence) = (round.policy.clone(), round.group.clone(), round.cadence);
    mirror.at_origin = !round.from.at_origin;
    let working = |volume| Ok(volumes::update(cluster, volume, Progress::Working(head_obstacle(cluster, stored))));
    match cluster.snapshots.get(&round.snapshot) {
        None => copy(cluster, volume, rests_on, round),
        Some(other) if other.volume != volume.id => Err(unfit(&volume, "is offered a round whose id is taken")),
        // One that has failed is on its way out.
        Some(Snapshot { name: None, .. } | Snapshot { state: SnapshotState::Taking | SnapshotState::Cut, .. }) => {
            working(volume)
        }
        Some(failed @ Snapshot { state: SnapshotState::Failed(why), .. }) => {
            mirror_mut(&mut volume).side = Side::Secondary { rests_on: None, is_complete: false };
            let changes = vec![snapshots::deleted(failed), Change::Put(Record::Volume(volume))];
            Ok(Decision::new(cluster, changes, Progress::Failed(why.clone())))
        }
        Some(snapshot) => conclude(cluster, volume, snapshot, round),
    }
}

/// It goes to the pool with the name of its original's, and has its name, where that can be.
fn create(cluster: &Cluster, round: &Round) -> Result<Decision<()>, Refusal> {
    let mut new = round.new.clone();
    if cluster.pool_named(&new.pool).is_none() {
        new.pool = DEFAULT_POOL.into();
    }
    if cluster.volume_named(&new.name).is_some() {
        new.name =
            format!("{}.{:.8}", &new.name[..new.name.floor_char_boundary(MAX_NAME_BYTES - 9)], new.id.to_string());
    }
    let mirror = Mirror {
        pair: round.pair.clone(),
        policy: round.policy.clone(),
        cadence: round.cadence,
        group: round.group.clone(),
        side: Side::Secondary { rests_on: None, is_complete: false },
        at_origin: !round.from.at_origin,
        term: round.from.term,
        began_at: None,
        partner: Some((round.from.cluster, round.from.volume)),
        synced_at: None,
    };
    let prepare = |volume: &mut Volume| {
        (volume.protection.original, volume.protection.mirror) = (Some(round.from.identity), Some(mirror));
        if volume.sharing.is_none() {
            volume.nqn = replica_nqn(round.from.identity, volume.id);
        }
    };
    transfers::create_destination(cluster, &new, round.key_id, prepare)
}

/// Has the head pull the blocks, and takes the snapshot once it has.
fn copy(
    cluster: &Cluster,
    mut volume: Volume,
    rests_on: Option<SnapshotId>,
    round: &Round,
) -> Result<Decision<Progress>, Refusal> {
    let shared =
        cluster.ready_rounds_of(volume.id).into_iter().map(|(.., own)| own.id).rfind(|id| round.bases.contains(id));
    // A pull from another base is another transfer, and begins at block 0.
    let id = TransferId(Uuid::from_u128(round.snapshot.0.as_u128() ^ shared.map_or(0, |base| base.0.as_u128())));
    let route =
        Route::Pull { address: round.address, volume: round.from.volume, key: round.link_key.clone(), base: shared };
    let Some((present, _)) = volume.agenda.transfers.get_mut(&id) else {
        let size_bytes = round.new.size_bytes.max(volume.size_bytes);
        let mut volume = snapshots::open_to_orders(cluster, &volumes::grow(cluster, &volume, size_bytes)?)?;
        drop_round(&mut volume);
        if let Some(base) = shared.filter(|_| rests_on != shared) {
            volume.agenda.push(Action::Revert(base));
        }
        volume.agenda.transfers.insert(id, (route, 0));
        (volume.format, volume.protection.labels) = (volume.format.max(round.format), round.new.labels.clone());
        mirror_mut(&mut volume).side = Side::Secondary { rests_on: None, is_complete: false };
        return Ok(volumes::update(cluster, volume, Progress::Working(None)));
    };
    *present = route;
    let waiting_for = match transfers::state(cluster, &volume, id) {
        TransferState::Running => None,
        TransferState::Waiting(why) => Some(why),
        TransferState::Failed(why) => {
            drop_round(&mut volume);
            return Ok(volumes::update(cluster, volume, Progress::Failed(why)));
        }
        TransferState::Done => {
            drop_round(&mut volume);
            mirror_mut(&mut volume).side = Side::Secondary { rests_on: Some(round.snapshot), is_complete: false };
            let (volume, snapshot) = take_round(cluster, &volume, round.snapshot, round.cut)?;
            let records = [Record::Volume(volume), Record::Snapshot(Snapshot { created: round.taken, ..snapshot })];
            return Ok(Decision::new(cluster, records.map(Change::Put).into(), Progress::Working(None)));
        }
    };
    Ok(volumes::update(cluster, volume, Progress::Working(waiting_for)))
}

fn conclude(
    cluster: &Cluster,
    mut volume: Volume,
    snapshot: &Snapshot,
    round: &Round,
) -> Result<Decision<Progress>, Refusal> {
    let (rounds, mut batch) = (cluster.ready_rounds_of(volume.id), Batch::default());
    let surplus = rounds.len().saturating_sub(round.cadence.retention as usize);
    for (.., old) in rounds.iter().take(surplus).filter(|(.., old)| old.id != snapshot.id) {
        if !batch.is_full() {
            batch.push(snapshots::deleted(old));
        }
    }
    // A call that was delayed may name an older round, or come from before its sender took hosts again.
    let is_newest = rounds.last().is_some_and(|(.., newest)| newest.id == snapshot.id);
    let mirror = mirror_mut(&mut volume);
    let is_final = is_newest && round.is_last && round.from.term == mirror.term;
    if let (Side::Secondary { is_complete, .. }, true) = (&mut mirror.side, is_newest) {
        (*is_complete, mirror.synced_at) = (is_final, Some(snapshot.created));
    }
    if is_final && round.hands_over {
        volume = roles::promoted_at(cluster, volume, snapshot.id)?;
    }
    if volume != cluster.volumes[&volume.id] {
        batch.put(Record::Volume(volume));
    }
    Ok(batch.decide(cluster, Progress::Done))
}
