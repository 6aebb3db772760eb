//! Running a node on another worker, to which its drives are moved. It keeps its name, its id and its data.

use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use varve_crds::{StorageNode, StorageNodeOps, names::ADDED_DEVICES_ANNOTATION, ops::node::Migrate};
use varve_proto::v1::DeviceState;

use super::{
    Plan, Turn, missing,
    node::{self, Run, subject, withdraw_stop},
    plan, require, wait_for, wait_unless,
};
use crate::{
    Result,
    cluster::{plan::added_devices, workload},
    context::Custom,
    workers,
};

/// In the memo: the worker that it leaves.
const ORIGIN: &str = "origin";

pub(super) static PLAN: Plan<StorageNodeOps> = plan![
    Preparing(LONG, Allowed) => prepare,
    Relocating(BRIEF, TooLate) => relocate,
    AwaitingNode(DAY, TooLate) => await_node,
    Promoting(BRIEF, TooLate) => promote;
    undo release
];

fn wish(run: &Run) -> Migrate {
    run.op.spec.migrate.clone().unwrap_or_default()
}

async fn prepare(run: &mut Run) -> Result<Turn> {
    let ((storage, node), name) = (subject(run)?, wish(run).target_worker_node);
    require(name != node.spec.worker_node, format!("the node is on {name} already"))?;
    let worker = run.context.caches.workers.get(&name).ok_or_else(|| missing("worker", &name))?;
    // Shards that were placed apart must not end up on one machine.
    let has_domains = storage.resource.spec.enable_failure_domains == Some(true);
    let is_in_the_way = |other: &StorageNode| {
        let fails_with_it = has_domains && other.spec.config.failure_domain == node.spec.config.failure_domain;
        (other.spec.worker_node == name && other.spec.cluster_ref == node.spec.cluster_ref)
            && other.present_status().phase != Some(varve_crds::node::Phase::Removed)
            && (!fails_with_it || other.spec.slot.unwrap_or(0) == node.spec.slot.unwrap_or(0))
    };
    if let Some(other) = run.context.caches.nodes.select(is_in_the_way).pop() {
        require(false, format!("{name} has the node {}, in that slot or another failure domain", other.name_any()))?;
    }
    wait_unless(
        workers::is_ready(&worker) && !workers::is_cordoned(&worker),
        format!("waiting for {name} to be ready"),
    )?;
    run.note(ORIGIN, &node.spec.worker_node);
    node::stop(run).await?;
    node::await_offline(run).await
}

async fn relocate(run: &mut Run) -> Result<Turn> {
    let ((_, node), Migrate { target_worker_node, new_ssd_pcie }) = (subject(run)?, wish(run));
    let with_the_new = |mut list: Vec<String>| {
        list.extend(new_ssd_pcie.iter().flatten().filter(|it| !list.contains(it)).cloned().collect::<Vec<_>>());
        list
    };
    let added = Some(with_the_new(added_devices(&node)).join(",")).filter(|it| !it.is_empty());
    // An empty list allows all, and must not be narrowed to the new ones.
    let allowed = node.spec.config.pcie_allow_list.clone().filter(|it| !it.is_empty()).map(with_the_new);
    let patch = json!({
        "metadata": {"annotations": {ADDED_DEVICES_ANNOTATION: added}},
        "spec": {"workerNode": target_worker_node, "config": {"pcieAllowList": allowed}},
    });
    run.context.api::<StorageNode>().patch(&node.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(Turn::Next)
}

/// Two machines must never have the drives open at once, so the node starts only when the old pod is gone for sure.
async fn await_node(run: &mut Run) -> Result<Turn> {
    let ((storage, node), target) = (subject(run)?, wish(run).target_worker_node);
    let origin = run.recall(ORIGIN).unwrap_or_default().to_owned();
    for (worker, is_to_have_it) in [(&origin, false), (&target, true)] {
        let plan = workload::plan_of(&storage.resource, worker, &run.context);
        let has_it = plan.iter().flat_map(|plan| &plan.nodes).any(|it| it.name == node.name_any());
        wait_unless(has_it == is_to_have_it, format!("waiting for the plan of {worker}"))?;
        let is_outdated = |pod: &_| plan.as_ref().is_none_or(|plan| plan.outdated_pod == ResourceExt::uid(pod));
        if let Some(pod) = storage.pod_on(worker).await?.filter(is_outdated) {
            // An update would wait for the cluster to be healthy, and so for this very node.
            storage.replace(&pod, node::is_forced(run)).await?;
            let hint = "if that worker is dead, give it the taint node.kubernetes.io/out-of-service";
            wait_unless(false, format!("waiting for the pod on {worker} to go; {hint}"))?;
        }
    }
    let is_running = storage.pod_on(&target).await?.is_some_and(|pod| workload::is_running(&pod));
    let is_there = is_running && storage.node(&node.name_any()).await?.stopped;
    wait_unless(is_there, storage.trouble(&node).unwrap_or(format!("waiting for the node's drives on {target}")))?;
    Ok(Turn::Next)
}

/// While the old pod may still run, the stop is all that keeps two machines off the drives.
async fn release(run: &mut Run) -> Result<()> {
    match run.step() {
        "Relocating" | "AwaitingNode" => {
            subject(run)?.0.leave_stopped(&run.op.spec.node_ref, &run.reason(), true).await.map(drop)
        }
        _ => withdraw_stop(run).await,
    }
}

async fn promote(run: &mut Run) -> Result<Turn> {
    let (storage, node) = subject(run)?;
    let devices = storage.bring_up(&node, &run.reason()).await?.devices;
    let lacking = devices.iter().find(|it| it.state() == DeviceState::Missing);
    wait_for(lacking.map(|it| format!("the node runs without its device {}", it.path)))?;
    Ok(Turn::Done(format!("the node runs on {}", node.spec.worker_node)))
}
