//! What processes have used.

use std::fs;

use nix::unistd::{Pid, SysconfVar, sysconf};

use crate::harness::{Cluster, number};

/// With the kernel's io_uring workers, which are threads of the process.
pub(crate) fn cpu_seconds(pid: Pid) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks =
        stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2).map(|field| field.parse::<f64>().unwrap());
    ticks.sum::<f64>() / sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as f64
}

impl Cluster {
    pub(crate) fn pids(&self) -> Vec<Pid> {
        self.nodes().iter().map(String::as_str).chain(["control-plane"]).map(|daemon| self.pid(daemon)).collect()
    }

    pub(crate) fn device_bytes(&self) -> u64 {
        self.json("device list").as_array().unwrap().iter().map(|device| number(&device["written_bytes"])).sum()
    }
}
