//! One device's strips of segments.
//!
//! A shard is created with all its room, takes each row once, and is sealed. One that was open when the process
//! stopped takes no more rows, since nobody knows which of its rows were torn.

mod draft;
mod floors;
mod strips;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use bytes::Bytes;
pub use draft::ShardDraft;
use varve_format::{
    EntryBody, SHARD_HEADER_BYTES, SegmentNumber, ShardEntry, ShardHeader, Standing, TableEntry, shard_units,
};
use varve_io::{AlignedBuf, SECTOR_BYTES, Signal};
use varve_types::{Epoch, Generation, GroupId, VolumeId};

use crate::{
    DeviceError, MAX_LIST_SHARDS, MAX_READ_BYTES, Priority, Reply, Response, Seat, ShardId, ShardState,
    index::{ShardIndex, Stored},
    protocol::require,
    space::{Holder, Units},
    store::Allocator,
    table::EntryIndex,
};

/// Further ones wait for the next scrub.
const MAX_SUSPECTS: usize = 4096;

struct OpenShard {
    takes_rows: Cell<bool>,
    /// By row; known for those written since the process started.
    strip_crcs: RefCell<Vec<Option<u32>>>,
    /// Shared by appends. Whoever frees units holds it alone, so that no write can land in reused space.
    writing: std::sync::Arc<tokio::sync::RwLock<()>>,
}

#[derive(Default)]
pub(crate) struct Holdings {
    pub(crate) index: ShardIndex,
    open: BTreeMap<ShardId, Rc<OpenShard>>,
    floors: BTreeMap<GroupId, (EntryIndex, Generation)>,
    /// Shards that want checking, and perhaps mending.
    pub(crate) suspects: BTreeSet<ShardId>,
}

impl Holdings {
    /// False if it conflicts with one that is known.
    pub(crate) fn load(&mut self, index: EntryIndex, entry: &TableEntry, shard: ShardEntry) -> bool {
        let id = ShardId { volume: entry.volume, number: shard.key(entry.epoch).number };
        let fits = self.index.accepts(id, &shard);
        if fits {
            self.insert(id, Stored { index, shard, units: Units::new(&entry.units) }, Vec::new());
        }
        fits
    }

    /// False if the group has a floor already.
    pub(crate) fn load_floor(&mut self, index: EntryIndex, group: GroupId, generation: Generation) -> bool {
        self.floors.insert(group, (index, generation)).is_none()
    }

    fn insert(&mut self, id: ShardId, stored: Stored, mut strip_crcs: Vec<Option<u32>>) {
        if !stored.shard.sealed {
            strip_crcs.resize(stored.shard.rows as usize, None);
            let (takes_rows, writing) = Default::default();
            self.open.insert(id, Rc::new(OpenShard { takes_rows, strip_crcs: RefCell::new(strip_crcs), writing }));
        }
        if stored.shard.is_doubtful() {
            self.suspect(id);
        }
        self.index.insert(id, stored);
    }

    fn remove(&mut self, id: ShardId) -> Option<Stored> {
        self.open.remove(&id);
        self.suspects.remove(&id);
        self.index.remove(id)
    }

    fn suspect(&mut self, id: ShardId) {
        if self.suspects.len() < MAX_SUSPECTS {
            self.suspects.insert(id);
        }
    }
}

fn table_entry(id: ShardId, shard: ShardEntry, units: Vec<u32>) -> TableEntry {
    TableEntry { volume: id.volume, epoch: id.number.epoch, nonce: 0, units, body: EntryBody::Shard(shard) }
}

/// Without a copy, if it is in one aligned piece.
fn aligned(payload: Vec<Bytes>) -> Bytes {
    match &payload[..] {
        [whole] => AlignedBuf::aligned(whole.clone()),
        parts => AlignedBuf::gather(parts.iter().map(|part| &part[..])).freeze(),
    }
}

pub(crate) struct Shards {
    allocator: Rc<Allocator>,
    pub(crate) holdings: RefCell<Holdings>,
    pub(crate) suspected: Signal,
}

impl Shards {
    pub(crate) fn new(allocator: Rc<Allocator>, holdings: Holdings) -> Self {
        Self { allocator, holdings: RefCell::new(holdings), suspected: Signal::default() }
    }

