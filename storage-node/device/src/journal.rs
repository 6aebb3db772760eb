//! One member's copies of volumes' journals, one for each epoch.
//!
//! - An append is answered only after its frame is durable, and frames are written one at a time.
//! - A fence takes effect at once, and is answered only after it is durable and earlier appends have ended.
//! - A journal's own entry goes before its pieces do, so a half-freed journal is absent and not merely short.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, VecDeque},
    ops::RangeBounds,
    rc::Rc,
};

use bytes::Bytes;
use tokio::sync::Mutex;
use varve_format::{
    Batch, EntryBody, FRAME_HEADER_BYTES, FrameHeader, JournalEntry, MAX_BATCH_BYTES, Sequence, TableEntry, UNIT_BYTES,
    frame_bytes,
};
use varve_io::AlignedBuf;
use varve_types::{Epoch, VolumeId};

use crate::{
    DeviceError, JournalCursor, JournalId, Reply, Response,
    journal_scan::{PieceScan, scan_piece},
    protocol::require,
    space::{Holder, Units},
    store::{Allocator, nonce},
    table::{EntryIndex, Ticket},
};

/// Pieces grow with the journal up to this, so an idle journal is small and a busy one rarely touches the table.
const MAX_PIECE_UNITS: u32 = 4;

struct Piece {
    number: u64,
    index: EntryIndex,
    nonce: u64,
    units: Units,
    /// Of its table entry, which must be durable before a frame in it counts.
    ticket: Ticket,
    first_frame: u64,
    used_bytes: usize,
    /// Past every record in it.
    end: Sequence,
}

impl Piece {
    fn new(number: u64, index: EntryIndex, entry: &TableEntry, ticket: Ticket) -> Self {
        let (nonce, units) = (entry.nonce, Units::new(&entry.units));
        Self { number, index, nonce, units, ticket, first_frame: 0, used_bytes: 0, end: Sequence::default() }
    }

    fn size_bytes(&self) -> usize {
        self.units.len() * UNIT_BYTES as usize
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Tail {
    /// The journal dates from before the process started, and has not been read since.
    Unknown,
    /// `piece` is a position in [`Log::pieces`].
    At {
        piece: usize,
        frame: u64,
    },
    Released,
}

struct Log {
    /// In ascending order.
    pieces: VecDeque<Piece>,
    tail: Tail,
}

struct Journal {
    id: JournalId,
    index: EntryIndex,
    entry: Cell<JournalEntry>,
    /// Not stored: forgetting it only costs a successor the wait for the lease.
    resigned: Cell<bool>,
    /// Found so by a scrub or an append. The head hears of it when it renews its lease.
    damaged: Cell<bool>,
    log: Mutex<Log>,
}

impl Journal {
    fn new(id: JournalId, index: EntryIndex, entry: JournalEntry, tail: Tail) -> Self {
        let log = Mutex::new(Log { pieces: VecDeque::new(), tail });
        Self { id, index, entry: Cell::new(entry), resigned: Cell::new(false), damaged: Cell::new(false), log }
    }

    fn check_fence(&self) -> Result<(), DeviceError> {
        let fence = self.entry.get().fence;
        if fence > self.id.epoch { Err(DeviceError::Fenced(fence)) } else { Ok(()) }
    }

    async fn lock(&self) -> Result<tokio::sync::MutexGuard<'_, Log>, DeviceError> {
        Some(self.log.lock().await).filter(|log| log.tail != Tail::Released).ok_or(DeviceError::Absent)
    }
}

fn table_entry(id: JournalId, entry: JournalEntry) -> TableEntry {
    TableEntry { volume: id.volume, epoch: id.epoch, nonce: 0, units: Vec::new(), body: EntryBody::Journal(entry) }
}

#[derive(Default)]
pub(crate) struct LoadedJournals {
    entries: BTreeMap<JournalId, (EntryIndex, JournalEntry)>,
    pieces: BTreeMap<(JournalId, u64), Piece>,
}

impl LoadedJournals {
    /// False if the journal is known already.
    pub(crate) fn load(&mut self, index: EntryIndex, entry: &TableEntry, journal: JournalEntry) -> bool {
        self.entries.insert(JournalId { volume: entry.volume, epoch: entry.epoch }, (index, journal)).is_none()
    }

