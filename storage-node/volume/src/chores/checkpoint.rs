//! Checkpoints, which alone let the journal be trimmed and segments be deleted, and the table's snapshots.

use std::cell::Cell;

use bytes::Bytes;
use varve_format::{Content, Record, Root, SegmentEntry, SegmentKey, SegmentNumber, TableChunk};
use varve_journal::Stop;
use varve_segment::Reader;

use crate::{StorageError, head::Head, ledger::Claim};

/// If no snapshot can be written, as on a full cluster, a root can still carry this many entries.
const MAX_INLINE_SEGMENTS: usize = 1500;
/// A journal of this size is copied in about a millisecond.
const SLIM_BYTES: u64 = 256 << 10;
const LOAD_PAGES: u32 = 256;

impl Head {
    /// The volume as it is at this instant.
    pub(crate) fn root(&self) -> Root {
        let (replay_from, map, (table, pinned)) = (self.replay_point(), self.map.borrow(), self.ledger.describe());
        Root {
            volume: self.id,
            size_bytes: self.size_bytes.get(),
            sector: self.codec.sector,
            reservations: self.reservations.borrow().as_ref().clone(),
            label: self.label.borrow().clone(),
            layers: map.tree.layers().clone(),
            table,
            mapped_before: map.mapped_before,
            replay_from,
            pinned,
            discards: map.discards.iter().filter(|discard| discard.sequence < replay_from).copied().collect(),
        }
    }

    /// Also asks the stream to drain when the journal needs it, once for each trim.
    pub(super) fn wants_checkpoint(&self) -> bool {
        let (revision, record, replay_from) = self.chores.checkpointed.get();
        if self.journal_wants_trim() {
            let requested = self.stream.borrow().drain_before();
            if requested <= replay_from && requested < self.applied.get() {
                self.drain();
            }
            if self.replay_point() > replay_from && self.replay_point() >= self.stream.borrow().drain_before() {
                return true;
            }
        }
        revision != self.ledger.revision()
            || self.chores.is_idle() && self.replay_point() > record.next()
            || self.wants_wider_table()
    }

    /// Where room is short it waits for the volume to rest, since a failure holds up the checkpoints that free some.
    fn wants_wider_table(&self) -> bool {
        !self.closing.get() && (self.chores.is_idle() || !self.chores.short_of_room.get()) && self.makeshift().table
    }

    /// Asks for the journal to be cut down to what comes from now on, and waits until it has been.
    pub(crate) async fn slim(&self) {
        struct Slimming<'a>(&'a Cell<bool>);
        impl Drop for Slimming<'_> {
            fn drop(&mut self) {
                self.0.set(false);
            }
        }
        let (goal, _slimming) = (self.applied.get(), Slimming(&self.chores.slimming));
        self.chores.slimming.set(true);
        self.signals.chores.notify();
        let is_slim = || self.journal.backlog_bytes() <= SLIM_BYTES || self.chores.checkpointed.get().2 >= goal;
        self.signals.chores.wait_until(|| is_slim() || self.halted.get()).await;
    }

    pub(super) async fn checkpoint(&self) -> Result<(), StorageError> {
        let changed = || self.ledger.totals().changed_segments;
        let (widening, mut outcome) = (self.wants_wider_table(), Ok(()));
        if widening || changed() > self.resources.tuning.inline_segments {
            outcome = self.snapshot_table().await;
            if changed() > MAX_INLINE_SEGMENTS {
                return outcome;
            }
        }
        let (root, revision, dying) = (self.root(), self.ledger.revision(), self.ledger.dying_count());
        let facts = self.facts();
        let record = self.journal.append(Record::Checkpoint(root.encode()).encode());
        self.journal.durable_before(record.next()).await?;
        self.journal.trim(root.replay_from);
        self.ledger.note_checkpoint(root.table.floor, dying);
        self.journal_bytes.set(self.journal.backlog_bytes());
        self.chores.checkpointed.set((revision, record, root.replay_from));
        self.agenda.note_durable(facts);
        if widening { outcome } else { Ok(()) }
    }

    async fn snapshot_table(&self) -> Result<(), StorageError> {
        let id = self.ledger.take_number().ok_or(Stop::Closed)?;
        let (entries, changed) = self.ledger.begin_snapshot(id);
        match self.write_table(id, &entries).await {
            Ok(chunks) => self.ledger.finish_snapshot(id, chunks),
            Err(error) => {
                self.ledger.abort_snapshot(changed);
                return Err(error);
            }
        }
        Ok(())
    }

    async fn write_table(
        &self,
        id: SegmentNumber,
        entries: &[(SegmentKey, SegmentEntry)],
    ) -> Result<Vec<(TableChunk, Claim)>, StorageError> {
        let mut pages = entries.chunks(TableChunk::ENTRIES_PER_PAGE).zip(0..).peekable();
        let mut chunks = Vec::new();
        while pages.peek().is_some() {
            let encode = |(entries, page)| TableChunk::encode_page(id, page, entries).into();
            let chunk: Vec<Bytes> = pages.by_ref().take(self.whole_segment_pages()).map(encode).collect();
            let written = self.write_segment(Content::SegmentTable, chunk.len(), |_| chunk.clone()).await?;
            let pages = chunk.len().try_into().expect("a segment has at most 16,384 pages");
            chunks.push((TableChunk { address: written.start(), pages }, written.claim));
        }
        Ok(chunks)
    }

    /// It may be repeated after a failure.
    pub(super) async fn load_table(&self) -> Result<(), StorageError> {
        let (id, chunks) = self.ledger.snapshot();
        let mut pages_before = 0;
        for chunk in chunks {
            for first in (0..chunk.pages.into()).step_by(LOAD_PAGES as usize) {
                let numbers: Vec<u32> = (first..(first + LOAD_PAGES).min(chunk.pages.into())).collect();
                let decode = |nth: usize, page: &[u8]| TableChunk::decode_page(id, pages_before + numbers[nth], page);
                let check = |nth, page: &[u8]| decode(nth, page).is_ok();
                let pages = self
                    .resources
                    .segments
                    .read(Reader::Chore, self.id, chunk.address.skip(first), numbers.len(), &check)
                    .await?;
                for (nth, page) in pages.iter().enumerate() {
                    self.ledger.load(decode(nth, page)?);
                }
            }
            pages_before += u32::from(chunk.pages);
        }
        Ok(())
    }
}
