//! The ElasticStorageClass, which is kept expanded into a StoragePool and a StorageClass.

use std::sync::Arc;

use kube::{ResourceExt, api::DeleteParams};
use varve_crds::{
    ElasticStorageClass, StoragePool,
    common::{Finding, readiness, with_findings},
    elastic::class::{ClassType, ElasticStorageClassStatus, Preset},
    names::{ELASTIC_LABEL, NAMESPACE_LABEL, POOL_LABEL},
    pool::{self, StoragePoolSpec},
};

use super::{phase, topology};
use crate::{
    Result,
    context::{Context, Custom},
};

fn pool_name(class: &ElasticStorageClass) -> String {
    format!("elastic-{}", class.name_any())
}

/// What keeps its cluster from keeping the preset's promise.
fn obstacle(class: &ElasticStorageClass, context: &Context) -> Option<Finding> {
    let (name, preset) = (&class.spec.cluster_ref, class.spec.replication);
    let Some(elastic) = context.caches.elastic_clusters.get(name) else {
        return Some(Finding::bad("ClusterNotFound", format!("there is no ElasticCluster {name}")));
    };
    let ready = readiness(&elastic.present_status().conditions);
    if !ready.is_good() {
        return Some(Finding::bad("ClusterNotReady", format!("ElasticCluster {name}: {}", ready.message)));
    }
    let is_serving =
        |node: &varve_crds::StorageNode| node.present_status().phase == Some(varve_crds::node::Phase::Online);
    let (nodes, least) = (
        context.caches.nodes.select(|node| node.spec.cluster_ref == *name && is_serving(node)).len(),
        preset.least_nodes(),
    );
    if nodes < least {
        return Some(Finding::bad(
            "NotEnoughNodes",
            format!("{preset:?} needs {least} storage nodes, and {nodes} are online"),
        ));
    }
    Some(topology::is_promoted(context)).filter(|promoted| preset == Preset::HighRedundancy && !promoted.is_good())
}

async fn provide_pool(
    class: &ElasticStorageClass,
    present: Option<&StoragePool>,
    context: &Context,
) -> Result<Finding> {
    let Some(pool) = present else {
        if let Some(obstacle) = obstacle(class, context) {
            return Ok(obstacle);
        }
        let (cluster_ref, redundancy) = (class.spec.cluster_ref.clone(), Some(class.spec.replication.redundancy()));
        let mut pool =
            StoragePool::new(&pool_name(class), StoragePoolSpec { cluster_ref, redundancy, ..Default::default() });
        pool.labels_mut().insert(ELASTIC_LABEL.into(), class.spec.cluster_ref.clone());
        context.create(&context.api(), &pool).await?;
        return Ok(Finding::bad("Provisioning", "its StoragePool is being made"));
    };
    let status = pool.present_status();
    Ok(match status.phase {
        _ if !is_own(class, pool) => {
            Finding::bad("NameTaken", format!("there is another StoragePool {}", pool.name_any()))
        }
        Some(pool::Phase::Ready) => Finding::good("PoolReady"),
        _ => Finding::bad("Provisioning", status.message.unwrap_or_default()),
    })
}

fn is_own(class: &ElasticStorageClass, pool: &StoragePool) -> bool {
    pool.labels().get(ELASTIC_LABEL) == Some(&class.spec.cluster_ref)
        && pool.spec.redundancy == Some(class.spec.replication.redundancy())
}

async fn provide_class(class: &ElasticStorageClass, pool: &StoragePool, context: &Context) -> Result<Finding> {
    let name = class.name_any();
    let Some(present) = context.caches.classes.get(&name) else {
        let filesystem = if class.spec.r#type == ClassType::SharedFilesystem { "xfs" } else { "ext4" };
        let cluster_id = context.caches.clusters.get(&class.spec.cluster_ref).and_then(|it| it.present_status().uuid);
        let parameters = [("csi.storage.k8s.io/fstype".into(), filesystem.into())].into();
        crate::pool::make_class(&name, pool, parameters, cluster_id.unwrap_or(class.spec.cluster_ref.clone()), context)
            .await?;
        return Ok(Finding::bad("Provisioning", "its StorageClass is being made"));
    };
    let has = |key, value: &str| present.labels().get(key).is_some_and(|own| own == value);
    Ok(match has(POOL_LABEL, &pool.name_any()) && has(NAMESPACE_LABEL, &context.config.namespace) {
        true => Finding::good("StorageClassReady"),
        false => Finding::bad("NameTaken", format!("there is another StorageClass {name}")),
    })
}

pub(crate) async fn reconcile(class: Arc<ElasticStorageClass>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*class).await? {
        return Ok(false);
    }
    let pool = context.caches.pools.get(&pool_name(&class));
    let mut findings = Vec::new();
    let ready = if class.is_deleted() {
        // The copy may lack a pool that was made a moment ago. The StorageClass goes with it, once it has no volumes.
        let api = context.api::<StoragePool>();
        let Some(pool) = api.get_opt(&pool_name(&class)).await?.filter(|pool| is_own(&class, pool)) else {
            return context.release(&*class).await.map(|()| false);
        };
        if !pool.is_deleted() {
            api.delete_opt(&pool.name_any(), &DeleteParams::background()).await?;
        }
        Finding::bad("Deleting", pool.present_status().message.unwrap_or_default())
    } else {
        let pool_ready = provide_pool(&class, pool.as_deref(), &context).await?;
        let class_ready = match pool.as_deref().filter(|_| pool_ready.is_good()) {
            Some(pool) => provide_class(&class, pool, &context).await?,
            None => Finding::bad("PoolNotReady", "waiting for its pool"),
        };
        findings.extend([("PoolReady", pool_ready), ("CsiStorageClassReady", class_ready)]);
        Finding::all(findings.iter().map(|(_, finding)| finding))
    };
    let (phase, observed_generation) =
        (Some(phase(&ready, pool.is_some() || ready.reason == "Promoting")), class.metadata.generation);
    let conditions = with_findings(
        class.present_status().conditions,
        findings.into_iter().chain([("Ready", ready)]),
        observed_generation,
    );
    context.report(&*class, ElasticStorageClassStatus { phase, conditions, observed_generation }).await.map(|()| false)
}
