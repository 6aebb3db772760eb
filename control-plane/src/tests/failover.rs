//! Exports, heads and journal sets.

use std::collections::{BTreeMap, BTreeSet};

use varve_types::*;

use super::{
    model::{GIB, HOST},
    world::{World, event_kinds, millis, secs},
};
use crate::decide::publications::{self, Publication};
use crate::{
    decide::{
        Refusal, clusters,
        epochs::{self, Call},
        migrate, steer, volumes,
    },
    model::{Outcome, Pool, Volume},
};

fn exporters(volume: &Volume) -> BTreeSet<NodeId> {
    volume.exports.iter().map(|export| export.node).collect()
}

fn journal(world: &World) -> (usize, u8) {
    let journal = world.volume("v").open_tenure().unwrap().journal.clone();
    (journal.members.len(), journal.write_quorum)
}

fn outsider(world: &World) -> NodeId {
    *world.nodes.iter().find(|node| !world.volume("v").is_exported_by(**node)).unwrap()
}

#[test]
fn exports_lie_in_distinct_domains_and_stay_while_nodes_come_and_go() {
    let mut world = World::new("2+1", 0);
    (0..8).for_each(|node| _ = world.join(Some(&format!("rack-{}", node / 2)), &[GIB]));
    let volumes: Vec<_> = (0..16).map(|number| world.serve(&format!("v{number}"))).collect();
    for volume in &volumes {
        let domains: BTreeSet<_> = exporters(volume).iter().map(|node| world.cluster().nodes[node].domain()).collect();
        let ids: BTreeSet<_> = volume.exports.iter().flat_map(|export| export.controller_ids.clone()).collect();
        assert_eq!((volume.exports.len(), domains.len(), ids.len()), (3, 3, 3 * 4096));
    }
    assert_eq!(world.create("local", Some("1+0")).unwrap().exports.len(), 1);
    for node in world.nodes.clone() {
        world.kill(node);
        world.run(secs(60));
        world.start(node);
    }
    assert!(volumes.iter().all(|before| world.volume(&before.name).exports == before.exports));
}

#[test]
fn heads_fail_over_after_300_ms_and_spread_over_the_standbys() {
    let mut world = World::new("2+1", 5);
    for number in 0..500 {
        world.create(&format!("v{number}"), None).unwrap();
        world.publish(&format!("v{number}"));
    }
    world.run(secs(1));
    let dead = world.nodes[0];
    world.kill(dead);
    world.run(millis(299));
    assert_eq!(world.cluster().load.heads.of(dead), 100);

    let now = world.now + millis(1);
    world.cluster_mut().observe(now);
    assert_eq!(steer::next(world.cluster()).changes.len(), 100, "one transaction moves them all");
    world.run(millis(1));
    let heads: Vec<_> = world.nodes.iter().map(|node| world.cluster().load.heads.of(*node)).collect();
    assert!(heads[0] == 0 && heads[1..].iter().all(|count| (120..=130).contains(count)), "{heads:?}");
    assert!(world.cluster().volumes.values().all(|volume| volume.open_tenure().unwrap().node == volume.head));
    assert!(event_kinds(world.cluster()).contains(&"failover"));
}

#[test]
fn calls_for_many_volumes_are_answered_together_and_spread_their_journals() {
    let mut world = World::new("2+1", 6);
    let mut calls = Vec::new();
    for name in (0..60).map(|number| format!("v{number}")) {
        world.create(&name, None).unwrap();
        let volume = world.publish(&name);
        calls.push((volume.head, Call::Grant { volume: volume.id, avoid: Vec::new() }));
    }
    calls[7].0 = calls[8].0;
    calls.push(calls[0].clone());
    let answers = world.decide(|cluster| Ok(epochs::answer_together(cluster, &calls))).unwrap();
    assert_eq!(answers.len(), 60, "a second call for one volume has to see the first");
    assert_eq!(answers[7], Err(Refusal::NotHead("v7".into())));
    let mut journals = BTreeMap::<DeviceId, usize>::new();
    for member in answers.into_iter().flatten().flatten().flat_map(|grant| grant.journal.members) {
        *journals.entry(member).or_default() += 1;
    }
    assert!(journals.values().all(|count| (28..=31).contains(count)), "{journals:?}");
}

