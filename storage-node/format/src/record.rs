//! What a volume writes to its journal.

use bytes::{BufMut, Bytes};
use varve_types::BLOCK_BYTES;

use crate::{
    BlockAddress, BlockMeta, BlockNumber, BlockRange,
    codec::{Decoded, MUST_UNDERSTAND, get_list, get_section, put_list, put_section, require, skip_unknown},
};

const WRITE: u16 = MUST_UNDERSTAND | 1;
const PLACED: u16 = MUST_UNDERSTAND | 2;
const ZERO: u16 = MUST_UNDERSTAND | 3;
const CHECKPOINT: u16 = MUST_UNDERSTAND | 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// Consecutive blocks, carried in the record. They are its last bytes.
    Write {
        start: BlockNumber,
        blocks: Vec<BlockMeta>,
        data: Bytes,
    },
    /// Consecutive blocks that are already durable, one after another, in a segment.
    Placed {
        start: BlockNumber,
        blocks: Vec<BlockMeta>,
        address: BlockAddress,
    },
    Zero(BlockRange),
    /// An encoded [`crate::Root`].
    Checkpoint(Bytes),
}

impl Record {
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
            Self::Placed { start, blocks, address } => put_section(&mut out, PLACED, |out| {
                out.put_u64_le(start.0);
                put_list(out, blocks, BlockMeta::put);
                address.put(out);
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
                let (start, blocks) = Self::get_blocks(&mut body)?;
                require(body.len() == blocks.len() * BLOCK_BYTES as usize, "data length")?;
                Self::Write { start, blocks, data: body }
            }
            PLACED => {
                let (start, blocks) = Self::get_blocks(&mut body)?;
                Self::Placed { start, blocks, address: BlockAddress::get(&mut body)? }
            }
            ZERO => Self::Zero(BlockRange::get(&mut body)?),
            CHECKPOINT => Self::Checkpoint(body),
            other => return skip_unknown(other, "record type").map(|()| None),
        }))
    }

    fn get_blocks(body: &mut Bytes) -> Decoded<(BlockNumber, Vec<BlockMeta>)> {
        let (start, blocks) = (BlockNumber::get(body)?, get_list(body, BlockMeta::get)?);
        require((1..=16384).contains(&blocks.len()), "block count")?;
        BlockNumber::checked(start.0 + blocks.len() as u64)?;
        Ok((start, blocks))
    }
}
