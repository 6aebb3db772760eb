//! What the operator tells the pod on each worker, through the Secret that all pods of a cluster mount.
//!
//! A newer operator meets older pods during an update, so fields are only added, and have defaults.

use serde::{Deserialize, Serialize};

use crate::names::fingerprint;

/// In that Secret, and in those of the other pods.
pub const MONITOR_TOKEN_FILE: &str = "monitor-token";

/// The Secret also has `ca.crt`, and `NODE.crt` and `NODE.key` for each node.
pub fn file_name(worker: &str) -> String {
    format!("worker-{}.json", fingerprint(worker).simple())
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkerPlan {
    pub worker: String,
    pub cluster_id: String,
    pub control_plane: Vec<String>,
    /// The first with an address is used. Without any, the worker's address is.
    pub peer_interfaces: Vec<String>,
    pub client_interface: Option<String>,
    /// CIDRs. If there are any, they count in place of those interfaces.
    pub peer_networks: Vec<String>,
    pub client_networks: Vec<String>,
    pub nodes: Vec<NodePlan>,
    /// The names of the nodes that have never joined. Only they take blank devices that no name picks, or erase any.
    pub newcomers: Vec<String>,
    /// The uid of the pod that ran when the plan last changed, and so has to be replaced.
    pub outdated_pod: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodePlan {
    pub name: String,
    pub failure_domain: String,
    pub peer_port: u16,
    pub nvme_port: u16,
    pub monitor_port: Option<u16>,
    pub memory_cap_bytes: u64,
    pub reactors: u8,
    pub reserved_cores: Option<String>,
    /// The NUMA node whose cores it keeps to.
    pub socket: Option<String>,
    pub devices: DeviceChoice,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DeviceChoice {
    /// If there are any, the filters below do not apply.
    pub names: Vec<String>,
    /// Taken beside the rest, if they are there and are blank or its own.
    pub added: Vec<String>,
    /// If it is set, no filter picks further ones, and a blank one has to have one of these attachments.
    pub picked: Option<Vec<String>>,
    pub may_erase: bool,
    pub nvme_only: bool,
    pub allowed_addresses: Vec<String>,
    pub denied_addresses: Vec<String>,
    pub model: Option<String>,
    /// Both ends are included.
    pub size_bytes: Option<(u64, u64)>,
}

/// What a probe looks for. It answers with a list of [`Offer`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Search {
    /// Its names are an allow-list, and `may_erase` admits disks with a partition table.
    pub choice: DeviceChoice,
    pub denied_names: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Offer {
    /// A PCI address, or the most lasting path.
    pub name: String,
    pub is_partitioned: bool,
}

impl WorkerPlan {
    /// Whether a pod that was started on `other` does what this one says.
    pub fn runs_like(&self, other: &Self) -> bool {
        let lasting = |plan: &Self| Self { newcomers: Vec::new(), outdated_pod: None, ..plan.clone() };
        lasting(self) == lasting(other)
    }
}

/// How a pod tells the operator, in a container's last words, why one of its nodes does not run.
pub fn trouble_line(node: &str, why: &str) -> String {
    format!("node {node}: {why}\n")
}

pub fn trouble_in<'a>(last_words: &'a str, node: &str) -> Option<&'a str> {
    last_words.lines().rev().find_map(|line| line.strip_prefix("node ")?.strip_prefix(node)?.strip_prefix(": "))
}

/// Whether a device's name has the form 0000:5e:00.0.
pub fn is_pci_address(name: &str) -> bool {
    let shape = name.chars().map(|c| if c.is_ascii_hexdigit() { 'x' } else { c });
    shape.eq("xxxx:xx:xx.x".chars()) && !name.contains('x')
}