#[test]
fn a_failover_goes_to_the_standby_that_the_host_reaches() {
    for reached in 0..2 {
        let mut world = World::new("2+1", 4);
        let volume = world.serve("v");
        let standbys: Vec<_> = volume.standbys().collect();
        world.puppet(standbys[1 - reached]).unreached_by.insert(HOST.into());
        world.run(secs(1));
        world.kill(volume.head);
        world.run(millis(300));
        assert_eq!(world.volume("v").head, standbys[reached]);
    }
}

#[test]
fn a_new_control_plane_waits_for_heads_to_dial_in_but_not_for_ever() {
    for (head_comes, others_after) in [(true, secs(0)), (true, secs(700)), (false, secs(0))] {
        let mut world = World::new("2+1", 4);
        let volume = world.serve("v");
        world.restart_control_plane();
        world.run(others_after);
        world.nodes.clone().into_iter().filter(|node| *node != volume.head).for_each(|node| world.start(node));
        world.run(millis(1900));
        if head_comes {
            world.start(volume.head);
        }
        world.run(millis(100));
        assert_eq!(world.volume("v").head == volume.head, head_comes);
        world.run(secs(60));
        assert_eq!(world.volume("v") == volume, head_comes);
    }
}

#[test]
fn a_control_plane_that_is_cut_off_moves_nothing() {
    let mut world = World::new("2+1", 4);
    let volume = world.serve("v");
    world.run(secs(1));
    world.puppets.values_mut().for_each(|puppet| puppet.frozen = true);
    for node in world.nodes.clone() {
        world.kill(node);
        world.run(millis(330));
    }
    world.run(secs(3600));
    for node in world.nodes.clone().into_iter().rev() {
        world.puppet(node).frozen = false;
        world.start(node);
        world.run(millis(200));
    }
    assert_eq!((world.volume("v").head, world.volume("v").exports), (volume.head, volume.exports));
    assert!(world.cluster().tasks.is_empty());
}

#[test]
fn a_head_stays_while_no_other_could_get_a_quorum() {
    let mut world = World::new("2+1", 3);
    let volume = world.serve("v");
    let other = volume.standbys().next().unwrap();
    [volume.head, other].into_iter().for_each(|node| world.kill(node));
    world.run(secs(60));
    assert_eq!(world.volume("v").head, volume.head);
    world.start(other);
    world.run(secs(2));
    assert_ne!(world.volume("v").open_tenure().unwrap().node, volume.head);
}

#[test]
fn with_every_export_gone_a_new_one_takes_over_and_the_old_ones_stay() {
    let mut world = World::new("2+3", 8);
    let volume = world.serve("v");
    exporters(&volume).into_iter().for_each(|node| world.kill(node));
    world.run(secs(2));
    let moved = world.volume("v");
    assert!(!volume.is_exported_by(moved.head) && exporters(&moved).is_superset(&exporters(&volume)));
    assert_eq!(moved.open_tenure().unwrap().node, moved.head);

    exporters(&volume).into_iter().for_each(|node| world.start(node));
    world.run(secs(60));
    assert_eq!(world.volume("v").exports.len(), 3);
}

#[test]
fn a_standby_that_is_long_lost_is_replaced() {
    let mut world = World::new("2+1", 5);
    let volume = world.serve("v");
    let lost = volume.standbys().next().unwrap();
    world.kill(lost);
    world.run(secs(599));
    assert_eq!(world.volume("v").exports, volume.exports);
    world.run(secs(1));
    let after = world.volume("v");
    assert!(after.exports.len() == 3 && !after.is_exported_by(lost));
    assert_eq!(after.exports[2].controller_ids, 3 * 4096 + 1..=4 * 4096);
}

