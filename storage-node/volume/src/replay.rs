//! Rebuilding the memtable from a root and the journal. It reads the pinned summaries, and no map page or table.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use varve_format::{
    BlockMeta, BlockNumber, BlockRange, Discard, Record, SegmentKey, Sequence, StoredBlock, SummaryRecord,
};
use varve_journal::{History, Journal};
use varve_types::{MAX_VOLUME_BYTES, Reservations, VolumeSpec};

use crate::{
    Resources, StorageError,
    chores::Agenda,
    codec::Codec,
    head::{Head, Signals},
    ledger::Ledger,
    map::Map,
    segments::read_summary,
    stream::{Origin, QueuedBlock},
};

const CONCURRENT_SUMMARIES: usize = 16;

enum Change {
    Buffered(BlockNumber, Bytes),
    Stored(BlockNumber, StoredBlock),
    Zero(BlockRange),
}

#[derive(Default)]
struct Changes {
    changes: Vec<(Sequence, Change)>,
    discards: Vec<Discard>,
    /// The blocks that journal records place in each segment.
    placed: BTreeMap<SegmentKey, Vec<SummaryRecord>>,
    reservations: Reservations,
    label: Bytes,
}

impl Changes {
    fn add_discard(&mut self, discard: Discard) {
        self.changes.push((discard.sequence, Change::Zero(discard.range)));
        self.discards.push(discard);
    }

    fn add_record(&mut self, sequence: Sequence, record: Record) {
        match record {
            Record::Write { start, blocks, mut data } => {
                for (block, meta) in (start.0..).map(BlockNumber).zip(blocks) {
                    self.changes.push((sequence, Change::Buffered(block, data.split_to(meta.bytes()))));
                }
            }
            Record::Placed { start, blocks } => {
                for (block, stored) in (start.0..).map(BlockNumber).zip(blocks) {
                    self.changes.push((sequence, Change::Stored(block, stored)));
                    let records = self.placed.entry(stored.address.segment).or_default();
                    records.push(SummaryRecord::written(block, sequence, stored));
                }
            }
            Record::Reservations(reservations) => self.reservations = reservations,
            Record::Zero(range) => self.add_discard(Discard { sequence, range }),
            Record::Label { label, .. } => self.label = Bytes::copy_from_slice(&label),
            Record::Checkpoint(_) => {}
        }
    }
}

pub(crate) async fn replay(
    resources: &Rc<Resources>,
    spec: VolumeSpec,
    journal: Journal,
    History { root, records }: History,
) -> Result<Rc<Head>, StorageError> {
    let signals = Signals::default();
    let ledger = Ledger::new(&root, journal.epoch(), signals.chores.clone());
    let mut found =
        Changes { reservations: root.reservations.clone(), label: root.label.clone(), ..Changes::default() };
    root.discards.iter().for_each(|discard| found.add_discard(*discard));
    for (sequence, record) in (root.replay_from.0..).map(Sequence).zip(records) {
        Record::decode(record)?.into_iter().for_each(|record| found.add_record(sequence, record));
    }

    let summaries = stream::iter(&root.pinned).map(|pinned| read_summary(&resources.segments, spec.id, *pinned));
    let (mut summaries, mut keys) = (summaries.buffered(CONCURRENT_SUMMARIES), root.pinned.iter());
    while let (Some(records), Some((key, _))) = (summaries.try_next().await?, keys.next()) {
        ledger.restore_pin(*key, &records);
        found.placed.remove(key);
        // Moves get number 0, so they come first and every other change to their blocks wins.
        let number = |record: &SummaryRecord| if record.is_move { Sequence(0) } else { record.sequence };
        let recent = records.iter().filter(|record| record.is_move || record.sequence >= root.mapped_before);
        found.changes.extend(recent.map(|record| (number(record), Change::Stored(record.block, record.stored))));
    }

    // The sort is stable: where the journal and a summary both have a write, the summary's address comes last.
    found.changes.sort_by_key(|(sequence, _)| *sequence);
    let mut map = Map::new(&root, found.discards);
    for (sequence, change) in found.changes {
        match change {
            Change::Buffered(block, data) => map.active.write_buffered(block, sequence, data),
            Change::Stored(block, stored) if sequence.0 == 0 => map.active.move_unless_changed(block, stored),
            Change::Stored(block, stored) => map.active.write_stored(block, sequence, stored),
            Change::Zero(range) => map.active.zero(range),
        }
    }

    let buffered = map.active.buffered();
    let head = Rc::new(Head {
        resources: resources.clone(),
        id: spec.id,
        layout: spec.layout,
        min_copies: spec.min_copies,
        size_bytes: Cell::new(root.size_bytes.max(spec.size_bytes).min(MAX_VOLUME_BYTES)),
        applied: Cell::new(journal.next()),
        reservations: RefCell::new(Rc::new(found.reservations)),
        label: RefCell::new(found.label),
        has_labelled: Cell::new(false),
        importer: RefCell::default(),
        turns: Default::default(),
        codec: Codec::new(spec.encoding),
        journal,
        map: RefCell::new(map),
        ledger,
        stream: RefCell::default(),
        intake: RefCell::default(),
        unapplied: RefCell::default(),
        buffered_blocks: resources.buffered_blocks.share(),
        memtable_entries: resources.memtable_entries.share(),
        journal_bytes: resources.journal_bytes.share(),
        blocked_reads: Cell::new(0),
        setbacks: Cell::new(0),
        chores: Default::default(),
        agenda: Agenda::new(&root),
        counters: Default::default(),
        signals,
        closing: Cell::new(false),
        halted: Cell::new(false),
    });
    head.account_for_memtables();
    head.buffered_blocks.set(buffered.len() as u64);
    for (block, sequence, data) in buffered {
        let mut stream = head.stream.borrow_mut();
        stream.promised += 1;
        stream.enqueue(QueuedBlock { block, meta: BlockMeta::of(&data), data, origin: Origin::Journaled(sequence) });
    }
    found.placed.into_iter().for_each(|(key, records)| head.adopt(key, records));
    // The replayed records hold the whole journal in memory until they are in segments.
    head.drain();
    Ok(head)
}
