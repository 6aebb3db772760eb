//! pillar-csi's five kinds, for volumes in LVM and ZFS pools that exist.

pub mod agent;
pub mod class;
pub mod protocol;
pub mod store;
pub mod volume;

pub const DRIVER: &str = "pillar-csi.bhyoo.com";
/// What the parameters of a StorageClass and the annotations of a claim begin with.
pub const PREFIX: &str = "pillar-csi.bhyoo.com/";
/// The parameter that names a PillarStorageClass.
pub const BINDING_PARAMETER: &str = "pillar-csi.bhyoo.com/storage-class";

/// As handles and capabilities write them.
pub const LVM: &str = "lvm-lv";
pub const ZFS: &str = "zfs-zvol";
pub const NVME_TCP: &str = "nvmeof-tcp";

const ONE_BACKEND: &str = "has(self.zfs) != has(self.lvm)";
