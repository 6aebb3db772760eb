//! What a dev cluster was made with. It is recorded, so that a bare `dev up` brings back the same one.

use std::{
    fmt::Display,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::Path,
};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use varve_format::MIN_DEVICE_BYTES;
use varve_node::MIN_MEMORY_CAP_BYTES;
use varve_types::{BLOCK_BYTES, NodeEntry, Scheme, StripSize};

use crate::{commands::parse, config, size};

const FILE_NAME: &str = "dev.toml";
const VERSION: u32 = 1;
const MAX_NODES: u16 = 48;
const MAX_CONTROL_PLANES: u8 = 7;

#[derive(clap::Args, Default)]
pub(crate) struct Flags {
    /// How many storage nodes; a larger number grows an existing cluster [default: 4]
    #[arg(long, value_name = "N")]
    nodes: Option<u16>,
    /// Deal the nodes out to this many racks, rack-1 and so on [default: each node fails by itself]
    #[arg(long, value_name = "N")]
    failure_domains: Option<u16>,
    /// How many control planes; more than one share an etcd, which has to be installed [default: 1]
    #[arg(long, value_name = "N")]
    control_planes: Option<u8>,
    /// The scheme: data+parity strips to a row [default: 2+1]
    #[arg(long, visible_alias = "scheme", value_name = "K+M")]
    stripe: Option<Scheme>,
    /// The bytes that one device holds of a row [default: 16Ki]
    #[arg(long, value_name = "SIZE", value_parser = parse::strip_size)]
    strip_size: Option<StripSize>,
    /// The size of each node's sparse file [default: 2Gi]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    device_size: Option<u64>,
    /// The control plane's port; each node takes two of those after it [default: 14400]
    #[arg(long, value_name = "PORT")]
    base_port: Option<u16>,
    /// Where the NVMe/TCP ports listen [default: 127.0.0.1]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Each node's memory cap [default: 512Mi]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    memory_cap: Option<u64>,
    /// The threads of each node's data path [default: 1]
    #[arg(long, value_name = "N")]
    reactors: Option<u8>,
    /// How long a device may be away before its data is rebuilt elsewhere; may be changed later [default: 60s]
    #[arg(long, value_name = "TIME", value_parser = parse::seconds)]
    pub(super) repair_grace: Option<u32>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Settings {
    version: u32,
    pub(super) nodes: u16,
    failure_domains: Option<u16>,
    pub(super) control_planes: u8,
    pub(super) stripe: Scheme,
    pub(super) strip_bytes: StripSize,
    pub(super) device_bytes: u64,
    base_port: u16,
    address: IpAddr,
    pub(super) memory_cap_bytes: u64,
    pub(super) reactors: u8,
    /// Whether the cluster has been created. From then on its store and authority are never made afresh.
    pub(super) created: bool,
}

impl Settings {
    pub(super) fn new(flags: &Flags) -> Result<Self> {
        let settings = Self {
            version: VERSION,
            nodes: flags.nodes.unwrap_or(4),
            failure_domains: flags.failure_domains,
            control_planes: flags.control_planes.unwrap_or(1),
            stripe: flags.stripe.map_or_else(|| Scheme::new(2, 1), Ok)?,
            strip_bytes: flags.strip_size.unwrap_or_default(),
            device_bytes: flags.device_size.map_or(2 << 30, whole_blocks),
            base_port: flags.base_port.unwrap_or(14400),
            address: flags.address.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            memory_cap_bytes: flags.memory_cap.unwrap_or(512 << 20),
            reactors: flags.reactors.unwrap_or(1),
            created: false,
        };
        settings.check()?;
        Ok(settings)
    }

    pub(super) fn load(dir: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = dir.join(FILE_NAME);
        if !path.exists() {
            return Ok(None);
        }
        let Versioned { version } = config::read_toml(&path)?;
        ensure!(version == VERSION, "{} has version {version}, and this Varve reads {VERSION}", path.display());
        let settings: Self = config::read_toml(&path)?;
        settings.check()?;
        Ok(Some(settings))
    }

