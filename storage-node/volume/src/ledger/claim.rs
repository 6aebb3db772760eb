//! A segment's standing while it is written.

use std::rc::Rc;

use varve_format::{SegmentEntry, SegmentKey, SegmentNumber, SummaryRecord};
use varve_types::GroupId;

use super::Ledger;

/// A segment that is being written. It holds the floor down, so the sweep leaves it alone.
///
/// Dropping the claim condemns the segment, unless something refers to it already.
pub(crate) struct Claim {
    ledger: Rc<Ledger>,
    number: SegmentNumber,
    /// Known once its shards exist.
    group: Option<GroupId>,
    kept: bool,
}

impl Claim {
    pub(super) fn new(ledger: Rc<Ledger>, number: SegmentNumber) -> Self {
        Self { ledger, number, group: None, kept: false }
    }

    pub(crate) fn number(&self) -> SegmentNumber {
        self.number
    }

    pub(crate) fn place(&mut self, group: GroupId) {
        self.group = Some(group);
    }

    /// Journal records or the memtable refer to the segment from now on.
    pub(crate) fn keep(&mut self) {
        self.kept = true;
    }

    /// The caller lists the segment before anything else runs.
    pub(super) fn hand_over(mut self) -> SegmentKey {
        self.kept = false;
        SegmentKey { number: self.number, group: self.group.take().expect("the segment was created") }
    }

    pub(crate) fn file(self, entry: SegmentEntry) {
        let (ledger, key) = (self.ledger.clone(), self.hand_over());
        ledger.change(|state| state.set(key, entry));
    }

    pub(crate) fn file_pinned(self, entry: SegmentEntry, records: &[SummaryRecord]) {
        let (ledger, key) = (self.ledger.clone(), self.hand_over());
        ledger.change(|state| {
            state.set(key, entry);
            state.pin(key, records);
        });
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.kept {
            self.ledger.state.borrow_mut().claimed.remove(&self.number);
            if let Some(group) = self.group {
                self.ledger.change(|state| state.dying.push(SegmentKey { number: self.number, group }));
            }
        }
    }
}
