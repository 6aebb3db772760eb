//! Formatting and opening a device, and handing each request to the shards or the journals.

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use bytes::Bytes;
use varve_format::{
    EntryBody, FormatError, Label, MIN_DEVICE_BYTES, PAGE_BYTES, SUPERBLOCK_OFFSETS, Superblock, SuperblockError,
    TableEntry, UNIT_BYTES,
};
use varve_io::{AlignedBuf, Disk, Runtime};
use varve_types::{Epoch, VolumeId};

use crate::{
    DeviceError, JournalId, Reply, Request,
    journal::{Journals, LoadedJournals},
    media::Media,
    shard::{ShardIndex, Shards},
    space::{Holder, Space},
    table::{EntryIndex, Table, Ticket, write_superblock},
};

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Superblock(#[from] SuperblockError),
    #[error("it has {0} bytes, and Varve needs at least {MIN_DEVICE_BYTES}")]
    TooSmall(u64),
    #[error("it has shrunk from {formatted} to {now} bytes")]
    Shrunk { formatted: u64, now: u64 },
    #[error("neither copy of table page {page} is usable: {source}")]
    Table { page: u32, source: FormatError },
    #[error("its table gives the same space or name to two entries")]
    Conflict,
    #[error(transparent)]
    Device(#[from] DeviceError),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceUsage {
    pub size_bytes: u64,
    pub used_bytes: u64,
    pub written_bytes: u64,
    pub volumes: BTreeSet<VolumeId>,
    pub failure: Option<String>,
}

/// What shards and journals share.
pub(crate) struct Allocator {
    pub(crate) runtime: Rc<dyn Runtime>,
    pub(crate) superblock: Superblock,
    pub(crate) media: Rc<Media>,
    pub(crate) table: Table,
    pub(crate) space: RefCell<Space>,
}

impl Allocator {
    /// Queues the entry for units just allocated, or gives them back if the table is full.
    pub(crate) fn insert(&self, entry: &TableEntry, holder: Holder) -> Result<(EntryIndex, Ticket), DeviceError> {
        self.table.insert(entry.clone()).inspect_err(|_| self.space.borrow_mut().release(&entry.units, holder))
    }

    /// Removes entries, and frees their units once that is durable.
    pub(crate) async fn free(&self, entries: &[EntryIndex], units: &[u32], holder: Holder) -> Result<(), DeviceError> {
        let removed = entries.iter().fold(self.table.latest(), |_, index| self.table.remove(*index));
        self.table.commit(removed).await?;
        self.space.borrow_mut().release(units, holder);
        Ok(())
    }
}

pub(crate) fn nonce(runtime: &dyn Runtime) -> u64 {
    let mut bytes = [0; 8];
    runtime.fill_secret(&mut bytes);
    u64::from_le_bytes(bytes)
}

pub struct DeviceStore {
    allocator: Rc<Allocator>,
    shards: Shards,
    journals: Journals,
}

impl DeviceStore {
    /// Overwrites the label, so the caller makes sure that the device is blank.
    pub async fn format(runtime: &dyn Runtime, disk: Rc<dyn Disk>, label: Label) -> Result<(), OpenError> {
        let size_bytes = disk.size_bytes();
        let superblock = Superblock::plan(label, size_bytes, nonce(runtime)).ok_or(OpenError::TooSmall(size_bytes))?;
        Ok(write_superblock(&Media::new(disk), &superblock).await?)
    }

    /// Reads the superblock and the table, and no data. It writes only once both have been understood.
    pub async fn open(runtime: Rc<dyn Runtime>, disk: Rc<dyn Disk>) -> Result<Rc<Self>, OpenError> {
        let size_bytes = disk.size_bytes();
        let media = Rc::new(Media::new(disk));
        let [first, second] = SUPERBLOCK_OFFSETS.map(|offset| media.read(offset, PAGE_BYTES));
        let copies = match (first.await, second.await) {
            (Err(error), Err(_)) => return Err(error.into()),
            (first, second) => [first.unwrap_or_default(), second.unwrap_or_default()],
        };
        let superblock = Superblock::choose([&copies[0], &copies[1]])?;
        if superblock.size_bytes() > size_bytes {
            return Err(OpenError::Shrunk { formatted: superblock.size_bytes(), now: size_bytes });
        }

        let (mut space, mut shards, mut journals) =
            (Space::new(superblock), ShardIndex::default(), LoadedJournals::default());
        let table = Table::load(media.clone(), superblock, |index, entry| {
            let fits = match entry.body {
                EntryBody::Shard(shard) => space.claim(&entry.units, Holder::Shard) && shards.load(index, entry, shard),
                EntryBody::Journal(journal) => journals.load(index, &entry, journal),
                EntryBody::JournalPiece { index: piece } => {
                    space.claim(&entry.units, Holder::Journal) && journals.load_piece(index, &entry, piece)
                }
            };
            if fits { Ok(()) } else { Err(OpenError::Conflict) }
        })
        .await?;
        for (offset, copy) in SUPERBLOCK_OFFSETS.into_iter().zip(copies) {
            if Superblock::decode(&copy) != Ok(superblock) {
                media.write(offset, AlignedBuf::gather([&superblock.encode()[..]]).freeze()).await?;
            }
        }

        let allocator = Rc::new(Allocator { runtime, superblock, media, table, space: RefCell::new(space) });
        let journals = Journals::new(allocator.clone(), journals).await?;
        Ok(Rc::new(Self { shards: Shards::new(allocator.clone(), shards), journals, allocator }))
    }

    pub fn label(&self) -> Label {
        self.allocator.superblock.label
    }

    pub fn usage(&self) -> DeviceUsage {
        let Allocator { superblock, media, space, .. } = &*self.allocator;
        DeviceUsage {
            size_bytes: superblock.size_bytes(),
            used_bytes: u64::from(space.borrow().used_units()) * u64::from(UNIT_BYTES),
            written_bytes: media.written_bytes(),
            volumes: self.shards.volumes().into_iter().chain(self.journals.volumes()).collect(),
            failure: media.failure().cloned(),
        }
    }

    /// Unless the request only reads, the future must run to its end.
    pub async fn handle(&self, request: Request, payload: Vec<Bytes>) -> Result<Reply, DeviceError> {
        self.allocator.media.check()?;
        let Self { shards, journals, .. } = self;
        // Boxing the rare, large futures keeps that of a read or an append small.
        let response = match request {
            Request::ReadShard { id, offset, len } => return shards.read(id, offset, len).await,
            Request::ReadJournal { id, cursor } => return Box::pin(journals.read(id, cursor)).await,
            Request::CreateShard { volume, epoch, shard, priority } => {
                Box::pin(shards.create(volume, epoch, shard, priority)).await
            }
            Request::AppendShard { id, generation, first_row, strip_crcs } => {
                shards.append(id, generation, first_row, &strip_crcs, payload).await
            }
            Request::SealShard { id, rows } => Box::pin(shards.seal(id, rows)).await,
            Request::ListShards { volume, from } => Ok(shards.list(volume, from)),
            Request::DeleteShards { volume, numbers } => Box::pin(shards.delete(volume, &numbers)).await,
            Request::CreateJournal { id, recovered, members, write_quorum } => {
                Box::pin(journals.create(id, recovered, members, write_quorum)).await
            }
            Request::AppendJournal { id } => Box::pin(journals.append(id, payload)).await,
            Request::TrimJournal { id, below } => Box::pin(journals.trim(id, below)).await,
            Request::RenewLease { id } => journals.renew_lease(id),
            Request::FenceJournal { id, by } => Box::pin(journals.fence(id, by)).await,
            Request::ReleaseJournals { id } => Box::pin(journals.release_through(id)).await,
            Request::Room => Ok(shards.room()),
        };
        response.map(Reply::from)
    }

    /// Frees all that a volume has here. The caller has a positive record of its deletion.
    pub async fn purge(&self, volume: VolumeId) -> Result<(), DeviceError> {
        self.journals.release_through(JournalId { volume, epoch: Epoch(u32::MAX) }).await?;
        self.shards.purge(volume).await
    }
}
