//! When a daemon on tokio is to stop.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// Ends at SIGTERM or SIGINT. From this call on neither kills the process, and one that comes before the first poll counts.
pub fn stop_signal() -> io::Result<impl Future<Output = ()> + Unpin> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(std::future::poll_fn(move |context| match terminate.poll_recv(context) {
        std::task::Poll::Pending => interrupt.poll_recv(context).map(drop),
        ready => ready.map(drop),
    }))
}
