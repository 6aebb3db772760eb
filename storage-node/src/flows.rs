//! Counting the reads and writes of one volume.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use varve_io::{BlockError, Runtime, Time};
use varve_types::Flow;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write,
}

pub(crate) struct Flows {
    runtime: Rc<dyn Runtime>,
    counts: RefCell<[Flow; 2]>,
    /// When the paces were last taken, and the counts then.
    marked: Cell<(Time, [Flow; 2])>,
}

impl Flows {
    pub(crate) fn new(runtime: Rc<dyn Runtime>) -> Rc<Self> {
        Rc::new(Self { counts: RefCell::default(), marked: Cell::new((runtime.now(), Default::default())), runtime })
    }

    /// For a command that begins now.
    pub(crate) fn arrival(&self) -> Time {
        self.runtime.turn_began()
    }

    pub(crate) fn note<T>(&self, direction: Direction, bytes: u64, began: Time, outcome: &Result<T, BlockError>) {
        let flow = &mut self.counts.borrow_mut()[direction as usize];
        match outcome {
            Ok(_) => flow.note(bytes, self.runtime.now() - began),
            // The host sends it again, by another path.
            Err(BlockError::NotServing) => {}
            Err(_) => flow.errors += 1,
        }
    }

    pub(crate) fn take_paces(&self) {
        let (now, mut counts) = (self.runtime.now(), self.counts.borrow_mut());
        let (then, before) = self.marked.replace((now, *counts));
        for (flow, before) in counts.iter_mut().zip(before) {
            flow.pace = flow.since(&before).unwrap_or_default().pace_over(now - then);
        }
    }

    /// Reads, then writes.
    pub(crate) fn counts(&self) -> [Flow; 2] {
        *self.counts.borrow()
    }
}
