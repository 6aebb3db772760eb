//! A reactor thread that exports any number of devices, for a caller on another thread.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs::File,
    io,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    thread,
};

use tokio::{
    runtime::Handle,
    sync::{mpsc, oneshot},
};
use uuid::Uuid;
use varve_io::{Disk, SECTOR_BYTES};
use varve_nvme::{CAPSULE_BYTES, Export, HostAccess, Limits, Target};
use varve_probe::OpenDevice;
use varve_reactor::Reactor;

use super::device::{Discarder, RawDevice};
use crate::{NodeError, idle::thrifty_reactor};

/// Each has a target of its own, with its own buffers.
const MAX_ADDRESSES: usize = 16;

/// Who may reach a device, and how.
#[derive(Clone, Debug)]
pub struct Offer {
    pub nqn: String,
    pub uuid: Uuid,
    pub address: SocketAddr,
    pub is_open: bool,
    /// Whether each may only read.
    pub hosts: BTreeMap<String, bool>,
    pub capsule_bytes: Option<u32>,
}

struct Served {
    target: Rc<Target>,
    export: Export,
    device: Rc<RawDevice>,
    file: File,
}

#[derive(Default)]
struct Exports {
    targets: BTreeMap<SocketAddr, Rc<Target>>,
    /// By NQN.
    served: BTreeMap<String, Served>,
    is_ready: bool,
}

pub(super) fn whole_blocks(bytes: u64) -> u64 {
    bytes - bytes % SECTOR_BYTES as u64
}

fn disk(reactor: &Reactor, file: &File, size_bytes: u64) -> Result<Rc<dyn Disk>, NodeError> {
    Ok(reactor.disk(file.try_clone().map_err(NodeError::Descriptor)?, size_bytes))
}

/// io_uring has no discard before Linux 6.12, so each takes a thread of the caller's runtime.
fn discarder(file: File, helpers: Handle) -> Discarder {
    let file = Arc::new(file);
    Box::new(move |offset, len| {
        let file = file.clone();
        let task = helpers.spawn_blocking(move || varve_probe::discard(&file, offset, len));
        Box::pin(async { task.await? })
    })
}

impl Exports {
    fn target(&mut self, reactor: &Reactor, address: SocketAddr) -> Result<Rc<Target>, NodeError> {
        let (is_full, failed) = (self.targets.len() >= MAX_ADDRESSES, |cause| NodeError::Listen { address, cause });
        match self.targets.entry(address) {
            Entry::Occupied(present) => Ok(present.get().clone()),
            Entry::Vacant(_) if is_full => {
                Err(failed(io::Error::other(format!("{MAX_ADDRESSES} addresses are the most"))))
            }
            Entry::Vacant(vacancy) => {
                let listener = reactor.network().listen(address).map_err(failed)?;
                let target = Target::new(reactor.runtime(), Limits::default());
                if self.is_ready {
                    target.set_ready();
                }
                reactor.runtime().spawn_boxed(Box::pin(target.clone().serve(listener)));
                Ok(vacancy.insert(target).clone())
            }
        }
    }

    fn add(&mut self, reactor: &Reactor, offer: Offer, device: OpenDevice, helpers: Handle) -> Result<(), NodeError> {
        let (target, size_bytes) = (self.target(reactor, offer.address)?, whole_blocks(device.size_bytes()));
        let export = Export { is_raw: true, ..Export::plain(&offer.nqn, offer.uuid, size_bytes, &[], offer.address) };
        let file = device.into_file();
        let mut device = RawDevice::new(disk(reactor, &file, size_bytes)?);
        device.discarder = Some(discarder(file.try_clone().map_err(NodeError::Descriptor)?, helpers));
        let device = Rc::new(device);
        target.set_export(export.clone());
        target.set_device(&export.id, Some(device.clone()));
        self.served.insert(offer.nqn.clone(), Served { target, export, device, file });
        self.update(offer);
        Ok(())
    }

    fn update(&mut self, offer: Offer) -> bool {
        let Some(Served { target, export, .. }) = self.served.get_mut(&offer.nqn) else { return false };
        let access = |(nqn, is_read_only)| (nqn, HostAccess { is_read_only, keys: None });
        export.hosts = offer.hosts.into_iter().map(access).collect();
        (export.is_open, export.capsule_bytes) = (offer.is_open, offer.capsule_bytes.unwrap_or(CAPSULE_BYTES));
        target.set_export(export.clone());
        true
    }
}

type Job = Box<dyn FnOnce(&mut Exports, &Reactor) + Send>;

/// Its thread ends when it is dropped.
pub struct Exporter(mpsc::Sender<Job>);

impl Exporter {
    pub async fn start() -> Result<Self, NodeError> {
        let ((jobs, mut inbox), (tell, started)) = (mpsc::channel::<Job>(1), oneshot::channel());
        let serve = move || match thrifty_reactor() {
            Err(error) => _ = tell.send(Err(error)),
            Ok(reactor) => {
                _ = tell.send(Ok(()));
                reactor.block_on(async {
                    let mut exports = Exports::default();
                    while let Some(job) = inbox.recv().await {
                        job(&mut exports, &reactor);
                    }
                });
            }
        };
        thread::Builder::new().name("varve-reactor".into()).spawn(serve).map_err(NodeError::Thread)?;
        started.await.expect("it says how its start went")?;
        Ok(Self(jobs))
    }

    async fn ask<T: Send + 'static>(&self, job: impl FnOnce(&mut Exports, &Reactor) -> T + Send + 'static) -> T {
        let (tell, answer) = oneshot::channel();
        _ = self.0.send(Box::new(|exports, reactor| _ = tell.send(job(exports, reactor)))).await;
        answer.await.expect("the thread outlives its handle")
    }

    /// It has to be a block device.
    pub async fn add(&self, offer: Offer, device: OpenDevice) -> Result<(), NodeError> {
        let helpers = Handle::current();
        self.ask(|exports, reactor| exports.add(reactor, offer, device, helpers)).await
    }

    /// Changes all but its address. A host that loses its access can change nothing from then on. False if it is not
    /// exported.
    pub async fn update(&self, offer: Offer) -> bool {
        self.ask(|exports, _| exports.update(offer)).await
    }

    pub async fn grow(&self, nqn: String, size_bytes: u64) -> Result<(), NodeError> {
        let size_bytes = whole_blocks(size_bytes);
        self.ask(move |exports, reactor| {
            if let Some(served) = exports.served.get_mut(&nqn).filter(|it| it.export.size_bytes < size_bytes) {
                served.device.grow(disk(reactor, &served.file, size_bytes)?);
                served.export.size_bytes = size_bytes;
                served.target.set_export(served.export.clone());
            }
            Ok(())
        })
        .await
    }

    /// The device is closed once its commands under way have ended.
    pub async fn remove(&self, nqn: String) {
        self.ask(move |exports, _| {
            exports.served.remove(&nqn).into_iter().for_each(|it| it.target.remove_export(&it.export.id))
        })
        .await;
    }

    /// From now on a host that is not let in is refused for good.
    pub async fn set_ready(&self) {
        self.ask(|exports, _| {
            exports.is_ready = true;
            exports.targets.values().for_each(|target| target.set_ready());
        })
        .await;
    }
}
