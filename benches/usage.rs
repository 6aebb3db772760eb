//! What processes have used.

use std::fs;

use nix::unistd::{Pid, SysconfVar, sysconf};

use crate::harness::{Cluster, number};

/// In user space and in the kernel. They count the kernel's io_uring workers, which are threads of the process.
pub(crate) fn split_cpu_seconds(pid: Pid) -> [f64; 2] {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields: Vec<_> = stat.rsplit_once(") ").unwrap().1.split(' ').collect();
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK).unwrap().unwrap() as f64;
    [11, 12].map(|nth| fields[nth].parse::<f64>().unwrap() / ticks_per_second)
}

pub(crate) fn cpu_seconds(pid: Pid) -> f64 {
    split_cpu_seconds(pid).iter().sum()
}

impl Cluster {
    pub(crate) fn pids(&self) -> Vec<Pid> {
        self.nodes().iter().map(String::as_str).chain(["control-plane"]).map(|daemon| self.pid(daemon)).collect()
    }

    pub(crate) fn device_bytes(&self) -> u64 {
        self.json("device list").as_array().unwrap().iter().map(|device| number(&device["written_bytes"])).sum()
    }
}