    pub(crate) fn room(&self) -> Response {
        Response::Room(self.allocator.space.borrow().room())
    }

    fn open_shard(&self, id: ShardId) -> Option<Rc<OpenShard>> {
        self.holdings.borrow().open.get(&id).cloned()
    }

    pub(crate) fn stored(&self, id: ShardId) -> Result<Stored, DeviceError> {
        self.holdings.borrow().index.get(id)
    }

    /// Ends an open shard's appends, and keeps all others from changing it for as long as the guard lives.
    async fn hold(&self, id: ShardId) -> Option<(Rc<OpenShard>, tokio::sync::OwnedRwLockWriteGuard<()>)> {
        loop {
            let open = self.open_shard(id)?;
            let alone = open.writing.clone().write_owned().await;
            open.takes_rows.set(false);
            // A copy may have taken its place meanwhile.
            if self.open_shard(id).is_some_and(|current| Rc::ptr_eq(&current, &open)) {
                return Some((open, alone));
            }
        }
    }

    pub(crate) fn suspect(&self, id: ShardId) -> Result<Response, DeviceError> {
        self.stored(id)?;
        self.holdings.borrow_mut().suspect(id);
        self.suspected.notify();
        Ok(Response::Done)
    }

    pub(crate) async fn create(
        &self,
        volume: VolumeId,
        epoch: Epoch,
        shard: ShardEntry,
        priority: Priority,
    ) -> Result<Response, DeviceError> {
        let id = ShardId { volume, number: shard.key(epoch).number };
        require(shard.is_valid() && !shard.sealed && !shard.is_doubtful(), "the shard's slot or size is out of range")?;
        self.check_floor(shard.group, shard.generation)?;
        require(self.holdings.borrow().index.accepts(id, &shard), "the shard exists, or does not fit its group")?;
        let count = shard_units(shard.layout.strip, shard.rows);
        let units = self.allocator.space.borrow_mut().allocate_shard(count, priority)?;
        let entry = table_entry(id, shard, units);
        let (index, ticket) = self.allocator.insert(&entry, Holder::Shard)?;
        self.holdings.borrow_mut().load(index, &entry, shard);
        let (open, _alone) = self.hold(id).await.ok_or(DeviceError::Absent)?;
        open.takes_rows.set(true);
        self.allocator.table.commit(ticket).await?;
        Ok(self.room())
    }

    pub(crate) async fn append(
        &self,
        id: ShardId,
        first_row: u32,
        strip_crcs: &[u32],
        payload: Vec<Bytes>,
    ) -> Result<Response, DeviceError> {
        let open = self.open_shard(id).ok_or(DeviceError::Closed)?;
        let _shared = open.writing.read().await;
        if !open.takes_rows.get() {
            return Err(DeviceError::Closed);
        }
        let Stored { shard, units, .. } = self.stored(id)?;
        self.check_floor(shard.group, shard.generation)?;
        let strip = shard.layout.strip.bytes();
        let len: usize = payload.iter().map(Bytes::len).sum();
        require(len > 0 && len == strip_crcs.len() * strip as usize, "the payload is not whole strips")?;
        let data = aligned(payload);
        let intact = data.chunks(strip as usize).map(crc32fast::hash).eq(strip_crcs.iter().copied());
        require(intact, "a strip does not match its checksum")?;
        {
            let mut known = open.strip_crcs.borrow_mut();
            let rows = known.get_mut(first_row as usize..first_row as usize + strip_crcs.len());
            let rows = rows.filter(|rows| rows.iter().all(Option::is_none));
            let rows = rows.ok_or_else(|| DeviceError::Invalid("the rows are taken or out of range".into()))?;
            rows.iter_mut().zip(strip_crcs).for_each(|(row, crc)| *row = Some(*crc));
        }
        self.allocator.media.write_units(&units, SHARD_HEADER_BYTES + first_row * strip, data).await?;
        Ok(Response::Done)
    }

