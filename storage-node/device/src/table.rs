//! The device's table on disk. Changes are queued at once and committed in groups.
//!
//! A page is written to the first copy and then to the second, and only then is a change acknowledged. So a
//! power cut tears at most one copy, and rot in either one never brings back an older state, such as a lower fence.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use futures_util::future::join_all;
use varve_format::{ENTRIES_PER_PAGE, FormatError, PAGE_BYTES, SUPERBLOCK_OFFSETS, Superblock, TableEntry, TablePage};
use varve_io::AlignedBuf;

use crate::{DeviceError, OpenError, media::Media};

/// The table grows by this many pages, as each step rewrites the superblock.
const GROWTH_PAGES: u32 = 16;
/// Free entries are reused lowest first, so a few pages take most changes.
const CACHED_PAGES: usize = 64;
const LOAD_PAGES: u32 = 256;

/// An entry's place in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EntryIndex(u32);

/// Stands for a queued change, and all before it.
#[derive(Clone, Copy, Default)]
#[must_use = "a change is not durable until it is committed"]
pub(crate) struct Ticket(u64);

pub(crate) struct Table {
    media: Rc<Media>,
    superblock: Cell<Superblock>,
    /// Entries below `high_water` that are not in use.
    free: RefCell<BTreeSet<EntryIndex>>,
    high_water: Cell<u32>,
    queued: RefCell<BTreeMap<EntryIndex, Option<TableEntry>>>,
    last_queued: Cell<u64>,
    last_durable: Cell<u64>,
    /// Held while committing. The pages are as they are on disk.
    cache: tokio::sync::Mutex<BTreeMap<u32, TablePage>>,
}

pub(crate) async fn write_superblock(media: &Media, superblock: &Superblock) -> Result<(), DeviceError> {
    for offset in SUPERBLOCK_OFFSETS {
        media.write(offset, AlignedBuf::padded(&superblock.encode())).await?;
    }
    Ok(())
}

impl Table {
    /// Shows `found` every entry in use, and mends the pages whose copies differ.
    pub(crate) async fn load(
        media: Rc<Media>,
        superblock: Superblock,
        mut found: impl FnMut(EntryIndex, TableEntry) -> Result<(), OpenError>,
    ) -> Result<Self, OpenError> {
        let (mut free, mut high_water, mut mend) = (BTreeSet::new(), 0, Vec::new());
        for first in (0..superblock.table_pages_used).step_by(LOAD_PAGES as usize) {
            let pages = first..superblock.table_pages_used.min(first + LOAD_PAGES);
            let read = |copy| media.read(superblock.table_page_offset(copy, first), pages.len() * PAGE_BYTES);
            let chunks = [read(0).await, read(1).await];
            for (nth, page) in pages.clone().enumerate() {
                let mut copies = [Err(FormatError::Truncated), Err(FormatError::Truncated)];
                for ((copy, chunk), decoded) in (0..).zip(&chunks).zip(&mut copies) {
                    // One bad sector fails the whole chunk, so its pages are then read one by one.
                    let bytes = match chunk {
                        Ok(chunk) => chunk.slice(nth * PAGE_BYTES..(nth + 1) * PAGE_BYTES),
                        Err(_) => {
                            media.read(superblock.table_page_offset(copy, page), PAGE_BYTES).await.unwrap_or_default()
                        }
                    };
                    *decoded = TablePage::decode(&bytes, superblock.nonce, page);
                }
                let (newest, stale_copy) = newest(copies).map_err(|source| OpenError::Table { page, source })?;
                if let Some(copy) = stale_copy {
                    mend.push((superblock.table_page_offset(copy, page), newest.encode(superblock.nonce, page)));
                }
                for (index, entry) in (page * ENTRIES_PER_PAGE..).zip(newest.entries) {
                    let Some(entry) = entry else { continue };
                    free.extend((high_water..index).map(EntryIndex));
                    high_water = index + 1;
                    found(EntryIndex(index), entry)?;
                }
            }
        }
        for (offset, page) in mend {
            media.write(offset, AlignedBuf::padded(&page)).await?;
        }
        Ok(Self {
            media,
            superblock: Cell::new(superblock),
            free: RefCell::new(free),
            high_water: Cell::new(high_water),
            queued: RefCell::default(),
            last_queued: Cell::new(0),
            last_durable: Cell::new(0),
            cache: tokio::sync::Mutex::default(),
        })
    }

