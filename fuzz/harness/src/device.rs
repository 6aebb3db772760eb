//! Any requests to a real device store, side by side and with power cuts, and on request any damage to its disk.
//!
//! As long as the disk is sound, no request may fail the device or keep it from opening again, and purging every volume
//! must give all space back. With damage, which has valid checksums, all that is asked is no panic and no hang.

use std::{cell::Cell, rc::Rc, time::Duration};

use bytes::Bytes;
use varve_device::{DeviceStore, JournalId, Priority, Request, Seat, ShardId};
use varve_format::{
    Batch, Content, FRAME_HEADER_BYTES, Label, MIN_DEVICE_BYTES, PAGE_BYTES, Record, SegmentNumber, Sequence,
    ShardEntry, Standing,
};
use varve_io::Signal;
use varve_sim::{Process, Sim, SimDisk};
use varve_types::*;

use crate::{
    Tally,
    input::{carry_checksum, patch, reseal_page, script, steps, take},
};

pub(crate) const LABEL: Label = Label {
    cluster: ClusterId::from_bytes([2; 16]),
    node: NodeId::from_bytes([3; 16]),
    device: DeviceId::from_bytes([4; 16]),
};

// A step's action. For a request, the rest is its encoding and then its payload.
const REQUEST: u8 = 0;
/// The next step does not wait for it.
const REQUEST_AND_GO_ON: u8 = 1;
/// The payload is made to fit: whole strips with their checksums, or a valid batch.
const APPEND: u8 = 2;
const APPEND_AND_GO_ON: u8 = 3;
/// After this many times 20 µs.
const POWER_CUT: u8 = 4;
const SCRUB: u8 = 5;
/// Which of the sectors in use, where in it, and the bytes to put there.
const DAMAGE: u8 = 6;

/// Keeps one input from taking long.
const MAX_APPEND_BYTES: usize = 1 << 20;

pub(crate) fn blank_store(sim: &Sim, process: &Process) -> (SimDisk, Rc<DeviceStore>) {
    let disk = SimDisk::new(MIN_DEVICE_BYTES);
    sim.block_on(DeviceStore::format(&*process.runtime(), process.open(&disk), LABEL)).unwrap();
    let store = sim.block_on(DeviceStore::open(process.runtime(), process.open(&disk))).unwrap();
    (disk, store)
}

/// The requests of one run of the store.
#[derive(Default)]
struct Pending {
    count: Cell<usize>,
    answered: Signal,
}

pub(crate) fn run_sound(input: &[u8]) -> Tally {
    run(input, false)
}

pub(crate) fn run_damaged(input: &[u8]) -> Tally {
    run(input, true)
}

fn run(input: &[u8], may_damage: bool) -> Tally {
    let sim = Sim::new(1);
    let start = || sim.start_process([10, 0, 0, 1].into());
    let mut process = start();
    let (disk, mut store) = blank_store(&sim, &process);
    let (blank_bytes, tally) = (store.usage().used_bytes, Rc::new(Cell::new(Tally::default())));
    let mut pending = Rc::<Pending>::default();
    let settle = |pending: &Pending| sim.block_on(pending.answered.wait_until(|| pending.count.get() == 0));

    for (action, mut rest) in steps(input).chain([(POWER_CUT, &[u8::MAX][..])]) {
        match action & 7 {
            action @ (REQUEST | REQUEST_AND_GO_ON | APPEND | APPEND_AND_GO_ON) => {
                let Ok((mut request, rest)) = postcard::take_from_bytes::<Request>(rest) else { continue };
                let payload = if action >= APPEND { fit(&mut request, rest, &store) } else { rest.to_vec() };
                let (store, tally, this) = (store.clone(), tally.clone(), pending.clone());
                this.count.update(|count| count + 1);
                process.runtime().spawn(async move {
                    let accepted = store.handle(request, vec![payload.into()]).await.is_ok();
                    tally.update(|tally| tally.with(accepted));
                    this.count.update(|count| count - 1);
                    this.answered.notify();
                });
                if matches!(action, REQUEST | APPEND) {
                    settle(&pending);
                }
            }
            POWER_CUT => {
                sim.block_on(sim.runtime().sleep(Duration::from_micros(20) * take::<1>(&mut rest)[0].into()));
                assert!(may_damage || store.usage().state == DeviceState::Online, "{:?}", store.usage().state);
                process.crash();
                (process, pending) = (start(), Rc::default());
                match sim.block_on(DeviceStore::open(process.runtime(), process.open(&disk))) {
                    Ok(opened) => store = opened,
                    Err(_) if may_damage => return tally.get().with(false),
                    Err(error) => panic!("a sound device does not open: {error}"),
                }
            }
            SCRUB => assert!(sim.block_on(store.scrub_metadata()).is_ok() || may_damage),
            DAMAGE if may_damage => damage(&disk, rest),
            _ => {}
        }
    }
    for volume in store.usage().volumes {
        assert!(sim.block_on(store.purge(volume)).is_ok() || may_damage);
    }
    assert!(may_damage || store.usage().used_bytes == blank_bytes, "space has leaked: {:?}", store.usage());
    tally.get()
}

