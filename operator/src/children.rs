//! The objects that the operator makes for a resource, written by server-side apply.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::{Value, json};
use varve_crds::names::fingerprint;

use crate::{
    Result,
    context::{Context, MANAGER},
};

pub(crate) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", MANAGER);
/// The name of the workload that a pod belongs to.
pub(crate) const WORKLOAD_LABEL: &str = "varve.io/workload";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Service,
    EndpointSlice,
    StatefulSet,
    DaemonSet,
    Deployment,
    CsiDriver,
    DisruptionBudget,
    Certificate,
}

impl Kind {
    /// cert-manager need not be installed.
    pub(crate) const WATCHED: [Self; 7] = [
        Self::Service,
        Self::EndpointSlice,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::Deployment,
        Self::CsiDriver,
        Self::DisruptionBudget,
    ];

    pub(crate) fn resource(self) -> ApiResource {
        let (group, kind) = match self {
            Self::Service => ("", "Service"),
            Self::EndpointSlice => ("discovery.k8s.io", "EndpointSlice"),
            Self::StatefulSet => ("apps", "StatefulSet"),
            Self::DaemonSet => ("apps", "DaemonSet"),
            Self::Deployment => ("apps", "Deployment"),
            Self::CsiDriver => ("storage.k8s.io", "CSIDriver"),
            Self::DisruptionBudget => ("policy", "PodDisruptionBudget"),
            Self::Certificate => ("cert-manager.io", "Certificate"),
        };
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind))
    }

    pub(crate) fn api(self, client: &Client, namespace: &str) -> Api<DynamicObject> {
        match self {
            Self::CsiDriver => Api::all_with(client.clone(), &self.resource()),
            _ => Api::namespaced_with(client.clone(), namespace, &self.resource()),
        }
    }
}

/// The resource with which the garbage collector deletes an object.
#[derive(Clone)]
pub(crate) struct Owner(Option<OwnerReference>);

impl Owner {
    /// For all that serves data or lets it be served. A deletion in the foreground takes what a resource owns at once,
    /// whatever its finalizer waits for. So these are removed by name, just before the finalizer is.
    pub(crate) const NONE: Self = Self(None);

    pub(crate) fn of(resource: &impl Resource<DynamicType = ()>) -> Self {
        Self(resource.controller_owner_ref(&()))
    }

    pub(crate) fn references(self) -> Option<Vec<OwnerReference>> {
        self.0.map(|reference| vec![reference])
    }
}

/// The digest of what was last applied to a child, and the version that came of it.
type Outcome = (String, Option<String>);

#[derive(Default)]
pub(crate) struct Applied(Mutex<HashMap<(Kind, String), Outcome>>);

/// What is unset in a resource is left out of its children.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => {
            items.retain(|item| !item.is_null());
            items.iter_mut().for_each(drop_nulls);
        }
        _ => {}
    }
}

pub(crate) fn digest(value: &Value) -> String {
    fingerprint(&value.to_string()).simple().to_string()
}

/// The part of a workload's spec that says which pods it has.
pub(crate) fn pods(workload: &str, annotations: Value, spec: Value) -> Value {
    let labels = json!({WORKLOAD_LABEL: workload, MANAGED_BY.0: MANAGED_BY.1, "app.kubernetes.io/part-of": "varve"});
    json!({
        "selector": {"matchLabels": {WORKLOAD_LABEL: workload}},
        "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec},
    })
}

/// Adds the fields of one object to another.
pub(crate) fn with(mut base: Value, more: Value) -> Value {
    if let (Some(base), Value::Object(more)) = (base.as_object_mut(), more) {
        base.extend(more);
    }
    base
}

/// Keeps a pod to these workers.
pub(crate) fn only_on<'a>(workers: impl IntoIterator<Item = &'a str>) -> Value {
    let term = |name| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
    let terms: Vec<_> = workers.into_iter().map(term).collect();
    json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}})
}

/// A count in a workload's status. Kubernetes leaves out a zero.
pub(crate) fn count(workload: &DynamicObject, field: &str) -> u32 {
    workload.data["status"][field].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0)
}

impl Context {
    pub(crate) fn child(&self, kind: Kind, name: &str) -> Option<Arc<DynamicObject>> {
        self.caches.children.get(&kind)?.get(name)
    }

    /// It makes no request if neither the spec nor the object has changed since the last time.
    pub(crate) async fn apply(&self, owner: Owner, kind: Kind, name: &str, spec: Value) -> Result<Arc<DynamicObject>> {
        self.apply_annotated(owner, kind, name, Value::Null, spec).await
    }

    pub(crate) async fn apply_annotated(
        &self,
        owner: Owner,
        kind: Kind,
        name: &str,
        annotations: Value,
        spec: Value,
    ) -> Result<Arc<DynamicObject>> {
        self.apply_whole(owner, kind, name, json!({"metadata": {"annotations": annotations}, "spec": spec})).await
    }

    /// `manifest` has all but the object's kind, its name and its owner.
    pub(crate) async fn apply_whole(
        &self,
        owner: Owner,
        kind: Kind,
        name: &str,
        manifest: Value,
    ) -> Result<Arc<DynamicObject>> {
        let ApiResource { api_version, kind: kind_name, .. } = kind.resource();
        let mut manifest = with(manifest, json!({"apiVersion": api_version, "kind": kind_name}));
        let metadata = &mut manifest["metadata"];
        (metadata["name"], metadata["ownerReferences"]) = (name.into(), json!(owner.references()));
        metadata["labels"][MANAGED_BY.0] = MANAGED_BY.1.into();
        drop_nulls(&mut manifest);
        let (key, wanted) = ((kind, name.to_owned()), digest(&manifest));
        let applied = || self.applied.0.lock().expect("nothing panics while it holds the map");
        let is_current =
            |present: &Arc<DynamicObject>| applied().get(&key) == Some(&(wanted.clone(), present.resource_version()));
        if let Some(present) = self.child(kind, name).filter(is_current) {
            return Ok(present);
        }
        let api = kind.api(&self.client, &self.config.namespace);
        let object = api.patch(name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(manifest)).await?;
        applied().insert(key, (wanted, object.resource_version()));
        Ok(object.into())
    }

    /// A pod that no workload keeps. One of that name that is there already is left as it is.
    pub(crate) async fn create_pod(&self, name: &str, label: (&str, &str), owner: Owner, spec: Value) -> Result<()> {
        let labels = json!({label.0: label.1, MANAGED_BY.0: MANAGED_BY.1, "app.kubernetes.io/part-of": "varve"});
        let metadata = json!({"name": name, "labels": labels, "ownerReferences": owner.references()});
        let pod: Pod =
            serde_json::from_value(json!({"metadata": metadata, "spec": spec})).expect("it has the form of one");
        self.create(&self.api(), &pod).await.map(drop)
    }

    /// It does not go by the cache, which may lack what was made a moment ago.
    pub(crate) async fn remove(&self, kind: Kind, name: &str) -> Result<()> {
        kind.api(&self.client, &self.config.namespace).delete_opt(name, &DeleteParams::background()).await?;
        Ok(())
    }
}
