//! Following the desired state, and reporting what is so.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use varve_agent::Agent;
use varve_io::{Listener, Runtime};
use varve_link::Identity;
use varve_nvme::{Export, Target};
use varve_peer::Peers;
use varve_reactor::Reactor;
use varve_types::{DesiredState, NodeReport, VolumeAssignment, VolumeId};
use varve_volume::{Resources, Tuning};

use crate::{NodeError, devices::Device, headship::Headship};

/// How often counters are looked at. A report is sent only if one has changed.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Node {
    pub(crate) runtime: Rc<dyn Runtime>,
    pub(crate) agent: Agent,
    pub(crate) target: Rc<Target>,
    pub(crate) resources: Rc<Resources>,
    /// One for each task that heads a volume. A task that has nothing left to do removes its own.
    pub(crate) headships: RefCell<BTreeMap<VolumeId, Rc<Headship>>>,
    peers: Rc<Peers>,
    devices: Vec<Device>,
    desired: RefCell<Arc<DesiredState>>,
    report_is_queued: Cell<bool>,
}

impl Node {
    pub(crate) fn new(
        reactor: &Reactor,
        agent: Agent,
        target: Rc<Target>,
        devices: Vec<Device>,
        first: Arc<DesiredState>,
        volume_memory_bytes: u64,
    ) -> Rc<Self> {
        let identity = Identity { cluster: first.cluster, node: first.node, key: first.peer_key.clone() };
        let stores = devices.iter().flat_map(|device| &device.store).cloned();
        let peers = Peers::new(reactor.runtime(), reactor.network(), identity, stores);
        Rc::new(Self {
            runtime: reactor.runtime(),
            agent,
            target,
            resources: Resources::new(peers.clone(), volume_memory_bytes, Tuning::default()),
            headships: RefCell::default(),
            peers,
            devices,
            desired: RefCell::new(first),
            report_is_queued: Cell::new(false),
        })
    }

    pub(crate) async fn run(self: Rc<Self>, peer_listener: Box<dyn Listener>) -> Result<(), NodeError> {
        self.runtime.spawn(self.peers.clone().serve(peer_listener));
        self.runtime.spawn(self.clone().report_counters());
        self.runtime.spawn(self.clone().purge_deleted());
        let mut states = self.agent.desired();
        loop {
            let desired = states.borrow_and_update().clone().ok_or(NodeError::AgentStopped)?;
            self.apply(desired)?;
            self.target.set_ready();
            self.report_soon();
            states.changed().await.map_err(|_| NodeError::AgentStopped)?;
        }
    }

    fn apply(self: &Rc<Self>, desired: Arc<DesiredState>) -> Result<(), NodeError> {
        let before = self.desired.replace(desired.clone());
        if (before.cluster, before.node, &before.peer_key) != (desired.cluster, desired.node, &desired.peer_key) {
            return Err(NodeError::IdentityChanged);
        }
        self.peers.set_map(desired.map.clone());

        let headed: BTreeMap<_, _> =
            desired.volumes.iter().filter(|volume| volume.head).map(|volume| (volume.spec.id, volume)).collect();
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
        Ok(())
    }

    /// Changes that come together make one report.
    pub(crate) fn report_soon(self: &Rc<Self>) {
        if !self.report_is_queued.replace(true) {
            let node = self.clone();
            self.runtime.spawn(async move {
                varve_io::yield_now().await;
                node.report_is_queued.set(false);
                node.agent.report(NodeReport {
                    applied_revision: node.desired.borrow().revision,
                    devices: node.devices.iter().map(Device::report).collect(),
                    heads: node
                        .headships
                        .borrow()
                        .values()
                        .filter_map(|headship| headship.report(&node.target))
                        .collect(),
                });
            });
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
            for store in self.devices.iter().flat_map(|device| &device.store).filter(|_| !desired.tombstones.is_empty())
            {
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
