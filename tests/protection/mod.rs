//! Backups, replication and recovery, through the `varve` executable.

mod backups;
mod faults;
pub(crate) mod minio;
mod proxy;
mod recovery;
mod replication;
pub(crate) mod runbook;

use serde_json::Value;

use crate::{
    harness::{Cluster, HOST},
    ledger::Ledger,
};

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text")).into()
}

/// Publishes a volume, and finds in it what `ledger` says.
fn found_in(cluster: &Cluster, volume: &str, ledger: &Ledger) -> Ledger {
    let mut copy = ledger.clone();
    copy.follow(cluster.json(&format!("volume publish {volume} --host-nqn {HOST} --timeout 600")));
    copy.check_every_block();
    copy
}

/// Returns the backup's id.
fn back_up(cluster: &Cluster, volume: &str) -> String {
    text(&cluster.json(&format!("backup create {volume} --wait"))["backup"])
}

/// Compares every block, and deletes the volume again.
fn check_restore(cluster: &Cluster, backup: &str, ledger: &Ledger) {
    cluster.json(&format!("backup restore {backup} restored --wait"));
    found_in(cluster, "restored", ledger);
    cluster.json("volume delete restored --force");
}
