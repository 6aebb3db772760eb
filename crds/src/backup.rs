//! StorageBackup and StorageBackupPolicy.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::{
    common::{NAME, Time},
    schema::{immutable, parts, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageBackup")]
    #[kube(status = "StorageBackupStatus", derive = "PartialEq", shortname = "sb")]
    #[kube(doc = "One backup in a cluster's store. The operator makes these, and deleting one deletes no data.")]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Namespace", type_ = "string", json_path = ".status.source.claimNamespace"))]
    #[kube(printcolumn(name = "Claim", type_ = "string", json_path = ".status.source.claimName"))]
    #[kube(printcolumn(name = "Taken", type_ = "date", json_path = ".status.backup.startedAt"))]
    #[kube(printcolumn(name = "Size", type_ = "integer", json_path = ".status.backup.size"))]
    #[schemars(transform = immutable(&["clusterRef", "backupID"]))]
    pub struct StorageBackupSpec {
        /// The StorageCluster in whose store it was found.
        #[schemars(length(max = 63))]
        pub cluster_ref: String,
        #[serde(rename = "backupID")]
        #[schemars(length(max = 63))]
        pub backup_id: String,
    }

    pub struct StorageBackupStatus {
        pub phase: Option<BackupPhase>,
        /// As `varve backup list` gives it.
        pub api_status: Option<String>,
        #[serde(rename = "clusterID")]
        pub cluster_id: Option<String>,
        pub backup: Option<Stored>,
        pub source: Option<Source>,
        /// A StorageBackupOps that is restoring it.
        pub active_ops_ref: Option<String>,
        pub message: Option<String>,
        pub observed_generation: Option<i64>,
    }

    pub struct Stored {
        #[serde(rename = "backupID")]
        pub backup_id: String,
        /// The bytes that it added to the store.
        pub size: u64,
        /// The one that it is the difference from, which may be deleted.
        #[serde(rename = "previousBackupID")]
        pub previous_backup_id: Option<String>,
        /// The moment that it shows.
        pub started_at: Option<Time>,
        pub completed_at: Option<Time>,
    }

    /// The volume, as it was.
    pub struct Source {
        pub claim_name: Option<String>,
        pub claim_namespace: Option<String>,
        pub persistent_volume_name: Option<String>,
        pub pool_name: String,
        #[serde(rename = "poolUUID")]
        pub pool_uuid: String,
        #[serde(rename = "lvolID")]
        pub lvol_id: String,
        pub lvol_name: String,
        pub fs_type: Option<String>,
        #[serde(rename = "snapshotID")]
        pub snapshot_id: String,
        pub snapshot_name: String,
        #[serde(rename = "nodeID")]
        pub node_id: String,
        #[serde(rename = "clusterUUID")]
        pub cluster_uuid: String,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageBackupPolicy")]
    #[kube(status = "StorageBackupPolicyStatus", derive = "PartialEq", shortname = "sbp")]
    #[kube(doc = "Has the control plane back up claims of its namespace, and prune their backups.")]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Schedule", type_ = "string", json_path = ".spec.schedule"))]
    #[kube(printcolumn(name = "Last", type_ = "date", json_path = ".status.lastBackupAt"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["clusterRef", "schedule", "maxVersions", "maxAge"]))]
    pub struct StorageBackupPolicySpec {
        /// A StorageCluster in the operator's namespace. Claims in other clusters are left out.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub cluster_ref: String,
        /// Unset, it selects none. Empty, it selects all.
        pub claim_selector: Option<LabelSelector>,
        /// Intervals, ascending, each with the number of backups to keep at it: `15m,4 60m,11 24h,7`.
        #[schemars(length(max = 256), pattern(r"^(\d+[mhdw],\d+)( +\d+[mhdw],\d+)*$"))]
        pub schedule: Option<String>,
        /// The most to keep of one claim. 0 is no limit.
        #[schemars(range(max = 1_000_000))]
        pub max_versions: Option<u32>,
        /// How long to keep one. A claim's newest is always kept.
        #[schemars(length(max = 16), pattern(r"^[1-9]\d*[mhdw]$"))]
        pub max_age: Option<String>,
    }

    pub struct StorageBackupPolicyStatus {
        pub phase: Option<PolicyPhase>,
        #[serde(rename = "clusterID")]
        pub cluster_id: Option<String>,
        #[serde(rename = "policyID")]
        pub policy_id: Option<String>,
        /// The first thousand, by name.
        pub attached_claims: Option<Vec<AttachedClaim>>,
        pub last_backup_at: Option<Time>,
        pub message: Option<String>,
        pub observed_generation: Option<i64>,
    }

    pub struct AttachedClaim {
        pub name: String,
        pub persistent_volume_name: String,
        #[serde(rename = "lvolID")]
        pub lvol_id: String,
        pub attached_at: Time,
    }
}

words! {
    pub enum BackupPhase { Pending, Creating, Available, Failed }

    pub enum PolicyPhase { Pending, Active, Failed }
}
