//! What volumes and workers are called, on each side of the driver.

use std::fmt;

use tonic::Status;
use varve_proto::{names::check_nqn, v1};
use varve_types::{ClusterId, PoolId, VolumeId};

use crate::required;

const HOST_PREFIX: &str = "nqn.2026-01.io.varve:worker:";

/// A volume's id in CSI.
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
        Self::parse(&format!("{}:{}:{}", volume.cluster_id, volume.pool_id, volume.id))
    }

    pub(crate) fn request(self) -> v1::GetVolumeRequest {
        v1::GetVolumeRequest { cluster: self.cluster.to_string(), name: self.volume.to_string() }
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.cluster, self.pool, self.volume)
    }
}

/// It follows from the name, since cloned machines often share their /etc/nvme/hostnqn.
pub fn host_nqn(worker: &str) -> Result<String, Status> {
    let nqn = format!("{HOST_PREFIX}{}", required("node_id", worker)?);
    check_nqn(&nqn)
        .map_err(|_| Status::invalid_argument(format!("the name of worker {worker:.300} fits in no NQN")))?;
    Ok(nqn)
}

pub(crate) fn worker_of(nqn: &str) -> Option<&str> {
    nqn.strip_prefix(HOST_PREFIX)
}
