//! The transfers that a volume's head is told of, and volumes that are made to be filled by one.

use std::collections::BTreeMap;

use varve_types::{Action, KeyId, Route, Transfer, TransferId, TransferState, VolumeId};

use super::{
    Decision, Refusal,
    health::head_obstacle,
    unfit,
    volumes::{self, NewVolume},
};
use crate::model::{Cluster, Volume};

/// Nothing is written while the head has yet to cut: it would end up on the wrong side of the cut.
pub(super) fn of(cluster: &Cluster, volume: &Volume) -> BTreeMap<TransferId, Transfer> {
    let is_cutting =
        || volume.agenda.orders.iter().any(|(_, action)| matches!(action, Action::Take(_) | Action::Revert(_)));
    let transfer = |(id, (route, from_block)): (&TransferId, &(Route, u64))| {
        let store = cluster.provisions.store.as_ref().filter(|_| route.needs_store()).cloned();
        (*id, Transfer { route: route.clone(), from_block: *from_block, epoch: volume.epoch(), store })
    };
    volume.agenda.transfers.iter().filter(|(_, (route, _))| !route.writes() || !is_cutting()).map(transfer).collect()
}

/// As its head last said, or else what keeps that from saying.
pub fn state(cluster: &Cluster, volume: &Volume, id: TransferId) -> TransferState {
    match cluster.transfer_report(volume, id).map(|report| report.state.clone()) {
        None | Some(TransferState::Running) => {
            head_obstacle(cluster, volume).map_or(TransferState::Running, TransferState::Waiting)
        }
        Some(state) => state,
    }
}

/// Stores how far a transfer has got, for the next head.
pub fn note_progress(cluster: &Cluster, volume: VolumeId, id: TransferId) -> Decision<()> {
    let noted = cluster.volumes.get(&volume).and_then(|volume| {
        let (next_block, mut volume) = (cluster.transfer_report(volume, id)?.next_block, volume.clone());
        let (_, from_block) = volume.agenda.transfers.get_mut(&id).filter(|(route, _)| route.writes())?;
        *from_block = next_block.max(*from_block);
        Some(volume)
    });
    noted.map_or(Decision::unchanged(cluster, ()), |volume| volumes::update(cluster, volume, ()))
}

/// A new volume for blocks that are stored under `key`. `prepare` finishes its record.
pub(super) fn create_destination(
    cluster: &Cluster,
    new: &NewVolume,
    key: Option<KeyId>,
    prepare: impl FnOnce(&mut Volume),
) -> Result<Decision<()>, Refusal> {
    let pool = super::clusters::find_pool(cluster, &new.pool)?;
    if pool.defaults.is_encrypted && key.is_none() {
        let why = format!("is not encrypted, and pool {} takes only volumes that are", pool.name);
        return Err(Refusal::VolumeUnfit { name: new.name.clone(), why });
    }
    if cluster.volume_named(&new.name).is_some() {
        return Err(Refusal::Exists { kind: "volume", name: new.name.clone(), differs: "other contents".into() });
    }
    let mut decision = volumes::create(cluster, new)?.map(drop);
    let volume = decision.volume_mut(new.id).expect("its name was free");
    if volume.key.as_ref().map(|key| key.id) != key {
        return Err(unfit(volume, "would have another key than its blocks"));
    }
    prepare(volume);
    Ok(decision)
}
