//! A host's admin queue: bringing a controller up, asking about it, and keeping it alive.

use std::{
    cell::{Cell, RefCell},
    io,
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use uuid::Uuid;
use varve_io::{Network, Runtime};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{Error, Options, authenticate::authenticate, queue::Queue};
use crate::wire::{
    MAX_NQN_BYTES, PAGE_BYTES,
    chap::Transaction,
    command::{Command, Connect, ConnectData, DYNAMIC_CONTROLLER, admin, fabrics, feature, property},
    halves,
    identify::{IDENTIFY_BYTES, IdentifyController, IdentifyNamespace, structure},
    log::{AnaGroup, AnaHeader, Notice, RETAIN_EVENT, page},
    padded, terminated, trimmed,
};

const ADMIN_DEPTH: u16 = 31;
/// The most that this host moves in one command, whatever the target allows.
const MAX_TRANSFER_BYTES: u32 = 16 << 20;
const READY_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What a controller says of itself and of its namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub controller_id: u16,
    pub model: String,
    pub serial: String,
    pub nguid: Uuid,
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub block_bytes: u32,
    pub max_transfer_bytes: u32,
}

/// All queues of a controller, the admin queue first. They fail together.
type Queues = Rc<RefCell<Vec<Rc<Queue>>>>;

/// An enabled controller. Dropping it closes all its connections.
pub(super) struct Session {
    runtime: Rc<dyn Runtime>,
    address: SocketAddr,
    options: Options,
    /// Names the controller once it exists.
    connect_data: Box<ConnectData>,
    admin: Rc<Queue>,
    queues: Queues,
    notices_enabled: Cell<bool>,
}

impl Session {
    pub(super) async fn open(
        runtime: Rc<dyn Runtime>,
        network: &dyn Network,
        address: SocketAddr,
        nqn: &str,
        options: &Options,
    ) -> Result<Self, Error> {
        let mut host_id = [0; 16];
        runtime.fill_secret(&mut host_id);
        let connect_data = Box::new(ConnectData {
            host_id,
            controller: DYNAMIC_CONTROLLER.into(),
            subsystem: nqn_field(nqn)?,
            host: nqn_field(&options.host_nqn)?,
            ..FromZeros::new_zeroed()
        });
        let timeout = options.command_timeout;
        let admin = Queue::open(runtime.clone(), network, address, options.digests, ADMIN_DEPTH, timeout).await?;
        let queues = Rc::new(RefCell::new(vec![admin.clone()]));
        let notices_enabled = Cell::new(false);
        let options = options.clone();
        let mut session = Self { runtime, address, options, connect_data, admin, queues, notices_enabled };
        let id = session.runtime.timeout(timeout, session.enable()).await.ok_or(Error::TimedOut(timeout))??;
        session.connect_data.controller = id.into();
        let Self { runtime, admin, queues, options, .. } = &session;
        runtime.spawn(watch(runtime.clone(), admin.clone(), queues.clone(), options.clone()));
        Ok(session)
    }

    pub(super) async fn open_io_queues(&self, network: &dyn Network) -> Result<Vec<Rc<Queue>>, Error> {
        let Options { digests, depth, command_timeout, .. } = self.options;
        let capabilities = self.property(property::CAPABILITIES, property::WIDE).await?;
        let queue_depth = low_word(capabilities).min(u16::try_from(depth).unwrap_or(u16::MAX)).max(1);
        let last_wanted = u16::try_from(depth.saturating_sub(1) / usize::from(queue_depth)).unwrap_or(u16::MAX);
        let last_wanted = last_wanted.min(u16::MAX - 1);
        let granted = self.set_feature(feature::QUEUE_COUNT, u32::from(last_wanted) * 0x1_0001).await?;
        let last_queue = last_wanted.min(low_word(granted)).min(low_word(granted >> 16));

        let controller: IdentifyController = self.structure(structure::CONTROLLER, 0).await?;
        let capsule_bytes = controller.ioccsz.get().saturating_mul(16).saturating_sub(64);
        let mut queues = Vec::new();
        for id in 1..=last_queue + 1 {
            let runtime = self.runtime.clone();
            let queue = Queue::open(runtime, network, self.address, digests, queue_depth, command_timeout).await?;
            self.queues.borrow_mut().push(queue.clone());
            // The task that times commands out ends with the admin queue.
            self.admin.failure().map_or(Ok(()), Err)?;
            self.join(&queue, id, queue_depth).await?;
            queue.capsule_bytes.set(if controller.icdoff == 0 { capsule_bytes } else { 0 });
            queues.push(queue);
        }
        Ok(queues)
    }

