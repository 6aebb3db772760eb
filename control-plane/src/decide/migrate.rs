//! Moving a volume's head to a node that an operator names.
//!
//! The node gets an export, the hosts get time to connect to it, and only then is the head asked to resign.

use std::{collections::BTreeMap, time::Duration};

use varve_proto::limits::MAX_VOLUMES_PER_HEAD;
use varve_types::{HeadState, NodeId, VolumeId};

use super::{
    Decision, Ensured, Refusal,
    batch::Batch,
    check_room,
    exports::Placer,
    health::{Activity, activity},
    members, tasks, volumes,
};
use crate::model::{Cluster, Outcome, Record, Task, TaskId, Volume, Work};

/// How long the new head may take to open the volume, on top of the task's patience.
const OPENING_TIME: Duration = Duration::from_secs(30);

pub(super) fn running(cluster: &Cluster) -> BTreeMap<VolumeId, &Task> {
    let volume = |task: &Task| if let Work::Migrate { volume, .. } = task.work { Some(volume) } else { None };
    cluster.running_tasks().filter_map(|task| Some((volume(task)?, task))).collect()
}

/// The outcome is the task, unless the volume is there already.
pub fn begin(
    cluster: &Cluster,
    name: &str,
    node: &str,
    patience: Duration,
) -> Result<Decision<Option<Ensured<TaskId>>>, Refusal> {
    let (volume, node) = (volumes::find(cluster, name)?, members::find_node(cluster, node)?);
    if let Some(task) = running(cluster).get(&volume.id) {
        return match task.work {
            Work::Migrate { to, .. } if to == node.id => {
                Ok(Decision::unchanged(cluster, Some(Ensured { id: task.id, created: false })))
            }
            _ => Err(Refusal::Migrating { name: name.into(), task: task.id.0 }),
        };
    }
    if volume.head == node.id && volume.successor.is_none() {
        return Ok(Decision::unchanged(cluster, None));
    }
    if volume.layout.scheme.parity() == 0 {
        return Err(Refusal::Immovable(name.into()));
    }
    if let Some(why) = unfitness(cluster, node.id) {
        return Err(Refusal::NodeUnfit { name: node.name.clone(), why });
    }
    check_room("volumes on a node", cluster.load.heads.of(node.id), MAX_VOLUMES_PER_HEAD)?;
    let work = Work::Migrate { volume: volume.id, to: node.id, patience };
    let (task, outcome) = tasks::start(cluster, work, format!("volume {name} to {}", node.name))?;
    Ok(Decision::put(cluster, task, Some(outcome)))
}

fn unfitness(cluster: &Cluster, node: NodeId) -> Option<&'static str> {
    let reasons = [
        (!cluster.is_node_online(node), "offline"),
        (cluster.is_stopping(node), "stopping"),
        (cluster.drained.contains(&node), "drained"),
        (cluster.is_suspended(node), "suspended"),
    ];
    reasons.into_iter().find_map(|(holds, why)| holds.then_some(why))
}

/// Why the head is not asked to resign yet, or why the new one does not serve.
pub(super) fn obstacle(cluster: &Cluster, volume: &Volume, to: NodeId) -> Option<String> {
    let node = &cluster.nodes[&to];
    if let Some(why) = unfitness(cluster, to) {
        return Some(format!("node {} is {why}", node.name));
    }
    if volume.head == to {
        let Some(HeadState::Opening { waiting_for }) = cluster.head_report(volume).map(|report| &report.state) else {
            return None;
        };
        return (!waiting_for.is_empty()).then(|| format!("{} cannot open the volume yet: {waiting_for}", node.name));
    }
    if volume.is_assigned() && !cluster.is_node_online(volume.head) {
        return Some("its head is offline".into());
    }
    if volume.is_assigned() && !cluster.can_be_taken_over(volume, cluster.online_domain_count()) {
        return Some("too few of the journal's devices are online".into());
    }
    if cluster.lacks_key(volume, to) {
        return Some(format!("{} lacks the volume's key, and the key store cannot be used", node.name));
    }
    let (served, reaching) = (cluster.hosts_on(volume, volume.head), cluster.hosts_on(volume, to));
    let host = served.difference(&reaching).next()?;
    Some(format!("host {host} has not connected to {} at {}", node.name, node.nvme_address))
}

pub(super) fn steer(cluster: &Cluster, batch: &mut Batch) {
    for task in cluster.running_tasks() {
        let Work::Migrate { volume, to, patience } = task.work else { continue };
        if batch.is_full() {
            return;
        }
        let end = |outcome, note: &str| Record::Task(task.ended(cluster.now, outcome, note));
        let Some(volume) = cluster.volumes.get(&volume) else {
            batch.put(end(Outcome::Failed, "the volume was deleted"));
            continue;
        };
        let obstacle = obstacle(cluster, volume, to);
        let under_way = volume.head == to || volume.successor.is_some();
        let limit = if under_way { patience + OPENING_TIME } else { patience };
        if volume.head == to && matches!(activity(cluster, volume), Activity::Serving | Activity::Closed) {
            batch.put(end(Outcome::Done, ""));
        } else if (under_way || obstacle.is_some()) && cluster.has_lasted(task.started, limit) {
            let why = obstacle.as_deref().unwrap_or("the new head has not opened the volume");
            batch.put(end(Outcome::Failed, &format!("after {} s, {why}", limit.as_secs())));
        } else if !volume.is_exported_by(to) {
            let mut volume = volume.clone();
            Placer::new(cluster).export_on(&mut volume, to);
            batch.put(Record::Volume(volume));
        } else if !under_way && obstacle.is_none() {
            if cluster.has_lasted(task.started, patience + OPENING_TIME) {
                batch.put(end(Outcome::Failed, "the head did not stay on the node"));
            } else {
                batch.put(Record::Volume(Volume { successor: Some(to), ..volume.clone() }));
            }
        }
    }
}
