//! Which of a volume's segments live: the segment table in memory.
//!
//! A segment is *claimed* while it is written, then *filed*, then *dying* until a checkpoint without it is
//! durable, and only then *dead*. One with blocks is *pinned* while the memtable may refer to it. Its references
//! count entries of runs and nothing else, so they change together with the runs and need no replay.

mod claim;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    rc::Rc,
};

use varve_format::{
    References, Root, RunId, SegmentEntry, SegmentKey, SegmentNumber, SegmentUse, Sequence, SummaryRecord, TableChunk,
    TableRoot,
};
use varve_io::Signal;
use varve_types::{Epoch, GroupId, PackedMap};

pub(crate) use self::claim::Claim;

/// Further ones wait for the next sweep.
const MAX_DOUBTED: usize = 4096;

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) references: u64,
    pub(crate) referenced_bytes: u64,
    pub(crate) data_units: u64,
    pub(crate) pinned_segments: usize,
    pub(crate) pinned_blocks: u64,
    pub(crate) pinned_bytes: u64,
    /// Entries that the next root has to carry itself.
    pub(crate) changed_segments: usize,
}

/// What a segment is for, as far as it decides how the segment can be rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Blocks,
    Summary,
    Map(RunId),
}

fn kind(entry: &SegmentEntry) -> Kind {
    match entry.usage {
        SegmentUse::Blocks { .. } => Kind::Blocks,
        SegmentUse::Summary => Kind::Summary,
        SegmentUse::Map(run) => Kind::Map(run),
    }
}

struct Pin {
    /// The last record that has a block in the segment.
    newest: Sequence,
    blocks: u64,
    bytes: u64,
}

/// What the sweep should do with a shard that it finds.
pub(crate) enum Verdict {
    Dead,
    /// Or about to be. With the rows that it should be sealed at.
    Filed(u16),
    /// It holds the table's snapshot.
    Table,
    /// Unlisted, but not below the durable floor yet.
    Stray,
    Leave,
}

#[derive(Default)]
struct State {
    next: SegmentNumber,
    /// With the rows of those that have been sealed.
    claimed: BTreeMap<SegmentNumber, Option<u16>>,
    entries: PackedMap<SegmentKey, SegmentEntry>,
    /// Keys whose entry, or lack of one, differs from the snapshot's.
    changed: BTreeSet<SegmentKey>,
    snapshot: Vec<TableChunk>,
    snapshot_id: SegmentNumber,
    /// No snapshot, stored or under way, lists a segment from here on.
    snapshot_limit: SegmentNumber,
    pins: BTreeMap<SegmentKey, Pin>,
    /// Live segments with strips that only the owner's checksums can judge. A sweep finds them again after a restart.
    doubted: BTreeSet<SegmentKey>,
    dying: Vec<SegmentKey>,
    dead: Vec<SegmentKey>,
    /// Of the newest checkpoint of this epoch that is durable.
    durable_floor: SegmentNumber,
    totals: Totals,
    /// The data units of the filed segments.
    holdings: BTreeMap<(GroupId, Kind), u64>,
    revision: u64,
}

fn references(entry: &SegmentEntry) -> References {
    match entry.usage {
        SegmentUse::Blocks { references, .. } => references,
        SegmentUse::Map(_) | SegmentUse::Summary => References::default(),
    }
}

impl State {
    fn put(&mut self, key: SegmentKey, entry: Option<SegmentEntry>) -> Option<SegmentEntry> {
        let old = match entry {
            Some(entry) => self.entries.insert(key, entry),
            None => self.entries.remove(&key),
        };
        let weigh = |entry: Option<SegmentEntry>| {
            entry.map(|entry| (references(&entry), u64::from(entry.data_units))).unwrap_or_default()
        };
        let (before, after) = (weigh(old), weigh(entry));
        self.totals.references = self.totals.references + u64::from(after.0.blocks) - u64::from(before.0.blocks);
        self.totals.referenced_bytes =
            self.totals.referenced_bytes + u64::from(after.0.bytes) - u64::from(before.0.bytes);
        self.totals.data_units = self.totals.data_units + after.1 - before.1;
        if let Some(entry) = &entry {
            *self.holdings.entry((key.group, kind(entry))).or_default() += after.1;
        }
        if let Some(old) = &old
            && let Entry::Occupied(mut units) = self.holdings.entry((key.group, kind(old)))
        {
            *units.get_mut() -= before.1;
            if *units.get() == 0 {
                units.remove();
            }
        }
        old
    }

    fn set(&mut self, key: SegmentKey, entry: SegmentEntry) {
        self.put(key, Some(entry));
        self.changed.insert(key);
    }

