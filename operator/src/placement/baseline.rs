//! A node's usual latency: the mean of its recent samples, without the outliers.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::Settings;

const MAX_SAMPLES: usize = 4096;
/// Makes the median deviation of a normal distribution equal to its standard deviation.
const NORMAL_SCALE: f64 = 1.4826;

#[derive(Default)]
pub(super) struct Samples(VecDeque<(Instant, f64)>);

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    Some(values.get(values.len() / 2)?.midpoint(values[(values.len() - 1) / 2]))
}

impl Samples {
    pub(super) fn add(&mut self, now: Instant, latency: f64, settings: &Settings) {
        if self.0.back().is_none_or(|(at, _)| now - *at >= settings.sample_interval) {
            self.0.push_back((now, latency));
        }
        while self.0.len() > MAX_SAMPLES || self.0.front().is_some_and(|(at, _)| now - *at > settings.window) {
            self.0.pop_front();
        }
    }

    pub(super) fn baseline(&self, settings: &Settings) -> Option<f64> {
        let values = || self.0.iter().map(|(_, latency)| *latency);
        let middle = median(values()).filter(|_| self.0.len() >= settings.least_samples)?;
        let reach = settings.outlier_k * NORMAL_SCALE * median(values().map(|it| (it - middle).abs()))?;
        let kept: Vec<_> = values().filter(|it| (it - middle).abs() <= reach).collect();
        Some(if kept.is_empty() { middle } else { kept.iter().sum::<f64>() / kept.len() as f64 })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each is a minute and a latency.
    fn baseline(samples: &[(u64, f64)], change: impl FnOnce(&mut Settings)) -> Option<f64> {
        let (mut settings, start, mut all) =
            (Settings::of(&Default::default()).unwrap(), Instant::now(), Samples::default());
        change(&mut settings);
        samples.iter().for_each(|(minute, it)| all.add(start + Duration::from_secs(60 * minute), *it, &settings));
        all.baseline(&settings)
    }

    #[test]
    fn a_baseline_leaves_out_outliers_and_what_is_too_old_or_too_close() {
        let spiked = [(0, 90.0), (5, 100.0), (10, 110.0), (15, 900.0)];
        assert_eq!(baseline(&spiked, |_| {}), Some(100.0));
        assert_eq!(baseline(&spiked, |it| it.outlier_k = 100.0), Some(300.0));
        assert_eq!(baseline(&spiked, |it| it.least_samples = 5), None);
        assert_eq!(baseline(&[(0, 100.0), (1, 200.0), (4, 200.0)], |_| {}), Some(100.0));
        assert_eq!(baseline(&[(0, 100.0), (5, 100.0), (400, 200.0)], |_| {}), Some(200.0));
    }
}
