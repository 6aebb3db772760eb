//! A cluster in memory whose nodes do as they are told, in virtual time.
//!
//! Time jumps from one [`Cluster::deadline`] to the next, so a timed decision that names no deadline is never made.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Deref, DerefMut},
    time::Duration,
};

use varve_types::*;

use super::model::{GIB, Model, device};
use crate::{
    decide::{desired, epochs},
    model::{Cluster, Stage},
};

pub(super) const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub(super) const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

#[derive(Clone, Default)]
pub(super) struct Puppet {
    pub(super) up: bool,
    /// Its session stands, and it neither acts nor reports.
    pub(super) frozen: bool,
    pub(super) stopping: bool,
    /// It opens no volume.
    pub(super) stuck: bool,
    /// Hosts that do not connect to it.
    pub(super) unreached_by: BTreeSet<String>,
    /// Devices that it leaves out of its journals.
    pub(super) avoid: Vec<DeviceId>,
    pub(super) devices: Vec<DeviceReport>,
    pub(super) keyed: BTreeSet<VolumeId>,
    heads: BTreeMap<VolumeId, HeadState>,
    last: Option<(DesiredState, NodeReport)>,
}

pub(super) struct World {
    model: Model,
    pub(super) puppets: BTreeMap<NodeId, Puppet>,
    /// In order of joining, which is that of their names.
    pub(super) nodes: Vec<NodeId>,
    /// The bytes in each slot of a group.
    pub(super) data: BTreeMap<GroupId, u64>,
    /// How far copies and scrubs get, in percent.
    pub(super) reach_percent: u64,
    /// What a finished copy reports.
    pub(super) copy_ends_as: CopyState,
    /// Groups of which no device is left to list the segments, so that a copy counts one as lost.
    pub(super) unlisted: BTreeSet<GroupId>,
    /// Each slot that was ever handed over, and to which device.
    pub(super) moves: BTreeSet<(GroupId, Generation, DeviceId)>,
}

impl Deref for World {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}

impl DerefMut for World {
    fn deref_mut(&mut self) -> &mut Model {
        &mut self.model
    }
}

impl World {
    /// Nodes of one device each, which have been up for a while.
    pub(super) fn new(scheme: &str, nodes: usize) -> Self {
        let mut world = Self {
            model: Model::new(scheme, 1),
            puppets: BTreeMap::new(),
            nodes: Vec::new(),
            data: BTreeMap::new(),
            reach_percent: 100,
            copy_ends_as: CopyState::Done { lost: 0, heard_all: true },
            unlisted: BTreeSet::new(),
            moves: BTreeSet::new(),
        };
        (0..nodes).for_each(|_| _ = world.join(None, &[GIB]));
        world.run(secs(30));
        world
    }

    pub(super) fn join(&mut self, label: Option<&str>, sizes: &[u64]) -> NodeId {
        let node = self.model.add_node(label, sizes);
        self.puppets.insert(node, Puppet { up: true, devices: self.model.devices_of(node), ..Puppet::default() });
        self.nodes.push(node);
        node
    }

    pub(super) fn puppet(&mut self, node: NodeId) -> &mut Puppet {
        self.puppets.get_mut(&node).unwrap()
    }

    pub(super) fn kill(&mut self, node: NodeId) {
        let puppet = self.puppet(node);
        (puppet.up, puppet.stopping, puppet.last) = (false, false, None);
        puppet.heads.clear();
        self.model.disconnect(node);
    }

    pub(super) fn start(&mut self, node: NodeId) {
        self.puppet(node).up = true;
        self.run(Duration::ZERO);
    }

    /// The nodes run on, and each dials in again when it is started.
    pub(super) fn restart_control_plane(&mut self) {
        self.model.reload();
        self.puppets.values_mut().for_each(|puppet| (puppet.up, puppet.last) = (false, None));
        self.model.reconcile();
    }

    pub(super) fn serve(&mut self, name: &str) -> crate::model::Volume {
        self.model.create(name, None).unwrap();
        self.model.publish(name);
        self.run(Duration::ZERO);
        self.volume(name)
    }

    /// The node restarts with a blank device in place of its first.
    pub(super) fn wipe(&mut self, node: NodeId) {
        self.kill(node);
        let (id, size) = (DeviceId::from_bytes(self.model.id()), self.puppets[&node].devices[0].size_bytes);
        self.puppet(node).devices[0] = device(id, size);
        self.start(node);
    }

    /// Puts as much in every group of the default scheme as makes the devices `percent` full on average.
    pub(super) fn fill(&mut self, percent: u64) {
        let (cluster, layout) = (self.cluster(), self.cluster().spec.layout);
        let groups: Vec<_> = cluster.groups.values().filter(|group| group.layout == layout).map(|g| g.id).collect();
        let raw_bytes: u64 = cluster.devices.values().map(|device| device.size_bytes).sum();
        let slot_bytes = raw_bytes / 100 * percent / (groups.len() as u64 * u64::from(layout.scheme.width()));
        self.data = groups.into_iter().map(|group| (group, slot_bytes / 100 * 100)).collect();
        self.run(Duration::ZERO);
    }

    pub(super) fn run(&mut self, span: Duration) {
        let end = self.model.now + span;
        loop {
            self.model.reconcile();
            let mut rounds = 0..1000;
            while self.nodes.clone().into_iter().filter(|node| self.act(*node)).count() > 0 {
                rounds.next().expect("the cluster comes to rest");
            }
            match self.cluster().deadline().filter(|due| *due <= end) {
                Some(due) => self.model.now = due,
                None => break self.model.now = end,
            }
        }
    }

