//! Addresses, listeners, and the cuts between them.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    rc::{Rc, Weak},
    time::Duration,
};

use varve_io::{Listener, LocalFuture, Network, Signal, Stream, Time};

use crate::{
    scheduler::{Owner, Promise, Scheduler},
    stream::{Endpoint, SimStream},
};

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
/// Connections that wait to be accepted; more are refused.
const BACKLOG: usize = 4096;

/// What happens when a packet arrives.
type Packet = Box<dyn FnOnce()>;

pub(crate) struct Fabric {
    pub(crate) scheduler: Rc<Scheduler>,
    /// The packets that each cut holds back, by sender and receiver.
    cuts: RefCell<BTreeMap<(IpAddr, IpAddr), Vec<Packet>>>,
    delays: RefCell<BTreeMap<(IpAddr, IpAddr), Duration>>,
    listeners: RefCell<BTreeMap<SocketAddr, Rc<Backlog>>>,
    endpoints: RefCell<Vec<Weak<Endpoint>>>,
    next_port: Cell<u16>,
}

impl Fabric {
    pub(crate) fn new(scheduler: Rc<Scheduler>) -> Self {
        Self {
            scheduler,
            cuts: RefCell::default(),
            delays: RefCell::default(),
            listeners: RefCell::default(),
            endpoints: RefCell::default(),
            next_port: Cell::new(*EPHEMERAL_PORTS.start()),
        }
    }

    pub(crate) fn cut(&self, from: IpAddr, to: IpAddr) {
        self.cuts.borrow_mut().entry((from, to)).or_default();
    }

    pub(crate) fn heal(&self, from: IpAddr, to: IpAddr) {
        let held = self.cuts.borrow_mut().remove(&(from, to));
        for packet in held.into_iter().flatten() {
            packet();
        }
    }

    pub(crate) fn set_delay(&self, from: IpAddr, to: IpAddr, delay: Duration) {
        self.delays.borrow_mut().insert((from, to), delay);
        self.delays.borrow_mut().retain(|_, delay| !delay.is_zero());
    }

    /// When a packet that leaves now arrives.
    pub(crate) fn arrival(&self, from: IpAddr, to: IpAddr) -> Time {
        self.scheduler.arrival(self.delays.borrow().get(&(from, to)).copied().unwrap_or_default())
    }

    /// Runs `packet` at `arrival`, or later if the way is cut then.
    pub(crate) fn send(self: &Rc<Self>, from: IpAddr, to: IpAddr, arrival: Time, packet: impl FnOnce() + 'static) {
        let fabric = self.clone();
        self.scheduler.at(arrival, move || {
            if let Some(held) = fabric.cuts.borrow_mut().get_mut(&(from, to)) {
                return held.push(Box::new(packet));
            }
            packet();
        });
    }

    pub(crate) fn track(&self, endpoint: &Rc<Endpoint>) {
        let mut endpoints = self.endpoints.borrow_mut();
        if endpoints.len() == endpoints.capacity() {
            endpoints.retain(|endpoint| endpoint.strong_count() > 0);
        }
        endpoints.push(Rc::downgrade(endpoint));
    }

    pub(crate) fn reset_crashed_sockets(&self) {
        let endpoints: Vec<_> = self.endpoints.borrow().iter().filter_map(Weak::upgrade).collect();
        for endpoint in endpoints {
            endpoint.reset_if_crashed();
        }
        let dead: Vec<_> = self.listeners.borrow_mut().extract_if(.., |_, port| port.owner.has_crashed()).collect();
        for (_, backlog) in dead {
            backlog.changed.notify();
        }
    }

    /// Drops all that refers back to the fabric.
    pub(crate) fn clear(&self) {
        drop(self.cuts.take());
        drop(self.listeners.take());
    }

