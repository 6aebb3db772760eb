//! Giving a segment's shards their checksums back, where a restart has taken them.
//!
//! Shards that disagree cannot tell among themselves which is right. The owner can, as it has a check for each page
//! that is in use. For each row it finds k strips that pass those checks, and tells every device what follows from them.

use bytes::Bytes;
use futures_util::future::join_all;
use itertools::Itertools;
use varve_device::{DeviceError, Request, Seat, ShardId, StripCheck};
use varve_format::{PAGE_BYTES, SegmentKey};
use varve_peer::{CallError, Strips};
use varve_types::{DeviceId, Layout, VolumeId};

use crate::{ReadError, SegmentStore, decode, pages_per_row, read::Check};

/// Read from each device at a time, unless one strip is more.
const STEP_BYTES: u32 = 128 << 10;

/// How many choices of k strips are tried for one row. That is all of them up to 8+3.
const MAX_BASES: usize = 192;

struct Strip {
    slot: usize,
    bytes: Bytes,
    /// The checksum that its device has for it.
    stored_crc: Option<u32>,
}

impl SegmentStore {
    /// Those that the cluster has not given up.
    fn awaited_holders(&self, key: SegmentKey) -> Vec<(DeviceId, Seat)> {
        let map = self.peers.map();
        let Some(group) = map.groups.get(&key.group) else { return Vec::new() };
        let seat = |slot| Seat { group: key.group, slot, generation: group.generation };
        group
            .holders_by_slot()
            .filter(|(_, device)| map.awaits(*device))
            .map(|(slot, device)| (device, seat(slot)))
            .collect()
    }

    /// One that is away may have checksums of its own, which the outcome must not contradict.
    pub fn can_vouch(&self, key: SegmentKey) -> bool {
        self.awaited_holders(key).iter().all(|(device, _)| !self.peers.is_suspect(*device))
    }

    /// `check` is given the number of a page in the segment, and passes any that is not in use. The first `rows` hold
    /// all that are.
    pub async fn vouch(&self, volume: VolumeId, key: SegmentKey, rows: u32, check: Check<'_>) -> Result<(), ReadError> {
        let (id, unavailable) = (ShardId { volume, number: key.number }, ReadError::Unavailable(key.number));
        let (layout, holders) = (self.layout_of(key.group).ok_or(unavailable)?, self.awaited_holders(key));
        let step = (STEP_BYTES / layout.strip.bytes()).max(1);
        let (mut crcs, mut end, mut first_row) = (Vec::new(), rows, 0);
        while first_row < end {
            let fetches = holders.iter().map(|holder| self.strips(id, *holder, layout, (first_row, step)));
            let shards: Vec<_> = join_all(fetches).await.into_iter().try_collect().map_err(|_| unavailable)?;
            // Shards may have been sealed after more rows than are in use, and those need checksums too.
            end = shards.iter().flatten().map(|(sealed_rows, _)| *sealed_rows).min().unwrap_or(0).max(rows);
            for (nth, row) in (first_row..end.min(first_row + step)).enumerate() {
                let strips: Vec<_> = shards.iter().flatten().filter_map(|(_, strips)| strips.get(nth)).collect();
                let first_page = (row * pages_per_row(layout)) as usize;
                let right = right_crcs(layout, &strips, &|nth, page| check(first_page + nth, page));
                crcs.push(right.ok_or(ReadError::Lost(key.number))?);
                self.peers.runtime().give_way().await;
            }
            first_row += step;
        }
        // Twice: a device that has a strip to mend can do that only once the others have their checksums.
        for _ in 0..2 {
            let tell = |&(device, seat): &(DeviceId, Seat)| {
                let strip_crcs = crcs.iter().map(|row| row[usize::from(seat.slot)]).collect();
                self.peers.call(device, Request::VouchForShard { id, seat, strip_crcs }, Vec::new())
            };
            let outcomes = join_all(holders.iter().map(tell)).await;
            if !outcomes.iter().all(|outcome| matches!(outcome, Ok(_) | Err(CallError::Device(DeviceError::Absent)))) {
                return Err(unavailable);
            }
        }
        Ok(())
    }

    /// With the rows that the shard has. `None` if the device has no such shard, and an error if it is still open.
    async fn strips(
        &self,
        id: ShardId,
        (device, seat): (DeviceId, Seat),
        layout: Layout,
        (first_row, rows): (u32, u32),
    ) -> Result<Option<(u32, Vec<Strip>)>, CallError> {
        let strip = |(bytes, check)| {
            let stored_crc = if let StripCheck::Crc(crc) = check { Some(crc) } else { None };
            Strip { slot: seat.slot.into(), bytes, stored_crc }
        };
        match self.peers.read_strips((device, seat), id, layout.strip, first_row..first_row + rows).await {
            Ok(Strips { strips, sealed_rows: Some(rows), .. }) => {
                Ok(Some((rows, strips.into_iter().map(strip).collect())))
            }
            Err(CallError::Device(DeviceError::Absent)) => Ok(None),
            Err(error) => Err(error),
            Ok(_) => Err(CallError::unexpected()),
        }
    }
}

