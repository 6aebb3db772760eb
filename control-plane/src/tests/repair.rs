//! Repair, drain, rebalancing and scrub, and what the status says meanwhile.

use std::collections::BTreeSet;

use varve_proto::limits::{MAX_EVENTS, MAX_FINISHED_TASKS};
use varve_types::*;

use super::{
    model::{self, GIB, HOST},
    world::{World, event_kinds, millis, secs},
};
use crate::{
    decide::{
        duties,
        health::{self, Health},
        rebalance, scrub,
        tasks::{self, Progress},
        volumes,
    },
    model::{Duty, Fullness, Group, Outcome, Task, Work},
};

const MIB: u64 = 1 << 20;

/// A served volume, and devices that are `percent` full on average.
fn filled(scheme: &str, nodes: usize, percent: u64) -> World {
    let mut world = World::new(scheme, nodes);
    world.serve("v");
    world.fill(percent);
    world
}

fn device(world: &World, node: usize) -> DeviceId {
    world.puppets[&world.nodes[node]].devices[0].id
}

fn last_task(world: &World) -> (Task, Progress) {
    let cluster = world.cluster();
    let (task, progress) = tasks::progress(cluster, cluster.tasks.values().next_back().into_iter()).remove(0);
    (task.clone(), progress)
}

fn outcome(world: &World) -> Option<Outcome> {
    last_task(world).0.end.map(|end| end.outcome)
}

#[track_caller]
fn assert_waits_for(world: &World, text: &str) {
    let (task, progress) = last_task(world);
    assert!(progress.waiting_for.as_ref().is_some_and(|why| why.contains(text)), "{task:?} {progress:?}");
}

fn status(world: &World) -> (Health, u32) {
    let cluster = world.cluster();
    (health::problems(cluster).first().map_or(Health::Ok, |problem| problem.health), health::tolerance(cluster))
}

fn used(world: &World, node: usize) -> u64 {
    world.puppets[&world.nodes[node]].devices[0].used_bytes
}

fn set_state(world: &mut World, node: usize, state: DeviceState) {
    let node = world.nodes[node];
    world.puppet(node).devices[0].state = state;
    world.run(secs(0));
}

fn failed() -> DeviceState {
    DeviceState::Failed { reason: "I/O error".into() }
}

#[test]
fn a_node_or_device_that_is_back_within_the_grace_copies_nothing() {
    let mut world = filled("2+1", 4, 30);
    let (groups, node) = (world.cluster().groups.clone(), world.nodes[3]);
    world.kill(node);
    world.run(secs(599));
    assert_eq!(status(&world), (Health::Degraded, 0));
    world.start(node);
    set_state(&mut world, 2, DeviceState::Stalled);
    world.run(secs(599));
    set_state(&mut world, 2, DeviceState::Online);
    world.run(secs(3600));
    assert!(world.cluster().groups == groups && world.cluster().tasks.is_empty());
    assert_eq!(status(&world), (Health::Ok, 1));
}

#[test]
fn each_kind_of_loss_is_repaired_after_its_own_wait() {
    type Fault = fn(&mut World);
    let faults: [(Fault, _, _); 4] = [
        (|world| world.kill(world.nodes[3]), secs(600), "node_offline"),
        (|world| set_state(world, 3, DeviceState::Stalled), secs(600), "device_stalled"),
        (|world| world.puppet(world.nodes[3]).devices.clear(), secs(10), "device_missing"),
        (|world| set_state(world, 3, failed()), secs(0), "device_failed"),
    ];
    for (fault, wait, event) in faults {
        let mut world = filled("2+1", 5, 30);
        let (lost, bytes) = (device(&world, 3), used(&world, 3));
        fault(&mut world);
        if let Some(nearly) = wait.checked_sub(millis(1)) {
            world.run(nearly);
            assert!(world.cluster().tasks.is_empty(), "{event}");
        }
        world.run(millis(1));
        let (task, _) = last_task(&world);
        assert_eq!((task.work, task.tally.bytes, outcome(&world)), (Work::Repair(lost), bytes, Some(Outcome::Done)));
        assert!(world.cluster().devices[&lost].removed);
        assert_eq!(status(&world), (Health::Ok, 1), "{event}: {:?}", health::problems(world.cluster()));
        assert!([event, "repair_began", "repair_ended"].iter().all(|kind| event_kinds(world.cluster()).contains(kind)));
    }
}

