//! How fast a dead node's shards are rebuilt, and what that does to a client's latency.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{
    harness::{Cluster, MIB, number, wait_until},
    probe::{Probe, Shape},
    report::{Bound, Budgets},
};

/// How long the latencies are taken that repair is compared with.
const BASELINE_SPAN: Duration = Duration::from_secs(5);
const CLIENT_DEPTH: usize = 4;

/// A cluster with one full volume.
struct Bench {
    cluster: Cluster,
    publication: Value,
}

impl Bench {
    fn new(dir: &Path, data_bytes: u64) -> Self {
        let cluster = Cluster::start(dir, None, &format!("--device-size {}", data_bytes.max(256 * MIB)));
        let publication = cluster.volume("main", &data_bytes.to_string());
        cluster.bench("main", &format!("--pattern write --block-size 128k --depth 16 --bytes {data_bytes}"));
        cluster.settled("main", data_bytes);
        Self { cluster, publication }
    }

    fn list(&self, things: &str) -> Vec<Value> {
        serde_json::from_value(self.cluster.json(&format!("{things} list"))).unwrap()
    }

    /// Kills a node that is not the head, and returns the id of its device.
    fn kill_a_node(&self) -> String {
        let head = self.cluster.json("volume show main")["head"].clone();
        let device = self.list("device").into_iter().find(|device| device["node"] != head).unwrap();
        self.cluster.kill(device["node"].as_str().unwrap());
        wait_until("the cluster is degraded", || self.cluster.json("status")["health"] == "degraded");
        device["id"].as_str().unwrap().into()
    }

    /// Ends the grace period, and returns the MiB a second that are rebuilt from then until repair has finished.
    fn repair(&self, device: &str) -> f64 {
        let started = Instant::now();
        // One process waits. Starting one for each look would take a core from the client that is being timed.
        let rebuilt_bytes = number(&self.cluster.json(&format!("device fail {device} --wait"))["done_bytes"]);
        rebuilt_bytes as f64 / MIB as f64 / started.elapsed().as_secs_f64()
    }
}

pub(crate) fn run(dir: &Path, data_bytes: u64) {
    let mut budgets = Budgets::new();
    eprintln!("measuring repair on an idle cluster");
    let bench = Bench::new(dir, data_bytes);
    budgets.add("Rebuilt MiB/s, otherwise idle", bench.repair(&bench.kill_a_node()), Bound::AtLeast(300.0));
    drop(bench);

    eprintln!("measuring a client during repair");
    let bench = Bench::new(dir, data_bytes);
    let shape = Shape { span_bytes: data_bytes, depth: CLIENT_DEPTH, pace: Duration::ZERO };
    let probe = Probe::start(vec![bench.publication.clone()], shape);
    let p99_us = |events: &mut dyn FnMut()| probe.during(events).value_at_quantile(0.99);
    probe.await_all_paths();
    let usual = p99_us(&mut || thread::sleep(BASELINE_SPAN));
    let device = bench.kill_a_node();
    let degraded = p99_us(&mut || thread::sleep(BASELINE_SPAN));
    let mut rate = 0.0;
    let repairing = p99_us(&mut || rate = bench.repair(&device));
    budgets.add("Client p99 during repair, over the usual", repairing as f64 / usual as f64, Bound::AtMost(2.0));

    println!("Repair of one node, with {} MiB of data in the cluster:\n\n{budgets}\n", data_bytes / MIB);
    println!(
        "The p99 of 4 KiB reads and writes at depth {CLIENT_DEPTH} was {usual} µs as usual, {degraded} µs with a node \
         down, and {repairing} µs during repair, which then ran at {rate:.0} MiB/s.\n"
    );
}
