//! Who may head a volume.
//!
//! - Granted epochs only rise, and only the highest can be activated or closed.
//! - An activation names the epoch that it recovered, so no activated epoch is ever skipped.
//! - A repeat of the last activation or close succeeds even after a higher grant: a refusal would tell the head that it
//!   had not happened.

use std::collections::{BTreeMap, BTreeSet};

use varve_proto::limits::MAX_ROOT_BYTES;
use varve_types::{Activation, DeviceId, Epoch, EpochGrant, JournalSet, NodeId, Predecessor, VolumeId};

use super::{Decision, Refusal};
use crate::model::{Activated, Cluster, Record, Tenure, Volume};

/// The journal set leaves out the devices in `avoid` if it can do without them.
pub fn grant(
    cluster: &Cluster,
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
    let journal = choose_journal(cluster, volume, avoid).or_else(|_| choose_journal(cluster, volume, &[]))?;
    let predecessor = match volume.activated.clone() {
        None => Predecessor::None,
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
    Ok(Decision::put(cluster, Record::Volume(Volume { activated, ..volume.clone() }), ()))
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
    Ok(Decision::put(cluster, Record::Volume(Volume { activated, ..volume.clone() }), ()))
}

/// Whether a grant now would have as many journal members as one with every node back.
pub fn journal_would_be_whole(cluster: &Cluster, id: VolumeId) -> bool {
    cluster.volumes.get(&id).is_none_or(|volume| {
        let whole = cluster.domain_count().min(most_members(volume));
        choose_journal(cluster, volume, &[]).is_ok_and(|journal| journal.members.len() >= whole)
    })
}

fn find(cluster: &Cluster, id: VolumeId) -> Result<&Volume, Refusal> {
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

fn most_members(volume: &Volume) -> usize {
    2 * usize::from(volume.layout.scheme.parity()) + 1
}

/// Up to 2m+1 online devices in distinct domains: one of the head's, then those with the fewest journals.
fn choose_journal(cluster: &Cluster, volume: &Volume, avoid: &[DeviceId]) -> Result<JournalSet, Refusal> {
    let mut load = BTreeMap::<DeviceId, usize>::new();
    for other in cluster.volumes.values().filter(|other| other.id != volume.id && other.is_assigned()) {
        for member in other.granted.iter().flat_map(|tenure| &tenure.journal.members) {
            *load.entry(*member).or_default() += 1;
        }
    }
    let parity = volume.layout.scheme.parity();
    let mut candidates: Vec<_> = (cluster.devices.values())
        .filter(|device| cluster.is_device_online(device.id) && (parity > 0 || device.node == volume.head))
        .filter(|device| !avoid.contains(&device.id))
        .map(|device| (device.node != volume.head, load.get(&device.id).copied().unwrap_or(0), device.id))
        .collect();
    candidates.sort_unstable();
    let mut domains = BTreeSet::new();
    let members: Vec<_> = (candidates.into_iter())
        .map(|(.., device)| device)
        .filter(|device| domains.insert(cluster.domain_of(*device)))
        .take(most_members(volume))
        .collect();
    let write_quorum = parity + 1;
    if members.len() < write_quorum.into() {
        return Err(Refusal::NoQuorum { needed: write_quorum.into(), online: members.len() });
    }
    Ok(JournalSet { members, write_quorum })
}
