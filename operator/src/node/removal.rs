//! Draining a StorageNode that is deleted, if its cluster can do without it. Its devices are left as they are.

use std::collections::BTreeSet;

use kube::{ResourceExt, api::ListParams};
use varve_crds::{StorageCluster, StorageNode, cluster::StorageClusterSpec};
use varve_proto::v1;

use super::request;
use crate::{
    Result,
    backend::Link,
    cluster::least_domains,
    context::{Context, Custom},
};

const WITH_ITS_CLUSTER: &str = "it goes together with its cluster";

fn has_devices(node: &v1::Node) -> bool {
    node.devices.iter().any(|device| device.state() != v1::DeviceState::Removed)
}

/// Why the nodes that stay are too few. They have to span as many failure domains as activation took.
fn shortfall(spec: &StorageClusterSpec, nodes: &[v1::Node], stays: impl Fn(&str) -> bool) -> Option<String> {
    let staying = nodes.iter().filter(|node| !node.drained && has_devices(node) && stays(&node.name));
    let left = staying.map(|node| node.failure_domain.as_ref().unwrap_or(&node.name)).collect::<BTreeSet<_>>().len();
    let ((k, m), least) = (spec.scheme(), least_domains(spec));
    (left < least).then(|| {
        format!("its deletion waits for another node: {k}+{m} needs {least} failure domains, and {left} would be left")
    })
}

/// Returns what its deletion waits for, if anything.
pub(super) async fn drain(
    node: &StorageNode,
    cluster: &StorageCluster,
    reported: &v1::Node,
    overview: &v1::Overview,
    link: &Link,
    context: &Context,
) -> Result<Option<String>> {
    if cluster.is_deleted() {
        return Ok(Some(WITH_ITS_CLUSTER.into()));
    }
    let is_empty = reported.volumes == 0 && !has_devices(reported);
    if reported.drained && is_empty {
        return Ok(None);
    }
    let volumes = overview.status.as_ref().map_or(0, |status| status.volumes);
    // A drain that is cancelled puts the node back in use, and so is asked for again.
    if !reported.drained {
        // A cluster that is active may be given a volume at any moment.
        let is_needed = !is_empty && (volumes > 0 || cluster.present_status().configured == Some(true));
        let lack =
            |stays: &dyn Fn(&str) -> bool| shortfall(&cluster.spec, &overview.nodes, stays).filter(|_| is_needed);
        if let Some(why) = lack(&|name| context.caches.nodes.get(name).is_some_and(|it| !it.is_deleted())) {
            return Ok(Some(why));
        }
        // The copies may not show yet what was deleted together with it.
        let clusters = context.api::<StorageCluster>().list(&ListParams::default()).await?;
        if !clusters.iter().any(|it| it.uid() == cluster.uid() && !it.is_deleted()) {
            return Ok(Some(WITH_ITS_CLUSTER.into()));
        }
        let nodes = context.api::<StorageNode>().list(&ListParams::default()).await?;
        if let Some(why) = lack(&|name| nodes.iter().any(|it| it.name_any() == name && !it.is_deleted())) {
            return Ok(Some(why));
        }
        link.client.drain_node(request(node)).await?;
    } else if volumes == 0
        && link.client.get_status(v1::GetStatusRequest { cluster: cluster.name_any() }).await?.volumes == 0
    {
        return Ok(None);
    }
    let mut tasks = overview.status.iter().flat_map(|status| &status.tasks);
    let task = tasks.find(|task| task.kind == "drain" && task.subject.split(' ').any(|word| word == reported.name));
    Ok(Some(task.and_then(|task| task.reason.clone()).unwrap_or("its data is moving to the other nodes".into())))
}

#[cfg(test)]
mod tests {
    use varve_crds::cluster::Stripe;

    use super::*;

    /// Each letter is a node, and names its failure domain. A capital has no device left. The first is deleted.
    fn may_go(scheme: (u8, u8), domains: &str) -> bool {
        let stripe = Some(Stripe { data_chunks: Some(scheme.0), parity_chunks: Some(scheme.1) });
        let node = |(index, domain): (usize, char)| {
            let state = if domain.is_uppercase() { v1::DeviceState::Removed } else { v1::DeviceState::Online };
            let devices = vec![v1::Device { state: state.into(), ..Default::default() }];
            v1::Node { name: index.to_string(), failure_domain: Some(domain.into()), devices, ..Default::default() }
        };
        let nodes: Vec<_> = domains.chars().enumerate().map(node).collect();
        shortfall(&StorageClusterSpec { stripe, ..Default::default() }, &nodes, |name| name != "0").is_none()
    }

    #[test]
    fn a_deletion_leaves_as_many_domains_as_activation_takes() {
        for (scheme, least) in
            [((1, 0), 1), ((1, 1), 3), ((2, 1), 3), ((4, 1), 5), ((1, 2), 5), ((2, 2), 5), ((4, 2), 6)]
        {
            assert!(may_go(scheme, &"abcdefg"[..=least]) && !may_go(scheme, &"abcdefg"[..least]), "{scheme:?}");
        }
        assert!(may_go((1, 1), "aabc") && !may_go((1, 1), "abbc") && !may_go((1, 1), "abcD"));
    }
}
