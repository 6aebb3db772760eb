//! The validating webhook, for the rules that a schema cannot state.
//!
//! The controllers apply the same rules, so a resource that was stored while there was no webhook is held, not misread.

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
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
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
};

/// Twice the largest object, for its old and its new form.
const MAX_BODY_BYTES: usize = 6 << 20;
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) struct Webhook {
    listener: TcpListener,
    tls: TlsAcceptor,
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
        #[expect(deprecated, reason = "tonic and kube use ring too, and one provider is enough to build")]
        let tls =
            ServerConfig::builder_with_provider(ring::default_provider().into()).with_safe_default_protocol_versions();
        let tls = tls.map_err(failed)?.with_no_client_auth().with_single_cert(chain, key).map_err(failed)?;
        let listener =
            TcpListener::bind(webhook_listen).await.map_err(|error| failed(format!("{webhook_listen}: {error}")))?;

        let mut client = match webhook_address {
            Some(address) => json!({"url": format!("https://{address}/")}),
            None => json!({"service": {"namespace": namespace, "name": MANAGER, "port": 443}}),
        };
        client["caBundle"] = json!(ByteString(authority.certificate().into()));
        let resources = ["controlplanes", "simplyblockdrivers", "storageclusters", "storagenodes", "storagepools"];
        let webhook = json!({
            "name": "validate.varve.io",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "clientConfig": client,
            "rules": [{"apiGroups": ["storage.simplyblock.io"], "apiVersions": ["v1alpha2"], "operations": ["CREATE", "UPDATE"], "resources": resources}],
            // A finalizer can be removed while the operator is down.
            "matchConditions": [{"name": "spec-changes", "expression": "oldObject == null || object.spec != oldObject.spec"}],
        });
        let patch = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "webhooks": [webhook]});
        let configurations = Api::<ValidatingWebhookConfiguration>::all(context.client.clone());
        configurations.patch(MANAGER, &PatchParams::apply(MANAGER).force(), &Patch::Apply(patch)).await?;
        Ok(Self { listener, tls: Arc::new(tls).into() })
    }

    pub(crate) async fn serve(self, context: Arc<Context>) -> Infallible {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let place = places.clone().acquire_owned().await;
            let Ok((stream, _)) = self.listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (tls, context) = (self.tls.clone(), context.clone());
            tokio::spawn(timeout(CONNECTION_DEADLINE, async move {
                let (stream, _place) = (TokioIo::new(tls.accept(stream).await.ok()?), place);
                let service = service_fn(|request| answer(request, &context));
                http1::Builder::new().keep_alive(false).serve_connection(stream, service).await.ok()
            }));
        }
    }
}

async fn answer(request: Request<Incoming>, context: &Context) -> Result<Response<Full<Bytes>>, Infallible> {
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
    let Findings { refusals, warnings } =
        judge(&request, context).unwrap_or_else(|refusal| Findings { refusals: vec![refusal], warnings: Vec::new() });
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

fn judge(request: &AdmissionRequest<DynamicObject>, context: &Context) -> Result<Findings, String> {
    let (config, object) = (&context.config, &request.object);
    if request.namespace.as_ref() != Some(&config.namespace) {
        return Err(format!("metadata.namespace: Varve's operator manages the namespace {} only", config.namespace));
    }
    Ok(match request.kind.kind.as_str() {
        "ControlPlane" => rules::control_plane(&typed(object)?, config),
        "SimplyblockDriver" => rules::driver(&typed(object)?, config),
        "StorageCluster" => rules::cluster(&typed(object)?, config),
        "StoragePool" => rules::pool(&typed(object)?),
        "StorageNode" => {
            let node = typed(object)?;
            let operator = format!("system:serviceaccount:{}:{MANAGER}", config.namespace);
            let mut findings = rules::node(&node, context);
            if request.old_object.is_some() && request.user_info.username != Some(operator) {
                findings.refusals.extend(rules::guarded_changes(&typed(&request.old_object)?, &node));
            }
            findings
        }
        _ => Findings::default(),
    })
}
