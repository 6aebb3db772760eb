//! The ClusterDeploymentConfig: checking a draft, and making its cluster and nodes once it is approved.

pub(crate) mod draft;
mod expansion;

use std::sync::Arc;

use kube::{ResourceExt, api::ListParams};
use varve_crds::{
    ClusterDeploymentConfig,
    common::{Step, Time},
    deployment::{ClusterDeploymentConfigStatus, Phase},
};

use self::expansion::{Expansion, is_made_as};
use crate::{
    Error, Result,
    context::{Context, Custom, is_past},
};

const STEP_SECONDS: i64 = 600;
const CREATING_CLUSTER: &str = "CreatingCluster";
const CREATING_NODES: &str = "CreatingNodes";

fn step(state: &str) -> Option<Step> {
    Some(Step { state: state.into(), deadline: Some(Time::in_seconds(STEP_SECONDS)) })
}

async fn create<K: Custom<Scope = k8s_openapi::NamespaceResourceScope>>(object: &K, context: &Context) -> Result<()> {
    let (api, name) = (context.api::<K>(), object.name_any());
    if context.create(&api, object).await? {
        return Ok(());
    }
    match api
        .list(&ListParams::default().fields(&format!("metadata.name={name}")))
        .await?
        .iter()
        .all(|it| is_made_as(it, object))
    {
        true => Ok(()),
        false => Err(Error::Refused(format!("there is a {} {name} already", K::kind(&())))),
    }
}

/// Does the step that is on record, and returns the status that follows it.
async fn expand(
    expansion: Expansion,
    before: ClusterDeploymentConfigStatus,
    context: &Context,
) -> Result<ClusterDeploymentConfigStatus> {
    if before.step.as_ref().is_some_and(|step| step.state == CREATING_CLUSTER) {
        create(&expansion.cluster, context).await?;
        return Ok(ClusterDeploymentConfigStatus { step: step(CREATING_NODES), ..before });
    }
    for node in &expansion.nodes {
        create(node, context).await?;
    }
    Ok(ClusterDeploymentConfigStatus {
        phase: Some(Phase::Expanded),
        step: None,
        node_refs: Some(expansion.nodes.iter().map(|node| node.name_any()).collect()),
        message: Some(format!("{} node(s) are made; this document can be deleted", expansion.nodes.len())),
        ..before
    })
}

pub(crate) async fn reconcile(config: Arc<ClusterDeploymentConfig>, context: Arc<Context>) -> Result<()> {
    let last = config.present_status();
    let before = ClusterDeploymentConfigStatus { observed_generation: config.metadata.generation, ..last.clone() };
    let with = |phase, message| ClusterDeploymentConfigStatus {
        phase: Some(phase),
        step: None,
        message: Some(message),
        ..before.clone()
    };
    // An approval is for the world as it was then. One that has failed counts again only after an edit.
    if last.phase == Some(Phase::Expanded) || last.phase == Some(Phase::Failed) && last == before {
        return context.report(&*config, before).await;
    }
    let status = match Expansion::of(&config, &context) {
        Ok(expansion) if !config.spec.approved => with(Phase::Draft, expansion.summary()),
        Err(faults) => with(if config.spec.approved { Phase::Failed } else { Phase::Draft }, faults),
        Ok(expansion) if last.phase != Some(Phase::Expanding) => ClusterDeploymentConfigStatus {
            step: step(if config.spec.cluster_ref.is_some() { CREATING_NODES } else { CREATING_CLUSTER }),
            cluster_ref: Some(expansion.cluster.name_any()),
            expansion_started_at: Some(Time::now()),
            ..with(Phase::Expanding, expansion.summary())
        },
        Ok(expansion) => match expand(expansion, before.clone(), &context).await {
            Ok(status) => status,
            Err(error) if matches!(error, Error::Refused(_)) || error.is_invalid() => {
                with(Phase::Failed, error.to_string())
            }
            Err(error) if is_past(last.step.and_then(|step| step.deadline)) => with(Phase::Failed, error.to_string()),
            Err(error) => return Err(error),
        },
    };
    context.report(&*config, status).await
}
