//! Each structure survives a round trip, keeps its bytes from one build to the next, and takes any damage calmly.

use bytes::{BufMut, Bytes};
use varve_types::*;

use crate::{codec::*, *};

const VOLUME: VolumeId = VolumeId::from_bytes([4; 16]);

fn key(sequence: u32) -> SegmentKey {
    SegmentKey { number: SegmentNumber { epoch: Epoch(3), sequence }, group: GroupId(sequence % 4) }
}

fn stored(sequence: u32, block: u32) -> StoredBlock {
    let address = BlockAddress { segment: key(sequence), offset: block * BLOCK_BYTES };
    StoredBlock { address, meta: BlockMeta::whole(sequence ^ block) }
}

fn superblock() -> Superblock {
    let label = Label {
        cluster: ClusterId::from_bytes([1; 16]),
        node: NodeId::from_bytes([2; 16]),
        device: DeviceId::from_bytes([3; 16]),
    };
    Superblock::plan(label, 2 << 30, 77).unwrap()
}

fn table_page() -> TablePage {
    let entry = |units, body| Some(TableEntry { volume: VOLUME, epoch: Epoch(3), nonce: 9, units, body });
    let shard = ShardEntry {
        group: GroupId(2),
        sequence: 5,
        generation: Generation(1),
        layout: Layout { scheme: "4+2".parse().unwrap(), strip: StripSize::default() },
        slot: 5,
        content: Content::Blocks,
        sealed: true,
        standing: Standing::Sound,
        rows: 20,
    };
    let journal = JournalEntry {
        fence: Epoch(4),
        members: 3,
        write_quorum: 2,
        first_piece: 6,
        first_frame: 70,
        trimmed: Sequence(800),
    };
    let mut page = TablePage { revision: 12, ..TablePage::default() };
    page.entries[0] = entry(vec![40, 17], EntryBody::Shard(shard));
    page.entries[7] = entry(vec![], EntryBody::Journal(journal));
    page.entries[30] = entry((50..66).collect(), EntryBody::JournalPiece { index: 6 });
    page
}

fn shard_header() -> ShardHeader {
    ShardHeader { entry: table_page().entries[0].clone().unwrap(), strip_crcs: (0..960).collect() }
}

fn segment_entries() -> Vec<(SegmentKey, SegmentEntry)> {
    let summary = SummaryRef { address: stored(1, 2000).address, pages: 14 };
    let usages = [
        SegmentUse::Blocks { references: References { blocks: 7, bytes: 20_000 }, summary },
        SegmentUse::Map(RunId(key(9).number)),
        SegmentUse::Summary,
    ];
    (1..).zip(usages).map(|(n, usage)| (key(n), SegmentEntry { rows: 255, data_units: 32, usage })).collect()
}

fn root() -> Root {
    let mut root = Root::blank(VOLUME, 10 << 40);
    let id = RunId(key(9).number);
    root.layers.own[0].runs =
        vec![Run { id, root: stored(9, 3), height: 2, data_entries: 50, zero_entries: 1, hides_blocks: 8 }];
    let layers = &mut root.layers;
    (layers.own[0].snapshot, layers.own[0].is_lent) = (Some(SnapshotId::from_bytes([5; 16])), true);
    layers.own.push(Layer::empty(LayerId(2), Some(LayerId(0)), Some(KeyId::from_bytes([8; 16]))));
    layers.eras.push((Sequence(90), LayerId(2)));
    layers.borrowed = vec![Stack { owner: VolumeId::from_bytes([6; 16]), key: None, runs: layers.own[0].runs.clone() }];
    layers.orders_done = OrderNumber(3);
    root.table = TableRoot {
        floor: key(20).number,
        snapshot_id: key(11).number,
        snapshot: vec![TableChunk { address: stored(12, 0).address, pages: 3 }],
        changed: segment_entries(),
        removed: vec![key(6)],
    };
    (root.mapped_before, root.replay_from) = (Sequence(100), Sequence(200));
    root.pinned = segment_entries()[..1].to_vec();
    let range = BlockRange { start: BlockNumber(5), end: BlockNumber::END };
    root.discards = vec![Discard { sequence: Sequence(150), range }];
    root.label = Bytes::from_static(b"label");
    (root.sector, root.reservations) = (SectorSize::Small, reservations());
    root
}

fn reservations() -> Reservations {
    let held = Some((ReservationKind::ExclusiveAccess, [2; 16]));
    Reservations { generation: 5, registrants: [([1; 16], 11), ([2; 16], 22)].into(), held }
}

