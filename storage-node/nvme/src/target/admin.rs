//! The admin queue. Its commands never wait, so they run in the connection's own task.

use std::{convert::Infallible, io};

use bytes::Bytes;

use super::{
    MAX_TRANSFER_BYTES, QUEUE_ENTRIES, Target, connection::next_command, controller::Controller, features, identify,
    logs, queue::BACKLOG_BYTES,
};
use crate::{
    transport::{Broken, Receiver},
    wire::{
        command::{Command, admin, fabrics, property},
        halves,
        status::Status,
    },
};

/// NVMe 1.4.
pub(super) const VERSION: u32 = 0x0001_0400;

pub(super) enum Reply {
    Result(u64),
    /// Zeros follow `start`, up to `len`.
    Data {
        start: Vec<u8>,
        len: u32,
    },
    /// The command stays outstanding.
    Later,
}

impl Reply {
    /// Checks that the host has a buffer of `len` bytes, which is at most [`MAX_TRANSFER_BYTES`].
    pub(super) fn data(command: &Command, start: &[u8], len: u32) -> Result<Self, Status> {
        command.check_transport_data(len)?;
        Ok(Self::Data { start: start[..start.len().min(len as usize)].to_vec(), len })
    }
}

pub(super) async fn serve(
    target: &Target,
    controller: &Controller,
    receiver: &mut Receiver,
) -> Result<Infallible, Broken> {
    let queue = &controller.admin;
    loop {
        queue.sender.outbox.below(BACKLOG_BYTES).await;
        let (command, pdu) = next_command(receiver).await?;
        receiver.skip_data(&pdu).await?;
        if controller.has_ended() {
            return Err(io::Error::from(io::ErrorKind::ConnectionAborted).into());
        }
        controller.last_heard.set(target.runtime.now());
        queue.consume_entry();
        let id = command.id.get();
        match execute(target, controller, &command) {
            Ok(Reply::Result(result)) => queue.respond(id, Status::SUCCESS, result),
            Ok(Reply::Data { start, len }) => queue.respond_with_data(id, len, &padded_with_zeros(start, len)),
            Ok(Reply::Later) => {}
            Err(status) => queue.respond(id, status, 0),
        }
        controller.events.deliver(queue);
    }
}

/// The zeros are shared, so that any host's long read of a short page costs no memory.
fn padded_with_zeros(start: Vec<u8>, len: u32) -> Vec<Bytes> {
    static ZEROS: [u8; 16 << 10] = [0; _];
    assert!(len <= MAX_TRANSFER_BYTES);
    let missing = len as usize - start.len();
    let zeros = (0..missing).step_by(ZEROS.len()).map(|at| Bytes::from_static(&ZEROS[..ZEROS.len().min(missing - at)]));
    std::iter::once(start.into()).chain(zeros).collect()
}

fn execute(target: &Target, controller: &Controller, command: &Command) -> Result<Reply, Status> {
    command.check_flags()?;
    match command.fabrics_kind() {
        Some(fabrics::PROPERTY_GET) => return get_property(controller, command).map(Reply::Result),
        Some(fabrics::PROPERTY_SET) => return set_property(controller, command),
        Some(fabrics::CONNECT) => return Err(Status::SEQUENCE_ERROR),
        Some(_) => return Err(Status::INVALID_OPCODE),
        None if !controller.is_enabled() => return Err(Status::SEQUENCE_ERROR),
        None => {}
    }
    match command.opcode {
        admin::GET_LOG_PAGE => logs::get(target, controller, command),
        admin::IDENTIFY => identify::identify(controller, command),
        admin::ABORT => Ok(abort(controller, command)),
        admin::SET_FEATURES => features::set(controller, command),
        admin::GET_FEATURES => features::get(controller, command),
        admin::EVENT_REQUEST => controller.events.add_request(command.id.get()).map(|()| Reply::Later),
        admin::KEEP_ALIVE => Ok(Reply::Result(0)),
        _ => Err(Status::INVALID_OPCODE),
    }
}

fn get_property(controller: &Controller, command: &Command) -> Result<u64, Status> {
    const CONTIGUOUS_QUEUES: u64 = 1 << 16;
    const READY_WITHIN_10_S: u64 = 20 << 24;
    const NVM_COMMAND_SET: u64 = 1 << 37;
    match (command.dword11.get(), is_wide(command)) {
        (property::CAPABILITIES, true) => {
            Ok(u64::from(QUEUE_ENTRIES - 1) | CONTIGUOUS_QUEUES | READY_WITHIN_10_S | NVM_COMMAND_SET)
        }
        (property::VERSION, false) => Ok(VERSION.into()),
        (property::CONFIGURATION, false) => Ok(controller.configuration().into()),
        (property::STATUS, false) => {
            let ready = if controller.is_enabled() { property::READY } else { 0 };
            let shutdown = if controller.is_shut_down() { property::SHUTDOWN_COMPLETE } else { 0 };
            Ok((ready | shutdown).into())
        }
        // Those of PCI Express, which nvme-cli reads along with the rest, are reserved and read as zero.
        (0x0c | 0x10 | 0x18, false) => Ok(0),
        (offset @ 0x20..0x1000, _) if offset.is_multiple_of(4) => Ok(0),
        _ => Err(Status::INVALID_FIELD),
    }
}

fn set_property(controller: &Controller, command: &Command) -> Result<Reply, Status> {
    if command.dword11 != property::CONFIGURATION || is_wide(command) {
        return Err(Status::INVALID_FIELD);
    }
    controller.configure(command.dword12.get());
    Ok(Reply::Result(0))
}

fn is_wide(command: &Command) -> bool {
    command.dword10.get() & 0b111 == property::WIDE
}

/// Only an event request can be taken back. An I/O command may be on its way to the devices, and runs to its end.
fn abort(controller: &Controller, command: &Command) -> Reply {
    let (queue, victim) = halves(command.dword10.get());
    let aborted = queue == 0 && controller.events.remove_request(victim);
    if aborted {
        controller.admin.respond(victim, Status::ABORT_REQUESTED, 0);
    }
    Reply::Result((!aborted).into())
}
