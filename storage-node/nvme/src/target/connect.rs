//! The Connect command: who gets a controller, and which queues may join it.
//!
//! Linux deletes a controller, and with its last one the block device, when a reconnect is refused with Do Not Retry.
//! So that bit is kept for a malformed Connect, and for a host or subsystem that a ready target does not know.

use std::{net::SocketAddr, rc::Rc};

use varve_io::Issuer;

use super::{
    IO_QUEUES, QUEUE_ENTRIES, Target,
    controller::{Attachment, Controller, Ending, HostIdentity, Roster},
    queue::Queue,
    subsystem::Subsystem,
};
use crate::wire::{
    DISCOVERY_NQN, MAX_NQN_BYTES,
    command::{Connect, ConnectData, DYNAMIC_CONTROLLER, MAX_CONTROLLER_ID},
    status::Status,
    terminated,
};

pub(super) enum Joined {
    Admin(Rc<Controller>),
    Io { controller: Rc<Controller>, queue: Rc<Queue>, issuer: Issuer },
}

pub(super) struct Refusal {
    pub(super) status: Status,
    /// Of the invalid parameter.
    pub(super) location: u32,
}

impl Refusal {
    fn invalid(location: u32) -> Self {
        Self { status: Status::CONNECT_INVALID_PARAMETERS, location }
    }
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self { status, location: 0 }
    }
}

/// A Connect that is well formed, from a host that is allowed.
pub(super) struct Applicant<'a> {
    connect: &'a Connect,
    /// That an I/O queue is to join.
    controller: u16,
    pub(super) host: HostIdentity,
    /// `None` stands for discovery.
    pub(super) subsystem: Option<Rc<Subsystem>>,
    path: SocketAddr,
    peer: SocketAddr,
}

/// It changes nothing, since the host may have yet to authenticate.
pub(super) fn screen<'a>(
    target: &Target,
    connect: &'a Connect,
    data: &ConnectData,
    path: SocketAddr,
    peer: SocketAddr,
) -> Result<Applicant<'a>, Refusal> {
    if connect.format != 0 {
        return Err(Status::CONNECT_INCOMPATIBLE_FORMAT.into());
    }
    // Admin commands run one at a time, so a longer admin queue costs nothing.
    if connect.last_entry == 0 || (connect.queue != 0 && connect.last_entry >= QUEUE_ENTRIES) {
        return Err(Refusal::invalid(Connect::AT_QUEUE_SIZE));
    }
    let subsystem_nqn = nqn(&data.subsystem).ok_or(Refusal::invalid(Connect::AT_SUBSYSTEM))?;
    let host_nqn = nqn(&data.host).ok_or(Refusal::invalid(Connect::AT_HOST))?;
    let host = HostIdentity { nqn: host_nqn.to_owned(), id: data.host_id };
    let subsystem = find_subsystem(target, subsystem_nqn, host_nqn).inspect_err(|refusal| {
        tracing::info!(subsystem = subsystem_nqn, host = host_nqn, %peer, "refused a host: {}", refusal.status);
    })?;

    if connect.queue > IO_QUEUES || connect.queue != 0 && subsystem.is_none() {
        return Err(Refusal::invalid(Connect::AT_QUEUE));
    }
    if connect.queue == 0 && data.controller != DYNAMIC_CONTROLLER {
        return Err(Refusal::invalid(Connect::AT_CONTROLLER));
    }
    let path = SocketAddr::new(path.ip().to_canonical(), path.port());
    Ok(Applicant { connect, controller: data.controller.get(), host, subsystem, path, peer })
}

