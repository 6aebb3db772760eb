//! Staying awake for a host that sends its next command as soon as it has its answers.
//!
//! Waking a core that has gone to sleep takes as long as a read does. The reactor polls only after a host has just been
//! that prompt, so a slow or an idle one costs nothing.

use std::{cell::Cell, time::Duration};

use varve_io::{Runtime, Time};

/// A few times what waking costs. Sleeping through a longer gap adds little to it.
const PROMPT: Duration = Duration::from_micros(50);

/// One for each queue.
#[derive(Default)]
pub(super) struct Vigil {
    emptied_at: Cell<Time>,
    was_prompt: Cell<bool>,
}

impl Vigil {
    /// The queue's last command has been answered.
    pub(super) fn note_empty(&self, runtime: &dyn Runtime) {
        self.emptied_at.set(runtime.now());
        if self.was_prompt.get() {
            runtime.stay_awake(PROMPT);
        }
    }

    /// A command has come to the empty queue. What that waits for may need this core.
    pub(super) fn note_command(&self, runtime: &dyn Runtime) {
        self.was_prompt.set(runtime.turn_began() - self.emptied_at.get() < PROMPT);
        runtime.stay_awake(Duration::ZERO);
    }
}

#[cfg(test)]
mod tests {
    use varve_io::LocalFuture;

    use super::*;

    #[derive(Default)]
    struct Clock {
        now: Cell<Time>,
        awake_for: Cell<Duration>,
    }

    impl Runtime for Clock {
        fn now(&self) -> Time {
            self.now.get()
        }

        fn stay_awake(&self, span: Duration) {
            self.awake_for.set(span);
        }

        fn sleep_until(&self, _: Time) -> LocalFuture<'static, ()> {
            unreachable!()
        }

        fn spawn_boxed(&self, _: LocalFuture<'static, ()>) {
            unreachable!()
        }

        fn random(&self) -> u64 {
            unreachable!()
        }

        fn fill_secret(&self, _: &mut [u8]) {
            unreachable!()
        }
    }

    #[test]
    fn the_reactor_stays_awake_only_between_the_commands_of_a_prompt_host() {
        let (clock, vigil) = (Clock::default(), Vigil::default());
        for (gap_micros, is_prompt) in
            [(1_000_000, false), (20, true), (49, true), (50, false), (900, false), (5, true)]
        {
            clock.now.update(|now| now + Duration::from_micros(gap_micros));
            vigil.note_command(&clock);
            assert_eq!(clock.awake_for.get(), Duration::ZERO);
            clock.now.update(|now| now + Duration::from_micros(300));
            vigil.note_empty(&clock);
            assert_eq!(clock.awake_for.get(), if is_prompt { PROMPT } else { Duration::ZERO }, "after {gap_micros} µs");
        }
    }
}
