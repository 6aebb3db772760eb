//! What a storage node tells the control plane.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Demand, DeviceId, Epoch, Generation, GroupId, PoolId, Progress, VolumeId};

/// All that one node is doing. Each one replaces the one before.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeReport {
    /// The newest desired state whose map, exports and allow-lists are in force.
    pub applied_revision: u64,
    pub devices: Vec<DeviceReport>,
    pub heads: Vec<HeadReport>,
    /// For each export that has any, the NQNs of the hosts with a live controller here.
    pub connected_hosts: BTreeMap<VolumeId, BTreeSet<String>>,
    /// It has been asked to stop, and waits a moment for its heads to be moved.
    pub stopping: bool,
    /// For each pool of which it has an allowance.
    pub demands: BTreeMap<PoolId, Demand>,
    /// The volumes whose keys it holds.
    pub keyed: BTreeSet<VolumeId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceReport {
    pub id: DeviceId,
    pub path: String,
    pub state: DeviceState,
    pub size_bytes: u64,
    /// Allocated to shards, journals and the device's own tables.
    pub used_bytes: u64,
    /// Since the node started.
    pub written_bytes: u64,
    /// The volumes that have anything on it.
    pub volumes: BTreeSet<VolumeId>,
    /// What new client data can still take. The reserves are not part of it.
    pub room_bytes: u64,
    /// Allocated to shards, for each group that has any here.
    pub group_bytes: BTreeMap<GroupId, u64>,
    /// One for each handover to this device that it has begun on.
    pub copies: Vec<CopyReport>,
    /// The pass that it is asked for, from when it has begun.
    pub scrub: Option<ScrubReport>,
}

impl DeviceReport {
    /// Of a device that holds nothing, or cannot say what it holds.
    pub fn bare(id: DeviceId, path: String, state: DeviceState, size_bytes: u64) -> Self {
        let (volumes, group_bytes, copies) = Default::default();
        Self {
            id,
            path,
            state,
            size_bytes,
            used_bytes: 0,
            written_bytes: 0,
            volumes,
            room_bytes: 0,
            group_bytes,
            copies,
            scrub: None,
        }
    }
}

/// How far a device is with the shards of a slot that was handed to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyReport {
    pub group: GroupId,
    /// The handover's. A report with any other is about an earlier one.
    pub since: Generation,
    /// 0 until the other holders have been asked what they hold.
    pub total_bytes: u64,
    /// Counts what it had copied before a restart too.
    pub done_bytes: u64,
    pub state: CopyState,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyState {
    /// Also while it waits for its turn.
    Running,
    /// It tries again by itself. If `volume` is set, it waits for that one's head to rewrite a segment.
    Waiting { reason: String, volume: Option<VolumeId> },
    /// It has every shard, except that `lost` could not be rebuilt whole. Unless `heard_all`, an earlier holder that
    /// did not answer may have those, and it tries again when that one is back.
    Done { lost: u64, heard_all: bool },
}

/// The counts start again when the node does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScrubReport {
    pub pass: u64,
    pub total_bytes: u64,
    pub done_bytes: u64,
    /// Shards that were damaged and are whole again.
    pub repaired: u64,
    /// Shards that are damaged, and that the devices which answer cannot mend.
    pub lost: u64,
    pub finished: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceState {
    Online,
    /// It does not complete I/O. It may yet, so it counts as away and not as lost.
    Stalled,
    Failed {
        reason: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeadReport {
    pub volume: VolumeId,
    pub state: HeadState,
    pub stats: VolumeStats,
    /// Set while it has the volume open.
    pub progress: Option<Progress>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HeadState {
    /// `waiting_for` is why the last attempt did not succeed, or empty during the first.
    Opening {
        waiting_for: String,
    },
    Serving {
        epoch: Epoch,
    },
    /// It has the volume open, and commands have been waiting for seconds for devices that it cannot reach.
    Blocked {
        epoch: Epoch,
    },
    Closing,
    /// It was told to leave and does not serve the volume, so a successor can start at once.
    Resigned,
}

/// Counters run from when the volume was opened. Sizes leave out parity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VolumeStats {
    /// Blocks in use, by its snapshots too. An upper bound, which is within about 2% once the volume is `settled`.
    pub live_bytes: u64,
    /// The room that its segments take.
    pub allocated_bytes: u64,
    /// The part of that in groups narrower than its scheme, which the cleaner rewrites once it can.
    pub narrow_bytes: u64,
    /// What the head has copied of other nodes' shards.
    pub local_copy_bytes: u64,
    pub client_written_bytes: u64,
    pub cleaner_written_bytes: u64,
    pub map_written_bytes: u64,
    /// How long opening took, without the wait for the previous head's lease.
    pub open_micros: u64,
    /// The journal is drained, and the cleaner and the sweep have caught up.
    pub settled: bool,
    /// The size at which it is served.
    pub size_bytes: u64,
    /// These two run from when its node became its head.
    pub reads: crate::Flow,
    pub writes: crate::Flow,
}
