//! The actions on a StorageNode.

use std::sync::Arc;

use varve_crds::{StorageNode, StorageNodeOps, node::Phase, ops::node::Action};

use super::{
    Operation, Plan, Turn, maintenance, plan, raised, relocation, removal, require,
    storage::{Storage, is_silent},
    target::Target,
    wait_unless,
};
use crate::{
    Result,
    caches::{Cache, Caches},
    context::Custom,
};

pub(super) type Run = super::Run<StorageNodeOps>;

// Keys of the memo.
const WAS_SILENT: &str = "wasSilent";
pub(super) const WAS_SUSPENDED: &str = "wasSuspended";

static SHUTDOWN: Plan<StorageNodeOps> =
    plan![Requesting(LONG, Allowed) => stop, Awaiting(BRIEF, TooLate) => leave_stopped; undo withdraw_stop];
static RESTART: Plan<StorageNodeOps> =
    plan![Requesting(LONG, Allowed) => bring_down, Awaiting(BRIEF, TooLate) => bring_up; undo withdraw_stop];
static SUSPEND: Plan<StorageNodeOps> =
    plan![Requesting(BRIEF, Allowed) => suspend, Awaiting(LONG, Allowed) => await_idle; undo lift_suspension];
static RESUME: Plan<StorageNodeOps> =
    plan![Requesting(BRIEF, TooLate) => resume, Awaiting(BRIEF, TooLate) => await_use];

impl Operation for StorageNodeOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.node_ops
    }

    fn target(&self) -> Target {
        Target::Node(self.spec.node_ref.clone())
    }

    fn plan(&self) -> &'static Plan<Self> {
        match self.spec.action {
            Action::Shutdown => &SHUTDOWN,
            Action::Restart => &RESTART,
            Action::Suspend => &SUSPEND,
            Action::Resume => &RESUME,
            Action::Remove => &removal::PLAN,
            Action::Migrate => &relocation::PLAN,
            Action::HostMaintenance => &maintenance::PLAN,
        }
    }

    fn is_called_off(&self) -> bool {
        self.spec.abort
    }

    fn is_obsolete(&self, _: &Caches) -> bool {
        raised::has_expired(self)
    }
}

/// Of a node that has not been removed.
pub(super) fn subject(run: &Run) -> Result<(Storage, Arc<StorageNode>)> {
    let (storage, node) = Storage::of_node(&run.context, &run.op.spec.node_ref)?;
    require(node.present_status().phase != Some(Phase::Removed), "the node has been removed")?;
    Ok((storage, node))
}

pub(super) fn is_forced(run: &Run) -> bool {
    run.op.spec.force == Some(true)
}

pub(super) async fn stop(run: &mut Run) -> Result<Turn> {
    let node = subject(run)?.0.stop(&run.op.spec.node_ref, &run.reason(), is_forced(run)).await?;
    run.note(WAS_SILENT, is_silent(&node));
    Ok(Turn::Next)
}

pub(super) async fn await_offline(run: &mut Run) -> Result<Turn> {
    let node = subject(run)?.0.node(&run.op.spec.node_ref).await?;
    wait_unless(!node.online, format!("waiting for node {} to hand its volumes over", node.name))?;
    Ok(Turn::Next)
}

async fn leave_stopped(run: &mut Run) -> Result<Turn> {
    let (storage, name) = (subject(run)?.0, &run.op.spec.node_ref);
    let has_stopped = storage.node(name).await?.stopped;
    wait_unless(has_stopped || run.recall(WAS_SILENT) == Some("true"), format!("waiting for node {name} to stop"))?;
    storage.leave_stopped(name, &run.reason(), is_forced(run)).await?;
    Ok(Turn::Done(match has_stopped {
        true => "the node is stopped until a Restart".into(),
        false => "the node is out of contact; it stops as soon as it is heard from".into(),
    }))
}

pub(super) async fn withdraw_stop(run: &mut Run) -> Result<()> {
    let (storage, _) = Storage::of_node(&run.context, &run.op.spec.node_ref)?;
    storage.withdraw(&run.op.spec.node_ref, &run.reason()).await.map(drop)
}

async fn bring_down(run: &mut Run) -> Result<Turn> {
    let (storage, node) = subject(run)?;
    storage.bring_down(&node, &run.reason(), is_forced(run)).await?;
    Ok(Turn::Next)
}

async fn bring_up(run: &mut Run) -> Result<Turn> {
    let (storage, node) = subject(run)?;
    storage.bring_up(&node, &run.reason()).await?;
    Ok(Turn::Done("the node has restarted".into()))
}

async fn suspend(run: &mut Run) -> Result<Turn> {
    let (storage, _) = subject(run)?;
    let node = storage.node(&run.op.spec.node_ref).await?;
    require(!node.drained, "the node is drained, and so serves no volume as it is")?;
    run.note_first(WAS_SUSPENDED, node.suspended)?;
    storage.client.suspend_node(storage.about(&node.name)).await?;
    Ok(Turn::Next)
}

async fn await_idle(run: &mut Run) -> Result<Turn> {
    let (storage, _) = subject(run)?;
    let node = storage.node(&run.op.spec.node_ref).await?;
    require(node.suspended, "the node was resumed meanwhile")?;
    let (bound, movable): (Vec<_>, Vec<_>) =
        storage.volumes(|it| it.head == node.name)?.into_iter().partition(super::moves::lacks_parity);
    run.advance_to(movable.len());
    let example = movable.first().map(|it| format!(", such as {}", it.name)).unwrap_or_default();
    wait_unless(movable.is_empty(), format!("the node still serves {} volume(s){example}", movable.len()))?;
    Ok(Turn::Done(match bound.len() {
        0 => "the node serves no volume, and keeps its data".into(),
        count => format!("the node serves only {count} volume(s) without parity, which cannot move"),
    }))
}

async fn lift_suspension(run: &mut Run) -> Result<()> {
    let (storage, _) = subject(run)?;
    if run.recall(WAS_SUSPENDED) == Some("false") && !storage.node(&run.op.spec.node_ref).await?.drained {
        storage.client.resume_node(storage.about(&run.op.spec.node_ref)).await?;
    }
    Ok(())
}

async fn resume(run: &mut Run) -> Result<Turn> {
    let (storage, _) = subject(run)?;
    storage.client.resume_node(storage.about(&run.op.spec.node_ref)).await?;
    Ok(Turn::Next)
}

async fn await_use(run: &mut Run) -> Result<Turn> {
    let (storage, node) = subject(run)?;
    let is_stopped = !storage.node(&run.op.spec.node_ref).await?.stopped_for.is_empty();
    require(!is_stopped, "the node is no longer suspended, but it is stopped: a Restart starts it")?;
    storage.await_online(&node).await?;
    Ok(Turn::Done("the node takes volumes again".into()))
}
