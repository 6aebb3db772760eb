//! Running the transfers of one open volume, and saying how far each has got.
//!
//! An attempt that fails is repeated from where it got to. Only what no wait can mend ends a transfer.

mod link;
mod parcels;
mod store;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    pin::pin,
    rc::{Rc, Weak},
    time::Duration,
};

use futures_util::future::select;
use varve_backup::StoreError;
use varve_format::Change;
use varve_io::{BlockError, Signal};
use varve_link::Server;
use varve_types::{Route, Transfer, TransferId, TransferReport, TransferState};
use varve_volume::{ExportError, Importer, Volume};

use crate::Node;

/// For each reactor. One of the store holds some 40 MiB, and a pull some 10.
pub(crate) const CONCURRENT_WITH_STORE: usize = 2;
pub(crate) const CONCURRENT_PULLS: usize = 4;
/// Of all offers together, with up to 4 MiB each.
pub(crate) const CONCURRENT_ANSWERS: usize = 8;
const FIRST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// Attempts in a row that find data missing or damaged, and get no further, before that is believed.
const DOUBTS: u32 = 8;

/// It crosses the network by position: add variants at the end.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
enum Setback {
    Passing(String),
    Doubtful(String),
    Final(String),
}

impl From<StoreError> for Setback {
    fn from(error: StoreError) -> Self {
        let text = error.to_string();
        match error {
            StoreError::Unavailable { .. } => Self::Passing(text),
            // A merge may have replaced the layer meanwhile.
            StoreError::Missing(_) | StoreError::Damaged { .. } => Self::Doubtful(text),
            StoreError::Denied { .. } | StoreError::Unusable(_) => Self::Final(text),
        }
    }
}

impl From<ExportError> for Setback {
    fn from(error: ExportError) -> Self {
        match &error {
            ExportError::Storage(cause) if cause.is_loss() => Self::Doubtful(error.to_string()),
            ExportError::Storage(_) => Self::Passing(error.to_string()),
            ExportError::NoSnapshot(_) | ExportError::Request => Self::Final(error.to_string()),
        }
    }
}

impl From<BlockError> for Setback {
    fn from(error: BlockError) -> Self {
        if error == BlockError::OutOfRange { Self::Final(error.to_string()) } else { Self::Passing(error.to_string()) }
    }
}

/// A transfer in one epoch.
struct Job {
    transfer: Transfer,
    volume: Rc<Volume>,
    /// Set if its route writes.
    importer: Option<Importer>,
    report: RefCell<TransferReport>,
    is_withdrawn: Cell<bool>,
    withdrawn: Signal,
}

impl Job {
    fn next_block(&self) -> u64 {
        self.report.borrow().next_block
    }

    async fn import(&self, changes: &[Change]) -> Result<(), BlockError> {
        self.volume.import(changes, self.importer.as_ref().expect("its route writes")).await
    }

    fn advance(&self, next_block: u64, bytes: u64) {
        let mut report = self.report.borrow_mut();
        (report.next_block, report.state) = (next_block, TransferState::Running);
        report.moved_bytes += bytes;
    }

    /// `setbacks` counts the attempts in a row that have got no further.
    async fn attempt(&self, node: &Node, setbacks: u32) -> Result<(), Setback> {
        let store = || self.transfer.store.as_ref().ok_or(Setback::Final("the cluster has no backup store".into()));
        let turns = if self.transfer.route.needs_store() { &node.store_turns } else { &node.pull_turns };
        let _turn = turns.acquire().await;
        match &self.transfer.route {
            Route::ToStore { snapshot, base } => store::back_up(self, store()?, *snapshot, *base).await,
            Route::FromStore { volume, backup } => store::restore(self, store()?, *volume, *backup).await,
            Route::Pull { address, volume, key, base } => {
                link::pull(self, link::dial(node, *address, *volume, key), *base, setbacks).await
            }
            Route::Offer { .. } => unreachable!("an offer only answers"),
        }
    }

