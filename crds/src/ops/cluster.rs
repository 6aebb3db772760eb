//! StorageClusterOps.

use crate::{
    common::NAME,
    schema::{immutable, parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageClusterOps")]
    #[kube(plural = "storageclusterops", shortname = "scops")]
    #[kube(status = "StorageClusterOpsStatus", derive = "PartialEq")]
    #[kube(doc = "One action on a StorageCluster.")]
    #[kube(validation = super::closed_once_ended())]
    #[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["clusterRef", "action", "cancelTask", "rollingRestart"]))]
    #[schemars(transform = requires("self.action != 'CancelTask' || has(self.cancelTask)", "is required", Some("cancelTask")))]
    pub struct StorageClusterOpsSpec {
        /// The StorageCluster, in the same namespace.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub cluster_ref: String,
        pub action: Action,
        /// Calls it off, in a step that can be undone. No other field can be changed.
        #[serde(default)]
        pub abort: bool,
        pub cancel_task: Option<CancelTask>,
        pub rolling_restart: Option<RollingRestart>,
    }

    pub struct CancelTask {
        /// An id from the cluster's status.tasks, in quotes.
        #[serde(rename = "taskID")]
        #[schemars(length(max = 19), pattern("^[0-9]+$"))]
        pub task_id: String,
    }

    pub struct RollingRestart {
        /// Replaces each node's pod while the node is down, so that its image is pulled again.
        #[serde(rename = "refreshSNodeAPI")]
        pub refresh_pods: Option<bool>,
    }

    pub struct Walk {
        /// The ids of the nodes, in the order in which they restart. It is fixed at the start.
        pub nodes: Vec<String>,
        /// How many of them are behind it.
        pub node_index: usize,
        /// Those that were being removed, or were shut down, when their turn came.
        pub skipped: Option<Vec<String>>,
    }
}

super::status!(StorageClusterOpsStatus {
    pub rolling_restart: Option<Walk>,
});

words! {
    pub enum Action { Activate, Expand, Shutdown, Start, Restart, RollingRestart, CancelTask }
}
