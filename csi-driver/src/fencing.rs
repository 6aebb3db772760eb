//! How both controllers write a volume's record, so that one that was replaced can do no harm.

use std::fmt::Debug;

use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
    core::object::HasStatus,
};
use serde::{Serialize, de::DeserializeOwned};
use tonic::Status;
use varve_crds::{
    pillar::volume::PillarVolumeStateStatus,
    volume_state::{Publication, VolumeStateStatus},
};

use crate::from_kubernetes;

/// A status that says who may use a volume.
pub(crate) trait Fenced: Clone + Default + PartialEq {
    /// Its publications, and whether it is being deleted.
    fn access(&self) -> (&[Publication], bool);

    /// Rises with each change to those.
    fn generation(&mut self) -> &mut u64;
}

macro_rules! fenced {
    ($($status:ty),*) => {$(
        impl Fenced for $status {
            fn access(&self) -> (&[Publication], bool) {
                (&self.published_nodes, self.deleting)
            }

            fn generation(&mut self) -> &mut u64 {
                &mut self.publication_generation
            }
        }
    )*};
}

fenced!(VolumeStateStatus, PillarVolumeStateStatus);

pub(crate) fn status<K: HasStatus<Status: Fenced>>(record: &K) -> K::Status {
    record.status().cloned().unwrap_or_default()
}

/// Writes the status, unless the record has changed since it was read.
pub(crate) async fn update<K>(api: &Api<K>, mut record: K, mut next: K::Status) -> Result<K, Status>
where
    K: Resource + HasStatus<Status: Fenced> + Serialize + DeserializeOwned,
{
    let before = status(&record);
    if before.access() != next.access() {
        *next.generation() = next.generation().saturating_add(1);
    }
    if next == before {
        return Ok(record);
    }
    *record.status_mut() = Some(next);
    api.replace_status(&record.name_any(), &PostParams::default(), &record).await.map_err(from_kubernetes)
}

/// Spares a later record of the same name.
pub(crate) async fn remove<K: Resource + Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    record: &K,
) -> Result<(), Status> {
    let only_this = DeleteParams::default().preconditions(Preconditions { uid: record.uid(), resource_version: None });
    api.delete_opt(&record.name_any(), &only_this).await.map(drop).map_err(from_kubernetes)
}
