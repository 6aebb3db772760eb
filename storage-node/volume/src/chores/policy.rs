//! When to flush, merge and clean. These only look.
//!
//! Dead blocks come to light only in a merge with the base, whose cost grows with the volume. So one is made
//! when the blocks that may have died unnoticed reach a fixed *share* of the volume, which costs the same for
//! each client write at any size.

#[cfg(test)]
mod forecast;

use varve_format::{Layer, Run, UNIT_BYTES};
use varve_peer::Stamp;
use varve_types::BLOCK_BYTES;

use crate::{head::Head, map::Map};

pub(super) const BLOCKS_PER_UNIT: u64 = (UNIT_BYTES / BLOCK_BYTES) as u64;

/// Fewer runs are not worth a merge among themselves.
const MIN_MERGE_RUNS: usize = 4;
/// Each run is one more place for a read to look, so past this many they are merged whatever their sizes.
const MANY_RUNS: usize = 16;
/// Flushes wait at this many, which bounds the root and the memory of a merge.
pub(super) const MAX_RUNS: usize = 48;
/// With more in all layers together, each frozen layer is merged into one. At the second, the cleaner waits for that.
const MANY_RUNS_IN_ALL: usize = 384;
const MAX_RUNS_IN_ALL: usize = 960;
/// A volume at rest merges a map of up to this many entries into one run, as each run takes whole units.
const SMALL_MAP_ENTRIES: u64 = 64 << 10;
/// Each trim seals a segment, and smaller ones would waste too much of their room.
const MIN_TRIMMED_BYTES: u64 = 2 << 20;
/// A volume at rest keeps no more than this in its memtable.
const RESTING_BLOCKS: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    Busy,
    Idle,
    ShortOfRoom,
    /// Writes are waiting for room.
    Starved,
}

impl Urgency {
    /// The share of a volume's allocated space that may be known to be dead. With what is not known yet, an idle
    /// volume stays under a quarter. Cleaning further costs steeply more for each block that it frees, so while
    /// there are writes to serve and room to spare it is put off.
    pub(super) fn dead_percent(self) -> u64 {
        match self {
            Self::Busy => 33,
            Self::Idle => 20,
            Self::ShortOfRoom => 12,
            Self::Starved => 4,
        }
    }

    /// One in this many of a volume's blocks may have died unnoticed.
    fn hidden_one_in(self) -> u64 {
        match self {
            Self::Busy => 8,
            Self::ShortOfRoom => 10,
            Self::Idle => 50,
            Self::Starved => 64,
        }
    }
}

fn entries(run: &Run) -> u64 {
    run.data_entries + run.zero_entries
}

fn hidden(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.hides_blocks).sum()
}

/// A layer's newest runs, as long as each is not much larger than those before it together. Never the base.
fn newest_alike(runs: &[Run], is_free: impl Fn(&Run) -> bool) -> Option<Vec<Run>> {
    let (_, above) = runs.split_last().filter(|(_, above)| above.len() >= MIN_MERGE_RUNS)?;
    let (mut chosen, mut sum) = (Vec::new(), 0);
    for run in above.iter().take_while(|run| is_free(run)) {
        let forced = runs.len() > MANY_RUNS && chosen.len() < MIN_MERGE_RUNS;
        if sum > 0 && entries(run) * 2 > sum * 3 && !forced {
            break;
        }
        chosen.push(*run);
        sum += entries(run);
    }
    (chosen.len() >= MIN_MERGE_RUNS).then_some(chosen)
}

/// Whether the runs hide that many blocks, or have grown to half the last of them.
fn outgrow_their_base(runs: &[Run], hidden_limit: u64) -> bool {
    let Some((base, above)) = runs.split_last() else { return false };
    hidden(runs) >= hidden_limit || above.iter().map(entries).sum::<u64>() * 2 >= entries(base)
}

impl Head {
    pub(super) fn urgency(&self) -> Urgency {
        if self.stream.borrow().supply.is_starved() {
            Urgency::Starved
        } else if self.chores.short_of_room.get() {
            Urgency::ShortOfRoom
        } else if self.chores.is_idle() {
            Urgency::Idle
        } else {
            Urgency::Busy
        }
    }

