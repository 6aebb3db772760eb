//! An I/O queue: its reader, and a task for each command.
//!
//! Data is covered by a reservation from before it is read or asked for until the device or the socket is done with it.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    future::poll_fn,
    io,
    pin::pin,
    rc::Rc,
    task::Poll,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use slab::Slab;
use tokio::sync::oneshot;
use varve_io::{BlockDevice, BlockError, Issuer, LocalFuture, Pass, Runtime, yield_now};
use zerocopy::FromZeros;

use super::{
    CAPSULE_BYTES, MAX_TRANSFER_BYTES,
    budget::{Account, Pool, Reservation},
    connection::unexpected,
    controller::Controller,
    io_command::{Extent, Operation, deallocate, status_of, without_namespace},
    namespace::Namespace,
    queue::{BACKLOG_BYTES, Queue},
    reservations::{Change, Use},
    reserve::Session,
    subsystem::Subsystem,
    vigil::Vigil,
};
use crate::{
    transport::{Broken, Integrity, Receiver},
    wire::{
        command::{ALL_NAMESPACES, Command},
        log::{ErrorEntry, TRANSPORT_TCP},
        pdu::{Header, Pdu, Transfer, Violation, field},
        status::Status,
    },
};

/// What a command ends with once its issuer is revoked.
const REVOKED: Status = Status::INTERNAL_PATH_ERROR;
/// Before a write that has no room to wait in goes back to its host, which sends it again at once.
const NO_ROOM_PAUSE: Duration = Duration::from_secs(1);
const WITHDRAWAL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A command's data, and the room it takes.
struct Payload {
    data: Bytes,
    _reservation: Reservation,
}

/// An R2T that the host has yet to answer in full.
struct Solicited {
    command: u16,
    len: u32,
    received: BytesMut,
    damaged: bool,
    done: oneshot::Sender<Result<Bytes, Status>>,
}

pub(super) struct IoQueue {
    runtime: Rc<dyn Runtime>,
    controller: Rc<Controller>,
    subsystem: Rc<Subsystem>,
    account: Rc<Account>,
    queue: Rc<Queue>,
    issuer: Issuer,
    outstanding: Cell<u32>,
    vigil: Vigil,
    /// Read data in the outbox.
    sending_bytes: Cell<u64>,
    /// The part of it that no task waits for yet, and its room.
    just_read: RefCell<Option<(u64, Reservation)>>,
    /// By transfer tag.
    solicited: RefCell<Slab<Solicited>>,
}

impl IoQueue {
    pub(super) fn new(
        runtime: Rc<dyn Runtime>,
        controller: Rc<Controller>,
        queue: Rc<Queue>,
        issuer: Issuer,
    ) -> Rc<Self> {
        let attachment = controller.attachment.as_ref().expect("discovery controllers get no I/O queues");
        Rc::new(Self {
            runtime,
            subsystem: attachment.subsystem.clone(),
            account: attachment.account.clone(),
            controller,
            queue,
            issuer,
            outstanding: Cell::new(0),
            vigil: Vigil::default(),
            sending_bytes: Cell::new(0),
            just_read: RefCell::default(),
            solicited: RefCell::default(),
        })
    }

    pub(super) async fn serve(self: &Rc<Self>, receiver: &mut Receiver) -> Result<Infallible, Broken> {
        while !self.issuer.is_revoked() {
            self.queue.sender.outbox.below(self.sending_bytes.get() + BACKLOG_BYTES).await;
            let pdu = receiver.next().await?;
            match pdu.header {
                Header::Command(command) => self.accept(command, &pdu, receiver).await?,
                Header::HostData { transfer, last } => self.receive(&transfer, last, &pdu, receiver).await?,
                _ => return Err(unexpected(&pdu)),
            }
        }
        Err(aborted())
    }

    /// Called when the reader has stopped.
    pub(super) fn end(&self) {
        // With a revoked issuer, this queue has ended already, and the controller may have newer ones.
        if !self.issuer.is_revoked() {
            self.controller.end_io();
        }
        self.solicited.take();
    }

