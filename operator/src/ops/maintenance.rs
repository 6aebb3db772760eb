//! Keeping a node stopped while its worker is drained and rebooted.
//!
//! From when it lets the worker go until that is back, it does without the control plane, whose pod may be evicted too.

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use varve_crds::{
    StorageNode, StorageNodeOps,
    ops::{Phase, node::Action},
};

use super::{
    Operation, Plan, Turn, missing,
    node::{self, Run, subject, withdraw_stop},
    plan, raised, wait_unless,
};
use crate::{Result, budgets, caches::Caches, context::Custom, workers};

// Keys of the memo.
const BOOT: &str = "boot";
/// The worker has been cordoned or has rebooted since the operation began.
const WAS_AWAY: &str = "wasAway";

pub(super) static PLAN: Plan<StorageNodeOps> = plan![
    Holding(DAY, Allowed) => hold,
    ShuttingDown(BRIEF, TooLate) => shut_down,
    Releasing(DAY, Allowed) => release,
    AwaitingHost(DAY, Allowed) => await_host,
    Restarting(BRIEF, TooLate) => restart,
    Cleanup(BRIEF, TooLate) => await_guard;
    undo withdraw_stop
];

/// Whether the node's worker must not be drained.
pub(crate) fn holds_worker(node: &StorageNode, caches: &Caches) -> bool {
    let status = node.present_status();
    let op = status.active_ops_ref.and_then(|name| caches.node_ops.get(&name));
    let progress = op.filter(|op| op.spec.action == Action::HostMaintenance).map(|op| op.progress());
    let step = progress.filter(|it| it.phase == Some(Phase::Running)).and_then(|it| it.step);
    match step.as_ref().map(|step| step.state.as_str()) {
        Some("Releasing" | "AwaitingHost") => false,
        Some(_) => true,
        // One that is down may be back in a moment.
        None => status.uuid.is_some() && status.phase != Some(varve_crds::node::Phase::Removed),
    }
}

fn boot_of(worker: &Node) -> String {
    worker.status.as_ref().and_then(|it| it.node_info.as_ref()).map(|it| it.boot_id.clone()).unwrap_or_default()
}

/// Returns the worker's name, and whether it has been away and is back.
fn watch_the_worker(run: &mut Run) -> Result<(String, bool)> {
    let name = &run.op.spec.node_ref;
    let name = run.context.caches.nodes.get(name).ok_or_else(|| missing("StorageNode", name))?.spec.worker_node.clone();
    let Some(worker) = run.context.caches.workers.get(&name) else { return Ok((name, false)) };
    let has_rebooted = *run.progress.memo.entry(BOOT.into()).or_insert(boot_of(&worker)) != boot_of(&worker);
    if has_rebooted || workers::is_cordoned(&worker) || raised::is_raised(&run.op) {
        run.note(WAS_AWAY, true);
    }
    Ok((name, run.recall(WAS_AWAY).is_some() && !workers::is_cordoned(&worker) && workers::is_ready(&worker)))
}

async fn hold(run: &mut Run) -> Result<Turn> {
    if let (worker, true) = watch_the_worker(run)? {
        return Ok(Turn::Moot(format!("{worker} is no longer cordoned")));
    }
    let (storage, node) = subject(run)?;
    if !node::is_forced(run) {
        storage.await_sight_of(&node).await?;
    }
    node::stop(run).await
}

async fn shut_down(run: &mut Run) -> Result<Turn> {
    watch_the_worker(run)?;
    node::await_offline(run).await
}

async fn release(run: &mut Run) -> Result<Turn> {
    let (worker, is_back) = watch_the_worker(run)?;
    let is_guarded = budgets::is_guarded(&worker, &run.context);
    wait_unless(is_back || !is_guarded, format!("waiting until no storage node holds {worker} back"))?;
    Ok(Turn::Next)
}

async fn await_host(run: &mut Run) -> Result<Turn> {
    let (worker, is_back) = watch_the_worker(run)?;
    let takes_it_away = |op: &StorageNodeOps| {
        op.spec.node_ref == run.op.spec.node_ref
            && matches!(op.spec.action, Action::Remove | Action::Migrate)
            && !op.has_ended()
    };
    // The worker may never be back.
    if !is_back && let Some(other) = run.context.caches.node_ops.select(takes_it_away).pop() {
        subject(run)?.0.leave_stopped(&run.op.spec.node_ref, &run.reason(), true).await?;
        return Ok(Turn::Moot(format!("it has made way for {}, and leaves the node shut down", other.name_any())));
    }
    wait_unless(is_back, format!("{worker} may be drained and rebooted; the node starts once it is uncordoned"))?;
    Ok(Turn::Next)
}

/// A node that was shut down before stays so.
async fn restart(run: &mut Run) -> Result<Turn> {
    let (storage, node) = subject(run)?;
    if storage.withdraw(&run.op.spec.node_ref, &run.reason()).await?.stopped_for.is_empty() {
        storage.await_online(&node).await?;
    }
    Ok(Turn::Next)
}

async fn await_guard(run: &mut Run) -> Result<Turn> {
    let (worker, _) = watch_the_worker(run)?;
    wait_unless(budgets::is_guarded(&worker, &run.context), format!("waiting for the disruption budget of {worker}"))?;
    Ok(Turn::Done(format!("{worker} is back")))
}
