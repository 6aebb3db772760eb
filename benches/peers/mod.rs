//! Varve beside its peers, in one run in which they take turns. Servers have the first core, and clients the second.

mod chart;
mod contenders;
mod work;

use std::{
    fs,
    path::{Path, PathBuf},
};

use comfy_table::Table;
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use tempfile::TempDir;

use self::{
    chart::Panel,
    contenders::{BareFile, Ceph, Contender, Spdk, Varve, Warm},
    work::{Speed, Stint, WARM_UP_SECONDS, Work},
};
use crate::{
    cores::as_server,
    harness::RawExport,
    report::{Bound, Budgets, median, table},
    usage::split_cpu_seconds,
};

const FIO: &str = "fio on the file";
const RAW: &str = "Varve, raw export";
const CODED: [&str; 3] = ["Varve 2+1", "Varve 2+1, affinity", "Varve 2+1, warm"];
const CEPH: [&str; 2] = ["Ceph 2+1", "Ceph, 3 copies"];
const SPDK_STRICT: &str = "SPDK aio, strict";
const SPDK: [(&str, &str); 3] = [("SPDK aio", "aio"), (SPDK_STRICT, "aio"), ("SPDK uring", "uring")];

#[derive(clap::Args)]
pub(crate) struct Plan {
    /// How many turns each of the peers has at each workload
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The length of such a turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Compare the peers only in --dir, and not also on the disk that holds the build
    #[arg(long)]
    no_disk: bool,
    /// Where to write an SVG of the comparison in --dir
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

struct Turn {
    who: &'static str,
    work: Work,
    speed: Speed,
    /// These three count the warm-up.
    cpu_us_per_io: f64,
    kernel_us_per_io: f64,
    amplification: f64,
}

fn take_turn(who: &'static str, contender: &dyn Contender, work: Work, stint: Stint) -> Turn {
    let spent = || {
        let add = |sum: [f64; 2], more: [f64; 2]| [sum[0] + more[0], sum[1] + more[1]];
        (contender.pids().into_iter().map(split_cpu_seconds).fold([0.0; 2], add), contender.device_bytes())
    };
    contender.prepare(work);
    let (cpu_before, bytes_before) = spent();
    let speed = contender.run(work, stint);
    let ((cpu, bytes), commands) = (spent(), speed.iops * f64::from(WARM_UP_SECONDS + stint.seconds));
    contender.rest();
    let amplification = (bytes - bytes_before) as f64 / (commands * f64::from(work.kib << 10));
    let [user_us, kernel_us_per_io] = [0, 1].map(|mode| (cpu[mode] - cpu_before[mode]) * 1e6 / commands);
    Turn { who, work, speed, cpu_us_per_io: user_us + kernel_us_per_io, kernel_us_per_io, amplification }
}

struct Results(Vec<Turn>);

impl Results {
    fn figures(&self, who: &str, work: Work, figure: fn(&Turn) -> f64) -> Vec<f64> {
        self.0.iter().filter(|turn| turn.who == who && turn.work == work).map(figure).collect()
    }

    fn iops(&self, who: &str, work: Work) -> Option<f64> {
        Some(self.figures(who, work, |turn| turn.speed.iops)).filter(|all| !all.is_empty()).map(median)
    }

    fn table(&self, names: &[&str], work: Work) -> Table {
        let header = [
            "IOPS",
            "Spread",
            "MiB/s",
            "Mean µs",
            "p99 µs",
            "p99.9 µs",
            "CPU µs per I/O",
            "In the kernel",
            "Device bytes",
        ];
        let (name, mut rows) = (work.name(), Vec::new());
        for who in names.iter().filter(|who| self.iops(who, work).is_some()) {
            let (all, of) = (self.figures(who, work, |turn| turn.speed.iops), |it| median(self.figures(who, work, it)));
            let iops = median(all.clone());
            let range = all.iter().copied().fold(0.0, f64::max) - all.iter().copied().fold(f64::MAX, f64::min);
            let known = |figure: f64, is_known: bool| if is_known { format!("{figure:.1}") } else { String::new() };
            let (cpu, amplification) = (of(|turn| turn.cpu_us_per_io), of(|turn| turn.amplification));
            rows.push([
                (*who).to_owned(),
                format!("{iops:.0}"),
                format!("{:.0}%", 100.0 * range / iops),
                format!("{:.0}", iops * f64::from(work.kib) / 1024.0),
                format!("{:.0}", of(|turn| turn.speed.mean_us)),
                format!("{:.0}", of(|turn| turn.speed.p99_us)),
                format!("{:.0}", of(|turn| turn.speed.p999_us)),
                known(cpu, cpu > 0.0),
                known(of(|turn| turn.kernel_us_per_io), cpu > 0.0),
                known(amplification, work.writes() && amplification > 0.5),
            ]);
        }
        let mut table = table(&[&[name.as_str()], &header[..]].concat());
        table.add_rows(rows);
        table
    }

