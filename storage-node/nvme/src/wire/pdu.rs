//! The PDUs of the TCP transport.
//!
//! A PDU is a header, its digest, padding, data and the data's digest. Decoding takes two steps, so that a reader
//! never waits for more than [`MAX_HEADER_BYTES`] on the word of unchecked bytes.

use bytes::{BufMut, BytesMut};
use crc_fast::CrcAlgorithm;
use zerocopy::{
    FromBytes, FromZeros, IntoBytes,
    little_endian::{U16, U32},
};

use super::{
    command::{Command, Completion},
    layout,
};

pub(crate) const COMMON_BYTES: usize = size_of::<Common>();
pub(crate) const DIGEST_BYTES: usize = 4;
pub(crate) const MAX_HEADER_BYTES: usize = 128;
/// What every controller takes in the capsule of an admin or fabrics command.
pub(crate) const ADMIN_CAPSULE_BYTES: u32 = 8 << 10;

mod kind {
    pub(super) const IC_REQUEST: u8 = 0;
    pub(super) const IC_RESPONSE: u8 = 1;
    pub(super) const HOST_TERMINATION: u8 = 2;
    pub(super) const CONTROLLER_TERMINATION: u8 = 3;
    pub(super) const COMMAND: u8 = 4;
    pub(super) const RESPONSE: u8 = 5;
    pub(super) const HOST_DATA: u8 = 6;
    pub(super) const CONTROLLER_DATA: u8 = 7;
    pub(super) const READY_TO_TRANSFER: u8 = 9;
}

mod flag {
    pub(super) const HEADER_DIGEST: u8 = 1;
    pub(super) const DATA_DIGEST: u8 = 2;
    pub(super) const LAST: u8 = 4;
    pub(super) const SUCCESS: u8 = 8;
}

/// Offsets of header fields, as a termination names them.
pub(crate) mod field {
    pub(crate) const KIND: u32 = 0;
    pub(crate) const FLAGS: u32 = 1;
    pub(crate) const HEADER_LEN: u32 = 2;
    pub(crate) const DATA_OFFSET: u32 = 3;
    pub(crate) const PDU_LEN: u32 = 4;
    pub(crate) const VERSION: u32 = 8;
    pub(crate) const ALIGNMENT: u32 = 10;
    pub(crate) const LIMIT: u32 = 12;
    pub(crate) const COMMAND_ID: u32 = 8;
    pub(crate) const TAG: u32 = 10;
    pub(crate) const TRANSFER_LEN: u32 = 16;
    pub(crate) const COMPLETED_ID: u32 = 20;
}

layout! {
    Common[8] {
        kind: u8,
        flags: u8,
        header_len: u8,
        data_offset: u8,
        pdu_len: U32,
    }
}

layout! {
    /// The used part of ICReq and of ICResp.
    Hello[8] {
        version: U16,
        /// The sender wants data to start at a multiple of this many dwords, plus one.
        alignment: u8,
        digests: u8,
        /// From a host, its R2Ts per command less one; from a controller, the most data in one H2CData.
        limit: U32,
    }
}

layout! {
    /// The part of a command's data that an R2T asks for, or that a data PDU holds.
    Transfer[16] {
        command: U16,
        tag: U16,
        offset: U32,
        len: U32,
        reserved: U32,
    }
}

impl Transfer {
    pub(crate) fn new(command: u16, tag: u16, offset: u32, len: u32) -> Self {
        Self { command: command.into(), tag: tag.into(), offset: offset.into(), len: len.into(), reserved: U32::ZERO }
    }
}

layout! {
    Termination[16] {
        status: U16,
        information: U32,
        reserved: [u8; 10],
    }
}

/// A breach of the transport's rules, which ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("invalid PDU header field at byte {0}")]
    InvalidField(u32),
    #[error("PDU out of sequence")]
    Sequence,
    #[error("wrong header digest {0:#010x}")]
    HeaderDigest(u32),
    #[error("data outside the range of its command")]
    OutOfRange,
    #[error("more data in one PDU than agreed")]
    LimitExceeded,
    #[error("unsupported parameter at byte {0} of the PDU header")]
    Unsupported(u32),
    #[error("fatal error status {0}")]
    Other(u16),
}

impl From<Violation> for Termination {
    fn from(violation: Violation) -> Self {
        let (status, information) = match violation {
            Violation::InvalidField(offset) => (1, offset),
            Violation::Sequence => (2, 0),
            Violation::HeaderDigest(received) => (3, received),
            Violation::OutOfRange => (4, 0),
            Violation::LimitExceeded => (5, 0),
            Violation::Unsupported(offset) => (6, offset),
            Violation::Other(status) => (status, 0),
        };
        Self { status: status.into(), information: information.into(), ..Self::new_zeroed() }
    }
}

