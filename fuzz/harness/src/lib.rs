//! Fuzz targets for the bytes that come from hosts, peers and disks.
//!
//! - A target panics only if Varve has a bug. A hang is a panic too: the simulated world notices it.
//! - The same input does exactly the same again.
//! - Targets put checksums and lengths right, so that the fuzzer gets behind them. Each also lets bytes pass untouched.

mod device;
mod format;
mod input;
mod nvme;
mod peer;

pub struct Target {
    pub name: &'static str,
    /// Returns how many parts of the input Varve accepted, and how many it refused.
    pub run: fn(&[u8]) -> Tally,
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub accepted: usize,
    pub refused: usize,
}

impl Tally {
    #[must_use]
    fn with(self, accepted: bool) -> Self {
        Self { accepted: self.accepted + usize::from(accepted), refused: self.refused + usize::from(!accepted) }
    }
}

pub const TARGETS: [Target; 5] = [
    Target { name: "nvme", run: nvme::run, seeds: nvme::seeds },
    Target { name: "peer", run: peer::run, seeds: peer::seeds },
    Target { name: "requests", run: device::run_sound, seeds: device::sound_seeds },
    Target { name: "device", run: device::run_damaged, seeds: device::damaged_seeds },
    Target { name: "format", run: format::run, seeds: format::seeds },
];

#[cfg(test)]
mod tests {
    use super::*;

    /// After a change of a format or protocol, a target could otherwise fuzz nothing but its first check.
    #[test]
    fn every_seed_is_accepted_whole() {
        for Target { name, run, seeds } in TARGETS {
            for (number, seed) in seeds().iter().enumerate() {
                let tally = run(seed);
                assert!(tally.accepted > 0 && tally.refused == 0, "seed {number} of {name}: {tally:?}");
            }
        }
    }
}
