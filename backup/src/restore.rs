//! Reading a backup: to restore it, or only to check it.

use std::ops::Range;

use futures_util::TryStreamExt;
use tokio::sync::mpsc;
use varve_format::{BlockNumber, Change};
use varve_types::{BLOCK_BYTES, BackupId, VolumeId};

use crate::{Manifest, Result, Store, StoreError};

/// How many blocks are worked out together: 256 GiB of them, with a bit for each.
const WINDOW_BLOCKS: u64 = 64 << 20;

/// Blocks for a blank volume. Each block comes once, with its final contents.
pub struct Delivery {
    pub changes: Vec<Change>,
    /// With this one, all blocks before it have been delivered.
    pub done_before: BlockNumber,
}

/// The blocks of a window that a newer layer has spoken for.
struct Covered {
    window: Range<u64>,
    words: Vec<u64>,
}

impl Covered {
    fn bit(&self, block: u64) -> (usize, u64) {
        let offset = block - self.window.start;
        (usize::try_from(offset / 64).expect("a window is small"), 1 << (offset % 64))
    }

    fn is_open(&self, block: u64) -> bool {
        self.window.contains(&block) && {
            let (word, bit) = self.bit(block);
            self.words.get(word).is_none_or(|word| word & bit == 0)
        }
    }

    fn cover(&mut self, change: &Change) {
        for block in change.range().start.0.max(self.window.start)..change.range().end.0.min(self.window.end) {
            let (word, bit) = self.bit(block);
            if self.words.len() <= word {
                self.words.resize(word + 1, 0);
            }
            self.words[word] |= bit;
        }
    }
}

impl Store {
    async fn available(&self, volume: VolumeId, id: BackupId) -> Result<Manifest> {
        let manifest = Some(self.manifest(volume, id).await?).filter(Manifest::is_available);
        manifest.ok_or_else(|| StoreError::Missing(format!("the rest of backup {id}, which is not complete")))
    }

    /// Delivers the blocks from `from` on, and stops early if the receiver goes away.
    pub async fn restore(
        self,
        volume: VolumeId,
        id: BackupId,
        from: BlockNumber,
        to: mpsc::Sender<Delivery>,
    ) -> Result<()> {
        let manifest = self.available(volume, id).await?;
        let (mut start, end) = (from.0, manifest.source.size_bytes / u64::from(BLOCK_BYTES));
        while start < end {
            let window = start..end.min(start + WINDOW_BLOCKS);
            let mut covered = Covered { window: window.clone(), words: Vec::new() };
            for (position, reference) in manifest.layers.iter().enumerate() {
                let (layer, is_bottom) = (self.layer(volume, reference.id), position + 1 == manifest.layers.len());
                let mut packs = layer.index(*reference).await?;
                packs.retain(|pack| pack.range.start.0 < window.end && window.start < pack.range.end.0);
                let mut parcels = layer.parcels(packs);
                while let Some((pack, parcel)) = parcels.try_next().await? {
                    let shows =
                        |change: &&Change| matches!(change, Change::Block(block, ..) if covered.is_open(block.0));
                    let changes = parcel.changes.iter().filter(shows).cloned().collect();
                    if !is_bottom {
                        parcel.changes.iter().for_each(|change| covered.cover(change));
                    }
                    let done_before =
                        BlockNumber(if is_bottom { pack.range.end.0.min(window.end) } else { window.start });
                    if to.send(Delivery { changes, done_before }).await.is_err() {
                        return Ok(());
                    }
                }
            }
            start = window.end;
        }
        Ok(())
    }

    /// Reads and checks every object of the backup. `progress` is told the bytes that are done, and those of the whole.
    pub async fn verify(&self, volume: VolumeId, id: BackupId, progress: impl Fn(u64, u64)) -> Result<u64> {
        let (manifest, mut done) = (self.available(volume, id).await?, 0_u64);
        for reference in &manifest.layers {
            let layer = self.layer(volume, reference.id);
            let packs = layer.index(*reference).await?;
            let mut parcels = layer.parcels(packs);
            while let Some((pack, _)) = parcels.try_next().await? {
                done = done.saturating_add(pack.bytes);
                progress(done, manifest.stored_bytes());
            }
        }
        Ok(done)
    }
}
