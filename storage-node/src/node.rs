//! Following the desired state, and reporting what is so.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use tokio::sync::Semaphore;
use varve_device::DeviceStore;
use varve_io::{Network, Runtime, Signal};
use varve_link::{Identity, Server};
use varve_nvme::{Export, ExportId, HostAccess, Target};
use varve_peer::Peers;
use varve_repair::Keeper;
use varve_types::{DataKey, DesiredState, DeviceId, NodeReport, PeerKey, Plan, Role, VolumeAssignment, VolumeId};
use varve_volume::{Resources, Tuning};

use crate::{Control, Device, Division, NodeError, headship::Headship, qos::Traffic, survey, transfers};

/// How often counters are looked at. A report is sent only if one has changed.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// How many volumes may pause at once to move or to change their journal.
const CONCURRENT_SWITCHES: usize = 4;
/// How long a node that is stopping waits for the control plane to move one more of its heads.
const HANDOVER_PATIENCE: Duration = Duration::from_millis(750);
/// It then stops whatever is left. Less than the grace that systemd and Kubernetes give by default.
pub(crate) const HANDOVER_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    HandingOver,
    GivingUp,
}

/// What one reactor of a node runs on.
pub struct Parts {
    pub runtime: Rc<dyn Runtime>,
    pub network: Rc<dyn Network>,
    pub division: Division,
    pub control: Rc<dyn Control>,
    pub target: Rc<Target>,
    pub devices: Vec<Device>,
    pub volume_memory_bytes: u64,
    pub tuning: Tuning,
}

pub struct Node {
    pub(crate) runtime: Rc<dyn Runtime>,
    pub(crate) network: Rc<dyn Network>,
    pub(crate) control: Rc<dyn Control>,
    pub(crate) target: Rc<Target>,
    pub(crate) resources: Rc<Resources>,
    /// One for each task that heads a volume. A task that has nothing left to do removes its own.
    pub(crate) headships: RefCell<BTreeMap<VolumeId, Rc<Headship>>>,
    pub(crate) switches: Semaphore,
    pub(crate) store_turns: Semaphore,
    pub(crate) pull_turns: Semaphore,
    pub(crate) offer_turns: Rc<Semaphore>,
    /// The last that its devices were set to answer.
    survey: Cell<Option<u64>>,
    pub(crate) traffic: Rc<Traffic>,
    /// Of its exports, standbys too, so that a volume runs on and fails over while the key store is down.
    keys: RefCell<BTreeMap<VolumeId, DataKey>>,
    peers: Rc<Peers>,
    peer_server: Rc<Server>,
    division: Division,
    devices: Vec<Device>,
    keepers: BTreeMap<DeviceId, Rc<Keeper>>,
    desired: RefCell<Arc<DesiredState>>,
    life: Cell<Life>,
    headship_changed: Signal,
    report_is_queued: Cell<bool>,
}

