//! Bringing a cluster's records up to what its devices hold, from an old copy of them or from none.
//!
//! - While a cluster is recovered no epoch is granted and nothing is steered, so the devices stand still.
//! - The devices win wherever they are newer. Nothing on them is deleted for being unknown, and no volume is rolled back.
//! - Every step can be repeated, and each transaction leaves the records consistent.

mod groups;
mod traces;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};

use varve_proto::limits::{MAX_CLONE_DEPTH, MAX_GROUPS};
use varve_types::{DeviceId, GroupId, PoolId, Sighting, SnapshotId, VolumeId};

use super::{Decision, Refusal, clusters};
use crate::model::{
    Change, Cluster, ClusterSpec, Device, Duty, Record, RecoveryRecord, RecoveryStage, Snapshot, State, Volume,
};

const MAX_WARNINGS: usize = 200;

#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// To be stored in this order. The last one ends the recovery.
    pub changes: Vec<Change>,
    pub adopted_volumes: u64,
    pub warnings: Vec<String>,
    stand_ins: BTreeSet<DeviceId>,
}

impl Findings {
    fn warn(&mut self, warning: String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(warning);
        }
    }

    fn put(&mut self, record: Record) {
        self.changes.push(Change::Put(record));
    }

    /// For a device that is known only to have been there. It is missing, so repair takes its place.
    fn stand_in(&mut self, position: usize) -> DeviceId {
        let mut id = [0xff; 16];
        id[15] = position.to_le_bytes()[0];
        self.stand_ins.insert(DeviceId::from_bytes(id));
        DeviceId::from_bytes(id)
    }
}

fn is_stand_in(device: DeviceId) -> bool {
    device.to_bytes()[..15] == [0xff; 15]
}

fn at_stage(cluster: Option<&Cluster>, stage: RecoveryStage) -> Change {
    let before = cluster.map(|cluster| cluster.provisions.recovery).unwrap_or_default();
    Change::Put(Record::Recovery(RecoveryRecord { stage: Some(stage), ..before }))
}

/// For a cluster that this control plane has.
pub fn begin(cluster: &Cluster) -> Decision<()> {
    let changes = (!cluster.is_recovering()).then(|| at_stage(Some(cluster), RecoveryStage::AwaitingDevices));
    Decision::new(cluster, changes.into_iter().collect(), ())
}

/// The cluster with that id, if there is one, unless its name or its id belongs to another.
fn namesake<'a>(state: &'a State, spec: &ClusterSpec) -> Result<Option<&'a Cluster>, Refusal> {
    let exists = |name: &str, differs| Err(Refusal::Exists { kind: "cluster", name: name.into(), differs });
    match state.clusters.values().find(|it| it.spec.name == spec.name || it.spec.id == spec.id) {
        Some(other) if other.spec.id != spec.id => {
            exists(&spec.name, format!("the id {}: recover into a new control plane", other.spec.id))
        }
        Some(other) if other.spec.name != spec.name => exists(&other.spec.name, "that id".into()),
        found => Ok(found),
    }
}

/// For one of which only the devices are left. It does nothing to one that is there.
pub fn begin_anew(state: &State, spec: ClusterSpec, default_pool: PoolId) -> Result<Decision<()>, Refusal> {
    if let Some(cluster) = namesake(state, &spec)? {
        return Ok(Decision::unchanged(cluster, ()));
    }
    let mut decision = clusters::create(state, spec, default_pool)?.map(drop);
    decision.changes.push(at_stage(None, RecoveryStage::AwaitingDevices));
    Ok(decision)
}

/// All that is stored of a cluster, each record after those that it names.
pub fn export(cluster: &Cluster) -> Vec<Record> {
    let recovery =
        Record::Recovery(RecoveryRecord { stage: Some(RecoveryStage::Importing), ..cluster.provisions.recovery });
    let mut records = cluster.groundwork();
    records.insert(1, recovery);
    records.extend(lenders_first(cluster.volumes.clone(), cluster.snapshots.clone()));
    records
}

