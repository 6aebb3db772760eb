//! Runs a range of seeds, or one seed with its log.

use std::{num::NonZero, ops::Range, process::ExitCode, thread, time::Duration};

use clap::Parser;
use varve_simulator::{Counts, log, run, runner::run_seeds};

const PROGRESS_INTERVAL: u64 = 250;
const CAUSE_CHARS: usize = 400;

/// Runs a whole Varve cluster under seeded faults, and checks its promises.
#[derive(Parser)]
struct Arguments {
    /// FIRST..END runs those seeds, without END. A single number replays that seed with its log.
    #[arg(value_parser = parse_seeds)]
    seeds: Seeds,
    /// How many seeds run at once [default: one for each core]
    #[arg(long)]
    jobs: Option<NonZero<usize>>,
    /// Start no more seeds once this many have failed
    #[arg(long, default_value = "100")]
    max_failures: NonZero<u64>,
}

#[derive(Clone)]
enum Seeds {
    One(u64),
    Many(Range<u64>),
}

fn parse_seeds(text: &str) -> Result<Seeds, String> {
    let number = |text: &str| text.parse::<u64>().map_err(|error| format!("{text:?} is not a seed: {error}"));
    let Some((first, end)) = text.split_once("..") else { return number(text).map(Seeds::One) };
    let seeds = number(first)?..number(end)?;
    if seeds.is_empty() { Err("the range has no seed".into()) } else { Ok(Seeds::Many(seeds)) }
}

fn main() -> ExitCode {
    let Arguments { seeds, jobs, max_failures } = Arguments::parse();
    let seeds = match seeds {
        Seeds::Many(seeds) => seeds,
        Seeds::One(seed) => {
            log::enable();
            println!("seed {seed} is clean: {:?}", run(seed));
            return ExitCode::SUCCESS;
        }
    };
    // Each cause is printed once, beside its seed.
    std::panic::set_hook(Box::new(|_| {}));
    let threads = jobs.or(thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let (mut clean, mut failed, mut totals, mut virtual_time) = (0, 0, Counts::new(), Duration::ZERO);
    run_seeds(seeds, threads, |seed, outcome| {
        match outcome {
            Ok(summary) => {
                (clean, virtual_time) = (clean + 1, virtual_time + summary.virtual_time);
                summary.counts.into_iter().for_each(|(event, count)| *totals.entry(event).or_default() += count);
            }
            Err(cause) => {
                failed += 1;
                println!("seed {seed} FAILED: {:.CAUSE_CHARS$}", cause.replace('\n', " "));
            }
        }
        if (clean + failed) % PROGRESS_INTERVAL == 0 {
            println!("{clean} clean and {failed} failed so far");
        }
        failed < max_failures.get()
    });
    totals.iter().for_each(|(event, count)| println!("{count:>12} {event:?}"));
    println!("{clean} seeds clean, in {} virtual seconds; {failed} failed", virtual_time.as_secs());
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
