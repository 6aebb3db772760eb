//! ElasticStorageClass.

use super::Phase;
use crate::{
    common::Conditions,
    pool::Redundancy,
    schema::{immutable, parts, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.deckhouse.io", version = "v1alpha1", namespaced, kind = "ElasticStorageClass")]
    #[kube(status = "ElasticStorageClassStatus", derive = "PartialEq", shortname = "esc")]
    #[kube(doc = "A pool of an ElasticCluster, and a StorageClass of the same name for it.")]
    #[kube(validation = kube::core::Rule::new("self.metadata.name.size() <= 55").message("the name has at most 55 characters"))]
    #[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef"))]
    #[kube(printcolumn(name = "Type", type_ = "string", json_path = ".spec.type"))]
    #[kube(printcolumn(name = "Replication", type_ = "string", json_path = ".spec.replication"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"))]
    #[schemars(transform = immutable(&["clusterRef", "replication", "type"]))]
    pub struct ElasticStorageClassSpec {
        /// The ElasticCluster, in the same namespace.
        #[schemars(length(min = 1, max = 30), pattern("^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
        pub cluster_ref: String,
        /// Three copies, two, four, or two data and two parity strips.
        #[serde(default)]
        pub replication: Preset,
        /// RBD gives block volumes, and CephFS shared filesystems.
        pub r#type: ClassType,
    }

    pub struct ElasticStorageClassStatus {
        pub phase: Option<Phase>,
        /// PoolReady, CsiStorageClassReady and Ready.
        pub conditions: Conditions,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }
}

words! {
    pub enum Preset { ConsistencyAndAvailability, AvailabilityWithoutConsistency, HighRedundancy, ErasureCodedCompact }

    pub enum ClassType {
        #[serde(rename = "RBD")]
        Block,
        #[serde(rename = "CephFS")]
        SharedFilesystem,
    }
}

impl Preset {
    pub fn redundancy(self) -> Redundancy {
        let (data_chunks, parity_chunks, min_copies) = match self {
            Self::AvailabilityWithoutConsistency => (1, 1, 1),
            Self::ConsistencyAndAvailability => (1, 2, 2),
            Self::HighRedundancy => (1, 3, 2),
            Self::ErasureCodedCompact => (2, 2, 3),
        };
        Redundancy { data_chunks, parity_chunks, min_copies }
    }

    /// The storage nodes without which it cannot keep its promise.
    pub fn least_nodes(self) -> usize {
        match self {
            Self::AvailabilityWithoutConsistency => 2,
            Self::ConsistencyAndAvailability => 3,
            Self::ErasureCodedCompact => 4,
            Self::HighRedundancy => 5,
        }
    }
}