    pub(crate) fn insert(&self, entry: TableEntry) -> Result<(EntryIndex, Ticket), DeviceError> {
        let reused = self.free.borrow_mut().pop_first();
        let index = match reused {
            Some(index) => index,
            None if self.high_water.get() / ENTRIES_PER_PAGE < self.superblock.get().table_pages => {
                EntryIndex(self.high_water.replace(self.high_water.get() + 1))
            }
            None => return Err(DeviceError::NoSpace),
        };
        Ok((index, self.replace(index, entry)))
    }

    pub(crate) fn replace(&self, index: EntryIndex, entry: TableEntry) -> Ticket {
        self.queue(index, Some(entry))
    }

    pub(crate) fn remove(&self, index: EntryIndex) -> Ticket {
        assert!(self.free.borrow_mut().insert(index), "{index:?} is removed twice");
        self.queue(index, None)
    }

    /// Stands for every change queued so far.
    pub(crate) fn latest(&self) -> Ticket {
        Ticket(self.last_queued.get())
    }

    fn queue(&self, index: EntryIndex, entry: Option<TableEntry>) -> Ticket {
        self.queued.borrow_mut().insert(index, entry);
        self.last_queued.update(|last| last + 1);
        self.latest()
    }

    /// Changes that are committed together may reach the disk in any order.
    pub(crate) async fn commit(&self, ticket: Ticket) -> Result<(), DeviceError> {
        if self.last_durable.get() >= ticket.0 {
            return Ok(());
        }
        let mut cache = self.cache.lock().await;
        if self.last_durable.get() >= ticket.0 {
            return Ok(());
        }
        self.media.check()?;
        let (changes, last) = (self.queued.take(), self.last_queued.get());
        let mut pages: BTreeMap<u32, TablePage> = BTreeMap::new();
        for (EntryIndex(index), entry) in changes {
            let number = index / ENTRIES_PER_PAGE;
            let mut page = match pages.remove(&number).or_else(|| cache.remove(&number)) {
                Some(page) => page,
                None => self.read_page(number).await?,
            };
            page.entries[(index % ENTRIES_PER_PAGE) as usize] = entry;
            pages.insert(number, page);
        }
        self.write_pages(&mut pages).await?;
        cache.append(&mut pages);
        while cache.len() > CACHED_PAGES {
            cache.pop_first();
        }
        self.last_durable.set(last);
        Ok(())
    }

