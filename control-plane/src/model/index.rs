//! Ways into the records of volumes and snapshots. They are kept up as those change, so no decision has to search.

use std::collections::{BTreeMap, BTreeSet};

use varve_types::{Layout, NodeId, SnapshotId, VolumeId};

use super::{Cluster, Counts, Protection, Snapshot, Volume};

#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    exported: BTreeSet<(NodeId, VolumeId)>,
    snapshots: BTreeSet<(VolumeId, SnapshotId)>,
    clones: Counts<SnapshotId>,
    /// With the minimum of copies.
    layouts: Counts<(Layout, u8)>,
    /// Those with a backup policy or a mirror.
    protected: BTreeSet<VolumeId>,
    /// By the id of their original.
    replicas: BTreeSet<(VolumeId, VolumeId)>,
}

impl Index {
    pub(super) fn add_volume(&mut self, volume: &Volume) {
        self.exported.extend(volume.exports.iter().map(|export| (export.node, volume.id)));
        self.count(volume, 1);
        let Protection { backup_policies, mirror, original, .. } = &volume.protection;
        self.protected.extend((!backup_policies.is_empty() || mirror.is_some()).then_some(volume.id));
        self.replicas.extend(original.map(|original| (original, volume.id)));
    }

    pub(super) fn remove_volume(&mut self, volume: &Volume) {
        volume.exports.iter().for_each(|export| _ = self.exported.remove(&(export.node, volume.id)));
        self.count(volume, -1);
        self.protected.remove(&volume.id);
        self.replicas.remove(&(volume.identity(), volume.id));
    }

    fn count(&mut self, volume: &Volume, step: isize) {
        volume.origin.into_iter().for_each(|origin| self.clones.add(origin, step));
        self.layouts.add((volume.layout, volume.min_copies), step);
    }

    pub(super) fn add_snapshot(&mut self, snapshot: &Snapshot) {
        self.snapshots.insert((snapshot.volume, snapshot.id));
    }

    pub(super) fn remove_snapshot(&mut self, snapshot: &Snapshot) {
        self.snapshots.remove(&(snapshot.volume, snapshot.id));
    }
}

impl Cluster {
    /// In the order of their ids.
    pub fn exported_by(&self, node: NodeId) -> impl Iterator<Item = &Volume> {
        let [first, last] = [[0; 16], [0xff; 16]].map(|id| (node, VolumeId::from_bytes(id)));
        self.index.exported.range(first..=last).map(|(_, id)| &self.volumes[id])
    }

    /// Those without a name too.
    pub fn snapshots_of(&self, volume: VolumeId) -> impl Iterator<Item = &Snapshot> {
        let [first, last] = [[0; 16], [0xff; 16]].map(|id| (volume, SnapshotId::from_bytes(id)));
        self.index.snapshots.range(first..=last).map(|(_, id)| &self.snapshots[id])
    }

    /// Those with a backup policy or a mirror.
    pub fn protected(&self) -> impl Iterator<Item = &Volume> {
        self.index.protected.iter().map(|id| &self.volumes[id])
    }

    /// The volume with that id, or else the replica of it.
    pub fn copy_of(&self, identity: VolumeId) -> Option<&Volume> {
        let [first, last] = [[0; 16], [0xff; 16]].map(|id| (identity, VolumeId::from_bytes(id)));
        let ids = [&identity].into_iter().chain(self.index.replicas.range(first..=last).map(|(_, id)| id));
        ids.filter_map(|id| self.volumes.get(id)).find(|volume| !volume.is_hidden)
    }

    pub fn clone_count(&self, snapshot: SnapshotId) -> usize {
        self.index.clones.of(snapshot)
    }

    /// Each with the lowest minimum of copies among its volumes.
    pub fn layouts_in_use(&self) -> BTreeMap<Layout, u8> {
        // Of equal keys the last one stays.
        self.index.layouts.keys().rev().copied().collect()
    }
}
