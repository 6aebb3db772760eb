//! The bounds on everything that crosses the API. The message sizes follow from the counts.

pub const MAX_NAME_BYTES: usize = 128;
/// The NVMe specification's limit.
pub const MAX_NQN_BYTES: usize = 223;
/// Paths and reasons in a node's report. Longer ones are cut, since refusing them would take the node offline.
pub const MAX_TEXT_BYTES: usize = 1024;
pub const MAX_ROOT_BYTES: usize = 256 << 10;
pub const MIN_VOLUME_BYTES: u64 = 1 << 20;

pub const MAX_CLUSTERS: usize = 256;
pub const MAX_NODES: usize = 1024;
pub const MAX_DEVICES: usize = 4096;
pub const MAX_GROUPS: usize = 65_536;
pub const MAX_POOLS: usize = 1024;
pub const MAX_VOLUMES: usize = 24_576;
pub const MAX_SNAPSHOTS: usize = 65_536;

pub const MAX_DEVICES_PER_NODE: usize = 64;
pub const MAX_STOP_REASONS: usize = 16;
pub const MAX_VOLUMES_PER_HEAD: usize = 4096;
pub const MAX_SNAPSHOTS_PER_VOLUME: usize = 256;
pub const MAX_GROUP_VOLUMES: usize = 32;
/// How many volumes' segments a clone may read beside its own.
pub const MAX_CLONE_DEPTH: usize = 16;
/// That a volume's head has not confirmed. The volume's deletion may add one more.
pub const MAX_ORDERS: usize = 64;
pub const MAX_HOSTS_PER_VOLUME: usize = 32;
/// Over all the volumes of a shared subsystem. Each node has 63 controller ids in one.
pub const MAX_HOSTS_PER_SUBSYSTEM: usize = 60;
pub const MAX_ALLOWED_HOSTS: usize = 512;
/// The head, two standbys, and room for those added by a migration or while all the others are away.
pub const MAX_EXPORTS: usize = 6;
/// Operators' tasks are refused beyond this. Repairs, one to a device at most, are not.
pub const MAX_RUNNING_TASKS: usize = 1024;
pub const MAX_FINISHED_TASKS: usize = 100;
pub const MAX_EVENTS: usize = 1000;

/// Of each kind: backup policies, pairs and replication policies.
pub const MAX_POLICIES: usize = 256;
pub const MAX_POLICIES_PER_VOLUME: usize = 8;
/// Rounds that a replica keeps.
pub const MAX_RETENTION: u32 = 32;
pub const MAX_LABELS: usize = 16;
/// Of a volume's keys and values together.
pub const MAX_LABEL_BYTES: usize = 4096;

/// Volumes, snapshots or groups in one page of a list.
pub const PAGE_ITEMS: usize = 500;

pub const MAX_ADMIN_REQUEST_BYTES: usize = 128 << 10;
/// Fits a report in which every device holds every volume.
pub const MAX_NODE_REQUEST_BYTES: usize = 32 << 20;
/// Fits a desired state with every group, and a full head whose volumes have 16 hosts with the longest NQNs each.
pub const MAX_RESPONSE_BYTES: usize = 64 << 20;
