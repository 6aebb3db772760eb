//! Creating a segment and appending rows to it.

use std::{rc::Rc, time::Duration};

use bytes::Bytes;
use varve_device::{DeviceError, Priority, Reply, Request, ShardId};
use varve_format::{
    BlockAddress, Content, MAX_ENTRY_UNITS, PAGE_BYTES, SegmentKey, SegmentNumber, ShardEntry, Standing,
    max_shard_rows, shard_units,
};
use varve_io::AlignedBuf;
use varve_peer::{Call, CallError, Peers};
use varve_types::{DeviceId, Group, Layout, Scheme, VolumeId, VolumeSpec};

use crate::{SegmentStore, coder::Coder, pages_per_row};

static ZERO_PAGE: [u8; PAGE_BYTES] = [0; PAGE_BYTES];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CreateError {
    #[error("no group has room")]
    NoSpace,
    #[error("the cluster has no usable group for {0}")]
    NoGroup(Scheme),
    /// Another group may do, under a new number. Shards may remain on `leftovers`, for the sweep.
    #[error("a device refused: {cause}")]
    Refused { cause: CallError, leftovers: Vec<DeviceId> },
}

#[derive(Clone, Copy, Debug)]
pub struct SegmentPlan {
    pub volume: VolumeSpec,
    pub content: Content,
    pub priority: Priority,
    /// It has room for at least this many.
    pub pages: u32,
    /// How long a member may lag behind the others before the segment is given up.
    pub patience: Duration,
}

impl SegmentPlan {
    /// `None` if the pages do not fit one segment of that layout.
    pub(crate) fn shard_units(&self, layout: Layout) -> Option<u32> {
        let rows = self.pages.div_ceil(pages_per_row(layout)).max(1);
        (rows <= max_shard_rows(layout.strip, MAX_ENTRY_UNITS)).then(|| shard_units(layout.strip, rows))
    }
}

pub struct OpenSegment {
    peers: Rc<Peers>,
    coder: Rc<Coder>,
    volume: VolumeId,
    key: SegmentKey,
    group: Group,
    patience: Duration,
    capacity_rows: u32,
    rows: u32,
}

/// Members get their patience only from when k have answered, so devices that are all slow are not taken for dead.
async fn call_members(
    peers: &Rc<Peers>,
    calls: Vec<(DeviceId, Call)>,
    scheme: Scheme,
    patience: Duration,
) -> Vec<Result<Reply, CallError>> {
    peers.gather(calls, patience, |successes, failures| successes >= scheme.data().into() || failures > 0).await
}

impl SegmentStore {
    /// Makes one attempt, on one group.
    pub async fn create(&self, plan: &SegmentPlan, number: SegmentNumber) -> Result<OpenSegment, CreateError> {
        let (id, group) = self.choose_group(plan).await?;
        let units = plan.shard_units(group.layout).expect("the group was chosen to fit");
        let capacity_rows = max_shard_rows(group.layout.strip, units);
        let (volume, key) = (plan.volume.id, SegmentKey { number, group: id });
        let creations = group.slots.iter().zip(0..).map(|(member, slot)| {
            let shard = ShardEntry {
                group: id,
                sequence: number.sequence,
                generation: group.generation,
                layout: group.layout,
                slot,
                content: plan.content,
                sealed: false,
                standing: Standing::Sound,
                rows: capacity_rows,
            };
            let request = Request::CreateShard { volume, epoch: number.epoch, shard, priority: plan.priority };
            (member.device, self.peers.call(member.device, request, Vec::new()))
        });
        let outcomes = call_members(&self.peers, creations.collect(), group.layout.scheme, plan.patience).await;
        let outcomes = group.slots.iter().zip(outcomes).map(|(member, outcome)| self.note_room(member.device, outcome));
        let Some(cause) = outcomes.filter_map(Result::err).last() else {
            let (peers, coder, patience) = (self.peers.clone(), self.coder(group.layout.scheme), plan.patience);
            return Ok(OpenSegment { peers, coder, volume, key, group, patience, capacity_rows, rows: 0 });
        };
        if let CallError::Device(DeviceError::Outdated(generation)) = cause {
            self.outdated.borrow_mut().insert(id, generation);
        }

        // The key never left this function, so nothing can refer to these shards, and they are empty.
        let undo =
            group.slots.iter().map(|member| (member.device, Request::DeleteShards { volume, numbers: vec![number] }));
        let mut leftovers = self.try_changes(undo).await;
        // One that has taken a slot over meanwhile may have copied a shard, and been swept while this still claimed it.
        leftovers.extend(self.holders(id).into_iter().filter(|it| group.slots.iter().all(|slot| slot.device != *it)));
        Err(CreateError::Refused { cause, leftovers })
    }
}

