//! One call at a time for each volume, for services whose callers repeat what was refused.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::{
    sync::{Mutex as AsyncMutex, OwnedMutexGuard},
    time::timeout,
};
use tonic::{Response, Status};

/// After this a caller is told to come again, so that retries do not pile up behind a call that hangs.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Turns(Mutex<HashMap<String, Weak<AsyncMutex<()>>>>);

impl Turns {
    pub async fn take(&self, volume: &str) -> Result<OwnedMutexGuard<()>, Status> {
        let lock = {
            let mut locks = self.0.lock().expect("nothing panics while it holds the map");
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(volume).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(volume.into(), Arc::downgrade(&lock));
            lock
        };
        let busy = |_| Status::aborted(format!("another call is still at work on volume {volume}"));
        timeout(PATIENCE, lock.lock_owned()).await.map_err(busy)
    }

    pub fn is_taken(&self, volume: &str) -> bool {
        self.0
            .lock()
            .expect("nothing panics while it holds the map")
            .get(volume)
            .is_some_and(|it| it.strong_count() > 0)
    }

    /// `work` runs to its end even if the caller gives up, and keeps the turn until then.
    pub async fn run<T: Send + 'static>(
        &self,
        call: &'static str,
        volume: String,
        work: impl Future<Output = Result<T, Status>> + Send + 'static,
    ) -> Result<Response<T>, Status> {
        let turn = self.take(&volume).await?;
        let task = tokio::spawn(async move {
            let outcome = work.await;
            match &outcome {
                Ok(_) => tracing::info!(volume, "{call} done"),
                Err(status) => tracing::warn!(volume, "{call} failed: {}", status.message()),
            }
            drop(turn);
            outcome
        });
        task.await.map_err(|_| Status::unavailable("it is stopping"))?.map(Response::new)
    }
}
