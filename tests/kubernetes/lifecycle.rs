//! A cluster's life on real kubelets, from resources alone and under verified I/O.

use std::{fs, process::Command};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    lab::{Lab, text},
    rehearsal::{Op, Ordeal, Rehearsal, Script},
    workers::{CLUSTER, NODE_PODS, Workers},
};
use crate::{
    harness::{HOST, MIB, stdout, wait_until},
    ledger::Ledger,
    loop_device::Loop,
    tool,
};

const NEXT_IMAGE: &str = "localhost/next:lab";

/// Returns the status of the run that succeeds.
fn rehearse(rehearsal: &mut Rehearsal<'_>, kind: &'static str, steps: &'static str, spec: &Value) -> Value {
    let (script, mut status) = (Script { kind, steps }, Value::Null);
    script.ordeals().into_iter().for_each(|ordeal| status = rehearsal.undergo(&script, ordeal, spec, &|_| {}));
    status
}

fn discovery(drives: &[&Loop], mut wish: Value) -> Value {
    wish["enableLogicalBlockDevices"] = true.into();
    wish["deviceFilter"] = json!({"blockAllowList": drives.iter().map(|drive| &drive.path).collect::<Vec<_>>()});
    json!({"action": "Discover", "discover": wish})
}

fn approve(lab: &Lab, config: &str) {
    lab.patch(config, &json!({"spec": {"approved": true}}));
    let made = lab.await_phase(config, "Expanded")["status"]["nodeRefs"].take();
    lab.kubectl(&format!("delete {config}"));
    made.as_array()
        .unwrap()
        .iter()
        .for_each(|node| drop(lab.await_phase(&format!("storagenodes/{}", text(node)), "Online")));
    lab.await_phase("storagepools/main-default", "Ready");
    lab.await_phase(CLUSTER, "Online");
}

/// All workers see the same drives here, so the reviewer gives each its own.
fn discover_and_approve(Workers { lab, drives }: &Workers, rehearsal: &mut Rehearsal<'_>) {
    let mounted = Loop::new(&lab.file("mounted"), 512 * MIB, 4096);
    tool("mkfs.ext4", &["-q", &mounted.path]);
    fs::create_dir(lab.file("mount")).unwrap();
    tool("mount", &[&mounted.path, lab.file("mount").to_str().unwrap()]);
    // Nothing but the mount speaks against it.
    fs::File::create(lab.file("mounted")).unwrap().set_len(512 * MIB).unwrap();
    let wish = json!({"workers": ["node1", "node2", "node3", "absent"]});
    let spec = discovery(&[&drives[0], &drives[1], &drives[2], &mounted], wish);
    let status = rehearse(rehearsal, "OperatorOps", "Inspecting Probing Writing", &spec);
    assert_eq!(status["workers"], json!(["node1", "node2", "node3"]));
    assert_eq!(lab.await_event("discover-1", "WorkerDeclined"), "absent is left out: there is none");
    wait_until("the probes are gone", || lab.list("pods?labelSelector=varve.io/operation").is_empty());

    let config = format!("clusterdeploymentconfigs/{}", text(&status["configRef"]));
    let draft = lab.await_phase(&config, "Draft");
    let mut offered: Vec<_> = drives[..3].iter().map(|drive| &drive.path).collect();
    offered.sort();
    assert_eq!(draft["spec"]["nodeSets"][0]["groups"][0]["devices"]["block"], json!(offered));
    let review = |workers: [&str; 3]| {
        let group = |(worker, drive): (&str, &Loop)| json!({"name": worker, "workers": [worker], "devices": {"block": [drive.path]}});
        let groups: Vec<_> = workers.into_iter().zip(drives).map(group).collect();
        let (cluster, images) =
            (json!({"nodeProvisioningBudget": 3}), json!({"nodeAgent": {"imagePullPolicy": "IfNotPresent"}}));
        lab.patch(
            &config,
            &json!({"spec": {"cluster": cluster, "images": images, "nodeSets": [{"name": "first", "groups": groups}]}}),
        );
    };
    review(["node1", "node1", "node9"]);
    lab.await_message(&config, "node1 is listed twice; there is no worker node9");
    review(["node1", "node2", "node3"]);
    lab.await_message(&config, "it makes main, 1+1, with 3 node(s) and 3 device(s)");
    assert!(lab.list("storageclusters").is_empty());
    approve(lab, &config);
}

