//! A controller's asynchronous events.
//!
//! A change stays pending until its notice is delivered, even if the host reads the log page first: Linux reads the
//! ANA log before it enables notices, and goes on using what it read.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, VecDeque},
};

use super::queue::Queue;
use crate::wire::{log::Notice, status::Status};

/// How many Asynchronous Event Requests may wait at once.
pub(super) const EVENT_REQUESTS: u8 = 4;

/// Sets of notices are masks of [`Notice::bit`].
#[derive(Default)]
pub(super) struct Events {
    pub(super) enabled: Cell<u32>,
    pending: Cell<u32>,
    /// Delivered, and held back from then on until the host reads the page.
    masked: Cell<u32>,
    pub(super) changed_namespaces: RefCell<BTreeSet<u32>>,
    requests: RefCell<VecDeque<u16>>,
}

impl Events {
    pub(super) fn raise(&self, notice: Notice) {
        self.pending.update(|pending| pending | notice.bit());
    }

    pub(super) fn add_request(&self, command: u16) -> Result<(), Status> {
        let mut requests = self.requests.borrow_mut();
        if requests.len() == usize::from(EVENT_REQUESTS) {
            return Err(Status::EVENT_LIMIT_EXCEEDED);
        }
        requests.push_back(command);
        Ok(())
    }

    /// Whether there was such a request.
    pub(super) fn remove_request(&self, command: u16) -> bool {
        let mut requests = self.requests.borrow_mut();
        requests.iter().position(|id| *id == command).and_then(|index| requests.remove(index)).is_some()
    }

    /// The host has read `page` without retaining its event.
    pub(super) fn acknowledge(&self, page: u8) {
        if let Some(notice) = Notice::ALL.into_iter().find(|notice| notice.page() == page) {
            self.masked.update(|masked| masked & !notice.bit());
            self.changed_namespaces.borrow_mut().retain(|_| notice != Notice::NamespaceChanged);
        }
    }

    /// Completes a request for each notice that is due.
    pub(super) fn deliver(&self, admin: &Queue) {
        let due = self.pending.get() & self.enabled.get() & !self.masked.get();
        for notice in Notice::ALL.into_iter().filter(|notice| due & notice.bit() != 0) {
            let Some(command) = self.requests.borrow_mut().pop_front() else { return };
            self.pending.update(|pending| pending & !notice.bit());
            self.masked.update(|masked| masked | notice.bit());
            admin.respond(command, Status::SUCCESS, notice.result().into());
        }
    }

    /// A controller reset drops the requests without completing them.
    pub(super) fn reset(&self) {
        self.enabled.set(0);
        self.masked.set(0);
        self.requests.take();
    }
}
