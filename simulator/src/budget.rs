//! How much may be wrong at once, counted in failure domains.

use std::collections::BTreeSet;

use crate::Shape;

pub(crate) type Domains = BTreeSet<usize>;

#[derive(Clone, Default)]
pub(crate) struct Harm {
    /// Down, frozen, slow or cut off, with their data whole.
    pub(crate) away: Domains,
    /// Damaged or destroyed, and not known to be mended.
    pub(crate) damaged: Domains,
    /// Whether a journal may have silently lost its newest frame. That member then answers as one that never got the
    /// frame, so the others that have it must be there to be asked.
    pub(crate) journal_may_lie: bool,
}

impl Harm {
    fn domains(&self) -> usize {
        self.away.union(&self.damaged).count()
    }

    /// Whether no data may be lost, and no command fail. Any number of domains may be away.
    pub(crate) fn is_survivable(&self, shape: &Shape) -> bool {
        let counted = if self.journal_may_lie { self.domains() } else { self.damaged.len() };
        counted <= shape.tolerance()
    }

    /// Whether commands must also go on, in a cluster with so many domains.
    pub(crate) fn allows_progress(&self, shape: &Shape, domains: usize) -> bool {
        self.domains() <= shape.tolerance().min(domains.saturating_sub(shape.min_copies.into()))
    }
}
