//! A CRD may gain optional fields and values, and may relax its demands. Whatever it took before, it has to take and keep.

use std::{fs, path::Path};

use serde_json::{Value, json};

use super::{MANIFESTS, assert_no_break, files_in};

/// These decide what a stored object means, or how it is merged.
const FIXED: [&str; 9] = [
    "type",
    "format",
    "default",
    "nullable",
    "x-kubernetes-int-or-string",
    "x-kubernetes-preserve-unknown-fields",
    "x-kubernetes-list-type",
    "x-kubernetes-list-map-keys",
    "x-kubernetes-map-type",
];
const FLOORS: [&str; 4] = ["minimum", "minLength", "minItems", "minProperties"];
const CEILINGS: [&str; 4] = ["maximum", "maxLength", "maxItems", "maxProperties"];
/// Which of two is the laxer cannot be told here, so one may only stay or go.
const OPAQUE: [&str; 6] = ["pattern", "anyOf", "oneOf", "allOf", "not", "multipleOf"];

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn is_within(some: &Value, all: &Value) -> bool {
    items(some).all(|one| items(all).any(|it| it == one))
}

fn compare_schemas(path: &str, old: &Value, new: &Value, found: &mut Vec<String>) {
    if new.is_null() {
        return found.push(format!("{path} is gone"));
    }
    let bound = |schema: &Value, key, none: f64| Value::as_f64(&schema[key]).unwrap_or(none);
    let rules = |schema: &Value| items(&schema["x-kubernetes-validations"]).map(|it| it["rule"].clone()).collect();
    let mut broken: Vec<_> = FIXED.into_iter().filter(|key| old[key] != new[key]).collect();
    broken.extend(FLOORS.into_iter().filter(|key| bound(new, *key, f64::MIN) > bound(old, *key, f64::MIN)));
    broken.extend(CEILINGS.into_iter().filter(|key| bound(new, *key, f64::MAX) < bound(old, *key, f64::MAX)));
    broken.extend(OPAQUE.into_iter().filter(|key| !new[key].is_null() && new[key] != old[key]));
    let keeps_values = new["enum"].is_null() || (!old["enum"].is_null() && is_within(&old["enum"], &new["enum"]));
    broken.extend((!keeps_values).then_some("enum"));
    broken.extend((!is_within(&new["required"], &old["required"])).then_some("required"));
    broken.extend((!is_within(&rules(new), &rules(old))).then_some("rules"));
    found.extend(broken.into_iter().map(|key| format!("{path} has changed its {key}")));

    for (name, field) in old["properties"].as_object().into_iter().flatten() {
        compare_schemas(&format!("{path}.{name}"), field, &new["properties"][name], found);
    }
    for key in ["items", "additionalProperties"].into_iter().filter(|key| old[key].is_object()) {
        compare_schemas(&format!("{path}[]"), &old[key], &new[key], found);
    }
}

/// Of the `spec` of two CRDs.
fn compare(old: &Value, new: &Value) -> Vec<String> {
    let (kind, mut found) = (old["names"]["kind"].as_str().unwrap(), Vec::new());
    let keeps_names = ["kind", "plural", "singular"].iter().all(|key| old["names"][key] == new["names"][key])
        && ["shortNames", "categories"].iter().all(|key| is_within(&old["names"][key], &new["names"][key]));
    if !keeps_names || old["scope"] != new["scope"] {
        found.push(format!("{kind} is gone, or has changed its names or its scope"));
    }
    for version in items(&old["versions"]) {
        let is_it = |it: &&Value| ["name", "served", "subresources"].iter().all(|key| it[key] == version[key]);
        let [old, new] = [version, items(&new["versions"]).find(is_it).unwrap_or(&Value::Null)];
        let [old, new] = [old, new].map(|version| &version["schema"]["openAPIV3Schema"]);
        compare_schemas(&format!("{kind}/{}", version["name"].as_str().unwrap()), old, new, &mut found);
    }
    found
}

fn breaks(old: &Path, new: &Path) -> Vec<String> {
    let spec = |path: &Path| match fs::read_to_string(path) {
        Ok(text) => serde_saphyr::from_str::<Value>(&text).unwrap()["spec"].take(),
        Err(_) => Value::Null,
    };
    let files = files_in(old, ".yaml");
    assert!(!files.is_empty());
    files.iter().flat_map(|path| compare(&spec(path), &spec(&new.join(path.file_name().unwrap())))).collect()
}

#[test]
fn the_resources_take_all_that_they_ever_took() {
    assert_no_break(MANIFESTS, breaks);
}

#[test]
fn each_kind_of_break_is_noticed() {
    let crd = |list: Value| {
        let schema = json!({"openAPIV3Schema": {"properties": {"list": {"items": list}}}});
        json!({"names": {"kind": "Thing"}, "versions": [{"name": "v1", "served": true, "schema": schema}]})
    };
    let old = json!({"type": "object", "maxProperties": 9, "enum": [1, 2], "properties": {"a": {"type": "string"}}});
    let is_break = |key: &str, value| {
        let mut new = old.clone();
        new[key] = value;
        !compare(&crd(old.clone()), &crd(new)).is_empty()
    };
    for (key, harmful, harmless) in [
        ("properties", json!({"b": {"type": "string"}}), json!({"a": {"type": "string"}, "b": {"type": "integer"}})),
        ("type", json!("array"), json!("object")),
        ("maxProperties", json!(8), json!(10)),
        ("minProperties", json!(1), Value::Null),
        ("enum", json!([1]), json!([1, 2, 3])),
        ("required", json!(["a"]), json!([])),
        ("default", json!({}), Value::Null),
        ("pattern", json!("^a"), Value::Null),
        ("x-kubernetes-validations", json!([{"rule": "self == oldSelf"}]), json!([])),
    ] {
        assert!(is_break(key, harmful) && !is_break(key, harmless), "{key}");
    }
    assert_eq!(compare(&crd(old), &Value::Null).len(), 2);
}
