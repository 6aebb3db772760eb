//! StorageDeviceOps.

use crate::{
    common::NAME,
    schema::{immutable, parts, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageDeviceOps")]
    #[kube(plural = "storagedeviceops", shortname = "sdops")]
    #[kube(status = "StorageDeviceOpsStatus", derive = "PartialEq")]
    #[kube(doc = "One action on a StorageDevice.")]
    #[kube(validation = super::closed_once_ended())]
    #[kube(printcolumn(name = "Device", type_ = "string", json_path = ".spec.deviceRef"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["deviceRef", "action"]))]
    pub struct StorageDeviceOpsSpec {
        /// The StorageDevice, in the same namespace.
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub device_ref: String,
        pub action: Action,
        /// Calls it off, in a step that can be undone. No other field can be changed.
        #[serde(default)]
        pub abort: bool,
    }
}

super::status!(StorageDeviceOpsStatus {
    /// The device's state at the start.
    pub device_status_before: Option<String>,
});

words! {
    pub enum Action { Restart, Fail, SelfTest, Replace, Migrate }
}
