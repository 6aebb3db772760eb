//! One device on a simulated disk.

use std::{rc::Rc, time::Duration};

use bytes::Bytes;
use varve_format::*;
use varve_sim::{Process, Sim, SimDisk};
use varve_types::*;

use crate::*;

const VOLUME: VolumeId = VolumeId::from_bytes([1; 16]);
const JOURNAL: JournalId = JournalId { volume: VOLUME, epoch: Epoch(1) };
const SEAT: Seat = Seat { group: GroupId(1), slot: 0, generation: Generation(2) };
const STRIP: u32 = 16 << 10;

struct Bench {
    sim: Sim,
    disk: SimDisk,
    process: Process,
    store: Rc<DeviceStore>,
}

fn open(sim: &Sim, disk: &SimDisk) -> Result<(Process, Rc<DeviceStore>), OpenError> {
    let process = sim.start_process([10, 0, 0, 1].into());
    sim.block_on(DeviceStore::open(process.runtime(), process.open(disk))).map(|store| (process, store))
}

fn shard(sequence: u32) -> ShardId {
    ShardId { volume: VOLUME, number: SegmentNumber { epoch: Epoch(1), sequence } }
}

fn create(sequence: u32, rows: u32, priority: Priority) -> Request {
    let layout = Layout { scheme: "2+1".parse().unwrap(), strip: StripSize::default() };
    let (group, generation, content) = (GroupId(1), Generation(2), Content::Blocks);
    let shard = ShardEntry {
        group,
        sequence,
        generation,
        layout,
        slot: 0,
        content,
        sealed: false,
        standing: Standing::Sound,
        rows,
    };
    Request::CreateShard { volume: VOLUME, epoch: Epoch(1), shard, priority }
}

fn batch(sequence: u64, blocks: usize) -> Vec<Bytes> {
    let record = Record::Checkpoint(vec![0xb0 | sequence.to_le_bytes()[0] & 15; blocks * 4096].into());
    Batch { first: Sequence(sequence), records: vec![record.encode()] }.encode()
}

impl Bench {
    fn new(seed: u64, size_bytes: u64) -> Self {
        let (sim, disk) = (Sim::new(seed), SimDisk::new(size_bytes));
        let label = Label {
            cluster: ClusterId::from_bytes([2; 16]),
            node: NodeId::from_bytes([3; 16]),
            device: DeviceId::from_bytes([4; 16]),
        };
        let formatter = sim.start_process([10, 0, 0, 2].into());
        sim.block_on(DeviceStore::format(&*formatter.runtime(), formatter.open(&disk), label)).unwrap();
        let (process, store) = open(&sim, &disk).unwrap();
        Self { sim, disk, process, store }
    }

    fn with_journal(seed: u64) -> Self {
        let bench = Self::new(seed, 64 << 20);
        bench.ask(Request::CreateJournal { id: JOURNAL, recovered: Epoch(0), members: 3, write_quorum: 2 }).unwrap();
        bench
    }

    fn restart(&mut self) {
        self.process.crash();
        (self.process, self.store) = open(&self.sim, &self.disk).unwrap();
    }

    fn send(&self, request: Request, payload: Vec<Bytes>) -> Result<Reply, DeviceError> {
        self.sim.block_on(self.store.handle(request, payload))
    }

    fn ask(&self, request: Request) -> Result<Response, DeviceError> {
        self.send(request, Vec::new()).map(|reply| reply.response)
    }

    fn append(&self, sequence: u32, first_row: u32, data: &[u8]) -> Result<Reply, DeviceError> {
        let strip_crcs = data.chunks(STRIP as usize).map(crc32fast::hash).collect();
        let request = Request::AppendShard { id: shard(sequence), first_row, strip_crcs };
        self.send(request, vec![Bytes::copy_from_slice(data)])
    }

    fn journal(&self, sequence: u64, blocks: usize) -> Result<Reply, DeviceError> {
        self.send(Request::AppendJournal { id: JOURNAL }, batch(sequence, blocks))
    }

