use std::{cell::Cell, rc::Rc, time::Duration};

use fastrand::Rng;
use varve_control_plane::decide::health::Assessor;
use varve_io::Issuer;
use varve_types::VolumeStats;

use super::{BLOCKS, MINUTE, SECOND, fill, holds, scenario};
use crate::{
    Command, Damage, Event, Inventory, Load, Outage, Pace, Place, Shape, Snapshot, Volume, World, history::BLOCK,
};

const BUSY: Pace = Pace { rest: Duration::from_millis(100), blocks: 24 };

async fn outcome(world: &World, snapshot: &Snapshot) -> bool {
    world.eventually("a snapshot is not taken", MINUTE, || world.is_ready(snapshot).ok_or_else(String::new)).await
}

async fn snapshot(world: &World, volume: &Rc<Volume>) -> Rc<Snapshot> {
    let snapshot = world.take_snapshot(volume).unwrap();
    assert!(outcome(world, &snapshot).await);
    snapshot
}

async fn stats(world: &World, volume: &Volume) -> VolumeStats {
    world.wait_for_rest().await;
    world.plane.inspect(|cluster| cluster.head_report(&cluster.volumes[&volume.id]).unwrap().stats).unwrap()
}

fn used_units(world: &World) -> usize {
    world
        .inventories()
        .unwrap()
        .iter()
        .map(|inventory| inventory.shards().map(|it| it.0.units.len()).sum::<usize>())
        .sum()
}

#[test]
fn deleting_snapshots_in_any_order_keeps_the_others_and_gives_the_space_back() {
    for seed in 0..4 {
        scenario(seed, Shape::plain("2+1", 4), async |world, volume| {
            let (mut rng, mut snapshots, bare) = (Rng::with_seed(seed), Vec::new(), stats(world, volume).await);
            for round in 0..5 {
                snapshots.push(snapshot(world, volume).await);
                if round == 3 {
                    assert!(world.revert(&snapshots[1]));
                }
                // Scattered, so that no segment dies as a whole.
                for start in (0..BLOCKS).step_by(8).filter(|_| rng.bool()) {
                    world.demand(volume, Command::Write(start..start + 6)).await;
                }
            }
            let mut live = stats(world, volume).await.live_bytes;
            assert!(live > 2 * bare.live_bytes, "the snapshots hold only {live} bytes");
            rng.shuffle(&mut snapshots);
            for doomed in snapshots {
                assert!(world.delete_snapshot(&doomed));
                let now = stats(world, volume).await.live_bytes;
                assert!(now <= std::mem::replace(&mut live, now));
                world.read_snapshots().await;
            }
            let last = stats(world, volume).await;
            assert_eq!(last.live_bytes, bare.live_bytes);
            assert!(last.allocated_bytes <= bare.allocated_bytes * 3 / 2, "{last:?} against {bare:?}");
        });
    }
}

#[test]
fn clones_outlive_their_sources_which_end_with_the_last_of_them() {
    scenario(5, Shape::plain("2+1", 4), async |world, volume| {
        let first = snapshot(world, volume).await;
        let child = world.clone_snapshot(&first).unwrap();
        world.demand(&child, Command::Discard(100..200)).await;
        world.demand(&child, Command::Write(0..150)).await;
        let kept = snapshot(world, &child).await;
        let grandchild = world.clone_volume(&child).unwrap();
        world.demand(&grandchild, Command::Write(140..300)).await;
        assert!(!world.flatten(&child), "its clone reads what it borrows");
        assert!(world.delete_snapshot(&first) && world.delete(volume));
        world.heal().await;
        world.read_everything().await;

        let exists = |volume: &Volume| world.plane.inspect(|cluster| cluster.volumes.contains_key(&volume.id)).unwrap();
        for clone in [&grandchild, &child] {
            assert!(exists(volume));
            let _load = Load::start([world.host(clone)], BUSY);
            assert!(world.flatten(clone));
            world.tally.next(Event::Flattened).await;
        }
        world.wait_for_rest().await;
        assert!(!exists(volume));
        assert!(world.delete(&child));
        world.wait_for_rest().await;
        let before = used_units(world);
        world.read_snapshots().await;
        assert!(world.delete_snapshot(&kept));
        world.wait_for_rest().await;
        assert!(!exists(&child) && used_units(world) < before);
    });
}

#[test]
fn two_hundred_snapshots_each_keep_their_blocks() {
    let mut shape = Shape::plain("1+1", 8);
    shape.drives_per_node = 2;
    scenario(6, shape, async |world, volume| {
        let mut snapshots = Vec::new();
        for round in 0..200 {
            let start = round * 37 % (BLOCKS - 4);
            world
                .demand(volume, if round % 9 == 0 { Command::Discard } else { Command::Write }(start..start + 4))
                .await;
            snapshots.push(snapshot(world, volume).await);
        }
        world.read_everything().await;
        for (_, doomed) in snapshots.iter().enumerate().filter(|(round, _)| round % 40 != 7) {
            assert!(world.delete_snapshot(doomed));
        }
        assert!(stats(world, volume).await.live_bytes < (3 * BLOCKS * BLOCK) as u64);
        world.read_snapshots().await;
    });
}

