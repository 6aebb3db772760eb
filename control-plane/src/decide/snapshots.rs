//! Taking and deleting snapshots, and reverting to one. The heads do the work: see `orders.rs`.

use std::collections::BTreeSet;

use varve_proto::{
    limits::{MAX_GROUP_VOLUMES, MAX_ORDERS, MAX_SNAPSHOTS, MAX_SNAPSHOTS_PER_VOLUME},
    names::{check_distinct_name, check_name},
};
use varve_types::{Action, Cue, OrderNumber, SnapshotId, VolumeId};

use super::{Decision, Ensured, Refusal, batch::Batch, check_room, check_usable, unfit, volumes};
use crate::model::{Change, Cluster, Loan, Membership, Purpose, Record, Snapshot, SnapshotState, Volume};

pub fn find<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Snapshot, Refusal> {
    check_name("snapshot", name)?;
    cluster.snapshot_named(name).ok_or(Refusal::NotFound { kind: "snapshot", name: name.into() })
}

pub fn find_ready<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Snapshot, Refusal> {
    let snapshot = find(cluster, name)?;
    let why = match &snapshot.state {
        SnapshotState::Ready => return Ok(snapshot),
        SnapshotState::Taking | SnapshotState::Cut => "is still being taken".into(),
        SnapshotState::Failed(why) => format!("has failed: {why}"),
    };
    Err(Refusal::SnapshotUnfit { name: name.into(), why })
}

/// The volume, to which an order can be added.
pub(super) fn open_to_orders(cluster: &Cluster, volume: &Volume) -> Result<Volume, Refusal> {
    if cluster.awaited_origin(volume).is_some() {
        return Err(unfit(volume, "is still being cloned"));
    }
    check_room("orders that wait for a volume's head", volume.agenda.orders.len(), MAX_ORDERS)?;
    Ok(volume.clone())
}

/// A snapshot without a name, and its volume with the order to take it.
pub(super) fn begin(cluster: &Cluster, volume: &Volume, id: SnapshotId) -> Result<(Volume, Snapshot), Refusal> {
    check_room("snapshots in a cluster", cluster.snapshots.len(), MAX_SNAPSHOTS)?;
    check_room("snapshots of a volume", cluster.snapshots_of(volume.id).count(), MAX_SNAPSHOTS_PER_VOLUME)?;
    let mut volume = open_to_orders(cluster, volume)?;
    volume.agenda.push(Action::Take(id));
    let snapshot = Snapshot {
        id,
        name: None,
        volume: volume.id,
        created: cluster.now,
        size_bytes: volume.size_bytes,
        format: volume.format,
        group: None,
        state: SnapshotState::Taking,
        loan: Loan::None,
        purpose: Purpose::User,
    };
    Ok((volume, snapshot))
}

fn has_failed(snapshot: &Snapshot) -> bool {
    matches!(snapshot.state, SnapshotState::Failed(_))
}

pub(super) fn deleted(snapshot: &Snapshot) -> Change {
    Change::Put(Record::Snapshot(Snapshot { name: None, group: None, ..snapshot.clone() }))
}

fn exists(cluster: &Cluster, name: &str, snapshot: &Snapshot) -> Refusal {
    let volume = &cluster.volumes[&snapshot.volume];
    let differs = match (&snapshot.group, volume.is_hidden) {
        (Some(group), _) => format!("volume {} in group {}", volume.name, group.name),
        (None, true) => format!("the deleted volume {}", volume.name),
        (None, false) => format!("volume {}", volume.name),
    };
    Refusal::Exists { kind: "snapshot", name: name.into(), differs }
}

/// One that has failed is replaced.
pub fn create(
    cluster: &Cluster,
    volume: &str,
    name: &str,
    id: SnapshotId,
) -> Result<Decision<Ensured<SnapshotId>>, Refusal> {
    check_distinct_name("snapshot", name)?;
    let (volume, mut changes) = (volumes::find(cluster, volume)?, Vec::new());
    match cluster.snapshot_named(name) {
        Some(old) if old.group.is_some() || old.volume != volume.id => return Err(exists(cluster, name, old)),
        Some(old) if has_failed(old) => changes.push(deleted(old)),
        Some(old) => return Ok(Decision::unchanged(cluster, Ensured { id: old.id, created: false })),
        None => {}
    }
    check_usable(volume)?;
    let (volume, snapshot) = begin(cluster, volume, id)?;
    let snapshot = Snapshot { name: Some(name.into()), ..snapshot };
    changes.extend([Record::Volume(volume), Record::Snapshot(snapshot)].map(Change::Put));
    Ok(Decision::new(cluster, changes, Ensured { id, created: true }))
}

