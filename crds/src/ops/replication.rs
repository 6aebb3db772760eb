//! ReplicationOps.

use crate::schema::{immutable, parts, words};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha1", namespaced, kind = "ReplicationOps")]
    #[kube(plural = "replicationops", shortname = "replops")]
    #[kube(status = "ReplicationOpsStatus", derive = "PartialEq")]
    #[kube(doc = "Makes the other copy of replicated volumes the one that takes hosts.")]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Scope", type_ = "string", json_path = ".spec.scope"))]
    #[kube(printcolumn(name = "Ref", type_ = "string", json_path = ".spec.ref"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["action", "scope", "ref", "sourceClusterID", "deleteSource"]))]
    pub struct ReplicationOpsSpec {
        /// A failover loses the writes since the last round. The others lose none, and wait for the volumes to be detached.
        pub action: Action,
        pub scope: Scope,
        /// A ReplicationPair, a ReplicationPolicy or a ReplicationSlot. A slot may be given as NAMESPACE/NAME.
        #[schemars(length(min = 1, max = 317))]
        pub r#ref: String,
        /// For a failback. It can only be the id of the cluster that the volumes came from.
        #[serde(rename = "sourceClusterID")]
        #[schemars(length(max = 63))]
        pub source_cluster_id: Option<String>,
        /// After a migration or a failback, deletes the copy that was left.
        pub delete_source: Option<bool>,
    }

    pub struct VolumeResult {
        /// The volume's ReplicationSlot or, if it has none, its name.
        pub slot_ref: String,
        pub status: Outcome,
        pub detail: Option<String>,
        #[serde(rename = "targetLvolID")]
        pub target_lvol_id: Option<String>,
    }
}

super::status!(ReplicationOpsStatus {
    /// The step that it is in.
    pub subphase: Option<String>,
    pub results: Option<Vec<VolumeResult>>,
});

words! {
    #[serde(rename_all = "lowercase")]
    pub enum Action { Failover, Failback, Migration }

    #[serde(rename_all = "lowercase")]
    pub enum Scope { Target, Policy, Volume }

    #[serde(rename_all = "lowercase")]
    pub enum Outcome { Succeeded, Skipped, Failed }
}
