//! Stopping and suspending nodes, and what the volumes could do without.

use varve_types::NodeId;

use super::{
    model::{GIB, HOST},
    world::{World, secs},
};
use crate::{
    decide::{Refusal, desired, duties, health, outage, scrub, standing},
    model::Outcome,
};

fn name(world: &World, node: NodeId) -> String {
    world.cluster().nodes[&node].name.clone()
}

fn stop(world: &mut World, index: usize, reason: &str) -> Result<(), String> {
    let name = name(world, world.nodes[index]);
    world.decide(|cluster| standing::stop(cluster, &name, reason, false)).map_err(|refusal| refusal.to_string())
}

#[test]
fn no_more_domains_are_stopped_than_a_scheme_tolerates() {
    for (scheme, nodes, racks, allowed) in [("2+1", 4, 4, 1), ("4+2", 8, 8, 2), ("2+1", 6, 3, 2), ("1+0", 3, 3, 3)] {
        let mut world = World::new(scheme, 0);
        (0..nodes).for_each(|node| _ = world.join(Some(&format!("rack-{}", node * racks / nodes)), &[GIB]));
        world.run(secs(30));
        world.serve("v");
        // None of them has acted on its order yet.
        let stopped = (0..nodes).filter(|index| stop(&mut world, *index, "test").is_ok()).count();
        assert_eq!(stopped, allowed, "{scheme} in {racks} racks");
    }
}

#[test]
fn a_stop_waits_for_a_repair_and_a_node_that_is_down_may_always_be_stopped() {
    let mut world = World::new("2+1", 5);
    world.serve("v");
    world.fill(10);
    world.kill(world.nodes[0]);
    world.run(secs(10));
    let why = stop(&mut world, 1, "test").unwrap_err();
    assert!(why.contains("volume v") && why.contains(&name(&world, world.nodes[0])), "{why}");
    let device = world.devices_of(world.nodes[1])[0].id;
    assert!(outage::obstacle(world.cluster(), &[], &[device]).is_some());
    assert_eq!(stop(&mut world, 0, "test"), Ok(()));
    world.run(secs(700));
    assert_eq!(outage::obstacle(world.cluster(), &[], &[device]), None);
    assert_eq!(stop(&mut world, 1, "test"), Ok(()));
}

#[test]
fn a_head_stays_for_a_host_that_has_no_other_path() {
    let mut world = World::new("2+1", 4);
    let volume = world.serve("v");
    volume.standbys().for_each(|node| _ = world.puppet(node).unreached_by.insert(HOST.into()));
    world.run(secs(1));
    let head = name(&world, volume.head);
    let refusal = standing::stop(world.cluster(), &head, "test", false).unwrap_err();
    assert!(refusal.to_string().contains("connected to none of its other paths"), "{refusal}");
    assert!(standing::stop(world.cluster(), &head, "test", true).is_ok());
}

#[test]
fn a_node_stays_stopped_until_every_reason_is_withdrawn() {
    let mut world = World::new("2+1", 4);
    let (node, name) = (world.nodes[0], name(&world, world.nodes[0]));
    let is_stopped = |world: &World| desired::for_node(world.cluster(), node, 0).is_stopped;
    let accepted = (0..20).filter(|reason| stop(&mut world, 0, &reason.to_string()).is_ok()).count();
    assert_eq!((accepted, stop(&mut world, 0, "0")), (16, Ok(())));
    assert_eq!(health::problems(world.cluster())[0].text, format!("node {name} is stopped"));
    world.decide(|cluster| standing::start(cluster, &name, "0")).unwrap();
    world.restart_control_plane();
    assert!(is_stopped(&world));
    world.decide(|cluster| standing::start(cluster, &name, "")).unwrap();
    assert!(!is_stopped(&world));
}

#[test]
fn a_suspended_node_gives_up_its_heads_and_keeps_its_data() {
    let mut world = World::new("2+1", 4);
    let head = world.serve("v").head;
    world.fill(10);
    let (name, moves) = (name(&world, head), world.moves.clone());
    world.decide(|cluster| standing::suspend(cluster, &name)).unwrap();
    (0..8).for_each(|number| _ = world.serve(&format!("v{number}")));
    world.run(secs(3600));
    assert_eq!((world.cluster().load.heads.of(head), &world.moves), (0, &moves));
    assert_eq!(world.decide(|cluster| duties::resume_node(cluster, &name)), Ok(true));
    assert_eq!(world.serve("next").head, head);
}

#[test]
fn a_scrub_of_one_device_does_not_stand_for_one_of_all() {
    let mut world = World::new("2+1", 4);
    world.serve("v");
    world.fill(10);
    world.run(secs(60));
    let (device, before) = (world.devices_of(world.nodes[0])[0].id, world.cluster().scrubbed_at);
    let task = world.decide(|cluster| scrub::begin_exactly(cluster, Some(device))).unwrap().id;
    assert_eq!(scrub::begin_exactly(world.cluster(), None).unwrap_err(), Refusal::Scrubbing(task.0));
    world.run(secs(1));
    let task = &world.cluster().tasks[&task];
    assert_eq!((task.end.as_ref().map(|end| end.outcome), task.tally.repaired), (Some(Outcome::Done), 1));
    assert_eq!(world.cluster().scrubbed_at, before);
}
