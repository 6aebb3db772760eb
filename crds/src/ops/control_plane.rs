//! ControlPlaneOps.

use crate::{
    common::NAME,
    schema::{immutable, parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "ControlPlaneOps")]
    #[kube(plural = "controlplaneops", shortname = "cpops")]
    #[kube(status = "ControlPlaneOpsStatus", derive = "PartialEq")]
    #[kube(doc = "One action on a control plane that the operator has installed.")]
    #[kube(validation = super::closed_once_ended())]
    #[kube(printcolumn(name = "Plane", type_ = "string", json_path = ".spec.controlPlaneRef"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["controlPlaneRef", "action", "upgrade", "restart", "backup"]))]
    #[schemars(transform = requires("self.action != 'Upgrade' || has(self.upgrade)", "is required", Some("upgrade")))]
    pub struct ControlPlaneOpsSpec {
        /// The ControlPlane, in the same namespace.
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub control_plane_ref: String,
        pub action: Action,
        /// Calls it off, in a step that can be undone. No other field can be changed.
        #[serde(default)]
        pub abort: bool,
        pub upgrade: Option<Upgrade>,
        pub restart: Option<Restart>,
        pub backup: Option<Backup>,
    }

    pub struct Upgrade {
        /// It becomes the ControlPlane's, and so that of the storage nodes whose cluster names none.
        #[schemars(length(min = 1, max = 1024), pattern(r"^\S+$"))]
        pub image: String,
    }

    pub struct Restart {
        /// Names from the ControlPlane's status.components. Without any, all restart.
        #[schemars(length(max = 16), inner(length(max = 63)))]
        pub components: Option<Vec<String>>,
    }

    pub struct Backup {
        /// blobstore://HOST[:PORT]/?bucket=BUCKET, or empty for each cluster's own backup store.
        #[schemars(length(max = 1024))]
        pub blob_store: String,
        /// One of that name is replaced. Unset, it is the name in the URL, or else the operation's.
        #[schemars(length(max = 253))]
        pub backup_name: Option<String>,
    }
}

super::status!(ControlPlaneOpsStatus {
    /// The name that `varve recover --from-backup` takes.
    pub backup_ref: Option<String>,
});

words! {
    pub enum Action { Restart, Upgrade, Backup }
}