    fn remove(&mut self, key: SegmentKey) {
        assert!(!self.pins.contains_key(&key), "replay needs the pinned segment {}", key.number);
        let Some(entry) = self.put(key, None) else { return };
        if key.number < self.snapshot_limit {
            self.changed.insert(key);
        } else {
            self.changed.remove(&key);
        }
        self.doubted.remove(&key);
        self.dying.push(key);
        if let SegmentUse::Blocks { summary, .. } = entry.usage {
            self.remove(summary.address.segment);
        }
    }

    fn pin(&mut self, key: SegmentKey, records: &[SummaryRecord]) {
        let newest = records.iter().map(|record| record.sequence).max().unwrap_or_default();
        let bytes = records.iter().map(|record| record.stored.meta.bytes() as u64).sum();
        self.pins.insert(key, Pin { newest, blocks: records.len() as u64, bytes });
        self.totals.pinned_bytes += bytes;
        self.totals.pinned_blocks += records.len() as u64;
    }

    fn count_references(&mut self, key: SegmentKey, change: impl FnOnce(References) -> References) -> bool {
        let Some(mut entry) = self.entries.get(&key).copied() else { return false };
        if let SegmentUse::Blocks { references, .. } = &mut entry.usage {
            *references = change(*references);
        }
        self.set(key, entry);
        true
    }

    fn remove_if_unused(&mut self, key: SegmentKey) {
        let unused = |entry: &SegmentEntry| {
            matches!(entry.usage, SegmentUse::Blocks { references: References { blocks: 0, .. }, .. })
        };
        if !self.pins.contains_key(&key) && self.entries.get(&key).is_some_and(unused) {
            self.remove(key);
        }
    }
}

pub(crate) struct Ledger {
    state: RefCell<State>,
    changed: Rc<Signal>,
}

impl Ledger {
    /// Knows only what the root itself lists, until [`Ledger::load`] has been given the snapshot.
    pub(crate) fn new(root: &Root, epoch: Epoch, changed: Rc<Signal>) -> Rc<Self> {
        let TableRoot { snapshot_id, snapshot, changed: entries, removed, .. } = &root.table;
        let mut state = State {
            next: SegmentNumber { epoch, sequence: 0 },
            changed: removed.iter().copied().collect(),
            snapshot: snapshot.clone(),
            snapshot_id: *snapshot_id,
            snapshot_limit: *snapshot_id,
            // So that the epoch starts with a checkpoint of its own, whose floor the sweep can use.
            revision: 1,
            ..State::default()
        };
        entries.iter().chain(&root.pinned).for_each(|(key, entry)| state.set(*key, *entry));
        Rc::new(Self { state: RefCell::new(state), changed })
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.borrow_mut();
        state.revision += 1;
        self.changed.notify();
        change(&mut state)
    }

    pub(crate) fn load(&self, entries: Vec<(SegmentKey, SegmentEntry)>) {
        let mut state = self.state.borrow_mut();
        for (key, entry) in entries {
            if !state.changed.contains(&key) {
                state.put(key, Some(entry));
            }
        }
    }

    pub(crate) fn restore_pin(&self, key: SegmentKey, records: &[SummaryRecord]) {
        self.state.borrow_mut().pin(key, records);
    }

    /// Rises with every change that a checkpoint should record.
    pub(crate) fn revision(&self) -> u64 {
        self.state.borrow().revision
    }

    pub(crate) fn totals(&self) -> Totals {
        let state = self.state.borrow();
        Totals { pinned_segments: state.pins.len(), changed_segments: state.changed.len(), ..state.totals }
    }

    /// Whether a flush of the records before `sequence` would unpin a segment.
    pub(crate) fn has_pin_before(&self, sequence: Sequence) -> bool {
        self.state.borrow().pins.values().any(|pin| pin.newest < sequence)
    }

    /// Shows `visit` the data units of each kind of segment in each group.
    pub(crate) fn visit_holdings(&self, mut visit: impl FnMut(GroupId, Kind, u64)) {
        self.state.borrow().holdings.iter().for_each(|((group, kind), units)| visit(*group, *kind, *units));
    }

    /// A number that no segment will have, or `None` if the epoch has no more.
    pub(crate) fn take_number(&self) -> Option<SegmentNumber> {
        let next = &mut self.state.borrow_mut().next;
        Some(std::mem::replace(next, SegmentNumber { sequence: next.sequence.checked_add(1)?, ..*next }))
    }

    pub(crate) fn claim(self: &Rc<Self>) -> Option<Claim> {
        let number = self.take_number()?;
        self.state.borrow_mut().claimed.insert(number, None);
        Some(Claim::new(self.clone(), number))
    }

