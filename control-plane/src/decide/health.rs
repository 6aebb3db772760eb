//! How things are, from which devices and heads are online.
//!
//! The control plane knows nothing of segments, so it assumes that a volume has data in every group that it may use.

use std::{cmp::Reverse, collections::BTreeMap};

use varve_types::{HeadState, Layout, NodeId};

use crate::model::{Cluster, DeviceStatus, Group, Volume};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Ok,
    /// I/O works, with less redundancy than the scheme gives.
    Degraded,
    /// Some reads or writes have to wait.
    Unavailable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub health: Health,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity<'a> {
    Closed,
    /// `waiting_for` is empty unless the head has said.
    Opening {
        waiting_for: &'a str,
    },
    Serving,
    Closing,
    /// Assigned to a head that is offline.
    Offline,
}

/// Reports lag behind the record, so "serving" counts only for the epoch that the record shows open.
pub fn activity<'a>(cluster: &'a Cluster, volume: &Volume) -> Activity<'a> {
    if !volume.is_assigned() {
        return Activity::Closed;
    }
    if !cluster.is_node_online(volume.head) {
        return Activity::Offline;
    }
    let open_epoch = volume.open_tenure().map(|tenure| tenure.epoch);
    match cluster.head_report(volume).map(|report| &report.state) {
        Some(HeadState::Opening { waiting_for }) => Activity::Opening { waiting_for },
        _ if volume.hosts.is_empty() => Activity::Closing,
        Some(HeadState::Serving { epoch }) if Some(*epoch) == open_epoch => Activity::Serving,
        Some(HeadState::Closing) => Activity::Closing,
        Some(HeadState::Serving { .. } | HeadState::Blocked { .. } | HeadState::Resigned) | None => {
            Activity::Opening { waiting_for: "" }
        }
    }
}

pub fn of_group(cluster: &Cluster, group: &Group) -> Health {
    match group.slots.iter().filter(|device| !cluster.is_device_online(**device)).count() {
        0 if !cluster.is_retired(group) => Health::Ok,
        down if down <= group.layout.scheme.parity().into() => Health::Degraded,
        _ => Health::Unavailable,
    }
}

/// Judges volumes, and looks at the groups of a layout only once.
pub struct Assessor<'a> {
    cluster: &'a Cluster,
    layouts: BTreeMap<(Layout, Option<NodeId>), Option<Problem>>,
}

impl<'a> Assessor<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, layouts: BTreeMap::new() }
    }

    pub fn health(&mut self, volume: &Volume) -> Health {
        self.problem(volume).map_or(Health::Ok, |problem| problem.health)
    }

    /// Whether its groups can be read and written.
    pub fn has_devices_for(&mut self, volume: &Volume) -> bool {
        let cluster = self.cluster;
        let problem = self.layouts.entry((volume.layout, None)).or_insert_with(|| groups_problem(cluster, volume));
        problem.as_ref().is_none_or(|problem| problem.health < Health::Unavailable)
    }

    /// The worst that is wrong with the volume.
    fn problem(&mut self, volume: &Volume) -> Option<Problem> {
        let cluster = self.cluster;
        let key = (volume.layout, (volume.layout.scheme.parity() == 0).then_some(volume.head));
        let groups = self.layouts.entry(key).or_insert_with(|| groups_problem(cluster, volume)).clone();
        let problems = [head_problem(cluster, volume), groups, journal_problem(cluster, volume)];
        problems.into_iter().flatten().min_by_key(|problem| Reverse(problem.health))
    }
}

