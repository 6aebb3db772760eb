//! How things are, from which devices and heads are online.

use std::{cmp::Reverse, collections::BTreeSet};

use varve_types::{HeadState, NodeId};

use super::{
    redundancy::{self, Footing, Footings, Writable},
    tasks,
};
use crate::model::{Cluster, DeviceStatus, Fullness, Group, Volume};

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
    /// Open, with commands waiting for devices.
    Blocked,
    Closing,
    /// Assigned to a head that is offline.
    Offline,
}

impl Activity<'_> {
    /// What keeps the head from doing any work, as the rest of a sentence about it.
    pub fn hindrance(&self) -> Option<String> {
        match self {
            Self::Offline => Some("is offline".into()),
            Self::Blocked => Some("waits for devices that it cannot reach".into()),
            Self::Opening { waiting_for } if !waiting_for.is_empty() => Some(format!("cannot open it: {waiting_for}")),
            _ => None,
        }
    }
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
        _ if !volume.is_wanted() => Activity::Closing,
        _ if !volume.hosts.is_empty() && cluster.progress_of(volume).is_some_and(|progress| progress.is_locked) => {
            Activity::Opening { waiting_for: cluster.unwrapped.trouble.as_deref().unwrap_or_default() }
        }
        Some(HeadState::Serving { epoch }) if Some(*epoch) == open_epoch => Activity::Serving,
        Some(HeadState::Blocked { .. }) => Activity::Blocked,
        Some(HeadState::Closing) => Activity::Closing,
        Some(HeadState::Serving { .. } | HeadState::Resigned) | None => Activity::Opening { waiting_for: "" },
    }
}

/// What keeps the head from doing any work.
pub fn head_obstacle(cluster: &Cluster, volume: &Volume) -> Option<String> {
    let head = &cluster.nodes[&volume.head].name;
    activity(cluster, volume).hindrance().map(|why| format!("its head {head} {why}"))
}

pub fn of_group(cluster: &Cluster, group: &Group) -> Health {
    match redundancy::of_group(cluster, group) {
        ..0 => Health::Unavailable,
        left if left < group.layout.scheme.parity().into() || cluster.is_misplaced(group) => Health::Degraded,
        _ => Health::Ok,
    }
}

/// Judges volumes, and looks at the groups of a layout only once.
pub struct Assessor<'a> {
    cluster: &'a Cluster,
    footings: Footings<'a>,
}

impl<'a> Assessor<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, footings: Footings::new(cluster) }
    }

    pub fn health(&mut self, volume: &Volume) -> Health {
        self.problem(volume).map_or(Health::Ok, |problem| problem.health)
    }

    /// How many more failure domains may be lost for good without the volume losing data.
    pub fn tolerance(&mut self, volume: &Volume) -> u32 {
        let journal = redundancy::of_journal(self.cluster, volume).unwrap_or(i32::MAX);
        self.footings.of(volume).tolerance.min(journal).try_into().unwrap_or(0)
    }

    /// Whether its groups can be read and written.
    pub fn has_devices_for(&mut self, volume: &Volume) -> bool {
        let footing = self.footings.of(volume);
        footing.tolerance >= 0 && footing.writable != Writable::Nothing
    }

    /// The worst that is wrong with the volume.
    fn problem(&mut self, volume: &Volume) -> Option<Problem> {
        let cluster = self.cluster;
        let groups = groups_problem(volume, self.footings.of(volume));
        let problems = [head_problem(cluster, volume), groups, journal_problem(cluster, volume)];
        problems.into_iter().flatten().min_by_key(|problem| Reverse(problem.health))
    }
}

/// The least tolerance of any volume. Without volumes, what the default scheme would give.
pub fn tolerance(cluster: &Cluster) -> u32 {
    let mut assessor = Assessor::new(cluster);
    let least = cluster.volumes.values().map(|volume| assessor.tolerance(volume)).min();
    least.unwrap_or(cluster.spec.layout.scheme.parity().into())
}

/// All that is wrong with a cluster, worst first. Its health is that of the first.
pub fn problems(cluster: &Cluster) -> Vec<Problem> {
    if cluster.is_recovering() {
        return vec![unavailable(super::Refusal::Recovering.to_string())];
    }
    let mut problems: Vec<_> = lost_data(cluster)
        .chain(absences(cluster))
        .chain(strays(cluster))
        .chain(cluster.unwrapped.trouble.clone())
        .map(degraded)
        .collect();
    let layout = cluster.spec.layout;
    let is_default = |group: &&Group| match layout.scheme.parity() {
        0 => (group.layout.strip, group.layout.scheme.parity()) == (layout.strip, 0),
        _ => group.layout == layout,
    };
    if !cluster.groups.values().filter(is_default).any(|group| redundancy::is_writable(cluster, group)) {
        let health = if cluster.volumes.is_empty() { Health::Unavailable } else { Health::Degraded };
        let text = format!("too few failure domains are online for the default scheme {}", layout.scheme);
        problems.push(Problem { health, text });
    }
    let mut assessor = Assessor::new(cluster);
    let hidden = cluster.volumes.values().filter(|volume| volume.is_hidden);
    for volume in cluster.volume_names.values().map(|id| &cluster.volumes[id]).chain(hidden) {
        if let Some(Problem { health, text }) = assessor.problem(volume) {
            let kind = if volume.is_hidden { "the snapshots of deleted volume" } else { "volume" };
            problems.push(Problem { health, text: format!("{kind} {}: {text}", volume.name) });
        }
    }
    problems.sort_by_key(|problem| Reverse(problem.health));
    problems
}

