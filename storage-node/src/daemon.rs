//! Starting a node and stopping it, which is the job of its first reactor.

use std::{collections::BTreeMap, pin::pin, rc::Rc, sync::Arc};

use futures_util::future::{Either, join, join_all, pending, select};
use tokio::sync::mpsc;
use varve_agent::{Agent, AgentConfig};
use varve_nvme::{Limits, Target};
use varve_reactor::Reactor;
use varve_types::{DesiredState, NodeEntry};
use varve_volume::Tuning;

use crate::{
    Division, MIN_MEMORY_CAP_BYTES, Node, NodeConfig, NodeError, Parts,
    admission::{self, Admitted, Candidate},
    control::OverGrpc,
    idle::thrifty_reactor,
    metrics::Metrics,
    node::HANDOVER_DEADLINE,
    sibling::SiblingThread,
    stop_signal,
};

/// The program itself, a reactor's buffer pool and its connections to peers.
const BASE_MEMORY_BYTES: u64 = 48 << 20;

/// Why a node has ended without a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// SIGTERM or SIGINT.
    Signal,
    /// The control plane has stopped it. Its other reactors still hold their devices, so the process has to be replaced.
    Stopped,
    /// From [`await_start`].
    Started,
}

/// Stays in contact, with no device and no port, for as long as the control plane has the node stopped.
pub fn await_start(config: &NodeConfig) -> Result<End, NodeError> {
    let stop = stop_signal().map_err(NodeError::Signals)?;
    let agent = start_agent(config)?;
    tracing::info!("stopped, until the control plane starts this node");
    Ok(Reactor::new()?.block_on(async {
        match select(stop, pin!(until_stopped_is(false, &agent))).await {
            Either::Left(_) => End::Signal,
            Either::Right(_) => End::Started,
        }
    }))
}

async fn until_stopped_is(wanted: bool, agent: &Agent) {
    let has_come = |desired: &Option<Arc<DesiredState>>| desired.as_ref().is_some_and(|it| it.is_stopped == wanted);
    if agent.desired().wait_for(has_come).await.is_err() {
        pending::<()>().await;
    }
}

fn start_agent(config: &NodeConfig) -> Result<Agent, NodeError> {
    let NodeConfig { control_plane, tls_dir, failure_domain, peer_address, nvme_address, reactors, .. } =
        config.clone();
    Ok(Agent::start(AgentConfig { control_plane, tls_dir, failure_domain, peer_address, nvme_address, reactors })?)
}

/// Runs until it is told to end, and then hands its volumes over. All that was acknowledged is durable already, so the
/// other reactors simply end with the process.
pub fn run(config: NodeConfig) -> Result<End, NodeError> {
    if !(1..=NodeEntry::MAX_REACTORS).contains(&config.reactors) {
        return Err(NodeError::Reactors(config.reactors));
    }
    if config.memory_cap_bytes / u64::from(config.reactors) < MIN_MEMORY_CAP_BYTES {
        return Err(NodeError::MemoryCap(config.memory_cap_bytes));
    }
    varve_segment::check_cpu()?;
    let mut stop = stop_signal().map_err(NodeError::Signals)?;
    let (reactor, (failure, mut failures)) = (thrifty_reactor()?, mpsc::channel(1));
    reactor.block_on(async {
        let (node, agent, siblings) = match select(pin!(start(&reactor, &config, &failure)), &mut stop).await {
            Either::Left((Ok(Some(started)), _)) => started,
            Either::Left((stopped, _)) => return stopped.map(|_| End::Stopped),
            Either::Right(_) => return Ok(End::Signal),
        };
        let _shown = varve_monitor::show(Metrics::new(agent.clone(), &config.tls_dir));
        let leave = async {
            let is_signalled = matches!(select(&mut stop, pin!(until_stopped_is(true, &agent))).await, Either::Left(_));
            tracing::info!("stopping");
            let others = join_all(siblings.values().map(SiblingThread::hand_over));
            join(node.hand_over(), reactor.runtime().timeout(HANDOVER_DEADLINE, others)).await;
            if is_signalled || stop.try_recv().is_ok() { End::Signal } else { End::Stopped }
        };
        let (own, other) =
            (pin!(follow(&node, &agent)), pin!(async { failures.recv().await.expect("a sender lives") }));
        match select(select(own, other), pin!(leave)).await {
            Either::Left((failed, _)) => Err(failed.factor_first().0),
            Either::Right((end, _)) => Ok(end),
        }
    })
}

pub(crate) async fn follow(node: &Rc<Node>, agent: &Agent) -> NodeError {
    let mut states = agent.desired();
    loop {
        let desired = states.borrow_and_update().clone();
        if let Some(Err(error)) = desired.map(|desired| node.apply(desired)) {
            return error;
        }
        if states.changed().await.is_err() {
            return NodeError::AgentStopped;
        }
    }
}