    pub(super) async fn identify(&self) -> Result<Identity, Error> {
        let controller: IdentifyController = self.structure(structure::CONTROLLER, 0).await?;
        let namespace: IdentifyNamespace = self.structure(structure::NAMESPACE, self.namespace()).await?;
        let format = namespace.lbaf[usize::from(namespace.flbas & 0xf)];
        if !(9..=16).contains(&format.lbads) || format.metadata_bytes != 0 {
            return Err(Error::Unusable("its namespace is absent or has an unsupported block format"));
        }
        let bytes = |blocks: u64| blocks.saturating_mul(1 << format.lbads);
        let text = |field: &[u8]| trimmed(field).unwrap_or_default().to_owned();
        Ok(Identity {
            controller_id: controller.cntlid.get(),
            model: text(&controller.mn),
            serial: text(&controller.sn),
            nguid: Uuid::from_bytes(namespace.nguid),
            size_bytes: bytes(namespace.nsze.get()),
            used_bytes: bytes(namespace.nuse.get()),
            block_bytes: 1 << format.lbads,
            max_transfer_bytes: match controller.mdts {
                exponent @ 1..=12 => PAGE_BYTES << exponent,
                _ => MAX_TRANSFER_BYTES,
            },
        })
    }

    pub(super) async fn is_accessible(&self) -> Result<bool, Error> {
        const NON_OPTIMIZED: u8 = 2;
        const GROUPS_ONLY: u32 = 1 << 8;
        let log = self.log(page::ANA, 0, PAGE_BYTES as usize, RETAIN_EVENT | GROUPS_ONLY).await?;
        let groups = log[size_of::<AnaHeader>()..].chunks_exact(size_of::<AnaGroup>()).map(parse::<AnaGroup>);
        // Varve numbers a group like its one namespace.
        let mut ours = groups.filter(|group| group.group == self.namespace());
        Ok(ours.any(|group| [AnaGroup::OPTIMIZED, NON_OPTIMIZED].contains(&(group.state & 0xf))))
    }

    pub(super) fn namespace(&self) -> u32 {
        self.options.namespace
    }

    pub(super) fn close(&self, cause: &Error) {
        fail_all(&self.queues, cause);
    }

    /// The first call settles which are `wanted`.
    pub(super) async fn next_notice(&self, wanted: &[Notice]) -> Result<Notice, Error> {
        if !self.notices_enabled.get() {
            let wanted = wanted.iter().fold(0, |mask, notice| mask | notice.bit());
            self.set_feature(feature::EVENT_CONFIGURATION, wanted).await?;
            self.notices_enabled.set(true);
        }
        let request = Command::new(admin::EVENT_REQUEST, 0, &[]);
        let result = self.admin.submit("Asynchronous Event Request", request, Bytes::new()).await?;
        let notice = Notice::ALL.into_iter().find(|notice| u64::from(notice.result()) == result & 0xff_ffff);
        let notice = notice.ok_or(Error::Unusable("it reported an event that was not enabled"))?;
        self.log(notice.page(), 0, PAGE_BYTES as usize, 0).await?;
        Ok(notice)
    }

    /// `len` is a multiple of four, up to 256 KiB. `flags` go in dword 10.
    pub(super) async fn log(&self, page: u8, offset: u32, len: usize, flags: u32) -> Result<Bytes, Error> {
        let last_dword = u32::from(u16::try_from(len / 4 - 1).expect("log pages are read in short pieces"));
        let command = Command::new(admin::GET_LOG_PAGE, 0, &[last_dword << 16 | flags | u32::from(page), 0, offset]);
        self.admin.fetch("Get Log Page", command, (last_dword + 1) * 4).await
    }

