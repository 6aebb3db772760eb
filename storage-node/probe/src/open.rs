//! Taking a device for this process alone.
//!
//! The kernel's `O_EXCL` keeps a block device from everyone else who claims it: mounts, swap, device mapper, md and
//! other nodes. A file has only `flock`, which keeps out other nodes.

use std::{
    fs::{self, File, Metadata, TryLockError},
    io,
    os::unix::fs::{FileTypeExt, OpenOptionsExt},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::statfs::{TMPFS_MAGIC, fstatfs},
};
use varve_io::SECTOR_BYTES;

use crate::{Cause, block, users};

/// The ring of a killed node keeps the device until the kernel has ended its I/O.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const LOCK_RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    BlockDevice,
    RegularFile,
}

impl Kind {
    fn of(metadata: &Metadata) -> Result<Self, Cause> {
        match metadata.file_type() {
            kind if kind.is_block_device() => Ok(Self::BlockDevice),
            kind if kind.is_file() => Ok(Self::RegularFile),
            kind if kind.is_dir() => Err(Cause::WrongKind("a directory")),
            kind if kind.is_char_device() => Err(Cause::WrongKind("a character device")),
            kind if kind.is_fifo() => Err(Cause::WrongKind("a pipe")),
            _ => Err(Cause::WrongKind("a socket")),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Reading,
    Writing,
}

/// Gives the file, its kind and its size in bytes.
pub(crate) fn exclusively(path: &Path, purpose: Purpose) -> Result<(File, Kind, u64), Cause> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match attempt(path, purpose == Purpose::Writing) {
            Err(Cause::Busy | Cause::Locked) if Instant::now() < deadline => thread::sleep(LOCK_RETRY),
            outcome => return outcome,
        }
    }
}

fn attempt(path: &Path, writes: bool) -> Result<(File, Kind, u64), Cause> {
    // Looked at first, because merely opening a pipe or a character device can have effects.
    let metadata = fs::metadata(path).map_err(explain)?;
    let kind = Kind::of(&metadata)?;
    // Root could write to such a file all the same, but someone meant to protect it.
    if writes && kind == Kind::RegularFile && metadata.permissions().readonly() {
        return Err(Cause::ReadOnly);
    }
    users::check_unused(&metadata)?;
    let flags = libc::O_DIRECT | libc::O_CLOEXEC | if kind == Kind::BlockDevice { libc::O_EXCL } else { 0 };
    let file = File::options().read(true).write(writes).custom_flags(flags).open(path).map_err(explain)?;
    let opened = file.metadata().map_err(Cause::cannot_be("examined"))?;
    if !users::is_same(&opened, &metadata) {
        return Err(Cause::cannot_be("opened")(io::Error::other("it was replaced meanwhile")));
    }
    let size_bytes = match kind {
        Kind::BlockDevice => check_block_device(&file, writes)?,
        Kind::RegularFile => lock(&file).map(|()| opened.len())?,
    };
    // tmpfs never waits for a device, yet does not tell io_uring so, which then hands each operation to a thread.
    if kind == Kind::RegularFile && fstatfs(&file).is_ok_and(|mounted| mounted.filesystem_type() == TMPFS_MAGIC) {
        let _ = fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT | OFlag::O_NONBLOCK));
    }
    Ok((file, kind, size_bytes))
}

fn check_block_device(file: &File, writes: bool) -> Result<u64, Cause> {
    let geometry = block::geometry(file).map_err(Cause::cannot_be("examined"))?;
    if writes && geometry.read_only {
        return Err(Cause::ReadOnly);
    }
    match usize::try_from(geometry.logical_sector_bytes) {
        // A loop device can report a last, partial sector that no read reaches.
        Ok(sector @ 1..=SECTOR_BYTES) => Ok(geometry.size_bytes - geometry.size_bytes % sector as u64),
        _ => Err(Cause::SectorTooLarge(geometry.logical_sector_bytes)),
    }
}

fn lock(file: &File) -> Result<(), Cause> {
    match file.try_lock() {
        Ok(()) => Ok(()),
        Err(TryLockError::WouldBlock) => Err(Cause::Locked),
        Err(TryLockError::Error(error)) => Err(Cause::cannot_be("locked")(error)),
    }
}

fn explain(error: io::Error) -> Cause {
    match error.raw_os_error() {
        Some(libc::ENOENT) => Cause::Missing,
        Some(libc::EROFS) => Cause::ReadOnly,
        Some(libc::EBUSY) => Cause::Busy,
        Some(libc::EINVAL) => Cause::NoDirectIo,
        _ => Cause::cannot_be("opened")(error),
    }
}
