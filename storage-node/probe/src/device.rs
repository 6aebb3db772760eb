//! A device that this process holds.

use std::{
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, FcntlArg, OFlag, fallocate, fcntl},
    sys::statvfs::fstatvfs,
};
use varve_io::{AlignedBuf, SECTOR_BYTES};

use crate::{
    Cause, Contents, ProbeError, block,
    open::{self, Kind, Purpose},
    signatures::{Sample, inspected_ranges},
};

/// Open for direct I/O, and held exclusively until its file closes.
#[derive(Debug)]
pub struct OpenDevice {
    path: PathBuf,
    file: File,
    kind: Kind,
    size_bytes: u64,
}

impl OpenDevice {
    /// Takes a block device or a regular file that nothing else uses. It waits up to two seconds for a holder to go.
    pub fn open(path: &Path) -> Result<Self, ProbeError> {
        Self::open_for(path, Purpose::Writing)
    }

    /// Likewise, and it may be read-only.
    pub fn open_to_read(path: &Path) -> Result<Self, ProbeError> {
        Self::open_for(path, Purpose::Reading)
    }

    fn open_for(path: &Path, purpose: Purpose) -> Result<Self, ProbeError> {
        let (file, kind, size_bytes) = open::exclusively(path, purpose).map_err(|cause| cause.of(path))?;
        let device = Self { path: path.to_owned(), file, kind, size_bytes };
        // A filesystem may accept O_DIRECT, and then want larger sectors.
        match device.read_sectors(0, usize::from(size_bytes > 0)) {
            Ok(_) => Ok(device),
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Err(Cause::NoDirectIo.of(path)),
            Err(error) => Err(Cause::cannot_be("read")(error).of(path)),
        }
    }

    /// All that can be read, which need not be a multiple of 4096.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// At any alignment.
    pub fn read_at(&self, offset: u64, len: usize) -> Result<Vec<u8>, ProbeError> {
        let size_bytes = self.size_bytes;
        if offset.checked_add(len as u64).is_none_or(|end| end > size_bytes) {
            return Err(Cause::OutOfRange { offset, len, size_bytes }.of(&self.path));
        }
        let start = offset - offset % SECTOR_BYTES as u64;
        let lead = length(&(start..offset));
        let sectors = self.read_sectors(start, lead + len).map_err(|error| self.failed("read", error))?;
        Ok(sectors[lead..lead + len].to_vec())
    }

    pub fn contents(&self) -> Result<Contents, ProbeError> {
        let read = |range: Range<u64>| Ok((range.start, self.read_at(range.start, length(&range))?));
        let pieces = inspected_ranges(self.size_bytes).map(read).collect::<Result<_, _>>()?;
        Ok(Sample { size_bytes: self.size_bytes, pieces }.contents())
    }

    /// Durably zeroes all that [`OpenDevice::contents`] looks at. The rest of the old data stays readable.
    pub fn wipe(&self) -> Result<(), ProbeError> {
        let zeroed = inspected_ranges(self.size_bytes).try_for_each(|range| self.zero(&range));
        zeroed.and_then(|()| self.file.sync_all()).map_err(|error| self.failed("wiped", error))?;
        if self.kind == Kind::BlockDevice {
            // Removes the nodes of old partitions. It fails on a device that cannot have any, and those that stay
            // cannot be mounted while the whole is held.
            let _ = block::reread_partitions(&self.file);
        }
        Ok(())
    }

    /// Allocates the holes of a regular file, where its filesystem can, so that no later write finds it full.
    pub fn reserve_space(&self) -> Result<(), ProbeError> {
        match self.kind {
            Kind::BlockDevice => Ok(()),
            Kind::RegularFile => self.allocate_holes().map_err(|cause| cause.of(&self.path)),
        }
    }

    pub fn into_file(self) -> File {
        self.file
    }

    fn failed(&self, action: &'static str, error: io::Error) -> ProbeError {
        Cause::Io { action, error }.of(&self.path)
    }

    /// Whole sectors from `start`, of which the first `len` bytes are valid. The last may pass the device's end.
    fn read_sectors(&self, start: u64, len: usize) -> io::Result<AlignedBuf> {
        let mut buffer = AlignedBuf::recycled(len.next_multiple_of(SECTOR_BYTES));
        let mut done = 0;
        while done < len {
            match self.file.read_at(&mut buffer[done..], start + done as u64) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it has shrunk")),
                Ok(count) => done += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(buffer)
    }

    fn zero(&self, range: &Range<u64>) -> io::Result<()> {
        let zeros = AlignedBuf::zeroed(length(range));
        let (sectors, tail) = zeros.split_at(zeros.len() - zeros.len() % SECTOR_BYTES);
        self.file.write_all_at(sectors, range.start)?;
        if tail.is_empty() {
            return Ok(());
        }
        // Direct I/O cannot write part of a sector, and a whole one would make a file longer.
        let flags = OFlag::from_bits_retain(fcntl(&self.file, FcntlArg::F_GETFL)?);
        fcntl(&self.file, FcntlArg::F_SETFL(flags - OFlag::O_DIRECT))?;
        let written = self.file.write_all_at(tail, range.start + sectors.len() as u64);
        fcntl(&self.file, FcntlArg::F_SETFL(flags))?;
        written
    }

    fn allocate_holes(&self) -> Result<(), Cause> {
        let allocated_bytes = self.file.metadata().map_err(Cause::cannot_be("examined"))?.blocks() * 512;
        let needed_bytes = self.size_bytes.saturating_sub(allocated_bytes);
        // The first byte shows whether the filesystem can allocate ahead at all.
        if needed_bytes == 0 || self.allocate(1) == Err(Errno::EOPNOTSUPP) {
            return Ok(());
        }
        // A failed allocation keeps what it got, and would leave the filesystem full. One without a limit shows 0.
        let filesystem = fstatvfs(&self.file).map_err(Cause::cannot_be("examined"))?;
        let free_bytes = filesystem.blocks_available().saturating_mul(filesystem.fragment_size());
        if needed_bytes > free_bytes && filesystem.blocks() > 0 {
            return Err(Cause::NoSpace { needed_bytes, free_bytes });
        }
        self.allocate(self.size_bytes).map_err(Cause::cannot_be("given its space"))
    }

    fn allocate(&self, len: u64) -> nix::Result<()> {
        loop {
            match fallocate(&self.file, FallocateFlags::empty(), 0, len.cast_signed()) {
                Err(Errno::EINTR) => {}
                outcome => return outcome,
            }
        }
    }
}

fn length(range: &Range<u64>) -> usize {
    usize::try_from(range.end - range.start).expect("about a MiB at most")
}
