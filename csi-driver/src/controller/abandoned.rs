//! Cleaning up after a claim that was deleted before it had a PersistentVolume.
//!
//! Only a volume that has never been opened counts as abandoned, and a clone only if it was never reported as made.
//! So this cannot destroy data.

use std::{collections::BTreeSet, sync::Arc};

use kube::{ResourceExt, api::ListParams};
use tonic::Status;
use varve_crds::VolumeState;

use super::{Controller, records::status, unless_gone};
use crate::{Handle, claims, from_kubernetes};

impl Controller {
    pub(super) async fn sweep_for_ever(self: Arc<Self>) {
        claims::sweep_for_ever(&self.kubernetes, |bound| self.sweep(bound)).await;
    }

    async fn sweep(&self, bound: BTreeSet<String>) -> Result<(), Status> {
        for state in self.records.api.list(&ListParams::default()).await.map_err(from_kubernetes)? {
            let name = state.name_any();
            if !bound.contains(&name) && self.is_abandoned(&state).await? {
                claims::log_sweep(&name, self.destroy(state).await);
            }
        }
        Ok(())
    }

    async fn is_abandoned(&self, state: &VolumeState) -> Result<bool, Status> {
        let Some(claim_ref) = state.spec.claim_ref.as_ref().filter(|_| status(state).published_nodes.is_empty()) else {
            return Ok(false);
        };
        if !claims::is_gone(&self.kubernetes, claim_ref).await? {
            return Ok(false);
        }
        let volume = unless_gone(self.client.locate_volume(Handle::parse(&state.spec.volume_id)?.request()).await)?;
        let was_made = status(state).phase.is_some();
        Ok(volume.is_none_or(|it| it.epoch == 0 && it.hosts.is_empty() && !(it.source.is_some() && was_made)))
    }
}