    async fn accept(self: &Rc<Self>, command: Command, pdu: &Pdu, receiver: &mut Receiver) -> Result<(), Broken> {
        if pdu.data_len > CAPSULE_BYTES {
            return Err(Violation::LimitExceeded.into());
        }
        if self.outstanding.get() == self.queue.entries() {
            return Err(Violation::Sequence.into());
        }
        self.controller.last_heard.set(self.runtime.turn_began());
        self.queue.consume_entry();
        let mut capsule = None;
        if pdu.data_len > 0 {
            let reservation = match self.account.try_reserve(Pool::Capsules, pdu.data_len) {
                Some(reservation) => reservation,
                None => {
                    let room = self.reserve(Pool::Capsules, pdu.data_len);
                    self.queue.throttle(&*self.runtime, room).await.map_err(|_| aborted())?
                }
            };
            let mut data = BytesMut::with_capacity(pdu.data_len as usize);
            if self.queue.wait_for_host(&*self.runtime, receiver.copy_data(pdu, &mut data)).await? == Integrity::Damaged
            {
                self.queue.respond(command.id.get(), Status::TRANSIENT_TRANSPORT_ERROR, 0);
                return Ok(());
            }
            capsule = Some(Payload { data: data.freeze(), _reservation: reservation });
        }
        if self.outstanding.replace(self.outstanding.get() + 1) == 0 {
            self.vigil.note_command(&*self.runtime);
        }
        self.runtime.spawn(self.clone().run(command, pdu.data_len, capsule));
        Ok(())
    }

    /// Takes in an H2CData PDU.
    async fn receive(&self, transfer: &Transfer, last: bool, pdu: &Pdu, receiver: &mut Receiver) -> Result<(), Broken> {
        let tag = usize::from(transfer.tag.get());
        let mut buffer = self.claim_buffer(transfer, last)?;
        let integrity = receiver.copy_data(pdu, &mut buffer).await?;
        let mut table = self.solicited.borrow_mut();
        let solicited = &mut table[tag];
        solicited.received = buffer;
        solicited.damaged |= integrity == Integrity::Damaged;
        if solicited.received.len() == solicited.len as usize {
            let Solicited { received, damaged, done, .. } = table.remove(tag);
            let outcome = if damaged { Err(Status::TRANSIENT_TRANSPORT_ERROR) } else { Ok(received.freeze()) };
            // The command's task waits for as long as the entry exists, unless the runtime is going away.
            let _ = done.send(outcome);
        }
        Ok(())
    }

    /// Checks that the PDU is the next part of what an R2T asked for, and takes the buffer that it extends.
    fn claim_buffer(&self, transfer: &Transfer, last: bool) -> Result<BytesMut, Violation> {
        let mut table = self.solicited.borrow_mut();
        let solicited = table.get_mut(transfer.tag.get().into()).ok_or(Violation::InvalidField(field::TAG))?;
        let end = u64::from(transfer.offset.get()) + u64::from(transfer.len.get());
        if transfer.command != solicited.command {
            Err(Violation::InvalidField(field::COMMAND_ID))
        } else if transfer.len.get() > MAX_TRANSFER_BYTES {
            Err(Violation::LimitExceeded)
        } else if end > solicited.len.into() {
            Err(Violation::OutOfRange)
        } else if transfer.offset.get() as usize != solicited.received.len() {
            Err(Violation::Sequence)
        } else if last && end < solicited.len.into() {
            Err(Violation::InvalidField(field::FLAGS))
        } else {
            Ok(std::mem::take(&mut solicited.received))
        }
    }

    async fn run(self: Rc<Self>, command: Command, capsule_len: u32, capsule: Option<Payload>) {
        let outcome = self.execute(&command, capsule_len, capsule).await;
        self.outstanding.update(|commands| commands - 1);
        if self.outstanding.get() == 0 {
            self.vigil.note_empty(&*self.runtime);
        }
        match outcome {
            Ok(None) => self.queue.respond(command.id.get(), Status::SUCCESS, 0),
            Ok(Some((parts, reservation))) => {
                let len = command.sgl.len.get();
                self.queue.respond_with_data(command.id.get(), len, &parts);
                drop(parts);
                self.hold_until_sent(len, reservation).await;
            }
            Err(status) => {
                if status == Status::UNRECOVERED_READ_ERROR {
                    self.log_media_error(&command, status);
                }
                self.queue.respond(command.id.get(), status, 0);
            }
        }
    }

    /// Of the reads that end in one turn, only the first stays to wait for the socket.
    async fn hold_until_sent(&self, len: u32, reservation: Reservation) {
        self.sending_bytes.update(|bytes| bytes + u64::from(len));
        if let Some((bytes, all)) = &mut *self.just_read.borrow_mut() {
            *bytes += u64::from(len);
            return all.absorb(reservation);
        }
        self.just_read.replace(Some((len.into(), reservation)));
        yield_now().await;
        let (sent_bytes, _reservation) = self.just_read.take().expect("only the first takes it");
        self.queue.wait_for_host(&*self.runtime, self.queue.sender.outbox.flushed()).await;
        self.sending_bytes.update(|bytes| bytes - sent_bytes);
    }

