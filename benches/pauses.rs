//! How long I/O stands still when a node fails or volumes move: the longest that any command of any volume takes.

use std::{fs, path::Path, thread, time::Duration};

use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::{
    harness::{Cluster, MIB, wait_until},
    probe::{KEEP_ALIVE, Probe, Shape},
    report::{Bound, Budgets},
};

const HEAD: &str = "node-1";
const SPAN_BYTES: u64 = 4 * MIB;
/// Covers what the cluster does once it knows of a change, such as taking new journal sets.
const AFTERMATH: Duration = Duration::from_secs(3);
const CONCURRENT_MOVES: usize = 8;

const HEAD_DIES_MS: f64 = 3000.0;
const ANOTHER_NODE_MS: f64 = 250.0;
const PLANNED_MOVE_MS: f64 = 500.0;

struct Bench {
    probe: Probe,
    cluster: Cluster,
}

impl Bench {
    fn volumes(&self) -> Vec<Value> {
        serde_json::from_value(self.cluster.json("volume list")).unwrap()
    }

    /// Moves each volume to the node that `destination` picks for it.
    fn migrate(&self, destination: impl Fn(&Value) -> &str + Sync) {
        let migrate = |volume: &Value| {
            let (name, node) = (volume["name"].as_str().unwrap(), destination(volume));
            if volume["head"] != node {
                self.cluster.json(&format!("volume migrate {name} --to {node}"));
            }
        };
        let volumes = self.volumes();
        thread::scope(|scope| {
            for share in volumes.chunks(volumes.len().div_ceil(CONCURRENT_MOVES)) {
                scope.spawn(|| share.iter().for_each(migrate));
            }
        });
    }

    fn await_calm(&self) {
        wait_until("the cluster is healthy", || self.cluster.json("status")["health"] == "ok");
        self.probe.await_all_paths();
    }

    fn pause_ms(&self, events: impl FnOnce()) -> f64 {
        let latencies_us = self.probe.during(|| {
            events();
            thread::sleep(AFTERMATH);
        });
        latencies_us.max() as f64 / 1e3
    }

    fn gather_heads(&self) {
        self.await_calm();
        self.migrate(|_| HEAD);
        self.await_calm();
        thread::sleep(AFTERMATH);
        assert!(self.volumes().iter().all(|volume| volume["head"] == HEAD), "volumes have left {HEAD} by themselves");
    }

    /// The pauses when `node` gets `signal`, and when it returns.
    fn outage_ms(&self, node: &str, signal: Signal) -> [f64; 2] {
        eprintln!("measuring the pause when {node} gets {signal}");
        self.gather_heads();
        let pid = self.cluster.pid(node);
        let leaving = self.pause_ms(|| {
            kill(pid, signal).unwrap();
            wait_until("the node is offline", || self.cluster.json(&format!("node show {node}"))["state"] == "offline");
        });
        let returning = self.pause_ms(|| {
            if signal == Signal::SIGSTOP {
                kill(pid, Signal::SIGCONT).unwrap();
            } else {
                wait_until("it exits", || fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty());
                self.cluster.restart();
            }
            self.await_calm();
        });
        [leaving, returning]
    }
}

fn first_standby(volume: &Value) -> &str {
    let mut exports = volume["paths"].as_array().unwrap().iter().map(|path| path["node"].as_str().unwrap());
    exports.find(|node| volume["head"] != *node).unwrap()
}

pub(crate) fn run(dir: &Path, volumes: usize) {
    let cluster = Cluster::start(dir, None, "");
    let fill = |index| {
        let name = format!("v{index}");
        let publication = cluster.volume(&name, "1G");
        cluster.bench(&name, &format!("--pattern write --block-size 128k --bytes {SPAN_BYTES}"));
        publication
    };
    // All volumes together get up to 2,000 commands a second, which leaves the processor to the cluster.
    let pace = Duration::from_micros(500) * u32::try_from(volumes).unwrap();
    let probe = Probe::start((0..volumes).map(fill).collect(), Shape { span_bytes: SPAN_BYTES, depth: 1, pace });
    let bench = Bench { probe, cluster };

    let mut budgets = Budgets::new();
    let mut add = |what: &str, pause_ms, most| budgets.add(&format!("{what}, ms"), pause_ms, Bound::AtMost(most));
    let mut returns_ms: f64 = 0.0;
    let mut worst_ms = |nodes: &[String], signal| {
        let pauses: Vec<_> = nodes.iter().map(|node| bench.outage_ms(node, signal)).collect();
        returns_ms = pauses.iter().map(|[_, returning]| *returning).fold(returns_ms, f64::max);
        pauses.iter().map(|[leaving, _]| *leaving).fold(0.0, f64::max)
    };
    let nodes = bench.cluster.nodes();
    let (head, others) = nodes.split_at(1);
    add("Head killed", worst_ms(head, Signal::SIGKILL), HEAD_DIES_MS);
    add("Head frozen", worst_ms(head, Signal::SIGSTOP), HEAD_DIES_MS + KEEP_ALIVE.as_secs_f64() * 1e3);
    // Not every node holds a given volume's journal. One volume needs each in turn, and many need only one.
    let others = if volumes < 10 { others } else { &others[..1] };
    add("Another node killed", worst_ms(others, Signal::SIGKILL), ANOTHER_NODE_MS);
    add("Another node frozen", worst_ms(others, Signal::SIGSTOP), ANOTHER_NODE_MS);
    add("Planned move, by SIGTERM", worst_ms(head, Signal::SIGTERM), PLANNED_MOVE_MS);
    bench.gather_heads();
    let usual_ms = bench.pause_ms(|| {});
    add("Planned move, by `volume migrate`", bench.pause_ms(|| bench.migrate(first_standby)), PLANNED_MOVE_MS);
    println!("The longest pause, with {volumes} volume(s) on the head:\n\n{budgets}\n");
    println!("It was {usual_ms:.0} ms while nothing happened, and {returns_ms:.0} ms while a node returned.\n");
}
