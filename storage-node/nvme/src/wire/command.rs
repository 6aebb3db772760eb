//! Commands, completions, and the data that commands carry.

use zerocopy::{
    FromZeros,
    little_endian::{U16, U32, U64},
};

use super::{halves, layout, status::Status};

/// Opcodes of the admin queue.
pub(crate) mod admin {
    pub(crate) const GET_LOG_PAGE: u8 = 0x02;
    pub(crate) const IDENTIFY: u8 = 0x06;
    pub(crate) const ABORT: u8 = 0x08;
    pub(crate) const SET_FEATURES: u8 = 0x09;
    pub(crate) const GET_FEATURES: u8 = 0x0a;
    pub(crate) const EVENT_REQUEST: u8 = 0x0c;
    pub(crate) const KEEP_ALIVE: u8 = 0x18;
}

/// Opcodes of I/O queues.
pub(crate) mod nvm {
    pub(crate) const FLUSH: u8 = 0x00;
    pub(crate) const WRITE: u8 = 0x01;
    pub(crate) const READ: u8 = 0x02;
    pub(crate) const WRITE_ZEROES: u8 = 0x08;
    pub(crate) const DATASET_MANAGEMENT: u8 = 0x09;
    pub(crate) const RESERVATION_REGISTER: u8 = 0x0d;
    pub(crate) const RESERVATION_REPORT: u8 = 0x0e;
    pub(crate) const RESERVATION_ACQUIRE: u8 = 0x11;
    pub(crate) const RESERVATION_RELEASE: u8 = 0x15;

    /// In dword 11 of Dataset Management.
    pub(crate) const DEALLOCATE: u32 = 1 << 2;
    pub(crate) const MAX_RANGES: usize = 256;
}

/// The opcode that all fabrics commands share, and their types.
pub(crate) mod fabrics {
    pub(crate) const OPCODE: u8 = 0x7f;
    pub(crate) const PROPERTY_SET: u8 = 0x00;
    pub(crate) const CONNECT: u8 = 0x01;
    pub(crate) const PROPERTY_GET: u8 = 0x04;
    pub(crate) const AUTHENTICATION_SEND: u8 = 0x05;
    pub(crate) const AUTHENTICATION_RECEIVE: u8 = 0x06;
}

/// Offsets and bits of a controller's properties.
pub(crate) mod property {
    pub(crate) const CAPABILITIES: u32 = 0x00;
    pub(crate) const VERSION: u32 = 0x08;
    pub(crate) const CONFIGURATION: u32 = 0x14;
    pub(crate) const STATUS: u32 = 0x1c;

    /// In dword 10: the property has eight bytes, not four.
    pub(crate) const WIDE: u32 = 1;

    pub(crate) const ENABLE: u32 = 1;
    pub(crate) const SHUTDOWN: u32 = 0b11 << 14;
    pub(crate) const READY: u32 = 1;
    pub(crate) const SHUTDOWN_COMPLETE: u32 = 0b10 << 2;
}

pub(crate) mod feature {
    pub(crate) const ARBITRATION: u8 = 0x01;
    pub(crate) const POWER_MANAGEMENT: u8 = 0x02;
    pub(crate) const TEMPERATURE_THRESHOLD: u8 = 0x04;
    pub(crate) const ERROR_RECOVERY: u8 = 0x05;
    pub(crate) const QUEUE_COUNT: u8 = 0x07;
    pub(crate) const WRITE_ATOMICITY: u8 = 0x0a;
    pub(crate) const EVENT_CONFIGURATION: u8 = 0x0b;
    pub(crate) const KEEP_ALIVE_TIMER: u8 = 0x0f;
    pub(crate) const HOST_IDENTIFIER: u8 = 0x81;
    pub(crate) const RESERVATION_NOTICE_MASK: u8 = 0x82;
    pub(crate) const RESERVATION_PERSISTENCE: u8 = 0x83;
}

/// The namespace of a subsystem that is not shared.
pub(crate) const NAMESPACE: u32 = 1;
pub(crate) const ALL_NAMESPACES: u32 = u32::MAX;

layout! {
    /// Says where a command's data is.
    Sgl[16] {
        offset: U64,
        len: U32,
        reserved: [u8; 3],
        kind @ 15: u8,
    }
}

impl Sgl {
    pub(crate) const IN_CAPSULE: u8 = 0x01;
    /// The data moves in PDUs of its own.
    pub(crate) const TRANSPORT: u8 = 0x5a;

    pub(crate) fn new(kind: u8, len: u32) -> Self {
        Self { kind, len: len.into(), ..Self::new_zeroed() }
    }
}

layout! {
    /// A submission queue entry.
    Command[64] {
        opcode: u8,
        flags: u8,
        id: U16,
        /// Its first byte is the type of a fabrics command.
        namespace @ 4: U32,
        reserved: [u8; 16],
        sgl @ 24: Sgl,
        dword10 @ 40: U32,
        dword11: U32,
        dword12: U32,
        dword13: U32,
        dword14: U32,
        dword15: U32,
    }
}

impl Command {
    const FUSED: u8 = 0b11;
    const POINTER_KIND: u8 = 0b11 << 6;
    const USES_SGL: u8 = 0b01 << 6;

    /// A command without data. `dwords` start at dword 10.
    pub(crate) fn new(opcode: u8, namespace: u32, dwords: &[u32]) -> Self {
        let dword = |index: usize| U32::new(dwords.get(index).copied().unwrap_or(0));
        Self {
            opcode,
            flags: Self::USES_SGL,
            namespace: namespace.into(),
            sgl: Sgl::new(Sgl::TRANSPORT, 0),
            dword10: dword(0),
            dword11: dword(1),
            dword12: dword(2),
            dword13: dword(3),
            ..Self::new_zeroed()
        }
    }