    pub(crate) fn load_piece(&mut self, index: EntryIndex, entry: &TableEntry, number: u64) -> bool {
        let id = JournalId { volume: entry.volume, epoch: entry.epoch };
        self.pieces.insert((id, number), Piece::new(number, index, entry, Ticket::default())).is_none()
    }
}

pub(crate) struct Journals {
    allocator: Rc<Allocator>,
    journals: RefCell<BTreeMap<JournalId, Rc<Journal>>>,
}

impl Journals {
    /// Finishes the trims and releases that a crash cut short.
    pub(crate) async fn new(allocator: Rc<Allocator>, loaded: LoadedJournals) -> Result<Self, DeviceError> {
        let mut journals = BTreeMap::new();
        for (id, (index, entry)) in loaded.entries {
            journals.insert(id, Journal::new(id, index, entry, Tail::Unknown));
        }
        let mut left_over = Vec::new();
        for ((id, number), piece) in loaded.pieces {
            match journals.get_mut(&id).filter(|journal| number >= journal.entry.get().first_piece) {
                Some(journal) => journal.log.get_mut().pieces.push_back(piece),
                None => left_over.push(piece),
            }
        }
        let journals = RefCell::new(journals.into_iter().map(|(id, journal)| (id, Rc::new(journal))).collect());
        let this = Self { allocator, journals };
        this.free_pieces(left_over).await?;
        Ok(this)
    }

    pub(crate) fn volumes(&self) -> Vec<VolumeId> {
        self.journals.borrow().keys().map(|id| id.volume).collect()
    }

    pub(crate) fn entries(&self) -> Vec<(JournalId, JournalEntry)> {
        self.journals.borrow().values().map(|journal| (journal.id, journal.entry.get())).collect()
    }

    fn get(&self, id: JournalId) -> Result<Rc<Journal>, DeviceError> {
        self.journals.borrow().get(&id).cloned().ok_or(DeviceError::Absent)
    }

    pub(crate) async fn create(
        &self,
        id: JournalId,
        recovered: Epoch,
        members: u8,
        write_quorum: u8,
    ) -> Result<Response, DeviceError> {
        require(recovered < id.epoch, "a journal must follow the one it recovers")?;
        self.release(JournalId { epoch: Epoch(recovered.0 + 1), ..id }..id).await?;
        require(self.get(id).is_err(), "the journal exists")?;
        let entry = JournalEntry {
            fence: id.epoch,
            members,
            write_quorum,
            first_piece: 0,
            first_frame: 0,
            trimmed: Sequence(0),
        };
        let (index, ticket) = self.allocator.table.insert(table_entry(id, entry))?;
        self.journals.borrow_mut().insert(id, Rc::new(Journal::new(id, index, entry, Tail::At { piece: 0, frame: 0 })));
        self.allocator.table.commit(ticket).await?;
        Ok(Response::JournalCreated { journal_units: self.allocator.superblock.journal_units })
    }

    pub(crate) fn renew_lease(&self, id: JournalId) -> Result<Response, DeviceError> {
        let journal = self.get(id)?;
        journal.check_fence()?;
        if journal.damaged.get() { Err(DeviceError::JournalDamaged) } else { Ok(Response::Done) }
    }

    pub(crate) fn resign(&self, id: JournalId) -> Result<Response, DeviceError> {
        self.get(id)?.resigned.set(true);
        Ok(Response::Done)
    }

    /// Marks the journals that have lost a frame, so that their heads replace them. Says how many it newly found.
    pub(crate) async fn scrub(&self) -> u64 {
        // An only copy cannot be replaced, and its head may yet trim past the damage.
        let journals: Vec<_> =
            self.journals.borrow().values().filter(|journal| journal.entry.get().members > 1).cloned().collect();
        let mut found = 0;
        for journal in journals {
            let mut cursor = None;
            // One piece at a time, with a turn for appends in between. What a trim takes meanwhile needs no check.
            while let Ok(mut log) = journal.lock().await
                && !journal.damaged.get()
            {
                let Ok((tail, _)) = self.find_tail(&journal, &mut log).await else {
                    found += 1;
                    break;
                };
                let kept = cursor.filter(|cursor: &JournalCursor| cursor.piece >= journal.entry.get().first_piece);
                let (scan, next) = self.read_piece(&journal, &log, kept).await;
                journal.damaged.set(scan.damaged);
                found += u64::from(scan.damaged);
                cursor = next.filter(|next| log.pieces.get(tail).is_some_and(|last| next.piece <= last.number));
                if cursor.is_none() {
                    break;
                }
            }
        }
        found
    }

    pub(crate) fn damaged(&self) -> u64 {
        self.journals.borrow().values().filter(|journal| journal.damaged.get()).count() as u64
    }

