//! The parts that the operator's pods are put together from.

use serde_json::{Value, json};

use crate::{children::with, context::Context};

impl Context {
    /// A container that runs one of Varve's daemons, and logs as the operator does.
    pub(crate) fn daemon(&self, name: &str, image: &str, mut arguments: Vec<String>) -> Value {
        arguments.extend(self.config.json_logs.then(|| "--output=json".into()));
        container(name, image, "varve", arguments)
    }
}

/// What all of Varve's containers have in common. `program` is run without a shell.
pub(crate) fn container(name: &str, image: &str, program: &str, arguments: Vec<String>) -> Value {
    json!({
        "name": name,
        "image": image,
        "command": [program],
        "args": arguments,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    })
}

pub(crate) fn unprivileged() -> Value {
    json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": true,
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

/// For a container that reads no file of root's.
pub(crate) fn powerless() -> Value {
    with(unprivileged(), json!({"runAsNonRoot": true, "runAsUser": 65532}))
}

pub(crate) fn from_field(variable: &str, field: &str) -> Value {
    json!({"name": variable, "valueFrom": {"fieldRef": {"fieldPath": field}}})
}

pub(crate) fn mount(name: &str, path: &str) -> Value {
    json!({"name": name, "mountPath": path})
}

pub(crate) fn host_path(name: &str, path: &str, kind: &str) -> Value {
    json!({"name": name, "hostPath": {"path": path, "type": kind}})
}

pub(crate) fn secret_volume(name: &str, secret: &str) -> Value {
    json!({"name": name, "secret": {"secretName": secret, "defaultMode": 0o400}})
}

/// Splits a line that the operator has put together from names and numbers.
pub(crate) fn arguments(line: &str) -> Vec<String> {
    line.split_whitespace().map(Into::into).collect()
}
