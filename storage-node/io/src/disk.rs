//! A device as the device store sees it.

use std::io;

use bytes::Bytes;

use crate::{AlignedBuf, LocalFuture};

/// Offsets, lengths and buffer addresses are multiples of this, whatever the device's own sector size.
pub const SECTOR_BYTES: usize = 4096;

/// Operations may complete in any order. A short transfer is an error.
pub trait Disk {
    fn size_bytes(&self) -> u64;

    /// Whether it still takes I/O that no later process could find, as a deleted file does.
    fn is_orphaned(&self) -> bool {
        false
    }

    fn read(&self, offset: u64, len: usize) -> LocalFuture<'static, io::Result<AlignedBuf>>;

    /// Completes when the data is on stable storage. Until then a power cut may keep any part of it, and may
    /// leave garbage in the sectors it covers. `data` is an [`AlignedBuf`], or whole sectors of one.
    fn write_durable(&self, offset: u64, data: Bytes) -> LocalFuture<'static, io::Result<()>>;

    /// Durably makes the range read as zeros without writing them, or fails as `Unsupported` and changes nothing.
    fn punch_hole(&self, _offset: u64, _len: u64) -> LocalFuture<'static, io::Result<()>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }
}