    /// The sweep for a shard that missed its seal may come before the segment is filed, and does not come again.
    pub(crate) fn note_sealed(&self, number: SegmentNumber, rows: u32) {
        self.state.borrow_mut().claimed.entry(number).and_modify(|sealed| *sealed = rows.try_into().ok());
    }

    pub(crate) fn adopt(self: &Rc<Self>, key: SegmentKey) -> Claim {
        self.state.borrow_mut().claimed.insert(key.number, None);
        let mut claim = Claim::new(self.clone(), key.number);
        claim.place(key.group);
        claim.keep();
        claim
    }

    /// A flush has put every record before `mapped_before` in a run, which has these references.
    pub(crate) fn note_flush(&self, added: &BTreeMap<SegmentKey, References>, mapped_before: Sequence) {
        self.change(|state| {
            for (key, count) in added {
                let filed = state.pins.contains_key(key) && state.count_references(*key, |old| old.plus(*count));
                assert!(filed, "the memtable refers to the unpinned segment {}", key.number);
            }
            let unpinned: Vec<_> = state.pins.extract_if(.., |_, pin| pin.newest < mapped_before).collect();
            for (key, pin) in unpinned {
                state.totals.pinned_blocks -= pin.blocks;
                state.totals.pinned_bytes -= pin.bytes;
                state.remove_if_unused(key);
            }
        });
    }

    /// A merge has replaced `runs`, and dropped these references. Some name segments that the cleaner has removed.
    pub(crate) fn note_merge(&self, dropped: &BTreeMap<SegmentKey, References>, runs: &[RunId]) {
        self.change(|state| {
            for (key, count) in dropped {
                state.count_references(*key, |old| old.minus(*count).expect("each reference was counted"));
                state.remove_if_unused(*key);
            }
            // A run's segments are numbered after its id.
            let first = SegmentKey { number: runs.iter().min().map_or(state.next, |run| run.0), group: GroupId(0) };
            let of_runs = |entry: &SegmentEntry| matches!(entry.usage, SegmentUse::Map(run) if runs.contains(&run));
            let pages: Vec<_> =
                state.entries.iter_from(first).filter(|(_, entry)| of_runs(entry)).map(|(key, _)| *key).collect();
            pages.into_iter().for_each(|key| state.remove(key));
        });
    }

    /// The map no longer leads to any block of this segment.
    pub(crate) fn remove_cleaned(&self, key: SegmentKey) {
        self.change(|state| state.remove(key));
    }

    /// Up to `limit` entries from `from` on, leaving out the pinned.
    pub(crate) fn unpinned(&self, from: SegmentKey, limit: usize) -> Vec<(SegmentKey, SegmentEntry)> {
        let state = self.state.borrow();
        let unpinned = state.entries.iter_from(from).filter(|(key, _)| !state.pins.contains_key(key));
        unpinned.take(limit).map(|(key, entry)| (*key, *entry)).collect()
    }

    pub(crate) fn any_pinned(&self, condition: impl Fn(SegmentKey, &SegmentEntry) -> bool) -> bool {
        let state = self.state.borrow();
        state.pins.keys().any(|key| state.entries.get(key).is_some_and(|entry| condition(*key, entry)))
    }

    pub(crate) fn entry(&self, key: SegmentKey) -> Option<SegmentEntry> {
        self.state.borrow().entries.get(&key).copied()
    }

    /// The table's part of a root, and its pinned segments.
    pub(crate) fn describe(&self) -> (TableRoot, Vec<(SegmentKey, SegmentEntry)>) {
        let state = self.state.borrow();
        let with_entry = |key: &SegmentKey| Some((*key, *state.entries.get(key)?));
        let table = TableRoot {
            floor: state.claimed.keys().next().copied().unwrap_or(state.next),
            snapshot_id: state.snapshot_id,
            snapshot: state.snapshot.clone(),
            changed: state.changed.iter().filter_map(with_entry).collect(),
            removed: state.changed.iter().filter(|key| state.entries.get(key).is_none()).copied().collect(),
        };
        (table, state.pins.keys().filter_map(with_entry).collect())
    }

    pub(crate) fn dying_count(&self) -> usize {
        self.state.borrow().dying.len()
    }

    /// A checkpoint with this floor, made when `dying` segments were dying, is durable.
    pub(crate) fn note_checkpoint(&self, floor: SegmentNumber, dying: usize) {
        let state = &mut *self.state.borrow_mut();
        state.durable_floor = floor;
        state.dead.extend(state.dying.drain(..dying));
    }

    pub(crate) fn has_dead(&self) -> bool {
        !self.state.borrow().dead.is_empty()
    }

