//! What can be asked of a device. These types also cross the network, by position: add variants at the end, and
//! raise the peer protocol's version to change one.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use varve_format::{SegmentNumber, Sequence, ShardEntry};
use varve_types::{Epoch, Generation, GroupId, VolumeId};

/// The most that one request reads from a shard.
pub const MAX_READ_BYTES: u32 = 1 << 20;
/// The most shards that one answer lists, or one request deletes.
pub const MAX_LIST_SHARDS: usize = 4096;

/// A device holds at most one shard of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShardId {
    pub volume: VolumeId,
    pub number: SegmentNumber,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JournalId {
    pub volume: VolumeId,
    pub epoch: Epoch,
}

impl ShardId {
    pub const FIRST: Self =
        Self { volume: VolumeId::from_bytes([0; 16]), number: SegmentNumber { epoch: Epoch(0), sequence: 0 } };
}

/// A slot of a group, as the asker's map has it. A device answers only with shards of that slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub group: GroupId,
    pub slot: u8,
    pub generation: Generation,
}

/// What a device knows of one strip. Whoever receives the strip checks it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StripCheck {
    Crc(u32),
    /// Its checksum was lost in a restart, or it was never written.
    Unknown,
    /// It has no checksum either, and may have been decoded from strips that had none.
    Guessed,
    /// Zeros stand in for some of its sectors.
    Unreadable,
}

/// What a segment's owner has to know of a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ShardState {
    Open,
    Sealed,
    /// Sealed, with strips that its device cannot vouch for.
    Doubtful,
}

/// One step of a walk over a device's shards, in ascending order. It may be empty and still go on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardPage {
    pub shards: Vec<(ShardId, ShardEntry)>,
    pub next: Option<ShardId>,
}

/// How far into a device's reserves a new shard may reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Priority {
    /// New data: not at all.
    Client,
    /// Work that frees space, or stores what was already acknowledged.
    Maintenance,
}

/// The units that new shards can still take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room {
    pub client: u32,
    pub maintenance: u32,
}

impl Room {
    pub fn units(self, priority: Priority) -> u32 {
        match priority {
            Priority::Client => self.client,
            Priority::Maintenance => self.maintenance,
        }
    }
}

/// Where to go on reading a journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalCursor {
    pub(crate) piece: u64,
    pub(crate) frame: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Allocates room for `shard.rows`. Answered by [`Response::Room`].
    CreateShard {
        volume: VolumeId,
        epoch: Epoch,
        shard: ShardEntry,
        priority: Priority,
    },
    /// The payload is one strip for each checksum. Each row is written once.
    AppendShard {
        id: ShardId,
        first_row: u32,
        strip_crcs: Vec<u32>,
    },
    /// Ends the shard after `rows`, and frees the rest. Does nothing to a sealed one. Answered by [`Response::Room`].
    SealShard {
        id: ShardId,
        rows: u32,
    },
    /// `offset` counts from the first strip. Both numbers are whole sectors.
    ReadShard {
        id: ShardId,
        seat: Seat,
        offset: u32,
        len: u32,
    },
    ListShards {
        volume: VolumeId,
        from: SegmentNumber,
    },
    /// Answered by [`Response::Room`].
    DeleteShards {
        volume: VolumeId,
        numbers: Vec<SegmentNumber>,
    },
    /// Also frees the journals between `recovered` and this one: those epochs can no longer be activated.
    CreateJournal {
        id: JournalId,
        recovered: Epoch,
        members: u8,
        write_quorum: u8,
    },
    /// The payload is one batch.
    AppendJournal {
        id: JournalId,
    },
    /// Records before `below` are no longer needed.
    TrimJournal {
        id: JournalId,
        below: Sequence,
    },
    /// Succeeds if the journal is not fenced.
    RenewLease {
        id: JournalId,
    },
    /// Refuses epochs below `by` from now on, and waits for the appends under way.
    FenceJournal {
        id: JournalId,
        by: Epoch,
    },
    /// Reads one piece of a fenced journal; the first if there is no cursor.
    ReadJournal {
        id: JournalId,
        cursor: Option<JournalCursor>,
    },
    /// Frees the volume's journals up to and including `id`.
    ReleaseJournals {
        id: JournalId,
    },
    Room,
    /// Succeeds if the disk keeps up.
    Probe,
    /// The journal's head has stopped for good, so its successor need not wait for its lease.
    ResignJournal {
        id: JournalId,
    },
    /// Refuses writes to the group from before `seat.generation` from now on, and waits for those under way.
    FenceGroup {
        seat: Seat,
    },
    /// Answered by [`Response::Page`].
    ListSeat {
        seat: Seat,
        from: ShardId,
    },
    /// Reads whole strips, fewer where the shard ends. Answered by [`Response::Strips`].
    ReadStrips {
        id: ShardId,
        seat: Seat,
        first_row: u32,
        rows: u32,
    },
    /// A reader has found wrong bytes in the shard. The device checks that for itself.
    SuspectShard {
        id: ShardId,
    },
    /// The segment's owner says what checksums the first rows of a sealed shard should have. The device then mends
    /// the strips that have others.
    VouchForShard {
        id: ShardId,
        seat: Seat,
        strip_crcs: Vec<u32>,
    },
}

