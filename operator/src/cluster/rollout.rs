//! Replacing outdated pods, never more at once than the data can do without.
//!
//! A node that is not online may only be cut off from the control plane, and still serve hosts and peers.

use std::collections::BTreeSet;

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::{ResourceExt, runtime::events::EventType};
use varve_crds::{
    StorageCluster,
    worker_plan::{NodePlan, WorkerPlan},
};
use varve_proto::v1::{self, DeviceState, Health};

use super::workload::{self, TEMPLATE_ANNOTATION, Wanted};
use crate::{Result, backend::Link, context::Context, pods::worker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PodState {
    /// There is none, or its nodes' container does not run.
    Down,
    Leaving,
    /// It ran when its kubelet was last heard of.
    Unknown,
    Ready,
}

#[derive(Clone, Debug)]
struct Worker {
    name: String,
    /// The name and uid of its pod, if that has to be replaced.
    outdated: Option<(String, Option<String>)>,
    pod: PodState,
    created: Option<Time>,
    /// Whether any of its nodes has joined.
    has_data: bool,
    /// Whether any of its nodes is online.
    is_serving: bool,
    /// Whether all that have joined are, with all their devices.
    is_whole: bool,
    /// Whether the control plane knows any that is not online, and so does not call the cluster healthy.
    is_missed: bool,
    /// Whether its pod has run for the whole grace with a node that is not online.
    is_overdue: bool,
}

/// The outdated pods that may go though the cluster is not healthy, since the update may be what mends them.
fn broken<'a>(workers: &'a [Worker], status: &v1::ClusterStatus) -> Vec<&'a Worker> {
    let outdated = workers.iter().filter(|it| it.outdated.is_some() && it.pod != PodState::Leaving);
    let is_silent = |it: &&Worker| !it.is_serving && it.is_overdue;
    // The control plane counts every node that is not online as lost already.
    let is_available = status.volumes == 0 || matches!(status.health(), Health::Ok | Health::Degraded);
    let is_idle =
        |it: &&Worker| !it.is_serving && (it.pod == PodState::Down || !it.has_data || it.is_overdue && is_available);
    let idle: Vec<_> = outdated.clone().filter(is_idle).collect();
    if !idle.is_empty() {
        return idle;
    }
    // Each of the rest may be in use, so one goes, and only while no other worker is known to lack anything.
    let is_sound = |it: &Worker| !it.has_data || it.is_whole && it.pod == PodState::Ready;
    if status.tasks.iter().any(|task| task.kind == "repair" && task.state() == v1::TaskState::Running) {
        return Vec::new();
    }
    // If an earlier update has stopped at one of them, it is the youngest.
    if let Some(youngest) = outdated.clone().filter(is_silent).max_by_key(|it| &it.created) {
        let may_be_sound = |it: &Worker| is_sound(it) || it.outdated.is_some() && is_silent(&it);
        return workers.iter().all(may_be_sound).then_some(youngest).into_iter().collect();
    }
    let is_alone = |it: &&Worker| workers.iter().all(|other| other.name == it.name || is_sound(other));
    // The update may bring the disk without which a failed one cannot be made up for.
    let lacks_a_disk = |it: &Worker| it.is_serving && it.pod == PodState::Ready && !it.is_whole && !it.is_missed;
    outdated.filter(|it| it.is_overdue && it.is_missed || lacks_a_disk(it)).find(is_alone).into_iter().collect()
}

/// The workers whose pods may go now, or else what the update waits for.
fn choose<'a>(workers: &'a [Worker], status: &v1::ClusterStatus, most: usize) -> Result<Vec<&'a Worker>, String> {
    let broken = broken(workers, status);
    if !broken.is_empty() {
        return Ok(broken);
    }
    // A worker that has yet to join holds no data, so it holds nobody up.
    let counts = |it: &&Worker| it.has_data || it.outdated.is_some();
    let away = workers.iter().filter(counts).filter(|it| it.pod != PodState::Ready || !it.is_serving);
    if let Some(worker) = away.min_by_key(|it| it.outdated.is_some()) {
        return Err(format!("the pod on {}", worker.name));
    }
    if status.health() != Health::Ok {
        return Err(format!("the cluster to be healthy ({})", status.problems.first().map_or("", String::as_str)));
    }
    // Without parity any restart pauses some volumes, and none loses data.
    Ok(workers.iter().filter(|it| it.outdated.is_some()).take(most.min(status.tolerance as usize).max(1)).collect())
}

