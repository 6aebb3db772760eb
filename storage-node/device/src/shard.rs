//! One device's strips of segments.
//!
//! A shard is created with all its room, takes each row once, and is sealed. One that was open when the process
//! stopped takes no more rows, since nobody knows which of its rows were torn.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use bytes::Bytes;
use varve_format::{EntryBody, SHARD_HEADER_BYTES, SegmentNumber, ShardEntry, ShardHeader, TableEntry, shard_units};
use varve_io::{AlignedBuf, SECTOR_BYTES};
use varve_types::{Epoch, Generation, VolumeId};

use crate::{
    DeviceError, MAX_LIST_SHARDS, MAX_READ_BYTES, Priority, Reply, Response, ShardId,
    protocol::require,
    space::{Holder, Units},
    store::{Allocator, nonce},
    table::EntryIndex,
};

/// All that is kept in memory of a sealed shard.
struct Placement {
    index: EntryIndex,
    strip_bytes: u32,
    units: Units,
}

struct OpenShard {
    entry: TableEntry,
    shard: ShardEntry,
    takes_rows: Cell<bool>,
    /// By row; known for those appended since the process started.
    strip_crcs: RefCell<Vec<Option<u32>>>,
    /// Shared by appends. Whoever frees units holds it alone, so that no write can land in reused space.
    writing: tokio::sync::RwLock<()>,
}

#[derive(Default)]
pub(crate) struct ShardIndex {
    placements: BTreeMap<VolumeId, BTreeMap<SegmentNumber, Placement>>,
    open: BTreeMap<ShardId, Rc<OpenShard>>,
}

impl ShardIndex {
    /// False if the shard is known already.
    pub(crate) fn load(&mut self, index: EntryIndex, entry: TableEntry, shard: ShardEntry) -> bool {
        let id = ShardId { volume: entry.volume, number: shard.key(entry.epoch).number };
        let strip_bytes = shard.rows * shard.layout.strip.bytes();
        let placement = Placement { index, strip_bytes, units: Units::new(&entry.units) };
        if !shard.sealed {
            let strip_crcs = RefCell::new(vec![None; shard.rows as usize]);
            let open =
                OpenShard { entry, shard, takes_rows: Cell::new(false), strip_crcs, writing: Default::default() };
            self.open.insert(id, Rc::new(open));
        }
        self.placements.entry(id.volume).or_default().insert(id.number, placement).is_none()
    }

    fn get(&self, id: ShardId) -> Result<&Placement, DeviceError> {
        self.placements.get(&id.volume).and_then(|shards| shards.get(&id.number)).ok_or(DeviceError::Absent)
    }

    fn remove(&mut self, id: ShardId) -> Option<Placement> {
        self.open.remove(&id);
        let shards = self.placements.get_mut(&id.volume)?;
        let placement = shards.remove(&id.number);
        if shards.is_empty() {
            self.placements.remove(&id.volume);
        }
        placement
    }
}

pub(crate) struct Shards {
    allocator: Rc<Allocator>,
    index: RefCell<ShardIndex>,
}

impl Shards {
    pub(crate) fn new(allocator: Rc<Allocator>, index: ShardIndex) -> Self {
        Self { allocator, index: RefCell::new(index) }
    }

    pub(crate) fn volumes(&self) -> Vec<VolumeId> {
        self.index.borrow().placements.keys().copied().collect()
    }

    pub(crate) fn room(&self) -> Response {
        Response::Room(self.allocator.space.borrow().room())
    }

    fn open_shard(&self, id: ShardId) -> Option<Rc<OpenShard>> {
        self.index.borrow().open.get(&id).cloned()
    }

    fn units(&self, id: ShardId) -> Result<Units, DeviceError> {
        Ok(self.index.borrow().get(id)?.units.clone())
    }

    pub(crate) async fn create(
        &self,
        volume: VolumeId,
        epoch: Epoch,
        shard: ShardEntry,
        priority: Priority,
    ) -> Result<Response, DeviceError> {
        let id = ShardId { volume, number: shard.key(epoch).number };
        require(shard.is_valid() && !shard.sealed, "the shard's slot or size is out of range")?;
        require(self.index.borrow().get(id).is_err(), "the shard exists")?;
        let count = shard_units(shard.layout.strip, shard.rows);
        let units = self.allocator.space.borrow_mut().allocate_shard(count, priority)?;
        let nonce = nonce(&*self.allocator.runtime);
        let entry = TableEntry { volume, epoch, nonce, units, body: EntryBody::Shard(shard) };
        let (index, ticket) = self.allocator.insert(&entry, Holder::Shard)?;
        self.index.borrow_mut().load(index, entry, shard);
        let open = self.open_shard(id).ok_or(DeviceError::Absent)?;
        let _alone = open.writing.write().await;
        open.takes_rows.set(true);
        self.allocator.table.commit(ticket).await?;
        Ok(self.room())
    }

