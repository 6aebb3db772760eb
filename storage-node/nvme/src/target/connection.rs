//! The life of a socket: admission, the handshake, its queue, and its end.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io,
    net::SocketAddr,
    rc::Rc,
};

use bytes::BytesMut;
use varve_io::Stream;
use varve_types::ChapKeys;
use zerocopy::FromBytes;

use super::{
    MAX_TRANSFER_BYTES, Target, admin,
    authenticate::{Exchange, Unproven},
    connect::{self, Applicant, Joined, Refusal},
    controller::Ending,
    io_queue::IoQueue,
    queue::Queue,
};
use crate::{
    transport::{Broken, Integrity, Receiver, Sender},
    wire::{
        chap::Transaction,
        command::{Command, Connect, ConnectData, fabrics},
        pdu::{ADMIN_CAPSULE_BYTES, Framing, Header, Pdu, Violation, field},
        status::Status,
    },
};

/// Counts the sockets.
#[derive(Default)]
pub(super) struct Door {
    open: Cell<usize>,
    last_ticket: Cell<u64>,
    /// Those without a successful Connect, oldest first.
    pending: RefCell<BTreeMap<u64, Rc<Sender>>>,
}

/// A connection that has been read up to the end of its first command, which has no answer yet.
pub struct Greeting {
    framing: Framing,
    command: Command,
    data: BytesMut,
    integrity: Integrity,
    rest: BytesMut,
}

pub(super) fn admit(target: &Rc<Target>, stream: Rc<dyn Stream>, mut greeting: Option<Greeting>) {
    let Target { door, limits, runtime, .. } = &**target;
    let full = door.open.get() >= limits.connections;
    let mut pending = door.pending.borrow_mut();
    // A host that means to connect does so at once, so the oldest pending socket is the least likely to.
    if full || pending.len() >= limits.pending_connections {
        let Some((_, oldest)) = pending.pop_first() else {
            tracing::warn!(peer = %stream.peer_address(), limit = limits.connections, "too many NVMe/TCP connections");
            return stream.shutdown();
        };
        oldest.outbox.close();
    }
    door.open.update(|open| open + 1);
    door.last_ticket.update(|ticket| ticket + 1);
    let connection = Connection {
        target: target.clone(),
        ticket: door.last_ticket.get(),
        local: stream.local_address(),
        peer: stream.peer_address(),
        sender: Rc::new(Sender::start(&**runtime, stream.clone())),
        receiver: Receiver::resume(stream.clone(), greeting.as_mut().map(|it| it.rest.split()).unwrap_or_default()),
        stream,
    };
    pending.insert(connection.ticket, connection.sender.clone());
    runtime.spawn(connection.run(greeting));
}

/// Why a PDU that is well formed does not belong where it came.
pub(super) fn unexpected(pdu: &Pdu) -> Broken {
    match pdu.header {
        Header::IcRequest(_) | Header::Command(_) | Header::HostData { .. } => Violation::Sequence.into(),
        _ => Violation::InvalidField(field::KIND).into(),
    }
}

/// The next PDU of a connection that takes nothing but commands with little data.
pub(super) async fn next_command(receiver: &mut Receiver) -> Result<(Command, Pdu), Broken> {
    let pdu = receiver.next().await?;
    match pdu.header {
        Header::Command(_) if pdu.data_len > ADMIN_CAPSULE_BYTES => Err(Violation::LimitExceeded.into()),
        Header::Command(command) => Ok((command, pdu)),
        _ => Err(unexpected(&pdu)),
    }
}

struct Connection {
    target: Rc<Target>,
    ticket: u64,
    local: SocketAddr,
    peer: SocketAddr,
    sender: Rc<Sender>,
    receiver: Receiver,
    stream: Rc<dyn Stream>,
}

impl Connection {
    async fn run(mut self, greeting: Option<Greeting>) {
        let target = self.target.clone();
        let joined = target.runtime.timeout(target.limits.connect_timeout, self.handshake(greeting)).await;
        target.door.pending.borrow_mut().remove(&self.ticket);
        match joined.unwrap_or_else(|| Err(io::Error::from(io::ErrorKind::TimedOut).into())) {
            Ok(None) => {}
            Ok(Some(Joined::Admin(controller))) => {
                target.runtime.spawn(controller.clone().watch(target.runtime.clone(), target.limits.stall_timeout));
                let Err(broken) = admin::serve(&target, &controller, &mut self.receiver).await;
                self.report(&broken);
                controller.end(Ending::Disconnected);
            }
            Ok(Some(Joined::Io { controller, queue, issuer })) => {
                let queue = IoQueue::new(target.runtime.clone(), controller, queue, issuer);
                let Err(broken) = queue.serve(&mut self.receiver).await;
                self.report(&broken);
                queue.end();
            }
            Err(broken) => self.report(&broken),
        }
        self.sender.finish(&*target.runtime).await;
        target.door.open.update(|open| open - 1);
    }