/// Each member is a volume's name, and an id for its snapshot. A group that has failed is replaced.
pub fn create_group(
    cluster: &Cluster,
    name: &str,
    members: &[(String, SnapshotId)],
) -> Result<Decision<Ensured<Vec<SnapshotId>>>, Refusal> {
    check_distinct_name("group", name)?;
    let volumes: Vec<_> = members.iter().map(|(volume, _)| volumes::find(cluster, volume)).collect::<Result<_, _>>()?;
    let asked: BTreeSet<VolumeId> = volumes.iter().map(|volume| volume.id).collect();
    if asked.len() != members.len() || !(1..=MAX_GROUP_VOLUMES).contains(&asked.len()) {
        return Err(Refusal::GroupMembers);
    }
    let (old, mut batch) = (cluster.snapshot_group(name).collect::<Vec<_>>(), Batch::default());
    if !old.is_empty() && old.iter().map(|snapshot| snapshot.volume).collect::<BTreeSet<_>>() != asked {
        return Err(Refusal::Exists { kind: "group", name: name.into(), differs: "other volumes".into() });
    }
    if !old.is_empty() && !old.iter().any(|snapshot| has_failed(snapshot)) {
        let of_volume = |volume: &&Volume| old.iter().find(|snapshot| snapshot.volume == volume.id).map(|it| it.id);
        let id = volumes.iter().filter_map(of_volume).collect();
        return Ok(Decision::unchanged(cluster, Ensured { id, created: false }));
    }
    old.iter().for_each(|snapshot| batch.push(deleted(snapshot)));
    check_room("snapshots in a cluster", cluster.snapshots.len() + members.len() - 1, MAX_SNAPSHOTS)?;
    for ((volume, (_, id)), number) in volumes.into_iter().zip(members).zip(1..) {
        let member = format!("{name}.{number}");
        check_distinct_name("snapshot", &member)?;
        if let Some(other) = cluster.snapshot_named(&member).filter(|other| !old.contains(other)) {
            return Err(exists(cluster, &member, other));
        }
        if batch.is_full() {
            return Err(unfit(
                volume,
                "does not fit in one transaction with the others: publish the closed ones first",
            ));
        }
        check_usable(volume)?;
        let (volume, snapshot) = begin(cluster, volume, *id)?;
        let group = Some(Membership { name: name.into(), cue: Cue::Arm });
        batch.put(Record::Volume(volume));
        batch.put(Record::Snapshot(Snapshot { name: Some(member), group, ..snapshot }));
    }
    Ok(batch.decide(cluster, Ensured { id: members.iter().map(|(_, id)| *id).collect(), created: true }))
}

/// Without the one of its last backup, a volume's next is a full one.
fn check_dispensable(cluster: &Cluster, snapshot: &Snapshot) -> Result<(), Refusal> {
    let why = match snapshot.purpose {
        Purpose::Backup if super::backups::running_for(cluster, snapshot.volume).is_some() => {
            "is needed by a backup that is running"
        }
        Purpose::Round { .. } if cluster.volumes[&snapshot.volume].side().is_some() => {
            "is a round of replication, which deletes it in time"
        }
        _ => return Ok(()),
    };
    Err(Refusal::SnapshotUnfit { name: snapshot.name.clone().unwrap_or_default(), why: why.into() })
}

/// The outcome is whether there was such a snapshot.
pub fn delete(cluster: &Cluster, name: &str) -> Result<Decision<bool>, Refusal> {
    check_name("snapshot", name)?;
    let Some(snapshot) = cluster.snapshot_named(name) else { return Ok(Decision::unchanged(cluster, false)) };
    check_dispensable(cluster, snapshot)?;
    if let Some(group) = &snapshot.group {
        let why = format!("is one of group {}, which is deleted as a whole", group.name);
        return Err(Refusal::SnapshotUnfit { name: name.into(), why });
    }
    Ok(Decision::new(cluster, vec![deleted(snapshot)], true))
}

/// The outcome is whether there was such a group.
pub fn delete_group(cluster: &Cluster, name: &str) -> Result<Decision<bool>, Refusal> {
    check_name("group", name)?;
    let mut batch = Batch::default();
    for snapshot in cluster.snapshot_group(name) {
        check_dispensable(cluster, snapshot)?;
        if batch.is_full() {
            let why = "is lent to clones, as are too many others of its group: flatten or delete some".into();
            return Err(Refusal::SnapshotUnfit { name: snapshot.name.clone().unwrap_or_default(), why });
        }
        batch.push(deleted(snapshot));
    }
    let found = !batch.is_empty();
    Ok(batch.decide(cluster, found))
}

/// Deletes the snapshots if one of them has failed, so that no group is left with a part of its members.
pub fn discard_failed(cluster: &Cluster, ids: &[SnapshotId]) -> Decision<()> {
    let named: Vec<_> = ids.iter().filter_map(|id| cluster.snapshots.get(id)).filter(|it| it.name.is_some()).collect();
    let any_failed = named.iter().any(|snapshot| has_failed(snapshot));
    Decision::new(cluster, named.into_iter().filter(|_| any_failed).map(deleted).collect(), ())
}

/// The outcome is the order, which is over when its volume no longer lists it.
pub fn revert(cluster: &Cluster, name: &str, snapshot: &str) -> Result<Decision<(VolumeId, OrderNumber)>, Refusal> {
    let (volume, target) = (volumes::find(cluster, name)?, find_ready(cluster, snapshot)?);
    if target.volume != volume.id {
        let why = format!("is not of volume {}: make a clone of it instead", volume.name);
        return Err(Refusal::SnapshotUnfit { name: snapshot.into(), why });
    }
    check_usable(volume)?;
    let action = Action::Revert(target.id);
    let mut reverts = volume.agenda.orders.iter().filter(|(_, action)| matches!(action, Action::Revert(_)));
    if let Some((number, _)) = reverts.next_back().filter(|(_, last)| *last == action) {
        return Ok(Decision::unchanged(cluster, (volume.id, *number)));
    }
    if !volume.hosts.is_empty() {
        return Err(unfit(volume, format!("is published to {} host(s): unpublish it first", volume.hosts.len())));
    }
    let mut volume = open_to_orders(cluster, volume)?;
    let outcome = (volume.id, volume.agenda.push(action));
    Ok(Decision::put(cluster, Record::Volume(volume), outcome))
}
