//! Reading the drives themselves, so that no check rests on what a node says of its own work.

use std::collections::{BTreeMap, BTreeSet};

use varve_format::{
    Content, EntryBody, PAGE_BYTES, SHARD_HEADER_BYTES, SUPERBLOCK_OFFSETS, SegmentKey, ShardEntry, ShardHeader,
    Superblock, TableEntry, TablePage, UNIT_BYTES,
};
use varve_sim::SimDisk;
use varve_types::{ClusterMap, DeviceId, Epoch, VolumeId};

use crate::Drive;

const UNIT: u64 = UNIT_BYTES as u64;

/// What one drive's table lists.
pub struct Inventory {
    pub drive: Drive,
    pub entries: Vec<TableEntry>,
    superblock: Superblock,
}

impl Inventory {
    /// Takes the first good copy of each page.
    pub fn of(drive: &Drive) -> Result<Self, String> {
        let page = |offset| drive.disk.peek(offset, PAGE_BYTES);
        let [first, second] = SUPERBLOCK_OFFSETS.map(page);
        let superblock = Superblock::choose([&first, &second]).map_err(|error| format!("{}: {error}", drive.id))?;
        let mut entries = Vec::new();
        for number in 0..superblock.table_pages_used {
            let copy =
                |copy| TablePage::decode(&page(superblock.table_page_offset(copy, number)), superblock.nonce, number);
            let table =
                copy(0).or_else(|_| copy(1)).map_err(|error| format!("{}: page {number}: {error}", drive.id))?;
            entries.extend(table.entries.into_iter().flatten());
        }
        Ok(Self { drive: drive.clone(), entries, superblock })
    }

    pub fn shards(&self) -> impl Iterator<Item = (&TableEntry, ShardEntry)> {
        self.entries.iter().filter_map(|entry| match entry.body {
            EntryBody::Shard(shard) => Some((entry, shard)),
            _ => None,
        })
    }

    /// The units of shards and journals.
    pub fn units(&self) -> usize {
        self.entries.iter().map(|entry| entry.units.len()).sum()
    }

    /// What its node should report as used.
    pub(crate) fn used_bytes(&self) -> u64 {
        (self.units() as u64 + u64::from(self.superblock.first_data_unit())) * UNIT
    }

    /// The written sectors of the entries that are `wanted`.
    pub fn sectors(&self, wanted: impl Fn(&EntryBody) -> bool) -> Vec<u64> {
        let entries = self.entries.iter().filter(|entry| wanted(&entry.body));
        let units: BTreeSet<_> = entries.flat_map(|entry| &entry.units).map(|unit| u64::from(*unit)).collect();
        self.drive.disk.occupied_sectors().into_iter().filter(|offset| units.contains(&(offset / UNIT))).collect()
    }

    /// Leaves each shard as if it had been sealed after a restart. The drive must not be in use.
    #[cfg(test)]
    pub(crate) fn forget_checksums(&self) {
        let Self { drive: Drive { disk, .. }, superblock, .. } = self;
        for number in 0..superblock.table_pages_used {
            let offsets = [0, 1].map(|copy| superblock.table_page_offset(copy, number));
            let mut page = TablePage::decode(&disk.peek(offsets[0], PAGE_BYTES), superblock.nonce, number).unwrap();
            for entry in page.entries.iter_mut().flatten() {
                let EntryBody::Shard(shard) = &mut entry.body else { continue };
                shard.standing = varve_format::Standing::Doubtful;
                let strip_crcs = vec![ShardHeader::UNKNOWN_CRC; shard.rows as usize];
                disk.poke(u64::from(entry.units[0]) * UNIT, &ShardHeader { entry: entry.clone(), strip_crcs }.encode());
            }
            offsets.into_iter().for_each(|offset| disk.poke(offset, &page.encode(superblock.nonce, number)));
        }
    }

    /// Both copies of the superblock and of each table page.
    pub(crate) fn twin_sectors(&self) -> Vec<[u64; 2]> {
        let copies = |page| [0, 1].map(|copy| self.superblock.table_page_offset(copy, page));
        [SUPERBLOCK_OFFSETS].into_iter().chain((0..self.superblock.table_pages_used).map(copies)).collect()
    }

    pub(crate) fn check_twins(&self) -> Result<(), String> {
        let Drive { id, disk } = &self.drive;
        for twins in self.twin_sectors() {
            let [first, second] = twins.map(|offset| read_page(disk, offset));
            if first.is_none() || first != second {
                return Err(format!("{id}: the copies at {twins:?} differ or cannot be read"));
            }
        }
        Ok(())
    }

