//! Identifiers, schemes and the cluster map, shared by every part of Varve.
//!
//! Nothing here knows a runtime, a wire format or a disk.

mod cluster_map;
mod control;
mod ids;
mod scheme;

pub use cluster_map::{ClusterMap, DeviceEntry, Group, GroupSlot, NodeEntry};
pub use control::{
    Activation, AuthorityError, DesiredState, DeviceReport, DeviceState, EpochGrant, ExportPath, HeadReport, HeadState,
    JournalSet, NodeReport, PeerKey, Predecessor, VolumeAssignment, VolumeSpec, VolumeStats,
};
pub use ids::{ClusterId, DeviceId, Epoch, Generation, GroupId, NodeId, PoolId, VolumeId};
pub use scheme::{Layout, Scheme, SchemeError, StripSize};

/// The unit of mapping, checksumming and write atomicity.
pub const BLOCK_BYTES: u32 = 4096;

/// The largest volume: 1 PiB.
pub const MAX_VOLUME_BYTES: u64 = 1 << 50;
