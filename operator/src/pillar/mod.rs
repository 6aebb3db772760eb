//! pillar-csi's kinds, and the CSI driver for them. None of it needs a ControlPlane.

pub(crate) mod agents;
pub(crate) mod classes;
mod restore;
pub(crate) mod stores;
mod workload;

use std::sync::Arc;

use k8s_openapi::api::core::v1::Toleration;
use varve_crds::{common::PullPolicy, driver::SimplyblockDriverSpec, pillar::DRIVER};
use varve_pki::Authority;

use crate::{
    Result,
    certificates::Trust,
    children::{Kind, Owner},
    context::Context,
    driver::plugins::{Plugins, registration},
    snapshot_api::SnapshotApi,
};

pub(crate) const CONTROLLER_PLUGIN: &str = "varve-pillar-controller";
pub(crate) const NODE_PLUGIN: &str = "varve-pillar-node";

/// Of its own, so that a certificate for an agent opens no cluster.
async fn authority(context: &Context) -> Result<Authority> {
    context.own_authority("varve-pillar-authority").await
}

/// The plugins have no owner, and so go on serving the volumes in use whatever becomes of the release.
pub(crate) async fn install(context: Arc<Context>) -> Result<bool> {
    if context.config.pillar_backends.is_none() {
        return Ok(false);
    }
    let spec = SimplyblockDriverSpec {
        driver_name: DRIVER.into(),
        image_pull_policy: PullPolicy::IfNotPresent,
        controller_replicas: 1,
        tolerations: Some(vec![Toleration { operator: Some("Exists".into()), ..Default::default() }]),
        ..Default::default()
    };
    context.apply(Owner::NONE, Kind::CsiDriver, DRIVER, registration()).await?;
    let (authority, snapshots) =
        (authority(&context).await?, SnapshotApi::Volumes.offer(&context, DRIVER, true).await?);
    let (issuer, backing) = ((&authority, &Trust::only(&authority)), vec!["--pillar".into()]);
    let plugins = Plugins { spec: &spec, resource: None, issuer, backing, context: &context, snapshots, groups: false };
    context
        .apply(Owner::NONE, Kind::Deployment, CONTROLLER_PLUGIN, plugins.controller(CONTROLLER_PLUGIN).await?)
        .await?;
    context.apply(Owner::NONE, Kind::DaemonSet, NODE_PLUGIN, plugins.node(NODE_PLUGIN).await?).await?;
    Ok(false)
}
