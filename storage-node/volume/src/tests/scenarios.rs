//! One promise or mechanism at a time.

use std::{rc::Rc, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::try_join_all;
use varve_io::{BlockDevice, BlockError, Issuer};
use varve_journal::Stop;
use varve_types::{DeviceState, Epoch};

use super::cluster::{BLOCK, Cluster, EAGER, MIB, ip, layout};
use crate::{Tuning, Volume};

pub(super) fn small(seed: u64, scheme: &str) -> Cluster {
    Cluster::new(seed, layout(scheme), 64 * MIB, 64 * MIB, EAGER)
}

pub(super) fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len.try_into().unwrap()];
    Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn stamp(value: u64) -> Vec<u8> {
    value.to_le_bytes().repeat(512)
}

/// Writes each block's stamp, 32 at a time.
fn write_stamps(cluster: &Cluster, volume: &Volume, stamps: &[(u64, u64)]) {
    let issuer = Issuer::default();
    for stamps in stamps.chunks(32) {
        let writes = stamps.iter().map(|(block, value)| volume.write(block * BLOCK, stamp(*value).into(), &issuer));
        cluster.sim.block_on(try_join_all(writes)).unwrap();
    }
}

/// `None` if the command still waits after a minute.
pub(super) fn patiently<T>(cluster: &Cluster, command: impl Future<Output = T>) -> Option<T> {
    cluster.sim.block_on(cluster.sim.runtime().timeout(Duration::from_secs(60), command))
}

/// Flips a bit in every copy of `block` that the node's disk holds, and says how many there were.
pub(super) fn rot(cluster: &Cluster, node: usize, block: &[u8]) -> usize {
    let disk = &cluster.disks[node];
    let found: Vec<_> = (0..64 * MIB).step_by(4096).filter(|at| disk.peek(*at, 4096) == block).collect();
    found.iter().for_each(|at| disk.poke(at + 100, &[block[100] ^ 1]));
    found.len()
}

#[test]
fn a_deposed_head_neither_acknowledges_nor_reads() {
    for seed in 0..8 {
        let cluster = small(seed, "2+1");
        let old = cluster.open(0);
        cluster.write(&old, 0, &stamp(1)).unwrap();
        (1..4).for_each(|node| cluster.sim.cut(ip(0), ip(node)));
        let new = cluster.try_open(1, Some(0)).unwrap();
        cluster.write(&new, 0, &stamp(2)).unwrap();

        let issuer = Issuer::default();
        assert_eq!(patiently(&cluster, old.read(0, 4096, &issuer)), None);
        assert_eq!(patiently(&cluster, old.write(BLOCK, stamp(3).into(), &issuer)), None);
        (1..4).for_each(|node| cluster.sim.heal(ip(0), ip(node)));
        assert!(patiently(&cluster, old.stopped()).is_some());
        assert_eq!(cluster.read(&old, 0, BLOCK), Err(BlockError::NotServing));
        assert_eq!(cluster.read(&new, 0, 2 * BLOCK).unwrap(), [stamp(2), stamp(0)].concat());
    }
}

#[test]
fn a_successor_serves_only_after_the_old_lease_has_ended() {
    let cluster = small(1, "2+1");
    let old = cluster.open(0);
    cluster.write(&old, 0, &stamp(1)).unwrap();
    let opening = cluster.begin_open(1, None);
    cluster.run_until("the successor serves", || opening.borrow().is_some());
    let new = opening.take().unwrap().unwrap();
    cluster.write(&new, 0, &stamp(2)).unwrap();
    assert_eq!(cluster.read(&old, 0, BLOCK), Err(BlockError::NotServing));
}

#[test]
fn a_fence_stops_the_old_head_before_its_successor_is_active() {
    let cluster = small(1, "2+1");
    let old = cluster.open(0);
    let opening = cluster.begin_open(1, None);
    cluster.run_for(Duration::from_millis(500));
    assert!(opening.borrow().is_none());
    assert_eq!(cluster.write(&old, 0, &stamp(1)), Err(BlockError::NotServing));
    assert_eq!(cluster.sim.block_on(old.stopped()), Stop::Fenced(Epoch(2)));
}

