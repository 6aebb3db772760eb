//! Every byte that Varve stores on a device, and the parcels in which blocks leave one.
//! docs/format.md is the prose twin of this crate.
//!
//! - Numbers are little-endian, and checksums are CRC-32 (IEEE).
//! - Decoders take any bytes: they return a [`FormatError`] and never panic.
//! - Nothing here does I/O.

mod address;
mod codec;
mod device_table;
mod journal_frame;
mod layers;
mod map_page;
mod packing;
mod parcel;
mod record;
mod reservations;
mod root;
mod segment_table;
mod shard_header;
mod summary;
mod superblock;

pub use address::{
    BlockAddress, BlockMeta, BlockNumber, BlockRange, PageRef, SegmentKey, SegmentNumber, Sequence, StoredBlock,
};
pub use codec::FormatError;
pub use device_table::{
    Content, ENTRIES_PER_PAGE, EntryBody, JournalEntry, MAX_ENTRY_UNITS, ShardEntry, Standing, TableEntry, TablePage,
};
pub use journal_frame::{Batch, FRAME_HEADER_BYTES, FrameHeader, MAX_BATCH_BYTES, frame_bytes};
pub use layers::{Image, Layer, LayerId, Layers, Run, RunId, Stack};
pub use map_page::{IndexEntry, LeafBuilder, MAX_INDEX_ENTRIES, MapEntry, MapPage, Mapping};
pub use packing::{Footprint, PACKED_BYTES, cut_out, is_packed_page, lay_out};
pub use parcel::{Change, Parcel};
pub use record::Record;
pub use root::{Discard, Root, root_for_shard, root_in_shard};
pub use segment_table::{References, SegmentEntry, SegmentUse, SummaryRef, TableChunk, TableRoot};
pub use shard_header::{SHARD_HEADER_BYTES, ShardHeader, max_shard_rows, shard_units};
pub use summary::{SUMMARY_RECORDS_PER_PAGE, SummaryRecord, decode_summary_page, encode_summary};
pub use superblock::{FORMAT_VERSION, Label, MIN_DEVICE_BYTES, SUPERBLOCK_OFFSETS, Superblock, SuperblockError};

/// The size of a superblock, a table page, a map page and a summary page.
pub const PAGE_BYTES: usize = 4096;

/// Devices are allocated in units of this size.
pub const UNIT_BYTES: u32 = 256 << 10;

#[cfg(test)]
mod tests;
