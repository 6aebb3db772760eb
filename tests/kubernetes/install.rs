//! The chart on real kubelets, from `helm install` to the deletion of everything.

use serde_json::{Value, json};

use super::{
    lab::{Lab, text},
    workers::{CLUSTER, NODE_PODS, Workers},
};
use crate::harness::{HOST, wait_until};

const PLANE: &str = "controlplanes/simplyblock";
const CLASS: &str = "storageclasses/simplyblock-varve-main";

fn install(workers: &Workers) -> Value {
    workers.lab.install_chart(&json!({}));
    workers.lab.await_phase(PLANE, "Available");
    workers.lab.apply(&workers.cluster_manifest());
    workers.await_online()
}

fn check_what_is_installed(Workers { lab, drives }: &Workers, cluster: &Value) {
    assert_eq!(
        (text(&cluster["status"]["erasureCodingScheme"]), &cluster["status"]["maxFaultTolerance"]),
        ("2x1", &json!(1))
    );
    let pods = lab.list(NODE_PODS);
    assert!(pods.len() == 4 && pods.iter().all(|pod| pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet"));
    let devices = lab.list("storagedevices");
    for (drive, node) in drives.iter().zip(1..) {
        let device = devices.iter().find(|it| it["spec"]["nodeRef"] == format!("main-{node}")).unwrap();
        assert_eq!([&device["status"]["path"], &device["status"]["phase"]], [&drive.path, "Online"]);
    }
    let class = lab.get(CLASS);
    assert_eq!([&class["provisioner"], &class["parameters"]["pool_name"]], ["csi.simplyblock.io", "main-default"]);
    assert_eq!(class["parameters"]["cluster_id"], cluster["status"]["uuid"]);
    assert_eq!(lab.await_phase("simplyblockdrivers/varve", "Ready")["status"]["nodesReady"], 4);
    assert_eq!(lab.get("csidrivers/csi.simplyblock.io")["spec"]["attachRequired"], true);
    // The operator, the control plane and the CSI controller, and two pods on each worker.
    assert_eq!(lab.list("pods").len(), 3 + 2 * 4);
    assert!(lab.kubectl("get stc").contains("main   Online   2x1"));
    let is_ours = |event: &Value| event["involvedObject"]["name"] == "main" && event["reason"] == "Online";
    wait_until("there is an event", || lab.list("events").iter().any(is_ours));
}

/// As a GitOps tool that has been told to prune, and an administrator who finds it stuck.
fn remove_everything_by_force(lab: &Lab) {
    assert_eq!(lab.first_refusal(), None);
    lab.helm("uninstall varve --wait");
    wait_until("the operator is gone", || lab.list("pods?labelSelector=app.kubernetes.io/name").is_empty());
    lab.kubectl("get serviceaccount/varve-csi-controller clusterrolebinding/varve-csi-controller");
    for object in lab.kubectl("get varve -o name").lines() {
        let outcome = lab.try_patch(object, &json!({"metadata": {"finalizers": null}}));
        // It may have gone with its owner.
        assert!(outcome.as_ref().err().is_none_or(|reason| reason.contains("NotFound")), "{outcome:?}");
    }
    let definitions = lab.kubectl("get crd -o name");
    lab.kubectl(&format!("delete {definitions}"));
    lab.kubectl("delete namespace varve");
    // The pods outlived their roles by a moment.
    lab.first_refusal();
}

#[test]
fn the_chart_installs_updates_and_comes_back_with_its_data() {
    let Some(workers) = Workers::start("the chart's lab") else { return };
    let (lab, cluster) = (&workers.lab, install(&workers));
    check_what_is_installed(&workers, &cluster);

    let mut ledger = workers.fill_a_volume();
    let shown = workers.varve("volume show data");
    let name = format!("shardgroups/data-{:.8}", text(&shown["id"]));
    let group = lab.await_object(&name, "is served", |it| it["status"]["processState"] == "serving");
    assert_eq!([&group["spec"]["nodeID"], &group["status"]["nqn"]], [&shown["head"], &shown["nqn"]]);
    assert_eq!([&group["spec"]["dataChunks"], &group["spec"]["parityChunks"]], [2, 1]);
    ledger.under_load(|_| workers.update_the_pods());

    lab.kubectl("delete storagepool/main-default storagecluster/main controlplane/simplyblock --wait=false");
    lab.await_message("storagepools/main-default", "volume");
    lab.await_message(CLUSTER, "its deletion waits until its 1 volume(s) are deleted");
    lab.await_message(PLANE, "its deletion waits for the StorageCluster main");
    ledger.check_every_block();

    remove_everything_by_force(lab);
    assert_eq!(install(&workers)["status"]["uuid"], cluster["status"]["uuid"]);
    ledger.follow(workers.publish());
    ledger.check_every_block();

    workers.varve(&format!("volume unpublish data --host-nqn {HOST}"));
    workers.varve("volume delete data");
    lab.await_gone(&name);
    let labels = || workers.drives.iter().map(|drive| drive.start(4096)).collect::<Vec<_>>();
    let before = labels();
    lab.kubectl("delete storagecluster/main storagenodes/main-1 storagepool/main-default");
    wait_until("the nodes' pods are gone", || lab.list(NODE_PODS).is_empty());
    lab.await_gone(CLASS);
    assert!(labels() == before && before.iter().all(|label| label.iter().any(|byte| *byte != 0)));
}
