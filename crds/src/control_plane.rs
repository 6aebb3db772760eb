//! ControlPlane.

use crate::{
    common::{
        Labels, PullPolicy, ResourceRequirements, SecretRef, Step, Time, TlsProvider, Toleration, URL, number, yes,
    },
    schema::{immutable, parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "storage.simplyblock.io", version = "v1alpha2", namespaced, kind = "ControlPlane")]
    #[kube(status = "ControlPlaneStatus", derive = "PartialEq")]
    #[kube(doc = "The control plane of the storage clusters in this namespace.")]
    #[kube(validation = kube::core::Rule::new("self.metadata.name == 'simplyblock'").message("a ControlPlane is named simplyblock"))]
    #[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
    #[kube(printcolumn(name = "Version", type_ = "string", json_path = ".status.version"))]
    #[kube(printcolumn(name = "Endpoint", type_ = "string", json_path = ".status.endpoint", priority = "1"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
    pub struct ControlPlaneSpec {
        /// Where the control plane runs.
        pub source: Source,
    }

    #[schemars(transform = requires("has(self.local) != has(self.managed)", "set either local or managed", None))]
    #[schemars(transform = requires(
        "has(self.local) == has(oldSelf.local)",
        "cannot change between local and managed, since the volumes are on record in the present one",
        None,
    ))]
    pub struct Source {
        /// The operator installs it.
        pub local: Option<Local>,
        /// It runs elsewhere.
        pub managed: Option<Managed>,
    }

    #[schemars(transform = requires(
        "(self.replicas == 1) == (oldSelf.replicas == 1)",
        "cannot change between one and several, which keep their records in different stores",
        Some("replicas"),
    ))]
    #[schemars(transform = immutable(&["foundationDB.replicas", "foundationDB.storageClassName", "tls.provider"]))]
    pub struct Local {
        /// Varve's image. Storage nodes run it too, unless their cluster names another.
        pub image: String,
        #[serde(default = "if_not_present")]
        pub image_pull_policy: PullPolicy,
        /// The store: etcd's members, or with one replica the volume of its embedded store.
        #[serde(rename = "foundationDB")]
        pub foundation_db: Option<Store>,
        /// One replica has an embedded store. Several share an etcd, which the operator installs.
        #[serde(default = "number::<2>")]
        #[schemars(range(min = 1, max = 9))]
        pub replicas: u16,
        pub resources: Option<ResourceRequirements>,
        /// For the replicas and for etcd.
        pub tolerations: Option<Vec<Toleration>>,
        /// For the replicas, and for etcd unless it has its own.
        pub node_selector: Option<Labels>,
        /// Every connection uses mutual TLS.
        #[serde(default = "usual_tls")]
        pub tls: Tls,
        /// Has no meaning: callers are known by their certificates.
        pub admin_token_secret_ref: Option<SecretRef>,
        /// Has no meaning: Varve sets up no Graylog or OpenSearch.
        pub observability: Option<Observability>,
    }

    pub struct Store {
        /// The number of etcd's members.
        #[serde(default = "number::<3>")]
        #[schemars(range(min = 1, max = 9))]
        pub replicas: u16,
        /// A class that is not Varve's. Without one, each member has a folder on the worker where it first ran.
        pub storage_class_name: Option<String>,
        pub resources: Option<ResourceRequirements>,
        /// The workers that may hold the store.
        pub node_selector: Option<Labels>,
    }

    pub struct Tls {
        /// TLS is used whatever this says.
        #[serde(rename = "enableTLS", default = "yes")]
        pub enable_tls: bool,
        /// Client certificates are required whatever this says.
        #[serde(rename = "enableMutualTLS", default = "yes")]
        pub enable_mutual_tls: bool,
        /// With cert-manager, the authority comes from the issuer that the chart names, or else from the operator.
        /// With OpenShift, the replicas serve with a certificate from its service CA.
        #[serde(default)]
        pub provider: TlsProvider,
    }

    #[schemars(transform = requires(
        "!self.?enableMonitoring.orValue(false) || has(self.secretRef)",
        "is required with enableMonitoring",
        Some("secretRef"),
    ))]
    pub struct Observability {
        pub enable_monitoring: Option<bool>,
        pub secret_ref: Option<SecretRef>,
    }

    pub struct Managed {
        /// https://HOST:PORT. The annotation varve.io/endpoints lists further replicas, with commas between.
        #[schemars(pattern(URL))]
        pub endpoint: String,
        /// Holds the control plane's authority as ca.crt and ca.key, from which the operator issues identities.
        pub credentials_secret_ref: Option<SecretRef>,
        /// Holds, as ca.crt, further authorities that the control plane's own certificate may come from.
        pub ca_bundle_secret_ref: Option<SecretRef>,
        /// The image of storage nodes whose cluster names none. Unset, it is the operator's.
        pub storage_node_image: Option<String>,
    }

    pub struct ControlPlaneStatus {
        pub phase: Option<Phase>,
        /// Set while it is being installed.
        pub step: Option<Step>,
        /// The URL of its first replica.
        pub endpoint: Option<String>,
        pub version: Option<String>,
        /// When the phase last changed. The operator stays connected, and notices a change at once.
        pub last_checked: Option<Time>,
        /// The workloads that the operator has installed.
        pub components: Option<Vec<Component>>,
        /// The operation that has the lock on it.
        pub active_ops_ref: Option<String>,
        /// Why it is in this phase, or what it waits for.
        pub message: Option<String>,
        /// The generation of the spec that this status answers.
        pub observed_generation: Option<i64>,
    }

    pub struct Component {
        pub name: String,
        pub desired: Option<u32>,
        pub ready: Option<u32>,
        /// Whether the control plane stops without it.
        pub essential: Option<bool>,
    }
}

words! {
    pub enum Phase { Installing, Available, Degraded, Unavailable }
}

fn if_not_present() -> PullPolicy {
    PullPolicy::IfNotPresent
}

fn usual_tls() -> Tls {
    Tls { enable_tls: true, enable_mutual_tls: true, provider: TlsProvider::CertManager }
}
