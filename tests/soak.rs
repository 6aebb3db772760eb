//! Verified I/O on 50 volumes through random faults and operations, in rounds, with an eye on what grows.

use std::{
    env, fs, thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde_json::Value;

use crate::{
    harness::{HOST, MIB, memory_bytes, number, wait_until},
    ledger::{Ledger, Load},
    site::{Plan, Side, Site},
};

const VOLUMES: usize = 50;
const NODES: u8 = 5;
/// It is never killed, so that a leak in it adds up.
const WITNESS: u8 = 1;
const EVENTS_PER_ROUND: usize = 8;
/// Two halves to compare, after a first round that fills the caches.
const LEAST_ROUNDS: usize = 3;
/// A node takes up to 4 s to find itself idle and give its memory back, and nothing else shows when it has.
const REST: Duration = Duration::from_secs(5);
/// What is measured while all volumes are closed, and by how much it may differ besides a tenth.
const GAUGES: [(&str, u64); 5] = [
    ("the node's memory", 16 * MIB),
    ("the node's descriptors", 16),
    ("the control plane's memory", 16 * MIB),
    ("the control plane's descriptors", 16),
    ("the space in use", 0),
];

fn setting(name: &str) -> Option<u64> {
    env::var(name)
        .ok()
        .filter(|it| !it.is_empty())
        .map(|it| it.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

fn publish(site: &Site, volume: &str) -> Value {
    site.json(&format!("volume publish {volume} --host-nqn {HOST} --timeout 600"))
}

/// Returns the backup's id.
fn back_up(site: &Site, volume: &str) -> String {
    site.json(&format!("backup create {volume} --wait"))["backup"].as_str().unwrap().into()
}

/// The load has to go on while a node is away, and not only afterwards.
fn disturb(site: &mut Site, random: &mut Rng, loads: &[Load<'_>]) {
    let (node, volume) = (random.u8(1..=NODES), format!("v{}", random.usize(..VOLUMES)));
    let event = random.choice(["kill", "freeze", "partition", "snapshot", "migration", "backup"]).unwrap();
    println!("  {event}, with node-{node} or {volume}");
    match event {
        "kill" if node != WITNESS => {
            site.kill(node);
            Load::all_advance(loads);
            site.revive(node);
        }
        "kill" | "freeze" => {
            site.freeze(node);
            Load::all_advance(loads);
            site.thaw(node);
        }
        "partition" => {
            site.network.cut(node, &Side::BOTH[random.usize(..2)..]);
            Load::all_advance(loads);
            site.network.plug_in(node);
        }
        "snapshot" => {
            site.json(&format!("snapshot create {volume} passing --timeout 600"));
            Load::all_advance(loads);
            site.json("snapshot delete passing");
        }
        "migration" => _ = site.json(&format!("volume migrate {volume} --to node-{node} --timeout 600")),
        _ => _ = site.json(&format!("backup verify {}", back_up(site, &volume))),
    }
    site.await_health("ok");
}

fn check_copies(site: &Site, volume: &str, ledger: &Ledger) {
    site.json(&format!("backup restore {} restored --wait", back_up(site, volume)));
    site.json(&format!("volume create clone --from-volume {volume}"));
    for name in ["restored", "clone"] {
        let mut copy = ledger.clone();
        copy.follow(publish(site, name));
        copy.check_every_block();
        site.json(&format!("volume delete {name} --force"));
    }
}

/// In the order of [`GAUGES`].
fn measure_at_rest(site: &Site) -> [u64; 5] {
    let all = |condition: fn(&Value) -> bool| site.list("volume").iter().all(condition);
    wait_until("the cleaners have caught up", || all(|it| it["settled"] == true));
    (0..VOLUMES).for_each(|index| _ = site.json(&format!("volume unpublish v{index} --host-nqn {HOST}")));
    wait_until("all volumes are closed", || all(|it| it["state"] == "closed") && site.is_quiet());
    thread::sleep(REST);
    let [node, plane] = [Some(WITNESS), None].map(|it| site.pid(it));
    let descriptors = |pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64;
    let used_bytes = number(&site.json("status")["used_bytes"]);
    [memory_bytes(node, "RssAnon"), descriptors(node), memory_bytes(plane, "RssAnon"), descriptors(plane), used_bytes]
}

#[test]
#[ignore = "takes an hour, as `make soak`"]
fn an_hour_of_faults_brings_no_error_no_wrong_byte_and_no_growth() {
    let (minutes, seed) = (setting("SOAK_MINUTES").unwrap_or(60), setting("SOAK_SEED").unwrap_or(fastrand::u64(..)));
    println!("SOAK_SEED={seed}");
    let plan = Plan { nodes: NODES, device_bytes: 2048 * MIB, ..Plan::default() };
    let (mut site, mut random) = (Site::start("the soak", plan).unwrap(), Rng::with_seed(seed));
    site.await_health("ok");
    fs::create_dir(site.file("backups")).unwrap();
    site.json(&format!("backup store set --folder {}", site.file("backups").display()));
    let fill = |index: usize| {
        site.json(&format!("volume create v{index} --size 1G {}", ["", "--encrypt", "--compress"][index % 3]));
        let mut ledger = Ledger::fill(publish(&site, &format!("v{index}")), 8 * MIB);
        // A volume keeps the snapshot of its last backup. With one from the start, that room does not count as growth.
        back_up(&site, &format!("v{index}"));
        ledger.pace = Duration::from_millis(80);
        ledger
    };
    let (mut ledgers, mut readings): (Vec<_>, _) = ((0..VOLUMES).map(fill).collect(), Vec::new());

    let began = Instant::now();
    while began.elapsed().as_secs() < minutes * 60 || readings.len() < LEAST_ROUNDS {
        site.json(&format!("cluster set --node-affinity={}", readings.len() % 2 == 1));
        (0..).zip(&mut ledgers).for_each(|(index, ledger)| ledger.follow(publish(&site, &format!("v{index}"))));
        Ledger::all_under_load(&mut ledgers, |loads| {
            (0..EVENTS_PER_ROUND).for_each(|_| disturb(&mut site, &mut random, loads))
        });
        let index = random.usize(..VOLUMES);
        check_copies(&site, &format!("v{index}"), &ledgers[index]);
        let reading = measure_at_rest(&site);
        println!(
            "after {} s: {:?}",
            began.elapsed().as_secs(),
            GAUGES.map(|it| it.0).iter().zip(reading).collect::<Vec<_>>()
        );
        readings.push(reading);
    }
    let (earlier, later) = readings[1..].split_at((readings.len() - 1) / 2);
    for (gauge, (what, slack)) in GAUGES.into_iter().enumerate() {
        let median = |half: &[[u64; 5]]| {
            let mut values: Vec<_> = half.iter().map(|reading| reading[gauge]).collect();
            *values.select_nth_unstable(half.len() / 2).1
        };
        let [earlier, later] = [earlier, later].map(median);
        assert!(later <= earlier + earlier / 10 + slack, "{what} has grown from {earlier} to {later}");
    }
}
