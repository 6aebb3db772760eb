//! The changes since the last flush.

use std::collections::BTreeMap;

use bytes::Bytes;
use varve_format::{BlockNumber, BlockRange, MapEntry, Mapping, Sequence, StoredBlock};

#[derive(Clone)]
pub(crate) enum Found {
    /// Durable in the journal, and on its way to a segment.
    Buffered(Bytes),
    Stored(StoredBlock),
    Zero,
}

impl Found {
    fn stored(&self) -> Option<StoredBlock> {
        match self {
            Self::Stored(stored) => Some(*stored),
            Self::Buffered(_) | Self::Zero => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Memtable {
    /// Each is newer than any range of zeros around it.
    blocks: BTreeMap<BlockNumber, (Sequence, Found)>,
    /// From start to end. They neither overlap nor touch.
    zeros: BTreeMap<BlockNumber, BlockNumber>,
    /// How many blocks clients have changed, and so at most how many have died unnoticed.
    changes: u64,
}

impl Memtable {
    pub(crate) fn blocks(&self) -> u64 {
        self.blocks.len() as u64
    }

    pub(crate) fn changes(&self) -> u64 {
        self.changes
    }

    pub(crate) fn get(&self, block: BlockNumber) -> Option<Found> {
        self.blocks.get(&block).map(|(_, found)| found.clone()).or_else(|| self.is_zeroed(block).then_some(Found::Zero))
    }

    fn is_zeroed(&self, block: BlockNumber) -> bool {
        self.zeros.range(..=block).next_back().is_some_and(|(_, end)| block < *end)
    }

    pub(crate) fn write_buffered(&mut self, block: BlockNumber, sequence: Sequence, data: Bytes) {
        self.changes += 1;
        self.blocks.insert(block, (sequence, Found::Buffered(data)));
    }

    pub(crate) fn write_stored(&mut self, block: BlockNumber, sequence: Sequence, stored: StoredBlock) {
        self.changes += 1;
        self.blocks.insert(block, (sequence, Found::Stored(stored)));
    }

    pub(crate) fn note_stored(&mut self, block: BlockNumber, sequence: Sequence, stored: StoredBlock) {
        if let Some((_, found)) = self.blocks.get_mut(&block).filter(|(newest, _)| *newest == sequence) {
            *found = Found::Stored(stored);
        }
    }

    /// What the runs say the block holds has been copied.
    pub(crate) fn move_unless_changed(&mut self, block: BlockNumber, stored: StoredBlock) {
        if !self.is_zeroed(block) {
            self.blocks.entry(block).or_insert((Sequence(0), Found::Stored(stored)));
        }
    }

    pub(crate) fn zero(&mut self, BlockRange { mut start, mut end }: BlockRange) {
        self.changes = self.changes.saturating_add(end.0 - start.0).min(BlockNumber::END.0);
        self.blocks.extract_if(start..end, |_, _| true).for_each(drop);
        while let Some((&other_start, &other_end)) =
            self.zeros.range(..=end).next_back().filter(|(_, end)| **end >= start)
        {
            self.zeros.remove(&other_start);
            (start, end) = (start.min(other_start), end.max(other_end));
        }
        self.zeros.insert(start, end);
    }

    /// The blocks that are in no segment yet.
    pub(crate) fn buffered(&self) -> Vec<(BlockNumber, Sequence, Bytes)> {
        let buffered = self.blocks.iter().filter_map(|(block, (sequence, found))| match found {
            Found::Buffered(data) => Some((*block, *sequence, data.clone())),
            Found::Stored(_) | Found::Zero => None,
        });
        buffered.collect()
    }

    /// In order and without overlap. Every block must be stored by now.
    pub(crate) fn entries(&self) -> Vec<MapEntry> {
        let mut entries = Vec::with_capacity(self.blocks.len() + self.zeros.len());
        let data = |(block, (_, found)): (&BlockNumber, &(Sequence, Found))| MapEntry {
            start: *block,
            mapping: Mapping::Data(found.stored().expect("the stream is drained before a flush")),
        };
        let zeros = |start: BlockNumber, end: BlockNumber| {
            (start < end).then(|| MapEntry { start, mapping: Mapping::Zeros { blocks: end.0 - start.0 } })
        };
        let mut blocks = self.blocks.iter().map(data).peekable();
        for (&(mut start), &end) in &self.zeros {
            while let Some(block) = blocks.next_if(|block| block.start < end) {
                entries.extend(zeros(start, block.start));
                entries.push(block);
                start = start.max(block.end());
            }
            entries.extend(zeros(start, end));
        }
        entries.extend(blocks);
        entries
    }
}
