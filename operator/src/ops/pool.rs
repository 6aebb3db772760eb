//! Moving a pool's volumes to the storage nodes of the workers that it allows, so that each is served near its pods.

use varve_crds::{StoragePoolOps, ops::volume::CreatorKind};
use varve_proto::v1;

use super::{Operation, Plan, Turn, missing, moves, plan, require, storage::Storage, target::Target, wait_unless};
use crate::{
    Result,
    caches::{Cache, Caches},
};

type Run = super::Run<StoragePoolOps>;

static REBALANCE: Plan<StoragePoolOps> =
    plan![Validating(BRIEF, Allowed) => validate, Migrating(LONG, Allowed) => migrate; undo moves::call_off];

impl Operation for StoragePoolOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.pool_ops
    }

    fn target(&self) -> Target {
        Target::Pool(self.spec.pool_ref.clone())
    }

    fn plan(&self) -> &'static Plan<Self> {
        &REBALANCE
    }

    fn is_called_off(&self) -> bool {
        self.spec.abort
    }
}

/// A pool that lists no workers allows all.
async fn allowed_nodes(run: &Run) -> Result<(Storage, Vec<v1::Node>)> {
    let (caches, name) = (&run.context.caches, &run.op.spec.pool_ref);
    let pool = caches.pools.get(name).ok_or_else(|| missing("StoragePool", name))?;
    let (storage, workers) = (Storage::find(&run.context, &pool.spec.cluster_ref)?, pool.spec.allowed_nodes.clone());
    let (mut nodes, workers) = (storage.nodes().await?, workers.unwrap_or_default());
    nodes.retain(|node| {
        workers.is_empty() || caches.nodes.get(&node.name).is_some_and(|it| workers.contains(&it.spec.worker_node))
    });
    Ok((storage, nodes))
}

async fn validate(run: &mut Run) -> Result<Turn> {
    require(!allowed_nodes(run).await?.1.is_empty(), "none of the pool's allowedNodes has a storage node")?;
    Ok(Turn::Next)
}

async fn migrate(run: &mut Run) -> Result<Turn> {
    let (storage, nodes) = allowed_nodes(run).await?;
    let astray =
        storage.volumes(|it| it.pool == run.op.spec.pool_ref && nodes.iter().all(|node| node.name != it.head))?;
    let (count, movable) = (astray.len(), moves::movable(astray, &run.context));
    let staying = count - movable.len();
    let tally = moves::fan_out(run, CreatorKind::StoragePoolOps, movable, nodes).await?;
    run.advance_to(tally.moved);
    wait_unless(tally.left == 0, format!("moving {} volume(s)", tally.left))?;
    require(tally.failure.is_none(), tally.failure.unwrap_or_default())?;
    Ok(Turn::Done(match staying {
        0 => format!("{} volume(s) have moved", tally.moved),
        _ => {
            format!("{} volume(s) have moved; {staying} are pinned, or lack parity or a PersistentVolume", tally.moved)
        }
    }))
}
