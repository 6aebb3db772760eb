//! The commands, one module to a noun.

pub(crate) mod backup;
pub(crate) mod cert;
pub(crate) mod cluster;
pub(crate) mod doctor;
pub(crate) mod inventory;
pub(crate) mod key;
mod kubernetes;
mod options;
pub(crate) mod pair;
pub(crate) mod parse;
pub(crate) mod pool;
pub(crate) mod recover;
pub(crate) mod replica;
pub(crate) mod replication;
pub(crate) mod run;
pub(crate) mod snapshot;
mod storage_node;
mod store;
pub(crate) mod task;
pub(crate) mod top;
pub(crate) mod volume;

use std::time::Duration;

use varve_proto::v1;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Patience {
    /// How long to wait for the volume's head
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = parse::timeout(600))]
    timeout: u32,
}

impl Patience {
    fn duration(self) -> Duration {
        Duration::from_secs(self.timeout.into())
    }

    fn millis(self) -> Option<u32> {
        Some(self.timeout * 1000)
    }
}

/// An enum's value as JSON has it: `HEALTH_OK` is `ok`. One from a newer control plane is `unspecified`.
fn word(wire_name: &str) -> String {
    wire_name.rsplit('_').next().unwrap_or(wire_name).to_ascii_lowercase()
}

pub(crate) fn health(health: v1::Health) -> String {
    word(health.as_str_name())
}

/// Adds the keys of one object to another.
fn merge(object: &mut serde_json::Value, more: serde_json::Value) {
    if let (Some(object), serde_json::Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
}

fn scheme(layout: Option<v1::Layout>) -> Option<String> {
    layout?.scheme.map(|scheme| format!("{}+{}", scheme.data, scheme.parity))
}

fn strip_bytes(layout: Option<v1::Layout>) -> Option<u64> {
    layout.map(|layout| layout.strip_bytes)
}

fn created_text(kind: &str, name: &str, created: bool, details: &str) -> String {
    if created {
        format!("created {kind} {name}: {details}")
    } else {
        format!("{kind} {name} exists already: {details}")
    }
}

fn print_deleted(format: crate::Format, kind: &str, name: &str, deleted: bool) -> anyhow::Result<()> {
    let text = if deleted { format!("deleted {kind} {name}") } else { format!("there is no {kind} {name} to delete") };
    format.print(&serde_json::json!({"name": name, "deleted": deleted}), &text)
}
