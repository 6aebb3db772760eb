//! The claims that restores make, in their operation's namespace. None is ever taken over.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, ResourceExt};

use super::{Operation, Run, require};
use crate::Result;

impl<K: Operation> Run<K> {
    pub(super) fn claims(&self) -> Api<PersistentVolumeClaim> {
        Api::namespaced(self.context.client.clone(), &self.op.namespace().unwrap_or_default())
    }

    /// `None` if it has yet to be made. `maker` reads the uid of the operation that made a claim.
    pub(super) async fn restored_claim(
        &self,
        name: &str,
        maker: fn(&PersistentVolumeClaim) -> Option<&String>,
    ) -> Result<Option<PersistentVolumeClaim>> {
        let claim = self.claims().get_opt(name).await?;
        let is_ours = claim.as_ref().is_none_or(|claim| maker(claim) == Some(&self.uid()));
        require(is_ours, format!("there is a claim {name} already")).map(|()| claim)
    }
}
