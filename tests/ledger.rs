//! A volume together with the version that each of its blocks must hold, and a load that keeps checking it.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::pin,
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    thread::{self, ScopedJoinHandle},
    time::Duration,
};

use futures_util::future::{join_all, select};
use serde_json::Value;
use varve_nvme::host::{Multipath, Options};

use crate::{
    harness::{HOST, MIB, wait_until},
    host::{Host, noise},
};

const BLOCK_BYTES: u64 = 4096;
const BLOCKS_PER_MIB: usize = 256;
const WORKERS: usize = 4;
const USUAL_PACE: Duration = Duration::from_millis(5);
/// The version of a block that reads as zeros.
const DISCARDED: u32 = 1 << 31;

static NEXT_VERSION: AtomicU32 = AtomicU32::new(1 << 20);

fn contents(block: u64, version: u32) -> Vec<u8> {
    if version == DISCARDED { vec![0; 4096] } else { noise(block << 32 | u64::from(version), BLOCK_BYTES) }
}

fn run_of(first_block: u64, versions: &[u32]) -> Vec<u8> {
    (first_block..).zip(versions).flat_map(|(block, version)| contents(block, *version)).collect()
}

#[derive(Clone)]
pub(crate) struct Ledger {
    publication: Value,
    versions: Vec<u32>,
    /// Between a worker's commands, which leaves the processor to the cluster.
    pub(crate) pace: Duration,
}

impl Ledger {
    /// Writes the first `bytes` of a published volume.
    pub(crate) fn fill(publication: Value, bytes: u64) -> Self {
        let ledger =
            Self { publication, pace: USUAL_PACE, versions: vec![0; (bytes / BLOCK_BYTES).try_into().unwrap()] };
        let host = connect(&ledger.publication);
        ledger.mebibytes().for_each(|(offset, data)| host.write(offset, &data).unwrap());
        ledger
    }

    /// For a volume whose paths have changed, or for its clone.
    pub(crate) fn follow(&mut self, publication: Value) {
        self.publication = publication;
    }

    pub(crate) fn rewrite(&mut self, blocks: impl IntoIterator<Item = usize>) {
        let host = connect(&self.publication);
        for block in blocks {
            // Two ledgers that part ways must not come to the same contents.
            self.versions[block] = NEXT_VERSION.fetch_add(1 << 10, Relaxed);
            host.write(block as u64 * BLOCK_BYTES, &contents(block as u64, self.versions[block])).unwrap();
        }
    }

    pub(crate) fn discard(&mut self, bytes: Range<u64>) {
        let [start, end] = [bytes.start, bytes.end].map(|offset| usize::try_from(offset / BLOCK_BYTES).unwrap());
        self.versions[start..end].fill(DISCARDED);
        connect(&self.publication).deallocate(bytes);
    }

    /// What the volume must hold, by offset.
    pub(crate) fn mebibytes(&self) -> impl Iterator<Item = (u64, Vec<u8>)> {
        let chunks = (0..).map(|index| index * MIB).zip(self.versions.chunks(BLOCKS_PER_MIB));
        chunks.map(|(offset, versions)| (offset, run_of(offset / BLOCK_BYTES, versions)))
    }

    pub(crate) fn check_every_block(&self) {
        let host = connect(&self.publication);
        for (offset, expected) in self.mebibytes() {
            assert!(host.read(offset..offset + MIB).unwrap() == expected, "the MiB at {offset} is wrong");
        }
    }

    /// Runs `events` during random 4 KiB writes and reads, none of which may fail or be wrong, then checks every block.
    ///
    /// The load keeps to the first half, so that only repair and never a rewrite can have kept the second.
    pub(crate) fn under_load(&mut self, events: impl FnOnce(&Load<'_>)) {
        Self::all_under_load(std::slice::from_mut(self), |loads| events(&loads[0]));
    }

    pub(crate) fn all_under_load(ledgers: &mut [Self], events: impl FnOnce(&[Load<'_>])) {
        let counters: Vec<_> = ledgers.iter().map(|_| Counters::default()).collect();
        thread::scope(|scope| {
            let loads = ledgers.iter_mut().zip(&counters).map(|(Self { publication, versions, pace }, counters)| {
                let half = versions.len() / 2;
                Load {
                    counters,
                    thread: scope.spawn(move || drive(publication, &mut versions[..half], *pace, counters)),
                }
            });
            let loads: Vec<_> = loads.collect();
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                Load::all_advance(&loads);
                events(&loads);
                Load::all_advance(&loads);
            }));
            for counters in &counters {
                counters.abandoned.store(outcome.is_err(), Relaxed);
                counters.stopping.store(true, Relaxed);
            }
            outcome.unwrap_or_else(|panic| resume_unwind(panic));
        });
        ledgers.iter().for_each(Self::check_every_block);
    }
}

fn connect(publication: &Value) -> Host {
    let options = Options { keep_alive: Duration::from_secs(2), ..Options::new(HOST) };
    Host::connect_with(publication, &options).unwrap()
}

#[derive(Default)]
struct Counters {
    completed: [AtomicU64; WORKERS],
    stopping: AtomicBool,
    /// The test has failed, and commands in flight may never complete.
    abandoned: AtomicBool,
}

pub(crate) struct Load<'a> {
    counters: &'a Counters,
    thread: ScopedJoinHandle<'a, ()>,
}

impl Load<'_> {
    /// The commands that each worker has completed.
    pub(crate) fn completed(&self) -> [u64; WORKERS] {
        assert!(!self.thread.is_finished(), "the load has failed");
        self.counters.completed.each_ref().map(|count| count.load(Relaxed))
    }

    /// Waits until every worker has got further.
    pub(crate) fn advances(&self) {
        Self::all_advance(std::slice::from_ref(self));
    }

    pub(crate) fn all_advance(loads: &[Self]) {
        let completed = || loads.iter().flat_map(Self::completed);
        let before: Vec<_> = completed().collect();
        wait_until("the load advances", || completed().zip(&before).all(|(now, then)| now > then + 50));
    }
}

/// Each worker has blocks of its own, so no two commands overlap.
fn drive(publication: &Value, versions: &mut [u32], pace: Duration, counters: &Counters) {
    let share = versions.len() / WORKERS;
    connect(publication).run(async |host: &Multipath, runtime| {
        let work = async |(worker, versions): (usize, &mut [u32])| {
            let mut random =
                fastrand::Rng::with_seed(versions.iter().map(|&it| u64::from(it)).sum::<u64>() + worker as u64);
            // Half of the reads are of the block written last, which a failover is likeliest to lose.
            let mut latest = 0;
            while !counters.stopping.load(Relaxed) {
                let writes = random.bool();
                let index = if writes || random.bool() { random.usize(..share) } else { latest };
                let block = (worker * share + index) as u64;
                if writes {
                    (latest, versions[index]) = (index, versions[index] + 1);
                    host.write(block * BLOCK_BYTES, contents(block, versions[index]).into()).await.unwrap();
                } else {
                    let found = host.read(block * BLOCK_BYTES, 4096).await.unwrap();
                    assert!(found == contents(block, versions[index]), "block {block} is wrong");
                }
                counters.completed[worker].fetch_add(1, Relaxed);
                runtime.sleep(pace).await;
            }
        };
        let abandonment = async {
            while !counters.abandoned.load(Relaxed) {
                runtime.sleep(Duration::from_secs(1)).await;
            }
        };
        select(join_all(versions.chunks_exact_mut(share).enumerate().map(work)), pin!(abandonment)).await;
    });
}
