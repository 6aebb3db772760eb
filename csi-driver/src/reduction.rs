//! The two sizes of a volume with dm-vdo on top. Kubernetes is told only the inner one.
//!
//! The outer one has room for all of that even if nothing shrinks, so dm-vdo never runs out of space. Volumes are thin,
//! and the room costs nothing until it is written. These figures size stored volumes: the inner size may never fall.

use tonic::Status;
use varve_proto::v1::VolumeOptions;
use varve_types::BLOCK_BYTES;

use crate::capability::Access;

/// dm-vdo's smallest index, its journal and one small slab.
const FIXED_BYTES: u64 = 3 << 30;
/// One part of so many is for its maps and for space that does not fill a slab.
const PARTS: u64 = 16;

/// dm-vdo's own limit.
const MAX_SLABS: u64 = 8192;
/// A volume starts with at most so many, and so can grow at least 64-fold.
pub(crate) const MOST_FIRST_SLABS: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduction {
    None,
    Vdo { compresses: bool, deduplicates: bool },
}

impl Reduction {
    pub(crate) fn of(options: Option<VolumeOptions>) -> Self {
        match options.map(|it| (it.client_compression(), it.client_deduplication())).unwrap_or_default() {
            (false, false) => Self::None,
            (compresses, deduplicates) => Self::Vdo { compresses, deduplicates },
        }
    }

    pub(crate) fn outer(self, inner_bytes: u64) -> u64 {
        let blocks = inner_bytes.div_ceil(BLOCK_BYTES.into());
        match self {
            Self::None => inner_bytes,
            Self::Vdo { .. } => (blocks * PARTS).div_ceil(PARTS - 1) * u64::from(BLOCK_BYTES) + FIXED_BYTES,
        }
    }

    pub(crate) fn inner(self, outer_bytes: u64) -> u64 {
        if self == Self::None { outer_bytes } else { vdo_inner(outer_bytes) }
    }

    /// The most that a volume which was made with this inner size can grow to.
    pub(crate) fn most(self, first_inner_bytes: u64) -> Option<u64> {
        (self != Self::None)
            .then(|| self.inner((MAX_SLABS * u64::from(BLOCK_BYTES)) << slab_bits(self.outer(first_inner_bytes))))
    }

    pub(crate) fn admit(self, access: &Access) -> Result<(), Status> {
        match self != Self::None && (access.is_shared() || access.is_exported) {
            true => Err(Status::invalid_argument("accessModes: client compression and deduplication serve one worker")),
            false => Ok(()),
        }
    }
}

/// Of the number of blocks in a slab.
pub(crate) fn slab_bits(outer_bytes: u64) -> u32 {
    (outer_bytes / u64::from(BLOCK_BYTES) / MOST_FIRST_SLABS).next_power_of_two().ilog2().clamp(15, 23)
}

pub(crate) fn vdo_inner(outer_bytes: u64) -> u64 {
    outer_bytes.saturating_sub(FIXED_BYTES) / u64::from(BLOCK_BYTES) * (PARTS - 1) / PARTS * u64::from(BLOCK_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_gets_back_the_size_that_it_asked_for() {
        let vdo = Reduction::Vdo { compresses: true, deduplicates: false };
        for bytes in (256..300).chain([1 << 18, 1 << 38]).map(|blocks| blocks * 4096) {
            assert_eq!(vdo.inner(vdo.outer(bytes)), bytes);
        }
        assert_eq!(vdo.outer(15 << 30), 19 << 30);
    }
}
