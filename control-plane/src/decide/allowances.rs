//! Dividing a pool's ceilings among the nodes that head its volumes.

use std::collections::{BTreeMap, BTreeSet};

use varve_types::{Allowance, Ceilings, FULL_DEMAND, NodeId, PoolId};

use crate::model::{Cluster, Volume};

/// Whether its head has a part of its pool's ceilings.
pub(super) fn is_shared(cluster: &Cluster, volume: &Volume) -> bool {
    !volume.hosts.is_empty() && cluster.pools[&volume.pool].limits.ceilings != Ceilings::default()
}

pub(super) fn for_node(cluster: &Cluster, node: NodeId) -> BTreeMap<PoolId, Allowance> {
    let has_ceilings = cluster.pools.values().any(|pool| pool.limits.ceilings != Ceilings::default());
    if !has_ceilings || !cluster.exported_by(node).any(|volume| volume.head == node && is_shared(cluster, volume)) {
        return BTreeMap::new();
    }
    let mut heads = BTreeMap::<PoolId, BTreeSet<NodeId>>::new();
    for volume in cluster.volumes.values().filter(|volume| is_shared(cluster, volume)) {
        if volume.head == node || cluster.is_node_online(volume.head) {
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
