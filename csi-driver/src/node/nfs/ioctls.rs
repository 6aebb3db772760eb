//! Persistent reservations, and the loopback interface. All calls block.

#![expect(unsafe_code, reason = "ioctls have no safe wrapper")]

use std::{fs::File, io, net::UdpSocket, os::fd::AsRawFd, path::Path};

mod ioctl {
    use nix::{ioctl_write_ptr, ioctl_write_ptr_bad};

    // Each structure of linux/pr.h is its keys, and then two words of 32 bits.
    ioctl_write_ptr!(register, b'p', 200, super::Request<2>);
    ioctl_write_ptr!(reserve, b'p', 201, super::Request<1>);
    ioctl_write_ptr!(preempt, b'p', 203, super::Request<2>);
    ioctl_write_ptr!(clear, b'p', 205, super::Request<1>);
    ioctl_write_ptr_bad!(set_flags, libc::SIOCSIFFLAGS, libc::ifreq);
}

#[repr(C)]
#[expect(unreachable_pub, reason = "the functions that nix makes of it are public")]
pub struct Request<const KEYS: usize>([u64; KEYS], [u32; 2]);

/// nfsd's own, so that it finds the reservation that it would have taken.
const SERVER_KEY: u64 = 1 << 56;
/// nfsd gives clients the time of its start and a count, and so never this.
const LEAVING_KEY: u64 = 1;
const EXCLUSIVE_TO_REGISTRANTS: u32 = 4;
const IGNORE_KEY: u32 = 1;

/// NVMe's own status comes back as a positive result.
fn send<const KEYS: usize>(
    call: unsafe fn(i32, *const Request<KEYS>) -> nix::Result<i32>,
    device: &File,
    request: &Request<KEYS>,
) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the kernel only reads the structure, whose size is in the request's number.
    match unsafe { call(device.as_raw_fd(), request) }? {
        0 => Ok(()),
        status => Err(io::Error::other(format!("the target answers with status {status:#x}"))),
    }
}

/// Ends the reservation and every registration.
pub(super) fn release_all(path: &Path) -> io::Result<File> {
    let device = File::options().read(true).write(true).open(path)?;
    send(ioctl::register, &device, &Request([0, SERVER_KEY], [0; 2]))?;
    send(ioctl::clear, &device, &Request([SERVER_KEY], [0; 2])).map(|()| device)
}

/// From then on only this host has access, and clients that register afterwards.
pub(super) fn reserve_afresh(path: &Path) -> io::Result<()> {
    let device = release_all(path)?;
    send(ioctl::register, &device, &Request([0, SERVER_KEY], [0; 2]))?;
    send(ioctl::reserve, &device, &Request([SERVER_KEY], [EXCLUSIVE_TO_REGISTRANTS, 0]))
}

/// Linux unregisters a client by giving it the key 0, after which it cannot register again. Preempting itself ends that.
/// It fails if this host is not registered.
pub(super) fn withdraw(path: &Path) -> io::Result<()> {
    let device = File::options().read(true).write(true).open(path)?;
    send(ioctl::register, &device, &Request([LEAVING_KEY; 2], [IGNORE_KEY, 0]))?;
    send(ioctl::preempt, &device, &Request([LEAVING_KEY; 2], [EXCLUSIVE_TO_REGISTRANTS, 0]))
}

/// In the calling thread's network namespace.
pub(super) fn raise_loopback() -> io::Result<()> {
    let (socket, mut ifr_name) = (UdpSocket::bind("0.0.0.0:0")?, [0; libc::IFNAMSIZ]);
    ifr_name[..2].copy_from_slice(&b"lo".map(|byte| libc::c_char::from_ne_bytes([byte])));
    let ifru_flags = libc::c_short::try_from(libc::IFF_UP).expect("it is 1");
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags } };
    // SAFETY: the descriptor is open, and the kernel only reads the structure.
    Ok(unsafe { ioctl::set_flags(socket.as_raw_fd(), &raw const request) }.map(drop)?)
}
