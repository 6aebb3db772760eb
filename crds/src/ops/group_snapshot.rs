//! VolumeGroupSnapshotOps.

use crate::{
    common::{LABEL_VALUE, NAME},
    schema::{immutable, parts, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "VolumeGroupSnapshotOps")]
    #[kube(plural = "volumegroupsnapshotops", shortname = "vgsops")]
    #[kube(status = "VolumeGroupSnapshotOpsStatus", derive = "PartialEq")]
    #[kube(doc = "Makes a new claim from each member of a VolumeGroupSnapshot.")]
    #[kube(printcolumn(name = "Group", type_ = "string", json_path = ".spec.volumeGroupSnapshotRef"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["volumeGroupSnapshotRef", "action", "restore"]))]
    pub struct VolumeGroupSnapshotOpsSpec {
        /// The VolumeGroupSnapshot, in the same namespace.
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub volume_group_snapshot_ref: String,
        pub action: Action,
        pub restore: Option<Restore>,
    }

    pub struct Restore {
        /// Each claim is named PREFIX-SOURCE. Unset, it is the operation's name.
        #[schemars(length(max = 200), pattern("^([a-z0-9][a-z0-9.-]*)?$"))]
        pub name_prefix: Option<String>,
        /// Unset, each has the class of its source claim, which then has to exist.
        #[schemars(length(max = 253))]
        pub storage_class_name: Option<String>,
        /// Their label storage.simplyblock.io/consistency-group.
        #[schemars(length(max = 63), pattern(LABEL_VALUE))]
        pub consistency_group: Option<String>,
        /// Restores the members that are left, if some have been deleted.
        pub enable_partial_restore: Option<bool>,
    }

    pub struct Member {
        pub volume_snapshot_name: String,
        pub persistent_volume_claim_name: String,
        pub bound: bool,
    }
}

super::status!(VolumeGroupSnapshotOpsStatus {
    /// How many members the group was taken with.
    pub members_expected: Option<usize>,
    pub members_bound: Option<usize>,
    pub members: Option<Vec<Member>>,
});

words! {
    pub enum Action { Restore }
}
