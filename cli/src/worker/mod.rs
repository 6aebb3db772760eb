//! `varve run worker`: the first process of a pod of the operator's DaemonSet. It turns the worker's plan into the
//! flags of each storage node, and keeps each of them running.

mod devices;
mod inventory;
mod machine;
mod probe;
mod supervisor;
mod troubles;

use std::{
    env, fs,
    io::{self, Write},
    net::{IpAddr, SocketAddr},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    sched::CpuSet,
    sys::signal::{SigSet, Signal},
};
use tokio::process::Command;
use varve_crds::worker_plan::{MONITOR_TOKEN_FILE, WorkerPlan, file_name};
use varve_proto::dial::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, SERVER_NAME_FILE};

use self::devices::Chooser;
pub(crate) use self::{
    inventory::run as inventory,
    probe::probe,
    troubles::{ReportArgs, report},
};
use crate::output::Format;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder that shows the cluster's Secret
    #[arg(long, value_name = "DIR")]
    plans: PathBuf,
    /// A folder of its own, which need not last
    #[arg(long, value_name = "DIR")]
    work_dir: PathBuf,
    /// The worker's name in Kubernetes
    #[arg(long)]
    name: String,
    /// The worker's address, which the nodes use unless the plan names interfaces
    #[arg(long, value_name = "IP")]
    address: IpAddr,
}

fn plan_file(args: &Args) -> PathBuf {
    args.plans.join(file_name(&args.name))
}

fn read_plan(args: &Args) -> Result<WorkerPlan> {
    let path = plan_file(args);
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The kubelet may show the Secret as it was a moment before the worker was added.
fn await_plan(args: &Args) -> Result<WorkerPlan> {
    let path = plan_file(args);
    if !path.exists() {
        tracing::info!("waiting for {}", path.display());
    }
    while !path.exists() {
        thread::sleep(Duration::from_millis(200));
    }
    read_plan(args)
}

/// Of links, so that a renewed certificate shows there at once.
fn tls_dir(args: &Args, node: &str) -> Result<PathBuf> {
    let dir = args.work_dir.join(node);
    let link = || {
        fs::create_dir_all(&dir)?;
        let (certificate, key) = (format!("{node}.crt"), format!("{node}.key"));
        let for_all = [CA_FILE, SERVER_NAME_FILE].map(|file| (file, file));
        for (own, shared) in for_all.into_iter().chain([(CERTIFICATE_FILE, &*certificate), (KEY_FILE, &*key)]) {
            if !dir.join(own).is_symlink() {
                symlink(std::path::absolute(args.plans.join(shared))?, dir.join(own))?;
            }
        }
        io::Result::Ok(())
    };
    link().with_context(|| format!("cannot fill {}", dir.display()))?;
    Ok(dir)
}

/// Turns the plan into each node's command.
struct Launcher {
    args: Args,
    log_format: Format,
    /// As it was at the start. A later one comes with a new pod.
    plan: WorkerPlan,
    /// The devices that each node was last given. They stay its own while it is down.
    claims: Vec<Vec<PathBuf>>,
}

impl Launcher {
    /// It looks at the worker afresh, since what a node lacked may have come.
    fn prepare(&mut self, index: usize) -> Result<(Command, CpuSet)> {
        let Self { args, log_format, plan, claims } = self;
        let node = &plan.nodes[index];
        // It may have joined since the pod started.
        let is_new = plan.newcomers.contains(&node.name) && read_plan(args)?.newcomers.contains(&node.name);
        let others = claims.iter().enumerate().filter(|(other, _)| *other != index).flat_map(|(_, paths)| paths);
        let devices = Chooser::new(Path::new("/"), plan, others.cloned().collect())?.choose(&node.devices, is_new)?;
        claims[index] = devices.iter().map(|device| device.path.clone()).collect();

        let peer_ip = machine::address(&plan.peer_networks, &plan.peer_interfaces, args.address)?;
        let nvme_ip = machine::address(&plan.client_networks, plan.client_interface.as_slice(), peer_ip)?;
        let mut command = Command::new(env::current_exe()?);
        command.args(["run", "storage-node", "--supervised", "--tls-dir"]).arg(tls_dir(args, &node.name)?).args([
            format!("--control-plane={}", plan.control_plane.join(",")),
            format!("--failure-domain={}", node.failure_domain),
            format!("--peer-address={}", SocketAddr::new(peer_ip, node.peer_port)),
            format!("--nvme-address={}", SocketAddr::new(nvme_ip, node.nvme_port)),
            format!("--memory-cap={}", node.memory_cap_bytes),
            format!("--reactors={}", node.reactors),
        ]);
        if let Some(port) = node.monitor_port {
            command.arg(format!("--monitor-listen={}", SocketAddr::new(args.address, port)));
            command.arg("--monitor-token-file").arg(args.plans.join(MONITOR_TOKEN_FILE));
        }
        command.args((*log_format == Format::Json).then_some("--output=json"));
        for device in devices {
            command.arg("--device").arg(&device.path);
            if device.erase {
                command.arg("--wipe").arg(&device.path);
            }
        }
        Ok((command, machine::cores(node)?))
    }
}

pub(crate) fn guard() -> Result<()> {
    // As a container's first process it would ignore the signal.
    let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    Ok(stop.thread_block().and_then(|()| stop.wait()).map(drop)?)
}

pub(crate) fn run(args: Args, log_format: Format) -> Result<()> {
    let plan = await_plan(&args)?;
    anyhow::ensure!(!plan.nodes.is_empty(), "the plan has no node");
    let launcher = Launcher { claims: vec![Vec::new(); plan.nodes.len()], args, log_format, plan };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let reasons = runtime.block_on(supervisor::supervise(launcher))?;
    // With no line after them, so that they are the pod's last words.
    _ = io::stderr().write_all(reasons.as_deref().unwrap_or_default().as_bytes());
    process::exit(reasons.is_some().into())
}
