//! The names, labels and annotations that users' manifests rely on, and those that Varve's own parts share.

use uuid::Uuid;

pub const CONTROL_PLANE: &str = "simplyblock";
pub const DRIVER: &str = "csi.simplyblock.io";

/// These three together assign a StorageClass to a pool.
pub const NAMESPACE_LABEL: &str = "storage.simplyblock.io/namespace";
pub const CLUSTER_LABEL: &str = "storage.simplyblock.io/cluster";
pub const POOL_LABEL: &str = "storage.simplyblock.io/pool";
/// What the annotations on a claim begin with.
pub const CLAIM_PREFIX: &str = "storage.simplyblock.io/";

/// On a claim: the StorageNode that is to serve it.
pub const PIN_ANNOTATION: &str = "storage.simplyblock.io/selected-storage-node";
/// On a claim or a class: the ReplicationPolicy.
pub const REPLICATION_ANNOTATION: &str = "storage.simplyblock.io/replication-policy";
/// On a claim. Those of one namespace with one value are replicated as of one moment.
pub const GROUP_LABEL: &str = "storage.simplyblock.io/consistency-group";
/// On a discovery: it may replace a draft of its name that is not approved.
pub const REWRITES_DRAFT: &str = "varve.io/rewrites-draft";
/// On a PersistentVolume: the operation that has the lock on it.
pub const LOCK_ANNOTATION: &str = "storage.simplyblock.io/active-ops";
/// On a StorageNode: further blank devices for it to take, with commas between.
pub const ADDED_DEVICES_ANNOTATION: &str = "varve.io/added-devices";
/// On that of an ElasticCluster: the `attachment` of each BlockDevice that it may take while that is blank.
pub const PICKED_ANNOTATION: &str = "varve.io/picked-attachments";

/// On what an ElasticCluster has been expanded into: its name.
pub const ELASTIC_LABEL: &str = "varve.io/elastic-cluster";

/// The topology key whose value is the worker's name. The kubelet makes it a label once the node plugin has registered.
pub const WORKER_KEY: &str = "topology.varve.io/worker";

pub const VOLUME_ID_LABEL: &str = "varve.io/volume-id";

/// What the NQN of a worker begins with. Its name follows.
pub const HOST_PREFIX: &str = "nqn.2026-01.io.varve:worker:";
/// The value of [`allowed_label`].
pub const ALLOWED: &str = "allowed";

/// The key of the label that a pool's allowed workers have.
pub fn allowed_label(pool: &str) -> String {
    format!("allowed.varve.io/{pool}")
}

pub fn default_pool(cluster: &str) -> String {
    format!("{cluster}-default")
}

pub fn default_class(namespace: &str, cluster: &str) -> String {
    format!("simplyblock-{namespace}-{cluster}")
}

/// The same for the same text, and otherwise different.
pub fn fingerprint(text: &str) -> Uuid {
    Uuid::new_v5(&Uuid::NAMESPACE_OID, text.as_bytes())
}

/// The name itself if an object may have it, and otherwise one that is like it and stands for no other.
pub fn object_name(name: &str) -> String {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if name.len() <= 253
        && name.starts_with(is_plain)
        && name.ends_with(is_plain)
        && name.chars().all(|c| is_plain(c) || c == '-')
    {
        return name.into();
    }
    let like: String = name.to_ascii_lowercase().chars().filter(|c| is_plain(*c)).take(40).collect();
    format!("{like}x.{}", fingerprint(name).simple())
}

#[cfg(test)]
mod tests {
    use super::object_name;

    #[test]
    fn any_name_gets_an_object_name_of_its_own() {
        assert_eq!(object_name("pvc-0a"), "pvc-0a");
        let names = ["Data", "data_", "data-", "d.a.t.a", "", "é", &"a".repeat(300)].map(object_name);
        assert!(names.iter().all(|name| name.len() < 80 && name.contains("x.")), "{names:?}");
        assert_eq!(names.iter().collect::<std::collections::BTreeSet<_>>().len(), names.len());
    }
}
