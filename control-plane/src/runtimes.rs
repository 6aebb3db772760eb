//! The runtimes that the control plane makes beside the one that it is started on.

use tokio::runtime::{Builder, Runtime};

use crate::ServerError;

pub(crate) fn runtime() -> Result<Runtime, ServerError> {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().map_err(ServerError::Runtime)
}

/// Runs `work` on a new runtime, which goes with all its tasks when this future does.
pub(crate) async fn stint<T: Send + 'static>(
    work: impl Future<Output = Result<T, ServerError>> + Send + 'static,
) -> Result<T, ServerError> {
    struct Disposable(Option<Runtime>);
    impl Drop for Disposable {
        fn drop(&mut self) {
            // A plain drop blocks, which tokio forbids here.
            self.0.take().into_iter().for_each(Runtime::shutdown_background);
        }
    }
    let runtime = runtime()?;
    let task = runtime.spawn(work);
    let _runtime = Disposable(Some(runtime));
    task.await.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()))
}
