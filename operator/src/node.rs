//! The StorageNode: how far it has got, how it is doing, and the operations that its state calls for.

use std::{net::SocketAddr, sync::Arc};

use kube::{ResourceExt, runtime::events::EventType};
use varve_crds::{
    StorageCluster, StorageNode,
    common::{Step, Time},
    node::{Capacity, DeviceCount, Phase, Ports, Resources, StorageNodeStatus},
    ops::node::Action,
};
use varve_proto::v1;
use varve_types::size::human;

use crate::{
    Result,
    backend::word,
    cluster::{self, plan, workload},
    context::{Context, Custom, is_past},
    devices,
    ops::raised,
    pods,
};

/// Long enough to pull an image over a slow link.
const JOIN_SECONDS: i64 = 600;

pub(crate) async fn reconcile(node: Arc<StorageNode>, context: Arc<Context>) -> Result<()> {
    if !context.hold(&*node).await? {
        return Ok(());
    }
    let before = StorageNodeStatus { observed_generation: node.metadata.generation, ..node.present_status() };
    let pending = |message| StorageNodeStatus {
        phase: before.phase.or(Some(Phase::Pending)),
        message: Some(message),
        ..before.clone()
    };
    let Some(cluster) = context.caches.clusters.get(&node.spec.cluster_ref) else {
        return match node.is_deleted() {
            true => context.release(&*node).await,
            false => {
                context
                    .report(&*node, pending(format!("waiting for the StorageCluster {}", node.spec.cluster_ref)))
                    .await
            }
        };
    };
    if !node.is_deleted() && !cluster.is_deleted() && context.adopt(&*node, &*cluster).await? {
        return Ok(());
    }
    if before.phase == Some(Phase::Removed) {
        return if node.is_deleted() { context.release(&*node).await } else { Ok(()) };
    }
    if before.uuid.is_some() {
        raised::for_cordon(&node, &context).await?;
    }
    let Some((link, overview)) = context.backend.overview(&cluster) else {
        return match before.phase {
            None | Some(Phase::Pending) if node.is_deleted() && cluster.present_status().uuid.is_none() => {
                context.release(&*node).await
            }
            None | Some(Phase::Pending) => {
                context.report(&*node, pending("waiting for its cluster to be created".into())).await
            }
            _ => Ok(()),
        };
    };

    let reported = overview.nodes.iter().find(|it| it.name == node.name_any());
    let mut status = match reported.filter(|_| cluster::has_joined(&node, &overview)) {
        Some(reported) => {
            devices::mirror(&node, &cluster, reported, &context).await?;
            describe(&node, &cluster, reported, before, &context)
        }
        None if node.is_deleted() => return context.release(&*node).await,
        None => {
            // A namesake was removed earlier.
            if reported.is_some_and(|it| it.drained) {
                let (cluster, name) = (cluster.name_any(), node.name_any());
                let start =
                    v1::StartNodeRequest { cluster: cluster.clone(), name: name.clone(), reason: String::new() };
                link.client.start_node(start).await?;
                link.client.resume_node(v1::NodeRequest { cluster, name }).await?;
            }
            joining(&node, &cluster, before, &context).await
        }
    };
    if let Some(op) = status.active_ops_ref.as_ref().and_then(|name| context.caches.node_ops.get(name)) {
        status.phase = if op.spec.action == Action::Remove { Some(Phase::Removing) } else { status.phase };
        status.message = Some(raised::news_of(&op));
    }
    if node.is_deleted() {
        status.phase = Some(Phase::Removing);
        status.message = Some(match cluster.is_deleted() {
            true => "it goes together with its cluster".into(),
            false => raised::for_deletion(&node, &context).await?,
        });
    }
    context.report(&*node, status).await
}

fn pod_trouble(node: &StorageNode, cluster: &StorageCluster, context: &Context) -> Option<String> {
    let worker = node.spec.worker_node.as_str();
    match context.pods_of(&workload::name(cluster)).iter().find(|pod| pods::worker(pod) == Some(worker)) {
        Some(pod) => workload::trouble(pod, &node.name_any()),
        None => Some(format!("there is no pod on {worker} yet; if it has taints, the cluster needs tolerations")),
    }
}

