//! Blocks on their way out of a volume or into one. Backups store parcels, and replication sends them.

use bytes::{Buf, BufMut, Bytes};

use crate::{
    BlockMeta, BlockNumber, BlockRange, FormatError,
    codec::{Decoded, get_list, put_list, require},
};

const BLOCK: u8 = 1;
const ZEROS: u8 = 2;
/// The most that an entry takes beside its data.
const ENTRY_BYTES: usize = 17;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// As it is stored, and so perhaps compressed or encrypted.
    Block(BlockNumber, BlockMeta, Bytes),
    Zeros(BlockRange),
}

impl Change {
    pub fn range(&self) -> BlockRange {
        match self {
            Self::Block(block, ..) => BlockRange { start: *block, end: *block + 1 },
            Self::Zeros(range) => *range,
        }
    }

    pub fn data_bytes(&self) -> usize {
        if let Self::Block(_, meta, _) = self { meta.bytes() } else { 0 }
    }
}

/// All that has changed within `range`, in ascending order and without overlaps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parcel {
    pub range: BlockRange,
    pub changes: Vec<Change>,
}

impl Parcel {
    pub const MAX_CHANGES: usize = 1024;
    pub const MAX_BYTES: usize = 20 + Self::MAX_CHANGES * (ENTRY_BYTES + crate::PAGE_BYTES);

    pub fn data_bytes(&self) -> u64 {
        self.changes.iter().map(|change| change.data_bytes() as u64).sum()
    }

    /// The parts, which are to be joined. The blocks are not copied.
    pub fn encode(&self) -> Vec<Bytes> {
        let mut head = Vec::with_capacity(20 + self.changes.len() * ENTRY_BYTES);
        self.range.put(&mut head);
        put_list(&mut head, &self.changes, |change, out| match change {
            Change::Block(block, meta, _) => {
                out.put_u8(BLOCK);
                out.put_u64_le(block.0);
                meta.put(out);
            }
            Change::Zeros(range) => {
                out.put_u8(ZEROS);
                range.put(out);
            }
        });
        let data = self.changes.iter().filter_map(|change| match change {
            Change::Block(.., data) => Some(data.clone()),
            Change::Zeros(_) => None,
        });
        [head.into()].into_iter().chain(data).collect()
    }

    /// Checks every block against its CRC.
    pub fn decode(mut bytes: Bytes) -> Decoded<Self> {
        let range = BlockRange::get(&mut bytes)?;
        let mut changes = get_list(&mut bytes, |input| match input.try_get_u8()? {
            BLOCK => Ok(Change::Block(BlockNumber::get(input)?, BlockMeta::get(input)?, Bytes::new())),
            ZEROS => Ok(Change::Zeros(BlockRange::get(input)?)),
            other => Err(FormatError::Unsupported { what: "kind of change", value: other.into() }),
        })?;
        require(changes.len() <= Self::MAX_CHANGES, "number of changes")?;
        require(changes.iter().map(Change::data_bytes).sum::<usize>() == bytes.len(), "length")?;
        let mut reached = range.start;
        for change in &mut changes {
            let BlockRange { start, end } = change.range();
            require(reached <= start && start < end && end <= range.end, "order of blocks")?;
            reached = end;
            if let Change::Block(_, meta, data) = change {
                *data = bytes.split_to(meta.bytes());
                if crc32fast::hash(data) != meta.crc {
                    return Err(FormatError::Checksum);
                }
            }
        }
        Ok(Self { range, changes })
    }
}
