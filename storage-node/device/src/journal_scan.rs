//! Finding the frames in a piece of a journal, and telling a torn end from damage.
//!
//! A member writes one frame at a time. So a bad frame with a good one after it had been acknowledged, and the
//! journal is damaged. A bad frame at the very end is taken for a write that a power cut tore.

use bytes::Bytes;
use varve_format::{Batch, FRAME_HEADER_BYTES, FrameHeader, Sequence, frame_bytes};
use varve_io::SECTOR_BYTES;

#[derive(Default)]
pub(crate) struct PieceScan {
    pub(crate) batches: Vec<Bytes>,
    /// The index that the next frame must have.
    pub(crate) next_frame: u64,
    /// Where the last good frame ends.
    pub(crate) used_bytes: usize,
    /// Past every record in the piece.
    pub(crate) end: Sequence,
    pub(crate) damaged: bool,
    /// Where one more frame would be, a sector cannot be read.
    pub(crate) may_go_on: bool,
}

/// `unreadable` are the offsets of the sectors that zeros stand in for.
pub(crate) fn scan_piece(piece: &Bytes, unreadable: &[usize], nonce: u64, first_frame: u64) -> PieceScan {
    let mut scan = PieceScan { next_frame: first_frame, ..PieceScan::default() };
    let mut at = 0;
    while at < piece.len() {
        let Ok(header) = FrameHeader::decode(&piece[at..], nonce) else {
            at += SECTOR_BYTES;
            continue;
        };
        // A torn frame can have a lower index: its successor may have fitted into the piece before.
        scan.damaged |= header.index > scan.next_frame;
        let batch = piece.get(at + FRAME_HEADER_BYTES..at + FRAME_HEADER_BYTES + header.batch_bytes);
        let Some((batch, end)) = batch.and_then(|batch| Some((batch, Batch::verify(batch).ok()?))) else {
            at += SECTOR_BYTES;
            continue;
        };
        scan.damaged |= header.index != scan.next_frame;
        scan.batches.push(piece.slice_ref(batch));
        scan.next_frame = header.index.saturating_add(1);
        scan.end = scan.end.max(end);
        at += frame_bytes(header.batch_bytes);
        scan.used_bytes = at;
    }
    let next_bytes =
        FrameHeader::decode(&piece[scan.used_bytes..], nonce).map_or(1, |header| frame_bytes(header.batch_bytes));
    scan.may_go_on = unreadable.iter().any(|at| (scan.used_bytes..scan.used_bytes + next_bytes).contains(at));
    scan
}
