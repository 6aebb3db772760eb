//! What the operator does on a hub of Open Cluster Management. It reaches managed clusters only through the hub's own
//! API: a ManifestWork puts objects there, and a ManagedClusterView reads one.

pub(crate) mod drill;
pub(crate) mod site;

use kube::{
    Api, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use varve_crds::names::fingerprint;

use crate::{
    Error, Result,
    context::{Context, MANAGER},
};

/// On a work or a view: the uid of the resource that it is for, which is in another namespace and so cannot own it.
const FOR_LABEL: &str = "varve.io/for";
const VIEW_INTERVAL_SECONDS: u32 = 5;

/// One managed cluster, as one resource uses it.
struct Spoke<'a> {
    cluster: &'a str,
    uid: String,
    context: &'a Context,
}

/// Its status and its message.
fn condition(object: &DynamicObject, kind: &str) -> Option<(bool, String)> {
    let found = object.data["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == kind)?;
    let is_current = found["observedGeneration"].as_i64().is_none_or(|seen| Some(seen) >= object.metadata.generation);
    is_current.then(|| (found["status"] == "True", found["message"].as_str().unwrap_or_default().into()))
}

impl<'a> Spoke<'a> {
    fn new(cluster: &'a str, user: &impl Resource, context: &'a Context) -> Self {
        Self { cluster, uid: user.uid().unwrap_or_default(), context }
    }

    fn api(&self, resource: &ApiResource) -> Api<DynamicObject> {
        self.context.untyped(resource, Some(&self.cluster.into()))
    }

    fn works() -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("work.open-cluster-management.io", "v1", "ManifestWork"))
    }

    fn views() -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(
            "view.open-cluster-management.io",
            "v1beta1",
            "ManagedClusterView",
        ))
    }

    fn work_name(&self) -> String {
        format!("varve-{}", self.uid)
    }

    /// It writes only if the spec differs.
    async fn ensure(&self, resource: &ApiResource, name: &str, spec: Value) -> Result<DynamicObject> {
        let (api, digest) = (self.api(resource), crate::children::digest(&spec));
        let is_current = |present: &DynamicObject| present.annotations().get("varve.io/digest") == Some(&digest);
        let outcome = match api.get(name).await {
            Ok(present) if is_current(&present) => Ok(present),
            _ => {
                let metadata =
                    json!({"name": name, "labels": {FOR_LABEL: self.uid}, "annotations": {"varve.io/digest": digest}});
                let object = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "spec": spec});
                api.patch(name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(object)).await
            }
        };
        outcome.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 404 => Error::Waiting(format!(
                "this is no hub with the kind {} and a managed cluster {}",
                resource.kind, self.cluster
            )),
            kube::Error::Api(status) if status.code == 403 => {
                Error::Waiting("the chart needs the value hub=true".into())
            }
            other => other.into(),
        })
    }

    /// Waits until the objects are applied. `options` has the work's other fields.
    async fn deliver(&self, manifests: Vec<Value>, options: Value) -> Result<()> {
        let spec = crate::children::with(json!({"workload": {"manifests": manifests}}), options);
        let work = self.ensure(&Self::works(), &self.work_name(), spec).await?;
        let of_manifests = work.data["status"]["resourceStatus"]["manifests"].as_array().into_iter().flatten();
        let mut conditions = of_manifests.flat_map(|it| it["conditions"].as_array().into_iter().flatten());
        let detail = conditions
            .find(|it| it["type"] == "Applied" && it["status"] == "False")
            .and_then(|it| it["message"].as_str());
        match condition(&work, "Applied") {
            Some((true, _)) => Ok(()),
            Some((false, why)) => Err(Error::Refused(format!("{} refuses: {}", self.cluster, detail.unwrap_or(&why)))),
            None => Err(Error::Waiting(format!("waiting for {} to take the work", self.cluster))),
        }
    }

    /// `None` if it is not there. It waits for the first answer, and later ones may be some seconds old.
    async fn view<K: Resource<DynamicType = ()> + DeserializeOwned>(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<K>> {
        let (kind, cluster) = (K::kind(&()), self.cluster);
        let scope = json!({
            "apiGroup": K::group(&()),
            "version": K::version(&()),
            "kind": kind,
            "namespace": namespace,
            "name": name,
            "updateIntervalSeconds": VIEW_INTERVAL_SECONDS,
        });
        let own = format!("varve-{}", fingerprint(&format!("{} {scope}", self.uid)));
        let mut view = self.ensure(&Self::views(), &own, json!({"scope": scope})).await?;
        match condition(&view, "Processing") {
            Some((true, _)) => serde_json::from_value(view.data["status"]["result"].take())
                .map_err(|error| Error::Refused(format!("the {kind} {name} of {cluster} cannot be read: {error}"))),
            Some((false, why)) if why.contains("not found") => Ok(None),
            Some((false, why)) => Err(Error::Waiting(format!("{cluster} does not show the {kind} {name}: {why}"))),
            None => Err(Error::Waiting(format!("waiting for {cluster} to show the {kind} {name}"))),
        }
    }

    /// Returns whether they are gone.
    async fn remove(&self, resource: &ApiResource) -> Result<bool> {
        let (api, own) = (self.api(resource), ListParams::default().labels(&format!("{FOR_LABEL}={}", self.uid)));
        let present = match api.list_metadata(&own).await {
            Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => return Ok(true),
            outcome => outcome?.items,
        };
        for object in present.iter().filter(|it| it.metadata.deletion_timestamp.is_none()) {
            api.delete_opt(&object.name_any(), &DeleteParams::default()).await?;
        }
        Ok(present.is_empty())
    }
}
