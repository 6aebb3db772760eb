//! The cleaner at work on a cluster that has little room for it.

use std::path::Path;

use crate::{
    harness::{Cluster, HOST, MIB, memory_bytes, number},
    host::Host,
};

const RAW_BYTES: u64 = 4 * 256 * MIB;
/// With its parity, 70% of the devices.
const VOLUME_BYTES: u64 = 478 * MIB;
const MEMORY_CAP_BYTES: u64 = 128 * MIB;

/// Some 30 GB pass through the devices, which is better spent on memory than on a disk.
fn scratch() -> std::path::PathBuf {
    let shm = Path::new("/dev/shm");
    let roomy = nix::sys::statvfs::statvfs(shm).is_ok_and(|fs| fs.blocks_available() * fs.block_size() > 2 * RAW_BYTES);
    if roomy { shm.into() } else { std::env::temp_dir() }
}

#[test]
fn ten_random_overwrites_at_70_percent_full_lose_nothing_and_stay_in_bounds() {
    let cluster = Cluster::start(&scratch(), None, &format!("--device-size 256Mi --memory-cap {MEMORY_CAP_BYTES}"));
    let publication = cluster.volume("full", &VOLUME_BYTES.to_string());
    cluster.bench("full", &format!("--pattern write --block-size 128k --bytes {VOLUME_BYTES} --verify"));
    cluster.settled("full", VOLUME_BYTES);
    assert!(number(&cluster.json("status")["used_bytes"]) * 100 >= RAW_BYTES * 70);

    // Each pass fails on a refused write, and checks the newest version of each block that it wrote.
    for seed in 1..=10 {
        let report =
            cluster.bench("full", &format!("--pattern randwrite --bytes {VOLUME_BYTES} --seed {seed} --verify"));
        assert!(number(&report["verified_blocks"]) > VOLUME_BYTES / 4096 / 2);
    }
    let shown = cluster.settled("full", 11 * VOLUME_BYTES);
    assert!(number(&shown["cleaner_written_bytes"]) > VOLUME_BYTES);
    let (allocated, used) = (number(&shown["allocated_bytes"]), number(&cluster.json("status")["used_bytes"]));
    assert!(allocated * 3 / 4 <= VOLUME_BYTES, "{allocated} bytes are allocated");
    assert!(used <= allocated * 3 / 2 + 16 * MIB, "{used} bytes are used for {allocated} allocated");
    for node in cluster.nodes() {
        let peak = memory_bytes(cluster.pid(&node), "VmHWM");
        assert!(peak < MEMORY_CAP_BYTES, "{node} reached {peak} bytes");
    }

    cluster.bench("full", &format!("--pattern read --block-size 128k --bytes {VOLUME_BYTES} --verify"));
    let read_all = || Host::connect(&publication, HOST).unwrap().read(0..VOLUME_BYTES).unwrap();
    let before = read_all();
    cluster.kill_all();
    cluster.restart();
    assert!(read_all() == before);
}
