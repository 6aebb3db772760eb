//! JSON over HTTPS, which is all that Vault and the API server need here. It follows no redirect.

use std::{error::Error, time::Duration};

use http_body_util::{BodyExt, Limited};
use reqwest::{Certificate, Client, Method, redirect::Policy};
use serde_json::Value;

use crate::{KeyStoreError, Result};

const DEADLINE: Duration = Duration::from_secs(5);
/// A full Secret, in JSON.
const MAX_ANSWER_BYTES: usize = 4 << 20;

type Failure = Box<dyn Error + Send + Sync>;

/// Whose certificates are accepted.
pub(crate) enum Trust {
    System,
    /// In PEM form.
    Authority(String),
    Anyone,
}

impl Trust {
    fn client(&self) -> std::result::Result<Client, Failure> {
        // It fails only if one has been installed already.
        #[expect(deprecated, reason = "tonic and kube use ring too, and one provider is enough to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // Keys must go nowhere but to the address that was named.
        let builder = Client::builder().redirect(Policy::none()).no_proxy();
        let builder = match self {
            Self::System => builder,
            Self::Anyone => builder.tls_danger_accept_invalid_certs(true),
            Self::Authority(pem) => match Certificate::from_pem_bundle(pem.as_bytes())? {
                none if none.is_empty() => return Err("ca.crt holds no certificate".into()),
                authorities => builder.tls_certs_only(authorities),
            },
        };
        Ok(builder.build()?)
    }
}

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
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let mut request =
            self.trust.client()?.request(method, format!("{}{path}", self.url)).header("content-type", kind);
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.body(body.map(|body| body.to_string()).unwrap_or_default()).send().await?;
        let status = response.status().as_u16();
        let answer = Limited::new(reqwest::Body::from(response), MAX_ANSWER_BYTES).collect().await?.to_bytes();
        Ok((status, serde_json::from_slice(&answer).unwrap_or_default()))
    }
}