    /// No more is being written, so nothing is gained by waiting for a larger batch of work.
    fn is_at_a_standstill(&self) -> bool {
        self.chores.is_idle() || self.urgency() == Urgency::Starved
    }

    /// How much a chore reads or writes at once. A host's write may queue behind a step at each of its hops, so steps
    /// are small unless the cleaner has fallen far behind.
    pub(crate) fn step_bytes(&self) -> u32 {
        let (live, allocated) = self.usage();
        if self.is_at_a_standstill() || allocated > 2 * live { 1 << 20 } else { 256 << 10 }
    }

    /// In pages: an upper bound of what the live blocks take, and what the filed segments take.
    pub(crate) fn usage(&self) -> (u64, u64) {
        let totals = self.ledger.totals();
        // The memtable's blocks are in the pinned segments, or on their way there.
        let (recent, page) = (self.map.borrow().memtable_entries(), u64::from(BLOCK_BYTES));
        let recent_bytes =
            (recent * page).min(totals.pinned_bytes + recent.saturating_sub(totals.pinned_blocks) * page);
        ((totals.referenced_bytes + recent_bytes).div_ceil(page), totals.data_units * BLOCKS_PER_UNIT)
    }

    pub(super) fn has_too_much_dead_space(&self) -> bool {
        let (live, allocated) = self.usage();
        let live = self.least_pages(live, self.ledger.totals().references);
        // While writes go on, a few more segments to choose from are worth more than their room.
        let slack = if self.urgency() == Urgency::Busy { self.resources.tuning.min_hidden_blocks } else { 0 };
        allocated.saturating_sub(live + slack) * 100 > allocated * self.urgency().dead_percent()
    }

    fn hidden_limit(&self) -> u64 {
        self.hidden_limit_among(self.ledger.totals().references)
    }

    fn hidden_limit_among(&self, blocks: u64) -> u64 {
        let least = if self.is_at_a_standstill() { 1 } else { self.resources.tuning.min_hidden_blocks };
        let one_in =
            self.urgency().hidden_one_in().max(if self.chores.is_idle() { Urgency::Idle.hidden_one_in() } else { 0 });
        (if self.urgency() == Urgency::Busy { blocks } else { self.pages_among(blocks) } / one_in).max(least)
    }

    /// What so many of the volume's blocks take on average. Those that die may be the ones that did not shrink.
    fn pages_among(&self, blocks: u64) -> u64 {
        let totals = self.ledger.totals();
        let pages = self.least_pages(totals.referenced_bytes.div_ceil(BLOCK_BYTES.into()), totals.references);
        let share = (u128::from(blocks) * u128::from(pages)).checked_div(totals.references.into());
        share.and_then(|share| share.try_into().ok()).unwrap_or(blocks).min(blocks)
    }

    /// Whether what replay would have to redo has reached `times` its bound.
    fn replay_exceeds(&self, times: usize) -> bool {
        let (tuning, totals) = (&self.resources.tuning, self.ledger.totals());
        totals.pinned_blocks >= tuning.flush_blocks * times as u64
            || totals.pinned_segments >= tuning.flush_segments * times
            || self.map.borrow().discards.len() >= tuning.flush_discards * times
    }

    /// Writes wait while this holds. A flush is due whenever it does, or else a merge that makes way for one.
    pub(crate) fn map_is_behind(&self) -> bool {
        self.replay_exceeds(2) || self.memtable_entries.is_over(100)
    }

