//! Asking a volume's head which blocks a snapshot has. Nothing is stored: a caller that gets no answer asks again.

use std::ops::Range;

use crate::SnapshotId;

/// Drawn at random, so that an answer to an earlier control plane is not taken for one to this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InquiryId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inquiry {
    pub snapshot: SnapshotId,
    /// If set, the blocks are wanted that may differ between the two. Otherwise those that hold data.
    pub base: Option<SnapshotId>,
    pub from_block: u64,
}

impl Inquiry {
    /// How many a volume has at once.
    pub const MAX_OPEN: usize = 4;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extents {
    /// Of blocks, ascending. At most [`Extents::MAX_RANGES`].
    pub ranges: Vec<Range<u64>>,
    /// Where the next inquiry should begin, unless this is all.
    pub resume_at: Option<u64>,
}

impl Extents {
    pub const MAX_RANGES: usize = 8192;
}

/// An error says why there can be no answer.
pub type Answer = Result<Extents, String>;