impl Applicant<'_> {
    fn supersedes(&self, old: &Controller) -> bool {
        old.host.nqn == self.host.nqn && old.path == self.path
    }

    /// The id of the controller that it would join or get.
    pub(super) fn choose_id(&self, target: &Target) -> Result<u16, Refusal> {
        let id = match &self.subsystem {
            Some(_) if self.connect.queue != 0 => Some(self.controller),
            Some(subsystem) => (subsystem.controllers.free_id(&subsystem.controller_ids.borrow()))
                .or_else(|| subsystem.controllers.live().iter().find(|old| self.supersedes(old)).map(|old| old.id)),
            None => target.discovery.controllers.free_id(&(1..=MAX_CONTROLLER_ID)),
        };
        id.ok_or(Status::CONNECT_CONTROLLER_BUSY.into())
    }

    pub(super) fn join(self, target: &Target, id: u16, queue: Rc<Queue>) -> Result<Joined, Refusal> {
        let roster: &Roster = match &self.subsystem {
            Some(subsystem) if self.connect.queue != 0 => return join_io(subsystem, id, &self.host, queue),
            Some(subsystem) => {
                subsystem.controllers.end_where(Ending::Superseded, |old| self.supersedes(old));
                // Both may have changed while the host authenticated.
                if !subsystem.lists(&self.host.nqn) || subsystem.controllers.get(id).is_some() {
                    return Err(Status::CONNECT_CONTROLLER_BUSY.into());
                }
                &subsystem.controllers
            }
            None => {
                make_room_for_discovery(target);
                &target.discovery.controllers
            }
        };
        let Self { connect, host, path, peer, .. } = self;
        let attachment = self.subsystem.clone().map(|subsystem| {
            tracing::info!(subsystem = subsystem.nqn, host = host.nqn, %peer, controller = id, "host connected");
            Attachment { subsystem, account: target.budget.open(&host.nqn) }
        });
        let controller = Rc::new(Controller::new(id, host, path, attachment, queue, target.runtime.now()));
        controller.set_keep_alive_ms(connect.keep_alive_ms);
        roster.insert(&controller);
        Ok(Joined::Admin(controller))
    }
}

fn nqn(field: &[u8]) -> Option<&str> {
    terminated(field).filter(|nqn| (1..=MAX_NQN_BYTES).contains(&nqn.len()))
}

/// `None` stands for discovery, which waits until the target is ready because hosts act on what its log lacks.
fn find_subsystem(target: &Target, nqn: &str, host: &str) -> Result<Option<Rc<Subsystem>>, Refusal> {
    match target.subsystem(nqn) {
        Some(subsystem) if subsystem.lists(host) => Ok(Some(subsystem)),
        _ if !target.ready.get() => Err(Status::CONNECT_CONTROLLER_BUSY.into()),
        Some(_) => Err(Status::CONNECT_INVALID_HOST.into()),
        None if nqn == DISCOVERY_NQN => Ok(None),
        None => Err(Refusal::invalid(Connect::AT_SUBSYSTEM)),
    }
}

fn join_io(subsystem: &Subsystem, id: u16, host: &HostIdentity, queue: Rc<Queue>) -> Result<Joined, Refusal> {
    // The controller may have ended a moment ago, and then the host must be free to start over.
    let gone = Refusal { status: Status::CONNECT_INVALID_PARAMETERS.retryable(), location: Connect::AT_CONTROLLER };
    let controller = subsystem.controllers.get(id).filter(|controller| controller.host == *host).ok_or(gone)?;
    let issuer = controller.add_io_queue(&queue).ok_or(Status::SEQUENCE_ERROR)?;
    Ok(Joined::Io { controller, queue, issuer })
}

/// Displaces hosts that no export lists before any that one does, and among equals the longest silent.
fn make_room_for_discovery(target: &Target) {
    let controllers = target.discovery.controllers.live();
    if controllers.len() < target.limits.discovery_controllers {
        return;
    }
    let subsystems = target.subsystems.borrow();
    let is_listed = |host: &str| subsystems.values().any(|subsystem| subsystem.lists(host));
    let mut by_silence = controllers;
    by_silence.sort_by_key(|controller| controller.last_heard.get());
    if let Some(victim) = by_silence.iter().find(|controller| !is_listed(&controller.host.nqn)).or(by_silence.first()) {
        victim.end(Ending::Displaced);
    }
}
