//! What a storage node and the control plane tell each other.

use std::{collections::BTreeSet, fmt, net::SocketAddr, ops::RangeInclusive};

use crate::{ClusterId, ClusterMap, DeviceId, Epoch, Layout, NodeId, VolumeId};

/// The secret with which the nodes of one cluster authenticate each other.
#[derive(Clone, PartialEq, Eq)]
pub struct PeerKey(pub [u8; 32]);

impl fmt::Debug for PeerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PeerKey(..)")
    }
}

/// All that one node should be doing. Each one replaces the one before.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DesiredState {
    /// Rises with every change, also across restarts of the control plane.
    pub revision: u64,
    pub cluster: ClusterId,
    pub node: NodeId,
    pub peer_key: PeerKey,
    pub map: ClusterMap,
    pub volumes: Vec<VolumeAssignment>,
    /// Volumes on this node's devices whose deletion is on record. Nothing else permits purging one.
    pub tombstones: BTreeSet<VolumeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolumeSpec {
    pub id: VolumeId,
    /// A multiple of the block size. It only grows.
    pub size_bytes: u64,
    pub layout: Layout,
}

/// A volume that this node exports or heads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeAssignment {
    pub spec: VolumeSpec,
    pub name: String,
    pub nqn: String,
    /// Whether this node is the head. If not, it only exports an inaccessible path.
    pub head: bool,
    /// The allow-list. When it is empty the head closes the volume, and the assignment then ends.
    pub hosts: BTreeSet<String>,
    /// Belongs to this node's export: no other export of the volume overlaps it.
    pub controller_ids: RangeInclusive<u16>,
    /// Every export of the volume, for the discovery log.
    pub paths: Vec<ExportPath>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExportPath {
    pub node: NodeId,
    pub address: SocketAddr,
}

/// All that one node is doing. Each one replaces the one before.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeReport {
    /// The newest desired state whose map, exports and allow-lists are in force.
    pub applied_revision: u64,
    pub devices: Vec<DeviceReport>,
    pub heads: Vec<HeadReport>,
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
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceState {
    Online,
    Failed { reason: String },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeadReport {
    pub volume: VolumeId,
    pub state: HeadState,
    pub stats: VolumeStats,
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
    Closing,
}

/// Counters run from when the volume was opened. Sizes leave out parity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VolumeStats {
    /// Blocks in use. An upper bound, which is within about 2% once the volume is `settled`.
    pub live_bytes: u64,
    /// The room that its segments take.
    pub allocated_bytes: u64,
    pub client_written_bytes: u64,
    pub cleaner_written_bytes: u64,
    pub map_written_bytes: u64,
    /// How long opening took, without the wait for the previous head's lease.
    pub open_micros: u64,
    /// The journal is drained, and the cleaner and the sweep have caught up.
    pub settled: bool,
}

/// The devices that hold one epoch's journal, each in a failure domain of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JournalSet {
    /// n devices; one on the head comes first where there is one.
    pub members: Vec<DeviceId>,
    /// w: from 1 to n.
    pub write_quorum: u8,
}

impl JournalSet {
    /// r: any r members share one with any w.
    pub fn recovery_quorum(&self) -> usize {
        (self.members.len() + 1).saturating_sub(self.write_quorum.into())
    }
}

/// Permission to try to become a volume's head.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EpochGrant {
    /// Higher than any granted before. From now on no lower one can be activated or closed.
    pub epoch: Epoch,
    pub journal: JournalSet,
    pub predecessor: Predecessor,
}

/// Where the volume's newest state is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Predecessor {
    /// No epoch was ever activated: the volume is blank.
    None,
    /// In the journal of the last activated epoch, whose head may still be running.
    Open { epoch: Epoch, journal: JournalSet },
    /// In the root that the last activated epoch published when it closed the volume.
    Closed { epoch: Epoch, root: Vec<u8> },
}

impl Predecessor {
    /// The last activated epoch, or 0.
    pub fn epoch(&self) -> Epoch {
        match self {
            Self::None => Epoch(0),
            Self::Open { epoch, .. } | Self::Closed { epoch, .. } => *epoch,
        }
    }
}

/// A compare-and-swap: it succeeds if `epoch` is the highest granted and `recovered` the last activated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activation {
    pub volume: VolumeId,
    pub epoch: Epoch,
    pub recovered: Epoch,
}

/// Why the control plane did not grant, activate or close an epoch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AuthorityError {
    /// The call may or may not have taken effect. It is safe to repeat.
    #[error("the control plane did not answer: {0}")]
    Unreachable(String),
    /// The call changed nothing.
    #[error("the control plane refused: {0}")]
    Refused(String),
}
