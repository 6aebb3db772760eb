//! What the control plane tells a storage node, and the epochs that it grants.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::RangeInclusive,
};

use crate::{
    Allowance, ClusterId, ClusterMap, DataKey, DeviceId, Encoding, Epoch, Layout, NodeId, PeerKey, Plan, PoolId,
    Quality, Recovery, Sharing, VolumeId,
};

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
    /// This node's devices that owe a scrub, each with the number of that pass. Leaving one out ends its scrub.
    pub scrubs: BTreeMap<DeviceId, u64>,
    /// For each pool that has ceilings and a head here.
    pub allowances: BTreeMap<PoolId, Allowance>,
    /// It is to hand its volumes over, let go of its devices, and send no report for as long as this is set.
    pub is_stopped: bool,
    /// While it is set, the state has no volumes and no groups, and a node keeps the exports that it has.
    pub recovery: Option<Recovery>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolumeSpec {
    pub id: VolumeId,
    /// A multiple of the block size. It only grows.
    pub size_bytes: u64,
    pub layout: Layout,
    /// From 1 to m+1. While too few failure domains are up for m, new data may get as little parity as this less one.
    pub min_copies: u8,
    pub encoding: Encoding,
}

impl VolumeSpec {
    /// One that never settles for less parity than its scheme has.
    pub fn new(id: VolumeId, size_bytes: u64, layout: Layout) -> Self {
        Self { id, size_bytes, layout, min_copies: layout.scheme.parity() + 1, encoding: Encoding::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Head,
    /// The head, in a planned move: it resigns as soon as it can, reports that, and does not open the volume again.
    Leaving,
    /// It only exports an inaccessible path.
    Standby,
}

/// A volume that this node exports or heads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeAssignment {
    pub spec: VolumeSpec,
    pub name: String,
    pub nqn: String,
    /// The UUID that hosts see: its id or, for a replica, that of the original.
    pub identity: VolumeId,
    pub role: Role,
    /// A head that serves this epoch takes a new one, for the sake of a better journal set. Hosts stay connected.
    pub rejournal: Option<Epoch>,
    /// The allow-list. When it is empty the head closes the volume, unless the plan keeps it open.
    pub hosts: BTreeSet<String>,
    /// Those of the hosts that may not write.
    pub readers: BTreeSet<String>,
    /// Whether hosts have to pass DH-HMAC-CHAP.
    pub authenticates: bool,
    pub sharing: Option<Sharing>,
    pub quality: Quality,
    /// Unset while the control plane cannot get it. A node keeps one that it has had for as long as it has the volume.
    pub key: Option<DataKey>,
    /// Empty for a standby.
    pub plan: Plan,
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
    /// No epoch was ever activated, and the volume is a clone of the snapshot with this image.
    Source { image: Vec<u8> },
    /// In the journal of the last activated epoch, whose head may still be running.
    Open { epoch: Epoch, journal: JournalSet },
    /// In the root that the last activated epoch published when it closed the volume.
    Closed { epoch: Epoch, root: Vec<u8> },
}

impl Predecessor {
    /// The last activated epoch, or 0.
    pub fn epoch(&self) -> Epoch {
        match self {
            Self::None | Self::Source { .. } => Epoch(0),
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
