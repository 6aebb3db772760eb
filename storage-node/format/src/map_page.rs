//! The pages of a run: an immutable tree of map entries, sorted by block.
//!
//! A leaf stores each entry as its difference from the one before, so an entry takes 5 bytes after sequential
//! writes and about 10 after random ones. A page's checksum is in the reference to it.

use bytes::{Buf, BufMut};
use varve_types::{BLOCK_BYTES, Epoch, GroupId};

use crate::{
    BlockAddress, BlockMeta, BlockNumber, FormatError, PAGE_BYTES, PageRef, SegmentKey, SegmentNumber, StoredBlock,
    codec::{Decoded, get_list, get_varint, length, put_list, put_varint, require},
};

/// Index entries are 32 bytes.
pub const MAX_INDEX_ENTRIES: usize = 127;

const LEAF: u8 = 1;
const INDEX: u8 = 2;
/// The kind of page and the count of entries.
const HEADER_BYTES: usize = 5;
const MAX_LEAF_ENTRY_BYTES: usize = 40;

// The bits of a leaf entry's first byte. Each announces a varint, and these follow in the same order.
/// Absent blocks come before the entry: how many.
const GAP: u8 = 1;
/// The entry is a run of zeros: how many blocks. No other field follows.
const ZEROS: u8 = 2;
const EPOCH: u8 = 4;
const SEQUENCE: u8 = 8;
const GROUP: u8 = 16;
/// The block is whole, and not right after the one before: its offset, in pages.
const OFFSET: u8 = 32;
/// The block is packed, and not right after the one before: its offset, in bytes.
const BYTE_OFFSET: u8 = 64;
/// The block is compressed with LZ4: its stored length.
const PACKED: u8 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mapping {
    /// One block.
    Data(StoredBlock),
    Zeros {
        blocks: u64,
    },
}

/// Blocks without an entry are absent: an older run or layer says what they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapEntry {
    pub start: BlockNumber,
    pub mapping: Mapping,
}

const _: () = assert!(size_of::<MapEntry>() == 32, "the cache holds millions");

