//! Carrying out the control plane's orders, and saying how far that has got.
//!
//! An order changes the layers and the number of the last order in one step, so a checkpoint has both or neither. A
//! snapshot needs no record of its own: if its head dies before the checkpoint, the next one takes it a little later.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use varve_format::{BlockNumber, Layer, Root};
use varve_io::Signal;
use varve_types::{
    Action, Answer, Cue, Inquiry, InquiryId, Order, OrderNumber, Outcome, Plan, Poise, Progress, Scheme, SnapshotId,
};

use super::policy::MAX_RUNS;
use crate::{
    StorageError,
    head::Head,
    map::{Cut, CutKind},
};

/// With these, and with what the cleaner may add, a root fits in a journal record. Spent layers count too.
const MAX_LAYERS: usize = 512;
const MAX_KEPT_RUNS: usize = 640;
/// How long the other volumes of a group may take to get ready. Nothing is flushed or cleaned meanwhile.
const ARM_PATIENCE: Duration = Duration::from_secs(5);
/// The longest that a group's snapshot holds back writes.
const HOLD_PATIENCE: Duration = Duration::from_secs(1);
const MAX_REPORTED_IMAGES: usize = 2;
/// A control plane whose store is an older copy may still list it.
pub(super) const NO_SNAPSHOT: &str = "its head has no such snapshot";

/// What a checkpoint says that the control plane waits to hear.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Facts {
    orders_done: OrderNumber,
    borrows: bool,
    coded_as: Option<Scheme>,
}

pub(crate) struct Agenda {
    plan: RefCell<Plan>,
    is_barred: Cell<bool>,
    durable: Cell<Facts>,
    poise: Cell<Option<(OrderNumber, Poise)>>,
    /// Why orders of the plan were missed, as far as this head missed them.
    misses: RefCell<BTreeMap<OrderNumber, &'static str>>,
    /// Flattening has dealt with the blocks before this one, and copied so many.
    pub(super) flattened: Cell<(BlockNumber, u64)>,
    answers: RefCell<BTreeMap<InquiryId, Answer>>,
    has_news: Cell<bool>,
    changed: Signal,
}

impl Agenda {
    /// The root is in the new journal already.
    pub(crate) fn new(root: &Root) -> Self {
        let (orders_done, borrows) = (root.layers.orders_done, !root.layers.borrowed.is_empty());
        let (plan, is_barred, poise, misses, flattened, answers, has_news, changed) = Default::default();
        let durable = Cell::new(Facts { orders_done, borrows, coded_as: None });
        Self { plan, is_barred, durable, poise, misses, flattened, answers, has_news, changed }
    }

    pub(crate) fn is_barred(&self) -> bool {
        self.is_barred.get()
    }

    pub(super) fn asks_to_flatten(&self) -> bool {
        self.plan.borrow().flatten
    }

    pub(super) fn open_inquiry(&self) -> Option<(InquiryId, Inquiry)> {
        let (plan, answers) = (self.plan.borrow(), self.answers.borrow());
        plan.inquiries.iter().find(|(id, _)| !answers.contains_key(id)).map(|(id, inquiry)| (*id, *inquiry))
    }

    pub(super) fn note_answer(&self, id: InquiryId, answer: Answer) {
        if self.plan.borrow().inquiries.contains_key(&id) {
            self.answers.borrow_mut().insert(id, answer);
            self.announce();
        }
    }

    /// While a group's snapshots are being cut, nothing is acknowledged or shown to reads.
    pub(crate) async fn until_released(&self) {
        self.changed.wait_until(|| !matches!(self.poise.get(), Some((_, Poise::Holding)))).await;
    }

    pub(crate) async fn news(&self) {
        self.changed.wait_until(|| self.has_news.take()).await;
    }

    pub(super) fn note_durable(&self, facts: Facts) {
        if self.durable.replace(facts) != facts {
            self.announce();
        }
    }

    fn announce(&self) {
        self.has_news.set(true);
        self.changed.notify();
    }

    fn strike(&self, poise: Option<(OrderNumber, Poise)>) {
        self.poise.set(poise);
        self.announce();
    }

