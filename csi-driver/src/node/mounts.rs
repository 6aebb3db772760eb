//! The mount table, and bind mounts. All calls block.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use nix::{
    mount::{MsFlags, mount, umount},
    sys::statvfs::{FsFlags, statvfs},
};

use super::device::parse_device_number;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mount {
    pub(super) device: u64,
    pub(super) point: PathBuf,
    pub(super) filesystem: String,
    pub(super) source: String,
    pub(super) is_read_only: bool,
}

impl Mount {
    pub(super) fn is_nfs(&self) -> bool {
        self.filesystem == "nfs4"
    }
}

/// mountinfo writes a space, a tab, a newline and a backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let digits = rest.get(..3).filter(|_| *first == b'\\').and_then(|digits| str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(bytes).into()
}

fn parse(line: &[u8]) -> Option<Mount> {
    let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
    let mut after_tags = fields.iter().skip(6).skip_while(|field| **field != b"-").skip(1);
    Some(Mount {
        device: parse_device_number(str::from_utf8(fields.get(2)?).ok()?)?,
        point: unescape(fields.get(4)?),
        filesystem: String::from_utf8_lossy(after_tags.next()?).into(),
        source: String::from_utf8_lossy(after_tags.next()?).into(),
        is_read_only: fields.get(5)?.starts_with(b"ro"),
    })
}

pub(super) fn all() -> io::Result<Vec<Mount>> {
    Ok(fs::read("/proc/self/mountinfo")?.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

/// The topmost mount there. The path itself is not looked at, since a filesystem that has shut down fails that.
pub(super) fn at(point: &Path) -> io::Result<Option<Mount>> {
    let real = point.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(point.file_name()?)));
    Ok(all()?.into_iter().rfind(|mount| Some(&mount.point) == real.as_ref()))
}

pub(super) fn bind(source: &Path, target: &Path) -> io::Result<()> {
    Ok(mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

/// For a bind mount. It keeps the restrictions that the mount has.
pub(super) fn make_read_only(target: &Path) -> io::Result<()> {
    let present = statvfs(target)?.flags();
    let kept = [
        (FsFlags::ST_NOSUID, MsFlags::MS_NOSUID),
        (FsFlags::ST_NODEV, MsFlags::MS_NODEV),
        (FsFlags::ST_NOEXEC, MsFlags::MS_NOEXEC),
    ];
    let kept: MsFlags = kept.into_iter().filter(|(had, _)| present.contains(*had)).map(|(_, flag)| flag).collect();
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY | kept;
    Ok(mount(None::<&str>, target, None::<&str>, flags, None::<&str>)?)
}

pub(super) fn unmount(point: &Path) -> io::Result<()> {
    while at(point)?.is_some() {
        umount(point)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mountinfo_is_read_with_its_escapes_and_tags() {
        let mount = parse(br"36 35 259:1 / /a\040b\134 ro,noatime shared:1 master:2 - xfs /dev/nvme0n1 rw").unwrap();
        assert_eq!((mount.point.to_str(), &*mount.filesystem, mount.is_read_only), (Some(r"/a b\"), "xfs", true));
        assert_eq!((Some(mount.device), parse(b"")), (parse_device_number("259:1"), None));
    }
}
