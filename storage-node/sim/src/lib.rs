//! Seeded disks, networks and clocks for tests.
//!
//! One thread runs every process. Time is virtual, and jumps to the next deadline when no task is ready. Every
//! latency and fault comes from the seed, so the same code with the same seed does exactly the same again.
//!
//! The fault model:
//! - A crash is a power cut. Each write in flight is kept, dropped, or torn into 512-byte pieces that are old,
//!   new or garbage. Completed writes always survive.
//! - Disk operations complete in any order, and a failing disk answers all of them with `EIO`.
//! - Streams keep their order, and deliver in arbitrary chunks through a bounded window.
//! - A cut holds back everything between two addresses, resets included, until it is healed.

mod disk;
mod network;
mod process;
mod scheduler;
mod stream;
#[cfg(test)]
mod tests;

use std::{cell::Cell, net::IpAddr, rc::Rc};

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

    /// A runtime that never crashes.
    pub fn runtime(&self) -> Rc<dyn Runtime> {
        Rc::new(SimRuntime { scheduler: self.world.scheduler.clone(), owner: self.world.immortal.clone() })
    }

    /// To restart a process, crash it and start another at the same address.
    pub fn start_process(&self, ip: IpAddr) -> Process {
        Process::start(self.world.scheduler.clone(), self.world.fabric.clone(), ip)
    }

    /// Silently holds back all traffic between `a` and `b`, in both directions.
    pub fn cut(&self, a: IpAddr, b: IpAddr) {
        self.world.fabric.cut(a, b);
    }

    /// Delivers what was held back, in order.
    pub fn heal(&self, a: IpAddr, b: IpAddr) {
        self.world.fabric.heal(a, b);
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
