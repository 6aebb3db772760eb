//! Creating, growing and deleting volumes, within their pools' limits.

use std::collections::{BTreeMap, BTreeSet};

use varve_proto::{
    limits::{MAX_GROUPS, MAX_LABEL_BYTES, MAX_LABELS, MAX_VOLUMES, MIN_VOLUME_BYTES},
    names::{check_distinct_name, check_name, shared_nqn, volume_nqn},
};
use varve_types::{Action, BLOCK_BYTES, Layout, MAX_VOLUME_BYTES, NodeId, Scheme, StripSize, VolumeId};

use super::{
    Decision, Ensured, Refusal, check_room, check_usable,
    clones::{self, CloneOf},
    clusters::{DEFAULT_POOL, check_same_layout, find_pool},
    exports::Placer,
    options, snapshots, total, unfit,
};
use crate::model::{
    Agenda, Change, Cluster, Format, Pool, Protection, Purpose, Record, SnapshotState, Volume, Wishes, WrappedKey,
};

#[derive(Clone, Debug)]
pub struct NewVolume {
    pub id: VolumeId,
    pub name: String,
    /// For a clone, 0 stands for the size of its source.
    pub size_bytes: u64,
    /// If empty, that of its source, or else the default one.
    pub pool: String,
    /// These two in place of the pool's.
    pub scheme: Option<Scheme>,
    pub strip: Option<StripSize>,
    /// The name of the node that is to be its head, if it can.
    pub preferred_node: String,
    pub clone_of: Option<CloneOf>,
    pub wishes: Wishes,
    /// A new one. Without it, a volume that turns out to need one is refused with [`Refusal::NeedsKey`].
    pub key: Option<WrappedKey>,
    pub labels: BTreeMap<String, String>,
}

impl NewVolume {
    pub fn new(id: VolumeId, name: &str, size_bytes: u64, pool: &str) -> Self {
        let (name, pool) = (name.into(), pool.into());
        let (scheme, strip, preferred_node, clone_of, wishes, key, labels) = Default::default();
        Self { id, name, size_bytes, pool, scheme, strip, preferred_node, clone_of, wishes, key, labels }
    }

    fn layout_or(&self, usual: Layout) -> Layout {
        Layout { scheme: self.scheme.unwrap_or(usual.scheme), strip: self.strip.unwrap_or(usual.strip) }
    }
}

pub fn find<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Volume, Refusal> {
    check_name("volume", name)?;
    cluster.volume_named(name).ok_or(Refusal::NotFound { kind: "volume", name: name.into() })
}

pub(super) fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Refusal> {
    let texts = || labels.iter().flat_map(|(key, value)| [key, value]);
    let fits = labels.len() <= MAX_LABELS && texts().map(String::len).sum::<usize>() <= MAX_LABEL_BYTES;
    if fits && !texts().any(|text| text.contains(char::is_control)) { Ok(()) } else { Err(Refusal::Labels) }
}

pub fn create(cluster: &Cluster, new: &NewVolume) -> Result<Decision<Ensured<VolumeId>>, Refusal> {
    check_distinct_name("volume", &new.name)?;
    check_labels(&new.labels)?;
    if let Some(existing) = cluster.volume_named(&new.name) {
        check_same(cluster, existing, new)?;
        return Ok(Decision::unchanged(cluster, Ensured { id: existing.id, created: false }));
    }
    let origin = new.clone_of.as_ref().map(|asked| clones::origin(cluster, asked)).transpose()?;
    let least = origin.as_ref().map_or(0, |origin| origin.snapshot.size_bytes);
    let size_bytes = whole_blocks(if new.size_bytes == 0 { least } else { new.size_bytes })?;
    if size_bytes < least {
        return Err(Refusal::SmallerThanSource { least, asked: size_bytes });
    }
    let (pool, usual) = match (&*new.pool, &origin) {
        ("", Some(origin)) => (&cluster.pools[&origin.owner.pool], origin.owner.layout),
        (name, _) => find_pool(cluster, if name.is_empty() { DEFAULT_POOL } else { name }).map(|it| (it, it.layout))?,
    };
    let layout = new.layout_or(usual);
    check_limits(cluster, pool, size_bytes, size_bytes)?;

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
    check_room_for_groups(cluster, layout, head)?;
    let (options, key) = options::for_new(cluster, new, pool, origin.as_ref().map(|origin| origin.owner))?;
    let sharing = options::sharing(cluster, new.id, pool, options);
    let mut volume = Volume {
        id: new.id,
        name: new.name.clone(),
        pool: pool.id,
        size_bytes,
        layout,
        min_copies: pool.min_copies_for(layout.scheme),
        nqn: sharing.map_or_else(|| volume_nqn(new.id), |sharing| shared_nqn(sharing.subsystem)),
        head,
        successor: None,
        exports: Vec::new(),
        next_id_range: 0,
        rejournal: None,
        hosts: BTreeSet::new(),
        granted: None,
        activated: None,
        format: origin.as_ref().map_or(Format::Never, |origin| origin.snapshot.format),
        generation: 0,
        source: origin.as_ref().map(|origin| origin.source),
        origin: origin.as_ref().map(|origin| origin.snapshot.id),
        is_hidden: false,
        agenda: Agenda::default(),
        options,
        key,
        sharing,
        readers: BTreeSet::new(),
        protection: Protection { labels: new.labels.clone(), ..Protection::default() },
    };
    placer.export_on(&mut volume, head);
    placer.add_standbys(&mut volume);
    let changes = origin.into_iter().flat_map(|origin| origin.changes).chain([Change::Put(Record::Volume(volume))]);
    Ok(Decision::new(cluster, changes.collect(), Ensured { id: new.id, created: true }))
}