    async fn write_pages(&self, pages: &mut BTreeMap<u32, TablePage>) -> Result<(), DeviceError> {
        let superblock = self.superblock.get();
        let encode = |(number, page): (&u32, &mut TablePage)| {
            page.revision += 1;
            (*number, AlignedBuf::padded(&page.encode(superblock.nonce, *number)))
        };
        let encoded: Vec<_> = pages.iter_mut().map(encode).collect();
        for copy in 0..2 {
            let writes = encoded
                .iter()
                .map(|(number, bytes)| self.media.write(superblock.table_page_offset(copy, *number), bytes.clone()));
            join_all(writes).await.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    async fn read_page(&self, page: u32) -> Result<TablePage, DeviceError> {
        while page >= self.superblock.get().table_pages_used {
            self.grow().await?;
        }
        Ok(self.read_copies(page).await?.0)
    }

    async fn read_copies(&self, page: u32) -> Result<(TablePage, Option<u32>), DeviceError> {
        let superblock = self.superblock.get();
        let read = async |copy| {
            let bytes = self.media.read(superblock.table_page_offset(copy, page), PAGE_BYTES).await;
            TablePage::decode(&bytes.unwrap_or_default(), superblock.nonce, page)
        };
        let (first, second) = futures_util::future::join(read(0), read(1)).await;
        let fail = |error| self.media.fail(format!("both copies of table page {page} are damaged: {error}"));
        newest([first, second]).map_err(fail)
    }

    /// Which copies of the superblock are as they should be.
    async fn sound_labels(&self) -> [bool; 2] {
        let is_sound = async |offset| {
            let bytes = self.media.read(offset, PAGE_BYTES).await.unwrap_or_default();
            Superblock::decode(&bytes) == Ok(self.superblock.get())
        };
        [is_sound(SUPERBLOCK_OFFSETS[0]).await, is_sound(SUPERBLOCK_OFFSETS[1]).await]
    }

    /// Fails the device if it has lost its label, as one that was pulled, zeroed or cut short has.
    pub(crate) async fn check_label(&self) -> Result<(), DeviceError> {
        if self.sound_labels().await.contains(&true) {
            return Ok(());
        }
        // It may have been in the middle of a rewrite.
        let _alone = self.cache.lock().await;
        if self.sound_labels().await.contains(&true) {
            return Ok(());
        }
        Err(self.media.fail("its label cannot be read any more".into()))
    }

    /// Rewrites each copy of the superblock or of a page that has gone bad, and says how many had.
    pub(crate) async fn scrub(&self) -> Result<u64, DeviceError> {
        self.check_label().await?;
        let mut mended = 0;
        {
            let _alone = self.cache.lock().await;
            for (offset, sound) in SUPERBLOCK_OFFSETS.into_iter().zip(self.sound_labels().await) {
                if !sound {
                    self.media.write(offset, AlignedBuf::padded(&self.superblock.get().encode())).await?;
                    mended += 1;
                }
            }
        }
        for number in 0..self.superblock.get().table_pages_used {
            let _alone = self.cache.lock().await;
            if let (page, Some(copy)) = self.read_copies(number).await? {
                let superblock = self.superblock.get();
                let bytes = AlignedBuf::padded(&page.encode(superblock.nonce, number));
                self.media.write(superblock.table_page_offset(copy, number), bytes).await?;
                mended += 1;
            }
        }
        Ok(mended)
    }

    /// The empty pages are durable before the superblock counts them, so a counted page is never just unwritten.
    async fn grow(&self) -> Result<(), DeviceError> {
        let mut superblock = self.superblock.get();
        let pages = superblock.table_pages_used..superblock.table_pages.min(superblock.table_pages_used + GROWTH_PAGES);
        let empty: Vec<u8> =
            pages.clone().flat_map(|page| TablePage::default().encode(superblock.nonce, page)).collect();
        for copy in 0..2 {
            self.media.write(superblock.table_page_offset(copy, pages.start), AlignedBuf::padded(&empty)).await?;
        }
        superblock.table_pages_used = pages.end;
        superblock.revision += 1;
        write_superblock(&self.media, &superblock).await?;
        self.superblock.set(superblock);
        Ok(())
    }
}

/// The page, and the copy that lags behind it if one does.
fn newest(copies: [Result<TablePage, FormatError>; 2]) -> Result<(TablePage, Option<u32>), FormatError> {
    match copies {
        [Err(error @ FormatError::Unsupported { .. }), _] | [_, Err(error @ FormatError::Unsupported { .. })] => {
            Err(error)
        }
        [Ok(first), Ok(second)] if first.revision == second.revision => Ok((first, None)),
        [Ok(first), Ok(second)] if first.revision < second.revision => Ok((second, Some(0))),
        [Ok(first), _] => Ok((first, Some(1))),
        [Err(_), Ok(second)] => Ok((second, Some(0))),
        [Err(error), Err(_)] => Err(error),
    }
}
