//! The real sidecars and csi-sanity, from the folder that VARVE_CSI_TOOLS names. `make e2e` runs these.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};

use super::{
    guest_worker::GuestWorker,
    lab::{Lab, example, text},
    rig::Rig,
    workers::Workers,
};
use crate::{
    guest::can_boot,
    harness::{stdout, wait_until},
    site::Daemon,
};

pub(super) fn program(name: &str) -> PathBuf {
    let folder = std::env::var_os("VARVE_CSI_TOOLS").expect("VARVE_CSI_TOOLS names no folder: see docs/testing.md");
    let path = std::path::absolute(folder).unwrap().join(name);
    assert!(path.exists(), "there is no {}", path.display());
    path
}

/// The worker's plugin has to be the controller too. `parameters` are a class's, and `mutable` those of an attributes class.
pub(super) fn run_csi_sanity(worker: &GuestWorker, parameters: &Value, mutable: &Value) {
    let flags = "--csi.endpoint /run/csi.sock --csi.testvolumesize 67108864 --ginkgo.no-color \
        --csi.testvolumeparameters /run/class.yaml --csi.testvolumemutableparameters /run/mutable.yaml";
    let files = format!("echo '{parameters}' >/run/class.yaml; echo '{mutable}' >/run/mutable.yaml");
    let report = worker.run(&format!("{files}; {} {flags}", program("csi-sanity").display()));
    let counts = report.lines().find(|line| line.starts_with("SUCCESS!")).unwrap();
    println!("csi-sanity: {counts}");
    assert!(!counts.contains(" 0 Passed"), "{report}");
}

#[test]
#[ignore = "needs VARVE_CSI_TOOLS"]
fn csi_sanity_passes() {
    const LAB: &str = "the csi-sanity lab";
    program("csi-sanity");
    let rig = can_boot(LAB).then(|| Rig::start(LAB)).flatten().unwrap();
    run_csi_sanity(&GuestWorker::boot(&rig, true), &json!({}), &json!({"max_iops": "9000"}));
    assert_eq!(rig.site.list("volume"), [Value::Null; 0]);
}

/// The sidecar `name`, as an image with that name.
fn load_sidecar(workers: &Workers, name: &str, file: &str) -> String {
    let root = workers.lab.file(name);
    fs::create_dir_all(root.join("tmp")).and_then(|()| fs::copy(program(file), root.join("entrypoint"))).unwrap();
    workers.load_image(name, &root);
    format!("localhost/{name}:lab")
}

fn install_snapshot_api(lab: &Lab) -> Daemon {
    let definitions = format!("-f {}", program("snapshot-crds").display());
    lab.kubectl(&format!("create {definitions}"));
    lab.kubectl(&format!("wait --for condition=Established {definitions}"));
    let mut command = Command::new(program("snapshot-controller"));
    command
        .arg("--feature-gates=CSIVolumeGroupSnapshot=true")
        .arg("--kubeconfig")
        .arg(lab.file("lab/admin.kubeconfig"));
    Daemon(command.stderr(File::create(lab.file("snapshot-controller.log")).unwrap()).spawn().unwrap())
}

/// Of the claims `data` and `restored`. Neither kind of snapshot names its class.
fn take_a_group(workers: &Workers) {
    let lab = &workers.lab;
    lab.kubectl("label pvc/data pvc/restored set=both");
    let spec = json!({"source": {"selector": {"matchLabels": {"set": "both"}}}});
    let (version, kind) = ("groupsnapshot.storage.k8s.io/v1", "VolumeGroupSnapshot");
    lab.apply(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": "both"}, "spec": spec}).to_string());
    lab.await_object("volumegroupsnapshots/both", "is ready", |it| it["status"]["readyToUse"] == true);
    let snapshots = workers.varve("snapshot list");
    assert_eq!(snapshots.as_array().unwrap().iter().filter(|it| !text(&it["group"]).is_empty()).count(), 2);
}

/// Upstream's client, in a pod, gets through the sidecar what `varve` lists.
fn list_changed_blocks(workers: &Workers, image: &str) {
    let lab = &workers.lab;
    lab.apply(&example("snapshot.yaml").split("---").next().unwrap().replace("monday", "tuesday"));
    let [monday, tuesday] = ["monday", "tuesday"].map(|name| {
        let is_ready = |it: &Value| it["status"]["readyToUse"] == true;
        format!(
            "snapshot-{}",
            text(&lab.await_object(&format!("volumesnapshots/{name}"), "is ready", is_ready)["metadata"]["uid"])
        )
    });
    lab.kubectl("create serviceaccount backup");
    lab.kubectl("create clusterrolebinding backup --clusterrole cluster-admin --serviceaccount varve:backup");
    let arguments = ["-n", "varve", "-s", "tuesday", "-p", "monday", "-o", "json", "-max-results", "2"];
    let container = json!({"name": "lister", "image": image, "args": arguments});
    let spec = json!({"serviceAccountName": "backup", "nodeName": "node1", "restartPolicy": "Never", "containers": [container]});
    lab.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "lister"}, "spec": spec}).to_string());
    lab.await_object("pods/lister", "has ended", |it| ["Succeeded", "Failed"].contains(&text(&it["status"]["phase"])));
    let said = lab.kubectl("logs lister");
    let records: Vec<Value> = serde_json::from_str(&said).expect(&said);
    let extent = |it: &Value| json!({"offset": it["byte_offset"].as_u64().unwrap_or(0), "length": it["size_bytes"]});
    let listed: Vec<_> = records.iter().flat_map(|it| it["block_metadata"].as_array().unwrap()).map(extent).collect();
    assert!(
        !listed.is_empty() && json!(listed) == workers.varve(&format!("snapshot changes {tuesday} --since {monday}")),
        "{said}"
    );
    lab.kubectl("delete volumesnapshot/tuesday");
}