/// It is no part of health, which is about redundancy and service.
pub fn capacity_warning(cluster: &Cluster) -> Option<String> {
    let (level, device, percent) = cluster.fullest()?;
    let (settings, device) = (cluster.spec.settings, cluster.device_name(device));
    let past = |name, threshold| format!("{device} is {percent}% full, past the {name} threshold of {threshold}%");
    match level {
        Fullness::Ok => None,
        Fullness::Warning => Some(past("warning", settings.warning_percent)),
        Fullness::Critical => Some(past("critical", settings.critical_percent)),
        Fullness::Full => Some(format!("{device} is full: writes that find no other room fail")),
    }
}

fn lost_data(cluster: &Cluster) -> impl Iterator<Item = String> {
    tasks::with_losses(cluster)
        .map(|task| format!("{} task {} found {} shard(s) beyond repair", task.work.kind(), task.id, task.tally.lost))
}

/// Nodes and devices that are down and still count.
fn absences(cluster: &Cluster) -> impl Iterator<Item = String> {
    let in_use = || cluster.devices.values().filter(|device| !device.removed);
    let needed: BTreeSet<_> = in_use().map(|device| device.node).collect();
    let written_off = |node: NodeId| {
        cluster.drained.contains(&node) || cluster.is_node_away_for(node, cluster.spec.settings.repair_grace)
    };
    let emptied: BTreeSet<_> = cluster.devices.values().filter(|d| d.removed).map(|device| device.node).collect();
    let counts = move |node: NodeId| needed.contains(&node) || !(emptied.contains(&node) || written_off(node));
    let nodes = cluster.nodes.values().filter(move |node| counts(node.id)).filter_map(|node| {
        let what = match cluster.is_told_to_stop(node.id) {
            true => "stopped",
            false if cluster.is_node_online(node.id) => return None,
            false => "offline",
        };
        Some(format!("node {} is {what}", node.name))
    });
    let devices = in_use().filter_map(|device| {
        let what = match cluster.device_status(device.id) {
            DeviceStatus::Online | DeviceStatus::Offline => return None,
            DeviceStatus::Stalled => "has stalled".to_owned(),
            DeviceStatus::Missing => "is missing".to_owned(),
            DeviceStatus::Failed(reason) => format!("has failed: {reason}"),
        };
        Some(format!("{} {what}", cluster.device_name(device.id)))
    });
    nodes.chain(devices)
}

/// Devices that nodes report and cannot use.
fn strays(cluster: &Cluster) -> impl Iterator<Item = String> {
    let online = cluster.presence.iter().filter(|(node, _)| cluster.is_node_online(**node));
    let reports = online.flat_map(|(node, presence)| presence.devices.values().map(move |report| (node, report)));
    reports.filter_map(|(node, report)| {
        let why = match cluster.devices.get(&report.id) {
            Some(device) if device.node == *node => return None,
            Some(device) => format!("it is a copy of one on {}", cluster.nodes[&device.node].name),
            None => "it is not on record".to_owned(),
        };
        Some(format!("device {} on {} is unused: {why}", report.path, cluster.nodes[node].name))
    })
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
        Activity::Opening { .. } | Activity::Closing if volume.hosts.is_empty() => None,
        // Every publication of a closed volume begins so, and no host has I/O waiting.
        Activity::Opening { waiting_for: "" } if volume.open_tenure().is_none() => None,
        Activity::Opening { waiting_for: "" } | Activity::Closing => Some(unavailable(format!("{head} is opening it"))),
        Activity::Offline | Activity::Blocked | Activity::Opening { .. } => {
            head_obstacle(cluster, volume).map(unavailable)
        }
    }
}

fn groups_problem(volume: &Volume, Footing { tolerance, writable }: Footing) -> Option<Problem> {
    let scheme = volume.layout.scheme;
    if tolerance < 0 {
        Some(unavailable(format!("more devices are down than scheme {scheme} tolerates")))
    } else if writable == Writable::Nothing {
        Some(unavailable("no group has all its devices online to take writes".into()))
    } else if tolerance < scheme.parity().into() {
        Some(degraded(format!("its data can take {tolerance} more failure(s), not {}", scheme.parity())))
    } else {
        (writable == Writable::Narrow).then(|| degraded(format!("it writes to groups narrower than {scheme}")))
    }
}

fn journal_problem(cluster: &Cluster, volume: &Volume) -> Option<Problem> {
    let journal = &volume.open_tenure()?.journal;
    let online = journal.members.iter().filter(|device| cluster.is_device_online(**device)).count();
    let text = format!("{online} of its {} journal devices are online", journal.members.len());
    if online < journal.write_quorum.into() {
        Some(unavailable(text))
    } else if online < journal.members.len() {
        Some(degraded(text))
    } else {
        let thin = journal.write_quorum <= volume.layout.scheme.parity();
        thin.then(|| degraded(format!("its writes are acknowledged at {} copies", journal.write_quorum)))
    }
}
