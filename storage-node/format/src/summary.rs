//! A segment's list of the blocks in it. Replay rebuilds recent changes from it, and the cleaner asks the map
//! which of them still live.

use bytes::BufMut;

use crate::{
    BlockAddress, BlockMeta, BlockNumber, SegmentKey, Sequence, StoredBlock,
    codec::{Decoded, get_list, open_page, put_list, seal_page},
};

/// Records are 28 bytes.
pub const SUMMARY_RECORDS_PER_PAGE: u32 = 146;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SummaryRecord {
    pub block: BlockNumber,
    /// Of the journal record that wrote it; 0 for a block that the cleaner moved here.
    pub sequence: Sequence,
    pub stored: StoredBlock,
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
            out.put_u64_le(record.sequence.0);
            out.put_u32_le(record.stored.address.offset);
            record.stored.meta.put(out);
        });
        seal_page(out, &seed(segment, page))
    };
    records.chunks(SUMMARY_RECORDS_PER_PAGE as usize).zip(0..).map(encode_page).collect()
}

pub fn decode_summary_page(segment: SegmentKey, page: u32, bytes: &[u8]) -> Decoded<Vec<SummaryRecord>> {
    get_list(&mut open_page(bytes, &seed(segment, page))?, |input| {
        let (block, sequence) = (BlockNumber::get(input)?, Sequence::get(input)?);
        let address = BlockAddress::checked(segment, bytes::Buf::try_get_u32_le(input)?)?;
        Ok(SummaryRecord { block, sequence, stored: StoredBlock { address, meta: BlockMeta::get(input)? } })
    })
}
