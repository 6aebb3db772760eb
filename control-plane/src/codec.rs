//! The model as keys and values.
//!
//! A value is a version byte and then postcard. Postcard has no field names, so any change to a record other than a
//! new last variant needs a new version, and a reader for the old one.

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use varve_types::ClusterId;

use crate::{
    model::{Change, Record, State},
    store::{Entry, Operation, Revision, Snapshot, StoreError},
};

const VERSION: u8 = 1;

/// Every transaction checks and rewrites this key. A decision reads many records, and this makes it conditional on all.
pub(crate) const GUARD_KEY: &str = "guard";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Guard {
    /// How often a control plane has started on this store.
    pub(crate) starts: u32,
}

#[derive(Default)]
pub(crate) struct Loaded {
    pub(crate) state: State,
    pub(crate) guard: Guard,
    pub(crate) guard_revision: Option<Revision>,
}

pub(crate) fn put_guard(guard: Guard) -> Operation {
    Operation::Put { key: GUARD_KEY.into(), value: encode(&guard) }
}

pub(crate) fn operation(cluster: ClusterId, change: &Change) -> Operation {
    match change {
        Change::Put(record) => Operation::Put { key: key(cluster, record), value: encode(&(cluster, record)) },
        Change::RemovePool(id) => Operation::Delete { key: child_key(cluster, "pool", id) },
        Change::RemoveVolume(id) => Operation::Delete { key: child_key(cluster, "volume", id) },
        Change::RemoveDrained(id) => Operation::Delete { key: child_key(cluster, "drained", id) },
        Change::RemoveSnapshot(id) => Operation::Delete { key: child_key(cluster, "snapshot", id) },
        Change::RemoveTask(id) => Operation::Delete { key: child_key(cluster, "task", id) },
        Change::RemoveBackupPolicy(name) => Operation::Delete { key: child_key(cluster, "policy", name) },
        Change::RemovePair(name) => Operation::Delete { key: child_key(cluster, "pair", name) },
        Change::RemoveReplicationPolicy(name) => Operation::Delete { key: child_key(cluster, "replication", name) },
    }
}

pub(crate) fn load(snapshot: &Snapshot) -> Result<Loaded, StoreError> {
    let mut loaded = Loaded::default();
    for entry in &snapshot.entries {
        if entry.key == GUARD_KEY {
            (loaded.guard, loaded.guard_revision) = (decode(entry)?, Some(entry.revision));
            continue;
        }
        let (cluster, record): (ClusterId, Record) = decode(entry)?;
        // A cluster's key is a prefix of its children's, so it comes first.
        let placed = match &record {
            Record::Cluster(spec) => spec.id == cluster,
            _ => loaded.state.clusters.contains_key(&cluster),
        };
        if !placed || key(cluster, &record) != entry.key {
            return Err(StoreError::Damaged { key: entry.key.clone() });
        }
        loaded.state.apply(cluster, Change::Put(record));
    }
    match loaded.state.clusters.values().find(|cluster| !cluster.is_consistent()) {
        Some(cluster) => Err(StoreError::Damaged { key: cluster_key(cluster.spec.id) }),
        None => Ok(loaded),
    }
}

fn cluster_key(cluster: ClusterId) -> String {
    format!("cluster/{cluster}")
}

fn child_key(cluster: ClusterId, kind: &str, id: &dyn std::fmt::Display) -> String {
    format!("{}/{kind}/{id}", cluster_key(cluster))
}

fn key(cluster: ClusterId, record: &Record) -> String {
    match record {
        Record::Cluster(_) => cluster_key(cluster),
        Record::Node(node) => child_key(cluster, "node", &node.id),
        Record::Device(device) => child_key(cluster, "device", &device.id),
        Record::Pool(pool) => child_key(cluster, "pool", &pool.id),
        Record::Group(group) => child_key(cluster, "group", &group.id),
        Record::Volume(volume) => child_key(cluster, "volume", &volume.id),
        Record::Snapshot(snapshot) => child_key(cluster, "snapshot", &snapshot.id),
        Record::Tombstone(id) => child_key(cluster, "tombstone", id),
        Record::Drained(id) => child_key(cluster, "drained", id),
        Record::Standing(standing) => child_key(cluster, "standing", &standing.node),
        Record::Task(task) => child_key(cluster, "task", &task.id),
        Record::Keyring(_) => child_key(cluster, "keyring", &"data"),
        Record::BackupStore(_) => child_key(cluster, "backups", &"store"),
        Record::BackupPolicy(policy) => child_key(cluster, "policy", &policy.name),
        Record::Pair(pair) => child_key(cluster, "pair", &pair.name),
        Record::ReplicationPolicy(policy) => child_key(cluster, "replication", &policy.name),
        Record::Recovery(_) => child_key(cluster, "recovery", &"state"),
        Record::ScrubbedAt(_) => child_key(cluster, "schedule", &"scrub"),
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, vec![VERSION]).expect("records are plain data")
}

fn decode<T: DeserializeOwned>(entry: &Entry) -> Result<T, StoreError> {
    match entry.value.as_slice() {
        [VERSION, body @ ..] if let Ok((value, [])) = postcard::take_from_bytes(body) => Ok(value),
        &[found, ..] if found > VERSION => Err(StoreError::NewerFormat { found, supported: VERSION }),
        _ => Err(StoreError::Damaged { key: entry.key.clone() }),
    }
}