    /// Fences the journal, and returns the numbers of its batches and whether it is damaged.
    fn recover(&self) -> (Vec<u64>, bool) {
        self.ask(Request::FenceJournal { id: JOURNAL, by: Epoch(2) }).unwrap();
        let (mut found, mut any_damage, mut cursor) = (Vec::new(), false, None);
        loop {
            let Reply { response, mut payload } =
                self.send(Request::ReadJournal { id: JOURNAL, cursor }, vec![]).unwrap();
            let Response::Batches { lengths, damaged, next } = response else { panic!("{response:?}") };
            found.extend(lengths.iter().map(|len| Batch::decode(payload.split_to(*len as usize)).unwrap().first.0));
            (any_damage, cursor) = (any_damage || damaged, next);
            if next.is_none() {
                return (found, any_damage);
            }
        }
    }

    fn find_sector(&self, wanted: impl Fn(&[u8]) -> bool) -> u64 {
        (0..64 << 20).step_by(4096).find(|at| wanted(&self.disk.peek(*at, 4096))).unwrap()
    }

    fn superblock(&self) -> Superblock {
        Superblock::decode(&self.disk.peek(0, 4096)).unwrap()
    }
}

#[test]
fn a_shard_in_scattered_units_survives_a_restart_and_describes_itself() {
    let mut bench = Bench::new(1, 64 << 20);
    let count = (0..).find(|n| bench.ask(create(*n, 1, Priority::Maintenance)).is_err()).unwrap();
    let mut numbers: Vec<_> = (0..count).step_by(2).map(|n| shard(n).number).collect();
    numbers.truncate(20);
    bench.ask(Request::DeleteShards { volume: VOLUME, numbers }).unwrap();
    let used = bench.store.usage().used_bytes;

    let mut data = vec![0; 100 * STRIP as usize];
    fastrand::Rng::with_seed(1).fill(&mut data);
    bench.ask(create(999, 255, Priority::Maintenance)).unwrap();
    bench.append(999, 0, &data).unwrap();
    assert!(matches!(bench.append(999, 99, &data[..16384]), Err(DeviceError::Invalid(_))), "a row was rewritten");
    bench.restart();
    assert_eq!(bench.append(999, 100, &data[..16384]), Err(DeviceError::Closed));
    bench.ask(Request::SealShard { id: shard(999), rows: 60 }).unwrap();
    bench.restart();

    assert_eq!(bench.store.usage().used_bytes, used + 4 * u64::from(UNIT_BYTES));
    let read = |offset, len| bench.send(Request::ReadShard { id: shard(999), seat: SEAT, offset, len }, vec![]);
    assert!(read(0, 60 * STRIP).unwrap().payload == data[..60 * STRIP as usize]);
    assert_eq!(read(60 * STRIP, 4096), Err(DeviceError::Absent));
    let header = bench.find_sector(|sector| ShardHeader::decode(sector).is_ok());
    let header = ShardHeader::decode(&bench.disk.peek(header, 4096)).unwrap();
    assert_eq!(header.entry.body, EntryBody::Shard(bench.store.shard(shard(999)).unwrap()));
    // The restart took the checksums, and the device does not make up new ones from what its disk holds now.
    assert_eq!(header.strip_crcs, [ShardHeader::UNKNOWN_CRC; 60]);
    assert_eq!(bench.sim.block_on(bench.store.take_suspects()), [shard(999)]);
}

#[test]
fn a_sealed_shard_vouches_for_each_strip() {
    let (mut bench, data) = (Bench::new(1, 64 << 20), [[1; STRIP as usize], [2; STRIP as usize]].concat());
    bench.ask(create(1, 8, Priority::Client)).unwrap();
    bench.append(1, 0, &data).unwrap();
    bench.ask(Request::SealShard { id: shard(1), rows: 2 }).unwrap();
    bench.restart();
    let reply = bench.send(Request::ReadStrips { id: shard(1), seat: SEAT, first_row: 0, rows: 5 }, vec![]).unwrap();
    let checks = data.chunks(STRIP as usize).map(|strip| StripCheck::Crc(crc32fast::hash(strip))).collect();
    assert_eq!(reply.response, Response::Strips { checks, sealed_rows: Some(2), busy: false });
    assert!(reply.payload == data);
}

