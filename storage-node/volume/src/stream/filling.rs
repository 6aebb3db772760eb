//! One segment of the stream, from its first row until it is in the ledger.
//!
//! Appends count in the order in which they were sent, and none counts after one that failed. So the rows that
//! anything refers to are always a whole prefix of the segment.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
    time::Duration,
};

use varve_format::{
    Content, Record, References, SegmentEntry, SegmentKey, SegmentUse, Sequence, StoredBlock, SummaryRecord, lay_out,
};
use varve_io::{LocalFuture, Signal};
use varve_peer::CallError;
use varve_segment::{OpenSegment, pages_per_row};
use varve_types::VolumeId;

use super::{Origin, QueuedBlock};
use crate::{
    head::Head,
    ledger::Claim,
    segments::{MAX_SEGMENT_BLOCKS, Summary, shard_space},
};

const RETRY: Duration = Duration::from_millis(100);

struct Append {
    blocks: Vec<QueuedBlock>,
    places: Vec<StoredBlock>,
    durable: LocalFuture<'static, Result<(), CallError>>,
}

pub(crate) struct Filling {
    /// `None` once it takes no more blocks.
    open: RefCell<Option<OpenSegment>>,
    /// Where it waits for its summary.
    ended: RefCell<Option<OpenSegment>>,
    row_pages: usize,
    blocks: Cell<usize>,
    /// The blocks that it can still take if none of them shrinks. An append lowers it by at most its blocks in whole rows.
    room: Cell<usize>,
    appends: RefCell<VecDeque<Append>>,
    oldest: Cell<Option<Sequence>>,
    changed: Signal,
}

impl Filling {
    fn new(segment: Option<OpenSegment>) -> Rc<Self> {
        let row_pages = segment.as_ref().map_or(1, |segment| pages_per_row(segment.layout()) as usize);
        let (ended, blocks, room, appends, oldest, changed) = Default::default();
        let filling = Self { open: RefCell::new(segment), ended, row_pages, blocks, room, appends, oldest, changed };
        filling.measure_room();
        Rc::new(filling)
    }

    pub(super) fn start(head: &Rc<Head>, segment: OpenSegment, claim: Claim) -> Rc<Self> {
        let filling = Self::new(Some(segment));
        head.spawn(head.clone().fill(filling.clone(), claim));
        filling
    }

    /// Sets rows aside for the summary.
    fn measure_room(&self) {
        let free_rows = self.open.borrow().as_ref().map_or(0, |segment| segment.capacity_rows() - segment.rows());
        let (row, blocks) = (self.row_pages, self.blocks.get());
        let summary_rows = Summary::pages_for(blocks + free_rows as usize * row).div_ceil(row);
        self.room.set((free_rows as usize).saturating_sub(summary_rows).min((MAX_SEGMENT_BLOCKS - blocks) / row) * row);
    }

    pub(super) fn room(&self) -> usize {
        self.room.get()
    }

    pub(super) fn row_pages(&self) -> usize {
        self.row_pages
    }

    /// In pages.
    pub(super) fn append_limit(&self) -> usize {
        self.room().min(self.open.borrow().as_ref().map_or(0, |segment| segment.max_append_pages() as usize))
    }

    /// The first record that has a block in it.
    pub(super) fn oldest(&self) -> Option<Sequence> {
        self.oldest.get()
    }

    fn note(&self, sequence: Sequence) {
        self.oldest.update(|oldest| Some(oldest.map_or(sequence, |oldest| oldest.min(sequence))));
    }

    pub(super) fn append(&self, owner: VolumeId, blocks: Vec<QueuedBlock>) {
        blocks.iter().filter_map(QueuedBlock::sequence).for_each(|sequence| self.note(sequence));
        self.blocks.update(|count| count + blocks.len());
        {
            let mut open = self.open.borrow_mut();
            let segment = open.as_mut().expect("a segment with room is open");
            let (pages, places) = lay_out(owner, segment.end(), blocks.iter().map(|block| (block.meta, &block.data)));
            self.appends.borrow_mut().push_back(Append { blocks, places, durable: Box::pin(segment.append(&pages)) });
        }
        self.measure_room();
        if self.room() == 0 {
            self.end();
        }
        self.changed.notify();
    }

    pub(super) fn end(&self) {
        if let Some(segment) = self.open.take() {
            self.ended.replace(Some(segment));
            self.room.set(0);
            self.changed.notify();
        }
    }

    async fn next_append(&self) -> Option<Append> {
        let next = || self.appends.borrow_mut().pop_front().map(Some).or(self.open.borrow().is_none().then_some(None));
        self.changed.wait_for(next).await
    }
}

