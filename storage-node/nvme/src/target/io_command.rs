//! What an I/O command asks for, checked, and how its outcome becomes a status.

use std::{cell::Cell, future::ready};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use varve_io::{BlockDevice, BlockError, Issuer};
use zerocopy::FromBytes;

use super::{
    MAX_TRANSFER_BYTES,
    namespace::Namespace,
    reservations::{Change, Use},
};
use crate::wire::{
    command::{ALL_NAMESPACES, Command, DatasetRange, Sgl, fabrics, nvm},
    status::Status,
};

/// How many ranges of one Dataset Management command the device works on at once.
const CONCURRENT_RANGES: usize = 16;

/// Offsets and lengths are bytes, within the namespace.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    /// A Flush, since no write completes before it is durable, or a mere hint.
    Nothing,
    Read {
        offset: u64,
        len: u32,
    },
    Write {
        offset: u64,
        len: u32,
    },
    Zero {
        offset: u64,
        len: u64,
    },
    /// `len` bytes of data hold `ranges` ranges. Linux always sends room for all 256.
    Deallocate {
        ranges: usize,
        len: u32,
    },
    /// `len` bytes of data hold its keys.
    Reserve {
        change: Change,
        len: u32,
    },
    Report {
        len: u32,
    },
}

impl Operation {
    /// `capsule_len` bytes of data came with the command.
    pub(super) fn parse(command: &Command, capsule_len: u32, extent: &Extent) -> Result<Self, Status> {
        command.check_flags()?;
        let operation = Self::decode(command, extent)?;
        match operation {
            Self::Nothing | Self::Zero { .. } => {}
            Self::Write { len, .. } | Self::Deallocate { len, .. } | Self::Reserve { len, .. }
                if command.sgl.kind == Sgl::IN_CAPSULE =>
            {
                command.check_capsule_data(capsule_len)?;
                command.check_capsule_data(len)?;
            }
            _ if capsule_len > 0 => return Err(Status::SGL_TYPE_INVALID),
            Self::Read { len, .. }
            | Self::Write { len, .. }
            | Self::Deallocate { len, .. }
            | Self::Reserve { len, .. }
            | Self::Report { len } => {
                command.check_transport_data(len)?;
            }
        }
        Ok(operation)
    }

    /// How much data the host sends.
    pub(super) fn incoming_len(self) -> u32 {
        match self {
            Self::Write { len, .. } | Self::Deallocate { len, .. } | Self::Reserve { len, .. } => len,
            Self::Nothing | Self::Read { .. } | Self::Zero { .. } | Self::Report { .. } => 0,
        }
    }

    /// The bytes that it reads and writes, if it counts against ceilings.
    pub(super) fn cost(self) -> Option<(u64, u64)> {
        match self {
            Self::Read { len, .. } => Some((len.into(), 0)),
            Self::Write { len, .. } => Some((0, len.into())),
            _ => self.uses().map(|_| (0, 0)),
        }
    }

    /// What it does with the namespace's data.
    pub(super) fn uses(self) -> Option<Use> {
        match self {
            Self::Read { .. } => Some(Use::Read),
            Self::Write { .. } | Self::Zero { .. } | Self::Deallocate { .. } => Some(Use::Write),
            Self::Nothing | Self::Reserve { .. } | Self::Report { .. } => None,
        }
    }

    fn decode(command: &Command, extent: &Extent) -> Result<Self, Status> {
        const LONG_HOST_IDS: u32 = 1;
        let (first, count) = command.blocks();
        let (len, dwords) = (count * extent.sector_bytes, command.dword10.get());
        match command.opcode {
            nvm::FLUSH => Ok(Self::Nothing),
            nvm::READ | nvm::WRITE if len > MAX_TRANSFER_BYTES => Err(Status::INVALID_FIELD),
            nvm::READ => Ok(Self::Read { offset: extent.locate(first, count)?.0, len }),
            nvm::WRITE => Ok(Self::Write { offset: extent.locate(first, count)?.0, len }),
            nvm::RESERVATION_REPORT if command.dword11.get() & LONG_HOST_IDS == 0 => Err(Status::HOST_ID_FORMAT),
            nvm::RESERVATION_REPORT if dwords >= MAX_TRANSFER_BYTES / 4 => Err(Status::INVALID_FIELD),
            nvm::RESERVATION_REPORT => Ok(Self::Report { len: (dwords + 1) * 4 }),
            nvm::RESERVATION_RELEASE => Ok(Self::Reserve { change: Change::parse(command)?, len: 8 }),
            nvm::RESERVATION_REGISTER | nvm::RESERVATION_ACQUIRE => {
                Ok(Self::Reserve { change: Change::parse(command)?, len: 16 })
            }
            nvm::WRITE_ZEROES => extent.locate(first, count).map(|(offset, len)| Self::Zero { offset, len }),
            nvm::DATASET_MANAGEMENT if command.dword11.get() & nvm::DEALLOCATE == 0 => Ok(Self::Nothing),
            nvm::DATASET_MANAGEMENT => {
                let (ranges, len) = (usize::from(command.selector()) + 1, command.sgl.len.get());
                let fits = (ranges..=nvm::MAX_RANGES).contains(&(len as usize / size_of::<DatasetRange>()));
                if fits { Ok(Self::Deallocate { ranges, len }) } else { Err(Status::SGL_LENGTH_INVALID) }
            }
            _ => Err(Status::INVALID_OPCODE),
        }
    }
}

