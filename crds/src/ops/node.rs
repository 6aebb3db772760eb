//! StorageNodeOps.

use crate::{
    common::{Labels, NAME, PCI_ADDRESS, Time},
    schema::{immutable, parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageNodeOps")]
    #[kube(plural = "storagenodeops", shortname = "snops")]
    #[kube(status = "StorageNodeOpsStatus", derive = "PartialEq")]
    #[kube(doc = "One action on a StorageNode.")]
    #[kube(validation = super::closed_once_ended())]
    #[kube(printcolumn(name = "Node", type_ = "string", json_path = ".spec.nodeRef"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["nodeRef", "action", "force", "reattachVolume", "migrate", "remove"]))]
    #[schemars(transform = requires("self.action != 'Migrate' || has(self.migrate)", "is required", Some("migrate")))]
    pub struct StorageNodeOpsSpec {
        /// The StorageNode, in the same namespace.
        #[schemars(length(min = 1, max = 128), pattern(NAME))]
        pub node_ref: String,
        pub action: Action,
        /// Calls it off, in a step that can be undone. No other field can be changed.
        #[serde(default)]
        pub abort: bool,
        /// Stops the node even if volumes then have to wait for it.
        pub force: Option<bool>,
        /// Has no meaning: hosts reconnect by themselves.
        pub reattach_volume: Option<bool>,
        pub migrate: Option<Migrate>,
        pub remove: Option<Remove>,
    }

    pub struct Migrate {
        /// The worker that the node's drives are moved to.
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub target_worker_node: String,
        /// The PCI addresses of blank drives there that it is to take too.
        #[schemars(length(max = 64), inner(length(max = 32), pattern(PCI_ADDRESS)))]
        pub new_ssd_pcie: Option<Vec<String>>,
    }

    pub struct Remove {
        /// Has no meaning: Varve makes no volumes for itself, and a removal deletes none.
        #[schemars(length(max = 1024))]
        pub system_volume_filter_regex: Option<String>,
    }

    pub struct Drain {
        /// The PersistentVolumes that the node served when its removal began.
        pub volumes_total: usize,
        pub volumes_migrated: usize,
    }

    pub struct Removal {
        /// migrating_devices, in_removal or removed.
        pub node_status: Option<String>,
        /// The state of each StorageDevice.
        pub devices: Option<Labels>,
        /// When either of those last changed.
        pub last_progress_time: Option<Time>,
        /// Unset: a drain goes on where it was, and is never started over.
        pub prepare_attempts: Option<u32>,
        /// Unset likewise.
        pub last_prepare_time: Option<Time>,
    }
}

super::status!(StorageNodeOpsStatus {
    pub drain: Option<Drain>,
    pub removal: Option<Removal>,
});

words! {
    pub enum Action { Shutdown, Restart, Suspend, Resume, Remove, Migrate, HostMaintenance }
}
