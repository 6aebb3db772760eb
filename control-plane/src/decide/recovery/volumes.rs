//! Volumes, their snapshots and their pools, from their newest roots and labels.

use std::collections::{BTreeMap, BTreeSet};

use varve_proto::limits::MAX_NAME_BYTES;
use varve_types::{Action, Epoch, JournalSet, NodeId, OrderNumber, Outline, PoolId, SnapshotId, VolumeId};

use super::{
    Findings, is_stand_in, lenders_first,
    traces::{EpochTraces, Traces, VolumeTraces},
};
use crate::{
    decide::{Refusal, batch::Batch, clusters::DEFAULT_POOL, exports::Placer, tasks},
    model::{
        Activated, Agenda, Change, Cluster, ClusterSpec, Export, Keyring, Label, Loan, Outcome, Pool, Purpose, Record,
        Snapshot, SnapshotState, Tenure, Volume, Work,
    },
};

/// Epochs may have been granted that have left no trace on the devices that are here.
const EPOCH_MARGIN: u32 = 64;

struct Adoption<'a> {
    cluster: &'a Cluster,
    findings: &'a mut Findings,
    placer: Placer<'a>,
    pools: BTreeMap<String, PoolId>,
    volumes: BTreeMap<VolumeId, Volume>,
    snapshots: BTreeMap<SnapshotId, Snapshot>,
    /// On record, and no longer in their volume's root.
    vanished: BTreeSet<SnapshotId>,
}

pub(super) fn adopt(cluster: &Cluster, traces: &Traces, findings: &mut Findings) -> Result<(), Refusal> {
    let pools = cluster.pools.values().map(|pool| (pool.name.clone(), pool.id)).collect();
    let (volumes, snapshots, vanished) = (cluster.volumes.clone(), cluster.snapshots.clone(), BTreeSet::new());
    let mut adoption =
        Adoption { cluster, findings, placer: Placer::new(cluster), pools, volumes, snapshots, vanished };
    for (id, found) in traces.volumes.iter().filter(|(id, _)| !cluster.tombstones.contains(id)) {
        adoption.adopt(*id, found)?;
    }
    for volume in adoption.volumes.values_mut() {
        volume.agenda.transfers.clear();
        if volume.activated.is_some() && !traces.volumes.contains_key(&volume.id) {
            adoption
                .findings
                .warn(format!("volume {} is on record and on no device: it may have been deleted", volume.name));
            (volume.hosts, volume.readers) = Default::default();
        }
    }
    adoption.settle_names(traces);
    adoption.finish();
    Ok(())
}

