use std::collections::{BTreeMap, BTreeSet};

use varve_proto::limits::{MAX_HOSTS_PER_VOLUME, MAX_ROOT_BYTES};
use varve_types::*;

use super::{
    model::{GIB, HOST, Model},
    world::World,
};
use crate::decide::publications::{self, Publication};
use crate::decide::{
    Refusal, desired, epochs,
    health::{self, Health},
    volumes,
};

fn open(model: &mut Model, name: &str) -> EpochGrant {
    let volume = model.publish(name);
    let grant = model.decide(|cluster| epochs::grant(cluster, volume.head, volume.id, &[])).unwrap();
    let activation = Activation { volume: volume.id, epoch: grant.epoch, recovered: grant.predecessor.epoch() };
    model.decide(|cluster| epochs::activate(cluster, volume.head, activation)).unwrap();
    let report = HeadReport {
        volume: volume.id,
        state: HeadState::Serving { epoch: grant.epoch },
        stats: Default::default(),
        progress: None,
    };
    model.report_head(&volume, report);
    grant
}

fn health(model: &Model) -> Health {
    health::problems(model.cluster()).first().map_or(Health::Ok, |problem| problem.health)
}

/// Calls arrive late, twice and out of order. Each grant must still lead to the state that was last made current.
#[test]
fn no_order_of_calls_loses_an_activated_epoch() {
    let mut closes = 0;
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut model, nodes) = Model::with_nodes("2+1", 3);
        model.create("v", None).unwrap();
        let volume = model.publish("v");
        let (mut grants, mut current) = (Vec::<EpochGrant>::new(), Predecessor::None);
        for _ in 0..60 {
            let caller = if rng.u8(..8) == 0 { nodes[2] } else { volume.head };
            let Some(grant) = grants.iter().rev().nth(rng.usize(..3)).filter(|_| rng.u8(..4) > 0) else {
                let result = model.decide(|cluster| epochs::grant(cluster, caller, volume.id, &[]));
                assert_eq!(result.is_ok(), caller == volume.head, "seed {seed}");
                if let Ok(grant) = result {
                    assert_eq!(
                        (grant.epoch.0 as usize, &grant.predecessor),
                        (grants.len() + 1, &current),
                        "seed {seed}"
                    );
                    grants.push(grant);
                }
                continue;
            };
            let (epoch, by_head) = (grant.epoch, caller == volume.head);
            let (highest, activated) = (epoch.0 as usize == grants.len(), epoch == current.epoch());
            if rng.bool() {
                let activation = Activation { volume: volume.id, epoch, recovered: grant.predecessor.epoch() };
                let result = model.decide(|cluster| epochs::activate(cluster, caller, activation));
                assert_eq!(result.is_ok(), by_head && (highest || activated), "seed {seed}");
                if result.is_ok() && !activated {
                    current = Predecessor::Open { epoch, journal: grant.journal.clone() };
                }
            } else {
                let root = vec![rng.u8(..2)];
                let result = model.decide(|cluster| epochs::close(cluster, caller, volume.id, epoch, &root));
                let closed = Predecessor::Closed { epoch, root };
                let first = highest && activated && matches!(current, Predecessor::Open { .. });
                assert_eq!(result.is_ok(), by_head && (first || current == closed), "seed {seed}");
                if result.is_ok() {
                    (current, closes) = (closed, closes + 1);
                }
            }
        }
    }
    assert!(closes > 100);
}

#[test]
fn an_activation_must_name_the_last_activated_epoch() {
    let (mut model, _) = Model::with_nodes("2+1", 3);
    let volume = model.create("v", None).unwrap();
    assert_eq!(epochs::grant(model.cluster(), volume.head, volume.id, &[]).unwrap_err(), Refusal::NotHead("v".into()));
    open(&mut model, "v");
    model.decide(|cluster| epochs::grant(cluster, volume.head, volume.id, &[])).unwrap();
    for (epoch, recovered) in [(2, 0), (2, 2), (1, 1), (3, 1), (0, 0)] {
        let activation = Activation { volume: volume.id, epoch: Epoch(epoch), recovered: Epoch(recovered) };
        assert!(epochs::activate(model.cluster(), volume.head, activation).is_err(), "{activation:?}");
    }
    let oversized = epochs::close(model.cluster(), volume.head, volume.id, Epoch(1), &vec![0; MAX_ROOT_BYTES + 1]);
    assert!(matches!(oversized, Err(Refusal::RootTooLarge { .. })));
}