/// All that is wrong with a cluster, worst first. Its health is that of the first.
pub fn problems(cluster: &Cluster) -> Vec<Problem> {
    let mut problems = Vec::new();
    for node in cluster.nodes.values().filter(|node| !cluster.is_node_online(node.id)) {
        problems.push(degraded(format!("node {} is offline", node.name)));
    }
    for device in cluster.devices.values() {
        let what = match cluster.device_status(device.id) {
            DeviceStatus::Online | DeviceStatus::Offline => continue,
            DeviceStatus::Stalled => "has stalled".to_owned(),
            DeviceStatus::Missing => "is missing".to_owned(),
            DeviceStatus::Failed(reason) => format!("has failed: {reason}"),
        };
        problems.push(degraded(format!("device {} on {} {what}", device.path, cluster.nodes[&device.node].name)));
    }
    for (node, presence) in cluster.presence.iter().filter(|(node, _)| cluster.is_node_online(**node)) {
        for report in presence.devices.values() {
            let why = match cluster.devices.get(&report.id) {
                Some(device) if device.node == *node => continue,
                Some(device) => format!("it is a copy of one on {}", cluster.nodes[&device.node].name),
                None => "it is not on record".to_owned(),
            };
            problems.push(degraded(format!("device {} on {} is unused: {why}", report.path, cluster.nodes[node].name)));
        }
    }
    let layout = cluster.spec.layout;
    let writable =
        |node: &NodeId| cluster.groups_for(layout, *node).any(|group| of_group(cluster, group) == Health::Ok);
    if !cluster.nodes.keys().any(writable) {
        let health = if cluster.volumes.is_empty() { Health::Unavailable } else { Health::Degraded };
        let text = format!("too few failure domains are online for the default scheme {}", layout.scheme);
        problems.push(Problem { health, text });
    }
    let mut assessor = Assessor::new(cluster);
    for volume in cluster.volume_names.values().map(|id| &cluster.volumes[id]) {
        if let Some(Problem { health, text }) = assessor.problem(volume) {
            problems.push(Problem { health, text: format!("volume {}: {text}", volume.name) });
        }
    }
    problems.sort_by_key(|problem| Reverse(problem.health));
    problems
}

fn degraded(text: String) -> Problem {
    Problem { health: Health::Degraded, text }
}

fn unavailable(text: String) -> Problem {
    Problem { health: Health::Unavailable, text }
}

fn head_problem(cluster: &Cluster, volume: &Volume) -> Option<Problem> {
    let head = &cluster.nodes[&volume.head].name;
    match activity(cluster, volume) {
        Activity::Closed | Activity::Serving => None,
        Activity::Offline => Some(unavailable(format!("its head {head} is offline"))),
        Activity::Opening { .. } | Activity::Closing if volume.hosts.is_empty() => None,
        Activity::Opening { waiting_for: "" } | Activity::Closing => Some(unavailable(format!("{head} is opening it"))),
        Activity::Opening { waiting_for } => Some(unavailable(format!("{head} cannot open it yet: {waiting_for}"))),
    }
}

fn groups_problem(cluster: &Cluster, volume: &Volume) -> Option<Problem> {
    let scheme = volume.layout.scheme;
    let healths: Vec<_> =
        cluster.groups_for(volume.layout, volume.head).map(|group| of_group(cluster, group)).collect();
    if healths.contains(&Health::Unavailable) {
        Some(unavailable(format!("more devices are down than scheme {scheme} tolerates")))
    } else if !healths.contains(&Health::Ok) {
        Some(unavailable(format!("no {scheme} group has all its devices online to take writes")))
    } else if healths.contains(&Health::Degraded) {
        Some(degraded(format!("some {scheme} groups have a device down, or two in one failure domain")))
    } else {
        None
    }
}

fn journal_problem(cluster: &Cluster, volume: &Volume) -> Option<Problem> {
    let journal = &volume.open_tenure()?.journal;
    let online = journal.members.iter().filter(|device| cluster.is_device_online(**device)).count();
    let text = format!("{online} of its {} journal devices are online", journal.members.len());
    if online < journal.write_quorum.into() {
        Some(unavailable(text))
    } else {
        (online < journal.members.len()).then(|| degraded(text))
    }
}
