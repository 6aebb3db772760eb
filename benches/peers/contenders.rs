//! What is compared. Each is full of data that does not compress before it is measured.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    rc::Rc,
    thread,
    time::Duration,
};

use nix::{sys::signal::Signal, unistd::Pid};
use serde_json::json;
use tempfile::TempDir;

use super::work::{Speed, Stint, Work, fio, over_nvme, spdk_program, time_fio, varve_bench};
use crate::{
    harness::{Cluster, MIB, RawExport, free_ports, stdout, succeeds, wait_until},
    site::Daemon,
};

pub(super) const VOLUME_BYTES: u64 = 512 * MIB;
/// Long enough for nodes to report what their devices have written, and too short for a volume to come to rest.
const REPORT_DELAY: Duration = Duration::from_millis(1500);

pub(super) trait Contender {
    /// Those that serve it.
    fn pids(&self) -> Vec<Pid>;

    fn takes_part(&self, _: Work) -> bool {
        true
    }

    /// Brings it into the state in which it is measured.
    fn prepare(&self, _: Work) {}

    fn run(&self, work: Work, stint: Stint) -> Speed;

    /// Ends what would take time from the next contender.
    fn rest(&self) {}

    /// The kernel counts none for files in memory.
    fn device_bytes(&self) -> u64 {
        let written = |pid: Pid| {
            let counters = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
            counters.lines().find_map(|line| line.strip_prefix("write_bytes: ")?.parse::<u64>().ok())
        };
        self.pids().into_iter().filter_map(written).sum()
    }
}

fn fill(mut fio: Command) {
    stdout(fio.args(["--refill_buffers", &format!("--size={VOLUME_BYTES}")]));
}

/// fio on the file that the exports serve too.
pub(super) struct BareFile(pub(super) PathBuf);

impl BareFile {
    pub(super) fn create(path: PathBuf) -> Self {
        let file = Self(path);
        fill(file.fio(Work::LONG_WRITE));
        file
    }

    /// libaio, because io_uring hands each operation on tmpfs to a thread.
    fn fio(&self, work: Work) -> Command {
        let mut fio = fio(work);
        fio.args(["--ioengine=libaio", "--sync=dsync", "--filename"]).arg(&self.0);
        fio
    }
}

impl Contender for BareFile {
    fn pids(&self) -> Vec<Pid> {
        Vec::new()
    }

    fn run(&self, work: Work, stint: Stint) -> Speed {
        time_fio(self.fio(work), work, stint)
    }
}

impl Contender for RawExport {
    fn pids(&self) -> Vec<Pid> {
        vec![Pid::from_raw(self.process.id().cast_signed())]
    }

    fn run(&self, work: Work, stint: Stint) -> Speed {
        over_nvme(self.address, Self::NQN, work, stint)
    }
}

/// It polls without end, so it is frozen between its turns.
pub(super) struct Spdk {
    target: Daemon,
    address: SocketAddr,
}

impl Spdk {
    const NQN: &str = "nqn.2026-01.io.varve:spdk";

    /// `None` without `SPDK_BIN`, or if that build lacks the back end. Unless it is strict, it ends a read without a
    /// response, which NVMe/TCP allows only if the host has turned flow control off.
    pub(super) fn start(dir: &Path, file: &Path, back_end: &str, is_strict: bool) -> Option<Self> {
        let (program, nqn) = (spdk_program("nvmf_tgt")?, Self::NQN);
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, free_ports()));
        let call = |method: &str, params| json!({"method": method, "params": params});
        let listen =
            json!({"trtype": "TCP", "adrfam": "IPv4", "traddr": address.ip(), "trsvcid": address.port().to_string()});
        let config = json!({"subsystems": [
            {"subsystem": "bdev", "config": [
                call(&format!("bdev_{back_end}_create"), json!({"name": "file", "filename": file, "block_size": 4096})),
            ]},
            {"subsystem": "nvmf", "config": [
                call("nvmf_create_transport", json!({"trtype": "TCP", "c2h_success": !is_strict})),
                // Varve's client reads the ANA log.
                call("nvmf_create_subsystem", json!({"nqn": nqn, "allow_any_host": true, "ana_reporting": true})),
                call("nvmf_subsystem_add_ns", json!({"nqn": nqn, "namespace": {"bdev_name": "file"}})),
                call("nvmf_subsystem_add_listener", json!({"nqn": nqn, "listen_address": listen})),
            ]},
        ]});
        let [config_file, socket] = ["json", "sock"].map(|kind| dir.join(format!("{}.{kind}", address.port())));
        fs::write(&config_file, config.to_string()).unwrap();
        let mut command = Command::new(program);
        command.args("-m 0x1 --no-huge -s 1024 --no-pci --disable-cpumask-locks --num-trace-entries 0".split(' '));
        command.arg("-r").arg(socket).arg("-c").arg(config_file).stdout(Stdio::null()).stderr(Stdio::null());
        let (mut target, mut has_ended) = (Daemon(command.spawn().unwrap()), false);
        wait_until("SPDK listens", || {
            has_ended = target.0.try_wait().unwrap().is_some();
            has_ended || TcpStream::connect(address).is_ok()
        });
        (!has_ended).then_some(Self { target, address }).inspect(Self::rest)
    }
}

impl Contender for Spdk {
    fn pids(&self) -> Vec<Pid> {
        vec![Pid::from_raw(self.target.0.id().cast_signed())]
    }

    fn prepare(&self, _: Work) {
        self.target.signal(Signal::SIGCONT);
    }