#[test]
fn a_fenced_group_takes_no_older_writes_even_after_a_restart() {
    let (mut bench, strip) = (Bench::new(1, 64 << 20), [1; STRIP as usize]);
    bench.ask(create(1, 8, Priority::Client)).unwrap();
    bench.append(1, 0, &strip).unwrap();
    let fence = Request::FenceGroup { seat: Seat { generation: Generation(3), ..SEAT } };
    assert_eq!(bench.ask(fence), Ok(Response::GroupFenced { bytes: UNIT_BYTES.into() }));
    assert_eq!(bench.append(1, 1, &strip), Err(DeviceError::Closed));
    bench.restart();
    assert_eq!(bench.ask(create(2, 8, Priority::Client)), Err(DeviceError::Outdated(Generation(3))));

    // An older map still reads what is here, and is not told that what has moved on is gone.
    let read = |seat| bench.ask(Request::ReadShard { id: shard(1), seat, offset: 0, len: 4096 });
    let evict = |generation| bench.sim.block_on(bench.store.evict(GroupId(1), 0, Generation(generation)));
    assert_eq!((evict(2), read(SEAT)), (Err(DeviceError::Outdated(Generation(3))), Ok(Response::Done)));
    assert_eq!(read(Seat { slot: 1, generation: Generation(3), ..SEAT }), Err(DeviceError::Absent));
    assert_eq!((evict(4), read(SEAT)), (Ok(()), Err(DeviceError::Outdated(Generation(4)))));
}

#[test]
fn a_draft_replaces_a_shard_whole_or_not_at_all() {
    for seed in 0..40 {
        let mut bench = Bench::new(seed, 64 << 20);
        bench.ask(create(1, 8, Priority::Client)).unwrap();
        bench.append(1, 0, &[1; 2 * STRIP as usize]).unwrap();
        bench.ask(Request::SealShard { id: shard(1), rows: 2 }).unwrap();
        let (store, used) = (bench.store.clone(), bench.store.usage().used_bytes);
        bench.process.runtime().spawn(async move {
            let mut draft = store.draft(shard(1), store.shard(shard(1)).unwrap()).await.unwrap();
            for _ in 0..2 {
                draft.append(vec![vec![2; STRIP as usize].into()], &[Some(7)]).await.unwrap();
            }
            draft.install(Standing::Sound).await.unwrap();
        });
        bench.sim.block_on(bench.sim.runtime().sleep(Duration::from_micros(seed * seed * 5)));
        bench.restart();
        let read = Request::ReadShard { id: shard(1), seat: SEAT, offset: 0, len: 2 * STRIP };
        let found = bench.send(read, vec![]).unwrap().payload;
        assert!(found.iter().all(|byte| *byte == found[0]) && (found[0] == 1 || seed > 0), "seed {seed}");
        assert!(found[0] == 2 || found[0] == 1 && seed < 39, "seed {seed}");
        assert_eq!(bench.store.usage().used_bytes, used);
    }
}

#[test]
fn a_scrub_mends_the_table_and_gives_up_a_rotten_journal() {
    let mut bench = Bench::with_journal(1);
    (1..=9).for_each(|sequence| drop(bench.journal(sequence, 14).unwrap()));
    let scrub = |bench: &Bench| bench.sim.block_on(bench.store.scrub_metadata()).unwrap();
    assert_eq!(scrub(&bench), 0);
    for copy in 0..2 {
        bench.disk.poke(bench.superblock().table_page_offset(copy, 0) + 9, &[0xee]);
        bench.disk.poke(SUPERBLOCK_OFFSETS[copy as usize] + 40, &[0xee]);
        assert_eq!(scrub(&bench), 2);
    }
    bench.disk.poke(bench.find_sector(|sector| sector == [0xb9; 4096]), &[0]);
    assert_eq!((scrub(&bench), scrub(&bench)), (1, 0));
    assert_eq!(bench.ask(Request::RenewLease { id: JOURNAL }), Err(DeviceError::JournalDamaged));
    bench.restart();
}

