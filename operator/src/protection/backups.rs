//! A cluster's backup store, and a StorageBackup for each backup in it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::TryStreamExt;
use kube::{
    ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use ring::digest::{SHA256, digest};
use serde_json::json;
use varve_crds::{
    StorageBackup, StorageCluster,
    backup::{BackupPhase, Source, StorageBackupSpec, StorageBackupStatus, Stored},
    claim::Claim,
    cluster::BackupStore,
    common::Time,
    ops::Phase,
};
use varve_proto::{
    admin::Client,
    dial::CA_FILE,
    v1::{self, backup_store::Location},
};

use super::provisions;
use crate::{Error, Result, backend::word, certificates::files, context::Context, ops::Operation};

/// On a StorageCluster whose store the operator has set. Any other was set by hand, and is left alone.
const SETS_STORE: &str = "varve.io/sets-backup-store";
/// Nothing tells of what other clusters write to the store.
const LIST_AFTER: Duration = Duration::from_secs(300);

/// The store and its revision, when it was listed, and what it had.
type Listing = ((Option<v1::BackupStore>, u64), Instant, Arc<[v1::Backup]>);

/// By the cluster's name.
#[derive(Default)]
pub(crate) struct Listings(Mutex<HashMap<String, Listing>>);

/// With the keys from its Secret.
pub(crate) fn bucket(store: &BackupStore, context: &Context) -> Result<v1::Bucket> {
    let secret = &store.credentials_secret_ref.name;
    let contents = context.caches.secrets.get(secret).map(|secret| files(&secret));
    let contents = contents.ok_or_else(|| Error::Waiting(format!("waiting for the Secret {secret}")))?;
    let key = |name: &str| {
        let found = contents.get(name).or(contents.get(&format!("AWS_{}", name.to_uppercase())));
        found
            .map(|text| text.trim().to_owned())
            .ok_or_else(|| Error::Waiting(format!("the Secret {secret} lacks {name}")))
    };
    let (name, prefix) = store.bucket.split_once('/').unwrap_or((&store.bucket, ""));
    Ok(v1::Bucket {
        endpoint: store.endpoint.clone(),
        name: name.into(),
        prefix: prefix.into(),
        region: store.region.clone().unwrap_or_default(),
        access_key: key("access_key_id")?,
        secret_key: Some(v1::Secret { bytes: key("secret_access_key")?.into() }),
        authority: contents.get(CA_FILE).cloned().unwrap_or_default(),
        timeout_seconds: 0,
    })
}

/// As the control plane would show it, with its defaults, and the digest of its secret key.
fn as_shown(bucket: v1::Bucket) -> Result<(v1::BackupStore, Vec<u8>)> {
    let checked = varve_types::BackupStore::try_from(v1::BackupStore { location: Some(Location::S3(bucket)) });
    let mut store = v1::BackupStore::from(&checked.map_err(|error| Error::Waiting(format!("spec.backup: {error}")))?);
    let secret = if let Some(Location::S3(bucket)) = &mut store.location { bucket.secret_key.take() } else { None };
    Ok((store, digest(&SHA256, &secret.unwrap_or_default().bytes).as_ref().into()))
}

async fn set_store(
    cluster: &StorageCluster,
    client: &Client,
    present: &v1::Protection,
    context: &Context,
) -> Result<()> {
    let (wanted, was_set) = (cluster.spec.backup.as_ref(), cluster.annotations().contains_key(SETS_STORE));
    let wanted = wanted.map(|store| bucket(store, context)).transpose()?;
    let is_current = match wanted.clone().map(as_shown).transpose()? {
        Some((store, digest)) => present.store == Some(store) && present.secret_key_digest == digest,
        None => !was_set || present.store.is_none(),
    };
    if !is_current {
        let store = wanted.clone().map(|bucket| v1::BackupStore { location: Some(Location::S3(bucket)) });
        client.set_backup_store(v1::SetBackupStoreRequest { cluster: cluster.name_any(), store }).await?;
    }
    if was_set != wanted.is_some() {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {SETS_STORE: wanted.map(|_| "true")}}}));
        context.api::<StorageCluster>().patch(&cluster.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(())
}

