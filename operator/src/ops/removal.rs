//! Moving all that a node serves and holds to the others, and then ending it. Its devices are left as they are.

use std::collections::BTreeSet;

use kube::{ResourceExt, api::ListParams};
use varve_crds::{
    StorageCluster, StorageNode, StorageNodeOps,
    cluster::StorageClusterSpec,
    common::Time,
    node::{Phase, StorageNodeStatus},
    ops::{
        node::{Drain, Removal},
        volume::CreatorKind,
    },
};
use varve_proto::v1;

use super::{
    Plan, Turn,
    moves::{self, Movable},
    node::{Run, WAS_SUSPENDED},
    plan, require,
    storage::{Storage, has_devices, is_removed},
    wait_for, wait_unless,
};
use crate::{Result, backend::word, cluster::least_domains, context::Custom};

/// The reason for which a removed node stays stopped, should its process linger.
const REMOVED: &str = "removed";
/// In the memo.
const WAS_DRAINED: &str = "wasDrained";

pub(super) static PLAN: Plan<StorageNodeOps> = plan![
    Validating(LONG, Allowed) => validate,
    MigratingVolumes(LONG, Allowed) => move_volumes,
    MigratingDevices(LONG, Allowed) => drain,
    Verifying(BRIEF, Allowed) => verify,
    Removing(BRIEF, TooLate) => remove,
    AwaitingRemoval(BRIEF, TooLate) => await_end;
    undo put_back
];

fn domains_left(nodes: &[v1::Node], stays: impl Fn(&str) -> bool) -> usize {
    let staying = nodes.iter().filter(|node| !node.drained && has_devices(node) && stays(&node.name));
    staying.map(|node| node.failure_domain.as_ref().unwrap_or(&node.name)).collect::<BTreeSet<_>>().len()
}

/// Why the nodes that stay are too few. They have to span as many failure domains as activation took.
fn shortfall(spec: &StorageClusterSpec, nodes: &[v1::Node], stays: impl Fn(&str) -> bool) -> Option<String> {
    let left = domains_left(nodes, stays);
    let ((k, m), least) = (spec.scheme(), least_domains(spec));
    (left < least)
        .then(|| format!("waiting for another node: {k}+{m} needs {least} failure domains, and {left} would be left"))
}

fn storage(run: &Run) -> Result<Storage> {
    Ok(Storage::of_node(&run.context, &run.op.spec.node_ref)?.0)
}

/// `None` if it has never joined.
async fn reported(run: &Run, storage: &Storage) -> Result<Option<v1::Node>> {
    Ok(storage.nodes().await?.into_iter().find(|node| node.name == run.op.spec.node_ref))
}

/// It asks Kubernetes afresh, since the copies may not show yet what was deleted together with the node.
async fn await_leave(run: &Run, storage: &Storage, node: &v1::Node) -> Result<()> {
    let clusters = run.context.api::<StorageCluster>().list(&ListParams::default()).await?;
    let cluster_stays = clusters.iter().any(|it| it.uid() == storage.resource.uid() && !it.is_deleted());
    wait_unless(cluster_stays, "it goes together with its cluster")?;
    // A cluster that is active may be given a volume at any moment.
    let is_in_use = storage.status().await?.volumes > 0 || storage.resource.present_status().configured == Some(true);
    if node.drained || !is_in_use || node.volumes == 0 && !has_devices(node) {
        return Ok(());
    }
    let resources = run.context.api::<StorageNode>().list(&ListParams::default()).await?;
    let stays = |name: &str| name != node.name && resources.iter().any(|it| it.name_any() == name && !it.is_deleted());
    let nodes = storage.nodes().await?;
    let left = domains_left(&nodes, stays);
    wait_for(shortfall(&storage.resource.spec, &nodes, stays))?;
    let classes = run.context.caches.elastic_classes.select(|it| it.spec.cluster_ref == storage.resource.name_any());
    wait_for(classes.iter().find(|class| left < class.spec.replication.least_nodes()).map(|class| {
        let least = class.spec.replication.least_nodes();
        format!("waiting for another node: the class {} needs {least}, and {left} would be left", class.name_any())
    }))
}

fn served(run: &Run, storage: &Storage) -> Result<Vec<Movable>> {
    Ok(moves::movable(storage.volumes(|volume| volume.head == run.op.spec.node_ref)?, &run.context))
}

async fn validate(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    let Some(node) = reported(run, &storage).await? else { return Ok(Turn::To("Removing")) };
    await_leave(run, &storage, &node).await?;
    let pinned = run.context.caches.claims.select(|claim| claim.pin() == Some(node.name.as_str())).pop();
    wait_for(pinned.map(|claim| {
        let name = format!("{}/{}", claim.namespace().unwrap_or_default(), claim.name_any());
        format!("the claim {name} is pinned to the node by its annotation selected-storage-node")
    }))?;
    let bound = storage.volumes(|volume| volume.head == node.name && moves::lacks_parity(volume))?.pop();
    wait_for(bound.map(|volume| format!("volume {} has no parity, so it cannot leave the node", volume.name)))?;
    run.status.drain = Some(Drain { volumes_total: served(run, &storage)?.len(), volumes_migrated: 0 });
    run.note(WAS_DRAINED, node.drained);
    run.note(WAS_SUSPENDED, node.suspended);
    Ok(Turn::Next)
}

