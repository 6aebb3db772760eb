//! Copying the live blocks out of mostly dead segments, and out of makeshift ones.
//!
//! A victim is never pinned, so only runs refer to it. A block is live if the runs of its own layer still lead to its
//! address and, for the top layer, the memtable does not mention it.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, TryStreamExt, stream};
use varve_device::Priority;
use varve_format::{LayerId, SegmentEntry, SegmentKey, SegmentUse, SummaryRecord};
use varve_segment::{ReadError, pages_per_row};
use varve_types::BLOCK_BYTES;

use super::{
    policy::{BLOCKS_PER_UNIT, Urgency},
    relocate::{Load, Move},
};
use crate::{
    StorageError,
    head::Head,
    map::Located,
    segments::{MAX_SEGMENT_BLOCKS, Summary, read_summary, shard_space},
};

/// A pass writes about this many segments, so that the last, partly filled one matters little.
const SEGMENTS_PER_PASS: usize = 4;
const MAX_VICTIMS: usize = 64;
/// Bounds the list of moves, where compressed blocks are many to a page.
const MAX_MOVES: usize = 32 << 10;
/// The table is searched this many entries at a time, with a turn for clients in between.
const SEARCH_ENTRIES: usize = 8192;
const LOOKUP_BLOCKS: usize = 128;
const CONCURRENT_LOOKUPS: usize = 16;
/// Each frozen layer gets a run for each segment that a pass writes, so a pass takes no further victim beyond this many.
const MAX_FROZEN_LAYERS: usize = 8;

struct Victim {
    key: SegmentKey,
    entry: SegmentEntry,
    /// What its references would take after a pass.
    live_pages: u64,
    references: usize,
    /// With those of the segment that holds its summary.
    units: u64,
    is_makeshift: bool,
}

