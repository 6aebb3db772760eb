//! The StorageSiteDeployment: a discovery on a managed cluster, and then the sizing and approval of its draft.

use std::sync::Arc;

use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use varve_crds::{
    ClusterDeploymentConfig, OperatorOps, StorageCluster, StorageNode, StorageSiteDeployment, cluster,
    common::with_condition,
    deployment,
    names::{REWRITES_DRAFT, default_pool},
    ops,
    site::{Draft, Phase, SiteCluster, SiteNode, StorageSiteDeploymentStatus},
};

use super::Spoke;
use crate::{
    Error, Result,
    children::{digest, with},
    context::{Context, Custom},
    ops::{Operation, WRITTEN_BY},
};

fn word(phase: impl serde::Serialize) -> Option<String> {
    json!(phase).as_str().map(Into::into)
}

pub(crate) async fn reconcile(request: Arc<StorageSiteDeployment>, context: Arc<Context>) -> Result<bool> {
    if !context.hold(&*request).await? {
        return Ok(false);
    }
    let site = Spoke::new(&request.spec.cluster, &*request, &context);
    if request.is_deleted() {
        let is_gone = site.remove(&Spoke::works()).await? & site.remove(&Spoke::views()).await?;
        return if is_gone { context.release(&*request).await.map(|()| false) } else { Ok(true) };
    }
    let mut status = request.present_status();
    (status.observed_generation, status.work_name) = (request.metadata.generation, Some(site.work_name()));
    let (phase, message) = match advance(&request, &site, &mut status).await {
        Ok(settled) => settled,
        Err(Error::Waiting(why)) => match status.phase {
            None | Some(Phase::Pending | Phase::Failed) => (Phase::Pending, why),
            Some(Phase::Discovering | Phase::Drafted) => (Phase::Discovering, why),
            Some(Phase::Deploying | Phase::Online) => (Phase::Deploying, why),
        },
        Err(Error::Refused(why)) => (Phase::Failed, why),
        Err(error) => return Err(error),
    };
    let draft = status.draft.as_ref();
    let facts = [
        ("Discovered", draft.is_some()),
        ("Approved", draft.is_some_and(|it| it.approved)),
        ("Ready", phase == Phase::Online),
    ];
    for (kind, holds) in facts {
        status.conditions = with_condition(status.conditions.take(), kind, holds, "");
    }
    context
        .report(&*request, StorageSiteDeploymentStatus { phase: Some(phase), message: Some(message), ..status })
        .await?;
    Ok(!matches!(phase, Phase::Drafted | Phase::Online))
}

fn manifest<K: Resource<DynamicType = ()>>(metadata: Value, spec: Value) -> Value {
    json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata, "spec": spec})
}

/// Whether `whole` has all that `part` has.
fn includes(whole: &Value, part: &Value) -> bool {
    part.as_object().map_or(whole == part, |fields| fields.iter().all(|(key, field)| includes(&whole[key], field)))
}

