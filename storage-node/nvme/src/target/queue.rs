//! The completion side of a queue, and how long its host has kept the target waiting.

use std::{cell::Cell, rc::Rc, time::Duration};

use bytes::Bytes;
use varve_io::{Runtime, Time};

use crate::{
    transport::Sender,
    wire::{
        command::{Completion, Connect},
        pdu::{Header, Transfer},
        status::Status,
    },
};

/// Unsent output beyond which a reader takes no further command, not counting data that the budget covers.
pub(super) const BACKLOG_BYTES: u64 = 64 << 10;

pub(super) struct Queue {
    pub(super) id: u16,
    pub(super) sender: Rc<Sender>,
    last_entry: u16,
    /// `None` without flow control.
    head: Cell<Option<u16>>,
    /// Transfers that hold a buffer and wait for the host.
    host_waits: Cell<u32>,
    last_progress: Cell<Time>,
    /// The reader waits for the budget, so a silence is not the host's fault.
    throttled: Cell<bool>,
}

impl Queue {
    /// The queue as it is once its Connect has been consumed.
    pub(super) fn new(sender: Rc<Sender>, connect: &Connect) -> Self {
        let queue = Self {
            id: connect.queue,
            sender,
            last_entry: connect.last_entry,
            head: Cell::new(connect.flow_control.then_some(0)),
            host_waits: Cell::new(0),
            last_progress: Cell::default(),
            throttled: Cell::new(false),
        };
        queue.consume_entry();
        queue
    }

    pub(super) fn entries(&self) -> u32 {
        u32::from(self.last_entry) + 1
    }

    pub(super) fn consume_entry(&self) {
        self.head.update(|head| head.map(|head| if head == self.last_entry { 0 } else { head + 1 }));
    }

    pub(super) fn respond(&self, command: u16, status: Status, result: u64) {
        let completion = Completion {
            result: result.into(),
            queue_head: self.head.get().unwrap_or(u16::MAX).into(),
            queue: self.id.into(),
            command: command.into(),
            status: status.to_field().into(),
        };
        self.sender.send(&Header::Response(completion), &[]);
    }

    /// Completes a command successfully with `len` bytes of data.
    pub(super) fn respond_with_data(&self, command: u16, len: u32, parts: &[Bytes]) {
        assert_eq!(parts.iter().map(Bytes::len).sum::<usize>(), len as usize, "a read returns what was asked for");
        // Only a response reports the queue's head, so it may be left out only without flow control.
        let success = self.head.get().is_none();
        let transfer = Transfer::new(command, 0, 0, len);
        self.sender.send(&Header::ControllerData { transfer, last: true, success }, parts);
        if !success {
            self.respond(command, Status::SUCCESS, 0);
        }
    }

    /// Runs `wait`, whose end depends on the host alone, under the stall timeout.
    pub(super) async fn wait_for_host<T>(&self, runtime: &dyn Runtime, wait: impl Future<Output = T>) -> T {
        if self.host_waits.replace(self.host_waits.get() + 1) == 0 {
            self.last_progress.set(runtime.now());
        }
        let value = wait.await;
        self.host_waits.update(|waits| waits - 1);
        self.last_progress.set(runtime.now());
        value
    }

    /// Runs `wait`, during which the reader takes nothing from the host, with the stall timeout suspended.
    pub(super) async fn throttle<T>(&self, runtime: &dyn Runtime, wait: impl Future<Output = T>) -> T {
        self.throttled.set(true);
        let value = wait.await;
        self.throttled.set(false);
        self.last_progress.set(runtime.now());
        value
    }

    pub(super) fn stalled_for(&self, now: Time) -> Duration {
        if self.host_waits.get() == 0 || self.throttled.get() { Duration::ZERO } else { now - self.last_progress.get() }
    }
}