fn check_same(cluster: &Cluster, existing: &Volume, new: &NewVolume) -> Result<(), Refusal> {
    let exists = |differs| Err(Refusal::Exists { kind: "volume", name: new.name.clone(), differs });
    if !CloneOf::fits(new.clone_of.as_ref(), cluster, existing.source) {
        return exists(if existing.source.is_some() { "another source" } else { "no source" }.into());
    }
    if let Some(has) = options::conflict(cluster, existing, new.wishes) {
        return exists(has);
    }
    let is_clone = new.clone_of.is_some();
    let size_bytes = whole_blocks(if is_clone && new.size_bytes == 0 { existing.size_bytes } else { new.size_bytes })?;
    if existing.size_bytes != size_bytes {
        return exists(format!("a size of {} bytes and not {size_bytes}", existing.size_bytes));
    }
    if is_clone && new.pool.is_empty() {
        return check_same_layout("volume", &new.name, existing.layout, new.layout_or(existing.layout));
    }
    let pool = find_pool(cluster, if new.pool.is_empty() { DEFAULT_POOL } else { &new.pool })?;
    if existing.pool != pool.id {
        return exists(format!("pool {} and not {}", cluster.pools[&existing.pool].name, pool.name));
    }
    check_same_layout("volume", &new.name, existing.layout, new.layout_or(pool.layout))
}

pub(super) fn check_room_for_groups(cluster: &Cluster, layout: Layout, head: NodeId) -> Result<(), Refusal> {
    match cluster.groups_for(layout, head).next() {
        Some(_) => Ok(()),
        None => {
            check_room("groups in a cluster", cluster.groups.len() + usize::from(layout.scheme.width()), MAX_GROUPS)
        }
    }
}

/// The sum of the sizes of its volumes, without the deleted ones.
pub fn provisioned_bytes(cluster: &Cluster, pool: &Pool) -> u64 {
    total(cluster.volumes.values().filter(|it| it.pool == pool.id && !it.is_hidden).map(|volume| volume.size_bytes))
}

/// For a volume that grows by `more` to `size_bytes`.
fn check_limits(cluster: &Cluster, pool: &Pool, size_bytes: u64, more: u64) -> Result<(), Refusal> {
    let name = || pool.name.clone();
    if let Some(limit) = pool.limits.max_volume_bytes.filter(|limit| size_bytes > *limit) {
        return Err(Refusal::VolumeOverLimit { name: name(), limit, asked: size_bytes });
    }
    match pool.limits.capacity_bytes.map(|limit| (limit, provisioned_bytes(cluster, pool))) {
        Some((limit, used)) if used.saturating_add(more) > limit => {
            Err(Refusal::PoolOverLimit { name: name(), limit, used, asked: more })
        }
        _ => Ok(()),
    }
}

pub fn resize(cluster: &Cluster, name: &str, size_bytes: u64) -> Result<Decision<VolumeId>, Refusal> {
    let size_bytes = whole_blocks(size_bytes)?;
    let volume = find(cluster, name)?;
    check_usable(volume)?;
    grow(cluster, volume, size_bytes).map(|grown| update(cluster, grown, volume.id))
}

pub(super) fn grow(cluster: &Cluster, volume: &Volume, size_bytes: u64) -> Result<Volume, Refusal> {
    let (name, size_bytes) = (&volume.name, whole_blocks(size_bytes)?);
    if size_bytes < volume.size_bytes {
        return Err(Refusal::Shrink { name: name.into(), present: volume.size_bytes, asked: size_bytes });
    }
    if size_bytes > volume.size_bytes {
        // The clone has its size already, and has to hold all that is cut.
        if cluster.snapshots_of(volume.id).any(|it| it.name.is_none() && it.state == SnapshotState::Taking) {
            return Err(unfit(volume, "is being cloned: try again in a moment"));
        }
        check_limits(cluster, &cluster.pools[&volume.pool], size_bytes, size_bytes - volume.size_bytes)?;
    }
    Ok(Volume { size_bytes, ..volume.clone() })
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
        let is_known = |id: &VolumeId| cluster.tombstones.contains(id) || cluster.volumes.contains_key(id);
        let unborn = name.parse().ok().filter(|id| only.is_none() && !is_known(id));
        return Ok(Decision::new(
            cluster,
            unborn.map(|id| Change::Put(Record::Tombstone(id))).into_iter().collect(),
            None,
        ));
    };
    if !volume.hosts.is_empty() && !force {
        return Err(Refusal::Published { name: name.into(), hosts: volume.hosts.len() });
    }
    Ok(Decision::new(cluster, removal(cluster, volume), Some(volume.clone())))
}

/// The snapshots that were taken for its backups and its replica go with it. Those stay.
pub(super) fn removal(cluster: &Cluster, volume: &Volume) -> Vec<Change> {
    if cluster.snapshots_of(volume.id).next().is_some() {
        let mut hidden = Volume { is_hidden: true, hosts: BTreeSet::new(), readers: BTreeSet::new(), ..volume.clone() };
        hidden.agenda.push(Action::Retire);
        hidden.agenda.is_flattening = false;
        hidden.agenda.transfers.clear();
        hidden.protection = Protection { labels: hidden.protection.labels, ..Protection::default() };
        let own = cluster.snapshots_of(volume.id).filter(|it| it.purpose != Purpose::User && it.name.is_some());
        return own.map(snapshots::deleted).chain([Change::Put(Record::Volume(hidden))]).collect();
    }
    vec![Change::RemoveVolume(volume.id), Change::Put(Record::Tombstone(volume.id))]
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