    /// Returns the controller's id.
    async fn join(&self, queue: &Queue, id: u16, depth: u16) -> Result<u16, Error> {
        let keep_alive_ms = u32::try_from(self.options.keep_alive.as_millis()).unwrap_or(u32::MAX);
        let keep_alive_ms = if id == 0 { keep_alive_ms } else { 0 };
        // The host never has more commands in flight than the queue holds, so it needs no flow control.
        let connect = Connect { format: 0, queue: id, last_entry: depth, flow_control: false, keep_alive_ms };
        let data = Bytes::copy_from_slice(self.connect_data.as_bytes());
        let result = queue.submit("Connect", connect.to_command(), data).await.map_err(|error| match error {
            Error::Failed { status, .. } => Error::Refused(status),
            other => other,
        })?;
        if result & Connect::AUTHENTICATE != 0 {
            let keys = self.options.keys.as_ref().ok_or(Error::Unproven("the target asks for a key"))?;
            let (host, subsystem) =
                (&self.options.host_nqn, terminated(&self.connect_data.subsystem).unwrap_or_default());
            let transaction = Transaction { id: id.into(), host, subsystem, shared_secret: None };
            Box::pin(authenticate(&*self.runtime, queue, keys, &transaction)).await?;
        }
        Ok(low_word(result))
    }

    /// Creates the controller, and returns its id once it is ready.
    async fn enable(&self) -> Result<u16, Error> {
        const ENTRY_SIZES: u32 = 6 << 16 | 4 << 20;
        let id = self.join(&self.admin, 0, ADMIN_DEPTH).await?;
        let dwords = [0, property::CONFIGURATION, ENTRY_SIZES | property::ENABLE];
        self.admin.submit("Property Set", Command::fabrics(fabrics::PROPERTY_SET, &dwords), Bytes::new()).await?;
        while self.property(property::STATUS, 0).await? & u64::from(property::READY) == 0 {
            self.runtime.sleep(READY_POLL_INTERVAL).await;
        }
        Ok(id)
    }

    async fn property(&self, offset: u32, width: u32) -> Result<u64, Error> {
        self.admin.submit("Property Get", Command::fabrics(fabrics::PROPERTY_GET, &[width, offset]), Bytes::new()).await
    }

    async fn set_feature(&self, feature: u8, value: u32) -> Result<u64, Error> {
        let command = Command::new(admin::SET_FEATURES, 0, &[feature.into(), value]);
        self.admin.submit("Set Features", command, Bytes::new()).await
    }

    async fn structure<T: FromBytes>(&self, structure: u8, namespace: u32) -> Result<T, Error> {
        let command = Command::new(admin::IDENTIFY, namespace, &[structure.into()]);
        Ok(parse(&self.admin.fetch("Identify", command, IDENTIFY_BYTES).await?))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.close(&Error::Disconnected(io::ErrorKind::ConnectionAborted));
    }
}

/// For data that was fetched with the size of `T`.
pub(super) fn parse<T: FromBytes>(data: &[u8]) -> T {
    T::read_from_bytes(data).expect("a fetch returns the length that was asked for")
}

fn low_word(value: u64) -> u16 {
    halves((value & 0xffff_ffff) as u32).0
}

pub(super) fn nqn_field(nqn: &str) -> Result<[u8; 256], Error> {
    let valid = (1..=MAX_NQN_BYTES).contains(&nqn.len()) && !nqn.contains('\0');
    if valid { Ok(padded(nqn, 0)) } else { Err(Error::BadNqn(nqn.to_owned())) }
}

fn fail_all(queues: &Queues, error: &Error) {
    queues.borrow().iter().for_each(|queue| queue.fail(error.clone()));
}

/// The controller's one timer: sends Keep Alive, and fails all queues when the target is late or the admin queue ends.
async fn watch(runtime: Rc<dyn Runtime>, admin: Rc<Queue>, queues: Queues, options: Options) {
    let Options { keep_alive, command_timeout, .. } = options;
    let patience = if keep_alive.is_zero() { command_timeout } else { keep_alive.min(command_timeout) };
    let error = loop {
        if let Some(error) = runtime.timeout(patience / 3, admin.failed()).await {
            break error;
        }
        let now = runtime.now();
        if queues.borrow().iter().any(|queue| queue.longest_wait(now) >= command_timeout) {
            break Error::TimedOut(command_timeout);
        }
        let ping = admin.submit("Keep Alive", Command::new(admin::KEEP_ALIVE, 0, &[]), Bytes::new());
        if runtime.timeout(patience, ping).await.is_none() {
            break Error::TimedOut(patience);
        }
    };
    fail_all(&queues, &error);
}