#[test]
fn journals_start_at_the_head_and_spread_over_domains() {
    let mut model = Model::new("2+1", 1);
    let nodes: Vec<_> = (0..8).map(|node| model.add_node(Some(&format!("rack-{}", node / 2)), &[GIB; 2])).collect();
    let mut load = BTreeMap::<DeviceId, usize>::new();
    for name in (0..32).map(|number| format!("v{number}")) {
        let volume = model.create(&name, None).unwrap();
        let JournalSet { members, write_quorum } = open(&mut model, &name).journal;
        let domains: BTreeSet<_> = members.iter().map(|device| model.cluster().domain_of(*device)).collect();
        assert_eq!((members.len(), domains.len(), write_quorum), (3, 3, 2));
        assert_eq!(model.cluster().devices[&members[0]].node, volume.head);
        members.into_iter().for_each(|device| *load.entry(device).or_default() += 1);
    }
    assert!(load.len() == 16 && load.values().all(|journals| (5..=7).contains(journals)), "{load:?}");

    nodes[4..].iter().for_each(|node| model.disconnect(*node));
    assert_eq!(open(&mut model, "v0").journal.members.len(), 2);
    nodes[2..4].iter().for_each(|node| model.disconnect(*node));
    let refusal = epochs::grant(model.cluster(), nodes[0], model.volume("v0").id, &[]).unwrap_err();
    assert_eq!(refusal, Refusal::NoQuorum { needed: 2, online: 1 });
}

#[test]
fn only_a_closed_volume_with_parity_leaves_an_offline_head() {
    for (scheme, opened, moves) in [("2+1", false, true), ("2+1", true, false), ("1+0", false, false)] {
        let (mut model, _) = Model::with_nodes("2+1", 4);
        let before = model.create("v", Some(scheme)).unwrap();
        if opened {
            open(&mut model, "v");
        }
        model.disconnect(before.head);
        let after = model.publish("v");
        assert_eq!(after.head != before.head, moves, "{scheme}");
        assert_eq!(after.exports, before.exports);
    }
}

#[test]
fn a_grant_dies_when_the_head_moves() {
    let (mut model, _) = Model::with_nodes("2+1", 4);
    model.create("v", None).unwrap();
    let old = model.publish("v");
    let epoch = model.decide(|cluster| epochs::grant(cluster, old.head, old.id, &[])).unwrap().epoch;
    model.disconnect(old.head);
    for caller in [old.head, model.publish("v").head] {
        let activation = Activation { volume: old.id, epoch, recovered: Epoch(0) };
        assert!(epochs::activate(model.cluster(), caller, activation).is_err());
    }
}

#[test]
fn only_recorded_deletions_become_tombstones() {
    let (mut model, nodes) = Model::with_nodes("2+1", 3);
    let [alive, dead, elsewhere] = ["a", "b", "c"].map(|name| model.create(name, None).unwrap().id);
    for name in ["b", "c"] {
        model.decide(|cluster| volumes::delete(cluster, name, None, false)).unwrap();
    }
    let mut devices = model.devices_of(nodes[0]);
    devices[0].volumes = [alive, dead, VolumeId::from_bytes([9; 16])].into();
    model.report(nodes[0], devices);
    assert_eq!(desired::for_node(model.cluster(), nodes[0], 1).tombstones, [dead].into());
    assert!(model.cluster().tombstones.contains(&elsewhere));

    let namesake = model.create("b", None).unwrap();
    assert_eq!(model.decide(|cluster| volumes::delete(cluster, "b", Some(dead), true)), Ok(None));
    assert_eq!(model.volume("b"), namesake);
}

#[test]
fn allow_lists_are_bounded() {
    let (mut model, _) = Model::with_nodes("2+1", 3);
    model.create("v", None).unwrap();
    let mut publish = |host| {
        model.decide(|cluster| publications::publish(cluster, &Publication::new("v", &format!("{HOST}{host}")), ""))
    };
    assert!((0..MAX_HOSTS_PER_VOLUME).chain([0]).all(|host| publish(host).is_ok()));
    assert!(matches!(publish(MAX_HOSTS_PER_VOLUME), Err(Refusal::Limit { .. })));
}

#[test]
fn health_follows_what_the_scheme_tolerates() {
    use Health::*;
    assert_eq!(health(&Model::new("2+1", 1)), Unavailable);
    // Node 0 is the head, and has no time to fail over.
    for (scheme, count, down, expected, tolerance) in [
        ("2+1", 4, &[][..], Ok, 1),
        ("2+1", 4, &[3], Degraded, 0),
        ("2+1", 4, &[0], Unavailable, 0),
        ("2+1", 4, &[2, 3], Unavailable, 0),
        ("2+1", 3, &[2], Degraded, 0),
        ("1+1", 2, &[1], Unavailable, 0),
        ("2+2", 6, &[5], Degraded, 1),
        ("2+2", 6, &[4, 5], Degraded, 0),
        ("1+0", 2, &[1], Degraded, 0),
        ("1+0", 2, &[0], Unavailable, 0),
    ] {
        let mut world = World::new(scheme, count);
        world.serve("v");
        world.fill(10);
        down.iter().for_each(|node| world.kill(world.nodes[*node]));
        let found = (health(&world), health::tolerance(world.cluster()));
        assert_eq!(found, (expected, tolerance), "{scheme} on {count} without {down:?}");
    }
}