/// How many workers may be down without a pause: no more than leave m+1 failure domains to write to.
pub(super) fn limit(cluster: &StorageCluster, status: &v1::ClusterStatus) -> u32 {
    let spare = status.failure_domains.saturating_sub(u64::from(cluster.spec.scheme().1) + 1);
    u32::from(cluster.spec.max_concurrent_worker_restarts)
        .min(status.tolerance)
        .min(spare.try_into().unwrap_or(u32::MAX))
}

fn online<'a>(planned: &NodePlan, nodes: &'a [v1::Node]) -> Option<&'a v1::Node> {
    nodes.iter().find(|node| node.online && node.name == planned.name)
}

fn pod_of<'a>(plan: &WorkerPlan, pods: &[&'a Pod]) -> Option<&'a Pod> {
    pods.iter().copied().find(|pod| worker(pod) == Some(&plan.worker))
}

/// The uids of the pods that run with a node that is not online.
fn lacking(wanted: &Wanted, pods: &[&Pod], nodes: &[v1::Node]) -> impl Iterator<Item = String> {
    let plans = wanted.plans.iter().filter(|plan| plan.nodes.iter().any(|it| online(it, nodes).is_none()));
    plans.filter_map(|plan| pod_of(plan, pods).filter(|pod| workload::is_running(pod))?.uid())
}

fn survey(wanted: &Wanted, pods: &[&Pod], nodes: &[v1::Node], overdue: &BTreeSet<String>) -> Vec<Worker> {
    let of = |plan: &WorkerPlan| {
        let pod = pod_of(plan, pods);
        let is_outdated = |pod: &&Pod| {
            pod.annotations().get(TEMPLATE_ANNOTATION) != wanted.template.as_ref() || pod.uid() == plan.outdated_pod
        };
        let mut joined = plan.nodes.iter().filter(|it| !plan.newcomers.contains(&it.name));
        let is_well = |it: &v1::Device| matches!(it.state(), DeviceState::Online | DeviceState::Removed);
        Worker {
            name: plan.worker.clone(),
            outdated: pod.filter(is_outdated).map(|pod| (pod.name_any(), pod.uid())),
            pod: match pod {
                Some(pod) if pod.metadata.deletion_timestamp.is_some() => PodState::Leaving,
                Some(pod) if workload::is_ready(pod) => PodState::Ready,
                Some(pod) if workload::is_running(pod) => PodState::Unknown,
                _ => PodState::Down,
            },
            created: pod.and_then(|pod| pod.creation_timestamp()),
            has_data: joined.clone().next().is_some(),
            is_serving: plan.nodes.iter().any(|it| online(it, nodes).is_some()),
            is_whole: joined.all(|it| online(it, nodes).is_some_and(|node| node.devices.iter().all(is_well))),
            is_missed: nodes.iter().any(|node| !node.online && plan.nodes.iter().any(|it| it.name == node.name)),
            is_overdue: pod.and_then(|pod| pod.uid()).is_some_and(|uid| overdue.contains(&uid)),
        }
    };
    wanted.plans.iter().map(of).collect()
}

/// Returns how the update stands, unless there is none.
pub(super) async fn advance(
    cluster: &StorageCluster,
    wanted: &Wanted,
    overview: &v1::Overview,
    link: &Link,
    context: &Context,
) -> Result<Option<String>> {
    let (name, status) = (workload::name(cluster), overview.status.clone().unwrap_or_default());
    let cached = context.pods_of(&name);
    let pods: Vec<_> = cached.iter().map(|pod| &**pod).collect();
    let mut overdue = context.absences.overdue(&name, lacking(wanted, &pods, &overview.nodes));
    let workers = survey(wanted, &pods, &overview.nodes, &overdue);
    let left = workers.iter().filter(|worker| worker.outdated.is_some()).count();
    if wanted.template.is_none() || left == 0 {
        return Ok(None);
    }
    if let Err(what) = choose(&workers, &status, 1) {
        return Ok(Some(format!("updating: {left} worker(s) to go, waiting for {what}")));
    }
    // The copies may not show the last restart yet. The pods are read first, so the rest is no older than they are.
    let (api, _turn) = (context.api::<Pod>(), context.disruptions.lock().await);
    let pods = context.fresh_pods_of(&name).await?;
    let pods: Vec<_> = pods.iter().collect();
    let status = link.client.get_status(v1::GetStatusRequest { cluster: cluster.name_any() }).await?;
    let nodes = link.client.list_nodes(v1::ListNodesRequest { cluster: cluster.name_any() }).await?.nodes;
    overdue = &overdue & &lacking(wanted, &pods, &nodes).collect();
    let workers = survey(wanted, &pods, &nodes, &overdue);
    for worker in choose(&workers, &status, limit(cluster, &status) as usize).unwrap_or_default() {
        let Some((pod, uid)) = worker.outdated.clone() else { continue };
        api.delete_opt(&pod, &crate::context::only(uid)).await?;
        context
            .event(cluster, EventType::Normal, "RestartingWorker", &format!("replacing the pod on {}", worker.name))
            .await;
    }
    Ok(Some(format!("updating: {left} worker(s) to go")))
}

