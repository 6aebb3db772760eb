//! Identifiers, schemes and the cluster map, shared by every part of Varve.
//!
//! Nothing here knows a runtime, a wire format or a disk.

mod cluster_map;
mod control;
mod flow;
mod ids;
mod inquiries;
mod keys;
mod orders;
mod packed_map;
mod report;
mod reservations;
mod scheme;
mod services;
pub mod size;
mod survey;
pub mod timing;
mod transfers;

pub use cluster_map::{ClusterMap, DeviceEntry, Group, GroupSlot, Handover, NodeEntry};
pub use control::{
    Activation, AuthorityError, DesiredState, EpochGrant, ExportPath, JournalSet, Predecessor, Role, VolumeAssignment,
    VolumeSpec,
};
pub use flow::{Flow, LATENCY_BUCKETS, Pace};
pub use ids::{
    BackupId, ClusterId, DeviceId, Epoch, Generation, GroupId, KeyId, NodeId, PoolId, SnapshotId, SubsystemId,
    TransferId, VolumeId, WrapperId,
};
pub use inquiries::{Answer, Extents, Inquiry, InquiryId};
pub use keys::{ChapKey, ChapKeys, DataKey, LinkKey, PeerKey, SecretText, WrappingKey};
pub use orders::{Action, Cue, Order, OrderNumber, Outcome, Plan, Poise, Progress};
pub use packed_map::PackedMap;
pub use report::{
    CopyReport, CopyState, DeviceReport, DeviceState, HeadReport, HeadState, NodeReport, ScrubReport, VolumeStats,
};
pub use reservations::{HostId, ReservationKind, Reservations};
pub use scheme::{Layout, Scheme, SchemeError, StripSize};
pub use services::{
    Allowance, Ceilings, Demand, Encoding, FULL_DEMAND, PriorityClass, Quality, Rates, SectorSize, Sharing,
};
pub use survey::{Outline, Recovery, Sighting, StoredState, SurveyPage};
pub use transfers::{BackupStore, Bucket, Route, Transfer, TransferReport, TransferState};

/// The unit of mapping, checksumming and write atomicity.
pub const BLOCK_BYTES: u32 = 4096;

/// The largest volume: 1 PiB.
pub const MAX_VOLUME_BYTES: u64 = 1 << 50;
