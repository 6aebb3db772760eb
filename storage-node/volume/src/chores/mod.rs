//! A volume's background work. Each chore is a task that sleeps until it is due, so a volume at rest only looks at its journal now and then.

mod agenda;
mod checkpoint;
mod cleaner;
mod flatten;
mod flush;
mod inquiries;
mod makeshift;
mod orders;
mod policy;
mod relocate;
mod sweep;
mod vouch;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    rc::Rc,
    time::Duration,
};

pub(crate) use agenda::Agenda;
use varve_format::{SegmentKey, Sequence};
use varve_io::Signal;
use varve_peer::Stamp;
use varve_types::DeviceId;

use crate::{StorageError, head::Head};

/// How often waiting commands look at their issuer, and an active volume at the clock.
const TICK: Duration = Duration::from_millis(250);
const AUDIT_INTERVAL: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Chore {
    Checkpoint,
    /// Flushing, orders, folding, cleaning and flattening. They must not overlap: see [`relocate`].
    Tidy,
    MinorMerge,
    MajorMerge,
    DropLayer,
    Delete,
    Sweep,
    Answer,
    Vouch,
}

impl Chore {
    const ALL: [Self; 9] = [
        Self::Checkpoint,
        Self::Tidy,
        Self::MinorMerge,
        Self::MajorMerge,
        Self::DropLayer,
        Self::Delete,
        Self::Sweep,
        Self::Answer,
        Self::Vouch,
    ];

    /// Nothing waits for a sweep.
    fn longest_retry(self) -> Duration {
        Duration::from_secs(if self == Self::Sweep { 15 } else { 1 })
    }
}

#[derive(Default)]
pub(crate) struct ChoreState {
    started: Cell<bool>,
    running: [Cell<bool>; Chore::ALL.len()],
    idle: Cell<bool>,
    /// Writes and discards under way, and whether one began since the last tick.
    commands: Cell<u32>,
    touched: Cell<bool>,
    woken: Signal,
    short_of_room: Cell<bool>,
    /// The ledger's revision, the record's number and the replay point of this epoch's newest checkpoint.
    checkpointed: Cell<(u64, Sequence, Sequence)>,
    /// The journal is about to be taken over, and should be short by then.
    slimming: Cell<bool>,
    /// Devices that may hold what they should not. Each is swept as soon as it answers.
    unswept: RefCell<BTreeSet<DeviceId>>,
    makeshift: Cell<makeshift::Makeshift>,
    /// The circumstances in which the cleaner last found nothing worth doing.
    futile: Cell<Option<(u64, policy::Urgency, Stamp)>>,
    /// Segments with blocks that are beyond repair. They stay where they are.
    unreadable: RefCell<BTreeSet<SegmentKey>>,
    /// Segments in which the cleaner has found blocks that clones read. They stay too, until the loans change.
    lent: RefCell<BTreeSet<SegmentKey>>,
    /// Doubted segments of which a row has fewer than k right strips.
    beyond_vouching: RefCell<BTreeSet<SegmentKey>>,
}

impl ChoreState {
    pub(crate) fn is_idle(&self) -> bool {
        self.idle.get()
    }
}

/// Keeps the volume from counting as idle.
pub(crate) struct Activity<'a>(&'a ChoreState);

impl Drop for Activity<'_> {
    fn drop(&mut self) {
        self.0.commands.update(|commands| commands - 1);
    }
}