impl Node {
    /// Starts to follow `first`.
    pub fn start(parts: Parts, first: Arc<DesiredState>) -> Result<Rc<Self>, NodeError> {
        let Parts { runtime, network, division, control, target, devices, volume_memory_bytes, tuning } = parts;
        let identity = Identity {
            cluster: first.cluster,
            node: first.node,
            key: first.peer_key.clone(),
            needs_tls: Rc::default(),
        };
        let peers =
            Peers::new(runtime.clone(), network.clone(), identity, devices.iter().filter_map(Device::store).cloned());
        let repair_bytes = volume_memory_bytes / 12;
        let keeper_bytes = repair_bytes / devices.len().max(1) as u64;
        let keep = |node: &Weak<Self>, store: &Rc<DeviceStore>| {
            let node = node.clone();
            let news = Rc::new(move || node.upgrade().iter().for_each(Self::report_soon));
            (store.label().device, Keeper::start(peers.clone(), store.clone(), keeper_bytes, news))
        };
        let node = Rc::new_cyclic(|node| Self {
            keepers: devices.iter().filter_map(Device::store).map(|store| keep(node, store)).collect(),
            traffic: Traffic::new(runtime.clone()),
            keys: RefCell::default(),
            runtime,
            network,
            control,
            target,
            resources: Resources::new(peers.clone(), volume_memory_bytes - repair_bytes, tuning),
            headships: RefCell::default(),
            peers: peers.clone(),
            peer_server: peers.clone().server(),
            division,
            devices,
            desired: RefCell::new(first.clone()),
            switches: Semaphore::new(CONCURRENT_SWITCHES),
            store_turns: Semaphore::new(transfers::CONCURRENT_WITH_STORE),
            pull_turns: Semaphore::new(transfers::CONCURRENT_PULLS),
            offer_turns: Rc::new(Semaphore::new(transfers::CONCURRENT_ANSWERS)),
            survey: Cell::new(None),
            life: Cell::new(Life::Running),
            headship_changed: Signal::default(),
            report_is_queued: Cell::new(false),
        });
        node.apply(first)?;
        let weak = Rc::downgrade(&node);
        node.peer_server.set_annex(Box::new(move |volume| {
            weak.upgrade()?.headships.borrow().get(&VolumeId::from_bytes(*volume))?.transfers.offer()
        }));
        node.devices.iter().filter_map(Device::store).for_each(|store| node.runtime.spawn(store.clone().watch()));
        node.runtime.spawn(node.clone().report_counters());
        node.runtime.spawn(node.clone().purge_deleted());
        Ok(node)
    }

    /// It answers nobody until it is given a listener or connections.
    pub fn peer_server(&self) -> &Rc<Server> {
        &self.peer_server
    }

    /// Has the control plane move the heads that it can, and resigns from the rest. States must still be applied.
    pub async fn hand_over(self: &Rc<Self>) {
        self.life.set(Life::HandingOver);
        self.report_soon();
        let count =
            |which: fn(&Headship) -> bool| self.headships.borrow().values().filter(|headship| which(headship)).count();
        let hand_over = async {
            loop {
                let left = count(|_| true);
                let progress = self.headship_changed.wait_until(|| left == 0 || count(|_| true) < left);
                let is_moving = || count(|headship| headship.is_leaving() && headship.is_open()) > 0;
                if left == 0 || self.runtime.timeout(HANDOVER_PATIENCE, progress).await.is_none() && !is_moving() {
                    break;
                }
            }
            self.life.set(Life::GivingUp);
            self.assign_heads();
            self.headship_changed.wait_until(|| count(Headship::is_open) == 0).await;
        };
        self.runtime.timeout(HANDOVER_DEADLINE, hand_over).await;
    }

    fn assign_heads(self: &Rc<Self>) {
        let desired = self.desired.borrow().clone();
        let headed = desired.volumes.iter().filter(|volume| volume.role != Role::Standby);
        let headed: BTreeMap<_, _> = headed.map(|volume| (volume.spec.id, volume)).collect();
        for (id, assignment) in &headed {
            self.headships.borrow_mut().entry(*id).or_insert_with(|| Headship::start(self, assignment));
        }
        for (id, headship) in self.headships.borrow().iter() {
            headship.assign(headed.get(id).copied(), self.keys.borrow().get(id), self.life.get() == Life::GivingUp);
        }
    }

    pub(crate) fn note_headship(self: &Rc<Self>) {
        self.headship_changed.notify();
        self.report_soon();
    }

