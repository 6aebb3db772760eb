//! What a volume writes to its journal.

use bytes::{Buf, BufMut, Bytes};
use varve_types::{Epoch, Plan, Reservations};

use crate::{
    BlockAddress, BlockMeta, BlockNumber, BlockRange, SegmentKey, StoredBlock,
    codec::{Decoded, MUST_UNDERSTAND, get_list, get_section, put_list, put_section, require, skip_unknown},
    reservations,
};

const WRITE: u16 = MUST_UNDERSTAND | 1;
const PLACED: u16 = MUST_UNDERSTAND | 2;
const ZERO: u16 = MUST_UNDERSTAND | 3;
const CHECKPOINT: u16 = MUST_UNDERSTAND | 4;
const RESERVATIONS: u16 = MUST_UNDERSTAND | 5;
const LABEL: u16 = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// Consecutive blocks, carried in the record as they will be stored. They are its last bytes.
    Write {
        start: BlockNumber,
        blocks: Vec<BlockMeta>,
        data: Bytes,
    },
    /// Consecutive blocks that are already durable, all in one segment.
    Placed {
        start: BlockNumber,
        blocks: Vec<StoredBlock>,
    },
    Zero(BlockRange),
    /// An encoded [`crate::Root`].
    Checkpoint(Bytes),
    /// Replaces the ones before.
    Reservations(Reservations),
    /// Replaces the one before. An epoch's first own record is one of these, which proves that it was activated.
    Label {
        epoch: Epoch,
        label: Bytes,
    },
}

impl Record {
    pub const MAX_BLOCKS: usize = 16_384;

    pub fn encode(&self) -> Bytes {
        let mut out = Vec::with_capacity(match self {
            Self::Write { blocks, data, .. } => 20 + blocks.len() * 8 + data.len(),
            _ => 64,
        });
        match self {
            Self::Write { start, blocks, data } => put_section(&mut out, WRITE, |out| {
                out.put_u64_le(start.0);
                put_list(out, blocks, BlockMeta::put);
                out.put_slice(data);
            }),
            Self::Placed { start, blocks } => put_section(&mut out, PLACED, |out| {
                blocks[0].address.segment.put(out);
                out.put_u64_le(start.0);
                put_list(out, blocks, |block, out| {
                    assert_eq!(block.address.segment, blocks[0].address.segment);
                    out.put_u32_le(block.address.offset);
                    block.meta.put(out);
                });
            }),
            Self::Reservations(all) => put_section(&mut out, RESERVATIONS, |out| reservations::put(all, out)),
            Self::Label { epoch, label } => put_section(&mut out, LABEL, |out| {
                out.put_u32_le(epoch.0);
                out.put_slice(label);
            }),
            Self::Zero(range) => put_section(&mut out, ZERO, |out| range.put(out)),
            Self::Checkpoint(root) => put_section(&mut out, CHECKPOINT, |out| out.put_slice(root)),
        }
        out.into()
    }

    /// `None` for a record of a later version that may be skipped.
    pub fn decode(mut bytes: Bytes) -> Decoded<Option<Self>> {
        let (kind, mut body) = get_section(&mut bytes)?;
        Ok(Some(match kind {
            WRITE => {
                let (start, blocks) = Self::get_blocks(&mut body, BlockMeta::get)?;
                require(body.len() == blocks.iter().map(|meta| meta.bytes()).sum(), "data length")?;
                Self::Write { start, blocks, data: body }
            }
            PLACED => {
                let segment = SegmentKey::get(&mut body)?;
                let (start, blocks) = Self::get_blocks(&mut body, |body| {
                    StoredBlock::checked(BlockAddress::checked(segment, body.try_get_u32_le()?)?, BlockMeta::get(body)?)
                })?;
                Self::Placed { start, blocks }
            }
            RESERVATIONS => Self::Reservations(reservations::get(&mut body)?),
            LABEL => {
                let epoch = Epoch(body.try_get_u32_le()?);
                require(body.len() <= Plan::MAX_LABEL_BYTES, "label")?;
                Self::Label { epoch, label: body }
            }
            ZERO => Self::Zero(BlockRange::get(&mut body)?),
            CHECKPOINT => Self::Checkpoint(body),
            other => return skip_unknown(other, "record type").map(|()| None),
        }))
    }

    fn get_blocks<T>(body: &mut Bytes, get: impl Fn(&mut Bytes) -> Decoded<T>) -> Decoded<(BlockNumber, Vec<T>)> {
        let (start, blocks) = (BlockNumber::get(body)?, get_list(body, get)?);
        require((1..=Self::MAX_BLOCKS).contains(&blocks.len()), "block count")?;
        BlockNumber::checked(start.0 + blocks.len() as u64)?;
        Ok((start, blocks))
    }
}
