//! Why a device cannot be used, in one line.

use std::{
    io,
    path::{Path, PathBuf},
};

#[derive(Debug, thiserror::Error)]
#[error("device {} {cause}", one_line(path))]
pub struct ProbeError {
    pub path: PathBuf,
    pub cause: Cause,
}

/// Each reads on from the name of the device.
#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("does not exist")]
    Missing,
    #[error("is {0}, not a block device or a regular file")]
    WrongKind(&'static str),
    #[error("is read-only")]
    ReadOnly,
    #[error("is mounted at {}", one_line(.0))]
    Mounted(PathBuf),
    #[error("is in use as swap")]
    Swap,
    #[error("backs the loop device {0}")]
    BacksLoop(String),
    #[error("is held by {0}")]
    HeldBy(String),
    #[error("has a partition, {name}, that {cause}")]
    Partition { name: String, cause: Box<Cause> },
    #[error("is held by another process, or mounted in another mount namespace")]
    Busy,
    #[error("is locked by another process")]
    Locked,
    #[error("is on a filesystem that does not support O_DIRECT in 4096-byte sectors")]
    NoDirectIo,
    #[error("has logical sectors of {0} bytes, and at most 4096 are supported")]
    SectorTooLarge(i32),
    #[error("has {size_bytes} bytes, too few to read {len} at offset {offset}")]
    OutOfRange { offset: u64, len: usize, size_bytes: u64 },
    #[error("needs {needed_bytes} more bytes of its filesystem, which has {free_bytes} free")]
    NoSpace { needed_bytes: u64, free_bytes: u64 },
    #[error("cannot be {action}: {error}")]
    Io { action: &'static str, error: io::Error },
}

impl Cause {
    /// For `map_err`. `action` is a past participle.
    pub(crate) fn cannot_be<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| Self::Io { action, error: error.into() }
    }

    pub(crate) fn of(self, path: &Path) -> ProbeError {
        ProbeError { path: path.to_owned(), cause: self }
    }
}

fn one_line(path: &Path) -> String {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    path.to_string_lossy().chars().map(escape).collect()
}