    pub(crate) async fn append(&self, id: JournalId, payload: Vec<Bytes>) -> Result<Response, DeviceError> {
        let batch_bytes: usize = payload.iter().map(Bytes::len).sum();
        require(batch_bytes <= MAX_BATCH_BYTES, "the batch is too long")?;
        let parts = [&[0; FRAME_HEADER_BYTES][..]].into_iter().chain(payload.iter().map(|part| &part[..]));
        let mut frame = AlignedBuf::gather(parts);
        drop(payload);
        let end = Batch::verify(&frame[FRAME_HEADER_BYTES..][..batch_bytes])
            .map_err(|error| DeviceError::Invalid(format!("the batch is damaged: {error}")))?;

        let journal = self.get(id)?;
        let mut log = journal.lock().await?;
        journal.check_fence()?;
        let (mut position, index) = self.find_tail(&journal, &mut log).await?;
        let len = frame_bytes(batch_bytes);
        if log.pieces.get(position).is_some_and(|piece| piece.used_bytes + len > piece.size_bytes()) {
            position += 1;
        }
        if position == log.pieces.len() {
            let _committed_below = self.add_piece(&journal, &mut log)?;
        }
        let piece = &mut log.pieces[position];
        self.allocator.table.commit(piece.ticket).await?;
        FrameHeader { index, batch_bytes }.write(&mut frame, piece.nonce);
        let offset = u32::try_from(piece.used_bytes).expect("a piece is at most 4 MiB");
        self.allocator.media.write_units(&piece.units, offset, frame.freeze()).await?;
        if piece.used_bytes == 0 {
            piece.first_frame = index;
        }
        piece.used_bytes += len;
        piece.end = piece.end.max(end);
        let half_full = piece.used_bytes > piece.size_bytes() / 2;
        log.tail = Tail::At { piece: position, frame: index + 1 };

        // With the next piece ready, no append waits for the table. If there is no room now, the append that
        // needs it tries again.
        if half_full
            && position + 1 == log.pieces.len()
            && let Ok(ticket) = self.add_piece(&journal, &mut log)
        {
            let allocator = self.allocator.clone();
            self.allocator.runtime.spawn(async move { drop(allocator.table.commit(ticket).await) });
        }
        Ok(Response::Appended { crowded: self.allocator.space.borrow().journals_are_crowded() })
    }

    fn add_piece(&self, journal: &Journal, log: &mut Log) -> Result<Ticket, DeviceError> {
        let number = log.pieces.back().map_or(journal.entry.get().first_piece, |last| last.number + 1);
        let wanted = (1..=MAX_PIECE_UNITS).nth(log.pieces.len() / 2).unwrap_or(MAX_PIECE_UNITS);
        let entry = TableEntry {
            volume: journal.id.volume,
            epoch: journal.id.epoch,
            nonce: nonce(&*self.allocator.runtime),
            units: self.allocator.space.borrow_mut().allocate_journal(wanted)?,
            body: EntryBody::JournalPiece { index: number },
        };
        let (index, ticket) = self.allocator.insert(&entry, Holder::Journal)?;
        log.pieces.push_back(Piece::new(number, index, &entry, ticket));
        Ok(ticket)
    }

    async fn scan(&self, piece: &Piece, first_frame: u64) -> PieceScan {
        let (bytes, unreadable) = self.allocator.media.salvage(&piece.units, 0, piece.size_bytes()).await;
        scan_piece(&bytes, &unreadable, piece.nonce, first_frame)
    }

    /// The position of the piece that was last written, and the index of the next frame.
    async fn find_tail(&self, journal: &Journal, log: &mut Log) -> Result<(usize, u64), DeviceError> {
        if log.tail == Tail::Unknown {
            let (mut last, mut frame, mut damaged) = (0, journal.entry.get().first_frame, false);
            for (position, piece) in log.pieces.iter_mut().enumerate() {
                let scan = self.scan(piece, frame).await;
                (piece.first_frame, piece.used_bytes, piece.end) = (frame, scan.used_bytes, scan.end);
                last = if scan.batches.is_empty() { last } else { position };
                (frame, damaged) = (scan.next_frame, damaged || scan.damaged || scan.may_go_on);
            }
            log.tail = Tail::At { piece: last, frame };
            journal.damaged.update(|known| known || damaged);
        }
        match log.tail {
            Tail::At { piece, frame } if !journal.damaged.get() => Ok((piece, frame)),
            _ => Err(DeviceError::JournalDamaged),
        }
    }

