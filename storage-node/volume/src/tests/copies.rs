//! The head's copies of other nodes' shards.

use std::{rc::Rc, time::Duration};

use varve_io::{BlockDevice, Issuer};
use varve_types::{Action, Order, OrderNumber, Plan, SnapshotId};

use super::{
    cluster::{BLOCK, Cluster, MIB, device},
    scenarios::{noise, patiently, rot, small},
};
use crate::{Span, Volume};

const LEN: u64 = 4 * MIB;

fn read_by_block(cluster: &Cluster, volume: &Volume, expected: &[u8]) {
    for (expected, offset) in expected.chunks(4096).zip((0..).step_by(4096)) {
        let read = patiently(cluster, volume.read(offset, 4096, &Issuer::default())).expect("the read waits");
        assert!(read.unwrap().concat() == expected, "at {offset}");
    }
}

/// Node 0 is the head.
fn cold(has_affinity: bool) -> (Cluster, Rc<Volume>, Vec<u8>) {
    let mut cluster = small(1, "2+1");
    cluster.change_map(|map| map.node_affinity = has_affinity);
    let (volume, data) = (cluster.open(0), noise(1, LEN));
    cluster.write(&volume, 0, &data).unwrap();
    cluster.settle(&volume);
    (cluster, volume, data)
}

/// The head has read everything often enough.
fn warm(has_affinity: bool) -> (Cluster, Rc<Volume>, Vec<u8>) {
    let (cluster, volume, data) = cold(has_affinity);
    let used = cluster.used_bytes();
    (0..2).for_each(|_| read_by_block(&cluster, &volume, &data));
    assert_eq!(cluster.used_bytes(), used);
    (cluster, volume, data)
}

fn copied(volume: &Volume) -> u64 {
    volume.stats().local_copy_bytes
}

#[test]
fn what_is_read_often_needs_no_other_disk_and_gives_way_to_newer_data() {
    assert_eq!(copied(&warm(false).1), 0);
    let (cluster, volume, data) = warm(true);
    assert!((LEN / 2..LEN).contains(&copied(&volume)), "{}", copied(&volume));
    cluster.disks[1..].iter().for_each(|disk| disk.set_hung(true));
    read_by_block(&cluster, &volume, &data);
    cluster.disks[1..].iter().for_each(|disk| disk.set_hung(false));

    let newer = noise(2, LEN);
    cluster.write(&volume, 0, &newer).unwrap();
    cluster.settle(&volume);
    assert!(copied(&volume) < LEN / 8, "copies outlive their segments: {}", copied(&volume));
    read_by_block(&cluster, &volume, &newer);
}

#[test]
fn a_copy_that_rots_or_hangs_is_passed_over() {
    let (cluster, volume, data) = warm(true);
    // Node 0 now has every block, in a shard or in a copy.
    for block in [&data[..4096], &data[(1 << 20) + (16 << 10)..][..4096], &data[(2 << 20) + (48 << 10)..][..4096]] {
        assert!(rot(&cluster, 0, block) > 0);
    }
    read_by_block(&cluster, &volume, &data);
    read_by_block(&cluster, &volume, &data);
    assert!(copied(&volume) >= LEN / 2);
    cluster.disks[0].set_hung(true);
    read_by_block(&cluster, &volume, &data);
}

#[test]
fn copies_go_when_they_are_not_read_or_affinity_ends() {
    let (mut cluster, volume, data) = warm(true);
    cluster.run_for(Duration::from_mins(59));
    assert!(copied(&volume) >= LEN / 2);
    cluster.run_for(Duration::from_mins(3));
    assert_eq!(copied(&volume), 0);

    read_by_block(&cluster, &volume, &data);
    assert!(copied(&volume) > BLOCK);
    cluster.change_map(|map| map.node_affinity = false);
    cluster.run_for(Duration::from_secs(61));
    assert_eq!(copied(&volume), 0);
}

#[test]
fn a_device_that_takes_no_segments_gets_no_copies() {
    let (mut cluster, volume, data) = cold(true);
    cluster.change_map(|map| {
        let groups = std::sync::Arc::make_mut(&mut map.groups).values_mut();
        groups.for_each(|group| group.retired = group.slots.iter().any(|slot| slot.device == device(0)));
    });
    read_by_block(&cluster, &volume, &data);
    assert_eq!(copied(&volume), 0);
}

#[test]
fn a_damaged_shard_is_not_copied_again_and_again() {
    let (cluster, volume, data) = cold(true);
    // The last block of some strips in the second half, which no host reads.
    let row = 32 << 10;
    for last in data.chunks(row / 2).skip(data.len() / row).map(|strip| &strip[12 << 10..]).step_by(37) {
        (1..4).for_each(|node| _ = rot(&cluster, node, last));
    }
    let written = || cluster.disks[0].written_bytes();
    let before = written();
    for offset in (0..8).flat_map(|_| (0..LEN).step_by(16 << 10)) {
        cluster.read(&volume, offset, BLOCK).unwrap();
    }
    assert!(copied(&volume) < LEN / 2 && written() - before < LEN, "{} of {}", copied(&volume), written() - before);
}

#[test]
fn a_backup_makes_no_copies() {
    let (cluster, volume, data) = cold(true);
    let (snapshot, number) = (SnapshotId::from_bytes([1; 16]), OrderNumber(1));
    volume
        .follow(&Plan { orders: vec![Order { number, action: Action::Take(snapshot), cue: None }], ..Plan::default() });
    cluster.run_until("the snapshot is taken", || volume.progress().orders_done == number);
    for block in 0..LEN / BLOCK {
        let spans = [Span { blocks: block..block + 1, has_data: true }];
        cluster.sim.block_on(volume.fetch(snapshot, block..block + 1, &spans)).unwrap();
    }
    assert_eq!(copied(&volume), 0);
    read_by_block(&cluster, &volume, &data);
    assert!(copied(&volume) > 0);
}

#[test]
fn a_copy_that_is_called_off_on_its_way_leaves_nothing() {
    for is_called_off in [false, true] {
        let (cluster, volume, _) = cold(true);
        let head = cluster.node(0);
        let room = head.store.lendable_bytes();
        // One read of each strip brings the map into memory. What that has copied is forgotten.
        let strips = || (0..LEN).step_by(16 << 10);
        strips().for_each(|offset| _ = cluster.read(&volume, offset, BLOCK).unwrap());
        cluster.run_for(Duration::from_millis(100));
        head.resources.copies.forget_volume(volume.id());
        assert_eq!(head.store.lendable_bytes(), room);

        let is_under_way = |offset| {
            cluster.read(&volume, offset, BLOCK).unwrap();
            head.store.lendable_bytes() < room && copied(&volume) == 0
        };
        assert!(strips().any(is_under_way));
        if is_called_off {
            head.resources.copies.forget_volume(volume.id());
        }
        cluster.run_for(Duration::from_millis(100));
        assert_eq!(copied(&volume) == 0, is_called_off);
        assert_eq!(head.store.lendable_bytes() == room, is_called_off);
    }
}

#[test]
fn copies_end_with_their_device() {
    let (cluster, volume, data) = warm(true);
    assert!(copied(&volume) > 0);
    // The write fails the device. That the disk then works again changes nothing.
    cluster.disks[0].set_failing(true);
    cluster.write(&volume, LEN, &noise(2, BLOCK)).unwrap();
    cluster.disks[0].set_failing(false);
    assert_eq!(copied(&volume), 0);
    read_by_block(&cluster, &volume, &data);
    assert_eq!(copied(&volume), 0);
}
