//! What volumes, snapshots and workers are called, on each side of the driver.

use tonic::Status;
use varve_crds::{
    names::{HOST_PREFIX, object_name},
    nfs_export::is_server_nqn,
};
pub use varve_proto::handle::Handle;
use varve_proto::{
    limits::MAX_NAME_BYTES,
    names::{check_distinct_name, check_name, check_nqn},
    v1,
};
use varve_types::{ClusterId, VolumeId};

use crate::required;

/// The UUID that a worker's kernel knows the volume by, for a handle of a cluster or of a pillar agent.
pub(crate) fn identity_of(volume_id: &str) -> Result<VolumeId, Status> {
    match crate::pillar::Handle::parse(volume_id) {
        Ok(_) => Ok(crate::pillar::export::identity(volume_id)),
        Err(_) => Ok(Handle::parse(volume_id)?.volume),
    }
}

/// For the calls that follow `LocateVolume`.
pub(crate) fn request_for(copy: &v1::Volume) -> v1::GetVolumeRequest {
    v1::GetVolumeRequest { cluster: copy.cluster_id.clone(), name: copy.id.clone() }
}

/// The id in CSI of a snapshot, whose key is its id, or of a group, whose key is its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SnapshotHandle {
    pub(crate) cluster: String,
    pub(crate) key: String,
}

impl SnapshotHandle {
    /// Text of another form names one that cannot exist, so that is NOT_FOUND.
    pub(crate) fn parse(field: &str, text: &str) -> Result<Self, Status> {
        let is_valid =
            |(cluster, key): &(&str, &str)| cluster.parse::<ClusterId>().is_ok() && check_name("key", key).is_ok();
        let parts = required(field, text)?.split_once(':').filter(is_valid);
        let unknown = || Status::not_found(format!("{text:.200} is not a handle of the form CLUSTER:SNAPSHOT"));
        parts.map(|(cluster, key)| Self { cluster: cluster.into(), key: key.into() }).ok_or_else(unknown)
    }

    pub(crate) fn text(cluster: &str, key: &str) -> String {
        format!("{cluster}:{key}")
    }

    pub(crate) fn request(self) -> v1::SnapshotRequest {
        v1::SnapshotRequest { cluster: self.cluster, name: self.key }
    }
}

/// What the control plane calls a volume, snapshot or group. CSI allows names that it does not.
pub(crate) fn stored_name(name: &str) -> String {
    // A group's snapshots have a number added to its name.
    let is_usable = check_distinct_name("object", name).is_ok() && name.len() <= MAX_NAME_BYTES - 3;
    if is_usable { name.into() } else { object_name(&format!("{name}_")) }
}

/// It follows from the name, since cloned machines often share their /etc/nvme/hostnqn.
pub fn host_nqn(worker: &str) -> Result<String, Status> {
    let nqn = format!("{HOST_PREFIX}{}", required("node_id", worker)?);
    check_nqn(&nqn)
        .map_err(|_| Status::invalid_argument(format!("the name of worker {worker:.300} fits in no NQN")))?;
    Ok(nqn)
}

pub(crate) fn worker_of(nqn: &str) -> Option<&str> {
    nqn.strip_prefix(HOST_PREFIX).filter(|_| !is_server_nqn(nqn))
}
