//! Since when things have been as they are. It is in memory only, so every wait starts again with the control plane.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use varve_types::{DeviceId, NodeId, VolumeId};

use super::{
    Cluster, DeviceStatus, Fullness, Outcome, Stage, TaskId, Volume, VolumeWatch,
    events::{Events, Severity},
};

/// The pace of a task is that of the last one to two such spans.
const PACE_SPAN: Duration = Duration::from_secs(15);
/// Progress comes in reports, so over a shorter span it looks like a burst.
const LEAST_PACE_SPAN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub struct Watch {
    pub nodes: BTreeMap<NodeId, NodeWatch>,
    devices: BTreeMap<DeviceId, (Condition, Duration)>,
    pub volumes: BTreeMap<VolumeId, VolumeWatch>,
    /// Of the running tasks.
    paces: BTreeMap<TaskId, Pace>,
    fullness: Fullness,
    /// The last observation before which a node was online, or else the first.
    pub last_heard: Duration,
    /// The highest task id seen, once there has been an observation.
    last_task: Option<TaskId>,
    pub events: Events,
    /// The soonest time, of those asked about since the last observation, that had not come.
    deadline: Cell<Option<Duration>>,
    /// A digest of the last state that was found to lack no group. It saves work and changes no decision.
    pub(crate) groups_complete: Cell<Option<u64>>,
}

#[derive(Clone, Copy, Debug)]
pub struct NodeWatch {
    pub online: bool,
    pub since: Duration,
    /// When a report last came.
    pub heard: Duration,
    /// When it last resigned a volume that it was asked to leave.
    pub resigned: Duration,
    reports: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Condition {
    Online,
    Offline,
    Stalled,
    Missing,
    Failed,
}

/// Bytes done, at two earlier times and now.
#[derive(Clone, Copy, Debug)]
struct Pace {
    marks: [(Duration, u64); 2],
    done_bytes: u64,
}

impl Cluster {
    /// Notes since when things have been as they are. `now` counts from an origin that outlasts restarts.
    pub fn observe(&mut self, now: Duration) {
        self.now = self.now.max(now);
        let mut watch = mem::take(&mut self.watch);
        watch.deadline.set(None);
        // While nobody is heard, it is likelier the control plane that is away, so no grace runs out.
        let was_deaf = !watch.nodes.values().any(|node| node.online);
        if !was_deaf || watch.last_task.is_none() {
            watch.last_heard = self.now;
        }
        watch.observe_nodes(self, was_deaf);
        watch.observe_devices(self, was_deaf);
        let mut restless = self.take_restless();
        watch.observe_volumes(self, &mut restless);
        self.keep_restless(restless);
        watch.observe_tasks(self);
        watch.observe_fullness(self);
        self.watch = watch;
    }

    /// Whether `span` has passed since `since`. If not, that moment is a candidate for [`Self::deadline`].
    pub fn has_lasted(&self, since: Duration, span: Duration) -> bool {
        let due = since.saturating_add(span);
        if due > self.now {
            self.watch.deadline.set(Some(self.watch.deadline.get().map_or(due, |other| other.min(due))));
        }
        due <= self.now
    }

    /// When the decisions made since the last observation would first come out differently by time alone.
    pub fn deadline(&self) -> Option<Duration> {
        self.watch.deadline.get()
    }

    pub fn is_node_away_for(&self, node: NodeId, span: Duration) -> bool {
        self.watch.nodes.get(&node).is_some_and(|node| !node.online && self.has_lasted(node.since, span))
    }

    /// Whether it has been other than online, in the way that it is now, for so long.
    pub fn is_device_away_for(&self, device: DeviceId, span: Duration) -> bool {
        let seen = self.watch.devices.get(&device);
        self.watch.nodes.values().any(|node| node.online)
            && seen.is_some_and(|(condition, since)| *condition != Condition::Online && self.has_lasted(*since, span))
    }