fn a_node_moves_to_another_worker(workers: &Workers, rehearsal: &mut Rehearsal<'_>) {
    let spec = json!({"nodeRef": "main-node3-0", "action": "Migrate", "migrate": {"targetWorkerNode": "node4"}});
    let before = workers.varve("node show main-node3-0");
    rehearse(rehearsal, "StorageNodeOps", "Preparing Relocating! AwaitingNode! Promoting!", &spec);
    let after = workers.varve("node show main-node3-0");
    assert_eq!([&after["id"], &after["devices"][0]["id"]], [&before["id"], &before["devices"][0]["id"]]);
    assert_eq!([&after["nvme_address"], &after["state"]], ["10.200.0.14:4420", "online"]);
}

fn the_free_worker_is_added(Workers { lab, drives }: &Workers, rehearsal: &mut Rehearsal<'_>) {
    let spec = discovery(&drives.iter().collect::<Vec<_>>(), json!({"clusterRef": "main", "configName": "more"}));
    rehearsal.perform("OperatorOps", &spec);
    let config = "clusterdeploymentconfigs/more";
    let groups = lab.await_phase(config, "Draft")["spec"]["nodeSets"][0]["groups"].take();
    assert_eq!(groups, json!([{"name": "node3", "workers": ["node3"], "devices": {"block": [drives[3].path]}}]));
    approve(lab, config);
    rehearsal.perform("StorageClusterOps", &json!({"clusterRef": "main", "action": "Expand"}));
}

fn uids(lab: &Lab, pods: &str) -> Vec<Value> {
    lab.list(pods).into_iter().map(|mut pod| pod["metadata"]["uid"].take()).collect()
}

fn pods_are_restarted(lab: &Lab, rehearsal: &mut Rehearsal<'_>) {
    let plane = "pods?labelSelector=varve.io/workload%3Dvarve-control-plane";
    let before = [uids(lab, plane), uids(lab, NODE_PODS)].concat();
    rehearse(
        rehearsal,
        "ControlPlaneOps",
        "Draining Restarting! Awaiting!",
        &json!({"controlPlaneRef": "simplyblock", "action": "Restart"}),
    );
    let steps = "CheckingPeers ShuttingDownNode! RefreshingPod! AwaitingPod! RestartingNode! Rebalancing";
    let spec = json!({"clusterRef": "main", "action": "RollingRestart", "rollingRestart": {"refreshSNodeAPI": true}});
    let status = rehearsal.undergo(&Script { kind: "StorageClusterOps", steps }, Ordeal::Walk, &spec, &|_| {});
    assert_eq!(status["rollingRestart"]["nodeIndex"], 4);
    assert!([uids(lab, plane), uids(lab, NODE_PODS)].concat().iter().all(|uid| !before.contains(uid)));
}

fn the_image_is_upgraded(workers: &Workers, rehearsal: &mut Rehearsal<'_>) {
    let (lab, spec) = (
        &workers.lab,
        |image| json!({"controlPlaneRef": "simplyblock", "action": "Upgrade", "upgrade": {"image": image}}),
    );
    let failed = rehearsal.create("ControlPlaneOps", &spec("localhost/busybox:lab"), "none").await_end(lab, "Failed");
    assert!(text(&failed["message"]).starts_with("the image does not run"), "{failed}");
    workers.load_image("next", &lab.file("image"));
    rehearse(rehearsal, "ControlPlaneOps", "Preflight Draining Applying! Verifying!", &spec(NEXT_IMAGE));
    let is_upgraded = |pod: &&Value| pod["spec"]["containers"][0]["image"] == NEXT_IMAGE;
    wait_until("the nodes follow", || lab.list(NODE_PODS).iter().filter(is_upgraded).count() == 4);
    lab.await_object(CLUSTER, "is updated", |it| {
        it["status"]["phase"] == "Online" && it["status"]["message"].is_null()
    });
}

