//! Which volumes steering has to look at, so that a look costs no more in a large cluster than in a small one.
//!
//! A volume is *at ease* if no step of [`crate::decide::steer`] would change it or wait for a time on its account.
//! All others are *restless*, and so is one for which anything that [`Cluster::is_at_ease`] reads may have changed since
//! it was last observed. A step that comes to act on something new must add that to both.

use std::{collections::BTreeSet, mem};

use varve_types::{DeviceId, HeadState, NodeId, SnapshotId, VolumeId};

use super::{Change, Cluster, Duty, Loan, Record, Snapshot, SnapshotState, Tenure, Volume, VolumeWatch, WrappedKey};

#[derive(Clone, Debug, Default)]
pub(super) struct Attention {
    /// Until the next observation, also those that were removed.
    restless: BTreeSet<VolumeId>,
    /// As last observed.
    sound_nodes: BTreeSet<NodeId>,
    sound_devices: BTreeSet<DeviceId>,
    /// Of all nodes, whatever their state.
    domains: usize,
}

impl Cluster {
    pub fn restless(&self) -> impl Iterator<Item = &Volume> {
        self.attention.restless.iter().filter_map(|id| self.volumes.get(id))
    }

    /// Gives `look` the cluster as it would be if no volume were ever at ease. Tests compare the two.
    pub fn with_all_restless<T>(&mut self, look: impl FnOnce(&Self) -> T) -> T {
        let restless = mem::replace(&mut self.attention.restless, self.volumes.keys().copied().collect());
        let result = look(self);
        self.attention.restless = restless;
        result
    }

    /// Whether every volume that is passed over is still at ease. It holds right after an observation.
    pub fn is_attentive(&self) -> bool {
        let passed_over = |volume: &&Volume| !self.attention.restless.contains(&volume.id);
        self.volumes.values().filter(passed_over).all(|volume| {
            let mut seen = self.watch.volumes[&volume.id].clone();
            seen.observe(self, volume, self.online_domain_count()).is_none() && self.is_at_ease(volume, &seen)
        })
    }

    /// Before the change is applied.
    pub(super) fn attend_to(&mut self, change: &Change) {
        let owner = |snapshot: SnapshotId| self.snapshots.get(&snapshot).map(|snapshot| snapshot.volume);
        let lender = |volume: &VolumeId| owner(self.volumes.get(volume)?.origin?);
        let concerned = match change {
            Change::Put(Record::Volume(new)) => vec![Some(new.id), lender(&new.id), new.origin.and_then(owner)],
            Change::RemoveVolume(id) => vec![Some(*id), lender(id)],
            Change::Put(Record::Snapshot(new)) => vec![Some(new.volume)],
            Change::RemoveSnapshot(id) => vec![owner(*id)],
            // These may change which things fail together.
            Change::Put(Record::Node(_)) => self.volumes.keys().copied().map(Some).collect(),
            Change::Put(Record::Device(new)) if self.devices.get(&new.id).is_some_and(|old| old.node != new.node) => {
                self.volumes.keys().copied().map(Some).collect()
            }
            _ => Vec::new(),
        };
        self.attention.restless.extend(concerned.into_iter().flatten());
    }

    /// The volumes to observe now. Those that are then not at ease go back with [`Self::keep_restless`].
    pub(super) fn take_restless(&mut self) -> BTreeSet<VolumeId> {
        let is_sound = |device: &DeviceId| self.is_device_online(*device) && self.duty(*device) == Duty::Active;
        let now = Attention {
            restless: BTreeSet::new(),
            sound_nodes: self.nodes.keys().copied().filter(|node| self.is_node_ready(*node)).collect(),
            sound_devices: self.devices.keys().copied().filter(is_sound).collect(),
            domains: self.nodes.values().map(|node| node.domain()).collect::<BTreeSet<_>>().len(),
        };
        let Attention { mut restless, sound_nodes, sound_devices, .. } = mem::replace(&mut self.attention, now);
        self.presence.values_mut().for_each(|presence| restless.extend(mem::take(&mut presence.stirred)));
        for node in sound_nodes.difference(&self.attention.sound_nodes) {
            restless.extend(self.exported_by(*node).map(|volume| volume.id));
        }
        let ailing = &sound_devices - &self.attention.sound_devices;
        if !ailing.is_empty() {
            let leans_on_one = |volume: &&Volume| {
                volume.open_tenure().is_some_and(|open| open.journal.members.iter().any(|it| ailing.contains(it)))
            };
            restless.extend(self.volumes.values().filter(leans_on_one).map(|volume| volume.id));
        }
        restless
    }

    pub(super) fn keep_restless(&mut self, volumes: BTreeSet<VolumeId>) {
        self.attention.restless = volumes;
    }

    /// `seen` is up to date.
    pub(super) fn is_at_ease(&self, volume: &Volume, seen: &VolumeWatch) -> bool {
        let has_key = |key: &WrappedKey| volume.hosts.is_empty() || self.unwrapped.keys.contains_key(&key.id);
        let waits = |state: &HeadState| matches!(state, HeadState::Opening { .. } | HeadState::Blocked { .. });
        !volume.is_hidden
            && volume.agenda.is_empty()
            && volume.successor.is_none()
            && volume.rejournal.is_none()
            && seen.is_blank()
            && volume.key.as_ref().is_none_or(has_key)
            && self.head_report(volume).is_none_or(|report| !waits(&report.state))
            && self.progress_of(volume).is_none_or(|progress| progress.orders_done <= volume.agenda.last_order)
            && self.has_its_exports(volume)
            && self.has_its_journal(volume)
            && self.origin_of(volume).is_none_or(|origin| self.goes_on_borrowing(volume, origin))
            && self.snapshots_of(volume.id).all(|snapshot| self.needs_no_order(snapshot))
    }

    fn has_its_exports(&self, volume: &Volume) -> bool {
        let wanted = if volume.layout.scheme.parity() == 0 { 1 } else { 1 + Volume::STANDBYS };
        let nodes = || volume.exports.iter().map(|export| export.node);
        let domains: BTreeSet<_> = nodes().map(|node| self.nodes[&node].domain()).collect();
        nodes().all(|node| self.attention.sound_nodes.contains(&node))
            && volume.exports.len() <= wanted
            && domains.len() >= wanted.min(self.attention.domains)
    }

    fn has_its_journal(&self, volume: &Volume) -> bool {
        volume.open_tenure().is_none_or(|Tenure { journal, .. }| {
            let wanted = volume.most_journal_members().min(self.attention.domains).max(journal.write_quorum.into());
            journal.members.iter().all(|member| self.attention.sound_devices.contains(member))
                && self.count_domains(journal.members.iter().copied()) >= wanted
        })
    }

    /// A snapshot that is lent does not change for as long as it has a clone.
    fn goes_on_borrowing(&self, volume: &Volume, origin: &Snapshot) -> bool {
        origin.image().is_some()
            && volume.format >= origin.format
            && self.progress_of(volume).is_none_or(|progress| progress.borrows)
    }

    fn needs_no_order(&self, snapshot: &Snapshot) -> bool {
        match self.clone_count(snapshot.id) {
            0 => snapshot.name.is_some() && snapshot.loan == Loan::None,
            _ => snapshot.state == SnapshotState::Ready && snapshot.image().is_some(),
        }
    }
}
