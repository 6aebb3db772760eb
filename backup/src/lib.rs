//! Backups in S3 or a folder. docs/backup.md describes the format.
//!
//! - A backup is a manifest that lists *layers*, newest first. A layer never changes once a manifest has its checksum.
//! - A manifest has the checksum of each layer's index, and an index that of each pack. Nothing is used unchecked.
//! - A layer is deleted only when no manifest names it, so deleting one backup never breaks another.
//! - Changes to one volume's manifests must not overlap. Reads need no such care.

pub mod courier;
mod layer;
mod manifest;
mod merge;
mod restore;
pub mod retention;
mod series;
mod store;
#[cfg(test)]
mod tests;

pub use layer::{Layer, LayerRef};
pub use manifest::{Formatted, Key, Listed, Manifest, Source};
pub use merge::Merge;
pub use restore::Delivery;
pub use store::{Store, StoreError};

type Result<T> = std::result::Result<T, StoreError>;

/// Of every object. A reader refuses a higher one.
const VERSION: u32 = 1;

/// CRC-64/NVME.
fn checksum(bytes: &[u8]) -> u64 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, bytes)
}