#[test]
fn an_idle_device_that_loses_its_label_is_noticed() {
    let bench = Bench::new(1, 64 << 20);
    let mut watch = Box::pin(bench.store.clone().watch());
    assert_eq!(bench.sim.block_on(bench.sim.runtime().timeout(Duration::from_secs(60), &mut watch)), None);
    SUPERBLOCK_OFFSETS.into_iter().for_each(|offset| bench.disk.poke(offset, &[0; 4096]));
    bench.sim.block_on(watch);
    assert!(matches!(bench.store.usage().state, DeviceState::Failed { reason } if reason.contains("label")));
}

#[test]
fn bad_requests_are_refused_and_change_nothing() {
    let bench = Bench::with_journal(1);
    bench.ask(create(1, 4, Priority::Client)).unwrap();
    let (before, id, strip) = (bench.store.usage(), shard(1), Bytes::from(vec![1; STRIP as usize]));
    let append = |first_row, crc| Request::AppendShard { id, first_row, strip_crcs: vec![crc] };
    let crc = crc32fast::hash(&strip);
    for (request, payload) in [
        (create(1, 4, Priority::Client), vec![]),
        (create(2, 0, Priority::Client), vec![]),
        (create(2, u32::MAX, Priority::Client), vec![]),
        (append(0, crc ^ 1), vec![strip.clone()]),
        (append(0, crc), vec![strip.slice(1..)]),
        (append(u32::MAX, crc), vec![strip.clone()]),
        (Request::SealShard { id, rows: 5 }, vec![]),
        (Request::ReadShard { id, seat: SEAT, offset: 1, len: 4096 }, vec![]),
        (Request::ReadShard { id, seat: SEAT, offset: 0, len: u32::MAX - 4095 }, vec![]),
        (Request::ReadStrips { id, seat: SEAT, first_row: u32::MAX, rows: u32::MAX }, vec![]),
        (Request::AppendJournal { id: JOURNAL }, vec![]),
        (Request::AppendJournal { id: JOURNAL }, vec![strip.clone()]),
        (Request::AppendJournal { id: JOURNAL }, batch(1, 64)),
        (Request::ReadJournal { id: JOURNAL, cursor: None }, vec![]),
        (Request::FenceJournal { id: JOURNAL, by: Epoch(1) }, vec![]),
        (Request::CreateJournal { id: JOURNAL, recovered: Epoch(u32::MAX), members: 1, write_quorum: 1 }, vec![]),
    ] {
        assert!(matches!(bench.send(request.clone(), payload), Err(DeviceError::Invalid(_))), "{request:?}");
    }
    assert_eq!(bench.store.usage(), before);
}

#[test]
fn power_cuts_keep_every_acknowledged_batch_and_never_look_like_damage() {
    for seed in 0..40 {
        let (mut bench, mut random) = (Bench::with_journal(seed), fastrand::Rng::with_seed(seed));
        let (acknowledged, mut next) = (Rc::new(std::cell::RefCell::new(Vec::new())), 1);
        for _ in 0..12 {
            let (store, acknowledged, mut sizes) = (bench.store.clone(), acknowledged.clone(), random.fork());
            bench.process.runtime().spawn(async move {
                for sequence in next..next + 10 {
                    store
                        .handle(Request::AppendJournal { id: JOURNAL }, batch(sequence, sizes.usize(..40)))
                        .await
                        .unwrap();
                    acknowledged.borrow_mut().push(sequence);
                }
            });
            next += 10;
            bench.sim.block_on(bench.sim.runtime().sleep(Duration::from_micros(random.u64(..4000))));
            bench.restart();
        }
        let (found, damaged) = bench.recover();
        assert!(!damaged && acknowledged.borrow().iter().all(|sequence| found.contains(sequence)), "seed {seed}");
        assert!(!acknowledged.borrow().is_empty());
    }
}

#[test]
fn rot_in_a_journal_is_told_from_a_torn_end() {
    for (victim, restart, damaged) in [(1, true, true), (4, true, true), (9, false, true), (9, true, false)] {
        let mut bench = Bench::with_journal(1);
        (1..=9).for_each(|sequence| drop(bench.journal(sequence, 14).unwrap()));
        bench.disk.poke(bench.find_sector(|sector| sector == [0xb0 | victim; 4096]), &[0]);
        if restart {
            bench.restart();
        }
        assert_eq!(bench.recover(), ((1..=9).filter(|n| *n != u64::from(victim)).collect(), damaged));
    }
}

