//! The chart on real kubelets, from `helm install` to the deletion of everything.

use std::{fs::File, os::unix::fs::FileExt};

use serde_json::{Value, json};

use super::{
    lab::{Lab, example, text},
    workers::{CLUSTER, NODE_PODS, Workers},
};
use crate::{
    harness::{HOST, MIB, wait_until},
    loop_device::Loop,
};

pub(super) const PLANE: &str = "controlplanes/simplyblock";
const KEYS: &str = "secrets/varve-keys";
const CLASS: &str = "storageclasses/simplyblock-varve-main";

pub(super) fn install(workers: &Workers, manifest: &str) -> Value {
    workers.lab.install_chart(&json!({}));
    workers.lab.await_phase(PLANE, "Available");
    workers.lab.apply(manifest);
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
    // The operator, the control plane and the CSI controller, and on each worker two pods and a guard.
    wait_until("all pods are there, and no more", || lab.list("pods").len() == 3 + 3 * 4);
    assert!(lab.kubectl("get stc").contains("main   Online   2x1"));
    let is_ours = |event: &Value| event["involvedObject"]["name"] == "main" && event["reason"] == "Online";
    wait_until("there is an event", || lab.list("events").iter().any(is_ours));
}

/// The uid of each object that serves data or lets it be served, unless it is being deleted.
fn what_serves(lab: &Lab) -> Vec<Value> {
    let all = ["pods", "daemonsets", "statefulsets", "services", "secrets"].into_iter().flat_map(|kind| lab.list(kind));
    all.filter(|it| it["metadata"]["deletionTimestamp"].is_null()).map(|it| it["metadata"]["uid"].clone()).collect()
}

fn a_deletion_in_the_foreground_stops_nothing_while_it_is_held(lab: &Lab) {
    let before = what_serves(lab);
    let resources = "storagepool/main-default storagecluster/main controlplane/simplyblock";
    lab.kubectl(&format!("delete {resources} --cascade=foreground --wait=false"));
    lab.await_message("storagepools/main-default", "volume");
    lab.await_message(CLUSTER, "its deletion waits until its 1 volume(s) are deleted");
    lab.await_message(PLANE, "its deletion waits for the StorageCluster main");
    for resource in [CLUSTER, PLANE] {
        lab.await_object(resource, "is past the garbage collector", |it| {
            it["metadata"]["finalizers"] == json!(["varve.io/operator"])
        });
    }
    assert_eq!(what_serves(lab), before);
}

fn write_start(drive: &Loop, bytes: &[u8]) {
    let file = File::options().write(true).open(&drive.path).unwrap();
    file.write_all_at(bytes, 0).and_then(|()| file.sync_all()).unwrap();
}

/// The example with two more nodes that cannot start: one beside main-1 on `drive`, and one beside main-2 on nothing.
fn with_broken_neighbours(workers: &Workers, drive: &Loop) -> String {
    write_start(drive, b"XFSB");
    let node = |name: &str, worker: &str, device: &str| {
        let spec = json!({"clusterRef": "main", "workerNode": worker, "slot": 1, "config": {"deviceNames": [device]}});
        json!({"apiVersion": "storage.simplyblock.io/v1alpha2", "kind": "StorageNode", "metadata": {"name": name}, "spec": spec})
    };
    let example = workers.cluster_manifest().replace("  storageNodes:\n", "  storageNodes:\n    nodesPerSocket: 2\n");
    format!("{example}---\n{}\n---\n{}\n", node("main-5", "node1", &drive.path), node("main-6", "node2", "absent"))
}

fn a_node_is_retried_while_its_neighbour_runs(lab: &Lab, drive: &Loop) {
    lab.await_message("storagenodes/main-5", &format!("{} holds", drive.path));
    lab.await_message("storagenodes/main-6", "this worker has no local device absent");
    lab.await_object(CLUSTER, "is at rest", |it| {
        it["status"]["phase"] == "Online" && it["status"]["message"].is_null()
    });
    let container = || {
        let pod = lab.list(NODE_PODS).into_iter().find(|pod| pod["spec"]["nodeName"] == "node1").unwrap();
        pod["status"]["containerStatuses"][0]["containerID"].as_str().unwrap().to_owned()
    };
    let before = container();
    write_start(drive, &[0; 4]);
    lab.await_phase("storagenodes/main-5", "Online");
    assert_eq!(container(), before);
}

/// This kernel need not have a device mapper, so the pool is one that is missing.
fn a_pillar_agent_runs_on_its_worker_and_goes_again(lab: &Lab) {
    lab.upgrade_chart("--set pillar.enabled=true --set pillar.agent.backends[0].lvm.volumeGroup=varve-lab-none");
    lab.apply(&example("pillar.yaml").replace("worker-1", "node2").replace("Group: data", "Group: varve-lab-none"));
    assert!(
        lab.await_reason("pillaragents/shelf", "AgentConnected", "Authenticated")
            .contains("\"varve-lab-none\" not found")
    );
    assert_eq!(lab.await_ready("pillaragents/shelf")["status"]["resolvedAddress"], "10.200.0.12:9500");
    lab.await_reason("pillarstores/data", "PoolDiscovered", "PoolNotFound");
    lab.await_object("daemonsets/varve-pillar-node", "is ready", |it| it["status"]["numberReady"] == 4);
    lab.await_object("deployments/varve-pillar-controller", "is ready", |it| it["status"]["readyReplicas"] == 1);
    lab.kubectl("delete pillaragents,pillarstores,pillarprotocols,pillarstorageclasses --all");
    wait_until("its pod is gone", || !lab.kubectl("get pods -o name").contains("pillar-agent"));
}