fn records() -> Vec<Record> {
    let (start, blocks) = (BlockNumber(1 << 35), vec![BlockMeta::whole(1), BlockMeta::packed(2, 904).unwrap()]);
    let packed = StoredBlock { address: BlockAddress { segment: key(4), offset: 40_000 }, meta: blocks[1] };
    vec![
        Record::Write { start, blocks, data: vec![5; 5000].into() },
        Record::Placed { start, blocks: vec![stored(4, 8), packed] },
        Record::Reservations(reservations()),
        Record::Zero(BlockRange { start, end: start + 9 }),
        Record::Checkpoint(root().encode()),
        Record::Label { epoch: Epoch(3), label: root().label },
    ]
}

fn parcel() -> Parcel {
    let (data, range) =
        (Bytes::from_static(&[7; 900]), |start, end| BlockRange { start: BlockNumber(start), end: BlockNumber(end) });
    let changes = vec![Change::Block(BlockNumber(5), BlockMeta::of(&data), data), Change::Zeros(range(8, 90))];
    Parcel { range: range(4, 100), changes }
}

fn batch() -> Batch {
    Batch { first: Sequence(41), records: records().iter().map(Record::encode).collect() }
}

fn frame() -> Vec<u8> {
    let batch = batch().encode().concat();
    let mut frame = [&[0; FRAME_HEADER_BYTES][..], &batch].concat();
    FrameHeader { index: 3, batch_bytes: batch.len() }.write(&mut frame, 9);
    frame
}

fn summary() -> Vec<SummaryRecord> {
    let record = |n: u32| SummaryRecord {
        is_move: n % 2 == 1,
        ..SummaryRecord::written(BlockNumber(n.into()), Sequence(7), stored(2, n))
    };
    (0..SUMMARY_RECORDS_PER_PAGE).map(record).collect()
}

fn leaf(entries: impl IntoIterator<Item = MapEntry>) -> (Vec<u8>, Vec<MapEntry>) {
    let mut entries = entries.into_iter();
    let mut taken = vec![entries.next().unwrap()];
    let mut builder = LeafBuilder::new(taken[0]);
    while !builder.is_full() {
        taken.extend(entries.next());
        builder.push(*taken.last().unwrap());
    }
    (builder.finish(), taken)
}

fn mixed_leaf() -> (Vec<u8>, Vec<MapEntry>) {
    leaf((0..).map(|n: u32| MapEntry {
        start: BlockNumber(u64::from(n) << 26),
        mapping: match n % 5 {
            0 => Mapping::Zeros { blocks: 1 << 26 },
            1 => Mapping::Data(StoredBlock {
                address: BlockAddress { offset: n * 3, ..stored(n, 0).address },
                meta: BlockMeta::packed(n, 3000).unwrap(),
            }),
            _ => Mapping::Data(stored(u32::MAX - n / 2, n * 7)),
        },
    }))
}

fn index() -> Vec<IndexEntry> {
    (0..127).map(|n| IndexEntry { start: BlockNumber(n.into()), page: stored(1, n) }).collect()
}

fn samples() -> Vec<(&'static str, Vec<u8>)> {
    vec![
        ("superblock", superblock().encode()),
        ("table page", table_page().encode(77, 1)),
        ("shard header", shard_header().encode()),
        ("frame", frame()),
        ("root", root().encode().to_vec()),
        ("image", Image(root().layers.borrowed).encode()),
        ("summary", encode_summary(key(2), &summary()).concat()),
        ("leaf", mixed_leaf().0),
        ("index", MapPage::encode_index(&index())),
        ("segment table", TableChunk::encode_page(key(11).number, 0, &segment_entries())),
        ("parcel", parcel().encode().concat()),
    ]
}

