//! Replacing outdated pods, never more at once than the data can do without.

use k8s_openapi::api::core::v1::Pod;
use kube::{
    ResourceExt,
    api::{DeleteParams, ListParams, Preconditions},
    runtime::events::EventType,
};
use varve_crds::StorageCluster;
use varve_proto::v1;

use super::workload::{self, TEMPLATE_ANNOTATION, Wanted};
use crate::{
    Result,
    backend::Link,
    children::WORKLOAD_LABEL,
    context::Context,
    pods::{is_ready, worker},
};

#[derive(Clone, Debug)]
struct Worker {
    name: String,
    /// The name and uid of its pod, if that has to be replaced.
    outdated: Option<(String, Option<String>)>,
    is_ready: bool,
    is_leaving: bool,
    /// Whether any of its nodes is online.
    is_serving: bool,
}

/// The workers whose pods may go now, or else what the update waits for.
fn choose<'a>(workers: &'a [Worker], status: &v1::ClusterStatus, most: usize) -> Result<Vec<&'a Worker>, String> {
    let outdated = workers.iter().filter(|worker| worker.outdated.is_some() && !worker.is_leaving);
    // Replacing a pod that does nothing costs nothing, and is how a bad image is undone.
    let idle: Vec<_> = outdated.clone().filter(|worker| !worker.is_ready && !worker.is_serving).collect();
    if !idle.is_empty() {
        return Ok(idle);
    }
    if let Some(worker) = workers.iter().find(|worker| !worker.is_ready || !worker.is_serving) {
        return Err(format!("the pod on {}", worker.name));
    }
    if status.health() != v1::Health::Ok {
        return Err(format!("the cluster to be healthy ({})", status.problems.first().map_or("", String::as_str)));
    }
    // Without parity any restart pauses some volumes, and none loses data.
    Ok(outdated.take(most.min(status.tolerance as usize).max(1)).collect())
}

/// How many workers may be down without a pause: no more than leave m+1 failure domains to write to.
pub(super) fn limit(cluster: &StorageCluster, status: &v1::ClusterStatus) -> u32 {
    let spare = status.failure_domains.saturating_sub(u64::from(cluster.spec.scheme().1) + 1);
    u32::from(cluster.spec.max_concurrent_worker_restarts)
        .min(status.tolerance)
        .min(spare.try_into().unwrap_or(u32::MAX))
}

fn survey<'a>(wanted: &Wanted, pods: impl Iterator<Item = &'a Pod> + Clone, overview: &v1::Overview) -> Vec<Worker> {
    let of = |plan: &varve_crds::worker_plan::WorkerPlan| {
        let pod = pods.clone().find(|pod| worker(pod) == Some(&plan.worker));
        let is_outdated = |pod: &&Pod| {
            pod.annotations().get(TEMPLATE_ANNOTATION) != wanted.template.as_ref() || pod.uid() == plan.outdated_pod
        };
        Worker {
            name: plan.worker.clone(),
            outdated: pod.filter(is_outdated).map(|pod| (pod.name_any(), pod.uid())),
            is_ready: pod.is_some_and(is_ready),
            is_leaving: pod.is_some_and(|pod| pod.metadata.deletion_timestamp.is_some()),
            is_serving: overview
                .nodes
                .iter()
                .any(|node| node.online && plan.nodes.iter().any(|it| it.name == node.name)),
        }
    };
    // A worker that has yet to join holds no data, so it holds nobody up.
    let has_data = |plan: &varve_crds::worker_plan::WorkerPlan| plan.newcomers.len() < plan.nodes.len();
    wanted
        .plans
        .iter()
        .map(|plan| (has_data(plan), of(plan)))
        .filter(|(has_data, it)| *has_data || it.outdated.is_some())
        .map(|it| it.1)
        .collect()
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
    let workers = survey(wanted, cached.iter().map(|pod| &**pod), overview);
    let left = workers.iter().filter(|worker| worker.outdated.is_some()).count();
    if wanted.template.is_none() || left == 0 {
        return Ok(None);
    }
    if let Err(what) = choose(&workers, &status, 1) {
        return Ok(Some(format!("updating: {left} worker(s) to go, waiting for {what}")));
    }
    // The copies may not show the last restart yet. The pods are read first, so the status is no older than they are.
    let api = context.api::<Pod>();
    let pods = api.list(&ListParams::default().labels(&format!("{WORKLOAD_LABEL}={name}"))).await?;
    let status = link.client.get_status(v1::GetStatusRequest { cluster: cluster.name_any() }).await?;
    let workers = survey(wanted, pods.items.iter(), overview);
    for worker in choose(&workers, &status, limit(cluster, &status) as usize).unwrap_or_default() {
        let Some((pod, uid)) = worker.outdated.clone() else { continue };
        api.delete_opt(&pod, &DeleteParams::default().preconditions(Preconditions { uid, resource_version: None }))
            .await?;
        context
            .event(cluster, EventType::Normal, "RestartingWorker", &format!("replacing the pod on {}", worker.name))
            .await;
    }
    Ok(Some(format!("updating: {left} worker(s) to go")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A worker is current, outdated, leaving, new and starting, outdated and broken, or outdated with its kubelet away.
    fn chosen(workers: &str, health: v1::Health, tolerance: u32, most: usize) -> Option<String> {
        let worker = |(index, state): (usize, char)| Worker {
            name: index.to_string(),
            outdated: "olbk".contains(state).then(Default::default),
            is_ready: "co".contains(state),
            is_leaving: state == 'l',
            is_serving: "colk".contains(state),
        };
        let workers: Vec<_> = workers.chars().enumerate().map(worker).collect();
        let status = v1::ClusterStatus { health: health.into(), tolerance, ..Default::default() };
        Some(choose(&workers, &status, most).ok()?.iter().map(|worker| worker.name.as_str()).collect())
    }

    #[test]
    fn pods_go_only_as_far_as_the_data_allows() {
        use v1::Health::{Degraded, Ok};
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
        ] {
            assert_eq!(chosen(workers, health, tolerance, most).as_deref(), expected, "{workers}");
        }
    }
}
