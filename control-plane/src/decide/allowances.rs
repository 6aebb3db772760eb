//! Dividing a pool's ceilings among the nodes that head its volumes.

use std::collections::{BTreeMap, BTreeSet};

use varve_types::{Allowance, Ceilings, FULL_DEMAND, NodeId, PoolId};

use crate::model::Cluster;

pub(super) fn for_node(cluster: &Cluster, node: NodeId) -> BTreeMap<PoolId, Allowance> {
    let mut heads = BTreeMap::<PoolId, BTreeSet<NodeId>>::new();
    for volume in cluster.volumes.values().filter(|volume| !volume.hosts.is_empty()) {
        let is_limited = cluster.pools[&volume.pool].limits.ceilings != Ceilings::default();
        if is_limited && (volume.head == node || cluster.is_node_online(volume.head)) {
            heads.entry(volume.pool).or_default().insert(volume.head);
        }
    }
    let allowance = |(pool, heads): (PoolId, BTreeSet<NodeId>)| {
        let (of_pool, own) = (cluster.pools[&pool].limits.ceilings, heads.iter().position(|head| *head == node)?);
        let demand = |head: &NodeId| cluster.presence.get(head)?.demands.get(&pool).copied();
        let demands: Vec<_> = heads.iter().map(|head| demand(head).unwrap_or([FULL_DEMAND; 4].into())).collect();
        Some((pool, Allowance { of_pool, share: of_pool }.part(&demands, own)))
    };
    heads.into_iter().filter_map(allowance).collect()
}
