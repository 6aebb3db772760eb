//! Replication: two copies of a volume in two clusters, of which at most one takes hosts unless a promotion is forced.
//!
//! - Each copy has a *term*. A promotion raises it, and a copy that hears of a leading one with a higher term yields.
//! - Only a secondary is ever written to. A copy becomes one only when the other has all its data, or by a resync.
//! - A secondary's newest round is a snapshot, so a round that is cut short costs nothing.

pub mod pairs;
pub mod receive;
pub mod roles;
pub mod send;

use uuid::Uuid;
use varve_types::{ClusterId, Route, SnapshotId, VolumeId};

use super::{Refusal, snapshots, unfit};
use crate::model::{Cluster, Mirror, Purpose, Side, Snapshot, Volume};

/// Where one copy stands, as the other is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub identity: VolumeId,
    pub cluster: ClusterId,
    pub volume: VolumeId,
    pub nqn: String,
    pub role: Role,
    pub term: u64,
    pub at_origin: bool,
    pub began_at: Option<SnapshotId>,
}

/// A [`Side`], without what concerns only its own cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Primary,
    Leaving,
    Demoted,
    Secondary,
    Deposed,
}

impl Role {
    pub fn leads(self) -> bool {
        matches!(self, Self::Primary | Self::Leaving | Self::Demoted)
    }
}

impl From<Side> for Role {
    fn from(side: Side) -> Self {
        match side {
            Side::Primary => Self::Primary,
            Side::Leaving { .. } => Self::Leaving,
            Side::Demoted { .. } => Self::Demoted,
            Side::Secondary { .. } => Self::Secondary,
            Side::Deposed => Self::Deposed,
        }
    }
}

pub fn standing(cluster: &Cluster, volume: &Volume) -> Result<Standing, Refusal> {
    let &Mirror { side, term, at_origin, began_at, .. } = mirror(volume)?;
    let (identity, cluster, nqn) = (volume.identity(), cluster.spec.id, volume.nqn.clone());
    Ok(Standing { identity, cluster, volume: volume.id, nqn, role: side.into(), term, at_origin, began_at })
}

pub fn mirror(volume: &Volume) -> Result<&Mirror, Refusal> {
    volume.protection.mirror.as_ref().ok_or_else(|| unfit(volume, "is not replicated"))
}

fn mirror_mut(volume: &mut Volume) -> &mut Mirror {
    volume.protection.mirror.as_mut().expect("the caller has looked")
}

/// This cluster's copy, for a call that has come through `pair`. No other pair's volumes are within its reach.
pub fn copy_for<'a>(cluster: &'a Cluster, pair: &str, identity: VolumeId) -> Result<Option<&'a Volume>, Refusal> {
    if cluster.is_recovering() {
        return Err(Refusal::Recovering);
    }
    match cluster.copy_of(identity) {
        Some(volume) if volume.protection.mirror.as_ref().is_none_or(|mirror| mirror.pair != pair) => {
            Err(unfit(volume, format!("of cluster {} is not replicated through this pair", cluster.spec.name)))
        }
        found => Ok(found),
    }
}

/// Ends the round that it is sending or receiving.
fn drop_round(volume: &mut Volume) {
    volume.agenda.transfers.retain(|_, (route, _)| !matches!(route, Route::Offer { .. } | Route::Pull { .. }));
}

fn cut_off_hosts(volume: &mut Volume) {
    (volume.hosts, volume.readers) = Default::default();
}

/// The volume once it knows where the other copy stands.
fn heard(volume: &Volume, other: &Standing) -> Volume {
    let mut volume = volume.clone();
    let mirror = mirror_mut(&mut volume);
    mirror.partner = Some((other.cluster, other.volume));
    if other.role.leads() && other.term > mirror.term {
        mirror.term = other.term;
        if mirror.side.leads() {
            let has_it_all = matches!(mirror.side, Side::Demoted { last, .. } if other.began_at == Some(last));
            mirror.side =
                if has_it_all { Side::Secondary { rests_on: None, is_complete: false } } else { Side::Deposed };
            drop_round(&mut volume);
            cut_off_hosts(&mut volume);
        }
    } else if mirror.side.leads() && other.term > mirror.term {
        // Replication was enabled anew, and the replica is from the time before.
        mirror.term = other.term;
        mirror.term = roles::next_term(mirror);
    }
    volume
}

/// The volume with the order to take a round's snapshot, and that snapshot.
fn take_round(cluster: &Cluster, volume: &Volume, id: SnapshotId, cut: Uuid) -> Result<(Volume, Snapshot), Refusal> {
    let name = format!("round.{id}");
    if cluster.snapshots.contains_key(&id) || cluster.snapshot_named(&name).is_some() {
        return Err(Refusal::Exists { kind: "snapshot", name, differs: "other contents".into() });
    }
    let number = cluster.rounds_of(volume.id).last().map_or(0, |(number, ..)| number + 1);
    let (volume, snapshot) = snapshots::begin(cluster, volume, id)?;
    Ok((volume, Snapshot { name: Some(name), purpose: Purpose::Round { number, cut }, ..snapshot }))
}
