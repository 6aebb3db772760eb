//! The PillarStore: whether its agent has that pool, laid out as it says.

use std::sync::Arc;

use kube::ResourceExt;
use varve_crds::{
    PillarStore,
    common::{Finding, Quantity, quantity, readiness, with_findings},
    pillar::{
        agent::DiscoveredPool,
        store::{Backend, Capacity, PillarStoreStatus},
    },
};
use varve_types::size;

use crate::{
    Result,
    context::{Context, Custom},
};

fn capacity(pool: &DiscoveredPool) -> Capacity {
    let bytes = |amount: &Option<Quantity>| size::parse(&amount.as_ref()?.0).ok();
    let used = bytes(&pool.total)
        .zip(bytes(&pool.available))
        .map(|(total, available)| quantity(total.saturating_sub(available)));
    Capacity { total: pool.total.clone(), available: pool.available.clone(), used }
}

fn layout(backend: &Backend, found: Option<&DiscoveredPool>) -> Finding {
    let Some(pool) = found else {
        return Finding::bad("PoolNotFound", format!("the agent has not found the pool {}", backend.pool()));
    };
    let (field, place) = if backend.zfs.is_some() {
        ("zfs.parentDataset", &pool.parent_dataset)
    } else {
        ("lvm.thinPool", &pool.thin_pool)
    };
    match (place.as_deref().unwrap_or_default(), backend.place()) {
        (own, declared) if own == declared => Finding::good("PoolDiscovered"),
        (own, declared) => Finding::bad(
            "BackendLayoutMismatch",
            format!("spec.backend.{field} is {declared:?}, and the agent's is {own:?}"),
        ),
    }
}

/// What its deletion waits for.
fn user(store: &PillarStore, context: &Context) -> Option<String> {
    let (caches, spec) = (&context.caches, &store.spec);
    let class = caches.pillar_classes.select(|it| it.spec.store_ref == store.name_any()).pop();
    let volume = || {
        let place = (&*spec.agent_ref, spec.backend.token(), spec.backend.pool());
        caches
            .pillar_volumes
            .select(|it| (&*it.spec.agent_ref, &*it.spec.backend_type, it.spec.pool_and_name().0) == place)
            .pop()
    };
    class
        .map(|it| format!("PillarStorageClass {}", it.name_any()))
        .or_else(|| volume().map(|it| format!("volume {}", it.name_any())))
}

pub(crate) async fn reconcile(store: Arc<PillarStore>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*store).await? {
        return Ok(false);
    }
    let (name, backend) = (&store.spec.agent_ref, &store.spec.backend);
    let agent = context.caches.pillar_agents.get(name).map(|agent| agent.present_status());
    let agent_ready = match agent.as_ref().map(|agent| readiness(&agent.conditions)) {
        None => Finding::bad("AgentNotFound", format!("there is no PillarAgent {name}")),
        Some(ready) if ready.is_good() => Finding::good("AgentReady"),
        Some(ready) => Finding::bad("AgentNotReady", format!("PillarAgent {name}: {}", ready.message)),
    };
    let (backends, pools) =
        agent.map(|it| (it.capabilities.and_then(|it| it.backends), it.discovered_pools)).unwrap_or_default();
    let unheard = || Finding::unknown("AgentNotReady", "the agent has not answered yet");
    let supported = backends.map_or_else(unheard, |all| match all.iter().any(|it| it == backend.token()) {
        true => Finding::good("BackendSupported"),
        false => Finding::bad("BackendNotSupported", format!("the agent was given no {} pool", backend.token())),
    });
    let found =
        pools.iter().flatten().find(|pool| pool.name == backend.pool() && backend.token().starts_with(&pool.r#type));
    let discovered = if pools.is_some() { layout(backend, found) } else { unheard() };
    let ready = match (store.is_deleted().then(|| user(&store, &context)), backend.check()) {
        (Some(None), _) => return context.release(&*store).await.map(|()| false),
        (Some(Some(user)), _) => Finding::bad("DeletionBlocked", format!("its deletion waits for the {user}")),
        (None, Err(why)) => Finding::bad("InvalidSpec", format!("spec.backend.{why}")),
        (None, Ok(())) => Finding::all([&agent_ready, &supported, &discovered]),
    };
    let capacity = found.filter(|_| discovered.is_good()).map(capacity);
    let findings = [
        ("AgentReady", agent_ready),
        ("BackendSupported", supported),
        ("PoolDiscovered", discovered),
        ("Ready", ready),
    ];
    let conditions = with_findings(store.present_status().conditions, findings, store.metadata.generation);
    context.report(&*store, PillarStoreStatus { capacity, conditions }).await.map(|()| false)
}
