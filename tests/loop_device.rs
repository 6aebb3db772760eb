//! A loop device on a new file.

use std::{fs::File, io::Read, path::Path, process::Command};

use crate::{harness::succeeds, tool};

pub(crate) struct Loop {
    pub(crate) path: String,
}

impl Loop {
    pub(crate) fn new(image: &Path, size_bytes: u64, sector_bytes: u32) -> Self {
        File::create(image).unwrap().set_len(size_bytes).unwrap();
        let flags = ["--find", "--show", "--sector-size", &sector_bytes.to_string(), image.to_str().unwrap()];
        Self { path: tool("losetup", &flags).trim().into() }
    }

    /// Its first bytes, and not the page cache's copy of them.
    pub(crate) fn start(&self, len_bytes: u64) -> Vec<u8> {
        tool("blockdev", &["--flushbufs", &self.path]);
        let mut bytes = Vec::new();
        File::open(&self.path).unwrap().take(len_bytes).read_to_end(&mut bytes).unwrap();
        bytes
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        succeeds(Command::new("umount").arg(&self.path));
        succeeds(Command::new("losetup").args(["--detach", &self.path]));
    }
}
