//! The state in memory, kept equal to the store.
//!
//! - One decision at a time is made, stored and then applied. Readers see only what is durable.
//! - The revision of desired states has the count of starts in its upper bits and a count of changes below. So it rises
//!   with liveness too, which is never stored, and still rises across restarts and leaders.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::{
    sync::{Mutex as AsyncMutex, watch},
    time::{Instant, timeout_at},
};
use varve_types::timing::{SETTLE_AFTER_ARRIVAL, SETTLE_AFTER_START};
use varve_types::{ClusterId, NodeId};

use crate::{
    codec::{self, GUARD_KEY, Guard},
    decide::{Decision, MAX_CHANGES, Refusal, desired, groups, members},
    model::{Cluster, Memo, State},
    store::{Condition, MAX_OPERATIONS, Operation, Revision, Store, StoreError, Transaction},
};

const _: () = assert!(MAX_CHANGES < MAX_OPERATIONS, "the guard takes one operation");

/// Room for a thousand changes a second for thirty years, and for sixteen million starts.
const CHANGE_BITS: u32 = 40;
/// Decisions made again after another writer got in first.
const CONFLICT_RETRIES: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum PlaneError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the store failed: {0}")]
    Store(#[from] StoreError),
    #[error("the control plane is stopping")]
    Stopping,
}

/// Whom a change in memory concerns.
pub(crate) enum Reach {
    /// Only callers that wait for a node.
    Waiters,
    /// The desired states of these nodes may differ now, and no others.
    Only(Vec<NodeId>),
    /// Any node's may.
    Nodes,
}

pub(crate) struct Plane {
    store: Arc<dyn Store>,
    writer: Arc<AsyncMutex<Writer>>,
    current: Mutex<Current>,
    nodes: watch::Sender<()>,
    waiters: watch::Sender<()>,
}

#[derive(Default)]
struct Writer {
    guard: Guard,
    guard_revision: Option<Revision>,
    /// False until the first load, and after a commit that failed: the store may hold something else.
    in_step: bool,
}

pub(crate) struct Current {
    pub(crate) state: State,
    pub(crate) revision: u64,
    /// For each node that has had a session. It fires whenever its desired state may differ.
    sessions: BTreeMap<NodeId, watch::Sender<()>>,
    /// Until then, a node that is offline may well be about to dial in.
    settled_at: Instant,
}

impl Current {
    pub(crate) fn watch_node(&mut self, node: NodeId) -> watch::Receiver<()> {
        self.sessions.entry(node).or_default().subscribe()
    }

    fn wake_session(&self, node: NodeId) {
        self.sessions.get(&node).inspect(|session| session.send_replace(()));
    }

    pub(crate) fn note_arrival(&mut self) {
        self.settled_at = self.settled_at.max(Instant::now() + SETTLE_AFTER_ARRIVAL);
    }
}

impl Plane {
    pub(crate) async fn open(store: Arc<dyn Store>) -> Result<Arc<Self>, PlaneError> {
        let current =
            Current { state: State::default(), revision: 0, sessions: BTreeMap::new(), settled_at: Instant::now() };
        let plane = Arc::new(Self {
            store,
            writer: Arc::default(),
            current: Mutex::new(current),
            nodes: watch::Sender::new(()),
            waiters: watch::Sender::new(()),
        });
        let mut writer = plane.writer.lock().await;
        plane.reload(&mut writer).await?;
        writer.guard.starts += 1;
        plane.commit(&mut writer, Vec::new()).await?;
        let clusters: Vec<_> = {
            let mut current = plane.current();
            current.revision = u64::from(writer.guard.starts) << CHANGE_BITS;
            current.settled_at = Instant::now() + SETTLE_AFTER_START;
            current.state.clusters.keys().copied().collect()
        };
        drop(writer);
        for cluster in clusters {
            plane.reconcile(cluster).await?;
        }
        Ok(plane)
    }

