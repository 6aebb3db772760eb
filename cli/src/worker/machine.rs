//! The worker's addresses and cores.

use std::{fs, net::IpAddr};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use nix::{
    ifaddrs::getifaddrs,
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use varve_crds::worker_plan::NodePlan;

/// An address in the first network that has one or, without networks, of the first such interface. It is `usual` itself
/// if that will do, and else of its family if it can.
pub(super) fn address(networks: &[String], interfaces: &[String], usual: IpAddr) -> Result<IpAddr> {
    if networks.is_empty() && interfaces.is_empty() {
        return Ok(usual);
    }
    let ranked = getifaddrs()?.filter_map(|entry| {
        let address = entry.address?;
        let v6 =
            || address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::V6);
        let ip = address.as_sockaddr_in().map(|it| IpAddr::V4(it.ip())).or_else(v6)?;
        let rank = match networks {
            [] => interfaces.iter().position(|name| *name == entry.interface_name)?,
            _ => networks.iter().position(|cidr| cidr.parse::<IpNet>().is_ok_and(|network| network.contains(&ip)))?,
        };
        Some(((rank, ip != usual, ip.is_ipv4() != usual.is_ipv4()), ip))
    });
    let best = ranked.min_by_key(|(rank, _)| *rank).map(|(_, ip)| ip);
    best.with_context(|| match networks {
        [] => format!("this worker has no address on the interface {}", interfaces.join(" or ")),
        _ => format!("this worker has no address in {}", networks.join(" or ")),
    })
}

/// For a list such as `0,2-3`.
fn lists(list: &str, core: usize) -> bool {
    let mut ranges = list.trim().split(',').map(|part| part.split_once('-').unwrap_or((part, part)));
    ranges.any(|(first, last)| {
        first.parse().is_ok_and(|first| core >= first) && last.parse().is_ok_and(|last| core <= last)
    })
}

/// Those of the pod's cores that the node may use.
pub(super) fn cores(node: &NodePlan) -> Result<CpuSet> {
    let of_socket = |socket: &String| {
        let list = socket
            .parse::<u32>()
            .ok()
            .and_then(|it| fs::read_to_string(format!("/sys/devices/system/node/node{it}/cpulist")).ok());
        list.with_context(|| format!("this worker has no NUMA socket {socket}"))
    };
    let socket = node.socket.as_ref().map(of_socket).transpose()?;
    let (own, mut cores) = (sched_getaffinity(Pid::from_raw(0))?, CpuSet::new());
    for core in (0..CpuSet::count()).filter(|core| own.is_set(*core) == Ok(true)) {
        if socket.as_ref().is_none_or(|it| lists(it, core))
            && !node.reserved_cores.as_ref().is_some_and(|it| lists(it, core))
        {
            cores.set(core)?;
        }
    }
    ensure!(cores != CpuSet::new(), "reservedSystemCPU leaves node {} no core", node.name);
    Ok(cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_keeps_off_the_reserved_cores_and_to_its_interface() {
        assert_eq!((0..6).filter(|core| lists("0,2-4\n", *core)).collect::<Vec<_>>(), [0, 2, 3, 4]);
        let reserving = |list: &str| cores(&NodePlan { reserved_cores: Some(list.into()), ..NodePlan::default() });
        assert!(
            reserving("0-9999").is_err() && reserving("9999").unwrap() == sched_getaffinity(Pid::from_raw(0)).unwrap()
        );
        let usual = IpAddr::from([10, 0, 0, 1]);
        let (absent, loopback) = (["absent0".into()], IpAddr::from([127, 0, 0, 1]));
        assert_eq!(address(&[], &["absent0".into(), "lo".into()], usual).unwrap(), loopback);
        assert!(address(&[], &absent, usual).is_err() && address(&[], &[], usual).unwrap() == usual);
        assert_eq!(address(&["203.0.113.0/32".into(), "127.0.0.9/8".into()], &absent, usual).unwrap(), loopback);
        assert!(address(&["203.0.113.0/32".into()], &["lo".into()], usual).is_err());
    }
}
