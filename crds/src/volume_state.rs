//! VolumeState.

use crate::schema::{parts, requires, words};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "varve.io", version = "v1alpha1", kind = "VolumeState")]
    #[kube(status = "VolumeStateStatus", derive = "PartialEq", shortname = "vst")]
    #[kube(doc = "The CSI controller's record of a volume, written before each step that it takes.")]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Namespace", type_ = "string", json_path = ".spec.claimRef.namespace"))]
    #[kube(printcolumn(name = "Claim", type_ = "string", json_path = ".spec.claimRef.name"))]
    #[kube(printcolumn(name = "Worker", type_ = "string", json_path = ".status.publishedNodes[*].nodeID"))]
    #[kube(printcolumn(name = "Deleting", type_ = "boolean", json_path = ".status.deleting", priority = "1"))]
    #[kube(printcolumn(name = "Handle", type_ = "string", json_path = ".spec.volumeID", priority = "1"))]
    #[schemars(transform = requires("self == oldSelf", "the spec cannot be changed", None))]
    pub struct VolumeStateSpec {
        /// The handle: the ids of its cluster, its pool and itself, with colons between.
        #[serde(rename = "volumeID")]
        pub volume_id: String,
        /// Its name in the control plane.
        pub volume_name: String,
        /// Its size when it was created.
        pub capacity_bytes: u64,
        /// The claim that it was made for.
        pub claim_ref: Option<ClaimRef>,
        /// What the class and the claim said at the first attempt. Every retry uses this.
        pub resolved: Resolved,
    }

    pub struct ClaimRef {
        /// Unset if the claim was gone already.
        pub uid: Option<String>,
        pub namespace: String,
        pub name: String,
    }

    pub struct Resolved {
        pub pool: String,
        /// These three are unset where the pool's hold.
        pub data_chunks: Option<u32>,
        pub parity_chunks: Option<u32>,
        pub strip_bytes: Option<u64>,
        /// The most that it may grow to.
        pub max_size_bytes: Option<u64>,
        /// For a clone, the most that its source's dm-vdo can grow to.
        pub vdo_limit_bytes: Option<u64>,
        /// The StorageNode that the claim asks for as its head.
        pub selected_storage_node: Option<String>,
        /// The parameters for its services, from its class, its claim and its attributes class.
        pub services: Option<crate::common::Labels>,
        /// The arguments for mkfs, separated by spaces.
        pub mkfs_options: Option<String>,
        /// The labels of the workers that can use it.
        pub topology: Option<crate::common::Labels>,
        /// The handle of the snapshot that it is a clone of.
        pub source_snapshot: Option<String>,
        /// The handle of the volume that it is a clone of.
        pub source_volume: Option<String>,
    }

    pub struct VolumeStateStatus {
        pub phase: Option<Phase>,
        /// An entry is written before its worker gets access, and removed after that is revoked.
        #[serde(default)]
        #[schemars(length(max = 32))]
        pub published_nodes: Vec<Publication>,
        /// Rises with each change to publishedNodes or deleting. The control plane refuses calls with a lower one.
        #[serde(default)]
        pub publication_generation: u64,
        /// Once it is set, the volume is never published again.
        #[serde(default)]
        pub deleting: bool,
    }

    pub struct Publication {
        /// The worker.
        #[serde(rename = "nodeID")]
        pub node_id: String,
        /// Its NQN.
        #[serde(rename = "initiatorID")]
        pub initiator_id: String,
        /// As CSI names it.
        pub access_mode: String,
        #[serde(default)]
        pub readonly: bool,
        /// Its access is being revoked. It keeps out the workers that it would keep out otherwise.
        #[serde(default)]
        pub revoking: bool,
    }
}

words! {
    pub enum Phase { Provisioning, Ready, ControllerPublished }
}

impl Publication {
    /// Adds it, unless it is there.
    pub fn join(self, others: &mut Vec<Self>, is_shared: bool) -> Result<(), Clash> {
        let keeps_out =
            |it: &&Self| it.initiator_id != self.initiator_id && (!is_shared || it.access_mode != self.access_mode);
        if let Some(other) = others.iter().find(keeps_out) {
            return Err(Clash::AttachedTo(other.node_id.clone()));
        }
        match others.iter().find(|present| present.initiator_id == self.initiator_id) {
            None => others.push(self),
            Some(present) if present.revoking => return Err(Clash::BeingDetached),
            Some(present) if *present != self => return Err(Clash::AttachedAs(present.access_mode.clone())),
            Some(_) => {}
        }
        Ok(())
    }
}

/// Why a worker cannot be given a volume.
pub enum Clash {
    AttachedTo(String),
    /// To that very worker, with this access mode.
    AttachedAs(String),
    BeingDetached,
}