impl From<Termination> for Violation {
    fn from(termination: Termination) -> Self {
        let information = termination.information.get();
        match termination.status.get() {
            1 => Self::InvalidField(information),
            2 => Self::Sequence,
            3 => Self::HeaderDigest(information),
            4 => Self::OutOfRange,
            5 => Self::LimitExceeded,
            6 => Self::Unsupported(information),
            other => Self::Other(other),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    IcRequest(Hello),
    IcResponse(Hello),
    HostTermination(Termination),
    ControllerTermination(Termination),
    Command(Command),
    Response(Completion),
    HostData {
        transfer: Transfer,
        last: bool,
    },
    /// With `success`, no response follows.
    ControllerData {
        transfer: Transfer,
        last: bool,
        success: bool,
    },
    ReadyToTransfer(Transfer),
}

/// A checked header, and where its data lies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pdu {
    pub(crate) header: Header,
    /// From the start of the PDU to its data, or to its end if it has none.
    pub(crate) data_offset: usize,
    pub(crate) data_len: u32,
    pub(crate) data_digest: bool,
}

/// What the type of a PDU fixes.
struct Shape {
    header_len: u8,
    /// Digests and padding apply; they do not to the PDUs that open and end a connection.
    framed: bool,
    has_data: bool,
}

impl Shape {
    fn of(kind: u8) -> Option<Self> {
        let (header_len, framed, has_data) = match kind {
            kind::IC_REQUEST | kind::IC_RESPONSE => (128, false, false),
            kind::HOST_TERMINATION | kind::CONTROLLER_TERMINATION => (24, false, true),
            kind::COMMAND => (72, true, true),
            kind::RESPONSE | kind::READY_TO_TRANSFER => (24, true, false),
            kind::HOST_DATA | kind::CONTROLLER_DATA => (24, true, true),
            _ => return None,
        };
        Some(Self { header_len, framed, has_data })
    }
}

/// What the two ends agreed on when the connection opened.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Framing {
    pub(crate) header_digest: bool,
    pub(crate) data_digest: bool,
    /// The other end's [`Hello::alignment`].
    alignment: u8,
}

impl Framing {
    const MAX_ALIGNMENT: u8 = 31;

    /// Takes on what the other end asks for.
    pub(crate) fn agree(theirs: &Hello) -> Result<Self, Violation> {
        if theirs.version != 0 {
            return Err(Violation::Unsupported(field::VERSION));
        }
        if theirs.alignment > Self::MAX_ALIGNMENT {
            return Err(Violation::InvalidField(field::ALIGNMENT));
        }
        Ok(Self {
            header_digest: theirs.digests & flag::HEADER_DIGEST != 0,
            data_digest: theirs.digests & flag::DATA_DIGEST != 0,
            alignment: theirs.alignment,
        })
    }

    pub(crate) fn with_digests(digests: bool) -> Self {
        Self { header_digest: digests, data_digest: digests, alignment: 0 }
    }

    /// States these digests, and asks for no alignment.
    pub(crate) fn hello(self, limit: u32) -> Hello {
        let digests = bit(self.header_digest, flag::HEADER_DIGEST) | bit(self.data_digest, flag::DATA_DIGEST);
        Hello { version: U16::ZERO, alignment: 0, digests, limit: limit.into() }
    }

    /// How many bytes [`Framing::decode`] needs of the PDU that starts with these [`COMMON_BYTES`].
    pub(crate) fn header_len(self, start: &[u8]) -> Result<usize, Violation> {
        let (_, shape) = self.common(start)?;
        Ok(usize::from(self.digested_len(&shape)))
    }

    pub(crate) fn decode(self, bytes: &[u8]) -> Result<Pdu, Violation> {
        let (common, shape) = self.common(bytes)?;
        let (header, digest) = bytes.split_at(shape.header_len.into());
        if shape.framed && self.header_digest {
            let received = read::<U32>(digest).get();
            if received != crc_fast::crc32_iscsi(header) {
                return Err(Violation::HeaderDigest(received));
            }
        }
        let (data_offset, data_len) = self.locate_data(&common, &shape)?;
        let body = &header[COMMON_BYTES..];
        let (last, success) = (common.flags & flag::LAST != 0, common.flags & flag::SUCCESS != 0);
        let header = match common.kind {
            kind::IC_REQUEST => Header::IcRequest(read(body)),
            kind::IC_RESPONSE => Header::IcResponse(read(body)),
            kind::HOST_TERMINATION => Header::HostTermination(read(body)),
            kind::CONTROLLER_TERMINATION => Header::ControllerTermination(read(body)),
            kind::COMMAND => Header::Command(read(body)),
            kind::RESPONSE => Header::Response(read(body)),
            kind::HOST_DATA => Header::HostData { transfer: read(body), last },
            kind::CONTROLLER_DATA => Header::ControllerData { transfer: read(body), last, success },
            kind::READY_TO_TRANSFER => Header::ReadyToTransfer(read(body)),
            _ => return Err(Violation::InvalidField(field::KIND)),
        };
        if let Header::HostData { transfer, .. } | Header::ControllerData { transfer, .. } = header
            && (transfer.len != data_len || data_len == 0)
        {
            return Err(Violation::InvalidField(field::TRANSFER_LEN));
        }
        let data_digest = shape.framed && self.data_digest && data_len > 0;
        Ok(Pdu { header, data_offset: data_offset.into(), data_len, data_digest })
    }