impl Head {
    pub(crate) fn activity(&self) -> Activity<'_> {
        let state = &self.chores;
        state.commands.update(|commands| commands + 1);
        state.touched.set(true);
        if !self.closing.get() && !self.agenda.is_barred() && state.idle.replace(false) {
            state.woken.notify();
        }
        Activity(state)
    }

    /// Seals what is open and gives back the room that was set aside.
    pub(crate) fn rest(&self) {
        self.chores.idle.set(true);
        self.stream.borrow_mut().supply.rest();
        self.wake_pump();
        [&self.signals.admission, &self.signals.acknowledged, &self.signals.chores]
            .into_iter()
            .for_each(Signal::notify);
    }

    pub(crate) fn note_room(&self) {
        let short = self.resources.segments.is_short_of_room(&self.spec());
        if self.chores.short_of_room.replace(short) != short {
            self.signals.chores.notify();
        }
    }

    pub(crate) fn is_done(&self, chore: Chore) -> bool {
        self.chores.started.get() && !self.chores.running[chore as usize].get() && !self.is_due(chore)
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.chores.is_idle()
            && self.stream.borrow().is_empty()
            && Chore::ALL.into_iter().all(|chore| self.is_done(chore))
            && !self.awaits_device()
    }

    /// Reads and writes do not need the segment table, so it is loaded after the volume has opened.
    pub(crate) async fn start_chores(self: Rc<Self>) {
        self.spawn(self.clone().watch_activity());
        let mut pause = FIRST_RETRY;
        while let Err(error) = self.load_table().await {
            self.back_off(Chore::Checkpoint, &mut pause, &error).await;
        }
        self.chores.started.set(true);
        self.request_sweep(self.resources.peers.map().devices.keys().copied());
        self.spawn(self.clone().watch_cluster());
        Chore::ALL.into_iter().for_each(|chore| self.spawn(self.clone().repeat(chore)));
    }

    /// Also how an idle head that was deposed comes to know it.
    pub(crate) async fn audit_journal(self: Rc<Self>) {
        loop {
            self.runtime().sleep(AUDIT_INTERVAL).await;
            self.journal.audit().await;
        }
    }

    /// A device that is back or has been filled may need sweeping, and may let narrow segments be widened.
    async fn watch_cluster(self: Rc<Self>) {
        let (peers, mut seen) = (&self.resources.peers, self.resources.peers.stamp());
        loop {
            peers.changed_since(seen).await;
            self.request_sweep(peers.filled_since(std::mem::replace(&mut seen, peers.stamp())));
            self.signals.chores.notify();
        }
    }

    async fn watch_activity(self: Rc<Self>) {
        let state = &self.chores;
        loop {
            state.woken.wait_until(|| !state.is_idle()).await;
            let mut quiet = Duration::ZERO;
            while quiet < self.resources.tuning.idle_after {
                self.runtime().sleep(TICK).await;
                quiet = if state.touched.take() || state.commands.get() > 0 { Duration::ZERO } else { quiet + TICK };
                self.note_room();
                self.signals.admission.notify();
                self.signals.acknowledged.notify();
            }
            self.rest();
        }
    }

    fn is_due(&self, chore: Chore) -> bool {
        match chore {
            Chore::Checkpoint => self.wants_checkpoint(),
            Chore::Delete => self.ledger.has_dead(),
            _ if self.closing.get() => false,
            Chore::Tidy => {
                self.due_order().is_some()
                    || self.map.borrow().tree.foldable().is_some()
                    || self.wants_flush()
                    || self.wants_cleaning()
                    || self.wants_flattening()
            }
            Chore::Answer => self.agenda.open_inquiry().is_some(),
            Chore::Vouch => self.next_to_vouch_for().is_some(),
            Chore::DropLayer => self.droppable_layer().is_some(),
            Chore::MinorMerge => self.minor_merge().is_some(),
            Chore::MajorMerge => self.major_merge().is_some(),
            Chore::Sweep => self.chores.checkpointed.get().0 > 0 && !self.sweepable().is_empty(),
        }
    }

    async fn perform(&self, chore: Chore) -> Result<(), StorageError> {
        match chore {
            Chore::Checkpoint => self.checkpoint().await,
            Chore::Tidy => self.tidy().await,
            Chore::DropLayer => self.drop_layer().await,
            Chore::MinorMerge => self.merge_in_turn(&self.resources.minor_merges, Self::minor_merge).await,
            Chore::MajorMerge => self.merge_in_turn(&self.resources.major_merges, Self::major_merge).await,
            Chore::Delete => self.delete_dead().await,
            Chore::Sweep => self.sweep().await,
            Chore::Answer => self.answer().await,
            Chore::Vouch => self.vouch().await,
        }
    }

    async fn tidy(&self) -> Result<(), StorageError> {
        // A cut that waits for its flush names a layer, which therefore must not be folded away.
        if self.map.borrow().frozen.is_some() {
            return self.flush().await;
        }
        let foldable = self.map.borrow().tree.foldable();
        if let Some(order) = self.due_order() {
            self.carry_out(order).await
        } else if let Some(pair) = foldable {
            self.map.borrow_mut().tree.fold(pair);
            self.ledger.ask_for_checkpoint();
            Ok(())
        } else if self.wants_flush() {
            self.flush().await
        } else if self.wants_cleaning() {
            self.clean().await
        } else {
            self.flatten().await
        }
    }

    async fn repeat(self: Rc<Self>, chore: Chore) {
        let mut pause = FIRST_RETRY;
        loop {
            self.signals.chores.wait_until(|| self.is_due(chore)).await;
            self.chores.running[chore as usize].set(true);
            let outcome = self.perform(chore).await;
            self.chores.running[chore as usize].set(false);
            self.signals.chores.notify();
            self.signals.admission.notify();
            match outcome {
                Ok(()) => pause = FIRST_RETRY,
                Err(error) => self.back_off(chore, &mut pause, &error).await,
            }
        }
    }

    /// Logs a trouble once, when it has lasted a while.
    async fn back_off(&self, chore: Chore, pause: &mut Duration, error: &StorageError) {
        self.runtime().sleep(*pause).await;
        let longer = (*pause * 2).min(chore.longest_retry());
        if std::mem::replace(pause, longer) != longer && longer == chore.longest_retry() {
            tracing::warn!(volume = %self.id, ?chore, %error, "background work keeps failing, and is being retried");
        }
    }
}
