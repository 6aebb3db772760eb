//! Faults that change what a drive holds.

use fastrand::Rng;
use varve_format::{EntryBody, PAGE_BYTES};

use crate::{Drive, Inventory};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Shards,
    Journals,
    /// The superblock and the table.
    Metadata,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    Rot(Place),
    Unreadable(Place),
    /// The next write lands on top of something else.
    MisdirectedWrite,
    /// It turns to zeros under its running node.
    Wipe,
    /// It gives only errors from now on.
    Death,
    /// Every sector of every shard rots.
    Ruin,
}

impl Damage {
    /// Whether it can take a journal's newest frame without a trace.
    pub(crate) fn can_make_a_journal_lie(self) -> bool {
        matches!(self, Self::Rot(Place::Journals) | Self::MisdirectedWrite | Self::Wipe)
    }

    pub fn inflict(self, drive: &Drive, rng: &mut Rng) {
        let (disk, count) = (&drive.disk, if rng.bool() { 1 } else { rng.usize(2..40) });
        let chosen = |place, rng: &mut Rng| {
            let chosen = rng.choose_multiple(sectors(drive, place), if place == Place::Metadata { 1 } else { count });
            chosen.into_iter().map(|sector| sector + rng.u64(..PAGE_BYTES as u64)).collect::<Vec<_>>()
        };
        let offsets = match self {
            Self::Rot(place) | Self::Unreadable(place) => chosen(place, rng),
            Self::MisdirectedWrite => rng.choice(disk.occupied_sectors()).into_iter().collect(),
            Self::Ruin => sectors(drive, Place::Shards),
            Self::Wipe | Self::Death => Vec::new(),
        };
        tracing::info!("DAMAGE {self:?} of {} at {:?}", drive.id, &offsets[..offsets.len().min(40)]);
        match self {
            Self::Rot(_) | Self::Ruin => offsets.into_iter().for_each(|offset| disk.rot(offset)),
            Self::Unreadable(_) => offsets.into_iter().for_each(|offset| disk.make_unreadable(offset)),
            Self::MisdirectedWrite => disk.misdirect_next_write(offsets.first().copied()),
            Self::Wipe => disk.wipe(),
            Self::Death => disk.set_failing(true),
        }
    }
}

fn sectors(drive: &Drive, place: Place) -> Vec<u64> {
    let Ok(inventory) = Inventory::of(drive) else { return Vec::new() };
    match place {
        Place::Shards => inventory.sectors(|body| matches!(body, EntryBody::Shard(_))),
        Place::Journals => inventory.sectors(|body| matches!(body, EntryBody::JournalPiece { .. })),
        // The first pages of the table are the ones in use.
        Place::Metadata => inventory.twin_sectors().into_iter().take(3).flatten().collect(),
    }
}