    pub fn apply(self: &Rc<Self>, desired: Arc<DesiredState>) -> Result<(), NodeError> {
        let mut desired = self.division.own_part(desired);
        if desired.recovery.is_some() {
            // A host waits for as long as its path is inaccessible, and gives up if the export has gone.
            let standby = |volume| VolumeAssignment { role: Role::Standby, plan: Plan::default(), ..volume };
            Arc::make_mut(&mut desired).volumes = self.desired.borrow().volumes.iter().cloned().map(standby).collect();
        }
        let before = self.desired.replace(desired.clone());
        if (before.cluster, before.node, &before.peer_key) != (desired.cluster, desired.node, &desired.peer_key) {
            return Err(NodeError::IdentityChanged);
        }
        self.peers.set_map(desired.map.clone());
        self.keepers.iter().for_each(|(device, keeper)| keeper.order_scrub(desired.scrubs.get(device).copied()));
        let mut kept = self.keys.take();
        let mut key_of = |volume: &VolumeAssignment| kept.remove(&volume.spec.id).or_else(|| volume.key.clone());
        self.keys
            .replace(desired.volumes.iter().filter_map(|volume| Some((volume.spec.id, key_of(volume)?))).collect());
        self.traffic.apply(&desired, &self.division);
        // Before the exports, so that a volume has grown by the time that hosts hear of it.
        self.assign_heads();
        let exported: BTreeSet<_> = desired.volumes.iter().map(|volume| volume.spec.id).collect();
        for gone in before.volumes.iter().filter(|volume| !exported.contains(&volume.spec.id)) {
            self.target.remove_export(&export_id(gone));
        }
        desired.volumes.iter().for_each(|volume| self.target.set_export(export(volume, &desired.peer_key)));
        if desired.recovery.is_none() {
            self.target.set_ready();
        }
        let asked = desired.recovery.and_then(|recovery| recovery.survey);
        if let Some(survey) = asked.filter(|_| self.survey.replace(asked) != asked) {
            for store in self.devices.iter().filter_map(Device::store) {
                self.runtime.spawn(survey::tell(self.clone(), store.clone(), survey));
            }
        }
        self.report_soon();
        Ok(())
    }

    pub(crate) fn is_asked_for(&self, survey: u64) -> bool {
        self.desired.borrow().recovery.is_some_and(|recovery| recovery.survey == Some(survey))
    }

    /// Changes that come together make one report.
    pub(crate) fn report_soon(self: &Rc<Self>) {
        if !self.report_is_queued.replace(true) {
            let node = self.clone();
            self.runtime.spawn(async move {
                varve_io::yield_now().await;
                node.report_is_queued.set(false);
                node.division.report(node.report(), |report| node.control.report(report));
            });
        }
    }

    fn report(&self) -> NodeReport {
        let desired = self.desired.borrow();
        let connected =
            desired.volumes.iter().map(|volume| (volume.spec.id, self.target.connected_hosts(&export_id(volume))));
        NodeReport {
            applied_revision: desired.revision,
            devices: self.devices.iter().map(|device| device.report(&self.keepers)).collect(),
            heads: self.headships.borrow().values().filter_map(|headship| headship.report(&self.target)).collect(),
            connected_hosts: connected.filter(|(_, hosts)| !hosts.is_empty()).collect(),
            stopping: self.life.get() != Life::Running,
            demands: self.traffic.demands(),
            keyed: self.keys.borrow().keys().copied().collect(),
        }
    }

    async fn report_counters(self: Rc<Self>) {
        loop {
            self.runtime.sleep(REPORT_INTERVAL).await;
            self.headships.borrow().values().for_each(|headship| headship.review());
            self.traffic.measure();
            self.traffic.allow(&self.desired.borrow(), &self.division);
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

pub(crate) fn export_id(volume: &VolumeAssignment) -> ExportId {
    ExportId { nqn: volume.nqn.clone(), namespace: volume.sharing.map_or(1, |sharing| sharing.namespace.into()) }
}

fn export(volume: &VolumeAssignment, secret: &PeerKey) -> Export {
    let access = |host: &String| HostAccess {
        is_read_only: volume.readers.contains(host),
        keys: volume.authenticates.then(|| secret.chap_keys(&volume.nqn, host)),
    };
    Export {
        id: export_id(volume),
        uuid: volume.identity.0,
        shared: volume.sharing.map(|sharing| sharing.subsystem),
        sector: volume.spec.encoding.sector,
        size_bytes: volume.spec.size_bytes,
        hosts: volume.hosts.iter().map(|host| (host.clone(), access(host))).collect(),
        controller_ids: volume.controller_ids.clone(),
        paths: volume.paths.iter().map(|path| path.address).collect(),
        is_open: false,
        capsule_bytes: varve_nvme::CAPSULE_BYTES,
        is_raw: false,
    }
}