#[test]
fn a_wiped_node_gets_its_slots_back_and_no_new_groups_are_needed() {
    let mut world = filled("2+1", 3, 30);
    let (groups, bytes) = (world.cluster().groups.len(), used(&world, 1));
    world.wipe(world.nodes[1]);
    world.run(secs(60));
    assert_eq!((world.cluster().groups.len(), used(&world, 1), status(&world)), (groups, bytes, (Health::Ok, 1)));
}

#[test]
fn a_repair_runs_in_parallel_shows_its_progress_and_survives_a_restart() {
    let mut world = filled("4+2", 10, 30);
    let bytes = used(&world, 9);
    world.reach_percent = 0;
    set_state(&mut world, 9, failed());
    world.run(secs(10));
    world.reach_percent = 25;
    world.run(secs(0));
    let targets: BTreeSet<_> = world.moves.iter().map(|(.., device)| device).collect();
    assert!(targets.len() >= 6, "{targets:?}");
    let (_, progress) = last_task(&world);
    assert_eq!((progress.total_bytes, progress.done.bytes, progress.waiting_for), (bytes, bytes / 4, None));
    assert_eq!(status(&world), (Health::Degraded, 1));

    let moves = world.moves.clone();
    world.restart_control_plane();
    world.nodes.clone().into_iter().for_each(|node| world.start(node));
    world.run(secs(10));
    world.reach_percent = 50;
    world.run(secs(0));
    assert_eq!(last_task(&world).1.time_left, None, "one report is no pace");
    world.run(secs(10));
    world.reconcile();
    assert_eq!(last_task(&world).1.time_left, Some(secs(20)));
    world.reach_percent = 100;
    world.run(secs(10));
    assert_eq!((outcome(&world), last_task(&world).1.done.bytes, &world.moves), (Some(Outcome::Done), bytes, &moves));
}

#[test]
fn a_repair_waits_for_a_domain_and_for_room_and_says_so() {
    let mut world = filled("2+1", 3, 60);
    set_state(&mut world, 2, failed());
    assert_waits_for(&world, "no device is online in a failure domain");
    world.join(None, &[GIB / 4]);
    world.run(secs(60));
    assert_waits_for(&world, "has room");
    assert!(used(&world, 3) > 0 && status(&world) == (Health::Degraded, 0));
    world.join(None, &[GIB]);
    world.run(secs(60));
    assert!(world.cluster().running_tasks().next().is_none());
    assert_eq!(status(&world), (Health::Ok, 1));
}

#[test]
fn a_filling_device_is_replaced_only_once_it_is_lost_and_may_give_the_slot_back() {
    let mut world = filled("2+1", 4, 20);
    let (source, node) = (device(&world, 3), world.nodes[3]);
    world.reach_percent = 50;
    world.kill(node);
    world.run(secs(600));
    world.start(node);
    assert_eq!(world.cluster().duty(source), Duty::Active);

    let filler = device(&world, 2);
    let filling = |world: &World| -> Vec<_> {
        let groups = world.cluster().groups.values();
        let slots = groups.flat_map(|group| group.handovers.keys().map(move |slot| (group, *slot)));
        slots.filter(|(group, slot)| group.slots[*slot] == filler).map(|(group, slot)| (group.id, slot)).collect()
    };
    let before = filling(&world);
    world.kill(world.nodes[2]);
    world.run(secs(599));
    assert!(!before.is_empty() && filling(&world) == before);
    world.run(secs(1));
    for (group, slot) in before {
        assert_eq!(world.cluster().groups[&group].holders_of(slot).collect::<Vec<_>>(), [source, filler]);
    }
}