impl MapEntry {
    pub fn end(&self) -> BlockNumber {
        match self.mapping {
            Mapping::Data(_) => self.start + 1,
            Mapping::Zeros { blocks } => self.start + blocks,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexEntry {
    /// Where the first entry under `page` starts.
    pub start: BlockNumber,
    pub page: PageRef,
}

/// Never empty, and in ascending order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MapPage {
    Leaf(Vec<MapEntry>),
    Index(Vec<IndexEntry>),
}

/// What the next entry of a leaf is expected to be.
#[derive(Default)]
struct Prediction {
    start: BlockNumber,
    address: BlockAddress,
}

pub struct LeafBuilder {
    out: Vec<u8>,
    entries: usize,
    start: BlockNumber,
    next: Prediction,
}

impl LeafBuilder {
    pub fn new(first: MapEntry) -> Self {
        let mut out = Vec::with_capacity(PAGE_BYTES);
        out.put_slice(&[LEAF, 0, 0, 0, 0]);
        let mut builder = Self { out, entries: 0, start: first.start, next: Prediction::default() };
        builder.push(first);
        builder
    }

    pub fn start(&self) -> BlockNumber {
        self.start
    }

    pub fn is_full(&self) -> bool {
        self.out.len() + MAX_LEAF_ENTRY_BYTES > PAGE_BYTES
    }

    pub fn push(&mut self, entry: MapEntry) {
        assert!(!self.is_full() && entry.start >= self.next.start && entry.end() > entry.start);
        let flags_at = self.out.len();
        self.out.push(0);
        let mut put_if = |needed: bool, flag: u8, value: u64| {
            if needed {
                self.out[flags_at] |= flag;
                put_varint(&mut self.out, value);
            }
        };
        put_if(entry.start != self.next.start, GAP, entry.start.0 - self.next.start.0);
        match entry.mapping {
            Mapping::Zeros { blocks } => put_if(true, ZEROS, blocks),
            Mapping::Data(StoredBlock { address, meta }) => {
                let (new, old) = (address.segment, self.next.address.segment);
                assert!(StoredBlock::checked(address, meta).is_ok());
                put_if(new.number.epoch != old.number.epoch, EPOCH, new.number.epoch.0.into());
                put_if(new.number.sequence != old.number.sequence, SEQUENCE, new.number.sequence.into());
                put_if(new.group != old.group, GROUP, new.group.0.into());
                let (is_elsewhere, is_packed) = (address.offset != self.next.address.offset, meta.is_packed());
                put_if(is_elsewhere && !is_packed, OFFSET, (address.offset / BLOCK_BYTES).into());
                put_if(is_elsewhere && is_packed, BYTE_OFFSET, address.offset.into());
                put_if(is_packed, PACKED, meta.stored_len().into());
                self.out.put_u32_le(meta.crc);
                self.next.address = StoredBlock { address, meta }.end();
            }
        }
        self.next.start = entry.end();
        self.entries += 1;
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.out[1..HEADER_BYTES].copy_from_slice(&length(self.entries).to_le_bytes());
        self.out.resize(PAGE_BYTES, 0);
        self.out
    }
}

impl MapPage {
    pub fn encode_index(entries: &[IndexEntry]) -> Vec<u8> {
        assert!((1..=MAX_INDEX_ENTRIES).contains(&entries.len()));
        let mut out = vec![INDEX];
        put_list(&mut out, entries, |entry, out| {
            out.put_u64_le(entry.start.0);
            entry.page.put(out);
        });
        out.resize(PAGE_BYTES, 0);
        out
    }

    pub fn decode(mut input: &[u8]) -> Decoded<Self> {
        match input.try_get_u8()? {
            LEAF => {
                let count = input.try_get_u32_le()? as usize;
                require((1..PAGE_BYTES).contains(&count), "entry count")?;
                let (mut entries, mut next) = (Vec::with_capacity(count), Prediction::default());
                for _ in 0..count {
                    entries.push(next.get_entry(&mut input)?);
                }
                Ok(Self::Leaf(entries))
            }
            INDEX => {
                let entries = get_list(&mut input, |input| {
                    Ok(IndexEntry { start: BlockNumber::get(input)?, page: PageRef::get_page(input)? })
                })?;
                require(!entries.is_empty() && entries.is_sorted_by(|a, b| a.start < b.start), "index order")?;
                Ok(Self::Index(entries))
            }
            other => Err(FormatError::Unsupported { what: "map page kind", value: other.into() }),
        }
    }
}

impl Prediction {
    fn get_entry(&mut self, input: &mut &[u8]) -> Decoded<MapEntry> {
        let flags = input.try_get_u8()?;
        let gap: u64 = if flags & GAP == 0 { 0 } else { get_varint(input)? };
        let start = BlockNumber::checked(self.start.0 + gap)?;
        let mapping = if flags & ZEROS == 0 {
            let mut get_or = |flag: u8, same: u32| if flags & flag == 0 { Ok(same) } else { get_varint(input) };
            let old = self.address.segment;
            let epoch = Epoch(get_or(EPOCH, old.number.epoch.0)?);
            let number = SegmentNumber { epoch, sequence: get_or(SEQUENCE, old.number.sequence)? };
            let segment = SegmentKey { number, group: GroupId(get_or(GROUP, old.group.0)?) };
            let offset = match flags & OFFSET {
                0 => get_or(BYTE_OFFSET, self.address.offset)?,
                _ => get_or(OFFSET, 0)?.saturating_mul(BLOCK_BYTES),
            };
            let meta = match (flags & PACKED != 0).then(|| get_varint(input)).transpose()? {
                Some(len) => BlockMeta::packed(input.try_get_u32_le()?, len)?,
                None => BlockMeta::whole(input.try_get_u32_le()?),
            };
            let stored = StoredBlock::checked(BlockAddress::checked(segment, offset)?, meta)?;
            self.address = stored.end();
            Mapping::Data(stored)
        } else {
            Mapping::Zeros { blocks: get_varint(input)? }
        };
        let entry = MapEntry { start, mapping };
        require(entry.end() > start, "run of zeros")?;
        self.start = BlockNumber::checked(entry.end().0)?;
        Ok(entry)
    }
}
