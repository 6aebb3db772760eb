//! Creating, growing and deleting volumes.

use std::collections::BTreeSet;

use varve_proto::{
    limits::{MAX_GROUPS, MAX_VOLUMES, MIN_VOLUME_BYTES},
    names::{check_distinct_name, check_name, volume_nqn},
};
use varve_types::{BLOCK_BYTES, Layout, MAX_VOLUME_BYTES, Scheme, StripSize, VolumeId};

use super::{
    Decision, Ensured, Refusal, check_room,
    clusters::{check_same_layout, find_pool},
    exports::Placer,
};
use crate::model::{Change, Cluster, Format, Record, Volume};

#[derive(Clone, Debug)]
pub struct NewVolume {
    pub id: VolumeId,
    pub name: String,
    pub size_bytes: u64,
    pub pool: String,
    /// These two in place of the pool's.
    pub scheme: Option<Scheme>,
    pub strip: Option<StripSize>,
    /// The name of the node that is to be its head, if it can.
    pub preferred_node: String,
}

impl NewVolume {
    pub fn new(id: VolumeId, name: &str, size_bytes: u64, pool: &str) -> Self {
        let (name, pool) = (name.into(), pool.into());
        Self { id, name, size_bytes, pool, scheme: None, strip: None, preferred_node: String::new() }
    }
}

pub fn find<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Volume, Refusal> {
    check_name("volume", name)?;
    cluster.volume_named(name).ok_or(Refusal::NotFound { kind: "volume", name: name.into() })
}

pub fn create(cluster: &Cluster, new: &NewVolume) -> Result<Decision<Ensured<VolumeId>>, Refusal> {
    check_distinct_name("volume", &new.name)?;
    let size_bytes = whole_blocks(new.size_bytes)?;
    let pool = find_pool(cluster, &new.pool)?;
    let layout =
        Layout { scheme: new.scheme.unwrap_or(pool.layout.scheme), strip: new.strip.unwrap_or(pool.layout.strip) };

    if let Some(existing) = cluster.volume_named(&new.name) {
        let exists = |differs| Err(Refusal::Exists { kind: "volume", name: new.name.clone(), differs });
        if existing.size_bytes != size_bytes {
            return exists(format!("a size of {} bytes and not {size_bytes}", existing.size_bytes));
        }
        if existing.pool != pool.id {
            return exists(format!("pool {} and not {}", cluster.pools[&existing.pool].name, pool.name));
        }
        check_same_layout("volume", &new.name, existing.layout, layout)?;
        return Ok(Decision::unchanged(cluster, Ensured { id: existing.id, created: false }));
    }

    if cluster.volumes.contains_key(&new.id) || cluster.tombstones.contains(&new.id) {
        return Err(Refusal::IdTaken(new.id));
    }
    check_room("volumes in a cluster", cluster.volumes.len(), MAX_VOLUMES)?;
    let needed = if layout.scheme.parity() == 0 { 1 } else { layout.scheme.width().into() };
    let present = cluster.domain_count();
    if present < needed {
        return Err(Refusal::TooFewDomains { scheme: layout.scheme, needed, present });
    }
    let placer = Placer::new(cluster);
    let preferred = cluster.node_named(&new.preferred_node).map(|node| node.id).filter(|node| placer.welcomes(*node));
    let head = preferred.map_or_else(|| placer.choose_head(layout.scheme), Ok)?;
    check_room("volumes on each node", cluster.load.heads.of(head), cluster.spec.settings.max_volumes_per_node)?;
    if cluster.groups_for(layout, head).next().is_none() {
        check_room("groups in a cluster", cluster.groups.len() + usize::from(layout.scheme.width()), MAX_GROUPS)?;
    }
    let most_copies = layout.scheme.parity() + 1;
    let mut volume = Volume {
        id: new.id,
        name: new.name.clone(),
        pool: pool.id,
        size_bytes,
        layout,
        min_copies: pool.min_copies.map_or(most_copies, |copies| copies.min(most_copies)),
        nqn: volume_nqn(new.id),
        head,
        successor: None,
        exports: Vec::new(),
        next_id_range: 0,
        rejournal: None,
        hosts: BTreeSet::new(),
        granted: None,
        activated: None,
        format: Format::Never,
        generation: 0,
    };
    placer.export_on(&mut volume, head);
    placer.add_standbys(&mut volume);
    Ok(Decision::put(cluster, Record::Volume(volume), Ensured { id: new.id, created: true }))
}

pub fn resize(cluster: &Cluster, name: &str, size_bytes: u64) -> Result<Decision<VolumeId>, Refusal> {
    let size_bytes = whole_blocks(size_bytes)?;
    let volume = find(cluster, name)?;
    if size_bytes < volume.size_bytes {
        return Err(Refusal::Shrink { name: name.into(), present: volume.size_bytes, asked: size_bytes });
    }
    Ok(update(cluster, Volume { size_bytes, ..volume.clone() }, volume.id))
}

/// The outcome is the volume as it was. With `only` set, a namesake with another id is left alone.
pub fn delete(
    cluster: &Cluster,
    name: &str,
    only: Option<VolumeId>,
    force: bool,
) -> Result<Decision<Option<Volume>>, Refusal> {
    check_name("volume", name)?;
    let Some(volume) = cluster.volume_named(name).filter(|volume| only.is_none_or(|id| id == volume.id)) else {
        // Its creation may still be on the way.
        let unborn = name.parse().ok().filter(|id| only.is_none() && !cluster.tombstones.contains(id));
        return Ok(Decision::new(
            cluster,
            unborn.map(|id| Change::Put(Record::Tombstone(id))).into_iter().collect(),
            None,
        ));
    };
    if !volume.hosts.is_empty() && !force {
        return Err(Refusal::Published { name: name.into(), hosts: volume.hosts.len() });
    }
    let changes = vec![Change::RemoveVolume(volume.id), Change::Put(Record::Tombstone(volume.id))];
    Ok(Decision::new(cluster, changes, Some(volume.clone())))
}

pub(super) fn update<T>(cluster: &Cluster, volume: Volume, outcome: T) -> Decision<T> {
    if cluster.volumes[&volume.id] == volume {
        return Decision::unchanged(cluster, outcome);
    }
    Decision::put(cluster, Record::Volume(volume), outcome)
}

fn whole_blocks(bytes: u64) -> Result<u64, Refusal> {
    if !(MIN_VOLUME_BYTES..=MAX_VOLUME_BYTES).contains(&bytes) {
        return Err(Refusal::Size { bytes });
    }
    Ok(bytes.next_multiple_of(BLOCK_BYTES.into()))
}
