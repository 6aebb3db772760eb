//! From types to CustomResourceDefinitions.

use kube::CustomResourceExt;
use schemars::Schema;
use serde_json::{Value, json};

use crate::*;

/// Derives all that a part of a resource needs. An unset field is left out when it is written.
macro_rules! parts {
    ($($(#[$attribute:meta])* pub struct $name:ident { $($(#[$field_attribute:meta])* pub $field:ident: $kind:ty,)* })*) => {
        $(
            #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
            #[serde(rename_all = "camelCase")]
            $(#[$attribute])*
            pub struct $name {
                $(
                    $(#[$field_attribute])*
                    #[serde(skip_serializing_if = "crate::schema::is_null")]
                    pub $field: $kind,
                )*
            }
        )*
    };
}

/// Likewise for enums of words. The first is Rust's default, and not the API's.
macro_rules! words {
    ($($(#[$attribute:meta])* pub enum $name:ident { $($variants:tt)* })*) => {
        $(
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
            $(#[$attribute])*
            pub enum $name {
                #[default]
                $($variants)*
            }
        )*
    };
}

pub(crate) use {parts, words};

pub(crate) fn is_null(value: &impl serde::Serialize) -> bool {
    json!(value).is_null()
}

pub(crate) fn rule(schema: &mut Schema, rule: &str, message: &str, field: Option<&str>) {
    let mut rule = json!({"rule": rule, "message": message});
    if let Some(field) = field {
        rule["fieldPath"] = format!(".{field}").into();
    }
    let rules = schema.ensure_object().entry("x-kubernetes-validations").or_insert(json!([]));
    rules.as_array_mut().expect("only rules are put there").push(rule);
}

/// CEL's optional fields would be shorter, but the API server takes their comparison to have no bound on its cost.
fn has(root: &str, field: &str) -> String {
    let ends = field.match_indices('.').map(|(end, _)| end).chain([field.len()]);
    format!("({})", ends.map(|end| format!("has({root}.{})", &field[..end])).collect::<Vec<_>>().join(" && "))
}

fn is_kept(field: &str) -> String {
    format!("{} && self.{field} == oldSelf.{field}", has("self", field))
}

/// The fields, given as paths with dots, can be neither changed, set nor unset.
pub(crate) fn immutable(fields: &[&str]) -> impl FnMut(&mut Schema) {
    move |schema| {
        for field in fields {
            let check = format!("{} ? {} : !{}", has("oldSelf", field), is_kept(field), has("self", field));
            rule(schema, &check, "cannot be changed", Some(field));
        }
    }
}

/// The fields can be filled in later, and are fixed from then on.
pub(crate) fn set_once(fields: &[&str]) -> impl FnMut(&mut Schema) {
    move |schema| {
        for field in fields {
            let check = format!("!{} || {}", has("oldSelf", field), is_kept(field));
            rule(schema, &check, "cannot be changed once it is set", Some(field));
        }
    }
}

pub(crate) fn requires(check: &str, message: &str, field: Option<&str>) -> impl FnMut(&mut Schema) {
    move |schema| rule(schema, check, message, field)
}

const QUANTITY: &str = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$";

/// Kubernetes checks its own types only once they are in a pod, when whoever typed them has been told that all is well.
fn check_as_in_a_pod(fields: &mut Value) {
    if fields.get("claims").is_some() {
        for amounts in ["limits", "requests"] {
            fields[amounts]["additionalProperties"]["pattern"] = QUANTITY.into();
        }
    }
    if fields.get("matchExpressions").is_some() {
        fields["matchExpressions"]["items"]["properties"]["operator"]["enum"] =
            json!(["In", "NotIn", "Exists", "DoesNotExist"]);
    }
    if fields.get("tolerationSeconds").is_some() {
        fields["operator"]["enum"] = json!(["", "Equal", "Exists", "Gt", "Lt"]);
        fields["effect"]["enum"] = json!(["", "NoSchedule", "PreferNoSchedule", "NoExecute"]);
    }
}

/// Nothing here is ever null, and the API server knows no unsigned formats. Kubernetes' own types lose their
/// descriptions, which are not ours.
fn tidy(schema: &mut Value, is_borrowed: bool) {
    let Some(object) = schema.as_object_mut() else { return };
    object.shift_remove("nullable");
    if is_borrowed {
        object.shift_remove("description");
    }
    if let Some(values) = object.get_mut("enum").and_then(Value::as_array_mut) {
        values.retain(|value| !value.is_null());
    }
    if let Some(format) =
        object.get_mut("format").filter(|format| format.as_str().is_some_and(|it| it.starts_with("uint")))
    {
        *format = if format == "uint64" || format == "uint" { "int64" } else { "int32" }.into();
    }
    let has = |field: &str| object.get("properties").is_some_and(|properties| properties.get(field).is_some());
    let is_borrowed =
        is_borrowed || ["claims", "tolerationSeconds", "lastTransitionTime", "matchExpressions"].into_iter().any(has);
    if is_borrowed {
        object.shift_remove("description");
    }
    object.get_mut("properties").into_iter().for_each(check_as_in_a_pod);
    for (key, part) in object {
        match (key.as_str(), part) {
            ("properties", Value::Object(fields)) => fields.values_mut().for_each(|field| tidy(field, is_borrowed)),
            ("items" | "additionalProperties", part) => tidy(part, is_borrowed),
            _ => {}
        }
    }
}

pub fn definitions() -> Vec<Value> {
    let all = [
        BlockDevice::crd(),
        ClusterDeploymentConfig::crd(),
        ElasticCluster::crd(),
        ElasticStorageClass::crd(),
        NFSExport::crd(),
        PillarAgent::crd(),
        PillarProtocol::crd(),
        PillarStorageClass::crd(),
        PillarStore::crd(),
        PillarVolumeState::crd(),
        ControlPlane::crd(),
        ControlPlaneOps::crd(),
        OperatorOps::crd(),
        PersistentVolumeOps::crd(),
        StorageClusterOps::crd(),
        StorageDeviceOps::crd(),
        StorageNodeOps::crd(),
        StoragePoolOps::crd(),
        VolumeGroupSnapshotOps::crd(),
        ReplicationOps::crd(),
        ReplicationPair::crd(),
        ReplicationPolicy::crd(),
        ReplicationSlot::crd(),
        ShardGroup::crd(),
        StorageBackup::crd(),
        StorageBackupOps::crd(),
        StorageBackupPolicy::crd(),
        StorageSiteDeployment::crd(),
        TestFailover::crd(),
        SimplyblockDriver::crd(),
        StorageCluster::crd(),
        StorageDevice::crd(),
        StorageNode::crd(),
        StoragePool::crd(),
        VolumeRevert::crd(),
        VolumeState::crd(),
    ];
    let finish = |mut definition: Value| {
        tidy(&mut definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"], false);
        let columns = definition["spec"]["versions"][0]["additionalPrinterColumns"].as_array_mut();
        let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
        columns.expect("every kind has columns").push(age);
        definition["spec"]["names"]["categories"] = json!(["varve"]);
        definition
    };
    all.iter().map(|definition| finish(json!(definition))).collect()
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, env, fs, path::Path};

    #[test]
    fn the_manifests_are_current() {
        // Not a path from the build: clones share their build output, so that may be another's.
        let dir = Path::new("manifests");
        let file = |definition: serde_json::Value| {
            let yaml = serde_saphyr::to_string(&definition).unwrap();
            let name = definition["metadata"]["name"].as_str().unwrap();
            (dir.join(format!("{name}.yaml")), format!("# Generated from crds/src by `make manifests`.\n{yaml}"))
        };
        let wanted: BTreeMap<_, _> = super::definitions().into_iter().map(file).collect();
        if env::var_os("VARVE_WRITE_MANIFESTS").is_some() {
            wanted.iter().for_each(|(path, text)| fs::write(path, text).unwrap());
        }
        let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        let present: BTreeMap<_, _> = paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect();
        assert!(present == wanted, "crds/manifests is stale: run `make manifests`");
    }
}
