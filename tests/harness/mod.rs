//! A dev cluster driven through the `varve` executable. The tests and the benchmarks share it.

mod export;

use std::{
    fs,
    net::TcpListener,
    ops::Range,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
    thread,
    time::{Duration, Instant},
};

pub(crate) use export::RawExport;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const VARVE: &str = env!("CARGO_BIN_EXE_varve");
pub(crate) const HOST: &str = "nqn.2026-01.io.varve:test-host";
pub(crate) const MIB: u64 = 1 << 20;

const PORTS_PER_CLUSTER: u16 = 20;

pub(crate) fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}

pub(crate) fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

/// A figure of `/proc/PID/status`, such as `VmRSS`.
pub(crate) fn memory_bytes(pid: Pid, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

pub(crate) fn show_tail(daemon: &str, log: &Path) {
    let log = fs::read_to_string(log).unwrap_or_default();
    let tail: Vec<_> = log.lines().rev().take(40).collect();
    tail.iter().rev().for_each(|line| eprintln!("{daemon}: {line}"));
}

/// The deadline only turns a hang into a failure.
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(600);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(100));
    }
}

/// The first of some free ports, below those that the kernel gives to outgoing connections.
pub(crate) fn free_ports() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        let block = (std::process::id() * 37 + TAKEN.fetch_add(1, Ordering::Relaxed)) % 600;
        let base = 20_000 + u16::try_from(block).unwrap() * PORTS_PER_CLUSTER;
        if (base..base + PORTS_PER_CLUSTER).all(|port| TcpListener::bind(("127.0.0.1", port)).is_ok()) {
            return base;
        }
    }
}

/// Stops its processes and removes its files when dropped.
pub(crate) struct Cluster {
    dir: TempDir,
    netns: Option<String>,
    base_port: u16,
    group: Option<u16>,
}

impl Cluster {
    /// `flags` are those of `varve dev up`.
    pub(crate) fn start(parent: &Path, netns: Option<&str>, flags: &str) -> Self {
        Self::launch(parent, netns, false, flags)
    }

    /// The number of its first port is its processes' group, by which a firewall can tell their packets.
    pub(crate) fn start_in_own_group(parent: &Path, flags: &str) -> Self {
        Self::launch(parent, None, true, flags)
    }

    fn launch(parent: &Path, netns: Option<&str>, has_own_group: bool, flags: &str) -> Self {
        let (dir, base_port) = (TempDir::with_prefix_in("varve-", parent).unwrap(), free_ports());
        let cluster = Self { dir, netns: netns.map(Into::into), base_port, group: has_own_group.then_some(base_port) };
        let flags = format!("--base-port {base_port} {flags}");
        stdout(cluster.command("dev up").arg(cluster.dir()).args(flags.split_whitespace()));
        cluster
    }

    pub(crate) fn dir(&self) -> PathBuf {
        self.dir.path().join("cluster")
    }

    pub(crate) fn ports(&self) -> Range<u16> {
        self.base_port..self.base_port + PORTS_PER_CLUSTER
    }

    /// A rule of nftables that gives the mark 1 to its connections to `other`. It needs a group of its own.
    pub(crate) fn mark_calls_to(&self, other: &Self) -> String {
        format!(
            "meta skgid {} tcp dport {}-{} ct mark set 1",
            self.group.unwrap(),
            other.ports().start,
            other.ports().end - 1
        )
    }

    /// Lets `other` reach this cluster through a pair of that name. It takes one in each direction.
    pub(crate) fn invite(&self, other: &Self, pair: &str) {
        let line = format!("cert issue partner {pair} --cluster dev --ca ca --out invitation --control-plane");
        stdout(self.command(&line).arg(format!("https://127.0.0.1:{}", self.base_port)).current_dir(self.dir()));
        stdout(other.command(&format!("pair set {pair} --invitation")).arg(self.dir().join("invitation")));
    }

    /// `line` is split at spaces.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(if self.netns.is_some() { "ip" } else { VARVE });
        command.args(self.netns.iter().flat_map(|netns| ["netns", "exec", netns, VARVE]));
        command.args(line.split_whitespace()).env("VARVE_CONFIG", self.dir().join("client.toml"));
        self.group.map(|group| command.gid(group.into()));
        command
    }

    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&stdout(self.command(line).args(["-o", "json"]))).unwrap()
    }

    /// What a command that has to fail says.
    pub(crate) fn refusal(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert!(!output.status.success(), "{line}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Creates a volume and publishes it to [`HOST`], which keeps it open. Returns the publication.
    pub(crate) fn volume(&self, name: &str, size: &str) -> Value {
        self.json(&format!("volume create {name} --size {size}"));
        self.json(&format!("volume publish {name} --host-nqn {HOST}"))
    }

    pub(crate) fn bench(&self, volume: &str, flags: &str) -> Value {
        self.json(&format!("bench {volume} --host-nqn {HOST} --overwrite {flags}"))
    }

    /// What `volume show` says once the cleaner has caught up with `written_bytes` from clients.
    pub(crate) fn settled(&self, volume: &str, written_bytes: u64) -> Value {
        let mut shown = Value::Null;
        wait_until("the volume settles", || {
            shown = self.json(&format!("volume show {volume}"));
            shown["settled"] == true && number(&shown["client_written_bytes"]) >= written_bytes
        });
        shown
    }

    pub(crate) fn nodes(&self) -> Vec<String> {
        (1..).map(|number| format!("node-{number}")).take_while(|node| self.dir().join(node).exists()).collect()
    }

    pub(crate) fn pid(&self, daemon: &str) -> Pid {
        Pid::from_raw(fs::read_to_string(self.dir().join(daemon).join("pid")).unwrap().trim().parse().unwrap())
    }

    pub(crate) fn kill(&self, daemon: &str) {
        kill(self.pid(daemon), Signal::SIGKILL).unwrap();
    }

    /// kill -9 of every process.
    pub(crate) fn kill_all(&self) {
        self.nodes().iter().map(String::as_str).chain(["control-plane"]).for_each(|daemon| self.kill(daemon));
    }

    pub(crate) fn restart(&self) {
        stdout(self.command("dev up").arg(self.dir()));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        succeeds(self.command("dev down").arg(self.dir()));
        if thread::panicking() {
            for daemon in self.nodes().iter().map(String::as_str).chain(["control-plane"]) {
                show_tail(daemon, &self.dir().join(daemon).join("log"));
            }
        }
    }
}