/// What one reactor gets of a node.
pub(crate) struct Portion {
    division: Division,
    pub(crate) agent: Agent,
    first: Arc<DesiredState>,
    devices: Vec<Admitted>,
    pub(crate) memory_bytes: u64,
}

fn target_bytes(memory_bytes: u64) -> u64 {
    memory_bytes / 8
}

pub(crate) fn new_target(reactor: &Reactor, memory_bytes: u64) -> Rc<Target> {
    let buffer_bytes = target_bytes(memory_bytes).try_into().unwrap_or(usize::MAX);
    Target::new(reactor.runtime(), Limits { buffer_bytes, ..Limits::default() })
}

impl Portion {
    pub(crate) async fn start(self, reactor: &Reactor, target: Rc<Target>) -> Result<Rc<Node>, NodeError> {
        let mut devices = Vec::new();
        for device in self.devices {
            devices.push(device.open(reactor).await);
        }
        let parts = Parts {
            runtime: reactor.runtime(),
            network: reactor.network(),
            division: self.division,
            control: Rc::new(OverGrpc(self.agent)),
            target,
            devices,
            volume_memory_bytes: self.memory_bytes - target_bytes(self.memory_bytes) - BASE_MEMORY_BYTES,
            tuning: Tuning::default(),
        };
        Node::start(parts, self.first)
    }
}

/// By index, so without the first.
type Siblings = Rc<BTreeMap<usize, SiblingThread>>;

/// `None` if the control plane has the node stopped.
async fn start(
    reactor: &Reactor,
    config: &NodeConfig,
    failure: &mpsc::Sender<NodeError>,
) -> Result<Option<(Rc<Node>, Agent, Siblings)>, NodeError> {
    let NodeConfig { peer_address, nvme_address, reactors, .. } = *config;
    let candidates = Candidate::inspect_all(&config.devices, &config.wipe)?;
    let listen = |address| reactor.network().listen(address).map_err(|cause| NodeError::Listen { address, cause });
    let (peer_listener, nvme_listener) = (listen(peer_address)?, listen(nvme_address)?);
    let agent = start_agent(config)?;
    let memory_bytes = config.memory_cap_bytes / u64::from(reactors);
    let target = new_target(reactor, memory_bytes);
    reactor.runtime().spawn(target.clone().serve(nvme_listener));

    let first = agent.desired().wait_for(Option::is_some).await.ok().and_then(|desired| desired.clone());
    let first = first.ok_or(NodeError::AgentStopped)?;
    if first.is_stopped {
        return Ok(None);
    }
    let devices = admission::admit(reactor, candidates, first.cluster, first.node).await?;
    tracing::info!(node = %first.node, %peer_address, %nvme_address, devices = devices.len(), reactors, "serving");

    let portion =
        |division| Portion { division, agent: agent.clone(), first: first.clone(), devices: Vec::new(), memory_bytes };
    let (mut portions, mut owners) =
        (Division::all(reactors).into_iter().map(portion).collect::<Vec<_>>(), BTreeMap::new());
    let division = portions[Division::FIRST].division.clone();
    for (position, device) in devices.into_iter().enumerate() {
        owners.insert(device.id.to_bytes(), division.reactor_of_device(position));
        portions[division.reactor_of_device(position)].devices.push(device);
    }
    let own = portions.remove(Division::FIRST);
    let spawn = |(index, portion)| Ok((index, SiblingThread::spawn(index, portion, failure.clone())?));
    let siblings: Siblings = Rc::new((1..).zip(portions).map(spawn).collect::<Result<_, NodeError>>()?);

    let (for_hosts, for_peers, states, dealt) = (siblings.clone(), siblings.clone(), agent.desired(), division.clone());
    // An endpoint is a device, or a volume whose replica asks for blocks.
    let reactor_of = move |endpoint: &[u8; 16]| {
        let of_volume = || {
            let desired = states.borrow().clone()?;
            let volume = desired.volumes.iter().find(|volume| volume.spec.id.to_bytes() == *endpoint)?;
            Some(dealt.reactor_of_subsystem(&volume.nqn))
        };
        owners.get(endpoint).copied().or_else(of_volume)
    };
    target.set_usher(Box::new(move |nqn| {
        for_hosts.get(&division.reactor_of_subsystem(nqn)).map(SiblingThread::for_host)
    }));
    let node = own.start(reactor, target).await?;
    node.peer_server()
        .set_usher(Box::new(move |endpoint| for_peers.get(&reactor_of(endpoint)?).map(SiblingThread::for_peer)));
    reactor.runtime().spawn(node.peer_server().clone().serve(peer_listener));
    Ok(Some((node, agent, siblings)))
}
