//! The loop that runs [`steer::next`]. It sleeps until something is reported or stored, or a deadline comes.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};
use varve_types::ClusterId;
use varve_types::timing::LONGEST_REST;

use crate::{
    PlaneError,
    clock::now,
    decide::steer,
    model::{Cluster, Severity},
    plane::Plane,
};

const RETRY_AFTER: Duration = Duration::from_millis(500);
/// After a look that found nothing to do, the loop rests for this many times as long as the look took.
const REST_FACTOR: u32 = 8;

/// Brings a cluster's sense of time up to date, for a call that goes by it.
pub(crate) fn observe(plane: &Plane, cluster: ClusterId) {
    plane.current().state.cluster_mut(cluster).observe(now());
}

/// Never returns. Dropping it is safe at any point.
pub(crate) async fn run(plane: Arc<Plane>) {
    let mut changes = plane.watch_changes();
    let mut logged = BTreeMap::new();
    loop {
        changes.mark_unchanged();
        let clusters: Vec<_> = plane.current().state.clusters.keys().copied().collect();
        let (mut deadline, mut busy, mut spent) = (None::<Duration>, false, Duration::ZERO);
        for cluster in clusters {
            let began = Instant::now();
            let (has_work, mut due) = look(&plane, cluster, logged.entry(cluster).or_default());
            spent += began.elapsed();
            if has_work {
                match step(&plane, cluster).await {
                    Ok(()) => busy = true,
                    Err(failure) => {
                        error!("cannot store a decision: {failure}");
                        sleep(RETRY_AFTER).await;
                        due = Some(Duration::ZERO);
                    }
                }
            }
            deadline = deadline.into_iter().chain(due).min();
        }
        if !busy {
            sleep((spent * REST_FACTOR).min(LONGEST_REST)).await;
            // Either way of waking is a reason to look again.
            _ = timeout(deadline.map_or(Duration::MAX, |due| due.saturating_sub(now())), changes.changed()).await;
        }
    }
}

/// Whether there is anything to store, and when to look again if not. Callers' writes do not queue behind a look.
fn look(plane: &Plane, cluster: ClusterId, logged: &mut u64) -> (bool, Option<Duration>) {
    let mut current = plane.current();
    let cluster = current.state.cluster_mut(cluster);
    cluster.observe(now());
    for event in cluster.watch.events.after(*logged) {
        match event.severity {
            Severity::Info => info!(cluster = cluster.spec.name, "{}", event.text),
            Severity::Warning => warn!(cluster = cluster.spec.name, "{}", event.text),
            Severity::Critical => error!(cluster = cluster.spec.name, "{}", event.text),
        }
    }
    *logged = cluster.watch.events.last_number();
    (!steer::next(cluster).changes.is_empty(), cluster.deadline())
}

async fn step(plane: &Arc<Plane>, cluster: ClusterId) -> Result<(), PlaneError> {
    plane.change(cluster, |cluster: &Cluster| Ok(steer::next(cluster))).await
}
