//! The StorageCluster: creating it, letting its nodes join, activating it and keeping its pods current.

mod absences;
mod joining;
pub(crate) mod plan;
mod rollout;
mod status;
pub(crate) mod workload;

use std::sync::Arc;

use kube::ResourceExt;
use varve_crds::{
    StorageCluster, StoragePool,
    cluster::{Phase, StorageClusterSpec, StorageClusterStatus},
    common::Step,
    names::{CONTROL_PLANE, ELASTIC_LABEL, default_pool},
    pool::StoragePoolSpec,
};
use varve_proto::{limits::MAX_VOLUMES_PER_HEAD, mirror::Contact, v1};

use crate::{
    Result,
    admission::rules,
    backend::Link,
    children::Owner,
    context::{Context, Custom},
};

pub(crate) use absences::Absences;
pub(crate) use joining::{has_joined, least_domains, obstacle, shortfall};

fn step(state: &str) -> Option<Step> {
    Some(Step { state: state.into(), deadline: None })
}

fn settings(spec: &StorageClusterSpec) -> v1::ClusterSettings {
    let [warning, critical] =
        [&spec.warning_threshold, &spec.critical_threshold].map(|it| it.as_ref()?.capacity.map(u32::from));
    let critical = critical.unwrap_or(warning.unwrap_or(0).max(90));
    v1::ClusterSettings {
        warning_percent: warning.or(Some(critical.min(80))),
        critical_percent: Some(critical),
        max_volumes_per_node: spec.max_subsystem_count.map(u32::from).or(MAX_VOLUMES_PER_HEAD.try_into().ok()),
        peer_tls: spec.enable_peer_tls.or(Some(false)),
        node_affinity: spec.enable_node_affinity.or(Some(false)),
        ..Default::default()
    }
}

/// As the control plane has it.
pub(crate) fn vault_url(spec: &StorageClusterSpec) -> Option<String> {
    let vault = spec.kms.as_ref()?.vault.as_ref()?;
    Some(
        vault
            .profile
            .iter()
            .fold(vault.endpoint.trim_end_matches('/').to_owned(), |url, profile| format!("{url}#{profile}")),
    )
}

/// For the pools that no StoragePool stands for too.
async fn encrypt_all_pools(cluster: &StorageCluster, overview: &v1::Overview, link: &Link) -> Result<()> {
    for pool in overview.pools.iter().filter(|pool| !pool.defaults.unwrap_or_default().encrypted()) {
        let defaults = Some(v1::VolumeOptions { encrypted: Some(true), ..Default::default() });
        link.client
            .update_pool(v1::UpdatePoolRequest {
                cluster: cluster.name_any(),
                name: pool.name.clone(),
                limits: None,
                defaults,
            })
            .await?;
    }
    Ok(())
}

pub(crate) fn key_schedule(spec: &varve_crds::cluster::StorageClusterSpec) -> Option<String> {
    let rotation = spec.key_rotation.as_ref().filter(|rotation| rotation.enabled)?;
    Some(rotation.schedule.as_deref().map(str::trim).filter(|it| !it.is_empty()).unwrap_or("@weekly").into())
}

/// Returns what the control plane has against it, if anything.
async fn configure_keys(cluster: &StorageCluster, link: &Link) -> Result<Option<String>> {
    let (name, spec) = (cluster.name_any(), &cluster.spec);
    let vault = vault_url(spec);
    let schedule = key_schedule(spec);
    let present = link.client.get_keyring(v1::KeyringRequest { cluster: name.clone() }).await?;
    // One at a time, so that a bad schedule does not send keys to the wrong store.
    let changes = [
        ("kms", (vault != present.vault).then(|| (Some(vault.unwrap_or_default()), None))),
        ("keyRotation", (schedule != present.schedule).then(|| (None, Some(schedule.unwrap_or_default())))),
    ];
    for (field, change) in changes {
        let Some((vault, schedule)) = change else { continue };
        match link.client.update_keyring(v1::UpdateKeyringRequest { cluster: name.clone(), vault, schedule }).await {
            Err(status) if status.code() != tonic::Code::Unavailable => {
                return Ok(Some(format!("spec.{field}: {}", status.message())));
            }
            outcome => _ = outcome?,
        }
    }
    Ok(None)
}

