use std::rc::Rc;

use varve_io::BlockError;

use super::{BLOCKS, MINUTE, fill, scenario};
use crate::{Command, Inventory, Outage, Shape, Volume, World};

const STEP: usize = 32;

/// Writes new data until it is refused twice in a row, and says how many blocks were taken.
async fn overfill(world: &World, volume: &Rc<Volume>) -> usize {
    let (mut host, mut taken, mut refusals) = (world.host(volume), 0, 0);
    while refusals < 2 {
        match host.complete(Command::Write(taken..taken + STEP), MINUTE).await {
            Some(Ok(())) => (taken, refusals) = (taken + STEP, 0),
            Some(Err(BlockError::CapacityExceeded)) => refusals += 1,
            other => panic!("a write to a full cluster gives {other:?}"),
        }
    }
    taken
}

#[test]
fn an_idle_volume_takes_snapshots_again_once_others_have_made_room() {
    scenario(3, Shape { room_units: Some(16), ..Shape::plain("2+1", 4) }, async |world, volume| {
        let is_taken = async || {
            let snapshot = world.take_snapshot(volume).unwrap();
            world.eventually("no outcome", MINUTE, || world.is_ready(&snapshot).ok_or_else(String::new)).await
        };
        let hog = world.create_volume(8192).unwrap();
        overfill(world, &hog).await;
        world.host(volume).complete(Command::Write(0..STEP), MINUTE).await;
        assert!(!is_taken().await);
        world.sleep(MINUTE).await;
        assert!(world.delete(&hog));
        world.wait_for_rest().await;
        assert!(is_taken().await);
    });
}

#[test]
fn a_full_cluster_refuses_writes_and_goes_on_with_reads_failovers_discards_and_deletions() {
    for (seed, (scheme, domains)) in (0..).zip([("1+1", 3), ("2+1", 4), ("4+2", 6)]) {
        scenario(seed, Shape { room_units: Some(16), ..Shape::plain(scheme, domains) }, async |world, volume| {
            let hog = world.create_volume(8192).unwrap();
            let taken = overfill(world, &hog).await;
            assert!(taken > BLOCKS, "only {taken} blocks fit");
            world.read_everything().await;

            for failing_over in [volume, &hog] {
                let head = world.head(failing_over).unwrap();
                let outage = Outage::PowerCut(vec![head.clone()]).begin(world);
                world.demand(failing_over, Command::Read(0..STEP)).await;
                assert_ne!(world.head(failing_over).unwrap().index, head.index);
                outage.end(world);
                world.wait_for_health().await;
            }

            world.demand(&hog, Command::Discard(0..hog.blocks())).await;
            assert!(overfill(world, &hog).await > taken / 2, "a discard gives too little room back");
            assert!(world.delete(&hog));
            fill(world, volume).await;
        });
    }
}

#[test]
fn with_node_affinity_the_head_holds_data_of_every_segment_until_its_drive_is_much_the_fullest() {
    let mut shape = Shape { room_units: Some(120), ..Shape::plain("1+1", 6) };
    shape.settings.node_affinity = true;
    scenario(3, shape, async |world, volume| {
        let head = world.head(volume).unwrap().drives()[0].id;
        let data_shards = || {
            let inventories = world.inventories().unwrap();
            let count =
                |it: &Inventory| it.shards().filter(|(own, shard)| own.volume == volume.id && shard.slot == 0).count();
            let here = inventories.iter().filter(|it| it.drive.id == head).map(count).sum::<usize>();
            (here, inventories.iter().map(count).sum::<usize>() - here)
        };
        world.wait_for_rest().await;
        assert!(matches!(data_shards(), (4.., 0)), "{:?}", data_shards());
        // More than that one drive holds.
        world.grow(volume, 10_240);
        fill(world, volume).await;
        world.wait_for_rest().await;
        let (here, elsewhere) = data_shards();
        let fullest = world.inventories().unwrap().iter().map(Inventory::units).max().unwrap();
        assert!(here * 3 > elsewhere && elsewhere > 0 && fullest < 110, "{here}, {elsewhere}, {fullest} units");
    });
}