fn fit(request: &mut Request, mut rest: &[u8], store: &DeviceStore) -> Vec<u8> {
    match request {
        Request::AppendShard { id, strip_crcs, .. } => {
            let strip = vec![0; store.shard(*id).map_or(4096, |shard| shard.layout.strip.bytes() as usize)];
            strip_crcs.truncate(MAX_APPEND_BYTES / strip.len());
            strip_crcs.fill(crc32fast::hash(&strip));
            strip.repeat(strip_crcs.len())
        }
        _ => batch(u64::from_le_bytes(take(&mut rest)), usize::from(u16::from_le_bytes(take(&mut rest))) * 4),
    }
}

fn batch(first: u64, record_bytes: usize) -> Vec<u8> {
    let records = vec![Record::Checkpoint(Bytes::from(vec![0; record_bytes])).encode()];
    Batch { first: Sequence(first), records }.encode().concat()
}

/// Every copy of the sector changes alike, or the sound one would simply be preferred.
fn damage(disk: &SimDisk, mut rest: &[u8]) {
    let sectors = disk.occupied_sectors();
    // Most of the table's pages are empty, with a checksum alone.
    let holds_something = |offset: &&u64| disk.peek(**offset, 128).iter().any(|byte| *byte != 0);
    let candidates: Vec<_> = sectors.iter().filter(holds_something).copied().collect();
    let ([which], at) = (take(&mut rest), usize::from(u16::from_le_bytes(take(&mut rest))) % PAGE_BYTES);
    let Some(chosen) = usize::from(which).checked_rem(candidates.len()) else { return };
    let old = disk.peek(candidates[chosen], PAGE_BYTES);
    let mut new = old.clone();
    patch(&mut new, at, rest);
    if old.starts_with(b"VJF1") {
        let (batch, records) = (FRAME_HEADER_BYTES, FRAME_HEADER_BYTES + Batch::HEADER_BYTES);
        let end = (batch + u32::from_le_bytes(take(&mut &old[16..])) as usize).clamp(records, PAGE_BYTES);
        carry_checksum(&old, &mut new, records - 4, |frame| {
            [&frame[batch..records - 4], &frame[records..end]].concat()
        });
        carry_checksum(&old, &mut new, 4, |frame| frame[8..records].to_vec());
    } else {
        reseal_page(&old, &mut new);
    }
    candidates.into_iter().filter(|at| disk.peek(*at, PAGE_BYTES) == old).for_each(|at| disk.poke(at, &new));
}

const VOLUME: VolumeId = VolumeId::from_bytes([1; 16]);
const JOURNAL: JournalId = JournalId { volume: VOLUME, epoch: Epoch(1) };
const SHARD: ShardId = ShardId { volume: VOLUME, number: SegmentNumber { epoch: Epoch(1), sequence: 1 } };
const SEAT: Seat = Seat { group: GroupId(1), slot: 0, generation: Generation(1) };

