//! Beginning, completing and deleting the backups of one volume, and giving back the layers that none needs.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt, stream};
use varve_types::{BackupId, VolumeId};

use crate::{LayerRef, Manifest, Result, Store, StoreError, layer::folder_of, manifest::path_of};

/// A restore reads them one after the other. A backup that would have more is a full one.
const MAX_LAYERS: usize = 256;
/// A layer that no manifest has ever named may be a merge that is still being written, until it is this old.
const STRAY_SECONDS: i64 = 24 * 3600;
const CHECKS_IN_FLIGHT: usize = 8;

/// `None` if the object is missing or damaged.
fn if_whole<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(StoreError::Missing(_) | StoreError::Damaged { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Store {
    async fn check_indexes(&self, volume: VolumeId, layers: Vec<LayerRef>) -> Result<()> {
        let store = self.clone();
        let check = move |layer: LayerRef| {
            let found = store.layer(volume, layer.id);
            async move { found.index(layer).await.map(drop) }
        };
        stream::iter(layers).map(check).buffer_unordered(CHECKS_IN_FLIGHT).try_collect().await
    }

    /// Lists the backup as being made, on top of `base` if that is whole. A repeat returns the manifest as it is.
    pub async fn begin(&self, mut manifest: Manifest, base: Option<BackupId>) -> Result<Manifest> {
        let volume = manifest.source.volume_id;
        // A layer outlives its backup for as long as later ones need it.
        let is_taken = match if_whole(self.manifest(volume, manifest.id).await)? {
            Some(begun) if begun.started_at == manifest.started_at => return Ok(begun),
            Some(_) => true,
            None => self.layer(volume, manifest.id).touched_at().await? > 0,
        };
        if is_taken {
            return Err(StoreError::Unusable(format!("it has other data under the id {}", manifest.id)));
        }
        let base = match base {
            Some(base) => if_whole(self.manifest(volume, base).await)?,
            None => None,
        };
        if let Some(base) = base.filter(|base| base.is_available() && base.layers.len() < MAX_LAYERS)
            && if_whole(self.check_indexes(volume, base.layers.clone()).await)?.is_some()
        {
            (manifest.previous, manifest.layers) = (Some(base.id), base.layers);
        }
        self.put_manifest(&manifest).await.map(|()| manifest)
    }

    /// Makes the backup available, once its own layer is whole and those below are still there.
    pub async fn complete(&self, volume: VolumeId, id: BackupId, now_ms: u64) -> Result<Manifest> {
        let mut manifest = self.manifest(volume, id).await?;
        if !manifest.is_available() {
            self.check_indexes(volume, manifest.layers.clone()).await?;
            let own = self.layer(volume, id).seal().await?;
            manifest.layers.insert(0, own);
            (manifest.completed_at, manifest.added_bytes) = (Some(now_ms), own.stored_bytes);
            self.put_manifest(&manifest).await?;
        }
        Ok(manifest)
    }

    /// Removes what there is of a backup that was never completed.
    pub async fn abandon(&self, volume: VolumeId, id: BackupId, now_ms: u64) -> Result<()> {
        match self.manifest(volume, id).await {
            Ok(manifest) if !manifest.is_available() => self.delete(volume, &[id], now_ms).await,
            Ok(_) | Err(StoreError::Missing(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    pub async fn delete(&self, volume: VolumeId, ids: &[BackupId], now_ms: u64) -> Result<()> {
        let mut dropped: BTreeSet<_> = ids.iter().copied().collect();
        for id in ids {
            let layers = if_whole(self.manifest(volume, *id).await)?.into_iter().flat_map(|manifest| manifest.layers);
            dropped.extend(layers.map(|layer| layer.id));
        }
        self.remove(ids.iter().map(|id| path_of(volume, *id)).collect()).await?;
        self.sweep(volume, &dropped, now_ms).await
    }

    /// Of the layers that no manifest names, removes those in `dropped` and those that are old.
    ///
    /// A manifest that cannot be read may name any, so then none is removed.
    pub(crate) async fn sweep(&self, volume: VolumeId, dropped: &BTreeSet<BackupId>, now_ms: u64) -> Result<()> {
        // Layers come first, since a backup's manifest is there before its layer. Manifests are listed twice, since one
        // that is written during a listing may be missed while its base, which is deleted meanwhile, is missed too.
        let mut unnamed: BTreeSet<BackupId> =
            self.folders(&folder_of(volume)).await?.iter().filter_map(|name| name.parse().ok()).collect();
        let first = self.backups(Some(volume), &[]).await?;
        for listed in self.backups(Some(volume), &first).await?.iter().chain(&first) {
            let Ok(manifest) = &listed.manifest else { return Ok(()) };
            let own = (!manifest.is_available()).then_some(manifest.id);
            manifest.layers.iter().map(|layer| layer.id).chain(own).for_each(|id| _ = unnamed.remove(&id));
        }
        let old = (now_ms / 1000).cast_signed() - STRAY_SECONDS;
        for id in unnamed {
            let layer = self.layer(volume, id);
            if dropped.contains(&id) || layer.touched_at().await? < old {
                layer.remove().await?;
            }
        }
        Ok(())
    }
}
