//! A segment's list of the blocks in it. Replay rebuilds recent changes from it, and the cleaner asks the map
//! which of them still live.

use bytes::{Buf, BufMut};

use crate::{
    BlockAddress, BlockMeta, BlockNumber, SegmentKey, Sequence, StoredBlock,
    codec::{Decoded, get_list, open_page, put_list, seal_page},
};

/// Records are 28 bytes.
pub const SUMMARY_RECORDS_PER_PAGE: u32 = 146;

/// No sequence number has this bit.
const MOVE: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SummaryRecord {
    pub block: BlockNumber,
    /// Of the journal record that wrote it, wherever it has been moved since.
    pub sequence: Sequence,
    /// It was moved here while its layer was the top, so replay has to move it again.
    pub is_move: bool,
    pub stored: StoredBlock,
}

impl SummaryRecord {
    /// Of a block that a host wrote.
    pub fn written(block: BlockNumber, sequence: Sequence, stored: StoredBlock) -> Self {
        Self { block, sequence, is_move: false, stored }
    }
}

fn seed(segment: SegmentKey, page: u32) -> Vec<u8> {
    let mut seed = b"summary".to_vec();
    segment.put(&mut seed);
    seed.put_u32_le(page);
    seed
}

/// The pages that describe `segment`, wherever they are then stored.
pub fn encode_summary(segment: SegmentKey, records: &[SummaryRecord]) -> Vec<Vec<u8>> {
    let encode_page = |(records, page): (&[SummaryRecord], u32)| {
        let mut out = Vec::with_capacity(crate::PAGE_BYTES);
        put_list(&mut out, records, |record, out| {
            assert_eq!(record.stored.address.segment, segment);
            out.put_u64_le(record.block.0);
            out.put_u64_le(record.sequence.0 | if record.is_move { MOVE } else { 0 });
            out.put_u32_le(record.stored.address.offset);
            record.stored.meta.put(out);
        });
        seal_page(out, &seed(segment, page))
    };
    records.chunks(SUMMARY_RECORDS_PER_PAGE as usize).zip(0..).map(encode_page).collect()
}

pub fn decode_summary_page(segment: SegmentKey, page: u32, bytes: &[u8]) -> Decoded<Vec<SummaryRecord>> {
    get_list(&mut open_page(bytes, &seed(segment, page))?, |input| {
        let (block, number) = (BlockNumber::get(input)?, input.try_get_u64_le()?);
        let (sequence, is_move) = (Sequence(number & !MOVE), number & MOVE != 0);
        let address = BlockAddress::checked(segment, input.try_get_u32_le()?)?;
        Ok(SummaryRecord { block, sequence, is_move, stored: StoredBlock::checked(address, BlockMeta::get(input)?)? })
    })
}
