//! VolumeRevert.

use crate::schema::{parts, requires, words};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "varve.io", version = "v1alpha1", kind = "VolumeRevert", namespaced)]
    #[kube(status = "VolumeRevertStatus", derive = "PartialEq")]
    #[kube(doc = "Takes a claim that no pod uses back to one of its snapshots. It is tried once, when it is created.")]
    #[kube(printcolumn(name = "Claim", type_ = "string", json_path = ".spec.persistentVolumeClaimName"))]
    #[kube(printcolumn(name = "Snapshot", type_ = "string", json_path = ".spec.volumeSnapshotName"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = requires("self == oldSelf", "the spec cannot be changed", None))]
    pub struct VolumeRevertSpec {
        /// All that was written to it after the snapshot is lost.
        #[schemars(length(max = 253), regex(pattern = "^[a-z0-9][a-z0-9.-]*$"))]
        pub persistent_volume_claim_name: String,
        #[schemars(length(max = 253), regex(pattern = "^[a-z0-9][a-z0-9.-]*$"))]
        pub volume_snapshot_name: String,
    }

    pub struct VolumeRevertStatus {
        /// Failed means that nothing changed. After Unknown the volume may yet be reverted, but not once it is attached.
        pub phase: RevertPhase,
        pub message: Option<String>,
    }
}

words! {
    pub enum RevertPhase { Running, Succeeded, Failed, Unknown }
}
