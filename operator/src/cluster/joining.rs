//! Which nodes may join now, and when there are enough.

use std::{collections::BTreeSet, sync::Arc};

use kube::ResourceExt;
use varve_crds::{
    StorageCluster, StorageNode,
    cluster::{FailureDomain, ProvisioningSlot, StorageClusterSpec},
    common::Time,
    node::Phase,
};
use varve_proto::v1;

use crate::{
    admission::rules,
    context::{Context, Custom},
};

const MAX_SLOTS: usize = 64;
const MAX_DOMAINS: usize = 256;

/// It goes by the control plane too, which remembers a node whose resource has been made anew.
pub(crate) fn has_joined(node: &StorageNode, overview: &v1::Overview) -> bool {
    let has_device = |it: &v1::Node| !it.drained && it.devices.iter().any(|it| it.state() != v1::DeviceState::Removed);
    node.present_status().uuid.is_some() || overview.nodes.iter().any(|it| it.name == node.name_any() && has_device(it))
}

/// What keeps a new node from joining: the reason for an event, and the words.
pub(crate) fn obstacle(
    node: &StorageNode,
    cluster: &StorageCluster,
    context: &Context,
) -> Option<(&'static str, String)> {
    let worker = &node.spec.worker_node;
    if let Err(refusal) = rules::node(node, context).require() {
        Some(("Invalid", refusal.to_string()))
    } else if cluster.spec.enable_failure_domains == Some(true) && node.spec.config.failure_domain.is_none() {
        Some(("FailureDomainMissing", "waiting for spec.config.failureDomain, which its cluster requires".into()))
    } else if context.caches.workers.get(worker).is_none() {
        Some(("WorkerMissing", format!("waiting for the worker {worker} that spec.workerNode names")))
    } else {
        None
    }
}

/// The nodes that are to run. One that has missed its deadline goes on trying.
pub(super) fn admitted(
    cluster: &StorageCluster,
    nodes: &[Arc<StorageNode>],
    overview: &v1::Overview,
    context: &Context,
) -> Vec<Arc<StorageNode>> {
    let slots = cluster.present_status().provisioning_slots.unwrap_or_default();
    let has_turn = |node: &StorageNode| {
        node.present_status().step.is_some() || slots.iter().any(|it| it.worker == node.spec.worker_node)
    };
    let may_run =
        |node: &StorageNode| has_joined(node, overview) || has_turn(node) && obstacle(node, cluster, context).is_none();
    nodes.iter().filter(|node| may_run(node)).cloned().collect()
}

pub(super) fn slots(
    cluster: &StorageCluster,
    nodes: &[Arc<StorageNode>],
    overview: &v1::Overview,
    context: &Context,
) -> Option<Vec<ProvisioningSlot>> {
    let is_waiting = |node: &StorageNode| {
        !has_joined(node, overview)
            && !node.is_deleted()
            && node.present_status().phase != Some(Phase::Failed)
            && obstacle(node, cluster, context).is_none()
    };
    let waiting: Vec<_> = nodes.iter().filter(|node| is_waiting(node)).collect();
    let mut slots = cluster.present_status().provisioning_slots.unwrap_or_default();
    slots.retain(|slot| waiting.iter().any(|node| node.spec.worker_node == slot.worker));
    let budget = usize::from(cluster.spec.workload().node_provisioning_budget).min(MAX_SLOTS);
    for node in waiting {
        if slots.len() < budget && !slots.iter().any(|slot| slot.worker == node.spec.worker_node) {
            slots.push(ProvisioningSlot {
                worker: node.spec.worker_node.clone(),
                node: node.name_any(),
                taken_at: Some(Time::now()),
            });
        }
    }
    (!slots.is_empty()).then_some(slots)
}

