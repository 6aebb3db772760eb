//! The NVMe/TCP target: a namespace for each export, in a subsystem of its own or a shared one, and discovery, all on
//! the same port.
//!
//! - A host reaches only the namespaces that list it, and those that are open.
//! - Whatever ends a controller's I/O revokes its [`varve_io::Issuer`] first, so no write outlives its controller.
//! - A refusal that a retry could overcome never carries Do Not Retry.

mod admin;
mod authenticate;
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
mod key_exchange;
mod logs;
mod namespace;
mod queue;
mod reservations;
mod reserve;
mod subsystem;
mod vigil;

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::RangeInclusive,
    rc::Rc,
    time::Duration,
};

use uuid::Uuid;
use varve_io::{BlockDevice, Listener, Runtime, Stream, Usher};
use varve_types::{ChapKeys, SectorSize, SubsystemId};

pub use self::connection::Greeting;
use self::{budget::Budget, connection::Door, discovery::Discovery, namespace::Namespace, subsystem::Subsystem};
use crate::wire::command::NAMESPACE;

/// The most data in one command, and in one H2CData: older Linux hosts answer an R2T with a single PDU.
const MAX_TRANSFER_BYTES: u32 = 1 << 20;
/// A write up to this size comes with its command, and needs no R2T.
pub const CAPSULE_BYTES: u32 = 32 << 10;
const IO_QUEUES: u16 = 4;
const QUEUE_ENTRIES: u16 = 128;

/// Bounds on what hosts can make the target hold.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Read and write data in flight, over all hosts. One host gets at most half of it and one controller a quarter.
    /// Half as much again is for writes that are held back. Less than 6 MiB counts as about that much, so that the largest command always fits.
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
            // A reactor has 12,000 sockets, and its peers must always find some.
            connections: 10_000,
            pending_connections: 1024,
            discovery_controllers: 1024,
            connect_timeout: Duration::from_secs(15),
            stall_timeout: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExportId {
    pub nqn: String,
    /// 1 unless the subsystem is shared, and at most 65,535.
    pub namespace: u32,
}

impl ExportId {
    /// Of an export that has its subsystem to itself.
    pub fn sole(nqn: &str) -> Self {
        Self { nqn: nqn.into(), namespace: NAMESPACE }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostAccess {
    pub is_read_only: bool,
    /// If set, it has to authenticate. They are the same for all exports of a subsystem.
    pub keys: Option<ChapKeys>,
}

/// A volume as this node offers it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Export {
    pub id: ExportId,
    /// The NGUID and the namespace UUID derive from it, so that all nodes show the same.
    pub uuid: Uuid,
    /// Set if other exports may be in the subsystem.
    pub shared: Option<SubsystemId>,
    pub sector: SectorSize,
    pub size_bytes: u64,
    /// The hosts that may connect, by NQN.
    pub hosts: BTreeMap<String, HostAccess>,
    /// Any other host may connect and write too.
    pub is_open: bool,
    /// The largest write that hosts are told to send with its command. More than [`CAPSULE_BYTES`] counts as that.
    pub capsule_bytes: u32,
    /// This node's ids. Hosts refuse two controllers of one subsystem with the same id, so nodes must not overlap.
    pub controller_ids: RangeInclusive<u16>,
    /// Every node's address for this subsystem, for the discovery log.
    pub paths: Vec<SocketAddr>,
    /// A device that is exported as it is has nowhere to keep reservations, and may ignore a deallocation.
    pub is_raw: bool,
}

impl Export {
    /// With whole blocks for sectors, in a subsystem of its own, and with hosts that may write and need no key.
    pub fn plain(nqn: &str, uuid: Uuid, size_bytes: u64, hosts: &[&str], path: SocketAddr) -> Self {
        let hosts = hosts.iter().map(|host| ((*host).to_owned(), HostAccess::default())).collect();
        let (id, sector, paths) = (ExportId::sole(nqn), SectorSize::Block, vec![path]);
        Self {
            id,
            uuid,
            shared: None,
            sector,
            size_bytes,
            hosts,
            is_open: false,
            capsule_bytes: CAPSULE_BYTES,
            controller_ids: 1..=4096,
            paths,
            is_raw: false,
        }
    }

