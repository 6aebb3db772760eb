//! A simulated cluster of one-device nodes, with a control plane that only keeps epochs.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use varve_device::{DeviceStore, Request, Response, ShardState};
use varve_format::{Label, SegmentKey, SegmentNumber};
use varve_io::{BlockDevice, BlockError, Issuer, LocalFuture};
use varve_journal::Authority;
use varve_link::Identity;
use varve_peer::Peers;
use varve_sim::{Process, Sim, SimDisk};
use varve_types::*;

use crate::{Resources, Tuning, Volume};

pub(super) const BLOCK: u64 = 4096;
pub(super) const MIB: u64 = 1 << 20;

const CLUSTER: ClusterId = ClusterId::from_bytes([7; 16]);

/// Small enough that a few megabytes of writes flush, merge and snapshot the table many times.
pub(super) const EAGER: Tuning = Tuning {
    flush_blocks: 600,
    flush_segments: 12,
    flush_discards: 16,
    min_hidden_blocks: 256,
    inline_segments: 12,
    idle_after: Duration::from_secs(1),
    full_patience: Duration::from_secs(2),
    reads_before_copy: 4,
};

pub(super) struct Epochs {
    granted: Epoch,
    activated: Predecessor,
    /// The journal set of the next grant.
    offered: JournalSet,
}

#[derive(Clone)]
pub(super) struct ControlPlane(Rc<RefCell<Epochs>>);

impl Authority for ControlPlane {
    fn grant_epoch(&self, _: VolumeId, _: &[DeviceId]) -> LocalFuture<'_, Result<EpochGrant, AuthorityError>> {
        let mut epochs = self.0.borrow_mut();
        epochs.granted.0 += 1;
        let grant = EpochGrant {
            epoch: epochs.granted,
            journal: epochs.offered.clone(),
            predecessor: epochs.activated.clone(),
        };
        Box::pin(async { Ok(grant) })
    }

    fn activate(&self, Activation { epoch, recovered, .. }: Activation) -> LocalFuture<'_, Result<(), AuthorityError>> {
        self.swap(epoch, recovered, Predecessor::Open { epoch, journal: self.0.borrow().offered.clone() })
    }

    fn close(&self, _: VolumeId, epoch: Epoch, root: Vec<u8>) -> LocalFuture<'_, Result<(), AuthorityError>> {
        self.swap(epoch, epoch, Predecessor::Closed { epoch, root })
    }
}

impl ControlPlane {
    fn swap(&self, granted: Epoch, activated: Epoch, new: Predecessor) -> LocalFuture<'_, Result<(), AuthorityError>> {
        Box::pin(async move {
            let mut epochs = self.0.borrow_mut();
            if (epochs.granted, epochs.activated.epoch()) != (granted, activated) {
                return Err(AuthorityError::Refused("a later epoch was granted".into()));
            }
            epochs.activated = new;
            Ok(())
        })
    }
}

pub(super) struct Running {
    pub(super) process: Process,
    pub(super) store: Rc<DeviceStore>,
    pub(super) resources: Rc<Resources>,
}

pub(super) struct Cluster {
    pub(super) sim: Sim,
    pub(super) spec: VolumeSpec,
    pub(super) disks: Vec<SimDisk>,
    pub(super) nodes: Vec<Option<Running>>,
    pub(super) control_plane: ControlPlane,
    pub(super) memory_bytes: u64,
    tuning: Tuning,
    map: ClusterMap,
}

fn id(node: usize) -> [u8; 16] {
    (node as u128 + 1).to_be_bytes()
}

pub(super) fn device(node: usize) -> DeviceId {
    DeviceId::from_bytes(id(node))
}

pub(super) fn ip(node: usize) -> IpAddr {
    [10, 0, 0, u8::try_from(node + 1).unwrap()].into()
}

pub(super) fn layout(scheme: &str) -> Layout {
    Layout { scheme: scheme.parse().unwrap(), strip: StripSize::default() }
}