    /// At the pace that the task has had lately, if it has had any.
    pub fn time_for(&self, task: TaskId, bytes: u64) -> Option<Duration> {
        let Pace { marks: [(then, done_then), _], done_bytes } = *self.watch.paces.get(&task)?;
        let span = Some(self.now - then).filter(|span| *span >= LEAST_PACE_SPAN)?;
        let millis = span.as_millis().saturating_mul(bytes.into());
        let millis = millis.checked_div(done_bytes.saturating_sub(done_then).into())?;
        Some(Duration::from_millis(millis.try_into().ok()?))
    }

    /// For each task, the bytes done by its parts that are under way.
    pub fn bytes_under_way(&self) -> BTreeMap<TaskId, u64> {
        let mut bytes = BTreeMap::<TaskId, u64>::new();
        let mut add =
            |task, more| _ = bytes.entry(task).and_modify(|sum| *sum = sum.saturating_add(more)).or_insert(more);
        for group in self.groups.values() {
            for (slot, handover) in &group.handovers {
                if let (Some(task), Some(copy)) = (handover.task, self.copy_report(group, *slot)) {
                    add(task, copy.done_bytes);
                }
            }
        }
        if let Some((task, owing)) = self.running_scrub() {
            let reports = owing.iter().filter_map(|device| self.scrub_report(task.id, *device));
            reports.for_each(|report| add(task.id, report.done_bytes));
        }
        bytes
    }
}

impl Watch {
    fn observe_nodes(&mut self, cluster: &Cluster, was_deaf: bool) {
        let now = cluster.now;
        for node in cluster.nodes.values() {
            let presence = cluster.presence.get(&node.id);
            let online = presence.is_some_and(|presence| presence.stage == Stage::Online);
            let reports = presence.map_or(0, |presence| presence.reports);
            let unseen =
                NodeWatch { online: false, since: now, heard: Duration::ZERO, resigned: Duration::ZERO, reports: 0 };
            let seen = self.nodes.entry(node.id).or_insert(unseen);
            if seen.reports != reports {
                (seen.reports, seen.heard) = (reports, now);
            }
            if was_deaf {
                seen.since = now;
            }
            if seen.online != online {
                (seen.online, seen.since) = (online, now);
                let (severity, word) = if online { (Severity::Info, "online") } else { (Severity::Warning, "offline") };
                self.events.push(now, severity, format!("node_{word}"), format!("node {} is {word}", node.name));
            }
        }
    }

    fn observe_devices(&mut self, cluster: &Cluster, was_deaf: bool) {
        use Condition::*;
        let now = cluster.now;
        for &device in cluster.devices.keys() {
            let status = cluster.device_status(device);
            let condition = match status {
                DeviceStatus::Online => Online,
                DeviceStatus::Offline => Offline,
                DeviceStatus::Stalled => Stalled,
                DeviceStatus::Missing => Missing,
                DeviceStatus::Failed(_) => Failed,
            };
            let (before, since) = self.devices.entry(device).or_insert((Offline, now));
            let before = mem::replace(before, condition);
            let still_away = matches!((before, condition), (Offline | Stalled, Offline | Stalled));
            if was_deaf || (before != condition && !still_away) {
                *since = now;
            }
            // A node's coming and going is an event of its own.
            let (severity, kind, what) = match status {
                _ if before == condition || cluster.devices[&device].removed => continue,
                DeviceStatus::Offline => continue,
                DeviceStatus::Online if before == Offline => continue,
                DeviceStatus::Online => (Severity::Info, "device_online", "is back".to_owned()),
                DeviceStatus::Stalled => (Severity::Warning, "device_stalled", "has stalled".to_owned()),
                DeviceStatus::Missing => (Severity::Warning, "device_missing", "is missing".to_owned()),
                DeviceStatus::Failed(reason) => (Severity::Critical, "device_failed", format!("has failed: {reason}")),
            };
            self.events.push(now, severity, kind, format!("{} {what}", cluster.device_name(device)));
        }
    }

