//! Creating a segment and appending rows to it.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use varve_device::{DeviceError, Priority, Request, ShardId};
use varve_format::{
    BlockAddress, Content, MAX_ENTRY_UNITS, PAGE_BYTES, SegmentKey, SegmentNumber, ShardEntry, max_shard_rows,
    shard_units,
};
use varve_io::AlignedBuf;
use varve_peer::{CallError, Peers};
use varve_types::{Group, Layout, Scheme, VolumeId};

use crate::{SegmentStore, coder::Coder, pages_per_row};

static ZERO_PAGE: [u8; PAGE_BYTES] = [0; PAGE_BYTES];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CreateError {
    #[error("no group has room")]
    NoSpace,
    #[error("the cluster has no usable group for {0}")]
    NoGroup(Scheme),
    /// Another group may do, under a new number. If `leftovers`, shards may remain for the sweep.
    #[error("a device refused: {cause}")]
    Refused { cause: CallError, leftovers: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct SegmentPlan {
    pub volume: VolumeId,
    /// The segment may get fewer data strips than this, but never fewer parity strips.
    pub layout: Layout,
    pub content: Content,
    pub priority: Priority,
    /// It has room for at least this many.
    pub pages: u32,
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
    capacity_rows: u32,
    rows: u32,
}

impl SegmentStore {
    /// Makes one attempt, on one group.
    pub async fn create(&self, plan: &SegmentPlan, number: SegmentNumber) -> Result<OpenSegment, CreateError> {
        let (id, group) = self.choose_group(plan).await?;
        let units = plan.shard_units(group.layout).expect("the group was chosen to fit");
        let capacity_rows = max_shard_rows(group.layout.strip, units);
        let (volume, key) = (plan.volume, SegmentKey { number, group: id });
        let creations = group.slots.iter().zip(0..).map(|(member, slot)| {
            let shard = ShardEntry {
                group: id,
                sequence: number.sequence,
                generation: group.generation,
                layout: group.layout,
                slot,
                content: plan.content,
                sealed: false,
                rows: capacity_rows,
            };
            self.change(
                member.device,
                Request::CreateShard { volume, epoch: number.epoch, shard, priority: plan.priority },
            )
        });
        let results = join_all(creations).await;
        let Some(cause) = results.iter().find_map(|result| result.clone().err()) else {
            let (peers, coder) = (self.peers.clone(), self.coder(group.layout.scheme));
            return Ok(OpenSegment { peers, coder, volume, key, group, capacity_rows, rows: 0 });
        };

        // The key never left this function, so nothing can refer to these shards, and they are empty.
        let numbers = [number];
        let undo = group.slots.iter().zip(results).map(async |(member, result)| match result {
            Ok(()) | Err(CallError::Device(DeviceError::NoSpace)) => {
                self.delete_shards(member.device, volume, &numbers).await
            }
            failed => failed,
        });
        Err(CreateError::Refused { cause, leftovers: join_all(undo).await.iter().any(Result::is_err) })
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
                generation: self.group.generation,
                first_row,
                strip_crcs: strip_crcs(&payload, strip_pages),
            };
            self.peers.call(member.device, request, payload)
        });
        let all = try_join_all(calls);
        async move { all.await.map(drop) }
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
