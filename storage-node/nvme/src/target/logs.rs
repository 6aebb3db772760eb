//! Get Log Page. Fields for which the target has no true value, such as temperature and wear, are zero.

use std::rc::Rc;

use zerocopy::{FromZeros, IntoBytes};

use super::{
    MAX_TRANSFER_BYTES, Target,
    admin::Reply,
    controller::Controller,
    discovery,
    identify::FIRMWARE_REVISION,
    namespace::{Counters, Namespace},
    subsystem::Subsystem,
};
use crate::wire::{
    command::{ALL_NAMESPACES, Command, admin, nvm},
    halves,
    log::{AnaGroup, AnaHeader, Effects, ErrorEntry, Firmware, Health, RETAIN_EVENT, page},
    padded,
    status::Status,
};

pub(super) fn get(target: &Target, controller: &Controller, command: &Command) -> Result<Reply, Status> {
    let dwords = u64::from(halves(command.dword11.get()).0) << 16 | u64::from(halves(command.dword10.get()).1);
    let len = u32::try_from((dwords + 1) * 4).ok().filter(|len| *len <= MAX_TRANSFER_BYTES);
    let offset = u64::from(command.dword13.get()) << 32 | u64::from(command.dword12.get());
    let offset = usize::try_from(offset).ok().filter(|offset| offset.is_multiple_of(4));
    let (len, offset) = len.zip(offset).ok_or(Status::INVALID_FIELD)?;
    let rest = match (controller.subsystem(), command.selector()) {
        (Some(subsystem), _) => whole_page(controller, subsystem, command)?.get(offset..).map(<[u8]>::to_vec),
        (None, page::DISCOVERY) => discovery::read_log(target, &controller.host.nqn, offset, len as usize),
        (None, _) => return Err(Status::INVALID_LOG_PAGE),
    };
    let reply = Reply::data(command, &rest.ok_or(Status::INVALID_FIELD)?, len)?;
    if command.dword10.get() & RETAIN_EVENT == 0 {
        controller.events.acknowledge(command.selector());
    }
    Ok(reply)
}

fn whole_page(controller: &Controller, subsystem: &Subsystem, command: &Command) -> Result<Vec<u8>, Status> {
    const GROUPS_ONLY: u32 = 1 << 8;
    let (asked, seen) = (command.namespace.get(), subsystem.seen_by(&controller.host.nqn));
    Ok(match command.selector() {
        page::ERRORS => {
            let errors = seen.filter_map(|namespace| namespace.counters.borrow().last_media_error);
            errors.max_by_key(|error| error.count.get()).unwrap_or_else(ErrorEntry::new_zeroed).as_bytes().to_vec()
        }
        page::HEALTH if [0, ALL_NAMESPACES].contains(&asked) => health(&seen.collect::<Vec<_>>()).as_bytes().to_vec(),
        page::HEALTH => {
            let named = subsystem.namespace(asked).filter(|namespace| namespace.lists(&controller.host.nqn));
            health(&[named.ok_or(Status::INVALID_NAMESPACE)?]).as_bytes().to_vec()
        }
        page::FIRMWARE => {
            let first_revision = padded(FIRMWARE_REVISION, b' ');
            Firmware { active_slot: 1, first_revision, ..FromZeros::new_zeroed() }.as_bytes().to_vec()
        }
        page::CHANGED_NAMESPACES => {
            let mut list = [[0; 4]; 1024];
            let changed = controller.events.changed_namespaces.borrow();
            list.iter_mut().zip(changed.iter()).for_each(|(entry, id)| *entry = id.to_le_bytes());
            list.as_bytes().to_vec()
        }
        page::EFFECTS => effects().as_bytes().to_vec(),
        page::ANA => ana(subsystem, &controller.host.nqn, command.dword10.get() & GROUPS_ONLY == 0),
        // All these notices are masked, so the log is always empty.
        page::RESERVATION_NOTICE => vec![0; 64],
        _ => return Err(Status::INVALID_LOG_PAGE),
    })
}

fn health(namespaces: &[Rc<Namespace>]) -> Health {
    const UNIT_BYTES: u128 = 512_000;
    let sum = |part: fn(&Counters) -> u128| namespaces.iter().map(|it| part(&it.counters.borrow())).sum::<u128>();
    Health {
        units_read: sum(|it| it.bytes_read).div_ceil(UNIT_BYTES).into(),
        units_written: sum(|it| it.bytes_written).div_ceil(UNIT_BYTES).into(),
        reads: sum(|it| it.reads.into()).into(),
        writes: sum(|it| it.writes.into()).into(),
        media_errors: sum(|it| it.media_errors.into()).into(),
        logged_errors: sum(|it| it.media_errors.into()).into(),
        ..FromZeros::new_zeroed()
    }
}

fn effects() -> Effects {
    use admin::{ABORT, EVENT_REQUEST, GET_FEATURES, GET_LOG_PAGE, IDENTIFY, KEEP_ALIVE, SET_FEATURES};
    let mut effects = Effects::new_zeroed();
    for opcode in [GET_LOG_PAGE, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES, EVENT_REQUEST, KEEP_ALIVE] {
        effects.admin[usize::from(opcode)].set(Effects::SUPPORTED);
    }
    for opcode in [
        nvm::FLUSH,
        nvm::READ,
        nvm::RESERVATION_REGISTER,
        nvm::RESERVATION_REPORT,
        nvm::RESERVATION_ACQUIRE,
        nvm::RESERVATION_RELEASE,
    ] {
        effects.io[usize::from(opcode)].set(Effects::SUPPORTED);
    }
    for opcode in [nvm::WRITE, nvm::WRITE_ZEROES, nvm::DATASET_MANAGEMENT] {
        effects.io[usize::from(opcode)].set(Effects::SUPPORTED | Effects::CHANGES_BLOCKS);
    }
    effects
}

fn ana(subsystem: &Subsystem, host: &str, with_namespaces: bool) -> Vec<u8> {
    let (changes, seen) = (subsystem.ana_changes.get().into(), subsystem.seen_by(host).collect::<Vec<_>>());
    let groups = u16::try_from(seen.len()).unwrap_or(u16::MAX).into();
    let mut log = AnaHeader { changes, groups, reserved: [0; _] }.as_bytes().to_vec();
    for namespace in seen {
        let state = if namespace.device().is_some() { AnaGroup::OPTIMIZED } else { AnaGroup::INACCESSIBLE };
        let (group, namespaces) = (namespace.id.into(), u32::from(with_namespaces).into());
        log.extend(AnaGroup { group, namespaces, changes, state, reserved: [0; _] }.as_bytes());
        log.extend(with_namespaces.then_some(namespace.id.to_le_bytes()).iter().flatten());
    }
    log
}
