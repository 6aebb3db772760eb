//! ClusterDeploymentConfig.

use crate::{
    cluster::{BackupStore, Kms, OpenShift, Stripe},
    common::{BLOCK_PATH, LABEL_VALUE, NAME, PCI_ADDRESS, PullPolicy, ResourceRequirements, Step, Time, Toleration},
    node::{CORES, JournalManager, MEMORY},
    schema::{parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "ClusterDeploymentConfig")]
    #[kube(status = "ClusterDeploymentConfigStatus", derive = "PartialEq", shortname = "cdc")]
    #[kube(doc = "A cluster, or more nodes for one, as a document to review. Nothing reads it once it is expanded.")]
    #[kube(printcolumn(name = "Approved", type_ = "boolean", json_path = ".spec.approved"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".status.clusterRef"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = requires("has(self.clusterRef) || has(self.cluster)", "set either cluster or clusterRef", None))]
    pub struct ClusterDeploymentConfigSpec {
        /// Until this is true, the document is only checked.
        #[serde(default)]
        pub approved: bool,
        /// A note for the reviewer: Varve runs alike on all.
        pub environment: Option<Environment>,
        /// A note likewise.
        #[serde(rename = "hostOS")]
        pub host_os: Option<HostOs>,
        /// A note likewise.
        pub edge_cluster: Option<bool>,
        /// The StorageCluster that gets the nodes.
        #[schemars(length(max = 63), pattern(NAME))]
        pub cluster_ref: Option<String>,
        /// The StorageCluster to make, unless there is a clusterRef.
        pub cluster: Option<Template>,
        pub images: Option<Images>,
        #[schemars(length(min = 1, max = 64))]
        pub node_sets: Vec<NodeSet>,
    }

    pub struct HostOs {
        #[schemars(length(max = 63), pattern("^[a-z0-9][a-z0-9._-]*$"))]
        pub distro: Option<String>,
        pub family: Option<Family>,
    }

    /// Its fields are those of a StorageCluster, and of its storageNodes.
    pub struct Template {
        #[schemars(length(min = 1, max = 55), pattern(NAME))]
        pub name: String,
        #[schemars(range(min = 1, max = 4096))]
        pub max_subsystem_count: Option<u16>,
        #[schemars(range(min = 1))]
        pub vcpu_count: Option<u16>,
        pub min_huge_pages_size: Option<String>,
        /// Erases what the listed devices hold, unless that is Varve's data.
        pub enable_drive_format: Option<bool>,
        pub enable_journal_device: Option<bool>,
        #[schemars(length(max = 16), inner(length(max = 16)))]
        pub sockets_to_use: Option<Vec<String>>,
        #[schemars(range(min = 1, max = 8))]
        pub nodes_per_socket: Option<u16>,
        pub init_container_resources: Option<ResourceRequirements>,
        #[schemars(length(max = 32))]
        pub tolerations: Option<Vec<Toleration>>,
        pub container_resources: Option<ResourceRequirements>,
        #[schemars(range(min = 1))]
        pub node_provisioning_budget: Option<u16>,
        pub enable_checksum_validation: Option<bool>,
        #[serde(rename = "enableAtomicity4K")]
        pub enable_atomicity_4k: Option<bool>,
        pub stripe: Option<Stripe>,
        pub allow_compact: Option<bool>,
        pub fabric_type: Option<String>,
        pub openshift: Option<OpenShift>,
        pub ports: Option<Ports>,
        pub enable_failure_domains: Option<bool>,
        pub enable_node_affinity: Option<bool>,
        pub backup: Option<BackupStore>,
        pub kms: Option<Kms>,
    }

    pub struct Ports {
        /// The cluster's nvmfBasePort.
        #[schemars(range(min = 1024, max = 65535))]
        pub nvmf: Option<u16>,
        /// Its rpcBasePort.
        #[schemars(range(min = 1024, max = 65535))]
        pub rpc: Option<u16>,
        /// Its snodeApiPort.
        #[schemars(range(min = 1024, max = 65535))]
        pub node_agent: Option<u16>,
    }

    pub struct Images {
        /// That of a new cluster's nodes.
        pub node_agent: Option<Image>,
        /// Has no meaning: there is no SPDK.
        pub spdk: Option<Image>,
        /// Has no meaning.
        pub spdk_proxy: Option<Image>,
    }

    pub struct Image {
        pub image: Option<String>,
        pub image_pull_policy: Option<PullPolicy>,
    }

    pub struct NodeSet {
        /// It becomes the nodeSet of its nodes.
        #[schemars(length(max = 253))]
        pub name: String,
        #[schemars(length(min = 1, max = 64))]
        pub groups: Vec<Group>,
    }

    /// Workers that are alike.
    pub struct Group {
        #[schemars(length(max = 253))]
        pub name: String,
        #[schemars(length(min = 1, max = 200), inner(length(max = 253)))]
        pub workers: Vec<String>,
        /// A cluster has one such setting, so the groups that name one have to agree.
        #[schemars(length(max = 63))]
        pub mgmt_interface: Option<String>,
        /// Likewise.
        #[schemars(length(max = 32), inner(length(max = 63)))]
        pub data_interfaces: Option<Vec<String>>,
        pub devices: Option<Devices>,
        #[schemars(length(max = 63), pattern(LABEL_VALUE))]
        pub failure_domain: Option<String>,
        /// The memory cap of each node.
        #[schemars(length(max = 32), pattern(MEMORY))]
        pub spdk_system_memory: Option<String>,
        #[serde(rename = "reservedSystemCPU")]
        #[schemars(length(max = 63), pattern(CORES))]
        pub reserved_system_cpu: Option<String>,
        pub journal_manager: Option<JournalManager>,
    }

    /// All groups of a cluster use the same one of these. The nodes of a worker are dealt them in turn.
    #[schemars(transform = requires("has(self.nvme) != has(self.block)", "set either nvme or block", None))]
    pub struct Devices {
        #[schemars(length(max = 128), inner(length(max = 32), pattern(PCI_ADDRESS)))]
        pub nvme: Option<Vec<String>>,
        #[schemars(length(max = 128), inner(length(max = 255), pattern(BLOCK_PATH)))]
        pub block: Option<Vec<String>>,
    }

    pub struct ClusterDeploymentConfigStatus {
        pub phase: Option<Phase>,
        /// Set while it is being expanded.
        pub step: Option<Step>,
        /// The StorageCluster that it has made or grown.
        pub cluster_ref: Option<String>,
        /// The StorageNodes that it has made.
        pub node_refs: Option<Vec<String>>,
        /// For a draft, what approving it would do, or what is wrong with it.
        pub message: Option<String>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
        pub expansion_started_at: Option<Time>,
    }
}

words! {
    pub enum Phase { Draft, Expanding, Expanded, Failed }

    pub enum Environment { Vanilla, OpenShift, Rancher, K3s, Talos }

    pub enum Family {
        Debian,
        RedHat,
        #[serde(rename = "SUSE")]
        Suse,
        Alpine,
        Arch,
    }
}