    pub(crate) async fn append(
        &self,
        id: ShardId,
        generation: Generation,
        first_row: u32,
        strip_crcs: &[u32],
        payload: Vec<Bytes>,
    ) -> Result<Response, DeviceError> {
        let open = self.open_shard(id).ok_or(DeviceError::Closed)?;
        let _shared = open.writing.read().await;
        if !open.takes_rows.get() || generation < open.shard.generation {
            return Err(DeviceError::Closed);
        }
        let strip = open.shard.layout.strip.bytes();
        let len: usize = payload.iter().map(Bytes::len).sum();
        require(len > 0 && len == strip_crcs.len() * strip as usize, "the payload is not whole strips")?;
        let data = match &payload[..] {
            [whole] if whole.as_ptr().addr().is_multiple_of(SECTOR_BYTES) => whole.clone(),
            parts => AlignedBuf::gather(parts.iter().map(|part| &part[..])).freeze(),
        };
        drop(payload);
        let intact = data.chunks(strip as usize).map(crc32fast::hash).eq(strip_crcs.iter().copied());
        require(intact, "a strip does not match its checksum")?;
        {
            let mut known = open.strip_crcs.borrow_mut();
            let rows = known.get_mut(first_row as usize..first_row as usize + strip_crcs.len());
            let rows = rows.filter(|rows| rows.iter().all(Option::is_none));
            let rows = rows.ok_or_else(|| DeviceError::Invalid("the rows are taken or out of range".into()))?;
            rows.iter_mut().zip(strip_crcs).for_each(|(row, crc)| *row = Some(*crc));
        }
        let offset = SHARD_HEADER_BYTES + first_row * strip;
        self.allocator.media.write_units(&self.units(id)?, offset, data).await?;
        Ok(Response::Done)
    }

    pub(crate) async fn seal(&self, id: ShardId, rows: u32) -> Result<Response, DeviceError> {
        let Allocator { media, table, space, .. } = &*self.allocator;
        let Some(open) = self.open_shard(id) else {
            return self.units(id).map(|_| self.room());
        };
        let _alone = open.writing.write().await;
        let (units, strip) = (self.units(id)?, open.shard.layout.strip);
        if self.open_shard(id).is_none() {
            return Ok(self.room());
        }
        require((1..=open.shard.rows).contains(&rows), "the shard has no such row")?;
        open.takes_rows.set(false);

        let known = open.strip_crcs.borrow().clone();
        let mut strip_crcs = Vec::new();
        for (row, crc) in (0..rows).zip(known) {
            let offset = SHARD_HEADER_BYTES + row * strip.bytes();
            strip_crcs.push(match crc {
                Some(crc) => crc,
                None => crc32fast::hash(&media.read_units(&units, offset, strip.bytes() as usize).await?),
            });
        }
        let shard = ShardEntry { sealed: true, rows, ..open.shard };
        let mut entry = TableEntry { body: EntryBody::Shard(shard), ..open.entry.clone() };
        let unused = entry.units.split_off(shard_units(strip, rows) as usize);
        let header = ShardHeader { entry: entry.clone(), strip_crcs }.encode();
        media.write_units(&units, 0, AlignedBuf::gather([&header[..]]).freeze()).await?;

        let index = self.index.borrow().get(id)?.index;
        table.commit(table.replace(index, entry.clone())).await?;
        let mut shards = self.index.borrow_mut();
        shards.remove(id);
        shards.load(index, entry, shard);
        space.borrow_mut().release(&unused, Holder::Shard);
        Ok(self.room())
    }

    pub(crate) async fn read(&self, id: ShardId, offset: u32, len: u32) -> Result<Reply, DeviceError> {
        let aligned = ((offset | len) as usize).is_multiple_of(SECTOR_BYTES);
        require(aligned && (1..=MAX_READ_BYTES).contains(&len), "the read is unaligned or too long")?;
        let locate = || {
            let shards = self.index.borrow();
            let placement = shards.get(id)?;
            let inside = offset.checked_add(len).is_some_and(|end| end <= placement.strip_bytes);
            if inside { Ok(placement.units.clone()) } else { Err(DeviceError::Absent) }
        };
        let payload = self.allocator.media.read_units(&locate()?, SHARD_HEADER_BYTES + offset, len as usize).await?;
        // Had the units been freed meanwhile, these could be another volume's bytes.
        locate()?;
        Ok(Reply { response: Response::Done, payload })
    }

    fn numbers(&self, volume: VolumeId, from: SegmentNumber) -> Vec<SegmentNumber> {
        let shards = self.index.borrow();
        let listed = shards.placements.get(&volume).into_iter().flat_map(|shards| shards.range(from..));
        listed.map(|(number, _)| *number).take(MAX_LIST_SHARDS).collect()
    }

    pub(crate) fn list(&self, volume: VolumeId, from: SegmentNumber) -> Response {
        let with_state = |number| (number, self.open_shard(ShardId { volume, number }).is_none());
        Response::Shards(self.numbers(volume, from).into_iter().map(with_state).collect())
    }

    pub(crate) async fn delete(&self, volume: VolumeId, numbers: &[SegmentNumber]) -> Result<Response, DeviceError> {
        require(numbers.len() <= MAX_LIST_SHARDS, "too many shards")?;
        let (mut entries, mut units) = (Vec::new(), Vec::new());
        for id in numbers.iter().map(|number| ShardId { volume, number: *number }) {
            let open = self.open_shard(id);
            let _alone = match &open {
                Some(open) => Some((open.writing.write().await, open.takes_rows.replace(false))),
                None => None,
            };
            if let Some(placement) = self.index.borrow_mut().remove(id) {
                entries.push(placement.index);
                units.extend(placement.units.to_vec());
            }
        }
        self.allocator.free(&entries, &units, Holder::Shard).await?;
        Ok(self.room())
    }

    pub(crate) async fn purge(&self, volume: VolumeId) -> Result<(), DeviceError> {
        loop {
            let numbers = self.numbers(volume, SegmentNumber::default());
            if numbers.is_empty() {
                return Ok(());
            }
            self.delete(volume, &numbers).await?;
        }
    }
}