impl Head {
    async fn fill(self: Rc<Self>, filling: Rc<Filling>, mut claim: Claim) {
        let (mut records, mut intact) = (Vec::new(), true);
        while let Some(Append { blocks, places, durable }) = filling.next_append().await {
            if intact && let Err(error) = durable.await {
                tracing::debug!(volume = %self.id, segment = %claim.number(), %error, "a segment ends early");
                intact = false;
                self.note_setback(&error);
                filling.end();
            }
            if intact {
                self.commit(&filling, blocks, &places, &mut records);
            } else {
                let mut stream = self.stream.borrow_mut();
                stream.promised += blocks.len() as u64;
                blocks.into_iter().for_each(|block| stream.enqueue(block));
                drop(stream);
                self.wake_pump();
            }
            if !records.is_empty() {
                claim.keep();
            }
        }
        let segment = filling.ended.take().filter(|_| intact);
        self.retire(&filling, claim, records, segment).await;
    }

    /// The rows are durable, so their blocks now have addresses.
    fn commit(
        &self,
        filling: &Filling,
        blocks: Vec<QueuedBlock>,
        mut places: &[StoredBlock],
        records: &mut Vec<SummaryRecord>,
    ) {
        let of_one_record = |a: &QueuedBlock, b: &QueuedBlock| match (&a.origin, &b.origin) {
            (Origin::Direct(first), Origin::Direct(second)) => Rc::ptr_eq(first, second) && a.block + 1 == b.block,
            _ => false,
        };
        for run in blocks.chunk_by(of_one_record) {
            let places = places.split_off(..run.len()).expect("each block has a place");
            let sequence = match &run[0].origin {
                Origin::Journaled(sequence) => {
                    self.map.borrow_mut().note_stored(run[0].block, *sequence, places[0]);
                    Some(*sequence)
                }
                Origin::Direct(command) => {
                    self.number(Record::Placed { start: run[0].block, blocks: places.to_vec() }, command)
                }
            };
            for (QueuedBlock { block, .. }, stored) in run.iter().zip(places) {
                records.extend(sequence.map(|sequence| SummaryRecord::written(*block, sequence, *stored)));
            }
            sequence.inspect(|sequence| filling.note(*sequence));
        }
        self.release_buffered(blocks.len() as u64);
        if self.chores.is_idle() {
            self.wake_pump();
        }
    }

    /// Takes in a segment that was open when the last head stopped, and to which journal records refer.
    pub(crate) fn adopt(self: &Rc<Self>, key: SegmentKey, records: Vec<SummaryRecord>) {
        let (head, filling, claim) = (self.clone(), Filling::new(None), self.ledger.adopt(key));
        records.iter().for_each(|record| filling.note(record.sequence));
        self.stream.borrow_mut().segments.push(filling.clone());
        self.stream.borrow_mut().adopted += 1;
        self.spawn(async move {
            head.retire(&filling, claim, records, None).await;
            head.stream.borrow_mut().adopted -= 1;
        });
    }

    /// Stores the summary, seals the segment and hands it to the ledger. Until then the journal keeps its records.
    async fn retire(
        &self,
        filling: &Rc<Filling>,
        claim: Claim,
        records: Vec<SummaryRecord>,
        segment: Option<OpenSegment>,
    ) {
        if let Some(end) = records.iter().map(|record| record.stored.end()).max() {
            let (key, summary) = (end.segment, Summary::new(&records));
            let layout = loop {
                match self.resources.segments.layout_of(key.group) {
                    Some(layout) => break layout,
                    None => self.runtime().sleep(RETRY).await,
                }
            };
            let mut inside = None;
            if let Some(mut segment) = segment {
                let address = segment.end();
                inside = segment.append(&summary.pages(key)).await.is_ok().then(|| (segment.rows(), address));
            }
            // A segment that cannot be written to any more gets its summary in another.
            let (rows, address, holder) = loop {
                if let Some((rows, address)) = inside {
                    self.note_success();
                    break (rows, address, None);
                }
                match self.write_segment(Content::Summary, summary.page_count(), |_| summary.pages(key)).await {
                    Ok(holder) => break (end.offset.div_ceil(layout.row_bytes()), holder.start(), Some(holder)),
                    Err(_) => self.runtime().sleep(RETRY).await,
                }
            };
            self.seal(key, rows).await;
            if let Some(holder) = holder {
                holder.file(SegmentUse::Summary);
            }
            let (rows, data_units) = shard_space(layout, rows);
            let usage = SegmentUse::Blocks { references: References::default(), summary: summary.at(address) };
            claim.file_pinned(SegmentEntry { rows, data_units, usage }, &records);
        }
        self.stream.borrow_mut().segments.retain(|other| !Rc::ptr_eq(other, filling));
        self.signals.chores.notify();
    }
}
