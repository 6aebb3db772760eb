//! Sparse disks that outlive their processes, and what can go wrong with them.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    io,
    ops::Range,
    rc::Rc,
    time::Duration,
};

use varve_io::{AlignedBuf, SECTOR_BYTES};

const SECTOR: u64 = SECTOR_BYTES as u64;
const ZEROS: [u8; SECTOR_BYTES] = [0; SECTOR_BYTES];

/// Starts as zeros. Clones are the same disk.
#[derive(Clone)]
pub struct SimDisk {
    medium: Rc<Medium>,
}

#[derive(Default)]
struct Medium {
    size_bytes: u64,
    /// By sector number. Sectors of zeros are left out.
    sectors: RefCell<BTreeMap<u64, Box<[u8]>>>,
    unreadable: RefCell<BTreeSet<u64>>,
    written_bytes: Cell<u64>,
    failing: Cell<bool>,
    delay: Cell<Duration>,
    /// While it hangs, the operations that would have completed.
    stuck: RefCell<Option<Vec<Operation>>>,
    next_write_lands_at: Cell<Option<u64>>,
}

type Operation = Box<dyn FnOnce(&SimDisk)>;

impl SimDisk {
    pub fn new(size_bytes: u64) -> Self {
        Self { medium: Rc::new(Medium { size_bytes, ..Medium::default() }) }
    }

    pub fn size_bytes(&self) -> u64 {
        self.medium.size_bytes
    }

    /// What is on stable storage now, at any alignment.
    pub fn peek(&self, offset: u64, len: usize) -> Vec<u8> {
        let mut data = vec![0; len];
        self.load(offset, &mut data);
        data
    }

    /// Changes stable storage behind every process's back, at any alignment.
    pub fn poke(&self, offset: u64, data: &[u8]) {
        let mut sectors = self.medium.sectors.borrow_mut();
        for (sector, in_sector, in_data) in self.pieces(offset, data.len()) {
            let piece = &data[in_data];
            if piece == ZEROS {
                sectors.remove(&sector);
            } else if piece.len() == SECTOR_BYTES {
                sectors.insert(sector, piece.into());
            } else {
                sectors.entry(sector).or_insert_with(|| ZEROS.into())[in_sector].copy_from_slice(piece);
            }
        }
    }

    /// The sum of all completed writes, overwrites included.
    pub fn written_bytes(&self) -> u64 {
        self.medium.written_bytes.get()
    }

    /// The offsets of the sectors that hold anything but zeros, which is where damage can matter.
    pub fn occupied_sectors(&self) -> Vec<u64> {
        self.medium.sectors.borrow().keys().map(|sector| sector * SECTOR).collect()
    }

    /// Silently flips one bit of the byte at `offset`.
    pub fn rot(&self, offset: u64) {
        self.poke(offset, &[self.peek(offset, 1)[0] ^ 1 << (offset % 7)]);
    }

    /// Every read that touches the sector at `offset` gives `EIO`, until the sector is written again.
    pub fn make_unreadable(&self, offset: u64) {
        self.assert_within(offset, 1);
        self.medium.unreadable.borrow_mut().insert(offset / SECTOR);
    }

    /// Their offsets.
    pub fn unreadable_sectors(&self) -> Vec<u64> {
        self.medium.unreadable.borrow().iter().map(|sector| sector * SECTOR).collect()
    }

    /// Replaces each unreadable sector with one of zeros.
    pub fn remap_unreadable_sectors(&self) {
        self.medium.unreadable.take().into_iter().for_each(|sector| self.poke(sector * SECTOR, &ZEROS));
    }

    /// The next write that completes reports success, and lands at `offset` or as near as it fits. `None` calls it off.
    pub fn misdirect_next_write(&self, offset: Option<u64>) {
        self.medium.next_write_lands_at.set(offset);
    }

    /// Makes it all zeros, and readable.
    pub fn wipe(&self) {
        self.medium.sectors.take();
        self.medium.unreadable.take();
    }

    /// While set, every operation that completes gives `EIO` and changes nothing.
    pub fn set_failing(&self, failing: bool) {
        self.medium.failing.set(failing);
    }

    /// While set, no operation completes. Afterwards they all do, but for the writes of processes that have crashed.
    pub fn set_hung(&self, hung: bool) {
        if hung {
            self.medium.stuck.borrow_mut().get_or_insert_default();
        } else {
            self.medium.stuck.take().into_iter().flatten().for_each(|operation| operation(self));
        }
    }

    /// From now on each operation is held up for a random time up to `delay`.
    pub fn set_delay(&self, delay: Duration) {
        self.medium.delay.set(delay);
    }

    pub(crate) fn delay(&self) -> Duration {
        self.medium.delay.get()
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.medium.failing.get()
    }

    /// Runs `operation` now, or once the disk no longer hangs.
    pub(crate) fn perform(&self, operation: impl FnOnce(&Self) + 'static) {
        if let Some(stuck) = &mut *self.medium.stuck.borrow_mut() {
            return stuck.push(Box::new(operation));
        }
        operation(self);
    }

    pub(crate) fn read(&self, offset: u64, len: usize) -> io::Result<AlignedBuf> {
        if self.is_failing() || self.medium.unreadable.borrow().range(sectors(offset, len)).next().is_some() {
            return Err(eio());
        }
        let mut buffer = AlignedBuf::recycled(len);
        self.load(offset, &mut buffer);
        Ok(buffer)
    }

    pub(crate) fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        if self.is_failing() {
            return Err(eio());
        }
        let astray = self.medium.next_write_lands_at.take();
        let offset = astray.map_or(offset, |at| at.min(self.size_bytes() - data.len() as u64) / SECTOR * SECTOR);
        self.poke(offset, data);
        self.medium.unreadable.borrow_mut().retain(|sector| !sectors(offset, data.len()).contains(sector));
        self.medium.written_bytes.update(|total| total + data.len() as u64);
        Ok(())
    }

    fn load(&self, offset: u64, data: &mut [u8]) {
        let sectors = self.medium.sectors.borrow();
        for (sector, in_sector, in_data) in self.pieces(offset, data.len()) {
            data[in_data].copy_from_slice(&sectors.get(&sector).map_or(&ZEROS[..], |stored| stored)[in_sector]);
        }
    }

    /// Splits a range by sector: its number, the part of it that is covered, and where that lies in the range.
    fn pieces(&self, offset: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
        self.assert_within(offset, len);
        let mut done = 0;
        std::iter::from_fn(move || {
            let at = offset + done as u64;
            let start = usize::try_from(at % SECTOR).expect("less than a sector");
            let step = (SECTOR_BYTES - start).min(len - done);
            done += step;
            (step > 0).then(|| (at / SECTOR, start..start + step, done - step..done))
        })
    }

    fn assert_within(&self, offset: u64, len: usize) {
        let size = self.size_bytes();
        assert!(offset.saturating_add(len as u64) <= size, "{len} bytes at {offset} pass the end of a disk of {size}");
    }

    pub(crate) fn assert_direct(&self, offset: u64, len: usize) {
        self.assert_within(offset, len);
        let aligned = offset.is_multiple_of(SECTOR) && len.is_multiple_of(SECTOR_BYTES);
        assert!(aligned, "{len} bytes at {offset} are not whole sectors");
    }
}

/// The numbers of the sectors in an aligned range.
fn sectors(offset: u64, len: usize) -> Range<u64> {
    offset / SECTOR..(offset + len as u64) / SECTOR
}

pub(crate) fn eio() -> io::Error {
    io::Error::from_raw_os_error(libc::EIO)
}
