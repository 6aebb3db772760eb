//! `varve run`: the daemons.

use std::{
    env,
    ffi::OsString,
    fs,
    io::{self, IsTerminal},
    net::SocketAddr,
    os::{fd::RawFd, unix::process::CommandExt},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};
use varve_control_plane::{ReplicaConfig, store::EtcdConfig};
use varve_key_store::{KeyStores, Own};
use varve_node::raw;

use super::{parse, storage_node};
use crate::{Globals, commands::kubernetes, output::Format, worker};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    daemon: Daemon,
    /// Leave the caller's session and close the files inherited from it, for `dev up`
    #[arg(long, global = true, hide = true)]
    detach: bool,
    /// Serve health and metrics over HTTP here; a control plane also serves its web page
    #[arg(long, global = true, value_name = "IP:PORT")]
    monitor_listen: Option<SocketAddr>,
    /// The file with the token that all but health takes, of 16 characters or more
    #[arg(long, global = true, value_name = "FILE")]
    monitor_token_file: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Daemon {
    /// Keep the cluster's records and serve the gRPC API
    ControlPlane {
        /// The address to serve on
        #[arg(long, value_name = "IP:PORT")]
        listen: SocketAddr,
        /// The folder of the embedded store; created if missing
        #[arg(long, value_name = "DIR", required_unless_present = "etcd", conflicts_with = "etcd")]
        store_dir: Option<PathBuf>,
        /// Keep the store in etcd, as one of several replicas: the client URL of each member; repeatable
        #[arg(long, value_name = "URL", value_delimiter = ',')]
        etcd: Vec<String>,
        /// The folder with etcd's ca.crt, and the tls.crt and tls.key to show to etcd
        #[arg(long, value_name = "DIR", conflicts_with = "store_dir")]
        etcd_tls_dir: Option<PathBuf>,
        /// Allow http:// to an etcd on another host, though the store holds the clusters' keys
        #[arg(long, conflicts_with_all = ["store_dir", "etcd_tls_dir"])]
        etcd_allow_plaintext: bool,
        /// The folder with the control plane's ca.crt, tls.crt and tls.key
        #[arg(long, value_name = "DIR")]
        tls_dir: PathBuf,
        #[command(flatten)]
        keys: KeyFlags,
    },
    /// Store data on devices and serve volumes over NVMe/TCP
    StorageNode(storage_node::Flags),
    /// Serve one block device or file as it is, with no cluster and no redundancy
    Export(ExportFlags),
    /// Make volumes in this machine's LVM and ZFS pools, and export them
    PillarAgent(AgentFlags),
    /// Run a cluster from the custom resources of one namespace
    Operator(kubernetes::Operator),
    /// Provide volumes to Kubernetes
    CsiDriver(kubernetes::CsiDriver),
    /// Run the storage nodes that the operator has planned for this worker
    Worker(worker::Args),
    /// Keep this worker's BlockDevices current
    Inventory {
        /// The worker's name in Kubernetes
        #[arg(long)]
        name: String,
    },
    /// Wait for news of the worker's nodes, and end with it as a container's last words
    #[command(hide = true)]
    WorkerReport(worker::ReportArgs),
    /// Print the unused devices of this machine that a search finds
    #[command(hide = true)]
    Probe { search: String },
    /// Do nothing, as a pod that holds the drain of its worker up
    #[command(hide = true)]
    Guard,
    /// Become etcd, so that `dev up` can detach it like the others
    #[command(hide = true)]
    Etcd {
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
}

#[derive(clap::Args)]
struct ExportFlags {
    #[arg(value_name = "PATH")]
    device: PathBuf,
    /// The address to serve on
    #[arg(long, value_name = "IP:PORT")]
    listen: SocketAddr,
    /// The subsystem's name, which no other export may have
    #[arg(long, value_parser = parse::subsystem)]
    nqn: String,
    /// A host that may connect; repeatable
    #[arg(long = "host-nqn", value_name = "NQN", required = true, value_parser = parse::nqn)]
    hosts: Vec<String>,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
}

#[derive(clap::Args)]
struct AgentFlags {
    /// The address to serve gRPC on
    #[arg(long, value_name = "IP:PORT")]
    listen: SocketAddr,
    /// The folder that `cert issue pillar-agent` made
    #[arg(long, value_name = "DIR")]
    tls_dir: PathBuf,
    /// Where it keeps its exports, so that they return after a restart; created if missing
    #[arg(long, value_name = "DIR", default_value = "/var/lib/varve/pillar-agent")]
    state_dir: PathBuf,
    /// The pools, as in '[{lvm: {volumeGroup: data, thinPool: thin}}, {zfs: {pool: tank, parentDataset: k8s}}]'
    #[arg(long, value_name = "YAML")]
    backends: String,
}

#[derive(clap::Args)]
struct KeyFlags {
    /// Keep the keys that wrap volumes' keys in this folder, which all replicas have to share; created if missing
    #[arg(long, value_name = "DIR", conflicts_with = "key_secret")]
    key_dir: Option<PathBuf>,
    /// Keep them in this Secret of the pod's namespace
    #[arg(long, value_name = "NAME", value_parser = parse::name("Secret"))]
    key_secret: Option<String>,
    /// For clusters that keep them in a Vault: the folder with its token, or role, and its ca.crt
    #[arg(long, value_name = "DIR")]
    vault_dir: Option<PathBuf>,
}

impl From<KeyFlags> for KeyStores {
    fn from(KeyFlags { key_dir, key_secret, vault_dir }: KeyFlags) -> Self {
        Self { own: key_dir.map(Own::Folder).or(key_secret.map(Own::Secret)), vault_dir }
    }
}

pub(crate) fn run(Args { daemon, detach, monitor_listen, monitor_token_file }: Args, globals: &Globals) -> Result<()> {
    if detach {
        leave_session().context("cannot detach")?;
    }
    start_logging(globals.output)?;
    raise_file_limit();
    if let Some(listen) = monitor_listen {
        let (daemon, assets) = match daemon {
            Daemon::ControlPlane { .. } => ("control-plane", &varve_control_plane::PAGE[..]),
            Daemon::StorageNode(_) => ("storage-node", &[][..]),
            Daemon::Export(_) => ("export", &[][..]),
            Daemon::PillarAgent(_) => ("pillar-agent", &[][..]),
            Daemon::Operator(_) => ("operator", &[][..]),
            Daemon::CsiDriver(_) => ("csi-driver", &[][..]),
            _ => bail!("--monitor-listen is not for this daemon"),
        };
        let config = varve_monitor::Config { listen, token_file: monitor_token_file, daemon, assets };
        varve_monitor::start(config).context("cannot serve metrics")?;
    }
    match daemon {
        Daemon::ControlPlane { listen, store_dir: Some(store_dir), tls_dir, keys, .. } => {
            Ok(varve_control_plane::run(&varve_control_plane::Config {
                listen,
                store_dir,
                tls_dir,
                key_stores: keys.into(),
            })?)
        }
        Daemon::ControlPlane { listen, store_dir: None, etcd, etcd_tls_dir, etcd_allow_plaintext, tls_dir, keys } => {
            let etcd = EtcdConfig { urls: etcd, tls_dir: etcd_tls_dir, allow_plaintext: etcd_allow_plaintext };
            Ok(varve_control_plane::run_replica(&ReplicaConfig { listen, tls_dir, etcd, key_stores: keys.into() })?)
        }
        Daemon::Export(ExportFlags { device, listen, nqn, hosts, read_only: is_read_only }) => {
            Ok(raw::run(raw::Config { device, listen, nqn, hosts, is_read_only })?)
        }
        Daemon::Operator(flags) => {
            let json_logs = globals.output == Format::Json;
            Ok(varve_operator::run(varve_operator::Config { json_logs, ..flags.into() })?)
        }
        Daemon::CsiDriver(flags) => Ok(varve_csi::run(flags.into())?),
        Daemon::Worker(args) => worker::run(args, globals.output),
        Daemon::PillarAgent(AgentFlags { listen, tls_dir, state_dir, backends }) => {
            Ok(varve_pillar_agent::run(varve_pillar_agent::Config { listen, tls_dir, state_dir, backends })?)
        }
        Daemon::Inventory { name } => worker::inventory(&name),
        Daemon::Probe { search } => worker::probe(&search),
        Daemon::Guard => worker::guard(),
        Daemon::WorkerReport(args) => worker::report(&args),
        Daemon::Etcd { arguments } => Err(Command::new("etcd").args(arguments).exec()).context("cannot run etcd"),
        Daemon::StorageNode(flags) => storage_node::run(flags),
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

/// Each NVMe queue and each caller of the control plane is a socket, and the usual soft limit is 1,024.
fn raise_file_limit() {
    let raised =
        getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(error) = raised {
        tracing::warn!(%error, "the limit on open files stays as it is");
    }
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
