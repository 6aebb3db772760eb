//! One connection of a host: commands in flight, and the task that reads their answers.
//!
//! A command whose future is dropped keeps its id until the target completes it.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use slab::Slab;
use tokio::sync::oneshot;
use varve_io::{Network, Runtime, Signal, Time};

use super::Error;
use crate::{
    transport::{Broken, Integrity, Receiver, Sender},
    wire::{
        command::{Command, Sgl, admin},
        pdu::{ADMIN_CAPSULE_BYTES, Framing, Header, Pdu, Transfer, Violation, field},
        status::Status,
    },
};

/// The least that a controller may state as its limit for one H2CData.
const MIN_PIECE_BYTES: u32 = 4096;

struct Answer {
    result: u64,
    data: Bytes,
}

struct InFlight {
    name: &'static str,
    /// `None` for an event request, which may wait for ever.
    since: Option<Time>,
    /// What R2Ts may ask for.
    outgoing: Bytes,
    expected_len: u32,
    received_len: u32,
    /// Nearly always there is one part, which then needs neither a list nor a copy.
    first_part: Bytes,
    later_parts: Vec<Bytes>,
    damaged: bool,
    done: oneshot::Sender<Result<Answer, Error>>,
}

pub(super) struct Queue {
    runtime: Rc<dyn Runtime>,
    sender: Sender,
    depth: usize,
    piece_bytes: usize,
    pub(super) capsule_bytes: Cell<u32>,
    /// By command id.
    in_flight: RefCell<Slab<InFlight>>,
    failure: RefCell<Option<Error>>,
    /// Notified when a command ends or the queue fails.
    changed: Signal,
}

