//! The target on the simulator, driven by the crate's own host and by hand-built PDUs.

mod access;
mod admin;
mod device;
mod host;
mod io;
mod limits;
mod multipath;
mod protocol;
mod raw;
mod reservations;
mod services;

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use uuid::Uuid;
use varve_io::{Network, Runtime};
use varve_sim::Sim;

use self::device::RamDevice;
use crate::{
    Export, ExportId, HostAccess, Limits, Status, Target,
    host::{Controller, Error, Options},
};

const TARGET_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));
const HOST_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2));
const PATH: SocketAddr = SocketAddr::new(TARGET_IP, 4420);
const VOLUME: &str = "nqn.2026-01.io.varve:volume";
const HOST: &str = "nqn.2026-01.io.varve:host";
const OTHER_HOST: &str = "nqn.2026-01.io.varve:other";
const STRANGER: &str = "nqn.2026-01.io.varve:stranger";
const MIB: u32 = 1 << 20;
const SIZE: u64 = 1 << 30;

fn export() -> Export {
    let uuid = Uuid::from_u128(0x0011_2233_4455_6677_8899_aabb_ccdd_eeff);
    Export { controller_ids: 100..=199, ..Export::plain(VOLUME, uuid, SIZE, &[HOST, OTHER_HOST], PATH) }
}

fn allowing<T: ToString>(hosts: &[T]) -> BTreeMap<String, HostAccess> {
    hosts.iter().map(|host| (host.to_string(), HostAccess::default())).collect()
}

/// A listening target, and the machine that its hosts run on.
struct Lab {
    sim: Sim,
    runtime: Rc<dyn Runtime>,
    network: Rc<dyn Network>,
    target_network: Rc<dyn Network>,
    target: Rc<Target>,
    device: Rc<RamDevice>,
}

impl Lab {
    /// The target has no export, and is not ready.
    fn starting(seed: u64, limits: Limits) -> Self {
        let sim = Sim::new(seed);
        let (node, host) = (sim.start_process(TARGET_IP), sim.start_process(HOST_IP));
        let target = Target::new(node.runtime(), limits);
        node.runtime().spawn(target.clone().serve(node.network().listen(PATH).unwrap()));
        let device = RamDevice::new(SIZE);
        Self { sim, runtime: host.runtime(), network: host.network(), target_network: node.network(), target, device }
    }

    fn serving(seed: u64, limits: Limits) -> Self {
        let lab = Self::starting(seed, limits);
        lab.target.set_export(export());
        lab.target.set_device(&export().id, Some(lab.device.clone()));
        lab.target.set_ready();
        lab
    }

    fn run(self, scenario: impl AsyncFnOnce(&Self)) {
        self.sim.block_on(scenario(&self));
    }

    async fn connect_to(&self, nqn: &str, options: &Options) -> Result<Controller, Error> {
        Controller::connect(self.runtime.clone(), &*self.network, PATH, nqn, options).await
    }

    async fn connect(&self, host: &str) -> Controller {
        self.connect_to(VOLUME, &Options::new(host)).await.unwrap()
    }

    /// Lets everything happen that is going to without a timeout. The clock is virtual.
    async fn settle(&self) {
        self.runtime.sleep(Duration::from_secs(1)).await;
    }
}

fn scenario(scenario: impl AsyncFnOnce(&Lab)) {
    Lab::serving(1, Limits::default()).run(scenario);
}

fn filled(byte: u8, len: u32) -> Bytes {
    vec![byte; len as usize].into()
}

async fn assert_serves(host: &Controller) {
    host.write(SIZE - 4096, filled(0x5a, 4096)).await.unwrap();
    assert_eq!(host.read(SIZE - 4096, 4096).await.unwrap(), filled(0x5a, 4096));
}

#[track_caller]
fn status<T>(outcome: Result<T, Error>) -> Status {
    match outcome.map(drop) {
        Err(Error::Failed { status, .. } | Error::Refused(status)) => status,
        other => panic!("expected an error status, not {other:?}"),
    }
}
