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
    BlockAddress, BlockMeta, BlockNumber, Content, LayerId, MapEntry, Mapping, PAGE_BYTES, SUMMARY_RECORDS_PER_PAGE,
    SegmentKey, SegmentUse, Sequence, StoredBlock, SummaryRecord,
};
use varve_types::BLOCK_BYTES;

use crate::{
    StorageError,
    head::Head,
    map::{BuiltRun, Located, RunBuilder},
    segments::Summary,
};

/// Live blocks within one window of this size are read together with the dead ones between them.
const READ_WINDOW_BYTES: u32 = 512 << 10;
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

impl Head {
    /// The most blocks that one call to [`Head::store_moves`] takes.
    pub(super) fn moves_per_segment(&self) -> usize {
        let pages = self.whole_segment_pages();
        pages - pages.div_ceil(SUMMARY_RECORDS_PER_PAGE as usize + 1)
    }

    /// `moves` are in order within each segment. An error comes with the segment that caused it.
    pub(super) async fn read_moves(&self, moves: &[Move]) -> Result<Vec<(Move, Bytes)>, (SegmentKey, StorageError)> {
        let window = |it: &Move| (it.from.owner, it.address().segment, it.address().offset / READ_WINDOW_BYTES);
        let reads = stream::iter(moves.chunk_by(|a, b| window(a) == window(b))).map(|moves| self.read_window(moves));
        reads.buffered(CONCURRENT_READS).try_concat().await
    }

    async fn read_window(&self, moves: &[Move]) -> Result<Vec<(Move, Bytes)>, (SegmentKey, StorageError)> {
        let (owner, start) = (moves[0].from.owner, moves[0].address());
        let position = |it: &Move| ((it.address().offset - start.offset) / BLOCK_BYTES) as usize;
        let mut expected = vec![None; moves.last().map_or(0, position) + 1];
        moves.iter().for_each(|it| expected[position(it)] = Some(it.from.stored.meta));
        let check = |nth: usize, page: &[u8]| expected[nth].is_none_or(|meta| meta == BlockMeta::of(page));
        let pages = self.resources.segments.read(owner, start, expected.len(), &check).await;
        let pages = pages.map_err(|error| (start.segment, error.into()))?;
        // A copy, so that the dead blocks between them are not held too.
        let mut live = Bytes::from(moves.iter().map(|it| &pages[position(it)][..]).collect::<Vec<_>>().concat());
        Ok(moves.iter().map(|it| (*it, live.split_to(PAGE_BYTES))).collect())
    }

    pub(super) async fn store_moves(
        &self,
        mut blocks: Vec<(Move, Bytes)>,
        priority: Priority,
    ) -> Result<(), StorageError> {
        // Neighbours in the volume become neighbours in the segment again.
        blocks.sort_by_key(|(it, _)| (it.layer, it.block));
        let (top, mut records) = (self.map.borrow().tree.layers().top().id, Vec::new());
        let build = |segment| {
            let start = BlockAddress { segment, offset: 0 };
            let place = |((old, _), nth): (&(Move, Bytes), u32)| SummaryRecord {
                block: old.block,
                sequence: old.sequence,
                is_move: old.layer == top,
                stored: StoredBlock { address: start.skip(nth), meta: old.from.stored.meta },
            };
            records = blocks.iter().zip(0..).map(place).collect();
            blocks.iter().map(|(_, data)| data.clone()).chain(Summary::new(&records).pages(segment)).collect()
        };
        let pages = blocks.len() + Summary::pages_for(blocks.len());
        let written = self.write_segment_with(priority, Content::Blocks, pages, build).await?;

        let mut frozen = BTreeMap::<LayerId, Vec<MapEntry>>::new();
        for ((old, _), new) in blocks.into_iter().zip(&records).filter(|(_, new)| !new.is_move) {
            frozen
                .entry(old.layer)
                .or_default()
                .push(MapEntry { start: new.block, mapping: Mapping::Data(new.stored) });
        }
        let mut runs = Vec::new();
        for (layer, entries) in frozen {
            let mut builder = RunBuilder::new(self, false)?;
            for entry in entries {
                builder.push(entry).await?;
            }
            runs.extend(builder.finish().await?.map(|run| (layer, run)));
        }

        let references = self.add_runs(runs).try_into().expect("a segment has at most 16,384 blocks");
        let after_blocks = records.last().map_or(written.start(), |last| last.stored.address.skip(1));
        let usage = SegmentUse::Blocks { references, summary: Summary::new(&records).at(after_blocks) };
        if records.iter().any(|record| record.is_move) {
            let entry = written.entry(usage);
            written.claim.file_pinned(entry, &records);
        } else if references > 0 {
            written.file(usage);
        }
        for record in records.into_iter().filter(|record| record.is_move) {
            self.map.borrow_mut().active.move_unless_changed(record.block, record.stored);
        }
        self.account_for_memtables();
        Ok(())
    }

    /// Leaves out layers that have become garbage. Returns how many references the others got.
    fn add_runs(&self, mut runs: Vec<(LayerId, BuiltRun)>) -> u64 {
        let tree = &mut self.map.borrow_mut().tree;
        runs.retain(|(id, _)| tree.layers().find(*id).is_some_and(|layer| !tree.is_garbage(layer)));
        if runs.is_empty() {
            return 0;
        }
        tree.change(|layers| {
            let add = |(id, built): (LayerId, BuiltRun)| {
                let run = built.file(0, &[]);
                layers.find_mut(id).expect("it was just found").runs.insert(0, run);
                run.data_entries
            };
            runs.into_iter().map(add).sum()
        })
    }
}
