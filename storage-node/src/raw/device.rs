//! A disk as a block device, sector for sector.
//!
//! A disk cannot take a write back. So what a revoked issuer has under way ends before any other command starts, and
//! cannot land on what its host has written since.

use std::{
    cell::{Cell, RefCell},
    io::{self, ErrorKind},
    rc::Rc,
};

use bytes::Bytes;
use varve_io::{AlignedBuf, BlockDevice, BlockError, Disk, Issuer, LocalFuture, SECTOR_BYTES, Signal};
use varve_types::Reservations;

/// Where the disk has no faster way, zeros are written in pieces of this size.
const ZEROS_BYTES: u32 = 1 << 20;

/// Is given an offset and a length.
pub(super) type Discarder = Box<dyn Fn(u64, u64) -> LocalFuture<'static, io::Result<()>>>;

pub(super) struct RawDevice {
    /// For a disk that frees space otherwise than by punching holes, as thin volumes do.
    pub(super) discarder: Option<Discarder>,
    disk: RefCell<Rc<dyn Disk>>,
    /// Those that have changes under way, and how many.
    writers: RefCell<Vec<(Issuer, u32)>>,
    writer_left: Signal,
    /// The kernel tells only one caller of a failed flush, so no later success can be believed.
    has_failed: Cell<bool>,
    no_reservations: Rc<Reservations>,
}

struct Writing<'a>(&'a RawDevice, &'a Issuer);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        let Self(RawDevice { writers, writer_left, .. }, issuer) = self;
        writers.borrow_mut().retain_mut(|(writer, changes)| {
            *changes -= u32::from(writer.is(issuer));
            *changes > 0
        });
        writer_left.notify();
    }
}

impl RawDevice {
    pub(super) fn new(disk: Rc<dyn Disk>) -> Self {
        let (writers, writer_left, has_failed, no_reservations) = Default::default();
        Self { discarder: None, disk: disk.into(), writers, writer_left, has_failed, no_reservations }
    }

    /// Goes on with the same storage at a larger size. Commands under way end on the old handle.
    pub(super) fn grow(&self, larger: Rc<dyn Disk>) {
        self.disk.replace(larger);
    }

    fn disk(&self) -> Rc<dyn Disk> {
        self.disk.borrow().clone()
    }

    async fn take_turn(&self, offset: u64, len: u64, issuer: &Issuer) -> Result<(), BlockError> {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.size_bytes());
        if !is_inside || !(offset | len).is_multiple_of(SECTOR_BYTES as u64) {
            return Err(BlockError::OutOfRange);
        }
        let is_clear = || !self.writers.borrow().iter().any(|(writer, _)| writer.is_revoked());
        self.writer_left.wait_until(|| issuer.is_revoked() || is_clear()).await;
        if issuer.is_revoked() { Err(BlockError::Revoked) } else { Ok(()) }
    }

    /// False if the disk does not support the change.
    async fn change(
        &self,
        (offset, len): (u64, u64),
        issuer: &Issuer,
        start: impl FnOnce() -> LocalFuture<'static, io::Result<()>>,
    ) -> Result<bool, BlockError> {
        self.take_turn(offset, len, issuer).await?;
        self.check()?;
        let _writing = self.note_writer(issuer);
        match start().await {
            Ok(()) => self.check().map(|()| true),
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(false),
            Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                Err(BlockError::CapacityExceeded)
            }
            Err(error) => {
                if !self.has_failed.replace(true) {
                    tracing::error!(offset, len, %error, "a write failed, and the device takes no more");
                }
                Err(BlockError::WriteFault)
            }
        }
    }

    fn check(&self) -> Result<(), BlockError> {
        if self.has_failed.get() { Err(BlockError::WriteFault) } else { Ok(()) }
    }

    fn note_writer<'a>(&'a self, issuer: &'a Issuer) -> Writing<'a> {
        let mut writers = self.writers.borrow_mut();
        match writers.iter_mut().find(|(writer, _)| writer.is(issuer)) {
            Some((_, changes)) => *changes += 1,
            None => writers.push((issuer.clone(), 1)),
        }
        Writing(self, issuer)
    }

    async fn write_aligned(&self, offset: u64, data: Bytes, issuer: &Issuer) -> Result<(), BlockError> {
        let range = (offset, data.len() as u64);
        let is_written = self.change(range, issuer, || self.disk().write_durable(offset, data)).await?;
        if is_written { Ok(()) } else { Err(BlockError::WriteFault) }
    }

    async fn punch_hole(&self, offset: u64, len: u64, issuer: &Issuer) -> Result<bool, BlockError> {
        self.change((offset, len), issuer, || self.disk().punch_hole(offset, len)).await
    }
}

impl BlockDevice for RawDevice {
    fn size_bytes(&self) -> u64 {
        self.disk().size_bytes()
    }

    fn read<'a>(
        &'a self,
        offset: u64,
        len: u32,
        issuer: &'a Issuer,
    ) -> LocalFuture<'a, Result<Vec<Bytes>, BlockError>> {
        Box::pin(async move {
            self.take_turn(offset, len.into(), issuer).await?;
            let data = self.disk().read(offset, len as usize).await;
            let data = data.inspect_err(|error| tracing::error!(offset, len, %error, "a read failed"));
            Ok(vec![data.map_err(|_| BlockError::Unrecoverable)?.freeze()])
        })
    }

    fn write<'a>(&'a self, offset: u64, data: Bytes, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        if !data.len().is_multiple_of(SECTOR_BYTES) {
            return Box::pin(async { Err(BlockError::OutOfRange) });
        }
        Box::pin(self.write_aligned(offset, AlignedBuf::aligned(data), issuer))
    }

    fn zero<'a>(&'a self, offset: u64, len: u64, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async move {
            if !self.punch_hole(offset, len, issuer).await? {
                let (zeros, end) = (AlignedBuf::zeroed(ZEROS_BYTES as usize).freeze(), offset + len);
                for at in (offset..end).step_by(zeros.len()) {
                    let piece = u32::try_from(end - at).map_or(ZEROS_BYTES, |rest| rest.min(ZEROS_BYTES));
                    self.write_aligned(at, zeros.slice(..piece as usize), issuer).await?;
                }
            }
            Ok(())
        })
    }

    /// Writing zeros instead would keep mkfs waiting for hours on a large drive.
    fn discard<'a>(&'a self, offset: u64, len: u64, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        let start =
            move || self.discarder.as_ref().map_or_else(|| self.disk().punch_hole(offset, len), |it| it(offset, len));
        Box::pin(async move { self.change((offset, len), issuer, start).await.map(drop) })
    }

    fn reservations(&self) -> Rc<Reservations> {
        self.no_reservations.clone()
    }

    /// The target refuses such commands for a raw export.
    fn keep<'a>(&'a self, _: Reservations, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async { Err(BlockError::WriteFault) })
    }

    /// This process holds the device exclusively.
    fn confirm<'a>(&'a self, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async { Ok(()) })
    }
}
