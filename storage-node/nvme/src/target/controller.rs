//! One host's association with a subsystem: an admin queue, and the I/O queues that joined it.
//!
//! The I/O queues share an issuer and end together. The admin queue outlives them, because Linux shuts a controller
//! down after it has closed them, and SPDK opens and closes them at will. Later I/O queues get a new issuer.
//!
//! Devices get an issuer for each namespace, which ends with that of the queues, or alone when the host loses a right.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    net::SocketAddr,
    ops::RangeInclusive,
    rc::{Rc, Weak},
    time::Duration,
};

use varve_io::{Issuer, Runtime, Signal, Time};

use super::{budget::Account, events::Events, queue::Queue, subsystem::Subsystem};
use crate::wire::{
    command::{MAX_CONTROLLER_ID, property},
    log::Notice,
};

/// A discovery controller without a keep-alive timer ends after this much silence.
const DISCOVERY_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Ending {
    #[error("its admin connection ended")]
    Disconnected,
    #[error("its keep-alive timer expired")]
    KeepAliveExpired,
    #[error("its host stopped sending or taking data")]
    Stalled,
    #[error("its host connected anew")]
    Superseded,
    #[error("its host is no longer allowed")]
    HostRemoved,
    #[error("its id no longer belongs to this node")]
    IdWithdrawn,
    #[error("this node stopped serving the volume")]
    DeviceWithdrawn,
    #[error("the export was removed")]
    ExportRemoved,
    #[error("there are too many discovery controllers")]
    Displaced,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct HostIdentity {
    pub(super) nqn: String,
    pub(super) id: [u8; 16],
}

/// What a controller for a volume has, and a discovery controller lacks.
pub(super) struct Attachment {
    pub(super) subsystem: Rc<Subsystem>,
    pub(super) account: Rc<Account>,
}

pub(super) struct Controller {
    pub(super) id: u16,
    pub(super) host: HostIdentity,
    /// The target's address that the host connected to.
    pub(super) path: SocketAddr,
    pub(super) attachment: Option<Attachment>,
    pub(super) admin: Rc<Queue>,
    pub(super) events: Events,
    pub(super) last_heard: Cell<Time>,
    /// Notified when the issuer is revoked, the controller ends or its keep-alive timeout changes.
    pub(super) changed: Signal,
    keep_alive_ms: Cell<u32>,
    configuration: Cell<u32>,
    issuer: RefCell<Issuer>,
    namespace_issuers: RefCell<BTreeMap<u32, Issuer>>,
    io_queues: RefCell<Vec<Rc<Queue>>>,
    ended: Cell<bool>,
}

impl Controller {
    pub(super) fn new(
        id: u16,
        host: HostIdentity,
        path: SocketAddr,
        attachment: Option<Attachment>,
        admin: Rc<Queue>,
        now: Time,
    ) -> Self {
        Self {
            id,
            host,
            path,
            attachment,
            admin,
            events: Events::default(),
            last_heard: Cell::new(now),
            changed: Signal::default(),
            keep_alive_ms: Cell::new(0),
            configuration: Cell::new(0),
            issuer: RefCell::default(),
            namespace_issuers: RefCell::default(),
            io_queues: RefCell::default(),
            ended: Cell::new(false),
        }
    }

    /// `None` for a discovery controller.
    pub(super) fn subsystem(&self) -> Option<&Subsystem> {
        self.attachment.as_ref().map(|attachment| &*attachment.subsystem)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended.get()
    }

    pub(super) fn keep_alive_ms(&self) -> u32 {
        self.keep_alive_ms.get()
    }

    /// Zero turns the timer off.
    pub(super) fn set_keep_alive_ms(&self, timeout_ms: u32) {
        self.keep_alive_ms.set(timeout_ms);
        self.changed.notify();
    }

    pub(super) fn configuration(&self) -> u32 {
        self.configuration.get()
    }

    pub(super) fn configure(&self, configuration: u32) {
        let was_enabled = self.is_enabled();
        self.configuration.set(configuration);
        if !self.takes_io() {
            self.end_io();
        }
        if was_enabled && !self.is_enabled() {
            self.events.reset();
        }
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.configuration() & property::ENABLE != 0
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.configuration() & property::SHUTDOWN != 0
    }

    pub(super) fn has_io_queues(&self) -> bool {
        !self.io_queues.borrow().is_empty()
    }

    /// The issuer for the new queue's commands. `None` if its id is in use or the controller is not running.
    pub(super) fn add_io_queue(&self, queue: &Rc<Queue>) -> Option<Issuer> {
        let mut queues = self.io_queues.borrow_mut();
        (self.takes_io() && queues.iter().all(|other| other.id != queue.id)).then(|| {
            queues.push(queue.clone());
            self.issuer.borrow().clone()
        })
    }

    /// For a command of a queue whose own issuer stands.
    pub(super) fn issuer_for(&self, namespace: u32) -> Issuer {
        self.namespace_issuers.borrow_mut().entry(namespace).or_default().clone()
    }

    /// Ends the commands under way on one namespace with a path error, so that the host sends them again.
    pub(super) fn revoke(&self, namespace: u32) {
        self.namespace_issuers.borrow_mut().remove(&namespace).inspect(Issuer::revoke);
    }

    pub(super) fn note_changed(&self, namespace: u32) {
        let mut changed = self.events.changed_namespaces.borrow_mut();
        // Whatever the log lists, hosts scan them all.
        if changed.len() < 1024 {
            changed.insert(namespace);
        }
        drop(changed);
        self.raise(Notice::NamespaceChanged);
    }

    /// Revokes the issuers, then closes every I/O queue.
    pub(super) fn end_io(&self) {
        self.issuer.take().revoke();
        self.namespace_issuers.take().values().for_each(Issuer::revoke);
        self.io_queues.take().iter().for_each(|queue| queue.sender.close());
        self.changed.notify();
    }

    pub(super) fn end(&self, reason: Ending) {
        if self.ended.replace(true) {
            return;
        }
        self.end_io();
        self.admin.sender.close();
        if let Some(subsystem) = self.subsystem() {
            let subsystem = &subsystem.nqn;
            tracing::info!(subsystem, host = self.host.nqn, controller = self.id, "controller ended: {reason}");
        }
    }

    pub(super) fn raise(&self, notice: Notice) {
        self.events.raise(notice);
        self.events.deliver(&self.admin);
    }

    /// Runs the controller's one timer until it ends.
    pub(super) async fn watch(self: Rc<Self>, runtime: Rc<dyn Runtime>, stall_timeout: Duration) {
        while !self.has_ended() {
            let (now, keep_alive_ms) = (runtime.now(), self.keep_alive_ms());
            let silence = now - self.last_heard.get();
            let patience = match keep_alive_ms {
                0 if self.attachment.is_none() => DISCOVERY_IDLE_TIMEOUT,
                0 => Duration::MAX,
                timeout_ms => Duration::from_millis(timeout_ms.into()),
            };
            if silence >= patience {
                return self.end(Ending::KeepAliveExpired);
            }
            if self.io_queues.borrow().iter().any(|queue| queue.stalled_for(now) >= stall_timeout) {
                return self.end(Ending::Stalled);
            }
            let changed = self.changed.wait_until(|| self.has_ended() || self.keep_alive_ms() != keep_alive_ms);
            runtime.timeout((patience - silence).min(stall_timeout / 4), changed).await;
        }
    }

    fn takes_io(&self) -> bool {
        self.is_enabled() && !self.is_shut_down()
    }
}

/// The controllers of one subsystem, by id.
#[derive(Default)]
pub(super) struct Roster {
    controllers: RefCell<BTreeMap<u16, Weak<Controller>>>,
    last_id: Cell<Option<u16>>,
}

impl Roster {
    pub(super) fn live(&self) -> Vec<Rc<Controller>> {
        let controllers = self.controllers.borrow();
        controllers.values().filter_map(Weak::upgrade).filter(|controller| !controller.has_ended()).collect()
    }

    pub(super) fn get(&self, id: u16) -> Option<Rc<Controller>> {
        self.controllers.borrow().get(&id)?.upgrade().filter(|controller| !controller.has_ended())
    }

    /// Ids go round, so that a late Connect for an ended controller does not find its successor.
    pub(super) fn free_id(&self, ids: &RangeInclusive<u16>) -> Option<u16> {
        let (first, last) = (*ids.start(), MAX_CONTROLLER_ID.min(*ids.end()));
        let next = self.last_id.get().map(|id| id + 1).filter(|id| (first..=last).contains(id)).unwrap_or(first);
        (next..=last).chain(first..next).find(|id| self.get(*id).is_none()).inspect(|id| self.last_id.set(Some(*id)))
    }

    pub(super) fn insert(&self, controller: &Rc<Controller>) {
        let mut controllers = self.controllers.borrow_mut();
        controllers.retain(|_, controller| controller.strong_count() > 0);
        controllers.insert(controller.id, Rc::downgrade(controller));
    }

    pub(super) fn end_where(&self, reason: Ending, condition: impl Fn(&Controller) -> bool) {
        self.live().iter().filter(|controller| condition(controller)).for_each(|controller| controller.end(reason));
    }
}
