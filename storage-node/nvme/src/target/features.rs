//! Get Features and Set Features. Values are current ones only: none is saved.

use super::{IO_QUEUES, admin::Reply, controller::Controller, identify::supported_notices};
use crate::wire::{
    command::{Command, feature},
    halves,
    status::Status,
};

/// Submission and completion queues, each less one.
const QUEUES_GRANTED: u32 = (IO_QUEUES as u32 - 1) * 0x1_0001;

pub(super) fn get(controller: &Controller, command: &Command) -> Result<Reply, Status> {
    const NOT_CURRENT: u32 = 0b111 << 8;
    const EXTENDED_HOST_ID: u32 = 1;
    if command.dword10.get() & NOT_CURRENT != 0 {
        return Err(Status::INVALID_FIELD);
    }
    let value = match command.selector() {
        feature::EVENT_CONFIGURATION => controller.events.enabled.get(),
        feature::KEEP_ALIVE_TIMER => controller.keep_alive_ms(),
        _ if controller.subsystem().is_none() => return Err(Status::INVALID_FIELD),
        feature::QUEUE_COUNT => QUEUES_GRANTED,
        feature::HOST_IDENTIFIER if command.dword11.get() & EXTENDED_HOST_ID != 0 => {
            return Reply::data(command, &controller.host.id, 16);
        }
        other => fixed_value(other)?,
    };
    Ok(Reply::Result(value.into()))
}

pub(super) fn set(controller: &Controller, command: &Command) -> Result<Reply, Status> {
    const SAVE: u32 = 1 << 31;
    /// Hosts enable these as a matter of course. The target never raises one.
    const HEALTH_WARNINGS: u32 = 0xff;
    if command.dword10.get() & SAVE != 0 {
        return Err(Status::FEATURE_NOT_SAVEABLE);
    }
    let value = command.dword11.get();
    match command.selector() {
        feature::EVENT_CONFIGURATION if value & !(supported_notices(controller) | HEALTH_WARNINGS) != 0 => {
            return Err(Status::INVALID_FIELD);
        }
        feature::EVENT_CONFIGURATION => controller.events.enabled.set(value),
        feature::KEEP_ALIVE_TIMER => controller.set_keep_alive_ms(value),
        _ if controller.subsystem().is_none() => return Err(Status::INVALID_FIELD),
        feature::QUEUE_COUNT => {
            return match halves(value) {
                (u16::MAX, _) | (_, u16::MAX) => Err(Status::INVALID_FIELD),
                _ if controller.has_io_queues() => Err(Status::SEQUENCE_ERROR),
                _ => Ok(Reply::Result(QUEUES_GRANTED.into())),
            };
        }
        // On fabrics, Connect sets it.
        feature::HOST_IDENTIFIER => return Err(Status::SEQUENCE_ERROR),
        other if fixed_value(other)? != value => return Err(Status::FEATURE_NOT_CHANGEABLE),
        _ => {}
    }
    Ok(Reply::Result(0))
}

/// The features that every controller must have, and that have one value here.
fn fixed_value(feature: u8) -> Result<u32, Status> {
    const UNLIMITED_BURST: u32 = 0b111;
    const ALL_MASKED: u32 = 0b1110;
    match feature {
        feature::RESERVATION_NOTICE_MASK => Ok(ALL_MASKED),
        feature::RESERVATION_PERSISTENCE => Ok(1),
        feature::ARBITRATION => Ok(UNLIMITED_BURST),
        feature::POWER_MANAGEMENT
        | feature::TEMPERATURE_THRESHOLD
        | feature::ERROR_RECOVERY
        | feature::WRITE_ATOMICITY => Ok(0),
        _ => Err(Status::INVALID_FIELD),
    }
}
