//! As much of every PersistentVolume and claim as the operator needs. There may be tens of thousands.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Map, Value};
use varve_crds::names::PIN_ANNOTATION;

/// A tenant can put a time there that cannot be parsed, and one such object would fail every list.
fn without_managed_fields<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    let mut fields = Map::<String, Value>::deserialize(deserializer)?;
    fields.shift_remove("managedFields");
    serde_json::from_value(fields.into()).map_err(D::Error::custom)
}

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = PersistentVolume)]
pub(crate) struct Persistent {
    #[serde(deserialize_with = "without_managed_fields")]
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    csi: Csi,
    claim_ref: Option<ClaimRef>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Csi {
    volume_handle: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ClaimRef {
    namespace: String,
    name: String,
}

/// The ids in a volume's handle.
pub(crate) struct Handle<'a> {
    pub(crate) whole: &'a str,
    pub(crate) cluster: &'a str,
    pub(crate) volume: &'a str,
}

impl Persistent {
    pub(crate) fn slim(&mut self) {
        (self.metadata.annotations, self.metadata.labels, self.metadata.finalizers) = (None, None, None);
    }

    /// `None` for another driver's.
    pub(crate) fn handle(&self) -> Option<Handle<'_>> {
        let whole = &self.spec.csi.volume_handle;
        let [cluster, _, volume] = whole.split(':').collect::<Vec<_>>()[..] else { return None };
        volume.parse::<varve_types::VolumeId>().is_ok().then_some(Handle { whole, cluster, volume })
    }

    /// Its namespace and name.
    pub(crate) fn claim(&self) -> Option<(&str, &str)> {
        self.spec.claim_ref.as_ref().map(|claim| (&*claim.namespace, &*claim.name))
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
}

impl Claim {
    pub(crate) fn slim(&mut self) {
        self.annotations_mut().retain(|key, _| key == PIN_ANNOTATION);
        (self.metadata.labels, self.metadata.finalizers) = (None, None);
    }

    /// The StorageNode that is to serve it.
    pub(crate) fn pin(&self) -> Option<&str> {
        Some(self.annotations().get(PIN_ANNOTATION)?.trim()).filter(|node| !node.is_empty())
    }

    pub(crate) fn volume_name(&self) -> &str {
        &self.spec.volume_name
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