/// How many blocks from the first on are zeros, all others being data.
async fn discarded(world: &World, snapshot: &Snapshot) -> usize {
    let clone = world.clone_snapshot(snapshot).unwrap();
    world.read_all_of(&clone).await;
    let boot = world.head(&clone).unwrap().boot().unwrap();
    let (device, count) = (boot.device(&clone.nqn).unwrap(), Rc::new(Cell::new(None)));
    let result = count.clone();
    boot.runtime.spawn(async move {
        let bytes = device.read(0, (256 * BLOCK).try_into().unwrap(), &Issuer::default()).await.unwrap().concat();
        let zeros: Vec<_> = bytes.chunks(BLOCK).map(|block| block == [0; BLOCK]).collect();
        assert!(zeros.is_sorted_by(|a, b| a >= b), "a later change shows without an earlier one");
        result.set(Some(zeros.iter().filter(|is_zero| **is_zero).count()));
    });
    let count = world.eventually("no answer", MINUTE, || count.get().ok_or_else(String::new)).await;
    assert!(world.delete(&clone));
    count
}

#[test]
fn a_group_never_shows_a_later_change_without_an_earlier_one() {
    let mut taken = 0;
    for seed in 0..12 {
        scenario(seed, Shape::plain("2+1", 4), async |world, first| {
            let second = world.create_volume(BLOCKS).unwrap();
            fill(world, &second).await;
            let volumes = [first.clone(), second];
            let (mut hosts, mut group) = (volumes.each_ref().map(|volume| world.host(volume)), Vec::new());
            for block in 0..256 {
                if block == 20 {
                    group = world.take_group(&volumes).unwrap();
                }
                for host in &mut hosts {
                    assert_eq!(host.complete(Command::Discard(block..block + 1), MINUTE).await, Some(Ok(())));
                }
                world.sleep(Duration::from_millis(2)).await;
                // A third of the seeds lose a head somewhere between the order and the release.
                if seed % 3 == 0 && block == 20 + 6 * usize::try_from(seed).unwrap() {
                    Outage::PowerCut(vec![world.head(&volumes[1]).unwrap()]).begin(world).end(world);
                }
            }
            let is_ready = [outcome(world, &group[0]).await, outcome(world, &group[1]).await];
            assert!(is_ready == [true; 2] || seed % 3 == 0 && is_ready == [false; 2]);
            if is_ready[0] {
                let [earlier, later] = [discarded(world, &group[0]).await, discarded(world, &group[1]).await];
                assert!((later..=later + 1).contains(&earlier), "{earlier} and {later} changes");
                taken += usize::from((21..256).contains(&later));
            }
        });
    }
    assert!(taken >= 8, "only {taken} groups were cut in the midst of the changes");
}

#[test]
fn a_busy_volume_and_its_snapshot_go_from_2_1_to_4_2_through_a_failover() {
    let mut shape = Shape::plain("2+1", 7);
    shape.drive_delay = Duration::from_millis(3);
    scenario(7, shape, async |world, volume| {
        snapshot(world, volume).await;
        let load = Load::start([world.host(volume)], BUSY);
        world.sleep(SECOND).await;
        let tolerance = || world.plane.inspect(|it| Assessor::new(it).tolerance(&it.volumes[&volume.id])).unwrap();
        assert!(world.recode(volume, "4+2".parse().unwrap()));
        world.tally.next(Event::EpochActivated).await;
        assert_eq!(tolerance(), 1);
        Outage::PowerCut(vec![world.head(volume).unwrap()]).begin(world).end(world);
        world.eventually("no recoding", 2 * MINUTE, || holds(world.tally.count(Event::Recoded) == 1)).await;
        drop(load);
        world.wait_for_rest().await;
        assert_eq!(tolerance(), 2);
        for inventory in world.inventories().unwrap() {
            assert!(inventory.shards().all(|(_, shard)| shard.layout.scheme.width() == 6));
        }
        (0..2).for_each(|index| Damage::Ruin.inflict(&world.machine(index).drives()[0], &mut Rng::with_seed(0)));
        world.read_everything().await;
        world.read_snapshots().await;
    });
}

#[test]
fn shards_that_disagree_under_a_clone_are_settled_in_place() {
    for seed in 0..24 {
        let scheme = ["1+1", "2+1", "4+2"][usize::try_from(seed % 3).unwrap()];
        scenario(seed, Shape::plain(scheme, 7), async |world, volume| {
            let clone = world.clone_volume(volume).unwrap();
            world.read_all_of(&clone).await;
            world.wait_for_rest().await;
            let outage = Outage::PowerCut(world.machines()).begin(world);
            let (mut rng, drives) = (Rng::with_seed(seed), world.machines().into_iter().flat_map(|it| it.drives()));
            let drives: Vec<_> = drives.collect();
            drives.iter().for_each(|drive| Inventory::of(drive).unwrap().forget_checksums());
            for _ in 0..4 {
                Damage::Rot(Place::Shards).inflict(&drives[0], &mut rng);
            }
            outage.end(world);
            world.wait_for_nodes().await;
            world.heal().await;
            // With every shard right again, the scheme is good for the loss of another device.
            Damage::Ruin.inflict(&drives[1], &mut rng);
            world.read_everything().await;
        });
    }
}
