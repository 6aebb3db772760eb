//! A multipath host on a thread of its own, which times random 4 KiB reads and writes while the cluster is harmed.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
    thread::{self, JoinHandle},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use hdrhistogram::Histogram;
use serde_json::Value;
use varve_nvme::host::{Multipath, Options, PathState, Persistence};
use varve_reactor::Reactor;

use crate::harness::{HOST, number, wait_until};

/// These two are those of the printed connect lines.
pub(crate) const KEEP_ALIVE: Duration = Duration::from_secs(2);
const RECONNECT_DELAY: Duration = Duration::from_secs(1);

/// The load on each volume: half reads, half writes.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) span_bytes: u64,
    pub(crate) depth: usize,
    /// From a completion to the next command.
    pub(crate) pace: Duration,
}

struct Observed {
    latencies_us: Histogram<u64>,
    /// For each command slot of each volume.
    completed: Vec<u64>,
    /// For each volume, whether all its paths are connected.
    connected: Vec<bool>,
    stopping: bool,
}

pub(crate) struct Probe {
    observed: Arc<Mutex<Observed>>,
    thread: JoinHandle<()>,
}

impl Probe {
    /// `publications` are what `varve volume publish` printed.
    pub(crate) fn start(publications: Vec<Value>, shape: Shape) -> Self {
        let observed = Arc::new(Mutex::new(Observed {
            latencies_us: Histogram::new(3).unwrap(),
            completed: vec![0; publications.len() * shape.depth],
            connected: vec![false; publications.len()],
            stopping: false,
        }));
        let shared = observed.clone();
        let thread = thread::spawn(move || {
            let reactor = Reactor::new().unwrap();
            let loads = publications.iter().enumerate().map(|(index, it)| load(&reactor, index, it, shape, &shared));
            reactor.block_on(join_all(loads));
        });
        Self { observed, thread }
    }

    pub(crate) fn await_all_paths(&self) {
        self.advances();
        wait_until("all paths are connected", || self.observed().connected.iter().all(|connected| *connected));
    }

    /// The latencies in µs of all commands that were in flight during `events`, however late they complete.
    pub(crate) fn during(&self, events: impl FnOnce()) -> Histogram<u64> {
        self.observed().latencies_us.reset();
        events();
        self.advances();
        self.observed().latencies_us.clone()
    }

    fn advances(&self) {
        let before = self.observed().completed.clone();
        wait_until("every volume answers", || {
            self.observed().completed.iter().zip(&before).all(|(now, then)| now > then)
        });
    }

    fn observed(&self) -> MutexGuard<'_, Observed> {
        assert!(!self.thread.is_finished(), "the probe has failed");
        self.observed.lock().unwrap()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.observed.lock().unwrap().stopping = true;
        while !thread::panicking() && !self.thread.is_finished() {
            thread::sleep(Duration::from_millis(10));
        }
    }
}

async fn load(reactor: &Reactor, volume: usize, publication: &Value, shape: Shape, observed: &Mutex<Observed>) {
    let address = |path: &Value| {
        SocketAddr::new(path["address"].as_str().unwrap().parse().unwrap(), number(&path["port"]).try_into().unwrap())
    };
    let paths: Vec<_> = publication["paths"].as_array().unwrap().iter().map(address).collect();
    let (runtime, nqn) = (reactor.runtime(), publication["nqn"].as_str().unwrap());
    let options = Options { keep_alive: KEEP_ALIVE, ..Options::new(HOST) };
    let persistence = Persistence { reconnect_delay: RECONNECT_DELAY, patience: Duration::from_secs(600) };
    let host =
        Multipath::connect(runtime.clone(), reactor.network(), &paths, nqn, &options, persistence).await.unwrap();
    let block: Bytes = std::iter::repeat_with(|| fastrand::u8(..)).take(4096).collect();

    let slot = async |slot: usize| {
        for writes in [true, false].into_iter().cycle() {
            let (offset, sent) = (fastrand::u64(..shape.span_bytes / 4096) * 4096, runtime.now());
            if writes { host.write(offset, block.clone()).await } else { host.read(offset, 4096).await.map(drop) }
                .unwrap();
            {
                let mut observed = observed.lock().unwrap();
                observed.latencies_us.record((runtime.now() - sent).as_micros().try_into().unwrap()).unwrap();
                observed.completed[volume * shape.depth + slot] += 1;
                let is_up = |state| matches!(state, PathState::Accessible | PathState::Inaccessible);
                observed.connected[volume] = host.paths().into_values().all(is_up);
                if observed.stopping {
                    return;
                }
            }
            if !shape.pace.is_zero() {
                runtime.sleep(shape.pace).await;
            }
        }
    };
    join_all((0..shape.depth).map(slot)).await;
}
