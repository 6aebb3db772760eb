//! `varve bench`: load on a volume, through Varve's own NVMe/TCP host.

mod drive;
mod interrupt;
mod job;
mod load;
mod progress;
mod stamp;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, pin::pin, rc::Rc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::select;
use serde_json::json;
use uuid::Uuid;
use varve_nvme::host::Options;
use varve_proto::v1::Volume;
use varve_reactor::Reactor;
use varve_types::BLOCK_BYTES;

use self::{
    drive::{Access, Drive},
    interrupt::Interrupt,
    job::Report,
    load::{Length, Pattern, Plan},
    progress::Progress,
};
use crate::{
    Globals,
    client::Client,
    commands::parse,
    output::{self, Format},
    size,
};

const HOST_NQN_PREFIX: &str = "nqn.2026-01.io.varve:bench:";
/// How long the head gets to let bench's host in, and to shut it out again.
const HEAD_WAIT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[arg(value_parser = parse::name("volume"), required_unless_present = "nqn")]
    volume: Option<String>,
    /// Load the first namespace of this subsystem, such as one of `varve run export`, instead of a volume
    #[arg(long, value_parser = parse::subsystem, conflicts_with = "volume", requires_all = ["address", "host_nqn"])]
    nqn: Option<String>,
    /// Where that subsystem is served
    #[arg(long, value_name = "IP:PORT", conflicts_with = "volume")]
    address: Option<SocketAddr>,
    /// What the commands do, and in which order
    #[arg(long, default_value = "randread", ignore_case = true)]
    pattern: Pattern,
    /// The size of each command: a multiple of 4 KiB, up to 1 MiB
    #[arg(long, value_name = "SIZE", default_value = "4Ki", value_parser = block_size)]
    block_size: u32,
    /// How many commands are in flight
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    depth: u16,
    /// How long to run
    #[arg(long, default_value = "10", value_parser = seconds)]
    seconds: Duration,
    /// How much to transfer, instead of running for a time
    #[arg(long, value_name = "SIZE", conflicts_with = "seconds", value_parser = size::parse)]
    bytes: Option<u64>,
    /// Use only this much of the volume, from its start [default: all of it]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    span: Option<u64>,
    /// Repeat the addresses of an earlier run [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How long to wait for a path that serves the volume, at the start and after a failure
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    patience: Duration,
    /// Use header and data digests
    #[arg(long)]
    digests: bool,
    /// Read back all that was written; with a reading pattern, require blocks that bench wrote
    #[arg(long)]
    verify: bool,
    /// Write even if other hosts are published or the volume holds data that bench did not write
    #[arg(long)]
    overwrite: bool,
    /// Connect as this host, which is published already, in place of any connection that it has
    #[arg(long, value_name = "NQN", value_parser = parse::nqn)]
    host_nqn: Option<String>,
}

pub(crate) fn run(args: &Args, globals: &Globals) -> Result<()> {
    let interrupt = Interrupt::catch()?;
    let host_nqn = args.host_nqn.clone().unwrap_or_else(|| format!("{HOST_NQN_PREFIX}{}", Uuid::new_v4()));
    let options = Options { digests: args.digests, depth: args.depth.into(), ..Options::new(&host_nqn) };
    let access = Access { options, patience: args.patience };
    let bench = Bench { args, scan: args.is_guarded(), access, reactor: Reactor::new()?, interrupt };
    match (&args.volume, args.nqn.as_ref().zip(args.address)) {
        (Some(volume), _) => on_volume(bench, volume, &host_nqn, globals),
        (None, Some((nqn, address))) => print(globals.output, &bench.measure(&[address], nqn)?),
        (None, None) => bail!("name a volume, or a subsystem with --nqn and --address"),
    }
}

fn on_volume(mut bench: Bench<'_>, name: &str, host_nqn: &str, globals: &Globals) -> Result<()> {
    let (args, client) = (bench.args, Client::connect(globals)?);
    let volume = client.volume(name)?;
    args.refuse_other_hosts(&volume, host_nqn)?;
    // A bad span is refused before anything is published.
    args.plan(volume.size_bytes)?;
    // A volume that has never been opened is blank, unless it is a clone.
    bench.scan &= volume.epoch != 0 || volume.source.is_some();
    bench.access.options.namespace = volume.namespace;
    let name = &volume.name;
    if args.host_nqn.is_some() {
        ensure!(volume.hosts.iter().any(|host| host == host_nqn), "volume {name} is not published to {host_nqn}");
        bench.access.options.keys = client.host_keys(&volume, host_nqn)?;
        return print(globals.output, &bench.measure(&paths(&volume)?, &volume.nqn)?);
    }

    bench.interrupt.check()?;
    // A publication that fails may still have been recorded, so it is withdrawn in any case.
    let outcome = client.publish(name, host_nqn, false, HEAD_WAIT).and_then(|published| {
        ensure!(published.id == volume.id, "volume {name} was replaced while bench started");
        args.refuse_other_hosts(&published, host_nqn)?;
        bench.access.options.keys = client.host_keys(&published, host_nqn)?;
        print(globals.output, &bench.measure(&paths(&published)?, &published.nqn)?)
    });
    let withdrawn = client.unpublish(name, host_nqn, HEAD_WAIT).map(drop).with_context(|| {
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}; and ")).unwrap_or_default();
        format!("{failure}bench may still be published: run `varve volume unpublish {name} --host-nqn {host_nqn}`")
    });
    withdrawn.and(outcome)
}

