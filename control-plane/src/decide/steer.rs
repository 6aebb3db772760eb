//! All that the control plane does of its own accord.

use super::{
    Decision, batch::Batch, clones, duties, evacuate, exports, groups, handovers, heads, journals, members, migrate,
    orders, rebalance, rework, scrub, snapshot_groups, tasks,
};
use crate::model::Cluster;

/// In order of urgency. Each sees what the ones before it have changed.
const STEPS: &[fn(&Cluster, &mut Batch)] = &[
    // Writes wait for this one.
    snapshot_groups::steer,
    heads::steer,
    orders::collect,
    orders::issue,
    clones::steer,
    migrate::steer,
    duties::steer,
    journals::steer,
    handovers::finish,
    evacuate::start_moves,
    exports::tend,
    evacuate::remove_emptied,
    evacuate::end_tasks,
    rebalance::steer,
    scrub::steer,
    rework::steer,
    orders::tidy,
    tasks::trim,
];

/// The next changes. Call [`Cluster::observe`] first, apply them, and repeat both until there are none. After that,
/// nothing is due before the next report or [`Cluster::deadline`].
pub fn next(cluster: &Cluster) -> Decision<()> {
    let adopted = members::adopt_devices(cluster);
    if !adopted.changes.is_empty() || cluster.is_recovering() {
        return adopted;
    }
    for step in STEPS {
        let mut batch = Batch::default();
        step(cluster, &mut batch);
        if !batch.is_empty() {
            return batch.decide(cluster, ());
        }
    }
    groups::extend(cluster)
}

/// Whether passing over the volumes that are at ease has changed nothing. For tests, once [`next`] asks for no change.
pub fn overlooks_nothing(cluster: &mut Cluster) -> bool {
    let deadline = cluster.deadline();
    cluster.is_attentive()
        && cluster.with_all_restless(|all| next(all).changes.is_empty() && all.deadline() == deadline)
}