/// What to store of an [`export`]. It is nothing for a cluster that is there whole, whose own records are newer.
pub fn import(state: &State, records: Vec<Record>) -> Result<Vec<Change>, Refusal> {
    let [Record::Cluster(spec), Record::Recovery(recovery), ..] = &records[..] else {
        return Err(Refusal::NotRecoverable("the backup does not begin with its cluster".into()));
    };
    if namesake(state, spec)?.is_some_and(|it| it.provisions.recovery.stage != Some(RecoveryStage::Importing)) {
        return Ok(Vec::new());
    }
    let done = Record::Recovery(RecoveryRecord { stage: Some(RecoveryStage::AwaitingDevices), ..*recovery });
    Ok(records.into_iter().chain([done]).map(Change::Put).collect())
}

/// Each volume is followed by its snapshots, and comes after the one that it borrows from.
fn lenders_first(volumes: BTreeMap<VolumeId, Volume>, snapshots: BTreeMap<SnapshotId, Snapshot>) -> Vec<Record> {
    let lender = |volume: &&Volume| volumes.get(&snapshots.get(&volume.origin?)?.volume);
    let depth = |id: VolumeId| std::iter::successors(volumes.get(&id), lender).take(MAX_CLONE_DEPTH + 2).count();
    let mut records: Vec<_> = (volumes.values().map(|it| ((depth(it.id), 0), Record::Volume(it.clone()))))
        .chain(snapshots.values().map(|it| ((depth(it.volume), 1), Record::Snapshot(it.clone()))))
        .collect();
    records.sort_by_key(|(order, _)| *order);
    records.into_iter().map(|(_, record)| record).collect()
}

/// What has to come about before the devices are surveyed.
pub fn obstacle(cluster: &Cluster, nodes: u32, force: bool) -> Option<String> {
    let online = || cluster.nodes.values().filter(|node| cluster.is_node_online(node.id));
    let is_awaited = |device: &&Device| {
        !device.removed
            && !is_stand_in(device.id)
            && device.duty == Duty::Active
            && !cluster.is_device_online(device.id)
    };
    if cluster.provisions.recovery.stage == Some(RecoveryStage::Importing) {
        return Some("its backup was not read to the end: repeat the command with it".into());
    }
    if online().count() < (nodes as usize).max(1) {
        return Some(format!("{} of its {nodes} nodes are online", online().count()));
    }
    if let Some(device) = cluster.devices.values().filter(|_| !force).find(is_awaited) {
        return Some(format!("{} is not online: bring it back, or force the recovery", cluster.device_name(device.id)));
    }
    online()
        .find(|node| !cluster.presence[&node.id].heads.is_empty())
        .map(|node| format!("node {} still has volumes open", node.name))
}

/// A device that has yet to answer the survey.
pub fn unheard(cluster: &Cluster) -> Option<DeviceId> {
    let has_answered =
        |device: &DeviceId| cluster.memo.survey.as_ref().is_some_and(|it| it.answers.contains_key(device));
    cluster.devices.keys().copied().find(|device| cluster.is_device_online(*device) && !has_answered(device))
}

pub fn conclude(cluster: &Cluster, answers: &BTreeMap<DeviceId, Vec<Sighting>>) -> Result<Findings, Refusal> {
    let (traces, mut findings) = (traces::Traces::gather(answers), Findings::default());
    groups::adopt(cluster, &traces, &mut findings);
    volumes::adopt(cluster, &traces, &mut findings)?;
    let last_seen = traces.groups.keys().chain(cluster.groups.keys()).max().copied().unwrap_or_default();
    let margin = u32::try_from(MAX_GROUPS).expect("it is small");
    let last_spent_group =
        GroupId(last_seen.max(cluster.provisions.recovery.last_spent_group).0.saturating_add(margin));
    findings.put(Record::Recovery(RecoveryRecord { stage: None, last_spent_group }));

    let model = cluster.devices.values().max_by_key(|device| device.size_bytes);
    let model = model.ok_or_else(|| Refusal::NotRecoverable("its nodes have no devices".into()))?;
    let stand_in = |id: &DeviceId| {
        let path = "(one that was away in a recovery)".into();
        Device { id: *id, path, duty: Duty::Active, removed: false, fresh: false, has_moved: false, ..*model }
    };
    let stand_ins: Vec<_> = findings.stand_ins.iter().map(stand_in).map(Record::Device).map(Change::Put).collect();
    findings.changes.splice(..0, stand_ins);
    Ok(findings)
}
