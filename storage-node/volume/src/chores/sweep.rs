//! Giving space back to the devices. Both ways rest on a checkpoint that is durable on w members.

use futures_util::{StreamExt, stream};
use varve_device::{JournalId, Request, ShardId};
use varve_format::SegmentNumber;
use varve_peer::CallError;
use varve_types::{DeviceId, Epoch};

use crate::{StorageError, head::Head, ledger::Verdict};

const CONCURRENT_DEVICES: usize = 8;

impl Head {
    pub(crate) fn request_sweep(&self) {
        self.chores.sweep_requested.set(true);
        self.signals.chores.notify();
    }

    /// The usual way: the segments that this head saw die.
    pub(super) async fn delete_dead(&self) -> Result<(), StorageError> {
        if self.resources.segments.delete(self.id, &self.ledger.take_dead()).await.is_err() {
            self.request_sweep();
        }
        self.note_room();
        Ok(())
    }

    /// Asks every device what it holds, to find what crashes and absent devices have left behind.
    pub(super) async fn sweep(&self) -> Result<(), StorageError> {
        self.chores.sweep_requested.set(false);
        let map = self.resources.peers.map();
        let sweeps = stream::iter(map.devices.keys()).map(|device| self.sweep_device(*device));
        let outcomes: Vec<_> = sweeps.buffer_unordered(CONCURRENT_DEVICES).collect().await;
        self.note_room();
        let unjudged = outcomes.contains(&Ok(false));
        let failure = outcomes.into_iter().find_map(Result::err);
        if unjudged || failure.is_some() {
            self.chores.sweep_requested.set(true);
        }
        match failure {
            Some(error) => Err(error.into()),
            None if unjudged => Err(StorageError::NotYet),
            None => Ok(()),
        }
    }

    /// False if the device holds a shard that nobody is writing and that no checkpoint has passed judgement on yet.
    async fn sweep_device(&self, device: DeviceId) -> Result<bool, CallError> {
        let (store, volume) = (&self.resources.segments, self.id);
        let older = JournalId { volume, epoch: Epoch(self.journal.epoch().0 - 1) };
        self.resources.peers.call(device, Request::ReleaseJournals { id: older }, Vec::new()).await?;
        let (mut from, mut judged) = (Some(SegmentNumber::default()), true);
        while let Some(first) = from {
            let shards = store.list_shards(device, volume, first).await?;
            let mut dead = Vec::new();
            for &(number, sealed) in &shards {
                match self.ledger.judge(number) {
                    Verdict::Dead => dead.push(number),
                    Verdict::Filed(rows) if !sealed => {
                        store.seal_shard(device, ShardId { volume, number }, rows.into()).await?
                    }
                    Verdict::Stray => judged = false,
                    Verdict::Filed(_) | Verdict::Leave => {}
                }
            }
            store.delete_shards(device, volume, &dead).await?;
            from = shards
                .last()
                .and_then(|(last, _)| Some(SegmentNumber { sequence: last.sequence.checked_add(1)?, ..*last }));
        }
        if !judged {
            self.ledger.ask_for_checkpoint();
        }
        Ok(judged)
    }
}