/// Of all volumes, if `volume` is empty.
pub(crate) async fn list(client: &Client, cluster: &str, volume: &str) -> Result<Vec<v1::Backup>> {
    let request = v1::ListBackupsRequest { cluster: cluster.into(), page_token: String::new(), volume: volume.into() };
    Ok(client.backups(request).try_collect().await?)
}

fn describe(backup: &v1::Backup, cluster_id: &str, active_ops_ref: Option<String>) -> StorageBackupStatus {
    let (claim, known) = (Claim::in_labels(&backup.labels), |text: String| Some(text).filter(|text| !text.is_empty()));
    let stored = Stored {
        backup_id: backup.id.clone(),
        size: backup.added_bytes,
        previous_backup_id: backup.previous.clone(),
        started_at: Some(Time::at(backup.started_unix_millis / 1000)),
        completed_at: backup.completed_unix_millis.map(|at| Time::at(at / 1000)),
    };
    let source = Source {
        claim_name: known(claim.name),
        claim_namespace: known(claim.namespace),
        persistent_volume_name: known(claim.persistent_volume),
        pool_name: backup.pool.clone(),
        pool_uuid: backup.pool_id.clone(),
        lvol_id: backup.volume_id.clone(),
        lvol_name: backup.volume.clone(),
        fs_type: known(claim.fs_type),
        snapshot_id: backup.id.clone(),
        snapshot_name: format!("backup.{}", backup.id),
        node_id: backup.node_id.clone(),
        cluster_uuid: backup.cluster_id.clone(),
    };
    StorageBackupStatus {
        phase: Some(match backup.state() {
            v1::BackupState::Available => BackupPhase::Available,
            v1::BackupState::Creating => BackupPhase::Creating,
            v1::BackupState::Damaged | v1::BackupState::Unspecified => BackupPhase::Failed,
        }),
        api_status: Some(word(backup.state().as_str_name())),
        cluster_id: Some(cluster_id.into()),
        backup: backup.failure.is_none().then_some(stored),
        source: backup.failure.is_none().then_some(source),
        active_ops_ref,
        message: backup.failure.clone(),
        observed_generation: Some(1),
    }
}

pub(crate) async fn reconcile(cluster: Arc<StorageCluster>, context: Arc<Context>) -> Result<()> {
    let name = cluster.name_any();
    let Ok((link, id, present)) = provisions(&name, &context) else { return Ok(()) };
    set_store(&cluster, &link.client, &present, &context).await?;

    let listings = || context.listings.0.lock().expect("nothing panics while it holds them");
    let state = (present.store, present.backups_revision);
    let known = listings().get(&name).filter(|(then, at, _)| *then == state && at.elapsed() < LIST_AFTER).cloned();
    let backups = match known {
        Some((.., backups)) => backups,
        None => {
            let backups: Arc<[_]> =
                if state.0.is_some() { list(&link.client, &id, "").await?.into() } else { Arc::default() };
            listings().insert(name.clone(), (state, Instant::now(), backups.clone()));
            backups
        }
    };

    let own = context.caches.backups.select(|it| it.spec.cluster_ref == name);
    let mut left: BTreeMap<_, _> = own.into_iter().map(|it| (it.name_any(), it)).collect();
    let restores = context.caches.backup_ops.select(|op| op.progress().phase == Some(Phase::Running));
    for backup in backups.iter() {
        let present = left.remove(&backup.id);
        // Another cluster with the same store was first.
        if present.is_none() && context.caches.backups.get(&backup.id).is_some() {
            continue;
        }
        let active = restores.iter().find(|op| op.spec.backup_ref == backup.id).map(|op| op.name_any());
        let spec = StorageBackupSpec { cluster_ref: name.clone(), backup_id: backup.id.clone() };
        let wanted =
            StorageBackup { status: Some(describe(backup, &id, active)), ..StorageBackup::new(&backup.id, spec) };
        context.mirror(present.as_deref(), wanted, &*cluster).await?;
    }
    for name in left.into_keys() {
        context.api::<StorageBackup>().delete_opt(&name, &DeleteParams::default()).await?;
    }
    Ok(())
}
