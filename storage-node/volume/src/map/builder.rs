//! Writing a run from entries in order, one segment at a time.
//!
//! A run has its segments to itself, so they all die with it and the cleaner never has to move a map page.

use bytes::Bytes;
use varve_format::{
    BlockAddress, BlockMeta, BlockNumber, Content, IndexEntry, LeafBuilder, MAX_INDEX_ENTRIES, MapEntry, MapPage,
    Mapping, PageRef, Run, RunId, SegmentUse,
};
use varve_journal::Stop;

use crate::{StorageError, head::Head, segments::Written};

/// More than the levels of the largest run, each of which may add two index pages to a segment.
const SPARE_PAGES: usize = 16;

/// The unfinished index page of each level, lowest first.
#[derive(Clone, Default)]
struct Spine {
    levels: Vec<Vec<IndexEntry>>,
}

/// The pages of one segment, which are given their addresses as they are added.
struct Pages {
    next: BlockAddress,
    pages: Vec<Bytes>,
}

impl Spine {
    fn add(&mut self, level: usize, start: BlockNumber, page: Bytes, out: &mut Pages) {
        let entry = IndexEntry { start, page: PageRef { address: out.next, meta: BlockMeta::of(&page) } };
        out.next = out.next.skip(1);
        out.pages.push(page);
        self.levels.resize(self.levels.len().max(level + 1), Vec::new());
        self.levels[level].push(entry);
        if self.levels[level].len() == MAX_INDEX_ENTRIES {
            self.close(level, out);
        }
    }

    fn close(&mut self, level: usize, out: &mut Pages) {
        let entries = std::mem::take(&mut self.levels[level]);
        if let Some(first) = entries.first() {
            self.add(level + 1, first.start, MapPage::encode_index(&entries).into(), out);
        }
    }

    /// Closes level after level, until one page is left at the top.
    fn close_all(&mut self, out: &mut Pages) {
        let mut level = 0;
        while level + 1 < self.levels.len() || self.levels[level].len() > 1 {
            self.close(level, out);
            level += 1;
        }
    }
}

/// Written, and not yet part of the map. If it is dropped, its segments are deleted.
pub(crate) struct BuiltRun {
    run: Run,
    segments: Vec<Written>,
    /// The blocks that its entries cover.
    covers: u64,
}

impl BuiltRun {
    /// `hides` is an upper bound from the history of the entries, and `older` are the runs below this one.
    pub(crate) fn file(self, hides: u64, older: &[Run]) -> Run {
        self.segments.into_iter().for_each(|segment| segment.file(SegmentUse::Map(self.run.id)));
        let older_blocks = older.iter().map(|run| run.data_entries).sum();
        Run { hides_blocks: hides.min(self.covers).min(older_blocks), ..self.run }
    }
}

pub(crate) struct RunBuilder<'a> {
    head: &'a Head,
    id: RunId,
    /// With nothing below the run, zeros are the same as absence.
    is_base: bool,
    /// Held back, since the next entry may extend it.
    zeros: Option<MapEntry>,
    leaf: Option<LeafBuilder>,
    leaves: Vec<(BlockNumber, Bytes)>,
    leaves_per_segment: usize,
    spine: Spine,
    segments: Vec<Written>,
    data_entries: u64,
    zero_entries: u64,
    covers: u64,
}

impl<'a> RunBuilder<'a> {
    pub(crate) fn new(head: &'a Head, is_base: bool) -> Result<Self, StorageError> {
        let pages = head.whole_segment_pages();
        Ok(Self {
            head,
            id: RunId(head.ledger.take_number().ok_or(Stop::Closed)?),
            is_base,
            zeros: None,
            leaf: None,
            leaves: Vec::new(),
            leaves_per_segment: pages.saturating_sub(Self::index_pages(pages)).max(1),
            spine: Spine::default(),
            segments: Vec::new(),
            data_entries: 0,
            zero_entries: 0,
            covers: 0,
        })
    }

    fn index_pages(leaves: usize) -> usize {
        leaves / (MAX_INDEX_ENTRIES - 1) + SPARE_PAGES
    }

    pub(crate) async fn push(&mut self, entry: MapEntry) -> Result<(), StorageError> {
        let leaves_before = self.leaves.len();
        match (entry.mapping, &mut self.zeros) {
            (Mapping::Zeros { .. }, _) if self.is_base => {}
            (Mapping::Zeros { .. }, Some(held)) if held.end() == entry.start => {
                held.mapping = Mapping::Zeros { blocks: entry.end().0 - held.start.0 };
            }
            (Mapping::Zeros { .. }, held) => held.replace(entry).into_iter().for_each(|zeros| self.encode(zeros)),
            (Mapping::Data(_), held) => held.take().into_iter().chain([entry]).for_each(|entry| self.encode(entry)),
        }
        if self.leaves.len() >= self.leaves_per_segment {
            Box::pin(self.write_leaves(false)).await?;
        } else if self.leaves.len() > leaves_before && self.leaves.len().is_multiple_of(2) {
            // Encoding never waits by itself, and clients share this thread.
            self.head.runtime().give_way().await;
        }
        Ok(())
    }

    fn encode(&mut self, entry: MapEntry) {
        match entry.mapping {
            Mapping::Data(_) => self.data_entries += 1,
            Mapping::Zeros { .. } => self.zero_entries += 1,
        }
        self.covers += entry.end().0 - entry.start.0;
        match &mut self.leaf {
            Some(leaf) if !leaf.is_full() => leaf.push(entry),
            _ => {
                self.end_leaf();
                self.leaf = Some(LeafBuilder::new(entry));
            }
        }
    }

    fn end_leaf(&mut self) {
        self.leaves.extend(self.leaf.take().map(|leaf| (leaf.start(), leaf.finish().into())));
    }

    async fn write_leaves(&mut self, last: bool) -> Result<(), StorageError> {
        let leaves: Vec<_> = self.leaves.drain(..self.leaves.len().min(self.leaves_per_segment)).collect();
        let mut spine = Spine::default();
        let build = |segment| {
            let mut out = Pages { next: BlockAddress { segment, offset: 0 }, pages: Vec::new() };
            spine = self.spine.clone();
            leaves.iter().for_each(|(start, leaf)| spine.add(0, *start, leaf.clone(), &mut out));
            if last {
                spine.close_all(&mut out);
            }
            out.pages
        };
        let written =
            self.head.write_segment(Content::Map, leaves.len() + Self::index_pages(leaves.len()), build).await?;
        self.segments.push(written);
        self.spine = spine;
        Ok(())
    }

    /// `None` if the run has no entries.
    pub(crate) async fn finish(mut self) -> Result<Option<BuiltRun>, StorageError> {
        self.zeros.take().into_iter().for_each(|zeros| self.encode(zeros));
        self.end_leaf();
        while !self.leaves.is_empty() {
            self.write_leaves(self.leaves.len() <= self.leaves_per_segment).await?;
        }
        let Self { id, data_entries, zero_entries, covers, segments, spine, .. } = self;
        Ok(spine.levels.last().map(|top| {
            let height = u8::try_from(spine.levels.len() - 1).expect("each level is 127 times smaller");
            let run = Run { id, root: top[0].page, height, data_entries, zero_entries, hides_blocks: 0 };
            BuiltRun { run, segments, covers }
        }))
    }
}
