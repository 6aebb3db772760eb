//! Copying blocks into a new segment, and making their layers lead there. Cleaning and flattening both end in this.
//!
//! No flush happens meanwhile. So whatever changes a block of the top layer after it was chosen is still in the
//! memtable when the copy is durable, and the move is then dropped. Replay gets the same result by applying moves
//! before all other changes. A frozen layer's blocks never change, so its moves simply become its newest run.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use varve_device::Priority;
use varve_format::{
    BlockAddress, BlockNumber, Content, Footprint, LayerId, MapEntry, Mapping, References, SegmentKey, SegmentUse,
    Sequence, StoredBlock, SummaryRecord, lay_out,
};
use varve_segment::Reader;

use crate::{
    StorageError,
    head::Head,
    map::{BuiltRun, Located, RunBuilder},
    segments::{MAX_SEGMENT_BLOCKS, Summary},
};

const CONCURRENT_READS: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct Move {
    pub(super) layer: LayerId,
    pub(super) block: BlockNumber,
    /// In one of the layer's eras.
    pub(super) sequence: Sequence,
    pub(super) from: Located,
}

impl Move {
    pub(super) fn address(&self) -> BlockAddress {
        self.from.stored.address
    }
}

/// Moves that go into one segment.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    blocks: usize,
    footprint: Footprint,
}

impl Load {
    pub(super) fn of<'a>(moves: impl IntoIterator<Item = &'a Move>) -> Self {
        moves.into_iter().fold(Self::default(), Self::with)
    }

    pub(super) fn with(self, next: &Move) -> Self {
        Self { blocks: self.blocks + 1, footprint: self.footprint.with(next.from.stored.meta) }
    }

    /// With the summary.
    pub(super) fn pages(self) -> usize {
        self.footprint.pages() + Summary::pages_for(self.blocks)
    }

    /// `pages` is [`Head::whole_segment_pages`].
    pub(super) fn fits(self, pages: usize) -> bool {
        self.blocks <= MAX_SEGMENT_BLOCKS && self.pages() <= pages
    }
}

impl Head {
    /// Cuts `moves` into what one call to [`Head::store_moves`] each takes.
    pub(super) fn loads<'a>(&self, moves: &'a [Move]) -> Vec<&'a [Move]> {
        let (pages, mut load) = (self.whole_segment_pages(), Load::of(moves.first()));
        let go_together = |_: &Move, next: &Move| {
            let fits = load.with(next).fits(pages);
            load = if fits { load.with(next) } else { Load::of([next]) };
            fits
        };
        moves.chunk_by(go_together).collect()
    }

    /// `moves` are in order within each segment. An error comes with the segment that caused it.
    pub(super) async fn read_moves(&self, moves: &[Move]) -> Result<Vec<(Move, Bytes)>, (SegmentKey, StorageError)> {
        // Live blocks within one step are read together with the dead ones between them.
        let step = self.step_bytes();
        let window = |it: &Move| (it.from.owner, it.address().segment, it.address().offset / step);
        let reads = stream::iter(moves.chunk_by(|a, b| window(a) == window(b))).map(|moves| self.read_window(moves));
        reads.buffered(CONCURRENT_READS).try_concat().await
    }

    async fn read_window(&self, moves: &[Move]) -> Result<Vec<(Move, Bytes)>, (SegmentKey, StorageError)> {
        let places: Vec<_> = moves.iter().map(|it| it.from.stored).collect();
        let stored = self.resources.segments.read_together(Reader::Chore, moves[0].from.owner, &places).await;
        // A copy, so that the dead blocks between them are not held too.
        let mut live = Bytes::from(stored.map_err(|error| (moves[0].address().segment, error.into()))?.concat());
        Ok(moves.iter().map(|it| (*it, live.split_to(it.from.stored.meta.bytes()))).collect())
    }

    pub(super) async fn store_moves(
        &self,
        mut blocks: Vec<(Move, Bytes)>,
        priority: Priority,
    ) -> Result<(), StorageError> {
        // Neighbours in the volume become neighbours in the segment again.
        blocks.sort_by_key(|(it, _)| (it.layer, it.block));
        let (top, mut records) = (self.map.borrow().tree.layers().top().id, Vec::new());
        let mut after_blocks = BlockAddress::default();
        let build = |segment| {
            let start = BlockAddress { segment, offset: 0 };
            let (mut pages, places) =
                lay_out(self.id, start, blocks.iter().map(|(it, data)| (it.from.stored.meta, data)));
            let record = |((old, _), stored): (&(Move, Bytes), StoredBlock)| SummaryRecord {
                block: old.block,
                sequence: old.sequence,
                is_move: old.layer == top,
                stored,
            };
            records = blocks.iter().zip(places).map(record).collect();
            after_blocks = start.skip(pages.len().try_into().expect("a segment has few pages"));
            pages.extend(Summary::new(&records).pages(segment));
            pages
        };
        let pages = Load::of(blocks.iter().map(|(it, _)| it)).pages();
        let written = self.write_segment_with(priority, Content::Blocks, pages, build).await?;

        let mut frozen = BTreeMap::<LayerId, Vec<_>>::new();
        for ((old, _), new) in blocks.into_iter().zip(&records).filter(|(_, new)| !new.is_move) {
            frozen.entry(old.layer).or_default().push((new.block, new.stored));
        }
        let mut runs = Vec::new();
        for (layer, entries) in frozen {
            let (mut builder, mut references) = (RunBuilder::new(self, false)?, References::default());
            for (start, stored) in entries {
                references.count(stored.meta);
                builder.push(MapEntry { start, mapping: Mapping::Data(stored) }).await?;
            }
            runs.extend(builder.finish().await?.map(|run| (layer, run, references)));
        }

        let references = self.add_runs(runs);
        let usage = SegmentUse::Blocks { references, summary: Summary::new(&records).at(after_blocks) };
        if records.iter().any(|record| record.is_move) {
            let entry = written.entry(usage);
            written.claim.file_pinned(entry, &records);
        } else if references.blocks > 0 {
            written.file(usage);
        }
        for record in records.into_iter().filter(|record| record.is_move) {
            self.map.borrow_mut().active.move_unless_changed(record.block, record.stored);
        }
        self.account_for_memtables();
        Ok(())
    }

    /// Leaves out layers that have become garbage. Returns the references that the others got.
    fn add_runs(&self, mut runs: Vec<(LayerId, BuiltRun, References)>) -> References {
        let tree = &mut self.map.borrow_mut().tree;
        runs.retain(|(id, ..)| tree.layers().find(*id).is_some_and(|layer| !tree.is_garbage(layer)));
        if runs.is_empty() {
            return References::default();
        }
        tree.change(|layers| {
            let add = |(id, built, references): (LayerId, BuiltRun, _)| {
                let run = built.file(0, &[]);
                layers.find_mut(id).expect("it was just found").runs.insert(0, run);
                references
            };
            runs.into_iter().map(add).fold(References::default(), References::plus)
        })
    }
}
