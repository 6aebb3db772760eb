//! Vault's KV version 2 engine, with a key at `varve/CLUSTER/WRAPPER`.
//!
//! The settings are files in one folder, as a mounted Secret has them: `token`, or else `role`, `auth-mount` and `jwt`
//! for Kubernetes auth; `kv-mount`; and `ca.crt`, or `insecure` to accept any certificate. All are optional.
//!
//! A URL that ends in `#PROFILE` uses `PROFILE.role` and so on in their place, so one Vault never gets another's token.

use std::{net::IpAddr, path::Path};

use hyper::{Method, Uri};
use serde_json::json;

use crate::{
    ACCOUNT_DIR, KeyName, KeyStoreError, Result,
    files::{read, read_if_there},
    http::{Service, Trust},
};

/// Keys and tokens go over the connection, so only this machine may be reached without TLS.
pub fn check_url(url: &str) -> std::result::Result<(), &'static str> {
    let (url, profile) = url.split_once('#').unwrap_or((url, "none"));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
    if !(1..=63).contains(&profile.len()) || !profile.chars().all(is_plain) {
        return Err("a profile has 1 to 63 letters, digits, dots and hyphens");
    }
    let uri = url.parse::<Uri>().ok().filter(|uri| url.len() <= 253 && uri.query().is_none() && !url.contains('@'));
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
    /// Whether the token came from our own login, and is to be given back.
    has_logged_in: bool,
}

impl Session {
    pub(crate) async fn open(url: &str, dir: Option<&Path>) -> Result<Self> {
        let (url, prefix) =
            url.split_once('#').map_or((url, String::new()), |(url, profile)| (url, format!("{profile}.")));
        let (mut settings, files) =
            ([const { None }; 7], ["ca.crt", "insecure", "token", "jwt", "role", "auth-mount", "kv-mount"]);
        for (setting, file) in settings.iter_mut().zip(files) {
            let Some(dir) = dir else { break };
            *setting = read_if_there(&dir.join(format!("{prefix}{file}"))).await?;
        }
        let [authority, insecure, token, jwt, role, auth_mount, kv_mount] = settings;
        // A Secret takes a while to show in a pod, and the defaults may lead to another engine.
        if !prefix.is_empty() && token.is_none() && role.is_none() {
            let path = dir.unwrap_or(Path::new("")).join(format!("{prefix}role"));
            return Err(KeyStoreError::File { path, cause: std::io::ErrorKind::NotFound });
        }
        let trust = match authority {
            _ if insecure.as_deref() == Some("true") => Trust::Anyone,
            Some(pem) => Trust::Authority(pem),
            None => Trust::System,
        };
        let mount = |given: Option<String>, usual: &str| given.as_deref().unwrap_or(usual).trim_matches('/').to_owned();
        let mut service = Service { name: "Vault", url: url.trim_end_matches('/').into(), trust, token };
        let has_logged_in = service.token.is_none();
        if has_logged_in {
            let jwt = if let Some(jwt) = jwt { jwt } else { read(&Path::new(ACCOUNT_DIR).join("token")).await? };
            let login = json!({"role": role.as_deref().unwrap_or("varve"), "jwt": jwt});
            let path = format!("/v1/auth/{}/login", mount(auth_mount, "kubernetes"));
            service.token =
                service.call(Method::POST, &path, Some(login)).await?["auth"]["client_token"].as_str().map(Into::into);
        }
        Ok(Self { service, mount: mount(kv_mount, "secret"), has_logged_in })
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
