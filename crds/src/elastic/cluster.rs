//! ElasticCluster.

use super::status::ElasticClusterStatus;
use crate::{
    common::LabelSelector,
    schema::{immutable, parts, requires, words},
};

const CIDR: &str = r"^([0-9]{1,3}\.){3}[0-9]{1,3}\/[0-9]{1,2}$";
const MOUNT: &str = "^[a-zA-Z0-9._-]+$";

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.deckhouse.io", version = "v1alpha1", namespaced, kind = "ElasticCluster")]
    #[kube(status = "ElasticClusterStatus", derive = "PartialEq", shortname = "ec")]
    #[kube(doc = "A storage cluster of whichever workers and unused disks two selectors pick.")]
    #[kube(validation = kube::core::Rule::new("self.metadata.name.matches('^[a-z0-9-]{1,30}$')").message("the name has at most 30 characters, and no dot"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Health", type_ = "string", json_path = ".status.health.status"))]
    #[kube(printcolumn(name = "Devices", type_ = "integer", json_path = ".status.osds.knownToCeph"))]
    #[kube(printcolumn(name = "Used%", type_ = "string", json_path = ".status.capacity.usedPercent"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"))]
    #[schemars(transform = immutable(&["network", "storage.encrypted", "storage.encryptionKeyStore"]))]
    pub struct ElasticClusterSpec {
        /// Unset, each node uses its worker's address for everything.
        pub network: Option<Network>,
        pub storage: Storage,
    }

    pub struct Network {
        /// The workers' subnets in which hosts reach the nodes.
        #[schemars(length(min = 1, max = 64), inner(length(min = 9, max = 18), pattern(CIDR)))]
        pub public: Vec<String>,
        /// Those in which the nodes reach each other. They may be the same.
        #[schemars(length(min = 1, max = 64), inner(length(min = 9, max = 18), pattern(CIDR)))]
        pub cluster: Vec<String>,
    }

    #[schemars(transform = requires("self.encrypted || !self.?keyRotation.?enabled.orValue(false)", "requires encrypted", Some("keyRotation")))]
    pub struct Storage {
        /// The workers that may store data. {} is all of them.
        pub node_selector: LabelSelector,
        /// The BlockDevices of those to take, if they are consumable. {} is all of them, also those that come later.
        pub block_device_selector: LabelSelector,
        /// Every volume is encrypted.
        #[serde(default)]
        pub encrypted: bool,
        /// Where the key that wraps the volumes' keys is. Unset, it is in the Secret varve-keys.
        pub encryption_key_store: Option<KeyStore>,
        /// Replaces that key on a schedule. No data is rewritten.
        pub key_rotation: Option<KeyRotation>,
    }

    #[schemars(transform = requires(
        "has(self.stronghold) == (self.type == 'Stronghold')",
        "is required with the type Stronghold, and refused with any other",
        Some("stronghold"),
    ))]
    pub struct KeyStore {
        #[serde(default)]
        pub r#type: KeyStoreType,
        /// Any store with Vault's API.
        pub stronghold: Option<Stronghold>,
    }

    pub struct Stronghold {
        /// As the control plane's pods reach it.
        #[schemars(length(min = 8, max = 253), pattern("^https?://[a-zA-Z0-9._-]+(:[0-9]{1,5})?/?$"))]
        pub address: String,
        /// The mount of its Kubernetes auth method.
        #[serde(default = "local_kubernetes")]
        #[schemars(length(min = 1, max = 128), pattern(MOUNT))]
        pub auth_mount_path: String,
        /// A Secret in this namespace, whose entry `cert` has the store's authority.
        #[schemars(length(max = 253))]
        pub ca_cert_secret_name: Option<String>,
        /// Accepts any certificate, so that whoever is on the path can have the keys.
        #[serde(rename = "insecureSkipTLSVerify")]
        pub insecure_skip_tls_verify: Option<bool>,
        /// The mount of its KV version 2 engine.
        #[schemars(length(min = 1, max = 128), pattern(MOUNT))]
        pub kv_path: String,
        /// It has to be bound to the service account varve-control-plane.
        #[schemars(length(min = 1, max = 128))]
        pub role: String,
    }

    pub struct KeyRotation {
        #[serde(default)]
        pub enabled: bool,
        /// A cron expression in UTC, or a word such as @monthly. Weekly if unset.
        #[schemars(length(min = 1, max = 64))]
        pub schedule: Option<String>,
    }
}

words! {
    pub enum KeyStoreType { KubernetesSecret, Stronghold }
}

fn local_kubernetes() -> String {
    "kubernetes_local".into()
}

impl ElasticClusterSpec {
    /// Unless nothing is encrypted.
    pub fn stronghold(&self) -> Option<&Stronghold> {
        self.storage.encryption_key_store.as_ref()?.stronghold.as_ref().filter(|_| self.storage.encrypted)
    }
}
