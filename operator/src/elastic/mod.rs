//! The ElasticCluster, which is kept expanded into a StorageCluster and its StorageNodes.
//!
//! Its selectors only ever add. A worker or a disk that they stop picking keeps its data until it is removed by hand.

pub(crate) mod class;
mod expansion;
mod health;
mod nodes;
mod topology;
mod versions;

use std::sync::Arc;

use kube::{ResourceExt, api::DeleteParams};
use varve_crds::{
    ElasticCluster, SimplyblockDriver, StorageCluster, cluster,
    common::{Finding, with_findings},
    elastic::{Phase, status::ElasticClusterStatus},
    names::ELASTIC_LABEL,
};
use varve_proto::{mirror::Contact, v1};

use crate::{
    Error, Result,
    admission::extensions,
    backend::Link,
    children::{Kind, count},
    cluster::{key_schedule, vault_url},
    context::{Context, Custom},
};

/// The reasons that only a change to a resource mends.
const ERRORS: [&str; 4] = ["InvalidSpec", "NameTaken", "Unavailable", "ControlPlaneTooSmall"];

fn phase(ready: &Finding, has_begun: bool) -> Phase {
    match ready {
        _ if ready.is_good() => Phase::Ready,
        _ if ERRORS.contains(&ready.reason.as_str()) => Phase::Error,
        _ if has_begun => Phase::InProgress,
        _ => Phase::Pending,
    }
}

fn is_expansion_of(elastic: &ElasticCluster, object: &impl ResourceExt) -> bool {
    object.labels().get(ELASTIC_LABEL) == elastic.metadata.name.as_ref()
}

fn cluster_finding(cluster: &StorageCluster) -> Finding {
    let status = cluster.present_status();
    let message = status.message.unwrap_or_default();
    match status.phase {
        _ if status.configured != Some(true) => Finding::bad("Provisioning", message),
        Some(cluster::Phase::Unavailable | cluster::Phase::Suspended) => Finding::bad("Unavailable", message),
        _ => Finding { message, ..Finding::good("Serving") },
    }
}

/// The first wrapping key is made at once, which shows that the store works before any volume needs it.
async fn keys_finding(cluster: &StorageCluster, link: &Link) -> Result<Finding> {
    if cluster.spec.encrypt_all_volumes != Some(true) {
        return Ok(Finding::good("CertificatesIssued"));
    }
    let request = || v1::KeyringRequest { cluster: cluster.name_any() };
    let keyring = link.client.get_keyring(request()).await?;
    if keyring.vault != vault_url(&cluster.spec) || keyring.schedule != key_schedule(&cluster.spec) {
        return Ok(Finding::bad(
            "KeyStoreNotReady",
            cluster.present_status().message.unwrap_or("it is being set up".into()),
        ));
    }
    let trouble = match keyring.current {
        Some(_) => keyring.trouble,
        None => link.client.rotate_keyring(request()).await.err().map(|status| status.message().into()),
    };
    Ok(trouble.map_or(Finding::good("KeyStoreReady"), |why| Finding::bad("KeyStoreNotReady", why)))
}

fn driver_finding(context: &Context) -> Finding {
    let is_controller = |it: &kube::api::DynamicObject| {
        it.owner_references().iter().any(|owner| owner.kind == <SimplyblockDriver as kube::Resource>::kind(&()))
    };
    match context.caches.children[&Kind::Deployment].select(is_controller).first() {
        Some(controller) if count(controller, "readyReplicas") > 0 => Finding::good("DriverReady"),
        Some(_) => Finding::bad("DriverNotReady", "the CSI controller is not ready: see the SimplyblockDriver"),
        None => Finding::bad("DriverNotReady", "waiting for a SimplyblockDriver"),
    }
}

/// Returns what it waits for.
async fn delete(
    elastic: &ElasticCluster,
    cluster: Option<&StorageCluster>,
    context: &Context,
) -> Result<Option<String>> {
    if let Some(class) = context.caches.elastic_classes.select(|it| it.spec.cluster_ref == elastic.name_any()).first() {
        return Ok(Some(format!("its deletion waits for the ElasticStorageClass {}", class.name_any())));
    }
    let Some(cluster) = cluster else { return Ok(None) };
    if !cluster.is_deleted() {
        context.api::<StorageCluster>().delete_opt(&cluster.name_any(), &DeleteParams::background()).await?;
    }
    Ok(Some(cluster.present_status().message.unwrap_or("its StorageCluster is being deleted".into())))
}

pub(crate) async fn reconcile(elastic: Arc<ElasticCluster>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*elastic).await? {
        return Ok(false);
    }
    let mut status =
        ElasticClusterStatus { observed_generation: elastic.metadata.generation, ..elastic.present_status() };
    let namesake = context.caches.clusters.get(&elastic.name_any());
    let cluster = namesake.as_deref().filter(|cluster| is_expansion_of(&elastic, *cluster));
    let obstacle = match extensions::elastic_cluster(&elastic).require() {
        _ if elastic.is_deleted() => match delete(&elastic, cluster, &context).await? {
            Some(why) => Some(Finding::bad("Deleting", why)),
            None => return context.release(&*elastic).await.map(|()| false),
        },
        Err(refusal) => Some(Finding::bad("InvalidSpec", refusal)),
        Ok(()) if namesake.is_some() && cluster.is_none() => {
            Some(Finding::bad("NameTaken", "there is a StorageCluster of that name already"))
        }
        Ok(()) => match expansion::apply(&elastic, cluster, &context).await {
            Err(error @ Error::Waiting(_)) => Some(Finding::bad("Waiting", error)),
            outcome => outcome.map(|()| None)?,
        },
    };

    let mut findings = vec![("CsiCephReady", driver_finding(&context))];
    topology::describe(&elastic, &mut status, &context);
    let mut polls = false;
    if let Some(cluster) = cluster {
        findings.insert(0, ("CephClusterReady", cluster_finding(cluster)));
        status.ceph_fsid = cluster.present_status().uuid;
        if let Some((link, overview)) = context.backend.overview(cluster) {
            let (storage, desired) = nodes::expand(&elastic, cluster, &overview, obstacle.is_none(), &context).await?;
            let keys = keys_finding(cluster, &link).await?;
            polls = !keys.is_good();
            findings.insert(0, ("StorageReady", storage));
            findings.push(("CredentialsReady", keys));
            health::describe(&overview, desired, &mut status, &context);
            findings.extend(versions::describe(cluster, &overview, &mut status, &context));
        } else if context.backend.contact().0 == Contact::NotYet && status.health.is_some() {
            // The operator has only just started, and knows no better than before.
            return Ok(true);
        } else {
            health::describe_silence(&mut status);
            findings.push(("StorageReady", Finding::unknown("NoContact", "waiting for the control plane")));
        }
    } else {
        findings.insert(0, ("CephClusterReady", Finding::bad("Provisioning", "its StorageCluster is being made")));
    }
    let needed = findings.iter().filter(|(kind, _)| !kind.starts_with("Upgrade")).map(|(_, finding)| finding);
    // That it does not serve says more than that a disk has yet to join.
    let unavailable = needed.clone().find(|finding| finding.reason == "Unavailable");
    let ready = Finding::all(obstacle.iter().chain(unavailable).chain(needed));
    status.phase = Some(phase(&ready, status.ceph_fsid.is_some()));
    findings.push(("Ready", ready));
    status.conditions = with_findings(status.conditions, findings, elastic.metadata.generation);
    context.report(&*elastic, status).await.map(|()| polls)
}
