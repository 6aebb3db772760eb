//! Free units that hold a copy of something for as long as nothing else needs them.
//!
//! - While a copy is written, its units are taken like any others. So no write lands in space that was given away.
//! - After that they count as free, and whoever takes one of them ends the loan. The table never hears of it.

use std::{cell::Cell, rc::Rc};

use bytes::Bytes;
use varve_format::UNIT_BYTES;
use varve_types::DeviceId;

use crate::{
    DeviceError, DeviceStore,
    space::{Holder, Units},
};

impl DeviceStore {
    pub fn lendable_bytes(&self) -> u64 {
        self.check().map_or(0, |()| u64::from(self.allocator.space.borrow().lendable_units()) * u64::from(UNIT_BYTES))
    }

    /// `None` if the device cannot spare that much in one piece.
    pub fn draft_loan(self: &Rc<Self>, bytes: u32) -> Option<LoanDraft> {
        self.check().ok()?;
        let units = self.allocator.space.borrow_mut().allocate_loan(bytes.div_ceil(UNIT_BYTES))?;
        Some(LoanDraft { store: self.clone(), units, bytes: 0, is_writing: false })
    }
}

/// Dropping it gives its room back, unless a write may still be under way.
pub struct LoanDraft {
    store: Rc<DeviceStore>,
    units: Vec<u32>,
    bytes: u32,
    is_writing: bool,
}

impl LoanDraft {
    /// `data` is aligned for a disk, and fits.
    pub async fn append(&mut self, data: Bytes) -> Result<(), DeviceError> {
        let end = self.bytes as usize + data.len();
        assert!(!self.is_writing && end <= self.units.len() * UNIT_BYTES as usize);
        self.is_writing = true;
        let written = self.store.allocator.media.write_units(&Units::new(&self.units), self.bytes, data).await;
        self.is_writing = false;
        written.map(|()| self.bytes = end.try_into().expect("it fits"))
    }

    pub fn finish(mut self) -> Loan {
        assert!(!self.is_writing);
        let units = std::mem::take(&mut self.units);
        let holds = self.store.allocator.space.borrow_mut().lend(&units);
        Loan { store: self.store.clone(), first_unit: units[0], bytes: self.bytes, holds }
    }
}

impl Drop for LoanDraft {
    fn drop(&mut self) {
        if !self.is_writing {
            self.store.allocator.space.borrow_mut().release(&self.units, Holder::Shard);
        }
    }
}

pub struct Loan {
    store: Rc<DeviceStore>,
    first_unit: u32,
    bytes: u32,
    holds: Rc<Cell<bool>>,
}

impl Loan {
    pub fn device(&self) -> DeviceId {
        self.store.label().device
    }

    pub fn bytes(&self) -> u32 {
        self.bytes
    }

    /// Whether nothing has taken its units yet, and its device has not failed.
    pub fn holds(&self) -> bool {
        self.holds.get() && self.store.allocator.media.failure().is_none()
    }

    /// Whole sectors. They are [`DeviceError::Absent`] past its end, or once it has ended.
    pub async fn read(&self, offset: u32, len: u32) -> Result<Bytes, DeviceError> {
        self.store.check()?;
        if !self.holds() || offset.saturating_add(len) > self.bytes {
            return Err(DeviceError::Absent);
        }
        self.store.note_service();
        let start = u64::from(self.first_unit) * u64::from(UNIT_BYTES) + u64::from(offset);
        let read = self.store.allocator.media.read(start, len as usize).await;
        // Had it ended meanwhile, these could be another volume's bytes.
        if self.holds() { read } else { Err(DeviceError::Absent) }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.holds.get() {
            self.store.allocator.space.borrow_mut().recall(self.first_unit);
        }
    }
}
