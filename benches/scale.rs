//! A real control plane with many nodes, each of which is the real agent with no storage behind it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all, stream};
use nix::unistd::Pid;
use tokio::{runtime::Runtime, sync::watch, task::JoinHandle};
use varve_agent::{Agent, AgentConfig};
use varve_pki::{Authority, Identity};
use varve_proto::{admin::Client, dial::Directory, v1};
use varve_types::{
    Activation, DeviceId, DeviceReport, DeviceState, Epoch, HeadReport, HeadState, NodeReport, Role, VolumeId,
    VolumeStats,
};

use crate::{
    harness::{HOST, MIB, VARVE, free_ports, memory_bytes, wait_until},
    report::{Bound, Budgets, median, table},
    site::Daemon,
    usage::cpu_seconds,
};

const CLUSTER: &str = "large";
const VOLUMES_PER_NODE: usize = 100;
const DEATHS: usize = 5;
const CALLERS: usize = 8;
const DEVICE_BYTES: u64 = 1 << 42;

/// The node that has last activated each volume.
type Heads = watch::Sender<BTreeMap<VolumeId, usize>>;

async fn open(agent: &Agent, volume: VolumeId) -> Option<(VolumeId, Epoch)> {
    let grant = agent.grant_epoch(volume, &[]).await.ok()?;
    agent.activate(Activation { volume, epoch: grant.epoch, recovered: grant.predecessor.epoch() }).await.ok()?;
    Some((volume, grant.epoch))
}

