//! The disk, with its health and the translation from a list of units to offsets.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
};

use bytes::Bytes;
use futures_util::future::join_all;
use varve_format::UNIT_BYTES;
use varve_io::{AlignedBuf, Disk, SECTOR_BYTES};

use crate::{DeviceError, space::Units};

/// Far beyond what a sound disk takes, also with a deep queue.
const STALLED_AFTER_TICKS: u32 = 5;

pub(crate) struct Media {
    disk: Rc<dyn Disk>,
    failure: OnceCell<String>,
    written_bytes: Cell<u64>,
    /// Operations under way. New ones join `phase`, which flips only once the other has drained.
    under_way: [Cell<u32>; 2],
    phase: Cell<usize>,
    overdue_ticks: Cell<u32>,
}

struct Operation<'a>(&'a Cell<u32>);

impl Drop for Operation<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

impl Media {
    pub(crate) fn new(disk: Rc<dyn Disk>) -> Self {
        let (failure, written_bytes, under_way, phase, overdue_ticks) = Default::default();
        Self { disk, failure, written_bytes, under_way, phase, overdue_ticks }
    }

    fn begin(&self) -> Operation<'_> {
        let count = &self.under_way[self.phase.get()];
        count.update(|count| count + 1);
        Operation(count)
    }

    /// Time is counted in ticks and not read from the clock, so that a frozen process does not blame its disk.
    pub(crate) fn tick(&self) {
        let older = 1 - self.phase.get();
        if self.under_way[older].get() == 0 {
            self.phase.set(older);
            self.overdue_ticks.set(0);
        } else {
            self.overdue_ticks.update(|ticks| ticks.saturating_add(1));
        }
    }

    /// Whether an operation has been under way for more than `ticks`.
    pub(crate) fn lags_by(&self, ticks: u32) -> bool {
        self.overdue_ticks.get() >= ticks && self.under_way[1 - self.phase.get()].get() > 0
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.lags_by(STALLED_AFTER_TICKS)
    }

    pub(crate) fn is_orphaned(&self) -> bool {
        self.disk.is_orphaned()
    }

    pub(crate) fn written_bytes(&self) -> u64 {
        self.written_bytes.get()
    }

    pub(crate) fn failure(&self) -> Option<&String> {
        self.failure.get()
    }

    pub(crate) fn check(&self) -> Result<(), DeviceError> {
        self.failure.get().map_or(Ok(()), |reason| Err(DeviceError::Failed(reason.clone())))
    }

    pub(crate) fn fail(&self, reason: String) -> DeviceError {
        DeviceError::Failed(self.failure.get_or_init(|| reason).clone())
    }

    pub(crate) async fn read(&self, offset: u64, len: usize) -> Result<Bytes, DeviceError> {
        let _operation = self.begin();
        match self.disk.read(offset, len).await {
            Ok(buffer) => Ok(buffer.freeze()),
            Err(error) => Err(DeviceError::Unreadable(format!("{len} bytes at {offset}: {error}"))),
        }
    }

    /// What a failed write left on the disk is unknown, and a retry could not tell, so it fails the device.
    pub(crate) async fn write(&self, offset: u64, data: Bytes) -> Result<(), DeviceError> {
        self.check()?;
        let (len, _operation) = (data.len(), self.begin());
        let written = self.disk.write_durable(offset, data).await;
        written.map_err(|error| self.fail(format!("writing {len} bytes at {offset}: {error}")))?;
        self.written_bytes.set(self.written_bytes.get() + len as u64);
        Ok(())
    }

    pub(crate) async fn read_units(&self, units: &Units, offset: u32, len: usize) -> Result<Bytes, DeviceError> {
        if let Some(start) = contiguous(units, offset, len) {
            return self.read(start, len).await;
        }
        let parts = join_all(extents(units, offset, len).into_iter().map(|(start, len)| self.read(start, len))).await;
        let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok(AlignedBuf::gather(parts.iter().map(|part| &part[..])).freeze())
    }

    /// Like [`Media::read_units`], but a bad sector costs only itself. Zeros stand in for those, whose offsets
    /// among the bytes it returns.
    pub(crate) async fn salvage(&self, units: &Units, offset: u32, len: usize) -> (Bytes, Vec<usize>) {
        if len == 0 {
            return Default::default();
        }
        if let Ok(bytes) = self.read_units(units, offset, len).await {
            return (bytes, Vec::new());
        }
        let (mut bytes, mut unreadable) = (AlignedBuf::zeroed(len), Vec::new());
        for ((nth, sector), at) in bytes.chunks_mut(SECTOR_BYTES).enumerate().zip((offset..).step_by(SECTOR_BYTES)) {
            match self.read_units(units, at, SECTOR_BYTES).await {
                Ok(read) => sector.copy_from_slice(&read),
                Err(_) => unreadable.push(nth * SECTOR_BYTES),
            }
        }
        (bytes.freeze(), unreadable)
    }

    pub(crate) async fn write_units(&self, units: &Units, offset: u32, mut data: Bytes) -> Result<(), DeviceError> {
        if let Some(start) = contiguous(units, offset, data.len()) {
            return self.write(start, data).await;
        }
        let writes = extents(units, offset, data.len()).into_iter();
        join_all(writes.map(|(start, len)| self.write(start, data.split_to(len)))).await.into_iter().collect()
    }
}

fn disk_offset(units: &Units, offset: usize) -> u64 {
    const UNIT: usize = UNIT_BYTES as usize;
    u64::from(units.get(offset / UNIT)) * UNIT as u64 + (offset % UNIT) as u64
}

/// The usual case, which needs no list.
fn contiguous(units: &Units, offset: u32, len: usize) -> Option<u64> {
    let within_a_unit = (offset % UNIT_BYTES) as usize + len <= UNIT_BYTES as usize;
    (within_a_unit || matches!(units, Units::Run { .. })).then(|| disk_offset(units, offset as usize))
}

fn extents(units: &Units, offset: u32, len: usize) -> Vec<(u64, usize)> {
    let mut extents: Vec<(u64, usize)> = Vec::new();
    let (mut at, end) = (offset as usize, offset as usize + len);
    while at < end {
        let (start, len) = (disk_offset(units, at), (at + 1).next_multiple_of(UNIT_BYTES as usize).min(end) - at);
        match extents.last_mut() {
            Some((last, last_len)) if *last + *last_len as u64 == start => *last_len += len,
            _ => extents.push((start, len)),
        }
        at += len;
    }
    extents
}
