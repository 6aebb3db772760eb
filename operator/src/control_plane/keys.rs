//! The Secret in which the control plane keeps wrapping keys.
//!
//! Drives and the store outlast their namespace, and without these keys the encrypted volumes on them are lost. So the
//! Secret is never deleted here, and holds up the deletion of its namespace for as long as the ControlPlane is in use.

use k8s_openapi::api::core::v1::Secret;
use kube::{ResourceExt, api::PostParams};

use crate::{Result, children::Owner, context::Context};

pub(super) const SECRET: &str = "varve-keys";
const FINALIZER: &str = "varve.io/keys";

pub(super) async fn provide(context: &Context) -> Result<()> {
    let keys = context.secret(SECRET, Owner::NONE, |present| Ok(present.clone())).await?;
    if keys.is_empty() { Ok(()) } else { hold(context, true).await }
}

pub(super) async fn hold(context: &Context, is_held: bool) -> Result<()> {
    let Some(mut secret) = context.caches.secrets.get(SECRET).map(|secret| Secret::clone(&secret)) else {
        return Ok(());
    };
    let is_too_late = is_held && secret.metadata.deletion_timestamp.is_some();
    if secret.finalizers().iter().any(|it| it == FINALIZER) != is_held && !is_too_late {
        secret.finalizers_mut().retain(|it| it != FINALIZER);
        secret.finalizers_mut().extend(is_held.then(|| FINALIZER.into()));
        // It fails if a key has been added since the copy was made.
        context.api().replace(SECRET, &PostParams::default(), &secret).await?;
    }
    Ok(())
}