impl Queue {
    /// Opens the connection, up to but without its Connect.
    pub(super) async fn open(
        runtime: Rc<dyn Runtime>,
        network: &dyn Network,
        address: SocketAddr,
        digests: bool,
        depth: u16,
        timeout: Duration,
    ) -> Result<Rc<Self>, Error> {
        let stream = runtime.timeout(timeout, network.connect(address)).await.ok_or(Error::TimedOut(timeout))?;
        let stream = stream.map_err(|error| Error::Unreachable { address, cause: error.kind() })?;
        let mut receiver = Receiver::new(stream.clone());
        let mut queue = Self {
            sender: Sender::start(&*runtime, stream),
            runtime: runtime.clone(),
            depth: depth.into(),
            piece_bytes: 0,
            capsule_bytes: Cell::new(ADMIN_CAPSULE_BYTES),
            in_flight: RefCell::default(),
            failure: RefCell::default(),
            changed: Signal::default(),
        };
        let greeted = runtime.timeout(timeout, queue.greet(&mut receiver, digests)).await;
        greeted.ok_or(Error::TimedOut(timeout))?.map_err(|broken| Error::from(&broken))?;
        if (receiver.framing.header_digest, receiver.framing.data_digest) != (digests, digests) {
            return Err(Error::Unusable("it does not agree on digests"));
        }
        let queue = Rc::new(queue);
        runtime.spawn(queue.clone().read_until_broken(receiver));
        Ok(queue)
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    pub(super) fn has_room(&self) -> bool {
        self.in_flight.borrow().len() < self.depth
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.failure.borrow().clone()
    }

    pub(super) async fn failed(&self) -> Error {
        self.changed.wait_for(|| self.failure()).await
    }

    /// How long the oldest command has been in flight.
    pub(super) fn longest_wait(&self, now: Time) -> Duration {
        let in_flight = self.in_flight.borrow();
        in_flight.iter().filter_map(|(_, command)| command.since).min().map_or(Duration::ZERO, |since| now - since)
    }

    /// Closes the connection, and ends every command with `error`.
    pub(super) fn fail(&self, error: Error) {
        let error = self.failure.borrow_mut().get_or_insert(error).clone();
        self.sender.close();
        for (_, command) in self.in_flight.take() {
            let _ = command.done.send(Err(error.clone()));
        }
        self.changed.notify();
    }

    /// Runs a command that sends `data`, which may be empty, and returns its result.
    pub(super) async fn submit(&self, name: &'static str, command: Command, data: Bytes) -> Result<u64, Error> {
        Ok(self.execute(name, command, data, 0).await?.result)
    }

    /// Runs a command that returns exactly `len` bytes.
    pub(super) async fn fetch(&self, name: &'static str, command: Command, len: u32) -> Result<Bytes, Error> {
        Ok(self.execute(name, command, Bytes::new(), len).await?.data)
    }

    async fn execute(
        &self,
        name: &'static str,
        mut command: Command,
        data: Bytes,
        expected_len: u32,
    ) -> Result<Answer, Error> {
        self.changed.wait_until(|| self.has_room()).await;
        if let Some(error) = self.failure() {
            return Err(error);
        }
        let data_len = u32::try_from(data.len()).expect("transfers are bounded");
        let (capsule, outgoing) = if (1..=self.capsule_bytes.get()).contains(&data_len) {
            command.sgl = Sgl::new(Sgl::IN_CAPSULE, data_len);
            (data, Bytes::new())
        } else {
            command.sgl = Sgl::new(Sgl::TRANSPORT, data_len.max(expected_len));
            (Bytes::new(), data)
        };
        let (done, answer) = oneshot::channel();
        let id = self.in_flight.borrow_mut().insert(InFlight {
            name,
            since: (command.opcode != admin::EVENT_REQUEST).then(|| self.runtime.now()),
            outgoing,
            expected_len,
            received_len: 0,
            first_part: Bytes::new(),
            later_parts: Vec::new(),
            damaged: false,
            done,
        });
        command.id = u16::try_from(id).expect("ids stay below the depth").into();
        self.sender.send(&Header::Command(command), &[capsule]);
        answer.await.expect("a command leaves the table only with its answer")
    }

    async fn greet(&mut self, receiver: &mut Receiver, digests: bool) -> Result<(), Broken> {
        self.sender.send(&Header::IcRequest(Framing::with_digests(digests).hello(0)), &[]);
        let Header::IcResponse(hello) = receiver.next().await?.header else { return Err(Violation::Sequence.into()) };
        if hello.limit.get() < MIN_PIECE_BYTES {
            return Err(Violation::InvalidField(field::LIMIT).into());
        }
        receiver.framing = Framing::agree(&hello)?;
        self.sender.framing.set(receiver.framing);
        self.piece_bytes = hello.limit.get() as usize;
        Ok(())
    }

    async fn read_until_broken(self: Rc<Self>, mut receiver: Receiver) {
        let Err(broken) = self.read(&mut receiver).await;
        if let Broken::Violation(violation) = broken {
            self.sender.terminate(Header::HostTermination, violation, &receiver);
        }
        self.fail(Error::from(&broken));
        self.sender.finish(&*self.runtime).await;
    }

    async fn read(&self, receiver: &mut Receiver) -> Result<Infallible, Broken> {
        loop {
            let pdu = receiver.next().await?;
            match pdu.header {
                Header::Response(completion) => {
                    let status = Status::from_field(completion.status.get());
                    self.complete(completion.command.get(), status, completion.result.get())?;
                }
                Header::ControllerData { last: false, success: true, .. } => {
                    return Err(Violation::InvalidField(field::FLAGS).into());
                }
                Header::ControllerData { transfer, success, .. } => {
                    self.receive(&transfer, &pdu, receiver).await?;
                    if success {
                        self.complete(transfer.command.get(), Status::SUCCESS, 0)?;
                    }
                }
                Header::ReadyToTransfer(transfer) => self.send_data(&transfer)?,
                _ => return Err(Violation::Sequence.into()),
            }
        }
    }

    fn with_command<T>(&self, transfer: &Transfer, visit: impl FnOnce(&mut InFlight) -> T) -> Result<T, Violation> {
        let mut in_flight = self.in_flight.borrow_mut();
        in_flight.get_mut(transfer.command.get().into()).map(visit).ok_or(Violation::InvalidField(field::COMMAND_ID))
    }

    async fn receive(&self, transfer: &Transfer, pdu: &Pdu, receiver: &mut Receiver) -> Result<(), Broken> {
        let (received, expected) =
            self.with_command(transfer, |command| (command.received_len, command.expected_len))?;
        if transfer.offset != received {
            return Err(Violation::Sequence.into());
        }
        if pdu.data_len > expected - received {
            return Err(Violation::OutOfRange.into());
        }
        let (part, integrity) = receiver.take_data(pdu).await?;
        Ok(self.with_command(transfer, |command| {
            command.received_len += pdu.data_len;
            command.damaged |= integrity == Integrity::Damaged;
            if received == 0 { command.first_part = part } else { command.later_parts.push(part) }
        })?)
    }

    fn send_data(&self, asked: &Transfer) -> Result<(), Violation> {
        let outgoing = self.with_command(asked, |command| command.outgoing.clone())?;
        let start = asked.offset.get() as usize;
        let end = start + asked.len.get() as usize;
        if start == end || end > outgoing.len() {
            return Err(Violation::OutOfRange);
        }
        for at in (start..end).step_by(self.piece_bytes) {
            let piece = outgoing.slice(at..end.min(at + self.piece_bytes));
            let [offset, len] = [at, piece.len()].map(|bytes| u32::try_from(bytes).expect("transfers are bounded"));
            let transfer = Transfer::new(asked.command.get(), asked.tag.get(), offset, len);
            self.sender.send(&Header::HostData { transfer, last: at + piece.len() == end }, &[piece]);
        }
        Ok(())
    }

    fn complete(&self, id: u16, status: Status, result: u64) -> Result<(), Violation> {
        let mut in_flight = self.in_flight.borrow_mut();
        let command = in_flight.get(id.into()).ok_or(Violation::InvalidField(field::COMPLETED_ID))?;
        if status == Status::SUCCESS && command.received_len != command.expected_len {
            return Err(Violation::Sequence);
        }
        let InFlight { name, first_part, mut later_parts, damaged, done, .. } = in_flight.remove(id.into());
        let answer = if status != Status::SUCCESS {
            Err(Error::Failed { command: name, status })
        } else if damaged {
            Err(Error::DataDigest { command: name })
        } else if later_parts.is_empty() {
            Ok(Answer { result, data: first_part })
        } else {
            later_parts.insert(0, first_part);
            Ok(Answer { result, data: later_parts.concat().into() })
        };
        // The caller may have stopped waiting.
        let _ = done.send(answer);
        self.changed.notify();
        Ok(())
    }
}

impl Drop for Queue {
    /// Ends the writing task of a queue whose handshake failed or was given up.
    fn drop(&mut self) {
        self.sender.close();
    }
}
