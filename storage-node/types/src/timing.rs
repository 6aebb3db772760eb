//! How long nodes and the control plane wait for each other. The simulator's stand-ins for both go by these too.

use std::time::Duration;

/// A peer that has been quiet for `interval` is pinged, and given up if it has not answered after `timeout`.
pub struct Pings {
    pub interval: Duration,
    pub timeout: Duration,
}

/// A silent node is noticed within 1.5 s, which leaves half of a failover's 3 s for the takeover. A live one answers
/// from a thread that does nothing else, and would have to be kept off the processor for a whole second.
pub const SERVER_PINGS: Pings = Pings { interval: Duration::from_millis(500), timeout: Duration::from_secs(1) };
/// A silent control plane is noticed within 2.5 s, which is as long as it may take to elect another.
pub const CLIENT_PINGS: Pings = Pings { interval: Duration::from_secs(1), timeout: Duration::from_millis(1500) };
/// For the TCP connection, and again for the TLS handshake.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Of a node's call. It covers waiting for a connection, and the control plane's synced write.
pub const CALL_DEADLINE: Duration = Duration::from_secs(5);
/// Before a node dials again.
pub const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// Short, since a restarted control plane takes a node that stays away for [`SETTLE_AFTER_START`] to be offline.
pub const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// How long running nodes get to find a control plane that has just started.
pub const SETTLE_AFTER_START: Duration = Duration::from_secs(2);
/// Nodes tend to come back together, as after a power cut.
pub const SETTLE_AFTER_ARRIVAL: Duration = Duration::from_secs(1);
/// The control plane rests after steering, and so takes several reports together. This is the most that it adds to a failover.
pub const LONGEST_REST: Duration = Duration::from_millis(100);