impl Head {
    pub(super) async fn clean(&self) -> Result<(), StorageError> {
        let _turn = self.resources.cleanings.acquire().await;
        let circumstances = self.circumstances();
        let capacity = self.whole_segment_pages() - Summary::pages_for(self.whole_segment_pages());
        let victims = self.choose_victims(capacity * SEGMENTS_PER_PASS, circumstances.1).await;

        let (top, mut frozen) = (self.map.borrow().tree.layers().top().id, BTreeSet::new());
        let (mut moves, mut ends, mut taken, mut found_lent) = (Vec::new(), Vec::new(), Vec::new(), false);
        for victim in &victims {
            let live = self.spare_if_lost(self.live_blocks(victim).await)?;
            if live.iter().any(|it| self.map.borrow().tree.is_fixed(it.layer)) {
                found_lent = self.chores.lent.borrow_mut().insert(victim.key);
                continue;
            }
            frozen.extend(live.iter().map(|it| it.layer).filter(|layer| *layer != top));
            if frozen.len() > MAX_FROZEN_LAYERS && !taken.is_empty() {
                break;
            }
            moves.extend(live);
            ends.push((moves.len(), victim.key));
            taken.push(victim);
        }
        // The new runs are soon merged, so their room matters only where there is none to spare.
        let new_runs = if self.chores.short_of_room.get() { frozen.len() as u64 * self.units_for(2) } else { 0 };
        let loads = self.loads(&moves);
        let units_needed: u64 = loads.iter().map(|load| self.units_for(Load::of(*load).pages()) + new_runs).sum();
        let frees_room = units_needed < taken.iter().map(|victim| victim.units).sum();
        if !frees_room && !taken.iter().any(|victim| victim.is_makeshift) {
            self.chores.futile.set((!found_lent).then_some(circumstances));
            return Ok(());
        }

        let (mut ends, mut moved) = (ends.into_iter().peekable(), 0);
        for chunk in loads {
            let blocks = self.spare_if_lost(self.read_moves(chunk).await)?;
            self.store_moves(blocks, Priority::Maintenance).await?;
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

    fn units_for(&self, pages: usize) -> u64 {
        let (layout, _) = self.resources.segments.shape(&self.spec());
        let rows = pages.div_ceil(pages_per_row(layout) as usize);
        shard_space(layout, rows.try_into().unwrap_or(u32::MAX)).1.into()
    }

    /// What no cleaning takes from `blocks` that are stored in `pages`. For small ones that is far more: their summary
    /// does not shrink with them, and a segment has only so many. Taking that for dead space would make passes futile.
    pub(super) fn least_pages(&self, pages: u64, blocks: u64) -> u64 {
        if blocks <= pages {
            return pages;
        }
        let summary = |blocks: u64| Summary::pages_for(blocks.try_into().unwrap_or(usize::MAX)) as u64;
        let (pages, most) = (pages + summary(blocks) - summary(pages), MAX_SEGMENT_BLOCKS as u64);
        match usize::try_from(pages.saturating_mul(most) / blocks)
            .ok()
            .filter(|full| *full < self.whole_segment_pages())
        {
            Some(full) => pages.max(blocks * self.units_for(full) * BLOCKS_PER_UNIT / most),
            None => pages,
        }
    }

    /// The makeshift segments and then the emptiest, with up to `budget` live pages together.
    async fn choose_victims(&self, budget: usize, urgency: Urgency) -> Vec<Victim> {
        let (needs_room, may_rewrite) = (self.has_too_much_dead_space(), self.may_rewrite());
        let as_victim = |&(key, entry): &(SegmentKey, SegmentEntry)| {
            let SegmentUse::Blocks { references, summary } = entry.usage else { return None };
            let holder =
                Some(summary.address.segment).filter(|holder| *holder != key).and_then(|key| self.ledger.entry(key));
            let units = u64::from(entry.data_units) + holder.map_or(0, |holder| holder.data_units.into());
            let live_pages = self.least_pages(references.bytes.div_ceil(BLOCK_BYTES).into(), references.blocks.into());
            let worthwhile = live_pages * 100 < units * BLOCKS_PER_UNIT * (100 - urgency.dead_percent());
            let is_makeshift = may_rewrite && self.is_makeshift(key, &entry);
            let is_spared =
                || [&self.chores.unreadable, &self.chores.lent].iter().any(|set| set.borrow().contains(&key));
            ((needs_room && worthwhile || is_makeshift) && !is_spared()).then_some(Victim {
                key,
                entry,
                live_pages,
                references: references.blocks.into(),
                units,
                is_makeshift,
            })
        };
        let (mut victims, mut from) = (Vec::new(), SegmentKey::default());
        loop {
            let mut entries = self.ledger.unpinned(from, SEARCH_ENTRIES + 1);
            let next = entries.split_off(entries.len().min(SEARCH_ENTRIES)).pop();
            victims.extend(entries.iter().filter_map(as_victim));
            victims.sort_by_key(|victim| (!victim.is_makeshift, (victim.live_pages * 1024) / victim.units));
            victims.truncate(MAX_VICTIMS);
            let Some((key, _)) = next else { break };
            from = key;
            self.runtime().give_way().await;
        }
        let (mut pages, mut moves) = (0, 0);
        let is_within = |victim: &&Victim| {
            (pages, moves) = (pages + victim.live_pages, moves + victim.references);
            pages <= budget as u64 && moves <= MAX_MOVES
        };
        let within = victims.iter().take_while(is_within).count();
        // One segment alone can rarely be made smaller, so two are taken even if they are large.
        victims.truncate(within.max(2));
        victims
    }

    /// In the order of their addresses.
    async fn live_blocks(&self, victim: &Victim) -> Result<Vec<Move>, (SegmentKey, StorageError)> {
        let blame = |error| (victim.key, error);
        let mut records =
            read_summary(&self.resources.segments, self.id, (victim.key, victim.entry)).await.map_err(blame)?;
        records.sort_by_key(|record| record.block);
        let mut by_layer = BTreeMap::<LayerId, Vec<SummaryRecord>>::new();
        for record in records {
            let map = self.map.borrow();
            let is_changed =
                |layer: &LayerId| *layer == map.tree.layers().top().id && map.recent(record.block).is_some();
            let layer = map.tree.layer_of(record.sequence).map(|layer| layer.id).filter(|layer| !is_changed(layer));
            layer.inspect(|layer| by_layer.entry(*layer).or_default().push(record));
        }
        let keep_live = async |(layer, records): (LayerId, &[SummaryRecord])| {
            let blocks: Vec<_> = records.iter().map(|record| record.block).collect();
            let runs = self.map.borrow().tree.layers().find(layer).map(|layer| layer.runs.clone()).unwrap_or_default();
            let found = self.look_up_in(&runs, &blocks).await?;
            let if_still_there = |(&SummaryRecord { block, sequence, stored, .. }, found): (_, Option<Located>)| {
                let is_there = found?.stored == stored;
                is_there.then_some(Move { layer, block, sequence, from: Located { owner: self.id, stored } })
            };
            Ok(records.iter().zip(found).filter_map(if_still_there).collect::<Vec<_>>())
        };
        let batches = by_layer.iter().flat_map(|(layer, all)| all.chunks(LOOKUP_BLOCKS).map(|batch| (*layer, batch)));
        let mut live =
            stream::iter(batches).map(keep_live).buffered(CONCURRENT_LOOKUPS).try_concat().await.map_err(blame)?;
        live.sort_by_key(Move::address);
        Ok(live)
    }
}
