//! StoragePool.

use crate::{
    filesystem::Filesystem,
    schema::{immutable, parts, requires, set_once, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StoragePool")]
    #[kube(status = "StoragePoolStatus", derive = "PartialEq", shortname = "sp")]
    #[kube(doc = "A part of a cluster that StorageClasses draw their volumes from.")]
    #[kube(validation = kube::core::Rule::new("self.metadata.name.size() <= 63").message("the name has at most 63 characters"))]
    #[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Classes", type_ = "string", json_path = ".status.storageClassNames"))]
    #[kube(printcolumn(name = "UUID", type_ = "string", json_path = ".status.uuid", priority = "1"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["clusterRef", "redundancy"]), transform = set_once(&["volumeDefaults"]))]
    #[schemars(transform = requires(
        "self.?allowedNodes.orValue([]).size() == 0 || self.?volumeDefaults.?enableDHCHAP.orValue(false)",
        "requires volumeDefaults.enableDHCHAP",
        Some("allowedNodes"),
    ))]
    pub struct StoragePoolSpec {
        /// The StorageCluster, in the same namespace.
        #[schemars(length(min = 1, max = 63))]
        pub cluster_ref: String,
        /// The only workers that may attach its volumes.
        pub allowed_nodes: Option<Vec<String>>,
        /// For all its volumes together.
        pub limits: Option<Limits>,
        /// What its volumes get where their class says nothing.
        pub volume_defaults: Option<VolumeDefaults>,
        /// In place of its cluster's scheme.
        pub redundancy: Option<Redundancy>,
    }

    #[schemars(transform = requires("self.minCopies <= self.parityChunks + 1", "is at most parityChunks + 1", Some("minCopies")))]
    pub struct Redundancy {
        #[schemars(range(min = 1, max = 16))]
        pub data_chunks: u8,
        #[schemars(range(max = 4))]
        pub parity_chunks: u8,
        /// The fewest copies with which a write is acknowledged while failure domains are down.
        #[schemars(range(min = 1, max = 5))]
        pub min_copies: u8,
    }

    pub struct Limits {
        /// The most that its volumes' sizes may add up to, such as 10T.
        pub capacity: Option<String>,
        pub max_volume_size: Option<String>,
        /// 0 is unlimited.
        pub iops: Option<u64>,
        pub throughput: Option<Throughput>,
    }

    /// In MiB a second. 0 is unlimited.
    pub struct Throughput {
        pub read: Option<u64>,
        pub write: Option<u64>,
        pub read_write: Option<u64>,
    }

    pub struct VolumeDefaults {
        /// 0 is unlimited.
        pub iops: Option<u64>,
        pub throughput: Option<Throughput>,
        #[serde(default)]
        pub filesystem: Filesystem,
        /// It holds for every volume of the pool, whatever its class says.
        pub enable_encryption: Option<bool>,
        pub enable_compression: Option<bool>,
        /// On the worker that mounts the volume.
        pub enable_client_compression: Option<bool>,
        /// On the worker that mounts the volume.
        pub enable_client_deduplication: Option<bool>,
        pub enable_replication: Option<bool>,
        /// Hosts prove who they are when they connect.
        #[serde(rename = "enableDHCHAP")]
        pub enable_dhchap: Option<bool>,
        /// low, normal or high.
        pub priority_class: Option<String>,
        /// tcp, the only one.
        pub fabric: Option<String>,
        #[schemars(range(min = 1))]
        pub max_namespaces_per_subsystem: Option<u32>,
        /// The percentage of an ext4 filesystem that is kept for root.
        #[serde(rename = "tune2fsReservedBlocks")]
        pub tune2fs_reserved_blocks: Option<String>,
    }

    pub struct StoragePoolStatus {
        pub phase: Option<Phase>,
        /// Its id in the control plane.
        pub uuid: Option<String>,
        /// active, while the control plane has it.
        pub status: Option<String>,
        /// The classes whose labels assign them to it.
        pub storage_class_names: Option<Vec<String>>,
        /// The class that the operator made for a cluster's first pool. It is not made again.
        pub default_storage_class_name: Option<String>,
        /// The limits that are in force.
        pub limits: Option<LimitsInForce>,
        /// Those of the allowed workers that exist.
        pub allowed_nodes: Option<Vec<String>>,
        /// The operation that has the lock on it.
        pub active_ops_ref: Option<String>,
        /// Why it is in this phase, or what it waits for.
        pub message: Option<String>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }

    pub struct LimitsInForce {
        pub host: Option<String>,
        pub iops: Option<u64>,
        pub throughput: Option<Throughput>,
    }
}

words! {
    pub enum Phase { Pending, Ready, Deleting }
}
