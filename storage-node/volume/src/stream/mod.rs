//! The stream of client blocks into segments.
//!
//! A block has no address until its row is durable. So rows that fail are simply queued again, for a segment in
//! another group, and nothing that refers to them has to change.

mod filling;
mod supply;

use std::{collections::VecDeque, rc::Rc};

use bytes::Bytes;
pub(crate) use filling::Filling;
use varve_format::{BlockMeta, BlockNumber, Footprint, Sequence};
use varve_segment::pages_per_row;

use crate::{head::Head, write::Command};

/// Journaled blocks are safe already, so they wait until they make a larger write: 256 KiB.
const LAZY_PAGES: usize = 64;

pub(crate) enum Origin {
    /// Acknowledged. The journal must keep its record until the block is in a summary.
    Journaled(Sequence),
    /// Its command waits, and is numbered once the row is durable.
    Direct(Rc<Command>),
}

pub(crate) struct QueuedBlock {
    pub(crate) block: BlockNumber,
    pub(crate) meta: BlockMeta,
    pub(crate) data: Bytes,
    pub(crate) origin: Origin,
}

impl QueuedBlock {
    fn sequence(&self) -> Option<Sequence> {
        match self.origin {
            Origin::Journaled(sequence) => Some(sequence),
            Origin::Direct(_) => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Stream {
    direct: VecDeque<QueuedBlock>,
    journaled: VecDeque<QueuedBlock>,
    /// Every segment that is not yet in the ledger, oldest first. Rows go to the first that has room.
    segments: Vec<Rc<Filling>>,
    /// How many of those an earlier head began.
    pub(crate) adopted: usize,
    /// Blocks that were admitted and have no row yet.
    pub(crate) promised: u64,
    /// Records before this one are wanted out of the journal, even at the price of padding.
    drain_before: Sequence,
    pub(crate) wants_pump: bool,
    pub(crate) supply: supply::Supply,
}

impl Stream {
    pub(crate) fn enqueue(&mut self, block: QueuedBlock) {
        match block.origin {
            Origin::Journaled(_) => self.journaled.push_back(block),
            Origin::Direct(_) => self.direct.push_back(block),
        }
    }

    pub(crate) fn has_journaled_blocks(&self) -> bool {
        !self.journaled.is_empty()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.promised == 0 && self.segments.is_empty() && !self.supply.creating
    }

    pub(crate) fn drain_before(&self) -> Sequence {
        self.drain_before
    }

    /// The first record that has a block here.
    pub(crate) fn oldest(&self) -> Option<Sequence> {
        let queued = self.journaled.iter().filter_map(QueuedBlock::sequence);
        queued.chain(self.segments.iter().filter_map(|segment| segment.oldest())).min()
    }

    fn current(&self) -> Option<&Rc<Filling>> {
        self.segments.iter().find(|segment| segment.room() > 0)
    }

    fn room(&self) -> u64 {
        self.segments.iter().map(|segment| segment.room() as u64).sum()
    }

    /// The blocks for the next append: all that cannot wait, and as many others as make whole rows.
    fn take_rows(&mut self, segment: &Filling, lazy_pages: usize, is_pressed: bool) -> Vec<QueuedBlock> {
        let (row, queued) = (segment.row_pages(), self.direct.iter().chain(&self.journaled).map(|block| block.meta));
        let full_pages = Footprint::of(queued.clone()).full_pages();
        // Compressed blocks may use up the buffers before they fill a row.
        let overdue = self.journaled.iter().any(|block| block.sequence() < Some(self.drain_before))
            || is_pressed && full_pages < row && self.direct.len() + self.journaled.len() >= row;
        let urgent = Footprint::of(queued.clone().take(if overdue { usize::MAX } else { self.direct.len() })).pages();
        if urgent == 0 && full_pages < lazy_pages {
            return Vec::new();
        }
        let pages = (urgent.div_ceil(row).max(full_pages / row) * row).min(segment.append_limit());
        let count = Footprint::count_within(queued, pages).min(segment.room());
        let direct = count.min(self.direct.len());
        self.promised -= count as u64;
        self.direct.drain(..direct).chain(self.journaled.drain(..count - direct)).collect()
    }
}

impl Head {
    pub(crate) fn wake_pump(&self) {
        self.stream.borrow_mut().wants_pump = true;
        self.signals.pump.notify();
    }

    /// The pages in a row of the segment that is written next.
    pub(crate) fn row_pages(&self) -> usize {
        self.stream.borrow().current().map_or(pages_per_row(self.layout) as usize, |segment| segment.row_pages())
    }

    /// Asks for every record that has been applied so far to be put in a sealed segment.
    pub(crate) fn drain(&self) {
        self.stream.borrow_mut().drain_before = self.applied.get();
        self.wake_pump();
    }

    pub(crate) fn send_rows(&self) {
        let is_pressed = self.buffers_are_full();
        let mut stream = self.stream.borrow_mut();
        let resting = self.chores.is_idle();
        if resting {
            stream.drain_before = self.applied.get();
        }
        let lazy_pages = if is_pressed || self.buffered_blocks.is_over(50) { 1 } else { LAZY_PAGES };
        while let Some(segment) = stream.current().cloned() {
            let blocks = stream.take_rows(&segment, lazy_pages, is_pressed);
            if blocks.is_empty() {
                break;
            }
            segment.append(self.id, blocks);
        }
        for segment in &stream.segments {
            if segment.oldest().is_some_and(|oldest| oldest < stream.drain_before) || resting && stream.promised == 0 {
                segment.end();
            }
        }
        self.signals.supply.notify();
    }
}
