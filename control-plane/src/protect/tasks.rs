//! Seeing a backup, a restore or a check through. A head moves the blocks, and this does the rest with the store.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::error;
use varve_backup::{Formatted, Key, Manifest, Source, StoreError, courier};
use varve_proto::names::one_line;
use varve_types::{ClusterId, Route, SnapshotId, TransferState, VolumeId};

use super::{Protector, archive::millis};
use crate::{
    PlaneError,
    clock::now,
    decide::{backups, transfers},
    model::{BackupRef, Cluster, Format, Snapshot, SnapshotState, TaskId, TaskNote, Work},
};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The most of a restore that is done again when its head dies.
const NOTE_INTERVAL: Duration = Duration::from_secs(3);
/// A merge may replace a layer under a check, which then begins again.
const CHECKS: usize = 3;

enum Halt {
    Passing(String),
    Final(String),
}

impl From<StoreError> for Halt {
    fn from(error: StoreError) -> Self {
        let text = one_line(&error.to_string());
        if matches!(error, StoreError::Unavailable { .. }) { Self::Passing(text) } else { Self::Final(text) }
    }
}

impl From<PlaneError> for Halt {
    fn from(error: PlaneError) -> Self {
        Self::Passing(error.to_string())
    }
}

fn manifest(cluster: &Cluster, snapshot: &Snapshot, of: BackupRef, policy: Option<String>) -> Manifest {
    let volume = &cluster.volumes[&snapshot.volume];
    let source = Source {
        cluster_id: cluster.spec.id,
        pool_id: volume.pool,
        pool: cluster.pools[&volume.pool].name.clone(),
        volume_id: volume.id,
        volume: volume.name.clone(),
        node_id: volume.head,
        size_bytes: snapshot.size_bytes,
        sector_bytes: volume.options.sector.bytes(),
        compressed: volume.options.is_compressed,
        client_compression: volume.options.reduction.compresses,
        client_deduplication: volume.options.reduction.deduplicates,
        formatted: match snapshot.format {
            Format::Never => Formatted::Never,
            Format::Begun => Formatted::Begun,
            Format::Done => Formatted::Done,
        },
        key: volume.key.clone().map(|key| Key {
            id: key.id,
            wrapper: key.wrapper,
            nonce: key.nonce,
            sealed: key.sealed,
        }),
        labels: volume.protection.labels.clone(),
    };
    let (started_at, layers) = (millis(snapshot.created), Vec::new());
    Manifest { id: of.id, policy, previous: None, started_at, completed_at: None, added_bytes: 0, source, layers }
}

impl Protector {
    async fn until<T>(&self, cluster: ClusterId, check: impl Fn(&Cluster) -> Option<T>) -> T {
        loop {
            if let Some(found) = self.plane.wait_for(cluster, Instant::now() + Duration::from_secs(3600), &check).await
            {
                return found;
            }
        }
    }

    fn note_task(&self, cluster: ClusterId, task: TaskId, note: Option<TaskNote>) {
        self.plane.note(cluster, |memo| {
            match note.clone() {
                Some(note) => memo.task_notes.insert(task, note),
                None => memo.task_notes.remove(&task),
            }
            .is_some_and(|old| old.waiting_for != note.and_then(|note| note.waiting_for))
        });
    }

    /// Returns once the task has ended, however that came about, or a recovery has begun.
    pub(super) async fn carry_out(self: Arc<Self>, cluster: ClusterId, task: TaskId) {
        let running = |it: &Cluster| {
            it.tasks.get(&task).filter(|task| task.end.is_none() && !it.is_recovering()).map(|task| task.work.clone())
        };
        let Some(work) = self.plane.read(cluster, running) else { return };
        tokio::select! {
            () = self.until(cluster, |cluster| running(cluster).is_none().then_some(())) => {}
            () = self.persist(cluster, task, &work) => {}
        }
        self.note_task(cluster, task, None);
        if let Work::Backup { of, .. } = work {
            self.archive.ask_to_tidy(cluster, of.volume);
        }
    }

    async fn persist(self: &Arc<Self>, cluster: ClusterId, task: TaskId, work: &Work) {
        loop {
            let outcome = match work {
                Work::Backup { of, policy } => self.back_up(cluster, task, *of, policy.as_ref()).await,
                Work::Restore { from, to } => self.restore(cluster, task, *from, *to).await,
                Work::Verify(backup) => self.verify(cluster, task, *backup).await,
                _ => unreachable!("steering does the other kinds"),
            };
            let outcome = match outcome {
                Ok(bytes) => Ok(bytes),
                Err(Halt::Final(why)) => Err(why),
                Err(Halt::Passing(why)) => {
                    self.note_task(cluster, task, Some(TaskNote { waiting_for: Some(why), ..TaskNote::default() }));
                    sleep(RETRY_AFTER).await;
                    continue;
                }
            };
            match self
                .plane
                .change_if_due(cluster, move |cluster| Ok(backups::end(cluster, task, outcome.clone())))
                .await
            {
                Ok(()) => return,
                Err(failure) => error!("cannot store the end of a task: {failure}"),
            }
            sleep(RETRY_AFTER).await;
        }
    }

