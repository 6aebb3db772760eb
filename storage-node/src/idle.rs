//! Giving memory back to the system once a reactor has little to do.
//!
//! The allocator returns what was freed only in the course of later calls, which an idle thread does not make.

use std::time::Duration;

use varve_io::AlignedBuf;
use varve_reactor::{Reactor, ReactorError};

const INTERVAL: Duration = Duration::from_secs(2);
/// For buffers, in an interval. Watching the devices takes a few, and so does a host that is all but idle.
const MOST_REQUESTS: usize = 64;

/// A reactor for a thread that serves hosts.
pub(crate) fn thrifty_reactor() -> Result<Reactor, ReactorError> {
    let reactor = Reactor::new()?;
    let runtime = reactor.runtime();
    reactor.runtime().spawn(async move {
        loop {
            runtime.sleep(INTERVAL).await;
            if AlignedBuf::empty_pool_if_quiet(MOST_REQUESTS) {
                mimalloc::collect(true);
            }
        }
    });
    Ok(reactor)
}
