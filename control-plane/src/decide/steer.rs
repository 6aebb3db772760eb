//! All that the control plane does of its own accord.

use super::{Decision, groups, members};
use crate::model::Cluster;

/// The next changes. Call [`Cluster::observe`] first, apply them, and repeat both until there are none.
pub fn next(cluster: &Cluster) -> Decision<()> {
    let steps = [members::adopt_devices, groups::extend];
    let mut decisions = steps.into_iter().map(|step| step(cluster));
    decisions.find(|decision| !decision.changes.is_empty()).unwrap_or_else(|| Decision::unchanged(cluster, ()))
}
