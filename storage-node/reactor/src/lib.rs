//! A single-threaded executor on io_uring, with one ring for its sockets, devices and timers.
//!
//! A turn polls the ready tasks, then makes one system call that submits all they asked for and, if no task is
//! ready, sleeps until a completion or the next timer. Nothing ticks, so an idle reactor costs nothing.
//!
//! When a process is killed, the kernel ends the operations of its ring afterwards. Until then they keep their
//! files open, so a device's lock can outlast the process briefly. A listening port does not.

#![expect(unsafe_code, reason = "the kernel uses buffers after the call that submits them has returned")]

mod disk;
mod executor;
mod lull;
mod network;
mod ring;
mod setup;
mod stream;
#[cfg(test)]
mod tests;
mod timers;

use std::{
    cell::{Cell, RefCell},
    fs::File,
    io,
    os::fd::OwnedFd,
    pin::pin,
    rc::Rc,
    task::Poll,
    time::Duration,
};

pub use setup::ReactorError;
use varve_io::{Disk, LocalFuture, Network, Runtime, Stream, Time, yield_now};

use crate::{disk::RingDisk, executor::Executor, lull::Lulls, network::RingNetwork, ring::Ring, timers::Timers};

/// Long enough to gather a batch, and short enough that busy tasks hold up I/O and timers only briefly.
const TURN_POLLS: usize = 256;

/// Belongs to the thread that made it. Dropping it drops its tasks and waits for the device I/O under way.
pub struct Reactor {
    ring: Rc<Ring>,
    runtime: Rc<RingRuntime>,
    network: Rc<RingNetwork>,
}

impl Reactor {
    pub fn new() -> Result<Self, ReactorError> {
        let ring = Rc::new(Ring::new(setup::open_ring()?));
        let seed = getrandom::u64().map_err(ReactorError::NoEntropy)?;
        let runtime = Rc::new(RingRuntime {
            executor: Executor::start(ring.clone()).map_err(ReactorError::Setup)?,
            timers: Rc::new(Timers::new()),
            lulls: Rc::default(),
            awake_until: Cell::default(),
            rng: RefCell::new(fastrand::Rng::with_seed(seed)),
        });
        Ok(Self { network: Rc::new(RingNetwork::new(ring.clone())), ring, runtime })
    }

    /// Runs tasks and I/O until `future` ends. Spawned tasks stay as they are, and go on in the next call.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let RingRuntime { executor, timers, lulls, awake_until, .. } = &*self.runtime;
        let mut future = pin!(future);
        let session = executor.enter();
        timers.wake_due(timers::now());
        loop {
            if let Poll::Ready(value) = session.run(TURN_POLLS, future.as_mut()) {
                self.ring.turn(Some(Duration::ZERO));
                return value;
            }
            let may_sleep =
                !executor.has_ready_tasks() && !lulls.is_wanted() && awake_until.get() <= timers.last_turn();
            let completions = self.ring.turn(if may_sleep { timers.until_next() } else { Some(Duration::ZERO) });
            let now = timers::now();
            timers.wake_due(now);
            lulls.note_turn(now, completions > 0);
        }
    }

    pub fn runtime(&self) -> Rc<dyn Runtime> {
        self.runtime.clone()
    }

    pub fn network(&self) -> Rc<dyn Network> {
        self.network.clone()
    }

    /// Goes on with a connection that another reactor has [detached](Stream::detach).
    pub fn attach(&self, socket: OwnedFd) -> io::Result<Rc<dyn Stream>> {
        self.network.attach(socket)
    }

    /// `file` is open with `O_DIRECT`. It closes once the disk is dropped and its last operation has completed.
    pub fn disk(&self, file: File, size_bytes: u64) -> Rc<dyn Disk> {
        Rc::new(RingDisk::new(self.ring.clone(), file, size_bytes))
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.runtime.executor.stop();
        self.ring.drain();
    }
}

struct RingRuntime {
    executor: Rc<Executor>,
    timers: Rc<Timers>,
    lulls: Rc<Lulls>,
    awake_until: Cell<Time>,
    rng: RefCell<fastrand::Rng>,
}

impl Runtime for RingRuntime {
    fn now(&self) -> Time {
        timers::now()
    }

    fn turn_began(&self) -> Time {
        self.timers.last_turn()
    }

    fn sleep_until(&self, deadline: Time) -> LocalFuture<'static, ()> {
        Box::pin(self.timers.sleep_until(deadline))
    }

    fn spawn_boxed(&self, task: LocalFuture<'static, ()>) {
        self.executor.spawn(task);
    }

    fn lull(&self) -> LocalFuture<'static, ()> {
        let (executor, lulls) = (self.executor.clone(), self.lulls.clone());
        Box::pin(async move {
            yield_now().await;
            lulls.wait(executor.polls_in_turn()).await;
        })
    }

    fn give_way(&self) -> LocalFuture<'static, ()> {
        Box::pin(self.timers.next_turn())
    }

    fn stay_awake(&self, span: Duration) {
        self.awake_until.set(if span.is_zero() { Time::default() } else { self.now() + span });
    }

    fn random(&self) -> u64 {
        self.rng.borrow_mut().u64(..)
    }

    fn fill_secret(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("the system gave entropy when the reactor started");
    }
}
