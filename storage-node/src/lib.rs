//! The storage node daemon. It only wires the layers together, on one reactor thread or several.
//!
//! A node keeps no state but its devices: it learns the rest from the control plane at each start, and once it
//! runs, I/O goes on without the control plane.

mod admission;
mod control;
mod daemon;
mod device;
mod division;
mod flows;
mod gate;
mod headship;
mod idle;
mod metrics;
mod node;
mod qos;
pub mod raw;
mod sibling;
mod survey;
mod transfers;

use std::{io, net::SocketAddr, path::PathBuf, thread};

pub use admission::{DeviceRefusal, Refusal};
pub use control::Control;
pub use daemon::{End, await_start, run};
pub use device::Device;
pub use division::Division;
use nix::sys::signal::{SigSet, Signal};
pub use node::{Node, Parts};
use tokio::sync::oneshot;
use varve_agent::AgentError;
use varve_reactor::ReactorError;
use varve_segment::UnsupportedCpu;
pub use varve_segment::check_cpu;
use varve_types::NodeEntry;

/// For each reactor.
pub const MIN_MEMORY_CAP_BYTES: u64 = 128 << 20;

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
    /// The reactors get equal parts of it.
    pub memory_cap_bytes: u64,
    pub reactors: u8,
}

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("a memory cap of {0} bytes is too low: a node needs {least} MiB for each reactor", least = MIN_MEMORY_CAP_BYTES >> 20)]
    MemoryCap(u64),
    #[error("a node has 1 to {most} reactors, not {0}", most = NodeEntry::MAX_REACTORS)]
    Reactors(u8),
    #[error("cannot start a reactor's thread: {0}")]
    Thread(io::Error),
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
    #[error("cannot get another descriptor for a device: {0}")]
    Descriptor(io::Error),
    #[error("cannot watch for signals: {0}")]
    Signals(io::Error),
    #[error("the connection to the control plane has ended")]
    AgentStopped,
    #[error("the control plane now takes this node for another: restart it")]
    IdentityChanged,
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
