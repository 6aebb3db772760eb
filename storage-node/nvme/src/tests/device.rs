//! A block device in memory, which can be made to stall or fail.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use bytes::Bytes;
use varve_io::{BlockDevice, BlockError, Issuer, LocalFuture, Pass, Signal, yield_now};
use varve_types::Reservations;

#[derive(Default)]
pub(super) struct RamDevice {
    pub(super) size_bytes: Cell<u64>,
    pub(super) failure: Cell<Option<BlockError>>,
    /// Of every call so far.
    pub(super) issuers: RefCell<Vec<Issuer>>,
    pub(super) calls_under_way: Cell<usize>,
    pub(super) bytes_under_way: Cell<usize>,
    /// By offset.
    blocks: RefCell<BTreeMap<u64, Bytes>>,
    reservations: RefCell<Rc<Reservations>>,
    /// No command is admitted, and no reservation is kept.
    pub(super) is_throttled: Cell<bool>,
    stalled: Cell<bool>,
    released: Signal,
}

impl RamDevice {
    pub(super) fn new(size_bytes: u64) -> Rc<Self> {
        Rc::new(Self { size_bytes: Cell::new(size_bytes), ..Self::default() })
    }

    pub(super) fn stall(&self) {
        self.stalled.set(true);
    }

    /// The calls that stalled stay so until [`RamDevice::release`], and new ones pass.
    pub(super) fn pass_new_calls(&self) {
        self.stalled.set(false);
    }

    pub(super) fn release(&self) {
        self.stalled.set(false);
        self.is_throttled.set(false);
        self.released.notify();
    }

    pub(super) fn last_issuer(&self) -> Issuer {
        self.issuers.borrow().last().unwrap().clone()
    }

    pub(super) fn is_blank(&self) -> bool {
        self.blocks.borrow().is_empty()
    }

    async fn enter(&self, offset: u64, len: u64, held_bytes: usize, issuer: &Issuer) -> Result<(), BlockError> {
        assert!(offset.is_multiple_of(4096) && len.is_multiple_of(4096) && len > 0);
        assert!(offset + len <= self.size_bytes.get(), "the target checks ranges");
        self.issuers.borrow_mut().push(issuer.clone());
        self.calls_under_way.update(|calls| calls + 1);
        self.bytes_under_way.update(|bytes| bytes + held_bytes);
        self.released.wait_until(|| !self.stalled.get()).await;
        yield_now().await;
        self.calls_under_way.update(|calls| calls - 1);
        self.bytes_under_way.update(|bytes| bytes - held_bytes);
        if issuer.is_revoked() { Err(BlockError::Revoked) } else { self.failure.get().map_or(Ok(()), Err) }
    }
}

impl BlockDevice for RamDevice {
    fn size_bytes(&self) -> u64 {
        self.size_bytes.get()
    }

    fn admit<'a>(&'a self, _: u64, _: u64, _: &'a Issuer) -> Option<LocalFuture<'a, Result<Pass, BlockError>>> {
        Some(Box::pin(async {
            self.released.wait_until(|| !self.is_throttled.get()).await;
            Ok(None)
        }))
    }

    fn read<'a>(&'a self, at: u64, len: u32, issuer: &'a Issuer) -> LocalFuture<'a, Result<Vec<Bytes>, BlockError>> {
        Box::pin(async move {
            self.enter(at, len.into(), len as usize, issuer).await?;
            let blocks = self.blocks.borrow();
            let block = |offset| blocks.get(&offset).cloned().unwrap_or(Bytes::from_static(&[0; 4096]));
            Ok((at..at + u64::from(len)).step_by(4096).map(block).collect())
        })
    }

    fn write<'a>(&'a self, at: u64, data: Bytes, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async move {
            self.enter(at, data.len() as u64, data.len(), issuer).await?;
            self.blocks.borrow_mut().extend((at..).step_by(4096).zip(data.chunks(4096).map(Bytes::copy_from_slice)));
            Ok(())
        })
    }

    fn zero<'a>(&'a self, at: u64, len: u64, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async move {
            self.enter(at, len, 0, issuer).await?;
            self.blocks.borrow_mut().retain(|offset, _| !(at..at + len).contains(offset));
            Ok(())
        })
    }

    fn reservations(&self) -> Rc<Reservations> {
        self.reservations.borrow().clone()
    }

    fn keep<'a>(&'a self, reservations: Reservations, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async move {
            self.released.wait_until(|| !self.is_throttled.get()).await;
            self.confirm(issuer).await.map(|()| _ = self.reservations.replace(Rc::new(reservations)))
        })
    }

    fn confirm<'a>(&'a self, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async { self.failure.get().map_or(Ok(()), Err) })
    }
}