    /// Whether every label, table page, shard header and strip is as it was written.
    pub(crate) fn check_contents(&self) -> Result<(), String> {
        self.check_twins()?;
        let Drive { id, disk } = &self.drive;
        for (entry, shard) in self.shards() {
            let name =
                || format!("{id}: shard {:?} of {} in units {:?}", shard.key(entry.epoch), entry.volume, entry.units);
            let page = |offset: u32| {
                let unit = u64::from(entry.units[(offset / UNIT_BYTES) as usize]);
                read_page(disk, unit * UNIT + u64::from(offset % UNIT_BYTES))
                    .ok_or_else(|| format!("{} is unreadable", name()))
            };
            let header = ShardHeader::decode(&page(0)?).ok().filter(|header| header.entry.body == entry.body);
            let header = header.ok_or_else(|| format!("{} has no header of its own: {shard:?}", name()))?;
            let strip = shard.layout.strip.bytes();
            for (row, expected) in (0..).zip(header.strip_crcs) {
                let mut crc = crc32fast::Hasher::new();
                for offset in (0..strip).step_by(PAGE_BYTES) {
                    crc.update(&page(SHARD_HEADER_BYTES + row * strip + offset)?);
                }
                if crc.finalize() != expected {
                    return Err(format!("{} is damaged in row {row}: {shard:?}", name()));
                }
            }
        }
        Ok(())
    }
}

fn read_page(disk: &SimDisk, offset: u64) -> Option<Vec<u8>> {
    (!disk.unreadable_sectors().contains(&offset)).then(|| disk.peek(offset, PAGE_BYTES))
}

/// What a volume at rest says that it has. The default is a closed one, which has no journal and says nothing.
#[derive(Default)]
pub(crate) struct Account {
    pub(crate) epoch: Epoch,
    pub(crate) journal: Vec<DeviceId>,
    pub(crate) allocated_bytes: Option<u64>,
}

/// Whether the drives hold each segment whole where its group says, each volume's journal, and nothing else.
pub(crate) fn check_space(
    inventories: &[Inventory],
    map: &ClusterMap,
    accounts: &BTreeMap<VolumeId, Account>,
) -> Result<(), String> {
    let mut segments = BTreeMap::<(VolumeId, SegmentKey), Vec<ShardEntry>>::new();
    let (mut data_bytes, mut journals) = (BTreeMap::<VolumeId, u64>::new(), BTreeSet::new());
    for Inventory { drive: Drive { id, .. }, entries, .. } in inventories {
        for entry in entries {
            let account =
                || accounts.get(&entry.volume).ok_or_else(|| format!("{id} keeps a deleted volume's {entry:?}"));
            match entry.body {
                EntryBody::Shard(shard) => {
                    account()?;
                    if !shard.sealed || map.groups[&shard.group].slots[usize::from(shard.slot)].device != *id {
                        return Err(format!("{id} keeps a shard that is open, or in another's slot: {entry:?}"));
                    }
                    // A volume's count leaves out parity, and the table that it is counted from.
                    if shard.slot < shard.layout.scheme.data() && shard.content != Content::SegmentTable {
                        *data_bytes.entry(entry.volume).or_default() += entry.units.len() as u64 * UNIT;
                    }
                    segments.entry((entry.volume, shard.key(entry.epoch))).or_default().push(shard);
                }
                EntryBody::Journal(_) | EntryBody::JournalPiece { .. } => {
                    if account()?.epoch != entry.epoch {
                        return Err(format!("{id} keeps a journal that is not in use: {entry:?}"));
                    }
                    journals.insert((entry.volume, *id));
                }
                EntryBody::GroupFloor { .. } => {}
            }
        }
    }
    for ((volume, key), shards) in segments {
        if shards.len() != usize::from(shards[0].layout.scheme.width())
            || shards.iter().any(|shard| shard.rows != shards[0].rows)
        {
            return Err(format!("segment {key:?} of {volume} is not whole: {shards:?}"));
        }
    }
    for (volume, account) in accounts {
        let found = data_bytes.get(volume).copied().unwrap_or(0);
        if let Some(counted) = account.allocated_bytes.filter(|counted| *counted != found) {
            return Err(format!("{volume} counts {counted} bytes, and the drives hold {found}"));
        }
        if let Some(member) = account.journal.iter().find(|member| !journals.contains(&(*volume, **member))) {
            return Err(format!("{member} lacks the journal of {volume}"));
        }
    }
    Ok(())
}