    /// Without fio, which crosses no network and would dwarf the others.
    fn panel(&self, names: &[&'static str], work: Work) -> Panel {
        let (unit, scale) = if work.is_random() { ("IOPS", 1.0) } else { ("MiB/s", f64::from(work.kib) / 1024.0) };
        let bars =
            names.iter().filter(|who| **who != FIO).filter_map(|who| Some((*who, self.iops(who, work)? * scale)));
        Panel { title: format!("{}: {unit}", work.name()), bars: bars.collect() }
    }

    /// At depth 1 the mean latency is the inverse of the rate.
    fn targets(&self) -> Budgets {
        let mut budgets = Budgets::new();
        let spdk = |work| SPDK.iter().filter_map(|(who, _)| self.iops(who, work)).reduce(f64::max);
        let ceph = |work| self.iops(CEPH[0], work);
        let mut rate = |who, work: Work, peer, theirs: Option<f64>, least| {
            if let Some((ours, theirs)) = self.iops(who, work).zip(theirs) {
                budgets.add(&format!("{who} over {peer}: {}", work.name()), ours / theirs, Bound::AtLeast(least));
            }
        };
        [Work::READ, Work::WRITE].into_iter().for_each(|work| rate(RAW, work, "SPDK", spdk(work), 1.0));
        rate(RAW, Work::READ, SPDK_STRICT, self.iops(SPDK_STRICT, Work::READ), 1.0);
        for who in CODED {
            for (work, least) in [(Work::READ, 0.5), (Work::WRITE, 0.4)] {
                rate(who, work, "SPDK", spdk(work), least);
            }
            for (work, least) in
                [(Work::READ, 25.0), (Work::WRITE, 100.0), (Work::LONG_READ, 4.0), (Work::LONG_WRITE, 4.0)]
            {
                rate(who, work, CEPH[0], ceph(work), least);
            }
        }
        for who in CODED {
            for (work, most) in [(Work::ONE_READ, 3.0), (Work::ONE_WRITE, 4.0)] {
                if let Some((ours, theirs)) = self.iops(who, work).zip(spdk(work)) {
                    budgets.add(
                        &format!("{who}, latency over SPDK's: {}", work.name()),
                        theirs / ours,
                        Bound::AtMost(most),
                    );
                }
            }
        }
        budgets
    }
}

fn compare(dir: &Path, &Plan { rounds, seconds, .. }: &Plan) -> (Vec<&'static str>, Results) {
    eprintln!("filling the volumes of Varve and its peers");
    let scratch = TempDir::with_prefix_in("varve-", dir).unwrap();
    let file = scratch.path().join("file");
    let mut contenders: Vec<(_, Box<dyn Contender>)> = vec![(FIO, Box::new(BareFile::create(file.clone())))];
    for (who, back_end) in SPDK {
        match Spdk::start(scratch.path(), &file, back_end, who == SPDK_STRICT) {
            Some(spdk) => contenders.push((who, Box::new(spdk))),
            None => eprintln!("left out {who}: SPDK_BIN names no nvmf_tgt that starts with that back end"),
        }
    }
    contenders.push((RAW, Box::new(RawExport::start(&file, "127.0.0.1", &[]))));
    let [plain, near] = [false, true].map(|node_affinity| Varve::start(dir, node_affinity));
    let coded: [Box<dyn Contender>; 3] = [Box::new(plain), Box::new(near.clone()), Box::new(Warm(near))];
    contenders.extend(CODED.into_iter().zip(coded));
    match Ceph::start(dir) {
        Some(images) => contenders.extend(CEPH.into_iter().zip(images.map(|image| Box::new(image) as _))),
        None => eprintln!("left out Ceph: it is not installed"),
    }

    let stint = Stint { seconds, may_poll: statfs(dir).unwrap().filesystem_type() == TMPFS_MAGIC };
    let mut results = Results(Vec::new());
    for (round, work) in (1..=rounds).flat_map(|round| Work::ALL.map(|work| (round, work))) {
        eprintln!("round {round} of {rounds}: {}", work.name());
        let players = contenders.iter().filter(|(_, contender)| contender.takes_part(work));
        results.0.extend(players.map(|(who, contender)| take_turn(who, &**contender, work, stint)));
    }
    let names: Vec<_> = contenders.iter().map(|(who, _)| *who).collect();
    println!("Beside the peers, with the devices in {}:\n", dir.display());
    Work::ALL.into_iter().for_each(|work| println!("{}\n", results.table(&names, work)));
    (names, results)
}

pub(crate) fn run(dir: &Path, plan: &Plan) {
    as_server("the comparison with peers", || {
        let (names, results) = compare(dir, plan);
        println!("{}\n", results.targets());
        if let Some(file) = &plan.chart {
            fs::write(file, chart::draw(&Work::ALL.map(|work| results.panel(&names, work)))).unwrap();
        }
        if !plan.no_disk {
            compare(Path::new(env!("CARGO_TARGET_TMPDIR")), plan);
        }
    });
}
