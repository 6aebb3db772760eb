//! StorageCluster.

use crate::{
    common::{PullPolicy, ResourceRequirements, SecretRef, Step, Time, Toleration, URL, number},
    placement::{AutoPlacement, MigrationSettings, RebalancingMetrics},
    schema::{immutable, parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageCluster")]
    #[kube(status = "StorageClusterStatus", derive = "PartialEq", shortname = "stc")]
    #[kube(doc = "Storage nodes that erasure-code volumes across their devices.")]
    #[kube(validation = kube::core::Rule::new("self.metadata.name.size() <= 55").message("the name has at most 55 characters"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Scheme", type_ = "string", json_path = ".status.erasureCodingScheme"))]
    #[kube(printcolumn(name = "Tolerates", type_ = "integer", json_path = ".status.maxFaultTolerance"))]
    #[kube(printcolumn(name = "UUID", type_ = "string", json_path = ".status.uuid", priority = "1"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&[
        "stripe", "fabricType", "nvmfBasePort", "rpcBasePort", "snodeApiPort", "enableFailureDomains",
        "enableNodeAffinity", "enableChecksumValidation", "enableAtomicity4K", "deviceClass",
        "storageNodes.enableJournalDevice", "storageNodes.enableFormat4K", "storageNodes.enableBlockFormat",
    ]))]
    pub struct StorageClusterSpec {
        /// A node that serves this many volumes is given no new one.
        #[schemars(range(min = 1, max = 4096))]
        pub max_subsystem_count: Option<u16>,
        /// The threads of a node's data path. It gets at most 64, and one for each 128M of its memory cap.
        #[schemars(range(min = 1))]
        pub vcpu_count: Option<u16>,
        /// Has no meaning: Varve uses no huge pages.
        pub min_huge_pages_size: Option<String>,
        /// The scheme of volumes whose class names none. Unset, it is 2+1.
        pub stripe: Option<Stripe>,
        /// Activates the cluster with max(k+m, 2m+1) nodes in place of k+2m, which may leave none to repair onto.
        pub allow_compact: Option<bool>,
        /// Activates a 1+1 cluster with two nodes. Only a pool with minCopies 1 then serves with one of them down.
        pub allow_pair: Option<bool>,
        /// CIDRs. Hosts reach a node at its address in one of these, in place of clientDataIfname.
        #[schemars(length(max = 64), inner(length(max = 43)))]
        pub client_networks: Option<Vec<String>>,
        /// CIDRs. Nodes reach each other at their addresses in these, in place of the data interfaces.
        #[schemars(length(max = 64), inner(length(max = 43)))]
        pub peer_networks: Option<Vec<String>>,
        /// Every new volume is encrypted, whatever its pool and its class say.
        pub encrypt_all_volumes: Option<bool>,
        /// tcp, the only one.
        pub fabric_type: Option<String>,
        /// The interface on which hosts reach the nodes. Unset, it is the one on which they reach each other.
        pub client_data_ifname: Option<String>,
        /// A node serves NVMe/TCP on this port plus its slot.
        #[serde(default = "number::<4420>")]
        #[schemars(range(min = 1024, max = 65535))]
        pub nvmf_base_port: u16,
        /// A node serves its peers on this port plus its slot.
        #[serde(default = "number::<8080>")]
        #[schemars(range(min = 1024, max = 65535))]
        pub rpc_base_port: u16,
        /// A node serves its metrics and health on this port plus its slot.
        #[serde(default = "number::<50001>")]
        #[schemars(range(min = 1024, max = 65535))]
        pub snode_api_port: u16,
        /// Every node has to name its failure domain. Otherwise each worker is one.
        pub enable_failure_domains: Option<bool>,
        /// Keeps more of a volume on the node that serves it, and there copies what is read often into free room.
        pub enable_node_affinity: Option<bool>,
        /// Checksums are validated whatever this says.
        #[serde(default)]
        pub enable_checksum_validation: bool,
        /// A 4 KiB write is atomic whatever this says.
        #[serde(default, rename = "enableAtomicity4K")]
        pub enable_atomicity_4k: bool,
        /// How nodes name their devices: NVMe drives by PCI address, or any block device by path.
        #[serde(default)]
        pub device_class: DeviceClass,
        /// Where the keys of encrypted volumes are kept.
        pub kms: Option<Kms>,
        /// Replaces the key that wraps those keys on a schedule. No data is rewritten.
        pub key_rotation: Option<KeyRotation>,
        /// The storage nodes use TLS with each other.
        #[serde(rename = "enablePeerTLS")]
        pub enable_peer_tls: Option<bool>,
        /// When the cluster warns that it is filling up.
        pub warning_threshold: Option<Threshold>,
        /// When it raises the alarm.
        pub critical_threshold: Option<Threshold>,
        /// The most workers whose nodes an update restarts at once. The scheme may allow fewer.
        #[serde(default = "number::<1>")]
        #[schemars(range(min = 1))]
        pub max_concurrent_worker_restarts: u16,
        /// The DaemonSet that the nodes run in.
        pub storage_nodes: Option<Workload>,
        /// The bucket for backups.
        pub backup: Option<BackupStore>,
        /// Asks for no rebalance after volumes have moved.
        pub disable_data_realignment: Option<bool>,
        /// Moves volumes away from nodes that have become slow.
        pub enable_volume_auto_placement: Option<bool>,
        pub volume_migration_settings: Option<MigrationSettings>,
        pub volume_auto_placement: Option<AutoPlacement>,
    }

    #[schemars(transform = requires(
        "[self.?dataChunks.orValue(2), self.?parityChunks.orValue(1)] in [[1,0], [1,1], [2,1], [4,1], [1,2], [2,2], [4,2]]",
        "dataChunks+parityChunks is one of 1+0, 1+1, 2+1, 4+1, 1+2, 2+2 and 4+2",
        None,
    ))]
    pub struct Stripe {
        /// k: the data strips of a row. Unset, it is 2.
        #[schemars(range(min = 1))]
        pub data_chunks: Option<u8>,
        /// m: how many failure domains may be lost. Unset, it is 1.
        pub parity_chunks: Option<u8>,
    }

    pub struct Kms {
        pub vault: Option<Vault>,
    }

    pub struct KeyRotation {
        #[serde(default)]
        pub enabled: bool,
        /// A cron expression in UTC. Weekly if unset.
        #[schemars(length(max = 128))]
        pub schedule: Option<String>,
    }

    pub struct Vault {
        #[schemars(pattern(URL))]
        pub endpoint: String,
        /// Logs in by the entries PROFILE.role and so on of the Secret varve-vault, and by no others.
        #[schemars(length(max = 63), pattern(crate::common::NAME))]
        pub profile: Option<String>,
    }

    pub struct Threshold {
        /// The percentage of the fullest device that is in use.
        #[schemars(range(min = 1, max = 100))]
        pub capacity: Option<u8>,
        /// The sizes of all volumes with their parity, as a percentage of all devices. It may be over 100.
        #[schemars(range(min = 1))]
        pub provisioned_capacity: Option<u16>,
    }

    pub struct BackupStore {
        #[schemars(pattern(URL))]
        pub endpoint: String,
        /// NAME, or NAME/PREFIX.
        pub bucket: String,
        pub region: Option<String>,
        /// Holds access_key_id and secret_access_key, and ca.crt if the endpoint needs one.
        pub credentials_secret_ref: SecretRef,
    }

    pub struct Workload {
        /// Unset, it is the control plane's.
        pub image: Option<String>,
        #[serde(default)]
        pub image_pull_policy: PullPolicy,
        /// The interface for the nodes if no data interface is named. Unset, they use the worker's address.
        pub mgmt_interface: Option<String>,
        /// The nodes reach each other on the first of these that has an address.
        pub data_interfaces: Option<Vec<String>>,
        /// The NUMA sockets that get nodes. With nodesPerSocket, it gives the slots of a worker.
        pub sockets_to_use: Option<Vec<String>>,
        #[serde(default = "number::<1>")]
        #[schemars(range(min = 1))]
        pub nodes_per_socket: u16,
        /// How many workers may be joining at once.
        #[serde(default = "number::<1>")]
        #[schemars(range(min = 1))]
        pub node_provisioning_budget: u16,
        /// Keeps the journals on each node's smallest device.
        pub enable_journal_device: Option<bool>,
        /// Has no meaning: Varve writes 4 KiB blocks to drives of any sector size.
        #[serde(rename = "enableFormat4K")]
        pub enable_format_4k: Option<bool>,
        /// Erases what the devices in a new node's deviceNames hold, unless that is Varve's data.
        pub enable_block_format: Option<bool>,
        /// Keeps each node on the cores of its NUMA socket.
        pub enable_cpu_topology: Option<bool>,
        /// Cores that nodes stay off, such as 0,1 or 0-3.
        #[serde(rename = "reservedSystemCPU")]
        #[schemars(pattern(crate::node::CORES))]
        pub reserved_system_cpu: Option<String>,
        /// Has no meaning: Varve needs no change to the kubelet.
        pub enable_kubelet_configuration: Option<bool>,
        /// Has no meaning: nodes run alike on every distribution.
        pub ubuntu_host: Option<bool>,
        /// Has no meaning: Varve needs no machine configuration.
        pub openshift: Option<OpenShift>,
        pub tolerations: Option<Vec<Toleration>>,
        pub container_resources: Option<ResourceRequirements>,
        /// Has no meaning: the pods have no init container.
        pub init_container_resources: Option<ResourceRequirements>,
    }

    pub struct OpenShift {
        #[serde(default = "worker")]
        #[schemars(length(max = 253), pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
        pub machine_config_pool: String,
    }

    pub struct StorageClusterStatus {
        pub phase: Option<Phase>,
        /// Set until the cluster is activated.
        pub step: Option<Step>,
        /// Its id in the control plane. Once it is set, the cluster is never created anew.
        pub uuid: Option<String>,
        /// Its name in the control plane.
        pub cluster_name: Option<String>,
        /// Unset: each volume has an NQN, and the cluster has none.
        pub nqn: Option<String>,
        /// As in 2x1.
        pub erasure_coding_scheme: Option<String>,
        /// Its health, as `varve status` gives it.
        pub status: Option<String>,
        /// Whether it has been activated.
        pub configured: Option<bool>,
        pub rebalancing: Option<bool>,
        /// How many more failure domains may be lost without losing data.
        pub max_fault_tolerance: Option<u32>,
        /// The lesser of that and the spec's limit.
        pub max_concurrent_worker_restarts: Option<u32>,
        /// Counts the moves of volumes.
        pub volume_move_generation: Option<i64>,
        /// The count of moves that the last realignment covered.
        pub realigned_generation: Option<i64>,
        pub last_data_realignment_at: Option<Time>,
        /// The oldest tasks that have not ended.
        #[schemars(length(max = 20))]
        pub tasks: Option<Vec<Task>>,
        /// The workers that are joining.
        #[schemars(length(max = 64))]
        pub provisioning_slots: Option<Vec<ProvisioningSlot>>,
        /// Each label that a node has had, with a number that it keeps.
        #[schemars(length(max = 256))]
        pub failure_domains: Option<Vec<FailureDomain>>,
        /// The operation that has the lock on it.
        pub active_ops_ref: Option<String>,
        pub rebalancing_metrics: Option<RebalancingMetrics>,
        /// Why it is in this phase, or what it waits for.
        pub message: Option<String>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }

    pub struct Task {
        pub id: String,
        /// repair, drain, rebalance, migrate or scrub.
        pub r#type: Option<String>,
        /// running, or suspended while it waits.
        pub status: Option<String>,
        /// Unset: a task goes on where it was, and is never started over.
        pub retry: Option<u32>,
    }

    pub struct ProvisioningSlot {
        pub worker: String,
        /// The StorageNode that holds it.
        pub node: String,
        pub taken_at: Option<Time>,
    }

    pub struct FailureDomain {
        #[schemars(length(min = 1, max = 63))]
        pub name: String,
        pub index: u32,
    }
}

words! {
    pub enum DeviceClass { NVMe, LogicalBlock }

    pub enum Phase {
        Pending, Creating, Provisioning, Activating, Online, Shrinking, Rebalancing, Degraded, Unavailable, Suspended,
    }
}

fn worker() -> String {
    "worker".into()
}

impl StorageClusterSpec {
    /// k and m.
    pub fn scheme(&self) -> (u8, u8) {
        let stripe = self.stripe.clone().unwrap_or_default();
        (stripe.data_chunks.unwrap_or(2), stripe.parity_chunks.unwrap_or(1))
    }

    /// With the defaults that the API server fills in only if the block is there.
    pub fn workload(&self) -> Workload {
        let usual = || Workload { nodes_per_socket: 1, node_provisioning_budget: 1, ..Workload::default() };
        self.storage_nodes.clone().unwrap_or_else(usual)
    }
}