    /// `None` for a host that may not see it.
    fn access(&self, host: &str) -> Option<&HostAccess> {
        self.hosts.get(host).or(self.is_open.then_some(&HostAccess { is_read_only: false, keys: None }))
    }
}

pub struct Target {
    runtime: Rc<dyn Runtime>,
    limits: Limits,
    ready: Cell<bool>,
    subsystems: RefCell<BTreeMap<String, Rc<Subsystem>>>,
    discovery: Discovery,
    budget: Budget,
    door: Door,
    usher: OnceCell<Usher<str, Greeting>>,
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
            usher: OnceCell::new(),
        })
    }

    /// Serves the hosts that connect to `listener`, for ever. One target may serve several listeners.
    pub async fn serve(self: Rc<Self>, listener: Box<dyn Listener>) {
        loop {
            match listener.accept().await {
                Ok(stream) => connection::admit(&self, stream, None),
                Err(error) => {
                    tracing::warn!(address = %listener.local_address(), %error, "cannot accept an NVMe/TCP connection");
                    self.runtime.sleep(Self::ACCEPT_PAUSE).await;
                }
            }
        }
    }

    /// Has hosts that it would let in passed on, by their subsystem's NQN. It still lists those exports for discovery.
    /// Only the first usher counts.
    pub fn set_usher(&self, usher: Usher<str, Greeting>) {
        _ = self.usher.set(usher);
    }

    /// Takes on a connection from another reactor's target, and judges its Connect afresh.
    pub fn admit(self: &Rc<Self>, stream: Rc<dyn Stream>, greeting: Greeting) {
        connection::admit(self, stream, Some(greeting));
    }

    /// Says that the exports are complete. Until then a host that is not let in is told to try again.
    pub fn set_ready(&self) {
        self.ready.set(true);
    }

    /// Creates or updates an export. One with a new `uuid` is another volume, and starts without a device.
    pub fn set_export(&self, export: Export) {
        match self.namespace(&export.id) {
            Some((_, namespace)) if namespace.export().uuid != export.uuid => {
                self.remove_export(&export.id);
                self.set_export(export);
            }
            Some((_, namespace)) if *namespace.export() == export => {}
            Some((subsystem, namespace)) => {
                self.discovery.announce(Some(&namespace.export()), Some(&export));
                subsystem.update(&namespace, export);
            }
            None => {
                self.discovery.announce(None, Some(&export));
                let mut subsystems = self.subsystems.borrow_mut();
                subsystems.entry(export.id.nqn.clone()).or_insert_with(|| Rc::new(Subsystem::new(&export))).add(export);
            }
        }
    }

    /// Makes an export's path optimized, or with `None` inaccessible. Giving up a device ends the commands that used it
    /// and, unless the subsystem is shared, their controllers. Does nothing if there is no such export.
    pub fn set_device(&self, id: &ExportId, device: Option<Rc<dyn BlockDevice>>) {
        if let Some((subsystem, namespace)) = self.namespace(id) {
            subsystem.set_device(&namespace, device);
        }
    }

    /// Sets how much of an export holds data, which hosts see as its utilization. Until then they see all of it.
    pub fn set_usage(&self, id: &ExportId, used_bytes: u64) {
        self.namespace(id).inspect(|(_, namespace)| namespace.used_bytes.set(used_bytes));
    }

    /// A host that has no other namespace in the subsystem loses its controllers, and is refused for good once the
    /// target is ready.
    pub fn remove_export(&self, id: &ExportId) {
        let Some((subsystem, namespace)) = self.namespace(id) else { return };
        subsystem.remove(&namespace);
        if subsystem.namespaces().is_empty() {
            self.subsystems.borrow_mut().remove(&id.nqn);
        }
        self.discovery.announce(Some(&namespace.export()), None);
    }

    /// What an export's optimized path leads to.
    pub fn device(&self, id: &ExportId) -> Option<Rc<dyn BlockDevice>> {
        self.namespace(id)?.1.device()
    }

    /// The NQNs of the hosts that have a live controller on an export.
    pub fn connected_hosts(&self, id: &ExportId) -> BTreeSet<String> {
        let controllers = self.namespace(id).into_iter().flat_map(|(subsystem, namespace)| subsystem.users(&namespace));
        controllers.map(|controller| controller.host.nqn.clone()).collect()
    }

    fn subsystem(&self, nqn: &str) -> Option<Rc<Subsystem>> {
        self.subsystems.borrow().get(nqn).cloned()
    }

    fn namespace(&self, id: &ExportId) -> Option<(Rc<Subsystem>, Rc<Namespace>)> {
        let subsystem = self.subsystem(&id.nqn)?;
        subsystem.namespace(id.namespace).map(|namespace| (subsystem, namespace))
    }
}