impl Cluster {
    /// Has k+2m nodes, and a group for each run of k+m neighbours.
    pub(super) fn new(seed: u64, layout: Layout, device_bytes: u64, size_bytes: u64, tuning: Tuning) -> Self {
        let width = usize::from(layout.scheme.width());
        let count = width + usize::from(layout.scheme.parity());
        let mut map = ClusterMap::default();
        for (node, group) in (0..count).zip(1..) {
            let entry =
                NodeEntry { name: format!("node-{node}"), peer_address: SocketAddr::new(ip(node), 7000), reactors: 1 };
            let node_id = NodeId::from_bytes(id(node));
            map.nodes.insert(node_id, entry);
            map.devices.insert(
                device(node),
                DeviceEntry { node: node_id, size_bytes: device_bytes, online: true, condemned: false },
            );
            let slots = (node..node + width).map(|member| GroupSlot::new(device(member % count))).collect();
            std::sync::Arc::make_mut(&mut map.groups)
                .insert(GroupId(group), Group { generation: Generation(1), layout, slots, retired: false });
        }
        let offered = JournalSet { members: Vec::new(), write_quorum: 0 };
        let epochs = Epochs { granted: Epoch(0), activated: Predecessor::None, offered };
        let mut cluster = Self {
            sim: Sim::new(seed),
            spec: VolumeSpec::new(VolumeId::from_bytes([9; 16]), size_bytes, layout),
            disks: (0..count).map(|_| SimDisk::new(device_bytes)).collect(),
            nodes: (0..count).map(|_| None).collect(),
            control_plane: ControlPlane(Rc::new(RefCell::new(epochs))),
            memory_bytes: 256 * MIB,
            tuning,
            map,
        };
        for node in 0..count {
            let process = cluster.sim.start_process(ip(node));
            let label = Label { cluster: CLUSTER, node: NodeId::from_bytes(id(node)), device: device(node) };
            cluster
                .sim
                .block_on(DeviceStore::format(&*process.runtime(), process.open(&cluster.disks[node]), label))
                .unwrap();
            process.crash();
            cluster.start(node);
        }
        cluster
    }

    pub(super) fn node(&self, node: usize) -> &Running {
        self.nodes[node].as_ref().expect("the node is running")
    }

    pub(super) fn start(&mut self, node: usize) {
        if self.nodes[node].is_some() {
            return;
        }
        let process = self.sim.start_process(ip(node));
        let store = self.sim.block_on(DeviceStore::open(process.runtime(), process.open(&self.disks[node]))).unwrap();
        let identity = Identity {
            cluster: CLUSTER,
            node: NodeId::from_bytes(id(node)),
            key: PeerKey([1; 32]),
            needs_tls: Rc::default(),
        };
        let peers = Peers::new(process.runtime(), process.network(), identity, [store.clone()]);
        peers.set_map(self.map.clone());
        let listener = process.network().listen(SocketAddr::new(ip(node), 7000)).unwrap();
        process.runtime().spawn(peers.clone().server().serve(listener));
        let resources = Resources::new(peers, self.memory_bytes, self.tuning);
        self.nodes[node] = Some(Running { process, store, resources });
    }

    pub(super) fn start_all(&mut self) {
        (0..self.nodes.len()).for_each(|node| self.start(node));
    }

    pub(super) fn change_map(&mut self, change: impl FnOnce(&mut ClusterMap)) {
        change(&mut self.map);
        self.nodes.iter().flatten().for_each(|node| node.resources.peers.set_map(self.map.clone()));
    }

    /// A power cut.
    pub(super) fn crash(&mut self, node: usize) {
        if let Some(running) = self.nodes[node].take() {
            running.process.crash();
        }
    }

    pub(super) fn run_for(&self, span: Duration) {
        self.sim.block_on(self.sim.runtime().sleep(span));
    }

