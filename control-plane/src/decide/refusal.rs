//! Every reason for which a decision changes nothing.

use varve_proto::{
    limits::{MAX_GROUP_VOLUMES, MAX_LABEL_BYTES, MAX_LABELS, MAX_RETENTION, MAX_VOLUMES_PER_HEAD, MIN_VOLUME_BYTES},
    names::NameError,
};
use varve_types::{DeviceId, Epoch, Scheme, VolumeId, size::human};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Name(#[from] NameError),
    #[error("a volume has {} MiB to 1 PiB, not {bytes} bytes", MIN_VOLUME_BYTES >> 20)]
    Size { bytes: u64 },
    #[error("the repair grace is at least one second")]
    NoGrace,
    #[error("the thresholds are from 1 to 100 percent, the warning no higher than the critical one")]
    Thresholds,
    #[error("the most volumes on a node are from 1 to {MAX_VOLUMES_PER_HEAD}")]
    VolumesPerNode,
    #[error("scheme {scheme} allows a minimum of 1 to {} copies, not {asked}", scheme.parity() + 1)]
    MinCopies { scheme: Scheme, asked: u32 },
    #[error("a sector has 4096 or 512 bytes, not {0}")]
    Sector(u32),
    #[error("the address of the Vault will not do: {0}")]
    VaultUrl(&'static str),
    #[error("the schedule is not a cron expression such as \"0 3 * * 0\": {0}")]
    Schedule(String),

    #[error(transparent)]
    Retention(#[from] varve_backup::retention::ScheduleError),
    #[error("a volume has at most {MAX_LABELS} labels, of {MAX_LABEL_BYTES} bytes in all, without control characters")]
    Labels,
    #[error("a replication policy has an interval of a second or more, and keeps 2 to {MAX_RETENTION} rounds")]
    Cadence,

    #[error("there is no {kind} named {name}")]
    NotFound { kind: &'static str, name: String },
    #[error("there is no volume with id {0}")]
    UnknownVolume(VolumeId),
    #[error("there is no device with id {0}")]
    UnknownDevice(DeviceId),
    #[error("there is no task {0}")]
    UnknownTask(u64),
    #[error("{kind} {name} already exists, with {differs}")]
    Exists { kind: &'static str, name: String, differs: String },
    #[error("the limit of {limit} {what} is reached")]
    Limit { what: &'static str, limit: usize },

    #[error("there is no cluster yet: create one")]
    NoCluster,
    #[error("there are {0} clusters: name one")]
    AmbiguousCluster(usize),
    #[error("the default pool cannot be deleted")]
    DefaultPool,
    #[error("pool {name} still has {volumes} volume(s), counting deleted ones whose snapshots or clones remain")]
    PoolInUse { name: String, volumes: usize },
    #[error("pool {name} allows volumes of up to {}, not {}", human(*limit), human(*asked))]
    VolumeOverLimit { name: String, limit: u64, asked: u64 },
    #[error("pool {name} has a capacity of {} and uses {}, so {} more do not fit", human(*limit), human(*used), human(*asked))]
    PoolOverLimit { name: String, limit: u64, used: u64, asked: u64 },
    #[error("pool {name} allows {allowed} host(s), and {host} is not one of them")]
    HostNotAllowed { name: String, allowed: usize, host: String },
    #[error(
        "that key store lacks the wrapping keys of {0} encrypted volume(s), or cannot be reached: copy them there first"
    )]
    KeyStoreInUse(usize),
    #[error("the wrapping key was replaced meanwhile: try again")]
    NeedsKey,
    #[error("scheme {scheme} needs {needed} failure domain(s) with a device, and the cluster has {present}")]
    TooFewDomains { scheme: Scheme, needed: usize, present: usize },
    #[error("no node that could serve the volume is online")]
    NoHead,
    #[error("volume {name} has {present} bytes and cannot shrink to {asked}")]
    Shrink { name: String, present: u64, asked: u64 },
    #[error("volume {name} is published to {hosts} host(s): unpublish it first, or force the deletion")]
    Published { name: String, hosts: usize },
    #[error("id {0} belongs to another volume, or to one that was deleted")]
    IdTaken(VolumeId),
    #[error("volume {name} is at generation {present}, so this call of generation {asked} comes too late")]
    Outdated { name: String, present: u64, asked: u64 },
    #[error("volume {0} is on record as formatted")]
    Formatted(String),
    #[error("volume {name} is not published to {host}")]
    NotPublished { name: String, host: String },
    #[error("volume {0} has no parity, so it stays on the node that has its data")]
    Immovable(String),
    #[error("node {name} cannot take a volume: it is {why}")]
    NodeUnfit { name: String, why: &'static str },
    #[error("node {0} is drained: resume the node")]
    NodeDrained(String),
    #[error("node {name} cannot be stopped now: {why}")]
    Needed { name: String, why: String },
    #[error("task {0} is another scrub: wait for it, or cancel it")]
    Scrubbing(u64),
    #[error("task {task} is moving volume {name} to another node: wait for it, or cancel it")]
    Migrating { name: String, task: u64 },

    #[error("a clone has at least the {least} bytes of its source, not {asked}")]
    SmallerThanSource { least: u64, asked: u64 },
    #[error("a group has 1 to {MAX_GROUP_VOLUMES} volumes, each named once")]
    GroupMembers,
    #[error("snapshot {name} {why}")]
    SnapshotUnfit { name: String, why: String },
    #[error("volume {name} {why}")]
    VolumeUnfit { name: String, why: String },
    #[error("task {0} cannot be cancelled: change the volume's scheme back instead")]
    Irrevocable(u64),

    #[error("the cluster has no backup store: set one")]
    NoStore,
    #[error("{kind} {name} is in use by {by}")]
    InUse { kind: &'static str, name: String, by: String },
    #[error("the cluster is being recovered: finish that with `varve recover`")]
    Recovering,
    #[error("the cluster cannot be recovered yet: {0}")]
    NotRecoverable(String),

    #[error("this node is not the assigned head of volume {0}")]
    NotHead(String),
    #[error("the journal needs online devices in {needed} failure domain(s), and has them in {online}")]
    NoQuorum { needed: usize, online: usize },
    #[error("epoch {asked} is not this node's highest grant: the highest granted is {highest}")]
    Superseded { asked: Epoch, highest: Epoch },
    #[error("the last activated epoch is {activated}, not {asked}")]
    NotActivated { asked: Epoch, activated: Epoch },
    #[error("epoch {0} was closed with a different root")]
    OtherRoot(Epoch),
    #[error("a root of {bytes} bytes is over the limit of {limit}")]
    RootTooLarge { bytes: usize, limit: usize },
}
