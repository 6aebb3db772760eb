//! A cluster as on several machines: each node in a network namespace of its own, and the ways in which it can fail.

mod network;
mod watch;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command},
    thread,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) use self::network::{Network, Side};
use crate::harness::{HOST, MIB, VARVE, show_tail, stdout, succeeds, wait_until};

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) nodes: u8,
    /// Node N is in rack N modulo this. Without racks each node is a failure domain.
    pub(crate) racks: Option<u8>,
    pub(crate) stripe: &'static str,
    pub(crate) device_bytes: u64,
    pub(crate) repair_grace: &'static str,
}

impl Default for Plan {
    fn default() -> Self {
        Self { nodes: 4, racks: None, stripe: "2+1", device_bytes: 256 * MIB, repair_grace: "10m" }
    }
}

/// Gets kill -9 when it is dropped.
pub(crate) struct Daemon(pub(crate) Child);

impl Daemon {
    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id().try_into().unwrap())
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Nodes count from 1. Its processes, namespaces and files go when it is dropped.
pub(crate) struct Site {
    running: BTreeMap<u8, Daemon>,
    control_plane: Option<Daemon>,
    devices: BTreeMap<u8, PathBuf>,
    plan: Plan,
    pub(crate) network: Network,
    dir: TempDir,
}

pub(crate) fn control_plane_address() -> String {
    format!("{}:14400", Side::Storage.hub_address())
}

/// Its token is in the site's file `token`.
pub(crate) fn monitor_address(node: u8) -> String {
    format!("{}:50001", Side::Storage.address(node))
}

impl Site {
    /// `None` if `lab` has to be skipped.
    pub(crate) fn start(lab: &str, plan: Plan) -> Option<Self> {
        let (network, dir) = (Network::enter(lab)?, TempDir::with_prefix("varve-").unwrap());
        let mut site =
            Self { running: BTreeMap::new(), control_plane: None, devices: BTreeMap::new(), plan, network, dir };
        let (address, Plan { nodes, stripe, repair_grace, .. }) = (control_plane_address(), site.plan);
        fs::write(site.file("token"), "a-token-for-the-tests").unwrap();
        site.run("cert init ca");
        site.run("cert issue control-plane --ca ca --out plane");
        site.run(&format!("cert issue admin ops --ca ca --out ops --control-plane https://{address}"));
        site.revive_control_plane();
        site.run(&format!("cluster create main --stripe {stripe} --repair-grace {repair_grace}"));
        for _ in 0..nodes {
            let node = site.provide("main", None);
            site.power_on(node);
        }
        wait_until("all nodes are online", || site.json("status")["devices_online"] == nodes);
        Some(site)
    }

    pub(crate) fn revive_control_plane(&mut self) {
        let line = format!(
            "run control-plane --listen {} --store-dir store --tls-dir plane --key-dir keys",
            control_plane_address()
        );
        self.control_plane = Some(self.spawn(self.network.hub(), "plane", &line));
        wait_until("the control plane answers", || self.succeeds("cluster list"));
    }

    pub(crate) fn kill_control_plane(&mut self) {
        self.control_plane.take().unwrap();
    }

