//! The state that a volume's tasks share. No borrow of it is held across an await.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    future::poll_fn,
    pin::pin,
    rc::Rc,
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use varve_format::Sequence;
use varve_io::{Issuer, Runtime, Signal};
use varve_journal::Journal;
use varve_types::{Layout, Reservations, VolumeId, VolumeSpec};

use crate::{
    Resources,
    chores::{Agenda, ChoreState},
    codec::Codec,
    ledger::Ledger,
    map::Map,
    resources::Share,
    sectors::Turns,
    stream::Stream,
    write::{Numbered, Piece},
};

/// A command that has waited this long for devices makes its volume count as blocked.
pub(crate) const BLOCKED_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Signals {
    /// Something that admission checks has changed.
    pub(crate) admission: Signal,
    /// Writes have completed.
    pub(crate) acknowledged: Signal,
    /// There are writes to route, or blocks to send.
    pub(crate) pump: Signal,
    /// The stream may need a segment.
    pub(crate) supply: Signal,
    /// A chore may be due.
    pub(crate) chores: Rc<Signal>,
    halted: Signal,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) client_bytes: Cell<u64>,
    pub(crate) cleaner_bytes: Cell<u64>,
    pub(crate) map_bytes: Cell<u64>,
}

pub(crate) struct Head {
    pub(crate) resources: Rc<Resources>,
    pub(crate) id: VolumeId,
    pub(crate) layout: Layout,
    pub(crate) min_copies: u8,
    pub(crate) size_bytes: Cell<u64>,
    pub(crate) codec: Codec,
    pub(crate) journal: Journal,
    pub(crate) map: RefCell<Map>,
    pub(crate) ledger: Rc<Ledger>,
    pub(crate) stream: RefCell<Stream>,
    /// Admitted during this turn of the reactor.
    pub(crate) intake: RefCell<Vec<Piece>>,
    /// Numbered and not yet durable, in order.
    pub(crate) unapplied: RefCell<VecDeque<Numbered>>,
    /// Records before this one are in the map.
    pub(crate) applied: Cell<Sequence>,
    /// As of that record.
    pub(crate) reservations: RefCell<Rc<Reservations>>,
    pub(crate) label: RefCell<Bytes>,
    /// Whether this epoch has journaled one.
    pub(crate) has_labelled: Cell<bool>,
    /// The one issuer whose writes are encoded already, and so need no key.
    pub(crate) importer: RefCell<Issuer>,
    pub(crate) turns: Turns,
    pub(crate) buffered_blocks: Share,
    pub(crate) memtable_entries: Share,
    pub(crate) journal_bytes: Share,
    /// Reads that have been waiting for devices for long.
    pub(crate) blocked_reads: Cell<u32>,
    /// Segments that were given up lately for a device that did not answer.
    pub(crate) setbacks: Cell<u8>,
    pub(crate) chores: ChoreState,
    pub(crate) agenda: Agenda,
    pub(crate) counters: Counters,
    pub(crate) signals: Signals,
    /// No more commands are taken.
    pub(crate) closing: Cell<bool>,
    pub(crate) halted: Cell<bool>,
}

impl Head {
    pub(crate) fn runtime(&self) -> &Rc<dyn Runtime> {
        self.resources.peers.runtime()
    }

    pub(crate) fn spec(&self) -> VolumeSpec {
        let Self { id, layout, min_copies, .. } = *self;
        VolumeSpec { id, size_bytes: self.size_bytes.get(), layout, min_copies, encoding: self.codec.encoding() }
    }

    /// Runs `task` until it ends or the volume halts. After a halt it is not polled once more.
    pub(crate) fn spawn(self: &Rc<Self>, task: impl Future<Output = ()> + 'static) {
        let head = self.clone();
        self.runtime().spawn(async move {
            let (mut halted, mut task) = (pin!(head.until_halted()), pin!(task));
            poll_fn(|context| match halted.as_mut().poll(context) {
                Poll::Ready(()) => Poll::Ready(()),
                Poll::Pending => task.as_mut().poll(context),
            })
            .await;
        });
    }

    pub(crate) async fn until_halted(&self) {
        self.signals.halted.wait_until(|| self.halted.get()).await;
    }

    /// Ends all work at once. What is stored is as after a crash.
    pub(crate) fn halt(&self) {
        self.closing.set(true);
        self.halted.set(true);
        self.journal.close();
        let Signals { admission, acknowledged, chores, halted, .. } = &self.signals;
        [admission, acknowledged, chores, halted].into_iter().for_each(Signal::notify);
    }

    /// The first record whose effect is not yet safe outside the journal.
    pub(crate) fn replay_point(&self) -> Sequence {
        let applied = self.applied.get();
        self.stream.borrow().oldest().map_or(applied, |oldest| oldest.min(applied))
    }

    pub(crate) fn account_for_memtables(&self) {
        self.memtable_entries.set(self.map.borrow().memtable_entries());
    }
}
