//! The ioctls of block devices.

#![expect(unsafe_code, reason = "ioctls have no safe wrapper")]

use std::{fs::File, os::fd::AsRawFd};

mod ioctl {
    use nix::{ioctl_none, ioctl_read_bad, ioctl_write_ptr_bad, request_code_none, request_code_read};

    ioctl_read_bad!(blkroget, request_code_none!(0x12, 94), libc::c_int);
    ioctl_none!(blkrrpart, 0x12, 95);
    ioctl_read_bad!(blksszget, request_code_none!(0x12, 104), libc::c_int);
    ioctl_write_ptr_bad!(blkdiscard, request_code_none!(0x12, 119), [u64; 2]);
    ioctl_read_bad!(blkgetsize64, request_code_read!(0x12, 114, size_of::<usize>()), u64);
}

pub(crate) struct Geometry {
    pub(crate) size_bytes: u64,
    pub(crate) logical_sector_bytes: i32,
    pub(crate) read_only: bool,
}

pub(crate) fn geometry(device: &File) -> nix::Result<Geometry> {
    let (mut size_bytes, mut logical_sector_bytes, mut read_only) = (0, 0, 0);
    // SAFETY: the descriptor is open, and each request writes one integer of the type that its pointer has.
    unsafe {
        ioctl::blkgetsize64(device.as_raw_fd(), &raw mut size_bytes)?;
        ioctl::blksszget(device.as_raw_fd(), &raw mut logical_sector_bytes)?;
        ioctl::blkroget(device.as_raw_fd(), &raw mut read_only)?;
    }
    Ok(Geometry { size_bytes, logical_sector_bytes, read_only: read_only != 0 })
}

pub(crate) fn reread_partitions(device: &File) -> nix::Result<()> {
    // SAFETY: the descriptor is open, and the request takes no argument.
    unsafe { ioctl::blkrrpart(device.as_raw_fd()) }.map(drop)
}

/// Tells a block device that the range is unused. It blocks, and fails as `Unsupported` where that frees nothing.
pub fn discard(device: &File, offset: u64, len: u64) -> std::io::Result<()> {
    // SAFETY: the descriptor is open, and the request only reads the two integers.
    Ok(unsafe { ioctl::blkdiscard(device.as_raw_fd(), &[offset, len]) }.map(drop)?)
}
