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

use crate::{Globals, output::Format};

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
