//! ShardGroup.

use crate::schema::{immutable, parts, words};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "varve.io", version = "v1alpha1", namespaced, kind = "ShardGroup")]
    #[kube(status = "ShardGroupStatus", derive = "PartialEq", shortname = "sg")]
    #[kube(doc = "How one volume is coded and served. The operator keeps it as the control plane reports it.")]
    #[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.state"))]
    #[kube(printcolumn(name = "Process", type_ = "string", json_path = ".status.processState"))]
    #[kube(printcolumn(name = "Data", type_ = "integer", json_path = ".spec.dataChunks"))]
    #[kube(printcolumn(name = "Parity", type_ = "integer", json_path = ".spec.parityChunks"))]
    #[kube(printcolumn(name = "Failed", type_ = "integer", json_path = ".status.failedCount"))]
    #[kube(printcolumn(name = "Node", type_ = "string", json_path = ".spec.nodeID"))]
    #[kube(printcolumn(name = "Address", type_ = "string", json_path = ".status.storageIP", priority = "1"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["volumeName", "stripSizeKB"]))]
    pub struct ShardGroupSpec {
        /// For a claim's volume, the name of its PersistentVolume.
        pub volume_name: String,
        /// k.
        pub data_chunks: u32,
        /// m.
        pub parity_chunks: u32,
        #[serde(rename = "stripSizeKB")]
        #[schemars(range(min = 4, max = 1024))]
        pub strip_size_kb: u64,
        /// The StorageNode that is its head.
        #[serde(rename = "nodeID")]
        pub node_id: String,
    }

    pub struct ShardGroupStatus {
        pub state: State,
        /// What its head is doing, as `varve volume show` gives it.
        pub process_state: String,
        /// How many of the m failures that it can take it has had.
        pub failed_count: u32,
        /// Whether it is degraded while the cluster repairs.
        pub rebuild_in_progress: bool,
        pub scrub_in_progress: bool,
        /// Whether its head has yet to serve it at its new size.
        pub grow_in_progress: bool,
        /// Where the head serves it.
        #[serde(rename = "storageIP")]
        pub storage_ip: String,
        pub port: u32,
        pub nqn: String,
        pub size_bytes: u64,
        /// What it waits for.
        pub message: Option<String>,
    }
}

words! {
    pub enum State { Unavailable, Degraded, Healthy }
}