    /// In the folder where its commands run.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(crate) fn succeeds(&self, line: &str) -> bool {
        succeeds(&mut self.command(line))
    }

    /// `line` is split at spaces.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(VARVE);
        command.args(line.split_whitespace()).current_dir(self.dir.path()).env("VARVE_CONFIG", "ops");
        command
    }

    fn run(&self, line: &str) -> String {
        stdout(&mut self.command(line))
    }

    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{line} -o json"))).unwrap()
    }

    /// Once the cluster is healthy, creates a volume and publishes it to [`HOST`]. Returns the publication.
    pub(crate) fn volume(&self, name: &str, size: &str) -> Value {
        self.await_health("ok");
        self.json(&format!("volume create {name} --size {size}"));
        self.json(&format!("volume publish {name} --host-nqn {HOST} --timeout 600"))
    }

    pub(crate) fn nodes(&self) -> Vec<u8> {
        self.devices.keys().copied().collect()
    }

    pub(crate) fn device_file(&self, node: u8) -> &Path {
        &self.devices[&node]
    }

    /// Starts one more node, with `device` or else a new file.
    pub(crate) fn add_node(&mut self, device: Option<&Path>) -> u8 {
        let node = self.provide("main", device);
        self.revive(node);
        node
    }

    /// Gives the control plane a second cluster, of one node. Commands go on meaning the first.
    pub(crate) fn add_cluster(&mut self, name: &str) {
        let config = self.file("ops/client.toml");
        fs::write(&config, fs::read_to_string(&config).unwrap() + "cluster = 'main'\n").unwrap();
        self.run(&format!("cluster create {name} --stripe 1+0"));
        let node = self.provide(name, None);
        self.power_on(node);
        wait_until("its node is online", || self.json(&format!("status --cluster {name}"))["devices_online"] == 1);
    }

    /// Starts a node that is not running, and waits until its device is online.
    pub(crate) fn revive(&mut self, node: u8) {
        // Otherwise what the control plane says of its predecessor could be taken for news of it.
        wait_until("the node is offline", || !self.is_online(node));
        let mut daemon = self.launch(node);
        wait_until("the node is online", || {
            if daemon.0.try_wait().unwrap().is_some() {
                // The kernel lets go of a killed process's device a moment after its death.
                let log = self.log(&format!("node-{node}"));
                assert!(log.lines().last().unwrap().contains("by another process"), "node-{node} stopped");
                daemon = self.launch(node);
            }
            self.online_device(node).is_some()
        });
        assert!(self.running.insert(node, daemon).is_none());
    }

    /// Starts a node, and waits for nothing.
    pub(crate) fn power_on(&mut self, node: u8) {
        assert!(self.running.insert(node, self.launch(node)).is_none());
    }

    pub(crate) fn kill(&mut self, node: u8) {
        self.running.remove(&node).unwrap();
    }

    /// SIGTERM, and a clean exit.
    pub(crate) fn stop(&mut self, node: u8) {
        let mut daemon = self.running.remove(&node).unwrap();
        daemon.signal(Signal::SIGTERM);
        wait_until("the node exits", || daemon.0.try_wait().unwrap().is_some());
        assert!(daemon.0.wait().unwrap().success());
    }

    /// That of a node, or without one that of the control plane.
    pub(crate) fn pid(&self, node: Option<u8>) -> Pid {
        node.map_or(self.control_plane.as_ref(), |node| self.running.get(&node)).unwrap().pid()
    }

    pub(crate) fn freeze(&self, node: u8) {
        self.running[&node].signal(Signal::SIGSTOP);
    }

    pub(crate) fn thaw(&self, node: u8) {
        self.running[&node].signal(Signal::SIGCONT);
    }

    /// Gives a node that is not running a blank device in place of its own.
    pub(crate) fn wipe(&self, node: u8) {
        assert!(!self.running.contains_key(&node));
        self.swap_device(node);
    }

    /// A node that runs keeps the old one open.
    pub(crate) fn swap_device(&self, node: u8) {
        let _ = fs::remove_file(&self.devices[&node]);
        File::create_new(&self.devices[&node]).unwrap().set_len(self.plan.device_bytes).unwrap();
    }

    /// Gives the next node its identity, its machine and its device.
    fn provide(&mut self, cluster: &str, device: Option<&Path>) -> u8 {
        let node = self.devices.keys().last().map_or(1, |last| last + 1);
        self.run(&format!("cert issue node node-{node} --cluster {cluster} --ca ca --out node-{node}"));
        self.network.add(node);
        let file = self.dir.path().join(format!("node-{node}/device.img"));
        self.devices.insert(node, device.map_or(file, PathBuf::from));
        if device.is_none() {
            self.wipe(node);
        }
        node
    }

    /// Every other node has two reactors.
    fn launch(&self, node: u8) -> Daemon {
        let rack = self.plan.racks.map(|racks| format!("--failure-domain rack-{}", node % racks)).unwrap_or_default();
        let line = format!(
            "run storage-node --control-plane https://{} --tls-dir node-{node} --peer-address {}:14401 \
             --nvme-address {}:4420 --device {} --reactors {} {rack} \
             --monitor-listen {} --monitor-token-file token",
            control_plane_address(),
            Side::Storage.address(node),
            Side::Hosts.address(node),
            self.devices[&node].display(),
            1 + node % 2,
            monitor_address(node),
        );
        self.spawn(&self.network.namespace(node), &format!("node-{node}"), &line)
    }

    fn spawn(&self, namespace: &str, folder: &str, line: &str) -> Daemon {
        let log = File::options().create(true).append(true).open(self.dir.path().join(folder).join("log")).unwrap();
        let mut command = Command::new("ip");
        command.args(["netns", "exec", namespace, VARVE]).args(line.split_whitespace());
        Daemon(command.current_dir(self.dir.path()).stderr(log).spawn().unwrap())
    }

    pub(crate) fn log(&self, folder: &str) -> String {
        fs::read_to_string(self.dir.path().join(folder).join("log")).unwrap_or_default()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if !thread::panicking() {
            for (node, daemon) in &mut self.running {
                assert_eq!(daemon.0.try_wait().unwrap(), None, "node-{node} stopped by itself");
            }
            return;
        }
        for folder in self.devices.keys().map(|node| format!("node-{node}")).chain(["plane".into()]) {
            show_tail(&folder, &self.file(&folder).join("log"));
        }
        for line in ["status", "volume list", "device list", "task list", "event list"] {
            let output = self.command(line).output();
            output.iter().for_each(|output| eprintln!("{}", String::from_utf8_lossy(&output.stdout)));
        }
    }
}
