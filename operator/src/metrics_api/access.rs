//! Who asks, and whether they may. Only the API server's proxy is believed when it names a user.

use std::{collections::BTreeMap, sync::Arc};

use hyper::{StatusCode, http::request::Parts};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::{Api, api::PostParams};
use tokio_rustls::rustls::{
    RootCertStore,
    crypto::ring,
    pki_types::{CertificateDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

use super::{GROUP, Refusal, VERSION, objects::Scope};
use crate::{caches::FRONT_PROXY, context::Context};

fn setting(key: &str, context: &Context) -> Option<String> {
    context.caches.front_proxy.get(FRONT_PROXY)?.data.as_ref()?.get(&format!("requestheader-{key}")).cloned()
}

/// Where the API server has no proxy, no client is asked for a certificate, and so none is let in.
pub(crate) fn proxy_verifier(context: &Context) -> Arc<dyn ClientCertVerifier> {
    let (pem, mut roots) = (setting("client-ca-file", context).unwrap_or_default(), RootCertStore::empty());
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    #[expect(deprecated, reason = "tonic and kube use ring too, and one provider is enough to build")]
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), ring::default_provider().into());
    // The webhook's calls come without one.
    verifier.allow_unauthenticated().build().unwrap_or_else(|_| WebPkiClientVerifier::no_client_auth())
}

pub(super) fn user(
    request: &Parts,
    caller: Option<&str>,
    context: &Context,
) -> Result<SubjectAccessReviewSpec, Refusal> {
    let list = |key: &str| serde_json::from_str::<Vec<String>>(&setting(key, context).unwrap_or("[]".into())).ok();
    let values = |header: &str| -> Vec<String> {
        request.headers.get_all(header).iter().map(|it| String::from_utf8_lossy(it.as_bytes()).into_owned()).collect()
    };
    let all = |key: &str| list(key).unwrap_or_default().iter().flat_map(|header| values(header)).collect::<Vec<_>>();
    let is_proxy = caller
        .zip(list("allowed-names"))
        .is_some_and(|(name, allowed)| allowed.is_empty() || allowed.iter().any(|it| it == name));
    let Some(user) = all("username-headers").into_iter().next().filter(|_| is_proxy) else {
        return Err((StatusCode::UNAUTHORIZED, "ask through Kubernetes's API server".into()));
    };
    // These can narrow what a user may do, as a token's scopes.
    let mut extra = BTreeMap::new();
    for prefix in list("extra-headers-prefix").unwrap_or_default() {
        for header in request.headers.keys() {
            let key = header.as_str().strip_prefix(&prefix.to_ascii_lowercase());
            let key = key.and_then(|key| form_urlencoded::parse(key.as_bytes()).next());
            extra.extend(key.map(|(key, _)| (key.into_owned(), values(header.as_str()))));
        }
    }
    Ok(SubjectAccessReviewSpec {
        user: Some(user),
        groups: Some(all("group-headers")),
        extra: Some(extra),
        ..Default::default()
    })
}

pub(super) async fn authorize(
    user: SubjectAccessReviewSpec,
    plural: &str,
    scope: Scope<'_>,
    context: &Context,
) -> Result<(), Refusal> {
    let verb = if scope.name.is_some() { "get" } else { "list" };
    let refusal = format!("{} cannot {verb} {plural}.{GROUP} there", user.user.as_deref().unwrap_or_default());
    let resource_attributes = Some(ResourceAttributes {
        verb: Some(verb.into()),
        group: Some(GROUP.into()),
        version: Some(VERSION.into()),
        resource: Some(plural.into()),
        namespace: scope.namespace.map(Into::into),
        name: scope.name.map(Into::into),
        ..Default::default()
    });
    let review =
        SubjectAccessReview { spec: SubjectAccessReviewSpec { resource_attributes, ..user }, ..Default::default() };
    match Api::all(context.client.clone()).create(&PostParams::default(), &review).await {
        Ok(SubjectAccessReview { status: Some(status), .. }) if status.allowed => Ok(()),
        Ok(_) => Err((StatusCode::FORBIDDEN, refusal)),
        Err(error) => Err((StatusCode::SERVICE_UNAVAILABLE, crate::explain(&error))),
    }
}
