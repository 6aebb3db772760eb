//! What is refused in an operation, and when one may not be deleted.

use kube::ResourceExt;
use varve_crds::{
    ControlPlaneOps, OperatorOps, PersistentVolumeOps, StorageBackupOps, StorageNodeOps, VolumeGroupSnapshotOps,
    cluster::DeviceClass, ops::control_plane::Action,
};

use super::review::{Findings, Review};
use crate::{
    context::{Context, Custom},
    deployment::draft,
    ops::{Operation, catalogue::BlobStore},
    snapshot_api::{self, GROUP_SNAPSHOTS},
};

/// Tenants make them, and the operator looks at each every second.
const MAX_OPEN_RESTORES: usize = 16;

pub(super) fn deletion(op: &impl Operation) -> Findings {
    let refusal = |step| format!("it is in step {step}, which cannot be aborted, so it cannot be deleted yet");
    Findings { refusals: op.binding_step().map(refusal).into_iter().collect(), warnings: Vec::new() }
}

pub(super) fn node(op: &StorageNodeOps) -> Findings {
    let mut review = Review::of(&op.spec);
    review.meaningless(&["reattachVolume"], "hosts reconnect by themselves");
    review.meaningless(
        &["remove.systemVolumeFilterRegex"],
        "Varve makes no volumes for itself, and a removal deletes none",
    );
    review.findings
}

pub(crate) fn control_plane(op: &ControlPlaneOps, context: &Context) -> Findings {
    let mut review = Review::of(&op.spec);
    let is_remote =
        context.caches.control_planes.get(&op.spec.control_plane_ref).is_some_and(|it| it.spec.source.local.is_none());
    let is_backup = op.spec.action == Action::Backup;
    review.refuse_if(is_remote && !is_backup, "controlPlaneRef", "the operator has not installed that control plane");
    let fault = op.spec.backup.as_ref().filter(|_| is_backup).and_then(|it| BlobStore::parse(&it.blob_store).err());
    review.refuse_if(fault.is_some(), "backup.blobStore", fault.unwrap_or_default());
    review.images(&["upgrade.image"], &context.config);
    review.findings
}

pub(super) fn volume(op: &PersistentVolumeOps, context: &Context) -> Findings {
    let (target, caches, mut review) = (&op.spec.migrate.target_node_ref, &context.caches, Review::of(&op.spec));
    let elsewhere = format!("Varve's operator manages the namespace {} only", context.config.namespace);
    review.refuse_if(target.namespace != context.config.namespace, "migrate.targetNodeRef.namespace", &elsewhere);
    let cluster = caches.nodes.get(&target.name).and_then(|node| caches.clusters.get(&node.spec.cluster_ref));
    if let Some((volume, id)) =
        caches.volumes.get(&op.spec.persistent_volume_name).zip(cluster.and_then(|it| it.present_status().uuid))
    {
        let is_foreign = volume.handle().is_none_or(|handle| handle.cluster != id);
        review.refuse_if(is_foreign, "migrate.targetNodeRef", "the volume is not in that node's cluster");
    }
    review.findings
}

fn limit_restores(review: &mut Review, open: usize) {
    let why = format!("a namespace has at most {MAX_OPEN_RESTORES} restores that have not ended");
    review.refuse_if(open >= MAX_OPEN_RESTORES, "action", &why);
}

pub(super) async fn group_snapshot(op: &VolumeGroupSnapshotOps, context: &Context) -> Findings {
    let groups =
        context.untyped(&snapshot_api::resource(GROUP_SNAPSHOTS, "VolumeGroupSnapshot"), op.namespace().as_ref());
    let is_missing = matches!(groups.get(&op.spec.volume_group_snapshot_ref).await, Err(kube::Error::Api(status)) if status.code == 404);
    let mut review = Review::of(&op.spec);
    let open = context.caches.group_snapshot_ops.select(|it| it.namespace() == op.namespace() && !it.has_ended());
    limit_restores(&mut review, open.len());
    review.refuse_if(is_missing, "volumeGroupSnapshotRef", "this namespace has no VolumeGroupSnapshot of that name");
    review.findings
}

pub(super) fn restore(op: &StorageBackupOps, context: &Context) -> Findings {
    let mut review = Review::of(&op.spec);
    let is_rival =
        |it: &StorageBackupOps| it.namespace() == op.namespace() && it.name_any() != op.name_any() && !it.has_ended();
    limit_restores(&mut review, context.caches.backup_ops.select(is_rival).len());
    review.findings
}

pub(crate) fn discover(op: &OperatorOps, context: &Context) -> Findings {
    let (wish, mut review) = (op.spec.discover.clone().unwrap_or_default(), Review::of(&op.spec));
    review.unsupported(&["discover.forceJournalDevice"]);
    review.findings.refusals.extend(draft::search(&wish).err());
    let (by_path, filter) = (wish.enable_logical_block_devices == Some(true), wish.device_filter.unwrap_or_default());
    let filters = [
        ("pcieAllowList", filter.pcie_allow_list.is_some(), false),
        ("pcieDenyList", filter.pcie_deny_list.is_some(), false),
        ("pcieModel", filter.pcie_model.is_some(), false),
        ("blockAllowList", filter.block_allow_list.is_some(), true),
        ("blockDenyList", filter.block_deny_list.is_some(), true),
    ];
    for (field, is_set, is_for_paths) in filters {
        let why = format!("it needs enableLogicalBlockDevices to be {is_for_paths}");
        review.refuse_if(is_set && is_for_paths != by_path, &format!("discover.deviceFilter.{field}"), &why);
    }
    if let Some(cluster) = wish.cluster_ref.and_then(|name| context.caches.clusters.get(&name)) {
        let class = cluster.spec.device_class;
        let why = format!("the cluster's deviceClass is {class:?}");
        review.refuse_if(by_path != (class == DeviceClass::LogicalBlock), "discover.enableLogicalBlockDevices", &why);
        let is_futile =
            wish.enable_partitioned_devices == Some(true) && cluster.spec.workload().enable_block_format != Some(true);
        review.refuse_if(
            is_futile,
            "discover.enablePartitionedDevices",
            "the cluster was made without enableBlockFormat",
        );
    }
    review.findings
}
