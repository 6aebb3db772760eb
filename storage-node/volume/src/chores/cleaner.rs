//! Copying the live blocks out of mostly dead segments, and out of makeshift ones.
//!
//! A victim is never pinned, so only the runs refer to it, and a block is live if they still lead to its address
//! and the memtable does not mention it. No flush happens during a pass. So whatever changes a block after that
//! check is still in the memtable when the copy is durable, and the move is then dropped. Replay gets the same
//! result by applying moves before all other changes.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use varve_format::{
    BlockAddress, BlockMeta, Content, PAGE_BYTES, SUMMARY_RECORDS_PER_PAGE, SegmentEntry, SegmentKey, SegmentUse,
    Sequence, StoredBlock, SummaryRecord,
};
use varve_io::yield_now;
use varve_segment::{ReadError, pages_per_row};
use varve_types::BLOCK_BYTES;

use super::policy::{BLOCKS_PER_UNIT, Urgency};
use crate::{
    StorageError,
    head::Head,
    segments::{Summary, read_summary, shard_space},
};

/// A pass writes about this many segments, so that the last, partly filled one matters little.
const SEGMENTS_PER_PASS: usize = 4;
const MAX_VICTIMS: usize = 64;
/// The table is searched this many entries at a time, with a turn for clients in between.
const SEARCH_ENTRIES: usize = 8192;
const LOOKUP_BLOCKS: usize = 128;
const CONCURRENT_LOOKUPS: usize = 16;
/// Live blocks within one window of this size are read together with the dead ones between them.
const READ_WINDOW_BYTES: u32 = 512 << 10;
const CONCURRENT_READS: usize = 2;

struct Victim {
    key: SegmentKey,
    entry: SegmentEntry,
    references: usize,
    /// With those of the segment that holds its summary.
    units: u64,
    is_makeshift: bool,
}

impl Head {
    pub(super) async fn clean(&self) -> Result<(), StorageError> {
        let _turn = self.resources.cleanings.acquire().await;
        let circumstances = self.circumstances();
        let pages = self.whole_segment_pages();
        let capacity = pages - pages.div_ceil(SUMMARY_RECORDS_PER_PAGE as usize + 1);
        let victims = self.choose_victims(capacity * SEGMENTS_PER_PASS, circumstances.1).await;

        let (mut moves, mut ends) = (Vec::new(), Vec::new());
        for victim in &victims {
            moves.extend(self.spare_if_lost(self.live_blocks(victim).await)?);
            ends.push((moves.len(), victim.key));
        }
        let units_needed: u64 = moves.chunks(capacity).map(|chunk| self.units_for(chunk.len())).sum();
        let frees_room = units_needed < victims.iter().map(|victim| victim.units).sum();
        if !frees_room && !victims.iter().any(|victim| victim.is_makeshift) {
            self.chores.futile.set(Some(circumstances));
            return Ok(());
        }

        let (mut ends, mut moved) = (ends.into_iter().peekable(), 0);
        for chunk in moves.chunks(capacity) {
            self.move_blocks(chunk).await?;
            moved += chunk.len();
            while let Some((_, emptied)) = ends.next_if(|(end, _)| *end <= moved) {
                self.ledger.remove_cleaned(emptied);
            }
        }
        ends.for_each(|(_, empty)| self.ledger.remove_cleaned(empty));
        Ok(())
    }

    /// Keeps a segment that is beyond repair out of later passes, so that it cannot block them.
    fn spare_if_lost<T>(&self, outcome: Result<T, (SegmentKey, StorageError)>) -> Result<T, StorageError> {
        outcome.map_err(|(victim, error)| {
            let own = |number| {
                self.ledger.entry(victim).is_some_and(|entry| match entry.usage {
                    SegmentUse::Blocks { summary, .. } => {
                        [victim.number, summary.address.segment.number].contains(&number)
                    }
                    _ => false,
                })
            };
            if matches!(error, StorageError::Read(ReadError::Lost(number)) if own(number)) {
                tracing::error!(volume = %self.id, %error, "the cleaner leaves a segment alone");
                self.chores.unreadable.borrow_mut().insert(victim);
            }
            error
        })
    }

    fn units_for(&self, blocks: usize) -> u64 {
        let (layout, _) = self.resources.segments.shape(&self.spec());
        let rows = (blocks + Summary::pages_for(blocks)).div_ceil(pages_per_row(layout) as usize);
        shard_space(layout, rows.try_into().unwrap_or(u32::MAX)).1.into()
    }

