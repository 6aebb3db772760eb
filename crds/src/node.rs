//! StorageNode.

use crate::{
    common::{PullPolicy, Step, Time},
    schema::{immutable, parts, set_once, words},
};

pub(crate) const CORES: &str = "^[0-9]+(-[0-9]+)?(,[0-9]+(-[0-9]+)?)*$";
pub(crate) const MEMORY: &str = "^[0-9]+([GgMm][Ii]?[Bb]?)?$";
const DEVICE: &str =
    r"^([0-9a-fA-F]{4}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-9a-fA-F]|/dev/[a-zA-Z0-9._:/-]+|[a-zA-Z0-9._-]+)$";

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageNode")]
    #[kube(status = "StorageNodeStatus", derive = "PartialEq", shortname = "sn")]
    #[kube(doc = "One storage node process on a worker, and the devices that it takes.")]
    #[kube(validation = kube::core::Rule::new("self.metadata.name.size() <= 128").message("the name has at most 128 characters"))]
    #[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef"))]
    #[kube(printcolumn(name = "Worker", type_ = "string", json_path = ".spec.workerNode"))]
    #[kube(printcolumn(name = "Slot", type_ = "integer", json_path = ".spec.slot", priority = "1"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Devices", type_ = "integer", json_path = ".status.resources.devices.online"))]
    #[kube(printcolumn(name = "Volumes", type_ = "integer", json_path = ".status.resources.volumes"))]
    #[kube(printcolumn(name = "Domain", type_ = "string", json_path = ".status.failureDomain", priority = "1"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["clusterRef", "nodeSet", "slot"]))]
    pub struct StorageNodeSpec {
        /// The StorageCluster, in the same namespace.
        #[schemars(length(min = 1, max = 63))]
        pub cluster_ref: String,
        /// A note of where the node was declared. Nothing is looked up by it.
        #[schemars(length(max = 253))]
        pub node_set: Option<String>,
        /// The Kubernetes node. Only the operator may change it.
        #[schemars(length(min = 1, max = 253))]
        pub worker_node: String,
        /// The NUMA socket. Only the operator may change it.
        pub socket_id: Option<String>,
        /// Its place among the nodes on that socket. Only the operator may change it.
        pub node_index: Option<u16>,
        /// Its place among the nodes on the worker, which is added to the cluster's ports. Unset, it is 0.
        #[schemars(range(max = 63))]
        pub slot: Option<u16>,
        pub config: Config,
    }

    #[schemars(transform = immutable(&["journalManager", "deviceNames", "pcieDenyList", "pcieModel", "driveSizeRange"]))]
    #[schemars(transform = set_once(&["failureDomain", "expand"]))]
    pub struct Config {
        /// Only the operator may change it.
        pub sizing: Option<Sizing>,
        /// Has no meaning: there is no SPDK.
        pub spdk_image: Option<String>,
        /// Has no meaning.
        #[serde(default)]
        pub spdk_image_pull_policy: PullPolicy,
        /// Has no meaning: there is no proxy.
        pub spdk_proxy_image: Option<String>,
        /// Has no meaning.
        #[serde(default)]
        pub spdk_proxy_image_pull_policy: PullPolicy,
        /// The node's memory cap, such as 4G. At least 128M; unset, it is 512M.
        #[schemars(pattern(MEMORY))]
        pub spdk_system_memory: Option<String>,
        /// Cores that the node stays off, in place of the cluster's list.
        #[serde(rename = "reservedSystemCPU")]
        #[schemars(length(max = 63), pattern(CORES))]
        pub reserved_system_cpu: Option<String>,
        pub journal_manager: Option<JournalManager>,
        /// PCI addresses, paths under /dev, or names such as nvme0n1. If any is given, no filter applies.
        #[schemars(length(max = 64), inner(length(max = 255), pattern(DEVICE)))]
        pub device_names: Option<Vec<String>>,
        /// Takes only blank drives at these PCI addresses. Only the operator may change it.
        pub pcie_allow_list: Option<Vec<String>>,
        /// Takes no drive at these.
        #[schemars(length(max = 64), inner(length(max = 255)))]
        pub pcie_deny_list: Option<Vec<String>>,
        /// Takes only drives whose model contains this.
        #[schemars(length(max = 255))]
        pub pcie_model: Option<String>,
        /// Takes only drives of these sizes, as in 1T-4T.
        #[schemars(length(max = 255))]
        pub drive_size_range: Option<String>,
        /// The label of the nodes that fail together, such as a rack.
        #[schemars(length(max = 63), pattern("^[a-zA-Z0-9]([-_.a-zA-Z0-9]*[a-zA-Z0-9])?$"))]
        pub failure_domain: Option<String>,
        /// Data is rebalanced onto a new node whatever this says.
        pub expand: Option<bool>,
    }

    pub struct Sizing {
        /// The threads of the node's data path, in place of the cluster's number.
        #[schemars(range(min = 1))]
        pub vcpu_count: Option<u16>,
        /// Has no meaning: Varve uses no huge pages.
        pub min_huge_pages_size: Option<String>,
    }

    /// Not supported: a journal set follows from its volume's scheme.
    pub struct JournalManager {
        /// The members of a journal set.
        #[schemars(range(min = 3))]
        pub count: Option<u8>,
        /// The part of each device that is kept for journals.
        #[schemars(range(min = 1, max = 100))]
        pub percent_per_device: Option<u8>,
    }

    pub struct StorageNodeStatus {
        pub phase: Option<Phase>,
        /// Set while it joins.
        pub step: Option<Step>,
        /// Its id in the control plane, once it has joined with a device.
        pub uuid: Option<String>,
        /// Unset: a node joins by dialling in, which is no task.
        #[serde(rename = "nodeAddTaskID")]
        pub node_add_task_id: Option<String>,
        /// online, suspended, offline (on purpose), unreachable or removed.
        pub status: Option<String>,
        /// Whether it is online with all its devices.
        pub health: Option<bool>,
        pub hostname: Option<String>,
        /// Unset, since it would change every second. Its pod has an age.
        pub uptime: Option<String>,
        pub resources: Option<Resources>,
        pub ports: Option<Ports>,
        /// The failure domain that the control plane has it in.
        pub failure_domain: Option<String>,
        /// The operation that has the lock on it.
        pub active_ops_ref: Option<String>,
        pub latency_metrics: Option<LatencyMetrics>,
        /// Why it is in this phase, or what it waits for.
        pub message: Option<String>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }

    pub struct Resources {
        /// The threads of its data path.
        pub cpu: Option<u32>,
        /// Its memory cap.
        pub memory: Option<String>,
        /// The volumes that have it as their head.
        pub volumes: Option<u64>,
        pub devices: Option<DeviceCount>,
        pub capacity: Option<Capacity>,
    }

    pub struct DeviceCount {
        pub online: u64,
        pub total: u64,
    }

    pub struct Capacity {
        pub total_bytes: Option<u64>,
        /// Updated when it has moved by a hundredth of the total.
        pub used_bytes: Option<u64>,
        pub sampled_at: Option<Time>,
    }

    pub struct Ports {
        /// The address at which its peers reach it.
        pub management: Option<String>,
        pub nvmeof: Option<u16>,
        /// The same: all volumes share one port.
        pub lvol: Option<u16>,
        /// For its peers.
        pub rpc: Option<u16>,
    }

    pub struct LatencyMetrics {
        #[serde(rename = "nodeUUID")]
        pub node_uuid: String,
        #[serde(rename = "baselineP50NS")]
        pub baseline_p50_ns: Option<u64>,
        #[serde(rename = "baselineP99NS")]
        pub baseline_p99_ns: Option<u64>,
        pub baseline_measured_at: Option<Time>,
    }
}

words! {
    pub enum Phase { Pending, Provisioning, Online, Removing, Removed, Offline, Degraded, Failed }
}
