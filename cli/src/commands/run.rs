//! `varve run`: the daemons.

use std::{
    env, fs,
    io::{self, IsTerminal},
    net::SocketAddr,
    os::fd::RawFd,
    path::PathBuf,
};

use anyhow::{Context, Result};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use super::parse;
use crate::{Globals, output::Format, size};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    daemon: Daemon,
    /// Leave the caller's session and close the files inherited from it, for `dev up`
    #[arg(long, global = true, hide = true)]
    detach: bool,
}

#[derive(clap::Subcommand)]
enum Daemon {
    /// Keep the cluster's records and serve the gRPC API
    ControlPlane {
        /// The address to serve on
        #[arg(long, value_name = "IP:PORT")]
        listen: SocketAddr,
        /// The folder of the store; created if missing
        #[arg(long, value_name = "DIR")]
        store_dir: PathBuf,
        /// The folder with the control plane's ca.crt, tls.crt and tls.key
        #[arg(long, value_name = "DIR")]
        tls_dir: PathBuf,
    },
    /// Store data on devices and serve volumes over NVMe/TCP
    StorageNode {
        /// Where the control plane is; repeatable, and tried in turn
        #[arg(long, value_name = "URL", required = true)]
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
    },
}

pub(crate) fn run(Args { daemon, detach }: Args, globals: &Globals) -> Result<()> {
    if detach {
        leave_session().context("cannot detach")?;
    }
    start_logging(globals.output)?;
    match daemon {
        Daemon::ControlPlane { listen, store_dir, tls_dir } => {
            Ok(varve_control_plane::run(&varve_control_plane::Config { listen, store_dir, tls_dir })?)
        }
        Daemon::StorageNode {
            control_plane,
            tls_dir,
            failure_domain,
            peer_address,
            nvme_address,
            devices,
            wipe,
            memory_cap: memory_cap_bytes,
        } => Ok(varve_node::run(varve_node::NodeConfig {
            control_plane,
            tls_dir,
            failure_domain,
            peer_address,
            nvme_address,
            devices,
            wipe,
            memory_cap_bytes,
        })?),
    }
}

/// A pipe or a lock that the caller left open would otherwise be held for as long as the daemon runs. This must come
/// before anything of our own is opened.
fn leave_session() -> io::Result<()> {
    nix::unistd::setsid()?;
    let names = fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    for fd in names.iter().filter_map(|name| name.to_str()?.parse::<RawFd>().ok()).filter(|fd| *fd > 2) {
        // One of them was the listing itself, which is closed by now.
        _ = nix::unistd::close(fd);
    }
    Ok(())
}

fn start_logging(format: Format) -> Result<()> {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    let filter = filter.parse(env::var("VARVE_LOG").unwrap_or_default()).context("VARVE_LOG is not a log filter")?;
    // A full disk or a closed pipe under the log must not stop the daemon.
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).log_internal_errors(false);
    match format {
        Format::Json => logger.json().init(),
        Format::Table => logger.with_ansi(io::stderr().is_terminal()).with_target(false).init(),
    }
    Ok(())
}
