//! The StoragePool, and the StorageClass of a cluster's first pool.

mod terms;
mod workers;

use std::sync::Arc;

use k8s_openapi::api::storage::v1::StorageClass;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta},
};
use varve_crds::{
    StoragePool,
    common::Labels,
    names::{CLUSTER_LABEL, DRIVER, NAMESPACE_LABEL, POOL_LABEL, default_class, default_pool},
    pool::{LimitsInForce, Phase, StoragePoolStatus},
};
use varve_proto::v1;

pub(crate) use self::terms::limits;
use self::terms::{defaults, parameters};
use crate::{
    Result,
    admission::rules,
    children::{Kind, MANAGED_BY},
    context::{Context, Custom},
};

fn labels(pool: &StoragePool, context: &Context) -> Labels {
    let values = [context.config.namespace.clone(), pool.spec.cluster_ref.clone(), pool.name_any()];
    [NAMESPACE_LABEL, CLUSTER_LABEL, POOL_LABEL].map(String::from).into_iter().zip(values).collect()
}

/// A class cannot be changed, so all that can be done about one that differs from its pool is to say so.
fn disagreement(pool: &StoragePool, class: &StorageClass) -> Option<String> {
    let mut wanted = if pool.spec.volume_defaults.is_some() { parameters(pool) } else { Labels::new() };
    wanted.insert("pool_name".into(), pool.name_any());
    let has = |key: &str, value: &str| {
        class.parameters.as_ref().and_then(|it| it.get(key)).is_some_and(|it| it.eq_ignore_ascii_case(value))
    };
    let (key, value) = wanted.into_iter().find(|(key, value)| !has(key, value))?;
    Some(format!("the class {} lacks the parameter {key}: {value}", class.name_any()))
}

pub(crate) async fn reconcile(pool: Arc<StoragePool>, context: Arc<Context>) -> Result<()> {
    if !context.hold(&*pool).await? {
        return Ok(());
    }
    let (name, cluster_name, wanted_labels) = (pool.name_any(), pool.spec.cluster_ref.clone(), labels(&pool, &context));
    let classes = context
        .caches
        .classes
        .select(|it| wanted_labels.iter().all(|(key, value)| it.labels().get(key) == Some(value)));
    let mut status = StoragePoolStatus {
        storage_class_names: (!classes.is_empty()).then(|| classes.iter().map(|class| class.name_any()).collect()),
        observed_generation: pool.metadata.generation,
        ..pool.present_status()
    };
    let cluster = context.caches.clusters.get(&cluster_name);
    if pool.is_deleted() {
        let Some(why) = delete(&pool, &classes, &context).await? else {
            workers::label(&name, |_| false, &context).await?;
            return context.release(&*pool).await;
        };
        return context
            .report(&*pool, StoragePoolStatus { phase: Some(Phase::Deleting), message: Some(why), ..status })
            .await;
    }
    if let Some(cluster) = cluster.as_ref().filter(|cluster| !cluster.is_deleted())
        && context.adopt(&*pool, &**cluster).await?
    {
        return Ok(());
    }
    let refusal = rules::pool(&pool).require().err().map(|refusal| refusal.to_string());
    let active = cluster.filter(|cluster| refusal.is_none() && cluster.present_status().configured == Some(true));
    let Some((link, overview)) = active.as_ref().and_then(|cluster| context.backend.overview(cluster)) else {
        let waiting =
            status.uuid.is_none().then(|| format!("waiting for the StorageCluster {cluster_name} to be activated"));
        let (phase, message) = (status.phase.or(Some(Phase::Pending)), refusal.or(waiting).or(status.message.clone()));
        return context.report(&*pool, StoragePoolStatus { phase, message, ..status }).await;
    };

    let encrypts_all = active.as_ref().is_some_and(|cluster| cluster.spec.encrypt_all_volumes == Some(true));
    let (cluster, limits, defaults) = (cluster_name.clone(), limits(&pool).ok(), defaults(&pool, encrypts_all));
    let redundancy = pool.spec.redundancy.as_ref();
    let scheme = redundancy.map(|it| v1::Scheme { data: it.data_chunks.into(), parity: it.parity_chunks.into() });
    let min_copies = redundancy.map(|it| it.min_copies.into());
    let has_defaults = |present: &v1::Pool| defaults.is_none_or(|wanted| terms::holds(wanted, present.defaults));
    status.uuid = match overview.pools.into_iter().find(|it| it.name == name) {
        Some(present)
            if redundancy.is_some()
                && (present.layout.and_then(|it| it.scheme), Some(present.min_copies)) != (scheme, min_copies) =>
        {
            let message = Some("spec.redundancy: the control plane has a pool of this name with another".into());
            return context.report(&*pool, StoragePoolStatus { phase: Some(Phase::Pending), message, ..status }).await;
        }
        Some(present) if present.limits == limits && has_defaults(&present) => Some(present.id),
        Some(_) => {
            let request = v1::UpdatePoolRequest { cluster, name: name.clone(), limits, defaults };
            Some(link.client.update_pool(request).await?.id)
        }
        None => {
            let request = v1::CreatePoolRequest {
                cluster,
                name: name.clone(),
                scheme,
                strip_bytes: None,
                min_copies,
                limits,
                defaults,
            };
            link.client.create_pool(request).await?.pool.map(|pool| pool.id)
        }
    };
    let allowed = pool.spec.allowed_nodes.clone().unwrap_or_default();
    // Volumes that were made under a list are tied to its label, also once the list has been dropped.
    let allows_all = allowed.is_empty() && defaults.is_some_and(|defaults| defaults.authenticated());
    status.allowed_nodes =
        Some(workers::label(&name, |worker| allows_all || allowed.contains(worker), &context).await?)
            .filter(|_| !allowed.is_empty());
    let in_force = pool.spec.limits.clone().filter(|it| it.iops.is_some() || it.throughput.is_some());
    status.limits = in_force.map(|it| LimitsInForce { host: None, iops: it.iops, throughput: it.throughput });
    if name == default_pool(&cluster_name) && status.default_storage_class_name.is_none() {
        let cluster_id = active.and_then(|cluster| cluster.present_status().uuid).unwrap_or_default();
        let class = default_class(&context.config.namespace, &cluster_name);
        make_class(&class, &pool, parameters(&pool), cluster_id, &context).await?;
        status.default_storage_class_name = Some(class);
    }
    let message = classes.iter().find_map(|class| disagreement(&pool, class));
    context
        .report(
            &*pool,
            StoragePoolStatus { phase: Some(Phase::Ready), status: Some("active".into()), message, ..status },
        )
        .await
}