#[test]
fn a_bad_sector_damages_a_journal_only_where_a_frame_may_be() {
    for (sectors_past_the_end, restart, damaged) in
        [(0, false, false), (0, true, true), (3, true, false), (-2, true, true)]
    {
        let mut bench = Bench::with_journal(1);
        bench.journal(1, 4).unwrap();
        let end = bench.find_sector(|sector| sector.starts_with(b"VJF1")) + 5 * 4096;
        bench.disk.make_unreadable(end.checked_add_signed(sectors_past_the_end * 4096).unwrap());
        if restart {
            bench.restart();
        }
        assert_eq!(bench.recover().1, damaged, "{sectors_past_the_end}");
    }
}

#[test]
fn a_trim_frees_only_pieces_that_are_wholly_below_it() {
    let mut bench = Bench::with_journal(1);
    (1..=40).for_each(|sequence| drop(bench.journal(sequence, 14).unwrap()));
    bench.restart();
    let before = bench.store.usage().used_bytes;
    bench.ask(Request::TrimJournal { id: JOURNAL, below: Sequence(11) }).unwrap();
    assert_eq!(bench.store.usage().used_bytes, before - 2 * u64::from(UNIT_BYTES));
    bench.restart();
    assert_eq!(bench.recover(), ((9..=40).collect(), false));
}

#[test]
fn a_fence_outlasts_a_restart_and_rot_in_either_copy_of_the_table() {
    for copy in 0..2 {
        let mut bench = Bench::with_journal(1);
        bench.ask(Request::FenceJournal { id: JOURNAL, by: Epoch(5) }).unwrap();
        // The first restart mends the copy, so the other one may rot next.
        for copy in [copy, 1 - copy] {
            bench.disk.poke(bench.superblock().table_page_offset(copy, 0) + 9, &[0xee]);
            bench.disk.poke(SUPERBLOCK_OFFSETS[copy as usize] + 40, &[0xee]);
            bench.restart();
        }
        assert_eq!(bench.journal(1, 1), Err(DeviceError::Fenced(Epoch(5))));
        assert_eq!(bench.ask(Request::RenewLease { id: JOURNAL }), Err(DeviceError::Fenced(Epoch(5))));
        assert_eq!(bench.ask(Request::FenceJournal { id: JOURNAL, by: Epoch(4) }), Err(DeviceError::Fenced(Epoch(5))));
    }
}

#[test]
fn a_device_that_lost_a_table_page_is_refused_untouched() {
    let bench = Bench::with_journal(1);
    (0..2).for_each(|copy| bench.disk.poke(bench.superblock().table_page_offset(copy, 3), &[0xee]));
    bench.disk.poke(bench.superblock().table_page_offset(0, 0), &[0xee]);
    let written = bench.disk.written_bytes();
    assert!(matches!(open(&bench.sim, &bench.disk), Err(OpenError::Table { page: 3, .. })));
    assert_eq!(bench.disk.written_bytes(), written);
}

#[test]
fn a_small_device_is_mostly_usable_and_keeps_its_reserves() {
    let mut bench = Bench::new(1, 256 << 20);
    let empty = bench.store.usage().used_bytes;
    let fill = |first: u32, priority| (first..).find(|n| bench.ask(create(*n, 1, priority)).is_err()).unwrap();
    let for_clients = fill(0, Priority::Client);
    assert!(for_clients > 1024 * 9 / 10, "{for_clients}");
    assert_eq!(fill(for_clients, Priority::Maintenance) - for_clients, 32);
    let id = JournalId { epoch: Epoch(2), ..JOURNAL };
    let journal = |recovered| Request::CreateJournal { id, recovered, members: 1, write_quorum: 1 };
    assert_eq!(bench.ask(journal(Epoch(0))), Err(DeviceError::Fenced(Epoch(1))), "it passes over the shards' epoch");
    bench.ask(journal(Epoch(1))).unwrap();
    let crowded = |sequence| {
        bench.send(Request::AppendJournal { id }, batch(sequence, 60)).unwrap().response
            == Response::Appended { crowded: true }
    };
    assert!((1..).find(|sequence| crowded(*sequence)).unwrap() > 24);

    bench.restart();
    bench.sim.block_on(bench.store.purge(VOLUME)).unwrap();
    bench.restart();
    assert_eq!((bench.store.usage().used_bytes, bench.store.usage().volumes.len()), (empty, 0));
}

