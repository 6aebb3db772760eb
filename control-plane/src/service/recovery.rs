//! The admin calls that back a cluster's records up, and that recover a cluster.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use tonic::Status;
use tracing::{info, warn};
use varve_backup::Store;
use varve_proto::{
    ConvertError,
    names::check_name,
    v1::{self, begin_recovery_request::From},
};
use varve_types::{BackupStore, ClusterId, PoolId};

use super::{describe, publish::deadline, requests::new_cluster};
use crate::{
    catalogue, codec,
    decide::{Decision, Refusal, backups, batch::Batch, clusters, keyring, recovery},
    keeper::random,
    model::{Change, Cluster, ClusterSpec, Record, State, Survey},
    plane::{Plane, Reach},
    protect::{Protector, store_status},
    steering,
    store::Operation,
};

pub(super) async fn back_up(
    protector: &Protector,
    cluster: ClusterId,
    request: v1::BackUpCatalogueRequest,
) -> Result<v1::BackUpCatalogueResponse, Status> {
    let location = match request.store {
        Some(store) => BackupStore::try_from(store)?,
        None => protector.plane.read(cluster, |cluster| backups::store(cluster).cloned())?,
    };
    let time =
        || jiff::Timestamp::try_from(SystemTime::now()).unwrap_or_default().strftime("%Y%m%dT%H%M%SZ").to_string();
    let name = if request.name.is_empty() { time() } else { request.name };
    check_name("backup", &name)?;
    let key = protector.keeper.wrapping_key(cluster).await?;
    let (cluster_name, records) =
        protector.plane.read(cluster, |cluster| (cluster.spec.name.clone(), recovery::export(cluster)));
    let sealed = catalogue::seal(cluster, &records, &key, random()?);
    let (bytes, store) = (sealed.len() as u64, Store::open(&location).map_err(store_status)?);
    let path = store.put_catalogue(&cluster_name, &name, sealed).await.map_err(store_status)?;
    info!(cluster = cluster_name, path, "records backed up");
    Ok(v1::BackUpCatalogueResponse { path, bytes })
}

/// As many of the changes as one transaction holds. It can have no two of one record.
fn first_of(cluster: ClusterId, changes: &[Change]) -> Vec<Change> {
    let (mut batch, mut keys) = (Batch::default(), BTreeSet::new());
    for change in changes {
        let (Operation::Put { key, .. } | Operation::Delete { key }) = codec::operation(cluster, change);
        if batch.is_full() || !keys.insert(key) {
            break;
        }
        batch.push(change.clone());
    }
    batch.into_changes()
}

/// In as many transactions as it takes.
async fn store_all(plane: &Arc<Plane>, cluster: ClusterId, changes: Vec<Change>) -> Result<(), Status> {
    let (changes, mut done) = (Arc::<[Change]>::from(changes), 0);
    while done < changes.len() {
        let all = Arc::clone(&changes);
        let next = move |_: &State| {
            let changes = first_of(cluster, &all[done..]);
            Ok(Decision { cluster, outcome: changes.len(), changes })
        };
        done += plane.change_state(next).await?;
    }
    Ok(())
}

async fn import(
    protector: &Protector,
    name: &str,
    from: v1::begin_recovery_request::Catalogue,
) -> Result<ClusterId, Status> {
    let location = BackupStore::try_from(from.store.ok_or(ConvertError::Missing("the backup store"))?)?;
    let (vault, store) = (keyring::vault_named(&from.vault)?, Store::open(&location).map_err(store_status)?);
    let which =
        (!from.name.is_empty()).then(|| check_name("backup", &from.name).map(|()| from.name.as_str())).transpose()?;
    let sealed = store.catalogue(name, which).await.map_err(store_status)?;
    let unreadable = |error: catalogue::CatalogueError| Status::failed_precondition(error.to_string());
    let (cluster, wrapper) = catalogue::key_of(&sealed).map_err(unreadable)?;
    let mut records = catalogue::open(&sealed, &protector.keeper.find(vault.as_deref(), cluster, wrapper).await?)
        .map_err(unreadable)?;
    for record in &mut records {
        // Its keys are where this one was found.
        if let Record::Keyring(keyring) = record {
            keyring.vault.clone_from(&vault);
        }
    }
    if !matches!(records.first(), Some(Record::Cluster(spec)) if (spec.id, spec.name.as_str()) == (cluster, name)) {
        return Err(Status::failed_precondition(format!("that backup is not of cluster {name}")));
    }
    let changes = recovery::import(&protector.plane.current().state, records)?;
    store_all(&protector.plane, cluster, changes).await.map(|()| cluster)
}

