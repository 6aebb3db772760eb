//! Telling the control plane what a device holds. No head is at work meanwhile, so the device stands still.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use varve_device::{DeviceError, DeviceStore, JournalId, MAX_READ_BYTES, Request, Response, Seat, ShardId};
use varve_format::{Batch, Content, JournalEntry, Record, Root, Sequence, ShardEntry};
use varve_types::{Epoch, Sighting, StoredState};
use varve_volume::outline;

use crate::Node;

/// Sightings are sent once they come to about this.
const PAGE_BYTES: usize = 1 << 20;
const RETRY: Duration = Duration::from_millis(500);

/// Tries until it has told all, or the survey is no longer asked for.
pub(crate) async fn tell(node: Rc<Node>, store: Rc<DeviceStore>, survey: u64) {
    while node.is_asked_for(survey) {
        let mut pages = Pages { node: &node, store: &store, survey, sent: 0, sightings: Vec::new(), bytes: 0 };
        match pages.send_all().await {
            Ok(()) => return,
            Err(error) => tracing::warn!(device = %store.label().device, error, "a device is not surveyed yet"),
        }
        node.runtime.sleep(RETRY).await;
    }
}

struct Pages<'a> {
    node: &'a Node,
    store: &'a DeviceStore,
    survey: u64,
    sent: u32,
    sightings: Vec<Sighting>,
    bytes: usize,
}

impl Pages<'_> {
    async fn add(&mut self, sighting: Sighting) -> Result<(), String> {
        self.bytes += 64;
        if let Sighting::Journal { state, .. } | Sighting::Root { state, .. } = &sighting {
            let snapshots = state.outline.iter().flat_map(|(_, outline)| &outline.snapshots);
            self.bytes += snapshots.map(|(_, image)| 32 + image.as_ref().map_or(0, Vec::len)).sum::<usize>();
            self.bytes += state.label.as_ref().map_or(0, |(_, label)| label.len());
        }
        if let Sighting::Root { root, .. } = &sighting {
            self.bytes += root.len();
        }
        self.sightings.push(sighting);
        if self.bytes >= PAGE_BYTES { self.send(false).await } else { Ok(()) }
    }

    async fn send(&mut self, is_last: bool) -> Result<(), String> {
        let (survey, device, sightings) = (self.survey, self.store.label().device, std::mem::take(&mut self.sightings));
        let page = varve_types::SurveyPage { survey, device, number: self.sent, is_last, sightings };
        (self.sent, self.bytes) = (self.sent + 1, 0);
        self.node.control.tell(page).await.map_err(|error| error.to_string())
    }

    async fn send_all(&mut self) -> Result<(), String> {
        let (mut seats, mut epochs, mut roots) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
        let mut next = Some(ShardId::FIRST);
        while let Some(from) = next {
            let page = self.store.page(from, |_, _| true);
            for (id, shard) in page.shards {
                let (_, generation, count) =
                    seats.entry((shard.group, shard.slot)).or_insert((shard.layout, shard.generation, 0));
                (*generation, *count) = (shard.generation.max(*generation), *count + 1);
                epochs.insert(id.volume, id.number.epoch);
                roots.extend((shard.content == Content::Root).then_some((id, shard)));
            }
            self.node.runtime.give_way().await;
            next = page.next;
        }
        for ((group, slot), (layout, generation, shards)) in seats {
            self.add(Sighting::Seat { group, slot, layout, generation, shards }).await?;
        }
        for (group, generation) in self.store.floors() {
            self.add(Sighting::Floor { group, generation }).await?;
        }
        for (volume, epoch) in epochs {
            self.add(Sighting::Shards { volume, epoch }).await?;
        }
        for (id, shard) in roots {
            if let Some(sighting) = read_root(self.store, id, shard).await {
                self.add(sighting).await?;
            }
        }
        for (id, entry) in self.store.journals() {
            match read_journal(self.store, id, entry).await {
                Ok(sighting) => self.add(sighting).await?,
                Err(DeviceError::Absent) => {}
                Err(error) => return Err(error.to_string()),
            }
        }
        self.send(true).await
    }
}

fn note_root(state: &mut StoredState, sequence: u64, root: &Root) {
    if state.outline.as_ref().is_none_or(|(newest, _)| *newest < sequence) {
        state.outline = Some((sequence, outline(root)));
    }
    note_label(state, sequence, &root.label);
}

fn note_label(state: &mut StoredState, sequence: u64, label: &[u8]) {
    if !label.is_empty() && state.label.as_ref().is_none_or(|(newest, _)| *newest < sequence) {
        state.label = Some((sequence, label.to_vec()));
    }
}

/// `None` if this copy is damaged or unfinished. The segment's other shards have one each.
async fn read_root(store: &DeviceStore, id: ShardId, shard: ShardEntry) -> Option<Sighting> {
    let seat = Seat { group: shard.group, slot: shard.slot, generation: shard.generation };
    let len = (shard.rows * shard.layout.strip.bytes()).min(MAX_READ_BYTES);
    let strips = store.handle(Request::ReadShard { id, seat, offset: 0, len }, Vec::new()).await.ok()?.payload;
    let (encoded, mut state) = (varve_format::root_in_shard(&strips)?, StoredState::default());
    note_root(&mut state, u64::MAX, &Root::decode(&encoded).ok().filter(|root| root.volume == id.volume)?);
    Some(Sighting::Root { volume: id.volume, epoch: id.number.epoch, root: encoded.to_vec(), state })
}

async fn read_journal(store: &DeviceStore, id: JournalId, entry: JournalEntry) -> Result<Sighting, DeviceError> {
    let JournalId { volume, epoch } = id;
    let JournalEntry { members, write_quorum, trimmed, .. } = entry;
    let fence = entry.fence.max(Epoch(epoch.0.saturating_add(1)));
    store.handle(Request::FenceJournal { id, by: fence }, Vec::new()).await?;
    // Only a head that serves trims, and the record that says so may have gone with that.
    let (mut was_activated, mut state, mut cursor) = (trimmed > Sequence(0), StoredState::default(), None);
    loop {
        let mut reply = store.handle(Request::ReadJournal { id, cursor }, Vec::new()).await?;
        let Response::Batches { lengths, next, .. } = reply.response else { unreachable!("it is this node's device") };
        let batches = lengths.into_iter().filter_map(|len| Batch::decode(reply.payload.split_to(len as usize)).ok());
        for (sequence, record) in batches.flat_map(|batch| (batch.first.0..).zip(batch.records)) {
            match Record::decode(record) {
                Ok(Some(Record::Checkpoint(root))) => {
                    Root::decode(&root).iter().for_each(|root| note_root(&mut state, sequence, root))
                }
                Ok(Some(Record::Label { epoch: writer, label })) => {
                    was_activated |= writer == epoch;
                    note_label(&mut state, sequence, &label);
                }
                _ => {}
            }
        }
        cursor = next;
        if cursor.is_none() {
            return Ok(Sighting::Journal { volume, epoch, fence, members, write_quorum, was_activated, state });
        }
    }
}