    /// Returns whether the node had anything new to say.
    fn act(&mut self, node: NodeId) -> bool {
        let mut puppet = self.puppets[&node].clone();
        if !puppet.up || puppet.frozen {
            return false;
        }
        let desired = desired::for_node(self.cluster(), node, 0);
        if self.cluster().is_node_online(node) {
            puppet.heads = desired.volumes.iter().filter_map(|volume| self.head(node, &puppet, volume)).collect();
        }
        puppet.devices.iter_mut().for_each(|device| self.store(&desired, device));
        let heads = puppet.heads.iter().map(|(volume, state)| (*volume, state.clone()));
        let report = NodeReport {
            applied_revision: 0,
            devices: puppet.devices.clone(),
            heads: heads
                .map(|(volume, state)| HeadReport { volume, state, stats: VolumeStats::default(), progress: None })
                .collect(),
            connected_hosts: desired.volumes.iter().map(|v| (v.spec.id, &v.hosts - &puppet.unreached_by)).collect(),
            stopping: puppet.stopping,
            demands: BTreeMap::new(),
            keyed: puppet.keyed.clone(),
        };
        let said = Some((desired, report.clone()));
        let is_new = puppet.last != said;
        self.puppets.insert(node, Puppet { last: said, ..puppet });
        if is_new {
            let presence = self.model.cluster_mut().presence_mut(node);
            if presence.stage == Stage::Gone {
                presence.greet();
            }
            presence.take_report(report);
            presence.stage = Stage::Online;
            self.model.reconcile();
            self.check_placement();
        }
        is_new
    }

    fn check_placement(&self) {
        let cluster = self.cluster();
        for group in cluster.groups.values().filter(|group| !group.handovers.is_empty()) {
            let domains = (0..group.slots.len()).map(|slot| cluster.count_domains(group.holders_of(slot)));
            assert_eq!(domains.sum::<usize>(), cluster.count_domains(group.holders()), "two slots share a domain");
            assert_eq!(group.holders().count(), group.holders().collect::<BTreeSet<_>>().len());
            assert!(
                group.handovers.values().all(|handover| (1..=Handover::MAX_SOURCES).contains(&handover.from.len()))
            );
        }
    }

    fn head(&mut self, node: NodeId, puppet: &Puppet, volume: &VolumeAssignment) -> Option<(VolumeId, HeadState)> {
        let id = volume.spec.id;
        let opening = |why: String| HeadState::Opening { waiting_for: why };
        let state = match (volume.role, puppet.heads.get(&id)) {
            (Role::Standby, _) => return None,
            (Role::Leaving, _) => HeadState::Resigned,
            _ if puppet.stuck => opening("it is stuck".into()),
            (_, Some(&HeadState::Serving { epoch }))
                if volume.rejournal != Some(epoch) && self.cluster().volumes[&id].epoch() == epoch =>
            {
                HeadState::Serving { epoch }
            }
            _ => match self.model.decide(|cluster| epochs::grant(cluster, node, id, &puppet.avoid)) {
                Ok(EpochGrant { epoch, predecessor, .. }) => {
                    let activation = Activation { volume: id, epoch, recovered: predecessor.epoch() };
                    self.model.decide(|cluster| epochs::activate(cluster, node, activation)).unwrap();
                    HeadState::Serving { epoch }
                }
                Err(refusal) => opening(refusal.to_string()),
            },
        };
        Some((id, state))
    }

    fn store(&mut self, desired: &DesiredState, device: &mut DeviceReport) {
        if device.state != DeviceState::Online {
            *device = DeviceReport::bare(device.id, device.path.clone(), device.state.clone(), device.size_bytes);
            return;
        }
        let (finished, part) = (self.reach_percent == 100, |bytes: u64| bytes * self.reach_percent / 100);
        (device.group_bytes, device.copies) = Default::default();
        for (&id, group) in desired.map.groups.iter() {
            let Some(slot) = group.slots.iter().find(|slot| slot.holders().any(|holder| holder == device.id)) else {
                continue;
            };
            let mut bytes = self.data.get(&id).copied().unwrap_or(0);
            if let Some(&Handover { since, .. }) = slot.handover.as_ref().filter(|_| slot.device == device.id) {
                self.moves.insert((id, since, device.id));
                let state = match finished || bytes == 0 {
                    _ if self.unlisted.contains(&id) => CopyState::Done { lost: 1, heard_all: true },
                    true => self.copy_ends_as.clone(),
                    false => CopyState::Running,
                };
                device.copies.push(CopyReport { group: id, since, total_bytes: bytes, done_bytes: part(bytes), state });
                bytes = part(bytes);
            }
            device.group_bytes.extend((bytes > 0).then_some((id, bytes)));
        }
        device.used_bytes = device.group_bytes.values().sum();
        device.room_bytes = device.size_bytes.checked_sub(device.used_bytes).expect("no device is overfilled");
        device.scrub = desired.scrubs.get(&device.id).map(|&pass| {
            let (total_bytes, done_bytes) = (device.used_bytes, part(device.used_bytes));
            ScrubReport { pass, total_bytes, done_bytes, repaired: 1, lost: 0, finished }
        });
    }
}

pub(super) fn event_kinds(cluster: &Cluster) -> Vec<&str> {
    cluster.watch.events.after(0).map(|event| event.kind.as_str()).collect()
}
