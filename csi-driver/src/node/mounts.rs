//! Finding, binding and removing mounts. All calls block.

use std::{io, path::Path};

use nix::{
    mount::{MsFlags, mount, umount},
    sys::statvfs::{FsFlags, statvfs},
};
pub(super) use varve_probe::Mount;

/// The topmost mount there. The path itself is not looked at, since a filesystem that has shut down fails that.
pub(super) fn at(point: &Path) -> io::Result<Option<Mount>> {
    let real = point.parent().and_then(|parent| Some(parent.canonicalize().ok()?.join(point.file_name()?)));
    Ok(Mount::all()?.into_iter().rfind(|mount| Some(&mount.point) == real.as_ref()))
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
