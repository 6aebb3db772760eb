//! Reading pages: from the shard that holds them, or else decoded from the others.

use std::{pin::pin, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{Either, join_all, select},
    stream::FuturesUnordered,
};
use itertools::Itertools;
use varve_device::{DeviceError, MAX_READ_BYTES, Reply, Request, Seat, ShardId};
use varve_format::{BlockAddress, PAGE_BYTES, SegmentNumber, StoredBlock, cut_out, is_packed_page};
use varve_peer::{Call, CallError};
use varve_types::{BLOCK_BYTES, DeviceId, Group, GroupId, Layout, VolumeId};

use crate::{SegmentStore, decode};

/// After this long without any answer from the device that has the bytes, they are decoded from the others.
pub(crate) const HEDGE_AFTER: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// Try again later.
    #[error("too few devices of segment {0} answer")]
    Unavailable(SegmentNumber),
    /// Every device answered. The segment was deleted, or more than m of its shards are damaged.
    #[error("segment {0} is gone or damaged beyond its parity")]
    Lost(SegmentNumber),
}

/// Whom a read is for. Only what hosts read often is worth a [copy](crate::Copies).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    Host,
    Chore,
}

/// Consecutive pages of one shard.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) slot: usize,
    pub(crate) offset: u32,
    pub(crate) pages: u32,
}

/// A segment where this node's map has it.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub(crate) id: ShardId,
    group_id: GroupId,
    pub(crate) group: &'a Group,
    pub(crate) reader: Reader,
    has_affinity: bool,
}

impl Source<'_> {
    pub(crate) fn seat(&self, slot: usize) -> Seat {
        let slot = slot.try_into().expect("a scheme has few slots");
        Seat { group: self.group_id, slot, generation: self.group.generation }
    }
}

/// One holder's bytes at a span's offset.
struct Answer {
    slot: usize,
    device: DeviceId,
    bytes: Result<Bytes, CallError>,
}

impl Answer {
    fn new(span: Span, device: DeviceId, outcome: Result<Reply, CallError>) -> Self {
        let is_whole = |bytes: &Bytes| bytes.len() == span.pages as usize * PAGE_BYTES;
        let bytes = outcome.and_then(|reply| Some(reply.payload).filter(is_whole).ok_or_else(CallError::unexpected));
        Self { slot: span.slot, device, bytes }
    }

    fn page(&self, nth: usize) -> Option<&[u8]> {
        self.bytes.as_ref().ok()?.chunks(PAGE_BYTES).nth(nth)
    }

    /// Whether asking again would give the same.
    fn is_final(&self) -> bool {
        matches!(self.bytes, Ok(_) | Err(CallError::Device(DeviceError::Absent | DeviceError::Unreadable(_))))
    }
}

/// Says whether the bytes are right for the page with that index in the request.
pub(crate) type Check<'a> = &'a dyn Fn(usize, &[u8]) -> bool;

/// The slot and the offset in its shard.
fn locate(layout: Layout, offset: u32) -> (usize, u32) {
    let (strip, k) = (layout.strip.bytes(), u32::from(layout.scheme.data()));
    ((offset / strip % k) as usize, offset / layout.row_bytes() * strip + offset % strip)
}

fn into_pages(bytes: Bytes) -> Vec<Bytes> {
    match bytes.len() {
        PAGE_BYTES => vec![bytes],
        _ => bytes.chunks(PAGE_BYTES).map(|page| bytes.slice_ref(page)).collect(),
    }
}

impl SegmentStore {
    /// Reads blocks from wherever they are, as they are stored, checked against their references.
    pub async fn read_blocks(
        &self,
        reader: Reader,
        volume: VolumeId,
        blocks: &[StoredBlock],
    ) -> Result<Vec<Bytes>, ReadError> {
        match blocks {
            [block] if !block.meta.is_packed() => {
                self.read(reader, volume, block.address, 1, &|_, page| crc32fast::hash(page) == block.meta.crc).await
            }
            _ => Box::pin(self.read_scattered(reader, volume, blocks)).await,
        }
    }