fn change_the_ceilings(workers: &Workers, volume: &str) {
    let lab = &workers.lab;
    lab.apply(example("tenant.yaml").rsplit("---").next().unwrap());
    lab.patch("pvc/data", &json!({"spec": {"volumeAttributesClassName": "urgent"}}));
    lab.await_object("persistentvolumeclaims/data", "is modified", |it| {
        it["status"]["currentVolumeAttributesClassName"] == "urgent"
    });
    let shown = workers.varve(&format!("volume show {volume}"));
    assert_eq!(json!([shown["max_iops"], shown["priority"]]), json!([20000, "high"]));
}

#[test]
#[ignore = "needs VARVE_CSI_TOOLS"]
fn a_claim_outlasts_its_head_and_its_pod() {
    const LAB: &str = "the claim's lab";
    program("csi-provisioner");
    let workers = can_boot(LAB).then(|| Workers::start(LAB)).flatten().unwrap();
    let (lab, registrar) = (&workers.lab, load_sidecar(&workers, "registrar", "csi-node-driver-registrar"));
    // The guest gets the images that there are so far, and is slow to load them.
    stdout(&mut lab.script("kube-guest-up", "up"));
    let mut sidecars = json!({"registrar": registrar});
    for name in ["provisioner", "attacher", "resizer", "snapshotter"] {
        sidecars[name] = load_sidecar(&workers, name, &format!("csi-{name}")).into();
    }
    sidecars["metadata"] = load_sidecar(&workers, "metadata", "csi-snapshot-metadata").into();
    let lister = load_sidecar(&workers, "lister", "snapshot-metadata-lister");
    let _snapshot_controller = install_snapshot_api(lab);
    let [steady, guest] = ["node1", "guest1"].map(|name| json!({"kubernetes.io/hostname": name}));
    lab.install_chart(&json!({
        "operator": {"nodeSelector": steady},
        "controlPlane": {"spec": {"nodeSelector": steady}},
        "driver": {"sidecars": sidecars, "spec": {"nodeSelector": guest, "controllerNodeSelector": steady}},
    }));
    lab.apply(&workers.cluster_manifest());
    workers.await_online();
    lab.await_phase("simplyblockdrivers/varve", "Ready");

    let manifest = example("claim.yaml").replace("busybox:stable", "localhost/busybox:lab");
    let manifest = manifest.replace("  containers:", &format!("  nodeSelector: {guest}\n  containers:"));
    let pin = "  name: data\n  annotations: {storage.simplyblock.io/selected-storage-node: main-3}\n";
    lab.apply(&manifest.replacen("  name: data\n", pin, 1));
    let await_pod =
        |name: &str| lab.await_object(&format!("pods/{name}"), "runs", |it| it["status"]["phase"] == "Running");
    let log = |pod: &str| lab.kubectl(&format!("exec {pod} -- cat /data/log"));
    await_pod("writer");
    let volume = text(&lab.get("persistentvolumeclaims/data")["spec"]["volumeName"]).to_owned();
    let group = format!("shardgroups/{volume}");
    lab.await_object(&group, "is served by main-3", |it| it["spec"]["nodeID"] == "main-3");

    let worker = fs::read_to_string(lab.file("lab/node3.pid")).unwrap();
    kill(Pid::from_raw(worker.trim().parse().unwrap()), Signal::SIGKILL).unwrap();
    lab.await_object(&group, "has failed over", |it| {
        it["spec"]["nodeID"] != "main-3" && it["status"]["processState"] == "serving"
    });
    let lines = log("writer").lines().count();
    wait_until("the pod goes on writing", || log("writer").lines().count() > lines + 2);
    assert_eq!(lab.get("pods/writer")["status"]["containerStatuses"][0]["restartCount"], 0);

    lab.patch("pvc/data", &json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}}));
    lab.await_object("persistentvolumeclaims/data", "has grown", |it| it["status"]["capacity"]["storage"] == "2Gi");
    let written = log("writer");
    lab.kubectl("delete pod writer");
    lab.await_object(&format!("volumestates/{volume}"), "is detached", |it| it["status"]["phase"] == "Ready");
    lab.apply(&manifest.split("---").nth(1).unwrap().replace("writer", "second"));
    await_pod("second");
    assert!(log("second").starts_with(&written));

    // Its last line may not be durable yet.
    let written = log("second");
    let written = written.trim_end().rsplit_once('\n').unwrap().0;
    lab.apply(&example("snapshot.yaml"));
    let pod = manifest.split("---").nth(1).unwrap();
    lab.apply(&pod.replace("writer", "third").replace("claimName: data", "claimName: restored"));
    await_pod("third");
    assert!(log("third").starts_with(written));
    take_a_group(&workers);
    list_changed_blocks(&workers, &lister);
    change_the_ceilings(&workers, &volume);

    lab.kubectl("delete pod/second pod/third pvc/data pvc/restored volumesnapshot/monday volumegroupsnapshot/both");
    lab.await_gone(&format!("persistentvolumes/{volume}"));
    wait_until("nothing is left", || ["volume list", "snapshot list"].iter().all(|it| workers.varve(it) == json!([])));
}
