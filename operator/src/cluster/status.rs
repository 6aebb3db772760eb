//! The control plane's report on a cluster, as its resource shows it.

use varve_crds::{
    StorageCluster,
    cluster::{Phase, StorageClusterStatus, Task},
};
use varve_proto::v1;

use super::rollout;
use crate::backend::word;

fn overprovisioning(cluster: &StorageCluster, overview: &v1::Overview, raw_bytes: u64) -> Option<String> {
    let (k, m) = cluster.spec.scheme();
    let bytes: u128 = overview.pools.iter().map(|pool| u128::from(pool.provisioned_bytes)).sum();
    let percent = (bytes * 100 * u128::from(k + m)).checked_div(u128::from(raw_bytes) * u128::from(k))?;
    [("critical", &cluster.spec.critical_threshold), ("warning", &cluster.spec.warning_threshold)].into_iter().find_map(
        |(level, threshold)| {
            let most = threshold.as_ref()?.provisioned_capacity.filter(|most| percent >= u128::from(*most))?;
            Some(format!("{level}: the volumes' sizes have reached {most}% of the devices"))
        },
    )
}

pub(super) fn describe(
    cluster: &StorageCluster,
    overview: &v1::Overview,
    before: StorageClusterStatus,
) -> StorageClusterStatus {
    let report = overview.status.clone().unwrap_or_default();
    let runs = |kind: &str| report.tasks.iter().any(|task| task.kind == kind);
    let is_shut_down = overview.nodes.iter().all(|node| !node.online) && overview.nodes.iter().any(|node| node.stopped);
    let phase = match report.health() {
        _ if is_shut_down => Phase::Suspended,
        v1::Health::Unavailable | v1::Health::Unspecified => Phase::Unavailable,
        _ if runs("drain") => Phase::Shrinking,
        _ if runs("rebalance") => Phase::Rebalancing,
        v1::Health::Degraded => Phase::Degraded,
        v1::Health::Ok => Phase::Online,
    };
    let task = |task: &v1::Task| Task {
        id: task.id.to_string(),
        r#type: Some(task.kind.clone()),
        status: Some(if task.state() == v1::TaskState::Waiting { "suspended" } else { "running" }.into()),
        retry: None,
    };
    StorageClusterStatus {
        phase: Some(phase),
        status: Some(word(report.health().as_str_name())),
        rebalancing: Some(runs("rebalance")),
        max_fault_tolerance: Some(report.tolerance),
        max_concurrent_worker_restarts: Some(rollout::limit(cluster, &report)),
        tasks: (!report.tasks.is_empty()).then(|| report.tasks.iter().map(task).collect()),
        message: report.problems.first().cloned().or_else(|| overprovisioning(cluster, overview, report.raw_bytes)),
        ..before
    }
}