/// The drain moves what is left: volumes without a PersistentVolume, latecomers, and those whose move has failed.
async fn move_volumes(run: &mut Run) -> Result<Turn> {
    let (storage, name) = (storage(run)?, run.op.spec.node_ref.clone());
    let targets = storage.nodes().await?.into_iter().filter(|node| node.name != name).collect();
    let tally = moves::fan_out(run, CreatorKind::StorageNodeOps, served(run, &storage)?, targets).await?;
    run.status.drain.iter_mut().for_each(|drain| drain.volumes_migrated = tally.moved.min(drain.volumes_total));
    run.advance_to(tally.moved);
    wait_unless(tally.left == 0, format!("moving {} volume(s) to other nodes", tally.left))?;
    Ok(Turn::Next)
}

/// Without volumes there is nothing to move, even if the devices have nowhere to go.
async fn is_vacated(storage: &Storage, node: &v1::Node) -> Result<bool> {
    Ok(is_removed(node) && node.volumes == 0 || node.drained && storage.status().await?.volumes == 0)
}

fn describe(run: &mut Run, node: &v1::Node, state: &str) {
    let resources = run.context.caches.devices.select(|device| device.spec.node_ref == node.name);
    let devices = resources.iter().filter_map(|resource| {
        let device = node.devices.iter().find(|it| it.id == resource.spec.device_id)?;
        Some((resource.name_any(), word(device.state().as_str_name())))
    });
    let before = run.status.removal.clone().unwrap_or_default();
    let now = Removal { node_status: Some(state.into()), devices: Some(devices.collect()), ..before.clone() };
    if now != before {
        run.status.removal = Some(Removal { last_progress_time: Some(Time::now()), ..now });
    }
}

async fn drain(run: &mut Run) -> Result<Turn> {
    let (storage, context) = (storage(run)?, run.context.clone());
    let node = storage.node(&run.op.spec.node_ref).await?;
    describe(run, &node, "migrating_devices");
    if run.task_id().is_none() {
        // Two removals must not both count on the other node staying.
        let _turn = context.disruptions.lock().await;
        await_leave(run, &storage, &node).await?;
        run.note_task(storage.client.drain_node(storage.about(&node.name)).await?);
    }
    if !node.drained || storage.status().await?.volumes > 0 {
        run.await_task(&storage).await?;
    }
    Ok(Turn::Next)
}

async fn verify(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    let node = storage.node(&run.op.spec.node_ref).await?;
    require(node.drained, "the node was put back in use meanwhile")?;
    wait_unless(is_vacated(&storage, &node).await?, "the node still holds data or serves a volume")?;
    Ok(Turn::Next)
}

/// The phase takes the node out of its worker's plan.
async fn remove(run: &mut Run) -> Result<Turn> {
    let Some(resource) = run.context.caches.nodes.get(&run.op.spec.node_ref) else { return Ok(Turn::Next) };
    let storage = storage(run)?;
    if let Some(node) = reported(run, &storage).await? {
        require(!has_devices(&node) || is_vacated(&storage, &node).await?, "the node is in use again")?;
        storage.stop(&node.name, REMOVED, true).await?;
        describe(run, &node, "in_removal");
    }
    run.note("cluster", storage.name());
    let status = StorageNodeStatus {
        phase: Some(Phase::Removed),
        status: Some("removed".into()),
        health: Some(false),
        step: None,
        message: Some("it holds no data, and can be deleted".into()),
        ..resource.present_status()
    };
    run.context.report(&*resource, status).await?;
    Ok(Turn::Next)
}

/// A StorageNode that was deleted is gone by now.
async fn await_end(run: &mut Run) -> Result<Turn> {
    if let Some(cluster) = run.recall("cluster")
        && let Some(node) = reported(run, &Storage::find(&run.context, cluster)?).await?
    {
        wait_unless(!node.online, "waiting for the node to let go of its devices")?;
        describe(run, &node, "removed");
    }
    Ok(Turn::Done("the node is removed, and its devices are left as they are".into()))
}

async fn put_back(run: &mut Run) -> Result<()> {
    moves::call_off(run).await?;
    let (storage, name) = (storage(run)?, &run.op.spec.node_ref);
    let has_drained =
        ["MigratingDevices", "Verifying"].contains(&run.step()) && run.recall(WAS_DRAINED) == Some("false");
    if has_drained {
        storage.client.resume_node(storage.about(name)).await?;
        if run.recall(WAS_SUSPENDED) == Some("true") {
            storage.client.suspend_node(storage.about(name)).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use varve_crds::cluster::Stripe;

    use super::*;

    /// Each letter is a node, and names its failure domain. A capital has no device left. The first is deleted.
    fn may_go(scheme: (u8, u8), domains: &str) -> bool {
        let stripe = Some(Stripe { data_chunks: Some(scheme.0), parity_chunks: Some(scheme.1) });
        let node = |(index, domain): (usize, char)| {
            let state = if domain.is_uppercase() { v1::DeviceState::Removed } else { v1::DeviceState::Online };
            let devices = vec![v1::Device { state: state.into(), ..Default::default() }];
            v1::Node { name: index.to_string(), failure_domain: Some(domain.into()), devices, ..Default::default() }
        };
        let nodes: Vec<_> = domains.chars().enumerate().map(node).collect();
        shortfall(&StorageClusterSpec { stripe, ..Default::default() }, &nodes, |name| name != "0").is_none()
    }

    #[test]
    fn a_deletion_leaves_as_many_domains_as_activation_takes() {
        for (scheme, least) in
            [((1, 0), 1), ((1, 1), 3), ((2, 1), 3), ((4, 1), 5), ((1, 2), 5), ((2, 2), 5), ((4, 2), 6)]
        {
            assert!(may_go(scheme, &"abcdefg"[..=least]) && !may_go(scheme, &"abcdefg"[..least]), "{scheme:?}");
        }
        assert!(may_go((1, 1), "aabc") && !may_go((1, 1), "abbc") && !may_go((1, 1), "abcD"));
    }
}