#[test]
fn shards_that_an_absent_or_failed_device_may_have_are_not_given_up_unasked() {
    let faults: [fn(&mut World); 2] = [|world| world.kill(world.nodes[3]), |world| set_state(world, 3, failed())];
    for fault in faults {
        let mut world = filled("2+1", 4, 20);
        let lost = device(&world, 3);
        world.copy_ends_as = CopyState::Done { lost: 1, heard_all: false };
        fault(&mut world);
        world.run(secs(7200));
        assert_waits_for(&world, "varve device fail");

        let task = world.decide(|cluster| duties::fail_device(cluster, lost)).unwrap().unwrap();
        world.run(secs(1));
        assert_eq!((task.created, outcome(&world), status(&world).0), (false, Some(Outcome::Failed), Health::Degraded));
        world.decide(|cluster| Ok(scrub::begin(cluster))).unwrap();
        world.run(secs(1));
        assert_eq!(status(&world).0, Health::Ok, "a clean scrub shows that nothing is missing any more");
    }
}

#[test]
fn nothing_is_moved_while_too_much_is_away_to_rebuild_from() {
    let mut world = filled("2+1", 3, 20);
    [world.nodes[1], world.nodes[2]].into_iter().for_each(|node| world.kill(node));
    (0..2).for_each(|_| _ = world.join(None, &[GIB]));
    world.run(secs(3600));
    assert_waits_for(&world, "too few devices");
    assert!(world.moves.iter().all(|(group, ..)| !world.data.contains_key(group)));
    assert_eq!(status(&world), (Health::Unavailable, 0));
}

#[test]
fn a_removed_device_that_comes_back_gets_its_share_again() {
    let mut world = filled("2+1", 5, 30);
    let node = world.nodes[4];
    world.kill(node);
    world.run(secs(700));
    world.start(node);
    world.run(secs(60));
    assert!(last_task(&world).0.work == Work::Rebalance && used(&world, 4) > GIB / 4, "{}", used(&world, 4));
    assert_eq!(status(&world), (Health::Ok, 1));
}

#[test]
fn a_drained_node_ends_empty_without_a_loss_of_redundancy_and_stays_so() {
    let mut world = filled("2+1", 5, 30);
    let (node, bytes) = (world.nodes[0], used(&world, 0));
    world.volume("v").standbys().for_each(|standby| _ = world.puppet(standby).unreached_by.insert(HOST.into()));
    world.reach_percent = 50;
    world.run(secs(1));
    world.decide(|cluster| duties::drain_node(cluster, "node-00")).unwrap().unwrap();
    world.run(secs(60));
    assert_eq!((status(&world), last_task(&world).1.total_bytes), ((Health::Ok, 1), bytes));
    world.reach_percent = 100;
    world.run(secs(60));
    assert_waits_for(&world, "connected to none of its other paths");

    world.puppets.values_mut().for_each(|puppet| puppet.unreached_by.clear());
    world.run(secs(60));
    assert_eq!((outcome(&world), used(&world, 0)), (Some(Outcome::Done), 0));
    assert!(!world.volume("v").is_exported_by(node) && world.volume("v").exports.len() == 3);
    assert_eq!(world.decide(|cluster| duties::drain_node(cluster, "node-00")), Ok(None));
    world.kill(node);
    world.run(secs(10));
    assert_eq!(status(&world), (Health::Ok, 1));
    world.start(node);
    world.run(secs(60));
    assert_eq!(used(&world, 0), 0);
    assert_eq!(world.decide(|cluster| duties::resume_node(cluster, "node-00")), Ok(true));
    world.run(secs(60));
    assert!(used(&world, 0) > bytes / 2);
}

#[test]
fn a_cancelled_task_starts_no_new_moves() {
    for drain in [true, false] {
        let mut world = filled("1+4", 6, 30);
        world.reach_percent = 50;
        let drained = device(&world, 5);
        match drain {
            true => _ = world.decide(|cluster| duties::drain_device(cluster, drained)).unwrap(),
            false => _ = world.join(None, &[GIB]),
        }
        world.run(secs(10));
        let (id, moves) = (last_task(&world).0.id, world.moves.clone());
        assert!(last_task(&world).1.total_bytes > 0);
        assert_eq!([true, false].map(|_| world.decide(|cluster| tasks::cancel(cluster, id)).unwrap()), [true, false]);
        world.reach_percent = 100;
        world.run(secs(600));
        assert!(world.cluster().groups.values().all(|group| group.handovers.is_empty()));
        assert_eq!((last_task(&world).0.id, &world.moves, status(&world)), (id, &moves, (Health::Ok, 4)));
        assert!(used(&world, 5) > 0 && world.cluster().duty(drained) == Duty::Active);
    }
}