pub(super) fn failure_domains(cluster: &StorageCluster, nodes: &[Arc<StorageNode>]) -> Option<Vec<FailureDomain>> {
    let mut domains = cluster.present_status().failure_domains.unwrap_or_default();
    let labels = nodes.iter().filter_map(|node| node.spec.config.failure_domain.clone());
    for name in labels.filter(|_| cluster.spec.enable_failure_domains == Some(true)) {
        let free = name.parse().into_iter().chain(0..).find(|index| domains.iter().all(|it| it.index != *index));
        if let Some(index) = free.filter(|_| domains.len() < MAX_DOMAINS && domains.iter().all(|it| it.name != name)) {
            domains.push(FailureDomain { name, index });
        }
    }
    (!domains.is_empty()).then_some(domains)
}

/// Enough to place a row, and to keep a journal's quorum through m failures.
pub(crate) fn least_domains(spec: &StorageClusterSpec) -> usize {
    let (k, m) = (usize::from(spec.scheme().0), usize::from(spec.scheme().1));
    if is_pair(spec) { 2 } else { (k + m).max(2 * m + 1) }
}

fn is_pair(spec: &StorageClusterSpec) -> bool {
    spec.allow_pair == Some(true) && spec.scheme() == (1, 1)
}

/// What the cluster lacks before it can be activated.
pub(crate) fn shortfall(spec: &StorageClusterSpec, nodes: &[v1::Node]) -> Option<String> {
    let (k, m) = (usize::from(spec.scheme().0), usize::from(spec.scheme().1));
    let least_domains = least_domains(spec);
    let least_nodes = if spec.allow_compact == Some(true) || is_pair(spec) { least_domains } else { k + 2 * m };
    let is_ready =
        |node: &&v1::Node| !node.drained && node.devices.iter().any(|it| it.state() == v1::DeviceState::Online);
    let ready: Vec<_> = nodes.iter().filter(is_ready).collect();
    let domains =
        ready.iter().map(|node| node.failure_domain.as_ref().unwrap_or(&node.name)).collect::<BTreeSet<_>>().len();
    if ready.len() < least_nodes {
        let hint = if least_nodes > least_domains {
            format!(" (spec.allowCompact makes do with {least_domains})")
        } else {
            String::new()
        };
        Some(format!("{k}+{m} needs {least_nodes} storage nodes{hint}, and {} are online", ready.len()))
    } else {
        (domains < least_domains).then(|| format!("{k}+{m} needs {least_domains} failure domains, and has {domains}"))
    }
}

#[cfg(test)]
mod tests {
    use varve_crds::cluster::Stripe;

    use super::*;

    /// Each letter is a node, and names its failure domain.
    fn activates(scheme: (u8, u8), allow_compact: bool, domains: &str) -> bool {
        let stripe = Some(Stripe { data_chunks: Some(scheme.0), parity_chunks: Some(scheme.1) });
        let spec = StorageClusterSpec { stripe, allow_compact: Some(allow_compact), ..Default::default() };
        let devices = vec![v1::Device { state: v1::DeviceState::Online.into(), ..Default::default() }];
        let node = |domain: char| v1::Node {
            failure_domain: Some(domain.into()),
            devices: devices.clone(),
            ..Default::default()
        };
        shortfall(&spec, &domains.chars().map(node).collect::<Vec<_>>()).is_none()
    }

    #[test]
    fn the_gate_opens_at_the_least_nodes_of_each_scheme() {
        let least = [
            ((1, 0), 1, 1),
            ((1, 1), 3, 3),
            ((2, 1), 4, 3),
            ((4, 1), 6, 5),
            ((1, 2), 5, 5),
            ((2, 2), 6, 5),
            ((4, 2), 8, 6),
        ];
        for (scheme, usual, compact) in least {
            for (allow_compact, nodes) in [(false, usual), (true, compact)] {
                assert!(activates(scheme, allow_compact, &"abcdefgh"[..nodes]), "{scheme:?}");
                assert!(!activates(scheme, allow_compact, &"abcdefgh"[..nodes - 1]), "{scheme:?}");
            }
        }
        assert!(activates((2, 1), false, "aabc") && !activates((2, 1), false, "aaabbb"));
    }
}
