//! What an ElasticCluster says of itself. Its names are Ceph's: a mon is a member of the control plane's store, a mgr a
//! replica of the control plane, and an OSD a device.

use super::Phase;
use crate::{
    common::{Conditions, Quantity, Time},
    schema::{parts, words},
};

parts! {
    #[schemars(transform = crate::schema::requires(
        "!has(self.dataDirHostPath) || !has(oldSelf.dataDirHostPath) || self.dataDirHostPath == oldSelf.dataDirHostPath",
        "can be cleared, and not changed",
        Some("dataDirHostPath"),
    ))]
    pub struct ElasticClusterStatus {
        pub phase: Option<Phase>,
        /// StorageReady, CephClusterReady, CredentialsReady, CsiCephReady, UpgradeReady, UpgradeInProgress and Ready.
        pub conditions: Conditions,
        pub capacity: Option<Capacity>,
        pub health: Option<Health>,
        /// The cluster's id.
        #[serde(rename = "cephFSID")]
        pub ceph_fsid: Option<String>,
        /// The size that the control plane is to have. It stays raised when the class that raised it is gone.
        pub ceph_topology: Option<Topology>,
        /// Releases of Varve.
        pub ceph_version: Option<Version>,
        /// Unset: the identity of the cluster is on its devices.
        pub credentials_ref: Option<CredentialsRef>,
        /// The folder on workers that has the control plane's store, unless that is on a class or elsewhere.
        #[schemars(length(max = 255))]
        pub data_dir_host_path: Option<String>,
        /// The replicas of the control plane.
        pub mgrs: Option<Daemons>,
        /// The members of its store.
        pub mons: Option<Daemons>,
        /// HOST:PORT of each replica.
        pub mon_endpoints: Option<Vec<String>>,
        /// The number of the last member of the store.
        pub mon_max_id: Option<String>,
        pub osds: Option<Devices>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }

    /// Of all devices, with every copy counted. It is updated when it has moved by a thousandth.
    pub struct Capacity {
        pub total: Option<Quantity>,
        pub used: Option<Quantity>,
        pub available: Option<Quantity>,
        pub used_percent: Option<String>,
        pub last_updated: Option<Time>,
    }

    pub struct Health {
        pub status: Option<Severity>,
        pub message: Option<String>,
        /// What is wrong, worst first.
        pub checks: Option<Vec<Check>>,
        /// When it last changed. The operator stays connected, and notices a change at once.
        pub last_checked: Option<Time>,
    }

    pub struct Check {
        pub name: String,
        pub severity: Severity,
        pub message: String,
    }

    pub struct Topology {
        #[schemars(range(min = 1, max = 9))]
        pub mon_count: u16,
        #[schemars(range(min = 1, max = 9))]
        pub mgr_count: u16,
        /// Standard, HighRedundancyESCPresent or StickyHighWaterMark.
        pub reason: Option<String>,
        pub last_promoted_at: Option<Time>,
    }

    pub struct Version {
        /// The operator's, if the cluster is to run its image.
        pub requested: Option<String>,
        /// Set while the control plane and all nodes that are online agree.
        pub running: Option<String>,
        pub upgrade_progress: Option<Progress>,
    }

    pub struct Progress {
        pub phase: Stage,
        /// The pods of this stage that run the wanted image.
        pub completed: u32,
        pub total: u32,
        pub last_transition_time: Option<Time>,
    }

    pub struct CredentialsRef {
        pub name: Option<String>,
    }

    pub struct Daemons {
        /// Those that are ready.
        pub known_to_ceph: u32,
        pub by_version: Option<Vec<Bucket>>,
    }

    pub struct Devices {
        /// Those that have been picked.
        pub desired: u32,
        /// Those that are online.
        pub known_to_ceph: u32,
        /// By the release of their node, the commonest first.
        pub by_version: Option<Vec<Bucket>>,
    }

    pub struct Bucket {
        pub version: String,
        pub count: u32,
    }
}

words! {
    pub enum Severity {
        #[serde(rename = "HEALTH_OK")]
        Ok,
        #[serde(rename = "HEALTH_WARN")]
        Warning,
        #[serde(rename = "HEALTH_ERR")]
        Error,
    }

    pub enum Stage { Completed, MonUpgrading, MgrUpgrading, MdsUpgrading, OsdUpgrading }
}
