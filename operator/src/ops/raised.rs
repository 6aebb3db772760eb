//! The operations that the operator raises on a node: for its deletion, and for a cordon of its worker.

use std::sync::Arc;

use kube::{
    ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use serde_json::json;
use varve_crds::{
    StorageNode, StorageNodeOps,
    common::Time,
    ops::{
        Phase,
        node::{Action, StorageNodeOpsSpec},
    },
};

use super::Operation;
use crate::{Result, children::MANAGED_BY, context::Context, workers};

/// On a StorageNode, for as long as its worker is cordoned: the operation for that cordon.
const MAINTENANCE_ANNOTATION: &str = "varve.io/maintenance";
/// One that has failed is raised anew after this.
const RETRY_SECONDS: i64 = 60;
const KEPT_SECONDS: i64 = 7 * 24 * 60 * 60;

pub(super) fn is_raised(op: &StorageNodeOps) -> bool {
    op.labels().get(MANAGED_BY.0).is_some_and(|by| by == MANAGED_BY.1)
}

pub(super) fn has_expired(op: &StorageNodeOps) -> bool {
    is_raised(op) && op.progress().completed_at.is_some_and(|at| at.seconds_ago() > KEPT_SECONDS)
}

/// One that was aborted stays so until it is deleted.
async fn raise(
    name: &str,
    node: &StorageNode,
    action: Action,
    context: &Context,
) -> Result<Option<Arc<StorageNodeOps>>> {
    let Some(op) = context.caches.node_ops.get(name) else {
        let spec = StorageNodeOpsSpec { node_ref: node.name_any(), action, ..Default::default() };
        let mut op = StorageNodeOps::new(name, spec);
        op.labels_mut().insert(MANAGED_BY.0.into(), MANAGED_BY.1.into());
        return context.create(&context.api(), &op).await.map(|_| None);
    };
    let progress = op.progress();
    if progress.phase == Some(Phase::Failed) && progress.completed_at.is_some_and(|at| at.seconds_ago() > RETRY_SECONDS)
    {
        context.api::<StorageNodeOps>().delete_opt(name, &DeleteParams::default()).await?;
    }
    Ok(Some(op))
}

/// How a node's status tells of an operation.
pub(crate) fn news_of(op: &StorageNodeOps) -> String {
    let progress = op.progress();
    let what = progress.message.or(progress.step.map(|step| step.state)).unwrap_or("starting".into());
    format!("{:?} {}: {what}", op.spec.action, op.name_any())
}

/// Returns what the deletion waits for.
pub(crate) async fn for_deletion(node: &StorageNode, context: &Context) -> Result<String> {
    let is_at_it = |op: &StorageNodeOps| {
        op.spec.node_ref == node.name_any() && op.spec.action == Action::Remove && !is_raised(op) && !op.has_ended()
    };
    let name = format!("remove-{}-{:.8}", node.name_any(), node.uid().unwrap_or_default());
    let op = match context.caches.node_ops.select(is_at_it).pop() {
        Some(op) => Some(op),
        None => raise(&name, node, Action::Remove, context).await?,
    };
    Ok(op.map_or("its data is to move to the other nodes".into(), |op| news_of(&op)))
}

pub(crate) async fn for_cordon(node: &StorageNode, context: &Context) -> Result<()> {
    let is_cordoned = context.caches.workers.get(&node.spec.worker_node).is_some_and(|it| workers::is_cordoned(&it));
    let is_by_hand = |op: &StorageNodeOps| {
        (op.spec.node_ref == node.name_any() && op.spec.action == Action::HostMaintenance)
            && !is_raised(op)
            && !op.has_ended()
    };
    let wanted = match node.annotations().get(MAINTENANCE_ANNOTATION) {
        Some(_) if !is_cordoned => None,
        Some(name) => match raise(name, node, Action::HostMaintenance, context).await? {
            // That was for an earlier cordon.
            Some(op) if op.has_ended() && op.progress().phase != Some(Phase::Failed) && !op.spec.abort => None,
            _ => return Ok(()),
        },
        None if is_cordoned && context.caches.node_ops.select(is_by_hand).is_empty() => {
            Some(format!("maintain-{}-{}", node.name_any(), Time::now().0.as_second()))
        }
        None => return Ok(()),
    };
    let metadata = json!({"resourceVersion": node.resource_version(), "annotations": {MAINTENANCE_ANNOTATION: wanted}});
    let patch = Patch::Merge(json!({"metadata": metadata}));
    context.api::<StorageNode>().patch(&node.name_any(), &PatchParams::default(), &patch).await?;
    Ok(())
}