    pub(super) fn wants_flush(&self) -> bool {
        let (map, totals) = (self.map.borrow(), self.ledger.totals());
        if map.frozen.is_some() {
            return true;
        }
        // A flush that changes nothing waits for nothing either, so asking for one would never let the reactor go on.
        let applied = self.applied.get();
        if map.runs().len() >= MAX_RUNS || map.mapped_before == applied && !self.ledger.has_pin_before(applied) {
            return false;
        }
        let (changes, base_is_merging) =
            (map.active.changes(), map.runs().last().is_some_and(|base| map.is_merging(base)));
        let hides_much = changes > 0 && !base_is_merging && changes + hidden(map.runs()) >= self.hidden_limit();
        // Pinned segments cannot be cleaned.
        let pins_waste = totals.pinned_segments > 0 && self.is_at_a_standstill() && self.has_work_for_cleaner();
        // What is makeshift may be less safe, so it does not wait for a standstill.
        let pins_makeshift = self.may_rewrite() && self.makeshift().pinned;
        hides_much
            || (pins_waste || pins_makeshift) && !self.wants_cleaning()
            || self.replay_exceeds(1)
            || self.memtable_entries.is_over(50)
            || self.chores.is_idle() && totals.pinned_blocks > RESTING_BLOCKS && !self.wants_cleaning()
    }

    /// Rewriting what is merely makeshift takes room before it frees any.
    pub(super) fn may_rewrite(&self) -> bool {
        self.urgency() != Urgency::Starved
    }

    fn has_work_for_cleaner(&self) -> bool {
        self.has_too_much_dead_space() || self.may_rewrite() && self.makeshift().blocks
    }

    /// All that the cleaner's choices depend on.
    pub(super) fn circumstances(&self) -> (u64, Urgency, Stamp) {
        (self.ledger.revision(), self.urgency(), self.resources.peers.stamp())
    }

    pub(super) fn wants_cleaning(&self) -> bool {
        self.has_work_for_cleaner()
            && self.chores.futile.get() != Some(self.circumstances())
            && self.has_room_for_runs()
    }

    pub(super) fn has_room_for_runs(&self) -> bool {
        let tree = &self.map.borrow().tree;
        tree.run_count() < MAX_RUNS_IN_ALL && tree.changeable().all(|layer| layer.runs.len() < MAX_RUNS)
    }

    /// Beside its own limit, a journal keeps to its share of what all the node's volumes may have.
    pub(crate) fn journal_wants_trim(&self) -> bool {
        let is_over_its_share = self.journal_bytes.get() >= MIN_TRIMMED_BYTES && self.journal_bytes.is_over(100);
        self.journal.is_half_full() || is_over_its_share || self.chores.slimming.get()
    }

    pub(super) fn minor_merge(&self) -> Option<Vec<Run>> {
        let map = self.map.borrow();
        map.tree.changeable().find_map(|layer| newest_alike(&layer.runs, |run| !map.is_merging(run)))
    }

    /// A merge with a layer's base if one is due, or else the rewriting of one makeshift run.
    pub(super) fn major_merge(&self) -> Option<Vec<Run>> {
        let map = self.map.borrow();
        map.tree.changeable().find_map(|layer| self.base_merge(&map, layer)).or_else(|| {
            let id = self.makeshift().run.filter(|_| self.may_rewrite())?;
            let mut runs = map.tree.changeable().flat_map(|layer| &layer.runs);
            runs.find(|run| run.id == id && !map.is_merging(run)).map(|run| vec![*run])
        })
    }

    /// The base, and all the runs above it that no other merge is reading.
    fn base_merge(&self, map: &Map, layer: &Layer) -> Option<Vec<Run>> {
        let free = layer.runs.iter().rev().take_while(|run| !map.is_merging(run)).count();
        let runs = &layer.runs[layer.runs.len() - free..];
        let (base, above) = runs.split_last().filter(|(_, above)| !above.is_empty())?;
        let above_entries: u64 = above.iter().map(entries).sum();
        // The top may hide a share of the whole volume. There are many frozen layers, so each gets a share of itself.
        let is_top = layer.id == map.tree.layers().top().id;
        let limit = if is_top { self.hidden_limit() } else { self.hidden_limit_among(above_entries + entries(base)) };
        let due = outgrow_their_base(runs, limit)
            || self.chores.is_idle() && above_entries + entries(base) <= SMALL_MAP_ENTRIES
            || !is_top && map.tree.run_count() > MANY_RUNS_IN_ALL;
        due.then(|| runs.to_vec())
    }
}
