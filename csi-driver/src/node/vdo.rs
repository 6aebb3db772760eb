//! dm-vdo on top of a volume, for compression and deduplication on the worker.
//!
//! Its device is named after the volume, so it is found again with no record. [`crate::reduction`] has the sizes.

use std::{path::Path, process::Command, time::Duration};

use tokio::time::{Instant, sleep};
use tonic::Status;
use varve_probe::{OpenDevice, ProbeError};
use varve_types::{BLOCK_BYTES, VolumeId};

use super::{
    blocking,
    device::{Device, attribute, children},
    tools::{load_module, run},
};
use crate::reduction::{MOST_FIRST_SLABS, slab_bits, vdo_inner};

const BLOCK: u64 = BLOCK_BYTES as u64;
const MAGIC: &[u8] = b"dmvdo001";
/// In its first block: the number of its superblock. In that: its inner and then its outer size, in blocks.
const SUPERBLOCK_AT: usize = 80;
const SIZES_AT: usize = 60;
const RECOVERY_DEADLINE: Duration = Duration::from_secs(60);
/// 32 MiB of its map are cached, and written back at the slowest pace that it allows.
const TUNING: &str = "8192 16380 maxDiscard 1024";

/// Whether the worker's kernel has it. This loads nothing.
pub(super) fn is_available() -> bool {
    Path::new("/sys/module/dm_vdo").exists()
        || Command::new("modprobe").args(["--dry-run", "dm-vdo"]).output().is_ok_and(|output| output.status.success())
}

fn name(volume: VolumeId) -> String {
    format!("varve-{volume}")
}

pub(super) fn find(volume: VolumeId) -> Option<Device> {
    children("/sys/block").find(|dir| attribute(dir, "dm/name") == name(volume)).and_then(Device::at)
}

/// The worker's udev cannot answer a container.
async fn dmsetup(arguments: &[&str]) -> Result<String, Status> {
    run("dmsetup", ["--noudevsync", "--noudevrules"].iter().chain(arguments).map(AsRef::as_ref)).await
}

pub(super) async fn format(below: &Device) -> Result<(), Status> {
    let slab_bits = slab_bits(below.size_bytes());
    let size = format!("--logical-size={}K", vdo_inner(below.size_bytes()) >> 10);
    let flags = ["--force", "--uds-memory-size=0.25", &size, &format!("--slab-bits={slab_bits}")];
    run("vdoformat", flags.iter().map(AsRef::as_ref).chain([below.path.as_os_str()])).await.map(drop)
}

/// In blocks, inner first. The kernel opens it with no others. `None` if the device holds something else.
fn stored_sizes(path: &Path) -> Result<Option<[u64; 2]>, ProbeError> {
    let number =
        |block: &[u8], at: usize| block.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |it| u64::from_le_bytes(*it));
    let device = OpenDevice::open_to_read(path)?;
    let first = device.read_at(0, BLOCK_BYTES as usize)?;
    let superblock = number(&first, SUPERBLOCK_AT);
    if !first.starts_with(MAGIC) || superblock >= device.size_bytes() / BLOCK {
        return Ok(None);
    }
    let superblock = device.read_at(superblock * BLOCK, BLOCK_BYTES as usize)?;
    Ok(Some([number(&superblock, SIZES_AT), number(&superblock, SIZES_AT + 8)]))
}

pub(super) async fn open(
    volume: VolumeId,
    below: &Device,
    compresses: bool,
    deduplicates: bool,
) -> Result<Device, Status> {
    if let Some(top) = find(volume).filter(|top| top.is_above(below)) {
        return Ok(top);
    }
    // One may be left on a device that was taken away by force.
    close(volume).await?;
    let path = below.path.clone();
    let sizes = blocking(move || stored_sizes(&path)).await.map_err(|error| Status::unavailable(error.to_string()))?;
    let [inner, outer] =
        sizes.ok_or_else(|| Status::failed_precondition("the volume is left as it is: it does not hold dm-vdo"))?;
    let [compression, deduplication] = [compresses, deduplicates].map(|is_on| if is_on { "on" } else { "off" });
    let (sectors, sector_bytes) =
        (inner.saturating_mul(BLOCK / 512), attribute(&below.dir, "queue/logical_block_size"));
    let table = format!(
        "0 {sectors} vdo V4 {} {outer} {sector_bytes} {TUNING} compression {compression} deduplication {deduplication}",
        below.path.display()
    );
    if !Path::new("/sys/module/dm_vdo").exists() {
        load_module("dm-vdo").await?;
    }
    dmsetup(&["create", &name(volume), "--table", &table]).await?;
    find(volume).ok_or_else(|| Status::unavailable("the dm-vdo device has not appeared"))
}

/// Brings it to the size that the volume under it allows.
pub(super) async fn grow(volume: VolumeId, below: &Device, top: &Device) -> Result<(), Status> {
    let (name, inner_bytes) = (name(volume), vdo_inner(below.size_bytes()));
    if inner_bytes <= top.size_bytes() {
        return Ok(());
    }
    // It cannot grow while it recovers from a crash, as a snapshot of a busy volume has it do.
    let deadline = Instant::now() + RECOVERY_DEADLINE;
    while let status = dmsetup(&["status", &name]).await?
        && !status.contains(" normal ")
    {
        if Instant::now() > deadline {
            return Err(Status::unavailable(format!("dm-vdo cannot grow now: {}", status.trim())));
        }
        sleep(Duration::from_millis(250)).await;
    }
    let before = dmsetup(&["table", &name]).await?;
    let [start, _, kind, version, device, present, rest @ ..] = &before.split_whitespace().collect::<Vec<_>>()[..]
    else {
        return Err(Status::internal(format!("dm-vdo has the table {before:.200?}")));
    };
    let (sectors, outer, rest) = (inner_bytes / 512, (below.size_bytes() / BLOCK).to_string(), rest.join(" "));
    let table = |outer: &str| format!("{start} {sectors} {kind} {version} {device} {outer} {rest}");
    if let Err(status) = dmsetup(&["reload", &name, "--table", &table(&outer)]).await {
        // It takes no less than a slab, and the margin between the two sizes covers that much.
        let gain = below.size_bytes().saturating_sub(present.parse::<u64>().unwrap_or(0).saturating_mul(BLOCK));
        if gain > (below.size_bytes() / (MOST_FIRST_SLABS / 2)).max(128 << 20) + (160 << 20) {
            return Err(status);
        }
        dmsetup(&["reload", &name, "--table", &table(present)]).await?;
    }
    let outcome = dmsetup(&["resume", &name]).await.map(drop);
    if outcome.is_err() {
        // It would stay suspended.
        dmsetup(&["reload", &name, "--table", before.trim()]).await?;
        dmsetup(&["resume", &name]).await?;
    }
    outcome
}

pub(super) async fn close(volume: VolumeId) -> Result<(), Status> {
    match find(volume) {
        Some(_) => dmsetup(&["remove", "--retry", &name(volume)]).await.map(drop),
        None => Ok(()),
    }
}
