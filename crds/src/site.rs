//! StorageSiteDeployment.

use crate::{
    cluster::Stripe,
    common::{Condition, Labels, NAME},
    deployment::{NodeSet, Template},
    ops::discover::DeviceFilter,
    schema::{immutable, parts, requires, words},
};

fn simplyblock() -> String {
    "simplyblock".into()
}

fn site_draft() -> String {
    "site-draft".into()
}

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "StorageSiteDeployment")]
    #[kube(status = "StorageSiteDeploymentStatus", derive = "PartialEq", shortname = "ssd")]
    #[kube(doc = "Has a managed cluster discover, size and deploy its storage. Deleting it leaves the storage.")]
    #[kube(printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.cluster"))]
    #[kube(printcolumn(name = "Approved", type_ = "boolean", json_path = ".spec.approved"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["cluster", "siteNamespace", "draftName"]))]
    #[schemars(transform = requires("!oldSelf.approved || self.approved", "cannot be taken back", Some("approved")))]
    #[schemars(transform = requires("!oldSelf.approved || (has(oldSelf.discover) ? has(self.discover) && self.discover == oldSelf.discover : !has(self.discover))", "cannot be changed once it is approved", Some("discover")))]
    pub struct StorageSiteDeploymentSpec {
        /// The ManagedCluster.
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub cluster: String,
        /// The operator's namespace there.
        #[serde(default = "simplyblock")]
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub site_namespace: String,
        /// The ClusterDeploymentConfig there.
        #[serde(default = "site_draft")]
        #[schemars(length(min = 1, max = 63), pattern(NAME))]
        pub draft_name: String,
        /// A change runs another discovery, which rewrites the draft.
        pub discover: Option<Discovery>,
        /// It is written over the draft's cluster.
        pub sizing: Option<Sizing>,
        #[serde(default)]
        pub approved: bool,
    }

    /// Its fields are those of an OperatorOps's discover.
    pub struct Discovery {
        pub enable_control_plane_nodes: Option<bool>,
        #[schemars(length(max = 128), inner(length(max = 253)))]
        pub workers: Option<Vec<String>>,
        pub node_selector: Option<Labels>,
        pub enable_logical_block_devices: Option<bool>,
        pub device_filter: Option<DeviceFilter>,
    }

    /// Its fields are those of a ClusterDeploymentConfig's cluster.
    pub struct Sizing {
        #[schemars(length(min = 1, max = 55), pattern(NAME))]
        pub name: Option<String>,
        #[schemars(range(min = 1))]
        pub vcpu_count: Option<u16>,
        pub min_huge_pages_size: Option<String>,
        #[schemars(range(min = 1, max = 4096))]
        pub max_subsystem_count: Option<u16>,
        pub enable_drive_format: Option<bool>,
        pub enable_journal_device: Option<bool>,
        pub stripe: Option<Stripe>,
    }

    pub struct StorageSiteDeploymentStatus {
        pub phase: Option<Phase>,
        pub message: Option<String>,
        pub observed_generation: Option<i64>,
        /// The ManifestWork.
        pub work_name: Option<String>,
        pub draft: Option<Draft>,
        pub storage_cluster: Option<SiteCluster>,
        /// Delivered, Discovered, Approved and Ready.
        pub conditions: Option<Vec<Condition>>,
    }

    pub struct Draft {
        pub name: String,
        pub phase: Option<String>,
        pub message: Option<String>,
        pub approved: bool,
        pub cluster: Option<Template>,
        #[schemars(length(max = 64))]
        pub node_sets: Vec<NodeSet>,
        pub node_refs: Option<Vec<String>>,
    }

    pub struct SiteCluster {
        pub name: String,
        pub uuid: Option<String>,
        pub phase: Option<String>,
        pub pool: String,
        pub nodes: Vec<SiteNode>,
    }

    pub struct SiteNode {
        pub name: String,
        pub phase: Option<String>,
        pub hostname: Option<String>,
    }
}

words! {
    pub enum Phase { Pending, Discovering, Drafted, Deploying, Online, Failed }
}
