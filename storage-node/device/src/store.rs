//! Formatting and opening a device, and handing each request to the shards or the journals.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use bytes::Bytes;
use varve_format::{
    EntryBody, FormatError, Label, MIN_DEVICE_BYTES, PAGE_BYTES, SUPERBLOCK_OFFSETS, SegmentNumber, Superblock,
    SuperblockError, TableEntry, UNIT_BYTES,
};
use varve_io::{AlignedBuf, Disk, Runtime, Time};
use varve_types::{DeviceState, Epoch, GroupId, VolumeId};

use crate::{
    DeviceError, JournalId, MAX_LIST_SHARDS, Reply, Request, Response, ShardId,
    journal::{Journals, LoadedJournals},
    media::Media,
    protocol::require,
    shard::{Holdings, Shards},
    space::{Holder, Space},
    table::{EntryIndex, Table, Ticket, write_superblock},
};

/// Twice the volumes that a cluster may have.
const MAX_ENDED_VOLUMES: usize = 32_768;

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
    /// What new client data can still take.
    pub room_bytes: u64,
    pub group_bytes: BTreeMap<GroupId, u64>,
    pub state: DeviceState,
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
    pub(crate) allocator: Rc<Allocator>,
    pub(crate) shards: Shards,
    pub(crate) journals: Journals,
    /// When a volume last read or appended.
    pub(crate) served_at: Cell<Option<Time>>,
    /// For each volume, the newest epoch that is known to be over. Not stored: it only spares the sweep some work.
    ended: RefCell<BTreeMap<VolumeId, Epoch>>,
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
            (Space::new(superblock), Holdings::default(), LoadedJournals::default());
        let table = Table::load(media.clone(), superblock, |index, entry| {
            let fits = match entry.body {
                EntryBody::Shard(shard) => {
                    space.claim(&entry.units, Holder::Shard) && shards.load(index, &entry, shard)
                }
                EntryBody::GroupFloor { group, generation } => shards.load_floor(index, group, generation),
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
                media.write(offset, AlignedBuf::padded(&superblock.encode())).await?;
            }
        }

        let allocator = Rc::new(Allocator { runtime, superblock, media, table, space: RefCell::new(space) });
        let journals = Journals::new(allocator.clone(), journals).await?;
        let (shards, (served_at, ended)) = (Shards::new(allocator.clone(), shards), Default::default());
        Ok(Rc::new(Self { shards, journals, allocator, served_at, ended }))
    }

    pub fn label(&self) -> Label {
        self.allocator.superblock.label
    }

    pub fn usage(&self) -> DeviceUsage {
        let Allocator { superblock, media, space, .. } = &*self.allocator;
        let (index, mut group_bytes) = (&self.shards.holdings.borrow().index, BTreeMap::new());
        index.seat_bytes().for_each(|((group, _), bytes)| *group_bytes.entry(group).or_default() += bytes);
        DeviceUsage {
            size_bytes: superblock.size_bytes(),
            used_bytes: u64::from(space.borrow().used_units()) * u64::from(UNIT_BYTES),
            written_bytes: media.written_bytes(),
            volumes: index.volumes().chain(self.journals.volumes()).collect(),
            room_bytes: u64::from(space.borrow().room().client) * u64::from(UNIT_BYTES),
            group_bytes,
            state: match media.failure().cloned() {
                Some(reason) => DeviceState::Failed { reason },
                None if media.is_stalled() => DeviceState::Stalled,
                None => DeviceState::Online,
            },
        }
    }

    /// Unless the request only reads, the future must run to its end.
    pub async fn handle(&self, request: Request, payload: Vec<Bytes>) -> Result<Reply, DeviceError> {
        self.check()?;
        let Self { shards, journals, .. } = self;
        if matches!(request, Request::ReadShard { .. } | Request::AppendShard { .. } | Request::AppendJournal { .. }) {
            self.note_service();
        }
        // Boxing the rare, large futures keeps that of a read or an append small.
        let response = match request {
            Request::ReadShard { id, seat, offset, len } => return shards.read(id, seat, offset, len).await,
            Request::ReadJournal { id, cursor } => return Box::pin(journals.read(id, cursor)).await,
            Request::ReadStrips { id, seat, first_row, rows } => {
                let strips = Box::pin(shards.read_strips(id, seat, first_row, rows)).await?;
                let response =
                    Response::Strips { checks: strips.checks, sealed_rows: strips.sealed_rows, busy: self.is_busy() };
                return Ok(Reply { response, payload: strips.data });
            }
            Request::CreateShard { volume, epoch, shard, priority } => {
                self.check_epoch(JournalId { volume, epoch })?;
                Box::pin(shards.create(volume, epoch, shard, priority)).await
            }
            Request::AppendShard { id, first_row, strip_crcs } => {
                shards.append(id, first_row, &strip_crcs, payload).await
            }
            Request::SealShard { id, rows } => Box::pin(shards.seal(id, rows)).await,
            Request::ListShards { volume, from } => Ok(Response::Shards(shards.list(volume, from))),
            Request::DeleteShards { volume, numbers } => {
                require(numbers.len() <= MAX_LIST_SHARDS, "too many shards")?;
                Box::pin(shards.delete(numbers.into_iter().map(|number| ShardId { volume, number }))).await
            }
            Request::FenceGroup { seat } => {
                Box::pin(shards.raise_floor(seat.group, seat.generation)).await?;
                Ok(Response::GroupFenced {
                    bytes: self.seat_bytes().get(&(seat.group, seat.slot)).copied().unwrap_or(0),
                })
            }
            Request::ListSeat { seat, from } => {
                shards.check_floor(seat.group, seat.generation)?;
                Ok(Response::Page(self.page(from, |group, slot| (group, slot) == (seat.group, seat.slot))))
            }
            Request::SuspectShard { id } => shards.suspect(id),
            Request::VouchForShard { id, seat, strip_crcs } => Box::pin(shards.vouch(id, seat, &strip_crcs)).await,
            Request::CreateJournal { id, recovered, members, write_quorum } => {
                Box::pin(self.create_journal(id, recovered, members, write_quorum)).await
            }
            Request::AppendJournal { id } => Box::pin(journals.append(id, payload)).await,
            Request::TrimJournal { id, below } => Box::pin(journals.trim(id, below)).await,
            Request::RenewLease { id } => journals.renew_lease(id),
            Request::ResignJournal { id } => journals.resign(id),
            Request::FenceJournal { id, by } => Box::pin(journals.fence(id, by)).await,
            Request::ReleaseJournals { id } => Box::pin(self.end_epochs(id)).await,
            Request::Room => Ok(shards.room()),
            Request::Probe => Box::pin(self.probe()).await,
        };
        response.map(Reply::from)
    }

    pub(crate) fn note_service(&self) {
        self.served_at.set(Some(self.allocator.runtime.turn_began()));
    }

    /// Refusing at once keeps requests from piling up behind a disk that hangs.
    pub(crate) fn check(&self) -> Result<(), DeviceError> {
        self.allocator.media.check()?;
        if self.allocator.media.is_stalled() { Err(DeviceError::Stalled) } else { Ok(()) }
    }

    /// A deposed head that wakes after its successor's sweep would otherwise leave shards behind.
    fn check_epoch(&self, id: JournalId) -> Result<(), DeviceError> {
        match self.ended.borrow().get(&id.volume) {
            Some(ended) if *ended >= id.epoch => Err(DeviceError::Fenced(Epoch(ended.0.saturating_add(1)))),
            _ => Ok(()),
        }
    }

    async fn create_journal(
        &self,
        id: JournalId,
        recovered: Epoch,
        members: u8,
        write_quorum: u8,
    ) -> Result<Response, DeviceError> {
        self.check_epoch(id)?;
        // Only an activated epoch writes shards. So a grant that passes over one is late, or from an old copy of the
        // control plane's store, and would free the journal that counts and roll the volume back.
        let unheard_of = SegmentNumber { epoch: Epoch(recovered.0.saturating_add(1)), sequence: 0 };
        if let Some((newer, _)) = self.shards.holdings.borrow().index.of_volume(id.volume, unheard_of).next() {
            return Err(DeviceError::Fenced(newer.epoch));
        }
        let created = self.journals.create(id, recovered, members, write_quorum).await?;
        // A release that came meanwhile did not see it.
        if let Err(ended) = self.check_epoch(id) {
            self.journals.release_through(id).await?;
            return Err(ended);
        }
        Ok(created)
    }

    async fn end_epochs(&self, through: JournalId) -> Result<Response, DeviceError> {
        {
            let mut ended = self.ended.borrow_mut();
            if ended.len() == MAX_ENDED_VOLUMES {
                ended.clear();
            }
            ended.entry(through.volume).and_modify(|epoch| *epoch = through.epoch.max(*epoch)).or_insert(through.epoch);
        }
        self.journals.release_through(through).await
    }

    /// Frees all that a volume has here. The caller has a positive record of its deletion.
    pub async fn purge(&self, volume: VolumeId) -> Result<(), DeviceError> {
        self.check()?;
        self.end_epochs(JournalId { volume, epoch: Epoch(u32::MAX) }).await?;
        self.shards.purge(volume).await
    }
}
