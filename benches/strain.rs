//! How much speed is left in a full cluster, with a node down, and with more data or more volumes.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{
    cores::{as_client, as_server},
    harness::{Cluster, MIB, memory_bytes, wait_until},
    probe::{Probe, Shape},
    report::{Bound, Budgets, median, real},
};

const ROUNDS: usize = 3;
const READS: &str = "--pattern randread --depth 32 --seconds 3";
const WRITES: &str = "--pattern randwrite --depth 32";
const SMALL_BYTES: u64 = 256 * MIB;
const MANY: usize = 100;

fn bench(cluster: &Cluster, volume: &str, flags: &str) -> Value {
    as_client(|| cluster.bench(volume, flags))
}

fn iops(cluster: &Cluster, volume: &str, flags: &str) -> f64 {
    real(&bench(cluster, volume, flags)["iops"])
}

fn fill(cluster: &Cluster, volume: &str, bytes: u64) {
    bench(cluster, volume, &format!("--pattern write --block-size 128k --depth 16 --bytes {bytes}"));
}

fn filled(cluster: &Cluster, volume: &str, bytes: u64) -> Value {
    let publication = cluster.volume(volume, &bytes.to_string());
    fill(cluster, volume, bytes);
    publication
}

fn add_ratio(budgets: &mut Budgets, what: &str, [usual, strained]: [f64; 2], least: f64) {
    budgets.add(&format!("{what} ({strained:.0} IOPS over {usual:.0})"), strained / usual, Bound::AtLeast(least));
}

fn add_memory(budgets: &mut Budgets, what: &str, cluster: &Cluster) {
    let peak = cluster.nodes().iter().map(|node| memory_bytes(cluster.pid(node), "VmHWM")).max().unwrap();
    budgets.add(&format!("{what}, peak resident MiB of a node"), (peak / MIB) as f64, Bound::AtMost(512.0));
}

/// The medians of rounds in which the two take turns.
fn in_turns(measure: impl Fn(usize) -> f64) -> [f64; 2] {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [0, 1].map(&measure)).collect();
    [0, 1].map(|which| median(rounds.iter().map(|round| round[which]).collect()))
}

/// The volume's blocks and their parity take 70% of the devices. It takes turns with a like one in an empty cluster.
fn full(dir: &Path, budgets: &mut Budgets) {
    eprintln!("overwriting a cluster that is 70% full");
    let ([empty, full], bytes) =
        ([(); 2].map(|()| Cluster::start(dir, None, "--device-size 1Gi")), 4 * 1024 * 70 / 150 * MIB);
    empty.volume("main", &bytes.to_string());
    filled(&full, "main", bytes);
    bench(&full, "main", &format!("{WRITES} --bytes {}", 3 * bytes));
    let round = |_| {
        let fresh = iops(&empty, "main", &format!("{WRITES} --bytes {}", bytes / 6));
        let aged = bench(&full, "main", &format!("{WRITES} --seconds 6"));
        [fresh, real(&aged["iops"]), real(&aged["latency_us"]["p999"]) / 1e3]
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let [fresh, aged, tail_ms] = [0, 1, 2].map(|which| median(rounds.iter().map(|round| round[which]).collect()));
    add_ratio(budgets, "Writes at 70% full, over fresh", [fresh, aged], 0.5);
    budgets.add("Writes at 70% full, p99.9 ms", tail_ms, Bound::AtMost(20.0));
}

/// Each node but the head is down in turn, and returns within the grace period.
fn degraded(dir: &Path, budgets: &mut Budgets) {
    eprintln!("reading with a node down");
    let cluster = Cluster::start(dir, None, "--device-size 1Gi");
    filled(&cluster, "main", 4 * SMALL_BYTES);
    let head = cluster.settled("main", 4 * SMALL_BYTES)["head"].clone();
    let (mut healthy, mut degraded) = (Vec::new(), Vec::new());
    for node in cluster.nodes().iter().filter(|node| head != **node) {
        healthy.push(iops(&cluster, "main", READS));
        cluster.kill(node);
        degraded.push(iops(&cluster, "main", READS));
        cluster.restart();
        wait_until("the cluster is healthy", || cluster.json("status")["health"] == "ok");
        cluster.settled("main", 0);
    }
    add_ratio(budgets, "Reads with a node down, over healthy", [healthy, degraded].map(median), 0.6);
}

fn large(dir: &Path, budgets: &mut Budgets) {
    eprintln!("comparing a volume with one of ten times its size");
    let cluster = Cluster::start(dir, None, "--device-size 2Gi");
    let volumes = [("small", SMALL_BYTES), ("large", 10 * SMALL_BYTES)];
    for (volume, bytes) in volumes {
        filled(&cluster, volume, bytes);
        bench(&cluster, volume, &format!("{WRITES} --bytes {bytes}"));
        cluster.settled(volume, 2 * bytes);
    }
    for (what, flags) in [("Reads", READS.into()), ("Writes", format!("{WRITES} --seconds 10"))] {
        let rates = in_turns(|which| {
            let rate = iops(&cluster, volumes[which].0, &flags);
            cluster.settled(volumes[which].0, 0);
            rate
        });
        add_ratio(budgets, &format!("{what} on a volume ten times larger"), rates, 0.7);
    }
    add_memory(budgets, "With that volume", &cluster);
}

/// One volume holds as much as the others together, and each has a host of its own at depth 32.
fn many(dir: &Path, budgets: &mut Budgets) {
    eprintln!("comparing one busy volume with {MANY}");
    let (cluster, share) = (Cluster::start(dir, None, "--device-size 2Gi"), 8 * MIB);
    let one = vec![filled(&cluster, "one", MANY as u64 * share)];
    let others = (0..MANY).map(|number| filled(&cluster, &format!("other-{number}"), share)).collect();
    let sets = [one, others];
    let rates = in_turns(|which| {
        let span_bytes = share * (MANY / sets[which].len()) as u64;
        let probe =
            as_client(|| Probe::start(sets[which].clone(), Shape { span_bytes, depth: 32, pace: Duration::ZERO }));
        probe.await_all_paths();
        let began = Instant::now();
        let rate = probe.during(|| thread::sleep(Duration::from_secs(10))).len() as f64 / began.elapsed().as_secs_f64();
        drop(probe);
        let is_settled = |volume: &Value| volume["settled"] == true;
        wait_until("the volumes settle", || cluster.json("volume list").as_array().unwrap().iter().all(is_settled));
        rate
    });
    add_ratio(budgets, &format!("Reads and writes on {MANY} volumes, over one"), rates, 0.7);
    add_memory(budgets, "With those volumes", &cluster);
}

fn measure(dir: &Path, parts: &[fn(&Path, &mut Budgets)]) {
    as_server("the figures under strain", || {
        let mut budgets = Budgets::new();
        parts.iter().for_each(|part| part(dir, &mut budgets));
        println!("Random 4 KiB commands at depth 32 under strain, with the cluster on one core:\n\n{budgets}\n");
    });
}

pub(crate) fn run_full(dir: &Path) {
    measure(dir, &[full]);
}

pub(crate) fn run(dir: &Path) {
    measure(dir, &[degraded, large, many]);
}
