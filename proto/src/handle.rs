//! What Kubernetes calls a volume.

use std::fmt;

use tonic::Status;
use varve_types::{ClusterId, PoolId, VolumeId};

use crate::v1;

/// A volume's id in CSI. It goes on naming the volume when a replica, in whatever cluster, has taken its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle {
    pub cluster: ClusterId,
    pub pool: PoolId,
    /// Its identity, which all its copies share.
    pub volume: VolumeId,
}

impl Handle {
    /// Text of another form names a volume that cannot exist, so that is NOT_FOUND.
    pub fn parse(text: &str) -> Result<Self, Status> {
        match text.split(':').collect::<Vec<_>>()[..] {
            [""] => return Err(Status::invalid_argument("volume_id is missing")),
            [cluster, pool, volume] => Self::from_parts(cluster, pool, volume).ok(),
            _ => None,
        }
        .ok_or_else(|| Status::not_found(format!("{text:.200} is not a handle of the form CLUSTER:POOL:VOLUME")))
    }

    pub fn from_parts(cluster: &str, pool: &str, volume: &str) -> Result<Self, Status> {
        let parse =
            || Some(Self { cluster: cluster.parse().ok()?, pool: pool.parse().ok()?, volume: volume.parse().ok()? });
        parse().ok_or_else(|| Status::internal("the control plane has given an id that is no UUID"))
    }

    /// With the cluster and the pool of this copy.
    pub fn of(volume: &v1::Volume) -> Result<Self, Status> {
        Self::from_parts(&volume.cluster_id, &volume.pool_id, &volume.identity)
    }

    /// Likewise for the volume that it was taken of.
    pub fn behind(snapshot: &v1::Snapshot) -> Result<Self, Status> {
        Self::from_parts(&snapshot.cluster_id, &snapshot.pool_id, &snapshot.volume_identity)
    }

    /// For `LocateVolume`.
    pub fn request(self) -> v1::GetVolumeRequest {
        v1::GetVolumeRequest { cluster: self.cluster.to_string(), name: self.volume.to_string() }
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.cluster, self.pool, self.volume)
    }
}
