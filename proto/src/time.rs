//! Lengths of time, as people write them.

use std::time::Duration;

/// The parser panics on some sums near the largest number of seconds, which take more digits than this.
const MAX_DIGITS: usize = 11;

/// Such as `90s`, `1h30m` or `7d`.
pub fn parse(text: &str) -> Option<Duration> {
    (text.chars().filter(char::is_ascii_digit).count() <= MAX_DIGITS).then(|| humantime::parse_duration(text).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_that_overflows_is_no_time() {
        assert_eq!(parse("1h30m"), Some(Duration::from_secs(5400)));
        assert_eq!(["18446744073709551615s1000ms", "584542046090y7M", "soon"].map(parse), [None; 3]);
    }
}
