//! What all tasks share.

use crate::model::{Cluster, Tally, Task, TaskId, Work};

/// `earlier` counts the tasks that the same decision has made before this one.
pub(super) fn new(cluster: &Cluster, earlier: u64, work: Work, subject: String) -> Task {
    let id = TaskId(cluster.tasks.keys().next_back().map_or(0, |last| last.0) + earlier + 1);
    Task { id, work, subject, started: cluster.now, tally: Tally::default(), end: None }
}
