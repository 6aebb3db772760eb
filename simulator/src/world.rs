//! One simulated cluster, as a test or a seed's script drives it.

use std::{
    cell::{Cell, RefCell},
    net::IpAddr,
    rc::Rc,
    time::Duration,
};

use varve_io::Runtime;
use varve_sim::{Clock, Sim};

use crate::{ControlPlane, Host, Machine, Shape, Snapshot, Tally, Volume, history::HostId, log, plane};

/// The slowest and the fastest clock are 10% apart, which is what a lease allows for.
const CLOCK_RATES: [u32; 3] = [953_000, 1_000_000, 1_048_000];

/// A broken promise is a panic, whose message starts with the kind of fault.
pub struct World {
    pub shape: Shape,
    pub plane: Rc<ControlPlane>,
    pub tally: Rc<Tally>,
    /// Has the true time.
    pub runtime: Rc<dyn Runtime>,
    pub sim: Sim,
    pub(crate) volumes: RefCell<Vec<Rc<Volume>>>,
    pub(crate) snapshots: RefCell<Vec<Rc<Snapshot>>>,
    machines: Rc<RefCell<Vec<Rc<Machine>>>>,
    next_number: Cell<usize>,
}

impl World {
    /// Starts the control plane and every node.
    pub fn new(seed: u64, shape: Shape) -> Self {
        let (sim, tally) = (Sim::new(seed), Rc::new(Tally::default()));
        log::follow(Some(sim.runtime()));
        let (volumes, snapshots, machines, next_number) = Default::default();
        let plane = ControlPlane::new(&shape, tally.clone());
        let world =
            Self { shape, plane, tally, runtime: sim.runtime(), sim, volumes, snapshots, machines, next_number };
        world.start_plane();
        for index in 0..shape.domains * shape.nodes_per_domain {
            world.add_machine(index % shape.domains);
        }
        world
    }

    pub fn add_machine(&self, domain: usize) -> Rc<Machine> {
        let machine = Rc::new(Machine::new(&*self.runtime, self.shape, self.machines.borrow().len(), domain));
        self.machines.borrow_mut().push(machine.clone());
        self.start(&machine);
        machine
    }

    pub fn machine(&self, index: usize) -> Rc<Machine> {
        self.machines.borrow()[index].clone()
    }

    pub fn machines(&self) -> Vec<Rc<Machine>> {
        self.machines.borrow().clone()
    }

    pub fn volumes(&self) -> Vec<Rc<Volume>> {
        self.volumes.borrow().clone()
    }

    /// Does nothing if it is running.
    pub fn start(&self, machine: &Machine) {
        if !machine.is_running() {
            let roll = self.runtime.random();
            let rate =
                CLOCK_RATES[if self.shape.drift { usize::from(roll.to_be_bytes()[0]) % CLOCK_RATES.len() } else { 1 }];
            let clock = Clock { start: Duration::from_secs(roll % 1000), micros_per_second: rate };
            machine.start(self.sim.start_process_with_clock(machine.ip, clock), self.plane.clone());
        }
    }

    /// Does nothing if it is running.
    pub fn start_plane(&self) {
        if self.plane.process().is_none() {
            self.plane.start(self.sim.start_process(plane::IP));
        }
    }

    /// Those of the other machines and of the control plane.
    pub fn addresses_but(&self, own: IpAddr) -> Vec<IpAddr> {
        self.machines.borrow().iter().map(|machine| machine.ip).chain([plane::IP]).filter(|ip| *ip != own).collect()
    }

    pub fn host(&self, volume: &Rc<Volume>) -> Host {
        Host::new(
            HostId(self.number()),
            volume.clone(),
            self.runtime.clone(),
            self.machines.clone(),
            self.tally.clone(),
        )
    }

    pub(crate) fn number(&self) -> usize {
        self.next_number.replace(self.next_number.get() + 1)
    }

    pub async fn sleep(&self, span: Duration) {
        self.runtime.sleep(span).await;
    }

    /// Asks ever more rarely until `check` succeeds.
    ///
    /// # Panics
    /// With `failure` and the last complaint, if that takes longer than `limit`.
    pub async fn eventually<T>(
        &self,
        failure: &str,
        limit: Duration,
        mut check: impl FnMut() -> Result<T, String>,
    ) -> T {
        let started = self.runtime.now();
        loop {
            let waited = self.runtime.now() - started;
            match check() {
                Ok(value) => return value,
                Err(complaint) => assert!(waited < limit, "{failure}: after {limit:?}, {complaint}"),
            }
            self.sleep((waited / 4).clamp(Duration::from_millis(20), Duration::from_secs(1))).await;
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        log::follow(None);
        self.plane.crash();
        for machine in self.machines.take() {
            machine.crash();
            machine.drives().iter().for_each(|drive| drive.disk.set_hung(false));
        }
    }
}
