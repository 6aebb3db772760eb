//! The Identify command. Every node that exports a volume gives the same answers, apart from the controller id
//! and the utilization.

use zerocopy::{FromZeros, IntoBytes};

use super::{
    BLOCK_BYTES, CAPSULE_BYTES, MAX_TRANSFER_BYTES, QUEUE_ENTRIES,
    admin::{Reply, VERSION},
    controller::Controller,
    events::EVENT_REQUESTS,
    subsystem::Subsystem,
};
use crate::wire::{
    DISCOVERY_NQN, PAGE_BYTES,
    command::{ALL_NAMESPACES, Command, NAMESPACE},
    identify::{
        CommandSetLimits, IDENTIFY_BYTES, IdentifyController, IdentifyNamespace, NamespaceDescriptor, structure,
    },
    log::Notice,
    padded,
    status::Status,
};

pub(super) const FIRMWARE_REVISION: &str = env!("CARGO_PKG_VERSION");
pub(super) const ANA_GROUP: u32 = 1;

pub(super) fn identify(controller: &Controller, command: &Command) -> Result<Reply, Status> {
    let reply = |bytes: &[u8]| Reply::data(command, bytes, IDENTIFY_BYTES);
    if command.selector() == structure::CONTROLLER {
        return reply(describe_controller(controller).as_bytes());
    }
    let subsystem = controller.subsystem().ok_or(Status::INVALID_FIELD)?;
    let nvm_command_set = command.dword11.get() >> 24 == 0;
    match (command.selector(), command.namespace.get()) {
        (structure::NAMESPACE, NAMESPACE) => reply(describe_namespace(subsystem).as_bytes()),
        (structure::NAMESPACE_DESCRIPTORS, NAMESPACE) => {
            let id = subsystem.export().uuid.into_bytes();
            let kinds = [NamespaceDescriptor::NGUID, NamespaceDescriptor::UUID];
            reply(kinds.map(|kind| NamespaceDescriptor { kind, len: 16, reserved: [0; 2], id }).as_bytes())
        }
        (structure::ACTIVE_NAMESPACES, 0) => reply(&NAMESPACE.to_le_bytes()),
        (structure::ACTIVE_NAMESPACES, after) if after < ALL_NAMESPACES - 1 => reply(&[]),
        (structure::COMMAND_SET_NAMESPACE, NAMESPACE) if nvm_command_set => reply(&[]),
        // Without a stated limit, Linux zeroes no more at a time than it could write. This is all that a command holds.
        (structure::COMMAND_SET_CONTROLLER, _) if nvm_command_set => {
            let wzsl = exponent((BLOCK_BYTES / PAGE_BYTES) << u16::BITS);
            reply(CommandSetLimits { wzsl, ..FromZeros::new_zeroed() }.as_bytes())
        }
        (structure::NAMESPACE | structure::NAMESPACE_DESCRIPTORS | structure::ACTIVE_NAMESPACES, _) => {
            Err(Status::INVALID_NAMESPACE)
        }
        _ => Err(Status::INVALID_FIELD),
    }
}

pub(super) fn supported_notices(controller: &Controller) -> u32 {
    match controller.subsystem() {
        Some(_) => Notice::NamespaceChanged.bit() | Notice::AnaChanged.bit(),
        None => Notice::DiscoveryChanged.bit(),
    }
}

fn describe_controller(controller: &Controller) -> IdentifyController {
    const LONG_HOST_ID: u32 = 1;
    const TRAFFIC_KEEPS_ALIVE: u32 = 1 << 6;
    const DISCOVERY_TYPE: u8 = 2;
    const LOG_OFFSETS: u8 = 1 << 2;
    const SGLS_WITH_OFFSETS_AND_TRANSPORT_BLOCKS: u32 = 1 | 1 << 20 | 1 << 21;
    let common = IdentifyController {
        sn: padded("", b' '),
        mn: padded("Varve", b' '),
        fr: padded(FIRMWARE_REVISION, b' '),
        mdts: exponent(MAX_TRANSFER_BYTES / PAGE_BYTES),
        cntlid: controller.id.into(),
        ver: VERSION.into(),
        oaes: supported_notices(controller).into(),
        ctratt: (LONG_HOST_ID | TRAFFIC_KEEPS_ALIVE).into(),
        cntrltype: DISCOVERY_TYPE,
        aerl: EVENT_REQUESTS - 1,
        lpa: LOG_OFFSETS,
        kas: 1.into(),
        maxcmd: QUEUE_ENTRIES.into(),
        sgls: SGLS_WITH_OFFSETS_AND_TRANSPORT_BLOCKS.into(),
        subnqn: padded(DISCOVERY_NQN, 0),
        msdbd: 1,
        ..FromZeros::new_zeroed()
    };
    match controller.subsystem() {
        Some(subsystem) => describe_io_controller(subsystem, common),
        None => common,
    }
}