    /// Only queues the termination, so the caller revokes the issuer before the host can learn of it.
    fn report(&self, broken: &Broken) {
        match broken {
            Broken::Stream(error) => tracing::debug!(peer = %self.peer, %error, "NVMe/TCP connection ended"),
            Broken::Terminated(violation) => tracing::warn!(peer = %self.peer, "a host reported: {violation}"),
            Broken::Violation(violation) => {
                tracing::info!(peer = %self.peer, "closing an NVMe/TCP connection: {violation}");
                self.sender.terminate(Header::ControllerTermination, *violation, &self.receiver);
            }
        }
    }

    async fn greet(&mut self) -> Result<Greeting, Broken> {
        let pdu = self.receiver.next().await?;
        let Header::IcRequest(hello) = pdu.header else { return Err(unexpected(&pdu)) };
        let framing = Framing::agree(&hello)?;
        self.sender.send(&Header::IcResponse(framing.hello(MAX_TRANSFER_BYTES)), &[]);
        self.set_framing(framing);
        let (command, pdu) = next_command(&mut self.receiver).await?;
        let mut data = BytesMut::new();
        let integrity = self.receiver.copy_data(&pdu, &mut data).await?;
        Ok(Greeting { framing, command, data, integrity, rest: BytesMut::new() })
    }

    fn set_framing(&mut self, framing: Framing) {
        self.sender.framing.set(framing);
        self.receiver.framing = framing;
    }

    /// `None` if the connection has gone to another reactor.
    async fn handshake(&mut self, greeting: Option<Greeting>) -> Result<Option<Joined>, Broken> {
        let greeting = if let Some(greeting) = greeting { greeting } else { self.greet().await? };
        self.set_framing(greeting.framing);
        if self.sender.outbox.is_closed() {
            return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into());
        }
        let Greeting { command, integrity, .. } = greeting;
        let connect = Connect::from_command(&command);
        let queue = Rc::new(Queue::new(self.sender.clone(), &connect));
        let screened = connect_data(&command, &greeting.data, integrity)
            .map_err(Refusal::from)
            .and_then(|data| connect::screen(&self.target, &connect, data, self.local, self.peer));
        let subsystem = screened.as_ref().ok().and_then(|applicant| applicant.subsystem.as_ref());
        if let Some(sibling) = subsystem.zip(self.target.usher.get()).and_then(|(it, usher)| usher(&it.nqn)) {
            self.sender.outbox.flushed().await;
            sibling(self.stream.clone(), Greeting { rest: self.receiver.take_rest(), ..greeting });
            return Ok(None);
        }
        let refusal = match screened.and_then(|applicant| Ok((applicant.choose_id(&self.target)?, applicant))) {
            Ok((id, applicant)) => match applicant.subsystem.as_ref().and_then(|it| it.keys_of(&applicant.host.nqn)) {
                Some(keys) => {
                    queue.respond(command.id.get(), Status::SUCCESS, u64::from(id) | Connect::AUTHENTICATE);
                    Box::pin(self.authenticate(&applicant, &queue, &keys)).await?;
                    let joined = applicant.join(&self.target, id, queue);
                    return joined.map(Some).map_err(|_| io::Error::from(io::ErrorKind::ConnectionAborted).into());
                }
                None => match applicant.join(&self.target, id, queue.clone()) {
                    Ok(joined) => {
                        queue.respond(command.id.get(), Status::SUCCESS, id.into());
                        return Ok(Some(joined));
                    }
                    Err(refusal) => refusal,
                },
            },
            Err(refusal) => refusal,
        };
        queue.respond(command.id.get(), refusal.status, refusal.location.into());
        // The host closes first, or it could see the close before the refusal and miss the reason.
        self.receiver.next().await?;
        Err(Violation::Sequence.into())
    }

    async fn authenticate(&mut self, applicant: &Applicant<'_>, queue: &Queue, keys: &ChapKeys) -> Result<(), Broken> {
        let (host, subsystem) = (&*applicant.host.nqn, applicant.subsystem.as_ref().map_or("", |it| &it.nqn));
        let transaction = Transaction { id: 0.into(), host, subsystem, shared_secret: None };
        let (runtime, receiver) = (&*self.target.runtime, &mut self.receiver);
        let mut exchange = Exchange { runtime, queue, receiver, keys, transaction };
        match exchange.run().await {
            Ok(()) if self.sender.outbox.is_closed() => Err(io::Error::from(io::ErrorKind::ConnectionAborted).into()),
            Ok(()) => Ok(()),
            Err(Unproven::Broken(broken)) => Err(broken),
            Err(Unproven::Rejected(rejection)) => {
                tracing::warn!(subsystem, host, peer = %self.peer, "refused a host: {rejection}");
                Err(exchange.reject(rejection).await)
            }
        }
    }
}

fn connect_data<'a>(command: &Command, data: &'a [u8], integrity: Integrity) -> Result<&'a ConnectData, Status> {
    if command.fabrics_kind() != Some(fabrics::CONNECT) {
        return Err(Status::SEQUENCE_ERROR);
    }
    if integrity == Integrity::Damaged {
        return Err(Status::TRANSIENT_TRANSPORT_ERROR);
    }
    command.check_flags()?;
    command.check_capsule_data(u32::try_from(data.len()).map_err(|_| Status::SGL_LENGTH_INVALID)?)?;
    ConnectData::ref_from_bytes(data).map_err(|_| Status::SGL_LENGTH_INVALID)
}