/// A checksum for each slot of one row. `check` is given the number of a page in the row.
///
/// Where a page that is not in use has rotted, several answers pass `check`, and a repair must never decode from a mixture
/// of two. So a strip that matches its checksum keeps it, and an answer that one more slot bears out is preferred.
fn right_crcs(layout: Layout, strips: &[&Strip], check: Check<'_>) -> Option<Vec<u32>> {
    let (k, strip_bytes) = (usize::from(layout.scheme.data()), layout.strip.bytes() as usize);
    let passes = |slot: usize, bytes: &[u8]| {
        slot >= k
            || (slot * strip_bytes / PAGE_BYTES..).zip(bytes.chunks(PAGE_BYTES)).all(|(nth, page)| check(nth, page))
    };
    let own_crcs: Vec<_> = strips.iter().map(|strip| crc32fast::hash(&strip.bytes)).collect();
    // With the number of slots that bear it out.
    let answer = |basis: Vec<&Strip>| {
        let known: Vec<_> = basis.iter().map(|strip| (strip.slot, &strip.bytes[..])).collect();
        let crc_of = |slot| match basis.iter().find(|strip| strip.slot == slot) {
            Some(strip) => Some(crc32fast::hash(&strip.bytes)),
            None => {
                let mut bytes = vec![0; strip_bytes];
                decode(&known, slot, &mut bytes);
                passes(slot, &bytes).then(|| crc32fast::hash(&bytes))
            }
        };
        let crcs: Vec<u32> = (0..layout.scheme.width().into()).map(crc_of).collect::<Option<_>>()?;
        let all = || strips.iter().zip(own_crcs.iter().copied());
        let overrules = all().any(|(strip, own)| strip.stored_crc == Some(own) && own != crcs[strip.slot]);
        let agreeing = all().filter(|(strip, own)| [Some(*own), strip.stored_crc].contains(&Some(crcs[strip.slot])));
        let support = agreeing.unique_by(|(strip, _)| strip.slot).count();
        (!overrules).then_some((support, crcs))
    };

    let fit: Vec<_> = strips.iter().copied().filter(|strip| passes(strip.slot, &strip.bytes)).collect();
    // Leaving out each in turn finds a single wrong one soonest.
    let likely = fit.iter().copied().take(k + 1).combinations(k);
    let bases = likely.chain(fit.iter().copied().combinations(k)).take(MAX_BASES);
    let mut best = None;
    for (support, crcs) in bases.filter(|basis| basis.iter().map(|strip| strip.slot).all_unique()).filter_map(answer) {
        if support > k {
            return Some(crcs);
        }
        best.get_or_insert(crcs);
    }
    best
}

#[cfg(test)]
mod tests {
    use varve_types::StripSize;

    use super::*;

    /// One letter for each slot of 2+1: vouched, unknown, wrong, damaged under its checksum, or gone.
    /// Gives the slots whose checksums differ from
    /// those of what was written.
    fn differing(slots: &str, used_pages: &[usize]) -> Option<Vec<usize>> {
        let layout = Layout { scheme: "2+1".parse().unwrap(), strip: StripSize::new(4096).unwrap() };
        let mut written = [vec![7; PAGE_BYTES], vec![9; PAGE_BYTES], vec![0; PAGE_BYTES]];
        let (data, parity) = written.split_at_mut(2);
        decode(&[(0, &data[0][..]), (1, &data[1][..])], 2, &mut parity[0]);
        let strip = |(slot, letter): (usize, char)| {
            let mut bytes = written[slot].clone();
            let stored_crc = matches!(letter, 'v' | 'd').then(|| crc32fast::hash(&bytes));
            bytes[slot] ^= u8::from(matches!(letter, 'w' | 'd'));
            (letter != '-').then(|| Strip { slot, bytes: bytes.into(), stored_crc })
        };
        let strips: Vec<_> = slots.chars().enumerate().filter_map(strip).collect();
        let check = |nth, page: &[u8]| !used_pages.contains(&nth) || page == written[nth];
        let crcs = right_crcs(layout, &strips.iter().collect_vec(), &check)?;
        Some((0..3).filter(|slot| crcs[*slot] != crc32fast::hash(&written[*slot])).collect())
    }

    #[test]
    fn the_owners_checks_find_the_wrong_strip_and_never_overrule_a_checksum() {
        for slots in ["uuu", "wuu", "uwu", "uuw", "-uu", "vwu"] {
            assert_eq!(differing(slots, &[0, 1]), Some(vec![]), "{slots}");
        }
        for slots in ["wwu", "w-u", "u--"] {
            assert_eq!(differing(slots, &[0, 1]), None, "{slots}");
        }
        assert_eq!(differing("uwu", &[0]), Some(vec![1, 2]), "an unused page may be anything");
        for slots in ["uwv", "udu"] {
            assert_eq!(differing(slots, &[0]), Some(vec![]), "{slots}");
        }
    }
}
