//! Pairs and policies, and which volumes they apply to.

use std::time::Duration;

use varve_proto::{
    limits::{MAX_GROUP_VOLUMES, MAX_POLICIES, MAX_RETENTION},
    names::check_name,
};
use varve_types::VolumeId;

use super::{drop_round, mirror, mirror_mut};
use crate::{
    decide::{Decision, Refusal, check_room, check_usable, snapshots, unfit, volumes},
    model::{Cadence, Change, Cluster, Mirror, Pair, Partner, Record, ReplicationPolicy, Side, Volume},
};

pub fn find<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Pair, Refusal> {
    check_name("pair", name)?;
    cluster.provisions.pairs.get(name).ok_or(Refusal::NotFound { kind: "pair", name: name.into() })
}

/// A remote partner's addresses and certificate can be changed. Its id is for a new one.
pub fn put(cluster: &Cluster, mut pair: Pair) -> Result<Decision<Pair>, Refusal> {
    check_name("pair", &pair.name)?;
    let exists = |differs: &str| Refusal::Exists { kind: "pair", name: pair.name.clone(), differs: differs.into() };
    match (cluster.provisions.pairs.get(&pair.name), &pair.partner) {
        (Some(old), partner) if old.partner == *partner => return Ok(Decision::unchanged(cluster, old.clone())),
        (Some(Pair { id, partner: Partner::Remote(_), .. }), Partner::Remote(_)) => pair.id = *id,
        (Some(_), _) => return Err(exists("another partner")),
        (None, _) => check_room("pairs", cluster.provisions.pairs.len(), MAX_POLICIES)?,
    }
    Ok(Decision::put(cluster, Record::Pair(pair.clone()), pair))
}

fn mirrors(cluster: &Cluster) -> impl Iterator<Item = (&Volume, &Mirror)> {
    cluster.protected().filter_map(|volume| Some((volume, volume.protection.mirror.as_ref()?)))
}

/// Replicas that it has brought here stay, and can still be promoted. The outcome is whether there was such a pair.
pub fn delete(cluster: &Cluster, name: &str) -> Result<Decision<bool>, Refusal> {
    let policies = cluster.provisions.replication_policies.values().filter(|policy| policy.pair == name);
    let senders = mirrors(cluster).filter(|(_, mirror)| mirror.pair == name && mirror.side.leads());
    let mut users =
        policies.map(|it| format!("policy {}", it.name)).chain(senders.map(|(it, _)| format!("volume {}", it.name)));
    match users.next() {
        _ if !cluster.provisions.pairs.contains_key(name) => Ok(Decision::unchanged(cluster, false)),
        Some(by) => Err(Refusal::InUse { kind: "pair", name: name.into(), by }),
        None => Ok(Decision::new(cluster, vec![Change::RemovePair(name.into())], true)),
    }
}

pub fn cadence(interval_seconds: u32, retention: u32) -> Result<Cadence, Refusal> {
    let is_fit = interval_seconds > 0 && (2..=MAX_RETENTION).contains(&retention);
    is_fit
        .then_some(Cadence { interval: Duration::from_secs(interval_seconds.into()), retention })
        .ok_or(Refusal::Cadence)
}

/// Its id is for a new one.
pub fn put_policy(cluster: &Cluster, mut policy: ReplicationPolicy) -> Result<Decision<ReplicationPolicy>, Refusal> {
    check_name("policy", &policy.name)?;
    find(cluster, &policy.pair)?;
    let policies = &cluster.provisions.replication_policies;
    match policies.get(&policy.name) {
        Some(old) if old.pair != policy.pair => {
            return Err(Refusal::Exists { kind: "policy", name: policy.name, differs: format!("pair {}", old.pair) });
        }
        Some(old) if old.cadence == policy.cadence => return Ok(Decision::unchanged(cluster, old.clone())),
        Some(old) => policy.id = old.id,
        None => check_room("replication policies", policies.len(), MAX_POLICIES)?,
    }
    Ok(Decision::put(cluster, Record::ReplicationPolicy(policy.clone()), policy))
}

pub fn delete_policy(cluster: &Cluster, name: &str) -> Result<Decision<bool>, Refusal> {
    match mirrors(cluster).find(|(_, mirror)| mirror.policy == name && mirror.at_origin) {
        _ if !cluster.provisions.replication_policies.contains_key(name) => Ok(Decision::unchanged(cluster, false)),
        Some((volume, _)) => {
            Err(Refusal::InUse { kind: "policy", name: name.into(), by: format!("volume {}", volume.name) })
        }
        None => Ok(Decision::new(cluster, vec![Change::RemoveReplicationPolicy(name.into())], true)),
    }
}

/// The copies here that are in one group with this one, itself included.
pub(super) fn companions<'a>(cluster: &'a Cluster, own: &'a Mirror) -> impl Iterator<Item = &'a Volume> {
    let is_fellow = move |other: &Mirror| own.group.is_some() && (&other.pair, &other.group) == (&own.pair, &own.group);
    mirrors(cluster).filter(move |(_, other)| is_fellow(other)).map(|(volume, _)| volume)
}

/// A volume that is replicated already can be given another policy of the same pair, or another group.
pub fn enable(
    cluster: &Cluster,
    volume: &str,
    policy: &str,
    group: Option<&str>,
) -> Result<Decision<VolumeId>, Refusal> {
    check_name("policy", policy)?;
    group.map(|group| check_name("group", group)).transpose()?;
    let unknown = || Refusal::NotFound { kind: "replication policy", name: policy.into() };
    let (policy, mut volume) = (
        cluster.provisions.replication_policies.get(policy).ok_or_else(unknown)?,
        volumes::find(cluster, volume)?.clone(),
    );
    match &volume.protection.mirror {
        Some(mirror) if mirror.pair != policy.pair => {
            return Err(unfit(&volume, format!("is replicated through pair {}", mirror.pair)));
        }
        Some(_) => {}
        None => check_usable(&volume)?,
    }
    let (id, cadence, pair) = (volume.id, policy.cadence, policy.pair.clone());
    let (began_at, partner, synced_at, side) = (None, None, None, Side::Primary);
    let mirror = volume.protection.mirror.get_or_insert(Mirror {
        pair,
        policy: String::new(),
        cadence,
        group: None,
        side,
        at_origin: true,
        term: 0,
        began_at,
        partner,
        synced_at,
    });
    (mirror.policy, mirror.cadence, mirror.group) = (policy.name.clone(), cadence, group.map(Into::into));
    check_room(
        "volumes in a group",
        companions(cluster, mirror).filter(|other| other.id != id).count(),
        MAX_GROUP_VOLUMES,
    )?;
    Ok(volumes::update(cluster, volume, id))
}

/// It becomes a plain volume. The outcome is whether it was replicated.
pub fn disable(cluster: &Cluster, volume: &Volume) -> Result<Decision<bool>, Refusal> {
    if mirror(volume).is_err() {
        return Ok(Decision::unchanged(cluster, false));
    }
    let mut volume = volume.clone();
    if !matches!(mirror_mut(&mut volume).side, Side::Primary | Side::Leaving { .. }) {
        return Err(unfit(&volume, "is not the primary copy: promote it first, or delete it"));
    }
    volume.protection.mirror = None;
    drop_round(&mut volume);
    let rounds = cluster.rounds_of(volume.id).into_iter().map(|(.., round)| snapshots::deleted(round));
    Ok(Decision::new(cluster, rounds.chain([Change::Put(Record::Volume(volume))]).collect(), true))
}
