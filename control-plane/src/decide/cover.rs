//! Chooses the groups that writers fall back on, so that they need no control plane when failure domains go down.
//!
//! For each number j of domains down, there is a [`Level`]: a width that some group must still have whole.
//! - With none or one down it is as wide as the domains allow, and every device that is left is in such a group.
//! - With more down, full width could take a group for every choice of j domains. So the domains are dealt into a few
//!   blocks. Any j domains spoil at most j blocks, and one group for each choice of j blocks is enough.

use std::collections::{BTreeMap, BTreeSet};

use varve_types::Scheme;

/// The groups that one level may take for the sake of width. It takes more, up to 126, only if no fewer will do.
const BUDGET: usize = 32;

/// Indexes into the devices.
pub(super) type Set = Vec<usize>;

#[derive(Clone, Copy, Debug)]
struct Level {
    down: usize,
    scheme: Scheme,
    blocks: usize,
}

pub(super) struct Cover {
    /// For each device its domain, numbered from 0.
    domains: Vec<usize>,
    domain_count: usize,
    groups: Vec<(Scheme, Set)>,
    uses: Vec<usize>,
    added: Vec<(Scheme, Set)>,
}

fn choices(of: usize, taken: usize) -> usize {
    (0..taken).fold(1, |count: usize, step| count.saturating_mul(of - step) / (step + 1))
}

impl Cover {
    /// `groups` are those that the volumes in question can write to.
    pub(super) fn new(domains: Vec<usize>, groups: Vec<(Scheme, Set)>) -> Self {
        let mut uses = vec![0; domains.len()];
        groups.iter().flat_map(|(_, set)| set).for_each(|device| uses[*device] += 1);
        let domain_count = domains.iter().max().map_or(0, |last| last + 1);
        Self { domains, domain_count, groups, uses, added: Vec::new() }
    }

    /// The groups to add, so that a write can be made with up to m domains down for as long as `min_copies` are up.
    pub(super) fn complete(mut self, scheme: Scheme, min_copies: u8) -> Vec<(Scheme, Set)> {
        let Some(spare) = self.domain_count.checked_sub(min_copies.into()) else { return Vec::new() };
        for down in 0..=spare.min(scheme.parity().into()) {
            let level = self.level(scheme, down);
            if down <= 1 && level.scheme != scheme {
                self.use_every_device(level);
            }
            while let Some(spoilers) = self.spoilers(level) {
                self.add(level, &self.blocks_without(level, &spoilers), &BTreeSet::new());
            }
        }
        self.added
    }

    fn level(&self, full: Scheme, down: usize) -> Level {
        let count = self.domain_count;
        let parity = usize::from(full.parity()).min(count - down - 1);
        // The first blocks are the larger ones, so this is what is left at worst.
        let width =
            |blocks: usize| (count - down * (count / blocks) - down.min(count % blocks)).min(full.width().into());
        let mut blocks = count;
        if down > 1 {
            let mut enough = (down + 1..=count).filter(|blocks| width(*blocks) > parity);
            blocks = enough.next().expect("a block for each domain leaves enough");
            for more in enough.take_while(|more| choices(*more, down) <= BUDGET) {
                blocks = if width(more) > width(blocks) { more } else { blocks };
            }
        }
        let [data, parity] = [width(blocks) - parity, parity].map(|strips| u32::try_from(strips).unwrap_or(0));
        Level { down, blocks, scheme: Scheme::new(data.min(full.data().into()), parity).expect("a part of a scheme") }
    }

    fn serving(&self, level: Level) -> impl Iterator<Item = &Set> {
        let serves =
            move |scheme: Scheme| scheme.parity() >= level.scheme.parity() && scheme.data() >= level.scheme.data();
        self.groups.iter().filter(move |(scheme, _)| serves(*scheme)).map(|(_, set)| set)
    }

    /// A narrow group has only one device of each domain, and all of them are needed for their room.
    fn use_every_device(&mut self, level: Level) {
        let outages: Vec<_> = if level.down == 0 { vec![None] } else { (0..self.domain_count).map(Some).collect() };
        for outage in outages {
            let up: BTreeSet<_> = (0..self.domain_count).filter(|domain| Some(*domain) != outage).collect();
            let is_up = |device: &usize| up.contains(&self.domains[*device]);
            let mut unused: BTreeSet<_> = (0..self.domains.len()).filter(is_up).collect();
            self.serving(level)
                .filter(|set| set.iter().all(is_up))
                .flatten()
                .for_each(|device| _ = unused.remove(device));
            while !unused.is_empty() {
                self.add(level, &up, &unused).iter().for_each(|device| _ = unused.remove(device));
            }
        }
    }

    /// Domains, no more than the level's number, that leave none of its groups whole.
    fn spoilers(&self, level: Level) -> Option<Vec<usize>> {
        fn search(sets: &[&Set], left: usize) -> Option<Vec<usize>> {
            let Some(first) = sets.first() else { return Some(Vec::new()) };
            let left = left.checked_sub(1)?;
            first.iter().find_map(|domain| {
                let spared = |set: &&Set| !set.contains(domain);
                let found = match left {
                    0 => (!sets.iter().any(spared)).then(Vec::new),
                    _ => search(&sets.iter().copied().filter(spared).collect::<Vec<_>>(), left),
                };
                found.map(|others| [others, vec![*domain]].concat())
            })
        }
        let in_domains = |set: &Set| set.iter().map(|device| self.domains[*device]).collect::<BTreeSet<_>>();
        let distinct: BTreeSet<Set> = self.serving(level).map(|set| in_domains(set).into_iter().collect()).collect();
        let mut sets: Vec<_> = distinct.iter().collect();
        sets.sort_by_key(|set| set.len());
        search(&sets, level.down)
    }

    /// The domains outside `level.down` blocks, among which are those of the spoilers.
    fn blocks_without(&self, level: Level, spoilers: &[usize]) -> BTreeSet<usize> {
        let mut spoilt: BTreeSet<_> = spoilers.iter().map(|domain| domain % level.blocks).collect();
        for block in 0..level.blocks {
            if spoilt.len() < level.down {
                spoilt.insert(block);
            }
        }
        (0..self.domain_count).filter(|domain| !spoilt.contains(&(domain % level.blocks))).collect()
    }

    /// Makes a group within `domains`, of `wanted` devices where it can, and else of the least used.
    fn add(&mut self, level: Level, domains: &BTreeSet<usize>, wanted: &BTreeSet<usize>) -> Set {
        let mut best = BTreeMap::new();
        for (device, domain) in self.domains.iter().enumerate().filter(|(_, domain)| domains.contains(domain)) {
            let rank = (!wanted.contains(&device), self.uses[device], device);
            best.entry(*domain).and_modify(|other| *other = rank.min(*other)).or_insert(rank);
        }
        let mut ranked: Vec<_> = best.into_values().collect();
        ranked.sort_unstable();
        let set: Set = ranked.into_iter().map(|(.., device)| device).take(level.scheme.width().into()).collect();
        assert_eq!(set.len(), usize::from(level.scheme.width()), "a level is no wider than the domains that it leaves");
        set.iter().for_each(|device| self.uses[*device] += 1);
        self.groups.push((level.scheme, set.clone()));
        self.added.push((level.scheme, set.clone()));
        set
    }
}
