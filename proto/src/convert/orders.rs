//! A head's plan, and its progress with that.

use varve_types::{Action, Cue, Epoch, Order, OrderNumber, Outcome, Plan, Poise, Progress, SnapshotId};

use super::{ConvertError, at_most, id_from_wire};
use crate::{
    limits::{MAX_ORDERS, MAX_ROOT_BYTES},
    names::one_line,
    v1::{
        self,
        order::{self, Nothing},
        progress::{self, outcome},
    },
};

impl From<&Plan> for v1::Plan {
    fn from(Plan { orders, flatten, keep_open, barred }: &Plan) -> Self {
        Self {
            orders: orders.iter().map(Into::into).collect(),
            flatten: *flatten,
            keep_open: *keep_open,
            barred: *barred,
        }
    }
}

impl TryFrom<v1::Plan> for Plan {
    type Error = ConvertError;

    fn try_from(v1::Plan { orders, flatten, keep_open, barred }: v1::Plan) -> Result<Self, ConvertError> {
        at_most("orders", orders.len(), MAX_ORDERS + 1)?;
        if !orders.is_sorted_by(|a, b| a.number < b.number) {
            return Err(ConvertError::Range("an order's number"));
        }
        Ok(Self {
            orders: orders.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            flatten,
            keep_open,
            barred,
        })
    }
}

impl From<&Order> for v1::Order {
    fn from(order: &Order) -> Self {
        let action = match order.action {
            Action::Take(id) => order::Action::Take(id.to_bytes().into()),
            Action::Delete(id) => order::Action::Delete(id.to_bytes().into()),
            Action::Lend(id) => order::Action::Lend(id.to_bytes().into()),
            Action::Recall(id) => order::Action::Recall(id.to_bytes().into()),
            Action::Revert(id) => order::Action::Revert(id.to_bytes().into()),
            Action::Retire => order::Action::Retire(Nothing {}),
        };
        let cue = order.cue.map(|cue| match cue {
            Cue::Arm => order::Cue::Arm(Nothing {}),
            Cue::Cut => order::Cue::Cut(Nothing {}),
            Cue::Release(epoch) => order::Cue::Release(epoch.0),
            Cue::Abort => order::Cue::Abort(Nothing {}),
        });
        Self { number: order.number.0, action: Some(action), cue }
    }
}

impl TryFrom<v1::Order> for Order {
    type Error = ConvertError;

    fn try_from(order: v1::Order) -> Result<Self, ConvertError> {
        let id = |bytes: Vec<u8>| id_from_wire("a snapshot id", &bytes, SnapshotId::from_bytes);
        let action = match order.action.ok_or(ConvertError::Missing("an order's action"))? {
            order::Action::Take(bytes) => Action::Take(id(bytes)?),
            order::Action::Delete(bytes) => Action::Delete(id(bytes)?),
            order::Action::Lend(bytes) => Action::Lend(id(bytes)?),
            order::Action::Recall(bytes) => Action::Recall(id(bytes)?),
            order::Action::Revert(bytes) => Action::Revert(id(bytes)?),
            order::Action::Retire(_) => Action::Retire,
        };
        let cue = order.cue.map(|cue| match cue {
            order::Cue::Arm(_) => Cue::Arm,
            order::Cue::Cut(_) => Cue::Cut,
            order::Cue::Release(epoch) => Cue::Release(Epoch(epoch)),
            order::Cue::Abort(_) => Cue::Abort,
        });
        Ok(Self { number: OrderNumber(order.number), action, cue })
    }
}

impl From<&Progress> for v1::Progress {
    fn from(progress: &Progress) -> Self {
        let outcomes = progress.outcomes.iter().map(|(number, outcome)| {
            let outcome = match outcome {
                Outcome::Taken => outcome::Outcome::Taken(outcome::Taken {}),
                Outcome::Lent(image) => outcome::Outcome::Lent(image.clone()),
                Outcome::Missed(why) => outcome::Outcome::Missed(one_line(why)),
            };
            (number.0, progress::Outcome { outcome: Some(outcome) })
        });
        Self {
            epoch: progress.epoch.0,
            orders_done: progress.orders_done.0,
            outcomes: outcomes.collect(),
            poise: progress.poise.map(|(number, poise)| match poise {
                Poise::Armed => progress::Poise::Armed(number.0),
                Poise::Holding => progress::Poise::Holding(number.0),
            }),
            barred: progress.barred,
            borrows: progress.borrows,
            borrowed_bytes: progress.borrowed_bytes,
            coded_as: progress.coded_as.map(Into::into),
            miscoded_bytes: progress.miscoded_bytes,
        }
    }
}

impl TryFrom<v1::Progress> for Progress {
    type Error = ConvertError;

    fn try_from(progress: v1::Progress) -> Result<Self, ConvertError> {
        at_most("outcomes", progress.outcomes.len(), MAX_ORDERS)?;
        let outcomes = progress.outcomes.into_iter().map(|(number, outcome)| {
            let outcome = match outcome.outcome.ok_or(ConvertError::Missing("an order's outcome"))? {
                outcome::Outcome::Taken(_) => Outcome::Taken,
                outcome::Outcome::Lent(image) if image.len() > MAX_ROOT_BYTES => {
                    return Err(ConvertError::Length("an image"));
                }
                outcome::Outcome::Lent(image) => Outcome::Lent(image),
                outcome::Outcome::Missed(why) => Outcome::Missed(one_line(&why)),
            };
            Ok((OrderNumber(number), outcome))
        });
        if progress.orders_done >= 1 << 63 {
            return Err(ConvertError::Range("an order's number"));
        }
        Ok(Self {
            epoch: Epoch(progress.epoch),
            orders_done: OrderNumber(progress.orders_done),
            outcomes: outcomes.collect::<Result<_, _>>()?,
            poise: progress.poise.map(|poise| match poise {
                progress::Poise::Armed(number) => (OrderNumber(number), Poise::Armed),
                progress::Poise::Holding(number) => (OrderNumber(number), Poise::Holding),
            }),
            barred: progress.barred,
            borrows: progress.borrows,
            borrowed_bytes: progress.borrowed_bytes,
            coded_as: progress.coded_as.map(TryInto::try_into).transpose()?,
            miscoded_bytes: progress.miscoded_bytes,
        })
    }
}
