//! What a volume's root holds of its records, so that they can be made again from the devices.
//!
//! A label is a version byte and then postcard. It has nothing that changes as the volume opens, closes or moves.

use std::{collections::BTreeSet, ops::RangeInclusive, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use varve_types::{Action, Cue, Layout, OrderNumber, Plan, Scheme, Sharing, SnapshotId, VolumeId};

use super::{
    Cluster, Format, Loan, Membership, Options, Pool, PoolLimits, Protection, Side, Snapshot, SnapshotState, Source,
    Volume, WrappedKey,
};

const VERSION: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub name: String,
    /// Without its limits.
    pub pool: Pool,
    pub size_bytes: u64,
    pub layout: Layout,
    pub min_copies: u8,
    pub former_scheme: Option<Scheme>,
    /// It has to be done before a host sees the volume.
    pub revert: Option<(OrderNumber, SnapshotId)>,
    pub nqn: String,
    pub sharing: Option<Sharing>,
    pub format: Format,
    pub source: Option<Source>,
    pub origin: Option<SnapshotId>,
    pub is_hidden: bool,
    pub options: Options,
    pub key: Option<WrappedKey>,
    pub protection: Protection,
    pub hosts: BTreeSet<String>,
    pub readers: BTreeSet<String>,
    /// While it has hosts, since they know these paths. A node goes by its name.
    pub exports: Vec<(String, RangeInclusive<u16>)>,
    /// Those that have a name, as far as they fit.
    pub snapshots: Vec<Snapshot>,
}

impl Label {
    fn of(cluster: &Cluster, volume: &Volume) -> Option<Self> {
        let pool = cluster.pools.get(&volume.pool)?;
        let mut protection = volume.protection.clone();
        protection.backup_policies.values_mut().for_each(|since| *since = Duration::ZERO);
        if let Some(mirror) = &mut protection.mirror {
            mirror.synced_at = None;
            if let Side::Secondary { rests_on, is_complete } = &mut mirror.side {
                (*rests_on, *is_complete) = (None, false);
            }
        }
        let exports = volume.exports.iter().filter(|_| !volume.hosts.is_empty());
        let exports =
            exports.filter_map(|it| Some((cluster.nodes.get(&it.node)?.name.clone(), it.controller_ids.clone())));
        let snapshot = |snapshot: &Snapshot| Snapshot {
            name: snapshot.name.clone(),
            group: snapshot.group.as_ref().map(|group| Membership { name: group.name.clone(), cue: Cue::Abort }),
            // One that is in the root has been taken. One of a group counts only if all have.
            state: match snapshot.state {
                SnapshotState::Failed(_) => SnapshotState::Failed("it had failed before the recovery".into()),
                SnapshotState::Taking | SnapshotState::Cut if snapshot.group.is_some() => {
                    SnapshotState::Failed("its group was not complete".into())
                }
                _ => SnapshotState::Ready,
            },
            loan: Loan::None,
            ..*snapshot
        };
        Some(Self {
            name: volume.name.clone(),
            pool: Pool { name: pool.name.clone(), limits: PoolLimits::default(), ..*pool },
            size_bytes: volume.size_bytes,
            layout: volume.layout,
            min_copies: volume.min_copies,
            former_scheme: volume.agenda.former_scheme,
            revert: volume.agenda.orders.iter().rev().find_map(|(number, action)| match action {
                Action::Revert(snapshot) => Some((*number, *snapshot)),
                _ => None,
            }),
            nqn: volume.nqn.clone(),
            sharing: volume.sharing,
            format: volume.format,
            source: volume.source,
            origin: volume.origin,
            is_hidden: volume.is_hidden,
            options: volume.options,
            key: volume.key.clone(),
            protection,
            hosts: volume.hosts.clone(),
            readers: volume.readers.clone(),
            exports: exports.collect(),
            snapshots: cluster.snapshots_of(volume.id).filter(|it| it.name.is_some()).map(snapshot).collect(),
        })
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[VERSION])?).ok()
    }
}

impl Cluster {
    /// What the label would be with this record.
    pub fn label_for(&self, volume: &Volume) -> Arc<[u8]> {
        let Some(mut label) = Label::of(self, volume) else { return Arc::default() };
        loop {
            let bytes = postcard::to_extend(&label, vec![VERSION]).expect("it is plain data");
            // All else is bounded well below the limit.
            if bytes.len() <= Plan::MAX_LABEL_BYTES || label.snapshots.is_empty() {
                return bytes.into();
            }
            label.snapshots.truncate(label.snapshots.len() * 7 / 8);
        }
    }

    pub fn label_of(&self, volume: VolumeId) -> Arc<[u8]> {
        self.labels.get(&volume).cloned().unwrap_or_default()
    }

    /// After any change to what the label has.
    pub(super) fn relabel(&mut self, id: VolumeId) {
        self.unlabelled.remove(&id);
        let Some(volume) = self.volumes.get(&id) else {
            self.labels.remove(&id);
            return;
        };
        let label = self.label_for(volume);
        // One that was never opened has no data, unless it is a clone.
        let is_stale = || match volume.activated.as_ref().and_then(|activated| activated.root.as_ref()) {
            Some(root) => !label.is_empty() && !root.windows(label.len()).rev().any(|part| *part == *label),
            None => volume.origin.is_some(),
        };
        if !volume.is_assigned() && is_stale() {
            self.unlabelled.insert(id);
        }
        self.labels.insert(id, label);
    }
}
