//! The block map: a memtable of recent changes over immutable, sorted runs, which are merged by size ratio.
//! Runs belong to layers, and only the top layer has a memtable.
//!
//! Nothing looks up what a write replaces. A block is found to be dead when a merge meets the newer entry.

mod builder;
mod cache;
mod lookup;
mod memtable;
mod merge;
mod page;
mod region;
mod scan;
mod tree;

pub(crate) use builder::{BuiltRun, RunBuilder};
pub(crate) use cache::PageCache;
pub(crate) use lookup::Located;
pub(crate) use memtable::{Found, Memtable};
pub(crate) use scan::Scan;
pub(crate) use tree::{Cut, CutKind, Tree, View};
use varve_format::{BlockNumber, Discard, Root, Run, RunId, Sequence, StoredBlock};

/// The memtable that a flush is writing.
pub(crate) struct Frozen {
    pub(crate) memtable: Memtable,
    /// It has the records before this one.
    pub(crate) before: Sequence,
    pub(crate) cut: Option<Cut>,
}

pub(crate) struct Map {
    pub(crate) active: Memtable,
    pub(crate) frozen: Option<Frozen>,
    pub(crate) tree: Tree,
    /// The runs that merges are reading.
    pub(crate) merging: Vec<RunId>,
    /// Records before this one are in the runs.
    pub(crate) mapped_before: Sequence,
    /// Those that are numbered and not yet in the runs. No summary has them, so the root does.
    pub(crate) discards: Vec<Discard>,
}

impl Map {
    pub(crate) fn new(root: &Root, discards: Vec<Discard>) -> Self {
        Self {
            active: Memtable::default(),
            frozen: None,
            tree: Tree::new(root.volume, root.layers.clone()),
            merging: Vec::new(),
            mapped_before: root.mapped_before,
            discards,
        }
    }

    /// Those of the top layer, newest first.
    pub(crate) fn runs(&self) -> &[Run] {
        &self.tree.layers().top().runs
    }

    /// Sets the records before `before` aside for a flush, unless a flush is unfinished.
    pub(crate) fn freeze(&mut self, before: Sequence) -> &mut Frozen {
        let active = &mut self.active;
        self.frozen.get_or_insert_with(|| Frozen { memtable: std::mem::take(active), before, cut: None })
    }

    pub(crate) fn is_merging(&self, run: &Run) -> bool {
        self.merging.contains(&run.id)
    }

    fn memtables(&self) -> impl Iterator<Item = &Memtable> {
        [&self.active].into_iter().chain(self.frozen.iter().map(|frozen| &frozen.memtable))
    }

    /// `None` if the runs have the block's newest state.
    pub(crate) fn recent(&self, block: BlockNumber) -> Option<Found> {
        self.memtables().find_map(|memtable| memtable.get(block))
    }

    pub(crate) fn memtable_entries(&self) -> u64 {
        self.memtables().map(Memtable::blocks).sum()
    }

    /// The journaled write `sequence` is durable in a segment, so its copy in memory can go.
    pub(crate) fn note_stored(&mut self, block: BlockNumber, sequence: Sequence, stored: StoredBlock) {
        match &mut self.frozen {
            Some(frozen) if sequence < frozen.before => frozen.memtable.note_stored(block, sequence, stored),
            _ => self.active.note_stored(block, sequence, stored),
        }
    }
}
