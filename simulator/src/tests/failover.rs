use std::time::Duration;

use varve_format::{Content, EntryBody};
use varve_io::BlockError;

use super::{BLOCKS, MINUTE, SECOND, holds, scenario, unhealed_scenario};
use crate::{Command, Event, Load, Outage, Pace, Shape, World, both_ways, plane};

const BUSY: Pace = Pace { rest: Duration::from_millis(100), blocks: 24 };

fn isolate_all(world: &World) -> Vec<Outage> {
    world.machines().iter().map(|machine| Outage::isolation(world, machine).begin(world)).collect()
}

#[test]
fn a_head_that_is_starting_or_has_no_quorum_makes_reads_wait() {
    scenario(1, Shape::plain("2+1", 3), async |world, volume| {
        let (mut host, head) = (world.host(volume), world.head(volume).unwrap());
        let others = world.machines().into_iter().filter(|machine| machine.index != head.index).collect();
        let outage = Outage::PowerCut(others).begin(world);
        world.sleep(2 * SECOND).await;
        assert_eq!(host.complete(Command::Read(0..8), MINUTE).await, None);
        head.crash();
        world.start(&head);
        assert_eq!(host.complete(Command::Read(0..8), MINUTE).await, None);
        outage.end(world);
        assert_eq!(host.complete(Command::Read(0..8), MINUTE).await, Some(Ok(())));
    });
}

#[test]
fn a_map_page_that_cannot_be_loaded_fails_the_read_and_gives_no_zeros() {
    unhealed_scenario(2, Shape::plain("2+1", 3), async |world, volume| {
        world.wait_for_rest().await;
        volume.may_fail_reads.set(true);
        for inventory in world.inventories().unwrap() {
            let pages =
                inventory.sectors(|body| matches!(body, EntryBody::Shard(shard) if shard.content == Content::Map));
            assert!(!pages.is_empty());
            pages.into_iter().for_each(|page| inventory.drive.disk.poke(page, &[0; 4096]));
        }
        Outage::PowerCut(world.machines()).begin(world).end(world);
        assert_eq!(
            world.host(volume).complete(Command::Read(0..8), MINUTE).await,
            Some(Err(BlockError::Unrecoverable))
        );
    });
}

#[test]
fn a_write_that_stalled_on_a_frozen_head_never_lands_on_its_retry_elsewhere() {
    // A block goes through the journal, and whole rows go round it. Each is stalled at several points of its way.
    for (blocks, micros) in [1, 32].into_iter().flat_map(|blocks| [0, 50, 200, 500].map(|micros| (blocks, micros))) {
        scenario(micros, Shape::plain("2+1", 4), async |world, volume| {
            let (mut host, head) = (world.host(volume), world.head(volume).unwrap());
            let stalled = host.send(head.index, Command::Write(0..blocks));
            world.sleep(Duration::from_micros(micros)).await;
            let freeze = Outage::Freeze(head.clone()).begin(world);
            host.abandon(stalled.clone(), false);
            for _retry_and_then_new_data in 0..2 {
                assert_eq!(host.complete(Command::Write(0..blocks), MINUTE).await, Some(Ok(())));
            }
            freeze.end(world);
            // Even if the volume goes straight back to where the write still waits.
            world.eventually("no move", MINUTE, || holds(world.migrate(volume, &head))).await;
            world.eventually("no end", MINUTE, || holds(stalled.has_ended())).await;
            world.eventually("no move", MINUTE, || holds(host.paths() == [head.index])).await;
            world.demand(volume, Command::Read(0..blocks)).await;
        });
    }
}

#[test]
fn a_write_that_stalled_on_slow_drives_never_lands_on_its_retry_after_a_reconnect() {
    for seed in 0..4 {
        scenario(seed, Shape::plain("2+1", 4), async |world, volume| {
            let (mut host, head) = (world.host(volume), world.head(volume).unwrap());
            let slow = |drive| Outage::SlowDrive(drive, Duration::from_millis(20)).begin(world);
            let outages: Vec<_> = world.machines().iter().flat_map(|machine| machine.drives()).map(slow).collect();
            // Whole rows are numbered only once they are stored, so the small write is numbered first.
            let stalled = host.send(head.index, Command::Write(0..32));
            world.sleep(Duration::from_micros(100)).await;
            host.abandon(stalled.clone(), false);
            assert_eq!(host.complete(Command::Write(0..1), MINUTE).await, Some(Ok(())));
            outages.iter().for_each(|outage| outage.end(world));
            assert_eq!(stalled.outcome().await, Err(BlockError::Revoked));
        });
    }
}

