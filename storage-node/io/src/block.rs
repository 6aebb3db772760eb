//! What the NVMe target serves.

use std::{any::Any, cell::Cell, rc::Rc};

use bytes::Bytes;
use varve_types::Reservations;

use crate::LocalFuture;

/// Stands for the controller that sent a command.
///
/// Once it is revoked, its writes either are already ordered before all later ones or never take effect. So a
/// write that stalled on a dead connection cannot overwrite what its host has written since.
#[derive(Clone, Default)]
pub struct Issuer {
    revoked: Rc<Cell<bool>>,
}

impl Issuer {
    pub fn revoke(&self) {
        self.revoked.set(true);
    }

    pub fn is_revoked(&self) -> bool {
        self.revoked.get()
    }

    /// Whether one is a clone of the other.
    pub fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.revoked, &other.revoked)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockError {
    #[error("the range is unaligned or reaches past the end of the volume")]
    OutOfRange,
    #[error("the cluster has no room for the write")]
    CapacityExceeded,
    #[error("the data is damaged beyond what its parity can mend")]
    Unrecoverable,
    #[error("the device has failed a write")]
    WriteFault,
    /// A path error: the host should try again, here or elsewhere.
    #[error("this node does not serve the volume now")]
    NotServing,
    /// A path error too.
    #[error("the command has waited too long under a ceiling, or behind a higher priority")]
    Throttled,
    #[error("the controller that sent the command is gone")]
    Revoked,
}

/// What a command keeps from its admission to its end, if anything.
pub type Pass = Option<Box<dyn Any>>;

/// Offsets and lengths are bytes, in whole sectors.
///
/// There is no volatile cache: a write is durable when it completes. A call may wait for as long as the storage
/// is unreachable, and ends soon once its issuer is revoked: a write within a second, and a read when its devices have
/// answered or timed out.
pub trait BlockDevice {
    fn size_bytes(&self) -> u64;

    /// What a command has to wait for under the device's ceilings and priority, if anything. It comes before the
    /// command's buffers, which other devices' commands need too.
    fn admit<'a>(
        &'a self,
        _read_bytes: u64,
        _write_bytes: u64,
        _: &'a Issuer,
    ) -> Option<LocalFuture<'a, Result<Pass, BlockError>>> {
        None
    }

    /// The parts, joined, are exactly `len` bytes.
    fn read<'a>(&'a self, offset: u64, len: u32, issuer: &'a Issuer)
    -> LocalFuture<'a, Result<Vec<Bytes>, BlockError>>;

    fn write<'a>(&'a self, offset: u64, data: Bytes, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>>;

    /// Makes the range read as zeros and gives its space back. It may be as long as the device.
    fn zero<'a>(&'a self, offset: u64, len: u64, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>>;

    /// Says that the range is no longer needed. Only a raw export may leave it as it is.
    fn discard<'a>(&'a self, offset: u64, len: u64, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        self.zero(offset, len, issuer)
    }

    /// The last that were kept. Like a read, they count only once [`BlockDevice::confirm`] has succeeded after them.
    fn reservations(&self) -> Rc<Reservations>;

    /// Replaces them, as durably as a write.
    fn keep<'a>(&'a self, reservations: Reservations, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>>;

    /// Succeeds if no other node has taken over.
    fn confirm<'a>(&'a self, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>>;
}
