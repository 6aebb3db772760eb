//! What a stack of runs says of a stretch of blocks, worked out once and cached like a leaf.
//!
//! So a warm read costs the same through one snapshot as through hundreds.

use std::rc::Rc;

use futures_util::{StreamExt, TryStreamExt, stream};
use varve_format::{BlockNumber, MapEntry, MapPage, Mapping, Run, Stack};
use varve_types::VolumeId;

use super::{cache::PageKey, lookup::Leaf, page::Page};
use crate::{StorageError, head::Head};

/// About what one leaf holds.
const REGION_SLOTS: usize = 512;
const REGION_BLOCKS: u64 = REGION_SLOTS as u64;
const CONCURRENT_RUNS: usize = 16;

impl Head {
    pub(super) async fn region(&self, number: u32, stack: &Stack, block: BlockNumber) -> Result<Leaf, StorageError> {
        let region = block.0 / REGION_BLOCKS;
        let key = PageKey::Region { epoch: self.journal.epoch(), stack: number, region };
        let start = BlockNumber(region * REGION_BLOCKS);
        let page = match self.resources.cache.get(self.id, key) {
            Some(page) => page,
            None => {
                let page = Rc::new(Page::from(MapPage::Leaf(Box::pin(self.resolve(stack, start)).await?)));
                self.resources.cache.insert(self.id, stack.runs[0].id, key, page.clone());
                page
            }
        };
        Ok(Leaf { page: Some(page), until: start + REGION_BLOCKS })
    }

    async fn resolve(&self, stack: &Stack, start: BlockNumber) -> Result<Vec<MapEntry>, StorageError> {
        let reads = stream::iter(&stack.runs).map(|run| self.entries_of(stack.owner, run, start));
        let (mut reads, mut newest) = (reads.buffered(CONCURRENT_RUNS), [None; REGION_SLOTS]);
        while newest.contains(&None)
            && let Some(entries) = reads.try_next().await?
        {
            for entry in entries {
                let place = |block: BlockNumber| block.0.saturating_sub(start.0).min(REGION_BLOCKS) as usize;
                let one = if let Mapping::Zeros { .. } = entry.mapping {
                    Mapping::Zeros { blocks: 1 }
                } else {
                    entry.mapping
                };
                newest[place(entry.start)..place(entry.end())].iter_mut().for_each(|slot| _ = slot.get_or_insert(one));
            }
        }
        let mut entries = Vec::<MapEntry>::new();
        for (mapping, start) in newest.into_iter().zip((start.0..).map(BlockNumber)) {
            match (entries.last_mut().filter(|last| last.end() == start).map(|last| &mut last.mapping), mapping) {
                (Some(Mapping::Zeros { blocks }), Some(Mapping::Zeros { .. })) => *blocks += 1,
                (_, mapping) => entries.extend(mapping.map(|mapping| MapEntry { start, mapping })),
            }
        }
        entries.shrink_to_fit();
        Ok(entries)
    }

    /// Those that reach into the region.
    async fn entries_of(&self, owner: VolumeId, run: &Run, start: BlockNumber) -> Result<Vec<MapEntry>, StorageError> {
        let (mut found, mut next, end) = (Vec::new(), start, (start + REGION_BLOCKS).min(BlockNumber::END));
        while next < end {
            let leaf = self.descend(owner, run, next).await?;
            let later = &leaf.entries()[leaf.entries().partition_point(|entry| entry.end() <= start)..];
            found.extend(later.iter().take_while(|entry| entry.start < end));
            next = leaf.until;
        }
        Ok(found)
    }
}
