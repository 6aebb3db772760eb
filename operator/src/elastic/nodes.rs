//! Which workers and disks the selectors pick, and the StorageNodes for them.
//!
//! The inventory may be out of date. So a node looks for itself, and takes only the very disk that was picked, if that
//! is still blank and it can have it alone.

use std::sync::Arc;

use kube::{
    ResourceExt,
    api::{Patch, PatchParams},
    core::{Selector, SelectorExt},
};
use serde_json::json;
use varve_crds::{
    BlockDevice, ElasticCluster, StorageCluster, StorageNode,
    common::{Finding, LabelSelector, Labels},
    names::{ADDED_DEVICES_ANNOTATION, ELASTIC_LABEL, PICKED_ANNOTATION, object_name},
    node::{Phase, StorageNodeSpec},
};
use varve_proto::{limits::MAX_DEVICES_PER_NODE, v1};

use super::is_expansion_of;
use crate::{
    Result,
    cluster::plan::{added_devices, picked_attachments},
    context::{Context, Custom},
};

fn matches(selector: &LabelSelector, labels: &Labels) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
}

fn selects(elastic: &ElasticCluster, device: &BlockDevice, context: &Context) -> bool {
    let (storage, worker) = (&elastic.spec.storage, context.caches.workers.get(&device.spec.node_name));
    !elastic.is_deleted()
        && matches(&storage.block_device_selector, device.labels())
        && worker.is_some_and(|worker| matches(&storage.node_selector, worker.labels()))
}

/// A disk that several clusters select goes to the oldest, and one that a StorageNode of another kind names goes to that.
fn is_free_for(elastic: &ElasticCluster, device: &BlockDevice, context: &Context) -> bool {
    let age = |it: &ElasticCluster| (it.creation_timestamp(), it.name_any());
    let names_it = |node: &StorageNode| {
        let mut names = node.spec.config.device_names.iter().flatten().cloned().chain(added_devices(node));
        node.spec.worker_node == device.spec.node_name
            && !node.labels().contains_key(ELASTIC_LABEL)
            && names.any(|name| name == device.spec.path)
    };
    // Neither worker would see that the other has it open. Only these names are unique, and not those of virtual disks.
    let wwn = device.spec.wwn.as_ref().filter(|wwn| wwn.starts_with("naa.") || wwn.starts_with("eui."));
    let is_its_twin =
        |other: &BlockDevice| wwn.is_some() && other.spec.wwn.as_ref() == wwn && other.name_any() != device.name_any();
    device.spec.consumable
        && context.caches.block_devices.select(is_its_twin).is_empty()
        && selects(elastic, device, context)
        && context
            .caches
            .elastic_clusters
            .select(|other| age(other) < age(elastic) && selects(other, device, context))
            .is_empty()
        && context.caches.nodes.select(names_it).is_empty()
}

/// The worker's node, or else the name for one. A node that has migrated has taken its name along.
fn node_of(elastic: &ElasticCluster, worker: &str, context: &Context) -> (String, Option<Arc<StorageNode>>) {
    let nodes = &context.caches.nodes;
    if let Some(node) =
        nodes.select(|it| it.spec.cluster_ref == elastic.name_any() && it.spec.worker_node == worker).pop()
    {
        return (node.name_any(), Some(node));
    }
    let name = |attempt: usize| {
        let name = format!(
            "{}-{worker}{}",
            elastic.name_any(),
            if attempt > 1 { format!("-{attempt}") } else { String::new() }
        );
        if name.len() <= 128 { name } else { object_name(&format!("{name}_")) }
    };
    ((1..usize::MAX).map(name).find(|name| nodes.get(name).is_none()).unwrap_or_default(), None)
}

async fn give(
    node: Option<&StorageNode>,
    name: &str,
    [paths, attachments]: [&[String]; 2],
    (elastic, worker): (&ElasticCluster, &str),
    context: &Context,
) -> Result<()> {
    let api = context.api::<StorageNode>();
    let annotations = Labels::from([
        (ADDED_DEVICES_ANNOTATION.into(), paths.join(",")),
        (PICKED_ANNOTATION.into(), attachments.join(",")),
    ]);
    if let Some(node) = node {
        let metadata = json!({"resourceVersion": node.resource_version(), "annotations": annotations});
        api.patch(name, &PatchParams::default(), &Patch::Merge(json!({"metadata": metadata}))).await?;
        return Ok(());
    }
    let spec = StorageNodeSpec { cluster_ref: elastic.name_any(), worker_node: worker.into(), ..Default::default() };
    let mut node = StorageNode::new(name, spec);
    node.labels_mut().insert(ELASTIC_LABEL.into(), elastic.name_any());
    node.metadata.annotations = Some(annotations);
    context.create(&api, &node).await.map(drop)
}