    fn cue(&self, number: OrderNumber) -> Cue {
        let plan = self.plan.borrow();
        plan.orders.iter().find(|order| order.number == number).and_then(|order| order.cue).unwrap_or(Cue::Abort)
    }
}

impl Head {
    pub(crate) fn follow(&self, plan: &Plan) {
        let agenda = &self.agenda;
        if *agenda.plan.borrow() == *plan {
            return;
        }
        self.relabel(&plan.label);
        agenda.plan.replace(plan.clone());
        agenda.misses.borrow_mut().retain(|number, _| plan.orders.iter().any(|order| order.number == *number));
        agenda.answers.borrow_mut().retain(|id, _| plan.inquiries.contains_key(id));
        if !agenda.is_barred.replace(plan.barred) && plan.barred {
            self.rest();
        }
        agenda.changed.notify();
        self.signals.chores.notify();
    }

    /// As they are at this instant.
    pub(super) fn facts(&self) -> Facts {
        let is_recoded = || self.stream.borrow().adopted == 0 && self.miscoded_units() == 0;
        let coded_as = self.agenda.durable.get().coded_as.or_else(|| is_recoded().then_some(self.layout.scheme));
        let map = self.map.borrow();
        Facts { orders_done: map.tree.layers().orders_done, borrows: !map.tree.layers().borrowed.is_empty(), coded_as }
    }

    pub(crate) fn progress(&self) -> Progress {
        let (agenda, Facts { orders_done, borrows, coded_as }) = (&self.agenda, self.agenda.durable.get());
        let (plan, map, mut images) = (agenda.plan.borrow(), self.map.borrow(), 0);
        let is_deleted_later = |id| plan.orders.iter().any(|order| order.action == Action::Delete(id));
        let outcome = |order: &Order| {
            let success = match order.action {
                Action::Take(id) => map.tree.snapshot(id).map(|_| Outcome::Taken),
                Action::Lend(id) if images < MAX_REPORTED_IMAGES => {
                    images += 1;
                    map.tree.image(id).map(|image| Outcome::Lent(image.encode()))
                }
                Action::Revert(id) if map.tree.snapshot(id).is_none() && !is_deleted_later(id) => {
                    Some(Outcome::Missed(NO_SNAPSHOT.into()))
                }
                _ => return None,
            };
            let why = || agenda.misses.borrow().get(&order.number).copied().unwrap_or("its head changed meanwhile");
            Some((order.number, success.unwrap_or_else(|| Outcome::Missed(why().into()))))
        };
        Progress {
            epoch: self.journal.epoch(),
            orders_done,
            outcomes: plan.orders.iter().filter(|order| order.number <= orders_done).filter_map(outcome).collect(),
            poise: agenda.poise.get(),
            barred: agenda.is_barred(),
            is_locked: self.codec.is_locked(),
            answers: agenda.answers.borrow().clone(),
            borrows,
            borrowed_bytes: self.borrowed_bytes(),
            coded_as,
            miscoded_bytes: self.miscoded_units() * u64::from(varve_format::UNIT_BYTES),
            transfers: BTreeMap::new(),
        }
    }

    /// The next one, if it can be carried out now.
    pub(super) fn due_order(&self) -> Option<Order> {
        let map = self.map.borrow();
        let order = *self.agenda.plan.borrow().orders.iter().find(|it| it.number > map.tree.layers().orders_done)?;
        let can_flush = map.frozen.is_none() && map.runs().len() < MAX_RUNS;
        // No write from before a revert may land after it.
        let is_quiet = || self.stream.borrow().is_empty() && self.applied.get() == self.journal.next();
        let is_due = match order.action {
            Action::Take(_) => can_flush,
            Action::Revert(_) | Action::Retire => can_flush && self.agenda.is_barred() && is_quiet(),
            Action::Delete(_) | Action::Lend(_) | Action::Recall(_) => map.frozen.is_none(),
        };
        is_due.then_some(order)
    }

