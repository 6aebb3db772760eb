//! When backups are due, and which are kept.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

const UNITS: [(char, u64); 5] = [('w', 7 * 86_400), ('d', 86_400), ('h', 3600), ('m', 60), ('s', 1)];
const MAX_TIERS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScheduleError {
    #[error("{0:?} is not a time such as 15m, 12h, 7d or 4w")]
    Span(String),
    #[error("{0:?} is not an interval and a count above 0, such as 15m,4")]
    Tier(String),
    #[error("each interval of a schedule is longer than the one before, and it has at most {MAX_TIERS}")]
    Order,
}

/// The control plane stores it, so the order of its fields is a format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// An interval and a count each, the shortest first. Without any, no backup is due and none is thinned out.
    pub tiers: Vec<(Duration, u32)>,
    /// 0 is no limit.
    pub max_versions: u32,
    pub max_age: Option<Duration>,
}

pub fn parse_span(text: &str) -> Result<Duration, ScheduleError> {
    let seconds =
        |(unit, each): &(char, u64)| u64::from(text.strip_suffix(*unit)?.parse::<u32>().ok()?).checked_mul(*each);
    let seconds = UNITS.iter().find_map(seconds).filter(|seconds| *seconds > 0);
    seconds.map(Duration::from_secs).ok_or_else(|| ScheduleError::Span(text.chars().take(40).collect()))
}

pub fn span_text(span: Duration) -> String {
    let (unit, each) = UNITS.into_iter().find(|(_, each)| span.as_secs().is_multiple_of(*each)).unwrap_or(UNITS[4]);
    format!("{}{unit}", span.as_secs() / each)
}

/// Such as `15m,4 1h,11 1d,7`.
pub fn parse_tiers(text: &str) -> Result<Vec<(Duration, u32)>, ScheduleError> {
    let tier = |text: &str| {
        let unfit = || ScheduleError::Tier(text.chars().take(40).collect());
        let (span, count) = text.split_once(',').ok_or_else(unfit)?;
        Ok((parse_span(span)?, count.parse().ok().filter(|count| *count > 0).ok_or_else(unfit)?))
    };
    let tiers: Vec<_> = text.split_whitespace().map(tier).collect::<Result<_, _>>()?;
    if tiers.len() <= MAX_TIERS && tiers.is_sorted_by(|a, b| a.0 < b.0) { Ok(tiers) } else { Err(ScheduleError::Order) }
}

impl Retention {
    pub fn schedule(&self) -> String {
        self.tiers.iter().map(|(span, count)| format!("{},{count}", span_text(*span))).collect::<Vec<_>>().join(" ")
    }

    pub fn interval(&self) -> Option<Duration> {
        self.tiers.first().map(|(interval, _)| *interval)
    }

    /// `times` ascend, and the result has the positions of those to delete. The newest is always kept.
    ///
    /// The first tier keeps the newest. Each further one keeps, of the older ones, the first in each of its intervals
    /// since 1970. That choice does not change as time goes on, so what a later tier needs is never deleted early.
    pub fn surplus(&self, times: &[Duration], now: Duration) -> Vec<usize> {
        let (mut kept, mut older) = (BTreeSet::new(), times.len());
        for (tier, (interval, count)) in self.tiers.iter().enumerate() {
            let period = |at: usize| times[at].as_secs() / interval.as_secs().max(1);
            let leads = |at: &usize| tier == 0 || *at == 0 || period(*at) != period(at - 1);
            kept.extend((0..older).rev().filter(leads).take(*count as usize));
            older = kept.first().copied().unwrap_or(0);
        }
        if self.tiers.is_empty() {
            kept.extend(0..times.len());
        }
        let most = if self.max_versions == 0 { usize::MAX } else { self.max_versions as usize };
        let is_young = |at: &usize| self.max_age.is_none_or(|age| now.saturating_sub(times[*at]) <= age);
        let kept: BTreeSet<_> = kept.into_iter().rev().take(most).filter(is_young).collect();
        (0..times.len().saturating_sub(1)).filter(|at| !kept.contains(at)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ages, in minutes, of what is left after a backup every quarter of an hour for so many days.
    fn ages_after(retention: &Retention, days: u64) -> Vec<u64> {
        let (mut times, end) = (Vec::new(), days * 86_400);
        for now in (0..=end).step_by(900).map(Duration::from_secs) {
            times.push(now);
            retention.surplus(&times, now).into_iter().rev().for_each(|at| _ = times.remove(at));
        }
        times.iter().rev().map(|time| (end - time.as_secs()) / 60).collect()
    }

    #[test]
    fn each_tier_keeps_its_count_beyond_the_one_before() {
        let tiered = Retention { tiers: parse_tiers(" 15m,4 60m,3  24h,2").unwrap(), ..Retention::default() };
        assert_eq!(ages_after(&tiered, 9), [0, 15, 30, 45, 60, 120, 180, 1440, 2880]);
        assert_eq!(ages_after(&Retention { max_versions: 5, ..tiered.clone() }, 9), [0, 15, 30, 45, 60]);
        let young = Retention { max_age: Some(parse_span("2h").unwrap()), ..tiered.clone() };
        assert_eq!(ages_after(&young, 9), [0, 15, 30, 45, 60, 120]);
        assert_eq!(young.surplus(&[Duration::ZERO; 2], Duration::MAX), [0], "the newest stays, however old");
        assert_eq!(tiered.schedule(), "15m,4 1h,3 1d,2");
    }

    #[test]
    fn a_schedule_that_makes_no_sense_is_refused() {
        for bad in ["15m", "15,4", "0m,4", "15m,0", "1h,2 60m,2", "15m,4,", "-1m,1", "é,1", "99999999999w,1"] {
            assert!(parse_tiers(bad).is_err(), "{bad}");
        }
    }
}
