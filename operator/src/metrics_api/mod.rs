//! metrics.simplyblock.io, which the API server aggregates. Nothing of it is stored: each request asks the control plane.

mod access;
mod objects;

use std::collections::HashMap;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Response, StatusCode,
    header::{ACCEPT, CONTENT_TYPE, HeaderValue},
    http::request::Parts,
};
use k8s_openapi::{ByteString, api::admissionregistration::v1::ValidatingWebhookConfiguration};
use kube::{
    Resource,
    api::{ApiResource, GroupVersionKind, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

pub(crate) use self::access::proxy_verifier;
use self::objects::{Kind, Scope};
use crate::{
    Result,
    context::{Context, MANAGER},
};

const GROUP: &str = "metrics.simplyblock.io";
const VERSION: &str = "v1alpha2";

/// Each request has the control plane go through its volumes.
static TURNS: Semaphore = Semaphore::const_new(8);

type Refusal = (StatusCode, String);

/// An API that does not answer holds up the deletion of every namespace, so it goes with `owner`, which the chart has.
pub(crate) async fn register(owner: &ValidatingWebhookConfiguration, authority: &str, context: &Context) -> Result<()> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("apiregistration.k8s.io", "v1", "APIService"));
    let (name, params) = (format!("{VERSION}.{GROUP}"), PatchParams::apply(MANAGER).force());
    let service = json!({
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "metadata": {"name": name, "ownerReferences": [owner.owner_ref(&())]},
        "spec": {
            "group": GROUP,
            "version": VERSION,
            "groupPriorityMinimum": 100,
            "versionPriority": 100,
            "service": {"namespace": context.config.namespace, "name": MANAGER, "port": 443},
            "caBundle": ByteString(authority.into()),
        },
    });
    context.untyped(&resource, None).patch(&name, &params, &Patch::Apply(service)).await?;
    Ok(())
}

/// `caller` is the name in the client's certificate, which has been verified.
pub(crate) async fn answer(request: &Parts, caller: Option<&str>, context: &Context) -> Response<Full<Bytes>> {
    let (code, body) = match serve(request, caller, context).await {
        Ok(body) => (StatusCode::OK, body),
        Err((code, message)) => {
            let reason = code.canonical_reason().unwrap_or_default().replace(' ', "");
            let status = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code.as_u16(), "reason": reason, "message": message});
            (code, status)
        }
    };
    let mut response = Response::new(Full::from(body.to_string()));
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn discovery() -> Value {
    let resource = |kind: Kind| json!({"name": kind.plural(), "singularName": "", "kind": kind.name(), "shortNames": [kind.short_name()], "namespaced": true, "verbs": ["get", "list"]});
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": format!("{GROUP}/{VERSION}"), "resources": Kind::ALL.map(resource)})
}

async fn serve(request: &Parts, caller: Option<&str>, context: &Context) -> Result<Value, Refusal> {
    let user = access::user(request, caller, context)?;
    let unknown = || (StatusCode::NOT_FOUND, "there is no such resource".to_owned());
    let (namespace, plural, name) = match request.uri.path().trim_matches('/').split('/').collect::<Vec<_>>()[..] {
        ["apis", GROUP, VERSION] => return Ok(discovery()),
        ["apis", GROUP, VERSION, plural] => (None, plural, None),
        ["apis", GROUP, VERSION, "namespaces", namespace, plural] => (Some(namespace), plural, None),
        ["apis", GROUP, VERSION, "namespaces", namespace, plural, name] => (Some(namespace), plural, Some(name)),
        _ => return Err(unknown()),
    };
    let kind = Kind::ALL.into_iter().find(|kind| kind.plural() == plural).ok_or_else(unknown)?;
    let query: HashMap<_, _> = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).collect();
    let has = |key: &str| query.get(key).is_some_and(|value| !["", "0", "false"].contains(&&**value));
    if request.method != Method::GET || has("watch") {
        return Err((StatusCode::METHOD_NOT_ALLOWED, "metrics can only be got and listed".into()));
    }
    if has("labelSelector") || has("fieldSelector") {
        return Err((StatusCode::BAD_REQUEST, "metrics have no labels, and cannot be selected by field".into()));
    }
    let _turn = TURNS.try_acquire().map_err(|_| (StatusCode::TOO_MANY_REQUESTS, "try again shortly".to_owned()))?;
    let scope = Scope { namespace, name };
    access::authorize(user, plural, scope, context).await?;
    let objects =
        kind.objects(scope, context).await.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
    if let Some(name) = name.filter(|_| objects.is_empty()) {
        return Err((StatusCode::NOT_FOUND, format!("{plural}.{GROUP} \"{name}\" not found")));
    }
    let wants_table =
        request.headers.get(ACCEPT).and_then(|it| it.to_str().ok()).is_some_and(|it| it.contains("as=Table"));
    Ok(match (wants_table, name) {
        (true, _) => table(&objects),
        (false, Some(_)) => objects[0].clone(),
        (false, None) => {
            json!({"apiVersion": format!("{GROUP}/{VERSION}"), "kind": format!("{}List", kind.name()), "metadata": {}, "items": objects})
        }
    })
}

fn table(objects: &[Value]) -> Value {
    let column = |name: &str| json!({"name": name, "type": "string", "format": if name == "Name" { "name" } else { "" }, "description": "", "priority": 0});
    let row = |object: &Value| {
        let (capacity, unknown) = (&object["capacity"], || "-".to_owned());
        let size = |field: &str| {
            capacity[field].as_str().and_then(|it| it.parse().ok()).map_or_else(unknown, varve_types::size::human)
        };
        let percent = capacity["utilizationPercent"].as_u64().map_or_else(unknown, |it| format!("{it}%"));
        json!({
            "cells": [object["metadata"]["name"], size("total"), size("used"), size("free"), size("provisioned"), percent],
            "object": {"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": object["metadata"]},
        })
    };
    json!({
        "apiVersion": "meta.k8s.io/v1",
        "kind": "Table",
        "metadata": {},
        "columnDefinitions": (["Name", "Total", "Used", "Free", "Provisioned", "Utilization"].map(column)),
        "rows": objects.iter().map(row).collect::<Vec<_>>(),
    })
}
