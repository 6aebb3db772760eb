//! Settling doubtful shards in place, for a volume whose layers clones read: those cannot be written again elsewhere.

use std::collections::BTreeMap;

use varve_format::{
    BlockAddress, BlockMeta, FormatError, MapPage, PageRef, RunId, SegmentEntry, SegmentKey, SegmentUse, StoredBlock,
    decode_summary_page, is_packed_page,
};
use varve_segment::{ReadError, Reader};

use crate::{StorageError, head::Head, segments::read_summary};

/// How to tell that a page is right.
#[derive(Clone, Copy)]
enum PageCheck {
    Whole(BlockMeta),
    Packed,
    /// That page of the summary of that segment.
    Summary(SegmentKey, u32),
}

/// For the pages of one segment that are in use, by number.
struct PageChecks {
    segment: SegmentKey,
    pages: BTreeMap<u32, PageCheck>,
}

impl PageChecks {
    fn add_block(&mut self, block: StoredBlock) {
        if block.address.segment == self.segment {
            let check = if block.meta.is_packed() { PageCheck::Packed } else { PageCheck::Whole(block.meta) };
            self.pages.extend(block.pages().map(|page| (page, check)));
        }
    }

    fn add_summary(&mut self, (described, entry): (SegmentKey, SegmentEntry)) {
        if let SegmentUse::Blocks { summary, .. } = entry.usage
            && summary.address.segment == self.segment
        {
            let page = |nth| (summary.address.skip(nth).page(), PageCheck::Summary(described, nth));
            self.pages.extend((0..summary.pages.into()).map(page));
        }
    }
}

impl Head {
    pub(super) fn next_to_vouch_for(&self) -> Option<SegmentKey> {
        let is_due =
            |key| !self.chores.beyond_vouching.borrow().contains(&key) && self.resources.segments.can_vouch(key);
        self.map.borrow().tree.lends().then(|| self.ledger.find_doubted(is_due))?
    }

    pub(super) async fn vouch(&self) -> Result<(), StorageError> {
        let Some(key) = self.next_to_vouch_for() else { return Ok(()) };
        match self.vouch_for(key).await {
            Ok(()) => self.ledger.clear_doubt(key),
            // The cleaner or a merge has done away with it meanwhile.
            Err(_) if self.ledger.entry(key).is_none() => {}
            Err(error @ StorageError::Read(ReadError::Lost(_))) => {
                tracing::error!(volume = %self.id, %error, "a segment's shards cannot be told right from wrong");
                self.chores.beyond_vouching.borrow_mut().insert(key);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn vouch_for(&self, key: SegmentKey) -> Result<(), StorageError> {
        let (store, entry) = (&self.resources.segments, self.ledger.entry(key).ok_or(StorageError::Replaced)?);
        let mut checks = PageChecks { segment: key, pages: BTreeMap::new() };
        match entry.usage {
            SegmentUse::Blocks { .. } => {
                read_summary(store, self.id, (key, entry)).await?.iter().for_each(|it| checks.add_block(it.stored));
                checks.add_summary((key, entry));
            }
            SegmentUse::Summary => checks.add_summary(self.ledger.summarized_in(key).ok_or(StorageError::Replaced)?),
            SegmentUse::Map(run) => self.visit_pages(run, |page| checks.add_block(page)).await?,
        }
        let check = |number: usize, page: &[u8]| {
            let number = number.try_into().unwrap_or(u32::MAX);
            checks.pages.get(&number).is_none_or(|check| match *check {
                PageCheck::Whole(meta) => BlockMeta::of(page) == meta,
                PageCheck::Packed => {
                    is_packed_page(self.id, BlockAddress { segment: key, offset: 0 }.skip(number), page)
                }
                PageCheck::Summary(described, nth) => decode_summary_page(described, nth, page).is_ok(),
            })
        };
        Ok(store.vouch(self.id, key, entry.rows.into(), &check).await?)
    }

    /// It reads the run's index pages, and none of its leaves.
    async fn visit_pages(&self, id: RunId, mut visit: impl FnMut(PageRef)) -> Result<(), StorageError> {
        let run = self.map.borrow().tree.layers().own.iter().flat_map(|it| &it.runs).find(|it| it.id == id).copied();
        let mut pending = vec![run.map(|run| (run.height, run.root)).ok_or(StorageError::Replaced)?];
        while let Some((level, page)) = pending.pop() {
            visit(page);
            if level > 0 {
                let bytes = self.resources.segments.read_blocks(Reader::Chore, self.id, &[page]).await?;
                let MapPage::Index(children) = MapPage::decode(&bytes[0])? else {
                    return Err(FormatError::Invalid("place in the map").into());
                };
                pending.extend(children.iter().map(|child| (level - 1, child.page)));
            }
        }
        Ok(())
    }
}
