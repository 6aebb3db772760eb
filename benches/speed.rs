//! Speed, memory and write amplification of a healthy cluster.

use std::{
    path::Path,
    thread,
    time::{Duration, Instant},
};

use comfy_table::Table;
use serde_json::Value;

use crate::{
    harness::{Cluster, MIB, memory_bytes, number},
    report::{Bound, Budgets, real, table},
    usage::cpu_seconds,
};

const VOLUME_BYTES: u64 = 1024 * MIB;
const MEMORY_CAP_BYTES: u64 = 512 * MIB;
const CROWD: usize = 24;
const IDLE_SPAN: Duration = Duration::from_secs(10);

struct Bench {
    cluster: Cluster,
    speeds: Table,
    budgets: Budgets,
    /// What clients have written to the volume `main`.
    written_bytes: u64,
}

impl Bench {
    fn cluster_cpu_seconds(&self) -> f64 {
        self.cluster.pids().into_iter().map(cpu_seconds).sum()
    }

    fn most_memory_mib(&self, field: &str) -> f64 {
        self.cluster.nodes().iter().map(|node| memory_bytes(self.cluster.pid(node), field)).max().unwrap() as f64
            / MIB as f64
    }

    fn speed(&mut self, what: &str, volume: &str, flags: &str) -> Value {
        eprintln!("measuring {what}");
        let before = self.cluster_cpu_seconds();
        let report = self.cluster.bench(volume, flags);
        let micros_per_io = |seconds: f64| format!("{:.1}", seconds * 1e6 / real(&report["ops"]));
        let latency = |key: &str| format!("{:.0}", real(&report["latency_us"][key]));
        self.speeds.add_row([
            what.to_owned(),
            format!("{:.0}", real(&report["iops"])),
            format!("{:.0}", real(&report["bytes_per_second"]) / MIB as f64),
            latency("mean"),
            latency("p99"),
            latency("p999"),
            micros_per_io(self.cluster_cpu_seconds() - before),
            micros_per_io(real(&report["cpu_seconds"])),
        ]);
        report
    }

    /// Writes to `main` and lets it settle. Returns the report, and the device bytes for each client byte.
    fn write_main(&mut self, what: Option<&str>, flags: &str) -> (Value, f64) {
        let before = self.cluster.device_bytes();
        let report = match what {
            Some(what) => self.speed(what, "main", flags),
            None => self.cluster.bench("main", flags),
        };
        self.written_bytes += number(&report["bytes"]);
        self.cluster.settled("main", self.written_bytes);
        let ratio = (self.cluster.device_bytes() - before) as f64 / real(&report["bytes"]);
        (report, ratio)
    }

    fn idle(&mut self, when: &str) {
        eprintln!("measuring an idle node {when}");
        let cpu = || self.cluster.nodes().iter().map(|node| cpu_seconds(self.cluster.pid(node))).collect::<Vec<_>>();
        let (before, started) = (cpu(), Instant::now());
        thread::sleep(IDLE_SPAN);
        let busiest = cpu().iter().zip(before).map(|(after, before)| after - before).fold(0.0, f64::max);
        let percent = 100.0 * busiest / started.elapsed().as_secs_f64();
        self.budgets.add(&format!("Idle node {when}, % of a core"), percent, Bound::AtMost(1.0));
        self.budgets.add(
            &format!("Idle node {when}, resident MiB"),
            self.most_memory_mib("VmRSS"),
            Bound::AtMost(64.0),
        );
    }

    fn full_volume(&mut self) {
        let sequential = format!("--pattern write --block-size 128k --depth 16 --bytes {}", 4 * VOLUME_BYTES);
        let (_, ratio) = self.write_main(Some("128 KiB sequential write, depth 16"), &sequential);
        self.budgets.add("Device bytes per client byte, sequential", ratio, Bound::AtMost(1.7));
        self.speed(
            "128 KiB sequential read, depth 16",
            "main",
            "--pattern read --block-size 128k --depth 16 --seconds 5",
        );

        let random = format!("--pattern randwrite --bytes {}", 3 * VOLUME_BYTES);
        eprintln!("reaching the steady state");
        self.write_main(None, &random);
        let map_bytes = |cluster: &Cluster| real(&cluster.json("volume show main")["map_written_bytes"]);
        let map_before = map_bytes(&self.cluster);
        let (report, ratio) = self.write_main(Some("4 KiB random write, depth 32, steady state"), &random);
        self.budgets.add("4 KiB random writes a second, steady state", real(&report["iops"]), Bound::AtLeast(25_000.0));
        self.budgets.add("Device bytes per client byte, random, steady state", ratio, Bound::AtMost(7.0));
        let percent = 100.0 * 1.5 * (map_bytes(&self.cluster) - map_before) / real(&report["bytes"]);
        self.budgets.add("Map bytes with parity, % of client bytes, steady state", percent, Bound::AtMost(15.0));
        let allocated = real(&self.cluster.json("volume show main")["allocated_bytes"]);
        self.budgets.add(
            "Dead space, % of allocated",
            100.0 * (1.0 - VOLUME_BYTES as f64 / allocated),
            Bound::AtMost(25.0),
        );

        let report = self.speed("4 KiB random read, depth 32", "main", "--pattern randread --seconds 10");
        self.budgets.add("4 KiB random reads a second", real(&report["iops"]), Bound::AtLeast(40_000.0));
        self.speed("4 KiB random read, depth 1", "main", "--pattern randread --depth 1 --seconds 5");
        self.write_main(Some("4 KiB random write, depth 1"), "--pattern randwrite --depth 1 --seconds 5");
        self.cluster.json("volume delete main --force");
    }

