//! Keeping the stream supplied with open segments, ahead of the writes that need them.

use std::{rc::Rc, time::Duration};

use varve_device::Priority;
use varve_format::Content;
use varve_io::Time;
use varve_segment::CreateError;

use super::Filling;
use crate::{
    StorageError,
    head::{BLOCKED_AFTER, Head},
};

const RETRY: Duration = Duration::from_millis(20);
/// A smaller segment wastes more of its room, so it is settled for only after this many refusals in a row.
const REFUSALS_BEFORE_SHRINKING: u64 = 8;

#[derive(Default)]
pub(crate) struct Supply {
    /// The most blocks that a waiting write has asked for since the last attempt began.
    wanted: u64,
    /// Each segment is twice as large as the one before, so a volume that writes little ties up little.
    units: u32,
    /// When less room than this is left, the next segment is created ahead of need.
    low_water: u64,
    pub(super) creating: bool,
    /// Counts the attempts, made for waiting writes, that found no space.
    pub(crate) failures: u64,
    starved_since: Option<Time>,
    /// Since when writes have waited because too few devices answer.
    blocked_since: Option<Time>,
}

impl Supply {
    pub(crate) fn is_starved(&self) -> bool {
        self.starved_since.is_some()
    }

    pub(crate) fn is_blocked(&self, now: Time) -> bool {
        self.blocked_since.is_some_and(|since| now - since >= BLOCKED_AFTER)
    }

    pub(crate) fn rest(&mut self) {
        (self.units, self.low_water, self.wanted, self.starved_since, self.blocked_since) = (0, 0, 0, None, None);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    /// Admitted blocks lost their room to a failure or an early seal.
    Promised,
    Waiting,
    Ahead,
}

impl Head {
    /// Sets room aside for a write, or asks for more.
    pub(crate) fn reserve(&self, blocks: u64) -> bool {
        let mut stream = self.stream.borrow_mut();
        let fits = stream.promised + blocks <= stream.room();
        if fits {
            stream.promised += blocks;
        } else {
            stream.supply.wanted = stream.supply.wanted.max(blocks);
            self.signals.supply.notify();
        }
        fits
    }

    /// Whether a write that began to wait at `failures_before` should give up. It always gets one fresh attempt.
    pub(crate) fn has_run_out_of_room(&self, failures_before: u64) -> bool {
        let supply = &self.stream.borrow().supply;
        let waited = |since| self.runtime().now() - since >= self.resources.tuning.full_patience;
        supply.failures > failures_before && supply.starved_since.is_some_and(waited)
    }

    fn need(&self) -> Option<Need> {
        let stream = self.stream.borrow();
        match stream.room().checked_sub(stream.promised) {
            None => Some(Need::Promised),
            Some(spare) if spare < stream.supply.wanted => Some(Need::Waiting),
            Some(spare) => (spare < stream.supply.low_water && !self.chores.is_idle()).then_some(Need::Ahead),
        }
    }

    pub(crate) async fn supply_segments(self: Rc<Self>) {
        loop {
            let need = self.signals.supply.wait_for(|| self.need()).await;
            let (units, missing) = {
                let mut stream = self.stream.borrow_mut();
                (stream.supply.creating, stream.supply.wanted) = (true, 0);
                (stream.supply.units.clamp(1, self.segment_units()), stream.promised.saturating_sub(stream.room()))
            };
            let mut created = self.create_segment(Content::Blocks, Priority::Client, self.segment_pages(units)).await;
            if need == Need::Promised && created.is_err() {
                let pages = self.pages_to_stream(missing).min(self.segment_pages(self.segment_units()));
                created = self.create_segment(Content::Blocks, Priority::Maintenance, pages).await;
            }
            let failed = created.is_err();
            self.note_supply(need, units, created.map(|(segment, claim)| Filling::start(&self, segment, claim)));
            if failed {
                self.runtime().sleep(RETRY).await;
                // Writes that still wait ask again.
                self.signals.admission.notify();
            }
        }
    }

    fn note_supply(&self, need: Need, units: u32, created: Result<Rc<Filling>, StorageError>) {
        let mut stream = self.stream.borrow_mut();
        let supply = &mut stream.supply;
        (supply.creating, supply.low_water) = (false, 0);
        let is_blocked = matches!(&created, Err(error) if *error != CreateError::NoSpace.into()) && need != Need::Ahead;
        supply.blocked_since = is_blocked.then(|| supply.blocked_since.unwrap_or(self.runtime().now()));
        match created {
            Ok(segment) => {
                if need != Need::Promised {
                    (supply.units, supply.low_water, supply.starved_since) =
                        (units * 2, segment.room() as u64 / 2, None);
                }
                stream.segments.push(segment);
            }
            Err(StorageError::Create(CreateError::NoSpace)) if need != Need::Ahead => {
                supply.starved_since.get_or_insert(self.runtime().now());
                supply.failures += 1;
                if supply.failures.is_multiple_of(REFUSALS_BEFORE_SHRINKING) {
                    supply.units = units / 2;
                }
            }
            Err(error) => tracing::debug!(volume = %self.id, %error, "the stream gets no segment"),
        }
        drop(stream);
        self.wake_pump();
        self.signals.admission.notify();
        self.signals.chores.notify();
    }
}
