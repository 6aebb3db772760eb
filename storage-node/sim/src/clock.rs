//! A process's own clock.

use std::time::Duration;

use varve_io::Time;

const MILLION: u128 = 1_000_000;

/// It runs at a steady rate from an arbitrary start, as the boot-time clocks of different machines do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock {
    /// What it read when the world began.
    pub start: Duration,
    /// The microseconds that it counts in one true second.
    pub micros_per_second: u32,
}

impl Clock {
    pub const TRUE: Self = Self { start: Duration::ZERO, micros_per_second: 1_000_000 };

    pub(crate) fn reading_at(self, true_time: Time) -> Time {
        if self == Self::TRUE {
            return true_time;
        }
        from_nanos(true_time.0.as_nanos() * u128::from(self.micros_per_second) / MILLION) + self.start
    }

    /// The first instant at which it shows `reading` or later.
    pub(crate) fn time_of(self, reading: Time) -> Time {
        if self == Self::TRUE {
            return reading;
        }
        from_nanos(((reading - Time(self.start)).as_nanos() * MILLION).div_ceil(self.micros_per_second.into()))
    }
}

fn from_nanos(nanos: u128) -> Time {
    Time(u64::try_from(nanos).map_or(Duration::MAX, Duration::from_nanos))
}