    pub(super) fn save(&self, dir: &Path) -> Result<()> {
        config::write_toml(&dir.join(FILE_NAME), self)
    }

    fn check(&self) -> Result<()> {
        let Self { nodes, stripe, device_bytes, base_port, address, .. } = *self;
        ensure!((1..=MAX_NODES).contains(&nodes), "a dev cluster has 1 to {MAX_NODES} nodes, not {nodes}");
        let planes = self.control_planes;
        ensure!(
            (1..=MAX_CONTROL_PLANES).contains(&planes),
            "a dev cluster has 1 to {MAX_CONTROL_PLANES} control planes, not {planes}"
        );
        let needed = if stripe.parity() == 0 { 1 } else { stripe.width().into() };
        ensure!(nodes >= needed, "scheme {stripe} needs {needed} nodes, not {nodes}: change --nodes or --stripe");
        if let Some(racks) = self.failure_domains {
            ensure!(
                racks >= needed,
                "scheme {stripe} needs {needed} failure domain(s), not {racks}: change --failure-domains or --stripe"
            );
        }
        let device_size = size::human(device_bytes);
        ensure!(device_bytes >= MIN_DEVICE_BYTES, "a device needs at least 64 MiB, not {device_size}");
        ensure!(i64::try_from(device_bytes).is_ok(), "no file can have {device_size}");
        let (reactors, most) = (self.reactors, NodeEntry::MAX_REACTORS);
        ensure!((1..=most).contains(&reactors), "a node has 1 to {most} reactors, not {reactors}");
        let least_bytes = MIN_MEMORY_CAP_BYTES * u64::from(reactors);
        let (cap, least) = (size::human(self.memory_cap_bytes), size::human(least_bytes));
        ensure!(self.memory_cap_bytes >= least_bytes, "a node needs a memory cap of {least} or more, not {cap}");
        let last = u16::MAX - 2 * nodes;
        ensure!((1..=last).contains(&base_port), "with {nodes} nodes the base port is 1 to {last}, not {base_port}");
        ensure!(!address.is_unspecified(), "hosts are told to connect to --address, so it cannot be {address}");
        Ok(())
    }

    /// Takes on a larger `--nodes`. Any other flag has to agree with the record.
    pub(super) fn grow(&mut self, flags: &Flags) -> Result<()> {
        self.nodes = self.nodes.max(flags.nodes.unwrap_or(0));
        self.check_agrees_with(flags)?;
        self.check()
    }

    fn check_agrees_with(&self, flags: &Flags) -> Result<()> {
        fn same<T: PartialEq + Display>(flag: &str, recorded: T, asked: Option<T>) -> Result<()> {
            match asked {
                Some(asked) if asked != recorded => bail!(
                    "this cluster was made with --{flag} {recorded}, not {asked}: drop the flag, or use a new folder"
                ),
                _ => Ok(()),
            }
        }
        same("nodes", self.nodes, flags.nodes)?;
        same("failure-domains", self.failure_domains.unwrap_or(0), flags.failure_domains)?;
        same("control-planes", self.control_planes, flags.control_planes)?;
        same("stripe", self.stripe, flags.stripe)?;
        same("strip-size", self.strip_bytes.bytes(), flags.strip_size.map(StripSize::bytes))?;
        same("device-size", self.device_bytes, flags.device_size.map(whole_blocks))?;
        same("base-port", self.base_port, flags.base_port)?;
        same("address", self.address, flags.address)?;
        same("reactors", self.reactors, flags.reactors)?;
        same("memory-cap", self.memory_cap_bytes, flags.memory_cap)
    }

