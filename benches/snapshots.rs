//! How long snapshots and clones take, and what they cost a volume's hosts.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use crate::{
    harness::{Cluster, MIB},
    probe::{Probe, Shape},
    report::{Bound, Budgets, median, real},
};

const SIZES: [(&str, u64); 2] = [("small", 16 * MIB), ("large", 1024 * MIB)];
const TIMED: usize = 15;
const LAYERS: u64 = 200;
const DEEP_BYTES: u64 = 256 * MIB;
const READ_ROUNDS: usize = 5;

/// With the start of the process and its handshake.
fn millis(cluster: &Cluster, line: &str) -> f64 {
    let began = Instant::now();
    cluster.json(line);
    began.elapsed().as_secs_f64() * 1e3
}

fn fill(cluster: &Cluster, volume: &str, bytes: u64) {
    cluster.bench(volume, &format!("--pattern write --block-size 128k --depth 16 --bytes {bytes}"));
}

fn time_commands(cluster: &Cluster, budgets: &mut Budgets, (volume, bytes): (&str, u64)) {
    eprintln!("timing snapshots and clones of the {volume} volume");
    let publication = cluster.volume(volume, &bytes.to_string());
    fill(cluster, volume, bytes);
    let probe = Probe::start(vec![publication], Shape { span_bytes: bytes, depth: 1, pace: Duration::from_millis(1) });
    probe.await_all_paths();
    let (mut snapshots, mut clones, mut pauses) = (Vec::new(), Vec::new(), Vec::new());
    for number in 0..TIMED {
        thread::sleep(Duration::from_millis(200));
        let name = format!("{volume}-{number}");
        let latencies = probe.during(|| snapshots.push(millis(cluster, &format!("snapshot create {volume} {name}"))));
        pauses.push(latencies.max() as f64 / 1e3);
        clones.push(millis(cluster, &format!("volume create {name} --from-snapshot {name}")));
    }
    let size = format!("{} MiB", bytes / MIB);
    budgets.add(&format!("Snapshot of {size}, median ms"), median(snapshots), Bound::AtMost(100.0));
    budgets.add(&format!("Clone of {size}, median ms"), median(clones), Bound::AtMost(100.0));
    budgets.add(
        &format!("Slowest command during a snapshot of {size}, median ms"),
        median(pauses),
        Bound::AtMost(10.0),
    );
}

/// Both volumes get the same writes, and only one has a snapshot after each batch.
fn compare_reads(cluster: &Cluster, budgets: &mut Budgets) {
    eprintln!("taking {LAYERS} snapshots");
    let volumes = ["flat", "deep"];
    for volume in volumes {
        cluster.volume(volume, &DEEP_BYTES.to_string());
        fill(cluster, volume, DEEP_BYTES);
    }
    for layer in 0..LAYERS {
        for volume in volumes {
            cluster.bench(volume, &format!("--pattern randwrite --block-size 4k --depth 16 --bytes {MIB}"));
        }
        cluster.json(&format!("snapshot create deep deep-{layer}"));
    }
    for volume in volumes {
        cluster.settled(volume, DEEP_BYTES + LAYERS * MIB);
    }
    let iops =
        |volume| real(&cluster.bench(volume, "--pattern randread --block-size 4k --depth 32 --seconds 2")["iops"]);
    // The first round warms the cache.
    let rounds: Vec<_> = (0..=READ_ROUNDS).map(|_| volumes.map(iops)).collect();
    let ratio = median(rounds[1..].iter().map(|[flat, deep]| deep / flat).collect());
    budgets.add(&format!("Warm reads through {LAYERS} snapshots, over none"), ratio, Bound::AtLeast(0.9));
}

pub(crate) fn run(dir: &Path) {
    let mut budgets = Budgets::new();
    let cluster = Cluster::start(dir, None, "--device-size 1536Mi");
    SIZES.into_iter().for_each(|size| time_commands(&cluster, &mut budgets, size));
    compare_reads(&cluster, &mut budgets);
    println!("Snapshots and clones:\n\n{budgets}\n");
}