    /// A read returns its data.
    async fn execute(
        self: &Rc<Self>,
        command: &Command,
        capsule_len: u32,
        mut capsule: Option<Payload>,
    ) -> Result<Option<(Vec<Bytes>, Reservation)>, Status> {
        let (host, named) = (&self.controller.host, self.subsystem.namespace(command.namespace.get()));
        let rights = named.and_then(|namespace| Some((namespace.is_writable_by(&host.nqn)?, namespace)));
        let Some((is_writable, namespace)) = rights.filter(|_| command.fabrics_kind().is_none()) else {
            return without_namespace(command).map(|()| None).map_err(|status| self.unless_moved(command, status));
        };
        if self.issuer.is_revoked() {
            return Err(REVOKED);
        }
        // Whatever is looked at from here on revokes this issuer when it changes.
        let issuer = &self.controller.issuer_for(namespace.id);
        let device = namespace.device().ok_or(Status::ANA_INACCESSIBLE)?;
        let extent = Extent::of(&namespace, &*device);
        let operation = Operation::parse(command, capsule_len, &extent)?;
        if matches!(operation, Operation::Reserve { .. } | Operation::Report { .. }) && namespace.export().is_raw {
            return Err(Status::INVALID_OPCODE);
        }
        if !is_writable && (operation.uses() == Some(Use::Write) || matches!(operation, Operation::Reserve { .. })) {
            return Err(Status::WRITE_PROTECTED);
        }
        let session = self.session(&namespace, &*device, issuer);
        if let Some(wanted) = operation.uses().filter(|wanted| !session.plainly_allows(*wanted)) {
            Box::pin(self.while_served(&namespace, &device, session.admit(wanted))).await?;
        }
        let _pass = match operation.cost().and_then(|(read, written)| device.admit(read, written, issuer)) {
            Some(admission) => self.await_admission(admission, &mut capsule).await.map_err(status_of)?,
            None => None,
        };
        let payload = match (capsule, operation.incoming_len()) {
            (None, len @ 1..) => Some(self.solicit(command.id.get(), len).await?),
            (capsule, _) => capsule,
        };
        let (data, _reservation) = payload.map(|payload| (payload.data, payload._reservation)).unzip();
        if issuer.is_revoked() {
            return Err(REVOKED);
        }
        match operation {
            Operation::Nothing => {}
            Operation::Read { offset, len } => {
                let reservation = self.reserve(Pool::Transfers, len).await?;
                let parts = device.read(offset, len, issuer).await.map_err(status_of)?;
                let mut counters = namespace.counters.borrow_mut();
                counters.reads += 1;
                counters.bytes_read += u128::from(len);
                return Ok(Some((parts, reservation)));
            }
            Operation::Write { offset, len } => {
                device.write(offset, data.unwrap_or_default(), issuer).await.map_err(status_of)?;
                let mut counters = namespace.counters.borrow_mut();
                counters.writes += 1;
                counters.bytes_written += u128::from(len);
            }
            Operation::Zero { offset, len } => device.zero(offset, len, issuer).await.map_err(status_of)?,
            Operation::Deallocate { ranges, .. } => {
                let ranges = extent.locate_ranges(&data.unwrap_or_default(), ranges)?;
                Box::pin(deallocate(&*device, ranges, issuer)).await.map_err(status_of)?;
            }
            Operation::Reserve { change, .. } => {
                Box::pin(self.change_reservations(&namespace, &device, issuer, change, data.unwrap_or_default()))
                    .await?;
            }
            Operation::Report { len } => {
                let reservation = self.reserve(Pool::Transfers, len).await?;
                return Ok(Some((vec![Box::pin(session.report(len)).await?], reservation)));
            }
        }
        Ok(None)
    }

    fn session<'a>(&'a self, namespace: &'a Namespace, device: &'a dyn BlockDevice, issuer: &'a Issuer) -> Session<'a> {
        Session { subsystem: &self.subsystem, namespace, device, host: self.controller.host.id, issuer }
    }

    /// A shared subsystem's namespace may have left this node and be served by another, which the host should try.
    fn unless_moved(&self, command: &Command, status: Status) -> Status {
        let may_have_moved = self.subsystem.is_shared && ![0, ALL_NAMESPACES].contains(&command.namespace.get());
        if may_have_moved && status == Status::INVALID_NAMESPACE { Status::ANA_INACCESSIBLE } else { status }
    }