#[test]
fn the_head_follows_the_hosts_only_to_a_strict_superset() {
    let mut world = World::new("2+1", 3);
    let volume = world.serve("v");
    let (second, standbys) = (format!("{HOST}2"), volume.standbys().collect::<Vec<_>>());
    world.decide(|cluster| publications::publish(cluster, &Publication::new("v", &second), "")).unwrap();
    world.puppet(volume.head).unreached_by.insert(second);
    standbys.iter().for_each(|node| _ = world.puppet(*node).unreached_by.insert(HOST.into()));
    world.run(secs(60));
    assert_eq!(world.volume("v").head, volume.head);

    world.puppet(standbys[1]).unreached_by.clear();
    world.run(millis(4999));
    assert_eq!(world.volume("v").head, volume.head);
    world.run(millis(1));
    assert_eq!(world.volume("v").head, standbys[1]);
}

#[test]
fn a_stuck_head_is_moved_and_ever_more_rarely() {
    let mut world = World::new("2+1", 4);
    let volume = world.serve("v");
    world.puppets.values_mut().for_each(|puppet| puppet.stuck = true);
    let moves = |world: &World| event_kinds(world.cluster()).iter().filter(|kind| **kind == "head_moved").count();
    world.run(millis(4999));
    assert_eq!(moves(&world), 0);
    world.run(secs(600));
    assert_eq!(moves(&world), 6, "after 5, 10, 20, 40, 80 and 160 s");

    let sound = volume.exports.iter().map(|export| export.node).find(|node| *node != world.volume("v").head).unwrap();
    world.puppet(sound).stuck = false;
    world.run(secs(3600));
    assert_eq!((world.volume("v").head, world.cluster().watch.volumes[&volume.id].stuck_since), (sound, None));
}

#[test]
fn a_stopping_head_resigns_first_and_is_left_out_of_the_new_journal() {
    let mut world = World::new("2+1", 4);
    let volume = world.serve("v");
    world.puppet(volume.head).stopping = true;
    world.run(secs(0));
    let tenure = world.volume("v").open_tenure().unwrap().clone();
    assert!(tenure.node != volume.head && tenure.journal.members.len() == 3);
    assert!(tenure.journal.members.iter().all(|member| world.cluster().devices[member].node != volume.head));
}

#[test]
fn a_node_that_keeps_resigning_volumes_is_not_fenced() {
    let mut world = World::new("2+1", 3);
    let volumes: Vec<_> = (0..7).map(|number| world.serve(&format!("v{number}"))).collect();
    let node = world.nodes[0];
    world.puppet(node).frozen = true;
    world.cluster_mut().presence_mut(node).stopping = true;
    let left = |world: &World| world.cluster().volumes.values().filter(|volume| volume.head == node).count();
    for (volume, still_there) in [(&volumes[0], 2), (&volumes[3], 1)] {
        world.run(secs(2));
        world.cluster_mut().presence_mut(node).heads.get_mut(&volume.id).unwrap().state = HeadState::Resigned;
        world.run(secs(0));
        assert_eq!(left(&world), still_there);
    }
    world.run(millis(2999));
    assert_eq!(left(&world), 1);
    world.run(millis(1));
    assert_eq!(left(&world), 0);
}

#[test]
fn a_migration_waits_for_the_hosts_and_then_for_the_resignation() {
    let mut world = World::new("2+1", 4);
    let (volume, to) = (world.serve("v"), outsider(&world));
    let name = world.cluster().nodes[&to].name.clone();
    let begin = |world: &mut World| world.decide(|c| migrate::begin(c, "v", &name, secs(20))).unwrap();
    world.puppet(to).unreached_by.insert(HOST.into());

    let task = begin(&mut world).unwrap();
    assert_eq!(begin(&mut world).map(|again| (again.id, again.created)), Some((task.id, false)));
    world.run(secs(19));
    assert!(world.volume("v").is_exported_by(to) && world.volume("v").head == volume.head);
    world.run(secs(1));
    let end = world.cluster().tasks[&task.id].end.clone().unwrap();
    assert!(end.outcome == Outcome::Failed && end.note.contains(HOST), "{end:?}");
    assert_eq!(world.volume("v").exports, volume.exports);

    world.puppet(to).unreached_by.clear();
    world.puppet(volume.head).frozen = true;
    let task = begin(&mut world).unwrap();
    world.run(secs(1));
    assert_eq!((world.volume("v").head, world.volume("v").successor), (volume.head, Some(to)));
    world.puppet(volume.head).frozen = false;
    world.run(secs(0));
    assert_eq!(world.cluster().tasks[&task.id].end.clone().unwrap().outcome, Outcome::Done);
    assert_eq!((world.volume("v").head, world.volume("v").exports.len(), begin(&mut world)), (to, 3, None));
}

