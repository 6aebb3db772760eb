//! The storage node daemon. It only wires the layers together, on one reactor thread.
//!
//! A node keeps no state but its devices: it learns the rest from the control plane at each start, and once it
//! runs, I/O goes on without the control plane.

mod admission;
mod control;
mod device;
mod gate;
mod headship;
mod node;
mod qos;
pub mod raw;

use std::{io, net::SocketAddr, path::PathBuf, pin::pin, rc::Rc, thread};

pub use admission::{DeviceRefusal, Refusal};
pub use control::Control;
pub use device::Device;
use futures_util::future::{Either, select};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, Signal},
};
pub use node::{Node, Parts};
use tokio::sync::oneshot;
use varve_agent::{Agent, AgentConfig, AgentError};
use varve_nvme::{Limits, Target};
use varve_reactor::{Reactor, ReactorError};
use varve_segment::UnsupportedCpu;

use varve_volume::Tuning;

use crate::{admission::Candidate, control::OverGrpc};

pub const MIN_MEMORY_CAP_BYTES: u64 = 128 << 20;
/// The program itself, its buffer pool and its connections to peers.
const BASE_MEMORY_BYTES: u64 = 48 << 20;

#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub control_plane: Vec<String>,
    pub tls_dir: PathBuf,
    pub failure_domain: Option<String>,
    pub peer_address: SocketAddr,
    pub nvme_address: SocketAddr,
    pub devices: Vec<PathBuf>,
    /// Those of `devices` whose foreign contents may be erased.
    pub wipe: Vec<PathBuf>,
    pub memory_cap_bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("a memory cap of {0} bytes is too low: a node needs {least} MiB", least = MIN_MEMORY_CAP_BYTES >> 20)]
    MemoryCap(u64),
    #[error(transparent)]
    Cpu(#[from] UnsupportedCpu),
    #[error(transparent)]
    Reactor(#[from] ReactorError),
    #[error(transparent)]
    Probe(#[from] varve_probe::ProbeError),
    #[error(transparent)]
    Device(#[from] DeviceRefusal),
    #[error("device {} has {size_bytes} bytes, which is less than one block", path.to_string_lossy().escape_debug())]
    NothingToExport { path: PathBuf, size_bytes: u64 },
    #[error(transparent)]
    Agent(#[from] AgentError),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("cannot watch for signals: {0}")]
    Signals(io::Error),
    #[error("the connection to the control plane has ended")]
    AgentStopped,
    #[error("the control plane now takes this node for another: restart it")]
    IdentityChanged,
}

/// Runs until SIGTERM or SIGINT, and then hands its volumes over. All that was acknowledged is durable already.
pub fn run(config: NodeConfig) -> Result<(), NodeError> {
    if config.memory_cap_bytes < MIN_MEMORY_CAP_BYTES {
        return Err(NodeError::MemoryCap(config.memory_cap_bytes));
    }
    varve_segment::check_cpu()?;
    raise_file_limit();
    let stop = stop_signal().map_err(NodeError::Signals)?;
    let reactor = Reactor::new()?;
    reactor.block_on(async {
        let mut stop = stop;
        let (node, agent) = match select(pin!(start(&reactor, config)), &mut stop).await {
            Either::Left((started, _)) => started?,
            Either::Right(_) => return Ok(()),
        };
        let leave = async {
            let _ = stop.await;
            tracing::info!("stopping");
            node.hand_over().await;
        };
        match select(pin!(follow(&node, &agent)), pin!(leave)).await {
            Either::Left((error, _)) => Err(error),
            Either::Right(_) => Ok(()),
        }
    })
}

async fn follow(node: &Rc<Node>, agent: &Agent) -> NodeError {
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

async fn start(reactor: &Reactor, config: NodeConfig) -> Result<(Rc<Node>, Agent), NodeError> {
    let NodeConfig { control_plane, tls_dir, failure_domain, peer_address, nvme_address, .. } = config;
    let candidates = Candidate::inspect_all(&config.devices, &config.wipe)?;
    let listen = |address| reactor.network().listen(address).map_err(|cause| NodeError::Listen { address, cause });
    let (peer_listener, nvme_listener) = (listen(peer_address)?, listen(nvme_address)?);
    let agent = Agent::start(AgentConfig { control_plane, tls_dir, failure_domain, peer_address, nvme_address })?;

    let target_bytes = config.memory_cap_bytes / 8;
    let limits = Limits { buffer_bytes: target_bytes.try_into().unwrap_or(usize::MAX), ..Limits::default() };
    let target = Target::new(reactor.runtime(), limits);
    reactor.runtime().spawn(target.clone().serve(nvme_listener));

    let first = agent.desired().wait_for(Option::is_some).await.ok().and_then(|desired| desired.clone());
    let first = first.ok_or(NodeError::AgentStopped)?;
    let devices = admission::admit(reactor, candidates, first.cluster, first.node).await?;
    tracing::info!(node = %first.node, %peer_address, %nvme_address, devices = devices.len(), "serving");
    let parts = Parts {
        runtime: reactor.runtime(),
        network: reactor.network(),
        peer_listener,
        control: Rc::new(OverGrpc(agent.clone())),
        target,
        devices,
        volume_memory_bytes: config.memory_cap_bytes - target_bytes - BASE_MEMORY_BYTES,
        tuning: Tuning::default(),
    };
    Ok((Node::start(parts, first)?, agent))
}

/// Each NVMe queue is a socket, and the usual soft limit of 1024 would end at some 200 controllers.
fn raise_file_limit() {
    let raised =
        getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!(%error, "the limit on open files stays as it is");
    }
}

/// Must come before any other thread is started, as threads inherit the mask.
fn stop_signal() -> io::Result<oneshot::Receiver<()>> {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block()?;
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().name("varve-signals".into()).spawn(move || {
        let _ = signals.wait();
        let _ = sender.send(());
    })?;
    Ok(receiver)
}
