//! Making one shard on this device from its group's other shards, or from an earlier holder's copy.

use std::{collections::BTreeSet, ops::Range};

use futures_util::future::join_all;
use varve_device::{DeviceError, Request, Seat, ShardId, StripCheck};
use varve_format::{ShardEntry, Standing};
use varve_io::AlignedBuf;
use varve_peer::{CallError, Strips};
use varve_types::{DeviceId, Generation, Group};

use crate::{
    Keeper, Throttle,
    row::{Circumstances, Strip, Trust, lacking, resolve},
};

/// A device that may have a shard of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Holder {
    pub(crate) slot: u8,
    pub(crate) device: DeviceId,
}

pub(crate) fn holders(group: &Group) -> impl Iterator<Item = Holder> + Clone {
    group.holders_by_slot().map(|(slot, device)| Holder { slot, device })
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum RebuildError {
    #[error("too few shards of a segment can be read")]
    TooFewShards,
    #[error(transparent)]
    Local(#[from] DeviceError),
}

#[derive(Default)]
pub(crate) struct Rebuilt {
    /// Strips that this device had wrong are right now.
    pub(crate) corrected: bool,
    /// Some strips are still known to be wrong.
    pub(crate) damaged: bool,
    pub(crate) standing: Standing,
}

pub(crate) struct Fetched {
    pub(crate) strips: Vec<Strip>,
    sealed_rows: Option<u32>,
    pub(crate) busy: bool,
    /// For each strip, whether some of it could not be read.
    gaps: Vec<bool>,
}

/// Where one shard's strips are sought, and what has come of it.
pub(crate) struct Search {
    pub(crate) id: ShardId,
    pub(crate) shard: ShardEntry,
    /// Of the map that `sources` are from.
    generation: Generation,
    /// In the order in which they are asked. One that fails is dropped.
    sources: Vec<Holder>,
    pub(crate) absent: Vec<Holder>,
    pub(crate) unheard: Vec<Holder>,
    /// A shard that was sealed after fewer rows shows that nothing refers to the rest.
    needed_rows: u32,
    is_busy: bool,
    /// Whether the shard is to be replaced only. If it is deleted meanwhile, nothing would delete it again.
    pub(crate) is_mend: bool,
}

impl Search {
    pub(crate) fn new(id: ShardId, shard: ShardEntry, generation: Generation, mut sources: Vec<Holder>) -> Self {
        // Different segments begin with different slots, so that all devices share the reading.
        let width = u32::from(shard.layout.scheme.width());
        sources.sort_by_key(|source| {
            (source.slot != shard.slot, (u32::from(source.slot) + id.number.sequence % width) % width)
        });
        let (absent, unheard) = Default::default();
        Self {
            id,
            shard,
            generation,
            sources,
            absent,
            unheard,
            needed_rows: shard.rows,
            is_busy: false,
            is_mend: false,
        }
    }
}

impl Keeper {
    /// Whether the cluster has not given up on it.
    pub(crate) fn is_awaited(&self, holder: &Holder) -> bool {
        self.peers.map().awaits(holder.device)
    }

    pub(crate) async fn fetch(&self, search: &Search, holder: Holder, rows: Range<u32>) -> Result<Fetched, CallError> {
        if holder.device != self.device() && self.peers.is_suspect(holder.device) {
            return Err(CallError::Unreachable("it has not answered lately".into()));
        }
        let seat = Seat { group: search.shard.group, slot: holder.slot, generation: search.generation };
        let Strips { strips, sealed_rows, busy } =
            self.peers.read_strips((holder.device, seat), search.id, search.shard.layout.strip, rows).await?;
        let gaps = strips.iter().map(|(_, check)| *check == StripCheck::Unreadable).collect();
        let strips = strips.into_iter().map(|(bytes, check)| Strip::checked(holder.slot, bytes, check));
        Ok(Fetched { strips: strips.collect(), sealed_rows, busy, gaps })
    }

    /// Asks no more holders than it takes to be sure of each row. Also returns this device's own strips, each with
    /// whether it has a gap.
    async fn gather_rows(&self, search: &mut Search, rows: Range<u32>) -> (Vec<Vec<Strip>>, Vec<(Strip, bool)>) {
        let ShardEntry { layout, slot, .. } = search.shard;
        let (mut found, mut own, mut unasked) = (vec![Vec::new(); rows.len()], Vec::new(), search.sources.clone());
        let mut answered = BTreeSet::new();
        search.is_busy = self.store.is_busy();
        loop {
            let needed = found.iter().take(search.needed_rows.saturating_sub(rows.start) as usize);
            let lacking = needed.map(|strips| lacking(layout.scheme, slot, strips)).max().unwrap_or(0);
            if lacking == 0 || unasked.is_empty() {
                return (found, own);
            }
            unasked.sort_by_key(|holder| holder.slot != slot && answered.contains(&holder.slot));
            let count = if unasked[0].slot == slot { 1 } else { lacking.min(unasked.len()) };
            let batch: Vec<_> = unasked.drain(..count).collect();
            let answers = join_all(batch.iter().map(|holder| self.fetch(search, *holder, rows.clone()))).await;
            for (holder, answer) in batch.into_iter().zip(answers) {
                let fetched = match answer {
                    Ok(fetched) => fetched,
                    Err(error) => {
                        search.sources.retain(|source| *source != holder);
                        if error == DeviceError::Absent.into() { &mut search.absent } else { &mut search.unheard }
                            .push(holder);
                        continue;
                    }
                };
                if holder.device == self.device() {
                    own = fetched.strips.iter().cloned().zip(fetched.gaps).collect();
                } else if fetched.strips.iter().any(|strip| strip.trust == Trust::Damaged)
                    && self.store.shard(search.id).is_none()
                {
                    drop(self.peers.call(holder.device, Request::SuspectShard { id: search.id }, Vec::new()));
                }
                answered.insert(holder.slot);
                search.is_busy |= fetched.busy;
                search.needed_rows = search.needed_rows.min(fetched.sealed_rows.unwrap_or(u32::MAX));
                found.iter_mut().zip(fetched.strips).for_each(|(row, strip)| row.push(strip));
            }
        }
    }

    /// Installs the result, unless the device has the shard already and this would not improve it. It must run to
    /// its end.
    pub(crate) async fn rebuild(&self, search: &mut Search) -> Result<Rebuilt, RebuildError> {
        let (shard, mut rebuilt) = (search.shard, Rebuilt::default());
        let _memory = self.throttle.reserve(shard.layout, shard.layout.scheme.width() + 1).await;
        let held = self.store.shard(search.id);
        if held.map_or(search.is_mend, |held| held != shard) {
            return Err(DeviceError::Closed.into());
        }
        let (mut draft, mut improves, mut next_row) = (self.store.draft(search.id, shard).await?, held.is_none(), 0);
        let mut harms = false;
        while next_row < shard.rows {
            let began = self.runtime().now();
            let step = Throttle::step_rows(shard.layout, search.is_busy || self.store.is_busy());
            let rows = next_row..shard.rows.min(next_row + step);
            next_row = rows.end;
            let (found, own) = self.gather_rows(search, rows.clone()).await;
            if held.is_some() && own.is_empty() && rows.start < search.needed_rows {
                return Err(DeviceError::Closed.into());
            }

            let heard_all = !search.unheard.iter().any(|holder| self.is_awaited(holder));
            let circumstances = Circumstances { is_sealed: shard.sealed, heard_all };
            let (mut strips, mut crcs) = (Vec::new(), Vec::new());
            for (nth, (row, found)) in rows.zip(&found).enumerate() {
                let strip = match row < search.needed_rows {
                    true => resolve(shard.layout.scheme, shard.slot, found, circumstances)
                        .ok_or(RebuildError::TooFewShards)?,
                    false => {
                        Strip::vouched(shard.slot, AlignedBuf::zeroed(shard.layout.strip.bytes() as usize).freeze())
                    }
                };
                if let Some((before, has_gap)) = own.get(nth).filter(|_| row < search.needed_rows) {
                    improves |= !before.is_vouched() && strip.is_vouched()
                        || before.trust == Trust::Damaged && strip.trust != Trust::Damaged
                        || strip.trust == Trust::Unknown && before.bytes != strip.bytes;
                    // The old sectors may be readable again one day, and zeros in their place never will.
                    harms |= *has_gap && strip.trust == Trust::Damaged;
                    rebuilt.corrected |= before.trust == Trust::Damaged || before.bytes != strip.bytes;
                }
                rebuilt.damaged |= strip.trust == Trust::Damaged;
                rebuilt.standing = rebuilt.standing.max(match strip.trust {
                    Trust::Guessed => Standing::Guessed,
                    Trust::Damaged => Standing::Doubtful,
                    Trust::Unknown if shard.sealed => Standing::Doubtful,
                    Trust::Unknown | Trust::Vouched(_) => Standing::Sound,
                });
                crcs.push(strip.stored_crc());
                strips.push(strip.bytes);
            }
            drop((found, own));
            draft.append(strips, &crcs).await?;
            self.throttle.after_step(began, search.is_busy).await;
        }
        if !harms && (improves || rebuilt.standing == Standing::Sound || rebuilt.standing < shard.standing) {
            draft.install(rebuilt.standing).await?;
        }
        Ok(rebuilt)
    }
}
