//! The validating webhook, for the rules that a schema cannot state. Its port serves the metrics API too.
//!
//! The controllers apply the same rules, so a resource that was stored while there was no webhook is held, not misread.

pub(crate) mod extensions;
pub(crate) mod operations;
pub(crate) mod rules;

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, Response, StatusCode, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use k8s_openapi::{ByteString, api::admissionregistration::v1::ValidatingWebhookConfiguration};
use kube::{
    Api,
    api::{DynamicObject, Patch, PatchParams},
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview, Operation},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::{net::TcpListener, sync::Semaphore, time::timeout};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::ring,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use varve_pki::{DEFAULT_VALID_DAYS, Holder};

use self::rules::Findings;
use crate::{
    Error, Result,
    context::{Context, MANAGER},
    metrics_api,
};

/// Twice the largest object, for its old and its new form.
const MAX_BODY_BYTES: usize = 6 << 20;
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct Webhook {
    listener: TcpListener,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

fn failed(error: impl ToString) -> Error {
    Error::Webhook(error.to_string())
}

impl Webhook {
    /// Fills in the configuration that the chart has left empty. Each process makes a certificate for its own lifetime.
    pub(crate) async fn bind(context: &Context) -> Result<Self> {
        let crate::Config { namespace, webhook_listen, webhook_address, .. } = &context.config;
        let authority = match context.own_authority("varve-webhook-authority").await {
            // Another replica was first.
            Err(error) if error.is_stale() => context.own_authority("varve-webhook-authority").await?,
            outcome => outcome?,
        };
        let host = webhook_address.map_or(format!("{MANAGER}.{namespace}.svc"), |address| address.ip().to_string());
        let issued = authority.sign(&Holder::Plain(vec![host]), DEFAULT_VALID_DAYS)?;
        let chain = vec![CertificateDer::from_pem_slice(issued.certificate.as_bytes()).map_err(failed)?];
        let key = PrivateKeyDer::from_pem_slice(issued.key.as_bytes()).map_err(failed)?;
        let listener =
            TcpListener::bind(webhook_listen).await.map_err(|error| failed(format!("{webhook_listen}: {error}")))?;

        let mut client = match webhook_address {
            Some(address) => json!({"url": format!("https://{address}/")}),
            None => json!({"service": {"namespace": namespace, "name": MANAGER, "port": 443}}),
        };
        client["caBundle"] = json!(ByteString(authority.certificate().into()));
        let entities = [
            "controlplanes",
            "simplyblockdrivers",
            "storageclusters",
            "storagenodes",
            "storagepools",
            "clusterdeploymentconfigs",
            "replicationpairs",
            "replicationpolicies",
            "storagebackuppolicies",
            "storagesitedeployments",
            "testfailovers",
        ];
        let ops = [
            "controlplaneops",
            "operatorops",
            "persistentvolumeops",
            "replicationops",
            "storagebackupops",
            "storageclusterops",
            "storagedeviceops",
            "storagenodeops",
            "storagepoolops",
            "volumegroupsnapshotops",
        ];
        let rule = |operations: &[&str], resources: &[&str]| json!({"apiGroups": ["storage.simplyblock.io"], "apiVersions": ["v1alpha1", "v1alpha2"], "operations": operations, "resources": resources});
        let opted_in = |is_on: bool, group: &str, resources: &[&str]| {
            is_on.then(|| json!({"apiGroups": [group], "apiVersions": ["v1alpha1"], "operations": ["CREATE", "UPDATE"], "resources": resources}))
        };
        let pillar_kinds = ["pillaragents", "pillarprotocols", "pillarstorageclasses", "pillarstores"];
        let mut rules = vec![
            rule(&["CREATE", "UPDATE"], &entities),
            rule(&["CREATE", "DELETE"], &ops),
            rule(&["UPDATE"], &["volumegroupsnapshotops", "storagebackupops"]),
            rule(&["CREATE", "UPDATE"], &["replicationslots", "storagebackups"]),
        ];
        rules.extend(opted_in(
            context.config.elastic,
            "storage.deckhouse.io",
            &["elasticclusters", "elasticstorageclasses"],
        ));
        rules.extend(opted_in(context.config.pillar_backends.is_some(), varve_crds::pillar::DRIVER, &pillar_kinds));
        // While the operator is down, a finalizer can be removed, and an operation that is not running deleted.
        // A tenant's object with a time that cannot be parsed would fail every list. It fails here instead.
        let matters = "request.operation == 'DELETE' ? oldObject.?status.?phase.orValue('') == 'Running' \
                       : oldObject == null || object.spec != oldObject.spec \
                       || object.metadata.?managedFields.orValue([]).exists(it, it.?time.orValue('').startsWith('9999'))";
        let webhook = json!({
            "name": "validate.varve.io",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "clientConfig": client,
            "rules": rules,
            "matchConditions": [{"name": "it-matters", "expression": matters}],
        });
        let patch = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "webhooks": [webhook]});
        let configurations = Api::<ValidatingWebhookConfiguration>::all(context.client.clone());
        let stored = configurations.patch(MANAGER, &PatchParams::apply(MANAGER).force(), &Patch::Apply(patch)).await?;
        // An aggregated API can only be reached through a Service.
        if webhook_address.is_none() {
            metrics_api::register(&stored, authority.certificate(), context).await?;
        }
        let webhook = Self { listener, chain, key };
        webhook.tls(context).map(|_| webhook)
    }

    /// A client that shows a certificate has to be the API server's proxy, whose authority may change.
    fn tls(&self, context: &Context) -> Result<TlsAcceptor> {
        #[expect(deprecated, reason = "tonic and kube use ring too, and one provider is enough to build")]
        let tls =
            ServerConfig::builder_with_provider(ring::default_provider().into()).with_safe_default_protocol_versions();
        let tls = tls.map_err(failed)?.with_client_cert_verifier(metrics_api::proxy_verifier(context));
        Ok(Arc::new(tls.with_single_cert(self.chain.clone(), self.key.clone_key()).map_err(failed)?).into())
    }

    pub(crate) async fn serve(self, context: Arc<Context>) -> Infallible {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let place = places.clone().acquire_owned().await;
            let (Ok((stream, _)), Ok(tls)) = (self.listener.accept().await, self.tls(&context)) else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let context = context.clone();
            tokio::spawn(timeout(CONNECTION_DEADLINE, async move {
                let (stream, _place) = (tls.accept(stream).await.ok()?, place);
                let chain = stream.get_ref().1.peer_certificates();
                let caller = chain.and_then(|chain| Some(varve_pki::common_name(chain.first()?).unwrap_or_default()));
                let (stream, service) =
                    (TokioIo::new(stream), service_fn(|request| answer(request, caller.as_deref(), &context)));
                http1::Builder::new().keep_alive(false).serve_connection(stream, service).await.ok()
            }));
        }
    }
}

async fn answer(
    request: Request<Incoming>,
    caller: Option<&str>,
    context: &Context,
) -> Result<Response<Full<Bytes>>, Infallible> {
    if request.uri().path() != "/" {
        return Ok(metrics_api::answer(&request.into_parts().0, caller, context).await);
    }
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES)
        .collect()
        .await
        .map(|body| body.to_bytes())
        .unwrap_or_default();
    let Some(request) = serde_json::from_slice::<AdmissionReview<DynamicObject>>(&body).ok().and_then(|it| it.request)
    else {
        let mut response = Response::new(Full::from("this is not an AdmissionReview\n"));
        *response.status_mut() = StatusCode::BAD_REQUEST;
        return Ok(response);
    };
    let Findings { refusals, warnings } = judge(&request, context)
        .await
        .unwrap_or_else(|refusal| Findings { refusals: vec![refusal], warnings: Vec::new() });
    let mut response = AdmissionResponse::from(&request);
    response.warnings = Some(warnings);
    let response = if refusals.is_empty() { response } else { response.deny(refusals.join("; ")) };
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
    let mut response = Response::new(Full::from(review.to_string()));
    response.headers_mut().insert("content-type", hyper::header::HeaderValue::from_static("application/json"));
    Ok(response)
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
