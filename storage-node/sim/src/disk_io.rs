//! A process's operations on disks, and what a power cut does to the writes in flight.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io,
    rc::{Rc, Weak},
};

use bytes::Bytes;
use fastrand::Rng;
use varve_io::{AlignedBuf, Disk, LocalFuture, SECTOR_BYTES};

use crate::{
    disk::{SimDisk, eio},
    scheduler::{Owner, Promise, Scheduler},
};

/// The unit in which a power cut tears a write.
const TEAR_BYTES: usize = 512;

struct Write {
    disk: SimDisk,
    offset: u64,
    data: Bytes,
}

impl Write {
    fn tear(self, rng: &mut Rng) {
        let pieces = self.data.len() / TEAR_BYTES;
        // The write reaches this many pieces, and skips or garbles so many in eight of them.
        let (reached, skipped, garbled) = match rng.u8(..6) {
            _ if self.disk.is_failing() => return,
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
}

struct OpenDisk {
    controller: Rc<DiskController>,
    disk: SimDisk,
}

impl OpenDisk {
    /// Runs `operation` after a latency, whether or not anyone still waits for it.
    fn submit<T: 'static>(&self, operation: impl FnOnce(&SimDisk) -> T + 'static) -> LocalFuture<'static, T> {
        let (promise, disk, scheduler) = (Promise::new(), self.disk.clone(), &self.controller.scheduler);
        let outcome = promise.clone().wait();
        scheduler.at(scheduler.arrival(disk.delay()), move || disk.perform(move |disk| promise.keep(operation(disk))));
        Box::pin(outcome)
    }
}

impl Disk for OpenDisk {
    fn size_bytes(&self) -> u64 {
        self.disk.size_bytes()
    }

    fn read(&self, offset: u64, len: usize) -> LocalFuture<'static, io::Result<AlignedBuf>> {
        self.disk.assert_direct(offset, len);
        let owner = self.controller.owner.clone();
        self.submit(move |disk| if owner.has_crashed() { Err(eio()) } else { disk.read(offset, len) })
    }

    fn write_durable(&self, offset: u64, data: Bytes) -> LocalFuture<'static, io::Result<()>> {
        self.disk.assert_direct(offset, data.len());
        let aligned = data.is_empty() || data.as_ptr().addr().is_multiple_of(SECTOR_BYTES);
        assert!(aligned, "the buffer of a write is not sector-aligned");
        let controller = &self.controller;
        controller.scheduler.trace(offset ^ (data.len() as u64) << 40);
        let id = controller.next_write.replace(controller.next_write.get() + 1);
        if !controller.owner.has_crashed() {
            controller.in_flight.borrow_mut().insert(id, Write { disk: self.disk.clone(), offset, data });
        }
        // Weak, or a disk that hangs for good and the write that is stuck in it would keep each other alive.
        let controller = Rc::downgrade(controller);
        self.submit(move |disk| {
            let write = Weak::upgrade(&controller).and_then(|live| live.in_flight.borrow_mut().remove(&id));
            write.ok_or_else(eio).and_then(|write| disk.write(write.offset, &write.data))
        })
    }
}
