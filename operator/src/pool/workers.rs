//! The label that tells the scheduler which workers a pool allows. The control plane is what keeps the others out.

use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;
use varve_crds::names::{ALLOWED, allowed_label};

use crate::{Result, context::Context};

/// Returns the workers that have it now.
pub(super) async fn label(pool: &str, is_allowed: impl Fn(&String) -> bool, context: &Context) -> Result<Vec<String>> {
    let (key, mut present) = (allowed_label(pool), Vec::new());
    for worker in context.caches.workers.select(|it| is_allowed(&it.name_any()) || it.labels().contains_key(&key)) {
        let (name, nodes) = (worker.name_any(), Api::<Node>::all(context.client.clone()));
        let wanted = is_allowed(&name).then_some(ALLOWED);
        if worker.labels().get(&key).map(String::as_str) != wanted {
            let patch = Patch::Merge(json!({"metadata": {"labels": {&key: wanted}}}));
            nodes.patch_metadata(&name, &PatchParams::default(), &patch).await?;
        }
        present.extend(wanted.map(|_| name));
    }
    Ok(present)
}
