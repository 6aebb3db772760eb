//! The admin calls for the backup store, backups and their policies.

use std::collections::BTreeMap;

use ring::digest;
use tonic::Status;
use uuid::Uuid;
use varve_backup::{
    Formatted, Listed, Manifest, Store,
    retention::{Retention, parse_span, parse_tiers, span_text},
};
use varve_proto::{
    limits::PAGE_ITEMS,
    names::one_line,
    v1::{self, backup_store::Location},
};
use varve_types::{BackupId, BackupStore, ClusterId, SectorSize, VolumeId};

use super::{publish::volume_id, replication, tasks};
use crate::{
    decide::{Refusal, backups, clusters::DEFAULT_POOL, volumes::NewVolume},
    model::{BackupPolicy, BackupRef, Cluster, Format, Wishes, WrappedKey},
    protect::{Protector, store_status},
};

pub(super) fn backup_id(text: &str) -> Result<BackupId, Status> {
    text.parse().map_err(|_| Status::invalid_argument("a backup id is a UUID, as `varve backup list` shows it"))
}

fn describe_policy(policy: &BackupPolicy) -> v1::BackupPolicy {
    v1::BackupPolicy {
        name: policy.name.clone(),
        schedule: policy.retention.schedule(),
        max_versions: policy.retention.max_versions,
        max_age: policy.retention.max_age.map(span_text).unwrap_or_default(),
        id: policy.id.to_string(),
        last_backup_unix_seconds: policy.last_backup.map(|at| at.as_secs()),
    }
}

pub(super) fn protection(cluster: &Cluster) -> v1::Protection {
    let provisions = &cluster.provisions;
    let mut store = provisions.store.as_ref().map(v1::BackupStore::from);
    let secret = match store.as_mut().and_then(|store| store.location.as_mut()) {
        Some(Location::S3(bucket)) => bucket.secret_key.take(),
        _ => None,
    };
    v1::Protection {
        store,
        secret_key_digest: secret
            .map(|it| digest::digest(&digest::SHA256, &it.bytes).as_ref().into())
            .unwrap_or_default(),
        backups_revision: cluster.memo.backups_revision,
        backup_policies: provisions.backup_policies.values().map(describe_policy).collect(),
        pairs: provisions.pairs.values().map(replication::describe_pair).collect(),
        replication_policies: provisions.replication_policies.values().map(replication::describe_policy).collect(),
    }
}

pub(super) async fn set_store(
    protector: &Protector,
    cluster: ClusterId,
    store: Option<v1::BackupStore>,
) -> Result<v1::Protection, Status> {
    let store = store.map(BackupStore::try_from).transpose()?;
    if let Some(store) = &store {
        Store::open(store).map_err(store_status)?.probe().await.map_err(store_status)?;
    }
    protector.plane.change(cluster, move |cluster| Ok(backups::set_store(cluster, store.clone()))).await?;
    Ok(protector.plane.read(cluster, protection))
}

pub(super) async fn put_policy(
    protector: &Protector,
    cluster: ClusterId,
    asked: Option<v1::BackupPolicy>,
) -> Result<v1::BackupPolicy, Status> {
    let (v1::BackupPolicy { name, schedule, max_versions, max_age, .. }, id) =
        (asked.unwrap_or_default(), Uuid::new_v4());
    let max_age = (!max_age.is_empty()).then(|| parse_span(&max_age)).transpose().map_err(Refusal::from)?;
    let retention = Retention { tiers: parse_tiers(&schedule).map_err(Refusal::from)?, max_versions, max_age };
    let put = move |cluster: &Cluster| backups::put_policy(cluster, id, &name, retention.clone());
    Ok(describe_policy(&protector.plane.change(cluster, put).await?))
}

pub(super) async fn delete_policy(protector: &Protector, cluster: ClusterId, name: &str) -> Result<bool, Status> {
    loop {
        let name = name.to_owned();
        if let Some(deleted) =
            protector.plane.change(cluster, move |cluster| Ok(backups::delete_policy(cluster, &name))).await?
        {
            return Ok(deleted);
        }
    }
}

