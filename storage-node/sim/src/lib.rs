//! Seeded disks, networks and clocks for tests.
//!
//! One thread runs every process. Time is virtual, and jumps to the next deadline when no task is ready. Every
//! latency and fault comes from the seed, so the same code with the same seed does exactly the same again.
//!
//! The fault model:
//! - A crash is a power cut. Each write in flight is kept, dropped, or torn into 512-byte pieces that are old,
//!   new or garbage. Completed writes always survive.
//! - Disk operations complete in any order. A disk may be slow, hang, fail or be wiped. Its sectors may rot or become
//!   unreadable, and a write may land in the wrong place.
//! - A paused process runs nothing while its clock goes on. Each process's clock has its own start and rate.
//! - Streams keep their order, and deliver in arbitrary chunks through a bounded window.
//! - A cut holds back everything from one address to another, resets included, until it is healed.

mod clock;
mod disk;
mod disk_io;
mod network;
mod process;
mod scheduler;
mod stream;
#[cfg(test)]
mod tests;

use std::{cell::Cell, net::IpAddr, rc::Rc, time::Duration};

pub use clock::Clock;
pub use disk::SimDisk;
pub use process::Process;
use varve_io::Runtime;

use crate::{
    network::Fabric,
    scheduler::{Owner, Scheduler, SimRuntime},
};

/// One simulated world. Dropping the last clone drops every task, so a spawned task must not hold a clone.
#[derive(Clone)]
pub struct Sim {
    world: Rc<World>,
}

struct World {
    scheduler: Rc<Scheduler>,
    fabric: Rc<Fabric>,
    /// Owns the tasks that belong to no process.
    immortal: Rc<Owner>,
    seed_printed: Cell<bool>,
}

impl Sim {
    pub fn new(seed: u64) -> Self {
        let scheduler = Rc::new(Scheduler::new(seed));
        let fabric = Rc::new(Fabric::new(scheduler.clone()));
        Self { world: Rc::new(World { scheduler, fabric, immortal: Rc::default(), seed_printed: Cell::new(false) }) }
    }

    /// Runs the world until `future` ends. Spawned tasks stay as they are, and go on in the next call.
    ///
    /// # Panics
    /// If nothing can make progress, or the call takes more than six virtual hours.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let _guard = SeedOnPanic(&self.world);
        self.world.scheduler.block_on(future)
    }

    /// A runtime that never crashes, with the true time.
    pub fn runtime(&self) -> Rc<dyn Runtime> {
        let World { scheduler, immortal, .. } = &*self.world;
        Rc::new(SimRuntime { scheduler: scheduler.clone(), owner: immortal.clone(), clock: Clock::TRUE })
    }

    /// To restart a process, crash it and start another at the same address.
    pub fn start_process(&self, ip: IpAddr) -> Process {
        self.start_process_with_clock(ip, Clock::TRUE)
    }

    pub fn start_process_with_clock(&self, ip: IpAddr, clock: Clock) -> Process {
        Process::start(self.world.scheduler.clone(), self.world.fabric.clone(), ip, clock)
    }

    /// Silently holds back all traffic between `a` and `b`, in both directions.
    pub fn cut(&self, a: IpAddr, b: IpAddr) {
        self.cut_one_way(a, b);
        self.cut_one_way(b, a);
    }

    pub fn cut_one_way(&self, from: IpAddr, to: IpAddr) {
        self.world.fabric.cut(from, to);
    }

    /// Delivers what was held back in either direction, in order.
    pub fn heal(&self, a: IpAddr, b: IpAddr) {
        self.heal_one_way(a, b);
        self.heal_one_way(b, a);
    }

    pub fn heal_one_way(&self, from: IpAddr, to: IpAddr) {
        self.world.fabric.heal(from, to);
    }

    /// From now on each packet on that way is held up for a random time up to `delay`. Streams keep their order.
    pub fn set_delay(&self, from: IpAddr, to: IpAddr, delay: Duration) {
        self.world.fabric.set_delay(from, to, delay);
    }

    /// Covers which task ran when, and where each write went. Two runs that differ in those differ in this.
    pub fn trace_hash(&self) -> u64 {
        self.world.scheduler.trace_hash()
    }
}

struct SeedOnPanic<'a>(&'a World);

impl Drop for SeedOnPanic<'_> {
    fn drop(&mut self) {
        let World { scheduler, seed_printed, .. } = self.0;
        if std::thread::panicking() && !seed_printed.replace(true) {
            eprintln!("simulation failed with seed {} at {:?}", scheduler.seed(), scheduler.now().0);
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        drop(SeedOnPanic(self));
        self.scheduler.stop();
        self.fabric.clear();
    }
}
