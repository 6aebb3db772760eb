//! Decoded map pages of all volumes, least recently used first out. Pages never change, so none goes stale.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use hashlink::LinkedHashMap;
use varve_format::{BlockAddress, RunId};
use varve_types::{Epoch, VolumeId};

use super::page::Page;

/// The key, the list node and the allocator's own share.
const ENTRY_OVERHEAD_BYTES: usize = 192;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum PageKey {
    Stored(BlockAddress),
    /// A leaf that was worked out from all the runs of one stack of a [`super::View`].
    Region {
        epoch: Epoch,
        stack: u32,
        region: u64,
    },
}

type Pages = LinkedHashMap<(VolumeId, PageKey), (RunId, Rc<Page>)>;

pub(crate) struct PageCache {
    pages: RefCell<Pages>,
    limit_bytes: u64,
    used_bytes: Cell<u64>,
    was_used: Cell<bool>,
}

fn weight(page: &Page) -> u64 {
    (page.memory_bytes() + ENTRY_OVERHEAD_BYTES) as u64
}

impl PageCache {
    pub(crate) fn new(limit_bytes: u64) -> Self {
        Self { pages: RefCell::new(Pages::new()), limit_bytes, used_bytes: Cell::new(0), was_used: Cell::new(false) }
    }

    pub(crate) fn get(&self, volume: VolumeId, key: PageKey) -> Option<Rc<Page>> {
        self.was_used.set(true);
        let mut pages = self.pages.borrow_mut();
        // Keeping the order touches three more nodes, and is of no use while nothing is about to go.
        if self.used_bytes.get() < self.limit_bytes / 2 {
            return pages.get(&(volume, key)).map(|(_, page)| page.clone());
        }
        pages.to_back(&(volume, key)).map(|(_, page)| page.clone())
    }

    pub(crate) fn insert(&self, volume: VolumeId, run: RunId, key: PageKey, page: Rc<Page>) {
        let mut pages = self.pages.borrow_mut();
        let mut used = self.used_bytes.get() + weight(&page);
        used -= pages.insert((volume, key), (run, page)).map_or(0, |(_, twin)| weight(&twin));
        while used > self.limit_bytes
            && let Some((_, (_, oldest))) = pages.pop_front()
        {
            used -= weight(&oldest);
        }
        self.used_bytes.set(used);
    }

    /// Empties it if nothing has looked for a page since the last call.
    pub(crate) fn empty_if_unused(&self) {
        if !self.was_used.take() {
            self.pages.take();
            self.used_bytes.set(0);
        }
    }

    /// Gives back the memory of runs that will not be read again.
    pub(crate) fn forget(&self, volume: VolumeId, runs: &[RunId]) {
        self.pages.borrow_mut().retain(|(owner, _), (run, page)| {
            let gone = *owner == volume && runs.contains(run);
            if gone {
                self.used_bytes.update(|used| used - weight(page));
            }
            !gone
        });
    }
}