pub(crate) fn shard_entry() -> ShardEntry {
    let layout = Layout { scheme: Scheme::new(2, 1).unwrap(), strip: StripSize::default() };
    let (Seat { group, slot, generation }, content) = (SEAT, Content::Blocks);
    ShardEntry {
        group,
        sequence: 1,
        generation,
        layout,
        slot,
        content,
        sealed: false,
        standing: Standing::Sound,
        rows: 40,
    }
}

/// Requests with their payloads. From the fourth on they work after a restart too.
pub(crate) fn life_of_a_journal() -> Vec<(Request, Vec<u8>)> {
    let id = JOURNAL;
    vec![
        (Request::CreateJournal { id, recovered: Epoch(0), members: 3, write_quorum: 2 }, Vec::new()),
        (Request::AppendJournal { id }, batch(1, 8)),
        (Request::AppendJournal { id }, batch(2, 8)),
        (Request::RenewLease { id }, Vec::new()),
        (Request::AppendJournal { id }, batch(3, 8)),
        (Request::TrimJournal { id, below: Sequence(2) }, Vec::new()),
        (Request::ResignJournal { id }, Vec::new()),
        (Request::FenceJournal { id, by: Epoch(2) }, Vec::new()),
        (Request::ReadJournal { id, cursor: None }, Vec::new()),
        (Request::ReleaseJournals { id }, Vec::new()),
    ]
}

/// From the fourth on they work after a restart too.
fn life_of_a_shard() -> Vec<Request> {
    let (id, seat, volume) = (SHARD, SEAT, VOLUME);
    vec![
        Request::CreateShard { volume, epoch: Epoch(1), shard: shard_entry(), priority: Priority::Client },
        Request::AppendShard { id, first_row: 0, strip_crcs: vec![0; 2] },
        Request::SealShard { id, rows: 2 },
        Request::ReadShard { id, seat, offset: 4096, len: 8192 },
        Request::ReadStrips { id, seat, first_row: 0, rows: 2 },
        Request::ListShards { volume, from: SegmentNumber::default() },
        Request::FenceGroup { seat: Seat { generation: Generation(2), ..seat } },
        Request::ListSeat { seat: Seat { generation: Generation(2), ..seat }, from: ShardId::FIRST },
        Request::SuspectShard { id },
        Request::VouchForShard { id, seat, strip_crcs: vec![0; 2] },
        Request::Probe,
        Request::DeleteShards { volume, numbers: vec![id.number] },
    ]
}

/// Both lives, with `midway` after their third steps.
fn seed(midway: &[(u8, Vec<u8>)]) -> Vec<u8> {
    let encode = |request: &Request| postcard::to_stdvec(request).unwrap();
    let mut journal: Vec<_> = life_of_a_journal()
        .iter()
        .map(|(request, payload)| (REQUEST, [&encode(request)[..], payload].concat()))
        .collect();
    let mut shard: Vec<_> = life_of_a_shard().iter().map(|request| (REQUEST, encode(request))).collect();
    shard[1].0 = APPEND;
    let later = [shard.split_off(3), journal.split_off(3)];
    script([journal, shard, midway.to_vec()].into_iter().chain(later).flatten())
}

pub(crate) fn sound_seeds() -> Vec<Vec<u8>> {
    let append = postcard::to_stdvec(&Request::AppendJournal { id: JOURNAL }).unwrap();
    let large = (APPEND, [&append[..], &3u64.to_le_bytes(), &[0, 250]].concat());
    vec![seed(&[]), seed(&[(POWER_CUT, vec![0]), (SCRUB, Vec::new())]), seed(&[large.clone(), large.clone(), large])]
}

/// Each sets a byte that no decoder reads, so they are accepted only if the checksums are put right.
pub(crate) fn damaged_seeds() -> Vec<Vec<u8>> {
    let harmless = |which| (DAMAGE, vec![which, 0xf8, 0x0f, 1]);
    (0..8).map(|which| seed(&[harmless(which), (POWER_CUT, vec![0])])).collect()
}