    /// Control planes count from 1. They and etcd differ in their loopback address and share the base port, which
    /// leaves the ports after it to the nodes.
    pub(super) fn control_plane_address(&self, number: u8) -> SocketAddr {
        (Ipv4Addr::new(127, 0, 0, number), self.base_port).into()
    }

    pub(super) fn control_plane_urls(&self) -> Vec<String> {
        (1..=self.control_planes).map(|number| format!("https://{}", self.control_plane_address(number))).collect()
    }

    /// For its clients and for its peers, if there is an etcd.
    pub(super) fn etcd_addresses(&self) -> Option<[SocketAddr; 2]> {
        (self.control_planes > 1).then(|| [1, 2].map(|host| (Ipv4Addr::new(127, 0, 1, host), self.base_port).into()))
    }

    pub(super) fn control_plane_monitor(&self, number: u8) -> SocketAddr {
        (Ipv4Addr::new(127, 0, 2, number), self.base_port).into()
    }

    pub(super) fn node_monitor(&self, node: u16) -> SocketAddr {
        let [high, low] = node.to_be_bytes();
        (Ipv4Addr::new(127, 1, high, low), self.base_port).into()
    }

    /// Nodes count from 1.
    pub(super) fn peer_address(&self, node: u16) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.base_port + 2 * node - 1).into()
    }

    pub(super) fn failure_domain(&self, node: u16) -> Option<String> {
        self.failure_domains.map(|racks| format!("rack-{}", (node - 1) % racks + 1))
    }

    pub(super) fn nvme_address(&self, node: u16) -> SocketAddr {
        (self.address, self.base_port + 2 * node).into()
    }
}

fn whole_blocks(bytes: u64) -> u64 {
    bytes - bytes % u64::from(BLOCK_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recorded_settings_come_back_and_contradictions_are_refused() {
        let dir = tempfile::tempdir().unwrap();
        let flags = Flags { nodes: Some(6), address: Some("::1".parse().unwrap()), ..Flags::default() };
        let settings = Settings::new(&flags).unwrap();
        settings.save(dir.path()).unwrap();
        assert_eq!(Settings::load(dir.path()).unwrap().as_ref(), Some(&settings));
        settings.check_agrees_with(&flags).unwrap();
        settings.check_agrees_with(&Flags::default()).unwrap();
        let error = settings.check_agrees_with(&Flags { nodes: Some(4), ..Flags::default() }).unwrap_err();
        assert!(error.to_string().contains("--nodes 6, not 4"), "{error}");
    }

    #[test]
    fn new_nodes_go_on_round_the_racks() {
        let mut settings = Settings::new(&Flags { failure_domains: Some(3), ..Flags::default() }).unwrap();
        settings.grow(&Flags { nodes: Some(5), ..Flags::default() }).unwrap();
        let racks: Vec<_> = (1..=settings.nodes).filter_map(|node| settings.failure_domain(node)).collect();
        assert_eq!(racks, ["rack-1", "rack-2", "rack-3", "rack-1", "rack-2"]);
        assert!(settings.grow(&Flags { nodes: Some(MAX_NODES + 1), ..Flags::default() }).is_err());
    }

    #[test]
    fn impossible_clusters_are_refused() {
        for (flags, expected) in [
            (Flags { nodes: Some(0), ..Flags::default() }, "1 to 48 nodes"),
            (Flags { nodes: Some(2), ..Flags::default() }, "needs 3 nodes"),
            (Flags { failure_domains: Some(0), ..Flags::default() }, "needs 3 failure domain(s)"),
            (Flags { control_planes: Some(0), ..Flags::default() }, "1 to 7 control planes"),
            (Flags { device_size: Some(1 << 20), ..Flags::default() }, "at least 64 MiB"),
            (Flags { base_port: Some(65530), ..Flags::default() }, "1 to 65527"),
            (Flags { address: Some(Ipv4Addr::UNSPECIFIED.into()), ..Flags::default() }, "cannot be 0.0.0.0"),
        ] {
            let error = Settings::new(&flags).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
