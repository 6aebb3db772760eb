//! Opens a device exclusively and says what it holds. Every call blocks.
//!
//! Only [`OpenDevice::wipe`] and [`OpenDevice::reserve_space`] write, so a refused device is left untouched.

mod block;
mod device;
mod error;
mod mounts;
mod open;
mod signatures;
#[cfg(test)]
mod tests;
mod users;

pub use block::discard;
pub use device::OpenDevice;
pub use error::{Cause, ProbeError};
pub use mounts::{Mount, parse_device_number};
pub use signatures::Contents;
