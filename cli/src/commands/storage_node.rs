//! `varve run storage-node`. A node that is stopped and started again keeps its process id, and nothing else: each time
//! it replaces itself with the executable that is at its path by then.

use std::{env, net::SocketAddr, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use varve_node::{End, NodeConfig};

use super::parse;
use crate::size;

const STOPPED: &str = "--stopped";

#[derive(clap::Args)]
pub(super) struct Flags {
    /// Where the control plane is; repeat it for each replica
    #[arg(long, value_name = "URL", required = true, value_delimiter = ',')]
    control_plane: Vec<String>,
    /// The folder with the node's ca.crt, tls.crt and tls.key, which name it and its cluster
    #[arg(long, value_name = "DIR")]
    tls_dir: PathBuf,
    /// A label for the nodes that fail together, such as a rack [default: the node by itself]
    #[arg(long, value_name = "NAME", value_parser = parse::name("failure domain"))]
    failure_domain: Option<String>,
    /// Where other nodes reach it: listened on and advertised
    #[arg(long, value_name = "IP:PORT")]
    peer_address: SocketAddr,
    /// Where hosts reach it: listened on and advertised
    #[arg(long, value_name = "IP:PORT")]
    nvme_address: SocketAddr,
    /// A block device or a file, which is formatted if it is blank; repeatable
    #[arg(long = "device", value_name = "PATH", required = true)]
    devices: Vec<PathBuf>,
    /// Erase the foreign contents of this --device; repeatable
    #[arg(long, value_name = "PATH")]
    wipe: Vec<PathBuf>,
    /// The most memory to use
    #[arg(long, value_name = "SIZE", default_value = "512Mi", value_parser = size::parse)]
    memory_cap: u64,
    /// The threads of the data path, each with some of the devices and volumes, and 128Mi of the cap or more
    #[arg(long, value_name = "N", default_value_t = 1)]
    reactors: u8,
    /// Begin by waiting until the control plane starts the node
    #[arg(long, hide = true)]
    stopped: bool,
    /// After that wait, end, so that `run worker` chooses the devices afresh
    #[arg(long, hide = true)]
    supervised: bool,
}

pub(super) fn run(flags: Flags) -> Result<()> {
    let Flags { control_plane, tls_dir, failure_domain, peer_address, nvme_address, devices, wipe, reactors, .. } =
        flags;
    let config = NodeConfig {
        control_plane,
        tls_dir,
        failure_domain,
        peer_address,
        nvme_address,
        devices,
        wipe,
        memory_cap_bytes: flags.memory_cap,
        reactors,
    };
    let program = env::current_exe().context("cannot find this executable")?;
    let end = if flags.stopped { varve_node::await_start(&config)? } else { varve_node::run(config)? };
    if end == End::Signal || end == End::Started && flags.supervised {
        return Ok(());
    }
    let mut successor = Command::new(&program);
    successor.args(env::args_os().skip(1).filter(|word| word != STOPPED && word != "--detach"));
    successor.args((end == End::Stopped).then_some(STOPPED));
    Err(successor.exec()).with_context(|| format!("cannot run {}", program.display()))
}
