//! Reading a device's label, which can be done while a node has the device.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use varve_format::{Label, PAGE_BYTES, SUPERBLOCK_OFFSETS, Superblock, SuperblockError};
use varve_probe::{Cause, OpenDevice};

#[derive(Debug, thiserror::Error)]
pub(crate) enum LabelError {
    /// It may well have one.
    #[error("it cannot be read: {0}")]
    Unreadable(io::Error),
    /// What is behind the second copy may still be recovered, so this is no reason to erase it.
    #[error("another program has written over its label")]
    Overwritten,
    #[error(transparent)]
    Superblock(#[from] SuperblockError),
}

impl LabelError {
    pub(crate) fn is_absent(&self) -> bool {
        matches!(self, Self::Superblock(SuperblockError::Absent))
    }
}

pub(crate) fn read(path: &Path) -> Result<Label, LabelError> {
    let file = File::open(path).map_err(LabelError::Unreadable)?;
    let mut failure = None;
    let [first, second] = SUPERBLOCK_OFFSETS.map(|offset| {
        let mut page = vec![0; PAGE_BYTES];
        match file.read_exact_at(&mut page, offset) {
            Ok(()) => return page,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(error) => failure = Some(error),
        }
        Vec::new()
    });
    match (Superblock::choose([&first, &second]), failure) {
        (Err(_), Some(error)) => Err(LabelError::Unreadable(error)),
        // mkfs and fdisk may spare the second copy. As a node does, go by what they have written.
        (Ok(_), None) if Superblock::decode(&first).is_err() && has_another_use(path) => Err(LabelError::Overwritten),
        (outcome, _) => Ok(outcome?.label),
    }
}

fn has_another_use(path: &Path) -> bool {
    match OpenDevice::open_to_read(path).and_then(|device| device.contents()) {
        Ok(contents) => contents.is_recognised(),
        Err(error) => {
            matches!(error.cause, Cause::Mounted(_) | Cause::Swap | Cause::HeldBy(_) | Cause::Partition { .. })
        }
    }
}