/// The StorageNode on a worker, and the operation that a cordon has raised for it.
fn maintenance(lab: &Lab, worker: &str) -> (String, Op) {
    let node = lab.list("storagenodes").into_iter().find(|it| it["spec"]["workerNode"] == worker).unwrap();
    let node = format!("storagenodes/{}", text(&node["metadata"]["name"]));
    let name = |node: &Value| text(&node["metadata"]["annotations"]["varve.io/maintenance"]).to_owned();
    let op =
        Op::named("StorageNodeOps", &name(&lab.await_object(&node, "is to be maintained", |it| !name(it).is_empty())));
    (node, op)
}

/// The drain returns only once the worker's node has stopped.
fn drain(lab: &Lab, worker: &str, meanwhile: impl FnOnce()) {
    lab.kubectl(&format!("drain {worker} --ignore-daemonsets --delete-emptydir-data --timeout 600s"));
    let (node, op) = maintenance(lab, worker);
    let step = lab.get(&op.to_string())["status"]["step"]["state"].take();
    assert!(step == "Releasing" || step == "AwaitingHost", "{step}");
    meanwhile();
    lab.kubectl(&format!("uncordon {worker}"));
    op.await_end(lab, "Succeeded");
    lab.await_phase(&node, "Online");
}

fn a_second_drain_is_held_and_says_why(lab: &Lab, worker: &str) {
    let refusal =
        lab.offer(&format!("drain {worker} --ignore-daemonsets --pod-selector varve.io/guard --timeout 2s"), "");
    assert!(refusal.as_ref().is_err_and(|reason| reason.contains("disruption budget")), "{refusal:?}");
    let (node, op) = maintenance(lab, worker);
    lab.await_message(&node, "down or short of a device");
    lab.kubectl(&format!("uncordon {worker}"));
    op.await_end(lab, "Aborted");
}

/// F15. The drains evict the operator and the only control plane too.
fn every_worker_is_drained(lab: &Lab) {
    let home = lab.get("pods/varve-control-plane-0")["spec"]["nodeName"].take();
    let others: Vec<_> = ["node1", "node2", "node3", "node4"].into_iter().filter(|it| home != *it).collect();
    drain(lab, others[0], || a_second_drain_is_held_and_says_why(lab, others[1]));
    [others[1], others[2], text(&home)].into_iter().for_each(|worker| drain(lab, worker, || {}));
}

