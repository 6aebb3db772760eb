//! The HTTPS port of the webhook and the metrics API.
//!
//! The API server shows a webhook no certificate unless the cluster was set up for that. So the webhook's path is a
//! password, which the API server reads from its registration. All other paths are the metrics API's, which has its own check.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use kube::{api::DynamicObject, core::admission::AdmissionReview};
use ring::digest::{SHA256, digest};
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig, crypto,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use varve_monitor::crowd;
use varve_pki::{DEFAULT_VALID_DAYS, Holder};

use super::registration::register;
use crate::{
    Error, Result,
    context::{Context, MANAGER},
    metrics_api,
};

const AUTHORITY: &str = "varve-webhook-authority";
/// An API server has at most 200 writes in flight, unless it is told otherwise.
const MAX_CONNECTIONS: usize = 512;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// Twice the largest object, for its old and its new form.
const MAX_BODY_BYTES: usize = 6 << 20;
/// It holds a turn meanwhile.
const BODY_DEADLINE: Duration = Duration::from_secs(3);

/// The bodies that are in memory at once. Further ones wait.
static REVIEWS: Semaphore = Semaphore::const_new(32);

pub(crate) struct Webhook {
    listener: TcpListener,
    door: Door,
}

struct Door {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    secret_path: String,
}

fn failed(error: impl ToString) -> Error {
    Error::Webhook(error.to_string())
}

impl Webhook {
    /// Each process makes a certificate for its own lifetime.
    pub(crate) async fn bind(context: &Context) -> Result<Self> {
        let crate::Config { namespace, webhook_listen, webhook_address, .. } = &context.config;
        let authority = match context.own_authority(AUTHORITY).await {
            // Another replica was first.
            Err(error) if error.is_stale() => context.own_authority(AUTHORITY).await?,
            outcome => outcome?,
        };
        let host = webhook_address.map_or(format!("{MANAGER}.{namespace}.svc"), |address| address.ip().to_string());
        let issued = authority.sign(&Holder::Plain(vec![host]), DEFAULT_VALID_DAYS)?;
        let door = Door {
            chain: vec![CertificateDer::from_pem_slice(issued.certificate.as_bytes()).map_err(failed)?],
            key: PrivateKeyDer::from_pem_slice(issued.key.as_bytes()).map_err(failed)?,
            secret_path: format!("/validate/{}", authority.password_for("the webhook's path")),
        };
        let listener =
            TcpListener::bind(webhook_listen).await.map_err(|error| failed(format!("{webhook_listen}: {error}")))?;
        let stored = register(authority.certificate(), &door.secret_path, context).await?;
        // An aggregated API can only be reached through a Service.
        if webhook_address.is_none() {
            metrics_api::register(&stored, authority.certificate(), context).await?;
        }
        door.tls(context)?;
        Ok(Self { listener, door })
    }

    pub(crate) async fn serve(self, context: Arc<Context>) -> Infallible {
        let door = Arc::new(self.door);
        crowd::serve_each(self.listener, MAX_CONNECTIONS, |stream| door.clone().converse(stream, context.clone())).await
    }
}

impl Door {
    /// A client that shows a certificate has to be the API server's proxy, whose authority may change.
    fn tls(&self, context: &Context) -> Result<TlsAcceptor> {
        #[expect(deprecated, reason = "tonic and kube use ring too, and one provider is enough to build")]
        let tls = ServerConfig::builder_with_provider(crypto::ring::default_provider().into())
            .with_safe_default_protocol_versions();
        let tls = tls.map_err(failed)?.with_client_cert_verifier(metrics_api::proxy_verifier(context));
        Ok(Arc::new(tls.with_single_cert(self.chain.clone(), self.key.clone_key()).map_err(failed)?).into())
    }

    async fn converse(self: Arc<Self>, stream: TcpStream, context: Arc<Context>) -> Option<()> {
        let stream = self.tls(&context).ok()?.accept(stream).await.ok()?;
        let chain = stream.get_ref().1.peer_certificates();
        let caller = chain.and_then(|chain| Some(varve_pki::common_name(chain.first()?).unwrap_or_default()));
        let service = service_fn(|request| self.answer(request, caller.as_deref(), &context));
        let mut builder = http1::Builder::new();
        builder
            .keep_alive(false)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .await
            .ok()
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
        caller: Option<&str>,
        context: &Context,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        // Comparing digests takes a time that says nothing of the path.
        let [asked, secret] = [request.uri().path(), &self.secret_path].map(|path| digest(&SHA256, path.as_bytes()));
        Ok(match asked.as_ref() == secret.as_ref() {
            true => review(request.into_body(), context).await,
            false => metrics_api::answer(&request.into_parts().0, caller, context).await,
        })
    }
}

async fn review(body: Incoming, context: &Context) -> Response<Full<Bytes>> {
    let _turn = REVIEWS.acquire().await;
    let body = timeout(BODY_DEADLINE, Limited::new(body, MAX_BODY_BYTES).collect()).await;
    let body = body.ok().and_then(Result::ok).map(|body| body.to_bytes()).unwrap_or_default();
    let Some(request) = serde_json::from_slice::<AdmissionReview<DynamicObject>>(&body).ok().and_then(|it| it.request)
    else {
        let mut response = Response::new(Full::from("this is not an AdmissionReview\n"));
        *response.status_mut() = StatusCode::BAD_REQUEST;
        return response;
    };
    let verdict = super::verdict(&request, context).await;
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": verdict});
    let mut response = Response::new(Full::from(review.to_string()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