impl OpenSegment {
    pub fn key(&self) -> SegmentKey {
        self.key
    }

    pub fn layout(&self) -> Layout {
        self.group.layout
    }

    pub fn capacity_rows(&self) -> u32 {
        self.capacity_rows
    }

    /// The rows sent so far, durable or not.
    pub fn rows(&self) -> u32 {
        self.rows
    }

    /// Where the next page will be.
    pub fn end(&self) -> BlockAddress {
        BlockAddress { segment: self.key, offset: self.rows * self.group.layout.row_bytes() }
    }

    /// The most pages that one append should carry: 512 KiB for each device, or else one row.
    pub fn max_append_pages(&self) -> u32 {
        ((512 << 10) / self.group.layout.strip.bytes()).max(1) * pages_per_row(self.group.layout)
    }

    /// Sends `pages` at once, padded with zeros to whole rows. After a failure no later row counts either.
    pub fn append(&mut self, pages: &[Bytes]) -> impl Future<Output = Result<(), CallError>> + use<> {
        let layout = self.group.layout;
        let (k, strip_pages) = (usize::from(layout.scheme.data()), layout.strip.bytes() as usize / PAGE_BYTES);
        let rows = pages.len().div_ceil(k * strip_pages);
        let first_row = self.rows;
        self.rows += u32::try_from(rows).expect("a segment has few rows");
        assert!(rows > 0 && self.rows <= self.capacity_rows && pages.iter().all(|page| page.len() == PAGE_BYTES));

        let zeros = Bytes::from_static(&ZERO_PAGE);
        let columns = rows * strip_pages;
        let page = |slot: usize, column: usize| {
            pages.get((column / strip_pages * k + slot) * strip_pages + column % strip_pages).unwrap_or(&zeros)
        };
        let mut parity: Vec<_> =
            (0..layout.scheme.parity()).map(|_| AlignedBuf::recycled(columns * PAGE_BYTES)).collect();
        let mut parity_pages: Vec<_> = parity.iter_mut().map(|buffer| buffer.chunks_mut(PAGE_BYTES)).collect();
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for column in 0..columns {
            inputs.splice(.., (0..k).map(|slot| &page(slot, column)[..]));
            outputs.splice(.., parity_pages.iter_mut().filter_map(Iterator::next));
            self.coder.encode(&inputs, &mut outputs);
        }

        let data = (0..k).map(|slot| (0..columns).map(|column| page(slot, column).clone()).collect());
        let shards = data.chain(parity.into_iter().map(|buffer| vec![buffer.freeze()]));
        let calls = self.group.slots.iter().zip(shards).map(|(member, payload): (_, Vec<Bytes>)| {
            let request = Request::AppendShard {
                id: ShardId { volume: self.volume, number: self.key.number },
                first_row,
                strip_crcs: strip_crcs(&payload, strip_pages),
            };
            (member.device, self.peers.call(member.device, request, payload))
        });
        let (peers, calls, patience) = (self.peers.clone(), calls.collect(), self.patience);
        async move {
            call_members(&peers, calls, layout.scheme, patience)
                .await
                .into_iter()
                .try_for_each(|outcome| outcome.map(drop))
        }
    }
}

fn strip_crcs(payload: &[Bytes], strip_pages: usize) -> Vec<u32> {
    let (mut crcs, mut hasher) = (Vec::new(), crc32fast::Hasher::new());
    for (page, count) in payload.iter().flat_map(|part| part.chunks(PAGE_BYTES)).zip(1usize..) {
        hasher.update(page);
        if count.is_multiple_of(strip_pages) {
            crcs.push(std::mem::take(&mut hasher).finalize());
        }
    }
    crcs
}