/// Does what it is told at once. Its one device holds something of each volume that it exports.
async fn simulate(agent: Agent, (number, device): (usize, DeviceId), heads: Heads) {
    let room = DeviceReport::bare(device, "/dev/none".into(), DeviceState::Online, DEVICE_BYTES);
    let device = DeviceReport { room_bytes: DEVICE_BYTES, ..room };
    agent.report(NodeReport { devices: vec![device.clone()], ..NodeReport::default() });
    let (mut states, mut serving) = (agent.desired(), BTreeMap::new());
    loop {
        let mut is_done = true;
        if let Some(state) = { states.borrow_and_update().clone() } {
            let own: BTreeSet<_> =
                state.volumes.iter().filter(|it| it.role == Role::Head).map(|it| it.spec.id).collect();
            serving.retain(|volume, _| own.contains(volume));
            let closed = own.iter().filter(|volume| !serving.contains_key(*volume));
            let opened: Vec<_> =
                join_all(closed.map(|volume| open(&agent, *volume))).await.into_iter().flatten().collect();
            heads.send_if_modified(|heads| {
                heads.extend(opened.iter().map(|(volume, _)| (*volume, number)));
                !opened.is_empty()
            });
            serving.extend(opened);
            is_done = serving.len() == own.len();
            let head = |(&volume, &epoch)| HeadReport {
                volume,
                state: HeadState::Serving { epoch },
                stats: VolumeStats::default(),
                progress: None,
            };
            let exported = || state.volumes.iter().map(|it| it.spec.id);
            agent.report(NodeReport {
                applied_revision: state.revision,
                devices: vec![DeviceReport { volumes: exported().collect(), ..device.clone() }],
                heads: serving.iter().map(head).collect(),
                connected_hosts: exported().map(|volume| (volume, [HOST.to_owned()].into())).collect(),
                ..NodeReport::default()
            });
        }
        match is_done {
            true => states.changed().await.unwrap(),
            false => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

struct Plane {
    daemon: Daemon,
    url: String,
    authority: Authority,
    admin: Client,
}

impl Plane {
    fn start(dir: &Path, runtime: &Runtime) -> Self {
        let (authority, _) = Authority::ensure(&dir.join("ca")).unwrap();
        authority.issue(&Identity::ControlPlane, 1, &dir.join("plane")).unwrap();
        authority.issue(&Identity::Admin { name: "bench".into() }, 1, &dir.join("admin")).unwrap();
        let address = format!("127.0.0.1:{}", free_ports());
        let mut command = Command::new(VARVE);
        command.args(["run", "control-plane", "--store-dir", "store", "--tls-dir", "plane", "--listen", &address]);
        let daemon = Daemon(command.current_dir(dir).stderr(File::create(dir.join("log")).unwrap()).spawn().unwrap());
        let (url, _inside) = (format!("https://{address}"), runtime.enter());
        let admin = Client::new(Directory::Folder { urls: vec![url.clone()], tls_dir: dir.join("admin") }).unwrap();
        let request = v1::CreateClusterRequest { name: CLUSTER.into(), ..Default::default() };
        wait_until("the control plane answers", || runtime.block_on(admin.create_cluster(request.clone())).is_ok());
        Self { daemon, url, authority, admin }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.daemon.0.id().try_into().unwrap())
    }

    fn agent(&self, dir: &Path, number: usize) -> Agent {
        let (name, nowhere) = (format!("node-{number}"), ([127, 0, 0, 1], 1).into());
        let tls_dir = dir.join(&name);
        self.authority.issue(&Identity::Node { cluster: CLUSTER.into(), name }, 1, &tls_dir).unwrap();
        let control_plane = vec![self.url.clone()];
        let config = AgentConfig {
            control_plane,
            tls_dir,
            failure_domain: None,
            peer_address: nowhere,
            nvme_address: nowhere,
            reactors: 1,
        };
        Agent::start(config).unwrap()
    }

    async fn provide(&self, number: usize) {
        let (cluster, name) = (|| CLUSTER.to_owned(), || format!("volume-{number}"));
        let request =
            v1::CreateVolumeRequest { cluster: cluster(), name: name(), size_bytes: 1 << 30, ..Default::default() };
        self.admin.create_volume(request).await.unwrap();
        let request =
            v1::PublishVolumeRequest { cluster: cluster(), name: name(), host_nqn: HOST.into(), ..Default::default() };
        self.admin.publish_volume(request).await.unwrap();
    }

    fn await_online(&self, runtime: &Runtime, nodes: usize) {
        let status = || runtime.block_on(self.admin.get_status(v1::GetStatusRequest { cluster: CLUSTER.into() }));
        wait_until("the nodes are online", || status().is_ok_and(|it| usize::try_from(it.nodes_online) == Ok(nodes)));
    }

    /// Returns its CPU seconds.
    fn await_rest(&self) -> f64 {
        let mut last = -1.0;
        wait_until("the control plane rests", || {
            std::thread::sleep(Duration::from_millis(400));
            std::mem::replace(&mut last, cpu_seconds(self.pid())) + 0.015 > last
        });
        last
    }
}

struct Figures {
    /// Of the control plane, to create and publish one volume.
    provide_cpu_ms: f64,
    reassign_ms: Vec<f64>,
    reassign_cpu_ms: f64,
    peak_mib: f64,
}

type Figure = fn(&Figures) -> f64;

fn measure(nodes: usize) -> Figures {
    let (dir, runtime) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), Runtime::new().unwrap());
    let (plane, heads, volumes) = (Plane::start(dir.path(), &runtime), Heads::default(), nodes * VOLUMES_PER_NODE);
    eprintln!("{nodes} nodes join, and get {volumes} volumes");
    let devices: Vec<_> = (0..nodes).map(|_| DeviceId::random()).collect();
    let join =
        |number| runtime.spawn(simulate(plane.agent(dir.path(), number), (number, devices[number]), heads.clone()));
    let running: Vec<JoinHandle<()>> = (0..nodes).map(join).collect();
    plane.await_online(&runtime, nodes);
    let before = plane.await_rest();
    runtime.block_on(stream::iter(0..volumes).for_each_concurrent(CALLERS, |number| plane.provide(number)));
    let provide_cpu_ms = (plane.await_rest() - before) * 1e3 / volumes as f64;

    let (mut reassign_ms, mut cpu_ms) = (Vec::new(), Vec::new());
    for (victim, task) in running.iter().enumerate().take(DEATHS) {
        let orphans: Vec<_> =
            heads.borrow().iter().filter(|(_, head)| **head == victim).map(|(volume, _)| *volume).collect();
        assert!(orphans.len() >= VOLUMES_PER_NODE / 2, "it heads only {}", orphans.len());
        let (before, began, mut seen) = (plane.await_rest(), Instant::now(), heads.subscribe());
        task.abort();
        runtime.block_on(seen.wait_for(|heads| orphans.iter().all(|volume| heads[volume] != victim))).unwrap();
        reassign_ms.push(began.elapsed().as_secs_f64() * 1e3);
        cpu_ms.push((plane.await_rest() - before) * 1e3);
        // So that each death is that of one node in a whole cluster.
        drop(join(victim));
        plane.await_online(&runtime, nodes);
    }
    Figures {
        provide_cpu_ms,
        reassign_ms,
        reassign_cpu_ms: median(cpu_ms),
        peak_mib: memory_bytes(plane.pid(), "VmHWM") as f64 / MIB as f64,
    }
}

pub(crate) fn run() {
    let (small, large) = (measure(20), measure(200));
    let slowest = |it: &Figures| it.reassign_ms.iter().copied().fold(0.0, f64::max);
    let rows: [(_, Figure); 4] = [
        ("From a node's death until its volumes have new heads, median ms", |it| median(it.reassign_ms.clone())),
        ("CPU ms for a node's death", |it| it.reassign_cpu_ms),
        ("CPU ms to create and publish a volume", |it| it.provide_cpu_ms),
        ("Peak resident MiB", |it| it.peak_mib),
    ];
    let (mut figures, mut budgets) =
        (table(&["Control plane", "20 nodes, 2,000 volumes", "200, 20,000", "Ratio"]), Budgets::new());
    let mut most = 0.0_f64;
    for (what, figure) in rows {
        let (small, large) = (figure(&small), figure(&large));
        figures.add_row([
            what.to_owned(),
            format!("{small:.1}"),
            format!("{large:.1}"),
            format!("{:.1}", large / small),
        ]);
        most = most.max(large / small);
    }
    budgets.add("The slowest reassignment, ms", slowest(&large), Bound::AtMost(1000.0));
    budgets.add("Peak resident MiB", large.peak_mib, Bound::AtMost(1024.0));
    budgets.add("The largest ratio", most, Bound::AtMost(10.0));
    println!("{figures}\n\n{budgets}\n");
}
