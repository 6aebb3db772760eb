//! Having another node serve a PersistentVolume.

use kube::ResourceExt;
use varve_crds::{
    PersistentVolumeOps,
    cluster::StorageClusterStatus,
    common::Time,
    ops::volume::{Connection, CreatorKind, Migration, PersistentVolumeOpsStatus},
};
use varve_proto::v1::{self, VolumeState};

use super::{Operation, Plan, Turn, moves::lacks_parity, plan, require, storage::Storage, target::Target, wait_unless};
use crate::{
    Error, Result,
    caches::{Cache, Caches},
    context::Custom,
};

type Run = super::Run<PersistentVolumeOps>;

const GONE: &str = "the volume has been deleted";

static MIGRATE: Plan<PersistentVolumeOps> = plan![
    Validating(BRIEF, Allowed) => validate,
    Migrating(BRIEF, Allowed) => migrate,
    Verifying(BRIEF, TooLate) => verify;
    undo cancel
];

impl Operation for PersistentVolumeOps {
    fn cache(caches: &Caches) -> &Cache<Self> {
        &caches.volume_ops
    }

    fn target(&self) -> Target {
        Target::Volume(self.spec.persistent_volume_name.clone())
    }

    fn plan(&self) -> &'static Plan<Self> {
        &MIGRATE
    }

    fn is_called_off(&self) -> bool {
        self.spec.abort
    }

    /// What is in no namespace cannot have an owner that is.
    fn is_obsolete(&self, caches: &Caches) -> bool {
        self.spec.creator_ref.as_ref().is_some_and(|creator| {
            let uid = match creator.kind {
                CreatorKind::StorageNodeOps => caches.node_ops.get(&creator.name).and_then(|it| it.uid()),
                CreatorKind::StoragePoolOps => caches.pool_ops.get(&creator.name).and_then(|it| it.uid()),
                CreatorKind::StorageCluster => caches.clusters.get(&creator.name).and_then(|it| it.uid()),
            };
            uid.as_ref() != Some(&creator.uid)
        })
    }

    fn note_queued(status: &mut PersistentVolumeOpsStatus) {
        status.deferred_since.get_or_insert_with(Time::now);
    }
}

fn target(run: &Run) -> &str {
    &run.op.spec.migrate.target_node_ref.name
}

fn storage(run: &Run) -> Result<Storage> {
    Ok(Storage::of_node(&run.context, target(run))?.0)
}

async fn find(storage: &Storage, id: &str) -> Result<Option<v1::Volume>> {
    match storage.client.get_volume(v1::GetVolumeRequest { cluster: storage.name(), name: id.into() }).await {
        Err(status) if status.code() == tonic::Code::NotFound => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

async fn subject(run: &Run, storage: &Storage) -> Result<Option<v1::Volume>> {
    match &run.status.migration {
        Some(migration) => find(storage, &migration.volume).await,
        None => Ok(None),
    }
}

async fn validate(run: &mut Run) -> Result<Turn> {
    let (storage, name) = (storage(run)?, &run.op.spec.persistent_volume_name);
    let persistent = run.context.caches.volumes.get(name);
    let persistent = persistent.ok_or_else(|| Error::Waiting(format!("waiting for the PersistentVolume {name}")))?;
    let handle = persistent.handle().filter(|handle| handle.cluster == storage.id());
    let handle =
        handle.ok_or_else(|| Error::Refused(format!("{name} is no volume of the cluster {}", storage.name())))?;
    let Some(volume) = find(&storage, handle.volume).await? else { return Ok(Turn::Moot(GONE.into())) };
    require(!lacks_parity(&volume), "the volume has no parity, so it cannot leave its node")?;
    run.status.migration = Some(Migration {
        source_node: Some(storage.node(&volume.head).await?.id),
        target_node: storage.node(target(run)).await?.id,
        cluster: volume.cluster_id,
        pool: volume.pool_id,
        volume: volume.id,
        subsystem: volume.nqn,
        member_count: 1,
        ..Default::default()
    });
    Ok(Turn::Next)
}

async fn migrate(run: &mut Run) -> Result<Turn> {
    let storage = storage(run)?;
    let Some(volume) = subject(run, &storage).await? else { return Ok(Turn::Moot(GONE.into())) };
    if volume.head == target(run) {
        return Ok(Turn::Next);
    }
    if run.task_id().is_none() {
        let (cluster, node) = (storage.name(), target(run).into());
        let request = v1::MigrateVolumeRequest { cluster, name: volume.name, node, patience_seconds: None };
        run.note_task(storage.client.migrate_volume(request).await?);
        let task = run.task_id().map(|id| id.to_string());
        if let Some(migration) = &mut run.status.migration {
            (migration.task, migration.continued_at) = (task, Some(Time::now()));
        }
    }
    run.await_task(&storage).await?;
    Ok(Turn::Next)
}

async fn verify(run: &mut Run) -> Result<Turn> {
    let (storage, node) = (storage(run)?, target(run).to_owned());
    let Some(volume) = subject(run, &storage).await? else { return Ok(Turn::Moot(GONE.into())) };
    require(volume.head == node, format!("the volume has moved on, to {}", volume.head))?;
    let is_served = matches!(volume.state(), VolumeState::Serving | VolumeState::Closed);
    wait_unless(is_served, volume.waiting_for.unwrap_or(format!("waiting for {node} to open the volume")))?;
    let path = |export: &v1::Export| Connection {
        nqn: volume.nqn.clone(),
        address: export.address.clone(),
        port: export.port,
        transport: "tcp".into(),
    };
    let Some(migration) = run.status.migration.as_mut().filter(|it| it.source_node != Some(it.target_node.clone()))
    else {
        return Ok(Turn::Done(format!("{node} serves the volume already")));
    };
    migration.connections = Some(volume.exports.iter().filter(|it| it.node == node).map(path).collect());
    // A repeat counts it twice, which only brings a realignment forward.
    let before = storage.resource.present_status();
    let volume_move_generation = Some(before.volume_move_generation.unwrap_or(0) + 1);
    if run.recall("counted").is_none() {
        run.context.report(&*storage.resource, StorageClusterStatus { volume_move_generation, ..before }).await?;
        run.note_first("counted", true)?;
    }
    Ok(Turn::Done(format!("{node} serves the volume")))
}

/// It looks for the task, whose id may not have been stored. A volume that has moved by now stays where it is.
async fn cancel(run: &mut Run) -> Result<()> {
    let storage = storage(run)?;
    let Some(volume) = subject(run, &storage).await? else { return Ok(()) };
    let (cluster, ours) = (storage.name(), Some(v1::task::Move { volume_id: volume.id, to: target(run).to_string() }));
    let tasks = storage.client.list_tasks(v1::ListTasksRequest { cluster: cluster.clone() }).await?.tasks;
    if let Some(task) = tasks.iter().find(|it| it.r#move == ours && it.ended_unix_seconds.is_none()) {
        storage.client.cancel_task(v1::CancelTaskRequest { cluster, id: task.id }).await?;
    }
    Ok(())
}
