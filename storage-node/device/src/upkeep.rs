//! What a device's own node does with it, beside passing it requests: watching, scrubbing, mending and evicting.

use std::{collections::BTreeMap, pin::pin, rc::Rc, time::Duration};

use futures_util::future::select;
use varve_format::{JournalEntry, PAGE_BYTES, SUPERBLOCK_OFFSETS, ShardEntry};
use varve_types::{Generation, GroupId};

use crate::{DeviceError, DeviceStore, JournalId, Response, ShardDraft, ShardId, ShardPage};

const TICK: Duration = Duration::from_secs(1);
const LABEL_INTERVAL: Duration = Duration::from_secs(2);
/// Short, or the odd write of an idle filesystem would keep repair throttled.
const BUSY_SPAN: Duration = Duration::from_millis(250);

impl DeviceStore {
    /// Notices a disk that hangs, fails or vanishes, also while nothing uses it. Ends when it has failed.
    pub async fn watch(self: Rc<Self>) {
        let (runtime, media) = (&self.allocator.runtime, &self.allocator.media);
        let count_ticks = async {
            while media.failure().is_none() {
                runtime.sleep(TICK).await;
                media.tick();
            }
        };
        let check_label = async {
            while !media.is_orphaned() && self.allocator.table.check_label().await.is_ok() {
                runtime.sleep(LABEL_INTERVAL).await;
            }
            media.fail("its file or device node has been deleted".into());
        };
        select(pin!(count_ticks), pin!(check_label)).await;
        tracing::error!(device = %self.label().device, reason = media.failure(), "a device has failed");
    }

    /// A read error is an answer too: judging those is for [`DeviceStore::watch`].
    pub(crate) async fn probe(&self) -> Result<Response, DeviceError> {
        let media = &self.allocator.media;
        if media.lags_by(1) {
            return Err(DeviceError::Stalled);
        }
        let _ = media.read(SUPERBLOCK_OFFSETS[0], PAGE_BYTES).await;
        Ok(Response::Done)
    }

    /// Whether it has served a volume lately.
    pub fn is_busy(&self) -> bool {
        self.served_at.get().is_some_and(|then| self.allocator.runtime.now() - then < BUSY_SPAN)
    }

    /// The bytes that the shards of each group's slot take.
    pub fn seat_bytes(&self) -> BTreeMap<(GroupId, u8), u64> {
        self.shards.holdings.borrow().index.seat_bytes().collect()
    }

    pub fn journals(&self) -> Vec<(JournalId, JournalEntry)> {
        self.journals.entries()
    }

    /// For each group that has one, the oldest generation whose writers it obeys.
    pub fn floors(&self) -> Vec<(GroupId, Generation)> {
        self.shards.floors()
    }

    /// The slots of a group that have shards here.
    pub fn slots_in(&self, group: GroupId) -> Vec<u8> {
        self.shards.holdings.borrow().index.slots_in(group)
    }

    pub fn shard(&self, id: ShardId) -> Option<ShardEntry> {
        self.shards.stored(id).ok().map(|stored| stored.shard)
    }

    /// Lists the shards whose group and slot are `wanted`.
    pub fn page(&self, from: ShardId, wanted: impl Fn(GroupId, u8) -> bool) -> ShardPage {
        self.shards.holdings.borrow().index.page(from, wanted)
    }

    /// Begins a shard that takes the place of any with that id, which gets no more rows.
    pub async fn draft(&self, id: ShardId, shard: ShardEntry) -> Result<ShardDraft<'_>, DeviceError> {
        self.check()?;
        self.shards.draft(id, shard).await
    }

    /// Waits until shards are in doubt, and takes them. It is for the caller to report again those that stay so.
    pub async fn take_suspects(&self) -> Vec<ShardId> {
        self.shards.suspected.wait_until(|| !self.shards.holdings.borrow().suspects.is_empty()).await;
        std::mem::take(&mut self.shards.holdings.borrow_mut().suspects).into_iter().collect()
    }

    /// Deletes the shards of a slot that the group's `generation` gives to other devices alone.
    ///
    /// It does nothing if the device has heard of a later one, which may give the slot back to it.
    pub async fn evict(&self, group: GroupId, slot: u8, generation: Generation) -> Result<(), DeviceError> {
        self.check()?;
        self.shards.raise_floor(group, generation).await?;
        let mut next = Some(ShardId::FIRST);
        while let Some(from) = next {
            self.shards.check_floor(group, generation)?;
            let page = self.page(from, |other_group, other_slot| (other_group, other_slot) == (group, slot));
            let older = page.shards.into_iter().filter(|(_, shard)| shard.generation < generation);
            self.shards.delete(older.map(|(id, _)| id)).await?;
            self.allocator.runtime.give_way().await;
            next = page.next;
        }
        Ok(())
    }

    /// Mends the label and the table, and has damaged journals replaced. Says how many things were damaged.
    pub async fn scrub_metadata(&self) -> Result<u64, DeviceError> {
        self.check()?;
        Ok(self.allocator.table.scrub().await? + self.journals.scrub().await)
    }

    /// How many journals are known to be damaged, and have yet to be replaced by their heads.
    pub fn damaged_journals(&self) -> u64 {
        self.journals.damaged()
    }
}
