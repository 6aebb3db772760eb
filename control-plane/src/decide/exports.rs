//! Which nodes export a volume: its head, and up to two standbys in other failure domains.
//!
//! A host knows only the paths that it was given, so an export stays where it is while its node comes and goes.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use varve_proto::limits::{MAX_EXPORTS, MAX_HOSTS_PER_SUBSYSTEM, MAX_NODES, MAX_VOLUMES_PER_HEAD};
use varve_types::{NodeId, Scheme};

use super::{Refusal, batch::Batch, migrate};
use crate::model::{Cluster, Domain, Export, Load, Record, Volume};

/// Controller ids per export. Fifteen such ranges, from 1, stay below the ids that NVMe reserves.
const RANGE_IDS: u16 = 4096;
const RANGES: u16 = 15;
/// In a shared subsystem they belong to the node instead, whichever of the volumes it exports.
const SHARED_IDS: u16 = 63;
const _: () = assert!(MAX_NODES * (SHARED_IDS as usize) < 0xfff0 && MAX_HOSTS_PER_SUBSYSTEM < SHARED_IDS as usize);
/// How long hosts get to come back to a node, before its export is judged by who is connected.
const RECONNECT_TIME: Duration = Duration::from_secs(10);

/// Chooses nodes for one volume after another, and counts what it has given each.
pub(super) struct Placer<'a> {
    cluster: &'a Cluster,
    load: Load,
    ready: Vec<NodeId>,
    ready_domains: BTreeSet<Domain<'a>>,
    /// The nodes with a device, which can keep a journal copy at hand.
    equipped: BTreeSet<NodeId>,
}