    async fn read_scattered(
        &self,
        reader: Reader,
        volume: VolumeId,
        blocks: &[StoredBlock],
    ) -> Result<Vec<Bytes>, ReadError> {
        let mut order: Vec<usize> = (0..blocks.len()).collect();
        order.sort_by_key(|index| blocks[*index].address);
        let sorted: Vec<_> = order.iter().map(|index| blocks[*index]).collect();
        let touch = |a: &StoredBlock, b: &StoredBlock| {
            a.address.segment == b.address.segment && b.pages().start <= a.pages().end
        };
        let runs = join_all(sorted.chunk_by(touch).map(|run| self.read_together(reader, volume, run))).await;
        let (mut found, mut order) = (vec![Bytes::new(); blocks.len()], order.into_iter());
        for run in runs {
            run?.into_iter().zip(&mut order).for_each(|(stored, index)| found[index] = stored);
        }
        Ok(found)
    }

    /// Reads ascending blocks of one segment, along with the pages between them.
    pub async fn read_together(
        &self,
        reader: Reader,
        volume: VolumeId,
        blocks: &[StoredBlock],
    ) -> Result<Vec<Bytes>, ReadError> {
        let (segment, first) = (blocks[0].address.segment, blocks[0].pages().start);
        let index = |page: u32| (page - first) as usize;
        let mut expected = vec![None; blocks.iter().map(|block| index(block.pages().end)).max().unwrap_or(0)];
        blocks.iter().for_each(|block| block.pages().for_each(|page| expected[index(page)] = Some((page, block.meta))));
        let address = |page: u32| BlockAddress { segment, offset: page * BLOCK_BYTES };
        let check = |nth: usize, bytes: &[u8]| match expected[nth] {
            Some((page, meta)) if meta.is_packed() => is_packed_page(volume, address(page), bytes),
            Some((_, meta)) => crc32fast::hash(bytes) == meta.crc,
            None => true,
        };
        let pages = self.read(reader, volume, address(first), expected.len(), &check).await?;
        let cut = |block: &StoredBlock| cut_out(block, &pages[index(block.pages().start)..]);
        blocks.iter().map(cut).collect::<Option<_>>().ok_or(ReadError::Lost(segment.number))
    }

