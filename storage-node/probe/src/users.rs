//! Who uses a device already, as far as /proc and /sys tell. What cannot be read there counts as no user.
//!
//! For a block device this mostly finds the name for what `O_EXCL` would refuse anyway. Loop devices and swap files
//! are known by path, so those set up in another mount namespace can go unseen.

use std::{
    ffi::OsString,
    fs::{self, Metadata},
    os::unix::{
        ffi::OsStringExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use crate::{
    Cause,
    mounts::{Mount, parse_device_number, unescape},
};

/// What stays the same under any name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Identity {
    Block { number: u64 },
    File { filesystem: u64, inode: u64 },
}

impl Identity {
    fn of(metadata: &Metadata) -> Self {
        if metadata.file_type().is_block_device() {
            Self::Block { number: metadata.rdev() }
        } else {
            Self::File { filesystem: metadata.dev(), inode: metadata.ino() }
        }
    }

    /// From "major:minor".
    fn parse(text: &[u8]) -> Option<Self> {
        Some(Self::Block { number: parse_device_number(str::from_utf8(text).ok()?)? })
    }

    fn is_at(self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|metadata| Self::of(&metadata) == self)
    }
}

pub(crate) fn is_same(a: &Metadata, b: &Metadata) -> bool {
    Identity::of(a) == Identity::of(b)
}

pub(crate) fn check_unused(metadata: &Metadata) -> Result<(), Cause> {
    let device = Identity::of(metadata);
    let Identity::Block { number } = device else { return check_unused_by_path(device) };
    let folder = PathBuf::from(format!("/sys/dev/block/{}:{}", libc::major(number), libc::minor(number)));
    check_block_unused(device, &folder)?;
    for (name, partition) in entries(&folder).filter(|(_, entry)| entry.join("partition").exists()) {
        if let Some(device) = Identity::parse(&read(partition.join("dev"))) {
            check_block_unused(device, &partition).map_err(|cause| Cause::Partition { name, cause: cause.into() })?;
        }
    }
    Ok(())
}

fn check_block_unused(device: Identity, folder: &Path) -> Result<(), Cause> {
    if let Some(mount_point) = mount_point(device) {
        return Err(Cause::Mounted(mount_point));
    }
    if let Some((name, holder)) = entries(&folder.join("holders")).next() {
        return Err(Cause::HeldBy(match String::from_utf8_lossy(&read(holder.join("dm/name"))).trim() {
            "" => name,
            mapping => format!("device mapper as {}", mapping.escape_debug()),
        }));
    }
    check_unused_by_path(device)
}

fn check_unused_by_path(device: Identity) -> Result<(), Cause> {
    if rows(&read("/proc/swaps")).skip(1).any(|row| row.first().is_some_and(|path| device.is_at(&unescape(path)))) {
        return Err(Cause::Swap);
    }
    for (name, folder) in entries(Path::new("/sys/block")) {
        let mut backing = read(folder.join("loop/backing_file"));
        if backing.pop() == Some(b'\n') && device.is_at(OsString::from_vec(backing).as_ref()) {
            return Err(Cause::BacksLoop(name));
        }
    }
    Ok(())
}

/// A filesystem that can span devices, such as btrfs, has a number of its own and names the device as its source.
fn mount_point(device: Identity) -> Option<PathBuf> {
    let is_of_it = |mount: &Mount| {
        Identity::Block { number: mount.device } == device
            || mount.source.starts_with("/dev") && device.is_at(&mount.source)
    };
    Mount::all().ok()?.into_iter().find(is_of_it).map(|mount| mount.point)
}

fn read(path: impl AsRef<Path>) -> Vec<u8> {
    fs::read(path).unwrap_or_default()
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

fn rows(table: &[u8]) -> impl Iterator<Item = Vec<&[u8]>> {
    table.split(|byte| *byte == b'\n').map(|line| line.split(|byte| b" \t".contains(byte)).collect())
}
