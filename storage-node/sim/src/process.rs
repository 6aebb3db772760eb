//! Everything that dies together in a power cut.

use std::{net::IpAddr, rc::Rc};

use varve_io::{Disk, Network, Runtime};

use crate::{
    disk::{DiskController, SimDisk},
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
    pub(crate) fn start(scheduler: Rc<Scheduler>, fabric: Rc<Fabric>, ip: IpAddr) -> Self {
        let owner = Rc::new(Owner::default());
        Self {
            interface: Rc::new(Interface { fabric, owner: owner.clone(), ip }),
            controller: Rc::new(DiskController::new(scheduler.clone(), owner.clone())),
            runtime: Rc::new(SimRuntime { scheduler, owner }),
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
