//! Letting a higher class go first.
//!
//! A command's delay comes from those that are ahead of it in the reactor, on the links and on the devices, and none of
//! these can be overtaken. So while a class is in use, those below it get one command at a time between them, and
//! while it is busy, most of its commands meet none of theirs.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio::sync::Mutex;
use varve_io::{Issuer, Runtime, Signal, Time};
use varve_types::PriorityClass;

/// For so long after its last command a class counts as in use.
const LINGER: Duration = Duration::from_millis(200);
/// A command that waits for a device does not hold up other volumes for longer.
const LONGEST_TURN: Duration = Duration::from_millis(10);
/// Between two turns of the lower classes, a busy class gets this many commands through.
const HEAD_START: u32 = 6;
/// A class is busy for so long after a command, and its head start lasts no longer.
const LULL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Precedence {
    /// When each class last had a command. It is kept only for those that have another below them.
    last_command: [Cell<Option<Time>>; 3],
    pub(super) lowest: Cell<PriorityClass>,
    line: Mutex<()>,
    /// Counts the turns, and says whether the latest is still under way.
    turn: Cell<(u64, bool)>,
    head_start_left: Cell<u32>,
    changed: Signal,
}

pub(super) struct Turn(Rc<Precedence>, u64);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.turn.update(|(latest, is_open)| (latest, is_open && latest != self.1));
        self.0.head_start_left.set(HEAD_START);
        self.0.changed.notify();
    }
}

impl Precedence {
    /// Notes a command, and says whether it has to take a turn.
    pub(super) fn must_yield(&self, class: PriorityClass, runtime: &Rc<dyn Runtime>) -> bool {
        let is_outranked = self.has_higher_within(LINGER, class, runtime);
        if class > self.lowest.get() {
            self.last_command[class as usize].set(Some(runtime.now()));
            if !is_outranked && self.head_start_left.replace(self.head_start_left.get().saturating_sub(1)) == 1 {
                self.changed.notify();
            }
        }
        is_outranked
    }

    fn has_higher_within(&self, span: Duration, class: PriorityClass, runtime: &Rc<dyn Runtime>) -> bool {
        self.last_command[class as usize + 1..].iter().filter_map(Cell::get).any(|at| runtime.now() - at < span)
    }

    pub(super) async fn take_turn(
        self: &Rc<Self>,
        class: PriorityClass,
        runtime: &Rc<dyn Runtime>,
        issuer: &Issuer,
    ) -> Option<Turn> {
        if !self.has_higher_within(LINGER, class, runtime) {
            return None;
        }
        let _first_in_line = self.line.lock().await;
        if !self.has_higher_within(LINGER, class, runtime) || issuer.is_revoked() {
            return None;
        }
        runtime.timeout(LONGEST_TURN, self.changed.wait_until(|| !self.turn.get().1)).await;
        if self.has_higher_within(LULL, class, runtime) {
            runtime.timeout(LULL, self.changed.wait_until(|| self.head_start_left.get() == 0)).await;
        }
        self.turn.update(|(latest, _)| (latest + 1, true));
        Some(Turn(self.clone(), self.turn.get().0))
    }
}