#[test]
fn rebalancing_evens_out_by_size_and_moves_no_slot_twice() {
    for (scheme, nodes) in [("1+1", 3), ("2+1", 4), ("4+2", 8)] {
        let mut world = filled(scheme, nodes, 60);
        world.reach_percent = 0;
        [GIB, 2 * GIB].into_iter().for_each(|size| _ = world.join(None, &[size]));
        world.reach_percent = 100;
        world.run(secs(60));
        assert_eq!(outcome(&world), Some(Outcome::Done));
        let fills: Vec<_> =
            world.puppets.values().map(|p| 100 * p.devices[0].used_bytes / p.devices[0].size_bytes).collect();
        assert!(fills.iter().max().unwrap() - fills.iter().min().unwrap() <= 21, "{scheme}: {fills:?}");
        let moved: u64 = world.moves.iter().map(|(group, ..)| world.data[group]).sum();
        assert_eq!(moved, used(&world, nodes) + used(&world, nodes + 1), "{scheme}");

        let mut rounds = 0..5;
        while world.decide(|cluster| Ok(rebalance::begin(cluster))).unwrap().is_some() {
            rounds.next().expect("asking again and again comes to an end too");
            world.run(secs(60));
        }
    }
}

#[test]
fn scrubs_come_on_schedule_survive_a_restart_and_skip_a_device_that_is_away() {
    let mut world = filled("2+1", 4, 30);
    let week = world.cluster().spec.settings.scrub_interval;
    world.reach_percent = 50;
    world.run(week - secs(1));
    assert!(world.cluster().tasks.is_empty());
    world.run(secs(1));
    let (task, progress) = last_task(&world);
    assert_eq!((progress.total_bytes, progress.done.bytes), (4 * used(&world, 0), 2 * used(&world, 0)));
    assert_eq!(world.decide(|cluster| Ok(scrub::begin(cluster))).map(|again| again.id), Ok(task.id));

    world.restart_control_plane();
    world.reach_percent = 100;
    world.nodes.clone()[..3].iter().for_each(|node| world.start(*node));
    world.run(secs(29));
    assert_waits_for(&world, "is away");
    world.run(secs(1));
    let (task, _) = last_task(&world);
    assert_eq!((task.work, task.tally.repaired), (Work::Scrub { owing: BTreeSet::new(), skipped: 1, only: None }, 3));

    world.start(world.nodes[3]);
    world.run(week * 110);
    assert_eq!((world.cluster().tasks.len(), last_task(&world).0.id.0), (MAX_FINISHED_TASKS, 111));
}

#[test]
fn an_idle_cluster_has_no_deadline_but_the_next_scrub() {
    let mut world = filled("2+1", 4, 30);
    world.run(secs(60));
    assert!(world.cluster().deadline().unwrap() > world.now + secs(6 * 24 * 3600));
}

#[test]
fn capacity_passes_through_its_thresholds_and_events_are_bounded() {
    let mut world = filled("2+1", 3, 79);
    assert_eq!(health::capacity_warning(world.cluster()), None);
    for (percent, level) in [(81, Fullness::Warning), (91, Fullness::Critical), (100, Fullness::Full)] {
        world.fill(percent);
        assert_eq!(world.cluster().fullest().unwrap().0, level);
        assert!(health::capacity_warning(world.cluster()).unwrap().contains("full"));
    }
    assert!(event_kinds(world.cluster()).ends_with(&["capacity_warning", "capacity_critical", "capacity_full"]));
    for _ in 0..MAX_EVENTS / 2 {
        [DeviceState::Stalled, DeviceState::Online].into_iter().for_each(|state| set_state(&mut world, 2, state));
    }
    assert_eq!(event_kinds(world.cluster()).len(), MAX_EVENTS);
}