    pub(crate) fn take_dead(&self) -> Vec<SegmentKey> {
        std::mem::take(&mut self.state.borrow_mut().dead)
    }

    /// Only once the snapshot is loaded.
    pub(crate) fn judge(&self, number: SegmentNumber) -> Verdict {
        let state = self.state.borrow();
        let first = state.entries.iter_from(SegmentKey { number, group: GroupId(0) }).next();
        if let Some((_, entry)) = first.filter(|(key, _)| key.number == number) {
            return Verdict::Filed(entry.rows);
        }
        let is_dying = state.dying.iter().any(|key| key.number == number);
        if state.snapshot.iter().any(|chunk| chunk.address.segment.number == number) {
            Verdict::Table
        } else if let Some(&Some(rows)) = state.claimed.get(&number) {
            Verdict::Filed(rows)
        } else if is_dying || state.claimed.contains_key(&number) || number >= state.next {
            Verdict::Leave
        } else if number < state.durable_floor {
            Verdict::Dead
        } else {
            Verdict::Stray
        }
    }

    /// Has a live segment written again, through the checksums of whatever refers to it.
    pub(crate) fn doubt(&self, number: SegmentNumber) {
        let found = {
            let state = self.state.borrow();
            let filed = state.entries.iter_from(SegmentKey { number, group: GroupId(0) }).next().map(|(key, _)| *key);
            let mut live = filed.into_iter().chain(state.snapshot.iter().map(|chunk| chunk.address.segment));
            live.find(|key| key.number == number && !state.doubted.contains(key) && state.doubted.len() < MAX_DOUBTED)
        };
        found.inspect(|key| self.change(|state| _ = state.doubted.insert(*key)));
    }

    pub(crate) fn is_doubted(&self, key: SegmentKey) -> bool {
        self.state.borrow().doubted.contains(&key)
    }

    /// Only among the filed ones.
    pub(crate) fn find_doubted(&self, condition: impl Fn(SegmentKey) -> bool) -> Option<SegmentKey> {
        let state = self.state.borrow();
        state.doubted.iter().copied().find(|key| state.entries.get(key).is_some() && condition(*key))
    }

    pub(crate) fn clear_doubt(&self, key: SegmentKey) {
        self.change(|state| _ = state.doubted.remove(&key));
    }

    /// The segment whose summary is in `holder`. It searches the whole table.
    pub(crate) fn summarized_in(&self, holder: SegmentKey) -> Option<(SegmentKey, SegmentEntry)> {
        let is_it = |entry: &SegmentEntry| matches!(entry.usage, SegmentUse::Blocks { summary, .. } if summary.address.segment == holder);
        let state = self.state.borrow();
        state
            .entries
            .iter_from(SegmentKey::default())
            .find(|(_, entry)| is_it(entry))
            .map(|(key, entry)| (*key, *entry))
    }

    /// The kinds of the filed segments that are doubted.
    pub(crate) fn doubted_kinds(&self) -> Vec<Kind> {
        let state = self.state.borrow();
        state.doubted.iter().filter_map(|key| state.entries.get(key).map(kind)).collect()
    }

    /// So that the floor rises.
    pub(crate) fn ask_for_checkpoint(&self) {
        self.change(|_| {});
    }

    pub(crate) fn snapshot(&self) -> (SegmentNumber, Vec<TableChunk>) {
        let state = self.state.borrow();
        (state.snapshot_id, state.snapshot.clone())
    }

    /// No root may be made until [`Ledger::finish_snapshot`] or [`Ledger::abort_snapshot`].
    pub(crate) fn begin_snapshot(&self, id: SegmentNumber) -> (Vec<(SegmentKey, SegmentEntry)>, BTreeSet<SegmentKey>) {
        let mut state = self.state.borrow_mut();
        state.snapshot_limit = id;
        (state.entries.iter().map(|(key, entry)| (*key, *entry)).collect(), std::mem::take(&mut state.changed))
    }

    pub(crate) fn abort_snapshot(&self, mut changed: BTreeSet<SegmentKey>) {
        self.state.borrow_mut().changed.append(&mut changed);
    }

    pub(crate) fn finish_snapshot(&self, id: SegmentNumber, chunks: Vec<(TableChunk, Claim)>) {
        let chunks = chunks.into_iter().map(|(chunk, claim)| (claim.hand_over(), chunk).1).collect();
        self.change(|state| {
            let old = std::mem::replace(&mut state.snapshot, chunks);
            for key in old.iter().map(|chunk| chunk.address.segment) {
                state.doubted.remove(&key);
                state.dying.push(key);
            }
            state.snapshot_id = id;
        });
    }
}
