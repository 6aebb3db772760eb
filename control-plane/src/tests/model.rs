//! A cluster in memory, with no runtime.

use std::time::Duration;

use varve_types::*;

use crate::decide::publications::{self, Publication};
use crate::{
    decide::{Decision, MAX_CHANGES, Refusal, clusters, desired, members, steer, volumes},
    model::{Change, Cluster, ClusterSpec, Node, Options, PoolLimits, Stage, State, Volume},
};

pub(super) const HOST: &str = "nqn.2026-01.io.varve:host";
pub(super) const GIB: u64 = 1 << 30;

pub(super) struct Model {
    state: State,
    rng: fastrand::Rng,
    /// All that a store would have been given.
    stored: Vec<Change>,
    pub(super) now: Duration,
}

pub(super) fn layout(scheme: &str) -> Layout {
    Layout { scheme: scheme.parse().unwrap(), strip: StripSize::default() }
}

pub(super) fn device(id: DeviceId, size_bytes: u64) -> DeviceReport {
    let (path, state) = (format!("/dev/{id}"), DeviceState::Online);
    DeviceReport { room_bytes: size_bytes, ..DeviceReport::bare(id, path, state, size_bytes) }
}

impl Model {
    pub(super) fn new(scheme: &str, seed: u64) -> Self {
        let mut model = Self {
            state: State::default(),
            rng: fastrand::Rng::with_seed(seed),
            stored: Vec::new(),
            now: Duration::ZERO,
        };
        let id = ClusterId::from_bytes(model.id());
        let spec = ClusterSpec {
            id,
            name: "c".into(),
            layout: layout(scheme),
            peer_key: PeerKey([1; 32]),
            settings: Default::default(),
        };
        model.apply(clusters::create(&State::default(), spec, PoolId::from_bytes([1; 16])).unwrap());
        model
    }

    /// Nodes of one device each, which join one after the other.
    pub(super) fn with_nodes(scheme: &str, count: usize) -> (Self, Vec<NodeId>) {
        let mut model = Self::new(scheme, 1);
        let nodes = (0..count).map(|_| model.add_node(None, &[GIB])).collect();
        (model, nodes)
    }

    pub(super) fn id(&mut self) -> [u8; 16] {
        self.rng.u128(..).to_le_bytes()
    }

    pub(super) fn cluster(&self) -> &Cluster {
        self.state.clusters.values().next().unwrap()
    }

    pub(super) fn cluster_mut(&mut self) -> &mut Cluster {
        self.state.clusters.values_mut().next().unwrap()
    }

    pub(super) fn apply<T>(&mut self, decision: Decision<T>) -> T {
        assert!(decision.changes.len() <= MAX_CHANGES);
        self.stored.extend(decision.changes.iter().cloned());
        decision.changes.into_iter().for_each(|change| self.apply_one(decision.cluster, change));
        assert!(self.cluster().is_consistent());
        decision.outcome
    }

    /// Sessions do not look again for a node that a change is said not to concern.
    fn apply_one(&mut self, id: ClusterId, change: Change) {
        let bystanders = |cluster: &Cluster| {
            let concerned = desired::concerned_by(cluster, &change)?;
            let others = cluster.nodes.keys().filter(|node| !concerned.contains(node));
            Some(others.take(8).map(|node| desired::for_node(cluster, *node, 0)).collect::<Vec<_>>())
        };
        let before = self.state.clusters.get(&id).and_then(bystanders).unwrap_or_default();
        self.state.apply(id, change);
        assert!(before.iter().all(|state| desired::for_node(self.cluster(), state.node, 0) == *state));
    }

    pub(super) fn decide<T>(
        &mut self,
        decide: impl Fn(&Cluster) -> Result<Decision<T>, Refusal>,
    ) -> Result<T, Refusal> {
        self.observe();
        decide(self.cluster()).map(|decision| self.apply(decision))
    }

    fn observe(&mut self) {
        let now = self.now;
        self.cluster_mut().observe(now);
    }

    pub(super) fn reconcile(&mut self) {
        for _ in 0..1000 {
            self.observe();
            let decision = steer::next(self.cluster());
            if decision.changes.is_empty() {
                assert!(steer::overlooks_nothing(self.cluster_mut()));
                return;
            }
            self.apply(decision);
        }
        panic!("steering does not come to rest: {:?}", steer::next(self.cluster()));
    }

    /// Forgets all that is not stored.
    pub(super) fn reload(&mut self) {
        let cluster = self.cluster().spec.id;
        self.state = State::default();
        self.stored.iter().for_each(|change| self.state.apply(cluster, change.clone()));
    }

    pub(super) fn add_node(&mut self, label: Option<&str>, sizes: &[u64]) -> NodeId {
        let address = "127.0.0.1:1".parse().unwrap();
        let node = Node {
            id: NodeId::from_bytes(self.id()),
            name: format!("node-{:02}", self.cluster().nodes.len()),
            failure_domain: label.map(Into::into),
            peer_address: address,
            nvme_address: address,
            number: 0,
            reactors: 1,
        };
        let id = self.decide(|cluster| members::join(cluster, node.clone())).unwrap();
        let devices = sizes.iter().map(|size| device(DeviceId::from_bytes(self.id()), *size)).collect();
        self.report(id, devices);
        id
    }

    pub(super) fn devices_of(&self, node: NodeId) -> Vec<DeviceReport> {
        self.cluster().presence[&node].devices.values().cloned().collect()
    }

    /// Also brings the node online.
    pub(super) fn report(&mut self, node: NodeId, devices: Vec<DeviceReport>) {
        let presence = self.cluster_mut().presence_mut(node);
        if presence.stage == Stage::Gone {
            presence.greet();
        }
        presence.take_report(NodeReport { devices, ..NodeReport::default() });
        presence.stage = Stage::Online;
        self.reconcile();
    }

    /// As if the volume's head had said this of it, and all else as before.
    pub(super) fn report_head(&mut self, volume: &Volume, report: HeadReport) {
        let presence = self.cluster_mut().presence_mut(volume.head);
        presence.heads.insert(volume.id, report);
        presence.stirred.insert(volume.id);
    }

    pub(super) fn disconnect(&mut self, node: NodeId) {
        self.cluster_mut().presence_mut(node).leave();
        self.reconcile();
    }

    pub(super) fn create(&mut self, name: &str, scheme: Option<&str>) -> Result<Volume, Refusal> {
        let (id, scheme) = (VolumeId::from_bytes(self.id()), scheme.map(|scheme| scheme.parse().unwrap()));
        let new = volumes::NewVolume { scheme, ..volumes::NewVolume::new(id, name, GIB, "default") };
        self.decide(|cluster| volumes::create(cluster, &new))?;
        self.reconcile();
        Ok(self.volume(name))
    }

    pub(super) fn set_pool(&mut self, limits: &PoolLimits, defaults: Options) {
        self.decide(|it| clusters::update_pool(it, it.pool_named("default").unwrap(), limits.clone(), defaults))
            .unwrap();
    }

    pub(super) fn publish(&mut self, name: &str) -> Volume {
        self.decide(|cluster| publications::publish(cluster, &Publication::new(name, HOST), "")).unwrap();
        self.volume(name)
    }

    pub(super) fn volume(&self, name: &str) -> Volume {
        self.cluster().volume_named(name).unwrap().clone()
    }
}
