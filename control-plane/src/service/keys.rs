//! Giving a new volume its key, and how the API shows the keyring.

use std::{collections::BTreeMap, sync::Arc};

use tonic::Status;
use varve_proto::v1;
use varve_types::{ClusterId, VolumeId};

use crate::{
    PlaneError,
    decide::{
        Ensured, Refusal, keyring,
        volumes::{self, NewVolume},
    },
    keeper::Keeper,
    model::Cluster,
    plane::Plane,
};

/// More than one is needed only if the wrapping key is replaced at that very moment.
const MOST_KEYS: usize = 3;

/// The key store is asked only once all else is known to be in order.
pub(super) async fn create_volume(
    plane: &Arc<Plane>,
    keeper: &Keeper,
    cluster: ClusterId,
    mut new: NewVolume,
) -> Result<Ensured<VolumeId>, Status> {
    let mut keys = 0..MOST_KEYS;
    loop {
        let attempt = new.clone();
        match plane.change(cluster, move |cluster| volumes::create(cluster, &attempt)).await {
            Err(PlaneError::Refused(Refusal::NeedsKey)) if keys.next().is_some() => {
                new.key = Some(keeper.wrap(cluster, None).await?);
            }
            outcome => return Ok(outcome?),
        }
    }
}

pub(super) fn describe(cluster: &Cluster) -> v1::Keyring {
    let (keyring, mut counts) = (&cluster.keyring, BTreeMap::new());
    cluster
        .volumes
        .values()
        .flat_map(|volume| &volume.key)
        .for_each(|key| *counts.entry(key.wrapper).or_default() += 1);
    v1::Keyring {
        vault: keyring.vault.clone(),
        schedule: keyring.schedule.clone(),
        current: keyring.current.map(|current| current.id.to_string()),
        current_since_unix_seconds: keyring.current.map(|current| current.since.as_secs()),
        next_rotation_unix_seconds: keyring::next_rotation(keyring).map(|due| due.as_secs()),
        wrappers: counts
            .into_iter()
            .map(|(id, volumes)| v1::keyring::Wrapper { id: id.to_string(), volumes })
            .collect(),
        trouble: cluster.unwrapped.trouble.clone(),
    }
}
