//! How devices are, and what that means for the groups that they are in.

use std::collections::BTreeSet;

use varve_types::{DeviceId, DeviceReport, DeviceState, Layout, NodeId};

use super::{Cluster, Device, Duty, Group, Node, Stage};

/// What fails together. A label never equals an unlabelled node, whatever their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Domain<'a> {
    Label(&'a str),
    Node(NodeId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceStatus<'a> {
    Online,
    /// Its node is not heard from.
    Offline,
    /// It does not complete I/O.
    Stalled,
    /// Its node is heard from, and does not have it.
    Missing,
    Failed(&'a str),
}

/// How full the fullest device in use is, against the cluster's thresholds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fullness {
    #[default]
    Ok,
    Warning,
    Critical,
    Full,
}

/// With less room than the largest shard takes, a device may refuse the next segment.
const LEAST_ROOM_BYTES: u64 = 4 << 20;

impl Node {
    pub fn domain(&self) -> Domain<'_> {
        self.failure_domain.as_deref().map_or(Domain::Node(self.id), Domain::Label)
    }
}

impl Cluster {
    pub fn node_of(&self, device: DeviceId) -> &Node {
        &self.nodes[&self.devices[&device].node]
    }

    pub fn domain_of(&self, device: DeviceId) -> Domain<'_> {
        self.node_of(device).domain()
    }

    /// For people: a replaced drive often has the path of the one before it, so the id is part of it.
    pub fn device_name(&self, device: DeviceId) -> String {
        format!("device {device} ({} on {})", self.devices[&device].path, self.node_of(device).name)
    }

    /// The last that its node said of it, which may be from a session that has ended.
    pub fn device_report(&self, device: DeviceId) -> Option<&DeviceReport> {
        self.presence.get(&self.devices[&device].node)?.devices.get(&device)
    }

    pub fn device_status(&self, device: DeviceId) -> DeviceStatus<'_> {
        let Some(presence) = self.presence.get(&self.devices[&device].node).filter(|node| node.is_reporting()) else {
            return DeviceStatus::Offline;
        };
        match presence.devices.get(&device).map(|report| &report.state) {
            None => DeviceStatus::Missing,
            Some(DeviceState::Failed { reason }) => DeviceStatus::Failed(reason),
            Some(DeviceState::Stalled) => DeviceStatus::Stalled,
            Some(DeviceState::Online) if presence.stage == Stage::Online => DeviceStatus::Online,
            Some(DeviceState::Online) => DeviceStatus::Offline,
        }
    }

    pub fn is_device_online(&self, device: DeviceId) -> bool {
        self.device_status(device) == DeviceStatus::Online
    }

    /// Failed or missing, where one that is offline or stalled is expected back.
    pub fn is_device_broken(&self, device: DeviceId) -> bool {
        matches!(self.device_status(device), DeviceStatus::Failed(_) | DeviceStatus::Missing)
    }

    /// Its own duty, or `Drained` for as long as its node is.
    pub fn duty(&self, device: DeviceId) -> Duty {
        match &self.devices[&device] {
            Device { duty: Duty::Active | Duty::Lost, node, .. } if self.drained.contains(node) => Duty::Drained,
            device => device.duty,
        }
    }

    /// Whether it may be given a slot or a journal now.
    pub fn is_device_ready(&self, device: DeviceId) -> bool {
        self.duty(device) == Duty::Active
            && self.is_device_online(device)
            && !self.is_stopping(self.devices[&device].node)
    }

    /// The devices in use that are not known to be lost.
    pub fn usable_devices(&self) -> impl Iterator<Item = &Device> {
        let in_use = self.devices.values().filter(|device| !device.removed && self.duty(device.id) == Duty::Active);
        in_use.filter(|device| !self.is_device_broken(device.id))
    }

    /// The failure domains that have a usable device.
    pub fn domain_count(&self) -> usize {
        self.count_domains(self.usable_devices().map(|device| device.id))
    }

    /// The failure domains that have a device which could take a journal, if only for want of another.
    pub fn online_domain_count(&self) -> usize {
        let serves = |device: &DeviceId| self.is_device_online(*device) && self.may_be_written(*device);
        self.count_domains(self.devices.keys().copied().filter(serves))
    }

    /// False for one that an operator may pull at any time.
    pub fn may_be_written(&self, device: DeviceId) -> bool {
        let device = &self.devices[&device];
        !device.removed && device.duty != Duty::Condemned
    }

    pub fn count_domains(&self, devices: impl Iterator<Item = DeviceId>) -> usize {
        devices.map(|device| self.domain_of(device)).collect::<BTreeSet<_>>().len()
    }

    /// Whether a moved device or a changed label has broken the group's placement: two slots in one failure domain or,
    /// without parity, slots on two nodes. New data there would not survive what its scheme promises.
    pub fn is_misplaced(&self, group: &Group) -> bool {
        let slots = group.slots.iter();
        if group.layout.scheme.parity() == 0 {
            slots.map(|device| self.devices[device].node).collect::<BTreeSet<_>>().len() > 1
        } else {
            self.count_domains(slots.copied()) < group.slots.len()
        }
    }

    /// Whether it must take no new data: it is misplaced, or has a device that an operator may pull at any time.
    pub fn is_retired(&self, group: &Group) -> bool {
        self.is_misplaced(group) || group.slots.iter().any(|device| !self.may_be_written(*device))
    }

    /// The groups with this layout's parity that may hold a volume. A writer falls back on narrower ones, and without
    /// parity it keeps to the head's own.
    pub fn groups_for(&self, layout: Layout, head: NodeId) -> impl Iterator<Item = &Group> {
        let parity = layout.scheme.parity();
        self.groups.values().filter(move |group| {
            (group.layout.strip, group.layout.scheme.parity()) == (layout.strip, parity)
                && group.layout.scheme.data() <= layout.scheme.data()
                && (parity > 0 || group.slots.iter().any(|device| self.devices[device].node == head))
        })
    }

    /// The level, the fullest device that is in use and online, and how much of what it can hold is taken, in percent.
    pub fn fullest(&self) -> Option<(Fullness, DeviceId, u8)> {
        let settings = self.spec.settings;
        let in_use = self.usable_devices().filter(|device| self.is_device_online(device.id));
        let levels = in_use.filter_map(|device| self.device_report(device.id)).filter_map(|report| {
            let (used, room) = (u128::from(report.used_bytes), u128::from(report.room_bytes));
            let percent = u8::try_from((used * 100).checked_div(used + room)?).ok()?;
            let level = match percent {
                _ if report.room_bytes < LEAST_ROOM_BYTES => Fullness::Full,
                _ if percent >= settings.critical_percent => Fullness::Critical,
                _ if percent >= settings.warning_percent => Fullness::Warning,
                _ => Fullness::Ok,
            };
            Some((level, report.id, percent))
        });
        levels.max_by_key(|(level, _, percent)| (*level, *percent))
    }
}
