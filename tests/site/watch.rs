//! What the `varve` command says of a site, and waiting for it to say something else.

use serde_json::Value;

use super::Site;
use crate::harness::{number, wait_until};

fn node_number(name: &Value) -> u8 {
    name.as_str().unwrap().strip_prefix("node-").unwrap().parse().unwrap()
}

impl Site {
    pub(crate) fn list(&self, things: &str) -> Vec<Value> {
        serde_json::from_value(self.json(&format!("{things} list"))).unwrap()
    }

    pub(crate) fn show(&self, volume: &str) -> Value {
        self.json(&format!("volume show {volume}"))
    }

    pub(crate) fn head(&self, volume: &str) -> u8 {
        node_number(&self.show(volume)["head"])
    }

    pub(crate) fn standbys(&self, volume: &str) -> Vec<u8> {
        let shown = self.show(volume);
        let exports = shown["paths"].as_array().unwrap().iter().map(|path| &path["node"]);
        exports.filter(|node| **node != shown["head"]).map(node_number).collect()
    }

    /// The first node that is none of `these`.
    pub(crate) fn other_than(&self, these: &[u8]) -> u8 {
        self.nodes().into_iter().find(|node| !these.contains(node)).unwrap()
    }

    pub(crate) fn is_online(&self, node: u8) -> bool {
        self.list("node").iter().any(|listed| node_number(&listed["name"]) == node && listed["state"] == "online")
    }

    pub(crate) fn online_device(&self, node: u8) -> Option<Value> {
        self.list("device").into_iter().find(|it| node_number(&it["node"]) == node && it["state"] == "online")
    }

    pub(crate) fn device_id(&self, node: u8) -> String {
        self.online_device(node).unwrap()["id"].as_str().unwrap().into()
    }

    /// How many more failures the data can take.
    pub(crate) fn tolerance(&self) -> Option<u64> {
        self.json("status")["tolerance"].as_u64()
    }

    pub(crate) fn await_health(&self, health: &str) {
        wait_until(&format!("the health is {health}"), || self.json("status")["health"] == health);
    }

    /// Waits until a node that is none of `these` serves the volume.
    pub(crate) fn await_head_other_than(&self, volume: &str, these: &[u8]) {
        wait_until("another node serves the volume", || {
            let shown = self.show(volume);
            shown["state"] == "serving" && !these.contains(&node_number(&shown["head"]))
        });
    }

    /// Waits until `devices` are out of use, all copying has ended, and the data can take `tolerance` failures.
    pub(crate) fn await_vacated(&self, devices: &[String], tolerance: u64) {
        wait_until("the devices' data is elsewhere", || {
            let listed = self.list("device");
            let is_removed = |id: &String| listed.iter().any(|it| it["id"] == *id && it["state"] == "removed");
            devices.iter().all(is_removed) && self.is_quiet() && self.tolerance() == Some(tolerance)
        });
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.json("status")["tasks"].as_array().unwrap().is_empty()
    }

    /// What the finished tasks of one kind have copied.
    pub(crate) fn copied_bytes(&self, kind: &str) -> u64 {
        let tasks = self.list("task").into_iter().filter(|task| task["kind"] == kind && task["state"] == "done");
        tasks.map(|task| number(&task["done_bytes"])).sum()
    }
}
