//! Any bytes to each on-disk decoder. The first byte picks the decoder, and its top bit leaves the checksum as it is.
//!
//! What decodes must encode, and then decode to the same.

use std::fmt::Debug;

use bytes::Bytes;
use varve_format::*;
use varve_types::{Epoch, Generation, GroupId, SnapshotId, VolumeId};

use crate::{
    Tally,
    device::{LABEL, shard_entry},
    input::{patch, reseal_page},
};

const NONCE: u64 = 7;
const NUMBER: SegmentNumber = SegmentNumber { epoch: Epoch(1), sequence: 2 };
const SEGMENT: SegmentKey = SegmentKey { number: NUMBER, group: GroupId(3) };
const ADDRESS: BlockAddress = BlockAddress { segment: SEGMENT, offset: 4096 };
const STORED: StoredBlock = StoredBlock { address: ADDRESS, meta: BlockMeta::whole(5) };
const RANGE: BlockRange = BlockRange { start: BlockNumber(1), end: BlockNumber(9) };

/// Where a structure keeps its checksum.
#[derive(Clone, Copy)]
enum Seal {
    /// At the end of a page, to which the input is padded.
    Page,
    Trailer,
    Batch,
    Frame,
    /// In whatever refers to it.
    Elsewhere,
}

struct Decoder {
    seal: Seal,
    samples: fn() -> Vec<Vec<u8>>,
    /// Returns whether the bytes decode.
    check: fn(&[u8]) -> bool,
}

fn round_trip<T: PartialEq + Debug, E>(
    bytes: &[u8],
    decode: impl Fn(&[u8]) -> Result<T, E>,
    encode: impl Fn(&T) -> Option<Vec<u8>>,
) -> bool {
    let Ok(value) = decode(bytes) else { return false };
    if let Some(again) = encode(&value) {
        assert_eq!(decode(&again).ok(), Some(value));
    }
    true
}

