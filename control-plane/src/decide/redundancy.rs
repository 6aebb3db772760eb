//! How many more failure domains a volume's data can lose, and whether it has somewhere to be written.
//!
//! The control plane knows no segments, so it takes a volume to have data in every group of its scheme that holds any.

use std::collections::BTreeMap;

use varve_types::{HeadState, Layout, NodeId};

use super::survey::Survey;
use crate::model::{Cluster, Group, Volume};

/// The best that a writer can find with all its devices online.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Writable {
    Nothing,
    Narrow,
    Full,
}

/// The state of the groups that a volume may use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Footing {
    /// Below 0 if some data cannot be read.
    pub(super) tolerance: i32,
    pub(super) writable: Writable,
}

/// Volumes that agree in this have the same footing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Kind {
    layout: Layout,
    min_copies: u8,
    /// Set for a volume without parity.
    home: Option<NodeId>,
    may_have_narrow_data: bool,
}

pub(super) struct Footings<'a> {
    cluster: &'a Cluster,
    survey: Survey,
    known: BTreeMap<Kind, Footing>,
}

fn signed(count: usize) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

/// During a handover some shards are only on the old device and some only on the new, so a slot needs all its holders.
pub(super) fn of_group(cluster: &Cluster, group: &Group) -> i32 {
    let is_whole = |slot: &usize| group.holders_of(*slot).all(|holder| cluster.is_device_online(holder));
    let whole: Vec<_> = (0..group.slots.len()).filter(is_whole).collect();
    let spare_slots = signed(whole.len()) - i32::from(group.layout.scheme.data());
    if spare_slots <= 0 {
        return spare_slots;
    }
    let mut by_domain = BTreeMap::<_, i32>::new();
    whole.iter().for_each(|slot| *by_domain.entry(cluster.domain_of(group.slots[*slot])).or_default() += 1);
    let mut counts: Vec<_> = by_domain.into_values().collect();
    counts.sort_unstable();
    let losses = counts.into_iter().rev().scan(0, |lost, count| {
        *lost += count;
        Some(*lost)
    });
    signed(losses.take_while(|lost| *lost <= spare_slots).count())
}

/// A write may be on only w members, and those may be the ones that are down.
pub(super) fn of_journal(cluster: &Cluster, volume: &Volume) -> Option<i32> {
    let journal = &volume.open_tenure()?.journal;
    let up = cluster.count_domains(journal.members.iter().copied().filter(|member| cluster.is_device_online(*member)));
    Some(signed(up) - signed(journal.recovery_quorum()))
}

pub(super) fn is_writable(cluster: &Cluster, group: &Group) -> bool {
    group.slots.iter().all(|device| cluster.is_device_online(*device)) && !cluster.is_retired(group)
}

impl<'a> Footings<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, survey: Survey::new(cluster), known: BTreeMap::new() }
    }

    /// A clone is no safer than what it reads, nor a volume than what is left of its former scheme.
    pub(super) fn of(&mut self, volume: &Volume) -> Footing {
        let mut footing = self.own(volume, volume.layout, volume.min_copies);
        for owner in self.cluster.lineage(volume) {
            for scheme in [owner.layout.scheme].into_iter().chain(owner.agenda.former_scheme) {
                let other =
                    self.own(owner, Layout { scheme, ..owner.layout }, owner.min_copies.min(scheme.parity() + 1));
                footing.tolerance = footing.tolerance.min(other.tolerance);
            }
        }
        footing
    }

    fn own(&mut self, volume: &Volume, layout: Layout, min_copies: u8) -> Footing {
        let serving = self.cluster.head_report(volume).filter(|head| matches!(head.state, HeadState::Serving { .. }));
        let home = (volume.layout.scheme.parity() == 0).then_some(volume.head);
        let may_have_narrow_data = home.is_some() || serving.is_none_or(|head| head.stats.narrow_bytes > 0);
        let kind = Kind { layout, min_copies, home, may_have_narrow_data };
        *self.known.entry(kind).or_insert_with(|| footing(self.cluster, &self.survey, kind))
    }
}

fn footing(cluster: &Cluster, survey: &Survey, kind: Kind) -> Footing {
    let full = kind.layout.scheme;
    let mut footing = Footing { tolerance: full.parity().into(), writable: Writable::Nothing };
    for group in cluster.groups.values().filter(|group| group.layout.strip == kind.layout.strip) {
        let scheme = group.layout.scheme;
        let usable = scheme.data() <= full.data()
            && (kind.min_copies - 1..=full.parity()).contains(&scheme.parity())
            && kind.home.is_none_or(|home| group.slots.iter().any(|device| cluster.devices[device].node == home));
        if !usable {
            continue;
        }
        let width = if scheme == full || kind.home.is_some() { Writable::Full } else { Writable::Narrow };
        if width > footing.writable && is_writable(cluster, group) {
            footing.writable = width;
        }
        if survey.may_hold_data(group) && (scheme == full || kind.may_have_narrow_data) {
            footing.tolerance = footing.tolerance.min(of_group(cluster, group));
        }
    }
    footing
}