impl Args {
    fn plan(&self, volume_bytes: u64) -> Result<Plan> {
        let span = self.span.unwrap_or(volume_bytes);
        ensure!(span <= volume_bytes, "--span is larger than the volume, which has {}", size::human(volume_bytes));
        ensure!(span >= self.block_size.into(), "--span is smaller than --block-size");
        ensure!(self.bytes != Some(0), "--bytes must be more than 0");
        Ok(Plan {
            pattern: self.pattern,
            command_bytes: self.block_size,
            depth: self.depth.into(),
            length: self.bytes.map_or(Length::Time(self.seconds), Length::Bytes),
            slots: span / u64::from(self.block_size),
            // Short enough to survive any JSON reader.
            seed: self.seed.unwrap_or_else(|| fastrand::u32(..).into()),
            verify: self.verify,
        })
    }

    /// Whether the run must make sure that it destroys nothing.
    fn is_guarded(&self) -> bool {
        self.pattern.writes() && !self.overwrite
    }

    fn refuse_other_hosts(&self, volume: &Volume, own_nqn: &str) -> Result<()> {
        match volume.hosts.iter().find(|host| *host != own_nqn) {
            Some(host) if self.is_guarded() => bail!(
                "volume {} is published to {host}, whose data bench would destroy: unpublish it, or pass --overwrite",
                volume.name
            ),
            _ => Ok(()),
        }
    }
}

fn block_size(text: &str) -> Result<u32, String> {
    let valid = |bytes: &u32| (1..=1 << 20).contains(bytes) && bytes.is_multiple_of(BLOCK_BYTES);
    u32::try_from(size::parse(text)?).ok().filter(valid).ok_or_else(|| "use a multiple of 4 KiB, up to 1 MiB".into())
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("use a number of seconds above 0")
}

struct Bench<'a> {
    args: &'a Args,
    scan: bool,
    access: Access,
    reactor: Reactor,
    interrupt: Interrupt,
}

impl Bench<'_> {
    fn measure(&self, paths: &[SocketAddr], nqn: &str) -> Result<Report> {
        let (runtime, network) = (self.reactor.runtime(), self.reactor.network());
        let progress = Rc::new(Progress::default());
        let work = async {
            let drive = Drive::connect(runtime.clone(), network, paths, nqn, &self.access, progress.clone()).await?;
            job::run(&drive, &self.args.plan(drive.host.identity().size_bytes)?, self.scan).await
        };
        let supervision = async { Err(progress.show_until(&*runtime, &self.interrupt).await) };
        self.reactor.block_on(async { select(pin!(supervision), pin!(work)).await.factor_first().0 })
    }
}

fn paths(volume: &Volume) -> Result<Vec<SocketAddr>> {
    let paths = volume.exports.iter().map(|export| {
        let address = export.address.parse().ok().zip(export.port.try_into().ok());
        let (ip, port) = address.with_context(|| format!("node {} has no usable NVMe address", export.node))?;
        Ok(SocketAddr::new(ip, port))
    });
    paths.collect()
}

fn print(format: Format, report: &Report) -> Result<()> {
    let Report { ops, bytes, seconds, iops, bytes_per_second, cpu_seconds, verified_blocks, seed, .. } = *report;
    let job::Latency { mean, p50, p99, p999, max } = report.latency_us;
    let for_people = json!({
        "transferred": format!("{} in {ops} commands and {seconds:.2} s", size::human(bytes)),
        "iops": format!("{iops:.0}"),
        "throughput": format!("{:.1} MiB/s", bytes_per_second / f64::from(1 << 20)),
        "latency": format!("mean {mean:.0}, p50 {p50:.0}, p99 {p99:.0}, p99.9 {p999:.0}, max {max:.0} µs"),
        "longest_pause": format!("{:.1} ms, {} path switch(es)", report.longest_pause_ms, report.path_switches),
        "client_cpu": format!("{cpu_seconds:.2} s, {:.1} µs a command", cpu_seconds * 1e6 / ops as f64),
        "verified_blocks": verified_blocks,
        "seed": seed,
    });
    format.print(&serde_json::to_value(report)?, &output::fields(&for_people, &[]))
}
