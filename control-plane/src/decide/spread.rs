//! Chooses which devices work together: sets of one width, each member in a domain of its own.
//!
//! Sets are only ever added. In order of priority:
//! 1. every device is in several sets, more of them the larger it is;
//! 2. for each domain some set does without it, so that writes go on when it is lost;
//! 3. no device lags far behind its share, as far as the budget goes.
//!
//! So beyond the budget there are at most `MOST_SETS` per device and one per domain, whatever the order of joining.

use std::collections::BTreeSet;

/// The sets that a device of average size is in at least, and the limits for small and large ones.
const USUAL_SETS: u64 = 4;
const FEWEST_SETS: u64 = 2;
const MOST_SETS: u64 = 16;
/// Balancing stops at this many sets per device. Old devices keep their sets, so perfect balance has no bound.
const BUDGET_PER_DEVICE: usize = 4;
/// A small cluster can afford more, and needs it: each of its devices is a large part of the whole.
const LEAST_BUDGET: usize = 96;
/// A device lags when it has less than this share, in percent, of the sets that its size calls for.
const LAGGING_PERCENT: u64 = 85;
/// Choices tried in search of a set that is new. Only a small cluster, which has few left, comes near it.
const SEARCH_STEPS: usize = 2000;
/// The weight of a device of average size.
const AVERAGE_WEIGHT: u64 = 1000;

pub(super) struct Candidate {
    pub(super) domain: usize,
    pub(super) size_bytes: u64,
}

/// Indexes into the candidates, in rising order.
pub(super) type Set = Vec<usize>;

/// Yields the sets to add.
pub(super) struct Spread {
    width: usize,
    domains: Vec<usize>,
    weights: Vec<u64>,
    sets: BTreeSet<Set>,
    /// For each device, the sets that it is in.
    memberships: Vec<Vec<Set>>,
    /// Devices for which no new set was found.
    exhausted: BTreeSet<usize>,
    /// Domains not yet known to be avoided by some set.
    unchecked_domains: BTreeSet<usize>,
}

impl Spread {
    pub(super) fn new(width: usize, candidates: &[Candidate], existing: BTreeSet<Set>) -> Self {
        let total: u128 = candidates.iter().map(|candidate| u128::from(candidate.size_bytes)).sum();
        let weight = |candidate: &Candidate| {
            let share = u128::from(candidate.size_bytes) * u128::from(AVERAGE_WEIGHT) * candidates.len() as u128;
            u64::try_from(share / total.max(1)).unwrap_or(AVERAGE_WEIGHT).max(1)
        };
        let domains: Vec<_> = candidates.iter().map(|candidate| candidate.domain).collect();
        let mut spread = Self {
            width,
            unchecked_domains: domains.iter().copied().collect(),
            domains,
            weights: candidates.iter().map(weight).collect(),
            sets: BTreeSet::new(),
            memberships: vec![Vec::new(); candidates.len()],
            exhausted: BTreeSet::new(),
        };
        existing.into_iter().for_each(|set| spread.add(set));
        spread
    }

    fn add(&mut self, set: Set) {
        for device in &set {
            self.memberships[*device].push(set.clone());
        }
        self.sets.insert(set);
    }

    fn count(&self, device: usize) -> u64 {
        self.memberships[device].len() as u64
    }

    /// How full the device would be, for its size, with `extra` more sets.
    fn load(&self, device: usize, extra: u64) -> u64 {
        (self.count(device) + extra) * AVERAGE_WEIGHT * AVERAGE_WEIGHT / self.weights[device]
    }

    fn is_short(&self, device: usize) -> bool {
        self.count(device) < (USUAL_SETS * self.weights[device] / AVERAGE_WEIGHT).clamp(FEWEST_SETS, MOST_SETS)
    }

    fn lags(&self, device: usize) -> bool {
        let devices = self.domains.len();
        let average_load = (self.sets.len() * self.width) as u64 * AVERAGE_WEIGHT / devices as u64;
        let budget = LEAST_BUDGET.max(BUDGET_PER_DEVICE * devices);
        self.sets.len() < budget && self.load(device, 0) * 100 < average_load * LAGGING_PERCENT
    }

    /// A new set around the least loaded device that `needs` one.
    fn set_for(&mut self, needs: fn(&Self, usize) -> bool) -> Option<Set> {
        loop {
            let devices = 0..self.domains.len();
            let needy = devices.clone().filter(|device| !self.exhausted.contains(device) && needs(self, *device));
            let anchor = needy.min_by_key(|device| self.load(*device, 0))?;
            let others = devices.filter(|device| self.domains[*device] != self.domains[anchor]).collect();
            if let Some(set) = self.complete(&mut vec![anchor], others, &mut { SEARCH_STEPS }) {
                return Some(set);
            }
            self.exhausted.insert(anchor);
        }
    }

    fn set_avoiding_a_domain(&mut self) -> Option<Set> {
        loop {
            let domain = self.unchecked_domains.pop_first()?;
            let outside = |device: &usize| self.domains[*device] != domain;
            if self.sets.iter().any(|set| set.iter().all(outside)) {
                continue;
            }
            let others = (0..self.domains.len()).filter(outside).collect();
            if let Some(set) = self.complete(&mut Vec::new(), others, &mut { SEARCH_STEPS }) {
                return Some(set);
            }
        }
    }

    /// Fills `chosen` from `eligible` to a set that is new. It prefers lightly loaded devices, and those that have
    /// seldom been with the chosen ones, so that a repair reads from many.
    fn complete(&self, chosen: &mut Vec<usize>, mut eligible: Vec<usize>, steps: &mut usize) -> Option<Set> {
        if chosen.len() == self.width {
            let mut set = chosen.clone();
            set.sort_unstable();
            return (!self.sets.contains(&set)).then_some(set);
        }
        let mut shared = vec![0; self.domains.len()];
        for partner in chosen.iter().flat_map(|device| &self.memberships[*device]).flatten() {
            shared[*partner] += 1;
        }
        eligible.sort_by_cached_key(|device| (self.load(*device, 1), shared[*device], *device));
        for (rank, &device) in eligible.iter().enumerate() {
            let domains_left = eligible[rank..].iter().map(|other| self.domains[*other]).collect::<BTreeSet<_>>();
            if chosen.len() + domains_left.len() < self.width {
                return None;
            }
            *steps = steps.checked_sub(1)?;
            let rest = eligible[rank..].iter().copied().filter(|other| self.domains[*other] != self.domains[device]);
            chosen.push(device);
            let found = self.complete(chosen, rest.collect(), steps);
            chosen.pop();
            if found.is_some() {
                return found;
            }
        }
        None
    }
}

impl Iterator for Spread {
    type Item = Set;

    fn next(&mut self) -> Option<Set> {
        let set = (self.set_for(Self::is_short))
            .or_else(|| self.set_avoiding_a_domain())
            .or_else(|| self.set_for(Self::lags))?;
        self.add(set.clone());
        Some(set)
    }
}
