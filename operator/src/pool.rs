//! The StoragePool, and the StorageClass of a cluster's first pool.

use std::sync::Arc;

use k8s_openapi::api::storage::v1::StorageClass;
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ObjectMeta, PostParams},
};
use serde_json::json;
use varve_crds::{
    StoragePool,
    common::Labels,
    names::{CLUSTER_LABEL, DRIVER, NAMESPACE_LABEL, POOL_LABEL, default_class, default_pool},
    pool::{Phase, StoragePoolStatus},
};
use varve_proto::v1;
use varve_types::size;

use crate::{
    Result,
    admission::rules,
    children::{Kind, MANAGED_BY},
    context::{Context, Custom},
};

const FILESYSTEM_PARAMETER: &str = "csi.storage.k8s.io/fstype";

fn labels(pool: &StoragePool, context: &Context) -> Labels {
    let values = [context.config.namespace.clone(), pool.spec.cluster_ref.clone(), pool.name_any()];
    [NAMESPACE_LABEL, CLUSTER_LABEL, POOL_LABEL].map(String::from).into_iter().zip(values).collect()
}

/// The parameters that say what its volumeDefaults do.
fn parameters(pool: &StoragePool) -> Labels {
    let defaults = pool.spec.volume_defaults.clone().unwrap_or_default();
    let filesystem =
        (FILESYSTEM_PARAMETER.to_owned(), json!(defaults.filesystem).as_str().unwrap_or_default().to_owned());
    let reserved = defaults.tune2fs_reserved_blocks.map(|percent| ("tune2fs_reserved_blocks".into(), percent));
    [filesystem].into_iter().chain(reserved).collect()
}

/// 0 is unlimited, as in the control plane.
pub(crate) fn limits(pool: &StoragePool) -> Result<v1::PoolLimits, String> {
    let limits = pool.spec.limits.clone().unwrap_or_default();
    let bytes = |field, text: Option<String>| match text.filter(|text| !text.trim().is_empty()) {
        Some(text) => size::parse(&text).map(Some).map_err(|why| format!("spec.limits.{field}: {why}")),
        None => Ok(Some(0)),
    };
    Ok(v1::PoolLimits {
        capacity_bytes: bytes("capacity", limits.capacity)?,
        max_volume_bytes: bytes("maxVolumeSize", limits.max_volume_size)?,
    })
}

/// A class cannot be changed, so all that can be done about one that differs from its pool is to say so.
fn disagreement(pool: &StoragePool, class: &StorageClass) -> Option<String> {
    let mut wanted = if pool.spec.volume_defaults.is_some() { parameters(pool) } else { Labels::new() };
    wanted.insert("pool_name".into(), pool.name_any());
    let (key, value) =
        wanted.into_iter().find(|(key, value)| class.parameters.as_ref().and_then(|it| it.get(key)) != Some(value))?;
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
        let Some(why) = delete(&pool, &classes, &context).await? else { return context.release(&*pool).await };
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

    let (cluster, limits) = (cluster_name.clone(), limits(&pool).ok());
    status.uuid = match overview.pools.into_iter().find(|it| it.name == name) {
        Some(present) if present.limits == limits => Some(present.id),
        Some(_) => {
            Some(link.client.update_pool(v1::UpdatePoolRequest { cluster, name: name.clone(), limits }).await?.id)
        }
        None => {
            let request = v1::CreatePoolRequest { cluster, name: name.clone(), limits, ..Default::default() };
            link.client.create_pool(request).await?.pool.map(|pool| pool.id)
        }
    };
    if name == default_pool(&cluster_name) && status.default_storage_class_name.is_none() {
        let cluster_id = active.and_then(|cluster| cluster.present_status().uuid).unwrap_or_default();
        status.default_storage_class_name = Some(make_class(&pool, cluster_id, &context).await?);
    }
    let message = classes.iter().find_map(|class| disagreement(&pool, class));
    context
        .report(
            &*pool,
            StoragePoolStatus { phase: Some(Phase::Ready), status: Some("active".into()), message, ..status },
        )
        .await
}

/// One of that name that is there already is left as it is.
async fn make_class(pool: &StoragePool, cluster_id: String, context: &Context) -> Result<String> {
    let name = default_class(&context.config.namespace, &pool.spec.cluster_ref);
    let drivers = context.caches.children[&Kind::CsiDriver].select(|_| true);
    let (mut labels, mut parameters) = (labels(pool, context), parameters(pool));
    labels.insert(MANAGED_BY.0.into(), MANAGED_BY.1.into());
    parameters.extend([("cluster_id".into(), cluster_id), ("pool_name".into(), pool.name_any())]);
    let class = StorageClass {
        metadata: ObjectMeta { name: Some(name.clone()), labels: Some(labels), ..ObjectMeta::default() },
        provisioner: drivers.first().map_or(DRIVER.into(), |driver| driver.name_any()),
        parameters: Some(parameters),
        volume_binding_mode: Some("WaitForFirstConsumer".into()),
        reclaim_policy: Some("Delete".into()),
        allow_volume_expansion: Some(true),
        ..StorageClass::default()
    };
    match Api::all(context.client.clone()).create(&PostParams::default(), &class).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(name),
        outcome => Ok(outcome.map(|_| name)?),
    }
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