    /// Leaves in `restless` those that are not at ease.
    fn observe_volumes(&mut self, cluster: &Cluster, restless: &mut BTreeSet<VolumeId>) {
        let online_domains = cluster.online_domain_count();
        restless.retain(|id| match cluster.volumes.get(id) {
            Some(volume) => !cluster.is_at_ease(volume, self.observe_volume(cluster, volume, online_domains)),
            None => {
                self.volumes.remove(id);
                false
            }
        });
    }

    fn observe_volume(&mut self, cluster: &Cluster, volume: &Volume, online_domains: usize) -> &VolumeWatch {
        if volume.successor.is_some() && cluster.has_resigned(volume) {
            self.nodes.entry(volume.head).and_modify(|head| head.resigned = cluster.now);
        }
        let seen = self.volumes.entry(volume.id).or_insert_with(|| VolumeWatch::new(volume));
        if let Some(old) = seen.observe(cluster, volume, online_domains) {
            let (severity, kind, verb) = match cluster.is_node_online(old) {
                true => (Severity::Info, "head_moved", "moved"),
                false => (Severity::Warning, "failover", "failed over"),
            };
            let [old, new] = [old, volume.head].map(|node| &cluster.nodes[&node].name);
            self.events.push(cluster.now, severity, kind, format!("volume {} {verb} from {old} to {new}", volume.name));
        }
        seen
    }

    fn observe_tasks(&mut self, cluster: &Cluster) {
        let now = cluster.now;
        let under_way = cluster.running_tasks().next().map(|_| cluster.bytes_under_way()).unwrap_or_default();
        // A node that arrives reports all that it has done before, which says nothing of the pace.
        let arrival = self.nodes.values().any(|node| node.online && node.since == now);
        for task in cluster.tasks.values() {
            let (id, kind, subject) = (task.id, task.work.kind(), &task.subject);
            let is_new = self.last_task.is_some_and(|last| id > last);
            if is_new {
                let text = format!("task {id}: {kind} of {subject} began");
                self.events.push(now, Severity::Info, format!("{kind}_began"), text);
            }
            let Some(end) = &task.end else {
                let done_bytes = task.tally.bytes.saturating_add(under_way.get(&id).copied().unwrap_or(0));
                let still = Pace { marks: [(now, done_bytes); 2], done_bytes };
                let pace = self.paces.entry(id).or_insert(still);
                pace.done_bytes = done_bytes;
                if arrival || done_bytes <= pace.marks[0].1 {
                    *pace = still;
                } else if now - pace.marks[1].0 >= PACE_SPAN {
                    pace.marks = [pace.marks[1], (now, done_bytes)];
                }
                continue;
            };
            if self.paces.remove(&id).is_some() || is_new {
                let (severity, verb) = match end.outcome {
                    _ if task.tally.lost > 0 => (Severity::Critical, "found data lost"),
                    Outcome::Done => (Severity::Info, "is done"),
                    Outcome::Failed => (Severity::Warning, "has failed"),
                    Outcome::Cancelled => (Severity::Info, "is cancelled"),
                };
                let note = if end.note.is_empty() { String::new() } else { format!(": {}", end.note) };
                let text = format!("task {id}: {kind} of {subject} {verb}{note}");
                self.events.push(now, severity, format!("{kind}_ended"), text);
            }
        }
        self.last_task = Some(cluster.tasks.keys().next_back().copied().unwrap_or(TaskId(0)));
    }

    fn observe_fullness(&mut self, cluster: &Cluster) {
        let Some((level, device, percent)) = cluster.fullest() else { return };
        if mem::replace(&mut self.fullness, level) == level {
            return;
        }
        let (severity, kind) = match level {
            Fullness::Ok => (Severity::Info, "capacity_ok"),
            Fullness::Warning => (Severity::Warning, "capacity_warning"),
            Fullness::Critical => (Severity::Critical, "capacity_critical"),
            Fullness::Full => (Severity::Critical, "capacity_full"),
        };
        let text = format!("the fullest is {}, which is {percent}% full", cluster.device_name(device));
        self.events.push(cluster.now, severity, kind, text);
    }
}
