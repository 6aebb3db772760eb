//! Letting a higher class go first.
//!
//! A command's delay comes from those that are ahead of it in the reactor, on the links and on the devices, and none of
//! these can be overtaken. So while a class is in use, those below it get one command at a time between them.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio::sync::Mutex;
use varve_io::{Issuer, Runtime, Signal, Time};
use varve_types::PriorityClass;

/// For so long after its last command a class counts as in use.
const LINGER: Duration = Duration::from_millis(200);
/// A command that waits for a device does not hold up other volumes for longer.
const LONGEST_TURN: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Precedence {
    /// Until when each class counts as in use. It is kept only for those that have another below them.
    in_use_until: [Cell<Time>; 3],
    pub(super) lowest: Cell<PriorityClass>,
    line: Mutex<()>,
    /// Counts the turns, and says whether the latest is still under way.
    turn: Cell<(u64, bool)>,
    ended: Signal,
}

pub(super) struct Turn(Rc<Precedence>, u64);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.turn.update(|(latest, is_open)| (latest, is_open && latest != self.1));
        self.0.ended.notify();
    }
}

impl Precedence {
    /// Notes a command, and says whether it has to take a turn.
    pub(super) fn must_yield(&self, class: PriorityClass, runtime: &Rc<dyn Runtime>) -> bool {
        if class > self.lowest.get() {
            self.in_use_until[class as usize].set(runtime.now() + LINGER);
        }
        self.is_outranked(class, runtime)
    }

    fn is_outranked(&self, class: PriorityClass, runtime: &Rc<dyn Runtime>) -> bool {
        let mut higher = self.in_use_until[class as usize + 1..].iter().map(Cell::get);
        higher.any(|until| until != Time::default() && runtime.now() < until)
    }

    pub(super) async fn take_turn(
        self: &Rc<Self>,
        class: PriorityClass,
        runtime: &Rc<dyn Runtime>,
        issuer: &Issuer,
    ) -> Option<Turn> {
        if !self.must_yield(class, runtime) {
            return None;
        }
        let _first_in_line = self.line.lock().await;
        if !self.is_outranked(class, runtime) || issuer.is_revoked() {
            return None;
        }
        runtime.timeout(LONGEST_TURN, self.ended.wait_until(|| !self.turn.get().1)).await;
        self.turn.update(|(latest, _)| (latest + 1, true));
        Some(Turn(self.clone(), self.turn.get().0))
    }
}
