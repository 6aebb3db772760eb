use std::{collections::BTreeSet, ops::Range, thread::available_parallelism};

use crate::{Counts, Event::*, run, runner::run_seeds};

/// About two minutes on two cores.
const FIXED_SEEDS: Range<u64> = 0..600;

#[test]
fn the_fixed_seeds_keep_every_promise_and_reach_every_mechanism() {
    let (mut failures, mut totals) = (Vec::new(), Counts::new());
    run_seeds(FIXED_SEEDS, available_parallelism().unwrap().get(), |seed, outcome| {
        match outcome {
            Ok(summary) => {
                summary.counts.into_iter().for_each(|(event, count)| *totals.entry(event).or_default() += count)
            }
            Err(cause) => failures.push(format!("make sim SEED={seed}: {cause}")),
        }
        failures.len() < 10
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    let expected = [
        WriteAbandoned,
        WriteRefusedForRoom,
        ReadFailed,
        RivalHeadAsked,
        VolumeClosed,
        HeadMoved,
        HandoverEnded,
        BlocksCleaned,
        NarrowSegmentsWritten,
        ShardsCopied,
        ShardScrubbedWhole,
        ProgressDemanded,
        SnapshotTaken,
        GroupTaken,
        Cloned,
        Reverted,
        Flattened,
        Recoded,
        GrowthUsed,
        OptionsChanged,
        KeysRewrapped,
        KeyAwaited,
        ExtentsChecked,
        SectorsChecked,
        ReservationsChecked,
    ];
    for event in expected {
        assert!(totals.get(&event).is_some_and(|count| *count >= 10), "{event:?} is too rare: {totals:?}");
    }
}

#[test]
fn a_shard_that_is_copied_while_its_creation_fails_is_swept() {
    // It panics unless the drives end with nothing but whole segments.
    assert!(run(830).counts[&HandoverEnded] > 0);
}

#[test]
fn a_seed_replays_exactly() {
    // The second runs are on other threads, whose buffer pools and hash keys differ.
    let first: Vec<_> = (0..8).map(run).collect();
    run_seeds(0..8, 2, |seed, again| {
        assert_eq!(again.as_ref(), Ok(&first[usize::try_from(seed).unwrap()]));
        true
    });
    assert_eq!(first.iter().map(|summary| summary.trace_hash).collect::<BTreeSet<_>>().len(), first.len());
}
