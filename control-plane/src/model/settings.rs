//! What an operator may tune in a cluster. It is stored, as part of the cluster's record.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use varve_proto::limits::MAX_VOLUMES_PER_HEAD;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// How long a device may be away before its shards are rebuilt elsewhere.
    pub repair_grace: Duration,
    /// From the end of one scrub to the start of the next. Zero turns scheduled scrubs off.
    pub scrub_interval: Duration,
    /// How full a device may be before `status` warns.
    pub warning_percent: u8,
    pub critical_percent: u8,
    /// A node that heads this many volumes is given no new one. Failovers may exceed it.
    pub max_volumes_per_node: usize,
    pub peer_tls: bool,
    pub node_affinity: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            // Long enough for a server to reboot.
            repair_grace: Duration::from_secs(600),
            scrub_interval: Duration::from_secs(7 * 24 * 3600),
            warning_percent: 80,
            critical_percent: 90,
            max_volumes_per_node: MAX_VOLUMES_PER_HEAD,
            peer_tls: false,
            node_affinity: false,
        }
    }
}
