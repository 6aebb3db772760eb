//! Timers are entries in a map, and cost no system call. The earliest one limits the ring's wait.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use nix::time::ClockId;
use varve_io::Time;

pub(crate) fn now() -> Time {
    Time(ClockId::CLOCK_BOOTTIME.now().expect("every kernel with io_uring has the boot-time clock").into())
}

/// The deadline, then the order of creation.
type Key = (Time, u64);

pub(crate) struct Timers {
    waiting: RefCell<BTreeMap<Key, Waker>>,
    next_serial: Cell<u64>,
    /// Spares each poll a reading of the clock. What has fallen due since is woken after this turn.
    last_turn: Cell<Time>,
}

impl Timers {
    pub(crate) fn new() -> Self {
        Self { waiting: RefCell::default(), next_serial: Cell::new(0), last_turn: Cell::new(now()) }
    }

    pub(crate) fn sleep_until(self: &Rc<Self>, deadline: Time) -> Sleep {
        Sleep { timers: self.clone(), key: (deadline, self.next_serial.replace(self.next_serial.get() + 1)) }
    }

    pub(crate) fn last_turn(&self) -> Time {
        self.last_turn.get()
    }

    pub(crate) fn next_turn(self: &Rc<Self>) -> Sleep {
        self.sleep_until(self.last_turn.get() + Duration::from_nanos(1))
    }

    pub(crate) fn until_next(&self) -> Option<Duration> {
        self.waiting.borrow().first_key_value().map(|((deadline, _), _)| *deadline - now())
    }

    pub(crate) fn wake_due(&self, now: Time) {
        self.last_turn.set(now);
        let mut waiting = self.waiting.borrow_mut();
        while let Some(first) = waiting.first_entry().filter(|first| first.key().0 <= now) {
            first.remove().wake();
        }
    }
}

pub(crate) struct Sleep {
    timers: Rc<Timers>,
    key: Key,
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.timers.last_turn.get() >= self.key.0 {
            return Poll::Ready(());
        }
        let mut waiting = self.timers.waiting.borrow_mut();
        let waker = context.waker();
        waiting.entry(self.key).and_modify(|known| known.clone_from(waker)).or_insert_with(|| waker.clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.timers.waiting.borrow_mut().remove(&self.key);
    }
}
