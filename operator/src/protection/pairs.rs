//! The ReplicationPair. For a cluster of another control plane, the two sites exchange Secrets.

use std::sync::Arc;

use kube::ResourceExt;
use varve_crds::{
    ReplicationPair, common::with_condition, ops::replication::Scope, replication::ReplicationPairStatus,
};
use varve_pki::{Holder, Identity};
use varve_proto::{
    dial::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, SERVER_NAME_FILE},
    v1::{self, pair::Partner},
};

use super::provisions;
use crate::{
    Error, Result,
    backend::Link,
    certificates::files,
    children::Owner,
    context::{Context, Custom},
    ops::replication::active,
};

/// In the partner's Secret: the addresses of its control plane, with commas between.
const URLS: &str = "urls";

pub(crate) async fn reconcile(pair: Arc<ReplicationPair>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*pair).await? {
        return Ok(false);
    }
    let (name, before) = (pair.name_any(), pair.present_status());
    if before.ready == Some(true) && !pair.is_deleted() && !context.backend.is_following() {
        return Ok(false);
    }
    let outcome = match pair.is_deleted() {
        false => connect(&pair, &context).await,
        true => match delete(&pair, &context).await {
            Ok(()) => return context.release(&*pair).await.map(|()| false),
            Err(error) => Err(error),
        },
    };
    let message = outcome.as_ref().err().map(ToString::to_string);
    let status = ReplicationPairStatus {
        ready: Some(outcome.is_ok()),
        backend_target_id: outcome.as_ref().ok().cloned().or(before.backend_target_id),
        conditions: with_condition(before.conditions, "Ready", outcome.is_ok(), message.as_deref().unwrap_or_default()),
        active_ops_ref: active(&context, |op, _| op.spec.scope == Scope::Target && op.spec.r#ref == name),
        message,
    };
    context.report(&*pair, status).await?;
    // Nothing tells when the other site has done its part.
    Ok(matches!(outcome, Err(Error::ControlPlane(_))))
}

async fn delete(pair: &ReplicationPair, context: &Context) -> Result<()> {
    let name = pair.name_any();
    if let Some(policy) = context.caches.replication_policies.select(|it| it.spec.pair_ref == name).first() {
        return Err(Error::Waiting(format!("its deletion waits for the ReplicationPolicy {}", policy.name_any())));
    }
    if context.caches.clusters.get(&pair.spec.source_cluster).is_some() {
        let (link, cluster, _) = provisions(&pair.spec.source_cluster, context)?;
        link.client.delete_pair(v1::NameRequest { cluster, name }).await?;
    }
    Ok(())
}

async fn remote(pair: &ReplicationPair, link: &Link, context: &Context) -> Result<v1::pair::Remote> {
    let [invitation, secret] = ["invitation", "partner"].map(|end| format!("{}-{end}", pair.name_any()));
    let holder = Holder::Varve(Identity::Partner { cluster: pair.spec.source_cluster.clone(), pair: pair.name_any() });
    context.identity(&invitation, Owner::of(pair), link.issuer(), holder).await?;
    let target = &pair.spec.target_cluster;
    let absent = || {
        Error::Waiting(format!(
            "this control plane has no other cluster {target}: for one of another, copy the Secret {invitation} of each site to {secret} at the other"
        ))
    };
    let contents = context.caches.secrets.get(&secret).map(|secret| files(&secret)).ok_or_else(absent)?;
    let file = |name: &str| {
        contents.get(name).cloned().ok_or_else(|| Error::Waiting(format!("the Secret {secret} lacks {name}")))
    };
    Ok(v1::pair::Remote {
        urls: file(URLS)?.split(',').map(|url| url.trim().into()).collect(),
        authority: file(CA_FILE)?,
        certificate: file(CERTIFICATE_FILE)?,
        key: Some(v1::Secret { bytes: file(KEY_FILE)?.into() }),
        server_name: file(SERVER_NAME_FILE).unwrap_or_default().trim().into(),
    })
}

/// Returns the pair's id.
async fn connect(pair: &ReplicationPair, context: &Context) -> Result<String> {
    let (name, target) = (pair.name_any(), &pair.spec.target_cluster);
    let (link, cluster, provided) = provisions(&pair.spec.source_cluster, context)?;
    let (partner, shown) = match context.backend.cluster_id(target).filter(|id| *id != cluster) {
        Some(id) => (Partner::Cluster(id.clone()), Partner::Cluster(id)),
        None => {
            let remote = remote(pair, &link, context).await?;
            (Partner::Remote(remote.clone()), Partner::Remote(v1::pair::Remote { key: None, ..remote }))
        }
    };
    let stored = match provided.pairs.into_iter().find(|it| it.name == name && it.partner.as_ref() == Some(&shown)) {
        // From here on, the slots say whether the link works.
        Some(stored) if pair.present_status().ready == Some(true) => return Ok(stored.id),
        Some(stored) => stored,
        None => {
            let pair = Some(v1::Pair { name: name.clone(), partner: Some(partner), id: String::new() });
            link.client.put_pair(v1::PutPairRequest { cluster: cluster.clone(), pair }).await?
        }
    };
    let found = link.client.check_pair(v1::NameRequest { cluster, name }).await?;
    match [&found.cluster_name, &found.cluster_id].contains(&target) {
        true => Ok(stored.id),
        false => {
            Err(Error::Waiting(format!("its Secret leads to cluster {:.128}, and not to {target}", found.cluster_name)))
        }
    }
}
