//! Counts of a volume's reads or writes, and of how long they took.

use std::time::Duration;

pub const LATENCY_BUCKETS: usize = 20;
/// The bound of the first bucket. Each has twice that of the one before, and the last has none.
const FIRST_BOUND_MICROS: u64 = 16;

/// From when the command reaches the volume, which is after any wait for a ceiling, until it is done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub bytes: u64,
    pub micros: u64,
    pub latencies: [u64; LATENCY_BUCKETS],
    /// Commands that failed. They count for nothing else.
    pub errors: u64,
    pub pace: Pace,
}

/// Over about the last second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pace {
    pub commands_per_second: u64,
    pub bytes_per_second: u64,
    pub mean_micros: u64,
}

impl Flow {
    pub fn note(&mut self, bytes: u64, latency: Duration) {
        let micros = u64::try_from(latency.as_micros()).unwrap_or(u64::MAX);
        let bucket = u64::BITS - (micros / FIRST_BOUND_MICROS).leading_zeros();
        self.latencies[(bucket as usize).min(LATENCY_BUCKETS - 1)] += 1;
        (self.bytes, self.micros) = (self.bytes.wrapping_add(bytes), self.micros.wrapping_add(micros));
    }

    pub fn commands(&self) -> u64 {
        self.latencies.iter().fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// Each with its upper bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bound =
            |index: usize| (index + 1 < LATENCY_BUCKETS).then(|| Duration::from_micros(FIRST_BOUND_MICROS << index));
        self.latencies.iter().enumerate().map(move |(index, count)| (bound(index), *count))
    }

    /// `None` if the counts have started afresh.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let mut latencies = self.latencies;
        for (count, before) in latencies.iter_mut().zip(earlier.latencies) {
            *count = count.checked_sub(before)?;
        }
        let (bytes, micros) = (self.bytes.checked_sub(earlier.bytes)?, self.micros.checked_sub(earlier.micros)?);
        Some(Self { bytes, micros, latencies, errors: self.errors.checked_sub(earlier.errors)?, pace: self.pace })
    }

    pub fn pace_over(&self, span: Duration) -> Pace {
        let rate = |count: u64| {
            (u128::from(count) * 1_000_000).checked_div(span.as_micros()).and_then(|it| it.try_into().ok())
        };
        Pace {
            commands_per_second: rate(self.commands()).unwrap_or(0),
            bytes_per_second: rate(self.bytes).unwrap_or(0),
            mean_micros: self.micros.checked_div(self.commands()).unwrap_or(0),
        }
    }

    pub fn add_latencies(&mut self, more: &Self) {
        self.latencies.iter_mut().zip(more.latencies).for_each(|(count, more)| *count = count.saturating_add(more));
    }

    /// It takes a bucket's commands to be spread evenly, as Prometheus does. `None` without any.
    pub fn percentile_ns(&self, percent: u8) -> Option<u64> {
        // In hundredths of a command.
        let (mut left, mut below) = (u128::from(self.commands()) * u128::from(percent), 0);
        for (bound, count) in self.buckets() {
            let (bound, count) = (bound.map_or(below, |it| it.as_nanos()), u128::from(count) * 100);
            if count > 0 && left <= count {
                return (below + (bound - below) * left / count).try_into().ok();
            }
            (left, below) = (left.saturating_sub(count), bound);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_fall_in_the_bucket_of_their_latency() {
        let (mut flow, micros) = (Flow::default(), Duration::from_micros);
        assert_eq!(flow.percentile_ns(50), None);
        flow.note(1, Duration::MAX / 2);
        flow.micros = 0;
        let earlier = flow;
        [15, 16, 100, 125].into_iter().for_each(|latency| flow.note(4096, micros(latency)));
        let filled: Vec<_> = flow.buckets().filter(|(_, count)| *count > 0).collect();
        assert_eq!(filled, [(Some(micros(16)), 1), (Some(micros(32)), 1), (Some(micros(128)), 2), (None, 1)]);

        let recent = flow.since(&earlier).unwrap();
        assert_eq!([50, 75].map(|percent| recent.percentile_ns(percent)), [Some(32_000), Some(96_000)]);
        let pace = Pace { commands_per_second: 2, bytes_per_second: 8192, mean_micros: 64 };
        assert_eq!((recent.pace_over(Duration::from_secs(2)), earlier.since(&flow)), (pace, None));
    }
}
