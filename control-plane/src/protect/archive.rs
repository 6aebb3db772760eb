//! What is in the backup store: listing it, deleting from it, and pruning it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::sync::{Mutex as AsyncMutex, MutexGuard as AsyncGuard, watch};
use tonic::Status;
use tracing::info;
use varve_backup::{Listed, Manifest, Store, StoreError, courier};
use varve_proto::names::one_line;
use varve_types::{BackupId, BackupStore, ClusterId, VolumeId};

use super::Protector;
use crate::{
    clock::now,
    decide::{Refusal, backups},
    model::Cluster,
};

/// Volumes share locks, so that there is a bounded number.
const LOCKS: usize = 32;

type Listing = (BackupStore, Store, Arc<[Listed]>);

#[derive(Default)]
pub(super) struct Archive {
    /// Each cluster's client, and what it listed last.
    listings: Mutex<BTreeMap<ClusterId, Listing>>,
    /// One is held while a volume's manifests are changed.
    locks: [AsyncMutex<()>; LOCKS],
    untidy: Mutex<BTreeSet<(ClusterId, VolumeId)>>,
    pub(super) asked: watch::Sender<()>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics while it holds one")
}

pub(super) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// Clients take UNAVAILABLE for a control plane that is gone.
pub(crate) fn store_status(error: StoreError) -> Status {
    Status::failed_precondition(one_line(&error.to_string()))
}

impl Archive {
    pub(super) async fn lock(&self, volume: VolumeId) -> AsyncGuard<'_, ()> {
        self.locks[usize::from(volume.to_bytes()[15]) % LOCKS].lock().await
    }

    pub(super) fn ask_to_tidy(&self, cluster: ClusterId, volume: VolumeId) {
        locked(&self.untidy).insert((cluster, volume));
        self.asked.send_replace(());
    }

    pub(super) fn take_untidy(
        &self,
        cluster: ClusterId,
        most: usize,
        is_free: impl Fn(VolumeId) -> bool,
    ) -> Vec<VolumeId> {
        let mut untidy = locked(&self.untidy);
        untidy
            .extract_if(.., |(of, volume)| *of == cluster && is_free(*volume))
            .take(most)
            .map(|(_, volume)| volume)
            .collect()
    }
}

impl Protector {
    fn listing(&self, cluster: ClusterId) -> Result<Listing, StoreError> {
        let location = self.plane.read(cluster, |cluster| backups::store(cluster).cloned());
        let location = location.map_err(|refusal| StoreError::Unusable(refusal.to_string()))?;
        if let Some(known) = locked(&self.archive.listings).get(&cluster).filter(|(known, ..)| *known == location) {
            return Ok(known.clone());
        }
        let listing = (location.clone(), Store::open(&location)?, Arc::default());
        locked(&self.archive.listings).insert(cluster, listing.clone());
        Ok(listing)
    }

    pub(super) fn store(&self, cluster: ClusterId) -> Result<Store, StoreError> {
        self.listing(cluster).map(|(_, store, _)| store)
    }

    pub(super) fn note_stored(&self, cluster: ClusterId) {
        self.plane.note(cluster, |memo| {
            memo.backups_revision = millis(now()).max(memo.backups_revision + 1);
            true
        });
    }

    /// In order of id. Unless it has to be `fresh`, it is as it was last listed.
    pub(crate) async fn backups(&self, cluster: ClusterId, fresh: bool) -> Result<Arc<[Listed]>, Status> {
        self.plane.read(cluster, |cluster| backups::store(cluster).map(drop))?;
        let (location, store, known) = self.listing(cluster).map_err(store_status)?;
        if !fresh && !known.is_empty() {
            return Ok(known);
        }
        let mut all = store.backups(None, &known).await.map_err(store_status)?;
        // One that was deleted while it was listed.
        all.retain(|listed| !matches!(listed.manifest, Err(StoreError::Missing(_))));
        all.sort_by_key(|listed| listed.id);
        let all = Arc::<[Listed]>::from(all);
        locked(&self.archive.listings).insert(cluster, (location, store, Arc::clone(&all)));
        Ok(all)
    }

