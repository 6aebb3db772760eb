//! The NVMe/TCP target: one subsystem with one namespace per export, and discovery, all on the same port.
//!
//! - A host reaches only the subsystems that list it.
//! - Whatever ends a controller's I/O revokes its [`varve_io::Issuer`] first, so no write outlives its controller.
//! - A refusal that a retry could overcome never carries Do Not Retry.

mod admin;
mod budget;
mod connect;
mod connection;
mod controller;
mod discovery;
mod events;
mod features;
mod identify;
mod io_command;
mod io_queue;
mod logs;
mod queue;
mod subsystem;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::RangeInclusive,
    rc::Rc,
    time::Duration,
};

use uuid::Uuid;
use varve_io::{BlockDevice, Listener, Runtime};

use self::{budget::Budget, connection::Door, controller::Ending, discovery::Discovery, subsystem::Subsystem};

/// The size of every namespace's blocks.
const BLOCK_BYTES: u32 = 4096;
/// The most data in one command, and in one H2CData: older Linux hosts answer an R2T with a single PDU.
const MAX_TRANSFER_BYTES: u32 = 1 << 20;
/// A write up to this size comes with its command, and needs no R2T.
const CAPSULE_BYTES: u32 = 32 << 10;
const IO_QUEUES: u16 = 4;
const QUEUE_ENTRIES: u16 = 128;

/// Bounds on what hosts can make the target hold.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Read and write data in flight, over all hosts. One host gets at most half of it and one controller a quarter.
    /// Less than 6 MiB counts as about that much, so that the largest command always fits.
    pub buffer_bytes: usize,
    /// Sockets of every kind. Further ones are closed as they arrive.
    pub connections: usize,
    /// Sockets that have not completed a Connect. A further one displaces the oldest.
    pub pending_connections: usize,
    /// Discovery is open to all, so it has a bound of its own. A further controller displaces an older one.
    pub discovery_controllers: usize,
    /// From accepting a socket to its successful Connect.
    pub connect_timeout: Duration,
    /// How long a host may hold buffers without sending the data it owes or taking the data it asked for.
    pub stall_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            buffer_bytes: 64 << 20,
            connections: 16_384,
            pending_connections: 1024,
            discovery_controllers: 1024,
            connect_timeout: Duration::from_secs(15),
            stall_timeout: Duration::from_secs(30),
        }
    }
}

/// A volume as this node offers it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    pub nqn: String,
    /// The serial number, NGUID and namespace UUID derive from it, so that all nodes show the same.
    pub uuid: Uuid,
    pub size_bytes: u64,
    /// The NQNs of the hosts that may connect.
    pub hosts: BTreeSet<String>,
    /// This node's ids. Hosts refuse two controllers of one subsystem with the same id, so nodes must not overlap.
    pub controller_ids: RangeInclusive<u16>,
    /// Every node's address for this subsystem, for the discovery log.
    pub paths: Vec<SocketAddr>,
}

pub struct Target {
    runtime: Rc<dyn Runtime>,
    limits: Limits,
    ready: Cell<bool>,
    subsystems: RefCell<BTreeMap<String, Rc<Subsystem>>>,
    discovery: Discovery,
    budget: Budget,
    door: Door,
}

impl Target {
    /// A failed accept mostly means that the process is out of descriptors, which takes a while to pass.
    const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

    pub fn new(runtime: Rc<dyn Runtime>, limits: Limits) -> Rc<Self> {
        Rc::new(Self {
            runtime,
            budget: Budget::new(limits.buffer_bytes),
            limits,
            ready: Cell::new(false),
            subsystems: RefCell::default(),
            discovery: Discovery::default(),
            door: Door::default(),
        })
    }

    /// Serves the hosts that connect to `listener`, for ever. One target may serve several listeners.
    pub async fn serve(self: Rc<Self>, listener: Box<dyn Listener>) {
        loop {
            match listener.accept().await {
                Ok(stream) => connection::admit(&self, stream),
                Err(error) => {
                    tracing::warn!(address = %listener.local_address(), %error, "cannot accept an NVMe/TCP connection");
                    self.runtime.sleep(Self::ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Says that the exports are complete. Until then a host that is not let in is told to try again.
    pub fn set_ready(&self) {
        self.ready.set(true);
    }

    /// Creates or updates an export. One with a new `uuid` is another volume, and starts without a device.
    pub fn set_export(&self, export: Export) {
        let Some(subsystem) = self.subsystem(&export.nqn) else {
            self.discovery.announce(None, Some(&export));
            self.subsystems.borrow_mut().insert(export.nqn.clone(), Rc::new(Subsystem::new(export)));
            return;
        };
        if subsystem.export().uuid != export.uuid {
            self.remove_export(&export.nqn);
            self.set_export(export);
        } else if *subsystem.export() != export {
            self.discovery.announce(Some(&subsystem.export()), Some(&export));
            subsystem.update(export);
        }
    }

    /// Makes an export's path optimized, or with `None` inaccessible. Giving up a device ends the controllers that
    /// used it. Does nothing if there is no such export.
    pub fn set_device(&self, nqn: &str, device: Option<Rc<dyn BlockDevice>>) {
        if let Some(subsystem) = self.subsystem(nqn) {
            subsystem.set_device(device);
        }
    }

    /// Sets how much of an export holds data, which hosts see as its utilization. Until then they see all of it.
    pub fn set_usage(&self, nqn: &str, used_bytes: u64) {
        if let Some(subsystem) = self.subsystem(nqn) {
            subsystem.used_bytes.set(used_bytes);
        }
    }

    /// Ends the export's controllers. A host that reconnects is refused for good, once the target is ready.
    pub fn remove_export(&self, nqn: &str) {
        let Some(subsystem) = self.subsystems.borrow_mut().remove(nqn) else { return };
        subsystem.controllers.end_where(Ending::ExportRemoved, |_| true);
        subsystem.set_device(None);
        self.discovery.announce(Some(&subsystem.export()), None);
    }

    /// What an export's optimized path leads to.
    pub fn device(&self, nqn: &str) -> Option<Rc<dyn BlockDevice>> {
        self.subsystem(nqn)?.device()
    }

    /// The NQNs of the hosts that have a live controller on an export.
    pub fn connected_hosts(&self, nqn: &str) -> BTreeSet<String> {
        let controllers = self.subsystem(nqn).into_iter().flat_map(|subsystem| subsystem.controllers.live());
        controllers.map(|controller| controller.host.nqn.clone()).collect()
    }

    fn subsystem(&self, nqn: &str) -> Option<Rc<Subsystem>> {
        self.subsystems.borrow().get(nqn).cloned()
    }
}