/// That of the CSI driver for clusters.
pub(crate) fn driver_name(context: &Context) -> String {
    let drivers = context.caches.children[&Kind::CsiDriver].select(|it| it.name_any() != varve_crds::pillar::DRIVER);
    drivers.first().map_or(DRIVER.into(), |driver| driver.name_any())
}

/// One of that name that is there already is left as it is.
pub(crate) async fn make_class(
    name: &str,
    pool: &StoragePool,
    mut parameters: Labels,
    cluster_id: String,
    context: &Context,
) -> Result<()> {
    let mut labels = labels(pool, context);
    labels.insert(MANAGED_BY.0.into(), MANAGED_BY.1.into());
    parameters.extend([("cluster_id".into(), cluster_id), ("pool_name".into(), pool.name_any())]);
    let class = StorageClass {
        metadata: ObjectMeta { name: Some(name.into()), labels: Some(labels), ..ObjectMeta::default() },
        provisioner: driver_name(context),
        parameters: Some(parameters),
        volume_binding_mode: Some("WaitForFirstConsumer".into()),
        reclaim_policy: Some("Delete".into()),
        allow_volume_expansion: Some(true),
        ..StorageClass::default()
    };
    context.create(&Api::all(context.client.clone()), &class).await.map(drop)
}

/// Returns what its deletion waits for, if anything.
async fn delete(pool: &StoragePool, classes: &[Arc<StorageClass>], context: &Context) -> Result<Option<String>> {
    let is_ours = |class: &StorageClass| class.labels().get(MANAGED_BY.0).is_some_and(|label| label == MANAGED_BY.1);
    if let Some(class) = classes.iter().find(|class| !is_ours(class)) {
        return Ok(Some(format!("its deletion waits until the class {} is deleted", class.name_any())));
    }
    // Without its cluster, which goes only when it has no volumes, there may be no control plane left to ask.
    let has_cluster = context.caches.clusters.get(&pool.spec.cluster_ref).is_some();
    // The control plane's own pool cannot be deleted.
    if has_cluster && pool.present_status().uuid.is_some() && pool.name_any() != "default" {
        let Some(link) = context.backend.link() else { return Ok(Some("waiting for the control plane".into())) };
        let request = v1::DeletePoolRequest { cluster: pool.spec.cluster_ref.clone(), name: pool.name_any() };
        match link.client.delete_pool(request).await {
            Err(status) if status.code() != tonic::Code::NotFound => return Ok(Some(status.message().into())),
            _ => {}
        }
    }
    for class in classes {
        Api::<StorageClass>::all(context.client.clone())
            .delete_opt(&class.name_any(), &DeleteParams::default())
            .await?;
    }
    Ok(None)
}
