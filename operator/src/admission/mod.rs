//! The validating webhook, for the rules that a schema cannot state.
//!
//! The controllers apply the rules for a single resource again, so one that was stored while there was no webhook is held,
//! not misread.

pub(crate) mod extensions;
pub(crate) mod operations;
mod port;
mod registration;
mod review;
pub(crate) mod rules;

use kube::{
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, Operation},
};
use serde::de::DeserializeOwned;
use serde_json::json;

pub(crate) use self::port::Webhook;
use self::review::Findings;
use crate::context::{Context, MANAGER};

async fn verdict(request: &AdmissionRequest<DynamicObject>, context: &Context) -> AdmissionResponse {
    let Findings { refusals, warnings } = judge(request, context)
        .await
        .unwrap_or_else(|refusal| Findings { refusals: vec![refusal], warnings: Vec::new() });
    let mut response = AdmissionResponse::from(request);
    response.warnings = Some(warnings);
    if refusals.is_empty() { response } else { response.deny(refusals.join("; ")) }
}

fn typed<K: DeserializeOwned>(object: &Option<DynamicObject>) -> Result<K, String> {
    serde_json::from_value(json!(object)).map_err(|error| format!("it cannot be read: {error}"))
}

fn judge_deletion(kind: &str, object: &Option<DynamicObject>) -> Result<Findings, String> {
    use operations::deletion;
    use varve_crds::*;
    Ok(match kind {
        "ControlPlaneOps" => deletion(&typed::<ControlPlaneOps>(object)?),
        "OperatorOps" => deletion(&typed::<OperatorOps>(object)?),
        "PersistentVolumeOps" => deletion(&typed::<PersistentVolumeOps>(object)?),
        "StorageBackupOps" => deletion(&typed::<StorageBackupOps>(object)?),
        "StorageClusterOps" => deletion(&typed::<StorageClusterOps>(object)?),
        "StorageDeviceOps" => deletion(&typed::<StorageDeviceOps>(object)?),
        "StorageNodeOps" => deletion(&typed::<StorageNodeOps>(object)?),
        "StoragePoolOps" => deletion(&typed::<StoragePoolOps>(object)?),
        "VolumeGroupSnapshotOps" => deletion(&typed::<VolumeGroupSnapshotOps>(object)?),
        _ => Findings::default(),
    })
}

async fn judge(request: &AdmissionRequest<DynamicObject>, context: &Context) -> Result<Findings, String> {
    let (config, object) = (&context.config, &request.object);
    let is_by_operator =
        request.user_info.username == Some(format!("system:serviceaccount:{}:{MANAGER}", config.namespace));
    Ok(match request.kind.kind.as_str() {
        kind if request.operation == Operation::Delete => judge_deletion(kind, &request.old_object)?,
        "PersistentVolumeOps" => operations::volume(&typed(object)?, context),
        "VolumeGroupSnapshotOps" => {
            let op = typed(object)?;
            operations::group_snapshot(&op, context).await
        }
        "StorageBackupOps" => operations::restore(&typed(object)?, context),
        "StorageBackupPolicy" => typed::<varve_crds::StorageBackupPolicy>(object).map(|_| Findings::default())?,
        kind @ ("ReplicationSlot" | "StorageBackup") if !is_by_operator => {
            return Err(format!("only the operator makes a {kind}"));
        }
        "ReplicationSlot" => Findings::default(),
        "PillarAgent" => extensions::agent(&typed(object)?, context),
        "PillarProtocol" => extensions::protocol(&typed(object)?),
        "PillarStorageClass" => extensions::class(&typed(object)?, context),
        "PillarStore" => extensions::store(&typed(object)?),
        _ if request.namespace.as_ref() != Some(&config.namespace) => {
            return Err(format!(
                "metadata.namespace: Varve's operator manages the namespace {} only",
                config.namespace
            ));
        }
        "ElasticCluster" => extensions::elastic_cluster(&typed(object)?),
        "ControlPlaneOps" => operations::control_plane(&typed(object)?, context),
        "OperatorOps" => operations::discover(&typed(object)?, context),
        "StorageNodeOps" => operations::node(&typed(object)?),
        "ClusterDeploymentConfig" => {
            let before = request.old_object.is_some().then(|| typed(&request.old_object)).transpose()?;
            rules::deployment(&typed(object)?, before.as_ref())
        }
        "ControlPlane" => rules::control_plane(&typed(object)?, config),
        "SimplyblockDriver" => rules::driver(&typed(object)?, config),
        "StorageCluster" => rules::cluster(&typed(object)?, config),
        "StoragePool" => rules::pool(&typed(object)?),
        "StorageNode" => {
            let node = typed(object)?;
            let mut findings = rules::node(&node, context);
            if request.old_object.is_some() && !is_by_operator {
                findings.refusals.extend(rules::guarded_changes(&typed(&request.old_object)?, &node));
            }
            findings
        }
        _ => Findings::default(),
    })
}