    /// Writes scattered over a thin volume hardly ever meet, so nothing needs cleaning.
    fn thin_volume(&mut self) {
        let (bytes, before) = (3 * VOLUME_BYTES, self.cluster.device_bytes());
        self.cluster.volume("thin", "1T");
        self.speed(
            "4 KiB random write, depth 32, before cleaning",
            "thin",
            &format!("--pattern randwrite --bytes {bytes}"),
        );
        let map_bytes = real(&self.cluster.settled("thin", bytes)["map_written_bytes"]);
        let ratio = (self.cluster.device_bytes() - before) as f64 / bytes as f64;
        self.budgets.add("Device bytes per client byte, random, before cleaning", ratio, Bound::AtMost(4.0));
        let percent = 100.0 * 1.5 * map_bytes / bytes as f64;
        self.budgets.add("Map bytes with parity, % of the first 3 GiB written to 1 TiB", percent, Bound::AtMost(15.0));
        self.cluster.json("volume delete thin --force");
    }

    /// Many hosts at once fill every buffer pool, and leave the allocator with the most to give back.
    fn crowd(&self) {
        eprintln!("loading {CROWD} volumes at once");
        let (cluster, names) = (&self.cluster, (0..CROWD).map(|nth| format!("crowd-{nth}")).collect::<Vec<_>>());
        names.iter().for_each(|name| _ = cluster.volume(name, "32M"));
        for pattern in ["write --block-size 1m", "randwrite", "read --block-size 128k"] {
            let flags = &format!("--pattern {pattern} --depth 16 --bytes 32M");
            thread::scope(|scope| names.iter().for_each(|name| _ = scope.spawn(move || cluster.bench(name, flags))));
        }
        names.iter().for_each(|name| _ = cluster.settled(name, 64 * MIB));
    }

    /// The median of five openings after kill -9, each with a like amount to replay.
    fn opening_ms(&self, size: &str, scattered: &str) -> f64 {
        eprintln!("measuring how fast a volume of {size} opens");
        self.cluster.volume("opened", size);
        let report = self.cluster.bench("opened", &format!("--pattern randwrite --bytes {scattered}"));
        self.cluster.settled("opened", number(&report["bytes"]));
        let open = |_| {
            self.cluster.bench("opened", "--pattern randwrite --bytes 4M");
            self.cluster.kill_all();
            self.cluster.restart();
            real(&self.cluster.json("volume show opened")["open_micros"]) / 1e3
        };
        let mut times: Vec<f64> = (0..5).map(open).collect();
        self.cluster.json("volume delete opened --force");
        times.sort_by(f64::total_cmp);
        times[2]
    }
}

pub(crate) fn run(dir: &Path) {
    let mut bench = Bench {
        cluster: Cluster::start(dir, None, &format!("--memory-cap {MEMORY_CAP_BYTES}")),
        speeds: table(&[
            "Work",
            "IOPS",
            "MiB/s",
            "Mean µs",
            "p99 µs",
            "p99.9 µs",
            "Cluster CPU µs per I/O",
            "Client's",
        ]),
        budgets: Budgets::new(),
        written_bytes: 0,
    };
    bench.cluster.volume("main", &VOLUME_BYTES.to_string());
    bench.cluster.settled("main", 0);
    bench.idle("before any load");
    bench.full_volume();
    bench.thin_volume();
    bench.crowd();
    bench.budgets.add(
        "Peak resident MiB of a node",
        bench.most_memory_mib("VmHWM"),
        Bound::AtMost((MEMORY_CAP_BYTES / MIB) as f64),
    );
    bench.idle("after the load");
    let (small, huge) = (bench.opening_ms("1G", "256M"), bench.opening_ms("10T", "2G"));

    println!("{}\n\n{}\n", bench.speeds, bench.budgets);
    println!("Opening after kill -9, without the lease wait: {small:.1} ms at 1 GiB, {huge:.1} ms at 10 TiB.\n");
}