    /// The makeshift segments and then the emptiest, with up to `budget` references together.
    async fn choose_victims(&self, budget: usize, urgency: Urgency) -> Vec<Victim> {
        let (needs_room, may_rewrite) = (self.has_too_much_dead_space(), self.may_rewrite());
        let as_victim = |&(key, entry): &(SegmentKey, SegmentEntry)| {
            let SegmentUse::Blocks { references, summary } = entry.usage else { return None };
            let holder =
                Some(summary.address.segment).filter(|holder| *holder != key).and_then(|key| self.ledger.entry(key));
            let units = u64::from(entry.data_units) + holder.map_or(0, |holder| holder.data_units.into());
            let worthwhile = u64::from(references) * 100 < units * BLOCKS_PER_UNIT * (100 - urgency.dead_percent());
            let is_makeshift = may_rewrite && self.is_makeshift(key, &entry);
            ((needs_room && worthwhile || is_makeshift) && !self.chores.unreadable.borrow().contains(&key))
                .then_some(Victim { key, entry, references: references.into(), units, is_makeshift })
        };
        let (mut victims, mut from) = (Vec::new(), SegmentKey::default());
        loop {
            let mut entries = self.ledger.unpinned(from, SEARCH_ENTRIES + 1);
            let next = entries.split_off(entries.len().min(SEARCH_ENTRIES)).pop();
            victims.extend(entries.iter().filter_map(as_victim));
            victims.sort_by_key(|victim| (!victim.is_makeshift, (victim.references as u64 * 1024) / victim.units));
            victims.truncate(MAX_VICTIMS);
            let Some((key, _)) = next else { break };
            from = key;
            yield_now().await;
        }
        let mut sum = 0;
        let within = victims.iter().take_while(|victim| (sum += victim.references, sum).1 <= budget).count();
        // One segment alone can rarely be made smaller, so two are taken even if they are large.
        victims.truncate(within.max(2));
        victims
    }

    /// In the order of their addresses.
    async fn live_blocks(&self, victim: &Victim) -> Result<Vec<SummaryRecord>, (SegmentKey, StorageError)> {
        let blame = |error| (victim.key, error);
        let mut records =
            read_summary(&self.resources.segments, self.id, (victim.key, victim.entry)).await.map_err(blame)?;
        records.retain(|record| self.map.borrow().recent(record.block).is_none());
        records.sort_by_key(|record| record.block);
        let keep_live = async |records: &[SummaryRecord]| {
            let blocks: Vec<_> = records.iter().map(|record| record.block).collect();
            let runs = self.map.borrow().runs.clone();
            let found = self.look_up(&runs, &blocks).await?;
            let still_there = |(record, found): &(&SummaryRecord, Option<StoredBlock>)| *found == Some(record.stored);
            Ok(records.iter().zip(found).filter(still_there).map(|(record, _)| *record).collect::<Vec<_>>())
        };
        let lookups = stream::iter(records.chunks(LOOKUP_BLOCKS)).map(keep_live).buffered(CONCURRENT_LOOKUPS);
        let mut live = lookups.try_concat().await.map_err(blame)?;
        live.sort_by_key(|record| record.stored.address);
        Ok(live)
    }

    /// `records` are of one window of one segment.
    async fn read_window(
        &self,
        records: &[SummaryRecord],
    ) -> Result<Vec<(SummaryRecord, Bytes)>, (SegmentKey, StorageError)> {
        let start = records[0].stored.address;
        let position = |record: &SummaryRecord| ((record.stored.address.offset - start.offset) / BLOCK_BYTES) as usize;
        let mut expected = vec![None; records.last().map_or(0, position) + 1];
        records.iter().for_each(|record| expected[position(record)] = Some(record.stored.meta));
        let check = |nth: usize, page: &[u8]| expected[nth].is_none_or(|meta| meta == BlockMeta::of(page));
        let pages = self.resources.segments.read(self.id, start, expected.len(), &check).await;
        let pages = pages.map_err(|error| (start.segment, error.into()))?;
        // A copy, so that the dead blocks between them are not held too.
        let mut live =
            Bytes::from(records.iter().map(|record| &pages[position(record)][..]).collect::<Vec<_>>().concat());
        Ok(records.iter().map(|record| (*record, live.split_to(PAGE_BYTES))).collect())
    }

    async fn move_blocks(&self, moves: &[SummaryRecord]) -> Result<(), StorageError> {
        let window =
            |record: &SummaryRecord| (record.stored.address.segment, record.stored.address.offset / READ_WINDOW_BYTES);
        let reads =
            stream::iter(moves.chunk_by(|a, b| window(a) == window(b))).map(|records| self.read_window(records));
        let mut blocks = self.spare_if_lost(reads.buffered(CONCURRENT_READS).try_concat().await)?;
        // Neighbours in the volume become neighbours in the segment again.
        blocks.sort_by_key(|(record, _)| record.block);

        let mut records = Vec::new();
        let build = |segment| {
            let start = BlockAddress { segment, offset: 0 };
            let place = |((old, _), nth): (&(SummaryRecord, Bytes), u32)| SummaryRecord {
                block: old.block,
                sequence: Sequence(0),
                stored: StoredBlock { address: start.skip(nth), meta: old.stored.meta },
            };
            records = blocks.iter().zip(0..).map(place).collect();
            blocks.iter().map(|(_, data)| data.clone()).chain(Summary::new(&records).pages(segment)).collect()
        };
        let written =
            self.write_segment(Content::Blocks, blocks.len() + Summary::pages_for(blocks.len()), build).await?;

        let after_blocks = records.last().map_or(written.start(), |last| last.stored.address.skip(1));
        let entry =
            written.entry(SegmentUse::Blocks { references: 0, summary: Summary::new(&records).at(after_blocks) });
        written.claim.file_pinned(entry, &records);
        for record in records {
            self.map.borrow_mut().active.move_unless_changed(record.block, record.stored);
        }
        self.account_for_memtables();
        Ok(())
    }
}