    pub(super) fn run_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        for _ in 0..6000 {
            if condition() {
                return;
            }
            self.run_for(Duration::from_millis(20));
        }
        panic!("two minutes were not enough until {what}");
    }

    /// Starts opening the volume on `head`, with a journal on it and the running nodes after it but for `avoid`.
    pub(super) fn begin_open(&self, head: usize, avoid: Option<usize>) -> Rc<RefCell<Option<Result<Volume, String>>>> {
        let (count, parity) = (self.nodes.len(), self.spec.layout.scheme.parity());
        let usable = (head..head + count)
            .map(|node| node % count)
            .filter(|node| self.nodes[*node].is_some() && Some(*node) != avoid);
        let members = usable.take(2 * usize::from(parity) + 1).map(device).collect();
        self.control_plane.0.borrow_mut().offered = JournalSet { members, write_quorum: parity + 1 };

        let (node, control_plane, spec) = (self.node(head), self.control_plane.clone(), self.spec);
        let (resources, outcome) = (node.resources.clone(), Rc::new(RefCell::new(None)));
        let slot = outcome.clone();
        node.process.runtime().spawn(async move {
            let opened = Volume::open(&resources, &control_plane, spec).await;
            slot.replace(Some(opened.map_err(|error| error.to_string())));
        });
        outcome
    }

    pub(super) fn try_open(&self, head: usize, avoid: Option<usize>) -> Result<Rc<Volume>, String> {
        let outcome = self.begin_open(head, avoid);
        self.run_until("the volume opens", || outcome.borrow().is_some());
        outcome.take().unwrap().map(Rc::new)
    }

    /// A link that failed a moment ago fails again at once, so it takes the node a second try.
    pub(super) fn open(&self, head: usize) -> Rc<Volume> {
        let again = |_| {
            self.run_for(Duration::from_millis(200));
            self.try_open(head, None)
        };
        self.try_open(head, None).or_else(again).unwrap()
    }

    pub(super) fn write(&self, volume: &Volume, offset: u64, data: &[u8]) -> Result<(), BlockError> {
        self.sim.block_on(volume.write(offset, Bytes::copy_from_slice(data), &Issuer::default()))
    }

    pub(super) fn zero(&self, volume: &Volume, offset: u64, len: u64) -> Result<(), BlockError> {
        self.sim.block_on(volume.zero(offset, len, &Issuer::default()))
    }

    pub(super) fn read(&self, volume: &Volume, offset: u64, len: u64) -> Result<Vec<u8>, BlockError> {
        let mut data = Vec::new();
        for start in (offset..offset + len).step_by(1 << 20) {
            let len = (offset + len - start).min(MIB).try_into().unwrap();
            data.extend(self.sim.block_on(volume.read(start, len, &Issuer::default()))?.concat());
        }
        Ok(data)
    }

    pub(super) fn used_bytes(&self) -> u64 {
        self.nodes.iter().flatten().map(|node| node.store.usage().used_bytes).sum()
    }

    /// Lets the volume come to rest, and checks that the devices then hold its segments, sealed, and no others.
    pub(super) fn settle(&self, volume: &Volume) {
        self.run_until("the volume settles", || volume.stats().settled);
        let ledger = &volume.head.ledger;
        let filed = ledger
            .unpinned(SegmentKey::default(), usize::MAX)
            .into_iter()
            .chain(ledger.describe().1)
            .map(|(key, _)| key);
        let keys: Vec<_> = filed.chain(ledger.snapshot().1.iter().map(|chunk| chunk.address.segment)).collect();
        for node in 0..self.nodes.len() {
            let is_here = |key: &&SegmentKey| self.map.groups[&key.group].slots.contains(&GroupSlot::new(device(node)));
            let expected: BTreeSet<_> =
                keys.iter().filter(is_here).map(|key| (key.number, ShardState::Sealed)).collect();
            let list = Request::ListShards { volume: self.spec.id, from: SegmentNumber::default() };
            let found = self.sim.block_on(self.node(node).store.handle(list, Vec::new())).unwrap().response;
            assert_eq!(found, Response::Shards(expected.into_iter().collect()), "the shards on node {node}");
        }
    }
}