/// Whoever can write to the store has chosen these texts.
fn describe(listed: &Listed) -> v1::Backup {
    let named = v1::Backup { id: listed.id.to_string(), volume_id: listed.volume.to_string(), ..Default::default() };
    let manifest = match &listed.manifest {
        Ok(manifest) => manifest,
        Err(error) => {
            return v1::Backup {
                state: v1::BackupState::Damaged.into(),
                failure: Some(one_line(&error.to_string())),
                ..named
            };
        }
    };
    let source = &manifest.source;
    let labels = source.labels.iter().take(varve_proto::limits::MAX_LABELS);
    v1::Backup {
        state: if manifest.is_available() { v1::BackupState::Available } else { v1::BackupState::Creating }.into(),
        previous: manifest.previous.map(|id| id.to_string()),
        policy: manifest.policy.as_deref().map(one_line),
        started_unix_millis: manifest.started_at,
        completed_unix_millis: manifest.completed_at,
        added_bytes: manifest.added_bytes,
        stored_bytes: manifest.stored_bytes(),
        cluster_id: source.cluster_id.to_string(),
        pool: one_line(&source.pool),
        pool_id: source.pool_id.to_string(),
        volume: one_line(&source.volume),
        node_id: source.node_id.to_string(),
        size_bytes: source.size_bytes,
        encrypted: source.key.is_some(),
        labels: labels.map(|(key, value)| (one_line(key), one_line(value))).collect(),
        ..named
    }
}

pub(super) async fn list(
    protector: &Protector,
    cluster: ClusterId,
    request: v1::ListBackupsRequest,
) -> Result<v1::ListBackupsResponse, Status> {
    let after = (!request.page_token.is_empty()).then(|| backup_id(&request.page_token)).transpose()?;
    let all = protector.backups(cluster, after.is_none()).await?;
    let is_wanted = |it: &v1::Backup| ["", &it.volume, &it.volume_id].contains(&request.volume.as_str());
    let rest = &all[all.partition_point(|listed| Some(listed.id) <= after)..];
    let backups: Vec<_> = rest.iter().map(describe).filter(is_wanted).take(PAGE_ITEMS).collect();
    let next_page_token = backups.get(PAGE_ITEMS - 1).map(|last| last.id.clone()).unwrap_or_default();
    Ok(v1::ListBackupsResponse { backups, next_page_token })
}

async fn available(protector: &Protector, cluster: ClusterId, id: &str) -> Result<(BackupRef, Manifest), Status> {
    let id = backup_id(id)?;
    let found = protector.find_backup(cluster, id).await?;
    let (volume, manifest) = found.ok_or_else(|| Status::not_found(format!("the backup store has no backup {id}")))?;
    let manifest = Some(manifest.map_err(store_status)?).filter(Manifest::is_available);
    Ok((
        BackupRef { volume, id },
        manifest.ok_or_else(|| Status::failed_precondition(format!("backup {id} is not complete")))?,
    ))
}

pub(super) async fn verify(protector: &Protector, cluster: ClusterId, id: &str) -> Result<v1::TaskResponse, Status> {
    let (backup, _) = available(protector, cluster, id).await?;
    tasks::start(&protector.plane, cluster, move |cluster| backups::verify(cluster, backup)).await
}

pub(super) async fn restore(
    protector: &Protector,
    cluster: ClusterId,
    request: v1::RestoreBackupRequest,
) -> Result<v1::TaskResponse, Status> {
    let (from, Manifest { source, .. }) = available(protector, cluster, &request.id).await?;
    let wishes = Wishes {
        is_encrypted: Some(source.key.is_some()),
        sector: Some(SectorSize::new(source.sector_bytes).ok_or(Refusal::Sector(source.sector_bytes))?),
        host_compresses: Some(source.client_compression),
        host_deduplicates: Some(source.client_deduplication),
        is_compressed: Some(source.compressed),
        ..Wishes::default()
    };
    let (id, pool) = (
        volume_id(request.volume_id)?.unwrap_or_else(VolumeId::random),
        if request.pool.is_empty() { DEFAULT_POOL } else { &request.pool },
    );
    let labels: BTreeMap<_, _> = request.labels.into_iter().collect();
    let mut new = NewVolume { wishes, labels, ..NewVolume::new(id, &request.name, source.size_bytes, pool) };
    let format = match source.formatted {
        Formatted::Never => Format::Never,
        Formatted::Begun => Format::Begun,
        Formatted::Done => Format::Done,
    };
    let wrapped =
        source.key.map(|key| WrappedKey { id: key.id, wrapper: key.wrapper, nonce: key.nonce, sealed: key.sealed });
    let key_id = wrapped.as_ref().map(|key| key.id);
    // The key store is asked only once all else is known to be in order.
    protector.plane.settle(cluster, Cluster::is_everyone_online).await;
    let trial = protector
        .plane
        .read(cluster, |cluster| backups::restore(cluster, &new, from, key_id, format).map(|it| it.outcome));
    if let (Err(Refusal::NeedsKey), Some(wrapped)) = (trial, &wrapped) {
        let key = protector.keeper.unwrap(cluster, source.cluster_id, wrapped).await?;
        new.key = Some(protector.keeper.wrap(cluster, Some(&key)).await?);
    }
    let task =
        tasks::start(&protector.plane, cluster, move |cluster| backups::restore(cluster, &new, from, key_id, format))
            .await?;
    // Its layout may be new.
    protector.plane.reconcile(cluster).await?;
    Ok(task)
}
