//! TestFailover.

use crate::{
    common::{Labels, NAME, Step, Time},
    schema::{immutable, parts, requires, words},
};

fn bubble() -> String {
    "bubble".into()
}

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "TestFailover")]
    #[kube(status = "TestFailoverStatus", derive = "PartialEq", shortname = "tfo")]
    #[kube(doc = "Binds claims on another Kubernetes cluster to clones of replicas, until it is deleted.")]
    #[kube(printcolumn(name = "Source", type_ = "string", json_path = ".spec.sourceRef"))]
    #[kube(printcolumn(name = "Bubble", type_ = "string", json_path = ".spec.bubbleCluster"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["scope", "sourceCluster", "sourceNamespace", "sourceRef", "bubbleCluster", "bubbleNamespace"]))]
    #[schemars(transform = requires("self.scope != 'Volume' || has(self.sourceNamespace)", "is required for a Volume", Some("sourceNamespace")))]
    #[schemars(transform = requires("self.bubbleCluster != self.sourceCluster", "has to differ from sourceCluster", Some("bubbleCluster")))]
    pub struct TestFailoverSpec {
        pub scope: Scope,
        /// The ManagedCluster that has the claims.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub source_cluster: String,
        /// A group needs it only if several namespaces have one of that name.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub source_namespace: Option<String>,
        /// A claim, or the value of the claims' label storage.simplyblock.io/consistency-group.
        #[schemars(length(min = 1, max = 253), pattern("^[a-zA-Z0-9][a-zA-Z0-9._-]*$"))]
        pub source_ref: String,
        /// The ManagedCluster that gets the new claims.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub bubble_cluster: String,
        /// It is made if need be, and never deleted.
        #[serde(default = "bubble")]
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub bubble_namespace: String,
        /// The drill is deleted this long after it began. 0 is never.
        #[schemars(range(max = 1_000_000_000))]
        pub ttl_seconds: Option<u32>,
    }

    pub struct TestFailoverStatus {
        pub phase: Option<Phase>,
        pub step: Option<Step>,
        pub message: Option<String>,
        pub observed_generation: Option<i64>,
        pub clones: Option<Vec<Recovered>>,
        pub report: Option<Report>,
        /// Of the source's claims, volumes and roles, from before the drill.
        pub source_fingerprint: Option<String>,
        pub started_at: Option<Time>,
        pub ready_at: Option<Time>,
        /// When it failed.
        pub completed_at: Option<Time>,
    }

    pub struct Recovered {
        /// The claim that it stands for.
        pub source_ref: String,
        pub source_handle: String,
        /// The round that it is a clone of.
        #[serde(rename = "snapshotID")]
        pub snapshot_id: String,
        #[serde(rename = "cloneID")]
        pub clone_id: String,
        pub clone_handle: String,
        pub pvc_name: String,
        pub size_bytes: u64,
        pub source_volume_context: Option<Labels>,
        #[serde(rename = "sourceFSType")]
        pub source_fs_type: String,
        pub source_volume_mode: String,
    }

    pub struct Report {
        pub bubble_cluster: String,
        /// The id that the rounds of all members share.
        pub recovery_point: String,
        pub recovery_point_time: Time,
        /// How old it was when the drill began: what a failover would have lost.
        pub recovery_point_age_seconds: i64,
        /// Set once it is Ready: whether the source is as it was.
        pub invariants_held: Option<bool>,
    }
}

words! {
    pub enum Scope { Volume, Group }

    pub enum Phase { Pending, Provisioning, Ready, Failed, TearingDown }
}
