//! The threads on which a process talks to the store and compresses. They start with the first piece of work.

use std::sync::LazyLock;

use tokio::{
    runtime::{Builder, Runtime},
    task::JoinHandle,
};

use crate::{Result, StoreError};

const THREADS: usize = 2;
/// For files, and for looking names up.
const BLOCKING_THREADS: usize = 8;

static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(THREADS).max_blocking_threads(BLOCKING_THREADS).thread_name("varve-courier");
    builder.enable_all().build()
});

struct Errand<T>(JoinHandle<T>);

impl<T> Drop for Errand<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Any executor can wait for it, and dropping it stops the work.
pub async fn run<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let unavailable = |cause: &dyn ToString| StoreError::Unavailable { cause: cause.to_string() };
    let mut errand = Errand(RUNTIME.as_ref().map_err(|error| unavailable(error))?.spawn(work));
    (&mut errand.0).await.map_err(|error| unavailable(&error))?
}