fn describe_io_controller(subsystem: &Subsystem, common: IdentifyController) -> IdentifyController {
    const MANY_PORTS_AND_CONTROLLERS_WITH_ANA: u8 = 0b1011;
    const IO_TYPE: u8 = 1;
    const ONE_READ_ONLY_SLOT: u8 = 0b11;
    const NAMESPACE_HEALTH_AND_EFFECTS_LOGS: u8 = 0b11;
    // The group never changes either, but nvme-cli reads too little of the log from a controller that says so.
    const OPTIMIZED_OR_INACCESSIBLE: u8 = 1 | 1 << 2;
    const DATASET_MANAGEMENT_AND_WRITE_ZEROES: u16 = 1 << 2 | 1 << 3;
    const NO_CACHE_AND_FLUSH_OF_ALL_NAMESPACES: u8 = 0b110;
    let export = subsystem.export();
    IdentifyController {
        sn: padded(&export.uuid.simple().to_string(), b' '),
        cmic: MANY_PORTS_AND_CONTROLLERS_WITH_ANA,
        cntrltype: IO_TYPE,
        acl: 3,
        frmw: ONE_READ_ONLY_SLOT,
        lpa: common.lpa | NAMESPACE_HEALTH_AND_EFFECTS_LOGS,
        anatt: 10,
        anacap: OPTIMIZED_OR_INACCESSIBLE,
        anagrpmax: ANA_GROUP.into(),
        nanagrpid: 1.into(),
        sqes: 0x66,
        cqes: 0x44,
        nn: 1.into(),
        oncs: DATASET_MANAGEMENT_AND_WRITE_ZEROES.into(),
        vwc: NO_CACHE_AND_FLUSH_OF_ALL_NAMESPACES,
        mnan: 1.into(),
        subnqn: padded(&export.nqn, 0),
        // In units of 16 bytes, with the command or the completion.
        ioccsz: ((64 + CAPSULE_BYTES) / 16).into(),
        iorcsz: 1.into(),
        ..common
    }
}

fn describe_namespace(subsystem: &Subsystem) -> IdentifyNamespace {
    const THIN_WITH_IDS_NEVER_REUSED: u8 = 1 | 1 << 3;
    const SHARED: u8 = 1;
    const READS_ZEROS_AND_WRITE_ZEROES_DEALLOCATES: u8 = 1 | 1 << 3;
    let blocks = subsystem.blocks();
    // A standby knows nothing of the volume's contents, and the specification asks for zero on an inaccessible path.
    let used_bytes = subsystem.device().map_or(0, |_| subsystem.used_bytes.get());
    let mut namespace = IdentifyNamespace {
        nsze: blocks.into(),
        ncap: blocks.into(),
        nuse: used_bytes.div_ceil(BLOCK_BYTES.into()).min(blocks).into(),
        nsfeat: THIN_WITH_IDS_NEVER_REUSED,
        nmic: SHARED,
        dlfeat: READS_ZEROS_AND_WRITE_ZEROES_DEALLOCATES,
        anagrpid: ANA_GROUP.into(),
        nguid: subsystem.export().uuid.into_bytes(),
        ..FromZeros::new_zeroed()
    };
    namespace.lbaf[0].lbads = exponent(BLOCK_BYTES);
    namespace
}

fn exponent(power_of_two: u32) -> u8 {
    power_of_two.ilog2().to_le_bytes()[0]
}