const DECODERS: [Decoder; 12] = [
    Decoder {
        seal: Seal::Page,
        samples: || vec![Superblock::plan(LABEL, 1 << 30, NONCE).unwrap().encode()],
        check: |bytes| round_trip(bytes, |bytes| Superblock::choose([bytes, &[]]), |value| Some(value.encode())),
    },
    Decoder {
        seal: Seal::Page,
        samples: || {
            let mut page = TablePage::default();
            page.entries.iter_mut().zip(table_entries()).for_each(|(place, entry)| *place = Some(entry));
            vec![page.encode(NONCE, 0)]
        },
        check: |bytes| {
            round_trip(bytes, |bytes| TablePage::decode(bytes, NONCE, 0), |page| Some(page.encode(NONCE, 0)))
        },
    },
    Decoder {
        seal: Seal::Page,
        samples: || vec![ShardHeader { entry: table_entries().remove(0), strip_crcs: vec![1, 2] }.encode()],
        check: |bytes| round_trip(bytes, ShardHeader::decode, |header| Some(header.encode())),
    },
    Decoder {
        seal: Seal::Page,
        samples: || encode_summary(SEGMENT, &[SummaryRecord::written(RANGE.start, Sequence(1), STORED); 2]),
        check: |bytes| {
            round_trip(bytes, |bytes| decode_summary_page(SEGMENT, 0, bytes), |all| encode_summary(SEGMENT, all).pop())
        },
    },
    Decoder {
        seal: Seal::Page,
        samples: || vec![TableChunk::encode_page(NUMBER, 0, &segment_entries())],
        check: |bytes| {
            let encode = |entries: &Vec<_>| Some(TableChunk::encode_page(NUMBER, 0, entries));
            round_trip(bytes, |bytes| TableChunk::decode_page(NUMBER, 0, bytes), encode)
        },
    },
    Decoder {
        seal: Seal::Elsewhere,
        samples: || {
            let data = MapEntry { start: RANGE.start, mapping: Mapping::Data(STORED) };
            let zeros = MapEntry { start: RANGE.end, mapping: Mapping::Zeros { blocks: 3 } };
            let index = [RANGE.start, RANGE.end].map(|start| IndexEntry { start, page: STORED });
            [MapPage::Leaf(vec![data, zeros]), MapPage::Index(index.into())]
                .iter()
                .filter_map(encode_map_page)
                .collect()
        },
        check: |bytes| round_trip(&bytes[..bytes.len().min(PAGE_BYTES)], MapPage::decode, encode_map_page),
    },
    Decoder {
        seal: Seal::Trailer,
        samples: || vec![Image(root().layers.borrowed).encode()],
        check: |bytes| round_trip(bytes, |bytes| Image::decode(&shared(bytes)), |image| Some(image.encode())),
    },
    Decoder {
        seal: Seal::Trailer,
        samples: || vec![root().encode().into()],
        check: |bytes| round_trip(bytes, |bytes| Root::decode(&shared(bytes)), |root| Some(root.encode().into())),
    },
    Decoder {
        seal: Seal::Elsewhere,
        samples: || records().into_iter().map(Into::into).collect(),
        check: |bytes| {
            round_trip(bytes, |bytes| Record::decode(shared(bytes)), |it| Some(it.as_ref()?.encode().into()))
        },
    },
    Decoder {
        seal: Seal::Batch,
        samples: || vec![batch()],
        check: |bytes| round_trip(bytes, |bytes| Batch::decode(shared(bytes)), |batch| Some(batch.encode().concat())),
    },
    Decoder {
        seal: Seal::Frame,
        samples: || {
            let mut frame = [vec![0; FRAME_HEADER_BYTES], batch()].concat();
            FrameHeader { index: 1, batch_bytes: batch().len() }.write(&mut frame, NONCE);
            vec![frame]
        },
        check: |bytes| FrameHeader::decode(bytes, NONCE).is_ok(),
    },
    Decoder {
        seal: Seal::Elsewhere,
        samples: || {
            let block = Change::Block(BlockNumber(0), BlockMeta::of(&[0; 100]), shared(&[0; 100]));
            let range = BlockRange { start: BlockNumber(0), ..RANGE };
            vec![Parcel { range, changes: vec![block, Change::Zeros(RANGE)] }.encode().concat()]
        },
        check: |bytes| round_trip(bytes, |bytes| Parcel::decode(shared(bytes)), |it| Some(it.encode().concat())),
    },
];

pub(crate) fn run(input: &[u8]) -> Tally {
    let Some((choice, bytes)) = input.split_first() else { return Tally::default() };
    let (decoder, mut bytes) = (&DECODERS[usize::from(choice & 0x7f) % DECODERS.len()], bytes.to_vec());
    let crc = |parts: &[&[u8]]| crc32fast::hash(&parts.concat()).to_le_bytes();
    let records = FRAME_HEADER_BYTES + Batch::HEADER_BYTES;
    match decoder.seal {
        _ if choice & 0x80 != 0 => {}
        Seal::Page => {
            bytes.resize(PAGE_BYTES, 0);
            reseal_page(&(decoder.samples)()[0], &mut bytes);
        }
        Seal::Trailer => bytes.extend(crc(&[&bytes])),
        Seal::Batch if bytes.len() >= Batch::HEADER_BYTES => {
            let crc = crc(&[&bytes[..Batch::HEADER_BYTES - 4], &bytes[Batch::HEADER_BYTES..]]);
            patch(&mut bytes, Batch::HEADER_BYTES - 4, &crc);
        }
        Seal::Frame if bytes.len() >= records => {
            let crc = crc(&[&NONCE.to_le_bytes(), &bytes[8..records]]);
            patch(&mut bytes, 4, &crc);
        }
        Seal::Batch | Seal::Frame | Seal::Elsewhere => {}
    }
    Tally::default().with((decoder.check)(&bytes))
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (decoder, choice) in DECODERS.iter().zip(0..) {
        for mut sample in (decoder.samples)() {
            if matches!(decoder.seal, Seal::Page | Seal::Trailer) {
                sample.truncate(sample.len() - 4);
            }
            // Mutations are wasted on padding.
            while matches!(decoder.seal, Seal::Page) && sample.pop_if(|byte| *byte == 0).is_some() {}
            seeds.push([vec![choice], sample].concat());
        }
    }
    seeds
}

