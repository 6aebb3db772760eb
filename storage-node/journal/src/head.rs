//! The head's side of one epoch's journal: it numbers records and gathers them into batches.
//!
//! `trimmed <= durable <= sent <= next`, and each only rises.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use bytes::Bytes;
use futures_util::future::join_all;
use varve_device::{DeviceError, JournalId, Request};
use varve_format::{Batch, MAX_BATCH_BYTES, Sequence};
use varve_io::{Signal, Time};
use varve_peer::{Call, CallError, Peers};
use varve_types::{DeviceId, Epoch, JournalSet};

use crate::recovery::STRAGGLER_PATIENCE;

/// One batch crosses the network while members write the other. More would only make batches smaller, and each
/// costs up to a sector of padding.
const BATCHES_IN_FLIGHT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    #[error("epoch {0} has taken over")]
    Fenced(Epoch),
    #[error("too many members have lost the journal")]
    Lost,
    #[error("it was closed")]
    Closed,
}

struct Sent {
    end: Sequence,
    stored: bool,
}

#[derive(Default)]
struct Log {
    /// Numbered, and not yet in a batch.
    queue: VecDeque<Bytes>,
    in_flight: VecDeque<Sent>,
    /// The end and the size on disk of each batch that is not trimmed.
    batches: VecDeque<(Sequence, u64)>,
    backlog_bytes: u64,
}

pub(crate) struct Head {
    pub(crate) peers: Rc<Peers>,
    pub(crate) id: JournalId,
    pub(crate) write_quorum: usize,
    /// In the order in which batches are offered to them.
    pub(crate) members: RefCell<Vec<DeviceId>>,
    lost: RefCell<Vec<DeviceId>>,
    pub(crate) crowded: Cell<bool>,
    pub(crate) lease_until: Cell<Time>,
    pub(crate) renewing: Cell<bool>,
    /// Since when it has asked for a quorum without getting one.
    pub(crate) unanswered_since: Cell<Option<Time>>,
    pub(crate) stop: Cell<Option<Stop>>,
    next: Cell<Sequence>,
    durable: Cell<Sequence>,
    log: RefCell<Log>,
    sendable: Signal,
    pub(crate) progress: Signal,
}

impl Head {
    pub(crate) fn halt(&self, why: Stop) {
        self.stop.set(self.stop.get().or(Some(why)));
        self.sendable.notify();
        self.progress.notify();
    }

    /// Draws the consequences of a member's refusal.
    pub(crate) fn note_refusal(&self, member: DeviceId, error: &CallError) {
        match error {
            CallError::Device(DeviceError::Fenced(by)) => self.halt(Stop::Fenced(*by)),
            CallError::Device(DeviceError::Absent | DeviceError::JournalDamaged) => {
                let mut lost = self.lost.borrow_mut();
                if !lost.contains(&member) {
                    tracing::warn!(volume = %self.id.volume, %member, %error, "a member has lost its journal");
                    lost.push(member);
                }
                if self.members.borrow().len() - lost.len() < self.write_quorum {
                    self.halt(Stop::Lost);
                }
            }
            _ => {}
        }
    }

    pub(crate) fn call_all(&self, request: &Request) -> Vec<(DeviceId, Call)> {
        self.members
            .borrow()
            .iter()
            .map(|member| (*member, self.peers.call(*member, request.clone(), Vec::new())))
            .collect()
    }

    fn can_send(&self) -> bool {
        let log = self.log.borrow();
        !log.queue.is_empty() && log.in_flight.len() < BATCHES_IN_FLIGHT
    }

    async fn send_batches(self: Rc<Self>) {
        while self.stop.get().is_none() {
            self.sendable.wait_until(|| self.can_send() || self.stop.get().is_some()).await;
            self.peers.runtime().lull().await;
            while self.can_send() && self.stop.get().is_none() {
                let (head, batch) = (self.clone(), self.cut_batch());
                self.peers.runtime().spawn(async move {
                    if head.replicate(&batch).await {
                        head.note_stored(batch.end());
                    }
                });
            }
        }
    }

    fn cut_batch(&self) -> Batch {
        let mut log = self.log.borrow_mut();
        let mut batch = Batch { first: Sequence(self.next.get().0 - log.queue.len() as u64), records: Vec::new() };
        let mut record_bytes = 0;
        while let Some(record) = log.queue.pop_front_if(|next| record_bytes + next.len() <= Journal::MAX_RECORD_BYTES) {
            record_bytes += record.len();
            batch.records.push(record);
        }
        let frame_bytes = varve_format::frame_bytes(Batch::HEADER_BYTES + record_bytes);
        log.backlog_bytes += (frame_bytes - record_bytes) as u64;
        log.batches.push_back((batch.end(), frame_bytes as u64));
        log.in_flight.push_back(Sent { end: batch.end(), stored: false });
        batch
    }

