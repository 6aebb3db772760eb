//! OperatorOps.

use crate::{
    common::{BLOCK_PATH, Labels, NAME, PCI_ADDRESS, Toleration},
    deployment::Environment,
    schema::{immutable, parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "OperatorOps")]
    #[kube(plural = "operatorops", shortname = "oops")]
    #[kube(status = "OperatorOpsStatus", derive = "PartialEq")]
    #[kube(doc = "Looks for unused drives on the workers, and writes a ClusterDeploymentConfig to review.")]
    #[kube(validation = super::closed_once_ended())]
    #[kube(printcolumn(name = "Config", type_ = "string", json_path = ".status.configRef"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["action", "discover"]))]
    pub struct OperatorOpsSpec {
        pub action: Action,
        /// Calls it off, in a step that can be undone. No other field can be changed.
        #[serde(default)]
        pub abort: bool,
        pub discover: Option<Discover>,
    }

    #[schemars(transform = requires("!has(self.workers) || !has(self.nodeSelector)", "cannot be set beside workers", Some("nodeSelector")))]
    pub struct Discover {
        /// The name of the draft. Unset, it is made from the time.
        #[schemars(length(max = 253), pattern(NAME))]
        pub config_name: Option<String>,
        /// The workers to look at. With neither this nor a selector, all are.
        #[schemars(length(max = 128), inner(length(max = 253)))]
        pub workers: Option<Vec<String>>,
        pub node_selector: Option<Labels>,
        /// For the probes, and for the nodes of the draft.
        #[schemars(length(max = 32))]
        pub tolerations: Option<Vec<Toleration>>,
        /// Also looks at the machines of Kubernetes's control plane.
        pub enable_control_plane_nodes: Option<bool>,
        /// Offers any disk by path, in place of NVMe drives by PCI address.
        pub enable_logical_block_devices: Option<bool>,
        /// Also offers unused disks with a partition table. The draft then has enableDriveFormat.
        pub enable_partitioned_devices: Option<bool>,
        /// Not supported: journals take a share of every drive.
        pub force_journal_device: Option<bool>,
        pub device_filter: Option<DeviceFilter>,
        /// The StorageCluster that the draft adds nodes to, in place of making one.
        #[schemars(length(max = 63), pattern(NAME))]
        pub cluster_ref: Option<String>,
    }

    pub struct DeviceFilter {
        #[schemars(length(max = 128), inner(length(max = 32), pattern(PCI_ADDRESS)))]
        pub pcie_allow_list: Option<Vec<String>>,
        #[schemars(length(max = 128), inner(length(max = 32), pattern(PCI_ADDRESS)))]
        pub pcie_deny_list: Option<Vec<String>>,
        /// Only drives whose model contains this.
        #[schemars(length(max = 255))]
        pub pcie_model: Option<String>,
        /// Only these. A partition, loop device or mapped device is offered only if it is here.
        #[schemars(length(max = 128), inner(length(max = 255), pattern(BLOCK_PATH)))]
        pub block_allow_list: Option<Vec<String>>,
        #[schemars(length(max = 128), inner(length(max = 255), pattern(BLOCK_PATH)))]
        pub block_deny_list: Option<Vec<String>>,
        /// As in 1T-4T.
        #[schemars(length(max = 255))]
        pub drive_size_range: Option<String>,
    }
}

super::status!(OperatorOpsStatus {
    /// The draft.
    pub config_ref: Option<String>,
    /// Those that are probed. It is fixed in the first step.
    pub workers: Option<Vec<String>>,
    pub environment: Option<Environment>,
});

words! {
    pub enum Action { Discover }
}