    fn run(&self, work: Work, stint: Stint) -> Speed {
        over_nvme(self.address, Self::NQN, work, stint)
    }

    fn rest(&self) {
        self.target.signal(Signal::SIGSTOP);
    }
}

/// Random writes have a volume of their own, which sequential ones would put in order again.
#[derive(Clone)]
pub(super) struct Varve(Rc<Cluster>);

impl Varve {
    const VOLUMES: [&str; 2] = ["sequential", "random"];

    pub(super) fn start(dir: &Path, node_affinity: bool) -> Self {
        let varve = Self(Rc::new(Cluster::start(dir, None, "--device-size 1Gi")));
        varve.0.json(&format!("cluster set --node-affinity={node_affinity}"));
        for (volume, work) in Self::VOLUMES.into_iter().zip([Work::LONG_WRITE, Work::WRITE]) {
            varve.0.volume(volume, &VOLUME_BYTES.to_string());
            let (address, nqn) = varve.head(work);
            varve_bench(address, &nqn, Work::LONG_WRITE, &format!("--bytes {VOLUME_BYTES}"));
            varve_bench(address, &nqn, work, &format!("--bytes {}", 3 * VOLUME_BYTES));
        }
        varve.rest();
        varve
    }

    fn head(&self, work: Work) -> (SocketAddr, String) {
        let volume = Self::VOLUMES[usize::from(work.is_random())];
        let (shown, nodes) = (self.0.json(&format!("volume show {volume}")), self.0.json("node list"));
        let head = nodes.as_array().unwrap().iter().find(|node| node["name"] == shown["head"]).unwrap();
        (head["nvme_address"].as_str().unwrap().parse().unwrap(), shown["nqn"].as_str().unwrap().into())
    }
}

impl Contender for Varve {
    fn pids(&self) -> Vec<Pid> {
        self.0.pids()
    }

    /// A volume that has rested has less dead space than a busy one keeps, and the cleaner would sit out a short turn.
    fn prepare(&self, work: Work) {
        if work.writes() {
            let (address, nqn) = self.head(work);
            let quickest = if work.is_random() { Work::WRITE } else { work };
            varve_bench(address, &nqn, quickest, &format!("--bytes {}", VOLUME_BYTES / 2));
            thread::sleep(REPORT_DELAY);
        }
    }

    fn run(&self, work: Work, stint: Stint) -> Speed {
        let (address, nqn) = self.head(work);
        let speed = over_nvme(address, &nqn, work, stint);
        thread::sleep(if work.writes() { REPORT_DELAY } else { Duration::ZERO });
        speed
    }

    fn rest(&self) {
        Self::VOLUMES.iter().for_each(|volume| drop(self.0.settled(volume, 0)));
    }

    fn device_bytes(&self) -> u64 {
        self.0.device_bytes()
    }
}

/// A cluster with node affinity, at random reads, once its head has had time to copy what they ask for.
pub(super) struct Warm(pub(super) Varve);

impl Contender for Warm {
    fn pids(&self) -> Vec<Pid> {
        self.0.pids()
    }

    fn takes_part(&self, work: Work) -> bool {
        work.is_random() && !work.writes()
    }

    fn prepare(&self, work: Work) {
        let (address, nqn) = self.0.head(work);
        varve_bench(address, &nqn, Work::READ, &format!("--bytes {}", 2 * VOLUME_BYTES));
    }

    fn run(&self, work: Work, stint: Stint) -> Speed {
        self.0.run(work, stint)
    }
}

struct CephCluster(TempDir);

impl CephCluster {
    fn script(&self, action: &str) -> Command {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../benches/peers/ceph-up"));
        command.arg(action).arg(self.0.path());
        command
    }
}

impl Drop for CephCluster {
    fn drop(&mut self) {
        succeeds(&mut self.script("stop"));
    }
}

/// One image of four OSDs, through librbd.
pub(super) struct Ceph {
    cluster: Rc<CephCluster>,
    image: &'static str,
}

impl Ceph {
    /// On 2+1 and on three copies. `None` if Ceph is not installed.
    pub(super) fn start(dir: &Path) -> Option<[Self; 2]> {
        succeeds(Command::new("ceph-osd").arg("--version")).then_some(())?;
        let cluster = Rc::new(CephCluster(TempDir::with_prefix_in("ceph-", dir).unwrap()));
        let settings = [("OSD_MIB", 1300), ("IMAGE_MIB", VOLUME_BYTES / MIB), ("MON_PORT", free_ports().into())];
        stdout(cluster.script("start").envs(settings.map(|(name, value)| (name, value.to_string()))));
        let images = ["ec", "rep"].map(|image| Self { cluster: cluster.clone(), image });
        images.iter().for_each(|image| fill(image.fio(Work::LONG_WRITE)));
        Some(images)
    }

    fn fio(&self, work: Work) -> Command {
        let mut fio = fio(work);
        fio.args(["--ioengine=rbd", "--pool=rbd", &format!("--rbdname={}", self.image)]);
        fio.env("CEPH_CONF", self.cluster.0.path().join("ceph.conf"));
        fio
    }
}

impl Contender for Ceph {
    fn pids(&self) -> Vec<Pid> {
        let files = fs::read_dir(self.cluster.0.path().join("run")).unwrap().map(|entry| entry.unwrap().path());
        let files = files.filter(|path| path.extension().is_some_and(|kind| kind == "pid"));
        files.map(|path| Pid::from_raw(fs::read_to_string(path).unwrap().trim().parse().unwrap())).collect()
    }

    fn run(&self, work: Work, stint: Stint) -> Speed {
        time_fio(self.fio(work), work, stint)
    }
}
