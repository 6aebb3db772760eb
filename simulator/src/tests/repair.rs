use std::{collections::BTreeSet, rc::Rc, time::Duration};

use fastrand::Rng;
use varve_control_plane::decide::health;
use varve_format::{Content, EntryBody, TableEntry};
use varve_types::{Epoch, VolumeId};

use super::{MINUTE, SECOND, fill, holds, scenario};
use crate::{Command, Damage, Drive, Event, Inventory, Load, Machine, Outage, Pace, Shape, Volume, World};

fn bystander(world: &World, volume: &Volume) -> Rc<Machine> {
    world.machine((world.head(volume).unwrap().index + 1) % world.machines().len())
}

fn shards(drive: &Drive) -> Vec<TableEntry> {
    Inventory::of(drive).unwrap().shards().map(|(entry, _)| entry.clone()).collect()
}

/// Which segment it belongs to, if that holds blocks.
fn segment(entry: &TableEntry) -> Option<(VolumeId, Epoch, u32)> {
    let EntryBody::Shard(shard) = entry.body else { return None };
    (shard.content == Content::Blocks).then_some((entry.volume, entry.epoch, shard.sequence))
}

fn segments(drive: &Drive) -> BTreeSet<(VolumeId, Epoch, u32)> {
    shards(drive).iter().filter_map(segment).collect()
}

/// Stretches a repair over seconds.
fn slow_down(world: &World, delay: Duration) {
    world.machines().iter().flat_map(|machine| machine.drives()).for_each(|drive| drive.disk.set_delay(delay));
}

async fn add_data(world: &World) {
    fill(world, &world.create_volume(2048).unwrap()).await;
    world.wait_for_rest().await;
}

#[derive(Clone, Copy, Debug)]
enum Victim {
    Source,
    Destination,
    ControlPlane,
}

#[test]
fn a_repair_resumes_when_its_source_its_destination_or_the_control_plane_dies_at_any_stage() {
    for victim in [Victim::Source, Victim::Destination, Victim::ControlPlane] {
        for quarters_copied in [0, 1, 3, 4] {
            println!("{victim:?} dies after {quarters_copied} quarters");
            // The one new drive of a cluster with no domain to spare has to get all that the old one held.
            scenario(quarters_copied as u64, Shape::plain("2+2", 4), async |world, volume| {
                add_data(world).await;
                let machine = bystander(world, volume);
                let source = world.machine((machine.index + 1) % 4);
                // The heads go on to write and to rewrite. What only repair brings is the old segments that still live.
                let old = segments(&machine.drives()[0]);
                let due = || &old & &segments(&source.drives()[0]);
                let copies = |drive: &Drive| -> Vec<_> {
                    let due = due();
                    shards(drive).into_iter().filter(|it| segment(it).is_some_and(|it| due.contains(&it))).collect()
                };
                let total = due().len();
                assert!(total >= 8, "{total} shards make too short a repair");
                slow_down(world, Duration::from_millis(5));
                world.swap_drive(&machine, machine.drives()[0].id);
                let new = machine.drives().remove(0);
                world.tally.next(Event::HandoverBegun).await;
                for waited_ms in 0.. {
                    if copies(&new).len() >= due().len() * quarters_copied / 4 {
                        break;
                    }
                    assert!(waited_ms < 20_000, "the repair stands still");
                    world.sleep(Duration::from_millis(1)).await;
                }

                let outage = match victim {
                    Victim::Source => Outage::PowerCut(vec![source.clone()]),
                    Victim::Destination => Outage::PowerCut(vec![machine.clone()]),
                    Victim::ControlPlane => Outage::PlaneDown,
                };
                let (outage, copied) = (outage.begin(world), copies(&new));
                assert!(copied.len() < total || quarters_copied == 4);
                assert!(world.tally.count(Event::HandoverEnded) < world.tally.count(Event::HandoverBegun));
                world.sleep(2 * SECOND).await;
                outage.end(world);
                world.read_everything().await;
                world.wait_for_rest().await;
                // A shard that was copied again would be in other units.
                let (now, due) = (shards(&new), due());
                let kept: Vec<_> = copied.iter().filter(|it| segment(it).is_some_and(|it| due.contains(&it))).collect();
                assert!(kept.len() * 2 >= copied.len() && kept.iter().all(|it| now.contains(it)), "it started over");
            });
        }
    }
}

#[test]
fn the_smallest_writes_stay_right_while_the_cluster_grows_repairs_and_drains() {
    for seed in 0..2 {
        scenario(seed, Shape::plain("2+1", 4), async |world, volume| {
            add_data(world).await;
            slow_down(world, Duration::from_millis(10));
            let pace = Pace { rest: Duration::from_millis(40), blocks: 1 };
            let _load = Load::start(world.volumes().iter().chain([volume]).map(|volume| world.host(volume)), pace);
            let (dying, leaving) = (world.machine(1), world.machine(2));
            let steps: [&dyn Fn(); 3] =
                [&|| _ = world.add_machine(4), &|| world.swap_drive(&dying, dying.drives()[0].id), &|| {
                    assert!(world.drain_node(&leaving))
                }];
            for step in steps {
                let before =
                    [Event::HandoverEnded, Event::WriteAcknowledged].map(|event| (event, world.tally.count(event)));
                step();
                let both_happened = || holds(before.iter().all(|(event, count)| world.tally.count(*event) > *count));
                world.eventually("nothing moves", 2 * MINUTE, both_happened).await;
                world.wait_for_health().await;
                world.read_everything().await;
            }
            world.eventually("no drain", MINUTE, || holds(shards(&leaving.drives()[0]).is_empty())).await;
        });
    }
}

