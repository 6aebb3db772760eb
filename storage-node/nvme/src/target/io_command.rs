//! What an I/O command asks for, checked, and how its outcome becomes a status.

use std::{cell::Cell, future::ready};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use varve_io::{BlockDevice, BlockError, Issuer};
use zerocopy::FromBytes;

use super::{BLOCK_BYTES, MAX_TRANSFER_BYTES, subsystem::Subsystem};
use crate::wire::{
    command::{ALL_NAMESPACES, Command, DatasetRange, NAMESPACE, Sgl, fabrics, nvm},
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
}

impl Operation {
    /// `capsule_len` bytes of data came with the command.
    pub(super) fn parse(command: &Command, capsule_len: u32, extent: &Extent) -> Result<Self, Status> {
        command.check_flags()?;
        let operation = Self::decode(command, extent)?;
        match operation {
            Self::Nothing | Self::Zero { .. } => {}
            Self::Write { len, .. } | Self::Deallocate { len, .. } if command.sgl.kind == Sgl::IN_CAPSULE => {
                command.check_capsule_data(capsule_len)?;
                command.check_capsule_data(len)?;
            }
            _ if capsule_len > 0 => return Err(Status::SGL_TYPE_INVALID),
            Self::Read { len, .. } | Self::Write { len, .. } | Self::Deallocate { len, .. } => {
                command.check_transport_data(len)?;
            }
        }
        Ok(operation)
    }

    /// How much data the host sends.
    pub(super) fn incoming_len(self) -> u32 {
        match self {
            Self::Write { len, .. } | Self::Deallocate { len, .. } => len,
            Self::Nothing | Self::Read { .. } | Self::Zero { .. } => 0,
        }
    }

    fn decode(command: &Command, extent: &Extent) -> Result<Self, Status> {
        let namespace = command.namespace.get();
        let (first, count) = command.blocks();
        match command.opcode {
            fabrics::OPCODE if command.fabrics_kind() == Some(fabrics::CONNECT) => Err(Status::SEQUENCE_ERROR),
            nvm::FLUSH if namespace == NAMESPACE || namespace == ALL_NAMESPACES => Ok(Self::Nothing),
            nvm::FLUSH | nvm::READ | nvm::WRITE | nvm::WRITE_ZEROES | nvm::DATASET_MANAGEMENT
                if namespace != NAMESPACE =>
            {
                Err(Status::INVALID_NAMESPACE)
            }
            nvm::READ | nvm::WRITE if count > MAX_TRANSFER_BYTES / BLOCK_BYTES => Err(Status::INVALID_FIELD),
            nvm::READ => Ok(Self::Read { offset: extent.locate(first, count)?.0, len: count * BLOCK_BYTES }),
            nvm::WRITE => Ok(Self::Write { offset: extent.locate(first, count)?.0, len: count * BLOCK_BYTES }),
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

/// The blocks that hosts were told of, and those that the device has.
pub(super) struct Extent {
    exported: u64,
    served: u64,
}

impl Extent {
    pub(super) fn of(subsystem: &Subsystem, device: &dyn BlockDevice) -> Self {
        Self { exported: subsystem.blocks(), served: device.size_bytes() / u64::from(BLOCK_BYTES) }
    }

    /// The offset and length in bytes.
    fn locate(&self, first: u64, count: u32) -> Result<(u64, u64), Status> {
        let end = first.checked_add(count.into()).filter(|end| *end <= self.exported);
        if end.ok_or(Status::LBA_OUT_OF_RANGE)? > self.served {
            // The host heard of a resize before the device did. It should wait, not fail.
            return Err(status_of(BlockError::NotServing));
        }
        Ok((first * u64::from(BLOCK_BYTES), u64::from(count) * u64::from(BLOCK_BYTES)))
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
            let zeroed = device.zero(offset, len, issuer).await;
            outcome.update(|earlier| earlier.and(zeroed));
        })
        .await;
    outcome.get()
}

pub(super) fn status_of(error: BlockError) -> Status {
    match error {
        BlockError::OutOfRange => Status::LBA_OUT_OF_RANGE,
        BlockError::CapacityExceeded => Status::CAPACITY_EXCEEDED,
        BlockError::Unrecoverable => Status::UNRECOVERED_READ_ERROR,
        // Linux holds the command and reads the ANA log again, without counting this as a retry.
        BlockError::NotServing => Status::ANA_INACCESSIBLE,
        BlockError::Revoked => Status::INTERNAL_PATH_ERROR,
    }
}
