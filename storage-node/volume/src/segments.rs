//! Sizing and creating a volume's segments, and writing those whose contents are known beforehand.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use varve_device::Priority;
use varve_format::{
    BlockAddress, Content, FormatError, SUMMARY_RECORDS_PER_PAGE, SegmentEntry, SegmentKey, SegmentUse, SummaryRecord,
    SummaryRef, UNIT_BYTES, decode_summary_page, encode_summary, max_shard_rows, shard_units,
};
use varve_journal::Stop;
use varve_peer::CallError;
use varve_segment::{CreateError, OpenSegment, PATIENCE, Reader, SegmentPlan, SegmentStore, pages_per_row};
use varve_types::{BLOCK_BYTES, Layout, VolumeId};

use crate::{StorageError, head::Head, ledger::Claim};

/// How many groups are tried before the caller is told.
const ATTEMPTS: usize = 4;
/// One dead device ends a few segments at once: the stream's two, the cleaner's and the map's.
const SETBACKS_BEFORE_PATIENCE: u8 = 4;
/// By then a link gives up first.
const MAX_SETBACKS: u8 = 10;
/// The cleaner needs many segments to choose from, also in a small volume.
const MIN_SEGMENTS: u64 = 64;
/// As many whole ones as the largest segment holds. One record may name them all.
pub(crate) const MAX_SEGMENT_BLOCKS: usize = varve_format::Record::MAX_BLOCKS;
/// Bounds a segment that is built in memory: 8 MiB of data.
const WHOLE_SEGMENT_UNITS: u32 = 32;

/// The `rows` and `data_units` of a table entry.
pub(crate) fn shard_space(layout: Layout, rows: u32) -> (u16, u16) {
    let units = shard_units(layout.strip, rows) * u32::from(layout.scheme.data());
    (rows.try_into().unwrap_or(u16::MAX), units.try_into().unwrap_or(u16::MAX))
}

pub(crate) struct Summary<'a> {
    records: &'a [SummaryRecord],
}

impl<'a> Summary<'a> {
    pub(crate) fn new(records: &'a [SummaryRecord]) -> Self {
        Self { records }
    }

    pub(crate) fn pages_for(blocks: usize) -> usize {
        blocks.div_ceil(SUMMARY_RECORDS_PER_PAGE as usize)
    }

    pub(crate) fn page_count(&self) -> usize {
        Self::pages_for(self.records.len())
    }

    pub(crate) fn pages(&self, segment: SegmentKey) -> Vec<Bytes> {
        encode_summary(segment, self.records).into_iter().map(Bytes::from).collect()
    }

    pub(crate) fn at(&self, address: BlockAddress) -> SummaryRef {
        SummaryRef { address, pages: self.page_count().try_into().expect("a segment has at most 16,384 blocks") }
    }
}

pub(crate) async fn read_summary(
    store: &SegmentStore,
    volume: VolumeId,
    (key, entry): (SegmentKey, SegmentEntry),
) -> Result<Vec<SummaryRecord>, StorageError> {
    let SegmentUse::Blocks { summary, .. } = entry.usage else {
        return Err(FormatError::Invalid("segment use").into());
    };
    let decode = |nth: usize, page: &[u8]| decode_summary_page(key, nth.try_into().unwrap_or(u32::MAX), page);
    let pages = store
        .read(Reader::Chore, volume, summary.address, summary.pages.into(), &|nth, page| decode(nth, page).is_ok())
        .await?;
    let mut records = Vec::new();
    for (nth, page) in pages.iter().enumerate() {
        records.extend(decode(nth, page)?);
    }
    Ok(records)
}

/// Durable and sealed. If it is dropped without being filed, it is deleted.
pub(crate) struct Written {
    pub(crate) claim: Claim,
    key: SegmentKey,
    rows: u16,
    data_units: u16,
}

impl Written {
    pub(crate) fn start(&self) -> BlockAddress {
        BlockAddress { segment: self.key, offset: 0 }
    }

    pub(crate) fn entry(&self, usage: SegmentUse) -> SegmentEntry {
        SegmentEntry { rows: self.rows, data_units: self.data_units, usage }
    }

    pub(crate) fn file(self, usage: SegmentUse) {
        let entry = self.entry(usage);
        self.claim.file(entry);
    }
}

impl Head {
    /// The units of each shard of a full-grown segment.
    pub(crate) fn segment_units(&self) -> u32 {
        let (layout, limit) = self.resources.segments.shape(&self.spec());
        let units = self.size_bytes.get() / MIN_SEGMENTS / u64::from(UNIT_BYTES) / u64::from(layout.scheme.data());
        u32::try_from(units).unwrap_or(limit).min(limit).max(2)
    }

    /// What shards of `units` hold, but at least a row of blocks and a row of summary.
    pub(crate) fn segment_pages(&self, units: u32) -> usize {
        let (layout, _) = self.resources.segments.shape(&self.spec());
        (max_shard_rows(layout.strip, units).max(2) * pages_per_row(layout)) as usize
    }

