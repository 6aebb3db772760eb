//! A block device, as sysfs shows it. All calls block.

use std::{
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    process::Command,
};

use varve_probe::parse_device_number;

pub(super) fn attribute(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap_or_default().trim().to_owned()
}

pub(super) fn children(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[derive(Clone, Debug)]
pub(super) struct Device {
    pub(super) dir: PathBuf,
    pub(super) path: PathBuf,
    pub(super) number: u64,
}

impl Device {
    /// `None` too while its node in /dev is missing, or is that of another device.
    pub(super) fn at(dir: PathBuf) -> Option<Self> {
        let (path, number) = (Path::new("/dev").join(dir.file_name()?), parse_device_number(&attribute(&dir, "dev"))?);
        let node = fs::metadata(&path).ok()?;
        (node.file_type().is_block_device() && node.rdev() == number).then_some(Self { dir, path, number })
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = PathBuf> + use<> {
        children(self.dir.join("holders"))
    }

    pub(super) fn is_above(&self, below: &Self) -> bool {
        below.holders().any(|holder| holder.file_name() == self.dir.file_name())
    }

    pub(super) fn size_bytes(&self) -> u64 {
        attribute(&self.dir, "size").parse::<u64>().unwrap_or(0).saturating_mul(512)
    }

    pub(super) fn set_read_only(&self, is_read_only: bool) -> io::Result<()> {
        if attribute(&self.dir, "ro") == u8::from(is_read_only).to_string() {
            return Ok(());
        }
        let output =
            Command::new("blockdev").arg(if is_read_only { "--setro" } else { "--setrw" }).arg(&self.path).output()?;
        output
            .status
            .success()
            .then_some(())
            .ok_or_else(|| io::Error::other(String::from_utf8_lossy(&output.stderr).trim()))
    }
}
