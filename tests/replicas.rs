//! Three control planes on etcd, whose leader is lost while clients make calls and a host checks every block.

use std::{
    fs,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use nix::sys::signal::{Signal, kill};

use crate::{
    can_run,
    harness::{Cluster, MIB, wait_until},
    ledger::Ledger,
    site::Network,
};

/// In the order of `client.toml`.
const REPLICAS: [&str; 3] = ["control-plane", "control-plane-2", "control-plane-3"];
/// Between a client's commands, which leaves the processor to the cluster.
const PACE: Duration = Duration::from_millis(50);

/// A dev cluster in a network namespace, which the calling thread enters too.
struct Replicated {
    cluster: Cluster,
    _network: Network,
}

impl Replicated {
    fn start(lab: &str) -> Option<Self> {
        let network = can_run(lab, &["etcd"], "/proc/self").then(|| Network::enter(lab))??;
        let cluster = Cluster::start(&std::env::temp_dir(), None, "--control-planes 3 --device-size 256Mi");
        Some(Self { cluster, _network: network })
    }

    fn roles(&self) -> Vec<String> {
        let replicas = self.cluster.json("replica list");
        replicas.as_array().unwrap().iter().map(|replica| replica["role"].as_str().unwrap().into()).collect()
    }

    /// Waits until one replica leads, both others follow, and every node is back. Returns the leader.
    fn await_whole(&self) -> &'static str {
        let mut leader = None;
        wait_until("the replicas and nodes are all there", || {
            let roles = self.roles();
            leader = roles.iter().position(|role| role == "leader");
            leader.is_some()
                && roles.iter().filter(|role| *role == "follower").count() == 2
                && self.cluster.json("status")["health"] == "ok"
        });
        REPLICAS[leader.unwrap()]
    }

    fn signal(&self, daemon: &str, signal: Signal) {
        kill(self.cluster.pid(daemon), signal).unwrap();
    }

    fn log(&self, daemon: &str) -> String {
        fs::read_to_string(self.cluster.dir().join(daemon).join("log")).unwrap()
    }

    /// Runs `events` while a client creates one volume after another. No command may fail, and no volume may be lost.
    /// `events` is given a function that waits for a few more.
    fn while_creating_volumes(&self, events: impl FnOnce(&dyn Fn())) {
        struct StopOnDrop<'a>(&'a AtomicBool);
        impl Drop for StopOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let (cluster, count, stopping) = (&self.cluster, AtomicUsize::new(0), AtomicBool::new(false));
        let created = thread::scope(|scope| {
            let client = scope.spawn(|| {
                let mut created = Vec::new();
                while !stopping.load(Relaxed) {
                    let volume = cluster.json(&format!("volume create v{} --size 1G", created.len()));
                    created.push((volume["name"].clone(), volume["id"].clone()));
                    count.store(created.len(), Relaxed);
                    thread::sleep(PACE);
                }
                created
            });
            let stop = StopOnDrop(&stopping);
            events(&|| {
                let before = count.load(Relaxed);
                wait_until("more volumes are created", || {
                    assert!(!client.is_finished(), "a command has failed");
                    count.load(Relaxed) >= before + 3
                });
            });
            drop(stop);
            client.join().unwrap()
        });
        let listed = cluster.json("volume list");
        let listed = listed.as_array().unwrap();
        for (name, id) in &created {
            assert!(id.is_string() && listed.iter().any(|it| it["name"] == *name && it["id"] == *id), "{name} is lost");
        }
    }
}

impl Drop for Replicated {
    fn drop(&mut self) {
        // The harness shows the others.
        for daemon in REPLICAS[1..].iter().chain(&["etcd"]).filter(|_| thread::panicking()) {
            let log = self.log(daemon);
            log.lines().skip(log.lines().count().saturating_sub(20)).for_each(|line| eprintln!("{daemon}: {line}"));
        }
    }
}

#[test]
fn calls_and_io_go_on_while_the_leader_is_killed_frozen_and_restarted() {
    let Some(site) = Replicated::start("the leader test") else { return };
    let cluster = &site.cluster;
    Ledger::fill(cluster.volume("data", "1G"), 8 * MIB).under_load(|load| {
        site.while_creating_volumes(|await_more| {
            for signal in [Signal::SIGKILL, Signal::SIGSTOP, Signal::SIGTERM] {
                let leader = site.await_whole();
                let log_before = site.log(leader).len();
                await_more();
                site.signal(leader, signal);
                await_more();
                // Only a node that has found the new leader can open a volume.
                cluster.volume(&format!("after-{}", signal as i32), "1G");
                load.advances();
                if signal == Signal::SIGSTOP {
                    site.signal(leader, Signal::SIGCONT);
                    wait_until("it steps down", || site.log(leader)[log_before..].contains("no longer leads"));
                }
                cluster.restart();
            }
        });

        // Without etcd nobody leads, and running I/O does not care.
        site.await_whole();
        cluster.kill("etcd");
        wait_until("nobody leads", || site.roles() == ["follower"; 3]);
        load.advances();
        cluster.restart();
        site.await_whole();
    });
}

#[test]
fn a_volume_fails_over_though_the_leader_is_lost_together_with_its_head() {
    let Some(site) = Replicated::start("the leader-and-head test") else { return };
    let cluster = &site.cluster;
    let head = || cluster.json("volume show data")["head"].as_str().unwrap().to_owned();
    Ledger::fill(cluster.volume("data", "1G"), 16 * MIB).under_load(|load| {
        for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
            let (leader, old_head) = (site.await_whole(), head());
            site.signal(leader, signal);
            site.signal(&old_head, signal);
            load.advances();
            assert_ne!(head(), old_head);
            if signal == Signal::SIGSTOP {
                // Both wake up believing that they are in charge.
                site.signal(leader, Signal::SIGCONT);
                site.signal(&old_head, Signal::SIGCONT);
            }
            cluster.restart();
            load.advances();
        }
        site.await_whole();
    });
}