impl<'a> Placer<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        let ready: Vec<_> = cluster.nodes.keys().copied().filter(|node| cluster.is_node_ready(*node)).collect();
        let devices = cluster.devices.values().filter(|device| cluster.is_device_ready(device.id));
        Self {
            cluster,
            load: cluster.load.clone(),
            ready_domains: ready.iter().map(|node| cluster.nodes[node].domain()).collect(),
            ready,
            equipped: devices.map(|device| device.node).collect(),
        }
    }

    pub(super) fn put(&mut self, batch: &mut Batch, volume: Volume) {
        self.load.replace(self.cluster.volumes.get(&volume.id), Some(&volume));
        batch.put(Record::Volume(volume));
    }

    pub(super) fn has_room(&self, node: NodeId) -> bool {
        self.load.heads.of(node) < MAX_VOLUMES_PER_HEAD
    }

    /// The ready node that heads the fewest volumes. One without a device is the last resort, and none at all for a
    /// volume that lives on its head.
    pub(super) fn choose_head(&self, scheme: Scheme) -> Result<NodeId, Refusal> {
        let head = (self.ready.iter().copied())
            .filter(|node| scheme.parity() > 0 || self.equipped.contains(node))
            .min_by_key(|node| {
                let name = &self.cluster.nodes[node].name;
                (!self.has_room(*node), !self.equipped.contains(node), self.load.heads.of(*node), name)
            })
            .ok_or(Refusal::NoHead)?;
        let full = Refusal::Limit { what: "volumes on each online node", limit: MAX_VOLUMES_PER_HEAD };
        if self.has_room(head) { Ok(head) } else { Err(full) }
    }

    /// Whether the node may be given a volume that could go elsewhere.
    pub(super) fn welcomes(&self, node: NodeId) -> bool {
        let limit = self.cluster.spec.settings.max_volumes_per_node;
        self.ready.contains(&node) && self.equipped.contains(&node) && self.load.heads.of(node) < limit
    }

    /// The standby that has the key and that the most hosts reach, and of those the one that heads the fewest volumes.
    pub(super) fn best_standby_where(&self, volume: &Volume, fit: impl Fn(NodeId) -> bool) -> Option<NodeId> {
        let cluster = self.cluster;
        let alive = |node: &NodeId| cluster.is_node_online(*node) && !cluster.is_stopping(*node);
        volume.standbys().filter(|node| alive(node) && self.has_room(*node) && fit(*node)).min_by_key(|node| {
            let reach = (cluster.lacks_key(volume, *node), Reverse(cluster.hosts_on(volume, *node).len()));
            (reach, cluster.sheds_heads(*node), self.load.heads.of(*node), &cluster.nodes[node].name)
        })
    }

    pub(super) fn best_standby(&self, volume: &Volume) -> Option<NodeId> {
        self.best_standby_where(volume, |_| true)
    }

    /// Makes sure that the node has an export. At the limit, it takes the place of the least useful standby.
    pub(super) fn export_on(&self, volume: &mut Volume, node: NodeId) {
        if volume.is_exported_by(node) {
            return;
        }
        if volume.exports.len() >= MAX_EXPORTS {
            let standbys = volume.standbys().filter(|node| Some(*node) != volume.successor);
            let worst = standbys.min_by_key(|node| self.worth(volume, *node));
            volume.exports.retain(|export| Some(export.node) != worst);
        }
        if volume.sharing.is_some() {
            let below = self.cluster.nodes[&node].number * SHARED_IDS;
            return volume.exports.push(Export { node, controller_ids: below + 1..=below + SHARED_IDS });
        }
        // A host may still hold a controller of an export that was dropped, so the ranges are used in turn.
        let taken =
            |range: &u16| volume.exports.iter().any(|export| export.controller_ids.start() / RANGE_IDS == *range);
        let mut ranges = (0..RANGES).map(|step| (volume.next_id_range % RANGES + step) % RANGES);
        let range = ranges.find(|range| !taken(range)).expect("there are more ranges than exports");
        volume.next_id_range = range + 1;
        volume.exports.push(Export { node, controller_ids: range * RANGE_IDS + 1..=(range + 1) * RANGE_IDS });
    }

    /// Adds standbys until two failure domains beside the head's have one that counts, as far as nodes allow.
    pub(super) fn add_standbys(&self, volume: &mut Volume) {
        while let Some(node) = self.missing_standby(volume) {
            self.export_on(volume, node);
        }
    }

    fn missing_standby(&self, volume: &Volume) -> Option<NodeId> {
        let covered = self.covered_domains(volume);
        if volume.layout.scheme.parity() == 0
            || covered.len() > Volume::STANDBYS
            || volume.exports.len() >= MAX_EXPORTS
            || self.ready_domains.is_subset(&covered)
        {
            return None;
        }
        // Without the shuffle, volumes with one head would tend to have the same standbys too.
        let shuffle = |node: &NodeId| (volume.id.0.as_u128() ^ node.0.as_u128()).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (self.ready.iter().copied())
            .filter(|node| !covered.contains(&self.cluster.nodes[node].domain()))
            .min_by_key(|node| (!self.equipped.contains(node), self.load.exports.of(*node), shuffle(node)))
    }

    /// The domains of the head and of the standbys that are there to stay.
    fn covered_domains(&self, volume: &Volume) -> BTreeSet<Domain<'a>> {
        let cluster = self.cluster;
        let staying = volume.standbys().filter(|node| !cluster.drained.contains(node) && !self.is_long_lost(*node));
        staying.chain([volume.head]).map(|node| cluster.nodes[&node].domain()).collect()
    }

    fn is_long_lost(&self, node: NodeId) -> bool {
        self.cluster.is_node_away_for(node, self.cluster.spec.settings.repair_grace)
    }

    /// Orders standbys, least useful first.
    fn worth(&self, volume: &Volume, node: NodeId) -> impl Ord + use<> {
        let cluster = self.cluster;
        let domain = cluster.nodes[&node].domain();
        let alone = volume.exports.iter().filter(|export| cluster.nodes[&export.node].domain() == domain).count() == 1;
        (cluster.is_node_online(node), !cluster.lacks_key(volume, node), alone, cluster.hosts_on(volume, node).len())
    }

    /// A standby that the volume is better off without.
    fn needless_standby(&self, volume: &Volume) -> Option<NodeId> {
        let cluster = self.cluster;
        // An export is not taken from a host that has no other way to the volume.
        let spare = |node: &NodeId| {
            cluster.hosts_on(volume, *node).is_empty()
                || cluster.hosts_on(volume, *node).is_subset(&cluster.hosts_on(volume, volume.head))
        };
        if let Some(drained) = volume.standbys().filter(|node| cluster.drained.contains(node)).find(spare) {
            return Some(drained);
        }
        if volume.standbys().count() <= Volume::STANDBYS {
            return None;
        }
        // Hosts that reach no export yet may know none but the old ones.
        let reached = volume.hosts.is_empty() || !cluster.hosts_on(volume, volume.head).is_empty();
        let replaced = volume.standbys().find(|node| self.is_long_lost(*node));
        if replaced.is_some() {
            return replaced.filter(|_| reached || volume.exports.len() >= MAX_EXPORTS - 1);
        }
        let steady = |export: &Export| {
            let node = cluster.watch.nodes.get(&export.node);
            node.is_some_and(|node| node.online && cluster.has_lasted(node.since, RECONNECT_TIME))
        };
        let worst = volume.standbys().min_by_key(|node| self.worth(volume, *node));
        worst.filter(|node| volume.exports.iter().all(steady) && spare(node))
    }
}

/// Gives volumes the standbys that they lack, and drops those that are drained, replaced or left over from a move.
pub(super) fn tend(cluster: &Cluster, batch: &mut Batch) {
    let (mut placer, migrating) = (Placer::new(cluster), migrate::running(cluster));
    for volume in cluster.restless() {
        if batch.is_full() {
            return;
        }
        if volume.successor.is_some() || migrating.contains_key(&volume.id) {
            continue;
        }
        if let Some(node) = placer.missing_standby(volume) {
            let mut volume = volume.clone();
            placer.export_on(&mut volume, node);
            placer.put(batch, volume);
        } else if let Some(node) = placer.needless_standby(volume) {
            let mut volume = volume.clone();
            volume.exports.retain(|export| export.node != node);
            // Dropping one that would be added again at once gains nothing.
            if cluster.drained.contains(&node) || placer.missing_standby(&volume).is_none() {
                placer.put(batch, volume);
            }
        }
    }
}
