//! Everything that dies together in a power cut.

use std::{net::IpAddr, rc::Rc};

use varve_io::{Disk, Network, Runtime};

use crate::{
    Clock, SimDisk,
    disk_io::DiskController,
    network::{Fabric, Interface},
    scheduler::{Owner, Scheduler, SimRuntime},
};

/// A handle: dropping it leaves the process running.
#[derive(Clone)]
pub struct Process {
    runtime: Rc<SimRuntime>,
    interface: Rc<Interface>,
    controller: Rc<DiskController>,
}

impl Process {
    pub(crate) fn start(scheduler: Rc<Scheduler>, fabric: Rc<Fabric>, ip: IpAddr, clock: Clock) -> Self {
        let owner = Rc::new(Owner::default());
        Self {
            interface: Rc::new(Interface { fabric, owner: owner.clone(), ip }),
            controller: Rc::new(DiskController::new(scheduler.clone(), owner.clone())),
            runtime: Rc::new(SimRuntime { scheduler, owner, clock }),
        }
    }

    pub fn runtime(&self) -> Rc<dyn Runtime> {
        self.runtime.clone()
    }

    pub fn network(&self) -> Rc<dyn Network> {
        self.interface.clone()
    }

    pub fn open(&self, disk: &SimDisk) -> Rc<dyn Disk> {
        self.controller.open(disk)
    }

    /// Stops its tasks, as SIGSTOP does. Its clock goes on, and so do its sockets and the disk operations under way.
    pub fn pause(&self) {
        self.runtime.owner.pause();
    }

    pub fn resume(&self) {
        self.runtime.scheduler.resume(&self.runtime.owner);
    }

    pub fn is_paused(&self) -> bool {
        self.runtime.owner.is_paused()
    }

    pub fn has_crashed(&self) -> bool {
        self.runtime.owner.has_crashed()
    }

    /// Cuts the power. The process's tasks are dropped, its sockets are reset and its writes in flight are torn.
    ///
    /// Code that runs outside those tasks and still holds the process's disks or sockets gets only errors from
    /// them, and changes nothing. The clock goes on working.
    pub fn crash(&self) {
        // Tasks go last, so that their destructors can neither write nor say goodbye.
        self.runtime.owner.mark_crashed();
        self.controller.tear_writes();
        self.interface.fabric.reset_crashed_sockets();
        self.runtime.scheduler.drop_crashed_tasks();
    }
}