    pub(crate) async fn trim(&self, id: JournalId, below: Sequence) -> Result<Response, DeviceError> {
        let journal = self.get(id)?;
        let mut log = journal.lock().await?;
        journal.check_fence()?;
        let (position, frame) = self.find_tail(&journal, &mut log).await?;
        let count = log.pieces.iter().take(position).take_while(|piece| piece.end <= below).count();
        if count == 0 {
            return Ok(Response::Done);
        }
        let trimmed: Vec<Piece> = log.pieces.drain(..count).collect();
        log.tail = Tail::At { piece: position - count, frame };
        let (first, old) = (&log.pieces[0], journal.entry.get());
        let entry = JournalEntry {
            first_piece: first.number,
            first_frame: first.first_frame,
            trimmed: old.trimmed.max(below),
            ..old
        };
        journal.entry.set(entry);
        let ticket = self.allocator.table.replace(journal.index, table_entry(id, entry));
        drop(log);
        self.allocator.table.commit(ticket).await?;
        self.free_pieces(trimmed).await?;
        Ok(Response::Done)
    }

    pub(crate) async fn fence(&self, id: JournalId, by: Epoch) -> Result<Response, DeviceError> {
        require(by > id.epoch, "only a later epoch can fence a journal")?;
        let journal = self.get(id)?;
        let old = journal.entry.get();
        if old.fence > by {
            return Err(DeviceError::Fenced(old.fence));
        }
        journal.entry.set(JournalEntry { fence: by, ..old });
        let log = journal.lock().await?;
        let (table, entry) = (&self.allocator.table, journal.entry.get());
        table.commit(table.replace(journal.index, table_entry(id, entry))).await?;
        let held = |piece: &Piece| if log.tail == Tail::Unknown { piece.size_bytes() } else { piece.used_bytes } as u64;
        let bytes = log.pieces.iter().map(held).sum();
        Ok(Response::Fenced { trimmed: entry.trimmed, bytes, resigned: journal.resigned.get() })
    }

    pub(crate) async fn read(&self, id: JournalId, cursor: Option<JournalCursor>) -> Result<Reply, DeviceError> {
        let journal = self.get(id)?;
        require(journal.check_fence().is_err(), "only a fenced journal can be read")?;
        let (scan, next) = self.read_piece(&journal, &*journal.lock().await?, cursor).await;
        let lengths = scan.batches.iter().map(|batch| u32::try_from(batch.len()).unwrap_or(u32::MAX)).collect();
        let response = Response::Batches { lengths, damaged: scan.damaged || journal.damaged.get(), next };
        Ok(Reply { response, payload: scan.batches.concat().into() })
    }

    async fn read_piece(
        &self,
        journal: &Journal,
        log: &Log,
        cursor: Option<JournalCursor>,
    ) -> (PieceScan, Option<JournalCursor>) {
        let entry = journal.entry.get();
        let cursor = cursor.unwrap_or(JournalCursor { piece: entry.first_piece, frame: entry.first_frame });
        let mut pieces = log.pieces.iter().skip_while(|piece| piece.number < cursor.piece);
        let mut scan = match pieces.next() {
            Some(piece) => self.scan(piece, cursor.frame).await,
            None => PieceScan::default(),
        };
        let next = pieces.next().map(|piece| JournalCursor { piece: piece.number, frame: scan.next_frame });
        // While this process knows how many frames it wrote, rot in the last one cannot pass for a torn write.
        if let Tail::At { piece, frame } = log.tail {
            let is_last = log.pieces.get(piece).is_none_or(|last| last.number <= cursor.piece);
            scan.damaged |= is_last && frame > scan.next_frame;
        } else {
            scan.damaged |= scan.may_go_on;
        }
        (scan, next)
    }

    pub(crate) async fn release_through(&self, id: JournalId) -> Result<Response, DeviceError> {
        self.release(JournalId { epoch: Epoch(0), ..id }..=id).await.map(|()| Response::Done)
    }

    async fn release(&self, ids: impl RangeBounds<JournalId>) -> Result<(), DeviceError> {
        let journals: Vec<_> = self.journals.borrow().range(ids).map(|(_, journal)| journal.clone()).collect();
        for journal in journals {
            let Ok(mut log) = journal.lock().await else { continue };
            log.tail = Tail::Released;
            self.allocator.table.commit(self.allocator.table.remove(journal.index)).await?;
            self.free_pieces(log.pieces.drain(..).collect()).await?;
            self.journals.borrow_mut().remove(&journal.id);
        }
        Ok(())
    }

    async fn free_pieces(&self, pieces: Vec<Piece>) -> Result<(), DeviceError> {
        let entries: Vec<_> = pieces.iter().map(|piece| piece.index).collect();
        let units: Vec<_> = pieces.iter().flat_map(|piece| piece.units.to_vec()).collect();
        self.allocator.free(&entries, &units, Holder::Journal).await
    }
}