fn each_sees_only_the_metrics_that_they_may(workers: &Workers) {
    let lab = &workers.lab;
    for (namespace, volume) in [("shop", "data"), ("bank", "detached")] {
        lab.kubectl(&format!("create namespace {namespace}"));
        lab.claim(namespace, "main", &workers.varve(&format!("volume show {volume}")));
    }
    lab.kubectl("create rolebinding tenant --namespace shop --clusterrole view --user tenant");
    lab.kubectl("wait --for condition=Available apiservice/v1alpha2.metrics.simplyblock.io --timeout 600s");
    wait_until("kubectl knows the kinds", || lab.offer("get storagenodemetrics", "").is_ok());
    let table = lab.kubectl("get storagenodemetrics");
    let first = table.lines().nth(1).unwrap().split_whitespace().take(3);
    assert!(table.lines().count() == 5 && first.eq(["main-node1-0", "512", "MiB"]), "{table}");
    let get = |line: &str| serde_json::from_str::<Value>(&lab.kubectl(&format!("get -o json {line}"))).unwrap();
    assert_eq!(["scm", "spm", "sdm", "lvm -A"].map(|it| get(it)["items"].as_array().unwrap().len()), [1, 1, 4, 2]);
    let own = get("lvm data --namespace shop --as tenant");
    assert_eq!([&own["capacity"]["total"], &own["poolName"]], ["1073741824", "main-default"]);
    assert!(text(&own["capacity"]["used"]).parse::<u64>().unwrap() >= 16 * MIB);
    assert_eq!(get("lvm --namespace shop --as tenant")["items"].as_array().unwrap().len(), 1);
    for line in ["lvm --namespace bank", "lvm -A", "snm"] {
        assert!(lab.offer(&format!("get {line} --as tenant"), "").is_err_and(|it| it.contains("Forbidden")), "{line}");
    }

    let operator = lab.get("services/varve-operator")["spec"]["clusterIP"].take();
    let curl =
        |flags: &[&str], url: String| stdout(Command::new("curl").args(["-sS", "--noproxy", "*"]).args(flags).arg(url));
    let url = format!("https://{}/apis/metrics.simplyblock.io/v1alpha2/logicalvolumemetrics", text(&operator));
    let claimed = curl(&["--insecure", "-H", "X-Remote-User: admin", "-H", "X-Remote-Group: system:masters"], url);
    assert!(claimed.contains("Unauthorized"), "{claimed}");

    let secret: k8s_openapi::api::core::v1::Secret = serde_json::from_value(lab.get("secrets/varve-monitor")).unwrap();
    let token = String::from_utf8(secret.data.unwrap()["monitor-token"].0.clone()).unwrap();
    let scrape =
        |address: &str, path: &str| curl(&["--fail", "--oauth2-bearer", &token], format!("http://{address}/{path}"));
    let operator = format!("{}:9090", text(&operator));
    assert!(scrape(&operator, "metrics").contains(r#"varve_operations{kind="OperatorOps",phase="Aborted"} 3"#));
    let targets: Vec<Value> = serde_json::from_str(&scrape(&operator, "targets")).unwrap();
    assert_eq!(targets.len(), 2 + 2 * 4);
    for target in targets {
        let role = format!("role=\"{}\"", text(&target["labels"]["daemon"]));
        assert!(scrape(text(&target["targets"][0]), "metrics").contains(&role), "{target}");
    }
}

#[test]
fn a_cluster_is_discovered_grown_upgraded_drained_and_shrunk() {
    let Some(workers) = Workers::start("the lifecycle's lab") else { return };
    let lab = &workers.lab;
    lab.install_chart(&json!({"operator": {"nodeSelector": {"nowhere": "yet"}}, "jsonLogs": true}));
    let mut rehearsal = Rehearsal::start(lab);
    discover_and_approve(&workers, &mut rehearsal);
    let logged: Value = serde_json::from_str(&lab.kubectl("logs daemonset/main-nodes --tail 1")).unwrap();
    assert!(logged["fields"]["message"].is_string());

    workers.varve("volume create detached --size 1G --pool main-default");
    let mut detached = Ledger::fill(workers.varve(&format!("volume publish detached --host-nqn {HOST}")), MIB);
    workers.varve(&format!("volume unpublish detached --host-nqn {HOST}"));
    let mut ledger = workers.fill_a_volume();
    let mut under_load = |events: &mut dyn FnMut()| {
        ledger.follow(workers.publish());
        ledger.under_load(|_| events());
    };
    under_load(&mut || a_node_moves_to_another_worker(&workers, &mut rehearsal));
    under_load(&mut || the_free_worker_is_added(&workers, &mut rehearsal));
    under_load(&mut || pods_are_restarted(lab, &mut rehearsal));
    under_load(&mut || the_image_is_upgraded(&workers, &mut rehearsal));

    rehearsal.operator.daemon.signal(Signal::SIGTERM);
    lab.patch("deployment/varve-operator", &json!({"spec": {"template": {"spec": {"nodeSelector": null}}}}));
    lab.kubectl("rollout status deployment/varve-operator --timeout 600s");
    lab.await_object("leases/varve-operator", "is the pod's", |it| {
        text(&it["spec"]["holderIdentity"]).starts_with("varve-operator")
    });
    each_sees_only_the_metrics_that_they_may(&workers);
    under_load(&mut || every_worker_is_drained(lab));

    ledger.follow(workers.publish());
    workers.remove_the_head(&mut ledger);
    let left = lab.list("storagenodes")[0]["spec"]["workerNode"].take();
    ledger.under_load(|_| drain(lab, text(&left), || {}));
    wait_until("the control plane is back", || lab.offer("exec varve-control-plane-0 -- varve status", "").is_ok());
    detached.follow(workers.varve(&format!("volume publish detached --host-nqn {HOST} --timeout 600")));
    detached.check_every_block();
}
