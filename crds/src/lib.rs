//! The Kubernetes API. `manifests/` is generated from these types by `make manifests`.
//!
//! A doc comment here is the description that `kubectl explain` prints.

#![expect(unreachable_pub, reason = "kube derives a private copy of each kind that has a rule on its name")]

pub mod backup;
pub mod block_device;
pub mod claim;
pub mod cluster;
pub mod common;
pub mod control_plane;
pub mod deployment;
pub mod device;
pub mod drill;
pub mod driver;
pub mod elastic;
pub mod filesystem;
pub mod names;
pub mod nfs_export;
pub mod node;
pub mod ops;
pub mod pillar;
pub mod placement;
pub mod pool;
pub mod replication;
mod schema;
pub mod shard_group;
pub mod site;
pub mod volume_revert;
pub mod volume_state;
pub mod worker_plan;

pub use backup::{StorageBackup, StorageBackupPolicy};
pub use block_device::BlockDevice;
pub use cluster::StorageCluster;
pub use control_plane::ControlPlane;
pub use deployment::ClusterDeploymentConfig;
pub use device::StorageDevice;
pub use drill::TestFailover;
pub use driver::SimplyblockDriver;
pub use elastic::{class::ElasticStorageClass, cluster::ElasticCluster};
pub use nfs_export::NFSExport;
pub use node::StorageNode;
pub use ops::{
    backup::StorageBackupOps, cluster::StorageClusterOps, control_plane::ControlPlaneOps, device::StorageDeviceOps,
    discover::OperatorOps, group_snapshot::VolumeGroupSnapshotOps, node::StorageNodeOps, pool::StoragePoolOps,
    replication::ReplicationOps, volume::PersistentVolumeOps,
};
pub use pillar::{
    agent::PillarAgent, class::PillarStorageClass, protocol::PillarProtocol, store::PillarStore,
    volume::PillarVolumeState,
};
pub use pool::StoragePool;
pub use replication::{ReplicationPair, ReplicationPolicy, ReplicationSlot};
pub use schema::definitions;
pub use shard_group::ShardGroup;
pub use site::StorageSiteDeployment;
pub use volume_revert::VolumeRevert;
pub use volume_state::VolumeState;