    /// Its volume, and its manifest as it is now. `None` if the store has no such backup.
    pub(crate) async fn find_backup(
        &self,
        cluster: ClusterId,
        id: BackupId,
    ) -> Result<Option<(VolumeId, Result<Manifest, StoreError>)>, Status> {
        for fresh in [false, true] {
            if let Some(volume) = self.backups(cluster, fresh).await?.iter().find(|it| it.id == id).map(|it| it.volume)
            {
                return Ok(match self.store(cluster).map_err(store_status)?.manifest(volume, id).await {
                    Err(StoreError::Missing(_)) => None,
                    Err(error @ (StoreError::Unavailable { .. } | StoreError::Denied { .. })) => {
                        return Err(store_status(error));
                    }
                    manifest => Some((volume, manifest)),
                });
            }
        }
        Ok(None)
    }

    /// Returns whether there was such a backup.
    pub(crate) async fn delete_backup(&self, cluster: ClusterId, id: BackupId, force: bool) -> Result<bool, Status> {
        let Some((volume, manifest)) = self.find_backup(cluster, id).await? else { return Ok(false) };
        if !force && !manifest.is_ok_and(|manifest| manifest.source.cluster_id == cluster) {
            return Err(Status::failed_precondition(format!(
                "backup {id} is not known to be this cluster's: force its deletion"
            )));
        }
        let _lock = self.archive.lock(volume).await;
        if let Some(task) = self.plane.read(cluster, |cluster| backups::user_of(cluster, id).map(|task| task.id)) {
            return Err(Refusal::InUse { kind: "backup", name: id.to_string(), by: format!("task {task}") }.into());
        }
        let deleted = async { self.store(cluster)?.delete(volume, &[id], millis(now())).await }.await;
        self.note_stored(cluster);
        self.archive.ask_to_tidy(cluster, volume);
        deleted.map(|()| true).map_err(store_status)
    }

    /// Deletes what retention has no use for and what was never finished, and then joins layers.
    pub(super) async fn tidy(&self, cluster: ClusterId, volume: VolumeId) -> Result<(), StoreError> {
        let outcome = self.prune(cluster, volume).await;
        if matches!(outcome, Err(StoreError::Unavailable { .. })) {
            self.archive.ask_to_tidy(cluster, volume);
        }
        outcome
    }

    async fn prune(&self, cluster: ClusterId, volume: VolumeId) -> Result<(), StoreError> {
        let store = self.store(cluster)?;
        let lock = self.archive.lock(volume).await;
        let manifests = store.backups(Some(volume), &[]).await?.into_iter().filter_map(|listed| listed.manifest.ok());
        // Only the cluster that writes a volume's backups rewrites them.
        let mut own: Vec<_> = manifests.filter(|manifest| manifest.source.cluster_id == cluster).collect();
        own.sort_by_key(|manifest| manifest.started_at);
        let surplus = self.plane.read(cluster, |cluster| surplus(cluster, volume, &own));
        if !surplus.is_empty() {
            let deleted = store.delete(volume, &surplus, millis(now())).await;
            self.note_stored(cluster);
            deleted?;
            info!(%volume, count = surplus.len(), "backups pruned");
        }
        drop(lock);
        while own.len() > surplus.len() {
            let merging = store.clone();
            let Some(merge) = courier::run(async move { merging.merge(volume, BackupId::random()).await }).await?
            else {
                break;
            };
            let _lock = self.archive.lock(volume).await;
            store.adopt(merge, millis(now())).await?;
            self.note_stored(cluster);
        }
        Ok(())
    }
}

/// `manifests` are the volume's, oldest first. A policy deletes nothing once the volume is detached from it, or gone.
fn surplus(cluster: &Cluster, volume: VolumeId, manifests: &[Manifest]) -> Vec<BackupId> {
    let mut surplus: Vec<_> =
        manifests.iter().filter(|manifest| !manifest.is_available()).map(|manifest| manifest.id).collect();
    let attached = cluster.volumes.get(&volume).into_iter().flat_map(|volume| volume.protection.backup_policies.keys());
    for policy in attached.filter_map(|name| cluster.provisions.backup_policies.get(name)) {
        let own: Vec<_> =
            manifests.iter().filter(|it| it.is_available() && it.policy.as_ref() == Some(&policy.name)).collect();
        let times: Vec<_> = own.iter().map(|manifest| Duration::from_millis(manifest.started_at)).collect();
        surplus.extend(policy.retention.surplus(&times, now()).into_iter().map(|at| own[at].id));
    }
    surplus.retain(|id| backups::user_of(cluster, *id).is_none() && !cluster.is_recovering());
    surplus
}
