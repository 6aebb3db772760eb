//! PillarVolumeState.

use std::{collections::BTreeMap, net::SocketAddr};

use super::{class::FilesystemConfig, protocol::Protocol, store::Backend};
use crate::{
    common::{Conditions, Time},
    schema::{parts, requires, words},
    volume_state::{ClaimRef, Publication},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "pillar-csi.bhyoo.com", version = "v1alpha1", kind = "PillarVolumeState")]
    #[kube(status = "PillarVolumeStateStatus", derive = "PartialEq")]
    #[kube(doc = "The CSI driver's record of a volume in an LVM or ZFS pool, written before each step that it takes.")]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Agent", type_ = "string", json_path = ".spec.agentRef"))]
    #[kube(printcolumn(name = "Claim", type_ = "string", json_path = ".spec.claimRef.name"))]
    #[kube(printcolumn(name = "Worker", type_ = "string", json_path = ".status.publishedNodes[*].nodeID"))]
    #[schemars(transform = requires("self == oldSelf", "the spec cannot be changed", None))]
    pub struct PillarVolumeStateSpec {
        /// The handle: AGENT/PROTOCOL/BACKEND/POOL/NAME.
        #[serde(rename = "volumeID")]
        #[schemars(length(min = 1))]
        pub volume_id: String,
        /// POOL/NAME.
        #[serde(rename = "agentVolumeID")]
        #[schemars(length(min = 1))]
        pub agent_volume_id: String,
        #[schemars(length(min = 1))]
        pub agent_ref: String,
        /// lvm-lv or zfs-zvol.
        pub backend_type: String,
        /// nvmeof-tcp.
        pub protocol_type: String,
        /// The size that was asked for at first.
        pub capacity_bytes: Option<u64>,
        /// The claim that it was made for.
        pub claim_ref: Option<ClaimRef>,
        /// What all the layers said at the first attempt. Every retry uses this.
        pub resolved: Option<Resolved>,
        /// The handle of the snapshot or the volume that it is a clone of.
        #[serde(rename = "sourceID")]
        pub source_id: Option<String>,
    }

    pub struct Resolved {
        pub backend: Backend,
        pub protocol: Protocol,
        pub filesystem: Option<FilesystemConfig>,
    }

    pub struct PillarVolumeStateStatus {
        pub phase: Option<Phase>,
        /// Set in the two partial phases.
        pub partial_failure: Option<PartialFailure>,
        /// Its device on the agent's machine, while it is made and not yet exported.
        pub backend_device_path: Option<String>,
        pub export_info: Option<ExportInfo>,
        /// What the export is made from, also when the agent has lost it.
        pub export_spec: Option<ExportSpec>,
        /// An entry is written before its worker gets access, and removed after that is revoked.
        #[serde(default)]
        #[schemars(length(max = 32))]
        pub published_nodes: Vec<Publication>,
        /// Rises with each change to publishedNodes or deleting. The agent refuses calls with a lower one.
        #[serde(default)]
        pub publication_generation: u64,
        /// Once it is set, the volume is never published again.
        #[serde(default)]
        pub deleting: bool,
        /// It only ever advances. A volume that is Done is never formatted.
        pub format: Option<Format>,
        /// BackendCreated, ExportCreated, ExportReconciled and Ready.
        pub conditions: Conditions,
    }

    pub struct PartialFailure {
        pub failed_operation: String,
        pub failed_at: Time,
        pub reason: Option<String>,
        pub message: Option<String>,
        pub backend_created: Option<bool>,
        pub export_created: Option<bool>,
    }

    pub struct ExportInfo {
        /// The NQN of its subsystem.
        #[serde(rename = "targetID")]
        pub target_id: Option<String>,
        pub address: Option<String>,
        pub port: Option<u16>,
        /// The same NQN.
        pub volume_ref: Option<String>,
    }

    pub struct ExportSpec {
        #[schemars(length(min = 1))]
        pub bind_address: String,
        /// 0 is 4420.
        pub port: u16,
        pub acl_enabled: bool,
        #[schemars(range(min = 1024))]
        pub in_capsule_data_size: Option<u32>,
    }
}

words! {
    pub enum Phase { Provisioning, CreatePartial, Ready, ControllerPublished, NodeStagePartial, NodeStaged, NodePublished }

    pub enum Format { Begun, Done }
}

impl PillarVolumeStateSpec {
    /// Its pool, and its name there.
    pub fn pool_and_name(&self) -> (&str, &str) {
        self.agent_volume_id.split_once('/').unwrap_or_default()
    }
}

impl PillarVolumeStateStatus {
    /// Whether each host that is to have access may only read.
    pub fn granted(&self) -> BTreeMap<String, bool> {
        let present = self.published_nodes.iter().filter(|it| !it.revoking);
        present.map(|it| (it.initiator_id.clone(), it.readonly || it.access_mode.ends_with("READER_ONLY"))).collect()
    }
}

impl ExportSpec {
    pub fn address(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.bind_address.parse().ok()?, if self.port == 0 { 4420 } else { self.port }))
    }
}
