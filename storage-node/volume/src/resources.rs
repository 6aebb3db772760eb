//! What all volumes of a reactor share, so that memory is bounded however many there are.

use std::{cell::Cell, rc::Rc, time::Duration};

use tokio::sync::Semaphore;
use varve_io::MemoryLimit;
use varve_peer::Peers;
use varve_segment::{Copies, SegmentStore};
use varve_types::BLOCK_BYTES;

use crate::map::PageCache;

/// A memtable entry, with its share of the tree and of the list that a flush makes.
const MEMTABLE_ENTRY_BYTES: u64 = 160;

/// A takeover reads and copies this much in a fraction of the time that it has to wait for the lease anyway.
const JOURNAL_BYTES: u64 = 96 << 20;

/// Tests shrink these, so that a few writes reach every mechanism.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// The memtable is flushed after this many block writes, which bounds what opening replays.
    pub flush_blocks: u64,
    /// It is also flushed at this many pinned segments, or this many discards, which bounds the root.
    pub flush_segments: usize,
    pub flush_discards: usize,
    /// A busy volume does not merge its map to find fewer dead blocks than this.
    pub min_hidden_blocks: u64,
    /// More changed segments than this do not go in the root, but in a new snapshot of the table.
    pub inline_segments: usize,
    /// Longer than a filesystem's commit interval, since each rest seals a segment.
    pub idle_after: Duration,
    /// How long writes wait on a full cluster before they fail.
    pub full_patience: Duration,
    /// With node affinity, another node's shard is copied after this many requests of hosts for it. A copy moves at most
    /// four times as much as they did.
    pub reads_before_copy: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            flush_blocks: 128 << 10,
            flush_segments: 96,
            flush_discards: 1024,
            min_hidden_blocks: 2048,
            inline_segments: 512,
            idle_after: Duration::from_secs(8),
            full_patience: Duration::from_secs(10),
            reads_before_copy: 256,
        }
    }
}

/// A quantity of which each volume holds a [`Share`].
pub(crate) struct Budget {
    limit: u64,
    used: Cell<u64>,
    holders: Cell<u64>,
}

impl Budget {
    fn new(limit: u64) -> Rc<Self> {
        Rc::new(Self { limit, used: Cell::new(0), holders: Cell::new(0) })
    }

    pub(crate) fn share(self: &Rc<Self>) -> Share {
        Share { budget: self.clone(), held: Cell::new(0) }
    }
}

pub(crate) struct Share {
    budget: Rc<Budget>,
    held: Cell<u64>,
}

impl Share {
    pub(crate) fn get(&self) -> u64 {
        self.held.get()
    }

    pub(crate) fn set(&self, amount: u64) {
        let (Budget { used, holders, .. }, before) = (&*self.budget, self.held.replace(amount));
        used.set(used.get() - before + amount);
        holders.set(holders.get() - u64::from(before > 0) + u64::from(amount > 0));
    }

    /// Whether `percent` of the budget is in use, and this volume holds an even share of that or more.
    ///
    /// A volume that is held back by this can always end that by giving up its own share, and waits for no other.
    pub(crate) fn is_over(&self, percent: u64) -> bool {
        let Budget { limit, used, holders } = &*self.budget;
        let mark = (limit * percent / 100).max(1);
        used.get() >= mark && self.held.get() * holders.get() >= mark
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
    }
}

pub struct Resources {
    pub(crate) peers: Rc<Peers>,
    pub(crate) segments: Rc<SegmentStore>,
    pub(crate) copies: Rc<Copies>,
    pub(crate) tuning: Tuning,
    pub(crate) cache: PageCache,
    pub(crate) memtable_entries: Rc<Budget>,
    /// Blocks that were admitted and are not yet durable in a segment.
    pub(crate) buffered_blocks: Rc<Budget>,
    // Each of these jobs holds up to a segment in memory. They queue apart, so a long merge delays no flush.
    pub(crate) flushes: Semaphore,
    pub(crate) cleanings: Semaphore,
    pub(crate) minor_merges: Semaphore,
    pub(crate) major_merges: Semaphore,
    pub(crate) inquiries: Semaphore,
    pub(crate) openings: MemoryLimit,
    /// What successors would have to read if this node died, which decides how long its hosts would pause.
    pub(crate) journal_bytes: Rc<Budget>,
}

impl Resources {
    /// Caches and buffers get three quarters of `memory_bytes`; the rest is for the jobs.
    pub fn new(peers: Rc<Peers>, memory_bytes: u64, tuning: Tuning) -> Rc<Self> {
        let jobs =
            |bytes_each: u64| Semaphore::new(usize::try_from(memory_bytes / bytes_each).unwrap_or(64).clamp(1, 64));
        let copies = Copies::new(peers.clone(), memory_bytes / 40, tuning.reads_before_copy);
        let resources = Rc::new(Self {
            segments: SegmentStore::new(peers.clone(), copies.clone()),
            copies,
            peers,
            tuning,
            cache: PageCache::new(memory_bytes * 3 / 8),
            memtable_entries: Budget::new(memory_bytes / 4 / MEMTABLE_ENTRY_BYTES),
            buffered_blocks: Budget::new(memory_bytes / 10 / u64::from(BLOCK_BYTES)),
            flushes: jobs(128 << 20),
            cleanings: jobs(128 << 20),
            minor_merges: jobs(256 << 20),
            major_merges: jobs(256 << 20),
            inquiries: Semaphore::new(1),
            openings: MemoryLimit::new(memory_bytes / 4),
            journal_bytes: Budget::new(JOURNAL_BYTES),
        });
        resources.peers.runtime().spawn(resources.clone().release_idle_memory());
        resources
    }

    /// A node that has read no map page between two rounds gives its cache back.
    async fn release_idle_memory(self: Rc<Self>) {
        loop {
            self.peers.runtime().sleep(Copies::SWEEP_INTERVAL).await;
            self.cache.empty_if_unused();
            self.copies.sweep();
        }
    }
}
