//! Holding batches back while input keeps coming.
//!
//! A message to a peer costs both ends far more than one more request in it does. So a busy reactor looks for further
//! input before it lets a batch go. It never sleeps for that, and a reactor with little to do does not look.

use std::{cell::Cell, time::Duration};

use varve_io::{Signal, Time};

/// A turn that serves a single command polls fewer tasks.
const BUSY_POLLS: usize = 8;
/// Ends the wait where the input never lets up.
const LONGEST_WAIT: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Unwanted,
    /// Since the end of a turn, or else from within this one.
    Wanted(Option<Time>),
    /// This turn follows a lull, so what one batch hands to the next does not wait again.
    Over,
}

#[derive(Default)]
pub(crate) struct Lulls {
    phase: Cell<Phase>,
    count: Cell<u64>,
    came: Signal,
}

impl Lulls {
    pub(crate) fn is_wanted(&self) -> bool {
        matches!(self.phase.get(), Phase::Wanted(_))
    }

    pub(crate) async fn wait(&self, polls_in_turn: usize) {
        if self.phase.get() == Phase::Unwanted && polls_in_turn >= BUSY_POLLS {
            self.phase.set(Phase::Wanted(None));
        }
        if self.is_wanted() {
            let seen = self.count.get();
            self.came.wait_until(|| self.count.get() != seen).await;
        }
    }

    /// Called between two turns.
    pub(crate) fn note_turn(&self, now: Time, has_input: bool) {
        self.phase.update(|phase| match phase {
            Phase::Wanted(since) if has_input && now - since.unwrap_or(now) < LONGEST_WAIT => {
                Phase::Wanted(since.or(Some(now)))
            }
            Phase::Wanted(_) => Phase::Over,
            Phase::Unwanted | Phase::Over => Phase::Unwanted,
        });
        if self.phase.get() == Phase::Over {
            self.count.update(|count| count + 1);
            self.came.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn only_a_busy_turn_waits_and_only_until_the_input_pauses() {
        let (lulls, now) = (Lulls::default(), Time::default());
        assert_eq!(lulls.wait(BUSY_POLLS - 1).now_or_never(), Some(()));
        let mut waiting = pin!(lulls.wait(BUSY_POLLS));
        for has_input in [true, true, false] {
            assert_eq!(waiting.as_mut().now_or_never(), None);
            lulls.note_turn(now, has_input);
        }
        assert_eq!(lulls.wait(BUSY_POLLS).now_or_never(), Some(()), "the next stage waits again");
        // A long queue of tasks may keep the waiter from running until another lull is wanted.
        lulls.note_turn(now, true);
        assert_eq!(lulls.wait(BUSY_POLLS).now_or_never(), None);
        assert_eq!(waiting.now_or_never(), Some(()));
    }

    #[test]
    fn endless_input_holds_a_batch_for_a_bounded_time() {
        let lulls = Lulls::default();
        let mut waiting = pin!(lulls.wait(BUSY_POLLS));
        for quarter in 0..=4 {
            assert_eq!(waiting.as_mut().now_or_never(), None);
            lulls.note_turn(Time(LONGEST_WAIT * quarter / 4), true);
        }
        assert_eq!(waiting.now_or_never(), Some(()));
    }
}
