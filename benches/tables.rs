//! The memory that grows with the data stored: a device's index of shards, and a head's table of segments.

use std::{path::Path, rc::Rc};

use futures_util::future::join_all;
use nix::unistd::Pid;
use varve_device::{DeviceStore, Priority, Request};
use varve_format::{
    Content, Label, MAX_ENTRY_UNITS, SegmentEntry, SegmentKey, SegmentNumber, SegmentUse, ShardEntry, Standing,
    UNIT_BYTES, max_shard_rows,
};
use varve_reactor::Reactor;
use varve_types::{ClusterId, DeviceId, Epoch, Generation, GroupId, Layout, NodeId, PackedMap, StripSize, VolumeId};

use crate::{
    harness::{MIB, memory_bytes},
    report::{Bound, Budgets},
};

const TIB: u64 = 1 << 40;
const SHARD_BYTES: u64 = MAX_ENTRY_UNITS as u64 * UNIT_BYTES as u64;
const CONCURRENT_SHARDS: u32 = 64;
const VOLUME: VolumeId = VolumeId::from_bytes([1; 16]);
const EPOCH: Epoch = Epoch(1);

fn layout() -> Layout {
    Layout { scheme: "2+1".parse().unwrap(), strip: StripSize::default() }
}

/// The shard has its room, its entry and its header. Its strips are never written.
async fn add_shard(store: &DeviceStore, sequence: u32) {
    let (group, generation, content) = (GroupId(1 + sequence % 9), Generation(1), Content::Blocks);
    let (layout, rows) = (layout(), max_shard_rows(layout().strip, MAX_ENTRY_UNITS));
    let shard = ShardEntry {
        group,
        sequence,
        generation,
        layout,
        slot: 0,
        content,
        sealed: false,
        standing: Standing::Sound,
        rows,
    };
    let id = varve_device::ShardId { volume: VOLUME, number: SegmentNumber { epoch: EPOCH, sequence } };
    let create = Request::CreateShard { volume: VOLUME, epoch: EPOCH, shard, priority: Priority::Client };
    for request in [create, Request::SealShard { id, rows }] {
        store.handle(request, Vec::new()).await.unwrap();
    }
}

/// The MiB by which the process grows to hold what `make` returns, and that.
async fn growth_mib<T>(make: impl Future<Output = T>) -> (f64, T) {
    let before = memory_bytes(Pid::this(), "RssAnon");
    let made = make.await;
    (memory_bytes(Pid::this(), "RssAnon").saturating_sub(before) as f64 / MIB as f64, made)
}

async fn fill(store: &Rc<DeviceStore>, sequences: std::ops::Range<u32>) {
    for first in sequences.step_by(CONCURRENT_SHARDS as usize) {
        join_all((first..first + CONCURRENT_SHARDS).map(|sequence| add_shard(store, sequence))).await;
    }
}

/// It has to run before anything else, whose freed memory the tables would reuse.
pub(crate) fn run(dir: &Path) {
    eprintln!("measuring the tables of a TiB");
    let (reactor, file) = (Reactor::new().unwrap(), tempfile::tempfile_in(dir).unwrap());
    let (size_bytes, shards) = (TIB + TIB / 4, u32::try_from(TIB / SHARD_BYTES).unwrap());
    file.set_len(size_bytes).unwrap();
    let (runtime, disk) = (reactor.runtime(), reactor.disk(file, size_bytes));
    let (cluster, node) = (ClusterId::from_bytes([2; 16]), NodeId::from_bytes([3; 16]));
    let label = Label { cluster, node, device: DeviceId::from_bytes([4; 16]) };

    let (index_mib, table_mib) = reactor.block_on(async {
        DeviceStore::format(&*runtime, disk.clone(), label).await.unwrap();
        let store = DeviceStore::open(runtime, disk).await.unwrap();
        // What is bounded, such as the cache of table pages, reaches its size first.
        let warm_up = shards / 16;
        fill(&store, 0..warm_up).await;
        let (index_mib, ()) = growth_mib(fill(&store, warm_up..warm_up + shards)).await;
        let bitmap_mib = (TIB / u64::from(UNIT_BYTES) / 8) as f64 / MIB as f64;

        let (table_mib, _table) = growth_mib(async {
            let mut table = PackedMap::default();
            for sequence in 0..shards / u32::from(layout().scheme.width()) {
                let key = SegmentKey { number: SegmentNumber { epoch: EPOCH, sequence }, group: GroupId(1) };
                table.insert(key, SegmentEntry { rows: 1, data_units: 1, usage: SegmentUse::Summary });
            }
            table
        })
        .await;
        (index_mib + bitmap_mib, table_mib)
    });

    let mut budgets = Budgets::new();
    budgets.add("Resident MiB for each TiB stored", index_mib + table_mib, Bound::AtMost(16.0));
    println!("{budgets}\n\nOf that, a device's index takes {index_mib:.1} MiB and the heads' tables {table_mib:.1}.\n");
}
