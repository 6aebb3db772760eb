//! Fencing an epoch's journal, and piecing its history together from the members' copies.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use varve_device::{DeviceError, JournalId, Request, Response};
use varve_format::{Batch, Record, Root, Sequence};
use varve_io::Time;
use varve_peer::{CallError, Peers};
use varve_types::{DeviceId, Epoch, JournalSet};

use crate::{TakeoverError, lease::LEASE_WITH_DRIFT};

/// How long a member that is not needed for a quorum may be silent before it counts as down.
pub(crate) const STRAGGLER_PATIENCE: Duration = Duration::from_millis(250);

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

struct FencedMember {
    device: DeviceId,
    trimmed: Sequence,
    bytes: u64,
}

/// A journal that its head can no longer add to.
pub(crate) struct Fenced {
    id: JournalId,
    members: Vec<FencedMember>,
    needed: usize,
    troubles: Vec<String>,
    /// When no read of the old head can begin any more.
    pub(crate) lease_ends: Time,
}

fn no_quorum(found: usize, needed: usize, troubles: &[String]) -> TakeoverError {
    TakeoverError::NoQuorum { found, needed, troubles: troubles.join("; ") }
}

/// Fences every member that answers, not only r: rot in a member's last frame looks like a torn write, and then the
/// record's other copy is needed.
pub(crate) async fn fence(
    peers: &Rc<Peers>,
    id: JournalId,
    set: &JournalSet,
    by: Epoch,
) -> Result<Fenced, TakeoverError> {
    let needed = set.recovery_quorum().max(1);
    let calls =
        set.members.iter().map(|member| (*member, peers.call(*member, Request::FenceJournal { id, by }, Vec::new())));
    let quorum_at = Cell::new(None);
    let has_quorum = |successes, _| {
        quorum_at.set((successes >= needed).then(|| peers.runtime().now()));
        successes >= needed
    };
    let answers = peers.gather(calls.collect(), STRAGGLER_PATIENCE, has_quorum).await;

    let (mut members, mut troubles, mut has_resigned) = (Vec::new(), Vec::new(), false);
    for (device, answer) in set.members.iter().copied().zip(answers) {
        match answer.map(|reply| reply.response) {
            Ok(Response::Fenced { trimmed, bytes, resigned }) => {
                members.push(FencedMember { device, trimmed, bytes });
                has_resigned |= resigned;
            }
            Err(CallError::Device(DeviceError::Fenced(later))) => return Err(TakeoverError::Superseded(later)),
            other => troubles.push(format!("device {device}: {}", other.err().unwrap_or_else(CallError::unexpected))),
        }
    }
    if members.len() < needed {
        return Err(no_quorum(members.len(), needed, &troubles));
    }
    let quorum_at = quorum_at.get().unwrap_or_else(|| peers.runtime().now());
    let lease_ends = if has_resigned { quorum_at } else { quorum_at + LEASE_WITH_DRIFT };
    Ok(Fenced { id, members, needed, troubles, lease_ends })
}

impl Fenced {
    /// About how much [`Fenced::read`] will hold in memory.
    pub(crate) fn bytes(&self) -> u64 {
        self.members.iter().map(|member| member.bytes).max().unwrap_or(0)
    }

    pub(crate) async fn read(mut self, peers: &Rc<Peers>) -> Result<History, TakeoverError> {
        let records = RefCell::new(Records::new());
        let reads =
            join_all(self.members.iter().map(|member| read_member(peers, self.id, member.device, &records))).await;
        let (mut whole, mut trimmed) = (0, Sequence::default());
        for (member, read) in self.members.iter().zip(reads) {
            match read {
                Ok(()) => (whole, trimmed) = (whole + 1, trimmed.max(member.trimmed)),
                Err(error) => self.troubles.push(format!("device {}: {error}", member.device)),
            }
        }
        if whole < self.needed {
            return Err(no_quorum(whole, self.needed, &self.troubles));
        }
        piece_together(&records.into_inner(), trimmed)
    }
}

/// The records of a damaged copy count too, but it cannot vouch for what is missing.
async fn read_member(
    peers: &Rc<Peers>,
    id: JournalId,
    member: DeviceId,
    records: &RefCell<Records>,
) -> Result<(), CallError> {
    let (mut cursor, mut is_damaged) = (None, false);
    loop {
        let mut reply = peers.call(member, Request::ReadJournal { id, cursor }, Vec::new()).await?;
        let Response::Batches { lengths, damaged, next } = reply.response else { return Err(CallError::unexpected()) };
        for len in lengths {
            let bytes = reply.payload.split_to(reply.payload.len().min(len as usize));
            let batch = Batch::decode(bytes).map_err(|_| CallError::unexpected())?;
            for (sequence, record) in (batch.first.0..).zip(batch.records) {
                // A copy, so that each record is held once and not in every member's reply.
                records.borrow_mut().entry(Sequence(sequence)).or_insert_with(|| Bytes::copy_from_slice(&record));
            }
        }
        (is_damaged, cursor) = (is_damaged || damaged, next);
        if cursor.is_none() {
            return if is_damaged { Err(DeviceError::JournalDamaged.into()) } else { Ok(()) };
        }
    }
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