#[test]
fn a_journal_leaves_a_member_that_is_away_and_grows_when_it_can() {
    let mut world = World::new("2+2", 5);
    let volume = world.serve("v");
    let [first, second] = [world.nodes[3], world.nodes[4]];
    [first, second].into_iter().for_each(|node| world.kill(node));
    world.run(secs(60));
    assert_eq!(world.volume("v").epoch(), volume.epoch(), "there is no better set");

    world.join(None, &[GIB]);
    world.run(secs(3));
    assert_eq!(journal(&world), (4, 3));
    world.start(first);
    world.run(secs(3));
    assert_eq!(journal(&world), (5, 3));

    world.start(second);
    let before = world.volume("v").epoch();
    world.kill(first);
    world.run(millis(2900));
    assert_eq!(world.volume("v").epoch(), before);
    world.run(secs(60));
    assert_eq!((world.volume("v").epoch().0, journal(&world)), (before.0 + 1, (5, 3)));
}

#[test]
fn a_head_that_cannot_reach_a_device_is_not_asked_again_and_again() {
    let mut world = World::new("2+1", 3);
    let (head, unreachable) = (world.nodes[0], world.devices_of(world.nodes[2])[0].id);
    world.puppet(head).avoid = vec![unreachable];
    world.serve("v");
    world.run(secs(600));
    assert!((5..=12).contains(&world.volume("v").epoch().0), "{:?}", world.volume("v").epoch());
    world.puppet(head).avoid.clear();
    world.run(secs(130));
    assert_eq!(journal(&world), (3, 2));
}

#[test]
fn a_pool_with_a_lower_minimum_writes_on_with_fewer_copies() {
    for (min_copies, alone) in [(Some(1), (1, 1)), (None, (2, 2))] {
        let mut world = World::new("1+1", 2);
        let (id, layout) = (PoolId::from_bytes([2; 16]), world.cluster().spec.layout);
        let pool =
            Pool { id, name: "p".into(), layout, min_copies, limits: Default::default(), defaults: Default::default() };
        world.decide(|cluster| clusters::create_pool(cluster, pool.clone())).unwrap();
        let id = VolumeId::from_bytes([3; 16]);
        let new = volumes::NewVolume::new(id, "v", GIB, "p");
        world.decide(|cluster| volumes::create(cluster, &new)).unwrap();
        let volume = world.publish("v");
        world.run(secs(1));

        for victim in [volume.standbys().next().unwrap(), volume.head] {
            world.kill(victim);
            world.run(secs(5));
            assert_eq!(journal(&world), alone);
            world.start(victim);
            world.run(secs(5));
            assert_eq!(journal(&world), (2, 2));
        }
        assert_eq!(world.volume("v").head != volume.head, min_copies.is_some());
    }
}

#[test]
fn steering_looks_only_at_the_volumes_that_a_failure_touches() {
    let mut world = World::new("2+1", 12);
    let volumes: Vec<_> = (0..24).map(|number| world.serve(&format!("v{number}"))).collect();
    let restless = |world: &World| world.cluster().restless().map(|volume| volume.id).collect::<BTreeSet<_>>();
    assert_eq!(restless(&world), BTreeSet::new());
    let node = world.nodes[0];
    let leans_on_it = |volume: &&Volume| {
        let members = &volume.open_tenure().unwrap().journal.members;
        volume.is_exported_by(node) || members.iter().any(|member| world.cluster().devices[member].node == node)
    };
    let touched: BTreeSet<_> = volumes.iter().filter(leans_on_it).map(|volume| volume.id).collect();
    assert!((2..volumes.len() / 2).contains(&touched.len()));
    world.kill(node);
    assert_eq!(restless(&world), touched);
    world.run(secs(10));
    world.start(node);
    world.run(secs(10));
    assert_eq!(restless(&world), BTreeSet::new());
}