    pub(crate) fn fabrics(kind: u8, dwords: &[u32]) -> Self {
        Self::new(fabrics::OPCODE, kind.into(), dwords)
    }

    /// A Read, Write or Write Zeroes of 1 to 65,536 blocks.
    pub(crate) fn on_blocks(opcode: u8, namespace: u32, first: u64, count: u32) -> Self {
        Self::new(opcode, namespace, &[(first & 0xffff_ffff) as u32, (first >> 32) as u32, count - 1])
    }

    pub(crate) fn fabrics_kind(&self) -> Option<u8> {
        (self.opcode == fabrics::OPCODE).then(|| self.namespace.to_bytes()[0])
    }

    /// The byte that selects a log page, a feature or an identify structure.
    pub(crate) fn selector(&self) -> u8 {
        self.dword10.to_bytes()[0]
    }

    /// The first block and the number of blocks of a Read, Write or Write Zeroes.
    pub(crate) fn blocks(&self) -> (u64, u32) {
        let first = u64::from(self.dword11.get()) << 32 | u64::from(self.dword10.get());
        (first, u32::from(halves(self.dword12.get()).0) + 1)
    }

    /// Fabrics need SGLs, and the target runs no fused commands.
    pub(crate) fn check_flags(&self) -> Result<(), Status> {
        let uses_sgl = self.flags & Self::POINTER_KIND != 0 || self.opcode == fabrics::OPCODE;
        if uses_sgl && self.flags & Self::FUSED == 0 { Ok(()) } else { Err(Status::INVALID_FIELD) }
    }

    /// Checks that the host expects exactly `len` bytes in data PDUs.
    pub(crate) fn check_transport_data(&self, len: u32) -> Result<(), Status> {
        match (self.sgl.kind, self.sgl.len.get()) {
            (Sgl::TRANSPORT, stated) if stated == len => Ok(()),
            (Sgl::TRANSPORT, _) => Err(Status::SGL_LENGTH_INVALID),
            _ => Err(Status::SGL_TYPE_INVALID),
        }
    }

    /// Checks that the command's data is all of the `len` bytes that came in its capsule.
    pub(crate) fn check_capsule_data(&self, len: u32) -> Result<(), Status> {
        if self.sgl.kind != Sgl::IN_CAPSULE {
            Err(Status::SGL_TYPE_INVALID)
        } else if self.sgl.offset != 0 {
            Err(Status::SGL_OFFSET_INVALID)
        } else if self.sgl.len != len {
            Err(Status::SGL_LENGTH_INVALID)
        } else {
            Ok(())
        }
    }
}

layout! {
    /// A completion queue entry.
    Completion[16] {
        result: U64,
        queue_head @ 8: U16,
        queue: U16,
        command @ 12: U16,
        status: U16,
    }
}

/// The fields of a Connect command.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Connect {
    pub(crate) format: u16,
    pub(crate) queue: u16,
    /// One less than the number of entries.
    pub(crate) last_entry: u16,
    /// Without it, completions need not report the queue's head, and a read may complete with its data.
    pub(crate) flow_control: bool,
    pub(crate) keep_alive_ms: u32,
}

impl Connect {
    /// Where a refusal says that the bad parameter is: in the command, or with bit 16 in its data.
    pub(crate) const AT_QUEUE: u32 = 42;
    pub(crate) const AT_QUEUE_SIZE: u32 = 44;
    pub(crate) const AT_CONTROLLER: u32 = 1 << 16 | 16;
    pub(crate) const AT_SUBSYSTEM: u32 = 1 << 16 | 256;
    pub(crate) const AT_HOST: u32 = 1 << 16 | 512;

    /// In the result: the host has to authenticate before anything else.
    pub(crate) const AUTHENTICATE: u64 = 1 << 17;
    const NO_FLOW_CONTROL: u16 = 1 << 2;

    pub(crate) fn from_command(command: &Command) -> Self {
        let (format, queue) = halves(command.dword10.get());
        let (last_entry, attributes) = halves(command.dword11.get());
        let flow_control = attributes & Self::NO_FLOW_CONTROL == 0;
        Self { format, queue, last_entry, flow_control, keep_alive_ms: command.dword12.get() }
    }

    pub(crate) fn to_command(self) -> Command {
        let join = |low: u16, high: u16| u32::from(high) << 16 | u32::from(low);
        let attributes = if self.flow_control { 0 } else { Self::NO_FLOW_CONTROL };
        let dwords = [join(self.format, self.queue), join(self.last_entry, attributes), self.keep_alive_ms];
        Command::fabrics(fabrics::CONNECT, &dwords)
    }
}

layout! {
    ConnectData[1024] {
        host_id: [u8; 16],
        controller @ 16: U16,
        reserved: [u8; 238],
        subsystem @ 256: [u8; 256],
        host @ 512: [u8; 256],
        reserved_end: [u8; 256],
    }
}

/// Asks for a new controller, and stands for "any" in the discovery log.
pub(crate) const DYNAMIC_CONTROLLER: u16 = 0xffff;
/// Higher controller ids are reserved.
pub(crate) const MAX_CONTROLLER_ID: u16 = 0xffef;

layout! {
    /// One range of a Dataset Management command.
    DatasetRange[16] {
        attributes: U32,
        blocks @ 4: U32,
        first_block @ 8: U64,
    }
}