impl Request {
    /// Whether its success shows that the disk works, and not only its node.
    pub fn touches_disk(&self) -> bool {
        matches!(
            self,
            Self::ReadShard { .. }
                | Self::ReadStrips { .. }
                | Self::AppendShard { .. }
                | Self::AppendJournal { .. }
                | Self::CreateShard { .. }
                | Self::CreateJournal { .. }
                | Self::FenceJournal { .. }
                | Self::Probe
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    Done,
    Room(Room),
    /// In ascending order. A full list may go on.
    Shards(Vec<(SegmentNumber, ShardState)>),
    /// `journal_units` is the device's share for all journals.
    JournalCreated {
        journal_units: u32,
    },
    /// If `crowded`, journals have outgrown their share on a full device: trim before writing more.
    Appended {
        crowded: bool,
    },
    /// `bytes` is about how much the journal holds here.
    Fenced {
        trimmed: Sequence,
        bytes: u64,
        resigned: bool,
    },
    /// The payload is the batches. If `damaged`, some that were acknowledged may be missing.
    Batches {
        lengths: Vec<u32>,
        damaged: bool,
        next: Option<JournalCursor>,
    },
    /// `bytes` is the room that the slot's shards take here.
    GroupFenced {
        bytes: u64,
    },
    Page(ShardPage),
    /// The payload is one strip for each check. `busy` if the device has lately served volumes.
    Strips {
        checks: Vec<StripCheck>,
        sealed_rows: Option<u32>,
        busy: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub response: Response,
    pub payload: Bytes,
}

impl From<Response> for Reply {
    fn from(response: Response) -> Self {
        Self { response, payload: Bytes::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum DeviceError {
    /// Try again after space was freed.
    #[error("the device is full")]
    NoSpace,
    /// Never there, or deleted. For a journal that was created, this means lost.
    #[error("the device has no such shard or journal")]
    Absent,
    /// Stop serving; do not retry.
    #[error("epoch {0} has taken over")]
    Fenced(Epoch),
    /// Go on in a new segment.
    #[error("the shard takes no more rows")]
    Closed,
    /// Go on with the other members.
    #[error("the journal is damaged")]
    JournalDamaged,
    /// Rebuild the bytes from elsewhere.
    #[error("a read failed: {0}")]
    Unreadable(String),
    /// Use other devices.
    #[error("the device has failed: {0}")]
    Failed(String),
    /// The sender has a bug, or the bytes changed on the way.
    #[error("the request is invalid: {0}")]
    Invalid(String),
    /// Wait for a newer map.
    #[error("the group has moved on to generation {0}")]
    Outdated(Generation),
    /// Use other devices for now.
    #[error("the device does not complete I/O")]
    Stalled,
}

pub(crate) fn require(holds: bool, complaint: &str) -> Result<(), DeviceError> {
    if holds { Ok(()) } else { Err(DeviceError::Invalid(complaint.into())) }
}
