//! A write's way to its acknowledgement: admitted, routed, numbered, durable, applied.
//!
//! Admission reserves its room in a segment, so that the journal can always drain. What fills whole rows, alone
//! or with the writes queued beside it, goes straight to the segment, and only its address is journaled.

use std::{cell::Cell, rc::Rc};

use bytes::Bytes;
use varve_format::{BlockMeta, BlockNumber, BlockRange, Discard, Footprint, PAGE_BYTES, Record, Sequence};
use varve_io::{BlockError, Issuer};
use varve_types::Reservations;

use crate::{
    head::Head,
    stream::{Origin, QueuedBlock},
};

/// A longer write is admitted in parts.
pub(crate) const MAX_ADMITTED_BYTES: usize = 1 << 20;
/// Keeps a record well within a batch.
const MAX_RECORD_BLOCKS: usize = 32;
/// What one volume may have on its way to segments: 16 MiB.
const MAX_BUFFERED_BLOCKS: u64 = 4096;

/// Completes when all its blocks have been applied, or dropped because its issuer is gone.
pub(crate) struct Command {
    pub(crate) issuer: Issuer,
    outstanding: Cell<u64>,
}

impl Command {
    fn new(issuer: &Issuer, outstanding: u64) -> Rc<Self> {
        Rc::new(Self { issuer: issuer.clone(), outstanding: Cell::new(outstanding) })
    }
}

pub(crate) struct Piece {
    command: Rc<Command>,
    start: BlockNumber,
    blocks: Vec<BlockMeta>,
    /// The blocks as they are stored, end to end.
    data: Bytes,
}

pub(crate) struct Numbered {
    sequence: Sequence,
    record: Record,
    command: Rc<Command>,
}

impl Head {
    pub(crate) fn check_serving(&self, issuer: &Issuer) -> Result<(), BlockError> {
        let lacks_key = self.codec.is_locked() && !issuer.is(&self.importer.borrow());
        match (self.closing.get() || self.agenda.is_barred() || lacks_key, issuer.is_revoked()) {
            (true, _) => Err(BlockError::NotServing),
            (_, true) => Err(BlockError::Revoked),
            _ => Ok(()),
        }
    }

    pub(crate) async fn write(
        &self,
        mut start: BlockNumber,
        mut data: Bytes,
        issuer: &Issuer,
    ) -> Result<(), BlockError> {
        let _active = self.activity();
        while !data.is_empty() {
            let part = data.split_to(data.len().min(MAX_ADMITTED_BYTES));
            let blocks = (part.len() / PAGE_BYTES) as u64;
            self.admit(blocks, issuer).await?;
            let (metas, stored) = self.codec.encode(start, part);
            self.take_in(start, metas, stored, issuer).await?;
            start = start + blocks;
        }
        Ok(())
    }

    /// For blocks that are encoded already, and no more than are admitted at once.
    pub(crate) async fn write_stored(
        &self,
        start: BlockNumber,
        blocks: Vec<BlockMeta>,
        data: Bytes,
        issuer: &Issuer,
    ) -> Result<(), BlockError> {
        let _active = self.activity();
        self.admit(blocks.len() as u64, issuer).await?;
        self.take_in(start, blocks, data, issuer).await
    }

    async fn take_in(
        &self,
        start: BlockNumber,
        blocks: Vec<BlockMeta>,
        data: Bytes,
        issuer: &Issuer,
    ) -> Result<(), BlockError> {
        let count = blocks.len() as u64;
        let command = Command::new(issuer, count);
        self.intake.borrow_mut().push(Piece { command: command.clone(), start, blocks, data });
        self.wake_pump();
        self.completion(&command).await?;
        self.counters.client_bytes.update(|bytes| bytes + count * PAGE_BYTES as u64);
        Ok(())
    }

    pub(crate) async fn zero(&self, range: BlockRange, issuer: &Issuer) -> Result<(), BlockError> {
        if range.blocks() == 0 {
            return Ok(());
        }
        let _active = self.activity();
        self.admit(0, issuer).await?;
        let command = Command::new(issuer, range.blocks());
        let sequence = self.number(Record::Zero(range), &command).expect("admission just checked the issuer");
        self.map.borrow_mut().discards.push(Discard { sequence, range });
        self.completion(&command).await
    }

    pub(crate) async fn keep(&self, reservations: Reservations, issuer: &Issuer) -> Result<(), BlockError> {
        let _active = self.activity();
        self.admit(0, issuer).await?;
        let command = Command::new(issuer, 1);
        self.number(Record::Reservations(reservations), &command).expect("admission just checked the issuer");
        self.completion(&command).await
    }

    /// A discard asks for no blocks, and so goes through on a full cluster.
    async fn admit(&self, blocks: u64, issuer: &Issuer) -> Result<(), BlockError> {
        let failures_before = self.stream.borrow().supply.failures;
        let check = || {
            if let Err(error) = self.check_serving(issuer) {
                return Some(Err(error));
            }
            if self.journal.is_full() || self.map_is_behind() {
                self.signals.chores.notify();
                return None;
            }
            if blocks == 0 {
                return Some(Ok(()));
            }
            let held = self.buffered_blocks.get();
            if self.buffers_are_full() {
                self.wake_pump();
                return None;
            }
            if self.reserve(blocks) {
                self.buffered_blocks.set(held + blocks);
                return Some(Ok(()));
            }
            self.has_run_out_of_room(failures_before).then_some(Err(BlockError::CapacityExceeded))
        };
        self.signals.admission.wait_for(check).await
    }

