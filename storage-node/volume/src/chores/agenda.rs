//! What the control plane has asked of a head, and how far that has got.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use varve_format::{BlockNumber, Root};
use varve_io::Signal;
use varve_types::{
    Action, Answer, Cue, Inquiry, InquiryId, Order, OrderNumber, Outcome, Plan, Poise, Progress, Scheme,
};

use super::orders::NO_SNAPSHOT;
use crate::head::Head;

const MAX_REPORTED_IMAGES: usize = 2;

/// What a checkpoint says that the control plane waits to hear.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Facts {
    orders_done: OrderNumber,
    borrows: bool,
    coded_as: Option<Scheme>,
}

pub(crate) struct Agenda {
    pub(super) plan: RefCell<Plan>,
    is_barred: Cell<bool>,
    durable: Cell<Facts>,
    poise: Cell<Option<(OrderNumber, Poise)>>,
    /// Why orders of the plan were missed, as far as this head missed them.
    pub(super) misses: RefCell<BTreeMap<OrderNumber, &'static str>>,
    /// Flattening has dealt with the blocks before this one, and copied so many.
    pub(super) flattened: Cell<(BlockNumber, u64)>,
    answers: RefCell<BTreeMap<InquiryId, Answer>>,
    has_news: Cell<bool>,
    pub(super) changed: Signal,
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

    pub(super) fn strike(&self, poise: Option<(OrderNumber, Poise)>) {
        self.poise.set(poise);
        self.announce();
    }

    pub(super) fn cue(&self, number: OrderNumber) -> Cue {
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
}
