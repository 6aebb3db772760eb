//! NVMe over TCP: the target, and a host for benchmarks and tests.
//!
//! Both are written against the traits of `varve-io`, and know nothing of what lies behind a block device.

pub mod host;
mod target;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

pub use target::{CAPSULE_BYTES, Export, ExportId, Greeting, HostAccess, Limits, Target};
pub use wire::{DISCOVERY_NQN, log::Notice, pdu::Violation, status::Status};

/// What the target calls itself in Identify.
pub const MODEL: &str = "Varve";
