//! A map page as the cache holds it.
//!
//! Most leaves are not in the processor's cache, and a search among their entries would miss it at every step. So each has
//! a small bitmap of where they start. Mostly that alone shows a block to be absent, or leads straight to its entry.

use varve_format::{BlockNumber, IndexEntry, MapEntry, MapPage, Mapping};

const WORDS: usize = 64;
const BITS: usize = WORDS * u32::BITS as usize;

#[expect(clippy::large_enum_variant, reason = "nearly all are leaves, and a box would be one more miss")]
pub(crate) enum Page {
    Leaf(LeafPage),
    Index(Vec<IndexEntry>),
}

impl From<MapPage> for Page {
    fn from(page: MapPage) -> Self {
        match page {
            MapPage::Leaf(entries) => Self::Leaf(LeafPage::new(entries)),
            MapPage::Index(children) => Self::Index(children),
        }
    }
}

impl Page {
    pub(super) fn memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Leaf(leaf) => leaf.entries.capacity() * size_of::<MapEntry>(),
                Self::Index(children) => children.capacity() * size_of::<IndexEntry>(),
            }
    }
}

#[derive(Clone, Copy, Default)]
struct Word {
    /// A bit is set if an entry starts among its blocks.
    bits: u32,
    /// How many entries start in earlier words.
    before: u32,
}

#[repr(C)]
pub(crate) struct LeafPage {
    first: BlockNumber,
    /// A bit stands for two to this power of blocks.
    shift: u32,
    /// Whether an entry covers blocks beyond its start.
    has_ranges: bool,
    pub(super) entries: Vec<MapEntry>,
    words: [Word; WORDS],
}

impl LeafPage {
    fn new(entries: Vec<MapEntry>) -> Self {
        let [first, last] = [entries.first(), entries.last()].map(|entry| entry.map_or(BlockNumber(0), |it| it.start));
        let shift = ((last.0 - first.0) / BITS as u64 + 1).next_power_of_two().ilog2();
        let has_ranges = entries.iter().any(|entry| entry.end() > entry.start + 1);
        let mut leaf = Self { first, shift, has_ranges, entries, words: [Word::default(); WORDS] };
        for index in 0..leaf.entries.len() {
            let (word, bit) = leaf.place(leaf.entries[index].start);
            leaf.words[word].bits |= bit;
            leaf.words[word].before += 1;
        }
        leaf.words.iter_mut().fold(0, |sum, word| sum + std::mem::replace(&mut word.before, sum));
        leaf
    }

    /// The word and the bit. The first and the last bit also stand for all blocks beyond them.
    fn place(&self, block: BlockNumber) -> (usize, u32) {
        let bit = usize::try_from(block.0.saturating_sub(self.first.0) >> self.shift)
            .map_or(BITS - 1, |bit| bit.min(BITS - 1));
        (bit / 32, 1 << (bit % 32))
    }

    pub(super) fn mapping(&self, block: BlockNumber) -> Option<Mapping> {
        let (index, bit) = self.place(block);
        let Word { bits, before } = self.words[index];
        if bits & bit == 0 && !self.has_ranges {
            return None;
        }
        // At least so many start before the block, and exactly so many unless some share a bit.
        let from = (before + (bits & (bit - 1)).count_ones()) as usize;
        if let Some(entry) = self.entries.get(from).filter(|entry| entry.start == block) {
            return Some(entry.mapping);
        }
        let to = self.words.get(index + 1).map_or(self.entries.len(), |next| next.before as usize);
        let through = from + self.entries[from..to].partition_point(|entry| entry.start <= block);
        self.entries[..through].last().filter(|entry| block < entry.end()).map(|entry| entry.mapping)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bitmap_leads_to_what_a_plain_search_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in (0..60).chain([800; 40]) {
            let (mut end, longest) = (BlockNumber(1), random.choice([1, 1, 50]).unwrap());
            let widest = random.choice([0, 1, 3, 26]).unwrap();
            let next = |_| {
                let gap_bits = random.choice([0, 0, widest]).unwrap();
                let start = end + random.u64(..1 << gap_bits);
                let entry = MapEntry { start, mapping: Mapping::Zeros { blocks: random.u64(1..=longest) } };
                end = entry.end();
                entry
            };
            let leaf = LeafPage::new((0..count).map(next).collect());
            let near = leaf.entries.iter().flat_map(|it| [it.start.0 - 1, it.start.0, it.end().0 - 1, it.end().0]);
            for block in near.map(BlockNumber).chain([BlockNumber(0), BlockNumber::END]) {
                let plain = leaf.entries.iter().find(|entry| (entry.start..entry.end()).contains(&block));
                assert_eq!(leaf.mapping(block), plain.map(|entry| entry.mapping), "{block:?} among {count}");
            }
        }
    }
}
