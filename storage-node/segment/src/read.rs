//! Reading pages: from the shard that holds them, or else decoded from the others.

use bytes::Bytes;
use futures_util::future::join_all;
use itertools::Itertools;
use varve_device::{DeviceError, MAX_READ_BYTES, Request, ShardId};
use varve_format::{BlockAddress, PAGE_BYTES, SegmentNumber, StoredBlock};
use varve_peer::CallError;
use varve_types::{BLOCK_BYTES, Group, Layout, VolumeId};

use crate::SegmentStore;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// Try again later.
    #[error("too few devices of segment {0} answer")]
    Unavailable(SegmentNumber),
    /// Every device answered. The segment was deleted, or more than m of its shards are damaged.
    #[error("segment {0} is gone or damaged beyond its parity")]
    Lost(SegmentNumber),
}

/// Consecutive pages of one shard.
#[derive(Clone, Copy)]
struct Span {
    slot: usize,
    offset: u32,
    pages: u32,
}

/// Says whether the bytes are right for the page with that index in the request.
pub(crate) type Check<'a> = &'a dyn Fn(usize, &[u8]) -> bool;

/// The slot and the offset in its shard.
fn locate(layout: Layout, offset: u32) -> (usize, u32) {
    let (strip, k) = (layout.strip.bytes(), u32::from(layout.scheme.data()));
    ((offset / strip % k) as usize, offset / layout.row_bytes() * strip + offset % strip)
}

impl SegmentStore {
    /// Reads blocks from wherever they are, checked against their references.
    pub async fn read_blocks(&self, volume: VolumeId, blocks: &[StoredBlock]) -> Result<Vec<Bytes>, ReadError> {
        let read = async |blocks: &[StoredBlock]| {
            let check = |index: usize, page: &[u8]| crc32fast::hash(page) == blocks[index].meta.crc;
            self.read(volume, blocks[0].address, blocks.len(), &check).await
        };
        if blocks.len() == 1 {
            return read(blocks).await;
        }
        let runs = join_all(blocks.chunk_by(|a, b| a.address.skip(1) == b.address).map(read)).await;
        let mut pages = Vec::with_capacity(blocks.len());
        for run in runs {
            pages.extend(run?);
        }
        Ok(pages)
    }

    /// Reads `count` consecutive pages. Only pages that pass `check` are returned.
    pub async fn read(
        &self,
        volume: VolumeId,
        start: BlockAddress,
        count: usize,
        check: Check<'_>,
    ) -> Result<Vec<Bytes>, ReadError> {
        let (map, number) = (self.peers.map(), start.segment.number);
        let group = map.groups.get(&start.segment.group);
        let group = group.filter(|group| group.slots.len() == usize::from(group.layout.scheme.width()));
        let group = group.ok_or(ReadError::Unavailable(number))?;
        let id = ShardId { volume, number };

        // Consecutive pages of a segment are consecutive within each shard too.
        let mut spans: Vec<(Span, Vec<usize>)> = Vec::new();
        for (index, offset) in (0..count).zip((start.offset..).step_by(PAGE_BYTES)) {
            let (slot, offset) = locate(group.layout, offset);
            match spans.iter_mut().rfind(|(span, _)| span.slot == slot) {
                Some((span, indices)) if span.pages * BLOCK_BYTES < MAX_READ_BYTES => {
                    span.pages += 1;
                    indices.push(index);
                }
                _ => spans.push((Span { slot, offset, pages: 1 }, vec![index])),
            }
        }
        if let [(span, _)] = spans[..] {
            return self.read_span(group, id, span, check).await;
        }
        let reads = spans.iter().map(async |(span, indices)| {
            self.read_span(group, id, *span, &|nth, page| check(indices[nth], page)).await
        });
        let mut pages = vec![Bytes::new(); count];
        for (read, (_, indices)) in join_all(reads).await.into_iter().zip(&spans) {
            read?.into_iter().zip(indices).for_each(|(page, index)| pages[*index] = page);
        }
        Ok(pages)
    }

