//! What has happened in a run. It shows that the faults reached the code, and lets a fault wait for its moment.

use std::{cell::RefCell, collections::BTreeMap};

use varve_io::Signal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    WriteAcknowledged,
    WriteAbandoned,
    WriteRefusedForRoom,
    ReadChecked,
    ReadFailed,
    /// A command went to one of two nodes that both offered the volume.
    RivalHeadAsked,
    EpochGranted,
    EpochActivated,
    VolumeClosed,
    HeadMoved,
    HandoverBegun,
    HandoverEnded,
    BlocksCleaned,
    NarrowSegmentsWritten,
    ShardsCopied,
    ShardScrubbedWhole,
    SnapshotTaken,
    GroupTaken,
    Cloned,
    Reverted,
    Flattened,
    Recoded,
    /// A write to what a volume has grown by was acknowledged.
    GrowthUsed,
    OptionsChanged,
    KeysRewrapped,
    KeyAwaited,
    ExtentsChecked,
    SectorsChecked,
    ReservationsChecked,
    FaultInjected,
    ProgressDemanded,
    Healed,
}

pub type Counts = BTreeMap<Event, u64>;

#[derive(Default)]
pub struct Tally {
    counts: RefCell<Counts>,
    changed: Signal,
}

impl Tally {
    pub(crate) fn note(&self, event: Event) {
        *self.counts.borrow_mut().entry(event).or_default() += 1;
        self.changed.notify();
    }

    /// For what is seen as a state, and so counts once in a run.
    pub(crate) fn note_once(&self, event: Event) {
        self.counts.borrow_mut().entry(event).or_insert(1);
    }

    pub fn count(&self, event: Event) -> u64 {
        self.counts.borrow().get(&event).copied().unwrap_or(0)
    }

    pub fn counts(&self) -> Counts {
        self.counts.borrow().clone()
    }

    pub async fn next(&self, event: Event) {
        let before = self.count(event);
        self.changed.wait_until(|| self.count(event) > before).await;
    }
}
