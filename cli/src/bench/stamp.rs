//! The contents of a block that bench writes.
//!
//! A block is a header that names it, then fixed noise that is masked with a hash of the header. So it does not
//! compress, every byte depends on which write it came from, and checking it needs nothing but the block.

use std::{array, sync::LazyLock};

pub(super) const BLOCK_BYTES: usize = varve_types::BLOCK_BYTES as usize;

/// Its last byte is the version of this layout.
const MAGIC: u64 = u64::from_le_bytes(*b"VRVBNCH1");
const HEADER_WORDS: usize = 5;

static NOISE: LazyLock<[u64; BLOCK_BYTES / 8 - HEADER_WORDS]> = LazyLock::new(|| array::from_fn(|at| mix(at as u64)));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stamp {
    /// The block's offset in the volume.
    pub(super) address: u64,
    pub(super) seed: u64,
    /// Random, so that a block left by an earlier run with the same seed does not pass for a new one.
    pub(super) run: u64,
    /// The number of the command within its run.
    pub(super) version: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Defect {
    #[error("it holds only zeros")]
    Blank,
    #[error("it holds data that bench did not write")]
    Foreign,
    #[error("it differs from what was written, at its byte {0}")]
    Damaged(usize),
    #[error("it holds the block written for offset {0}")]
    Misplaced(u64),
    #[error("it is stale: it holds a block of another run")]
    OtherRun,
    #[error("it is stale: it holds version {found}, not {expected}")]
    OtherVersion { found: u64, expected: u64 },
}

impl Stamp {
    pub(super) fn write(&self, block: &mut [u8]) {
        let (header, body) = block.as_chunks_mut().0.split_at_mut(HEADER_WORDS);
        header.copy_from_slice(&self.header().map(u64::to_le_bytes));
        let mask = self.header().into_iter().fold(0, |hash, word| mix(hash ^ word));
        for (word, noise) in body.iter_mut().zip(&*NOISE) {
            *word = (noise ^ mask).to_le_bytes();
        }
    }

    /// The stamp of a block that is whole and belongs at `address`.
    pub(super) fn read(block: &[u8], address: u64) -> Result<Self, Defect> {
        let words = block.as_chunks().0;
        let [magic, written_for, seed, run, version] = array::from_fn(|at| u64::from_le_bytes(words[at]));
        if magic != MAGIC {
            return Err(if block == [0; BLOCK_BYTES] { Defect::Blank } else { Defect::Foreign });
        }
        let stamp = Self { address: written_for, seed, run, version };
        let mut whole = [0; BLOCK_BYTES];
        stamp.write(&mut whole);
        if block != whole {
            return Err(Defect::Damaged(block.iter().zip(whole).take_while(|(ours, theirs)| *ours == theirs).count()));
        }
        if written_for == address { Ok(stamp) } else { Err(Defect::Misplaced(written_for)) }
    }

    /// Checks that `block` has exactly this stamp.
    pub(super) fn check(&self, block: &[u8]) -> Result<(), Defect> {
        match Self::read(block, self.address)? {
            found if found == *self => Ok(()),
            found if (found.seed, found.run) != (self.seed, self.run) => Err(Defect::OtherRun),
            found => Err(Defect::OtherVersion { found: found.version, expected: self.version }),
        }
    }

    fn header(&self) -> [u64; HEADER_WORDS] {
        [MAGIC, self.address, self.seed, self.run, self.version]
    }
}

/// The blocks of `data`, which was read at `offset`, with their addresses.
pub(super) fn blocks(offset: u64, data: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    (offset..).step_by(BLOCK_BYTES).zip(data.chunks(BLOCK_BYTES))
}

/// A step of SplitMix64. It is spelled out because stamps stay on volumes, so it must never change.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
