//! An entry for each key in one Kubernetes Secret, reached as the pod's service account.

use std::{env, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::Method;
use serde_json::{Value, json};

use crate::{
    ACCOUNT_DIR, KeyStoreError, Result,
    files::read,
    http::{Service, Trust},
};

async fn call(method: Method, secret: &str, body: Option<Value>) -> Result<Value> {
    let name = "the API server";
    let (Ok(host), Ok(port)) = (env::var("KUBERNETES_SERVICE_HOST"), env::var("KUBERNETES_SERVICE_PORT")) else {
        return Err(KeyStoreError::Unreachable { service: name.into(), cause: "this is no pod".into() });
    };
    let url = if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") };
    let [authority, token, namespace] = ["ca.crt", "token", "namespace"].map(|file| Path::new(ACCOUNT_DIR).join(file));
    let service =
        Service { name, url, trust: Trust::Authority(read(&authority).await?), token: Some(read(&token).await?) };
    service.call(method, &format!("/api/v1/namespaces/{}/secrets/{secret}", read(&namespace).await?), body).await
}

pub(crate) async fn put(secret: &str, name: &str, text: &str) -> Result<()> {
    call(Method::PATCH, secret, Some(json!({"data": {name: BASE64_STANDARD.encode(text)}}))).await.map(drop)
}

pub(crate) async fn get(secret: &str, name: &str) -> Result<Option<String>> {
    let found = call(Method::GET, secret, None).await?;
    Ok(found["data"][name].as_str().and_then(|value| String::from_utf8(BASE64_STANDARD.decode(value).ok()?).ok()))
}
