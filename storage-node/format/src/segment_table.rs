//! The list of a volume's live segments: a snapshot in segments of its own, plus the changes since, in the root.

use bytes::{Buf, BufMut};

use crate::{
    BlockAddress, BlockMeta, FormatError, RunId, SegmentKey, SegmentNumber,
    codec::{Decoded, get_list, open_page, put_list, require, seal_page},
};

const BLOCKS: u8 = 1;
const MAP: u8 = 2;
const SUMMARY: u8 = 3;

/// Consecutive pages, at the end of the segment that they describe or, if that ended early, in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SummaryRef {
    pub address: BlockAddress,
    pub pages: u16,
}

/// Entries of runs that point into one segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct References {
    pub blocks: u16,
    /// What those blocks take there.
    pub bytes: u32,
}

impl References {
    pub fn count(&mut self, block: BlockMeta) {
        self.blocks += 1;
        self.bytes += u32::from(block.stored_len());
    }

    pub fn plus(self, more: Self) -> Self {
        Self { blocks: self.blocks + more.blocks, bytes: self.bytes + more.bytes }
    }

    pub fn minus(self, gone: Self) -> Option<Self> {
        Some(Self { blocks: self.blocks.checked_sub(gone.blocks)?, bytes: self.bytes.checked_sub(gone.bytes)? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentUse {
    /// `references` counts the entries of all runs that point here, also those that a newer one hides.
    Blocks { references: References, summary: SummaryRef },
    /// Lives as long as the run.
    Map(RunId),
    /// Holds another segment's summary, and lives as long as that.
    Summary,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentEntry {
    pub rows: u16,
    /// The units of its k data shards together.
    pub data_units: u16,
    pub usage: SegmentUse,
}

pub(crate) fn put_entry((key, entry): &(SegmentKey, SegmentEntry), out: &mut Vec<u8>) {
    key.put(out);
    out.put_u16_le(entry.rows);
    out.put_u16_le(entry.data_units);
    match entry.usage {
        SegmentUse::Blocks { references, summary } => {
            out.put_u8(BLOCKS);
            out.put_u16_le(references.blocks);
            out.put_u32_le(references.bytes);
            summary.address.put(out);
            out.put_u16_le(summary.pages);
        }
        SegmentUse::Map(run) => {
            out.put_u8(MAP);
            run.0.put(out);
        }
        SegmentUse::Summary => out.put_u8(SUMMARY),
    }
}

pub(crate) fn get_entry(input: &mut impl Buf) -> Decoded<(SegmentKey, SegmentEntry)> {
    let key = SegmentKey::get(input)?;
    let (rows, data_units) = (input.try_get_u16_le()?, input.try_get_u16_le()?);
    let usage = match input.try_get_u8()? {
        BLOCKS => {
            let references = References { blocks: input.try_get_u16_le()?, bytes: input.try_get_u32_le()? };
            let summary = SummaryRef { address: BlockAddress::get(input)?, pages: input.try_get_u16_le()? };
            require(summary.pages <= 128, "summary length")?;
            SegmentUse::Blocks { references, summary }
        }
        MAP => SegmentUse::Map(RunId(SegmentNumber::get(input)?)),
        SUMMARY => SegmentUse::Summary,
        other => return Err(FormatError::Unsupported { what: "segment use", value: other.into() }),
    };
    Ok((key, SegmentEntry { rows, data_units, usage }))
}

/// Consecutive pages of a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableChunk {
    pub address: BlockAddress,
    pub pages: u16,
}

impl TableChunk {
    /// Entries are at most 41 bytes.
    pub const ENTRIES_PER_PAGE: usize = 99;

    fn seed(snapshot: SegmentNumber, page: u32) -> Vec<u8> {
        let mut seed = b"segments".to_vec();
        snapshot.put(&mut seed);
        seed.put_u32_le(page);
        seed
    }

    /// `page` counts from the start of the snapshot.
    pub fn encode_page(snapshot: SegmentNumber, page: u32, entries: &[(SegmentKey, SegmentEntry)]) -> Vec<u8> {
        let mut out = Vec::with_capacity(crate::PAGE_BYTES);
        put_list(&mut out, entries, put_entry);
        seal_page(out, &Self::seed(snapshot, page))
    }

    pub fn decode_page(snapshot: SegmentNumber, page: u32, bytes: &[u8]) -> Decoded<Vec<(SegmentKey, SegmentEntry)>> {
        get_list(&mut open_page(bytes, &Self::seed(snapshot, page))?, get_entry)
    }
}

/// A segment is dead if its number is below `floor` and nothing here, the snapshot included, lists it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TableRoot {
    /// No higher than any segment that is still being written.
    pub floor: SegmentNumber,
    /// Tells this snapshot's pages from those of any other.
    pub snapshot_id: SegmentNumber,
    pub snapshot: Vec<TableChunk>,
    /// Added or altered since the snapshot.
    pub changed: Vec<(SegmentKey, SegmentEntry)>,
    /// In the snapshot, and dead since.
    pub removed: Vec<SegmentKey>,
}

impl TableRoot {
    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        self.floor.put(out);
        self.snapshot_id.put(out);
        put_list(out, &self.snapshot, |chunk, out| {
            chunk.address.put(out);
            out.put_u16_le(chunk.pages);
        });
        put_list(out, &self.changed, put_entry);
        put_list(out, &self.removed, SegmentKey::put);
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        Ok(Self {
            floor: SegmentNumber::get(input)?,
            snapshot_id: SegmentNumber::get(input)?,
            snapshot: get_list(input, |input| {
                Ok(TableChunk { address: BlockAddress::get(input)?, pages: input.try_get_u16_le()? })
            })?,
            changed: get_list(input, get_entry)?,
            removed: get_list(input, SegmentKey::get)?,
        })
    }
}
