//! Laying blocks out in a segment. Whole ones take a page each, and compressed ones follow end to end in packed pages.
//!
//! A block may straddle two packed pages, so its checksum cannot tell which of them is damaged. Each packed page
//! therefore ends with a checksum of its own, seeded with its place, and is read and mended like any other page.

use bytes::Bytes;
use varve_types::{BLOCK_BYTES, VolumeId};

use crate::{
    BlockAddress, BlockMeta, PAGE_BYTES, StoredBlock,
    codec::{open_page, seal_page},
};

/// What a packed page holds before its checksum.
pub const PACKED_BYTES: usize = PAGE_BYTES - 4;

/// The room that blocks take when they are laid out together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    whole_blocks: usize,
    packed_bytes: usize,
}

impl Footprint {
    pub fn of(blocks: impl IntoIterator<Item = BlockMeta>) -> Self {
        blocks.into_iter().fold(Self::default(), Self::with)
    }

    pub fn with(self, block: BlockMeta) -> Self {
        match block.is_packed() {
            true => Self { packed_bytes: self.packed_bytes + block.bytes(), ..self },
            false => Self { whole_blocks: self.whole_blocks + 1, ..self },
        }
    }

    pub fn pages(self) -> usize {
        self.whole_blocks + self.packed_bytes.div_ceil(PACKED_BYTES)
    }

    /// The pages without one that is only partly filled.
    pub fn full_pages(self) -> usize {
        self.whole_blocks + self.packed_bytes / PACKED_BYTES
    }

    /// How many of the first `blocks` fit in `pages`.
    pub fn count_within(blocks: impl IntoIterator<Item = BlockMeta>, pages: usize) -> usize {
        let mut sum = Self::default();
        blocks.into_iter().take_while(|block| (sum = sum.with(*block), sum).1.pages() <= pages).count()
    }
}

fn seed(owner: VolumeId, page: BlockAddress) -> Vec<u8> {
    let mut seed = [&b"packed"[..], &owner.to_bytes()].concat();
    page.put(&mut seed);
    seed
}

/// The pages that hold `blocks` from `start` on, and where each block is.
pub fn lay_out<'a>(
    owner: VolumeId,
    start: BlockAddress,
    blocks: impl Iterator<Item = (BlockMeta, &'a Bytes)> + Clone,
) -> (Vec<Bytes>, Vec<StoredBlock>) {
    let mut pages: Vec<Bytes> =
        blocks.clone().filter(|(meta, _)| !meta.is_packed()).map(|(_, data)| data.clone()).collect();
    let first_packed = start.skip(pages.len().try_into().expect("a segment has few pages"));
    let (mut next, mut packed) = ([start, first_packed], Vec::new());
    let place = |(meta, data): (BlockMeta, &Bytes)| {
        assert_eq!(meta.bytes(), data.len());
        let cursor = &mut next[usize::from(meta.is_packed())];
        let stored = StoredBlock { address: *cursor, meta };
        *cursor = stored.end();
        if meta.is_packed() {
            packed.extend_from_slice(data);
        }
        stored
    };
    let places = blocks.map(place).collect();
    let seal = |(body, nth): (&[u8], u32)| seal_page(body.to_vec(), &seed(owner, first_packed.skip(nth))).into();
    pages.extend(packed.chunks(PACKED_BYTES).zip(0..).map(seal));
    (pages, places)
}

pub fn is_packed_page(owner: VolumeId, address: BlockAddress, page: &[u8]) -> bool {
    open_page(page, &seed(owner, address)).is_ok()
}

/// Cuts a block out of `pages`, which begin with its first. `None` if a packed one fails its checksum.
pub fn cut_out(block: &StoredBlock, pages: &[Bytes]) -> Option<Bytes> {
    if !block.meta.is_packed() {
        return pages.first().cloned();
    }
    let (start, len) = ((block.address.offset % BLOCK_BYTES) as usize, block.meta.bytes());
    let stored = match (start + len).saturating_sub(PACKED_BYTES) {
        0 => pages.first()?.slice(start..start + len),
        rest => [&pages.first()?[start..PACKED_BYTES], &pages.get(1)?[..rest]].concat().into(),
    };
    (crc32fast::hash(&stored) == block.meta.crc).then_some(stored)
}
