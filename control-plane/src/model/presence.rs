//! What a node has told this process. None of it is stored.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{EitherOrBoth, Itertools};
use varve_types::{Demand, DeviceId, DeviceReport, HeadReport, NodeReport, PoolId, VolumeId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// No session. The devices are as last reported, for their counters.
    #[default]
    Gone,
    /// In session, with no report yet.
    Greeted,
    /// Its devices are being recorded and put in groups.
    Reported,
    Online,
}

/// How far a report reaches beyond the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// Counters and the states of heads, which change no desired state.
    Progress,
    /// Which volumes the node has, which decides its tombstones.
    Holdings,
    /// How much it wants of its pools, which decides what the others get.
    Demands,
    /// Which devices it has and how they are.
    Devices,
}

#[derive(Clone, Debug, Default)]
pub struct Presence {
    pub stage: Stage,
    /// The number of its newest session. Older ones no longer speak for it.
    pub session: u64,
    /// The release that it named in its last hello.
    pub version: String,
    pub applied_revision: u64,
    /// A caller waits for the node to apply this revision, so it must be sent one even if nothing differs.
    pub wanted_revision: u64,
    pub devices: BTreeMap<DeviceId, DeviceReport>,
    pub heads: BTreeMap<VolumeId, HeadReport>,
    pub connected_hosts: BTreeMap<VolumeId, BTreeSet<String>>,
    pub demands: BTreeMap<PoolId, Demand>,
    pub keyed: BTreeSet<VolumeId>,
    /// The volumes whose heads or hosts have changed since the last observation.
    pub stirred: BTreeSet<VolumeId>,
    pub stopping: bool,
    /// How many reports have come, in all its sessions.
    pub reports: u64,
}

impl Presence {
    /// Begins a session in place of any other, and returns its number.
    pub fn greet(&mut self) -> u64 {
        self.leave();
        self.stage = Stage::Greeted;
        self.session += 1;
        self.session
    }

    pub fn leave(&mut self) {
        self.stage = Stage::Gone;
        self.applied_revision = 0;
        self.stirred.extend(self.heads.keys().chain(self.connected_hosts.keys()));
        self.heads.clear();
        self.connected_hosts.clear();
        self.demands.clear();
        self.keyed.clear();
        self.stopping = false;
    }

    /// Whether `devices` and `heads` come from a session that is still up.
    pub fn is_reporting(&self) -> bool {
        matches!(self.stage, Stage::Reported | Stage::Online)
    }

    pub fn take_report(&mut self, report: NodeReport) -> News {
        let devices: BTreeMap<_, _> = report.devices.into_iter().map(|device| (device.id, device)).collect();
        let heads: BTreeMap<_, _> = report.heads.into_iter().map(|head| (head.volume, head)).collect();
        let pairs = || self.devices.values().zip(devices.values());
        let same_devices = self.devices.keys().eq(devices.keys())
            && pairs().all(|(a, b)| a.path == b.path && a.state == b.state && a.size_bytes == b.size_bytes);
        let news = if !self.is_reporting() || !same_devices {
            News::Devices
        } else if self.demands != report.demands {
            News::Demands
        } else if !pairs().all(|(a, b)| a.volumes == b.volumes) || !self.heads.keys().eq(heads.keys()) {
            News::Holdings
        } else {
            News::Progress
        };
        if !self.is_reporting() {
            self.stage = Stage::Reported;
        }
        self.stirred.extend(differing(&self.heads, &heads, |a, b| a.state == b.state && a.progress == b.progress));
        self.stirred.extend(differing(&self.connected_hosts, &report.connected_hosts, |a, b| a == b));
        (self.applied_revision, self.devices, self.heads) = (report.applied_revision, devices, heads);
        (self.connected_hosts, self.demands, self.stopping) = (report.connected_hosts, report.demands, report.stopping);
        self.keyed = report.keyed;
        self.reports += 1;
        news
    }
}

fn differing<T>(old: &BTreeMap<VolumeId, T>, new: &BTreeMap<VolumeId, T>, same: fn(&T, &T) -> bool) -> Vec<VolumeId> {
    let differs = |pair: EitherOrBoth<(&VolumeId, &T), (&VolumeId, &T)>| match pair {
        EitherOrBoth::Both((_, old), (_, new)) if same(old, new) => None,
        other => Some(*other.into_left().0),
    };
    old.iter().merge_join_by(new, |a, b| a.0.cmp(b.0)).filter_map(differs).collect()
}
