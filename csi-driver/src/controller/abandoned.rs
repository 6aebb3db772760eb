//! Cleaning up after a claim that was deleted before it had a PersistentVolume.
//!
//! Only a volume that has never been opened counts as abandoned, and a clone only if it was never reported as made.
//! So this cannot destroy data.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, ResourceExt, api::ListParams};
use tonic::Status;
use varve_crds::VolumeState;

use super::{Controller, records::status, unless_gone};
use crate::{Handle, from_kubernetes};

/// An abandoned volume takes no space, so there is no hurry.
const INTERVAL: Duration = Duration::from_secs(300);

impl Controller {
    pub(super) async fn sweep_for_ever(self: Arc<Self>) {
        loop {
            if let Err(status) = self.sweep().await {
                tracing::warn!("cannot look for abandoned volumes: {}", status.message());
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    async fn sweep(&self) -> Result<(), Status> {
        let (all, volumes) = (ListParams::default(), Api::<PersistentVolume>::all(self.kubernetes.clone()));
        let bound = volumes.list_metadata(&all).await.map_err(from_kubernetes)?;
        let bound: BTreeSet<_> = bound.into_iter().map(|volume| volume.name_any()).collect();
        for state in self.records.api.list(&all).await.map_err(from_kubernetes)? {
            let name = state.name_any();
            if !bound.contains(&name) && self.is_abandoned(&state).await? {
                match self.destroy(state).await {
                    Ok(()) => tracing::info!(volume = name, "deleted, as its claim was before it could use it"),
                    Err(status) => tracing::warn!(volume = name, "abandoned, and not deleted: {}", status.message()),
                }
            }
        }
        Ok(())
    }

    async fn is_abandoned(&self, state: &VolumeState) -> Result<bool, Status> {
        let Some(claim_ref) = state.spec.claim_ref.as_ref().filter(|_| status(state).published_nodes.is_empty()) else {
            return Ok(false);
        };
        let claims = Api::<PersistentVolumeClaim>::namespaced(self.kubernetes.clone(), &claim_ref.namespace);
        let claim = claims.get_metadata_opt(&claim_ref.name).await.map_err(from_kubernetes)?;
        if claim.is_some_and(|claim| claim.uid() == claim_ref.uid) {
            return Ok(false);
        }
        let volume = unless_gone(self.client.locate_volume(Handle::parse(&state.spec.volume_id)?.request()).await)?;
        let was_made = status(state).phase.is_some();
        Ok(volume.is_none_or(|it| it.epoch == 0 && it.hosts.is_empty() && !(it.source.is_some() && was_made)))
    }
}
