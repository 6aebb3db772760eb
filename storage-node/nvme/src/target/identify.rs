//! The Identify command. Every node that exports a volume gives the same answers, apart from the controller id
//! and the utilization.

use varve_types::{BLOCK_BYTES, Sharing};
use zerocopy::{FromZeros, IntoBytes};

use super::{
    CAPSULE_BYTES, MAX_TRANSFER_BYTES, QUEUE_ENTRIES,
    admin::{Reply, VERSION},
    controller::Controller,
    events::EVENT_REQUESTS,
    namespace::Namespace,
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

pub(super) fn identify(controller: &Controller, command: &Command) -> Result<Reply, Status> {
    let reply = |bytes: &[u8]| Reply::data(command, bytes, IDENTIFY_BYTES);
    if command.selector() == structure::CONTROLLER {
        return reply(describe_controller(controller).as_bytes());
    }
    let subsystem = controller.subsystem().ok_or(Status::INVALID_FIELD)?;
    let nvm_command_set = command.dword11.get() >> 24 == 0;
    let (host, asked) = (&controller.host.nqn, command.namespace.get());
    match (command.selector(), subsystem.namespace(asked).filter(|namespace| namespace.lists(host))) {
        (structure::NAMESPACE, Some(namespace)) => reply(describe_namespace(&namespace, host).as_bytes()),
        // An id that is valid and not in use has a structure of zeros.
        (structure::NAMESPACE, None) if (1..=highest_namespace(subsystem)).contains(&asked) => reply(&[]),
        (structure::NAMESPACE_DESCRIPTORS, Some(namespace)) => {
            let id = namespace.export().uuid.into_bytes();
            let kinds = [NamespaceDescriptor::NGUID, NamespaceDescriptor::UUID];
            reply(kinds.map(|kind| NamespaceDescriptor { kind, len: 16, reserved: [0; 2], id }).as_bytes())
        }
        (structure::ACTIVE_NAMESPACES, _) if asked < ALL_NAMESPACES - 1 => {
            let later = subsystem.seen_by(host).filter(|namespace| namespace.id > asked);
            reply(&later.flat_map(|namespace| namespace.id.to_le_bytes()).collect::<Vec<_>>())
        }
        (structure::COMMAND_SET_NAMESPACE, Some(_)) if nvm_command_set => reply(&[]),
        // Without a stated limit, Linux zeroes no more at a time than it could write. This is all that a command holds.
        (structure::COMMAND_SET_CONTROLLER, _) if nvm_command_set => {
            let smallest = subsystem.namespaces().iter().map(|namespace| namespace.sector_bytes()).min();
            // A shared subsystem may yet get a namespace with small sectors.
            let smallest = if subsystem.is_shared { Some(varve_types::SectorSize::Small.bytes()) } else { smallest };
            let wzsl = exponent((smallest.unwrap_or(BLOCK_BYTES) << u16::BITS) / PAGE_BYTES);
            reply(CommandSetLimits { wzsl, ..FromZeros::new_zeroed() }.as_bytes())
        }
        (structure::NAMESPACE | structure::NAMESPACE_DESCRIPTORS | structure::ACTIVE_NAMESPACES, _) => {
            Err(Status::INVALID_NAMESPACE)
        }
        _ => Err(Status::INVALID_FIELD),
    }
}

fn highest_namespace(subsystem: &Subsystem) -> u32 {
    if subsystem.is_shared { u16::MAX.into() } else { NAMESPACE }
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
        mn: padded(crate::MODEL, b' '),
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
    const RESERVATIONS: u16 = 1 << 5;
    const NO_CACHE_AND_FLUSH_OF_ALL_NAMESPACES: u8 = 0b110;
    // Each namespace is an ANA group by itself, since each has a head of its own.
    let most_namespaces = u32::from(if subsystem.is_shared { Sharing::MAX_NAMESPACES } else { 1 });
    let is_raw = subsystem.namespaces().iter().any(|namespace| namespace.export().is_raw);
    let capsule_bytes = subsystem.namespaces().iter().map(|it| it.export().capsule_bytes).fold(CAPSULE_BYTES, u32::min);
    IdentifyController {
        sn: padded(&subsystem.serial.simple().to_string(), b' '),
        cmic: MANY_PORTS_AND_CONTROLLERS_WITH_ANA,
        cntrltype: IO_TYPE,
        acl: 3,
        frmw: ONE_READ_ONLY_SLOT,
        lpa: common.lpa | NAMESPACE_HEALTH_AND_EFFECTS_LOGS,
        anatt: 10,
        anacap: OPTIMIZED_OR_INACCESSIBLE,
        anagrpmax: highest_namespace(subsystem).into(),
        nanagrpid: most_namespaces.into(),
        sqes: 0x66,
        cqes: 0x44,
        nn: highest_namespace(subsystem).into(),
        oncs: (DATASET_MANAGEMENT_AND_WRITE_ZEROES | if is_raw { 0 } else { RESERVATIONS }).into(),
        vwc: NO_CACHE_AND_FLUSH_OF_ALL_NAMESPACES,
        mnan: most_namespaces.into(),
        subnqn: padded(&subsystem.nqn, 0),
        // In units of 16 bytes, with the command or the completion.
        ioccsz: ((64 + capsule_bytes) / 16).into(),
        iorcsz: 1.into(),
        ..common
    }
}

fn describe_namespace(namespace: &Namespace, host: &str) -> IdentifyNamespace {
    const THIN_WITH_IDS_NEVER_REUSED: u8 = 1 | 1 << 3;
    // Linux takes the smaller of the two for the physical block.
    const HAS_ATOMIC_UNITS_AND_GRANULARITIES: u8 = 1 << 1 | 1 << 4;
    const SHARED: u8 = 1;
    const PERSISTENT_RESERVATIONS_OF_EVERY_TYPE: u8 = 0xff;
    const READS_ZEROS_AND_WRITE_ZEROES_DEALLOCATES: u8 = 1 | 1 << 3;
    let (sectors, sector_bytes) = (namespace.sectors(), namespace.sector_bytes());
    let granularity = u16::from((BLOCK_BYTES / sector_bytes - 1).to_le_bytes()[0]);
    // A standby knows nothing of the volume's contents, and the specification asks for zero on an inaccessible path.
    let used_bytes = namespace.device().map_or(0, |_| namespace.used_bytes.get());
    let mut described = IdentifyNamespace {
        nsze: sectors.into(),
        ncap: sectors.into(),
        nuse: used_bytes.div_ceil(sector_bytes.into()).min(sectors).into(),
        nsfeat: THIN_WITH_IDS_NEVER_REUSED | if granularity > 0 { HAS_ATOMIC_UNITS_AND_GRANULARITIES } else { 0 },
        nmic: SHARED,
        rescap: PERSISTENT_RESERVATIONS_OF_EVERY_TYPE,
        dlfeat: READS_ZEROS_AND_WRITE_ZEROES_DEALLOCATES,
        atomic_units: [granularity.into(); 2],
        nabsn: granularity.into(),
        nabspf: granularity.into(),
        granularities: [granularity.into(); 4],
        anagrpid: namespace.id.into(),
        nsattr: (namespace.is_writable_by(host) == Some(false)).into(),
        nguid: namespace.export().uuid.into_bytes(),
        ..FromZeros::new_zeroed()
    };
    if namespace.export().is_raw {
        (described.rescap, described.dlfeat) = (0, 0);
    }
    described.lbaf[0].lbads = exponent(sector_bytes);
    described
}

fn exponent(power_of_two: u32) -> u8 {
    power_of_two.ilog2().to_le_bytes()[0]
}
