//! A new volume and a bound claim from a backup. No claim is ever deleted or taken over.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, ResourceExt, api::PostParams};
use tonic::Code;
use varve_crds::{StorageBackupOps, backup::BackupPhase, claim::Claim, ops::backup::Restore};
use varve_proto::v1;
use varve_types::size::human;

use super::{Operation, Plan, Turn, missing, plan, require, target::Target, wait_unless};
use crate::{
    Error, Result,
    backend::Link,
    caches::{Cache, Caches},
    context::Custom,
    protection::backups,
};

type Run = super::Run<StorageBackupOps>;

/// On a claim: the uid of the operation that made it.
const RESTORED_BY: &str = "storage.simplyblock.io/restored-by";

// Keys of the memo.
/// The labels that the volume is to have, as JSON.
const LABELS: &str = "labels";
const TASK: &str = "task";

static RESTORE: Plan<StorageBackupOps> = plan![
    Validating(BRIEF, Allowed) => validate,
    Restoring(BRIEF, TooLate) => restore,
    AwaitingVolume(LONG, TooLate) => await_volume,
    Binding(BRIEF, TooLate) => bind;
    undo cancel
];

impl Operation for StorageBackupOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.backup_ops
    }

    /// Restores only read their backup, so each has a queue of its own.
    fn target(&self) -> Target {
        Target::Unlocked(self.uid().unwrap_or_default())
    }

    fn plan(&self) -> &'static Plan<Self> {
        &RESTORE
    }

    fn is_called_off(&self) -> bool {
        self.spec.abort
    }
}

fn wish(run: &Run) -> Restore {
    run.op.spec.restore.clone().unwrap_or_default()
}

/// With the cluster's id, once that is known.
fn link(run: &Run) -> Result<(Arc<Link>, String)> {
    let link = run.context.backend.link().ok_or_else(crate::Error::no_contact)?;
    Ok((link, run.status.cluster_id.clone().unwrap_or_default()))
}

fn claim(run: &Run) -> Claim {
    Claim::in_labels(&serde_json::from_str(run.recall(LABELS).unwrap_or_default()).unwrap_or_default())
}

/// `None` if it has yet to be made.
async fn restored(run: &Run) -> Result<Option<PersistentVolumeClaim>> {
    run.restored_claim(&wish(run).claim_name, |claim| claim.labels().get(RESTORED_BY)).await
}

async fn validate(run: &mut Run) -> Result<Turn> {
    let (context, spec, wish) = (run.context.clone(), run.op.spec.clone(), wish(run));
    let (caches, namespace) = (&context.caches, run.op.namespace().unwrap_or_default());
    let cluster = caches.clusters.get(&spec.cluster_ref).ok_or_else(|| missing("StorageCluster", &spec.cluster_ref))?;
    let pool = caches.pools.get(&wish.target_pool).filter(|pool| pool.spec.cluster_ref == spec.cluster_ref);
    let pool = pool.ok_or_else(|| missing("StoragePool of that cluster named", &wish.target_pool))?.present_status();
    let status = caches.backups.get(&spec.backup_ref).map(|backup| backup.present_status()).filter(|status| {
        namespace == context.config.namespace
            || status.source.as_ref().is_some_and(|it| it.claim_namespace.as_ref() == Some(&namespace))
    });
    let status =
        status.ok_or_else(|| missing("StorageBackup that this namespace may restore named", &spec.backup_ref))?;
    require(status.phase != Some(BackupPhase::Failed), status.message.unwrap_or_default())?;
    wait_unless(status.phase == Some(BackupPhase::Available), "waiting for the backup to be complete")?;
    (run.status.cluster_id, run.status.pool_uuid) = (cluster.present_status().uuid, pool.uuid);
    wait_unless(run.status.pool_uuid.is_some(), format!("waiting for the StoragePool {}", wish.target_pool))?;
    restored(run).await?;

    let (link, cluster) = link(run)?;
    let all = backups::list(&link.client, &cluster, &status.source.unwrap_or_default().lvol_id).await?;
    let backup = all
        .into_iter()
        .find(|it| it.id == spec.backup_ref)
        .ok_or_else(|| missing("backup in that cluster's store with the id", &spec.backup_ref))?;
    let (then, classes) = (Claim::in_labels(&backup.labels), pool.storage_class_names.unwrap_or_default());
    let storage_class =
        classes.iter().find(|it| **it == then.storage_class).or(classes.first()).cloned().unwrap_or_default();
    let driver = crate::pool::driver_name(&context);
    let (name, persistent_volume) = (wish.claim_name, format!("pvc-{}", run.uid()));
    let size_bytes = backup.size_bytes;
    (run.status.backup_id, run.status.restored_lvol_id) = (Some(backup.id), Some(run.uid()));
    (run.status.claim_name, run.status.persistent_volume_name) = (Some(name.clone()), Some(persistent_volume.clone()));
    run.note(
        LABELS,
        serde_json::json!(Claim { namespace, name, persistent_volume, storage_class, driver, ..then }.labels()),
    );
    // So that no volume is made for a claim that a quota or a rule refuses.
    let trial = PostParams { dry_run: true, ..Default::default() };
    run.claims().create(&trial, &binding(run, "", size_bytes).1).await?;
    Ok(Turn::Next)
}