    /// A partial row never drains by itself, so it must not hold back the write that would fill it.
    pub(crate) fn buffers_are_full(&self) -> bool {
        let held = self.buffered_blocks.get();
        (held >= MAX_BUFFERED_BLOCKS || self.buffered_blocks.is_over(100)) && held >= self.row_pages() as u64
    }

    async fn completion(&self, command: &Command) -> Result<(), BlockError> {
        let outcome = || match command.outstanding.get() {
            0 => Some(Ok(())),
            _ => self.check_serving(&command.issuer).err().map(Err),
        };
        self.signals.acknowledged.wait_for(outcome).await
    }

    /// The one place where a command takes its place in the volume's history. `None` if its issuer is gone.
    pub(crate) fn number(&self, mut record: Record, command: &Rc<Command>) -> Option<Sequence> {
        if command.issuer.is_revoked() {
            return None;
        }
        let encoded = record.encode();
        if let Record::Write { data, .. } = &mut record {
            // The record's own copy, so that the connection's receive buffer is free again.
            *data = encoded.slice(encoded.len() - data.len()..);
        }
        let sequence = self.journal.append(encoded);
        self.unapplied.borrow_mut().push_back(Numbered { sequence, record, command: command.clone() });
        Some(sequence)
    }

    /// Routes writes and sends rows, once for each batch that the reactor gathers.
    pub(crate) async fn pump(self: Rc<Self>) {
        loop {
            self.signals.pump.wait_until(|| self.stream.borrow().wants_pump).await;
            self.runtime().lull().await;
            self.stream.borrow_mut().wants_pump = false;
            self.route(self.intake.take());
            self.send_rows();
        }
    }

    fn route(&self, pieces: Vec<Piece>) {
        let (all, row) = (pieces.iter().flat_map(|piece| piece.blocks.iter().copied()), self.row_pages());
        let mut direct = Footprint::count_within(all.clone(), Footprint::of(all).full_pages() / row * row);
        for Piece { command, mut start, mut blocks, mut data } in pieces {
            for meta in blocks.drain(..direct.min(blocks.len())) {
                let (data, origin) = (data.split_to(meta.bytes()), Origin::Direct(command.clone()));
                self.stream.borrow_mut().enqueue(QueuedBlock { block: start, meta, data, origin });
                (start, direct) = (start + 1, direct - 1);
            }
            while !blocks.is_empty() {
                let rest = blocks.split_off(blocks.len().min(MAX_RECORD_BLOCKS));
                let (count, data) = (blocks.len() as u64, data.split_to(blocks.iter().map(|meta| meta.bytes()).sum()));
                if self.number(Record::Write { start, blocks, data }, &command).is_none() {
                    self.stream.borrow_mut().promised -= count;
                    self.release_buffered(count);
                }
                (start, blocks) = (start + count, rest);
            }
        }
    }

    pub(crate) fn release_buffered(&self, blocks: u64) {
        self.buffered_blocks.set(self.buffered_blocks.get() - blocks);
        self.signals.admission.notify();
    }

    /// Shows records to reads and acknowledges them, in order, as they become durable.
    pub(crate) async fn apply_durable(self: Rc<Self>) {
        while let Ok(durable) = self.journal.durable_before(self.applied.get().next()).await {
            self.agenda.until_released().await;
            self.journal_bytes.set(self.journal.backlog_bytes());
            let mut has_chores = self.journal_wants_trim() || self.chores.is_idle();
            while let Some(numbered) = self.pop_unapplied(durable) {
                has_chores |= matches!(numbered.record, Record::Zero(_));
                let blocks = self.apply(numbered.sequence, numbered.record);
                numbered.command.outstanding.update(|outstanding| outstanding - blocks);
            }
            self.applied.set(durable);
            self.account_for_memtables();
            self.signals.acknowledged.notify();
            if self.stream.borrow().has_journaled_blocks() {
                self.wake_pump();
            }
            if has_chores {
                self.signals.chores.notify();
            }
        }
        self.halt();
    }

    fn pop_unapplied(&self, durable: Sequence) -> Option<Numbered> {
        self.unapplied.borrow_mut().pop_front_if(|next| next.sequence < durable)
    }

    /// Returns how much of its command's work the record is.
    fn apply(&self, sequence: Sequence, record: Record) -> u64 {
        let memtable = &mut self.map.borrow_mut().active;
        match record {
            Record::Write { start, blocks, mut data } => {
                let mut stream = self.stream.borrow_mut();
                for (block, meta) in (start.0..).map(BlockNumber).zip(&blocks) {
                    let data = data.split_to(meta.bytes());
                    memtable.write_buffered(block, sequence, data.clone());
                    stream.enqueue(QueuedBlock { block, meta: *meta, data, origin: Origin::Journaled(sequence) });
                }
                blocks.len() as u64
            }
            Record::Placed { start, blocks } => {
                for (block, stored) in (start.0..).map(BlockNumber).zip(&blocks) {
                    memtable.write_stored(block, sequence, *stored);
                }
                blocks.len() as u64
            }
            Record::Reservations(reservations) => {
                self.reservations.replace(Rc::new(reservations));
                1
            }
            Record::Zero(range) => {
                memtable.zero(range);
                range.blocks()
            }
            Record::Checkpoint(_) | Record::Label { .. } => 0,
        }
    }
}
