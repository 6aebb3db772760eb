//! What a volume's head is asked to do beside serving it, and how far it has got.
//!
//! Orders are carried out in turn, and each once: the volume's root holds the number of the last. The control plane
//! repeats an order until a head reports it done, which it does only once a checkpoint says so.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{Answer, Epoch, Inquiry, InquiryId, Scheme, SnapshotId, Transfer, TransferId, TransferReport};

/// Counts a volume's orders from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OrderNumber(pub u64);

/// The control plane stores these, so a new variant goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Take(SnapshotId),
    /// The only way in which a snapshot ends.
    Delete(SnapshotId),
    /// All that the snapshot shows stays where it is from now on, so that clones can read it.
    Lend(SnapshotId),
    Recall(SnapshotId),
    Revert(SnapshotId),
    /// The volume is deleted, and only its snapshots are kept.
    Retire,
}

/// Makes several volumes take their snapshots at one point in their hosts' history. Each holds back acknowledgements
/// from its own cut until all have cut, so no write in one snapshot can depend on a write that another lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cue {
    /// Get ready to cut without delay.
    Arm,
    Cut,
    /// All held at once, this volume in that epoch. A head of any other has missed the moment.
    Release(Epoch),
    Abort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order {
    pub number: OrderNumber,
    pub action: Action,
    /// Set for taking one of a group of snapshots.
    pub cue: Option<Cue>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// In ascending order.
    pub orders: Vec<Order>,
    /// Copy what the volume reads from the one that it was cloned from.
    pub flatten: bool,
    pub inquiries: BTreeMap<InquiryId, Inquiry>,
    /// It has work to do, and stays open without hosts.
    pub keep_open: bool,
    /// It takes no writes: nothing is to write to it, or it is about to be reverted.
    pub barred: bool,
    pub transfers: BTreeMap<TransferId, Transfer>,
    /// What the control plane would need to know the volume again. Its root holds these bytes as they are.
    pub label: Arc<[u8]>,
}

impl Plan {
    /// With it, the largest root still fits in a journal record.
    pub const MAX_LABEL_BYTES: usize = 32 << 10;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Taken,
    /// What a clone starts from. It is opaque to the control plane.
    Lent(Vec<u8>),
    /// The order changed nothing, for this reason.
    Missed(String),
}

/// Where a head stands with an order that has a [`Cue`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poise {
    Armed,
    Holding,
}

/// What an open volume says of its plan. `orders_done`, `borrows` and `coded_as` are durable, so they hold even if
/// the head has been deposed since.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub epoch: Epoch,
    pub orders_done: OrderNumber,
    /// Of the plan's orders to take and to lend that are done, and of reverts that were missed. Images are large, so only
    /// the first few are given.
    pub outcomes: BTreeMap<OrderNumber, Outcome>,
    pub poise: Option<(OrderNumber, Poise)>,
    pub barred: bool,
    /// It is encrypted, and its head lacks the key.
    pub is_locked: bool,
    pub answers: BTreeMap<InquiryId, Answer>,
    /// Whether it reads another volume's segments.
    pub borrows: bool,
    /// An upper bound of what flattening has yet to copy.
    pub borrowed_bytes: u64,
    /// Set once all its segments have had this scheme.
    pub coded_as: Option<Scheme>,
    /// In segments with another scheme than the volume's.
    pub miscoded_bytes: u64,
    pub transfers: BTreeMap<TransferId, TransferReport>,
}