    fn note_stored(&self, end: Sequence) {
        let mut log = self.log.borrow_mut();
        log.in_flight.iter_mut().for_each(|sent| sent.stored |= sent.end == end);
        while let Some(sent) = log.in_flight.pop_front_if(|sent| sent.stored) {
            self.durable.set(sent.end);
        }
        self.progress.notify();
        self.sendable.notify();
    }
}

/// Dropping it stops it.
pub struct Journal {
    pub(crate) head: Rc<Head>,
    limit_bytes: u64,
}

impl Journal {
    pub const MAX_RECORD_BYTES: usize = MAX_BATCH_BYTES - Batch::HEADER_BYTES;

    /// The journal exists, empty, on every member.
    pub(crate) fn start(peers: Rc<Peers>, id: JournalId, set: &JournalSet, first: Sequence, limit_bytes: u64) -> Self {
        let head = Rc::new(Head {
            peers,
            id,
            write_quorum: set.write_quorum.into(),
            members: RefCell::new(set.members.clone()),
            lost: RefCell::default(),
            crowded: Cell::new(false),
            lease_until: Cell::default(),
            renewing: Cell::new(false),
            unanswered_since: Cell::default(),
            stop: Cell::new(None),
            next: Cell::new(first),
            durable: Cell::new(first),
            log: RefCell::default(),
            sendable: Signal::default(),
            progress: Signal::default(),
        });
        head.peers.runtime().spawn(head.clone().send_batches());
        Self { head, limit_bytes }
    }

    pub fn epoch(&self) -> Epoch {
        self.head.id.epoch
    }

    /// Numbers an encoded record and sends it on its way. The caller holds back while [`Journal::is_full`].
    pub fn append(&self, record: Bytes) -> Sequence {
        assert!(record.len() <= Self::MAX_RECORD_BYTES);
        let mut log = self.head.log.borrow_mut();
        log.backlog_bytes += record.len() as u64;
        log.queue.push_back(record);
        self.head.sendable.notify();
        self.head.next.replace(self.next().next())
    }

    pub fn next(&self) -> Sequence {
        self.head.next.get()
    }

    /// Waits until all records before `end` are durable, and returns how far they are by then.
    pub async fn durable_before(&self, end: Sequence) -> Result<Sequence, Stop> {
        let Head { stop, durable, progress, .. } = &*self.head;
        progress.wait_for(|| stop.get().map(Err).or_else(|| (durable.get() >= end).then(|| Ok(durable.get())))).await
    }

    /// On a crowded device a journal must make do with its smallest size.
    fn limit_bytes(&self) -> u64 {
        if self.head.crowded.get() { 2 * MAX_BATCH_BYTES as u64 } else { self.limit_bytes }
    }

    /// What a successor would have to read and copy.
    pub fn backlog_bytes(&self) -> u64 {
        self.head.log.borrow().backlog_bytes
    }

    pub fn is_full(&self) -> bool {
        self.backlog_bytes() >= self.limit_bytes()
    }

    pub fn is_half_full(&self) -> bool {
        self.backlog_bytes() >= self.limit_bytes() / 2
    }

    /// Only for the replay point of a durable checkpoint. A member that misses this catches up with the next.
    pub fn trim(&self, below: Sequence) {
        assert!(below <= self.head.durable.get());
        let mut log = self.head.log.borrow_mut();
        while let Some((_, bytes)) = log.batches.pop_front_if(|(end, _)| *end <= below) {
            log.backlog_bytes -= bytes;
        }
        self.head.call_all(&Request::TrimJournal { id: self.head.id, below });
    }

    /// Frees the journal on the members that can be reached. Only after the volume's root is safe elsewhere.
    pub async fn release(&self) {
        self.tell_members(&Request::ReleaseJournals { id: self.head.id }).await;
    }

    /// Stops the journal, and tells the members so: a successor then need not wait for the lease to end.
    pub async fn resign(&self) {
        self.close();
        self.tell_members(&Request::ResignJournal { id: self.head.id }).await;
    }

    async fn tell_members(&self, request: &Request) {
        self.head.peers.gather(self.head.call_all(request), STRAGGLER_PATIENCE, |_, _| true).await;
    }

    /// Asks every member whether it still has the journal, which nothing else would show while it is idle.
    pub async fn audit(&self) {
        let calls = self.head.call_all(&Request::RenewLease { id: self.head.id });
        let note =
            async |(member, call): (_, Call)| call.await.inspect_err(|error| self.head.note_refusal(member, error));
        join_all(calls.into_iter().map(note)).await;
    }

    /// Whether a member has lost its copy, so that a new journal is due.
    pub fn has_lost_a_member(&self) -> bool {
        !self.head.lost.borrow().is_empty()
    }

    pub fn close(&self) {
        self.head.halt(Stop::Closed);
    }

    pub fn stop_reason(&self) -> Option<Stop> {
        self.head.stop.get()
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        self.close();
    }
}