/// While it waits, `status.phase` says for what.
async fn advance(
    request: &StorageSiteDeployment,
    site: &Spoke<'_>,
    status: &mut StorageSiteDeploymentStatus,
) -> Result<(Phase, String)> {
    let (spec, namespace) = (&request.spec, &request.spec.site_namespace);
    let wish = with(json!({"configName": spec.draft_name}), json!(spec.discover));
    let name = format!("discover-{:.12}", digest(&json!([request.uid(), wish])));
    let metadata = json!({"namespace": namespace, "name": name, "annotations": {REWRITES_DRAFT: "true"}});
    let mut manifests = vec![manifest::<OperatorOps>(metadata, json!({"action": "Discover", "discover": wish}))];

    // Only a draft from this very discovery is sized and approved. One that is expanded may be deleted, and stays so.
    let op = site.view::<OperatorOps>(namespace, &name).await?;
    let (uid, discovery) = op.map(|op| (op.uid(), op.progress())).unwrap_or_default();
    let is_discovered = discovery.phase == Some(ops::Phase::Succeeded);
    let is_expanded = status.draft.as_ref().is_some_and(|it| it.node_refs.is_some());
    let edits = with(json!({"approved": spec.approved}), json!(spec.sizing.as_ref().map(|it| json!({"cluster": it}))));
    if is_discovered && !is_expanded {
        manifests.push(manifest::<ClusterDeploymentConfig>(
            json!({"namespace": namespace, "name": spec.draft_name}),
            edits.clone(),
        ));
    }
    let strategy = |resource: &str, name: &str, strategy: Value| {
        let identifier =
            json!({"group": OperatorOps::group(&()), "resource": resource, "namespace": namespace, "name": name});
        json!({"resourceIdentifier": identifier, "updateStrategy": strategy})
    };
    let configs = [
        strategy("operatorops", &name, json!({"type": "CreateOnly"})),
        strategy(
            "clusterdeploymentconfigs",
            &spec.draft_name,
            json!({"type": "ServerSideApply", "serverSideApply": {"force": true}}),
        ),
    ];
    let delivered = site
        .deliver(manifests, json!({"deleteOption": {"propagationPolicy": "Orphan"}, "manifestConfigs": configs}))
        .await;
    status.conditions = with_condition(status.conditions.take(), "Delivered", delivered.is_ok(), "");
    if !is_discovered && !is_expanded {
        status.draft = None;
        status.phase = Some(if delivered.is_ok() { Phase::Discovering } else { Phase::Pending });
        let why = discovery.message.unwrap_or("the site is looking for drives".into());
        return delivered.and(Err(if discovery.phase.is_some_and(ops::Phase::is_final) {
            Error::Refused(why)
        } else {
            Error::Waiting(why)
        }));
    }
    if !is_expanded {
        status.phase = Some(if spec.approved { Phase::Deploying } else { Phase::Discovering });
        delivered?;
        let is_answered = |it: &ClusterDeploymentConfig| {
            includes(&json!(it.spec), &edits)
                && it.annotations().get(WRITTEN_BY) == uid.as_ref()
                && it.present_status().observed_generation == it.metadata.generation
        };
        let draft = site.view::<ClusterDeploymentConfig>(namespace, &spec.draft_name).await?.filter(is_answered);
        let draft = draft.ok_or_else(|| Error::Waiting("waiting for the site to check the draft".into()))?;
        let (shown, config) = (draft.present_status(), draft.spec);
        let (name, approved, cluster, node_sets) =
            (spec.draft_name.clone(), config.approved, config.cluster, config.node_sets);
        status.draft = Some(Draft {
            name,
            phase: word(shown.phase),
            message: shown.message.clone(),
            approved,
            cluster,
            node_sets,
            node_refs: shown.node_refs,
        });
        match (shown.phase, shown.message.unwrap_or_default()) {
            (Some(deployment::Phase::Failed), why) => return Err(Error::Refused(why)),
            (Some(deployment::Phase::Expanded), _) => {}
            (_, message) => return Ok((if approved { Phase::Deploying } else { Phase::Drafted }, message)),
        }
    }
    follow_cluster(site, namespace, status).await
}

async fn follow_cluster(
    site: &Spoke<'_>,
    namespace: &str,
    status: &mut StorageSiteDeploymentStatus,
) -> Result<(Phase, String)> {
    let draft = status.draft.clone().unwrap_or_default();
    let (name, mut nodes) = (draft.cluster.unwrap_or_default().name, Vec::new());
    let found = site.view::<StorageCluster>(namespace, &name).await?;
    let shown = found.ok_or_else(|| Error::Waiting(format!("the site has no StorageCluster {name}")))?.present_status();
    for name in draft.node_refs.unwrap_or_default() {
        // All are asked for at once, and each shows when it has answered.
        let node = site.view::<StorageNode>(namespace, &name).await.ok().flatten();
        let (phase, hostname) =
            (node.as_ref().and_then(|it| word(it.present_status().phase)), node.map(|it| it.spec.worker_node));
        nodes.push(SiteNode { name, phase, hostname });
    }
    let is_online = shown.phase == Some(cluster::Phase::Online) && nodes.iter().all(|node| node.phase.is_some());
    let (phase, message) = (word(shown.phase), shown.message.unwrap_or(format!("{name} has {} node(s)", nodes.len())));
    status.storage_cluster = Some(SiteCluster { pool: default_pool(&name), name, uuid: shown.uuid, phase, nodes });
    Ok((if is_online { Phase::Online } else { Phase::Deploying }, message))
}
