//! A whole run on a connected volume: the check that it destroys nothing, the timed phase, and the read-back.

use std::{cell::RefCell, time::Duration};

use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use serde::Serialize;

use super::{
    drive::Drive,
    load::{Load, Plan, Tally},
    progress::Phase,
    stamp::{Defect, Stamp, blocks},
};

/// Filesystems and partition tables show themselves within this, however small the span.
const MIN_SCAN_BYTES: u64 = 16 << 20;
/// More would take too long to be done unasked.
const MAX_SCAN_BYTES: u64 = 16 << 30;
const SCAN_COMMAND_BYTES: u32 = 256 << 10;
const SCAN_DEPTH: usize = 8;

/// All but `verified_blocks` concern the timed phase alone.
#[derive(Debug, Serialize)]
pub(super) struct Report {
    pub(super) ops: u64,
    pub(super) bytes: u64,
    pub(super) seconds: f64,
    pub(super) iops: f64,
    pub(super) bytes_per_second: f64,
    pub(super) latency_us: Latency,
    /// The longest time in which no command completed.
    pub(super) longest_pause_ms: f64,
    pub(super) path_switches: u64,
    pub(super) cpu_seconds: f64,
    pub(super) verified_blocks: u64,
    pub(super) seed: u64,
}

#[derive(Debug, Serialize)]
pub(super) struct Latency {
    pub(super) mean: f64,
    pub(super) p50: f64,
    pub(super) p99: f64,
    pub(super) p999: f64,
    pub(super) max: f64,
}

/// With `scan`, nothing is written unless the span holds only zeros and bench's own blocks.
pub(super) async fn run(drive: &Drive, plan: &Plan, scan: bool) -> Result<Report> {
    let identity = drive.host.identity();
    let (most_bytes, most_depth) = (identity.max_transfer_bytes, drive.host.depth());
    ensure!(plan.command_bytes <= most_bytes, "the target takes a --block-size of at most {most_bytes} bytes");
    ensure!(plan.depth <= most_depth, "the target takes a --depth of at most {most_depth}");
    if scan {
        drive.progress.enter(Phase::Scanning);
        refuse_foreign_data(drive, plan.span_bytes().max(MIN_SCAN_BYTES).min(identity.size_bytes)).await?;
    }

    drive.progress.enter(Phase::Running);
    let load = Load::new(drive, plan);
    let (cpu_before, switches_before) = (cpu_time()?, drive.host.switches());
    let seconds = load.run().await?.as_secs_f64();
    let cpu_seconds = (cpu_time()? - cpu_before).as_secs_f64();
    let path_switches = drive.host.switches() - switches_before;

    drive.progress.enter(Phase::Verifying);
    load.read_back().await?;

    let Tally { latencies_ns, longest_pause, verified_blocks } = load.finish();
    let ops = latencies_ns.len();
    let bytes = ops * u64::from(plan.command_bytes);
    let quantile = |quantile| latencies_ns.value_at_quantile(quantile) as f64 / 1e3;
    Ok(Report {
        ops,
        bytes,
        seconds,
        iops: ops as f64 / seconds,
        bytes_per_second: bytes as f64 / seconds,
        latency_us: Latency {
            mean: latencies_ns.mean().round() / 1e3,
            p50: quantile(0.5),
            p99: quantile(0.99),
            p999: quantile(0.999),
            max: quantile(1.0),
        },
        longest_pause_ms: longest_pause.as_secs_f64() * 1e3,
        path_switches,
        cpu_seconds,
        verified_blocks,
        seed: plan.seed,
    })
}

/// Reads every block below `end`: a sample could miss the little that a thin volume holds.
async fn refuse_foreign_data(drive: &Drive, end: u64) -> Result<()> {
    ensure!(
        end <= MAX_SCAN_BYTES,
        "the volume may hold data, and more than {} GiB is too much to check: pass --overwrite, or a smaller --span",
        MAX_SCAN_BYTES >> 30
    );
    let offsets = RefCell::new((0..end).step_by(SCAN_COMMAND_BYTES as usize));
    let next = || offsets.borrow_mut().next();
    let scan = async |_| {
        while let Some(offset) = next() {
            let len = u32::try_from(end - offset).unwrap_or(u32::MAX).min(SCAN_COMMAND_BYTES);
            for (address, block) in blocks(offset, &drive.read(offset, len).await?) {
                if !matches!(Stamp::read(block, address), Ok(_) | Err(Defect::Blank)) {
                    bail!(
                        "the volume holds data that bench did not write, at offset {address}: --overwrite destroys it"
                    );
                }
            }
        }
        Ok(())
    };
    try_join_all((0..SCAN_DEPTH).map(scan)).await.map(drop)
}

fn cpu_time() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok(Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds().try_into()?))
}
