//! The names of blocks, segments and journal records.

use std::{fmt, num::NonZeroU16, ops::Add};

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use varve_types::{BLOCK_BYTES, Epoch, GroupId, MAX_VOLUME_BYTES};

use crate::{
    PACKED_BYTES, PAGE_BYTES,
    codec::{Decoded, require, require_known},
};

/// A journal record's place in a volume's history. It runs on from one epoch to the next, and starts at 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sequence(pub u64);

impl Sequence {
    pub const fn next(self) -> Self {
        Self(self.0 + 1)
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        let value = input.try_get_u64_le()?;
        require(value < 1 << 63, "sequence number").map(|()| Self(value))
    }
}

/// A 4 KiB block's place in a volume.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockNumber(pub u64);

impl BlockNumber {
    /// Past the last block of the largest volume.
    pub const END: Self = Self(MAX_VOLUME_BYTES / BLOCK_BYTES as u64);

    pub(crate) fn checked(value: u64) -> Decoded<Self> {
        require(value <= Self::END.0, "block number").map(|()| Self(value))
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        Self::checked(input.try_get_u64_le()?)
    }
}

impl Add<u64> for BlockNumber {
    type Output = Self;

    fn add(self, blocks: u64) -> Self {
        Self(self.0 + blocks)
    }
}

/// From `start` up to, and without, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockRange {
    pub start: BlockNumber,
    pub end: BlockNumber,
}

impl BlockRange {
    pub const fn blocks(self) -> u64 {
        self.end.0 - self.start.0
    }

    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        out.put_u64_le(self.start.0);
        out.put_u64_le(self.end.0);
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        let (start, end) = (BlockNumber::get(input)?, BlockNumber::get(input)?);
        require(start < end, "block range").map(|()| Self { start, end })
    }
}

/// Names a segment among those of its owner, in the order of creation. Never reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SegmentNumber {
    pub epoch: Epoch,
    pub sequence: u32,
}

impl SegmentNumber {
    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.epoch.0);
        out.put_u32_le(self.sequence);
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        Ok(Self { epoch: Epoch(input.try_get_u32_le()?), sequence: input.try_get_u32_le()? })
    }
}

impl fmt::Display for SegmentNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.epoch, self.sequence)
    }
}

/// With the owner's id and the cluster map, this is all that is needed to read a segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SegmentKey {
    pub number: SegmentNumber,
    pub group: GroupId,
}

impl SegmentKey {
    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        self.number.put(out);
        out.put_u32_le(self.group.0);
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        Ok(Self { number: SegmentNumber::get(input)?, group: GroupId(input.try_get_u32_le()?) })
    }
}

/// A place among the data bytes of a segment, which leave parity out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockAddress {
    pub segment: SegmentKey,
    pub offset: u32,
}

impl BlockAddress {
    /// No segment is longer, which keeps arithmetic on stored offsets in range.
    const MAX_OFFSET: u32 = 64 << 20;

    /// The address `blocks` whole blocks further on.
    pub const fn skip(self, blocks: u32) -> Self {
        Self { segment: self.segment, offset: self.offset + blocks * BLOCK_BYTES }
    }

    /// The number of its page in the segment.
    pub const fn page(self) -> u32 {
        self.offset / BLOCK_BYTES
    }

    pub(crate) fn checked(segment: SegmentKey, offset: u32) -> Decoded<Self> {
        require(offset <= Self::MAX_OFFSET, "segment offset").map(|()| Self { segment, offset })
    }

    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        self.segment.put(out);
        out.put_u32_le(self.offset);
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        Self::checked(SegmentKey::get(input)?, input.try_get_u32_le()?)
    }
}

/// How a block is stored: whole, or else compressed with LZ4 and packed. The checksum is of the stored bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockMeta {
    pub crc: u32,
    /// Never 0, which lets a map entry do without a tag.
    len: NonZeroU16,
}

impl BlockMeta {
    /// A block that shrinks less is stored whole. So no list of blocks takes more pages than it has blocks.
    pub const MAX_PACKED_BYTES: usize = PAGE_BYTES / 8 * 7;
    /// The least that XTS encrypts.
    pub const MIN_PACKED_BYTES: usize = 16;
    const CODEC_NONE: u16 = 0;
    const CODEC_LZ4: u16 = 1;

    pub const fn whole(crc: u32) -> Self {
        Self { crc, len: NonZeroU16::new(4096).expect("it is not 0") }
    }

    pub fn packed(crc: u32, len: u16) -> Decoded<Self> {
        require((Self::MIN_PACKED_BYTES..=Self::MAX_PACKED_BYTES).contains(&len.into()), "stored block length")?;
        Ok(Self { crc, len: NonZeroU16::new(len).expect("it is in range") })
    }

    /// # Panics
    /// If no block has that length.
    pub fn of(stored: &[u8]) -> Self {
        match (crc32fast::hash(stored), stored.len()) {
            (crc, PAGE_BYTES) => Self::whole(crc),
            (crc, len) => Self::packed(crc, len.try_into().unwrap_or(0)).expect("a stored block"),
        }
    }

    pub const fn bytes(self) -> usize {
        self.len.get() as usize
    }

    pub const fn is_packed(self) -> bool {
        self.bytes() < PAGE_BYTES
    }

    pub(crate) const fn stored_len(self) -> u16 {
        self.len.get()
    }

    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.crc);
        out.put_u16_le(self.len.get());
        out.put_u16_le(if self.is_packed() { Self::CODEC_LZ4 } else { Self::CODEC_NONE });
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        let (crc, len, codec) = (input.try_get_u32_le()?, input.try_get_u16_le()?, input.try_get_u16_le()?);
        if codec == Self::CODEC_LZ4 {
            return Self::packed(crc, len);
        }
        require_known(codec, Self::CODEC_NONE, "codec")?;
        require(usize::from(len) == PAGE_BYTES, "stored block length").map(|()| Self::whole(crc))
    }
}

/// The checksum lives with the reference, which exposes lost and misdirected writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredBlock {
    pub address: BlockAddress,
    pub meta: BlockMeta,
}

/// A map page is stored like a block.
pub type PageRef = StoredBlock;

impl StoredBlock {
    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        self.address.put(out);
        self.meta.put(out);
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        Self::checked(BlockAddress::get(input)?, BlockMeta::get(input)?)
    }

    /// Of a map page, which is never compressed.
    pub(crate) fn get_page(input: &mut impl Buf) -> Decoded<PageRef> {
        let page = Self::get(input)?;
        require(!page.meta.is_packed(), "page reference").map(|()| page)
    }

    pub(crate) fn checked(address: BlockAddress, meta: BlockMeta) -> Decoded<Self> {
        let within = address.offset as usize % PAGE_BYTES;
        require(if meta.is_packed() { within < PACKED_BYTES } else { within == 0 }, "block offset")?;
        Ok(Self { address, meta })
    }

    /// Where the next block of its kind would begin.
    pub fn end(&self) -> BlockAddress {
        let (within, len) = (self.address.offset as usize % PAGE_BYTES, self.meta.bytes());
        let passes_a_checksum = self.meta.is_packed() && within + len >= PACKED_BYTES;
        let step = u32::from(self.meta.stored_len()) + if passes_a_checksum { 4 } else { 0 };
        BlockAddress { offset: self.address.offset + step, ..self.address }
    }

    /// The numbers of its pages in the segment: one or two.
    pub fn pages(&self) -> std::ops::Range<u32> {
        self.address.page()..self.end().offset.div_ceil(BLOCK_BYTES)
    }
}