    fn free_address(&self, ip: IpAddr) -> io::Result<SocketAddr> {
        for _ in EPHEMERAL_PORTS {
            let port = self.next_port.get();
            self.next_port.set(if port == *EPHEMERAL_PORTS.end() { *EPHEMERAL_PORTS.start() } else { port + 1 });
            let address = SocketAddr::new(ip, port);
            if !self.listeners.borrow().contains_key(&address) {
                return Ok(address);
            }
        }
        Err(ErrorKind::AddrInUse.into())
    }

    /// The server's side of a connect. Gives the client's end.
    fn answer(self: &Rc<Self>, client: (SocketAddr, Rc<Owner>), server: SocketAddr) -> io::Result<Rc<dyn Stream>> {
        let backlog = self.listeners.borrow().get(&server).cloned();
        let backlog = backlog.filter(|backlog| backlog.streams.borrow().len() < BACKLOG);
        let backlog = backlog.ok_or(ErrorKind::ConnectionRefused)?;
        let [near, far] = SimStream::pair(self, [client, (server, backlog.owner.clone())]);
        backlog.streams.borrow_mut().push_back(Rc::new(far));
        backlog.changed.notify();
        Ok(Rc::new(near))
    }
}

/// One process's way onto the fabric.
pub(crate) struct Interface {
    pub(crate) fabric: Rc<Fabric>,
    pub(crate) owner: Rc<Owner>,
    pub(crate) ip: IpAddr,
}

impl Network for Interface {
    fn connect(&self, server: SocketAddr) -> LocalFuture<'static, io::Result<Rc<dyn Stream>>> {
        let (fabric, owner, ip) = (self.fabric.clone(), self.owner.clone(), self.ip);
        Box::pin(async move {
            if owner.has_crashed() {
                return Err(ErrorKind::NetworkDown.into());
            }
            let client = (fabric.free_address(ip)?, owner);
            let promise = Promise::new();
            let outcome = promise.clone().wait();
            let far_side = fabric.clone();
            fabric.send(ip, server.ip(), fabric.arrival(ip, server.ip()), move || {
                let answer = far_side.answer(client, server);
                far_side.send(server.ip(), ip, far_side.arrival(server.ip(), ip), move || promise.keep(answer));
            });
            outcome.await
        })
    }

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        if self.owner.has_crashed() {
            return Err(ErrorKind::NetworkDown.into());
        }
        if address.ip() != self.ip && !address.ip().is_unspecified() {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let address = match address.port() {
            0 => self.fabric.free_address(self.ip)?,
            port => SocketAddr::new(self.ip, port),
        };
        if self.fabric.listeners.borrow().contains_key(&address) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let backlog =
            Rc::new(Backlog { owner: self.owner.clone(), streams: RefCell::default(), changed: Signal::default() });
        self.fabric.listeners.borrow_mut().insert(address, backlog.clone());
        Ok(Box::new(SimListener { fabric: self.fabric.clone(), address, backlog }))
    }
}

struct Backlog {
    owner: Rc<Owner>,
    streams: RefCell<VecDeque<Rc<dyn Stream>>>,
    changed: Signal,
}

struct SimListener {
    fabric: Rc<Fabric>,
    address: SocketAddr,
    backlog: Rc<Backlog>,
}

impl Listener for SimListener {
    fn local_address(&self) -> SocketAddr {
        self.address
    }

    fn accept(&self) -> LocalFuture<'_, io::Result<Rc<dyn Stream>>> {
        Box::pin(self.backlog.changed.wait_for(|| {
            if self.backlog.owner.has_crashed() {
                return Some(Err(ErrorKind::NetworkDown.into()));
            }
            self.backlog.streams.borrow_mut().pop_front().map(Ok)
        }))
    }
}

impl Drop for SimListener {
    fn drop(&mut self) {
        // After a crash the address may belong to the next process.
        if !self.backlog.owner.has_crashed() {
            self.fabric.listeners.borrow_mut().remove(&self.address);
        }
    }
}
