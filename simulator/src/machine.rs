//! A storage server: its drives, and the production node that runs on it.

use std::{
    cell::{OnceCell, RefCell},
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    rc::Rc,
};

use futures_util::future::join_all;
use varve_control_plane::model;
use varve_format::{Label, MIN_DEVICE_BYTES, SUPERBLOCK_OFFSETS, Superblock};
use varve_io::{BlockDevice, Runtime};
use varve_node::{Device, Division, Node, Parts};
use varve_nvme::{ExportId, Limits, Target};
use varve_sim::{Process, SimDisk};
use varve_types::{DeviceId, NodeId};

use crate::{
    Shape,
    agent::Agent,
    log::labelled,
    plane::{CLUSTER, ControlPlane},
};

const PEER_PORT: u16 = 7000;
const NVME_PORT: u16 = 4420;

#[derive(Clone)]
pub struct Drive {
    pub id: DeviceId,
    pub disk: SimDisk,
}

pub struct Machine {
    pub index: usize,
    pub domain: usize,
    pub id: NodeId,
    pub name: String,
    pub ip: IpAddr,
    shape: Shape,
    drives: RefCell<Vec<Drive>>,
    boot: RefCell<Option<Rc<Boot>>>,
}

/// One life of the node's process.
pub(crate) struct Boot {
    pub(crate) process: Process,
    pub(crate) runtime: Rc<dyn Runtime>,
    /// These two have one for each reactor. The reactors are tasks of one process.
    targets: Vec<Rc<Target>>,
    nodes: OnceCell<Vec<Rc<Node>>>,
}

impl Boot {
    /// What the path to this node leads to, if it says that it is optimized.
    pub(crate) fn device(&self, nqn: &str) -> Option<Rc<dyn BlockDevice>> {
        self.targets.iter().find_map(|target| target.device(&ExportId::sole(nqn)))
    }
}

/// An id that is in no order with others, and whose last digits say in a log what it stands for.
pub(crate) fn id_bytes(runtime: &dyn Runtime, number: usize) -> [u8; 16] {
    (u128::from(runtime.random() >> 48) << 112 | number as u128).to_be_bytes()
}

impl Machine {
    pub(crate) fn new(runtime: &dyn Runtime, shape: Shape, index: usize, domain: usize) -> Self {
        let machine = Self {
            index,
            domain,
            id: NodeId::from_bytes(id_bytes(runtime, index)),
            name: format!("n{index}"),
            ip: [192, 0, 2, u8::try_from(index + 1).expect("a few nodes")].into(),
            shape,
            drives: RefCell::default(),
            boot: RefCell::default(),
        };
        machine.drives.replace((0..shape.drives_per_node).map(|bay| machine.new_drive(runtime, bay)).collect());
        machine
    }

    pub fn drives(&self) -> Vec<Drive> {
        self.drives.borrow().clone()
    }

    /// Puts a new drive in the place of one. The node finds it at its next start.
    pub(crate) fn replace_drive(&self, runtime: &dyn Runtime, old: DeviceId) {
        for (bay, drive) in self.drives.borrow_mut().iter_mut().enumerate().filter(|(_, drive)| drive.id == old) {
            *drive = self.new_drive(runtime, bay);
        }
    }

    fn new_drive(&self, runtime: &dyn Runtime, bay: usize) -> Drive {
        let id = DeviceId::from_bytes(id_bytes(runtime, self.index << 4 | bay));
        let label = Label { cluster: CLUSTER, node: self.id, device: id };
        let mut plan = Superblock::plan(label, MIN_DEVICE_BYTES, runtime.random()).expect("the least size");
        if let Some(room) = self.shape.room_units {
            plan.units =
                plan.first_data_unit() + plan.journal_units + plan.maintenance_units + plan.takeover_units + room;
        }
        let disk = SimDisk::new(plan.size_bytes());
        disk.set_delay(self.shape.drive_delay);
        SUPERBLOCK_OFFSETS.into_iter().for_each(|offset| disk.poke(offset, &plan.encode()));
        Drive { id, disk }
    }