/// The outcome of a command that names no namespace which its host sees.
pub(super) fn without_namespace(command: &Command) -> Result<(), Status> {
    match (command.fabrics_kind(), command.opcode, command.namespace.get()) {
        (Some(fabrics::CONNECT), ..) => Err(Status::SEQUENCE_ERROR),
        (Some(_), ..) => Err(Status::INVALID_OPCODE),
        (_, nvm::FLUSH, ALL_NAMESPACES) => command.check_flags(),
        _ => Err(Status::INVALID_NAMESPACE),
    }
}

/// The sectors that hosts were told of, and those that the device has.
pub(super) struct Extent {
    sector_bytes: u32,
    exported: u64,
    served: u64,
}

impl Extent {
    pub(super) fn of(namespace: &Namespace, device: &dyn BlockDevice) -> Self {
        let sector_bytes = namespace.sector_bytes();
        Self { sector_bytes, exported: namespace.sectors(), served: device.size_bytes() / u64::from(sector_bytes) }
    }

    /// The offset and length in bytes.
    fn locate(&self, first: u64, count: u32) -> Result<(u64, u64), Status> {
        let end = first.checked_add(count.into()).filter(|end| *end <= self.exported);
        if end.ok_or(Status::LBA_OUT_OF_RANGE)? > self.served {
            // The host heard of a resize before the device did. It should wait, not fail.
            return Err(status_of(BlockError::NotServing));
        }
        Ok((first * u64::from(self.sector_bytes), u64::from(count) * u64::from(self.sector_bytes)))
    }

    /// The non-empty ones of the first `count` ranges in `data`. One bad range fails them all.
    pub(super) fn locate_ranges(&self, data: &Bytes, count: usize) -> Result<Vec<(u64, u64)>, Status> {
        let (ranges, _) =
            <[DatasetRange]>::ref_from_prefix_with_elems(data, count).map_err(|_| Status::SGL_LENGTH_INVALID)?;
        let ranges = ranges.iter().filter(|range| range.blocks != 0);
        ranges.map(|range| self.locate(range.first_block.get(), range.blocks.get())).collect()
    }
}

/// After a failure no further range starts, and those under way finish: none may take effect after the completion.
pub(super) async fn deallocate(
    device: &dyn BlockDevice,
    ranges: Vec<(u64, u64)>,
    issuer: &Issuer,
) -> Result<(), BlockError> {
    let outcome = &Cell::new(Ok(()));
    stream::iter(ranges)
        .take_while(|_| ready(outcome.get().is_ok()))
        .for_each_concurrent(CONCURRENT_RANGES, |(offset, len)| async move {
            let zeroed = device.discard(offset, len, issuer).await;
            // Only a part of a block needs room to be zeroed, and this command is advice.
            if zeroed != Err(BlockError::CapacityExceeded) {
                outcome.update(|earlier| earlier.and(zeroed));
            }
        })
        .await;
    outcome.get()
}

pub(super) fn status_of(error: BlockError) -> Status {
    match error {
        BlockError::OutOfRange => Status::LBA_OUT_OF_RANGE,
        BlockError::CapacityExceeded => Status::CAPACITY_EXCEEDED,
        BlockError::Unrecoverable => Status::UNRECOVERED_READ_ERROR,
        BlockError::WriteFault => Status::WRITE_FAULT,
        // Linux holds the command and reads the ANA log again, without counting this as a retry.
        BlockError::NotServing => Status::ANA_INACCESSIBLE,
        BlockError::Revoked | BlockError::Throttled => Status::INTERNAL_PATH_ERROR,
    }
}
