//! The StorageBackupPolicy: a policy in the control plane, attached to the volumes of the claims that it selects.

use std::{collections::BTreeMap, sync::Arc};

use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
    runtime::events::EventType,
};
use tonic::Code;
use varve_crds::{
    StorageBackupPolicy,
    backup::{AttachedClaim, PolicyPhase, StorageBackupPolicyStatus},
    common::Time,
};
use varve_proto::v1;

use super::{provisions, scoped_name};
use crate::{
    Error, Result,
    context::{Context, Custom},
};

const MAX_LISTED_CLAIMS: usize = 1000;
const SELECTS_NONE: &str = "it has no claimSelector, and so backs up nothing";

pub(crate) async fn reconcile(policy: Arc<StorageBackupPolicy>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*policy).await? {
        return Ok(false);
    }
    let name = scoped_name(&policy.namespace().unwrap_or_default(), &policy.name_any());
    let before =
        StorageBackupPolicyStatus { observed_generation: policy.metadata.generation, ..policy.present_status() };
    if policy.is_deleted() {
        if before.policy_id.is_some() && context.caches.clusters.get(&policy.spec.cluster_ref).is_some() {
            let (link, cluster, _) = provisions(&policy.spec.cluster_ref, &context)?;
            link.client.delete_backup_policy(v1::NameRequest { cluster, name }).await?;
        }
        return context.release(&*policy).await.map(|()| false);
    }
    let (phase, error) = match apply(&policy, name, before.clone(), &context).await {
        Ok(status) => {
            if status.message.as_deref() == Some(SELECTS_NONE) && status.message != before.message {
                context.event(&*policy, EventType::Warning, "SelectorEmpty", SELECTS_NONE).await;
            }
            return context.report(&*policy, status).await.map(|()| false);
        }
        // The control plane goes on with it, and nothing is known to be wrong.
        Err(Error::Waiting(_)) if before.phase == Some(PolicyPhase::Active) && !context.backend.is_following() => {
            return Ok(false);
        }
        Err(error @ Error::Waiting(_)) => (PolicyPhase::Pending, error),
        Err(error @ Error::Refused(_)) => (PolicyPhase::Failed, error),
        Err(Error::ControlPlane(status)) if status.code() == Code::InvalidArgument => {
            (PolicyPhase::Failed, status.into())
        }
        Err(error) => return Err(error),
    };
    let status = StorageBackupPolicyStatus { phase: Some(phase), message: Some(error.to_string()), ..before };
    context.report(&*policy, status).await.map(|()| false)
}

/// By the volume's id. A volume counts once it has its claim's labels, so that its first backup has them too.
fn selected(policy: &StorageBackupPolicy, cluster: &str, context: &Context) -> Result<BTreeMap<String, AttachedClaim>> {
    let Some(selector) = policy.spec.claim_selector.clone() else { return Ok(BTreeMap::new()) };
    let selector =
        Selector::try_from(selector).map_err(|error| Error::Refused(format!("spec.claimSelector: {error}")))?;
    let claims =
        context.caches.claims.select(|it| it.namespace() == policy.namespace() && selector.matches(it.labels()));
    let attachment = |claim: &crate::volumes::Claim| {
        let persistent = claim.volume(context)?;
        let in_cluster = |copies: &[&v1::Volume]| {
            Some(copies.iter().find(|copy| copy.cluster_id == cluster && !copy.labels.is_empty())?.id.clone())
        };
        let lvol_id = context.backend.copies(&persistent.handle()?, in_cluster)??;
        let (name, persistent_volume_name) = (claim.name_any(), persistent.name_any());
        Some((lvol_id.clone(), AttachedClaim { name, persistent_volume_name, lvol_id, attached_at: Time::now() }))
    };
    Ok(claims.iter().filter_map(|claim| attachment(claim)).collect())
}

async fn apply(
    policy: &StorageBackupPolicy,
    name: String,
    before: StorageBackupPolicyStatus,
    context: &Context,
) -> Result<StorageBackupPolicyStatus> {
    let (spec, (link, cluster, provided)) = (&policy.spec, provisions(&policy.spec.cluster_ref, context)?);
    // Its terms cannot change, so one with the id on record is right.
    let stored = match provided.backup_policies.into_iter().find(|it| Some(&it.id) == before.policy_id.as_ref()) {
        Some(stored) => stored,
        None => {
            let policy = Some(v1::BackupPolicy {
                name: name.clone(),
                schedule: spec.schedule.clone().unwrap_or_default(),
                max_versions: spec.max_versions.unwrap_or(0),
                max_age: spec.max_age.clone().unwrap_or_default(),
                ..Default::default()
            });
            link.client.put_backup_policy(v1::PutBackupPolicyRequest { cluster: cluster.clone(), policy }).await?
        }
    };
    let mut wanted = selected(policy, &cluster, context)?;
    let differing = context.backend.read(&cluster, |mirror| {
        let differs = |volume: &&v1::Volume| volume.backup_policies.contains(&name) != wanted.contains_key(&volume.id);
        mirror.volumes.values().filter(differs).map(|volume| volume.id.clone()).collect::<Vec<_>>()
    });
    let mut trouble = None;
    for volume in differing.unwrap_or_default() {
        let (cluster, policy, detach) = (cluster.clone(), name.clone(), !wanted.contains_key(&volume));
        let request = v1::AttachBackupPolicyRequest { cluster, volume: volume.clone(), policy, detach };
        if let Err(status) = link.client.attach_backup_policy(request).await {
            trouble = Some(format!("volume {volume}: {}", status.message()));
            wanted.remove(&volume);
        }
    }
    // They stay attached, for when they come back.
    let stands_by = |id: &String| {
        let side = context.backend.read(&cluster, |mirror| Some(mirror.volumes.get(id)?.replication.as_ref()?.side()));
        matches!(side.flatten(), Some(v1::Side::Secondary | v1::Side::Deposed))
    };
    if let Some((_, claim)) = wanted.extract_if(.., |id, _| stands_by(id)).last() {
        trouble = Some(format!(
            "claims such as {} are not backed up: another cluster serves them, and needs a policy",
            claim.name
        ));
    }
    for earlier in before.attached_claims.iter().flatten() {
        wanted.entry(earlier.lvol_id.clone()).and_modify(|claim| claim.attached_at = earlier.attached_at);
    }
    let mut attached: Vec<_> = wanted.into_values().collect();
    attached.sort_by(|a, b| a.name.cmp(&b.name));
    attached.truncate(MAX_LISTED_CLAIMS);
    let (phase, message) = match provided.store {
        None => (
            PolicyPhase::Pending,
            Some(format!(
                "the StorageCluster {} has no backup store yet: see its spec.backup and its events",
                spec.cluster_ref
            )),
        ),
        Some(_) => (PolicyPhase::Active, trouble.or(spec.claim_selector.is_none().then(|| SELECTS_NONE.into()))),
    };
    Ok(StorageBackupPolicyStatus {
        phase: Some(phase),
        cluster_id: Some(cluster),
        policy_id: Some(stored.id),
        attached_claims: (!attached.is_empty()).then_some(attached),
        last_backup_at: stored.last_backup_unix_seconds.map(Time::at),
        message,
        ..before
    })
}
