//! Speed, and the figures for the budgets, from four-node 2+1 clusters on this machine.
//!
//! It reports and never judges by its exit status, since a busy machine is no fault of the code.

mod claims;
mod cores;
#[path = "../tests/harness/mod.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod harness;
#[path = "../tests/kubernetes"]
#[expect(dead_code, reason = "the tests use the rest")]
mod kubernetes {
    pub(crate) mod csi;
    pub(crate) mod lab;
    pub(crate) mod operator;
    pub(crate) mod rig;
}
#[path = "../tests/machine.rs"]
mod machine;
#[path = "../tests/protection/minio.rs"]
mod minio;
mod pauses;
mod peers;
mod probe;
mod protection;
mod repair;
mod report;
mod scale;
mod services;
#[path = "../tests/site/mod.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod site;
mod snapshots;
mod speed;
mod strain;
mod tables;
mod usage;

use std::{path::PathBuf, thread};

use clap::{Parser, ValueEnum};
use machine::{can_run, skip, tool};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// As in the `varve` executable, since its size classes count.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The memory that grows with the data stored
    Tables,
    /// IOPS, throughput, memory and write amplification
    Speed,
    /// Speed beside fio, SPDK and Ceph
    Peers,
    /// Speed in a cluster that is 70% full
    Full,
    /// Speed with a node down, and with more data or volumes
    Strain,
    /// How long I/O stands still when a node fails or a volume moves
    Pauses,
    /// How fast repair is, and what it costs a client
    Repair,
    /// How long snapshots and clones take, and what they cost writes and reads
    Snapshots,
    /// What encryption costs, and how well ceilings and priorities hold
    Services,
    /// What backups and replication move, and how fast, beside plain transfers to MinIO
    Protection,
    /// How fast the CSI controller provides a volume, and the operator's memory
    Claims,
    /// The control plane with 200 simulated nodes and 20,000 volumes, and with a tenth of them
    Scale,
}

#[derive(Parser)]
struct Args {
    /// What to measure [default: all]
    parts: Vec<Part>,
    /// Where the devices go; they take up to 10 GiB
    #[arg(long, env = "VARVE_BENCH_DIR", default_value = "/dev/shm")]
    dir: PathBuf,
    /// The numbers of volumes on the head, for the pauses
    #[arg(long, value_delimiter = ',', default_value = "1,100")]
    volumes: Vec<usize>,
    /// How much data the cluster holds when it repairs
    #[arg(long, default_value_t = 3072)]
    repair_mib: u64,
    #[command(flatten)]
    turns: peers::Plan,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let Args { parts, dir, volumes, repair_mib, turns, .. } = Args::parse();
    // A probe takes nine sockets for each volume.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let cores = thread::available_parallelism().map_or(0, usize::from);
    println!("Four nodes, 2+1, devices in {}, on a machine with {cores} cores.\n", dir.display());
    for part in Part::value_variants().iter().filter(|part| parts.is_empty() || parts.contains(part)) {
        match part {
            Part::Tables => tables::run(&dir),
            Part::Speed => speed::run(&dir),
            Part::Peers => peers::run(&dir, &turns),
            Part::Full => strain::run_full(&dir),
            Part::Strain => strain::run(&dir),
            Part::Pauses => volumes.iter().for_each(|volumes| pauses::run(&dir, *volumes)),
            Part::Repair => repair::run(&dir, repair_mib * harness::MIB),
            Part::Snapshots => snapshots::run(&dir),
            Part::Services => services::run(&dir),
            Part::Protection => protection::run(&dir),
            Part::Claims => claims::run(),
            Part::Scale => scale::run(),
        }
    }
}