/// Returns the finding for `StorageReady`, and the number of disks that are the cluster's or are to be.
pub(super) async fn expand(
    elastic: &ElasticCluster,
    cluster: &StorageCluster,
    overview: &v1::Overview,
    may_change: bool,
    context: &Context,
) -> Result<(Finding, usize)> {
    let (id, mut by_worker) =
        (cluster.present_status().uuid, std::collections::BTreeMap::<_, Vec<Arc<BlockDevice>>>::new());
    for device in context.caches.block_devices.select(|_| true) {
        by_worker.entry(device.spec.node_name.clone()).or_default().push(device);
    }
    let (mut desired, mut waits_for) = (0, None);
    for (worker, devices) in &by_worker {
        let is_new = |device: &BlockDevice| is_free_for(elastic, device, context);
        let is_own = |device: &BlockDevice| id.is_some() && device.spec.cluster_id == id;
        let (name, node) = node_of(elastic, worker, context);
        let has_left = match &node {
            Some(node) => {
                node.is_deleted()
                    || node.present_status().phase == Some(Phase::Removed)
                    || !is_expansion_of(elastic, &**node)
            }
            // Its disks keep their labels after a removal, and after a new install.
            None => {
                overview.nodes.iter().any(|it| it.name == name && it.drained) && !devices.iter().any(|it| is_new(it))
            }
        };
        if has_left {
            continue;
        }
        let picked: Vec<_> =
            devices.iter().filter(|it| is_new(it) || is_own(it)).map(|it| it.spec.path.clone()).collect();
        let listed = node.as_deref().map(added_devices).unwrap_or_default();
        // One that is busy or away stays listed: the node may be the one that has it.
        let mut paths = listed.clone();
        paths.retain(|path| {
            picked.contains(path) || !devices.iter().any(|it| it.spec.path == *path && it.spec.consumable)
        });
        paths.extend(picked.iter().filter(|path| !listed.contains(path)).cloned());
        paths.truncate(MAX_DEVICES_PER_NODE);
        // Each change restarts the node, so one that has joined stays on this list until the next.
        let attachments: Vec<_> = devices.iter().filter(|it| is_new(it)).map(|it| it.spec.attachment.clone()).collect();
        let earlier = node.as_deref().map(picked_attachments).unwrap_or_default();
        let is_misjudged =
            |it: &Arc<BlockDevice>| it.spec.consumable && is_new(it) != earlier.contains(&it.spec.attachment);
        if may_change && (paths != listed || devices.iter().take(MAX_DEVICES_PER_NODE).any(is_misjudged)) {
            match give(node.as_deref(), &name, [&paths, &attachments], (elastic, worker), context).await {
                Err(error) if !error.is_stale() => _ = waits_for.get_or_insert(format!("worker {worker}: {error}")),
                outcome => outcome?,
            }
        }

        desired += picked.iter().filter(|path| paths.contains(path)).count();
        let status = node.map(|node| node.present_status()).unwrap_or_default();
        let joining =
            devices.iter().find(|it| is_new(it) && paths.contains(&it.spec.path)).map(|it| it.spec.path.clone());
        if let Some(path) = joining.or(picked.first().filter(|_| status.uuid.is_none()).cloned()) {
            let why = status.message.map(|why| format!(": {why}")).unwrap_or_default();
            waits_for.get_or_insert(format!("{path} of worker {worker} has yet to join{why}"));
        }
    }
    let finding = match waits_for {
        Some(what) => Finding::bad("DevicesJoining", what),
        None if desired == 0 && overview.nodes.is_empty() => {
            Finding::bad("NoDevices", "no consumable BlockDevice passes both selectors")
        }
        None => Finding::good("DevicesJoined"),
    };
    Ok((finding, desired))
}
