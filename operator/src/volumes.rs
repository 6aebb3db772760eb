//! As much of every PersistentVolume and claim as the operator needs. There may be tens of thousands.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeSpec};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Map, Value};
use varve_crds::{
    claim,
    names::{PIN_ANNOTATION, REPLICATION_ANNOTATION},
};

use crate::context::Context;

/// A tenant can put a time there that cannot be parsed, and one such object would fail every list.
fn without_managed_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let mut fields = Map::<String, Value>::deserialize(deserializer)?;
    fields.shift_remove("managedFields");
    serde_json::from_value(fields.into()).map_err(D::Error::custom)
}

#[derive(Deserialize)]
struct Whole {
    #[serde(deserialize_with = "without_managed_fields")]
    metadata: ObjectMeta,
    spec: Option<PersistentVolumeSpec>,
}

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = PersistentVolume)]
#[serde(from = "Whole")]
pub(crate) struct Persistent {
    metadata: ObjectMeta,
    handle: String,
    /// As its volume's labels are to have it, if it is meant for a claim.
    pub(crate) described: Option<claim::Claim>,
    pub(crate) is_retained: bool,
}

impl From<Whole> for Persistent {
    fn from(Whole { metadata, spec }: Whole) -> Self {
        let metadata = ObjectMeta { annotations: None, labels: None, finalizers: None, ..metadata };
        let volume = PersistentVolume { metadata, spec, status: None };
        let (described, spec) = (claim::Claim::of(&volume), volume.spec.unwrap_or_default());
        let is_retained = spec.persistent_volume_reclaim_policy.as_deref() != Some("Delete");
        Self { metadata: volume.metadata, handle: spec.csi.unwrap_or_default().volume_handle, described, is_retained }
    }
}

/// The ids in a volume's handle.
pub(crate) struct Handle<'a> {
    pub(crate) whole: &'a str,
    pub(crate) cluster: &'a str,
    pub(crate) volume: &'a str,
}

impl<'a> Handle<'a> {
    /// `None` for another driver's.
    pub(crate) fn parse(whole: &'a str) -> Option<Self> {
        let [cluster, _, volume] = whole.split(':').collect::<Vec<_>>()[..] else { return None };
        varve_proto::handle::Handle::parse(whole).is_ok().then_some(Self { whole, cluster, volume })
    }
}

impl Persistent {
    pub(crate) fn handle(&self) -> Option<Handle<'_>> {
        Handle::parse(&self.handle)
    }

    /// Its namespace and name.
    pub(crate) fn claim(&self) -> Option<(&str, &str)> {
        self.described.as_ref().map(|claim| (&*claim.namespace, &*claim.name))
    }
}

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = PersistentVolumeClaim)]
pub(crate) struct Claim {
    #[serde(deserialize_with = "without_managed_fields")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: ClaimSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSpec {
    volume_name: String,
    storage_class_name: String,
}

impl Claim {
    pub(crate) fn slim(&mut self) {
        self.annotations_mut().retain(|key, _| [PIN_ANNOTATION, REPLICATION_ANNOTATION].contains(&key.as_str()));
        self.metadata.finalizers = None;
    }

    /// The StorageNode that is to serve it.
    pub(crate) fn pin(&self) -> Option<&str> {
        Some(self.annotations().get(PIN_ANNOTATION)?.trim()).filter(|node| !node.is_empty())
    }

    pub(crate) fn volume_name(&self) -> &str {
        &self.spec.volume_name
    }

    pub(crate) fn class_name(&self) -> &str {
        &self.spec.storage_class_name
    }

    /// A claim can name any volume. It has it only if the volume names it too.
    pub(crate) fn volume(&self, context: &Context) -> Option<Arc<Persistent>> {
        let own = self.metadata.namespace.as_deref().zip(self.metadata.name.as_deref());
        context.caches.volumes.get(self.volume_name()).filter(|it| it.claim() == own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_read_whatever_its_managed_fields_say() {
        let metadata = serde_json::json!({"name": "a", "managedFields": [{"time": "9999-12-31T23:59:59Z"}]});
        assert_eq!(serde_json::from_value::<Claim>(serde_json::json!({"metadata": metadata})).unwrap().name_any(), "a");
    }
}
