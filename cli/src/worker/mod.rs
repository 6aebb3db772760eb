//! `varve run worker`: the first process of a pod of the operator's DaemonSet. It turns the worker's plan into the
//! flags of each storage node, and runs those for as long as all of them do.

mod devices;
mod machine;

use std::{
    env, fs,
    net::{IpAddr, SocketAddr},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process, thread,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::select_all;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};
use varve_crds::worker_plan::{NodePlan, WorkerPlan, file_name};
use varve_proto::dial::{CA_FILE, CERTIFICATE_FILE, KEY_FILE, SERVER_NAME_FILE};

use self::devices::Chooser;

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

/// The kubelet may show the Secret as it was a moment before the worker was added.
fn await_plan(path: &Path) -> Result<WorkerPlan> {
    if !path.exists() {
        tracing::info!("waiting for {}", path.display());
    }
    while !path.exists() {
        thread::sleep(Duration::from_millis(200));
    }
    let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    read().with_context(|| format!("cannot read {}", path.display()))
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
        std::io::Result::Ok(())
    };
    link().with_context(|| format!("cannot fill {}", dir.display()))?;
    Ok(dir)
}

fn command(args: &Args, plan: &WorkerPlan, node: &NodePlan, chooser: &mut Chooser) -> Result<Command> {
    let peer_ip = machine::address(&plan.peer_interfaces, args.address)?;
    let nvme_ip = machine::address(plan.client_interface.as_slice(), peer_ip)?;
    let mut command = Command::new(env::current_exe()?);
    command.args(["run", "storage-node", "--tls-dir"]).arg(tls_dir(args, &node.name)?).args([
        format!("--control-plane={}", plan.control_plane.join(",")),
        format!("--failure-domain={}", node.failure_domain),
        format!("--peer-address={}", SocketAddr::new(peer_ip, node.peer_port)),
        format!("--nvme-address={}", SocketAddr::new(nvme_ip, node.nvme_port)),
        format!("--memory-cap={}", node.memory_cap_bytes),
    ]);
    for device in chooser.choose(&node.devices, plan.newcomers.contains(&node.name))? {
        command.arg("--device").arg(&device.path);
        if device.erase {
            command.arg("--wipe").arg(&device.path);
        }
    }
    Ok(command)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let plan = await_plan(&args.plans.join(file_name(&args.name)))?;
    let mut chooser = Chooser::new(Path::new("/"), &plan)?;
    let prepare = |node: &NodePlan| anyhow::Ok((command(args, &plan, node, &mut chooser)?, machine::cores(node)?));
    let commands = plan.nodes.iter().map(prepare).collect::<Result<Vec<_>>>()?;
    anyhow::ensure!(!commands.is_empty(), "the plan has no node");

    let code = tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (mut terminate, mut nodes) = (signal(SignalKind::terminate())?, Vec::new());
        for (mut command, cores) in commands {
            // A process starts with the cores of the thread that starts it.
            nix::sched::sched_setaffinity(Pid::from_raw(0), &cores).context("cannot choose cores")?;
            nodes.push(command.kill_on_drop(true).spawn().context("cannot start a node")?);
        }
        let code = tokio::select! {
            (status, ..) = select_all(nodes.iter_mut().map(|node| Box::pin(node.wait()))) => status?.code().unwrap_or(1),
            _ = terminate.recv() => 0,
        };
        for pid in nodes.iter().filter_map(|node| node.id()?.try_into().ok()) {
            kill(Pid::from_raw(pid), Signal::SIGTERM)?;
        }
        for node in &mut nodes {
            node.wait().await?;
        }
        anyhow::Ok(code)
    })?;
    // With no line of its own, so that a node's last words are the pod's.
    process::exit(code)
}
