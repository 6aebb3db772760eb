//! What an operation acts on, and the lock on that.

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, Patch, PatchParams},
};
use serde_json::{Value, json};
use varve_crds::{ControlPlane, StorageCluster, StorageDevice, StorageNode, StoragePool, names::LOCK_ANNOTATION};

use crate::{Result, context::Context};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    ControlPlane(String),
    Cluster(String),
    Node(String),
    Device(String),
    Pool(String),
    Volume(String),
    /// It has no place for a lock. Operations with the same text still take turns.
    Unlocked(String),
}

pub(super) struct Lock {
    api: Api<DynamicObject>,
    object: DynamicObject,
    is_annotation: bool,
}

pub(super) enum Found {
    Lock(Box<Lock>),
    /// With its kind and name.
    Missing(String),
    Unlocked,
}

impl Target {
    pub(super) async fn find(&self, context: &Context) -> Result<Found> {
        let (resource, name) = match self {
            Self::ControlPlane(name) => (ApiResource::erase::<ControlPlane>(&()), name),
            Self::Cluster(name) => (ApiResource::erase::<StorageCluster>(&()), name),
            Self::Node(name) => (ApiResource::erase::<StorageNode>(&()), name),
            Self::Device(name) => (ApiResource::erase::<StorageDevice>(&()), name),
            Self::Pool(name) => (ApiResource::erase::<StoragePool>(&()), name),
            Self::Volume(name) => (ApiResource::erase::<PersistentVolume>(&()), name),
            Self::Unlocked(_) => return Ok(Found::Unlocked),
        };
        let is_annotation = matches!(self, Self::Volume(_));
        let api = context.untyped(&resource, (!is_annotation).then_some(&context.config.namespace));
        Ok(match api.get_opt(name).await? {
            Some(object) => Found::Lock(Lock { api, object, is_annotation }.into()),
            None => Found::Missing(format!("{} {name}", resource.kind)),
        })
    }
}

impl Lock {
    pub(super) fn holder(&self) -> Option<&str> {
        match self.is_annotation {
            true => self.object.annotations().get(LOCK_ANNOTATION).map(String::as_str),
            false => self.object.data["status"]["activeOpsRef"].as_str(),
        }
    }

    /// It fails if the target has changed since it was found.
    pub(super) async fn give_to(&self, holder: Option<&str>) -> Result<()> {
        let (name, params) = (self.object.name_any(), PatchParams::default());
        let mut patch: Value = json!({"metadata": {"resourceVersion": self.object.resource_version()}});
        if self.is_annotation {
            patch["metadata"]["annotations"] = json!({LOCK_ANNOTATION: holder});
            self.api.patch(&name, &params, &Patch::Merge(patch)).await?;
        } else {
            patch["status"] = json!({"activeOpsRef": holder});
            self.api.patch_status(&name, &params, &Patch::Merge(patch)).await?;
        }
        Ok(())
    }
}