#[test]
fn a_deposed_head_that_hosts_still_reach_neither_reads_nor_writes() {
    for seed in 0..4 {
        scenario(seed, Shape { drift: true, ..Shape::plain("2+1", 4) }, async |world, volume| {
            let (mut host, old) = (world.host(volume), world.head(volume).unwrap());
            let _load = Load::start([world.host(volume), world.host(volume)], BUSY);
            let cut = Outage::Cut(both_ways(old.ip, &[plane::IP])).begin(world);
            world.tally.next(Event::HeadMoved).await;
            // It has a fresh lease, and hears of no fence.
            let isolation = Outage::isolation(world, &old).begin(world);
            let on_time = [Command::Read(0..1), Command::Write(0..1)].map(|command| host.send(old.index, command));
            world.tally.next(Event::EpochActivated).await;
            world.demand(volume, Command::Write(0..1)).await;
            if host.paths().contains(&old.index) {
                assert_eq!(host.try_on(old.index, Command::Read(0..1), SECOND).await, None);
            }
            [isolation, cut].iter().for_each(|outage| outage.end(world));
            assert!(on_time[1].outcome().await.is_err());
        });
    }
}

#[test]
fn power_cuts_of_everything_lose_no_acknowledged_write_and_need_no_operator() {
    for (seed, (scheme, domains)) in (0..).zip([("1+1", 2), ("2+1", 3), ("2+2", 5), ("4+2", 6)]) {
        scenario(seed, Shape::plain(scheme, domains), async |world, volume| {
            let _load = Load::start((0..4).map(|_| world.host(volume)), BUSY);
            for cue in [Event::WriteAcknowledged, Event::EpochGranted, Event::EpochActivated].repeat(2) {
                world.tally.next(cue).await;
                let outages = [Outage::PowerCut(world.machines()), Outage::PlaneDown].map(|outage| outage.begin(world));
                world.sleep(SECOND).await;
                outages.iter().for_each(|outage| outage.end(world));
            }
            world.read_everything().await;
        });
    }
}

#[test]
fn commands_outlast_the_loss_of_every_path_and_resume_without_an_error() {
    scenario(3, Shape::plain("2+1", 4), async |world, volume| {
        let outages = isolate_all(world);
        world.sleep(2 * SECOND).await;
        let patient = async |command| (world.host(volume).complete(command, 4 * MINUTE).await, world.runtime.now());
        let mend = async {
            world.sleep(2 * MINUTE).await;
            outages.iter().for_each(|outage| outage.end(world));
            world.runtime.now()
        };
        let (write, read, mended) =
            futures_util::future::join3(patient(Command::Write(0..40)), patient(Command::Read(40..80)), mend).await;
        for (outcome, ended) in [write, read] {
            assert_eq!(outcome, Some(Ok(())));
            assert!(ended > mended && ended - mended < 15 * SECOND, "{ended:?} against {mended:?}");
        }
    });
}

#[test]
fn running_volumes_need_no_control_plane() {
    scenario(4, Shape::plain("2+1", 3), async |world, volume| {
        world.wait_for_rest().await;
        let other = world.machine((world.head(volume).unwrap().index + 1) % 3);
        let outages = [Outage::PlaneDown, Outage::PowerCut(vec![other])].map(|outage| outage.begin(world));
        for _ in 0..3 {
            super::fill(world, volume).await;
            world.read_everything().await;
            world.sleep(10 * SECOND).await;
        }
        outages.iter().for_each(|outage| outage.end(world));
    });
}

#[test]
fn a_lower_minimum_of_copies_keeps_writes_going_where_the_full_one_waits() {
    for (min_copies, outcome) in [(3, None), (2, Some(Ok(())))] {
        scenario(5, Shape { min_copies, ..Shape::plain("2+2", 4) }, async |world, volume| {
            let head = world.head(volume).unwrap().index;
            let outage =
                Outage::PowerCut(vec![world.machine((head + 1) % 4), world.machine((head + 2) % 4)]).begin(world);
            assert_eq!(world.host(volume).complete(Command::Write(0..BLOCKS / 4), MINUTE).await, outcome);
            outage.end(world);
        });
    }
}

#[test]
fn a_volume_closes_though_its_journal_loses_its_quorum_for_good() {
    scenario(10, Shape::plain("1+1", 2), async |world, volume| {
        let other = world.machine((world.head(volume).unwrap().index + 1) % 2);
        world.demand(volume, Command::Write(0..1)).await;
        let outage = Outage::PowerCut(vec![other.clone()]).begin(world);
        assert!(world.unpublish(volume));
        world.sleep(SECOND).await;
        world.swap_drive(&other, other.drives()[0].id);
        outage.end(world);
        world.reopen_volumes().await;
    });
}
