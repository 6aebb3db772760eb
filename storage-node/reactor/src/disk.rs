//! Direct I/O on the ring. An operation is queued when it is called for, not when it is first polled.
//!
//! A short transfer is continued. A failed one is never retried: after a failed flush, a retry can report success
//! for data that the device has lost.

use std::{fs::File, io, rc::Rc};

use bytes::{Buf, Bytes};
use io_uring::{opcode, types::FsyncFlags};
use varve_io::{AlignedBuf, Disk, LocalFuture, SECTOR_BYTES};

use crate::ring::{Handle, Op, Ring, transfer_len};

#[derive(Clone)]
pub(crate) struct RingDisk {
    ring: Rc<Ring>,
    file: Rc<Handle>,
    size_bytes: u64,
}

impl RingDisk {
    pub(crate) fn new(ring: Rc<Ring>, file: File, size_bytes: u64) -> Self {
        Self { ring, file: Handle::device(file), size_bytes }
    }

    /// The kernel would let a write extend a file, and on some filesystems take unaligned I/O through its cache.
    fn check_range(&self, offset: u64, len: u64) -> io::Result<()> {
        let aligned = (offset | len).is_multiple_of(SECTOR_BYTES as u64);
        if aligned && offset.checked_add(len).is_some_and(|end| end <= self.size_bytes) {
            return Ok(());
        }
        let cause = format!("{len} bytes at {offset} are not whole sectors of a device of {} bytes", self.size_bytes);
        Err(io::Error::new(io::ErrorKind::InvalidInput, cause))
    }

    fn start_read(&self, offset: u64, mut buffer: AlignedBuf, done: usize) -> Op<AlignedBuf> {
        let rest = &mut buffer[done..];
        let read = opcode::Read::new(self.file.fd(), rest.as_mut_ptr(), transfer_len(rest.len()));
        // SAFETY: the entry names `file`, and points into the heap storage that `buffer` alone owns.
        unsafe { self.ring.submit(&self.file, read.offset(offset + done as u64).build(), buffer) }
    }

    fn start_write(&self, offset: u64, data: Bytes) -> Op<Bytes> {
        let write = opcode::Write::new(self.file.fd(), data.as_ptr(), transfer_len(data.len()));
        // SAFETY: the entry names `file`, and the kernel only reads the bytes, which `data` keeps in place.
        unsafe { self.ring.submit(&self.file, write.offset(offset).rw_flags(libc::RWF_DSYNC).build(), data) }
    }
}

impl Disk for RingDisk {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn is_orphaned(&self) -> bool {
        nix::sys::stat::fstat(self.file.owned_fd()).is_ok_and(|status| status.st_nlink == 0)
    }

    fn read(&self, offset: u64, len: usize) -> LocalFuture<'static, io::Result<AlignedBuf>> {
        let disk = self.clone();
        let first =
            self.check_range(offset, len as u64).map(|()| self.start_read(offset, AlignedBuf::recycled(len), 0));
        Box::pin(async move {
            let (mut operation, mut done) = (first?, 0);
            loop {
                let (count, buffer) = operation.await;
                match count? {
                    count if done + count == len => return Ok(buffer),
                    0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the device has shrunk")),
                    count => done += count,
                }
                operation = disk.start_read(offset, buffer, done);
            }
        })
    }

    fn write_durable(&self, mut offset: u64, data: Bytes) -> LocalFuture<'static, io::Result<()>> {
        let disk = self.clone();
        let first = self.check_range(offset, data.len() as u64).map(|()| self.start_write(offset, data));
        Box::pin(async move {
            let mut operation = first?;
            loop {
                let (count, mut data) = operation.await;
                match count? {
                    count if count == data.len() => return Ok(()),
                    0 => return Err(io::ErrorKind::WriteZero.into()),
                    count => {
                        data.advance(count);
                        offset += count as u64;
                    }
                }
                operation = disk.start_write(offset, data);
            }
        })
    }

    fn punch_hole(&self, offset: u64, len: u64) -> LocalFuture<'static, io::Result<()>> {
        let (Self { ring, file, .. }, checked) = (self.clone(), self.check_range(offset, len));
        Box::pin(async move {
            checked?;
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            let punch = opcode::Fallocate::new(file.fd(), len).offset(offset).mode(mode).build();
            for entry in [punch, opcode::Fsync::new(file.fd()).flags(FsyncFlags::DATASYNC).build()] {
                // SAFETY: the entry names `file` and holds no pointer.
                unsafe { ring.submit(&file, entry, ()) }.await.0?;
            }
            Ok(())
        })
    }
}