    /// Appends all that comes before `data_len` bytes of data. Returns whether their digest must follow them.
    pub(crate) fn encode(self, header: &Header, data_len: u32, out: &mut BytesMut) -> bool {
        let (kind, flags, body) = match header {
            Header::IcRequest(hello) => (kind::IC_REQUEST, 0, hello.as_bytes()),
            Header::IcResponse(hello) => (kind::IC_RESPONSE, 0, hello.as_bytes()),
            Header::HostTermination(termination) => (kind::HOST_TERMINATION, 0, termination.as_bytes()),
            Header::ControllerTermination(termination) => (kind::CONTROLLER_TERMINATION, 0, termination.as_bytes()),
            Header::Command(command) => (kind::COMMAND, 0, command.as_bytes()),
            Header::Response(completion) => (kind::RESPONSE, 0, completion.as_bytes()),
            Header::HostData { transfer, last } => (kind::HOST_DATA, bit(*last, flag::LAST), transfer.as_bytes()),
            Header::ControllerData { transfer, last, success } => {
                (kind::CONTROLLER_DATA, bit(*last, flag::LAST) | bit(*success, flag::SUCCESS), transfer.as_bytes())
            }
            Header::ReadyToTransfer(transfer) => (kind::READY_TO_TRANSFER, 0, transfer.as_bytes()),
        };
        let shape = Shape::of(kind).expect("every header has a known type");
        let header_digest = shape.framed && self.header_digest;
        let framed_data = shape.framed && data_len > 0;
        let data_digest = framed_data && self.data_digest;
        let unit = if framed_data { (self.alignment + 1) * 4 } else { 1 };
        let data_start = self.digested_len(&shape).next_multiple_of(unit);
        let common = Common {
            kind,
            flags: flags | bit(header_digest, flag::HEADER_DIGEST) | bit(data_digest, flag::DATA_DIGEST),
            header_len: shape.header_len,
            data_offset: if framed_data { data_start } else { 0 },
            pdu_len: (u32::from(data_start) + data_len + digest_len(data_digest)).into(),
        };
        let start = out.len();
        out.put_slice(common.as_bytes());
        out.put_slice(body);
        out.resize(start + usize::from(shape.header_len), 0);
        if header_digest {
            out.put_u32_le(crc_fast::crc32_iscsi(&out[start..]));
        }
        out.resize(start + usize::from(data_start), 0);
        data_digest
    }

    fn common(self, bytes: &[u8]) -> Result<(Common, Shape), Violation> {
        let common: Common = read(bytes);
        let shape = Shape::of(common.kind).ok_or(Violation::InvalidField(field::KIND))?;
        if common.header_len != shape.header_len {
            return Err(Violation::InvalidField(field::HEADER_LEN));
        }
        if shape.framed && (common.flags & flag::HEADER_DIGEST != 0) != self.header_digest {
            return Err(Violation::InvalidField(field::FLAGS));
        }
        Ok((common, shape))
    }

    fn digested_len(self, shape: &Shape) -> u8 {
        shape.header_len + bit(shape.framed && self.header_digest, 4)
    }

    fn locate_data(self, common: &Common, shape: &Shape) -> Result<(u8, u32), Violation> {
        let (header_end, pdu_len) = (self.digested_len(shape), common.pdu_len.get());
        let bad_len = Violation::InvalidField(field::PDU_LEN);
        match pdu_len.checked_sub(header_end.into()) {
            Some(0) => return Ok((header_end, 0)),
            Some(rest) if shape.has_data && !shape.framed => return Ok((header_end, rest)),
            Some(_) if shape.has_data => {}
            _ => return Err(bad_len),
        }
        if (common.flags & flag::DATA_DIGEST != 0) != self.data_digest {
            return Err(Violation::InvalidField(field::FLAGS));
        }
        if common.data_offset < header_end || !common.data_offset.is_multiple_of(4) {
            return Err(Violation::InvalidField(field::DATA_OFFSET));
        }
        let data_len = pdu_len.checked_sub(u32::from(common.data_offset) + digest_len(self.data_digest));
        Ok((common.data_offset, data_len.filter(|len| *len > 0).ok_or(bad_len)?))
    }
}

/// The CRC32C of the parts, joined, as it follows them on the wire.
pub(crate) fn data_digest(parts: &[impl AsRef<[u8]>]) -> [u8; DIGEST_BYTES] {
    if let [only] = parts {
        return crc_fast::crc32_iscsi(only.as_ref()).to_le_bytes();
    }
    let mut digest = crc_fast::Digest::new(CrcAlgorithm::Crc32Iscsi);
    parts.iter().for_each(|part| digest.update(part.as_ref()));
    ((digest.finalize() & 0xffff_ffff) as u32).to_le_bytes()
}

fn digest_len(present: bool) -> u32 {
    bit(present, 4).into()
}

fn bit(set: bool, value: u8) -> u8 {
    if set { value } else { 0 }
}

fn read<T: FromBytes>(bytes: &[u8]) -> T {
    T::read_from_prefix(bytes).expect("the caller has the whole header").0
}
