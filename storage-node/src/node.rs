//! Following the desired state, and reporting what is so.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use varve_io::{Listener, Network, Runtime};
use varve_link::Identity;
use varve_nvme::{Export, Target};
use varve_peer::Peers;
use varve_types::{DesiredState, NodeReport, Role, VolumeAssignment, VolumeId};
use varve_volume::{Resources, Tuning};

use crate::{Control, Device, NodeError, headship::Headship};

/// How often counters are looked at. A report is sent only if one has changed.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// What a node runs on.
pub struct Parts {
    pub runtime: Rc<dyn Runtime>,
    pub network: Rc<dyn Network>,
    pub peer_listener: Box<dyn Listener>,
    pub control: Rc<dyn Control>,
    pub target: Rc<Target>,
    pub devices: Vec<Device>,
    pub volume_memory_bytes: u64,
    pub tuning: Tuning,
}

pub struct Node {
    pub(crate) runtime: Rc<dyn Runtime>,
    pub(crate) control: Rc<dyn Control>,
    pub(crate) target: Rc<Target>,
    pub(crate) resources: Rc<Resources>,
    /// One for each task that heads a volume. A task that has nothing left to do removes its own.
    pub(crate) headships: RefCell<BTreeMap<VolumeId, Rc<Headship>>>,
    peers: Rc<Peers>,
    devices: Vec<Device>,
    desired: RefCell<Arc<DesiredState>>,
    stopping: Cell<bool>,
    report_is_queued: Cell<bool>,
}

impl Node {
    /// Starts to follow `first`.
    pub fn start(parts: Parts, first: Arc<DesiredState>) -> Result<Rc<Self>, NodeError> {
        let Parts { runtime, network, peer_listener, control, target, devices, volume_memory_bytes, tuning } = parts;
        let identity = Identity { cluster: first.cluster, node: first.node, key: first.peer_key.clone() };
        let peers = Peers::new(runtime.clone(), network, identity, devices.iter().filter_map(Device::store).cloned());
        let node = Rc::new(Self {
            runtime,
            control,
            target,
            resources: Resources::new(peers.clone(), volume_memory_bytes, tuning),
            headships: RefCell::default(),
            peers,
            devices,
            desired: RefCell::new(first.clone()),
            stopping: Cell::new(false),
            report_is_queued: Cell::new(false),
        });
        node.apply(first)?;
        node.target.set_ready();
        node.runtime.spawn(node.peers.clone().serve(peer_listener));
        node.runtime.spawn(node.clone().report_counters());
        node.runtime.spawn(node.clone().purge_deleted());
        Ok(node)
    }

    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Tells the control plane that the node is about to stop.
    pub async fn hand_over(self: &Rc<Self>) {
        self.stopping.set(true);
        self.report_soon();
    }

    pub fn apply(self: &Rc<Self>, desired: Arc<DesiredState>) -> Result<(), NodeError> {
        let before = self.desired.replace(desired.clone());
        if (before.cluster, before.node, &before.peer_key) != (desired.cluster, desired.node, &desired.peer_key) {
            return Err(NodeError::IdentityChanged);
        }
        self.peers.set_map(desired.map.clone());

        let headed: BTreeMap<_, _> = desired
            .volumes
            .iter()
            .filter(|volume| volume.role == Role::Head)
            .map(|volume| (volume.spec.id, volume))
            .collect();
        for (id, assignment) in &headed {
            self.headships.borrow_mut().entry(*id).or_insert_with(|| Headship::start(self, assignment));
        }
        // Before the exports, so that a volume has grown by the time that hosts hear of it.
        for (id, headship) in self.headships.borrow().iter() {
            headship.assign(headed.get(id).copied());
        }

        let exported: BTreeSet<_> = desired.volumes.iter().map(|volume| &volume.nqn).collect();
        for gone in before.volumes.iter().filter(|volume| !exported.contains(&volume.nqn)) {
            self.target.remove_export(&gone.nqn);
        }
        desired.volumes.iter().for_each(|volume| self.target.set_export(export(volume)));
        self.report_soon();
        Ok(())
    }

    /// Changes that come together make one report.
    pub(crate) fn report_soon(self: &Rc<Self>) {
        if !self.report_is_queued.replace(true) {
            let node = self.clone();
            self.runtime.spawn(async move {
                varve_io::yield_now().await;
                node.report_is_queued.set(false);
                node.control.report(node.report());
            });
        }
    }

    fn report(&self) -> NodeReport {
        let desired = self.desired.borrow();
        let connected = desired.volumes.iter().map(|volume| (volume.spec.id, self.target.connected_hosts(&volume.nqn)));
        NodeReport {
            applied_revision: desired.revision,
            devices: self.devices.iter().map(Device::report).collect(),
            heads: self.headships.borrow().values().filter_map(|headship| headship.report(&self.target)).collect(),
            connected_hosts: connected.filter(|(_, hosts)| !hosts.is_empty()).collect(),
            stopping: self.stopping.get(),
        }
    }

    async fn report_counters(self: Rc<Self>) {
        loop {
            self.runtime.sleep(REPORT_INTERVAL).await;
            self.report_soon();
        }
    }

    /// It looks again and again, since a head that has not heard of the deletion yet may still be writing.
    async fn purge_deleted(self: Rc<Self>) {
        loop {
            self.runtime.sleep(REPORT_INTERVAL).await;
            let desired = self.desired.borrow().clone();
            for store in self.devices.iter().filter_map(Device::store).filter(|_| !desired.tombstones.is_empty()) {
                for volume in store.usage().volumes.intersection(&desired.tombstones) {
                    // A device that fails says so in its report.
                    if store.purge(*volume).await.is_ok() {
                        self.report_soon();
                    }
                }
            }
        }
    }
}

fn export(volume: &VolumeAssignment) -> Export {
    Export {
        nqn: volume.nqn.clone(),
        uuid: volume.spec.id.0,
        size_bytes: volume.spec.size_bytes,
        hosts: volume.hosts.clone(),
        controller_ids: volume.controller_ids.clone(),
        paths: volume.paths.iter().map(|path| path.address).collect(),
    }
}
