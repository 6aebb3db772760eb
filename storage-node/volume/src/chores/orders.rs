//! Carrying out the control plane's orders.
//!
//! An order changes the layers and the number of the last order in one step, so a checkpoint has both or neither. A
//! snapshot needs no record of its own: if its head dies before the checkpoint, the next one takes it a little later.

use std::time::Duration;

use varve_format::Layer;
use varve_types::{Action, Cue, Order, OrderNumber, Poise, SnapshotId};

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
/// A control plane whose store is an older copy may still list it.
pub(super) const NO_SNAPSHOT: &str = "its head has no such snapshot";

impl Head {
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
