//! PillarAgent.

use crate::{
    common::{Conditions, Quantity},
    schema::{immutable, parts, requires, words},
};

pub const USUAL_PORT: u16 = 9500;

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "pillar-csi.bhyoo.com", version = "v1alpha1", kind = "PillarAgent")]
    #[kube(status = "PillarAgentStatus", derive = "PartialEq")]
    #[kube(doc = "A machine with LVM or ZFS pools, and the agent that exports their volumes.")]
    #[kube(printcolumn(name = "Address", type_ = "string", json_path = ".status.resolvedAddress"))]
    #[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"))]
    #[schemars(transform = requires("has(self.nodeRef) != has(self.external)", "set either nodeRef or external", None))]
    #[schemars(transform = immutable(&["nodeRef.name", "external"]))]
    pub struct PillarAgentSpec {
        /// A worker, on which the operator runs the agent.
        pub node_ref: Option<NodeRef>,
        /// A machine outside the cluster, on which you run it.
        pub external: Option<External>,
    }

    pub struct NodeRef {
        #[schemars(length(min = 1, max = 253))]
        pub name: String,
        /// Which of the worker's addresses to use.
        #[serde(default)]
        pub address_type: AddressType,
        /// A CIDR that picks among those.
        #[schemars(length(max = 43))]
        pub address_selector: Option<String>,
        /// For the agent's gRPC. Unset, it is 9500.
        #[schemars(range(min = 1))]
        pub port: Option<u16>,
    }

    pub struct External {
        /// An IP address that the machine itself has, or a name for one.
        #[schemars(length(min = 1, max = 253))]
        pub address: String,
        /// For the agent's gRPC.
        #[schemars(range(min = 1))]
        pub port: u16,
    }

    pub struct PillarAgentStatus {
        /// IP:PORT of the agent. New volumes are exported on that IP.
        pub resolved_address: Option<String>,
        pub agent_version: Option<String>,
        pub capabilities: Option<Capabilities>,
        /// Those of its configured pools that the agent has found.
        pub discovered_pools: Option<Vec<DiscoveredPool>>,
        /// NodeExists, AgentConnected, ExportsReady and Ready.
        pub conditions: Conditions,
    }

    pub struct Capabilities {
        /// lvm-lv and zfs-zvol.
        pub backends: Option<Vec<String>>,
        /// nvmeof-tcp.
        pub protocols: Option<Vec<String>>,
    }

    pub struct DiscoveredPool {
        pub name: String,
        /// lvm or zfs.
        pub r#type: String,
        /// For a volume group with a thin pool, these two are the thin pool's.
        pub total: Option<Quantity>,
        pub available: Option<Quantity>,
        /// The dataset of a ZFS pool in which the agent makes volumes.
        pub parent_dataset: Option<String>,
        /// The thin pool of a volume group in which it does.
        pub thin_pool: Option<String>,
    }
}

words! {
    pub enum AddressType { InternalIP, ExternalIP }
}
