//! For how long each pod has run with a node that is not online. A new leader starts counting afresh, and so only
//! waits longer.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Mutex,
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

/// Several times what a node takes to start, or to find a control plane that has restarted.
const GRACE: Duration = Duration::from_secs(20);

pub(crate) struct Absences {
    /// When the grace ends, by cluster and by the pod's uid.
    deadlines: Mutex<HashMap<String, HashMap<String, Instant>>>,
    changes: watch::Sender<()>,
}

impl Absences {
    pub(crate) fn new(changes: watch::Sender<()>) -> Self {
        Self { deadlines: Mutex::default(), changes }
    }

    /// Takes all the cluster's pods that lack a node now, and returns those that have throughout the grace.
    pub(super) fn overdue(&self, cluster: &str, pods: impl Iterator<Item = String>) -> BTreeSet<String> {
        let mut all = self.deadlines.lock().expect("nothing panics while it holds the map");
        let (before, now) = (all.remove(cluster).unwrap_or_default(), Instant::now());
        let begin = || {
            let changes = self.changes.clone();
            tokio::spawn(async move {
                tokio::time::sleep_until(now + GRACE).await;
                changes.send_replace(());
            });
            now + GRACE
        };
        let deadlines: HashMap<_, _> =
            pods.map(|pod| (pod.clone(), before.get(&pod).copied().unwrap_or_else(begin))).collect();
        let overdue = deadlines.iter().filter(|(_, at)| **at <= now).map(|(pod, _)| pod.clone()).collect();
        if !deadlines.is_empty() {
            all.insert(cluster.into(), deadlines);
        }
        overdue
    }
}