    async fn await_admission(
        &self,
        mut admission: LocalFuture<'_, Result<Pass, BlockError>>,
        capsule: &mut Option<Payload>,
    ) -> Result<Pass, BlockError> {
        if let Poll::Ready(outcome) = poll_fn(|context| Poll::Ready(admission.as_mut().poll(context))).await {
            return outcome;
        }
        if let Some(data) = capsule.take().map(|payload| payload.data) {
            let len = u32::try_from(data.len()).expect("a capsule is small");
            let Some(reservation) = self.account.try_reserve(Pool::Held, len) else {
                drop((data, admission));
                self.runtime.sleep(NO_ROOM_PAUSE).await;
                return Err(BlockError::Throttled);
            };
            *capsule = Some(Payload { data, _reservation: reservation });
        }
        admission.await
    }

    /// In a task of its own, since a change has to be seen through even when its command has ended.
    async fn change_reservations(
        self: &Rc<Self>,
        namespace: &Rc<Namespace>,
        device: &Rc<dyn BlockDevice>,
        issuer: &Issuer,
        change: Change,
        data: Bytes,
    ) -> Result<(), Status> {
        let (done, outcome) = oneshot::channel();
        let (queue, parts) = (self.clone(), (namespace.clone(), device.clone(), issuer.clone()));
        self.runtime.spawn(async move {
            _ = done.send(queue.session(&parts.0, &*parts.1, &parts.2).change(change, &data).await);
        });
        self.while_served(namespace, device, async { outcome.await.unwrap_or(Err(REVOKED)) }).await
    }

    /// For waits that no issuer ends. A shared subsystem's connections stay when a device is withdrawn.
    async fn while_served(
        &self,
        namespace: &Namespace,
        device: &Rc<dyn BlockDevice>,
        wait: impl Future<Output = Result<(), Status>>,
    ) -> Result<(), Status> {
        let mut wait = pin!(wait);
        while namespace.device().is_some_and(|present| Rc::ptr_eq(&present, device)) {
            if let Some(outcome) = self.runtime.timeout(WITHDRAWAL_CHECK_INTERVAL, &mut wait).await {
                return outcome;
            }
        }
        Err(REVOKED)
    }

    /// Asks the host for a command's data, with one R2T.
    async fn solicit(&self, command: u16, len: u32) -> Result<Payload, Status> {
        let reservation = self.reserve(Pool::Transfers, len).await?;
        // Only the reader clears the table, and it may have stopped.
        if self.issuer.is_revoked() {
            return Err(REVOKED);
        }
        let (done, arrival) = oneshot::channel();
        let received = BytesMut::with_capacity(len as usize);
        let tag = self.solicited.borrow_mut().insert(Solicited { command, len, received, damaged: false, done });
        let tag = u16::try_from(tag).expect("there is at most one tag for each queue entry");
        self.queue.sender.send(&Header::ReadyToTransfer(Transfer::new(command, tag, 0, len)), &[]);
        let data = self.queue.wait_for_host(&*self.runtime, arrival).await.map_err(|_| REVOKED)??;
        Ok(Payload { data, _reservation: reservation })
    }

    async fn reserve(&self, pool: Pool, bytes: u32) -> Result<Reservation, Status> {
        if let Some(reservation) = self.account.try_reserve(pool, bytes) {
            return Ok(reservation);
        }
        let revoked = self.controller.changed.wait_until(|| self.issuer.is_revoked());
        // Boxed, so that the rare wait does not enlarge every command's task.
        Box::pin(self.account.reserve(pool, bytes, revoked)).await.ok_or(REVOKED)
    }

    fn log_media_error(&self, command: &Command, status: Status) {
        let Some(namespace) = self.subsystem.namespace(command.namespace.get()) else { return };
        let mut counters = namespace.counters.borrow_mut();
        counters.media_errors += 1;
        counters.last_media_error = Some(ErrorEntry {
            count: counters.media_errors.into(),
            queue: self.queue.id.into(),
            command: command.id,
            status: status.to_field().into(),
            parameter: u16::MAX.into(),
            block: command.blocks().0.into(),
            namespace: command.namespace,
            transport: TRANSPORT_TCP,
            ..FromZeros::new_zeroed()
        });
    }
}

fn aborted() -> Broken {
    io::Error::from(io::ErrorKind::ConnectionAborted).into()
}
