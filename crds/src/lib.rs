//! The Kubernetes API. `manifests/` is generated from these types by `make manifests`.
//!
//! A doc comment here is the description that `kubectl explain` prints.

#![expect(unreachable_pub, reason = "kube derives a private copy of each kind that has a rule on its name")]

pub mod claim;
pub mod cluster;
pub mod common;
pub mod control_plane;
pub mod deployment;
pub mod device;
pub mod driver;
pub mod names;
pub mod node;
pub mod ops;
pub mod placement;
pub mod pool;
mod schema;
pub mod shard_group;
pub mod volume_revert;
pub mod volume_state;
pub mod worker_plan;

pub use cluster::StorageCluster;
pub use control_plane::ControlPlane;
pub use deployment::ClusterDeploymentConfig;
pub use device::StorageDevice;
pub use driver::SimplyblockDriver;
pub use node::StorageNode;
pub use ops::{
    cluster::StorageClusterOps, control_plane::ControlPlaneOps, device::StorageDeviceOps, discover::OperatorOps,
    group_snapshot::VolumeGroupSnapshotOps, node::StorageNodeOps, pool::StoragePoolOps, volume::PersistentVolumeOps,
};
pub use pool::StoragePool;
pub use schema::definitions;
pub use shard_group::ShardGroup;
pub use volume_revert::VolumeRevert;
pub use volume_state::VolumeState;
