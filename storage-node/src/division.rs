//! Dividing a node among its reactors, which to the control plane are one.
//!
//! - Each reactor runs a [`crate::Node`] of its own, with some of the devices and some of the subsystems.
//! - A subsystem's reactor follows from its name alone, so no volume is ever on two.
//! - They meet only here, when one reports: never for a command.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use varve_types::{Allowance, DesiredState, FULL_DEMAND, NodeReport, Plan, PoolId, Role, VolumeAssignment};

/// One reactor's place among those of its node.
#[derive(Clone)]
pub struct Division {
    index: usize,
    count: usize,
    /// The latest of each reactor.
    reports: Arc<Mutex<BTreeMap<usize, NodeReport>>>,
}

impl Division {
    /// The first reactor takes all connections, and passes on those that are for others.
    pub const FIRST: usize = 0;

    pub fn all(count: u8) -> Vec<Self> {
        let (count, reports) = (usize::from(count), Arc::default());
        (0..count).map(|index| Self { index, count, reports: Arc::clone(&reports) }).collect()
    }

    pub fn reactor_of_subsystem(&self, nqn: &str) -> usize {
        crc32fast::hash(nqn.as_bytes()) as usize % self.count
    }

    /// Deals a node's devices out in turn.
    pub fn reactor_of_device(&self, position: usize) -> usize {
        position % self.count
    }

    fn reports(&self) -> MutexGuard<'_, BTreeMap<usize, NodeReport>> {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The first reactor is a standby for the others' volumes, since it answers discovery and screens hosts.
    pub(crate) fn own_part(&self, desired: Arc<DesiredState>) -> Arc<DesiredState> {
        if self.count == 1 {
            return desired;
        }
        let own_part = |volume: VolumeAssignment| {
            if self.reactor_of_subsystem(&volume.nqn) == self.index {
                return Some(volume);
            }
            let listed = VolumeAssignment { role: Role::Standby, key: None, plan: Plan::default(), ..volume };
            (self.index == Self::FIRST).then_some(listed)
        };
        let mut desired = Arc::unwrap_or_clone(desired);
        desired.volumes = desired.volumes.into_iter().filter_map(own_part).collect();
        Arc::new(desired)
    }

    /// Among the reactors that use the pool.
    pub(crate) fn own_allowance(&self, pool: PoolId, of_node: Allowance) -> Allowance {
        let mut demands = BTreeMap::from([(self.index, [FULL_DEMAND; 4].into())]);
        demands.extend(self.reports().iter().filter_map(|(index, it)| Some((*index, *it.demands.get(&pool)?))));
        let own = demands.range(..self.index).count();
        of_node.part(&demands.into_values().collect::<Vec<_>>(), own)
    }

    /// Calls `send` with the node's report, unless a reactor has yet to make its first. Those calls do not overlap.
    pub(crate) fn report(&self, own: NodeReport, send: impl FnOnce(NodeReport)) {
        let mut reports = self.reports();
        reports.insert(self.index, own);
        if reports.len() == self.count {
            send(reports.values().cloned().reduce(merge).expect("a node has a reactor"));
        }
    }
}

fn merge(mut all: NodeReport, more: NodeReport) -> NodeReport {
    let NodeReport { applied_revision, devices, heads, connected_hosts, stopping, demands, keyed } = more;
    all.applied_revision = all.applied_revision.min(applied_revision);
    all.devices.extend(devices);
    all.heads.extend(heads);
    all.connected_hosts.extend(connected_hosts);
    all.stopping |= stopping;
    all.keyed.extend(keyed);
    for (pool, more) in demands {
        let demand = all.demands.entry(pool).or_default();
        *demand = std::array::from_fn(|at| (demand.into_array()[at] + more.into_array()[at]).min(FULL_DEMAND)).into();
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL: PoolId = PoolId::from_bytes([1; 16]);

    fn report(applied_revision: u64, demand: Option<u16>) -> NodeReport {
        let demands = demand.map(|demand| (POOL, [demand, 0, 0, 0].into())).into_iter().collect();
        NodeReport { applied_revision, demands, ..NodeReport::default() }
    }

    /// A host that is unpublished is shut out only once its volume's reactor knows.
    #[test]
    fn a_node_has_applied_only_what_all_its_reactors_have() {
        let (all, mut sent) = (Division::all(2), Vec::new());
        for (index, revision) in [(0, 5), (1, 4), (0, 6), (1, 6)] {
            all[index].report(report(revision, None), |report| sent.push(report.applied_revision));
        }
        assert_eq!(sent, [4, 4, 6]);
    }

    #[test]
    fn the_reactors_that_use_a_pool_divide_the_allowance_by_their_demands() {
        let (all, mut sum) = (Division::all(3), None);
        for (division, demand) in all.iter().zip([Some(100), None, Some(FULL_DEMAND)]) {
            division.report(report(1, demand), |report| sum = Some(report.demands[&POOL].commands));
        }
        let of_node = Allowance { of_pool: [1000, 0, 0, 0].into(), share: [600, 0, 0, 0].into() };
        let shares = [0, 2].map(|index| all[index].own_allowance(POOL, of_node).share.into_array());
        assert_eq!((shares, sum), ([[100, 0, 0, 0], [500, 0, 0, 0]], Some(FULL_DEMAND)));
    }
}