    async fn run(&self, node: &Rc<Node>) {
        let (mut setbacks, mut doubts, mut furthest) = (0, 0, self.next_block());
        loop {
            let outcome = self.attempt(node, setbacks).await;
            if self.next_block() > furthest {
                (setbacks, doubts, furthest) = (0, 0, self.next_block());
            }
            doubts += u32::from(matches!(outcome, Err(Setback::Doubtful(_))));
            let state = match outcome {
                Ok(()) => TransferState::Done,
                Err(Setback::Doubtful(why)) if doubts >= DOUBTS => TransferState::Failed(why),
                Err(Setback::Passing(why) | Setback::Doubtful(why)) => TransferState::Waiting(why),
                Err(Setback::Final(why)) => TransferState::Failed(why),
            };
            let is_over = !matches!(state, TransferState::Waiting(_));
            self.report.borrow_mut().state = state;
            node.report_soon();
            if is_over {
                return;
            }
            node.runtime.sleep((FIRST_RETRY * (1 << setbacks.min(8))).min(LONGEST_RETRY)).await;
            setbacks = setbacks.saturating_add(1);
        }
    }
}

/// Withdraws the job when it is dropped.
struct Held {
    job: Rc<Job>,
    offer: Option<Rc<Server>>,
}

impl Drop for Held {
    fn drop(&mut self) {
        self.job.importer.iter().for_each(Importer::revoke);
        self.job.is_withdrawn.set(true);
        self.job.withdrawn.notify();
    }
}

pub(crate) struct Transfers {
    node: Weak<Node>,
    held: RefCell<BTreeMap<TransferId, Held>>,
}

impl Transfers {
    pub(crate) fn new(node: &Rc<Node>) -> Self {
        Self { node: Rc::downgrade(node), held: RefCell::default() }
    }

    pub(crate) fn follow(&self, volume: &Rc<Volume>, wanted: &BTreeMap<TransferId, Transfer>) {
        let (Some(node), mut before) = (self.node.upgrade(), self.held.take()) else { return };
        for (id, transfer) in wanted.iter().filter(|(_, transfer)| transfer.epoch == volume.epoch()) {
            let is_same = |job: &Job| {
                (&job.transfer.route, &job.transfer.store) == (&transfer.route, &transfer.store)
                    && Rc::ptr_eq(&job.volume, volume)
            };
            let held = match before.remove(id) {
                Some(held) if is_same(&held.job) => held,
                old => {
                    let next_block = old.map_or(0, |old| old.job.next_block()).max(transfer.from_block);
                    start(&node, volume, transfer, next_block)
                }
            };
            self.held.borrow_mut().insert(*id, held);
        }
    }

    pub(crate) fn end(&self) {
        self.held.take();
    }

    pub(crate) fn reports(&self) -> BTreeMap<TransferId, TransferReport> {
        self.held.borrow().iter().map(|(id, held)| (*id, held.job.report.borrow().clone())).collect()
    }

    pub(crate) fn offer(&self) -> Option<Rc<Server>> {
        self.held.borrow().values().find_map(|held| held.offer.clone())
    }
}

fn start(node: &Rc<Node>, volume: &Rc<Volume>, transfer: &Transfer, next_block: u64) -> Held {
    let job = Rc::new(Job {
        importer: transfer.route.writes().then(|| volume.importer()),
        transfer: transfer.clone(),
        volume: volume.clone(),
        report: RefCell::new(TransferReport { next_block, ..TransferReport::default() }),
        is_withdrawn: Cell::new(false),
        withdrawn: Signal::default(),
    });
    if let Route::Offer { snapshot, key } = &transfer.route {
        return Held { offer: Some(link::offer(node, &job, *snapshot, key)), job };
    }
    let (own, node) = (job.clone(), node.clone());
    node.runtime.clone().spawn(async move {
        select(pin!(own.withdrawn.wait_until(|| own.is_withdrawn.get())), pin!(own.run(&node))).await;
    });
    Held { job, offer: None }
}
