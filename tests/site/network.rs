//! Network namespaces with no way out: a hub with two bridges, and a machine on both for each node.

use std::{
    fs::File,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use nix::sched::{CloneFlags, setns};

use crate::{can_run, harness::succeeds, skip, tool};

/// One of the two networks. The hub is at .1 on each, and a guest at .2 on that of the hosts.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    /// Carries NVMe/TCP.
    Hosts,
    /// Carries the peer protocol and the calls to the control plane.
    Storage,
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Hosts, Self::Storage];

    pub(crate) fn bridge(self) -> &'static str {
        match self {
            Self::Hosts => "hosts",
            Self::Storage => "storage",
        }
    }

    pub(crate) fn hub_address(self) -> String {
        format!("10.77.{}.1", self as u8)
    }

    pub(crate) fn address(self, machine: u8) -> String {
        format!("10.77.{}.{}", self as u8, 100 + machine)
    }
}

/// For as long as it lives, the thread that made it is in the hub, with the threads and processes that it starts.
pub(crate) struct Network {
    hub: String,
    machines: Vec<u8>,
    outside: File,
}

fn ip(namespace: &str, line: &str) {
    tool("ip", &["-n", namespace].into_iter().chain(line.split(' ')).collect::<Vec<_>>());
}

impl Network {
    /// `None` if `lab` has to be skipped.
    pub(crate) fn enter(lab: &str) -> Option<Self> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        if !can_run(lab, &["ip"], "/proc/self/ns/net") {
            return None;
        }
        let hub = format!("varve-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        if !succeeds(Command::new("ip").args(["netns", "add", &hub])) {
            skip(lab, "network namespaces cannot be made");
            return None;
        }
        let network = Self { hub, machines: Vec::new(), outside: File::open("/proc/thread-self/ns/net").unwrap() };
        ip(&network.hub, "link set lo up");
        for side in Side::BOTH {
            // A bridge without an address of its own takes that of a port, and loses it when the port is unplugged.
            ip(&network.hub, &format!("link add {} address 02:00:00:00:00:01 up type bridge", side.bridge()));
            ip(&network.hub, &format!("addr add {}/24 dev {}", side.hub_address(), side.bridge()));
        }
        setns(File::open(format!("/run/netns/{}", network.hub)).unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        Some(network)
    }

    pub(crate) fn hub(&self) -> &str {
        &self.hub
    }

    pub(crate) fn namespace(&self, machine: u8) -> String {
        format!("{}-{machine}", self.hub)
    }

    pub(crate) fn add(&mut self, machine: u8) {
        let namespace = self.namespace(machine);
        tool("ip", &["netns", "add", &namespace]);
        self.machines.push(machine);
        ip(&namespace, "link set lo up");
        for side in Side::BOTH {
            let bridge = side.bridge();
            ip(&self.hub, &format!("link add {bridge}{machine} up type veth peer name {bridge} netns {namespace}"));
            ip(&namespace, &format!("addr add {}/24 dev {bridge}", side.address(machine)));
            ip(&namespace, &format!("link set {bridge} up"));
        }
        self.plug_in(machine);
    }

    /// Its link stays up, and its packets vanish.
    pub(crate) fn cut(&self, machine: u8, sides: &[Side]) {
        sides.iter().for_each(|side| ip(&self.hub, &format!("link set {}{machine} nomaster", side.bridge())));
    }

    pub(crate) fn plug_in(&self, machine: u8) {
        for bridge in Side::BOTH.map(Side::bridge) {
            ip(&self.hub, &format!("link set {bridge}{machine} master {bridge}"));
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = setns(&self.outside, CloneFlags::CLONE_NEWNET);
        for namespace in self.machines.iter().map(|machine| self.namespace(*machine)).chain([self.hub.clone()]) {
            succeeds(Command::new("ip").args(["netns", "delete", &namespace]));
        }
    }
}