    /// The most that [`Head::write_segment`] should be given.
    pub(crate) fn whole_segment_pages(&self) -> usize {
        self.segment_pages(self.segment_units().min(WHOLE_SEGMENT_UNITS / u32::from(self.layout.scheme.data())))
    }

    /// The pages that the stream needs for `blocks`, when they and their summary take whole rows each.
    pub(crate) fn pages_to_stream(&self, blocks: u64) -> usize {
        let (blocks, row) = (usize::try_from(blocks).unwrap_or(1 << 30), pages_per_row(self.layout) as usize);
        blocks.next_multiple_of(row) + Summary::pages_for(blocks).next_multiple_of(row)
    }

    pub(crate) async fn create_segment(
        &self,
        content: Content,
        priority: Priority,
        pages: usize,
    ) -> Result<(OpenSegment, Claim), StorageError> {
        let pages = pages.try_into().unwrap_or(u32::MAX);
        let mut attempts = 1;
        loop {
            let Some(mut claim) = self.ledger.claim() else {
                // This epoch has used all its segment numbers. The volume is opened again under the next.
                self.halt();
                return Err(Stop::Closed.into());
            };
            let plan = SegmentPlan { volume: self.spec(), content, priority, pages, patience: self.patience() };
            let created = self.resources.segments.create(&plan, claim.number()).await;
            self.note_room();
            match created {
                Ok(segment) => {
                    claim.place(segment.key().group);
                    return Ok((segment, claim));
                }
                Err(error) => {
                    let refused = matches!(error, CreateError::Refused { .. });
                    if let CreateError::Refused { cause, leftovers } = &error {
                        self.request_sweep(leftovers.iter().copied());
                        self.note_setback(cause);
                    }
                    if !refused || attempts == ATTEMPTS {
                        return Err(error.into());
                    }
                }
            }
            attempts += 1;
        }
    }

    /// A shard that misses this keeps its spare room until the sweep seals it.
    pub(crate) async fn seal(&self, key: SegmentKey, rows: u32) {
        // First, since a device that takes a slot over meanwhile gets no seal, and is swept only once.
        self.ledger.note_sealed(key.number, rows);
        let missed = self.resources.segments.seal(self.id, key, rows).await;
        self.request_sweep(missed);
    }

    /// Each segment that is given up doubles it, so that a cluster of slow devices still gets its work done.
    fn patience(&self) -> Duration {
        PATIENCE * (1 << self.setbacks.get().saturating_sub(SETBACKS_BEFORE_PATIENCE))
    }

    pub(crate) fn note_setback(&self, cause: &CallError) {
        if cause.is_outage() {
            self.setbacks.update(|count| MAX_SETBACKS.min(count + 1));
        }
    }

    pub(crate) fn note_success(&self) {
        self.setbacks.update(|count| count.saturating_sub(1));
    }

    /// Writes up to `max_pages` as one segment. `build` runs once for each attempt, since pages may name their segment.
    pub(crate) async fn write_segment(
        &self,
        content: Content,
        max_pages: usize,
        build: impl FnMut(SegmentKey) -> Vec<Bytes>,
    ) -> Result<Written, StorageError> {
        self.write_segment_with(Priority::Maintenance, content, max_pages, build).await
    }

    pub(crate) async fn write_segment_with(
        &self,
        priority: Priority,
        content: Content,
        max_pages: usize,
        mut build: impl FnMut(SegmentKey) -> Vec<Bytes>,
    ) -> Result<Written, StorageError> {
        let mut attempts = 1;
        loop {
            let (mut segment, claim) = self.create_segment(content, priority, max_pages).await?;
            let (key, pages) = (segment.key(), build(segment.key()));
            assert!((1..=max_pages).contains(&pages.len()));
            let step_pages = (self.step_bytes() / BLOCK_BYTES).next_multiple_of(pages_per_row(segment.layout()));
            let chunks = pages.chunks(step_pages.min(segment.max_append_pages()) as usize);
            // Two appends at a time keep the devices busy, and leave client I/O its turns.
            match stream::iter(chunks).map(|chunk| segment.append(chunk)).buffered(2).try_collect::<()>().await {
                Ok(()) => {
                    self.note_success();
                    self.seal(key, segment.rows()).await;
                    let counter = match content {
                        Content::Blocks => &self.counters.cleaner_bytes,
                        _ => &self.counters.map_bytes,
                    };
                    counter.update(|bytes| bytes + u64::from(segment.end().offset));
                    let (rows, data_units) = shard_space(segment.layout(), segment.rows());
                    return Ok(Written { claim, key, rows, data_units });
                }
                Err(error) => {
                    self.note_setback(&error);
                    if attempts == ATTEMPTS {
                        return Err(error.into());
                    }
                    attempts += 1;
                }
            }
        }
    }
}
