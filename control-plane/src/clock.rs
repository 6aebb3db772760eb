//! The one source of the time that decisions go by.

use std::{
    sync::LazyLock,
    time::{Duration, Instant, SystemTime},
};

/// The time since 1970. It follows the monotonic clock, so setting the system's clock ends no grace period.
pub(crate) fn now() -> Duration {
    static START: LazyLock<(Duration, Instant)> =
        LazyLock::new(|| (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()));
    START.0 + START.1.elapsed()
}
