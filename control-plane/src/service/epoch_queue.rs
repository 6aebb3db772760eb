//! Stores the grants and activations that arrive together in one transaction.
//!
//! When a node with a hundred heads dies, a commit for each call would take most of the time that a failover may.
//! The queue holds one entry for each call in flight, which the server bounds.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::sync::oneshot;
use tonic::Status;
use varve_types::{ClusterId, EpochGrant, NodeId};

use crate::{
    PlaneError,
    decide::{
        MAX_CHANGES,
        epochs::{self, Call},
    },
    plane::Plane,
};

type Reply = oneshot::Sender<Result<Option<EpochGrant>, Status>>;
type Queues = BTreeMap<ClusterId, VecDeque<((NodeId, Call), Reply)>>;

/// A cluster has a queue for as long as a task is working it off.
#[derive(Default)]
pub(super) struct EpochQueue(Mutex<Queues>);

impl EpochQueue {
    pub(super) async fn call(
        self: &Arc<Self>,
        plane: &Arc<Plane>,
        cluster: ClusterId,
        caller: NodeId,
        call: Call,
    ) -> Result<Option<EpochGrant>, Status> {
        let (reply, answer) = oneshot::channel();
        let start = || {
            tokio::spawn(work_off(Arc::clone(self), Arc::clone(plane), cluster));
            VecDeque::new()
        };
        self.lock().entry(cluster).or_insert_with(start).push_back(((caller, call), reply));
        answer.await.map_err(|_| PlaneError::Stopping)?
    }

    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.0.lock().expect("nothing panics while it holds the queue")
    }
}

async fn work_off(pending: Arc<EpochQueue>, plane: Arc<Plane>, cluster: ClusterId) {
    loop {
        let calls: Vec<_> = {
            let mut queues = pending.lock();
            let queue = queues.entry(cluster).or_default();
            // A grant that nobody waits for would only cancel the one that its caller has asked for since.
            queue.retain(|(_, reply)| !reply.is_closed());
            if queue.is_empty() {
                queues.remove(&cluster);
                return;
            }
            queue.iter().take(MAX_CHANGES).map(|(call, _)| call.clone()).collect()
        };
        let count = calls.len();
        let answers = match plane.change(cluster, move |cluster| Ok(epochs::answer_together(cluster, &calls))).await {
            Ok(answers) => answers.into_iter().map(|answer| answer.map_err(Status::from)).collect(),
            Err(failure) => vec![Err(Status::from(failure)); count],
        };
        let mut queues = pending.lock();
        for ((_, reply), answer) in queues.entry(cluster).or_default().drain(..answers.len()).zip(answers) {
            // The caller may have given up meanwhile.
            _ = reply.send(answer);
        }
    }
}