#[test]
fn an_idle_drive_that_fails_hangs_or_vanishes_is_noticed_and_repaired() {
    for fault in [Some(Damage::Death), None, Some(Damage::Wipe)] {
        scenario(6, Shape::plain("2+1", 4), async |world, volume| {
            add_data(world).await;
            let machine = bystander(world, volume);
            let drive = machine.drives().remove(0);
            assert!(!shards(&drive).is_empty());
            slow_down(world, Duration::from_millis(100));
            match fault {
                Some(damage) => damage.inflict(&drive, &mut Rng::with_seed(0)),
                None => drive.disk.set_hung(true),
            }
            let names_it = |problem: &health::Problem| problem.text.contains(&machine.name);
            let noticed = || world.inspect(|cluster| holds(health::problems(cluster).iter().any(names_it)));
            world.eventually("status says nothing", 10 * SECOND, noticed).await;
            let recorded = || holds(world.events().iter().any(|event| event.contains(&drive.id.to_string())));
            world.eventually("there is no event", 10 * SECOND, recorded).await;
            world.eventually("no repair", MINUTE, || holds(!world.is_in_a_group(&drive))).await;

            slow_down(world, Duration::ZERO);
            // The others now hold all that it held: every block is there with one of them ruined too.
            Damage::Ruin.inflict(&world.machine((machine.index + 1) % 4).drives()[0], &mut Rng::with_seed(0));
            world.read_everything().await;
            world.swap_drive(&machine, drive.id);
        });
    }
}

#[test]
fn a_stall_of_thirty_seconds_copies_nothing() {
    for frozen in [true, false] {
        scenario(7, Shape { settings: Default::default(), ..Shape::plain("2+1", 4) }, async |world, volume| {
            add_data(world).await;
            let machine = bystander(world, volume);
            let all_shards = || world.machines().iter().map(|machine| shards(&machine.drives()[0])).collect::<Vec<_>>();
            let before = all_shards();
            let stall = if frozen { Outage::Freeze(machine) } else { Outage::HungDrive(machine.drives().remove(0)) };
            let stall = stall.begin(world);
            world.sleep(30 * SECOND).await;
            world.read_everything().await;
            stall.end(world);
            world.wait_for_rest().await;
            assert_eq!(world.tally.count(Event::HandoverBegun), 0);
            assert_eq!(all_shards(), before);
        });
    }
}

#[test]
fn no_command_waits_for_a_repair() {
    scenario(8, Shape::plain("2+1", 4), async |world, volume| {
        add_data(world).await;
        let (machine, mut host) = (bystander(world, volume), world.host(volume));
        let outage = Outage::PowerCut(vec![machine]).begin(world);
        world.tally.next(Event::HandoverBegun).await;
        slow_down(world, Duration::from_millis(10));
        let mut commands = 0;
        while world.tally.count(Event::HandoverEnded) < world.tally.count(Event::HandoverBegun) {
            let block = commands * 37 % volume.blocks();
            for command in [Command::Read(block..block + 1), Command::Write(block..block + 1)] {
                assert_eq!(host.complete(command, Duration::from_millis(250)).await, Some(Ok(())));
                commands += 1;
            }
        }
        assert!(commands >= 10, "the repair took only {commands} commands");
        outage.end(world);
    });
}

#[test]
fn a_copy_decoded_from_unchecked_strips_never_replaces_the_original() {
    for (ruined, away) in (0..4).flat_map(|ruined| (1..4).map(move |step| (ruined, (ruined + step) % 4))) {
        let mut shape = Shape::plain("2+1", 4);
        shape.settings.repair_grace = SECOND;
        scenario(9, shape, async |world, volume| {
            // The power goes while the segment with these blocks is open, so no device has its checksums.
            world.demand(volume, Command::Write(0..32)).await;
            world.machines().iter().for_each(|machine| machine.crash());
            let drive = world.machine(ruined).drives().remove(0);
            Damage::Ruin.inflict(&drive, &mut Rng::with_seed(0));
            let outage = Outage::PowerCut(vec![world.machine(away)]).begin(world);
            world.machines().iter().filter(|machine| machine.index != away).for_each(|machine| world.start(machine));
            world.tally.next(Event::HandoverBegun).await;
            world.sleep(20 * SECOND).await;
            outage.end(world);
        });
    }
}

#[test]
fn a_repair_ends_though_a_closed_volume_has_left_a_shard_open() {
    for (away, lost) in (1..4).flat_map(|away| (1..4).map(move |step| (away, (away + step) % 4))) {
        scenario(9, Shape::plain("2+1", 4), async |world, volume| {
            let machine = |step: usize| world.machine((world.head(volume).unwrap().index + step) % 4);
            let (away, lost) = (machine(away), machine(lost));
            world.demand(volume, Command::Write(0..32)).await;
            let outage = Outage::PowerCut(vec![away]).begin(world);
            assert!(world.unpublish(volume));
            world.wait_until_closed().await;
            outage.end(world);
            world.wait_for_health().await;
            Damage::Wipe.inflict(&lost.drives().remove(0), &mut Rng::with_seed(0));
            world.tally.next(Event::HandoverBegun).await;
            world.wait_for_health().await;
            assert!(world.publish(volume));
        });
    }
}
