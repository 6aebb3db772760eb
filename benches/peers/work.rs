//! The workloads, and the clients that run them. Each client has the second core to itself.

use std::{net::SocketAddr, path::PathBuf, process::Command};

use serde_json::Value;

use crate::{
    cores::client_command,
    harness::{HOST, VARVE, stdout},
    report::real,
};

/// Untimed.
pub(super) const WARM_UP_SECONDS: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Work {
    /// fio, SPDK and Varve have the same words for these.
    pub(super) pattern: &'static str,
    pub(super) kib: u32,
    pub(super) depth: u32,
}

impl Work {
    pub(super) const READ: Self = Self { pattern: "randread", kib: 4, depth: 32 };
    pub(super) const WRITE: Self = Self { pattern: "randwrite", ..Self::READ };
    pub(super) const ONE_READ: Self = Self { depth: 1, ..Self::READ };
    pub(super) const ONE_WRITE: Self = Self { depth: 1, ..Self::WRITE };
    pub(super) const LONG_READ: Self = Self { pattern: "read", kib: 128, depth: 16 };
    pub(super) const LONG_WRITE: Self = Self { pattern: "write", ..Self::LONG_READ };
    pub(super) const ALL: [Self; 6] =
        [Self::READ, Self::WRITE, Self::ONE_READ, Self::ONE_WRITE, Self::LONG_READ, Self::LONG_WRITE];

    pub(super) fn writes(self) -> bool {
        self.pattern.ends_with("write")
    }

    pub(super) fn is_random(self) -> bool {
        self.pattern.starts_with("rand")
    }

    pub(super) fn name(self) -> String {
        let (order, what) = (["sequential", "random"], ["read", "write"]);
        let (order, what) = (order[usize::from(self.is_random())], what[usize::from(self.writes())]);
        format!("{} KiB {order} {what}, depth {}", self.kib, self.depth)
    }
}

/// What a client saw.
#[derive(Clone, Copy)]
pub(super) struct Speed {
    pub(super) iops: f64,
    pub(super) mean_us: f64,
    pub(super) p99_us: f64,
    pub(super) p999_us: f64,
}

/// The terms of one turn.
#[derive(Clone, Copy)]
pub(super) struct Stint {
    pub(super) seconds: u32,
    /// Whether the client may poll. Beside a disk it may not: the kernel ends a durable write on the core that takes the
    /// disk's interrupts, and would wait there for the poller's time slice to end.
    pub(super) may_poll: bool,
}

pub(super) fn spdk_program(name: &str) -> Option<PathBuf> {
    std::env::var_os("SPDK_BIN").map(|folder| PathBuf::from(folder).join(name))
}

/// `length` is a flag of `varve bench`.
pub(super) fn varve_bench(address: SocketAddr, nqn: &str, Work { pattern, kib, depth }: Work, length: &str) -> Value {
    let flags = format!(
        "-o json bench --nqn {nqn} --address {address} --host-nqn {HOST} --overwrite --pattern {pattern} \
         --block-size {kib}k --depth {depth} {length}"
    );
    serde_json::from_str(&stdout(&mut client_command(VARVE, &flags))).unwrap()
}

/// With SPDK's client if it is there, since that one is not ours.
pub(super) fn over_nvme(address: SocketAddr, nqn: &str, work: Work, Stint { seconds, may_poll }: Stint) -> Speed {
    let Some(program) = spdk_program("spdk_nvme_perf").filter(|_| may_poll) else {
        varve_bench(address, nqn, work, &format!("--seconds {WARM_UP_SECONDS}"));
        let report = varve_bench(address, nqn, work, &format!("--seconds {seconds}"));
        let [mean_us, p99_us, p999_us] = ["mean", "p99", "p999"].map(|key| real(&report["latency_us"][key]));
        return Speed { iops: real(&report["iops"]), mean_us, p99_us, p999_us };
    };
    let (Work { pattern, depth, .. }, bytes, ip, port) = (work, work.kib << 10, address.ip(), address.port());
    let flags =
        format!("--no-huge -s 512 -c 0x2 -q {depth} -o {bytes} -w {pattern} -a {WARM_UP_SECONDS} -t {seconds} -L");
    let path = format!("trtype:TCP adrfam:IPv4 traddr:{ip} trsvcid:{port} subnqn:{nqn} hostnqn:{HOST}");
    let report = stdout(client_command(program, &flags).args(["-r", &path]));
    let figure = |label: &str, column: usize| {
        let line = report.lines().find(|line| line.trim_start().starts_with(label));
        let word = line.and_then(|line| line.split_once(':')?.1.split_whitespace().nth(column));
        word.and_then(|word| word.trim_end_matches("us").parse().ok()).unwrap_or_else(|| panic!("no {label}: {report}"))
    };
    Speed {
        iops: figure("Total", 0),
        mean_us: figure("Total", 2),
        p99_us: figure("99.00000%", 0),
        p999_us: figure("99.90000%", 0),
    }
}

/// The caller adds the engine, what it works on, and for how long.
pub(super) fn fio(Work { pattern, kib, depth }: Work) -> Command {
    let flags = format!("--name=job --output-format=json --direct=1 --rw={pattern} --bs={kib}k --iodepth={depth}");
    client_command("fio", &format!("{flags} --norandommap --randrepeat=0 --lat_percentiles=1"))
}

pub(super) fn time_fio(mut fio: Command, work: Work, Stint { seconds, .. }: Stint) -> Speed {
    fio.args(["--time_based", &format!("--ramp_time={WARM_UP_SECONDS}"), &format!("--runtime={seconds}")]);
    let report: Value = serde_json::from_str(&stdout(&mut fio)).unwrap();
    let job = &report["jobs"][0][if work.writes() { "write" } else { "read" }];
    let [p99_us, p999_us] = ["99.000000", "99.900000"].map(|key| real(&job["lat_ns"]["percentile"][key]) / 1e3);
    Speed { iops: real(&job["iops"]), mean_us: real(&job["lat_ns"]["mean"]) / 1e3, p99_us, p999_us }
}