#[test]
fn one_failed_write_fails_the_device() {
    let bench = Bench::with_journal(1);
    bench.disk.set_failing(true);
    assert!(matches!(bench.journal(1, 1), Err(DeviceError::Failed(_))));
    bench.disk.set_failing(false);
    assert!(matches!(bench.ask(Request::RenewLease { id: JOURNAL }), Err(DeviceError::Failed(_))));
}

impl Bench {
    fn loan(&self, byte: u8) -> Option<Loan> {
        let mut draft = self.store.draft_loan(1 << 20)?;
        self.sim.block_on(draft.append(varve_io::AlignedBuf::padded(&vec![byte; 1 << 20]))).unwrap();
        Some(draft.finish())
    }

    /// Creates shards of one unit until there is no room, and says how many.
    fn fill_up(&self, first: u32) -> u32 {
        (first..).find(|n| self.ask(create(*n, 1, Priority::Maintenance)).is_err()).unwrap() - first
    }
}

#[test]
fn loans_take_half_the_room_at_most_and_none_from_shards() {
    let (bench, bare) = (Bench::new(1, 64 << 20), Bench::new(1, 64 << 20));
    let before = bench.store.usage();
    let loans: Vec<_> = (1..).map_while(|byte| bench.loan(byte)).collect();
    assert_eq!(loans.len() as u64, (before.room_bytes / 2) >> 20);
    assert_eq!(DeviceUsage { written_bytes: before.written_bytes, ..bench.store.usage() }, before);

    // Other units go first.
    let spared = u32::try_from(before.room_bytes / 2 / u64::from(UNIT_BYTES)).unwrap();
    (0..spared).for_each(|n| _ = bench.ask(create(n, 1, Priority::Client)).unwrap());
    for (loan, byte) in loans.iter().zip(1..) {
        assert!(bench.sim.block_on(loan.read(8192, 4096)).unwrap() == vec![byte; 4096]);
    }
    assert_eq!(bench.sim.block_on(loans[0].read(1 << 20, 4096)), Err(DeviceError::Absent));

    // These reads are under way when shards take their units.
    let mut reads: Vec<_> = loans.iter().map(|loan| Box::pin(loan.read(0, 4096))).collect();
    assert!(reads.iter_mut().all(|read| futures_util::FutureExt::now_or_never(read).is_none()));
    assert_eq!(spared + bench.fill_up(spared), bare.fill_up(0));
    assert!(loans.iter().any(|loan| !loan.holds()));
    for (read, loan) in reads.into_iter().zip(&loans) {
        assert_eq!(bench.sim.block_on(read).is_ok(), loan.holds());
    }
}

#[test]
fn a_loan_that_is_dropped_frees_its_units_unless_a_write_may_still_land() {
    let mut bench = Bench::new(1, 64 << 20);
    let (lendable, used) = (bench.store.lendable_bytes(), bench.store.usage().used_bytes);
    drop((bench.loan(1).unwrap(), bench.store.draft_loan(1 << 20).unwrap()));
    assert_eq!((bench.store.lendable_bytes(), bench.store.usage().used_bytes), (lendable, used));

    let mut draft = bench.store.draft_loan(1 << 20).unwrap();
    assert!(futures_util::FutureExt::now_or_never(draft.append(varve_io::AlignedBuf::padded(&[1]))).is_none());
    drop(draft);
    assert_eq!(bench.store.usage().used_bytes, used + (1 << 20));
    bench.restart();
    assert_eq!(bench.store.usage().used_bytes, used);
}
