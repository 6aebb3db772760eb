//! Which shards a device has, in memory. It grows with the data stored, so an entry is small.

use std::collections::BTreeMap;

use varve_format::{Content, SHARD_HEADER_BYTES, SegmentNumber, ShardEntry, Standing, UNIT_BYTES};
use varve_types::{Generation, GroupId, Layout, PackedMap, VolumeId};

use crate::{DeviceError, Seat, ShardId, ShardPage, ShardState, space::Units, table::EntryIndex};

/// One step of a walk looks at no more shards than the first, and lists no more than the second.
const PAGE_SEARCH: usize = 16_384;
const PAGE_SHARDS: usize = 1024;
/// The superblocks' unit, with which no shard begins.
const SCATTERED: u32 = 0;

#[derive(Clone, Copy)]
struct Placement {
    index: EntryIndex,
    first_unit: u32,
    /// Of all its strips together.
    bytes: u32,
    group: GroupId,
    generation: Generation,
    slot: u8,
    content: Content,
    sealed: bool,
    standing: Standing,
}

const _: () = assert!(size_of::<Placement>() == 24);

/// All that the table says of a shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stored {
    pub(crate) index: EntryIndex,
    pub(crate) shard: ShardEntry,
    pub(crate) units: Units,
}

#[derive(Default)]
pub(crate) struct ShardIndex {
    placements: BTreeMap<VolumeId, PackedMap<SegmentNumber, Placement>>,
    scattered: BTreeMap<EntryIndex, Units>,
    /// For each slot that has shards here, the group's layout and the units that they take.
    seats: BTreeMap<(GroupId, u8), (Layout, u64)>,
}

impl ShardIndex {
    /// False if the shard is known already, or its group's other shards have another layout.
    pub(crate) fn accepts(&self, id: ShardId, shard: &ShardEntry) -> bool {
        self.placement(id).is_err() && self.fits_its_group(shard)
    }

    pub(crate) fn fits_its_group(&self, shard: &ShardEntry) -> bool {
        self.seats.get(&(shard.group, shard.slot)).is_none_or(|(layout, _)| *layout == shard.layout)
    }

    pub(crate) fn insert(&mut self, id: ShardId, Stored { index, shard, units }: Stored) {
        assert!(self.accepts(id, &shard), "{id:?}");
        self.seats.entry((shard.group, shard.slot)).or_insert((shard.layout, 0)).1 += units.len() as u64;
        let first_unit = match units {
            Units::Run { first, .. } => first,
            scattered => {
                self.scattered.insert(index, scattered);
                SCATTERED
            }
        };
        let ShardEntry { group, generation, slot, content, sealed, standing, .. } = shard;
        let bytes = shard.rows * shard.layout.strip.bytes();
        let placement = Placement { index, first_unit, bytes, group, generation, slot, content, sealed, standing };
        self.placements.entry(id.volume).or_default().insert(id.number, placement);
    }

    pub(crate) fn remove(&mut self, id: ShardId) -> Option<Stored> {
        let stored = self.get(id).ok()?;
        let shards = self.placements.get_mut(&id.volume)?;
        shards.remove(&id.number);
        if shards.is_empty() {
            self.placements.remove(&id.volume);
        }
        self.scattered.remove(&stored.index);
        let seat = (stored.shard.group, stored.shard.slot);
        let (_, units) = self.seats.get_mut(&seat)?;
        *units -= stored.units.len() as u64;
        if *units == 0 {
            self.seats.remove(&seat);
        }
        Some(stored)
    }

    fn placement(&self, id: ShardId) -> Result<&Placement, DeviceError> {
        self.placements.get(&id.volume).and_then(|shards| shards.get(&id.number)).ok_or(DeviceError::Absent)
    }

    fn units(&self, placement: &Placement) -> Units {
        match placement.first_unit {
            SCATTERED => self.scattered[&placement.index].clone(),
            first => Units::Run { first, count: (SHARD_HEADER_BYTES + placement.bytes).div_ceil(UNIT_BYTES) },
        }
    }

    fn entry(&self, number: SegmentNumber, placement: &Placement) -> ShardEntry {
        let Placement { group, generation, slot, content, sealed, standing, bytes, .. } = *placement;
        let (layout, _) = self.seats[&(group, slot)];
        let rows = bytes / layout.strip.bytes();
        ShardEntry { group, sequence: number.sequence, generation, layout, slot, content, sealed, standing, rows }
    }

    pub(crate) fn get(&self, id: ShardId) -> Result<Stored, DeviceError> {
        let placement = self.placement(id)?;
        Ok(Stored { index: placement.index, shard: self.entry(id.number, placement), units: self.units(placement) })
    }

    /// The shard's units, if it is of that slot and its strips reach `end`.
    pub(crate) fn locate(&self, id: ShardId, seat: Seat, end: u32) -> Option<Units> {
        let placement = self.placement(id).ok()?;
        ((placement.group, placement.slot) == (seat.group, seat.slot) && end <= placement.bytes)
            .then(|| self.units(placement))
    }

    pub(crate) fn volumes(&self) -> impl Iterator<Item = VolumeId> {
        self.placements.keys().copied()
    }

    pub(crate) fn of_volume(
        &self,
        volume: VolumeId,
        from: SegmentNumber,
    ) -> impl Iterator<Item = (SegmentNumber, ShardState)> {
        let shards = self.placements.get(&volume).into_iter().flat_map(move |shards| shards.iter_from(from));
        shards.map(|(number, placement)| match (placement.sealed, placement.standing) {
            (false, _) => (*number, ShardState::Open),
            (true, Standing::Sound) => (*number, ShardState::Sealed),
            (true, _) => (*number, ShardState::Doubtful),
        })
    }

    pub(crate) fn slots_in(&self, group: GroupId) -> Vec<u8> {
        self.seats.range((group, 0)..=(group, u8::MAX)).map(|((_, slot), _)| *slot).collect()
    }

    /// The bytes that the shards of each slot take.
    pub(crate) fn seat_bytes(&self) -> impl Iterator<Item = ((GroupId, u8), u64)> {
        self.seats.iter().map(|(seat, (_, units))| (*seat, units * u64::from(UNIT_BYTES)))
    }

    /// Lists the shards whose group and slot are `wanted`.
    pub(crate) fn page(&self, from: ShardId, wanted: impl Fn(GroupId, u8) -> bool) -> ShardPage {
        let all = self.placements.range(from.volume..).flat_map(|(&volume, shards)| {
            let first = if volume == from.volume { from.number } else { SegmentNumber::default() };
            shards.iter_from(first).map(move |(&number, placement)| (ShardId { volume, number }, placement))
        });
        let mut shards = Vec::new();
        for (searched, (id, placement)) in all.enumerate() {
            if searched == PAGE_SEARCH || shards.len() == PAGE_SHARDS {
                return ShardPage { shards, next: Some(id) };
            }
            if wanted(placement.group, placement.slot) {
                shards.push((id, self.entry(id.number, placement)));
            }
        }
        ShardPage { shards, next: None }
    }
}
