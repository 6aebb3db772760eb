//! StoragePoolOps.

use crate::{
    common::NAME,
    schema::{immutable, parts, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StoragePoolOps")]
    #[kube(plural = "storagepoolops", shortname = "spops")]
    #[kube(status = "StoragePoolOpsStatus", derive = "PartialEq")]
    #[kube(doc = "Moves the volumes of a StoragePool to the workers that it allows.")]
    #[kube(validation = super::closed_once_ended())]
    #[kube(printcolumn(name = "Pool", type_ = "string", json_path = ".spec.poolRef"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["poolRef", "action"]))]
    pub struct StoragePoolOpsSpec {
        /// The StoragePool, in the same namespace.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub pool_ref: String,
        pub action: Action,
        /// Calls it off, in a step that can be undone. No other field can be changed.
        #[serde(default)]
        pub abort: bool,
    }
}

super::status!(StoragePoolOpsStatus {});

words! {
    pub enum Action { Rebalance }
}
