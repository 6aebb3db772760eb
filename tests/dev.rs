//! Changing a dev cluster after it is made.

use std::fs::{self, File};

use crate::{
    harness::{Cluster, MIB, stdout},
    host::noise,
};

/// The ids of a node's devices that are online.
fn online_devices(cluster: &Cluster, node: &str) -> Vec<String> {
    let shown = cluster.json(&format!("node show {node}"));
    let online = shown["devices"].as_array().unwrap().iter().filter(|device| device["state"] == "online");
    online.map(|device| device["id"].to_string()).collect()
}

#[test]
fn a_dev_cluster_grows_over_its_racks_and_replaces_lost_devices() {
    let cluster = Cluster::start(&std::env::temp_dir(), None, "--device-size 64Mi --nodes 3 --failure-domains 3");
    assert_eq!(cluster.json("cluster list")[0]["repair_grace_seconds"], 60);
    stdout(cluster.command("dev up --nodes 4 --repair-grace 1h").arg(cluster.dir()));
    assert_eq!(cluster.json("cluster list")[0]["repair_grace_seconds"], 3600);
    let racks = cluster.nodes().into_iter().map(|node| cluster.json(&format!("node show {node}")));
    assert!(racks.map(|node| node["failure_domain"].clone()).eq(["rack-1", "rack-2", "rack-3", "rack-1"]));

    let before: Vec<_> = cluster.nodes().iter().map(|node| online_devices(&cluster, node)).collect();
    let image = |node: &str| cluster.dir().join(node).join("device-0.img");
    fs::remove_file(image("node-1")).unwrap();
    cluster.kill("node-2");
    File::create(image("node-2")).unwrap();
    cluster.kill("node-3");
    File::create(image("node-3")).unwrap().set_len(64 * MIB).unwrap();
    cluster.restart();
    for (node, before) in cluster.nodes().iter().zip(before) {
        let after = online_devices(&cluster, node);
        assert_eq!((after.len(), after == before), (1, node == "node-4"), "{node}");
    }

    // What it does not recognize as blank, it leaves alone.
    cluster.kill("node-4");
    fs::write(image("node-4"), noise(1, 64 * MIB)).unwrap();
    assert!(!cluster.command("dev up").arg(cluster.dir()).output().unwrap().status.success());
    assert!(fs::read(image("node-4")).unwrap() == noise(1, 64 * MIB));
}
