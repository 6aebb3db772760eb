//! What a volume or a snapshot of a pillar agent is called.

use std::fmt;

use kube::Api;
use tonic::Status;
use varve_crds::{
    PillarVolumeState,
    names::object_name,
    pillar::{LVM, NVME_TCP, ZFS},
};
use varve_proto::{names::check_name, pools};

use crate::{from_kubernetes, required};

/// AGENT/PROTOCOL/BACKEND/POOL/NAME. A snapshot's is that of its volume, with `@` and its own name.
#[derive(Clone, Debug)]
pub(crate) struct Handle {
    pub(super) agent: String,
    pub(super) name: pools::Name,
}

/// What LVM and ZFS call a volume or a snapshot. It is also the name of a volume's record.
pub(super) fn stored_name(name: &str) -> String {
    // LVM keeps some beginnings for itself, and has 127 characters for a name and its group's, with each hyphen doubled.
    let is_usable = name.len() <= 50 && !["snapshot", "pvmove"].iter().any(|reserved| name.starts_with(reserved));
    if is_usable { object_name(name) } else { object_name(&format!("v{name}_")) }
}

impl Handle {
    /// Text of another form names a volume that cannot exist, so that is NOT_FOUND.
    pub(crate) fn parse(text: &str) -> Result<Self, Status> {
        match required("volume_id", text)?.split('/').collect::<Vec<_>>()[..] {
            [agent, NVME_TCP, backend @ (LVM | ZFS), pool, volume]
                if [agent, pool, volume]
                    .iter()
                    .all(|part| check_name("part", &part[..part.floor_char_boundary(128)]).is_ok()) =>
            {
                let name = pools::Name { backend: backend.into(), pool: pool.into(), volume: volume.into() };
                Ok(Self { agent: agent.into(), name })
            }
            _ => Err(Status::not_found(format!(
                "{text:.300} is not a handle of the form AGENT/PROTOCOL/BACKEND/POOL/NAME"
            ))),
        }
    }

    /// With the snapshot's name, which is empty for a volume itself.
    pub(super) fn parse_source(text: &str) -> Result<(Self, pools::SnapshotName), Status> {
        let (volume, snapshot) = text.split_once('@').unwrap_or((text, ""));
        let handle = Self::parse(volume)?;
        let name = pools::SnapshotName { volume: Some(handle.name.clone()), snapshot: snapshot.into() };
        Ok((handle, name))
    }

    pub(crate) async fn state(&self, states: &Api<PillarVolumeState>) -> Result<PillarVolumeState, Status> {
        let found = states.get_opt(&self.name.volume).await.map_err(from_kubernetes)?;
        let unknown = || Status::not_found(format!("there is no PillarVolumeState for {self}"));
        found.filter(|state| state.spec.volume_id == self.to_string()).ok_or_else(unknown)
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{NVME_TCP}/{}/{}", self.agent, self.name.backend, self.name)
    }
}