fn shared(bytes: &[u8]) -> Bytes {
    Bytes::copy_from_slice(bytes)
}

/// `None` for a leaf that is fuller than the builder makes them.
fn encode_map_page(page: &MapPage) -> Option<Vec<u8>> {
    match page {
        MapPage::Index(entries) => Some(MapPage::encode_index(entries)),
        MapPage::Leaf(entries) => {
            let mut builder = LeafBuilder::new(entries[0]);
            entries[1..].iter().try_for_each(|entry| (!builder.is_full()).then(|| builder.push(*entry)))?;
            Some(builder.finish())
        }
    }
}

fn table_entries() -> Vec<TableEntry> {
    let (fence, trimmed) = (Epoch(2), Sequence(3));
    let journal = JournalEntry { fence, members: 3, write_quorum: 2, first_piece: 1, first_frame: 4, trimmed };
    let entry =
        |body, units| TableEntry { volume: VolumeId::from_bytes([1; 16]), epoch: Epoch(1), nonce: 6, units, body };
    vec![
        entry(EntryBody::Shard(shard_entry()), vec![7, 8, 9]),
        entry(EntryBody::Journal(journal), Vec::new()),
        entry(EntryBody::JournalPiece { index: 1 }, vec![10]),
        entry(EntryBody::GroupFloor { group: SEGMENT.group, generation: Generation(2) }, Vec::new()),
    ]
}

fn segment_entries() -> Vec<(SegmentKey, SegmentEntry)> {
    let blocks = SegmentUse::Blocks {
        references: varve_format::References { blocks: 3, bytes: 9000 },
        summary: SummaryRef { address: ADDRESS, pages: 1 },
    };
    let uses = [blocks, SegmentUse::Map(RunId(NUMBER)), SegmentUse::Summary];
    uses.map(|usage| (SEGMENT, SegmentEntry { rows: 4, data_units: 2, usage })).into()
}

fn root() -> Root {
    let mut root = Root::blank(VolumeId::from_bytes([1; 16]), 1 << 30);
    let run = Run { id: RunId(NUMBER), root: STORED, height: 1, data_entries: 2, zero_entries: 3, hides_blocks: 4 };
    let layers = &mut root.layers;
    layers.own[0] = Layer { runs: vec![run], snapshot: Some(SnapshotId::from_bytes([2; 16])), ..layers.top().clone() };
    layers.own.push(Layer::empty(LayerId(1), Some(LayerId(0)), None));
    (layers.orders_done.0, layers.borrowed) = (1, vec![Stack { owner: root.volume, key: None, runs: vec![run] }]);
    root.table.snapshot.push(TableChunk { address: ADDRESS, pages: 2 });
    (root.table.changed, root.table.removed) = (segment_entries(), vec![SEGMENT]);
    (root.pinned, root.discards) = (segment_entries(), vec![Discard { sequence: Sequence(1), range: RANGE }]);
    root.reservations.registrants.insert([1; 16], 2);
    root.reservations.held = Some((varve_types::ReservationKind::WriteExclusive, [1; 16]));
    root
}

/// The largest is last.
fn records() -> Vec<Bytes> {
    let (start, blocks) = (RANGE.start, vec![STORED.meta]);
    let packed = StoredBlock { meta: BlockMeta::of(&[0; 100]), ..STORED };
    let placed = Record::Placed { start, blocks: vec![STORED, packed] };
    let reserved = Record::Reservations(root().reservations);
    let write = Record::Write { start, blocks, data: vec![0; 4096].into() };
    let label = Record::Label { epoch: Epoch(1), label: shared(b"label") };
    [Record::Zero(RANGE), Record::Checkpoint(shared(b"root")), placed, reserved, label, write]
        .iter()
        .map(Record::encode)
        .collect()
}

fn batch() -> Vec<u8> {
    Batch { first: Sequence(1), records: records()[..3].to_vec() }.encode().concat()
}
