//! StorageDevice.

use crate::schema::{immutable, parts, words};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageDevice")]
    #[kube(status = "StorageDeviceStatus", derive = "PartialEq", shortname = "sd")]
    #[kube(doc = "A device of a storage node. The operator keeps it as the control plane reports it.")]
    #[kube(printcolumn(name = "Node", type_ = "string", json_path = ".spec.nodeRef"))]
    #[kube(printcolumn(name = "Path", type_ = "string", json_path = ".status.path"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Bytes", type_ = "integer", json_path = ".status.capacity.totalBytes"))]
    #[kube(printcolumn(name = "Id", type_ = "string", json_path = ".spec.deviceID", priority = "1"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["nodeRef", "deviceID"]))]
    pub struct StorageDeviceSpec {
        /// The StorageNode that has it.
        pub node_ref: String,
        /// The id that is written on it.
        #[serde(rename = "deviceID")]
        pub device_id: String,
    }

    pub struct StorageDeviceStatus {
        pub phase: Option<Phase>,
        /// Its state, as `varve device list` gives it.
        pub device_status: Option<String>,
        pub role: Option<Role>,
        /// Where its node last found it.
        pub path: Option<String>,
        pub capacity: Option<Capacity>,
        /// Unset.
        pub hardware: Option<Hardware>,
        #[serde(rename = "clusterID")]
        pub cluster_id: Option<String>,
        #[serde(rename = "nodeID")]
        pub node_id: Option<String>,
        /// The operation that has the lock on it.
        pub active_ops_ref: Option<String>,
        /// Why it is in this phase, or what it waits for.
        pub message: Option<String>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }

    pub struct Capacity {
        pub total_bytes: Option<u64>,
    }

    pub struct Hardware {
        pub pci_address: Option<String>,
        pub serial_number: Option<String>,
        pub model: Option<String>,
        pub nvme_controller: Option<String>,
    }
}

words! {
    pub enum Phase { Unknown, Online, Degraded, Removed, Failed, Migrated }

    pub enum Role { Storage, Journal }
}
