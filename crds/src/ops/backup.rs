//! StorageBackupOps.

use crate::{
    common::{Labels, NAME},
    schema::{immutable, parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageBackupOps")]
    #[kube(plural = "storagebackupops", shortname = "sbops")]
    #[kube(status = "StorageBackupOpsStatus", derive = "PartialEq")]
    #[kube(doc = "Makes a new claim in its namespace from a backup. The claim outlives it.")]
    #[kube(validation = super::closed_once_ended())]
    #[kube(printcolumn(name = "Claim", type_ = "string", json_path = ".spec.restore.claimName"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["clusterRef", "backupRef", "action", "restore"]))]
    #[schemars(transform = requires("has(self.restore)", "is required", Some("restore")))]
    pub struct StorageBackupOpsSpec {
        /// A StorageCluster in the operator's namespace.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub cluster_ref: String,
        /// A StorageBackup in the operator's namespace. From any other, it has to be of a claim of that namespace.
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub backup_ref: String,
        pub action: Action,
        /// Calls it off, before it has made a volume. No other field can be changed.
        #[serde(default)]
        pub abort: bool,
        pub restore: Option<Restore>,
    }

    pub struct Restore {
        /// There may be none of that name yet.
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub claim_name: String,
        /// A StoragePool of the cluster.
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub target_pool: String,
        pub claim_labels: Option<Labels>,
        pub claim_annotations: Option<Labels>,
    }
}

super::status!(StorageBackupOpsStatus {
    #[serde(rename = "clusterID")]
    pub cluster_id: Option<String>,
    #[serde(rename = "backupID")]
    pub backup_id: Option<String>,
    #[serde(rename = "restoredLvolID")]
    pub restored_lvol_id: Option<String>,
    #[serde(rename = "poolUUID")]
    pub pool_uuid: Option<String>,
    pub persistent_volume_name: Option<String>,
    pub claim_name: Option<String>,
});

words! {
    pub enum Action { Restore }
}