    /// Neither a flush nor the cleaner is at work.
    pub(super) async fn carry_out(&self, Order { number, action, cue }: Order) -> Result<(), StorageError> {
        let kind = match action {
            Action::Take(id) => {
                if self.resources.segments.is_short_of_room(&self.spec()) {
                    self.resources.segments.ask_for_room(&self.spec()).await;
                }
                self.note_room();
                let too_full = self.chores.short_of_room.get().then_some("the cluster is too full");
                let mut obstacle = too_full.or_else(|| self.size_obstacle());
                if obstacle.is_none() && cue.is_some() {
                    obstacle = self.freeze_on_cue(number).await.err();
                    self.agenda.strike(None);
                }
                obstacle.map_or(Ok(CutKind::Snapshot(id)), Err)
            }
            Action::Revert(id) => {
                let target = self.map.borrow().tree.snapshot(id).map(|layer| CutKind::StartOver(Some(layer.id)));
                target.ok_or(NO_SNAPSHOT)
            }
            Action::Retire => Ok(CutKind::StartOver(None)),
            Action::Lend(id) => {
                self.rewrite_before_lending().await?;
                let thin = self.lacks_parity().then_some("some of its data lacks parity, which a clone would keep so");
                match thin.or_else(|| self.size_obstacle()) {
                    Some(obstacle) => Err(obstacle),
                    None => return self.alter(number, id, |layer| layer.is_lent = true),
                }
            }
            Action::Recall(id) => return self.alter(number, id, |layer| layer.is_lent = false),
            Action::Delete(id) => {
                return self.alter(number, id, |layer| (layer.snapshot, layer.is_lent) = (None, false));
            }
        };
        match kind {
            Ok(kind) => {
                self.map.borrow_mut().freeze(self.applied.get()).cut = Some(Cut { order: number, kind });
                self.flush().await
            }
            Err(why) => {
                tracing::warn!(volume = %self.id, ?action, why, "an order is missed");
                self.agenda.misses.borrow_mut().insert(number, why);
                self.map.borrow_mut().tree.change(|layers| layers.orders_done = number);
                self.ledger.ask_for_checkpoint();
                Ok(())
            }
        }
    }

    /// What a recent crash has left makeshift could not be rewritten later. One pass is all that a clone waits for.
    async fn rewrite_before_lending(&self) -> Result<(), StorageError> {
        if self.may_rewrite() && self.makeshift().pinned && self.wants_flush() {
            self.flush().await?;
        }
        if self.makeshift().blocks && self.wants_cleaning() {
            _ = self.clean().await;
        }
        Ok(())
    }

    fn size_obstacle(&self) -> Option<&'static str> {
        let tree = &self.map.borrow().tree;
        (tree.layers().own.len() >= MAX_LAYERS || tree.run_count() >= MAX_KEPT_RUNS)
            .then_some("its map has too many parts: try again later, or delete snapshots or flatten clones")
    }

    fn alter(&self, order: OrderNumber, id: SnapshotId, change: impl FnOnce(&mut Layer)) -> Result<(), StorageError> {
        self.map.borrow_mut().tree.change(|layers| {
            layers.own.iter_mut().find(|layer| layer.snapshot == Some(id)).map(change);
            layers.orders_done = order;
        });
        self.chores.lent.take();
        self.ledger.ask_for_checkpoint();
        Ok(())
    }

    /// Succeeds if the memtable was frozen while every volume of the group held back its writes.
    async fn freeze_on_cue(&self, order: OrderNumber) -> Result<(), &'static str> {
        let agenda = &self.agenda;
        let next_after = async |cue, patience| {
            self.runtime().timeout(patience, agenda.changed.wait_until(|| agenda.cue(order) != cue)).await;
            agenda.cue(order)
        };
        agenda.strike(Some((order, Poise::Armed)));
        if next_after(Cue::Arm, ARM_PATIENCE).await != Cue::Cut {
            return Err("the other volumes of its group were not ready in time");
        }
        self.map.borrow_mut().freeze(self.applied.get());
        agenda.strike(Some((order, Poise::Holding)));
        let is_released = next_after(Cue::Cut, HOLD_PATIENCE).await == Cue::Release(self.journal.epoch());
        is_released.then_some(()).ok_or("the volumes of its group did not all pause at once")
    }
}
