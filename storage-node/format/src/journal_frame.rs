//! How journal records travel and rest: the head makes batches, and each member puts a frame around one.

use bytes::{Buf, BufMut, Bytes};

use crate::{
    FormatError, Sequence, UNIT_BYTES,
    codec::{Decoded, SECTION_HEADER_BYTES, checksum, get_section, length, require},
};

pub const FRAME_HEADER_BYTES: usize = 24;
/// With its header, a batch fits the smallest piece of a journal.
pub const MAX_BATCH_BYTES: usize = UNIT_BYTES as usize - FRAME_HEADER_BYTES;

/// What a batch takes in a journal. A frame shares no sector with the next.
pub fn frame_bytes(batch_bytes: usize) -> usize {
    (FRAME_HEADER_BYTES + batch_bytes).next_multiple_of(crate::PAGE_BYTES)
}

const MAGIC: [u8; 4] = *b"VJF1";

/// Records with consecutive sequence numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub first: Sequence,
    /// Each as [`crate::Record::encode`] made it.
    pub records: Vec<Bytes>,
}

impl Batch {
    pub const HEADER_BYTES: usize = 16;

    /// The sequence number after the last record's.
    pub fn end(&self) -> Sequence {
        Sequence(self.first.0 + self.records.len() as u64)
    }

    /// The header, then the records, which are shared and not copied.
    pub fn encode(&self) -> Vec<Bytes> {
        let mut header = Vec::with_capacity(Self::HEADER_BYTES);
        header.put_u64_le(self.first.0);
        header.put_u32_le(length(self.records.len()));
        let crc = checksum([&header[..]].into_iter().chain(self.records.iter().map(|record| &record[..])));
        header.put_u32_le(crc);
        [header.into()].into_iter().chain(self.records.iter().cloned()).collect()
    }

    /// Checks an encoded batch without taking it apart, and returns its [`Batch::end`].
    pub fn verify(bytes: &[u8]) -> Decoded<Sequence> {
        let mut input = bytes;
        let (first, count, crc) = (Sequence::get(&mut input)?, input.try_get_u32_le()?, input.try_get_u32_le()?);
        if checksum([&bytes[..Self::HEADER_BYTES - 4], input]) != crc {
            return Err(FormatError::Checksum);
        }
        Ok(Sequence(first.0 + u64::from(count)))
    }

    pub fn decode(mut bytes: Bytes) -> Decoded<Self> {
        let end = Self::verify(&bytes)?;
        let first = Sequence::get(&mut bytes.split_to(Self::HEADER_BYTES))?;
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let (_, body) = get_section(&mut bytes.clone())?;
            records.push(bytes.split_to(SECTION_HEADER_BYTES + body.len()));
        }
        let batch = Self { first, records };
        require(batch.end() == end, "record count").map(|()| batch)
    }
}

/// Starts on a sector boundary, and is followed by one batch and then zeros up to the next.
///
/// Its checksum is seeded with the piece's nonce, which no client knows, so client data cannot pose as a frame.
/// It takes in the batch's header, whose own checksum covers the records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader {
    /// Counts this member's frames without a gap, across pieces.
    pub index: u64,
    pub batch_bytes: usize,
}

impl FrameHeader {
    fn checksum(frame: &[u8], nonce: u64) -> Decoded<u32> {
        let covered = frame.get(8..FRAME_HEADER_BYTES + Batch::HEADER_BYTES).ok_or(FormatError::Truncated)?;
        Ok(checksum([&nonce.to_le_bytes(), covered]))
    }

    /// Fills in the start of `frame`, which already holds the batch.
    pub fn write(&self, frame: &mut [u8], nonce: u64) {
        let mut fields = &mut frame[8..FRAME_HEADER_BYTES];
        fields.put_u64_le(self.index);
        fields.put_u32_le(length(self.batch_bytes));
        fields.put_u32_le(0);
        let crc = Self::checksum(frame, nonce).expect("a frame holds a batch");
        frame[..4].copy_from_slice(&MAGIC);
        frame[4..8].copy_from_slice(&crc.to_le_bytes());
    }

    pub fn decode(frame: &[u8], nonce: u64) -> Decoded<Self> {
        let mut input = frame.strip_prefix(&MAGIC).ok_or(FormatError::Invalid("magic"))?;
        if input.try_get_u32_le()? != Self::checksum(frame, nonce)? {
            return Err(FormatError::Checksum);
        }
        let this = Self { index: input.try_get_u64_le()?, batch_bytes: input.try_get_u32_le()? as usize };
        require(this.batch_bytes <= MAX_BATCH_BYTES, "batch length").map(|()| this)
    }
}
