//! Gathers independent changes until they fill one transaction.

use super::{Decision, MAX_CHANGES};
use crate::model::{Change, Cluster, Record, Task, Work};

/// Changes that a step may still make once the batch is full, since it looks only between items.
const SPARE_CHANGES: usize = 8;
/// Half a transaction, which leaves room for the largest record.
const MOST_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(crate) struct Batch {
    changes: Vec<Change>,
    bytes: usize,
}

impl Batch {
    pub(crate) fn is_full(&self) -> bool {
        self.changes.len() + SPARE_CHANGES >= MAX_CHANGES || self.bytes >= MOST_BYTES
    }

    /// Whether so many more small records would fit beside what it has.
    pub(super) fn has_room_for(&self, changes: usize) -> bool {
        !self.is_full() && self.changes.len() + changes + SPARE_CHANGES <= MAX_CHANGES
    }

    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub(crate) fn push(&mut self, change: Change) {
        // All else in a record, with its key, is under 4 KiB.
        self.bytes += 4096;
        self.bytes += match &change {
            Change::Put(Record::Volume(volume)) => {
                let root = volume.activated.as_ref().and_then(|activated| activated.root.as_ref());
                32 * volume.agenda.orders.len()
                    + root.map_or(0, Vec::len)
                    + volume.protection.labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>()
                    + volume.hosts.iter().chain(&volume.readers).map(String::len).sum::<usize>()
            }
            Change::Put(Record::Task(Task { work: Work::Scrub { owing, .. }, .. })) => 17 * owing.len(),
            Change::Put(Record::Snapshot(snapshot)) => snapshot.image().map_or(0, <[u8]>::len),
            _ => 0,
        };
        self.changes.push(change);
    }

    pub(super) fn put(&mut self, record: Record) {
        self.push(Change::Put(record));
    }

    pub(crate) fn into_changes(self) -> Vec<Change> {
        self.changes
    }

    pub(super) fn decide<T>(self, cluster: &Cluster, outcome: T) -> Decision<T> {
        Decision::new(cluster, self.changes, outcome)
    }
}
