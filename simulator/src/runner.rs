//! Running many seeds, on all cores.

use std::{
    collections::BTreeMap,
    ops::Range,
    panic::catch_unwind,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use crate::{Summary, run};

/// Hundreds of times what a seed takes. Code that loops without ever yielding is beyond the virtual clock's reach.
const REAL_TIME_LIMIT: Duration = Duration::from_secs(300);

/// Gives `report` each seed's summary or the cause of its failure, and starts no more once that returns false.
///
/// A seed that does not end is the last, since its thread cannot be stopped.
pub fn run_seeds(mut seeds: Range<u64>, threads: usize, mut report: impl FnMut(u64, Result<Summary, String>) -> bool) {
    let (sender, outcomes) = mpsc::channel();
    let mut running = BTreeMap::new();
    loop {
        for seed in seeds.by_ref().take(threads - running.len()) {
            let sender = sender.clone();
            running.insert(seed, Instant::now() + REAL_TIME_LIMIT);
            // The receiver is gone only if the run has been given up.
            thread::spawn(move || _ = sender.send((seed, try_seed(seed))));
        }
        let Some((&oldest, deadline)) = running.first_key_value() else { return };
        let Ok((seed, outcome)) = outcomes.recv_timeout(deadline.saturating_duration_since(Instant::now())) else {
            report(oldest, Err(format!("endless loop: it still runs after {REAL_TIME_LIMIT:?} of real time")));
            return;
        };
        running.remove(&seed);
        if !report(seed, outcome) {
            seeds = 0..0;
        }
    }
}

fn try_seed(seed: u64) -> Result<Summary, String> {
    catch_unwind(|| run(seed)).map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().copied().unwrap_or("a panic without a message").to_owned(),
    })
}
