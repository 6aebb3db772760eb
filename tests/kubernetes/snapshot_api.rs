//! What the operator does as the snapshot API comes and goes. Its CRDs are stand-ins here: `upstream.rs` has real ones.

use serde_json::{Value, json};

use super::lab::{Lab, text};

const SINGLE: &str = "snapshot.storage.k8s.io";
const GROUPS: &str = "groupsnapshot.storage.k8s.io";
const CHANGES: &str = "cbt.storage.k8s.io";

fn define(lab: &Lab, group: &str, kind: &str, plural: &str, scope: &str) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let (name, version) = (format!("{plural}.{group}"), if group == CHANGES { "v1beta1" } else { "v1" });
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved, a stand-in"}},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    });
    lab.apply(&definition.to_string());
    lab.kubectl(&format!("wait --for condition=Established crd/{name}"));
}

pub(crate) fn define_snapshots(lab: &Lab) {
    define(lab, SINGLE, "VolumeSnapshot", "volumesnapshots", "Namespaced");
}

pub(crate) fn define_contents(lab: &Lab) {
    define(lab, SINGLE, "VolumeSnapshotContent", "volumesnapshotcontents", "Cluster");
}

pub(crate) fn define_groups(lab: &Lab) {
    define(lab, GROUPS, "VolumeGroupSnapshot", "volumegroupsnapshots", "Namespaced");
    define(lab, GROUPS, "VolumeGroupSnapshotContent", "volumegroupsnapshotcontents", "Cluster");
}

fn snapshotter_flags(deployment: &Value) -> Option<String> {
    let containers = deployment["spec"]["template"]["spec"]["containers"].as_array()?;
    containers.iter().find(|container| container["name"] == "snapshotter").map(|it| it["args"].to_string())
}

pub(crate) fn the_driver_follows_the_snapshot_api(lab: &Lab) {
    const DRIVER: &str = "simplyblockdrivers/trial";
    let await_flags = |what: &str, expected: Option<&str>| {
        lab.await_object("deployments/trial-csi-controller", what, |it| match (snapshotter_flags(it), expected) {
            (Some(flags), Some(expected)) => flags.contains(expected),
            (flags, expected) => !it.is_null() && flags.is_none() && expected.is_none(),
        });
    };
    let images = json!({"snapshotter": "localhost/snapshotter:lab", "snapshotMetadata": "localhost/metadata:lab"});
    let spec = json!({"driverName": "trial.varve.io", "sidecarImages": images});
    let (kind, metadata) = ("SimplyblockDriver", json!({"name": "trial"}));
    let version = "storage.simplyblock.io/v1alpha2";
    lab.apply(&json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}).to_string());
    await_flags("has no snapshotter", None);
    assert!(lab.get(DRIVER)["status"]["snapshotSupport"].is_null());

    define(lab, SINGLE, "VolumeSnapshotClass", "volumesnapshotclasses", "Cluster");
    await_flags("takes snapshots", Some("CSIVolumeGroupSnapshot=false"));
    lab.await_object(DRIVER, "has found the API", |it| it["status"]["snapshotSupport"] == "Detected");
    let class = lab.get("volumesnapshotclasses/trial.varve.io");
    assert_eq!([text(&class["driver"]), text(&class["deletionPolicy"])], ["trial.varve.io", "Delete"]);
    assert_eq!(class["metadata"]["annotations"]["snapshot.storage.kubernetes.io/is-default-class"], "true");

    define(lab, GROUPS, "VolumeGroupSnapshotClass", "volumegroupsnapshotclasses", "Cluster");
    await_flags("takes groups", Some("CSIVolumeGroupSnapshot=true"));
    define(lab, CHANGES, "SnapshotMetadataService", "snapshotmetadataservices", "Cluster");
    lab.await_object("deployments/trial-csi-controller", "lists changes", |it| it.to_string().contains("metadata:lab"));
    let offered = lab.get("snapshotmetadataservices/trial.varve.io");
    assert_eq!(offered["spec"]["address"], "trial-snapshot-metadata.varve.svc:50051");
    assert_eq!(offered["spec"]["caCert"], lab.get("secrets/trial-snapshot-metadata")["data"]["ca.crt"]);
    lab.kubectl("label volumegroupsnapshotclass/trial.varve.io app.kubernetes.io/managed-by-");
    lab.patch(DRIVER, &json!({"spec": {"enableVolumeSnapshots": false}}));
    await_flags("has no snapshotter again", None);
    lab.await_gone("volumesnapshotclasses/trial.varve.io");
    lab.await_gone("snapshotmetadataservices/trial.varve.io");
    lab.kubectl(&format!("delete {DRIVER}"));
    // It is the administrator's now.
    lab.kubectl("get volumegroupsnapshotclass/trial.varve.io");
}