fn binding(run: &Run, handle: &str, size_bytes: u64) -> (PersistentVolume, PersistentVolumeClaim) {
    let (wish, described) = (wish(run), claim(run));
    let reclaim_policy =
        run.context.caches.classes.get(&described.storage_class).and_then(|class| class.reclaim_policy.clone());
    let (persistent, mut claim) = described.binding(handle, size_bytes, reclaim_policy.as_deref().unwrap_or("Retain"));
    claim.labels_mut().extend(wish.claim_labels.into_iter().flatten().chain([(RESTORED_BY.into(), run.uid())]));
    claim.metadata.annotations = wish.claim_annotations;
    (persistent, claim)
}

async fn restore(run: &mut Run) -> Result<Turn> {
    let ((link, cluster), claim) = (link(run)?, claim(run));
    let request = v1::RestoreBackupRequest {
        cluster,
        id: run.op.spec.backup_ref.clone(),
        name: claim.persistent_volume.clone(),
        pool: wish(run).target_pool,
        labels: claim.labels().into_iter().filter(|(_, value)| !value.is_empty()).collect(),
        volume_id: Some(run.uid()),
    };
    let task = link.client.restore_backup(request).await?.task;
    run.note(TASK, task.map_or(0, |task| task.id));
    Ok(Turn::Next)
}

fn task_id(run: &Run) -> u64 {
    run.recall(TASK).and_then(|id| id.parse().ok()).unwrap_or(0)
}

async fn volume(run: &Run) -> Result<v1::Volume> {
    let (link, cluster) = link(run)?;
    Ok(link.client.get_volume(v1::GetVolumeRequest { cluster, name: run.uid() }).await?)
}

async fn await_volume(run: &mut Run) -> Result<Turn> {
    let (link, cluster) = link(run)?;
    let task = match link.client.get_task(v1::GetTaskRequest { cluster, id: task_id(run), wait_ms: 0 }).await {
        // Only the last few are kept.
        Err(status) if status.code() == Code::NotFound => v1::Task::default(),
        outcome => outcome?,
    };
    let reason = task.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
    require(
        !matches!(task.state(), v1::TaskState::Failed | v1::TaskState::Cancelled),
        format!("the restore has failed{reason}"),
    )?;
    run.advance_to(task.done_bytes);
    wait_unless(!volume(run).await?.restoring, format!("{} are restored{reason}", human(task.done_bytes)))?;
    Ok(Turn::Next)
}

async fn bind(run: &mut Run) -> Result<Turn> {
    let (context, wish) = (run.context.clone(), wish(run));
    let Some(claim) = restored(run).await? else {
        let volume = volume(run).await?;
        let (persistent, claim) =
            binding(run, &varve_proto::handle::Handle::of(&volume)?.to_string(), volume.size_bytes);
        context.create(&Api::all(context.client.clone()), &persistent).await?;
        context.create(&run.claims(), &claim).await?;
        return Err(Error::Waiting("waiting for the claim to be bound".into()));
    };
    wait_unless(
        claim.status.is_some_and(|it| it.phase.as_deref() == Some("Bound")),
        "waiting for the claim to be bound",
    )?;
    Ok(Turn::Done(format!("the claim {} is restored and bound", wish.claim_name)))
}

/// The control plane deletes a volume whose restore is cancelled. One that is whole stays.
async fn cancel(run: &mut Run) -> Result<()> {
    if task_id(run) > 0 {
        let (link, cluster) = link(run)?;
        link.client.cancel_task(v1::CancelTaskRequest { cluster, id: task_id(run) }).await?;
    }
    Ok(())
}
