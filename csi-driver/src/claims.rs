//! The claim that a volume is made for, and whether it went before it could use the volume.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, ResourceExt, api::ListParams};
use tonic::Status;
use varve_crds::{common::Labels, volume_state::ClaimRef};

use crate::{from_kubernetes, parameters::KUBERNETES_PREFIX};

/// Between searches for abandoned volumes. They hold no data, so there is no hurry.
const SWEEP_INTERVAL: Duration = Duration::from_secs(300);

/// The claim that the provisioner names among the parameters, if it names one, and its annotations.
pub(crate) async fn look_up(
    kubernetes: &kube::Client,
    parameters: &HashMap<String, String>,
) -> Result<(Option<ClaimRef>, Labels), Status> {
    let part = |part| parameters.get(&format!("{KUBERNETES_PREFIX}pvc/{part}")).cloned();
    let Some((namespace, name)) = part("namespace").zip(part("name")) else { return Ok((None, Labels::new())) };
    let claims = Api::<PersistentVolumeClaim>::namespaced(kubernetes.clone(), &namespace);
    let claim = claims.get_metadata_opt(&name).await.map_err(from_kubernetes)?;
    let annotations = claim.as_ref().map(|claim| claim.annotations().clone()).unwrap_or_default();
    Ok((Some(ClaimRef { uid: claim.and_then(|claim| claim.uid()), namespace, name }), annotations))
}

/// Another of the same name does not count.
pub(crate) async fn is_gone(kubernetes: &kube::Client, claim: &ClaimRef) -> Result<bool, Status> {
    let claims = Api::<PersistentVolumeClaim>::namespaced(kubernetes.clone(), &claim.namespace);
    Ok(claims
        .get_metadata_opt(&claim.name)
        .await
        .map_err(from_kubernetes)?
        .is_none_or(|found| found.uid() != claim.uid))
}

async fn persistent_volumes(kubernetes: &kube::Client) -> Result<BTreeSet<String>, Status> {
    let all = Api::<PersistentVolume>::all(kubernetes.clone()).list_metadata(&ListParams::default()).await;
    Ok(all.map_err(from_kubernetes)?.into_iter().map(|volume| volume.name_any()).collect())
}

/// `sweep` gets the names of the PersistentVolumes.
pub(crate) async fn sweep_for_ever<F>(kubernetes: &kube::Client, sweep: impl Fn(BTreeSet<String>) -> F)
where
    F: Future<Output = Result<(), Status>>,
{
    loop {
        let outcome = match persistent_volumes(kubernetes).await {
            Ok(names) => sweep(names).await,
            Err(status) => Err(status),
        };
        if let Err(status) = outcome {
            tracing::warn!("cannot look for abandoned volumes: {}", status.message());
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

pub(crate) fn log_sweep(volume: &str, outcome: Result<(), Status>) {
    match outcome {
        Ok(()) => tracing::info!(volume, "deleted, as its claim was before it could use it"),
        Err(status) => tracing::warn!(volume, "abandoned, and not deleted: {}", status.message()),
    }
}