pub(crate) async fn reconcile(cluster: Arc<StorageCluster>, context: Arc<Context>) -> Result<()> {
    if !context.hold(&*cluster).await? {
        return Ok(());
    }
    let before = StorageClusterStatus { observed_generation: cluster.metadata.generation, ..cluster.present_status() };
    let waiting =
        |phase, message: String| StorageClusterStatus { phase: Some(phase), message: Some(message), ..before.clone() };
    let status = match (&before.uuid, context.backend.overview(&cluster), context.backend.contact().0) {
        (_, Some((link, overview)), _) => return Box::pin(run(&cluster, &context, &link, overview, before)).await,
        (None, ..) if cluster.is_deleted() => return context.release(&*cluster).await,
        // The operator has only just started, and knows no better than before.
        (.., Contact::NotYet)
            if before.phase.is_some() && context.caches.control_planes.get(CONTROL_PLANE).is_some() =>
        {
            return Ok(());
        }
        (None, _, Contact::Following) => match rules::cluster(&cluster, &context.config).require() {
            Ok(()) => create(&cluster, &context, before).await?,
            Err(refusal) => waiting(Phase::Pending, refusal.to_string()),
        },
        (None, ..) => waiting(Phase::Pending, format!("waiting for the ControlPlane {CONTROL_PLANE}")),
        (Some(id), _, Contact::Following) => {
            // The copy lags behind a creation.
            let Some(link) = context.backend.link() else { return Ok(()) };
            if link.client.list_clusters(v1::ListClustersRequest {}).await?.clusters.iter().any(|it| it.id == *id) {
                return Ok(());
            }
            if cluster.is_deleted() {
                return let_go(&cluster, &context).await;
            }
            waiting(
                Phase::Unavailable,
                format!("the control plane has no cluster {id}: see the manual on disaster recovery"),
            )
        }
        (Some(_), ..) => {
            waiting(Phase::Unavailable, "the control plane does not answer; attached volumes go on working".into())
        }
    };
    context.report(&*cluster, status).await
}

async fn let_go(cluster: &StorageCluster, context: &Context) -> Result<()> {
    workload::remove(cluster, context).await?;
    context.release(cluster).await
}

/// One of that name that the control plane has already is adopted, with its volumes.
async fn create(
    cluster: &StorageCluster,
    context: &Context,
    before: StorageClusterStatus,
) -> Result<StorageClusterStatus> {
    let (Some(link), Some(Phase::Creating)) = (context.backend.link(), before.phase) else {
        return Ok(StorageClusterStatus {
            phase: Some(Phase::Creating),
            step: step("Requesting"),
            message: None,
            ..before
        });
    };
    let (data, parity) = cluster.spec.scheme();
    let request = v1::CreateClusterRequest {
        name: cluster.name_any(),
        scheme: Some(v1::Scheme { data: data.into(), parity: parity.into() }),
        strip_bytes: None,
        settings: Some(settings(&cluster.spec)),
    };
    let mut clusters = link.client.list_clusters(v1::ListClustersRequest {}).await?.clusters.into_iter();
    let outcome = match clusters.find(|it| it.name == request.name && it.recovering) {
        // Its scheme is not known until its nodes have been heard.
        Some(recovering) => Ok(Some(recovering)),
        None => link.client.create_cluster(request).await.map(|created| created.cluster),
    };
    Ok(match outcome {
        Ok(created) => StorageClusterStatus {
            phase: Some(Phase::Provisioning),
            step: step("AwaitingNodes"),
            uuid: created.map(|cluster| cluster.id),
            cluster_name: Some(cluster.name_any()),
            erasure_coding_scheme: Some(format!("{data}x{parity}")),
            message: None,
            ..before
        },
        Err(status) => StorageClusterStatus { message: Some(status.message().into()), ..before },
    })
}

