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

use crate::Cause;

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
        let (major, minor) = str::from_utf8(text).ok()?.trim().split_once(':')?;
        Some(Self::Block { number: libc::makedev(major.parse().ok()?, minor.parse().ok()?) })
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
    if let Some(mount_point) = mount_point(device, &read("/proc/self/mountinfo")) {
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
fn mount_point(device: Identity, mountinfo: &[u8]) -> Option<PathBuf> {
    rows(mountinfo).find_map(|row| {
        let (number, mount_point) = (row.get(2)?, row.get(4)?);
        let source = unescape(row.iter().skip_while(|field| **field != b"-").nth(2)?);
        let matches = Identity::parse(number) == Some(device) || (source.starts_with("/dev") && device.is_at(&source));
        matches.then(|| unescape(mount_point))
    })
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

/// The kernel's tables write a space, a tab, a newline or a backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| first == b'\\');
        let escaped = digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        path.push(escaped.unwrap_or(first));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_is_found_by_device_number_and_unescaped() {
        let table = b"22 1 0:20 / /proc rw - proc proc rw\n\
                      short line\n\
                      40 1 259:13 / /mnt/my\\040disk\\134 rw shared:1 - ext4 /dev/gone rw\n";
        let find = |number: &str| mount_point(Identity::parse(number.as_bytes()).unwrap(), table);
        assert_eq!(find("259:13\n"), Some("/mnt/my disk\\".into()));
        assert_eq!(find("259:1"), None);
    }
}
