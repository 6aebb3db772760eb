//! PillarStore.

use super::ONE_BACKEND;
use crate::{
    common::{Conditions, Labels, Quantity},
    schema::{immutable, parts, requires, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "pillar-csi.bhyoo.com", version = "v1alpha1", kind = "PillarStore")]
    #[kube(status = "PillarStoreStatus", derive = "PartialEq")]
    #[kube(doc = "A volume group or a ZFS pool of a PillarAgent.")]
    #[kube(printcolumn(name = "Agent", type_ = "string", json_path = ".spec.agentRef"))]
    #[kube(printcolumn(name = "Available", type_ = "string", json_path = ".status.capacity.available"))]
    #[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"))]
    #[schemars(transform = immutable(&["agentRef", "backend.lvm.volumeGroup", "backend.zfs.pool"]))]
    pub struct PillarStoreSpec {
        #[schemars(length(min = 1, max = 253))]
        pub agent_ref: String,
        pub backend: Backend,
    }

    #[schemars(transform = requires(ONE_BACKEND, "set either zfs or lvm", None))]
    pub struct Backend {
        pub zfs: Option<Zfs>,
        pub lvm: Option<Lvm>,
    }

    pub struct Zfs {
        #[serde(default)]
        pub volume_type: VolumeType,
        #[schemars(length(min = 1, max = 127))]
        pub pool: String,
        /// It has to be the one that the agent was given.
        #[schemars(length(max = 127))]
        pub parent_dataset: Option<String>,
        /// For each new volume, such as compression or volblocksize.
        pub properties: Option<Labels>,
    }

    pub struct Lvm {
        #[schemars(length(min = 1, max = 127))]
        pub volume_group: String,
        /// It has to be the one that the agent was given.
        #[schemars(length(max = 127))]
        pub thin_pool: Option<String>,
        /// Only thin volumes have snapshots. They need a thinPool.
        #[serde(default)]
        pub provisioning_mode: Provisioning,
    }

    #[schemars(transform = requires(ONE_BACKEND, "set either zfs or lvm", None))]
    pub struct BackendOverrides {
        pub zfs: Option<ZfsOverrides>,
        pub lvm: Option<LvmOverrides>,
    }

    pub struct ZfsOverrides {
        /// Each takes the place of the one with its key.
        pub properties: Option<Labels>,
    }

    pub struct LvmOverrides {
        pub provisioning_mode: Option<Provisioning>,
    }

    pub struct PillarStoreStatus {
        pub capacity: Option<Capacity>,
        /// AgentReady, PoolDiscovered, BackendSupported and Ready.
        pub conditions: Conditions,
    }

    pub struct Capacity {
        pub total: Option<Quantity>,
        pub available: Option<Quantity>,
        pub used: Option<Quantity>,
    }
}

words! {
    #[serde(rename_all = "lowercase")]
    pub enum VolumeType { Zvol }

    #[serde(rename_all = "lowercase")]
    pub enum Provisioning { Linear, Thin }
}

impl Backend {
    /// [`super::LVM`] or [`super::ZFS`].
    pub fn token(&self) -> &'static str {
        if self.zfs.is_some() { super::ZFS } else { super::LVM }
    }

    pub fn pool(&self) -> &str {
        self.zfs.as_ref().map(|it| &*it.pool).or(self.lvm.as_ref().map(|it| &*it.volume_group)).unwrap_or_default()
    }

    /// Where in the pool its volumes are: the parent dataset, or the thin pool. It may be empty.
    pub fn place(&self) -> &str {
        let (zfs, lvm) = (self.zfs.as_ref(), self.lvm.as_ref());
        let place = zfs.and_then(|it| it.parent_dataset.as_deref()).or(lvm.and_then(|it| it.thin_pool.as_deref()));
        place.unwrap_or_default().trim_matches('/')
    }

    /// The error begins with the path of its field.
    pub fn apply(&mut self, overrides: BackendOverrides) -> Result<(), String> {
        match (overrides.zfs, overrides.lvm, &mut self.zfs, &mut self.lvm) {
            (Some(more), None, Some(zfs), _) => {
                for (key, value) in more.properties.into_iter().flatten() {
                    zfs.properties.get_or_insert_default().insert(key, value);
                }
            }
            (None, Some(more), _, Some(lvm)) => {
                lvm.provisioning_mode = more.provisioning_mode.unwrap_or(lvm.provisioning_mode)
            }
            (Some(_), None, ..) => return Err("zfs: the store's backend is lvm".into()),
            (None, Some(_), ..) => return Err("lvm: the store's backend is zfs".into()),
            _ => return Err("zfs, lvm: set exactly one".into()),
        }
        self.check()
    }

    /// Likewise.
    pub fn check(&self) -> Result<(), String> {
        let is_thin = self.lvm.as_ref().is_some_and(|lvm| lvm.provisioning_mode == Provisioning::Thin);
        if is_thin && self.place().is_empty() {
            return Err("lvm.provisioningMode: thin needs a store with a thinPool".into());
        }
        Ok(())
    }
}