#[test]
fn a_stalled_write_of_a_dead_controller_never_lands_on_a_later_one() {
    let cluster = small(1, "2+1");
    let volume = cluster.open(0);
    cluster.write(&volume, MIB, &stamp(1)).unwrap();
    // A whole row goes to the segment first, and stalls there. The single block after it only needs the journal.
    [2, 3].into_iter().for_each(|node| cluster.sim.cut(ip(0), ip(node)));
    let (dead, stalled): (_, Bytes) = (Issuer::default(), noise(1, 8 * BLOCK).into());
    let mut first = volume.write(0, stalled, &dead);
    assert_eq!(cluster.sim.block_on(cluster.sim.runtime().timeout(Duration::from_millis(100), &mut first)), None);
    dead.revoke();
    cluster.write(&volume, 0, &stamp(2)).unwrap();
    assert_eq!(cluster.sim.block_on(first), Err(BlockError::Revoked));
    [2, 3].into_iter().for_each(|node| cluster.sim.heal(ip(0), ip(node)));
    cluster.settle(&volume);
    assert_eq!(cluster.read(&volume, 0, 2 * BLOCK).unwrap(), [stamp(2), stamp(0)].concat());
}

#[test]
fn with_more_than_m_nodes_down_io_waits_and_then_resumes() {
    let mut cluster = small(1, "2+1");
    let (volume, data) = (cluster.open(0), noise(1, MIB));
    cluster.write(&volume, 0, &data).unwrap();
    cluster.settle(&volume);
    (1..3).for_each(|node| cluster.crash(node));
    let issuer = Issuer::default();
    let (mut read, mut write) = (volume.read(0, 1 << 20, &issuer), volume.write(MIB, stamp(1).into(), &issuer));
    assert_eq!((patiently(&cluster, &mut read), patiently(&cluster, &mut write)), (None, None));
    assert!(cluster.try_open(3, None).err().unwrap().contains("only 1 of the 2 needed copies"));

    // The attempt has fenced the head's own member, so the head gives way as soon as it hears of that.
    cluster.start_all();
    let volume = cluster.open(0);
    assert_eq!(cluster.read(&volume, 0, MIB).unwrap(), data);

    (1..3).for_each(|node| cluster.crash(node));
    let mut write = volume.write(MIB, stamp(1).into(), &issuer);
    assert_eq!(patiently(&cluster, &mut write), None);
    cluster.start_all();
    assert_eq!(patiently(&cluster, write), Some(Ok(())));
}

#[test]
fn rot_in_up_to_m_shards_is_decoded_around_and_more_is_an_error() {
    // With one data strip, each parity strip is a copy of it, so all three can be found.
    let cluster = small(1, "1+2");
    let (volume, data) = (cluster.open(0), noise(1, 16 * BLOCK));
    cluster.write(&volume, 0, &data).unwrap();
    cluster.settle(&volume);
    let mut damaged = 0;
    for node in 0..5 {
        damaged += rot(&cluster, node, &data[..4096]);
        let expected = if damaged <= 2 { Ok(data.clone()) } else { Err(BlockError::Unrecoverable) };
        assert!(cluster.read(&volume, 0, 16 * BLOCK) == expected, "with {damaged} shards damaged");
    }
    assert_eq!(damaged, 3);
    assert_eq!(cluster.read(&volume, BLOCK, 15 * BLOCK).unwrap(), data[4096..]);
}

#[test]
fn two_rotten_shards_of_a_row_are_told_from_the_good_ones() {
    let cluster = small(1, "4+2");
    let (volume, data) = (cluster.open(0), noise(1, 16 * BLOCK));
    cluster.write(&volume, 0, &data).unwrap();
    cluster.settle(&volume);
    let damaged: usize =
        (0..8).map(|node| rot(&cluster, node, &data[..4096]) + rot(&cluster, node, &data[16384..20480])).sum();
    assert_eq!(damaged, 2);
    assert!(cluster.read(&volume, 0, 16 * BLOCK).unwrap() == data);
}

#[test]
fn a_failing_disk_costs_no_write() {
    let cluster = small(1, "2+1");
    let (volume, data) = (cluster.open(0), noise(1, 8 * MIB));
    cluster.write(&volume, 0, &data[..5 << 19]).unwrap();
    cluster.disks[1].set_failing(true);
    cluster.write(&volume, 5 << 19, &data[5 << 19..]).unwrap();
    cluster.write(&volume, 0, &data[..4096]).unwrap();
    assert_ne!(cluster.node(1).store.usage().state, DeviceState::Online);
    assert!(cluster.read(&volume, 0, 8 * MIB).unwrap() == data);
}

