//! Vault's KV version 2 engine, with a key at `varve/CLUSTER/WRAPPER`.
//!
//! The settings are files in one folder, as a mounted Secret has them: `token`, or else `role`, `auth-mount` and `jwt`
//! for Kubernetes auth; `kv-mount`; and `ca.crt`. All are optional.

use std::{net::IpAddr, path::Path};

use hyper::{Method, Uri};
use serde_json::json;

use crate::{ACCOUNT_DIR, KeyName, KeyStoreError, Result, http::Service, read, read_if_there};

/// Keys and tokens go over the connection, so only this machine may be reached without TLS.
pub fn check_url(url: &str) -> std::result::Result<(), &'static str> {
    let uri =
        url.parse::<Uri>().ok().filter(|uri| url.len() <= 253 && uri.query().is_none() && !url.contains(['@', '#']));
    let is_loopback = |host: &str| host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    match uri.as_ref().and_then(|uri| uri.scheme_str().zip(uri.host())) {
        Some(("https", _)) => Ok(()),
        Some(("http", host)) if is_loopback(host) => Ok(()),
        Some(("http", _)) => Err("keys would cross the network in the clear: use https"),
        _ => Err("write https://HOST:PORT"),
    }
}

pub(crate) struct Session {
    service: Service,
    mount: String,
    /// Whether the token is this session's own, and is to be given back.
    has_logged_in: bool,
}

impl Session {
    pub(crate) async fn open(url: &str, dir: Option<&Path>) -> Result<Self> {
        let setting = |file| dir.map_or(Ok(None), |dir| read_if_there(&dir.join(file)));
        let mount = |file, usual: &str| Ok(setting(file)?.as_deref().unwrap_or(usual).trim_matches('/').to_owned());
        let url = url.trim_end_matches('/').into();
        let mut service = Service { name: "Vault", url, authority: setting("ca.crt")?, token: setting("token")? };
        let has_logged_in = service.token.is_none();
        if has_logged_in {
            let jwt = setting("jwt")?.map_or_else(|| read(&Path::new(ACCOUNT_DIR).join("token")), Ok)?;
            let login = json!({"role": setting("role")?.as_deref().unwrap_or("varve"), "jwt": jwt});
            let path = format!("/v1/auth/{}/login", mount("auth-mount", "kubernetes")?);
            service.token =
                service.call(Method::POST, &path, Some(login)).await?["auth"]["client_token"].as_str().map(Into::into);
        }
        Ok(Self { service, mount: mount("kv-mount", "secret")?, has_logged_in })
    }

    async fn call(
        self,
        method: Method,
        name: KeyName<'_>,
        body: Option<serde_json::Value>,
    ) -> Result<serde_json::Value> {
        let path = format!("/v1/{}/data/varve/{}/{}", self.mount, name.cluster, name.wrapper);
        let outcome = self.service.call(method, &path, body).await;
        if self.has_logged_in {
            // It expires by itself if this fails.
            _ = self.service.call(Method::POST, "/v1/auth/token/revoke-self", None).await;
        }
        outcome
    }

    pub(crate) async fn put(self, name: KeyName<'_>, text: &str) -> Result<()> {
        self.call(Method::POST, name, Some(json!({"options": {"cas": 0}, "data": {"key": text}}))).await.map(drop)
    }

    pub(crate) async fn get(self, name: KeyName<'_>) -> Result<Option<String>> {
        match self.call(Method::GET, name, None).await {
            Err(KeyStoreError::Refused { status: 404, .. }) => Ok(None),
            outcome => Ok(outcome?["data"]["data"]["key"].as_str().map(Into::into)),
        }
    }
}
