//! The ReplicationPolicy.

use std::sync::Arc;

use kube::ResourceExt;
use varve_crds::{ReplicationPolicy, common::with_condition, replication::ReplicationPolicyStatus};
use varve_proto::v1;

use super::provisions;
use crate::{
    Error, Result,
    context::{Context, Custom},
    ops::replication::active,
};

pub(crate) async fn reconcile(policy: Arc<ReplicationPolicy>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*policy).await? {
        return Ok(false);
    }
    let (name, before) = (policy.name_any(), policy.present_status());
    if before.ready == Some(true) && !policy.is_deleted() && !context.backend.is_following() {
        return Ok(false);
    }
    let slots = context.caches.slots.select(|slot| slot.spec.policy_ref == name).len();
    let outcome = match policy.is_deleted() {
        false => put(&policy, &context).await,
        true if slots > 0 => {
            Err(Error::Waiting(format!("its deletion waits until its {slots} claim(s) no longer name it")))
        }
        true => match delete(&policy, &context).await {
            Ok(()) => return context.release(&*policy).await.map(|()| false),
            Err(error) => Err(error),
        },
    };
    let message = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default();
    let status = ReplicationPolicyStatus {
        ready: Some(outcome.is_ok()),
        conditions: with_condition(before.conditions, "Ready", outcome.is_ok(), &message),
        backend_policy_id: outcome.ok().or(before.backend_policy_id),
        slot_count: Some(slots),
        active_ops_ref: active(&context, |_, policies| policies.contains(&name)),
    };
    context.report(&*policy, status).await.map(|()| false)
}

async fn delete(policy: &ReplicationPolicy, context: &Context) -> Result<()> {
    let pair = context.caches.pairs.get(&policy.spec.pair_ref);
    if let Some(source) = pair.and_then(|pair| context.caches.clusters.get(&pair.spec.source_cluster)) {
        let (link, cluster, _) = provisions(&source.name_any(), context)?;
        link.client.delete_replication_policy(v1::NameRequest { cluster, name: policy.name_any() }).await?;
    }
    Ok(())
}

/// Returns the policy's id.
async fn put(policy: &ReplicationPolicy, context: &Context) -> Result<String> {
    let (spec, name) = (&policy.spec, policy.name_any());
    let pair =
        context.caches.pairs.get(&spec.pair_ref).filter(|pair| pair.present_status().backend_target_id.is_some());
    let pair = pair.ok_or_else(|| Error::Waiting(format!("waiting for the ReplicationPair {}", spec.pair_ref)))?;
    let (link, cluster, provided) = provisions(&pair.spec.source_cluster, context)?;
    let seconds = varve_proto::time::parse(&spec.interval).and_then(|it| u32::try_from(it.as_secs()).ok());
    let interval_seconds = seconds.ok_or_else(|| Error::Refused("spec.interval: write a time such as 5m".into()))?;
    let wanted = v1::ReplicationPolicy {
        name,
        pair: spec.pair_ref.clone(),
        interval_seconds,
        retention: spec.snapshot_retention.into(),
        id: String::new(),
    };
    let is_right = |it: &v1::ReplicationPolicy| wanted == v1::ReplicationPolicy { id: String::new(), ..it.clone() };
    match provided.replication_policies.into_iter().find(is_right) {
        Some(stored) => Ok(stored.id),
        None => Ok(link
            .client
            .put_replication_policy(v1::PutReplicationPolicyRequest { cluster, policy: Some(wanted) })
            .await?
            .id),
    }
}