async fn joining(
    node: &StorageNode,
    cluster: &StorageCluster,
    before: StorageNodeStatus,
    context: &Context,
) -> StorageNodeStatus {
    let slots = cluster.present_status().provisioning_slots.unwrap_or_default();
    let has_slot = slots.iter().any(|slot| slot.worker == node.spec.worker_node);
    let begun = || has_slot.then(|| Step { state: "Joining".into(), deadline: Some(Time::in_seconds(JOIN_SECONDS)) });
    let (phase, step, message) = match (cluster::obstacle(node, cluster, context), before.step.clone().or_else(begun)) {
        (Some((reason, message)), _) => {
            if before.message.as_ref() != Some(&message) {
                context.event(node, EventType::Warning, reason, &message).await;
            }
            (Phase::Pending, None, message)
        }
        (None, None) => (Phase::Pending, None, "waiting its turn under the cluster's nodeProvisioningBudget".into()),
        (None, Some(step)) => {
            let why = pod_trouble(node, cluster, context).unwrap_or("waiting for it to reach the control plane".into());
            (if is_past(step.deadline) { Phase::Failed } else { Phase::Provisioning }, Some(step), why)
        }
    };
    StorageNodeStatus { phase: Some(phase), step, message: Some(message), ..before }
}

fn describe(
    node: &StorageNode,
    cluster: &StorageCluster,
    reported: &v1::Node,
    before: StorageNodeStatus,
    context: &Context,
) -> StorageNodeStatus {
    let devices: Vec<_> = reported.devices.iter().filter(|it| it.state() != v1::DeviceState::Removed).collect();
    let (online, down): (Vec<&v1::Device>, Vec<_>) =
        devices.iter().partition(|it| it.state() == v1::DeviceState::Online);
    let (phase, message) = match down.first() {
        _ if reported.stopped => (Phase::Offline, Some("it is stopped until a Restart".into())),
        _ if !reported.online => {
            (Phase::Offline, pod_trouble(node, cluster, context).or(Some("it does not reach the control plane".into())))
        }
        Some(device) => {
            (Phase::Degraded, Some(format!("device {} is {}", device.path, word(device.state().as_str_name()))))
        }
        None if reported.drained => (Phase::Online, Some("it is drained".into())),
        None => (Phase::Online, reported.suspended.then(|| "it is suspended".into())),
    };
    let state = match reported.online {
        true if reported.suspended => "suspended",
        true => "online",
        false if reported.stopped_for.is_empty() => "unreachable",
        false => "offline",
    };
    let total_bytes = devices.iter().fold(0, |sum: u64, it| sum.saturating_add(it.size_bytes));
    let used_bytes = devices.iter().try_fold(0, |sum: u64, it| sum.checked_add(it.used_bytes?));
    let is_near = |it: &Capacity| {
        it.total_bytes == Some(total_bytes)
            && used_bytes.is_none_or(|used| it.used_bytes.is_some_and(|then| then.abs_diff(used) <= total_bytes / 100))
    };
    let earlier = before.resources.as_ref().and_then(|it| it.capacity.clone()).filter(is_near);
    let plan = plan::for_node(node, &cluster.spec).ok();
    let [peer, nvme] = [&reported.peer_address, &reported.nvme_address].map(|it| it.parse::<SocketAddr>().ok());
    StorageNodeStatus {
        phase: Some(phase),
        step: None,
        uuid: Some(reported.id.clone()),
        status: Some(state.into()),
        health: Some(phase == Phase::Online),
        hostname: Some(node.spec.worker_node.clone()),
        resources: Some(Resources {
            cpu: plan.as_ref().map(|plan| plan.reactors.into()),
            memory: plan.map(|plan| human(plan.memory_cap_bytes)),
            volumes: Some(reported.volumes),
            devices: Some(DeviceCount { online: online.len() as u64, total: devices.len() as u64 }),
            capacity: earlier.or(Some(Capacity {
                total_bytes: Some(total_bytes),
                used_bytes,
                sampled_at: Some(Time::now()),
            })),
        }),
        ports: Some(Ports {
            management: peer.map(|it| it.ip().to_string()),
            nvmeof: nvme.map(|it| it.port()),
            lvol: nvme.map(|it| it.port()),
            rpc: peer.map(|it| it.port()),
        }),
        failure_domain: reported.failure_domain.clone(),
        message,
        ..before
    }
}
