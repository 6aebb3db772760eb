//! With node affinity: copies, on this reactor's devices, of other nodes' shards that hosts read often.
//!
//! - A sealed shard never changes and its id is never reused, so no copy goes stale.
//! - Nothing rests on one. Its pages are checked like a shard's, it counts towards no redundancy, and it may go at any time.
//! - One that is in use is never dropped for another. So reads of more than fits cause no churn.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ops::Range,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use varve_device::{DeviceStore, Loan, Request, Seat, ShardId, StripCheck};
use varve_format::{MAX_ENTRY_UNITS, PAGE_BYTES, SegmentNumber, UNIT_BYTES};
use varve_io::AlignedBuf;
use varve_peer::{Peers, Strips};
use varve_types::{BLOCK_BYTES, DeviceId, Epoch, StripSize, VolumeId};

use crate::read::{Check, HEDGE_AFTER, Reader, Source, Span};

/// A copy here and at its device, and a count of reads, with their shares of the trees.
const ENTRY_BYTES: u64 = 320;
/// What is copied at a time, unless one strip is more. Hosts' commands take turns with these steps.
const STEP_BYTES: u32 = 256 << 10;
/// A copy is dropped when it has not been read for so many sweeps.
const UNREAD_SWEEPS: u8 = 60;

/// With the slot.
type Key = (ShardId, usize);

struct Kept {
    loan: Loan,
    unread_sweeps: Cell<u8>,
}

/// Of a shard that has no copy.
enum Demand {
    /// Halved at each sweep.
    Reads(u32),
    /// It could not be copied, and is left alone until the next sweep.
    Refused,
}

pub struct Copies {
    peers: Rc<Peers>,
    reads_before_copy: u32,
    /// For each of the two maps.
    most_entries: usize,
    kept: RefCell<BTreeMap<Key, Rc<Kept>>>,
    /// The counts start again when there are too many.
    demands: RefCell<BTreeMap<Key, Demand>>,
    /// Each device takes one copy at a time. `None` if that is no longer wanted.
    under_way: RefCell<BTreeMap<DeviceId, Option<Key>>>,
}

impl Copies {
    /// How often [`Copies::sweep`] is to be called.
    pub const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

    pub fn new(peers: Rc<Peers>, memory_bytes: u64, reads_before_copy: u32) -> Rc<Self> {
        let most_entries = usize::try_from(memory_bytes / ENTRY_BYTES).unwrap_or(usize::MAX);
        let (kept, demands, under_way) = Default::default();
        Rc::new(Self { peers, reads_before_copy, most_entries, kept, demands, under_way })
    }

    /// Drops those that are of no more use.
    pub fn sweep(&self) {
        let is_wanted = self.peers.map().node_affinity;
        self.kept.borrow_mut().retain(|_, kept| {
            kept.unread_sweeps.update(|sweeps| sweeps + 1);
            is_wanted && kept.loan.holds() && kept.unread_sweeps.get() <= UNREAD_SWEEPS
        });
        self.demands.borrow_mut().retain(|_, demand| {
            let Demand::Reads(count) = demand else { return false };
            *count /= 2;
            *count > 0
        });
    }

    /// Of the segments that it owns, whichever of its clones reads them.
    pub fn bytes_of(&self, volume: VolumeId) -> u64 {
        let kept = self.kept.borrow();
        let loans = kept.range(keys_of(volume)).map(|(_, kept)| &kept.loan);
        loans.filter(|loan| loan.holds()).map(|loan| u64::from(loan.bytes())).sum()
    }

    pub fn forget_volume(&self, volume: VolumeId) {
        self.forget(keys_of(volume));
    }

    pub(crate) fn forget_segment(&self, id: ShardId) {
        self.forget((id, 0)..(id, usize::MAX));
    }

    fn forget(&self, keys: Range<Key>) {
        self.kept.borrow_mut().extract_if(keys.clone(), |_, _| true).for_each(drop);
        self.demands.borrow_mut().extract_if(keys.clone(), |_, _| true).for_each(drop);
        self.under_way.borrow_mut().values_mut().for_each(|wanted| _ = wanted.take_if(|key| keys.contains(key)));
    }