/// As a GitOps tool that has been told to prune, and an administrator who finds it stuck. Gives the keys.
pub(super) fn remove_everything_by_force(lab: &Lab) -> Value {
    assert_eq!(lab.first_refusal(), None);
    lab.helm("uninstall varve --wait");
    wait_until("the operator is gone", || lab.list("pods?labelSelector=app.kubernetes.io/name").is_empty());
    wait_until("it has left no hold on a drain", || lab.list("poddisruptionbudgets").is_empty());
    lab.kubectl("get serviceaccount/varve-csi-controller clusterrolebinding/varve-csi-controller");
    lab.kubectl("get serviceaccounts varve-storage-node varve-control-plane");
    let all: Value = serde_json::from_str(&lab.kubectl("get varve --all-namespaces -o json")).unwrap();
    for object in all["items"].as_array().unwrap().iter().filter(|it| !it["metadata"]["finalizers"].is_null()) {
        let [kind, namespace, name] =
            [&object["kind"], &object["metadata"]["namespace"], &object["metadata"]["name"]].map(text);
        let outcome = lab
            .try_patch(&format!("--namespace={namespace} {kind}/{name}"), &json!({"metadata": {"finalizers": null}}));
        // It may have gone with its owner.
        assert!(outcome.as_ref().err().is_none_or(|reason| reason.contains("NotFound")), "{outcome:?}");
    }
    let definitions = lab.kubectl("get crd -o name");
    lab.kubectl(&format!("delete {definitions}"));
    lab.kubectl("delete namespace varve --wait=false");
    let keys = lab.await_object(KEYS, "is held", |it| !it["metadata"]["deletionTimestamp"].is_null())["data"].take();
    lab.patch(KEYS, &json!({"metadata": {"finalizers": null}}));
    lab.await_gone("namespaces/varve");
    // The pods outlived their roles by a moment.
    lab.first_refusal();
    keys
}

#[test]
fn the_chart_installs_updates_and_comes_back_with_its_data() {
    let Some(workers) = Workers::start("the chart's lab") else { return };
    let (lab, cluster) = (&workers.lab, install(&workers, &workers.cluster_manifest()));
    check_what_is_installed(&workers, &cluster);

    let mut ledger = workers.fill_a_volume();
    let shown = workers.varve("volume show data");
    let name = format!("shardgroups/data-{:.8}", text(&shown["id"]));
    let group = lab.await_object(&name, "is served", |it| it["status"]["processState"] == "serving");
    assert_eq!([&group["spec"]["nodeID"], &group["status"]["nqn"]], [&shown["head"], &shown["nqn"]]);
    assert_eq!([&group["spec"]["dataChunks"], &group["spec"]["parityChunks"]], [2, 1]);
    lab.patch(CLUSTER, &json!({"spec": {"storageNodes": {"containerResources": {"limits": {"Memory": "1Gi"}}}}}));
    lab.await_message(CLUSTER, "resources.limits[Memory]");
    lab.patch(CLUSTER, &json!({"spec": {"storageNodes": {"containerResources": null}}}));
    ledger.under_load(|_| {
        workers.update_to_a_mute_image();
        workers.update_the_pods();
    });

    a_deletion_in_the_foreground_stops_nothing_while_it_is_held(lab);
    ledger.check_every_block();

    let keys = remove_everything_by_force(lab);
    let spare = Loop::new(&lab.file("spare"), 512 * MIB, 4096);
    lab.install_chart(&json!({}));
    lab.await_phase(PLANE, "Available");
    wait_until("it misses its key", || {
        workers.varve("key show")["trouble"].to_string().contains("lacks the wrapping key")
    });
    lab.patch(KEYS, &json!({"data": keys}));
    lab.apply(&with_broken_neighbours(&workers, &spare));
    assert_eq!(workers.await_online()["status"]["uuid"], cluster["status"]["uuid"]);
    ledger.follow(workers.publish());
    ledger.check_every_block();

    workers.varve(&format!("volume unpublish data --host-nqn {HOST}"));
    workers.varve("volume delete data");
    lab.await_gone(&name);
    a_node_is_retried_while_its_neighbour_runs(lab, &spare);
    lab.kubectl("delete storagenodes main-3 main-4 --wait=false");
    lab.await_message("storagenodes/main-4", "2+1 needs 3 failure domains, and 2 would be left");

    let labels = || workers.drives.iter().map(|drive| drive.start(4096)).collect::<Vec<_>>();
    let before = labels();
    lab.kubectl("delete storagecluster/main storagenodes/main-1 storagepool/main-default --cascade=foreground");
    wait_until("the nodes' pods are gone", || lab.list(NODE_PODS).is_empty());
    [CLASS, "daemonsets/main-nodes", "secrets/main-nodes"].into_iter().for_each(|it| lab.await_gone(it));
    assert!(labels() == before && before.iter().all(|label| label.iter().any(|byte| *byte != 0)));

    a_pillar_agent_runs_on_its_worker_and_goes_again(lab);
}
