//! SimplyblockDriver.

use crate::{
    common::{Labels, PullPolicy, ResourceRequirements, TlsProvider, Toleration, number, yes},
    names::DRIVER,
    schema::{immutable, parts, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "SimplyblockDriver")]
    #[kube(status = "SimplyblockDriverStatus", derive = "PartialEq", shortname = "sbd")]
    #[kube(doc = "The CSI driver: its controller plugin, and a node plugin on each worker.")]
    #[kube(validation = kube::core::Rule::new("self.metadata.name.size() <= 40").message("the name has at most 40 characters"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Ready", type_ = "integer", json_path = ".status.nodesReady"))]
    #[kube(printcolumn(name = "Workers", type_ = "integer", json_path = ".status.nodesTotal"))]
    #[kube(printcolumn(name = "Controller", type_ = "boolean", json_path = ".status.controllerReady"))]
    #[kube(printcolumn(name = "Driver", type_ = "string", json_path = ".spec.driverName", priority = "1"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    #[schemars(transform = immutable(&["driverName"]))]
    pub struct SimplyblockDriverSpec {
        /// Unset, it is the operator's.
        pub image: Option<String>,
        #[serde(default)]
        pub image_pull_policy: PullPolicy,
        /// What classes name as their provisioner.
        #[serde(default = "driver")]
        #[schemars(length(max = 63), pattern("^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
        pub driver_name: String,
        #[serde(default = "number::<1>")]
        #[schemars(range(min = 1))]
        pub controller_replicas: u16,
        /// The workers that can attach volumes.
        pub node_selector: Option<Labels>,
        /// For the node plugin.
        pub tolerations: Option<Vec<Toleration>>,
        pub controller_node_selector: Option<Labels>,
        pub controller_tolerations: Option<Vec<Toleration>>,
        pub controller_resources: Option<ResourceRequirements>,
        pub node_resources: Option<ResourceRequirements>,
        /// In place of those that the chart names.
        pub sidecar_images: Option<SidecarImages>,
        /// Has no meaning: the plugins are known by their certificates.
        #[serde(default)]
        pub enable_service_account_auth: bool,
        #[serde(default = "yes")]
        pub enable_volume_snapshots: bool,
        /// The plugins use mutual TLS under the control plane's authority whatever this says.
        pub tls: Option<Tls>,
        pub pnfs: Option<Pnfs>,
    }

    pub struct SidecarImages {
        pub provisioner: Option<String>,
        pub attacher: Option<String>,
        pub resizer: Option<String>,
        pub snapshotter: Option<String>,
        pub snapshot_metadata: Option<String>,
        /// It runs only if it has an image.
        pub health_monitor: Option<String>,
        pub node_driver_registrar: Option<String>,
        /// It runs only if it has an image, and needs the CRDs of csi-addons.
        pub csi_addons: Option<String>,
    }

    pub struct Tls {
        #[serde(default, rename = "enableTLS")]
        pub enable_tls: bool,
        #[serde(default, rename = "enableMutualTLS")]
        pub enable_mutual_tls: bool,
        #[serde(default)]
        pub provider: TlsProvider,
    }

    pub struct Pnfs {
        /// Lets the node plugin serve shared filesystems.
        #[serde(default, rename = "enablePNFS")]
        pub enable_pnfs: bool,
    }

    pub struct SimplyblockDriverStatus {
        pub phase: Option<Phase>,
        /// Who installed the snapshot API.
        pub snapshot_support: Option<SnapshotSupport>,
        /// Whether the CSIDriver object was there before.
        pub origin: Option<Origin>,
        /// Set if the plugins run the operator's own image.
        pub version: Option<String>,
        #[serde(default)]
        pub nodes_ready: u32,
        #[serde(default)]
        pub nodes_total: u32,
        pub controller_ready: Option<bool>,
        /// Why it is in this phase, or what it waits for.
        pub message: Option<String>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }
}

words! {
    pub enum Phase { Installing, Ready, Degraded, Unavailable }

    pub enum Origin { Created, Adopted }

    pub enum SnapshotSupport { Detected, Installed }
}

fn driver() -> String {
    DRIVER.into()
}
