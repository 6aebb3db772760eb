//! Erasure-coding schemes and strip sizes, valid by construction.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SchemeError {
    #[error("{0:?} is not a scheme: write data+parity, such as 2+1")]
    Syntax(String),
    #[error("a scheme has 1 to {max} data strips, not {0}", max = Scheme::MAX_DATA)]
    Data(u32),
    #[error("a scheme has 0 to {max} parity strips, not {0}", max = Scheme::MAX_PARITY)]
    Parity(u32),
    #[error("a strip size is a power of two from 4 KiB to 1 MiB, not {0} bytes")]
    Strip(u64),
}

/// k data strips and m parity strips to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "(u32, u32)", into = "(u32, u32)")]
pub struct Scheme {
    data: u8,
    parity: u8,
}

impl Scheme {
    pub const MAX_DATA: u8 = 16;
    pub const MAX_PARITY: u8 = 4;

    pub fn new(data: u32, parity: u32) -> Result<Self, SchemeError> {
        let k = u8::try_from(data).ok().filter(|k| (1..=Self::MAX_DATA).contains(k));
        let m = u8::try_from(parity).ok().filter(|m| *m <= Self::MAX_PARITY);
        Ok(Self { data: k.ok_or(SchemeError::Data(data))?, parity: m.ok_or(SchemeError::Parity(parity))? })
    }

    pub const fn data(self) -> u8 {
        self.data
    }

    pub const fn parity(self) -> u8 {
        self.parity
    }

    /// k+m: the devices of a group.
    pub const fn width(self) -> u8 {
        self.data + self.parity
    }
}

impl TryFrom<(u32, u32)> for Scheme {
    type Error = SchemeError;

    fn try_from((data, parity): (u32, u32)) -> Result<Self, SchemeError> {
        Self::new(data, parity)
    }
}

impl From<Scheme> for (u32, u32) {
    fn from(scheme: Scheme) -> Self {
        (scheme.data.into(), scheme.parity.into())
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}+{}", self.data, self.parity)
    }
}

impl FromStr for Scheme {
    type Err = SchemeError;

    /// Accepts `2+1`, and `2x1` as the Kubernetes API writes it.
    fn from_str(text: &str) -> Result<Self, SchemeError> {
        let numbers = text
            .split_once(['+', 'x', 'X'])
            .and_then(|(data, parity)| Some((data.trim().parse().ok()?, parity.trim().parse().ok()?)));
        numbers.ok_or_else(|| SchemeError::Syntax(text.to_owned())).and_then(|(k, m)| Self::new(k, m))
    }
}

/// The bytes that one device holds of one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u64", into = "u64")]
pub struct StripSize(u32);

impl StripSize {
    pub fn new(bytes: u64) -> Result<Self, SchemeError> {
        let valid = |bytes: &u32| bytes.is_power_of_two() && (4 << 10..=1 << 20).contains(bytes);
        u32::try_from(bytes).ok().filter(valid).map(Self).ok_or(SchemeError::Strip(bytes))
    }

    pub const fn bytes(self) -> u32 {
        self.0
    }
}

impl Default for StripSize {
    fn default() -> Self {
        Self(16 << 10)
    }
}

impl TryFrom<u64> for StripSize {
    type Error = SchemeError;

    fn try_from(bytes: u64) -> Result<Self, SchemeError> {
        Self::new(bytes)
    }
}

impl From<StripSize> for u64 {
    fn from(strip: StripSize) -> u64 {
        strip.0.into()
    }
}

/// The shape of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub scheme: Scheme,
    pub strip: StripSize,
}

impl Layout {
    /// The data bytes of one row: at most 16 MiB.
    pub const fn row_bytes(self) -> u32 {
        self.scheme.data as u32 * self.strip.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schemes_parse_as_people_write_them() {
        for text in ["4+2", " 4 + 2 ", "4x2"] {
            assert_eq!(text.parse::<Scheme>().map(|scheme| scheme.to_string()), Ok("4+2".into()));
        }
        assert_eq!("0+1".parse::<Scheme>(), Err(SchemeError::Data(0)));
        assert_eq!("17+1".parse::<Scheme>(), Err(SchemeError::Data(17)));
        assert_eq!("2+5".parse::<Scheme>(), Err(SchemeError::Parity(5)));
        for text in ["", "2", "2+", "2+1+1", "-2+1", "two+one"] {
            assert_eq!(text.parse::<Scheme>(), Err(SchemeError::Syntax(text.into())));
        }
    }

    #[test]
    fn strips_are_powers_of_two_in_range() {
        for (bytes, valid) in [(2048, false), (4096, true), (12288, false), (1 << 20, true), (1 << 32, false)] {
            assert_eq!(StripSize::new(bytes).is_ok(), valid, "{bytes}");
        }
    }
}