impl Adoption<'_> {
    fn adopt(&mut self, id: VolumeId, found: &VolumeTraces) -> Result<(), Refusal> {
        let (recorded, newest) = (self.cluster.volumes.get(&id), found.epochs.get(&found.activated));
        let outline = newest.and_then(|newest| newest.state.outline.as_ref()).map(|(_, outline)| outline);
        let mut labels =
            found.epochs.range(..=found.activated).rev().filter_map(|(_, epoch)| epoch.state.label.as_ref());
        let label = labels.next().and_then(|(_, label)| Label::decode(label));
        let is_current =
            found.activated > Epoch(0) && recorded.is_none_or(|recorded| recorded.epoch() <= found.activated);
        let mut volume = match (label.filter(|_| is_current), recorded) {
            (Some(label), _) => self.labelled(id, label, outline, found)?,
            (None, Some(recorded)) => recorded.clone(),
            (None, None) if found.activated == Epoch(0) => return Ok(()),
            (None, None) => {
                self.findings.warn(format!("volume {id} has data and no label that can be read: it is left as it is"));
                return Ok(());
            }
        };
        if is_current {
            volume.activated = Some(self.activated(&volume, found.activated, newest));
        }
        if let Some(Activated { tenure, .. }) = volume.activated.clone() {
            let highest = volume.granted.as_ref().map_or(found.granted, |granted| granted.epoch.max(found.granted));
            volume.granted = Some(Tenure { epoch: Epoch(highest.0.saturating_add(EPOCH_MARGIN)), ..tenure });
        }
        self.findings.adopted_volumes += u64::from(recorded.is_none());
        // Only for the count of what each node has been given.
        self.placer.put(&mut Batch::default(), volume.clone());
        self.volumes.insert(id, volume);
        Ok(())
    }

    /// Without enough of that epoch's journal, the volume waits for it in place of opening as it once was.
    fn activated(&mut self, volume: &Volume, epoch: Epoch, found: Option<&EpochTraces>) -> Activated {
        let root = found.and_then(|found| found.root.clone());
        let is_exact =
            |it: &Activated| it.tenure.epoch == epoch && !it.tenure.journal.members.iter().copied().any(is_stand_in);
        if let Some(recorded) = volume.activated.clone().filter(is_exact) {
            return Activated { root: recorded.root.clone().or(root), ..recorded };
        }
        let (mut members, count, write_quorum) =
            found.and_then(|found| found.journal.clone()).unwrap_or((Vec::new(), 1, 1));
        if root.is_some() {
            members = self.cluster.devices.keys().copied().take(1).collect();
        } else if members.len() + usize::from(write_quorum) <= usize::from(count) {
            self.findings
                .warn(format!("volume {} cannot be opened: too few of its journal's devices are here", volume.name));
        }
        while root.is_none() && members.len() < count.into() {
            members.push(self.findings.stand_in(members.len()));
        }
        let journal = JournalSet { write_quorum: if root.is_some() { 1 } else { write_quorum }, members };
        Activated { tenure: Tenure { epoch, node: volume.head, journal }, recovered: Epoch(0), root }
    }

    /// A pool that has its name and no volume, as `default` has in a new record, gives way.
    fn pool(&mut self, pool: Pool) -> PoolId {
        let cluster = self.cluster;
        let is_unused =
            |id: PoolId| cluster.pools.contains_key(&id) && self.volumes.values().all(|volume| volume.pool != id);
        match self.pools.get(&pool.name).copied() {
            _ if cluster.pools.contains_key(&pool.id) && self.pools.values().any(|id| *id == pool.id) => {
                return pool.id;
            }
            Some(namesake) if !is_unused(namesake) => return namesake,
            Some(namesake) => self.findings.changes.push(Change::RemovePool(namesake)),
            None => {}
        }
        if pool.name == DEFAULT_POOL {
            self.findings.put(Record::Cluster(ClusterSpec { layout: pool.layout, ..cluster.spec.clone() }));
        }
        self.pools.insert(pool.name.clone(), pool.id);
        self.findings.put(Record::Pool(pool.clone()));
        pool.id
    }

    fn head_for(&self, label: &Label, exports: &[Export], found: &VolumeTraces) -> Result<NodeId, Refusal> {
        let cluster = self.cluster;
        let usual = match label.layout.scheme.parity() {
            0 => found.holders.iter().find_map(|device| Some(cluster.devices.get(device)?.node)),
            _ => exports.iter().map(|export| export.node).find(|node| cluster.is_node_online(*node)),
        };
        usual.map_or_else(|| self.placer.choose_head(label.layout.scheme), Ok)
    }

    fn labelled(
        &mut self,
        id: VolumeId,
        label: Label,
        outline: Option<&Outline>,
        found: &VolumeTraces,
    ) -> Result<Volume, Refusal> {
        let (cluster, recorded) = (self.cluster, self.cluster.volumes.get(&id));
        let export = |(name, ids): &(String, _)| {
            Some(Export { node: cluster.node_named(name)?.id, controller_ids: Clone::clone(ids) })
        };
        let exports: Vec<_> = label.exports.iter().filter_map(export).collect();
        let head = self.head_for(&label, &exports, found)?;
        let orders = recorded.map(|it| it.agenda.last_order).max(outline.map(|it| it.orders_done));
        let mut volume = Volume {
            id,
            name: label.name,
            pool: self.pool(label.pool),
            size_bytes: label
                .size_bytes
                .max(outline.map_or(0, |it| it.size_bytes))
                .max(recorded.map_or(0, |it| it.size_bytes)),
            layout: label.layout,
            min_copies: label.min_copies,
            nqn: label.nqn,
            head,
            successor: None,
            exports,
            next_id_range: recorded.map_or(0, |it| it.next_id_range),
            rejournal: None,
            hosts: label.hosts,
            granted: recorded.and_then(|it| it.granted.clone()),
            activated: recorded.and_then(|it| it.activated.clone()),
            format: recorded.map_or(label.format, |it| it.format.max(label.format)),
            generation: recorded.map_or(0, |it| it.generation),
            source: label.source,
            origin: label.origin.filter(|_| outline.is_none_or(|outline| outline.borrows)),
            is_hidden: label.is_hidden || recorded.is_some_and(|it| it.is_hidden),
            agenda: Agenda {
                last_order: orders.unwrap_or_default(),
                former_scheme: label.former_scheme,
                ..Agenda::default()
            },
            options: label.options,
            key: label.key,
            sharing: label.sharing,
            readers: label.readers,
            protection: label.protection,
        };
        let is_owed = |(number, _): &(OrderNumber, _)| outline.is_some_and(|outline| outline.orders_done < *number);
        if let Some((_, snapshot)) = label.revert.filter(is_owed) {
            volume.agenda.push(Action::Revert(snapshot));
        }
        if volume.protection.is_restoring {
            self.findings.warn(format!("volume {} was being restored: repeat that, or delete it", volume.name));
        }
        if volume.is_hidden {
            (volume.hosts, volume.readers, volume.protection.mirror) = Default::default();
            volume.agenda.push(Action::Retire);
        }
        self.placer.export_on(&mut volume, head);
        self.placer.add_standbys(&mut volume);
        match outline {
            Some(outline) => self.adopt_snapshots(&volume, &label.snapshots, outline),
            // Without a snapshot, a hidden volume would be taken for dead.
            None => label
                .snapshots
                .into_iter()
                .for_each(|snapshot| _ = self.snapshots.entry(snapshot.id).or_insert(snapshot)),
        }
        Ok(volume)
    }

    /// One that the label does not name was deleted a moment ago, or was taken for a clone. It gets a name all the same,
    /// since without one it would be deleted, and its clone may be among what has not been found.
    fn adopt_snapshots(&mut self, volume: &Volume, labelled: &[Snapshot], outline: &Outline) {
        let is_gone = |id: &SnapshotId| outline.snapshots.iter().all(|(other, _)| other != id);
        self.vanished.extend(self.cluster.snapshots_of(volume.id).map(|snapshot| snapshot.id).filter(is_gone));
        for (id, image) in &outline.snapshots {
            let unnamed = || Snapshot {
                id: *id,
                name: Some(format!("recovered.{id}")),
                volume: volume.id,
                created: self.cluster.now,
                size_bytes: volume.size_bytes,
                format: volume.format,
                group: None,
                state: SnapshotState::Ready,
                loan: Loan::None,
                purpose: Purpose::User,
            };
            let snapshot =
                labelled.iter().find(|it| (it.id, it.volume) == (*id, volume.id)).cloned().unwrap_or_else(unnamed);
            self.snapshots.insert(*id, Snapshot { loan: image.clone().map_or(Loan::None, Loan::Granted), ..snapshot });
        }
    }

    /// Of two with one name, that which more devices hold keeps it.
    fn settle_names(&mut self, traces: &Traces) {
        let weight = |id: VolumeId| std::cmp::Reverse(traces.volumes.get(&id).map_or(0, |found| found.holders.len()));
        let apart =
            |name: &str, id: String| format!("{}.{id:.8}", &name[..name.floor_char_boundary(MAX_NAME_BYTES - 9)]);
        let (mut volumes, mut taken): (Vec<_>, _) =
            (self.volumes.values_mut().filter(|it| !it.is_hidden).collect(), BTreeSet::new());
        volumes.sort_by_key(|volume| weight(volume.id));
        for volume in volumes.into_iter().filter(|volume| !taken.insert(volume.name.clone())) {
            let name = apart(&volume.name, volume.id.to_string());
            self.findings.warn(format!("two volumes are named {}: one is now {name}", volume.name));
            volume.name = name;
        }
        self.vanished
            .iter()
            .for_each(|id| _ = self.snapshots.entry(*id).and_modify(|it| (it.name, it.group) = (None, None)));
        let (mut snapshots, mut taken): (Vec<_>, _) = (self.snapshots.values_mut().collect(), BTreeSet::new());
        snapshots.sort_by_key(|snapshot| weight(snapshot.volume));
        for snapshot in snapshots {
            let id = snapshot.id.to_string();
            snapshot
                .name
                .iter_mut()
                .filter(|name| !taken.insert(name.to_string()))
                .for_each(|name| *name = apart(name, id.clone()));
        }
    }

    fn finish(mut self) {
        let cluster = self.cluster;
        let mut borrowed = BTreeSet::new();
        for volume in self.volumes.values_mut() {
            if volume.origin.take_if(|origin| !self.snapshots.contains_key(origin)).is_some() {
                self.findings.warn(format!("volume {} is a clone of one that was not found", volume.name));
            }
            volume.agenda.is_flattening = false;
            borrowed.extend(volume.origin);
        }
        for snapshot in self.snapshots.values_mut().filter(|snapshot| borrowed.contains(&snapshot.id)) {
            if self.vanished.remove(&snapshot.id) {
                (snapshot.state, snapshot.loan) =
                    (SnapshotState::Failed("it is no longer on the devices".into()), Loan::None);
            }
            // It is known now what it was kept for.
            snapshot.name.take_if(|name| *name == format!("recovered.{}", snapshot.id));
        }
        self.snapshots.retain(|id, _| !self.vanished.contains(id));

        let is_outdated = |work: &Work| {
            matches!(work, Work::Migrate { .. } | Work::Flatten(_) | Work::Recode(_) | Work::Backup { .. })
        };
        let outdated = cluster.running_tasks().filter(|task| is_outdated(&task.work));
        let mut tasks: Vec<_> =
            outdated.map(|task| task.ended(cluster.now, Outcome::Failed, "the cluster was recovered")).collect();
        for (volume, earlier) in self.volumes.values().filter(|volume| volume.agenda.former_scheme.is_some()).zip(0..) {
            let subject = format!("volume {} to {}", volume.name, volume.layout.scheme);
            tasks.push(tasks::new(cluster, earlier, Work::Recode(volume.id), subject));
        }
        // Otherwise every key would be wrapped again with one that may have been retired since.
        let current = cluster.keyring.current.map(|current| current.id);
        if current.is_some()
            && self.volumes.values().flat_map(|volume| &volume.key).any(|key| Some(key.wrapper) != current)
        {
            self.findings.put(Record::Keyring(Keyring { current: None, ..cluster.keyring.clone() }));
        }
        let is_new = |record: &Record| match record {
            Record::Volume(volume) => cluster.volumes.get(&volume.id) != Some(volume),
            Record::Snapshot(snapshot) => cluster.snapshots.get(&snapshot.id) != Some(snapshot),
            _ => true,
        };
        let records = lenders_first(self.volumes, self.snapshots)
            .into_iter()
            .filter(is_new)
            .chain(tasks.into_iter().map(Record::Task));
        self.findings
            .changes
            .extend(records.map(Change::Put).chain(self.vanished.into_iter().map(Change::RemoveSnapshot)));
    }
}
