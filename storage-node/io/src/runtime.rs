//! The clock, the task queue and the source of randomness.

use std::{
    future::poll_fn,
    ops::{Add, Sub},
    pin::pin,
    task::Poll,
    time::Duration,
};

use futures_util::future::{Either, select};

use crate::LocalFuture;

/// A reading of the boot-time clock, which goes on while the machine is suspended. Comparable on one node only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is later.
    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

pub trait Runtime {
    /// Read afresh on every call: leases depend on it.
    fn now(&self) -> Time;

    /// When the input that is being handled came in. It costs no reading of the clock, and is too early for a deadline.
    fn turn_began(&self) -> Time {
        self.now()
    }

    fn sleep_until(&self, deadline: Time) -> LocalFuture<'static, ()>;

    /// Runs `task` to its end. Tasks run in the order in which they were woken.
    fn spawn_boxed(&self, task: LocalFuture<'static, ()>);

    /// Lets work gather into a batch. That takes a turn of the ready tasks, and on a busy reactor also a short wait
    /// for the input that has arrived meanwhile.
    fn lull(&self) -> LocalFuture<'static, ()> {
        Box::pin(yield_now())
    }

    /// For long chores. Unlike [`yield_now`], this also lets I/O be submitted and completed.
    fn give_way(&self) -> LocalFuture<'static, ()> {
        Box::pin(yield_now())
    }

    /// Looks for input without sleeping for `span` from now, in place of what an earlier call asked for.
    fn stay_awake(&self, _span: Duration) {}

    /// Fast, and good enough for placement and jitter.
    fn random(&self) -> u64;

    /// Unpredictable, for nonces and challenges.
    fn fill_secret(&self, bytes: &mut [u8]);
}

impl dyn Runtime {
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawn_boxed(Box::pin(task));
    }

    pub fn sleep(&self, span: Duration) -> LocalFuture<'static, ()> {
        self.sleep_until(self.now() + span)
    }

    /// `None` if `work` did not finish within `span`; it is then dropped.
    pub async fn timeout<T>(&self, span: Duration, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), self.sleep(span)).await {
            Either::Left((value, _)) => Some(value),
            Either::Right(_) => None,
        }
    }
}

/// Lets every task that is ready run first. This is how work gathers into batches.
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
