//! The keyring's settings, and how the API shows it.

use std::{collections::BTreeMap, sync::Arc};

use tonic::Status;
use varve_proto::v1;
use varve_types::ClusterId;

use super::tasks;
use crate::{decide::keyring, keeper::Keeper, model::Cluster, plane::Plane};

pub(super) async fn update(
    plane: &Arc<Plane>,
    keeper: &Keeper,
    cluster: ClusterId,
    request: v1::UpdateKeyringRequest,
) -> Result<v1::Keyring, Status> {
    let v1::UpdateKeyringRequest { vault, schedule, .. } = request;
    let found = match vault.as_deref().map(keyring::vault_named).transpose()? {
        Some(vault) => keeper.wrappers_in(cluster, vault.as_deref()).await?,
        None => Default::default(),
    };
    let configure = move |it: &Cluster| keyring::configure(it, vault.as_deref(), &found, schedule.as_deref());
    tasks::change(plane, cluster, configure).await?;
    Ok(plane.read(cluster, describe))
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
