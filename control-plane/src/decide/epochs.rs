//! Who may head a volume.
//!
//! - Granted epochs only rise, and only the highest can be activated or closed.
//! - An activation names the epoch that it recovered, so no activated epoch is ever skipped.
//! - A repeat of the last activation or close succeeds even after a higher grant: a refusal would tell the head that it
//!   had not happened.

use std::collections::BTreeSet;

use varve_proto::limits::MAX_ROOT_BYTES;
use varve_types::{Activation, DeviceId, Epoch, EpochGrant, HeadState, NodeId, Predecessor, VolumeId};

use super::{Decision, Refusal, batch::Batch, journals, unfit};
use crate::model::{Activated, Change, Cluster, Counts, Record, Snapshot, Tenure, Volume};

/// A call that a head makes for each of its volumes at once in a failover.
#[derive(Clone, Debug)]
pub enum Call {
    Grant { volume: VolumeId, avoid: Vec<DeviceId> },
    Activate(Activation),
}

/// It has a grant if one was asked for.
pub type Answer = Result<Option<EpochGrant>, Refusal>;

/// Answers as many calls, from the first on, as one transaction can hold. That is at least one.
pub fn answer_together(cluster: &Cluster, calls: &[(NodeId, Call)]) -> Decision<Vec<Answer>> {
    let (mut batch, mut load) = (Batch::default(), cluster.load.clone());
    let (mut touched, mut answers) = (BTreeSet::new(), Vec::new());
    for (caller, call) in calls {
        let (Call::Grant { volume, .. } | Call::Activate(Activation { volume, .. })) = call;
        if batch.is_full() || !touched.insert(*volume) {
            break;
        }
        let decided = match call {
            Call::Grant { volume, avoid } => grant_under(cluster, &load.journals, *caller, *volume, avoid)
                .map(|decision| (decision.changes, Some(decision.outcome))),
            Call::Activate(activation) => activate(cluster, *caller, *activation).map(|done| (done.changes, None)),
        };
        answers.push(decided.map(|(changes, answer)| {
            for change in changes {
                if let Change::Put(Record::Volume(new)) = &change {
                    load.replace(cluster.volumes.get(volume), Some(new));
                }
                batch.push(change);
            }
            answer
        }));
    }
    batch.decide(cluster, answers)
}

/// The journal set leaves out the devices in `avoid` if it can do without them.
pub fn grant(
    cluster: &Cluster,
    caller: NodeId,
    id: VolumeId,
    avoid: &[DeviceId],
) -> Result<Decision<EpochGrant>, Refusal> {
    grant_under(cluster, &cluster.load.journals, caller, id, avoid)
}

fn grant_under(
    cluster: &Cluster,
    load: &Counts<DeviceId>,
    caller: NodeId,
    id: VolumeId,
    avoid: &[DeviceId],
) -> Result<Decision<EpochGrant>, Refusal> {
    let volume = find(cluster, id)?;
    if volume.head != caller || !volume.is_assigned() {
        return Err(Refusal::NotHead(volume.name.clone()));
    }
    let next = highest_granted(volume).0.checked_add(1);
    let epoch = Epoch(next.ok_or(Refusal::Limit { what: "epochs of a volume", limit: u32::MAX as usize })?);
    let journal = journals::choose(cluster, load, volume, avoid)?;
    let predecessor = match volume.activated.clone() {
        None => match cluster.origin_of(volume).map(Snapshot::image) {
            None => Predecessor::None,
            Some(Some(image)) => Predecessor::Source { image: image.into() },
            Some(None) => {
                let failure = cluster.origin_of(volume).and_then(Snapshot::failure);
                let why = failure.map_or("is still being cloned".into(), |why| format!("could not be cloned: {why}"));
                return Err(unfit(volume, why));
            }
        },
        Some(Activated { tenure, root: None, .. }) => {
            Predecessor::Open { epoch: tenure.epoch, journal: tenure.journal }
        }
        Some(Activated { tenure, root: Some(root), .. }) => Predecessor::Closed { epoch: tenure.epoch, root },
    };
    let granted = Some(Tenure { epoch, node: caller, journal: journal.clone() });
    let record = Record::Volume(Volume { granted, ..volume.clone() });
    Ok(Decision::put(cluster, record, EpochGrant { epoch, journal, predecessor }))
}