pub(super) async fn begin(protector: &Protector, request: v1::BeginRecoveryRequest) -> Result<v1::Cluster, Status> {
    let (plane, _alone) = (&protector.plane, protector.recovering.lock().await);
    let cluster = match request.from {
        None => {
            let cluster = clusters::find(&plane.current().state, &request.name)?.spec.id;
            plane.change(cluster, |cluster| Ok(recovery::begin(cluster))).await.map(|()| cluster)?
        }
        Some(From::Id(id)) => {
            let id = id.parse().map_err(|_| Status::invalid_argument("a cluster id is a UUID"))?;
            let (spec, pool) =
                (ClusterSpec { id, ..new_cluster(request.name, request.scheme, None, None)? }, PoolId::random());
            plane.change_state(move |state| recovery::begin_anew(state, spec.clone(), pool)).await.map(|()| id)?
        }
        Some(From::Catalogue(catalogue)) => {
            check_name("cluster", &request.name)?;
            import(protector, &request.name, catalogue).await?
        }
    };
    Ok(plane.read(cluster, describe::cluster))
}

fn ask_for_survey(plane: &Plane, cluster: ClusterId, survey: Option<Survey>) -> Option<Survey> {
    plane.update(|current| {
        (Reach::Nodes, std::mem::replace(&mut current.state.cluster_mut(cluster).memo.survey, survey))
    })
}

pub(super) async fn finish(
    protector: &Protector,
    cluster: ClusterId,
    request: v1::FinishRecoveryRequest,
) -> Result<v1::RecoveryReport, Status> {
    let (plane, deadline, _alone) = (&protector.plane, deadline(request.timeout_ms), protector.recovering.lock().await);
    let mut report =
        v1::RecoveryReport { recovered: plane.read(cluster, Cluster::is_recovering), ..Default::default() };
    if report.recovered {
        let overcome = async |obstacle: &(dyn Fn(&Cluster) -> Option<String> + Sync)| {
            plane.wait_for(cluster, deadline, |cluster| obstacle(cluster).is_none().then_some(())).await;
            plane
                .read(cluster, obstacle)
                .map_or(Ok(()), |why| Err(Status::deadline_exceeded(Refusal::NotRecoverable(why).to_string())))
        };
        let absent = |cluster: &Cluster| recovery::obstacle(cluster, request.nodes, request.force);
        overcome(&absent).await?;
        // Nothing changes while a cluster is recovered, so an earlier call's answers still hold.
        if plane.read(cluster, |cluster| cluster.memo.survey.is_none()) {
            ask_for_survey(plane, cluster, Some(Survey::new(u64::from_le_bytes(random()?))));
        }
        let unheard = |cluster: &Cluster| {
            absent(cluster).or_else(|| {
                Some(format!("{} has not told what it holds", cluster.device_name(recovery::unheard(cluster)?)))
            })
        };
        overcome(&unheard).await?;

        steering::observe(plane, cluster);
        let answers = ask_for_survey(plane, cluster, None).unwrap_or_default().answers;
        let recovery::Findings { changes, adopted_volumes, warnings, .. } =
            plane.read(cluster, |cluster| recovery::conclude(cluster, &answers))?;
        store_all(plane, cluster, changes).await?;
        plane.reconcile(cluster).await?;
        warnings.iter().for_each(|warning| warn!(%cluster, "{warning}"));
        info!(%cluster, adopted_volumes, "cluster recovered");
        (report.devices, report.adopted_volumes, report.warnings) = (answers.len() as u64, adopted_volumes, warnings);
    }
    (report.volumes, report.snapshots) =
        plane.read(cluster, |it| (it.volume_names.len() as u64, it.snapshot_names.len() as u64));
    Ok(report)
}