    /// Has the head carry the task's transfer out. Returns the bytes that the last head has moved.
    async fn transfer(&self, cluster: ClusterId, task: TaskId, route: Route) -> Result<u64, Halt> {
        self.note_task(cluster, task, None);
        let found = self.plane.read(cluster, |cluster| backups::transfer_of(&cluster.tasks.get(&task)?.work));
        let (volume, id) = found.ok_or_else(|| Halt::Final("its task has gone".into()))?;
        let end = |cluster: &Cluster| {
            let Some(volume) = cluster.volumes.get(&volume).filter(|volume| !volume.is_hidden) else {
                return Some(Err(Halt::Final("the volume was deleted".into())));
            };
            match transfers::state(cluster, volume, id) {
                // What it has moved would be laid over other layers than those that it is the difference from.
                _ if volume.agenda.transfers.get(&id).is_some_and(|(begun, _)| *begun != route) => {
                    Some(Err(Halt::Final("the backup store has changed since it began".into())))
                }
                TransferState::Done => {
                    Some(Ok(cluster.transfer_report(volume, id).map_or(0, |report| report.moved_bytes)))
                }
                TransferState::Failed(why) => Some(Err(Halt::Final(why))),
                TransferState::Running | TransferState::Waiting(_) => None,
            }
        };
        loop {
            let route = route.clone();
            self.plane.change_if_due(cluster, move |it| Ok(backups::start_transfer(it, task, route.clone()))).await?;
            if let Some(outcome) = self.plane.wait_for(cluster, Instant::now() + NOTE_INTERVAL, &end).await {
                return outcome;
            }
            self.plane.change_if_due(cluster, move |cluster| Ok(transfers::note_progress(cluster, volume, id))).await?;
        }
    }

    async fn back_up(
        &self,
        cluster: ClusterId,
        task: TaskId,
        of: BackupRef,
        policy: Option<&String>,
    ) -> Result<u64, Halt> {
        let snapshot = SnapshotId(of.id.0);
        let taken =
            |cluster: &Cluster| match cluster.snapshots.get(&snapshot).filter(|snapshot| snapshot.name.is_some()) {
                None => Some(Err(Halt::Final("the volume was deleted".into()))),
                Some(Snapshot { state: SnapshotState::Failed(why), .. }) => {
                    Some(Err(Halt::Final(format!("its snapshot has failed: {why}"))))
                }
                Some(Snapshot { state: SnapshotState::Taking | SnapshotState::Cut, .. }) => None,
                Some(ready) => {
                    Some(Ok((manifest(cluster, ready, of, policy.cloned()), backups::base_for(cluster, of))))
                }
            };
        let ((manifest, base), store) = (self.until(cluster, taken).await?, self.store(cluster)?);
        let lock = self.archive.lock(of.volume).await;
        let manifest = store.begin(manifest, base).await?;
        drop(lock);
        self.note_stored(cluster);
        if !manifest.is_available() {
            self.transfer(
                cluster,
                task,
                Route::ToStore { snapshot, base: manifest.previous.map(|id| SnapshotId(id.0)) },
            )
            .await?;
        }
        let _lock = self.archive.lock(of.volume).await;
        let manifest = self.store(cluster)?.complete(of.volume, of.id, millis(now())).await?;
        self.note_stored(cluster);
        Ok(manifest.added_bytes)
    }

    async fn restore(&self, cluster: ClusterId, task: TaskId, from: BackupRef, to: VolumeId) -> Result<u64, Halt> {
        // Only records from before a recovery have the task running still.
        if self.plane.read(cluster, |cluster| {
            cluster.volumes.get(&to).is_some_and(|it| !it.is_hidden && !it.protection.is_restoring)
        }) {
            return Ok(0);
        }
        self.transfer(cluster, task, Route::FromStore { volume: from.volume, backup: from.id }).await
    }

    async fn verify(self: &Arc<Self>, cluster: ClusterId, task: TaskId, backup: BackupRef) -> Result<u64, Halt> {
        let mut checks = 1..CHECKS;
        loop {
            let (store, protector) = (self.store(cluster)?, Arc::clone(self));
            let note = move |done_bytes, total_bytes| {
                protector.note_task(cluster, task, Some(TaskNote { done_bytes, total_bytes, waiting_for: None }));
            };
            match courier::run(async move { store.verify(backup.volume, backup.id, note).await }).await {
                Err(StoreError::Missing(_)) if checks.next().is_some() => {}
                outcome => return Ok(outcome?),
            }
        }
    }
}
