//! Restarting a cluster's nodes one after another, each once the volumes can do without it.

use std::sync::Arc;

use kube::ResourceExt;
use varve_crds::{StorageClusterOps, StorageNode, node::Phase as NodePhase, ops::cluster::Walk};
use varve_proto::v1::TaskState;

use super::{
    Plan, Turn,
    cluster::{Run, storage, withdraw_stops},
    plan,
    storage::{Storage, is_removed},
    wait_for, wait_unless,
};
use crate::{Error, Result, cluster::workload, context::Custom};

/// In the memo: the uid of the pod that the node had.
const POD: &str = "pod";

pub(super) static PLAN: Plan<StorageClusterOps> = plan![
    CheckingPeers(LONG, Allowed) => check_peers,
    ShuttingDownNode(LONG, TooLate) => shut_down,
    RefreshingPod(LONG, TooLate) => refresh_pod,
    AwaitingPod(BRIEF, TooLate) => await_pod,
    RestartingNode(BRIEF, TooLate) => restart,
    Rebalancing(LONG, Allowed) => await_rest;
    undo withdraw_stops
];

fn walk(run: &mut Run) -> &mut Walk {
    run.status.rolling_restart.get_or_insert_default()
}

fn resource_of(run: &Run, id: &str) -> Option<Arc<StorageNode>> {
    run.context.caches.nodes.select(|node| node.present_status().uuid.as_deref() == Some(id)).pop()
}

fn current(run: &Run) -> Result<(Storage, Arc<StorageNode>)> {
    let id = run.status.rolling_restart.as_ref().and_then(|walk| walk.nodes.get(walk.node_index));
    let node = id.and_then(|id| resource_of(run, id));
    Ok((storage(run)?, node.ok_or_else(|| Error::Refused("the StorageNode that was restarting is gone".into()))?))
}

async fn check_peers(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    let nodes = storage.settled_nodes().await?;
    if run.status.rolling_restart.is_none() {
        walk(run).nodes = nodes.iter().filter(|node| !is_removed(node)).map(|node| node.id.clone()).collect();
    }
    loop {
        let Walk { nodes: ids, node_index, skipped } = walk(run).clone();
        let Some(id) = ids.get(node_index) else {
            let skipped = skipped.map_or(0, |it| it.len());
            return Ok(Turn::Done(format!(
                "{} node(s) have restarted, and {skipped} were skipped",
                ids.len() - skipped
            )));
        };
        let stays = resource_of(run, id).is_some_and(|it| it.present_status().phase != Some(NodePhase::Removing));
        let node =
            nodes.iter().find(|it| it.id == *id && stays && it.online && !it.drained && it.stopped_for.is_empty());
        if let Some(node) = node {
            storage.await_spare(vec![node.name.clone()], Vec::new()).await?;
            return Ok(Turn::Next);
        }
        walk(run).skipped.get_or_insert_default().push(id.clone());
        walk(run).node_index += 1;
    }
}

async fn shut_down(run: &mut Run) -> Result<Turn> {
    let (storage, node) = current(run)?;
    storage.bring_down(&node, &run.reason(), false).await?;
    let refreshes = run.op.spec.rolling_restart.as_ref().is_some_and(|it| it.refresh_pods == Some(true));
    match storage.pod_on(&node.spec.worker_node).await?.and_then(|pod| pod.uid()).filter(|_| refreshes) {
        Some(uid) => {
            run.note(POD, uid);
            Ok(Turn::Next)
        }
        None => Ok(Turn::To("RestartingNode")),
    }
}

async fn refresh_pod(run: &mut Run) -> Result<Turn> {
    let (storage, node) = current(run)?;
    if let Some(pod) = storage.pod_on(&node.spec.worker_node).await?.filter(|it| it.uid().as_deref() == run.recall(POD))
    {
        storage.replace(&pod, false).await?;
    }
    Ok(Turn::Next)
}

async fn await_pod(run: &mut Run) -> Result<Turn> {
    let (storage, node) = current(run)?;
    let pod = storage.pod_on(&node.spec.worker_node).await?;
    let is_new = pod.is_some_and(|pod| pod.uid().as_deref() != run.recall(POD) && workload::is_running(&pod));
    wait_unless(
        is_new,
        storage.trouble(&node).unwrap_or(format!("waiting for a new pod on {}", node.spec.worker_node)),
    )?;
    Ok(Turn::Next)
}

async fn restart(run: &mut Run) -> Result<Turn> {
    let (storage, node) = current(run)?;
    storage.bring_up(&node, &run.reason()).await?;
    Ok(Turn::Next)
}

/// A task that waits may do so for a node that was down all along, and so is passed over.
async fn await_rest(run: &mut Run) -> Result<Turn> {
    let tasks = storage(run)?.status().await?.tasks;
    let task = tasks.iter().find(|it| it.state() == TaskState::Running && ["repair", "rebalance"].contains(&&*it.kind));
    run.advance_to(task.map_or(0, |task| task.done_bytes >> 30));
    wait_for(task.map(|task| format!("waiting for task {}, {} of {}", task.id, task.kind, task.subject)))?;
    walk(run).node_index += 1;
    Ok(Turn::To("CheckingPeers"))
}