    /// Reads `count` consecutive pages. Only pages that pass `check` are returned.
    pub async fn read(
        &self,
        reader: Reader,
        volume: VolumeId,
        start: BlockAddress,
        count: usize,
        check: Check<'_>,
    ) -> Result<Vec<Bytes>, ReadError> {
        let (map, number) = (self.peers.map(), start.segment.number);
        let group = map.groups.get(&start.segment.group);
        let group = group.filter(|group| group.slots.len() == usize::from(group.layout.scheme.width()));
        let group = group.ok_or(ReadError::Unavailable(number))?;
        let source = Source {
            id: ShardId { volume, number },
            group_id: start.segment.group,
            group,
            reader,
            has_affinity: map.node_affinity,
        };

        if count == 1 {
            let (slot, offset) = locate(group.layout, start.offset);
            return self.read_span(source, Span { slot, offset, pages: 1 }, check).await;
        }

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
            return self.read_span(source, span, check).await;
        }
        let reads = spans
            .iter()
            .map(async |(span, indices)| self.read_span(source, *span, &|nth, page| check(indices[nth], page)).await);
        let mut pages = vec![Bytes::new(); count];
        for (read, (_, indices)) in join_all(reads).await.into_iter().zip(&spans) {
            read?.into_iter().zip(indices).for_each(|(page, index)| pages[*index] = page);
        }
        Ok(pages)
    }

    fn fetch(&self, source: Source<'_>, span: Span, device: DeviceId) -> Call {
        let seat = source.seat(span.slot);
        let request = Request::ReadShard { id: source.id, seat, offset: span.offset, len: span.pages * BLOCK_BYTES };
        self.peers.call(device, request, Vec::new())
    }

    async fn read_span(&self, source: Source<'_>, span: Span, check: Check<'_>) -> Result<Vec<Bytes>, ReadError> {
        if source.has_affinity
            && let Some(bytes) = self.copies.read(source, span, check).await
        {
            return Ok(into_pages(bytes));
        }
        let (mut answers, mut late) = (Vec::new(), None);
        for device in source.group.slots[span.slot].holders().filter(|device| !self.peers.is_suspect(*device)) {
            let answer =
                match select(self.fetch(source, span, device), pin!(self.peers.silence(device, HEDGE_AFTER))).await {
                    Either::Left((outcome, _)) => Answer::new(span, device, outcome),
                    Either::Right(((), call)) => {
                        late = Some((device, call));
                        break;
                    }
                };
            if let Ok(bytes) = &answer.bytes {
                if bytes.chunks(PAGE_BYTES).enumerate().all(|(nth, page)| check(nth, page)) {
                    return Ok(into_pages(bytes.clone()));
                }
                tracing::warn!(volume = %source.id.volume, segment = %source.id.number, %device, "a shard holds wrong bytes");
                drop(self.peers.call(device, Request::SuspectShard { id: source.id }, Vec::new()));
            }
            answers.push(answer);
        }
        Box::pin(self.decode_span(source, span, check, answers, late)).await
    }

    /// Asks the devices that seem healthy, and takes the first answers that will do. The suspects are asked only
    /// if those are not enough, or are slow to come.
    async fn decode_span(
        &self,
        source: Source<'_>,
        span: Span,
        check: Check<'_>,
        mut answers: Vec<Answer>,
        late: Option<(DeviceId, Call)>,
    ) -> Result<Vec<Bytes>, ReadError> {
        let answer_of = |span, device, call: Call| call.map(move |outcome| Answer::new(span, device, outcome));
        let ask = |(slot, device)| {
            answer_of(Span { slot, ..span }, device, self.fetch(source, Span { slot, ..span }, device))
        };
        let is_asked = |device| {
            answers.iter().any(|answer| answer.device == device)
                || late.as_ref().is_some_and(|(late, _)| *late == device)
        };
        let holders = source
            .group
            .slots
            .iter()
            .enumerate()
            .flat_map(|(slot, seat)| seat.holders().map(move |device| (slot, device)));
        let (mut suspects, healthy): (Vec<_>, Vec<_>) =
            holders.filter(|(_, device)| !is_asked(*device)).partition(|(_, device)| self.peers.is_suspect(*device));
        let mut calls: FuturesUnordered<_> = healthy.into_iter().map(ask).collect();
        calls.extend(late.map(|(device, call)| answer_of(span, device, call)));

        let as_read = |nth| {
            answers
                .iter()
                .find_map(|own| decode_page(source.group.layout, own, &[], (span.slot, nth), |page| check(nth, page)))
        };
        let mut pages: Vec<Option<Bytes>> = (0..span.pages as usize).map(as_read).collect();
        loop {
            let next = match suspects.is_empty() {
                true => calls.next().await,
                false => self.peers.runtime().timeout(HEDGE_AFTER, calls.next()).await.flatten(),
            };
            let Some(answer) = next else {
                if suspects.is_empty() {
                    break;
                }
                calls.extend(suspects.drain(..).map(ask));
                continue;
            };
            if answer.bytes.is_ok() {
                for (nth, page) in pages.iter_mut().enumerate().filter(|(_, page)| page.is_none()) {
                    *page =
                        decode_page(source.group.layout, &answer, &answers, (span.slot, nth), |page| check(nth, page));
                }
                if pages.iter().all(Option::is_some) {
                    return Ok(pages.into_iter().flatten().collect());
                }
            }
            answers.push(answer);
        }
        let number = source.id.number;
        Err(if answers.iter().all(Answer::is_final) { ReadError::Lost(number) } else { ReadError::Unavailable(number) })
    }
}

/// Page `nth` of slot `wanted`, by the ways that the `newest` answer opens.
///
/// Other shards may be damaged too, and only the result can be checked. So in the end each choice of k others is
/// tried: at most 969, for 16+4.
fn decode_page(
    layout: Layout,
    newest: &Answer,
    earlier: &[Answer],
    (wanted, nth): (usize, usize),
    check: impl Fn(&[u8]) -> bool,
) -> Option<Bytes> {
    let newest_page = newest.page(nth)?;
    if newest.slot == wanted {
        return check(newest_page).then(|| Bytes::copy_from_slice(newest_page));
    }
    let others = earlier.iter().filter(|other| ![wanted, newest.slot].contains(&other.slot));
    let others = others.filter_map(|other| Some((other.slot, other.page(nth)?)));
    others.combinations(usize::from(layout.scheme.data()) - 1).find_map(|mut known| {
        if !known.iter().map(|(slot, _)| slot).all_unique() {
            return None;
        }
        known.push((newest.slot, newest_page));
        let mut page = vec![0; PAGE_BYTES];
        decode(&known, wanted, &mut page);
        check(&page).then(|| page.into())
    })
}