#[test]
fn a_full_cluster_refuses_writes_but_reads_fails_over_and_recovers_by_discard() {
    let mut cluster = Cluster::new(1, layout("2+1"), 64 * MIB, 1024 * MIB, EAGER);
    let volume = cluster.open(0);
    let filled = (0..1024).find(|mib| match cluster.write(&volume, mib * MIB, &noise(*mib, MIB)) {
        Ok(()) => false,
        Err(error) => error == BlockError::CapacityExceeded || panic!("{error}"),
    });
    let filled = filled.unwrap();
    assert!(filled * 3 / 2 > 4 * 64 * 7 / 10, "only {filled} MiB fit");

    cluster.crash(0);
    cluster.start(0);
    let volume = cluster.open(1);
    (0..filled).for_each(|mib| assert!(cluster.read(&volume, mib * MIB, MIB).unwrap() == noise(mib, MIB)));
    cluster.zero(&volume, 0, 20 * MIB).unwrap();
    cluster.write(&volume, 512 * MIB, &noise(1, 10 * MIB)).unwrap();
}

#[test]
fn discards_and_overwrites_give_their_space_back() {
    let cluster = Cluster::new(1, layout("2+1"), 256 * MIB, 64 * MIB, Tuning::default());
    let (empty, volume) = (cluster.used_bytes(), cluster.open(0));
    let mut random = Rng::with_seed(1);
    cluster.write(&volume, 0, &noise(1, 64 * MIB)).unwrap();
    write_stamps(&cluster, &volume, &(0..40_000).map(|n| (random.u64(..16384), n)).collect::<Vec<_>>());
    cluster.settle(&volume);
    let allocated = volume.stats().allocated_bytes;
    assert!(allocated * 3 / 4 <= 64 * MIB, "{allocated} bytes hold 64 MiB");

    // Every other 64 KiB: no segment dies whole, so only the cleaner can free anything.
    (0..512).for_each(|n| cluster.zero(&volume, n << 17, 1 << 16).unwrap());
    cluster.settle(&volume);
    let allocated = volume.stats().allocated_bytes;
    assert!(allocated * 3 / 4 <= 32 * MIB, "{allocated} bytes hold 32 MiB");

    cluster.zero(&volume, 0, 64 * MIB).unwrap();
    cluster.settle(&volume);
    cluster.sim.block_on(volume.close(&cluster.control_plane)).unwrap();
    // The journal is gone too. One unit on each of three devices has the copy of the root.
    assert_eq!(cluster.used_bytes(), empty + 3 * (256 << 10));
}

/// Opens a volume after a crash, and returns it with how long that took in the simulator's time.
fn scatter_and_reopen(size_bytes: u64, writes: u64) -> (Cluster, Rc<Volume>, Vec<(u64, u64)>) {
    let tuning = Tuning { flush_blocks: 2048, ..Tuning::default() };
    let mut cluster = Cluster::new(1, layout("2+1"), 2048 * MIB, size_bytes, tuning);
    let (volume, stride) = (cluster.open(0), size_bytes / BLOCK / writes);
    let mut stamps: Vec<_> = (1..=writes).map(|n| (n * stride - 1, n)).collect();
    Rng::with_seed(1).shuffle(&mut stamps);
    write_stamps(&cluster, &volume, &stamps);
    cluster.crash(0);
    cluster.start(0);
    let volume = cluster.open(0);
    (cluster, volume, stamps)
}

#[test]
fn a_huge_volume_is_thin_and_opens_as_fast_as_a_small_one() {
    let (_cluster, small, _) = scatter_and_reopen(64 * MIB, 4096);
    for size_bytes in [10 << 40, 256 << 40] {
        let (cluster, huge, stamps) = scatter_and_reopen(size_bytes, 65536);
        let (small, huge_time) = (small.stats().open_micros, huge.stats().open_micros);
        assert!(huge_time < 2 * small, "{huge_time} µs against {small} µs");
        for (block, value) in stamps.iter().step_by(16).chain([&(size_bytes / BLOCK - 1, 65536)]) {
            assert_eq!(
                cluster.read(&huge, (block - 1) * BLOCK, 2 * BLOCK).unwrap(),
                [stamp(0), stamp(*value)].concat()
            );
        }
        cluster.settle(&huge);
        assert!(huge.stats().allocated_bytes < 65536 * BLOCK * 5 / 4);
        assert_eq!(cluster.read(&huge, size_bytes, BLOCK), Err(BlockError::OutOfRange));
        cluster.zero(&huge, 0, size_bytes).unwrap();
        cluster.settle(&huge);
        assert_eq!(huge.stats().allocated_bytes, 0);
    }
}

