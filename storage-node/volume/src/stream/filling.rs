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

use bytes::Bytes;
use varve_format::{
    BlockAddress, Content, Record, SUMMARY_RECORDS_PER_PAGE, SegmentEntry, SegmentKey, SegmentUse, Sequence,
    StoredBlock, SummaryRecord,
};
use varve_io::{LocalFuture, Signal};
use varve_peer::CallError;
use varve_segment::{OpenSegment, pages_per_row};

use super::{Origin, QueuedBlock};
use crate::{
    head::Head,
    ledger::Claim,
    segments::{Summary, shard_space},
};

const RETRY: Duration = Duration::from_millis(100);

struct Append {
    blocks: Vec<QueuedBlock>,
    address: BlockAddress,
    durable: LocalFuture<'static, Result<(), CallError>>,
}

pub(crate) struct Filling {
    /// `None` once it takes no more blocks.
    open: RefCell<Option<OpenSegment>>,
    /// Where it waits for its summary.
    ended: RefCell<Option<OpenSegment>>,
    row_blocks: usize,
    /// The blocks that it can still take. The rows for its summary are set aside.
    room: Cell<usize>,
    appends: RefCell<VecDeque<Append>>,
    oldest: Cell<Option<Sequence>>,
    changed: Signal,
}

impl Filling {
    fn new(segment: Option<OpenSegment>, row_blocks: usize, room: usize) -> Rc<Self> {
        let (ended, appends, oldest, changed) = Default::default();
        Rc::new(Self {
            open: RefCell::new(segment),
            ended,
            row_blocks,
            room: Cell::new(room),
            appends,
            oldest,
            changed,
        })
    }

    pub(super) fn start(head: &Rc<Head>, segment: OpenSegment, claim: Claim) -> Rc<Self> {
        let row = pages_per_row(segment.layout());
        let summary_rows = (segment.capacity_rows() * row).div_ceil(SUMMARY_RECORDS_PER_PAGE).div_ceil(row);
        let room = (segment.capacity_rows() - summary_rows) * row;
        let filling = Self::new(Some(segment), row as usize, room as usize);
        head.spawn(head.clone().fill(filling.clone(), claim));
        filling
    }

    pub(super) fn room(&self) -> usize {
        self.room.get()
    }

    pub(super) fn row_blocks(&self) -> usize {
        self.row_blocks
    }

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

    pub(super) fn append(&self, blocks: Vec<QueuedBlock>) {
        blocks.iter().filter_map(QueuedBlock::sequence).for_each(|sequence| self.note(sequence));
        let pages: Vec<Bytes> = blocks.iter().map(|block| block.data.clone()).collect();
        {
            let mut open = self.open.borrow_mut();
            let segment = open.as_mut().expect("a segment with room is open");
            let (address, durable) = (segment.end(), Box::pin(segment.append(&pages)));
            self.appends.borrow_mut().push_back(Append { blocks, address, durable });
        }
        self.room.update(|room| room - pages.len().next_multiple_of(self.row_blocks));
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
        while let Some(Append { blocks, address, durable }) = filling.next_append().await {
            if intact && let Err(error) = durable.await {
                tracing::debug!(volume = %self.id, segment = %address.segment.number, %error, "a segment ends early");
                intact = false;
                self.note_setback(&error);
                filling.end();
            }
            if intact {
                self.commit(&filling, blocks, address, &mut records);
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
        mut address: BlockAddress,
        records: &mut Vec<SummaryRecord>,
    ) {
        let of_one_record = |a: &QueuedBlock, b: &QueuedBlock| match (&a.origin, &b.origin) {
            (Origin::Direct(first), Origin::Direct(second)) => Rc::ptr_eq(first, second) && a.block + 1 == b.block,
            _ => false,
        };
        for run in blocks.chunk_by(of_one_record) {
            let sequence = match &run[0].origin {
                Origin::Journaled(sequence) => {
                    self.map.borrow_mut().note_stored(
                        run[0].block,
                        *sequence,
                        StoredBlock { address, meta: run[0].meta },
                    );
                    Some(*sequence)
                }
                Origin::Direct(command) => {
                    let blocks = run.iter().map(|block| block.meta).collect();
                    self.number(Record::Placed { start: run[0].block, blocks, address }, command)
                }
            };
            for QueuedBlock { block, meta, .. } in run {
                let stored = StoredBlock { address, meta: *meta };
                records.extend(sequence.map(|sequence| SummaryRecord::written(*block, sequence, stored)));
                address = address.skip(1);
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
        let (head, filling, claim) = (self.clone(), Filling::new(None, 1, 0), self.ledger.adopt(key));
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
        if let Some(last) = records.iter().map(|record| record.stored.address).max() {
            let (key, summary) = (last.segment, Summary::new(&records));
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
                    Ok(holder) => break (last.offset / layout.row_bytes() + 1, holder.start(), Some(holder)),
                    Err(_) => self.runtime().sleep(RETRY).await,
                }
            };
            self.seal(key, rows).await;
            if let Some(holder) = holder {
                holder.file(SegmentUse::Summary);
            }
            let (rows, data_units) = shard_space(layout, rows);
            let usage = SegmentUse::Blocks { references: 0, summary: summary.at(address) };
            claim.file_pinned(SegmentEntry { rows, data_units, usage }, &records);
        }
        self.stream.borrow_mut().segments.retain(|other| !Rc::ptr_eq(other, filling));
        self.signals.chores.notify();
    }
}