/// Each step of the world checks placement and room. Once the faults stop, all must come right with no help.
#[test]
fn any_run_of_faults_and_commands_ends_healthy() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (scheme, nodes) = rng.choice([("1+1", 4), ("2+1", 5), ("2+2", 6), ("4+2", 8)]).unwrap();
        let mut world = filled(scheme, nodes, 20);
        for _ in 0..14 {
            let node = rng.usize(..world.nodes.len());
            let (id, disk, name) = (world.nodes[node], device(&world, node), format!("node-{node:02}"));
            match rng.u8(..10) {
                0 | 1 => world.kill(id),
                2 | 3 => world.start(id),
                4 => world.wipe(id),
                5 => set_state(&mut world, node, rng.choice([failed(), DeviceState::Stalled]).unwrap()),
                6 => _ = world.decide(|cluster| duties::drain_node(cluster, &name)),
                7 => _ = world.decide(|cluster| duties::drain_device(cluster, disk)),
                8 => _ = world.join(None, &[rng.u64(512..2048) * MIB]),
                _ => {
                    let up: Vec<_> = world.nodes.iter().copied().filter(|node| world.puppets[node].up).collect();
                    world.restart_control_plane();
                    up.into_iter().for_each(|node| world.start(node));
                }
            }
            world.reach_percent = rng.choice([0, 50, 100]).unwrap();
            world.run(secs(rng.choice([0, 1, 20, 700]).unwrap()));
        }
        world.reach_percent = 100;
        for node in 0..world.nodes.len() {
            world.start(world.nodes[node]);
            set_state(&mut world, node, DeviceState::Online);
            let disk = device(&world, node);
            world.decide(|cluster| duties::resume_node(cluster, &format!("node-{node:02}"))).unwrap();
            world.decide(|cluster| duties::resume_device(cluster, disk)).unwrap();
        }
        world.run(secs(3600));
        let cluster = world.cluster();
        let running = tasks::progress(cluster, cluster.running_tasks());
        assert!(running.is_empty(), "seed {seed}: {running:?}");
        assert_eq!(health::problems(cluster), [], "seed {seed}");
    }
}

#[test]
fn a_device_that_only_groups_without_parity_name_is_a_loss_only_if_such_a_volume_was_on_it() {
    for (lost_node, deletes, moves, is_loss) in
        [(0, false, false, true), (0, true, false, false), (1, false, false, false), (1, false, true, true)]
    {
        let mut world = World::new("2+1", 4);
        world.create("bare", Some("1+0")).unwrap();
        assert_eq!(world.publish("bare").head, world.nodes[0]);
        world.run(secs(1));
        if deletes {
            world.decide(|cluster| volumes::delete(cluster, "bare", None, true)).unwrap();
        }
        if moves {
            let [from, to] = [0, 1].map(|node| world.nodes[node]);
            let drive = world.puppet(from).devices.remove(0);
            world.puppet(to).devices.insert(0, drive);
            world.run(secs(1));
        }
        let lost = device(&world, lost_node);
        let is_bare = |group: &&Group| group.layout.scheme.parity() == 0 && group.slots == [lost];
        let group = world.cluster().groups.values().find(is_bare).unwrap().id;
        world.decide(|cluster| duties::fail_device(cluster, lost)).unwrap();
        let spare = model::device(DeviceId::from_bytes([9; 16]), GIB);
        let node = world.nodes[lost_node];
        world.puppet(node).devices.push(spare);
        world.puppet(node).devices.remove(0);
        world.unlisted.insert(group);
        world.run(secs(60));
        let group = &world.cluster().groups[&group];
        assert!(group.holders().all(|holder| holder != lost), "{group:?}");
        let reported = health::problems(world.cluster()).iter().any(|it| it.text.contains("beyond repair"));
        assert_eq!(reported, is_loss, "node {lost_node}, deleted: {deletes}, moved: {moves}");

        // A scrub of one device clears nothing.
        let healthy = device(&world, 3);
        for _ in 0..MAX_FINISHED_TASKS + 2 {
            world.decide(|cluster| scrub::begin_exactly(cluster, Some(healthy))).unwrap();
            world.run(secs(2));
        }
        let is_remembered = health::problems(world.cluster()).iter().any(|it| it.text.contains("beyond repair"));
        let ended = world.cluster().tasks.values().filter(|task| task.end.is_some()).count();
        assert_eq!((is_remembered, ended), (is_loss, MAX_FINISHED_TASKS));
    }
}
