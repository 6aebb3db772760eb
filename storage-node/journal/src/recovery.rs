//! Fencing an epoch's journal, and piecing its history together from the members' copies.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::future::join_all;
use varve_device::{DeviceError, JournalId, Request, Response};
use varve_format::{Batch, Record, Root, Sequence};
use varve_io::Time;
use varve_peer::{CallError, Peers};
use varve_types::{DeviceId, Epoch, JournalSet};

use crate::TakeoverError;

/// The newest checkpoint, and the gap-free run of records from its replay point.
pub struct History {
    pub root: Root,
    /// Encoded. The first has the number `root.replay_from`.
    pub records: Vec<Bytes>,
}

impl History {
    /// For a volume that has no journal. Every journal holds a checkpoint, so one is made.
    pub(crate) fn starting_at(root: Root) -> Self {
        Self { records: vec![Record::Checkpoint(root.encode()).encode()], root }
    }
}

type Records = BTreeMap<Sequence, Bytes>;

struct MemberCopy {
    fenced_at: Time,
    trimmed: Sequence,
    /// Its records count even if it is damaged, but then it cannot vouch for what is missing.
    damaged: bool,
}

/// Also returns when the r-th fence was in place.
///
/// It reads every member that answers, not only r: rot in a member's last frame looks like a torn write, and
/// then the record's other copy is needed.
pub(crate) async fn recover(
    peers: &std::rc::Rc<Peers>,
    id: JournalId,
    set: &JournalSet,
    by: Epoch,
) -> Result<(History, Time), TakeoverError> {
    let records = std::cell::RefCell::new(Records::new());
    let read_member = async |member: DeviceId| -> Result<MemberCopy, CallError> {
        let call = |request| peers.call(member, request, Vec::new());
        let Response::Fenced { trimmed } = call(Request::FenceJournal { id, by }).await?.response else {
            return Err(CallError::unexpected());
        };
        let (mut copy, mut cursor) = (MemberCopy { fenced_at: peers.runtime().now(), trimmed, damaged: false }, None);
        loop {
            let mut reply = call(Request::ReadJournal { id, cursor }).await?;
            let Response::Batches { lengths, damaged, next } = reply.response else {
                return Err(CallError::unexpected());
            };
            for len in lengths {
                let bytes = reply.payload.split_to(reply.payload.len().min(len as usize));
                let batch = Batch::decode(bytes).map_err(|_| CallError::unexpected())?;
                for (sequence, record) in (batch.first.0..).zip(batch.records) {
                    // A copy, so that each record is held once and not in every member's reply.
                    records.borrow_mut().entry(Sequence(sequence)).or_insert_with(|| Bytes::copy_from_slice(&record));
                }
            }
            (copy.damaged, cursor) = (copy.damaged || damaged, next);
            if cursor.is_none() {
                return Ok(copy);
            }
        }
    };

    let (mut fence_times, mut trimmed, mut troubles) = (Vec::new(), Sequence::default(), Vec::new());
    for (member, copy) in set.members.iter().zip(join_all(set.members.iter().copied().map(read_member)).await) {
        match copy {
            Err(CallError::Device(DeviceError::Fenced(later))) => return Err(TakeoverError::Superseded(later)),
            Err(error) => troubles.push(format!("device {member}: {error}")),
            Ok(copy) if copy.damaged => troubles.push(format!("device {member}: {}", DeviceError::JournalDamaged)),
            Ok(copy) => {
                fence_times.push(copy.fenced_at);
                trimmed = trimmed.max(copy.trimmed);
            }
        }
    }
    fence_times.sort();
    let needed = set.recovery_quorum().max(1);
    let Some(&fenced_at) = fence_times.get(needed - 1) else {
        return Err(TakeoverError::NoQuorum { found: fence_times.len(), needed, troubles: troubles.join("; ") });
    };
    Ok((piece_together(&records.into_inner(), trimmed)?, fenced_at))
}

/// A checkpoint with a gap between it and its replay point was never acknowledged, so an older one still holds.
fn piece_together(records: &Records, trimmed: Sequence) -> Result<History, TakeoverError> {
    for (sequence, record) in records.iter().rev() {
        let Some(Record::Checkpoint(root)) = Record::decode(record.clone())? else { continue };
        let root = Root::decode(&root)?;
        let run = records.range(root.replay_from..).zip(root.replay_from.0..);
        let run: Vec<Bytes> =
            run.map_while(|((found, record), expected)| (found.0 == expected).then(|| record.clone())).collect();
        if (trimmed..=*sequence).contains(&root.replay_from) && root.replay_from.0 + run.len() as u64 > sequence.0 {
            return Ok(History { root, records: run });
        }
    }
    Err(TakeoverError::NoCheckpoint)
}

#[cfg(test)]
mod tests {
    use varve_format::{BlockNumber, BlockRange};
    use varve_types::VolumeId;

    use super::*;

    /// Each record is its number and, for a checkpoint, its replay point. Gives the run that is recovered.
    fn recovered(found: &[(u64, Option<u64>)], trimmed: u64) -> Option<std::ops::Range<u64>> {
        let encode = |replay_from: Option<u64>| match replay_from.map(Sequence) {
            Some(replay_from) => {
                Record::Checkpoint(Root { replay_from, ..Root::blank(VolumeId::from_bytes([1; 16]), 4096) }.encode())
            }
            None => Record::Zero(BlockRange { start: BlockNumber(0), end: BlockNumber(1) }),
        };
        let records = found.iter().map(|(number, record)| (Sequence(*number), encode(*record).encode())).collect();
        let History { root, records } = piece_together(&records, Sequence(trimmed)).ok()?;
        Some(root.replay_from.0..root.replay_from.0 + records.len() as u64)
    }

    #[test]
    fn replay_runs_from_the_newest_whole_checkpoint_to_the_first_gap() {
        assert_eq!(recovered(&[(1, Some(1)), (2, None), (3, None), (5, None)], 0), Some(1..4));
        assert_eq!(recovered(&[(1, Some(1)), (3, None), (4, Some(3)), (5, None)], 3), Some(3..6));
        assert_eq!(recovered(&[(1, Some(1)), (2, None), (4, Some(2))], 0), Some(1..3));
    }

    #[test]
    fn a_history_that_is_older_than_a_trim_is_refused() {
        assert_eq!(recovered(&[(1, Some(1)), (2, None), (9, None)], 8), None);
        assert_eq!(recovered(&[(2, None)], 0), None);
    }
}