    /// `None` if the span has to be read from its shard.
    pub(crate) async fn read(self: &Rc<Self>, source: Source<'_>, span: Span, check: Check<'_>) -> Option<Bytes> {
        let (key, is_for_host) = ((source.id, span.slot), source.reader == Reader::Host);
        let Some(kept) = self.kept.borrow().get(&key).cloned() else {
            if is_for_host {
                self.count_read(source, span.slot);
            }
            return None;
        };
        let read = self.peers.read_loan(&kept.loan, (span.offset, span.pages * BLOCK_BYTES), HEDGE_AFTER).await?;
        let good = read.ok().filter(|bytes| bytes.chunks(PAGE_BYTES).enumerate().all(|(nth, page)| check(nth, page)));
        if good.is_none() {
            self.kept.borrow_mut().remove(&key);
        } else if is_for_host {
            kept.unread_sweeps.set(0);
        }
        good
    }

    fn count_read(self: &Rc<Self>, source: Source<'_>, slot: usize) {
        let (key, holder) = ((source.id, slot), source.group.slots[slot].device);
        if self.peers.is_on_this_node(holder) {
            return;
        }
        let mut demands = self.demands.borrow_mut();
        if demands.len() >= self.most_entries {
            demands.clear();
        }
        let Demand::Reads(count) = demands.entry(key).or_insert(Demand::Reads(0)) else { return };
        *count = count.saturating_add(1);
        if *count < self.reads_before_copy || self.peers.is_suspect(holder) || self.idle_lenders().next().is_none() {
            return;
        }
        // Until it has succeeded.
        demands.insert(key, Demand::Refused);
        let Some(lender) = self.lender_for(key) else { return };
        let (copies, device) = (self.clone(), lender.label().device);
        let (from, strip) = ((holder, source.seat(slot)), source.group.layout.strip);
        self.under_way.borrow_mut().insert(device, Some(key));
        self.peers.runtime().spawn(async move {
            let loan = copies.fetch(&lender, key.0, from, strip).await;
            if let Some((key, loan)) = copies.under_way.borrow_mut().remove(&device).flatten().zip(loan) {
                copies.kept.borrow_mut().insert(key, Rc::new(Kept { loan, unread_sweeps: Cell::new(0) }));
                copies.demands.borrow_mut().remove(&key);
            }
        });
    }

    /// Those that have room to lend, and are making no copy.
    fn idle_lenders(&self) -> impl Iterator<Item = &Rc<DeviceStore>> {
        let is_busy = |store: &DeviceStore| self.under_way.borrow().contains_key(&store.label().device);
        self.peers.lenders().filter(move |store| !is_busy(store) && store.lendable_bytes() > 0)
    }

    fn lender_for(&self, key: Key) -> Option<Rc<DeviceStore>> {
        let under_way = self.under_way.borrow();
        if self.kept.borrow().len() + under_way.len() >= self.most_entries
            || under_way.values().any(|it| *it == Some(key))
        {
            return None;
        }
        let fit = self.idle_lenders().filter(|store| self.peers.is_in_service(store.label().device));
        fit.max_by_key(|store| store.lendable_bytes()).cloned()
    }

    /// `None` unless the shard is sealed, has checksums that its strips match, and fits.
    async fn fetch(
        &self,
        lender: &Rc<DeviceStore>,
        id: ShardId,
        from: (DeviceId, Seat),
        strip: StripSize,
    ) -> Option<Loan> {
        let rows = self.peers.read_strips(from, id, strip, 0..1).await.ok()?.sealed_rows?;
        let bytes = rows.checked_mul(strip.bytes()).filter(|bytes| *bytes <= MAX_ENTRY_UNITS * UNIT_BYTES)?;
        let (mut draft, step) = (lender.draft_loan(bytes)?, (STEP_BYTES / strip.bytes()).max(1));
        for first in (0..rows).step_by(step as usize) {
            let wanted = first..rows.min(first + step);
            let Strips { strips, .. } = self.peers.read_strips(from, id, strip, wanted.clone()).await.ok()?;
            let is_sound = |(bytes, check): &(Bytes, StripCheck)| *check == StripCheck::Crc(crc32fast::hash(bytes));
            if strips.len() != wanted.len() || !strips.iter().all(is_sound) {
                drop(self.peers.call(from.0, Request::SuspectShard { id }, Vec::new()));
                return None;
            }
            draft.append(AlignedBuf::gather(strips.iter().map(|(bytes, _)| &bytes[..])).freeze()).await.ok()?;
        }
        Some(draft.finish())
    }
}

fn keys_of(volume: VolumeId) -> Range<Key> {
    let last = SegmentNumber { epoch: Epoch(u32::MAX), sequence: u32::MAX };
    (ShardId { volume, number: SegmentNumber::default() }, 0)..(ShardId { volume, number: last }, usize::MAX)
}
