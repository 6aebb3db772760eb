//! The actions on a StorageCluster.

use kube::ResourceExt;
use varve_crds::{StorageClusterOps, node::Phase as NodePhase, ops::cluster::Action};
use varve_proto::v1;

use super::{
    Operation, Plan, Turn, missing, plan, require, rolling_restart,
    storage::{Storage, is_removed, is_silent},
    target::Target,
    wait_for, wait_unless,
};
use crate::{
    Result,
    backend::word,
    caches::{Cache, Caches},
    cluster::shortfall,
    context::Custom,
};

pub(super) type Run = super::Run<StorageClusterOps>;

/// In the memo: the nodes that were out of contact at the start, and so are not waited for.
const ABSENT: &str = "absent";

static ACTIVATE: Plan<StorageClusterOps> =
    plan![Requesting(LONG, Allowed) => await_gate, Awaiting(BRIEF, TooLate) => activate];
static EXPAND: Plan<StorageClusterOps> =
    plan![Requesting(LONG, Allowed) => ask_to_rebalance, Awaiting(LONG, Allowed) => await_rebalance; undo cancel_task];
static SHUTDOWN: Plan<StorageClusterOps> =
    plan![Requesting(BRIEF, Allowed) => stop_all, Awaiting(BRIEF, TooLate) => leave_stopped; undo withdraw_stops];
static START: Plan<StorageClusterOps> =
    plan![Requesting(BRIEF, TooLate) => ask_to_start, Awaiting(BRIEF, TooLate) => start_all];
static RESTART: Plan<StorageClusterOps> =
    plan![ShuttingDown(BRIEF, Allowed) => shut_down, Starting(BRIEF, TooLate) => start_all; undo withdraw_stops];
static CANCEL_TASK: Plan<StorageClusterOps> =
    plan![Requesting(BRIEF, TooLate) => ask_to_cancel, Awaiting(BRIEF, TooLate) => await_cancellation];

impl Operation for StorageClusterOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.cluster_ops
    }

    fn target(&self) -> Target {
        Target::Cluster(self.spec.cluster_ref.clone())
    }

    fn plan(&self) -> &'static Plan<Self> {
        match self.spec.action {
            Action::Activate => &ACTIVATE,
            Action::Expand => &EXPAND,
            Action::Shutdown => &SHUTDOWN,
            Action::Start => &START,
            Action::Restart => &RESTART,
            Action::RollingRestart => &rolling_restart::PLAN,
            Action::CancelTask => &CANCEL_TASK,
        }
    }

    fn is_called_off(&self) -> bool {
        self.spec.abort
    }
}

pub(super) fn storage(run: &Run) -> Result<Storage> {
    Storage::find(&run.context, &run.op.spec.cluster_ref)
}

async fn members(storage: &Storage) -> Result<Vec<v1::Node>> {
    Ok(storage.nodes().await?.into_iter().filter(|node| !is_removed(node)).collect())
}

async fn note_the_absent(run: &mut Run, storage: &Storage) -> Result<()> {
    if run.recall(ABSENT).is_some() {
        return Ok(());
    }
    let absent = storage.settled_nodes().await?.into_iter().filter(is_silent);
    run.note_first(ABSENT, absent.map(|node| node.name).collect::<Vec<_>>().join(" "))
}

async fn await_each(run: &Run, storage: &Storage, what: &str, has_done: fn(&v1::Node) -> bool) -> Result<()> {
    let is_absent = |name: &str| run.recall(ABSENT).is_some_and(|absent| absent.split(' ').any(|it| it == name));
    let late = members(storage).await?.into_iter().find(|node| !has_done(node) && !is_absent(&node.name));
    wait_for(late.map(|node| format!("waiting for node {} to {what}", node.name)))
}

async fn await_gate(run: &mut Run) -> Result<Turn> {
    let name = &run.op.spec.cluster_ref;
    let status = run.context.caches.clusters.get(name).ok_or_else(|| missing("StorageCluster", name))?.present_status();
    wait_unless(status.uuid.is_some(), "waiting for the cluster to be created")?;
    let storage = storage(run)?;
    if status.configured != Some(true) {
        wait_for(shortfall(&storage.resource.spec, &storage.nodes().await?))?;
    }
    note_the_absent(run, &storage).await?;
    Ok(Turn::Next)
}

/// The cluster's controller makes the first pool.
async fn activate(run: &mut Run) -> Result<Turn> {
    wait_unless(storage(run)?.resource.present_status().configured == Some(true), "waiting for its first pool")?;
    start_all(run).await
}

