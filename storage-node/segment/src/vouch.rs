//! Giving a segment's shards their checksums back, where a restart has taken them.
//!
//! Shards that disagree cannot tell among themselves which is right. The owner can, as it has a check for each page
//! that is in use. For each row it finds k strips that pass those checks, and tells every device what follows from them.

use bytes::Bytes;
use futures_util::future::join_all;
use itertools::Itertools;
use varve_device::{DeviceError, Request, Response, Seat, ShardId, StripCheck};
use varve_format::{PAGE_BYTES, SegmentKey};
use varve_peer::CallError;
use varve_types::{DeviceId, Layout, VolumeId};

use crate::{ReadError, SegmentStore, decode, pages_per_row, read::Check};

/// Read from each device at a time, unless one strip is more.
const STEP_BYTES: u32 = 128 << 10;

#[derive(Clone)]
struct Strip {
    slot: usize,
    bytes: Bytes,
    /// It matches a checksum that its device has.
    is_vouched: bool,
}

impl SegmentStore {
    /// Those that the cluster has not given up.
    fn awaited_holders(&self, key: SegmentKey) -> Vec<(DeviceId, Seat)> {
        let map = self.peers.map();
        let Some(group) = map.groups.get(&key.group) else { return Vec::new() };
        let seat = |slot| Seat { group: key.group, slot, generation: group.generation };
        let holders = group.slots.iter().zip(0..).flat_map(|(it, slot)| it.holders().map(move |it| (it, seat(slot))));
        holders.filter(|(device, _)| map.devices.get(device).is_none_or(|device| !device.condemned)).collect()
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
        let mut reply =
            match self.peers.call(device, Request::ReadStrips { id, seat, first_row, rows }, Vec::new()).await {
                Err(CallError::Device(DeviceError::Absent)) => return Ok(None),
                outcome => outcome?,
            };
        let strip_bytes = layout.strip.bytes() as usize;
        match reply.response {
            Response::Strips { checks, sealed_rows: Some(sealed_rows), .. }
                if reply.payload.len() == checks.len() * strip_bytes =>
            {
                let strip = |check| {
                    let bytes = reply.payload.split_to(strip_bytes);
                    Strip {
                        slot: seat.slot.into(),
                        is_vouched: check == StripCheck::Crc(crc32fast::hash(&bytes)),
                        bytes,
                    }
                };
                Ok(Some((sealed_rows, checks.into_iter().map(strip).collect())))
            }
            _ => Err(CallError::unexpected()),
        }
    }
}

/// A checksum for each slot of one row. `check` is given the number of a page in the row.
///
/// Where a page that is not in use has rotted, several answers pass `check`. Strips that have a checksum already must
/// all keep it, or a repair would later decode from a mixture of two answers.
fn right_crcs(layout: Layout, strips: &[&Strip], check: Check<'_>) -> Option<Vec<u32>> {
    let (k, strip_bytes) = (usize::from(layout.scheme.data()), layout.strip.bytes() as usize);
    let bases = strips.iter().combinations(k).filter(|basis| basis.iter().map(|strip| strip.slot).all_unique());
    bases.into_iter().find_map(|basis| {
        let known: Vec<_> = basis.iter().map(|strip| (strip.slot, &strip.bytes[..])).collect();
        let strip_of = |slot| match basis.iter().find(|strip| strip.slot == slot) {
            Some(strip) => strip.bytes.clone(),
            None => {
                let mut bytes = vec![0; strip_bytes];
                decode(&known, slot, &mut bytes);
                bytes.into()
            }
        };
        let row: Vec<Bytes> = (0..layout.scheme.width().into()).map(strip_of).collect();
        let mut pages = row[..k].iter().flat_map(|strip| strip.chunks(PAGE_BYTES)).enumerate();
        let is_right = pages.all(|(nth, page)| check(nth, page))
            && strips.iter().all(|strip| !strip.is_vouched || strip.bytes == row[strip.slot]);
        is_right.then(|| row.iter().map(|strip| crc32fast::hash(strip)).collect())
    })
}

#[cfg(test)]
mod tests {
    use varve_types::StripSize;

    use super::*;

    /// One letter for each slot of 2+1: vouched, unknown, wrong or gone. Gives the slots whose checksums differ from
    /// those of what was written.
    fn differing(slots: &str, used_pages: &[usize]) -> Option<Vec<usize>> {
        let layout = Layout { scheme: "2+1".parse().unwrap(), strip: StripSize::new(4096).unwrap() };
        let mut written = [vec![7; PAGE_BYTES], vec![9; PAGE_BYTES], vec![0; PAGE_BYTES]];
        let (data, parity) = written.split_at_mut(2);
        decode(&[(0, &data[0][..]), (1, &data[1][..])], 2, &mut parity[0]);
        let strip = |(slot, letter): (usize, char)| {
            let mut bytes = written[slot].clone();
            bytes[slot] ^= u8::from(letter == 'w');
            (letter != '-').then(|| Strip { slot, bytes: bytes.into(), is_vouched: letter == 'v' })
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
        assert_eq!(differing("uwv", &[0]), Some(vec![]));
    }
}