    pub(crate) fn current(&self) -> MutexGuard<'_, Current> {
        self.current.lock().expect("nothing panics while it holds the state")
    }

    pub(crate) fn read<T>(&self, cluster: ClusterId, read: impl FnOnce(&Cluster) -> T) -> T {
        read(&self.current().state.clusters[&cluster])
    }

    /// Changes what is in memory, and wakes those whom it concerns.
    pub(crate) fn update<T>(&self, update: impl FnOnce(&mut Current) -> (Reach, T)) -> T {
        let mut current = self.current();
        let (reach, result) = update(&mut current);
        if !matches!(reach, Reach::Waiters) {
            current.revision += 1;
            match reach {
                Reach::Only(nodes) => nodes.into_iter().for_each(|node| current.wake_session(node)),
                _ => current.sessions.values().for_each(|session| session.send_replace(())),
            }
            self.nodes.send_replace(());
        }
        self.waiters.send_replace(());
        result
    }

    /// Fires whenever the revision rises.
    pub(crate) fn watch_desired(&self) -> watch::Receiver<()> {
        self.nodes.subscribe()
    }

    /// Fires whenever anything was reported or stored.
    pub(crate) fn watch_changes(&self) -> watch::Receiver<()> {
        self.waiters.subscribe()
    }

    /// Has the node sent the present revision even if nothing differs for it, and returns that revision.
    pub(crate) fn demand_revision(&self, cluster: ClusterId, node: NodeId) -> u64 {
        let mut current = self.current();
        let revision = current.revision;
        current.state.cluster_mut(cluster).presence_mut(node).wanted_revision = revision;
        current.wake_session(node);
        revision
    }

    /// Waits until `check` gives something, or until the deadline.
    pub(crate) async fn wait_for<T>(
        &self,
        cluster: ClusterId,
        deadline: Instant,
        check: impl Fn(&Cluster) -> Option<T>,
    ) -> Option<T> {
        let mut changes = self.waiters.subscribe();
        loop {
            if let Some(result) = self.read(cluster, &check) {
                return Some(result);
            }
            timeout_at(deadline, changes.changed()).await.ok()?.ok()?;
        }
    }

    /// Gives nodes that are probably on their way a moment to make `ready` true, before a decision goes by who is here.
    pub(crate) async fn settle(&self, cluster: ClusterId, ready: impl Fn(&Cluster) -> bool) {
        let deadline = self.current().settled_at;
        self.wait_for(cluster, deadline, |cluster| ready(cluster).then_some(())).await;
    }

    /// Decides, stores and applies. Once its turn has come this runs to the end, even if the caller goes away.
    pub(crate) async fn change_state<T: Send + 'static>(
        self: &Arc<Self>,
        decide: impl Fn(&State) -> Result<Decision<T>, Refusal> + Send + Sync + 'static,
    ) -> Result<T, PlaneError> {
        let mut writer = Arc::clone(&self.writer).lock_owned().await;
        let plane = Arc::clone(self);
        let task = tokio::spawn(async move {
            for _ in 0..CONFLICT_RETRIES {
                match plane.attempt(&mut writer, &decide).await {
                    Err(PlaneError::Store(StoreError::Conflict)) => {}
                    result => return result,
                }
            }
            Err(StoreError::Conflict.into())
        });
        task.await.map_err(|_| PlaneError::Stopping)?
    }

    pub(crate) async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        cluster: ClusterId,
        decide: impl Fn(&Cluster) -> Result<Decision<T>, Refusal> + Send + Sync + 'static,
    ) -> Result<T, PlaneError> {
        self.change_state(move |state| decide(&state.clusters[&cluster])).await
    }

    /// Like [`Plane::change`], for a decision that notes the time, or that is asked often and seldom changes anything.
    pub(crate) async fn change_if_due<T: Send + 'static>(
        self: &Arc<Self>,
        cluster: ClusterId,
        decide: impl Fn(&Cluster) -> Result<Decision<T>, Refusal> + Send + Sync + 'static,
    ) -> Result<T, PlaneError> {
        let first = {
            let mut current = self.current();
            let cluster = current.state.cluster_mut(cluster);
            cluster.now = cluster.now.max(crate::clock::now());
            decide(cluster)?
        };
        if first.changes.is_empty() { Ok(first.outcome) } else { self.change(cluster, decide).await }
    }

    /// Changes what is not stored, and wakes those who wait if that made a difference.
    pub(crate) fn note(&self, cluster: ClusterId, note: impl FnOnce(&mut Memo) -> bool) {
        if note(&mut self.current().state.cluster_mut(cluster).memo) {
            self.waiters.send_replace(());
        }
    }

    /// Calls `begin` once for each cluster that there is or will be. Never returns.
    pub(crate) async fn for_each_cluster(&self, begin: impl Fn(ClusterId)) {
        let (mut changes, mut known) = (self.watch_desired(), BTreeSet::new());
        loop {
            let clusters: Vec<_> = self.current().state.clusters.keys().copied().collect();
            clusters.into_iter().filter(|cluster| known.insert(*cluster)).for_each(&begin);
            _ = changes.changed().await;
        }
    }

    /// Records the devices that nodes report, then makes the groups that are lacking.
    pub(crate) async fn reconcile(self: &Arc<Self>, cluster: ClusterId) -> Result<(), PlaneError> {
        for step in [members::adopt_devices, groups::extend] {
            let decide = move |cluster: &Cluster| {
                let Decision { cluster, changes, outcome: () } = step(cluster);
                Ok(Decision { cluster, outcome: !changes.is_empty(), changes })
            };
            while self.change(cluster, decide).await? {}
        }
        Ok(())
    }

    async fn attempt<T>(
        &self,
        writer: &mut Writer,
        decide: &impl Fn(&State) -> Result<Decision<T>, Refusal>,
    ) -> Result<T, PlaneError> {
        if !writer.in_step {
            self.reload(writer).await?;
            // A commit that timed out may still be on its way to etcd. Moving the guard makes sure that it fails.
            self.commit(writer, Vec::new()).await?;
        }
        let Decision { cluster, changes, outcome } = decide(&self.current().state)?;
        if !changes.is_empty() {
            self.commit(writer, changes.iter().map(|change| codec::operation(cluster, change)).collect()).await?;
            self.update(|current| {
                let mut concerned = Some(Vec::new());
                for change in changes {
                    let more = current.state.clusters.get(&cluster).and_then(|it| desired::concerned_by(it, &change));
                    concerned = concerned.zip(more).map(|(so_far, more)| [so_far, more].concat());
                    current.state.apply(cluster, change);
                }
                (concerned.map_or(Reach::Nodes, Reach::Only), ())
            });
        }
        Ok(outcome)
    }

    async fn commit(&self, writer: &mut Writer, mut operations: Vec<Operation>) -> Result<(), StoreError> {
        operations.push(codec::put_guard(writer.guard));
        let conditions = vec![Condition { key: GUARD_KEY.into(), revision: writer.guard_revision }];
        writer.in_step = false;
        writer.guard_revision = Some(self.store.commit(Transaction { conditions, operations }).await?);
        writer.in_step = true;
        Ok(())
    }

    async fn reload(&self, writer: &mut Writer) -> Result<(), StoreError> {
        let loaded = codec::load(&self.store.snapshot().await?)?;
        *writer = Writer { guard: loaded.guard, guard_revision: loaded.guard_revision, in_step: true };
        self.update(|current| {
            for (id, mut cluster) in loaded.state.clusters {
                if let Some(old) = current.state.clusters.remove(&id) {
                    cluster.inherit(old);
                }
                current.state.clusters.insert(id, cluster);
            }
            (Reach::Nodes, ())
        });
        Ok(())
    }
}
