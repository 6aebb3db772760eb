//! Commands in sectors of 512 bytes. A block that is written in part is read, merged and written whole.
//!
//! Such a merge must not miss a write to its block, or it would undo that. So changes that share a block take turns.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
};

use bytes::Bytes;
use varve_format::{BlockNumber, BlockRange, PAGE_BYTES, Sequence};
use varve_io::{BlockError, Issuer};

use crate::head::Head;

const BLOCK: u64 = PAGE_BYTES as u64;

#[derive(Default)]
pub(crate) struct Turns {
    /// The changes that are under way or wait, oldest first. The target bounds them.
    queue: RefCell<Vec<(u64, BlockRange)>>,
    tickets: Cell<u64>,
    /// A change that failed may have left records before this one, which still take effect.
    unsettled_before: Cell<Sequence>,
}

struct Turn<'a> {
    head: &'a Head,
    ticket: u64,
    has_succeeded: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let Head { turns, journal, signals, .. } = self.head;
        if !self.has_succeeded {
            turns.unsettled_before.set(journal.next());
        }
        turns.queue.borrow_mut().retain(|(ticket, _)| *ticket != self.ticket);
        signals.acknowledged.notify();
    }
}

fn covering(bytes: &Range<u64>) -> BlockRange {
    BlockRange { start: BlockNumber(bytes.start / BLOCK), end: BlockNumber(bytes.end.div_ceil(BLOCK)) }
}

fn within_block(offset: u64) -> usize {
    (offset % BLOCK) as usize
}

impl Head {
    pub(crate) async fn read_sectors(&self, bytes: Range<u64>, issuer: &Issuer) -> Result<Vec<Bytes>, BlockError> {
        let mut blocks = self.read(covering(&bytes), issuer).await?;
        if let (Some(last), end @ 1..) = (blocks.last_mut(), within_block(bytes.end)) {
            last.truncate(end);
        }
        if let Some(first) = blocks.first_mut() {
            *first = first.slice(within_block(bytes.start)..);
        }
        Ok(blocks)
    }

    pub(crate) async fn write_sectors(&self, offset: u64, data: Bytes, issuer: &Issuer) -> Result<(), BlockError> {
        let bytes = offset..offset + data.len() as u64;
        let write = async {
            let (before, after) = self.margins(&bytes, issuer).await?;
            let is_aligned = before.is_empty() && after.is_empty();
            let whole = if is_aligned { data } else { [before, data, after].concat().into() };
            self.write(covering(&bytes).start, whole, issuer).await
        };
        self.in_turn(&bytes, issuer, write).await
    }

    pub(crate) async fn zero_sectors(&self, bytes: Range<u64>, issuer: &Issuer) -> Result<(), BlockError> {
        let inner_start = bytes.start.next_multiple_of(BLOCK).min(bytes.end);
        let inner_end = (bytes.end / BLOCK * BLOCK).max(inner_start);
        let zero = async {
            // First, since it may make the room that the edges need.
            if inner_start < inner_end {
                self.zero(covering(&(inner_start..inner_end)), issuer).await?;
            }
            for edge in [bytes.start..inner_start, inner_end..bytes.end].iter().filter(|edge| !edge.is_empty()) {
                let (block, mut merged) = (covering(edge), self.read(covering(edge), issuer).await?.concat());
                merged[within_block(edge.start)..=within_block(edge.end - 1)].fill(0);
                match merged == [0; PAGE_BYTES] {
                    true => self.zero(block, issuer).await?,
                    false => self.write(block.start, merged.into(), issuer).await?,
                }
            }
            Ok(())
        };
        self.in_turn(&bytes, issuer, zero).await
    }

    /// What its first block holds before the range, and its last block after it.
    async fn margins(&self, bytes: &Range<u64>, issuer: &Issuer) -> Result<(Bytes, Bytes), BlockError> {
        let read = async |margin: Range<u64>| match margin.is_empty() {
            true => Ok(Bytes::new()),
            false => Ok(self.read_sectors(margin, issuer).await?.swap_remove(0)),
        };
        let before = read(bytes.start / BLOCK * BLOCK..bytes.start);
        futures_util::future::try_join(before, read(bytes.end..bytes.end.next_multiple_of(BLOCK))).await
    }

    async fn in_turn(
        &self,
        bytes: &Range<u64>,
        issuer: &Issuer,
        change: impl Future<Output = Result<(), BlockError>>,
    ) -> Result<(), BlockError> {
        let (turns, blocks, _active) = (&self.turns, covering(bytes), self.activity());
        let mut turn =
            Turn { head: self, ticket: turns.tickets.replace(turns.tickets.get() + 1), has_succeeded: false };
        turns.queue.borrow_mut().push((turn.ticket, blocks));
        let is_in_the_way = |(ticket, other): &(u64, BlockRange)| {
            *ticket < turn.ticket && other.start < blocks.end && blocks.start < other.end
        };
        let is_due =
            || !turns.queue.borrow().iter().any(is_in_the_way) && self.applied.get() >= turns.unsettled_before.get();
        self.signals.acknowledged.wait_until(|| self.check_serving(issuer).is_err() || is_due()).await;
        self.check_serving(issuer)?;
        change.await?;
        turn.has_succeeded = true;
        Ok(())
    }
}
