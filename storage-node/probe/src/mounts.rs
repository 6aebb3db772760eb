//! The kernel's table of mounts.

use std::{ffi::OsString, fs, io, os::unix::ffi::OsStringExt, path::PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub device: u64,
    pub point: PathBuf,
    pub filesystem: String,
    pub source: PathBuf,
    pub is_read_only: bool,
}

impl Mount {
    /// Those of this process, the oldest first.
    pub fn all() -> io::Result<Vec<Self>> {
        Ok(fs::read("/proc/self/mountinfo")?.split(|byte| *byte == b'\n').filter_map(Self::parse).collect())
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let mut after_tags = fields.iter().skip(6).skip_while(|field| **field != b"-").skip(1);
        Some(Self {
            device: parse_device_number(str::from_utf8(fields.get(2)?).ok()?)?,
            point: unescape(fields.get(4)?),
            filesystem: String::from_utf8_lossy(after_tags.next()?).into(),
            source: unescape(after_tags.next()?),
            is_read_only: fields.get(5)?.starts_with(b"ro"),
        })
    }

    pub fn is_nfs(&self) -> bool {
        self.filesystem == "nfs4"
    }
}

/// As sysfs and mountinfo write it: `259:0`.
pub fn parse_device_number(text: &str) -> Option<u64> {
    let (major, minor) = text.trim().split_once(':')?;
    Some(libc::makedev(major.parse().ok()?, minor.parse().ok()?))
}

/// The kernel's tables write a space, a tab, a newline or a backslash as a backslash and three octal digits.
pub(crate) fn unescape(mut field: &[u8]) -> PathBuf {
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
    fn mountinfo_is_read_with_its_escapes_and_tags() {
        let line = br"36 35 259:1 / /a\040b\134 ro,noatime shared:1 master:2 - xfs /dev/nvme0n1 rw";
        let mount = Mount::parse(line).unwrap();
        assert_eq!((mount.point.to_str(), &*mount.filesystem, mount.is_read_only), (Some(r"/a b\"), "xfs", true));
        assert_eq!((Some(mount.device), Mount::parse(b"short line")), (parse_device_number("259:1\n"), None));
    }
}