    /// Rows whose checksums a restart has taken are sealed as unknown, and checked against the other shards later.
    pub(crate) async fn seal(&self, id: ShardId, rows: u32) -> Result<Response, DeviceError> {
        let Allocator { table, space, .. } = &*self.allocator;
        let held = self.hold(id).await;
        let Stored { index, shard, units } = self.stored(id)?;
        let Some((open, _alone)) = held else { return Ok(self.room()) };
        require((1..=shard.rows).contains(&rows), "the shard has no such row")?;

        let strip_crcs = open.strip_crcs.borrow()[..rows as usize].to_vec();
        let least = if strip_crcs.contains(&None) { Standing::Doubtful } else { Standing::Sound };
        let shard = ShardEntry { sealed: true, standing: shard.standing.max(least), rows, ..shard };
        let mut entry = table_entry(id, shard, units.to_vec());
        let unused = entry.units.split_off(shard_units(shard.layout.strip, rows) as usize);
        self.write_header(&entry, &strip_crcs).await?;
        table.commit(table.replace(index, entry.clone())).await?;

        let mut holdings = self.holdings.borrow_mut();
        holdings.open.remove(&id);
        holdings.index.remove(id);
        holdings.load(index, &entry, shard);
        space.borrow_mut().release(&unused, Holder::Shard);
        if shard.is_doubtful() {
            self.suspected.notify();
        }
        Ok(self.room())
    }

    async fn write_header(&self, entry: &TableEntry, strip_crcs: &[Option<u32>]) -> Result<(), DeviceError> {
        let strip_crcs = strip_crcs.iter().map(|crc| crc.unwrap_or(ShardHeader::UNKNOWN_CRC)).collect();
        let header = ShardHeader { entry: entry.clone(), strip_crcs }.encode();
        self.allocator.media.write_units(&Units::new(&entry.units), 0, AlignedBuf::padded(&header)).await
    }

    fn locate(&self, id: ShardId, seat: Seat, end: u32) -> Result<Units, DeviceError> {
        let units = self.holdings.borrow().index.locate(id, seat, end);
        // The shard may have moved on to a device that the asker does not know of.
        units.ok_or_else(|| self.check_floor(seat.group, seat.generation).err().unwrap_or(DeviceError::Absent))
    }

    pub(crate) async fn read(&self, id: ShardId, seat: Seat, offset: u32, len: u32) -> Result<Reply, DeviceError> {
        let aligned = ((offset | len) as usize).is_multiple_of(SECTOR_BYTES);
        require(aligned && (1..=MAX_READ_BYTES).contains(&len), "the read is unaligned or too long")?;
        let end = offset.saturating_add(len);
        loop {
            let units = self.locate(id, seat, end)?;
            let read = self.allocator.media.read_units(&units, SHARD_HEADER_BYTES + offset, len as usize).await;
            // Had the units been freed meanwhile, these could be another volume's bytes.
            if self.locate(id, seat, end)? == units {
                if read.is_err() {
                    drop(self.suspect(id));
                    // A bad sector is final, and a reader gives up on enough of them. A device that is gone may return.
                    self.allocator.table.check_label().await?;
                }
                return Ok(Reply { response: Response::Done, payload: read? });
            }
        }
    }

    pub(crate) fn list(&self, volume: VolumeId, from: SegmentNumber) -> Vec<(SegmentNumber, ShardState)> {
        self.holdings.borrow().index.of_volume(volume, from).take(MAX_LIST_SHARDS).collect()
    }

    pub(crate) async fn delete(&self, ids: impl Iterator<Item = ShardId>) -> Result<Response, DeviceError> {
        let mut units = Vec::new();
        for id in ids {
            let _alone = self.hold(id).await;
            if let Some(stored) = self.holdings.borrow_mut().remove(id) {
                // At once, so that a new copy of the shard cannot reach the table before this does.
                let _committed_below = self.allocator.table.remove(stored.index);
                units.extend(stored.units.to_vec());
            }
        }
        self.allocator.free(&[], &units, Holder::Shard).await?;
        Ok(self.room())
    }

    pub(crate) async fn purge(&self, volume: VolumeId) -> Result<(), DeviceError> {
        loop {
            let listed = self.list(volume, SegmentNumber::default());
            if listed.is_empty() {
                return Ok(());
            }
            self.delete(listed.into_iter().map(|(number, _)| ShardId { volume, number })).await?;
        }
    }
}
