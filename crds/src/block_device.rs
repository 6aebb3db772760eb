//! BlockDevice.

use crate::schema::{parts, words};

/// What the labels that describe a device begin with. They are those of Deckhouse's kind, so that selectors carry over.
pub const LABEL_PREFIX: &str = "status.blockdevice.storage.deckhouse.io/";

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "varve.io", version = "v1alpha1", kind = "BlockDevice", derive = "PartialEq", shortname = "bd")]
    #[kube(doc = "A whole disk of a worker, as the worker reports it. Labels that you add stay.")]
    #[kube(printcolumn(name = "Worker", type_ = "string", json_path = ".spec.nodeName"))]
    #[kube(printcolumn(name = "Path", type_ = "string", json_path = ".spec.path"))]
    #[kube(printcolumn(name = "Bytes", type_ = "integer", json_path = ".spec.sizeBytes"))]
    #[kube(printcolumn(name = "Consumable", type_ = "boolean", json_path = ".spec.consumable"))]
    #[kube(printcolumn(name = "Obstacle", type_ = "string", json_path = ".spec.obstacle"))]
    pub struct BlockDeviceSpec {
        /// The worker.
        pub node_name: String,
        /// Its most lasting name there.
        #[schemars(length(max = 255), pattern(crate::common::BLOCK_PATH))]
        pub path: String,
        /// The boot and the kernel's number for the disk, which no other disk ever has, whatever becomes of its name.
        pub attachment: String,
        pub r#type: DeviceType,
        pub size_bytes: u64,
        pub model: Option<String>,
        pub serial: Option<String>,
        pub wwn: Option<String>,
        pub rotational: bool,
        /// It is blank, and nothing uses it.
        pub consumable: bool,
        /// Why it is not consumable.
        pub obstacle: Option<String>,
        /// Set if it has the label of a Varve cluster.
        #[serde(rename = "clusterID")]
        pub cluster_id: Option<String>,
    }
}

words! {
    #[serde(rename_all = "lowercase")]
    pub enum DeviceType { Disk, Loop }
}