#[test]
fn structures_decode_to_what_was_encoded() {
    assert_eq!(Superblock::decode(&superblock().encode()), Ok(superblock()));
    assert_eq!(TablePage::decode(&table_page().encode(77, 1), 77, 1), Ok(table_page()));
    assert_eq!(ShardHeader::decode(&shard_header().encode()), Ok(shard_header()));
    assert_eq!(Root::decode(&root().encode()), Ok(root()));
    assert_eq!(Parcel::decode(parcel().encode().concat().into()), Ok(parcel()));
    let image = Image(root().layers.borrowed);
    assert_eq!(Image::decode(&image.encode().into()), Ok(image));
    assert_eq!(Batch::decode(batch().encode().concat().into()), Ok(batch()));
    assert_eq!(FrameHeader::decode(&frame(), 9).map(|header| header.index), Ok(3));
    for record in records() {
        assert_eq!(Record::decode(record.encode()), Ok(Some(record)));
    }
    assert_eq!(decode_summary_page(key(2), 0, &encode_summary(key(2), &summary())[0]), Ok(summary()));
    assert_eq!(MapPage::decode(&mixed_leaf().0), Ok(MapPage::Leaf(mixed_leaf().1)));
    assert_eq!(MapPage::decode(&MapPage::encode_index(&index())), Ok(MapPage::Index(index())));
    let largest = vec![segment_entries()[0]; TableChunk::ENTRIES_PER_PAGE];
    let page = TableChunk::encode_page(key(11).number, 4, &largest);
    assert_eq!(TableChunk::decode_page(key(11).number, 4, &page), Ok(largest));
}

#[test]
fn layers_that_make_no_tree_are_refused() {
    let harms: [fn(&mut Layers); 6] = [
        |layers| layers.own.clear(),
        |layers| layers.own[0].parent = Some(LayerId(2)),
        |layers| layers.own[1].parent = Some(LayerId(1)),
        |layers| layers.own[1].snapshot = layers.own[0].snapshot,
        |layers| layers.eras[0].1 = LayerId(1),
        |layers| layers.orders_done.0 = 1,
    ];
    for harm in harms {
        let mut root = root();
        harm(&mut root.layers);
        assert_eq!(Root::decode(&root.encode()), Err(FormatError::Invalid("tree of layers")));
    }
}

/// A change here is a change of the format: it needs a version or a feature bit, and a line in docs/format.md.
#[test]
fn version_1_keeps_its_bytes() {
    // Not a CRC: that of bytes which end with their own is the same for all.
    let fnv = |bytes: &[u8]| {
        bytes.iter().fold(0x811c_9dc5u32, |hash, byte| (hash ^ u32::from(*byte)).wrapping_mul(0x0100_0193))
    };
    let found: Vec<_> = samples().iter().map(|(name, bytes)| format!("{name} {:08x}", fnv(bytes))).collect();
    assert_eq!(
        found,
        [
            "superblock 9d1f0e53",
            "table page ccb2ee15",
            "shard header a9261763",
            "frame 1760b180",
            "root 21ec97f3",
            "image 032c1066",
            "summary 93428586",
            "leaf 73ca0773",
            "index a01f7d9d",
            "segment table bbe42b06",
            "parcel f0e89813"
        ]
    );
}

#[test]
fn stale_or_misplaced_pages_fail_their_checks() {
    let page = table_page().encode(77, 1);
    assert_eq!(TablePage::decode(&page, 78, 1), Err(FormatError::Checksum));
    assert_eq!(TablePage::decode(&page, 77, 2), Err(FormatError::Checksum));
    assert_eq!(FrameHeader::decode(&frame(), 10), Err(FormatError::Checksum));
    let page = &encode_summary(key(2), &summary())[0];
    assert_eq!(decode_summary_page(key(6), 0, page), Err(FormatError::Checksum));
    assert_eq!(decode_summary_page(key(2), 1, page), Err(FormatError::Checksum));
}

#[test]
fn sequential_entries_take_five_bytes() {
    let entries = (0..).map(|n: u32| MapEntry { start: BlockNumber(n.into()), mapping: Mapping::Data(stored(7, n)) });
    assert!(leaf(entries).1.len() > 800);
}

#[test]
fn one_copy_from_a_newer_version_refuses_the_device() {
    let with = |at: usize, byte: u8| {
        let mut body = superblock().encode()[..PAGE_BYTES - 4].to_vec();
        body[at] = byte;
        seal_page(body, &[])
    };
    let (good, cluster) = (superblock().encode(), superblock().label.cluster);
    assert_eq!(Superblock::choose([&good, &with(8, 2)]), Err(SuperblockError::Newer { version: 2, cluster }));
    assert_eq!(Superblock::choose([&with(72, 1), &good]), Err(SuperblockError::Features { features: 1, cluster }));
    assert_eq!(Superblock::decode(&with(64, 1)).map(|found| found.compatible_features), Ok(1));
    assert_eq!(Superblock::choose([&[0; PAGE_BYTES], &good]), Ok(superblock()));
    assert_eq!(Superblock::choose([&[0; PAGE_BYTES], &[0; PAGE_BYTES]]), Err(SuperblockError::Absent));
}

