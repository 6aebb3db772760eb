//! What the API server and the webhook make of manifests, and what a resource says while it waits.

use std::fs;

use serde_json::{Value, json};

use super::{
    lab::{Lab, PROGRAMS, ROOT, example},
    operator::Operator,
};
use crate::{can_run, harness::wait_until, site::Network};

fn manifest(kind: &str, spec: &str) -> String {
    let name = if kind == "ControlPlane" { "simplyblock" } else { "trial" };
    format!("apiVersion: storage.simplyblock.io/v1alpha2\nkind: {kind}\nmetadata:\n  name: {name}\nspec: {{{spec}}}\n")
}

fn node(cluster: &str, config: &str) -> String {
    manifest("StorageNode", &format!("clusterRef: {cluster}, workerNode: w, config: {{{config}}}"))
}

fn try_out(lab: &Lab, manifest: &str) -> Result<String, String> {
    lab.offer("create --dry-run=server -f -", manifest)
}

fn bad_manifests_are_refused_by_field(lab: &Lab) {
    let cluster = |spec| manifest("StorageCluster", spec);
    for (manifest, expected) in [
        (cluster("stripe: {dataChunks: 3, parityChunks: 1}"), "spec.stripe: Invalid value"),
        (
            cluster("stripe: {dataChunks: \"4\", parityChunks: 2}"),
            "spec.stripe.dataChunks in body must be of type integer",
        ),
        (cluster("strip: {dataChunks: 2}"), "unknown field \"spec.strip\""),
        (cluster("enableFailureDomains: \"True\""), "spec.enableFailureDomains in body must be of type boolean"),
        (cluster("deviceClass: nvme"), "spec.deviceClass: Unsupported value"),
        (cluster("fabricType: rdma"), "spec.fabricType: Varve serves tcp only"),
        (cluster("rpcBasePort: 4420"), "spec.rpcBasePort: its ports overlap"),
        (cluster("nvmfBasePort: 70000"), "spec.nvmfBasePort"),
        (cluster("vcpuCount: 99999999"), "spec.vcpuCount"),
        (
            cluster("warningThreshold: {capacity: 95}, criticalThreshold: {capacity: 90}"),
            "spec.warningThreshold.capacity",
        ),
        (cluster("storageNodes: {image: elsewhere/varve}"), "spec.storageNodes.image: the operator allows only"),
        (cluster("kms: {vault: {endpoint: 'https://vault'}}"), "spec.kms: this release of Varve cannot do that"),
        (node("main", "spdkSystemMemory: 10"), "spec.config.spdkSystemMemory"),
        (node("main", "spdkSystemMemory: 1M"), "spec.config.spdkSystemMemory: write at least 128M"),
        (node("main", "deviceNames: ['sda; reboot']"), "spec.config.deviceNames[0]"),
        (node("main", "deviceNames: ['0000:5e:00.0']"), "spec.config.deviceNames: a cluster whose deviceClass"),
        (node("racks", "driveSizeRange: 4T-1T"), "spec.config.driveSizeRange: the smaller size comes first"),
        (node("main", "").replace("Node: w", "Node: worker-1"), "spec.slot: the StorageNode main-1 has those ports"),
        (manifest("StoragePool", ""), "spec.clusterRef: Required value"),
        (
            manifest("StoragePool", "clusterRef: main, volumeDefaults: {filesystem: zfs}"),
            "spec.volumeDefaults.filesystem",
        ),
        (manifest("SimplyblockDriver", "driverName: Varve"), "spec.driverName"),
        (manifest("ControlPlane", "source: {}"), "spec.source: Invalid value"),
        (
            manifest("ControlPlane", "source: {managed: {endpoint: 'http://a:1'}}"),
            "spec.source.managed.endpoint: write https",
        ),
    ] {
        let outcome = try_out(lab, &manifest);
        assert!(outcome.as_ref().is_err_and(|reason| reason.contains(expected)), "{manifest}{outcome:?}");
    }
}

fn manifests_are_read_as_people_type_them(lab: &Lab) {
    let typed = [
        manifest("StorageCluster", "enableFailureDomains: True, allowCompact: yes, fabricType: TCP"),
        node("main", "spdkSystemMemory: 10G, deviceNames: [nvme0n1, /dev/disk/by-id/nvme-a_1]"),
        node("racks", "spdkSystemMemory: 512Mi, driveSizeRange: 500G-1.5T, deviceNames: ['0000:5E:00.0']"),
    ];
    for manifest in typed {
        assert_eq!(
            try_out(lab, &format!("\u{feff}{}", manifest.replace('\n', "\r\n"))),
            Ok(String::new()),
            "{manifest}"
        );
    }
    let warning = try_out(lab, &manifest("StorageCluster", "minHugePagesSize: 4G")).unwrap();
    assert_eq!(warning, "Warning: spec.minHugePagesSize has no effect: Varve uses no huge pages\n");
}

fn what_is_fixed_cannot_change(lab: &Lab) {
    let changes: [(&str, Value, &str); 6] = [
        ("stc/main", json!({"stripe": {"dataChunks": 4}}), "spec.stripe"),
        ("stc/main", json!({"stripe": null}), "spec.stripe"),
        ("stc/main", json!({"storageNodes": {"enableBlockFormat": true}}), "spec.storageNodes.enableBlockFormat"),
        ("sn/main-1", json!({"config": {"deviceNames": ["sdb"]}}), "spec.config.deviceNames"),
        ("sn/main-1", json!({"workerNode": "worker-9"}), "spec.workerNode: only the operator may change it"),
        ("sp/databases", json!({"clusterRef": "racks"}), "spec.clusterRef"),
    ];
    for (resource, spec, expected) in changes {
        let outcome = lab.try_patch(resource, &json!({"spec": spec}));
        assert!(outcome.as_ref().is_err_and(|reason| reason.contains(expected)), "{spec}: {outcome:?}");
    }
    lab.patch("stc/main", &json!({"spec": {"maxSubsystemCount": 100}}));
}

#[test]
fn every_example_applies_and_a_bad_manifest_is_told_its_field() {
    const LAB: &str = "the admission lab";
    let Some(network) = can_run(LAB, &PROGRAMS, "/proc/self").then(|| Network::enter(LAB)).flatten() else { return };
    let lab = Lab::without_workers(&network);
    lab.install_chart(&json!({"controlPlane": {"create": false}, "allowedImagePrefixes": ["localhost/"]}));
    let _operator = Operator::start(&lab, "only");
    for entry in fs::read_dir(format!("{ROOT}/deploy/examples")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert_eq!(lab.offer("apply -f -", &example(&name)), Ok(String::new()), "{name}");
    }
    lab.await_message("controlplanes/simplyblock", "waiting for the Secret plane-authority");
    lab.await_message("simplyblockdrivers/varve", "waiting for the ControlPlane simplyblock");
    lab.await_message("storageclusters/racks", "waiting for the ControlPlane simplyblock");
    lab.await_message("storagenodes/main-1", "waiting for its cluster to be created");
    lab.await_message("storagepools/databases", "waiting for the StorageCluster main to be activated");

    bad_manifests_are_refused_by_field(&lab);
    manifests_are_read_as_people_type_them(&lab);
    what_is_fixed_cannot_change(&lab);
    lab.kubectl("delete varve --all --wait=false");
    lab.await_message("storagepools/databases", "its deletion waits until the class databases is deleted");
    lab.kubectl("delete storageclass databases");
    wait_until("all are gone", || lab.kubectl("get varve -o name").is_empty());
}