    async fn fetch(&self, group: &Group, id: ShardId, span: Span) -> Result<Bytes, CallError> {
        let len = span.pages * BLOCK_BYTES;
        let request = Request::ReadShard { id, offset: span.offset, len };
        let payload = self.peers.call(group.slots[span.slot].device, request, Vec::new()).await?.payload;
        if payload.len() == len as usize { Ok(payload) } else { Err(CallError::unexpected()) }
    }

    async fn read_span(
        &self,
        group: &Group,
        id: ShardId,
        span: Span,
        check: Check<'_>,
    ) -> Result<Vec<Bytes>, ReadError> {
        let mut shards = vec![None; group.slots.len()];
        if !self.peers.is_suspect(group.slots[span.slot].device) {
            let fetched = self.fetch(group, id, span).await;
            if let Ok(bytes) = &fetched
                && bytes.chunks(PAGE_BYTES).enumerate().all(|(nth, page)| check(nth, page))
            {
                return Ok(bytes.chunks(PAGE_BYTES).map(|page| bytes.slice_ref(page)).collect());
            }
            if fetched.is_ok() {
                let device = group.slots[span.slot].device;
                tracing::warn!(volume = %id.volume, segment = %id.number, %device, "a shard holds wrong bytes");
            }
            shards[span.slot] = Some(fetched);
        }
        Box::pin(self.decode_span(group, id, span, check, shards)).await
    }

    /// Asks the devices that seem healthy first, and the others only if those do not suffice.
    async fn decode_span(
        &self,
        group: &Group,
        id: ShardId,
        span: Span,
        check: Check<'_>,
        mut shards: Vec<Option<Result<Bytes, CallError>>>,
    ) -> Result<Vec<Bytes>, ReadError> {
        for even_suspects in [false, true] {
            let worth_asking = |slot: &usize| {
                shards[*slot].is_none() && (even_suspects || !self.peers.is_suspect(group.slots[*slot].device))
            };
            let slots: Vec<usize> = (0..shards.len()).filter(worth_asking).collect();
            let fetched = join_all(slots.iter().map(|slot| self.fetch(group, id, Span { slot: *slot, ..span }))).await;
            slots.into_iter().zip(fetched).for_each(|(slot, bytes)| shards[slot] = Some(bytes));

            let page = |nth: usize| {
                let page_of = |shard: &Option<Result<Bytes, _>>| {
                    Some(shard.as_ref()?.as_ref().ok()?.slice(nth * PAGE_BYTES..(nth + 1) * PAGE_BYTES))
                };
                let column: Vec<_> = shards.iter().map(page_of).collect();
                self.decode_page(group.layout, &column, span.slot, |page| check(nth, page))
            };
            if let Some(pages) = (0..span.pages as usize).map(page).collect() {
                return Ok(pages);
            }
        }
        let answered = |shard: &Option<Result<Bytes, CallError>>| {
            matches!(shard, Some(Ok(_) | Err(CallError::Device(DeviceError::Absent | DeviceError::Unreadable(_)))))
        };
        Err(if shards.iter().all(answered) { ReadError::Lost(id.number) } else { ReadError::Unavailable(id.number) })
    }

    /// Other shards may be damaged too, and only the result can be checked. So this tries each choice of k
    /// others: at most 969, for 16+4.
    fn decode_page(
        &self,
        layout: Layout,
        column: &[Option<Bytes>],
        wanted: usize,
        check: impl Fn(&[u8]) -> bool,
    ) -> Option<Bytes> {
        if let Some(page) = column[wanted].as_ref().filter(|page| check(page)) {
            return Some(page.clone());
        }
        let coder = self.coder(layout.scheme);
        let others = (0..column.len()).filter(|slot| *slot != wanted && column[*slot].is_some());
        others.combinations(layout.scheme.data().into()).find_map(|chosen| {
            let mut known = vec![None; column.len()];
            chosen.into_iter().for_each(|slot| known[slot] = column[slot].as_deref().map(<[u8]>::to_vec));
            coder.decode(known, wanted).filter(|page| check(page)).map(Bytes::from)
        })
    }
}
