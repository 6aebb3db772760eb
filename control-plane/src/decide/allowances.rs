//! Dividing a pool's ceilings among the nodes that head its volumes.
//!
//! The shares add up to the ceiling. A node that wants less than an even share gets what it wants, and the others split
//! the rest.

use std::collections::{BTreeMap, BTreeSet};

use varve_types::{Allowance, Ceilings, FULL_DEMAND, NodeId, PoolId};

use crate::model::Cluster;

/// Shares are counted in these parts of a ceiling.
const WHOLE: u64 = 1_000_000;
/// Split among all nodes whatever they want, so that a few commands on a quiet one need not wait for a new share.
const STANDING: u64 = WHOLE / 50;

pub(super) fn for_node(cluster: &Cluster, node: NodeId) -> BTreeMap<PoolId, Allowance> {
    let mut heads = BTreeMap::<PoolId, BTreeSet<NodeId>>::new();
    for volume in cluster.volumes.values().filter(|volume| !volume.hosts.is_empty()) {
        let is_limited = cluster.pools[&volume.pool].limits.ceilings != Ceilings::default();
        if is_limited && (volume.head == node || cluster.is_node_online(volume.head)) {
            heads.entry(volume.pool).or_default().insert(volume.head);
        }
    }
    let allowance = |(pool, heads): (PoolId, BTreeSet<NodeId>)| {
        let of_pool = cluster.pools[&pool].limits.ceilings;
        let share = |index: usize| {
            let demand = |head: &NodeId| Some(cluster.presence.get(head)?.demands.get(&pool)?.into_array()[index]);
            let demands = heads.iter().map(|head| (demand(head).unwrap_or(FULL_DEMAND), *head)).collect();
            let ceiling = of_pool.into_array()[index];
            let share = u128::from(ceiling) * u128::from(part_of(node, demands)) / u128::from(WHOLE);
            // 0 would be unlimited.
            u64::try_from(share).unwrap_or(ceiling).max(1).min(ceiling)
        };
        (pool, Allowance { of_pool, share: std::array::from_fn(share).into() })
    };
    heads.into_iter().filter(|(_, heads)| heads.contains(&node)).map(allowance).collect()
}

fn part_of(node: NodeId, mut demands: Vec<(u16, NodeId)>) -> u64 {
    demands.sort_unstable();
    let (count, mut left, mut own) = (demands.len() as u64, WHOLE, 0);
    for ((demand, head), served) in demands.into_iter().zip(0..) {
        let part =
            (u64::from(demand) * WHOLE / u64::from(FULL_DEMAND)).max(STANDING / count).min(left / (count - served));
        left -= part;
        own += if head == node { part } else { 0 };
    }
    own + left / count
}