#[test]
fn unknown_records_and_sections_are_skipped_unless_they_must_be_understood() {
    for (kind, skippable) in [(0x0099, true), (0x8099, false)] {
        let mut record = Vec::new();
        put_section(&mut record, kind, |out| out.put_u8(1));
        assert_eq!(Record::decode(record.clone().into()).ok(), skippable.then_some(None));

        let encoded = root().encode();
        let mut extended = [&encoded[..encoded.len() - 4], &record].concat();
        extended.put_u32_le(crc32fast::hash(&extended));
        assert_eq!(Root::decode(&extended.into()).ok(), skippable.then(root));
    }
}

#[test]
fn damaged_bytes_never_panic_a_decoder() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut inputs = samples();
    inputs.extend(records().iter().map(|record| ("record", record.encode().to_vec())));
    inputs.push(("batch", batch().encode().concat()));
    let seeds = [vec![], [&77u64.to_le_bytes()[..], &1u32.to_le_bytes()].concat()];
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..20_000 {
        let mut bytes = inputs[random.usize(..inputs.len())].1.clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len().min(256));
            bytes[at] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        bytes.truncate(if random.u8(..8) == 0 { random.usize(..bytes.len()) } else { bytes.len() });
        // A checksum that is right lets the damage reach the fields behind it.
        if let Some(end) = bytes.len().checked_sub(4) {
            let crc = checksum([&seeds[random.usize(..2)][..], &bytes[..end]]);
            bytes[end..].copy_from_slice(&crc.to_le_bytes());
        }
        let bytes = Bytes::from(bytes);
        let decoded = [
            Superblock::decode(&bytes).is_ok(),
            TablePage::decode(&bytes, 77, 1).is_ok(),
            ShardHeader::decode(&bytes).is_ok(),
            FrameHeader::decode(&bytes, 9).is_ok(),
            Batch::decode(bytes.clone()).is_ok(),
            Record::decode(bytes.clone()).is_ok(),
            Root::decode(&bytes).is_ok(),
            MapPage::decode(&bytes).is_ok(),
            decode_summary_page(key(2), 0, &bytes).is_ok(),
            TableChunk::decode_page(key(11).number, 0, &bytes).is_ok(),
        ];
        *(if decoded.contains(&true) { &mut accepted } else { &mut refused }) += 1;
    }
    assert!(accepted > 1000 && refused > 1000, "{accepted} accepted, {refused} refused");
}

#[test]
fn blocks_of_any_lengths_come_out_of_their_pages_and_their_leaves_as_they_went_in() {
    for seed in 0..200 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut block = |_| {
            // Quarters of a packed page end exactly at its checksum.
            let len = [PAGE_BYTES, PACKED_BYTES / 4, rng.usize(16..=BlockMeta::MAX_PACKED_BYTES)][rng.usize(..3)];
            std::iter::repeat_with(|| rng.u8(..)).take(len).collect()
        };
        let blocks: Vec<Bytes> = (0..1 + seed % 40).map(&mut block).collect();
        let start = stored(2, 5).address;
        let (pages, places) = lay_out(VOLUME, start, blocks.iter().map(|data| (BlockMeta::of(data), data)));
        assert_eq!(pages.len(), Footprint::of(places.iter().map(|place| place.meta)).pages());
        assert!(pages.len() <= blocks.len());
        for (place, data) in places.iter().zip(&blocks) {
            let own = &pages[place.pages().start as usize - 5..place.pages().end as usize - 5];
            assert_eq!(cut_out(place, own).as_ref(), Some(data));
            let at = |page| stored(2, page).address;
            assert_eq!(is_packed_page(VOLUME, at(place.pages().start), &own[0]), place.meta.is_packed());
            assert!(!is_packed_page(VOLUME, at(place.pages().start + 1), &own[0]), "a misplaced page passes");
        }
        let entry = |(place, block)| MapEntry { start: BlockNumber(block), mapping: Mapping::Data(place) };
        let entries: Vec<_> = places.into_iter().zip(0..).map(entry).collect();
        let mut leaf = LeafBuilder::new(entries[0]);
        entries[1..].iter().for_each(|entry| leaf.push(*entry));
        assert_eq!(MapPage::decode(&leaf.finish()), Ok(MapPage::Leaf(entries)));
    }
}