#[cfg(test)]
mod tests {
    use Health::{Degraded, Ok, Unavailable};

    use super::*;

    /// A worker's pod is current (c), current and starting (n), current and silent (m) or leaving (l). Or else it is
    /// outdated: well (o), crashing (b), with its kubelet away (k), that and silent (u), silent within the grace (g) or
    /// beyond it (s), that and the youngest (y), without one of its nodes (p), beside one that has yet to join (w),
    /// itself yet to join (j), or with a failed device (d).
    fn chosen(workers: &str, status: &v1::ClusterStatus, most: usize) -> Option<String> {
        let worker = |(index, state): (usize, char)| Worker {
            name: index.to_string(),
            outdated: (!"cnm".contains(state)).then(Default::default),
            pod: match state {
                'n' | 'b' => PodState::Down,
                'l' => PodState::Leaving,
                'k' | 'u' => PodState::Unknown,
                _ => PodState::Ready,
            },
            created: (state == 'y').then(|| Time(Default::default())),
            has_data: state != 'j',
            is_serving: "colkpwd".contains(state),
            is_whole: "colkw".contains(state),
            is_missed: "nmbugsyp".contains(state),
            is_overdue: "msypw".contains(state),
        };
        let workers: Vec<_> = workers.chars().enumerate().map(worker).collect();
        Some(choose(&workers, status, most).ok()?.iter().map(|worker| worker.name.as_str()).collect())
    }

    fn status(health: Health, tolerance: u32) -> v1::ClusterStatus {
        v1::ClusterStatus { health: health.into(), tolerance, volumes: 1, ..Default::default() }
    }

    #[test]
    fn pods_go_only_as_far_as_the_data_allows() {
        for (workers, health, tolerance, most, expected) in [
            ("cooo", Ok, 1, 1, Some("1")),
            ("oooo", Ok, 1, 3, Some("0")),
            ("oooooo", Ok, 2, 3, Some("01")),
            ("o", Ok, 0, 1, Some("0")),
            ("oooo", Degraded, 0, 1, None),
            ("looo", Ok, 1, 1, None),
            ("nooo", Ok, 1, 1, None),
            ("kkkk", Ok, 1, 1, None),
            ("boob", Degraded, 0, 1, Some("03")),
            ("ooojj", Ok, 1, 1, Some("34")),
        ] {
            assert_eq!(chosen(workers, &status(health, tolerance), most).as_deref(), expected, "{workers}");
        }
    }

    #[test]
    fn a_pod_that_lacks_nodes_goes_after_its_grace_unless_another_worker_is_down() {
        for (workers, health, expected) in [
            ("ogoo", Degraded, None),
            ("omoo", Degraded, None),
            ("osoo", Degraded, Some("1")),
            ("ossooo", Degraded, Some("12")),
            ("nsoooo", Degraded, Some("1")),
            // All of these may be serving, out of the control plane's sight.
            ("uuuu", Unavailable, None),
            ("syss", Unavailable, Some("1")),
            ("sgss", Unavailable, None),
            ("slss", Unavailable, None),
            ("snss", Unavailable, None),
            ("smss", Unavailable, None),
            ("ccsc", Unavailable, Some("2")),
            ("opoo", Degraded, Some("1")),
            ("cwoo", Degraded, None),
            ("oppo", Degraded, None),
            ("npoo", Degraded, None),
            ("lpoo", Degraded, None),
            ("cdc", Degraded, Some("1")),
            ("ddc", Degraded, None),
        ] {
            assert_eq!(chosen(workers, &status(health, 0), 1).as_deref(), expected, "{workers}");
        }
        let repair = v1::Task { kind: "repair".into(), state: v1::TaskState::Running.into(), ..Default::default() };
        assert_eq!(chosen("opoo", &v1::ClusterStatus { tasks: vec![repair], ..status(Degraded, 0) }, 1), None);
    }
}
