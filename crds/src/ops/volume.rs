//! PersistentVolumeOps.

use crate::{
    common::{NAME, Time},
    schema::{immutable, parts, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", kind = "PersistentVolumeOps")]
    #[kube(plural = "persistentvolumeops", shortname = "pvops")]
    #[kube(status = "PersistentVolumeOpsStatus", derive = "PartialEq")]
    #[kube(doc = "Has another storage node serve a PersistentVolume. No data is copied.")]
    #[kube(validation = super::closed_once_ended())]
    #[kube(printcolumn(name = "Volume", type_ = "string", json_path = ".spec.persistentVolumeName"))]
    #[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Step", type_ = "string", json_path = ".status.step.state"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["persistentVolumeName", "action", "migrate", "creatorRef"]))]
    pub struct PersistentVolumeOpsSpec {
        /// The PersistentVolume, and not its claim.
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub persistent_volume_name: String,
        pub action: Action,
        /// Calls it off, in a step that can be undone. No other field can be changed.
        #[serde(default)]
        pub abort: bool,
        pub migrate: Migrate,
        /// What has raised it. It is aborted and deleted once that is gone.
        pub creator_ref: Option<Creator>,
    }

    pub struct Migrate {
        pub target_node_ref: NodeRef,
    }

    pub struct NodeRef {
        /// The operator's.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub namespace: String,
        /// A StorageNode of the volume's cluster.
        #[schemars(length(min = 1, max = 128), pattern(NAME))]
        pub name: String,
    }

    pub struct Creator {
        pub kind: CreatorKind,
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub namespace: String,
        #[schemars(length(min = 1, max = 253), pattern(NAME))]
        pub name: String,
        #[schemars(length(max = 64))]
        pub uid: String,
    }

    pub struct Migration {
        /// The id of the control plane's task.
        #[serde(rename = "migrationUUID")]
        pub task: Option<String>,
        #[serde(rename = "clusterUUID")]
        pub cluster: String,
        #[serde(rename = "poolUUID")]
        pub pool: String,
        #[serde(rename = "volumeUUID")]
        pub volume: String,
        #[serde(rename = "subsystemNQN")]
        pub subsystem: String,
        #[serde(rename = "sourceNodeUUID")]
        pub source_node: Option<String>,
        #[serde(rename = "targetNodeUUID")]
        pub target_node: String,
        /// When the move was asked for.
        pub continued_at: Option<Time>,
        /// 1: a volume moves by itself, even if it shares a subsystem.
        pub member_count: u32,
        /// The path through the new node. The node plugin connects it.
        pub connections: Option<Vec<Connection>>,
    }

    pub struct Connection {
        pub nqn: String,
        pub address: String,
        pub port: u32,
        pub transport: String,
    }
}

super::status!(PersistentVolumeOpsStatus {
    pub migration: Option<Migration>,
    /// When it first had to wait for another operation.
    pub deferred_since: Option<Time>,
});

words! {
    pub enum Action { Migrate }

    pub enum CreatorKind { StorageNodeOps, StoragePoolOps, StorageCluster }
}
