//! The names of blocks, segments and journal records.

use std::{fmt, ops::Add};

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use varve_types::{BLOCK_BYTES, Epoch, GroupId, MAX_VOLUME_BYTES};

use crate::codec::{Decoded, require, require_known};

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

/// How a block is stored. The format also records a length and a codec; this version writes and reads only
/// whole, uncompressed blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockMeta {
    pub crc: u32,
}

impl BlockMeta {
    const CODEC_NONE: u16 = 0;
    const STORED_BYTES: u16 = 4096;

    pub fn of(block: &[u8]) -> Self {
        Self { crc: crc32fast::hash(block) }
    }

    pub(crate) fn put(&self, out: &mut Vec<u8>) {
        out.put_u32_le(self.crc);
        out.put_u16_le(Self::STORED_BYTES);
        out.put_u16_le(Self::CODEC_NONE);
    }

    pub(crate) fn get(input: &mut impl Buf) -> Decoded<Self> {
        let crc = input.try_get_u32_le()?;
        require_known(input.try_get_u16_le()?, Self::STORED_BYTES, "stored block length")?;
        require_known(input.try_get_u16_le()?, Self::CODEC_NONE, "codec")?;
        Ok(Self { crc })
    }
}

/// The checksum lives with the reference, which exposes lost and misdirected writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
        Ok(Self { address: BlockAddress::get(input)?, meta: BlockMeta::get(input)? })
    }
}