async fn ask_to_rebalance(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    let newcomers = run.context.caches.nodes.select(|node| {
        let status = node.present_status();
        node.spec.cluster_ref == storage.name() && status.uuid.is_none() && status.phase != Some(NodePhase::Removed)
    });
    run.advance_to(newcomers.len());
    wait_for(newcomers.first().map(|node| format!("waiting for the StorageNode {} to join", node.name_any())))?;
    run.note_task(storage.client.rebalance(v1::RebalanceRequest { cluster: storage.name() }).await?);
    Ok(Turn::Next)
}

async fn await_rebalance(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    Ok(Turn::Done(match run.await_task(&storage).await? {
        Some(task) => format!("all nodes have joined, and {} has moved", varve_types::size::human(task.done_bytes)),
        None => "all nodes have joined, and no move would spread the data more evenly".into(),
    }))
}

async fn cancel_task(run: &mut Run) -> Result<()> {
    let storage = storage(run)?;
    run.cancel_task(&storage).await
}

/// That hosts then wait is what was asked for.
async fn stop_all(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    note_the_absent(run, &storage).await?;
    for node in members(&storage).await?.iter().filter(|node| !node.stopped_for.contains(&run.reason())) {
        storage.stop(&node.name, &run.reason(), true).await?;
    }
    Ok(Turn::Next)
}

async fn shut_down(run: &mut Run) -> Result<Turn> {
    stop_all(run).await?;
    await_each(run, &storage(run)?, "stop", |node| node.stopped).await?;
    Ok(Turn::Next)
}

async fn leave_stopped(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    await_each(run, &storage, "stop", |node| node.stopped).await?;
    for node in members(&storage).await?.iter().filter(|node| node.stopped_for.contains(&run.reason())) {
        storage.leave_stopped(&node.name, &run.reason(), true).await?;
    }
    let silent: Vec<_> = members(&storage).await?.into_iter().filter(is_silent).map(|node| node.name).collect();
    Ok(Turn::Done(match silent.is_empty() {
        true => "all nodes are stopped, and hosts wait until they start".into(),
        false => {
            format!("the nodes in contact are stopped; these stop once they are heard from: {}", silent.join(", "))
        }
    }))
}

pub(super) async fn withdraw_stops(run: &mut Run) -> Result<()> {
    let storage = storage(run)?;
    for node in storage.nodes().await?.iter().filter(|node| node.stopped_for.contains(&run.reason())) {
        storage.withdraw(&node.name, &run.reason()).await?;
    }
    Ok(())
}

async fn ask_to_start(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    note_the_absent(run, &storage).await?;
    for node in members(&storage).await? {
        storage.start(&node, &run.reason()).await?;
    }
    Ok(Turn::Next)
}

async fn start_all(run: &mut Run) -> Result<Turn> {
    ask_to_start(run).await?;
    let storage = storage(run)?;
    // One that another operation holds is that one's to start.
    await_each(run, &storage, "start", |node| node.online || !node.stopped_for.is_empty()).await?;
    let status = storage.status().await?;
    wait_unless(status.health() != v1::Health::Unavailable, status.problems.first().cloned().unwrap_or_default())?;
    Ok(Turn::Done(format!("{} node(s) are online, and the volumes are available", status.nodes_online)))
}

fn task_id(run: &Run) -> u64 {
    run.op.spec.cancel_task.as_ref().and_then(|it| it.task_id.parse().ok()).unwrap_or_default()
}

async fn ask_to_cancel(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    match storage.client.cancel_task(v1::CancelTaskRequest { cluster: storage.name(), id: task_id(run) }).await {
        Err(status) if status.code() == tonic::Code::FailedPrecondition => require(false, status.message())?,
        outcome => drop(outcome?),
    }
    Ok(Turn::Next)
}

async fn await_cancellation(run: &mut Run) -> Result<Turn> {
    let (storage, id) = (storage(run)?, task_id(run));
    let task = storage.client.get_task(v1::GetTaskRequest { cluster: storage.name(), id, wait_ms: 0 }).await?;
    wait_unless(task.ended_unix_seconds.is_some(), format!("waiting for task {id} to end"))?;
    let state = word(task.state().as_str_name());
    require(task.state() == v1::TaskState::Cancelled, format!("task {id} had ended already, as {state}"))?;
    Ok(Turn::Done(format!("task {id}, {} of {}, is cancelled", task.kind, task.subject)))
}
