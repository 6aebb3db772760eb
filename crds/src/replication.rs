//! ReplicationPair, ReplicationPolicy and ReplicationSlot.

use crate::{
    common::{Condition, DURATION, NAME, Time},
    schema::{immutable, parts, words},
};

fn five_minutes() -> String {
    "5m".into()
}

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha1", namespaced, kind = "ReplicationPair")]
    #[kube(status = "ReplicationPairStatus", derive = "PartialEq", shortname = "replpair")]
    #[kube(doc = "Two clusters between which volumes may be replicated.")]
    #[kube(printcolumn(name = "Source", type_ = "string", json_path = ".spec.sourceCluster"))]
    #[kube(printcolumn(name = "Target", type_ = "string", json_path = ".spec.targetCluster"))]
    #[kube(printcolumn(name = "Ready", type_ = "boolean", json_path = ".status.ready"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["sourceCluster", "targetCluster"]))]
    pub struct ReplicationPairSpec {
        /// The StorageCluster here.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub source_cluster: String,
        /// The other cluster's name or id. One of another control plane is reached through the Secret NAME-partner.
        #[schemars(length(min = 1, max = 128))]
        pub target_cluster: String,
    }

    pub struct ReplicationPairStatus {
        /// The other cluster has answered, and has a pair for this one.
        pub ready: Option<bool>,
        #[serde(rename = "backendTargetID")]
        pub backend_target_id: Option<String>,
        pub message: Option<String>,
        pub conditions: Option<Vec<Condition>>,
        /// The ReplicationOps with the scope `target` that is running.
        pub active_ops_ref: Option<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha1", namespaced, kind = "ReplicationPolicy")]
    #[kube(status = "ReplicationPolicyStatus", derive = "PartialEq", shortname = "replpolicy")]
    #[kube(doc = "How often the claims that name it are replicated, and through which pair.")]
    #[kube(printcolumn(name = "Pair", type_ = "string", json_path = ".spec.pairRef"))]
    #[kube(printcolumn(name = "Interval", type_ = "string", json_path = ".spec.interval"))]
    #[kube(printcolumn(name = "Ready", type_ = "boolean", json_path = ".status.ready"))]
    #[kube(printcolumn(name = "Slots", type_ = "integer", json_path = ".status.slotCount"))]
    #[schemars(transform = immutable(&["pairRef"]))]
    pub struct ReplicationPolicySpec {
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub pair_ref: String,
        /// A note: every action works with either.
        #[serde(default)]
        pub mode: Mode,
        /// From the start of one round to the start of the next. At least 1s.
        #[serde(default = "five_minutes")]
        #[schemars(length(max = 32), pattern(DURATION))]
        pub interval: String,
        /// How many rounds the replica keeps as snapshots.
        #[serde(default = "crate::common::number::<3>")]
        #[schemars(range(min = 2, max = 32))]
        pub snapshot_retention: u16,
    }

    pub struct ReplicationPolicyStatus {
        pub ready: Option<bool>,
        #[serde(rename = "backendPolicyID")]
        pub backend_policy_id: Option<String>,
        pub slot_count: Option<usize>,
        /// The ReplicationOps that is acting on any of its volumes.
        pub active_ops_ref: Option<String>,
        pub conditions: Option<Vec<Condition>>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha1", namespaced, kind = "ReplicationSlot")]
    #[kube(status = "ReplicationSlotStatus", derive = "PartialEq", shortname = "replslot")]
    #[kube(doc = "The replication of one claim. The operator makes it, in the claim's namespace.")]
    #[kube(printcolumn(name = "Claim", type_ = "string", json_path = ".spec.pvcRef"))]
    #[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.state"))]
    #[kube(printcolumn(name = "Replicated", type_ = "date", json_path = ".status.lastReplicatedAt"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["policyRef", "pvcRef", "volumeID"]))]
    pub struct ReplicationSlotSpec {
        /// A ReplicationPolicy in the operator's namespace.
        #[schemars(length(max = 253))]
        pub policy_ref: String,
        #[schemars(length(max = 253))]
        pub pvc_ref: String,
        /// The volume's handle: CLUSTER:POOL:VOLUME.
        #[serde(rename = "volumeID")]
        #[schemars(length(max = 128))]
        pub volume_id: String,
    }

    pub struct ReplicationSlotStatus {
        pub state: Option<State>,
        /// Whether the cluster in the handle sends or receives.
        pub direction: Option<Direction>,
        #[serde(rename = "sourceLvolID")]
        pub source_lvol_id: Option<String>,
        #[serde(rename = "targetLvolID")]
        pub target_lvol_id: Option<String>,
        /// Set once the target takes hosts, if this control plane has it.
        #[serde(rename = "targetNQN")]
        pub target_nqn: Option<String>,
        /// The moment that the last complete round shows.
        pub last_replicated_at: Option<Time>,
        pub message: Option<String>,
        pub conditions: Option<Vec<Condition>>,
    }
}

words! {
    #[serde(rename_all = "lowercase")]
    pub enum Mode { Failover, Migration }

    #[serde(rename_all = "snake_case")]
    pub enum State { Attaching, Replicating, CutoverPending, CutoverDone, FailedOver, Detaching, Error }

    #[serde(rename_all = "lowercase")]
    pub enum Direction { Source, Target }
}
