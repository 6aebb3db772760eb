//! A head's plan, and its progress with that.

use varve_types::{
    Action, Answer, Cue, Epoch, Extents, Inquiry, InquiryId, Order, OrderNumber, Outcome, Plan, Poise, Progress,
    SnapshotId, Transfer,
};

use super::{ConvertError, at_most, id_from_wire, transfers};
use crate::{
    limits::{MAX_ORDERS, MAX_ROOT_BYTES},
    names::one_line,
    v1::{
        self,
        order::{self, Nothing},
        progress::{self, outcome},
    },
};

fn snapshot_id(bytes: Vec<u8>) -> Result<SnapshotId, ConvertError> {
    id_from_wire("a snapshot id", &bytes, SnapshotId::from_bytes)
}

fn answer_to_wire(answer: &Answer) -> v1::Answer {
    match answer {
        Ok(Extents { ranges, resume_at }) => {
            let blocks = ranges.iter().map(|range| v1::Range { start: range.start, end: range.end }).collect();
            v1::Answer { failure: None, blocks, resume_at: *resume_at }
        }
        Err(why) => v1::Answer { failure: Some(one_line(why)), ..Default::default() },
    }
}

fn answer_from_wire(v1::Answer { failure, blocks, resume_at }: v1::Answer) -> Result<Answer, ConvertError> {
    at_most("extents", blocks.len(), Extents::MAX_RANGES)?;
    let ranges = blocks.into_iter().map(|range| range.start..range.end).collect();
    Ok(failure.map_or(Ok(Extents { ranges, resume_at }), |why| Err(one_line(&why))))
}

impl From<&Plan> for v1::Plan {
    fn from(Plan { orders, flatten, inquiries, keep_open, barred, transfers, label }: &Plan) -> Self {
        let inquiry = |(id, &Inquiry { snapshot, base, from_block }): (&InquiryId, _)| {
            (
                id.0,
                v1::Inquiry {
                    snapshot: snapshot.to_bytes().into(),
                    base: base.map(|id| id.to_bytes().into()),
                    from_block,
                },
            )
        };
        Self {
            inquiries: inquiries.iter().map(inquiry).collect(),
            orders: orders.iter().map(Into::into).collect(),
            flatten: *flatten,
            keep_open: *keep_open,
            barred: *barred,
            transfers: transfers.iter().map(transfers::to_wire).collect(),
            label: label.to_vec(),
        }
    }
}

impl TryFrom<v1::Plan> for Plan {
    type Error = ConvertError;

    fn try_from(plan: v1::Plan) -> Result<Self, ConvertError> {
        let v1::Plan { orders, flatten, inquiries, keep_open, barred, transfers, label } = plan;
        at_most("transfers", transfers.len(), Transfer::MAX_OPEN)?;
        at_most("bytes of a label", label.len(), Plan::MAX_LABEL_BYTES)?;
        at_most("orders", orders.len(), MAX_ORDERS + 1)?;
        if !orders.is_sorted_by(|a, b| a.number < b.number) {
            return Err(ConvertError::Range("an order's number"));
        }
        at_most("inquiries", inquiries.len(), Inquiry::MAX_OPEN)?;
        let inquiry = |(id, v1::Inquiry { snapshot, base, from_block })| {
            Ok((
                InquiryId(id),
                Inquiry { snapshot: snapshot_id(snapshot)?, base: base.map(snapshot_id).transpose()?, from_block },
            ))
        };
        Ok(Self {
            inquiries: inquiries.into_iter().map(inquiry).collect::<Result<_, ConvertError>>()?,
            orders: orders.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            flatten,
            keep_open,
            barred,
            transfers: transfers.into_iter().map(transfers::from_wire).collect::<Result<_, _>>()?,
            label: label.into(),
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
        let action = match order.action.ok_or(ConvertError::Missing("an order's action"))? {
            order::Action::Take(bytes) => Action::Take(snapshot_id(bytes)?),
            order::Action::Delete(bytes) => Action::Delete(snapshot_id(bytes)?),
            order::Action::Lend(bytes) => Action::Lend(snapshot_id(bytes)?),
            order::Action::Recall(bytes) => Action::Recall(snapshot_id(bytes)?),
            order::Action::Revert(bytes) => Action::Revert(snapshot_id(bytes)?),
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
            locked: progress.is_locked,
            transfers: progress.transfers.iter().map(transfers::report_to_wire).collect(),
            answers: progress.answers.iter().map(|(id, answer)| (id.0, answer_to_wire(answer))).collect(),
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
        at_most("transfers", progress.transfers.len(), Transfer::MAX_OPEN)?;
        at_most("answers", progress.answers.len(), Inquiry::MAX_OPEN)?;
        let answers = progress.answers.into_iter().map(|(id, answer)| Ok((InquiryId(id), answer_from_wire(answer)?)));
        if progress.orders_done >= 1 << 63 {
            return Err(ConvertError::Range("an order's number"));
        }
        Ok(Self {
            epoch: Epoch(progress.epoch),
            orders_done: OrderNumber(progress.orders_done),
            outcomes: outcomes.collect::<Result<_, _>>()?,
            is_locked: progress.locked,
            transfers: progress.transfers.into_iter().map(transfers::report_from_wire).collect::<Result<_, _>>()?,
            answers: answers.collect::<Result<_, ConvertError>>()?,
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
