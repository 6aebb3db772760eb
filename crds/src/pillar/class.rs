//! PillarStorageClass.

use super::{protocol::ProtocolOverrides, store::BackendOverrides, volume::Resolved};
use crate::{
    common::Conditions,
    filesystem::Filesystem,
    schema::{immutable, parts, words},
};

parts! {
    #[derive(kube::CustomResource)]
    #[kube(group = "pillar-csi.bhyoo.com", version = "v1alpha1", kind = "PillarStorageClass", plural = "pillarstorageclasses")]
    #[kube(status = "PillarStorageClassStatus", derive = "PartialEq")]
    #[kube(doc = "A PillarStore and a PillarProtocol, as a StorageClass.")]
    #[kube(printcolumn(name = "Store", type_ = "string", json_path = ".spec.storeRef"))]
    #[kube(printcolumn(name = "Protocol", type_ = "string", json_path = ".spec.protocolRef"))]
    #[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
    #[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].message"))]
    #[schemars(transform = immutable(&["storeRef", "protocolRef", "storageClass.name"]))]
    pub struct PillarStorageClassSpec {
        #[schemars(length(min = 1, max = 253))]
        pub store_ref: String,
        #[schemars(length(min = 1, max = 253))]
        pub protocol_ref: String,
        /// The StorageClass is made anew when this or mountOptions change.
        pub storage_class: Option<Template>,
        pub filesystem: Option<FilesystemConfig>,
        /// Of the store and the protocol, for volumes that are made from now on.
        pub overrides: Option<Overrides>,
    }

    pub struct Template {
        /// Unset, it is this resource's.
        #[schemars(length(min = 1, max = 253), pattern(crate::common::NAME))]
        pub name: Option<String>,
        #[serde(default)]
        pub reclaim_policy: ReclaimPolicy,
        #[serde(default)]
        pub volume_binding_mode: BindingMode,
        /// Unset, it is true: every backend grows volumes that are in use.
        pub allow_volume_expansion: Option<bool>,
    }

    /// A list that is left out is inherited from the layer below, and an empty one clears it.
    pub struct FilesystemConfig {
        #[schemars(extend("default" = "ext4"))]
        pub fs_type: Option<Filesystem>,
        /// Flags that shape a new filesystem, and their values. No shell sees them.
        #[schemars(length(max = 64), inner(length(max = 256)))]
        pub mkfs_options: Option<Vec<String>>,
        #[schemars(length(max = 64), inner(length(max = 256)))]
        pub mount_options: Option<Vec<String>>,
    }

    pub struct Overrides {
        pub backend: Option<BackendOverrides>,
        pub protocol: Option<ProtocolOverrides>,
    }

    pub struct PillarStorageClassStatus {
        pub storage_class_name: Option<String>,
        /// StoreReady, ProtocolValid, Compatible, StorageClassCreated and Ready.
        pub conditions: Conditions,
    }
}

words! {
    pub enum ReclaimPolicy { Delete, Retain }

    pub enum BindingMode { Immediate, WaitForFirstConsumer }
}

impl FilesystemConfig {
    pub fn kind(&self) -> Filesystem {
        self.fs_type.unwrap_or(Filesystem::USUAL)
    }

    pub fn apply(&mut self, above: Self) {
        self.fs_type = above.fs_type.or(self.fs_type);
        self.mkfs_options = above.mkfs_options.or(self.mkfs_options.take());
        self.mount_options = above.mount_options.or(self.mount_options.take());
    }

    /// Separated by spaces. The error begins with the path of its field.
    pub fn checked_mkfs_options(&self) -> Result<String, String> {
        let options = self.mkfs_options.as_deref().unwrap_or_default();
        if let Some(option) = options.iter().find(|it| it.is_empty() || it.contains(char::is_whitespace)) {
            return Err(format!("mkfsOptions has {option:.100?}: each entry is one argument, without spaces"));
        }
        let options = options.join(" ");
        Ok(self.kind().mkfs_arguments(&options).map_err(|why| format!("mkfsOptions has {why}"))?.join(" "))
    }
}

impl PillarStorageClassSpec {
    /// Lays its settings over those of its store and its protocol. The error begins with the path of its field.
    pub fn apply_to(&self, resolved: &mut Resolved) -> Result<(), String> {
        let Overrides { backend, protocol } = self.overrides.clone().unwrap_or_default();
        backend
            .map_or(Ok(()), |it| resolved.backend.apply(it))
            .map_err(|why| format!("spec.overrides.backend.{why}"))?;
        protocol
            .map_or(Ok(()), |it| resolved.protocol.apply(it))
            .map_err(|why| format!("spec.overrides.protocol.{why}"))?;
        let filesystem = resolved.filesystem.get_or_insert_default();
        filesystem.apply(self.filesystem.clone().unwrap_or_default());
        filesystem.checked_mkfs_options().map(drop).map_err(|why| format!("spec.filesystem.{why}"))
    }
}
