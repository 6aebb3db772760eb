//! The disruption budgets, which make `kubectl drain` wait until the data can do without a worker.
//!
//! A drain leaves a DaemonSet's pods alone, and a budget guards only pods that are evicted. So each worker that must
//! stay has a guard: a pod that does nothing and may not be evicted. It goes once the worker's nodes have stopped.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::{Value, json};
use varve_crds::names::{fingerprint, object_name};

use crate::pod_spec;
use crate::{
    Result,
    children::{Kind, Owner, WORKLOAD_LABEL, with},
    context::{Context, MANAGER},
    control_plane::{ETCD, REPLICAS},
    ops::holds_worker,
    pods,
};

/// Its value stands for the worker, whose name may be too long for a label.
const GUARD_LABEL: &str = "varve.io/guard";

/// Of the pod and of its budget.
fn guard_name(worker: &str) -> String {
    object_name(&format!("varve-guard-{worker}"))
}

pub(crate) fn is_guarded(worker: &str, context: &Context) -> bool {
    context.child(Kind::DisruptionBudget, &guard_name(worker)).is_some()
}

/// With the operator gone nothing would lift a hold, so all of them go with it.
async fn operator(context: &Context) -> Result<Owner> {
    Ok(context.api::<Deployment>().get_opt(MANAGER).await?.as_ref().map_or(Owner::NONE, Owner::of))
}

/// Several replicas can do without one. A single one is needed to stop the nodes of its own worker.
fn for_control_plane(
    set: &str,
    least_to_spare_one: u64,
    guarded: &BTreeSet<String>,
    context: &Context,
) -> Option<Value> {
    let replicas = context.child(Kind::StatefulSet, set)?.data["spec"]["replicas"].as_u64()?;
    let is_held = || context.pods_of(set).iter().any(|pod| pods::worker(pod).is_some_and(|it| guarded.contains(it)));
    let limit = match replicas >= least_to_spare_one {
        true => json!({"maxUnavailable": 1}),
        false => is_held().then(|| json!({"minAvailable": replicas}))?,
    };
    let rest = json!({"selector": {"matchLabels": {WORKLOAD_LABEL: set}}, "unhealthyPodEvictionPolicy": "AlwaysAllow"});
    Some(with(limit, rest))
}

fn guard(worker: &str, context: &Context) -> Value {
    let small = json!({"cpu": "1m", "memory": "16Mi"});
    let program = pod_spec::container("guard", &context.config.image, "varve", pod_spec::arguments("run guard"));
    let more = json!({"imagePullPolicy": "IfNotPresent", "resources": {"requests": small}, "securityContext": pod_spec::powerless()});
    json!({
        "nodeName": worker,
        "containers": [with(program, more)],
        "automountServiceAccountToken": false,
        "priorityClassName": "system-node-critical",
        "tolerations": [{"operator": "Exists"}],
    })
}

pub(crate) async fn reconcile(context: Arc<Context>) -> Result<bool> {
    let caches = &context.caches;
    let holding =
        caches.nodes.select(|node| holds_worker(node, caches) && caches.workers.get(&node.spec.worker_node).is_some());
    let guarded: BTreeSet<_> = holding.iter().map(|node| node.spec.worker_node.clone()).collect();
    let label = |worker: &str| fingerprint(worker).simple().to_string();
    let of_worker = |worker: &String| {
        (guard_name(worker), json!({"minAvailable": 1, "selector": {"matchLabels": {GUARD_LABEL: label(worker)}}}))
    };
    let of_set = |(set, least): (&str, u64)| Some((set.to_owned(), for_control_plane(set, least, &guarded, &context)?));
    let budgets: Vec<_> =
        guarded.iter().map(of_worker).chain([(REPLICAS, 2), (ETCD, 3)].into_iter().filter_map(of_set)).collect();

    let differs = |(name, spec): &&(String, Value)| {
        let present = context.child(Kind::DisruptionBudget, name);
        present.is_none_or(|it| ["minAvailable", "maxUnavailable"].iter().any(|key| it.data["spec"][key] != spec[key]))
    };
    // One hold that cannot be made must not keep the others from being lifted.
    let mut outcome = Ok(());
    for (name, spec) in budgets.iter().filter(differs) {
        outcome = outcome
            .and(context.apply(operator(&context).await?, Kind::DisruptionBudget, name, spec.clone()).await.map(drop));
    }
    for worker in guarded.iter().filter(|worker| caches.pods.get(&guard_name(worker)).is_none()) {
        let (name, spec) = (guard_name(worker), guard(worker, &context));
        outcome = outcome.and(
            context.create_pod(&name, (GUARD_LABEL, &label(worker)), operator(&context).await?, spec).await.map(drop),
        );
    }
    // One that has ended, as at a shutdown of its worker, holds nothing up and is made anew.
    let is_useless = |pod: &Pod| pods::has_ended(pod) || pods::worker(pod).is_none_or(|it| !guarded.contains(it));
    let is_guard = |pod: &Pod| pod.labels().contains_key(GUARD_LABEL) && pod.metadata.deletion_timestamp.is_none();
    for pod in caches.pods.select(|pod| is_guard(pod) && is_useless(pod)) {
        // It has nothing to wind down, and must not hold up the drain of a worker whose kubelet is dead.
        context.api::<Pod>().delete_opt(&pod.name_any(), &DeleteParams::default().grace_period(0)).await?;
    }
    for budget in
        caches.children[&Kind::DisruptionBudget].select(|it| budgets.iter().all(|(name, _)| *name != it.name_any()))
    {
        context.remove(Kind::DisruptionBudget, &budget.name_any()).await?;
    }
    outcome.map(|()| false)
}
