//! JSON over HTTPS, which is all that Vault and the API server need here. It follows no redirect.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::Value;

use crate::{KeyStoreError, Result, trust::Trust};

const DEADLINE: Duration = Duration::from_secs(5);
/// A full Secret, in JSON.
const MAX_ANSWER_BYTES: usize = 4 << 20;

pub(crate) type Failure = Box<dyn Error + Send + Sync>;

pub(crate) struct Service {
    /// For errors.
    pub(crate) name: &'static str,
    pub(crate) url: String,
    pub(crate) trust: Trust,
    /// Sent as a bearer's, which both kinds of service take.
    pub(crate) token: Option<String>,
}

impl Service {
    pub(crate) async fn call(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let service = || format!("{} at {}", self.name, self.url);
        let outcome = tokio::time::timeout(DEADLINE, self.exchange(method, path, body)).await;
        let (status, answer) = outcome.unwrap_or_else(|_| Err("it does not answer".into())).map_err(|error| {
            let causes = std::iter::successors(Some(&*error as &dyn Error), |error| (*error).source());
            KeyStoreError::Unreachable {
                service: service(),
                cause: causes.last().map(ToString::to_string).unwrap_or_default(),
            }
        })?;
        if (200..300).contains(&status) {
            return Ok(answer);
        }
        // The API server quotes a patch that it finds invalid.
        let said = [&answer["errors"][0], &answer["reason"]].into_iter().find_map(Value::as_str).unwrap_or("no reason");
        let message = format!("{:.300}", said.split_whitespace().collect::<Vec<_>>().join(" "));
        Err(KeyStoreError::Refused { service: service(), status, message })
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> std::result::Result<(u16, Value), Failure> {
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(self.trust.config()?).https_or_http().enable_http1().build();
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let mut request =
            Request::builder().method(method).uri(format!("{}{path}", self.url)).header("content-type", kind);
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(Full::new(Bytes::from(body.map(|body| body.to_string()).unwrap_or_default())))?;
        let response = Client::builder(TokioExecutor::new()).build(connector).request(request).await?;
        let status = response.status().as_u16();
        let answer = Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect().await?.to_bytes();
        Ok((status, serde_json::from_slice(&answer).unwrap_or_default()))
    }
}
