//! What encryption costs, and how well ceilings and priorities hold.

use std::{path::Path, thread};

use serde_json::Value;

use crate::{
    harness::{Cluster, MIB},
    report::{Bound, Budgets, median, real},
};

const VOLUME_BYTES: u64 = 256 * MIB;
const ROUNDS: usize = 7;
const RANDOM_READS: &str = "--pattern randread --depth 32";
const RANDOM_WRITES: &str = "--pattern randwrite --depth 32";

fn filled(cluster: &Cluster, name: &str, flags: &str, head: &str) {
    cluster.json(&format!("volume create {name} --size {VOLUME_BYTES} {flags}"));
    cluster.json(&format!("volume migrate {name} --to {head}"));
    cluster.json(&format!("volume publish {name} --host-nqn {}", crate::harness::HOST));
    cluster.bench(name, &format!("--pattern write --block-size 128k --depth 16 --bytes {VOLUME_BYTES}"));
    cluster.settled(name, VOLUME_BYTES);
}

fn together<const N: usize>(cluster: &Cluster, jobs: [(&str, String); N]) -> [Value; N] {
    thread::scope(|scope| {
        jobs.map(|(volume, flags)| scope.spawn(move || cluster.bench(volume, &flags))).map(|job| job.join().unwrap())
    })
}

/// The two take turns, and each figure is the median of the rounds' ratios.
fn encryption(cluster: &Cluster, budgets: &mut Budgets) {
    eprintln!("comparing an encrypted volume with a plain one");
    [("plain", ""), ("sealed", "--encrypt")].iter().for_each(|(name, flags)| filled(cluster, name, flags, "node-1"));
    for (what, flags) in [
        ("reads", format!("{RANDOM_READS} --seconds 2")),
        ("writes", format!("{RANDOM_WRITES} --bytes {VOLUME_BYTES}")),
    ] {
        let iops = |volume| {
            let report = cluster.bench(volume, &flags);
            cluster.settled(volume, 0);
            real(&report["iops"])
        };
        let costs =
            (0..ROUNDS).map(|_| ["plain", "sealed"].map(iops)).map(|[plain, sealed]| 100.0 * (1.0 - sealed / plain));
        budgets.add(
            &format!("Encryption's cost, % of 4 KiB random {what}"),
            median(costs.collect()),
            Bound::AtMost(15.0),
        );
    }
    cluster.json("volume delete sealed --force");
}

fn ceilings(cluster: &Cluster, budgets: &mut Budgets) {
    eprintln!("pressing against ceilings");
    let mut note = |what: &str, found: f64, ceiling: u64| {
        budgets.add(
            &format!("{what}, % off its ceiling"),
            (100.0 * found / ceiling as f64 - 100.0).abs(),
            Bound::AtMost(5.0),
        );
    };
    cluster.json("volume set plain --max-iops 5000");
    note("A volume at 5,000 IOPS", real(&cluster.bench("plain", "--pattern randrw --seconds 10")["iops"]), 5000);
    cluster.json("volume set plain --max-iops 0 --max-write-throughput 50M");
    let report = cluster.bench("plain", "--pattern write --block-size 128k --seconds 10");
    note("A volume at 50 MiB/s", real(&report["bytes_per_second"]), 50 * MIB);
    cluster.json("volume set plain --max-write-throughput 0");

    cluster.json("pool create tenant");
    [("a", "node-2"), ("b", "node-3")].iter().for_each(|(name, head)| filled(cluster, name, "--pool tenant", head));
    cluster.json("pool set tenant --total-iops 8000");
    let load = || format!("{RANDOM_READS} --seconds 30");
    let both = together(cluster, [("a", load()), ("b", load())]);
    note("A pool at 8,000 IOPS on two heads", both.iter().map(|report| real(&report["iops"])).sum(), 8000);
    note("The same with one of them idle", real(&cluster.bench("a", &load())["iops"]), 8000);
}

/// Both have the same head. The neighbour starts first and ends last.
fn priority(cluster: &Cluster, budgets: &mut Budgets) {
    eprintln!("measuring a volume beside a noisy neighbour");
    filled(cluster, "urgent", "--priority high", "node-1");
    for (what, pattern) in [("read", "randread"), ("write", "randwrite")] {
        let p99 = |report: &Value| real(&report["latency_us"]["p99"]);
        let probe = || ("urgent", format!("--pattern {pattern} --depth 1 --seconds 3"));
        let round = |_| {
            let [quiet] = together(cluster, [probe()]);
            let [_, beside] =
                together(cluster, [("plain", "--pattern randrw --depth 128 --seconds 4".into()), probe()]);
            cluster.settled("plain", 0);
            p99(&beside) / p99(&quiet)
        };
        let figure = format!("High priority's {what} p99 beside a saturating neighbour, over its quiet one");
        budgets.add(&figure, median((0..5).map(round).collect()), Bound::AtMost(3.0));
    }
}

pub(crate) fn run(dir: &Path) {
    let (cluster, mut budgets) = (Cluster::start(dir, None, "--device-size 1536Mi"), Budgets::new());
    [encryption, ceilings, priority].iter().for_each(|part| part(&cluster, &mut budgets));
    println!("Encryption, ceilings and priority:\n\n{budgets}\n");
}