pub fn activate(cluster: &Cluster, caller: NodeId, activation: Activation) -> Result<Decision<()>, Refusal> {
    let Activation { volume, epoch, recovered } = activation;
    let volume = find(cluster, volume)?;
    if activated_by(volume, caller, epoch).is_some_and(|activated| activated.recovered == recovered) {
        return Ok(Decision::unchanged(cluster, ()));
    }
    let tenure = highest_grant(volume, caller, epoch)?;
    if recovered != volume.epoch() || recovered >= epoch {
        return Err(Refusal::NotActivated { asked: recovered, activated: volume.epoch() });
    }
    let activated = Some(Activated { tenure: tenure.clone(), recovered, root: None });
    Ok(Decision::put(cluster, Record::Volume(Volume { activated, rejournal: None, ..volume.clone() }), ()))
}

pub fn close(
    cluster: &Cluster,
    caller: NodeId,
    id: VolumeId,
    epoch: Epoch,
    root: &[u8],
) -> Result<Decision<()>, Refusal> {
    if root.len() > MAX_ROOT_BYTES {
        return Err(Refusal::RootTooLarge { bytes: root.len(), limit: MAX_ROOT_BYTES });
    }
    let volume = find(cluster, id)?;
    let activated = activated_by(volume, caller, epoch);
    match activated.and_then(|activated| activated.root.as_deref()) {
        Some(stored) if stored == root => return Ok(Decision::unchanged(cluster, ())),
        Some(_) => return Err(Refusal::OtherRoot(epoch)),
        None => {}
    }
    highest_grant(volume, caller, epoch)?;
    let activated = activated.ok_or(Refusal::NotActivated { asked: epoch, activated: volume.epoch() })?;
    let activated = Some(Activated { root: Some(root.to_vec()), ..activated.clone() });
    Ok(Decision::put(cluster, Record::Volume(Volume { activated, rejournal: None, ..volume.clone() }), ()))
}

/// Whether a grant would gain nothing by waiting for nodes that may be about to dial in, or has hosts waiting on it.
pub fn is_grant_due(cluster: &Cluster, id: VolumeId) -> bool {
    cluster.volumes.get(&id).is_none_or(|volume| {
        let moved = volume.open_tenure().is_some_and(|tenure| tenure.node != volume.head);
        let state = cluster.head_report(volume).map(|report| &report.state);
        moved
            || matches!(state, Some(HeadState::Serving { .. } | HeadState::Blocked { .. }))
            || cluster.is_node_online(volume.head)
                && cluster.online_domain_count() >= cluster.domain_count().min(volume.most_journal_members())
    })
}

fn find(cluster: &Cluster, id: VolumeId) -> Result<&Volume, Refusal> {
    if cluster.is_recovering() {
        return Err(Refusal::Recovering);
    }
    cluster.volumes.get(&id).ok_or(Refusal::UnknownVolume(id))
}

fn highest_granted(volume: &Volume) -> Epoch {
    volume.granted.as_ref().map_or(Epoch(0), |tenure| tenure.epoch)
}

fn highest_grant(volume: &Volume, caller: NodeId, epoch: Epoch) -> Result<&Tenure, Refusal> {
    if volume.head != caller {
        return Err(Refusal::NotHead(volume.name.clone()));
    }
    let tenure = volume.granted.as_ref().filter(|tenure| tenure.epoch == epoch && tenure.node == caller);
    tenure.ok_or(Refusal::Superseded { asked: epoch, highest: highest_granted(volume) })
}

fn activated_by(volume: &Volume, caller: NodeId, epoch: Epoch) -> Option<&Activated> {
    volume.activated.as_ref().filter(|activated| activated.tenure.epoch == epoch && activated.tenure.node == caller)
}