    pub(crate) fn boot(&self) -> Option<Rc<Boot>> {
        self.boot.borrow().clone().filter(|boot| !boot.process.has_crashed())
    }

    pub fn is_running(&self) -> bool {
        self.boot().is_some()
    }

    /// Does what `varve_node::run` does, with simulated parts.
    pub(crate) fn start(&self, process: Process, plane: Rc<ControlPlane>) {
        let (runtime, network) = (labelled(process.runtime(), &self.name), process.network());
        let (peer_address, nvme_address) = (SocketAddr::new(self.ip, PEER_PORT), SocketAddr::new(self.ip, NVME_PORT));
        let peer_listener = network.listen(peer_address).expect("the last process is gone");
        let failure_domain = (self.shape.nodes_per_domain > 1).then(|| format!("rack-{}", self.domain));
        let Shape { tuning, volume_memory_bytes, reactors, .. } = self.shape;
        let (id, name) = (self.id, self.name.clone());
        let hello = model::Node { id, name, failure_domain, peer_address, nvme_address, number: 0, reactors };
        let agent = Agent::start(runtime.clone(), network.clone(), plane, hello);
        let targets = (0..reactors).map(|_| Target::new(runtime.clone(), Limits::default())).collect();
        let boot = Rc::new(Boot { process, runtime: runtime.clone(), targets, nodes: OnceCell::new() });
        self.boot.replace(Some(boot.clone()));

        let drives = self.drives();
        runtime.clone().spawn(async move {
            let first = agent.next_state().await;
            let (mut nodes, mut servers) = (Vec::new(), BTreeMap::new());
            for (index, division) in Division::all(reactors).into_iter().enumerate() {
                let own: Vec<_> =
                    drives.iter().enumerate().filter(|(bay, _)| division.reactor_of_device(*bay) == index).collect();
                let mut devices = Vec::new();
                for (bay, Drive { id, disk }) in &own {
                    devices.push(
                        Device::open(runtime.clone(), boot.process.open(disk), *id, format!("/dev/bay{bay}")).await,
                    );
                }
                let (runtime, network, control, target) =
                    (runtime.clone(), network.clone(), agent.clone(), boot.targets[index].clone());
                let parts = Parts { runtime, network, division, control, target, devices, volume_memory_bytes, tuning };
                let node = Node::start(parts, first.clone()).expect("the first state is the node's own");
                if index != Division::FIRST {
                    servers.extend(own.iter().map(|(_, drive)| (drive.id.to_bytes(), node.peer_server().clone())));
                }
                nodes.push(node);
            }
            let nodes = boot.nodes.get_or_init(|| nodes);
            let front = nodes[Division::FIRST].peer_server();
            front.set_usher(Box::new(move |device| {
                let server = servers.get(device)?.clone();
                Some(Box::new(move |stream, received| server.admit(stream, received)))
            }));
            runtime.spawn(front.clone().serve(peer_listener));
            loop {
                let desired = agent.next_state().await;
                nodes.iter().for_each(|node| node.apply(desired.clone()).expect("a node keeps its identity"));
            }
        });
    }

    /// A power cut.
    pub fn crash(&self) {
        self.boot.take().inspect(|boot| boot.process.crash());
    }

    /// SIGTERM. The process ends when the node has handed its heads over.
    pub fn stop(&self) {
        let Some(boot) = self.boot() else { return };
        boot.runtime.clone().spawn(async move {
            join_all(boot.nodes.get().into_iter().flatten().map(Node::hand_over)).await;
            boot.process.crash();
        });
    }

    pub fn pause(&self) {
        self.boot().inspect(|boot| boot.process.pause());
    }

    pub fn resume(&self) {
        self.boot().inspect(|boot| boot.process.resume());
    }
}
