//! What volumes, snapshots and workers are called, on each side of the driver.

use std::fmt;

use tonic::Status;
use varve_crds::{
    names::{HOST_PREFIX, fingerprint, object_name},
    nfs_export::is_server_nqn,
};
use varve_proto::{
    limits::MAX_NAME_BYTES,
    names::{check_distinct_name, check_name, check_nqn},
    v1,
};
use varve_types::{ClusterId, PoolId, VolumeId};

use crate::required;

/// A volume's id in CSI. It goes on naming the volume when a replica, in whatever cluster, has taken its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle {
    pub cluster: ClusterId,
    pub pool: PoolId,
    pub volume: VolumeId,
}

impl Handle {
    /// Text of another form names a volume that cannot exist, so that is NOT_FOUND.
    pub fn parse(text: &str) -> Result<Self, Status> {
        let parse = || match text.split(':').collect::<Vec<_>>()[..] {
            [cluster, pool, volume] => {
                Some(Self { cluster: cluster.parse().ok()?, pool: pool.parse().ok()?, volume: volume.parse().ok()? })
            }
            _ => None,
        };
        required("volume_id", text)?;
        parse().ok_or_else(|| Status::not_found(format!("{text:.200} is not a handle of the form CLUSTER:POOL:VOLUME")))
    }

    pub(crate) fn of(volume: &v1::Volume) -> Result<Self, Status> {
        Self::parse(&format!("{}:{}:{}", volume.cluster_id, volume.pool_id, volume.identity))
    }

    /// For `LocateVolume`.
    pub(crate) fn request(self) -> v1::GetVolumeRequest {
        v1::GetVolumeRequest { cluster: self.cluster.to_string(), name: self.volume.to_string() }
    }
}

/// The UUID that a worker's kernel knows the volume by, for a handle of a cluster or of a pillar agent.
pub(crate) fn identity_of(volume_id: &str) -> Result<VolumeId, Status> {
    match crate::pillar::Handle::parse(volume_id) {
        Ok(_) => Ok(VolumeId(fingerprint(volume_id))),
        Err(_) => Ok(Handle::parse(volume_id)?.volume),
    }
}

/// For the calls that follow `LocateVolume`.
pub(crate) fn request_for(copy: &v1::Volume) -> v1::GetVolumeRequest {
    v1::GetVolumeRequest { cluster: copy.cluster_id.clone(), name: copy.id.clone() }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.cluster, self.pool, self.volume)
    }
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
