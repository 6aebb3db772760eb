//! Giving space back to the devices. Both ways rest on a checkpoint that is durable on w members.

use futures_util::{StreamExt, stream};
use varve_device::{JournalId, Request, ShardId, ShardState};
use varve_format::SegmentNumber;
use varve_peer::CallError;
use varve_types::{DeviceId, Epoch};

use crate::{StorageError, head::Head, ledger::Verdict};

const CONCURRENT_DEVICES: usize = 8;

impl Head {
    pub(crate) fn request_sweep(&self, devices: impl IntoIterator<Item = DeviceId>) {
        for device in devices {
            self.chores.unswept.borrow_mut().insert(device);
            self.signals.chores.notify();
        }
    }

    pub(super) fn sweepable(&self) -> Vec<DeviceId> {
        let (peers, mut unswept) = (&self.resources.peers, self.chores.unswept.borrow_mut());
        unswept.retain(|device| peers.map().devices.contains_key(device));
        unswept.iter().copied().filter(|device| !peers.is_suspect(*device)).collect()
    }

    /// Whether sweeping or widening waits for a device that is silent here, and that the control plane hears from.
    pub(super) fn awaits_device(&self) -> bool {
        let (peers, unswept) = (&self.resources.peers, self.chores.unswept.borrow());
        let map = peers.map();
        let is_due =
            |device: &DeviceId| map.devices.get(device).is_some_and(|it| it.online) && peers.is_suspect(*device);
        unswept.iter().any(is_due) || self.narrow_units() > 0 && map.devices.keys().any(is_due)
    }

    /// The usual way: the segments that this head saw die.
    pub(super) async fn delete_dead(&self) -> Result<(), StorageError> {
        self.request_sweep(self.resources.segments.delete(self.id, &self.ledger.take_dead()).await);
        self.note_room();
        Ok(())
    }

    /// Asks devices what they hold, to find what crashes, absences and repairs have left behind.
    pub(super) async fn sweep(&self) -> Result<(), StorageError> {
        let sweep = async |device| {
            self.chores.unswept.borrow_mut().remove(&device);
            let outcome = self.sweep_device(device).await;
            self.request_sweep((outcome != Ok(true)).then_some(device));
            outcome
        };
        let outcomes: Vec<_> =
            stream::iter(self.sweepable()).map(sweep).buffer_unordered(CONCURRENT_DEVICES).collect().await;
        self.note_room();
        let unjudged = outcomes.contains(&Ok(false));
        // One that is away is swept when it is back, without a pause.
        let failure = outcomes.into_iter().filter_map(Result::err).find(|error| !error.is_outage());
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
        let (mut from, mut judged, mut is_second_look) = (Some(SegmentNumber::default()), true, false);
        while let Some(first) = from {
            let shards = store.list_shards(device, volume, first).await?;
            let (mut dead, mut sealed_any) = (Vec::new(), false);
            for &(number, state) in &shards {
                match (self.ledger.judge(number), state) {
                    (Verdict::Dead, _) => dead.push(number),
                    (Verdict::Stray, _) => judged = false,
                    (Verdict::Leave, _) | (_, ShardState::Sealed) => {}
                    (Verdict::Filed(rows), ShardState::Open) => {
                        store.seal_shard(device, ShardId { volume, number }, rows.into()).await?;
                        sealed_any = true;
                    }
                    (Verdict::Filed(_) | Verdict::Table, _) => self.ledger.doubt(number),
                }
            }
            store.delete_shards(device, volume, &dead).await?;
            // A seal may have left a shard doubtful, which only a second look shows.
            if sealed_any && !std::mem::replace(&mut is_second_look, true) {
                continue;
            }
            is_second_look = false;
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
