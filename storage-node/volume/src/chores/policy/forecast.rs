//! What the map of a large volume costs under uniform random writes, without writing a TiB.
//!
//! Runs and segments are only counted. The choice of merges, the thresholds and the size of an entry are the real ones.
//! A merge among the newer runs is taken to drop no entry, which overstates the cost a little.

#![expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "expected counts are rounded")]

use std::collections::VecDeque;

use varve_format::{
    BlockAddress, BlockMeta, BlockNumber, LeafBuilder, MAX_INDEX_ENTRIES, MapEntry, Mapping, PAGE_BYTES, Run, RunId,
    StoredBlock, TableChunk,
};
use varve_types::GroupId;

use super::{Urgency, entries, hidden, newest_alike, outgrow_their_base};
use crate::Tuning;

/// The segments that were written between two flushes.
struct Batch {
    /// By the clock of [`Forecast::written`].
    born: f64,
    blocks: f64,
}

struct Forecast {
    blocks: u64,
    segment_blocks: u64,
    urgency: Urgency,
    tuning: Tuning,
    rng: fastrand::Rng,
    runs: Vec<Run>,
    /// Oldest first, which under uniform writes is emptiest first.
    batches: VecDeque<Batch>,
    /// Blocks that the client has written, by now and by the last merge with the base.
    written: f64,
    revealed: f64,
    changed_segments: u64,
    map_pages: u64,
}

fn run_of(data_entries: u64, hides_blocks: u64) -> Run {
    let root = StoredBlock { address: BlockAddress::default(), meta: BlockMeta::whole(0) };
    Run { id: RunId(Default::default()), root, height: 0, data_entries, zero_entries: 0, hides_blocks }
}

impl Forecast {
    /// The volume is full.
    fn new(blocks: u64, segment_blocks: u64, urgency: Urgency) -> Self {
        Self {
            blocks,
            segment_blocks,
            urgency,
            tuning: Tuning::default(),
            rng: fastrand::Rng::with_seed(1),
            runs: vec![run_of(blocks, 0)],
            batches: (0..256).map(|_| Batch { born: 0.0, blocks: blocks as f64 / 256.0 }).collect(),
            written: 0.0,
            revealed: 0.0,
            changed_segments: 0,
            map_pages: 0,
        }
    }

    fn surviving(&self, batch: &Batch, when: f64) -> f64 {
        (-(when - batch.born).max(0.0) / self.blocks as f64).exp()
    }

    /// The blocks that segments have room for, and those of them that are not known to be dead.
    fn usage(&self) -> (f64, f64) {
        let known = self.batches.iter().map(|batch| batch.blocks * self.surviving(batch, self.revealed));
        (self.batches.iter().map(|batch| batch.blocks).sum(), known.sum())
    }

    /// A real leaf is filled with entries as far apart as the run's, each in some other segment and group.
    fn write_run(&mut self, count: u64) {
        let (mut start, segments) = (BlockNumber(0), (2 * count / self.segment_blocks + 1) as u32);
        let mut next = || {
            let mut address = BlockAddress::default().skip(self.rng.u32(..self.segment_blocks as u32));
            address.segment.number.sequence = (1 << 20) + self.rng.u32(..segments);
            address.segment.group = GroupId(self.rng.u32(1..64));
            start = start + 1 + self.rng.u64(..=2 * (self.blocks / count - 1));
            MapEntry { start, mapping: Mapping::Data(StoredBlock { address, meta: BlockMeta::whole(0) }) }
        };
        let (mut leaf, mut per_leaf) = (LeafBuilder::new(next()), 1);
        while !leaf.is_full() {
            leaf.push(next());
            per_leaf += 1;
        }
        let leaves = count.div_ceil(per_leaf);
        self.map_pages += leaves + leaves.div_ceil(MAX_INDEX_ENTRIES as u64 - 1);
    }

    fn change_segments(&mut self, count: u64) {
        self.changed_segments += count;
        if self.changed_segments > self.tuning.inline_segments as u64 {
            let segments = self.usage().0 as u64 / self.segment_blocks;
            self.map_pages += segments.div_ceil(TableChunk::ENTRIES_PER_PAGE as u64);
            self.changed_segments = 0;
        }
    }

    /// Returns how many blocks it has moved, up to `most`.
    fn clean(&mut self, most: f64) -> f64 {
        let (mut moved, dead) = (0.0, self.urgency.dead_percent() as f64 / 100.0);
        loop {
            let ((allocated, known), oldest) = (self.usage(), &self.batches[0]);
            let (live, believed) = (self.surviving(oldest, self.written), self.surviving(oldest, self.revealed));
            if moved + 1.0 >= most || allocated - known <= (allocated + moved) * dead || believed >= 1.0 - dead {
                return moved;
            }
            let taken = oldest.blocks.min((most - moved) / live);
            self.batches[0].blocks -= taken;
            self.batches.pop_front_if(|batch| batch.blocks < 1.0);
            self.change_segments(taken as u64 / self.segment_blocks);
            moved += taken * live;
        }
    }

    /// All that happens up to the next flush, and the merges that it leads to.
    fn step(&mut self) {
        let limit = (self.blocks / self.urgency.hidden_one_in()).max(self.tuning.min_hidden_blocks);
        let room = self.tuning.flush_blocks.min(self.tuning.flush_segments as u64 * self.segment_blocks);
        let moved = self.clean(room as f64) as u64;
        let changes = (room - moved).min(limit - hidden(&self.runs));
        self.written += changes as f64;
        self.batches.push_back(Batch { born: self.written, blocks: (moved + changes) as f64 });
        self.write_run(moved + changes);
        self.runs.insert(0, run_of(moved + changes, changes));
        self.change_segments((moved + changes) / self.segment_blocks);

        if outgrow_their_base(&self.runs, limit) {
            (self.runs, self.revealed) = (vec![run_of(self.blocks, 0)], self.written);
            self.write_run(self.blocks);
            self.change_segments(self.blocks / self.segment_blocks);
        }
        while let Some(chosen) = newest_alike(&self.runs, |_| true) {
            let count = chosen.iter().map(entries).sum();
            self.runs.splice(..chosen.len(), [run_of(count, hidden(&chosen))]);
            self.write_run(count);
            // Each block that is written twice changes the count of one segment.
            self.change_segments((count * count / self.blocks / 2).min(count / self.segment_blocks));
        }
    }

    /// Map bytes with their parity on 2+1, as a share of the client's bytes in the fourth overwrite.
    fn percent(mut self) -> f64 {
        let mut until = |overwrites: f64| {
            while self.written < overwrites * self.blocks as f64 {
                self.step();
            }
            (self.map_pages as f64, self.written)
        };
        let (before, after) = (until(3.0), until(4.0));
        100.0 * 1.5 * (after.0 - before.0) / (after.1 - before.1)
    }
}

#[test]
fn the_map_of_a_full_tib_keeps_to_its_budget() {
    let percent = |gib: u64, urgency| Forecast::new((gib << 30) / PAGE_BYTES as u64, 2000, urgency).percent();
    for gib in [1, 32, 1024] {
        let [busy, short] = [Urgency::Busy, Urgency::ShortOfRoom].map(|urgency| percent(gib, urgency));
        println!("{gib} GiB: map bytes are {busy:.1}% of client bytes, and {short:.1}% when room is short");
        assert!([busy, short].iter().all(|percent| (1.0..=15.0).contains(percent)));
    }
}
