//! Reading a snapshot and writing a volume in blocks as they are stored, for backups and replication.

use std::ops::Range;

use bytes::Bytes;
use futures_util::future::join_all;
use varve_format::{BlockNumber, BlockRange, Change, Mapping, Parcel};
use varve_io::{BlockError, Issuer};
use varve_segment::Reader;
use varve_types::{BLOCK_BYTES, SnapshotId};

use crate::{StorageError, Volume, map::Scan, write::MAX_ADMITTED_BYTES};

/// A listing ends at the first of these, so that it comes within a moment and fits in a message.
const MAX_SPANS: usize = 16_384;
const MAX_ENTRIES: usize = 256 << 10;
/// As many as a write is admitted at once.
const MAX_RUN_BLOCKS: usize = MAX_ADMITTED_BYTES / BLOCK_BYTES as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Since {
    /// What has to be written to a blank volume to make it the snapshot.
    Blank,
    /// Likewise to a volume with any contents.
    Anything,
    /// Likewise to one that equals this snapshot. Unless that is an ancestor, it is the same as `Anything`.
    Snapshot(SnapshotId),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub blocks: Range<u64>,
    /// Otherwise they are zeros.
    pub has_data: bool,
}

/// The spans ascend, and are all that there is before `end`. The last listing ends at [`BlockNumber::END`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub spans: Vec<Span>,
    pub end: u64,
}

impl Listing {
    fn add(&mut self, blocks: Range<u64>, has_data: bool) {
        match self.spans.last_mut() {
            _ if blocks.is_empty() => {}
            Some(last) if (last.blocks.end, last.has_data) == (blocks.start, has_data) => last.blocks.end = blocks.end,
            _ => self.spans.push(Span { blocks, has_data }),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExportError {
    #[error("the volume has no snapshot {0}")]
    NoSnapshot(SnapshotId),
    #[error("the request names too many blocks, or is out of order")]
    Request,
    /// A merge or the cleaner may have got in the way, so it is worth another try.
    #[error(transparent)]
    Storage(#[from] StorageError),
}

/// The right to write stored blocks.
pub struct Importer(Issuer);

impl Importer {
    /// From now on, its writes either are ordered already or never take effect.
    pub fn revoke(&self) {
        self.0.revoke();
    }
}

impl Volume {
    pub async fn list(&self, snapshot: SnapshotId, since: Since, from: u64) -> Result<Listing, ExportError> {
        let head = &self.head;
        let _turn = head.resources.inquiries.acquire().await;
        let (runs, since) = {
            let tree = &head.map.borrow().tree;
            let mut runs = tree.runs_of(snapshot).ok_or(ExportError::NoSnapshot(snapshot))?;
            let older = if let Since::Snapshot(base) = since { Some((base, tree.runs_of(base))) } else { None };
            match older {
                Some((base, None)) => return Err(ExportError::NoSnapshot(base)),
                Some((_, Some(older))) if !runs.ends_with(&older) => (runs, Since::Anything),
                Some((_, Some(older))) => {
                    runs.truncate(runs.len() - older.len());
                    (runs, since)
                }
                None => (runs, since),
            }
        };
        let from = from.min(BlockNumber::END.0);
        let mut scan = Scan::start(head, &runs, BlockNumber(from)).await?;
        let mut listing = Listing { spans: Vec::new(), end: from };
        for _ in 0..MAX_ENTRIES {
            let entry = scan.next(drop).await?.map(|(_, entry)| entry);
            let blocks = entry.map_or(BlockNumber::END.0..BlockNumber::END.0, |entry| entry.start.0..entry.end().0);
            if since == Since::Anything {
                listing.add(listing.end..blocks.start, false);
            }
            listing.end = blocks.end;
            let Some(entry) = entry else { break };
            let has_data = matches!(entry.mapping, Mapping::Data(_));
            if has_data || since != Since::Blank {
                listing.add(blocks, has_data);
            }
            if listing.spans.len() >= MAX_SPANS {
                break;
            }
        }
        Ok(listing)
    }

    /// The spans ascend within `range`. A span of zeros counts as one change, and one of data as one for each block.
    pub async fn fetch(&self, snapshot: SnapshotId, range: Range<u64>, spans: &[Span]) -> Result<Parcel, ExportError> {
        let bounds = spans.iter().flat_map(|span| [span.blocks.start, span.blocks.end]);
        let changes = |span: &Span| if span.has_data { span.blocks.end - span.blocks.start } else { 1 };
        if ![range.start].into_iter().chain(bounds).chain([range.end, BlockNumber::END.0]).is_sorted()
            || spans.iter().any(|span| span.blocks.is_empty())
            || spans.iter().map(changes).sum::<u64>() > Parcel::MAX_CHANGES as u64
        {
            return Err(ExportError::Request);
        }
        let head = &self.head;
        let runs = head.map.borrow().tree.runs_of(snapshot).ok_or(ExportError::NoSnapshot(snapshot))?;
        let with_data = spans.iter().filter(|span| span.has_data);
        let blocks: Vec<_> = with_data.flat_map(|span| span.blocks.clone()).map(BlockNumber).collect();
        let places = head.look_up_among(&runs, &blocks).await?;
        let mut stored = places.iter().zip(head.read_located(Reader::Chore, &places).await?).zip(blocks);

        let mut changes = Vec::new();
        for span in spans {
            match span.has_data {
                false => changes.push(Change::Zeros(block_range(span.blocks.clone()))),
                true => changes.extend(span.blocks.clone().zip(&mut stored).map(|(_, ((place, data), block))| {
                    let zeros = || Change::Zeros(BlockRange { start: block, end: block + 1 });
                    place.map_or_else(zeros, |place| Change::Block(block, place.stored.meta, data))
                })),
            }
        }
        Ok(Parcel { range: block_range(range), changes })
    }

    /// It ends the one before. The volume may be locked, and must have no hosts.
    pub fn importer(&self) -> Importer {
        let issuer = Issuer::default();
        self.head.importer.replace(issuer.clone()).revoke();
        Importer(issuer)
    }

    /// Zeros beyond the volume's end are ignored.
    pub async fn import(&self, changes: &[Change], Importer(issuer): &Importer) -> Result<(), BlockError> {
        let head = &self.head;
        let end = BlockNumber(head.size_bytes.get() / u64::from(BLOCK_BYTES));
        let follows =
            |a: &Change, b: &Change| matches!((a, b), (Change::Block(a, ..), Change::Block(b, ..)) if *a + 1 == *b);
        let write = async |run: &[Change]| match run[0] {
            Change::Zeros(range) => {
                head.zero(BlockRange { start: range.start.min(end), end: range.end.min(end) }, issuer).await
            }
            Change::Block(start, ..) if start + run.len() as u64 > end => Err(BlockError::OutOfRange),
            Change::Block(start, ..) => {
                let (mut metas, mut joined) =
                    (Vec::new(), Vec::with_capacity(run.iter().map(Change::data_bytes).sum()));
                for change in run {
                    if let Change::Block(_, meta, data) = change {
                        metas.push(*meta);
                        joined.extend_from_slice(data);
                    }
                }
                head.write_stored(start, metas, Bytes::from(joined), issuer).await
            }
        };
        let runs = changes.chunk_by(follows).flat_map(|run| run.chunks(MAX_RUN_BLOCKS));
        join_all(runs.map(write)).await.into_iter().collect()
    }
}

fn block_range(blocks: Range<u64>) -> BlockRange {
    BlockRange { start: BlockNumber(blocks.start), end: BlockNumber(blocks.end) }
}
