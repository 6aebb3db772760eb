//! Finding what was stored under duress, to have it written again properly. These only look.
//!
//! That is whatever lies in a narrower group than a writer would choose now, or in one of a scheme that the volume no
//! longer has. It is also each segment that was cut short,
//! which shows in its summary being in another. Its devices may have restarted before they sealed it, and then only
//! the map's checksums can tell its sound strips from damaged ones. The same goes for any segment of which a sweep has
//! found a doubtful shard.

use varve_format::{RunId, SegmentEntry, SegmentKey, SegmentUse};
use varve_peer::Stamp;
use varve_segment::is_narrower;
use varve_types::{GroupId, Scheme};

use super::policy::BLOCKS_PER_UNIT;
use crate::{head::Head, ledger::Kind};

#[derive(Clone, Copy, Default)]
pub(super) struct Makeshift {
    /// The ledger's revision and the cluster's state for which this holds.
    as_of: Option<(u64, Stamp)>,
    /// What a writer would choose now. Without one, nothing can be rewritten.
    best: Option<Scheme>,
    pub(super) blocks: bool,
    /// Some of those blocks are in a pinned segment.
    pub(super) pinned: bool,
    pub(super) run: Option<RunId>,
    pub(super) table: bool,
}

impl Head {
    fn is_narrower_than(&self, group: GroupId, scheme: Scheme) -> bool {
        self.resources.segments.layout_of(group).is_some_and(|layout| is_narrower(layout.scheme, scheme))
    }

    fn is_ill_coded(&self, group: GroupId, best: Scheme) -> bool {
        let wanted = self.layout.scheme;
        let exceeds = |scheme: Scheme| scheme.data() > wanted.data() || scheme.parity() > wanted.parity();
        let scheme = self.resources.segments.layout_of(group).map(|layout| layout.scheme);
        scheme.is_some_and(|scheme| is_narrower(scheme, best) || exceeds(scheme))
    }

    pub(super) fn makeshift(&self) -> Makeshift {
        let as_of = Some((self.ledger.revision(), self.resources.peers.stamp()));
        if self.chores.makeshift.get().as_of != as_of {
            let mut found =
                Makeshift { as_of, best: self.resources.segments.best_scheme(&self.spec()), ..Makeshift::default() };
            if let Some(best) = found.best {
                let tree = &self.map.borrow().tree;
                let is_changeable = |id: RunId| tree.changeable().flat_map(|it| &it.runs).any(|run| run.id == id);
                self.ledger.visit_holdings(|group, kind, _| match kind {
                    Kind::Summary => found.blocks = true,
                    _ if !self.is_ill_coded(group, best) => {}
                    Kind::Blocks => found.blocks = true,
                    Kind::Map(run) => found.run = found.run.or_else(|| Some(run).filter(|run| is_changeable(*run))),
                });
                for kind in self.ledger.doubted_kinds() {
                    match kind {
                        Kind::Blocks | Kind::Summary => found.blocks = true,
                        Kind::Map(run) => found.run = found.run.or_else(|| Some(run).filter(|run| is_changeable(*run))),
                    }
                }
                found.pinned =
                    found.blocks && self.ledger.any_pinned(|key, entry| self.is_worse_than(best, key, entry));
                let mut table = self.ledger.snapshot().1.into_iter().map(|chunk| chunk.address.segment);
                found.table = table.any(|key| self.is_ill_coded(key.group, best) || self.ledger.is_doubted(key));
            }
            self.chores.makeshift.set(found);
        }
        self.chores.makeshift.get()
    }

    /// For a segment of blocks.
    pub(super) fn is_makeshift(&self, key: SegmentKey, entry: &SegmentEntry) -> bool {
        self.makeshift().best.is_some_and(|best| self.is_worse_than(best, key, entry))
    }

    fn is_worse_than(&self, best: Scheme, key: SegmentKey, entry: &SegmentEntry) -> bool {
        let was_cut_short = matches!(entry.usage, SegmentUse::Blocks { summary, .. } if summary.address.segment != key);
        was_cut_short || self.ledger.is_doubted(key) || self.is_ill_coded(key.group, best)
    }

    /// In groups narrower than the volume's scheme.
    pub(crate) fn narrow_units(&self) -> u64 {
        self.units_where(|group| self.is_narrower_than(group, self.layout.scheme))
    }

    pub(super) fn lacks_parity(&self) -> bool {
        let parity = |group| self.resources.segments.layout_of(group).map(|layout| layout.scheme.parity());
        self.units_where(|group| parity(group).is_some_and(|parity| parity < self.layout.scheme.parity())) > 0
    }

    /// In groups of any other scheme than the volume's.
    pub(super) fn miscoded_units(&self) -> u64 {
        self.units_where(|group| self.is_ill_coded(group, self.layout.scheme))
    }

    /// None for a volume without parity, where a node's own devices decide the width.
    fn units_where(&self, counts: impl Fn(GroupId) -> bool) -> u64 {
        if self.layout.scheme.parity() == 0 {
            return 0;
        }
        let mut sum = 0;
        self.ledger.visit_holdings(|group, _, units| sum += if counts(group) { units } else { 0 });
        let table = self.ledger.snapshot().1.into_iter().filter(|chunk| counts(chunk.address.segment.group));
        sum + table.map(|chunk| u64::from(chunk.pages).div_ceil(BLOCKS_PER_UNIT)).sum::<u64>()
    }
}
