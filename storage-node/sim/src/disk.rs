//! Sparse disks that outlive their processes, and the writes in flight to them.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io,
    ops::Range,
    rc::Rc,
};

use bytes::Bytes;
use fastrand::Rng;
use varve_io::{AlignedBuf, Disk, LocalFuture, SECTOR_BYTES};

use crate::scheduler::{Owner, Promise, Scheduler};

/// The unit in which a power cut tears a write.
const TEAR_BYTES: usize = 512;
const ZEROS: [u8; SECTOR_BYTES] = [0; SECTOR_BYTES];

/// Starts as zeros. Clones are the same disk.
#[derive(Clone)]
pub struct SimDisk {
    medium: Rc<Medium>,
}

struct Medium {
    size_bytes: u64,
    /// By sector number. Sectors of zeros are left out.
    sectors: RefCell<BTreeMap<u64, Box<[u8]>>>,
    written_bytes: Cell<u64>,
    failing: Cell<bool>,
}

impl SimDisk {
    pub fn new(size_bytes: u64) -> Self {
        let medium =
            Medium { size_bytes, sectors: RefCell::default(), written_bytes: Cell::new(0), failing: Cell::new(false) };
        Self { medium: Rc::new(medium) }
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
            } else {
                sectors.entry(sector).or_insert_with(|| ZEROS.into())[in_sector].copy_from_slice(piece);
            }
        }
    }

    /// The sum of all completed writes, overwrites included.
    pub fn written_bytes(&self) -> u64 {
        self.medium.written_bytes.get()
    }

    /// While set, every operation that completes gives `EIO` and changes nothing.
    pub fn set_failing(&self, failing: bool) {
        self.medium.failing.set(failing);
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
            let start = usize::try_from(at % SECTOR_BYTES as u64).expect("less than a sector");
            let step = (SECTOR_BYTES - start).min(len - done);
            done += step;
            (step > 0).then(|| (at / SECTOR_BYTES as u64, start..start + step, done - step..done))
        })
    }

    fn assert_within(&self, offset: u64, len: usize) {
        let size = self.medium.size_bytes;
        assert!(offset.saturating_add(len as u64) <= size, "{len} bytes at {offset} pass the end of a disk of {size}");
    }

    fn assert_direct(&self, offset: u64, len: usize) {
        self.assert_within(offset, len);
        let aligned = offset.is_multiple_of(SECTOR_BYTES as u64) && len.is_multiple_of(SECTOR_BYTES);
        assert!(aligned, "{len} bytes at {offset} are not whole sectors");
    }
}

struct Write {
    disk: SimDisk,
    offset: u64,
    data: Bytes,
}

impl Write {
    fn complete(self) -> io::Result<()> {
        if self.disk.medium.failing.get() {
            return Err(eio());
        }
        self.disk.poke(self.offset, &self.data);
        self.disk.medium.written_bytes.update(|total| total + self.data.len() as u64);
        Ok(())
    }

    fn tear(self, rng: &mut Rng) {
        let pieces = self.data.len() / TEAR_BYTES;
        // The write reaches this many pieces, and skips or garbles so many in eight of them.
        let (reached, skipped, garbled) = match rng.u8(..6) {
            _ if self.disk.medium.failing.get() => return,
            0 => return,
            1 | 2 => (pieces, 0, 0),
            3 => (rng.usize(..=pieces), 0, 0),
            4 => (pieces, rng.u8(1..8), 0),
            _ => (pieces, rng.u8(..4), rng.u8(1..4)),
        };
        for (index, piece) in self.data.chunks(TEAR_BYTES).take(reached).enumerate() {
            let at = self.offset + (index * TEAR_BYTES) as u64;
            let roll = rng.u8(..8);
            if roll < garbled {
                let mut garbage = [0; TEAR_BYTES];
                rng.fill(&mut garbage);
                self.disk.poke(at, &garbage);
            } else if roll >= garbled + skipped {
                self.disk.poke(at, piece);
            }
        }
    }
}

/// All the disk I/O of one process.
pub(crate) struct DiskController {
    scheduler: Rc<Scheduler>,
    owner: Rc<Owner>,
    next_write: Cell<u64>,
    in_flight: RefCell<BTreeMap<u64, Write>>,
}

impl DiskController {
    pub(crate) fn new(scheduler: Rc<Scheduler>, owner: Rc<Owner>) -> Self {
        Self { scheduler, owner, next_write: Cell::new(0), in_flight: RefCell::default() }
    }

    pub(crate) fn open(self: &Rc<Self>, disk: &SimDisk) -> Rc<dyn Disk> {
        Rc::new(OpenDisk { controller: self.clone(), disk: disk.clone() })
    }

    pub(crate) fn tear_writes(&self) {
        let mut writes: Vec<_> = self.in_flight.take().into_values().collect();
        let mut rng = self.scheduler.rng();
        rng.shuffle(&mut writes);
        for write in writes {
            write.tear(&mut rng);
        }
    }

    /// Runs `operation` after a latency, whether or not anyone still waits for it.
    fn submit<T: 'static>(&self, operation: impl FnOnce() -> T + 'static) -> LocalFuture<'static, T> {
        let promise = Promise::new();
        let outcome = promise.clone().wait();
        self.scheduler.at(self.scheduler.arrival(), move || promise.keep(operation()));
        Box::pin(outcome)
    }
}

struct OpenDisk {
    controller: Rc<DiskController>,
    disk: SimDisk,
}

impl Disk for OpenDisk {
    fn size_bytes(&self) -> u64 {
        self.disk.medium.size_bytes
    }

    fn read(&self, offset: u64, len: usize) -> LocalFuture<'static, io::Result<AlignedBuf>> {
        self.disk.assert_direct(offset, len);
        let (disk, owner) = (self.disk.clone(), self.controller.owner.clone());
        self.controller.submit(move || {
            if owner.has_crashed() || disk.medium.failing.get() {
                return Err(eio());
            }
            let mut buffer = AlignedBuf::recycled(len);
            disk.load(offset, &mut buffer);
            Ok(buffer)
        })
    }

    fn write_durable(&self, offset: u64, data: Bytes) -> LocalFuture<'static, io::Result<()>> {
        self.disk.assert_direct(offset, data.len());
        let aligned = data.is_empty() || data.as_ptr().addr().is_multiple_of(SECTOR_BYTES);
        assert!(aligned, "the buffer of a write is not sector-aligned");
        let controller = self.controller.clone();
        let id = controller.next_write.replace(controller.next_write.get() + 1);
        if !controller.owner.has_crashed() {
            controller.in_flight.borrow_mut().insert(id, Write { disk: self.disk.clone(), offset, data });
        }
        self.controller.submit(move || controller.in_flight.borrow_mut().remove(&id).ok_or_else(eio)?.complete())
    }
}

fn eio() -> io::Error {
    io::Error::from_raw_os_error(libc::EIO)
}
