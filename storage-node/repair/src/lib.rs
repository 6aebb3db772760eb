//! Keeping one device's shards whole and where the cluster map wants them. It knows no volume.
//!
//! - Shards never change, so work that is cut short is simply done again, without what was finished.
//! - A strip is trusted by its checksum, or else by agreeing with more strips than are needed to make it.
//! - A shard leaves a device only when the map gives its slot to others alone.

mod handover;
mod rebuild;
mod row;
mod scrub;
mod throttle;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use varve_device::DeviceStore;
use varve_io::{Runtime, Signal, Time};
use varve_peer::Peers;
use varve_types::{CopyReport, DeviceId, Generation, GroupId, ScrubReport};

use crate::throttle::Throttle;

/// One for each device of a node.
pub struct Keeper {
    peers: Rc<Peers>,
    store: Rc<DeviceStore>,
    throttle: Throttle,
    copies: RefCell<BTreeMap<GroupId, CopyReport>>,
    /// For each of `copies` that has met a shard which only its owner can save, when it stops waiting for that.
    owner_deadlines: RefCell<BTreeMap<(GroupId, Generation), Time>>,
    scrub_order: Cell<Option<u64>>,
    scrub_ordered: Signal,
    scrub: Cell<Option<ScrubReport>>,
    /// Called when a copy or a scrub changes its state, which the control plane should hear at once.
    news: Rc<dyn Fn()>,
}

impl Keeper {
    pub fn start(peers: Rc<Peers>, store: Rc<DeviceStore>, memory_bytes: u64, news: Rc<dyn Fn()>) -> Rc<Self> {
        let throttle = Throttle::new(peers.runtime().clone(), memory_bytes);
        let (copies, owner_deadlines, scrub_order, scrub_ordered, scrub) = Default::default();
        let keeper =
            Rc::new(Self { peers, store, throttle, copies, owner_deadlines, scrub_order, scrub_ordered, scrub, news });
        keeper.runtime().spawn(keeper.clone().follow_map());
        keeper.runtime().spawn(keeper.clone().mend_suspects());
        keeper.runtime().spawn(keeper.clone().scrub_when_ordered());
        keeper
    }

    fn runtime(&self) -> &Rc<dyn Runtime> {
        self.peers.runtime()
    }

    fn device(&self) -> DeviceId {
        self.store.label().device
    }

    /// Any other pass than this one ends.
    pub fn order_scrub(&self, pass: Option<u64>) {
        self.scrub_order.set(pass);
        self.scrub_ordered.notify();
    }

    pub fn copies(&self) -> Vec<CopyReport> {
        self.copies.borrow().values().cloned().collect()
    }

    pub fn scrub(&self) -> Option<ScrubReport> {
        self.scrub.get().filter(|report| self.scrub_order.get() == Some(report.pass))
    }
}
