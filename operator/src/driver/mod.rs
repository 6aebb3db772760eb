//! The SimplyblockDriver.

pub(crate) mod plugins;

use std::sync::Arc;

use kube::ResourceExt;
use varve_crds::{
    SimplyblockDriver,
    driver::{Origin, Phase, SimplyblockDriverStatus, SnapshotSupport},
    names::CONTROL_PLANE,
};

use self::plugins::{Plugins, registration};
use crate::{
    Result,
    admission::rules,
    children::{Kind, Owner, count},
    context::{Context, Custom},
    pods::trouble,
    snapshot_api::SnapshotApi,
};

const NO_SNAPSHOT_API: &str = "VolumeSnapshots need the snapshot CRDs and their controller, which this cluster lacks";

pub(crate) async fn reconcile(driver: Arc<SimplyblockDriver>, context: Arc<Context>) -> Result<()> {
    let name = &driver.spec.driver_name;
    if !context.hold(&*driver).await? {
        return Ok(());
    }
    if driver.is_deleted() {
        for api in SnapshotApi::ALL {
            api.offer(&context, name, false).await?;
        }
        if context.child(Kind::CsiDriver, name).is_some() {
            context.remove(Kind::CsiDriver, name).await?;
        }
        return context.release(&*driver).await;
    }
    let before = SimplyblockDriverStatus { observed_generation: driver.metadata.generation, ..driver.present_status() };
    let installing = SimplyblockDriverStatus { phase: before.phase.or(Some(Phase::Installing)), ..before.clone() };
    if before.origin.is_none() {
        let exists = Kind::CsiDriver.api(&context.client, "").get_opt(name).await?.is_some();
        let origin = Some(if exists { Origin::Adopted } else { Origin::Created });
        return context.report(&*driver, SimplyblockDriverStatus { origin, ..installing }).await;
    }
    let link = match (rules::driver(&driver, &context.config).require(), context.backend.link()) {
        (Ok(()), Some(link)) => link,
        (Ok(()), None) if before.phase != Some(Phase::Installing) => return Ok(()),
        (refusal, _) => {
            let message =
                refusal.map_or_else(|it| it.to_string(), |()| format!("waiting for the ControlPlane {CONTROL_PLANE}"));
            return context.report(&*driver, SimplyblockDriverStatus { message: Some(message), ..installing }).await;
        }
    };

    // What is not in a namespace cannot be owned by what is.
    context.apply(Owner::NONE, Kind::CsiDriver, name, registration()).await?;
    let snapshots = SnapshotApi::Volumes.offer(&context, name, driver.spec.enable_volume_snapshots).await?;
    let groups = SnapshotApi::Groups.offer(&context, name, snapshots).await?;
    let has_exports = driver.spec.pnfs.as_ref().is_some_and(|it| it.enable_pnfs) || context.config.elastic;
    let mut backing = vec![format!("--control-plane={}", link.urls.join(","))];
    backing.extend(has_exports.then(|| format!("--exports={}", context.config.namespace)));
    let plugins = Plugins {
        spec: &driver.spec,
        resource: Some(&driver),
        issuer: link.issuer(),
        backing,
        context: &context,
        snapshots,
        groups,
    };
    let [controller, node] = ["controller", "node"].map(|plugin| format!("{}-csi-{plugin}", driver.name_any()));
    let apply = |kind, name, spec| context.apply(Owner::of(&*driver), kind, name, spec);
    let deployment = apply(Kind::Deployment, &controller, plugins.controller(&controller).await?).await;
    let daemon_set = apply(Kind::DaemonSet, &node, plugins.node(&node).await?).await;
    let (deployment, daemon_set) = match (deployment, daemon_set) {
        (Err(error), _) | (_, Err(error)) if error.is_invalid() => {
            let message = Some(error.to_string());
            return context.report(&*driver, SimplyblockDriverStatus { message, ..installing }).await;
        }
        (deployment, daemon_set) => (deployment?, daemon_set?),
    };

    let (nodes_ready, nodes_total) = (count(&daemon_set, "numberReady"), count(&daemon_set, "desiredNumberScheduled"));
    let controller_ready = count(&deployment, "readyReplicas") > 0;
    let why = |workload: &str| {
        context.pods_of(workload).iter().find_map(|pod| trouble(pod)).or(Some(format!("{workload} lacks a pod")))
    };
    let (phase, message) = match (controller_ready, nodes_total > 0 && nodes_ready == nodes_total) {
        (true, true) => {
            (Phase::Ready, (driver.spec.enable_volume_snapshots && !snapshots).then(|| NO_SNAPSHOT_API.into()))
        }
        (true, false) => (Phase::Degraded, why(&node)),
        (false, _) => (Phase::Unavailable, why(&controller)),
    };
    let status = SimplyblockDriverStatus {
        phase: Some(if phase != Phase::Ready && before.phase == Some(Phase::Installing) {
            Phase::Installing
        } else {
            phase
        }),
        version: (plugins.image() == context.config.image).then(|| env!("CARGO_PKG_VERSION").into()),
        snapshot_support: snapshots.then_some(SnapshotSupport::Detected),
        nodes_ready,
        nodes_total,
        controller_ready: Some(controller_ready),
        message,
        ..before
    };
    context.report(&*driver, status).await
}