#[test]
fn a_map_far_larger_than_its_cache_still_reads_right() {
    let mut cluster = Cluster::new(1, layout("1+1"), 1024 * MIB, 1 << 40, Tuning::default());
    cluster.memory_bytes = MIB;
    cluster.crash(0);
    cluster.start(0);
    let (volume, mut random) = (cluster.open(0), Rng::with_seed(1));
    let mut stamps: Vec<_> = (0..80_000).map(|n| ((n << 11) + random.u64(..1 << 11), n + 1)).collect();
    random.shuffle(&mut stamps);
    write_stamps(&cluster, &volume, &stamps);
    assert!(volume.head.map.borrow().memtable_entries() < 2500, "the memtable ignores its budget");
    cluster.settle(&volume);
    assert!(volume.head.map.borrow().runs().last().unwrap().height >= 2);
    for _ in 0..3000 {
        let (block, value) = stamps[random.usize(..stamps.len())];
        assert_eq!(cluster.read(&volume, block * BLOCK, BLOCK).unwrap(), stamp(value));
    }
}

/// In the simulator's time, so it does not depend on the machine.
fn timed<T>(cluster: &Cluster, work: impl FnOnce() -> T) -> (Duration, T) {
    let started = cluster.sim.runtime().now();
    let value = work();
    (cluster.sim.runtime().now() - started, value)
}

#[test]
fn a_frozen_node_or_a_hung_disk_pauses_no_command_for_a_quarter_of_a_second() {
    for (seed, victim, is_disk) in [(1, 1, false), (2, 2, false), (3, 3, false), (4, 0, true), (5, 1, true)] {
        let cluster = small(seed, "2+1");
        let (volume, data) = (cluster.open(0), noise(seed, 4 * MIB));
        cluster.write(&volume, 0, &data).unwrap();
        if is_disk {
            cluster.disks[victim].set_hung(true)
        } else {
            cluster.node(victim).process.pause()
        }
        for (nth, len) in (0..60).zip([BLOCK, 32 * BLOCK].into_iter().cycle()) {
            let (at, part) = (nth * 16 * BLOCK, noise(nth, len));
            let (write, ()) = timed(&cluster, || cluster.write(&volume, 8 * MIB + at, &part).unwrap());
            let (read, found) = timed(&cluster, || cluster.read(&volume, at, len).unwrap());
            assert!(found == data[at.try_into().unwrap()..][..found.len()]);
            assert!(write.max(read) < Duration::from_millis(250), "seed {seed}: {write:?} and {read:?}");
            cluster.run_for(Duration::from_millis(200));
        }
    }
}

#[test]
fn the_successor_of_a_head_that_resigned_does_not_wait_for_its_lease() {
    let cluster = small(1, "2+1");
    let old = cluster.open(0);
    cluster.write(&old, 0, &stamp(1)).unwrap();
    cluster.sim.block_on(old.resign());
    assert_eq!(cluster.read(&old, 0, BLOCK), Err(BlockError::NotServing));
    let (pause, new) = timed(&cluster, || cluster.open(1));
    assert!(pause < varve_journal::LEASE / 4, "{pause:?}");
    assert_eq!(cluster.read(&new, 0, BLOCK).unwrap(), stamp(1));
}

#[test]
fn blocks_that_shrink_to_nothing_do_not_keep_the_cleaner_from_the_rest() {
    for scheme in ["2+1", "8+2"] {
        let cluster = Cluster::new(1, layout(scheme), 128 * MIB, 512 * MIB, Tuning::default());
        let volume = cluster.open(0);
        volume.compress(true);
        (64..320).for_each(|at| cluster.write(&volume, at * MIB, &vec![0; 1 << 20]).unwrap());
        cluster.settle(&volume);
        let shrunk = volume.stats().allocated_bytes;
        (0..64).for_each(|at| cluster.write(&volume, at * MIB, &noise(at, MIB)).unwrap());
        (0..64).for_each(|at| cluster.zero(&volume, at * MIB, MIB / 2).unwrap());
        cluster.settle(&volume);
        let rest = volume.stats().allocated_bytes - shrunk;
        assert!(rest < 48 * MIB, "{scheme}: 32 MiB take {rest} bytes beside {shrunk}");
    }
}

#[test]
fn a_few_large_blocks_among_many_small_ones_give_their_space_back() {
    let cluster = Cluster::new(1, layout("2+1"), 128 * MIB, 512 * MIB, Tuning::default());
    let volume = cluster.open(0);
    volume.compress(true);
    (0..7).for_each(|at| cluster.write(&volume, at * MIB, &noise(at, MIB)).unwrap());
    (7..400).for_each(|at| cluster.write(&volume, at * MIB, &vec![0; 1 << 20]).unwrap());
    cluster.settle(&volume);
    let before = volume.stats().allocated_bytes;
    (0..7).for_each(|at| cluster.zero(&volume, at * MIB, MIB).unwrap());
    cluster.settle(&volume);
    let after = volume.stats().allocated_bytes;
    assert!(after + 4 * MIB <= before, "{before} bytes became {after}");
}