async fn run(
    cluster: &StorageCluster,
    context: &Context,
    link: &Link,
    overview: v1::Overview,
    before: StorageClusterStatus,
) -> Result<()> {
    let (name, report) = (cluster.name_any(), overview.status.clone().unwrap_or_default());
    // Its nodes have to run, and nothing else can be done or known.
    let is_recovering = report.cluster.as_ref().is_some_and(|it| it.recovering);
    if cluster.is_deleted() && report.volumes == 0 {
        // The copy may lag behind a volume's creation.
        if link.client.get_status(v1::GetStatusRequest { cluster: name.clone() }).await?.volumes == 0 {
            return let_go(cluster, context).await;
        }
    }
    let (present, wanted) =
        (report.cluster.as_ref().and_then(|it| it.settings).unwrap_or_default(), settings(&cluster.spec));
    let refusal = rules::cluster(cluster, &context.config).require().err();
    if refusal.is_none()
        && !is_recovering
        && wanted != (v1::ClusterSettings { repair_grace_seconds: None, scrub_interval_seconds: None, ..present })
    {
        link.client.update_cluster(v1::UpdateClusterRequest { cluster: name.clone(), settings: Some(wanted) }).await?;
    }

    let keys = if refusal.is_none() && !is_recovering { configure_keys(cluster, link).await? } else { None };

    if cluster.spec.encrypt_all_volumes == Some(true) && !is_recovering {
        encrypt_all_pools(cluster, &overview, link).await?;
    }

    // Only slots that are on record count, so a restart cannot exceed the budget.
    let nodes = context.caches.nodes.select(|node| {
        node.spec.cluster_ref == name && node.present_status().phase != Some(varve_crds::node::Phase::Removed)
    });
    let admitted = joining::admitted(cluster, &nodes, &overview, context);
    let update = match refusal {
        Some(refusal) => Some(refusal.to_string()),
        None => match workload::apply(cluster, &admitted, &overview, link, context).await {
            Err(error) if error.is_invalid() => Some(error.to_string()),
            wanted => rollout::advance(cluster, &wanted?, &overview, link, context).await?,
        },
    };
    let mut status = status::describe(cluster, &overview, before);
    status.provisioning_slots = joining::slots(cluster, &nodes, &overview, context);
    status.failure_domains = joining::failure_domains(cluster, &nodes);

    if status.configured != Some(true) && !is_recovering {
        let shortfall = joining::shortfall(&cluster.spec, &overview.nodes);
        if cluster.present_status().phase == Some(Phase::Activating) {
            // An ElasticCluster's pools are those of its classes.
            if !cluster.labels().contains_key(ELASTIC_LABEL) {
                make_default_pool(cluster, context).await?;
            }
            (status.configured, status.step) = (Some(true), None);
        } else if shortfall.is_none() {
            (status.phase, status.step, status.message) = (Some(Phase::Activating), step("MakingPool"), None);
        } else {
            (status.phase, status.message) = (Some(Phase::Provisioning), shortfall);
        }
    }
    let held =
        cluster.is_deleted().then(|| format!("its deletion waits until its {} volume(s) are deleted", report.volumes));
    let messages: Vec<_> = [held, status.message.take(), keys, update].into_iter().flatten().collect();
    context
        .report(
            cluster,
            StorageClusterStatus { message: (!messages.is_empty()).then(|| messages.join("; ")), ..status },
        )
        .await
}

async fn make_default_pool(cluster: &StorageCluster, context: &Context) -> Result<()> {
    let spec = StoragePoolSpec { cluster_ref: cluster.name_any(), ..StoragePoolSpec::default() };
    let mut pool = StoragePool::new(&default_pool(&cluster.name_any()), spec);
    pool.metadata.owner_references = Owner::of(cluster).references();
    context.create(&context.api(), &pool).await.map(drop)
}
