//! What the API server and the webhook make of manifests, and what a resource says while it waits.

use std::{fs, process::Command};

use serde_json::{Value, json};

use super::{
    extensions,
    lab::{Lab, PROGRAMS, ROOT, example, text},
    operator::Operator,
    snapshot_api::define_snapshots,
};
use crate::{can_run, harness::wait_until, site::Network, tool};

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
    let discover = |wish: &str| manifest("OperatorOps", &format!("action: Discover, discover: {{{wish}}}"));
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
        (cluster("storageNodes: {containerResources: {limits: {memory: 10GB}}}"), "containerResources.limits.memory"),
        (cluster("storageNodes: {tolerations: [{key: a, operator: exists}]}"), "tolerations[0].operator"),
        (cluster("storageNodes: {tolerations: [{key: a, effect: noschedule}]}"), "tolerations[0].effect"),
        (cluster("kms: {vault: {endpoint: 'http://vault'}}"), "spec.kms.vault.endpoint: keys would cross"),
        (
            cluster("storageNodes: {enableJournalDevice: true}"),
            "enableJournalDevice: this release of Varve cannot do that",
        ),
        (
            manifest("StoragePool", "clusterRef: main, volumeDefaults: {priorityClass: gold}"),
            "priorityClass: write low",
        ),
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
        (
            manifest("StoragePool", "clusterRef: main, limits: {capacity: 10 TB free}"),
            "spec.limits.capacity: write a size",
        ),
        (cluster("enableVolumeAutoPlacement: true"), "spec.volumeAutoPlacement.prometheusURL: write http"),
        (cluster("volumeAutoPlacement: {evaluationInterval: 10ms}"), "evaluationInterval: write a time from 1s"),
        (cluster("volumeAutoPlacement: {baselineWindow: 18446744073709551615s1000ms}"), "baselineWindow: write a time"),
        (manifest("StorageNodeOps", "nodeRef: a, action: restart"), "spec.action: Unsupported value"),
        (manifest("StorageNodeOps", "nodeRef: a/../b, action: Restart"), "spec.nodeRef"),
        (manifest("StorageNodeOps", "nodeRef: a, action: Migrate"), "spec.migrate: Invalid value"),
        (
            manifest("StorageClusterOps", "clusterRef: a, action: CancelTask, cancelTask: {taskID: 7}"),
            "cancelTask.taskID",
        ),
        (manifest("ControlPlaneOps", "controlPlaneRef: simplyblock, action: Restart"), "has not installed that"),
        (
            manifest("ControlPlaneOps", "controlPlaneRef: a, action: Upgrade, upgrade: {image: b/c}"),
            "spec.upgrade.image",
        ),
        (
            manifest("VolumeGroupSnapshotOps", "volumeGroupSnapshotRef: a, action: Restore"),
            "has no VolumeGroupSnapshot",
        ),
        (discover("workers: [a], nodeSelector: {b: c}"), "spec.discover.nodeSelector"),
        (discover("deviceFilter: {blockDenyList: [/dev/sda]}"), "blockDenyList: it needs enableLogicalBlockDevices"),
        (discover("deviceFilter: {driveSizeRange: 1 to 4 TB}"), "deviceFilter.driveSizeRange: write two sizes"),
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
        manifest(
            "StorageCluster",
            "storageNodes: {containerResources: {limits: {cpu: 2, memory: 1.5Gi}, requests: {cpu: '0.5', memory: 1G}}}",
        ),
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

fn values_work_or_are_refused_by_field(lab: &Lab) {
    let render = |values: &str| {
        fs::write(lab.file("typed.yaml"), format!("\u{feff}image: a/b\r\n{values}\r\n")).unwrap();
        let mut helm = Command::new("helm");
        helm.args(["template", &format!("{ROOT}/deploy/chart"), "--values"]).arg(lab.file("typed.yaml"));
        let output = helm.output().unwrap();
        let [rendered, said] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        if output.status.success() { Ok(rendered) } else { Err(said) }
    };
    for (values, field) in [
        ("driver: {kubeletDir: }", "kubeletDir"),
        ("driver: {sidecars: {attacher: }}", "attacher"),
        ("controlPlane: {create: }", "create"),
        ("controlPlane: {spec: {replicas: '3'}}", "replicas"),
        ("certificates: {days: }", "days"),
        ("operator: {nodeSelector: {storage: True}}", "storage"),
        ("operator: {resources: {limits: {memory: 1GB}}}", "memory"),
    ] {
        let outcome = render(values).map(drop);
        assert!(outcome.as_ref().is_err_and(|reason| reason.contains(field)), "{values}: {outcome:?}");
    }
    let rendered = render("driver: {spec: , kubeletDir: /data/kubelet/}\r\noperator: {ipv6: True}").unwrap();
    assert!(rendered.contains("\"--kubelet-dir=/data/kubelet\"") && rendered.contains("[::]:9443"));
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

fn only_who_knows_its_path_gets_a_verdict_from_the_webhook(lab: &Lab) {
    let url = lab.kubectl("get validatingwebhookconfiguration varve-operator -o jsonpath={..clientConfig.url}");
    let version = "v1alpha2";
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1", "name": "x", "namespace": "other", "operation": "CREATE", "userInfo": {},
        "kind": {"group": "storage.simplyblock.io", "version": version, "kind": "StoragePool"},
        "resource": {"group": "storage.simplyblock.io", "version": version, "resource": "storagepools"},
    }});
    let ask = |url: &str| tool("curl", &["-sS", "--noproxy", "*", "--insecure", "--data", &review.to_string(), url]);
    assert!(ask(&url).contains("manages the namespace varve only"));
    let (port, _) = url.split_once("validate/").unwrap();
    for guess in [port, &format!("{port}validate/"), &url[..url.len() - 1], &format!("{url}0")] {
        let answer = ask(guess);
        assert!(answer.contains(r#""code":401"#) && !answer.contains("namespace"), "{guess}: {answer}");
    }
}

fn a_cluster_takes_no_more_nodes_than_its_secret_holds(lab: &Lab) {
    let numbered = |nth: usize| {
        node("main", "").replace("trial", &format!("more-{nth}")).replace("Node: w", &format!("Node: w{nth}"))
    };
    let present = lab.list("storagenodes").iter().filter(|it| it["spec"]["clusterRef"] == "main").count();
    lab.offer("create -f -", &(present..500).map(numbered).collect::<Vec<_>>().join("---\n")).unwrap();
    let refusal = "spec.clusterRef: a cluster has at most 500 nodes";
    wait_until("it is full", || try_out(lab, &numbered(500)).is_err_and(|reason| reason.contains(refusal)));
    assert_eq!(try_out(lab, &node("racks", "")), Ok(String::new()));
    lab.kubectl("delete storagenode more-499");
    wait_until("there is room again", || try_out(lab, &numbered(500)).is_ok());
}

fn add_worker(lab: &Lab, name: &str) {
    let metadata = json!({"name": name, "labels": {"kubernetes.io/hostname": name}});
    lab.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}).to_string());
}

fn each_member_of_the_store_waits_for_a_worker_of_its_own(lab: &Lab) {
    let folders = || {
        let worker = "{.items[*].spec.nodeAffinity.required.nodeSelectorTerms[0].matchExpressions[0].values[0]}";
        lab.kubectl(&format!("get persistentvolumes -o jsonpath={worker}"))
    };
    ["b", "c"].into_iter().for_each(|name| add_worker(lab, name));
    // As if an earlier operator had got this far.
    let only_b = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["b"]}]});
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "4Gi"},
        "claimRef": {"namespace": "varve", "name": "store-varve-etcd-0"},
        "hostPath": {"path": "/var/lib/varve/varve/varve-etcd-0"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [only_b]}},
    });
    let metadata = json!({"name": "varve-etcd-0.varve"});
    lab.apply(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}).to_string());
    let local = "image: localhost/varve:lab, replicas: 2, tolerations: [{operator: Exists}]";
    lab.apply(&manifest("ControlPlane", &format!("source: {{local: {{{local}}}}}")));
    lab.await_message("controlplanes/simplyblock", "waiting for 1 more ready worker(s)");
    assert_eq!(folders(), "b");
    add_worker(lab, "a");
    wait_until("each member has a folder", || folders() == "b a c");
}

/// OpenShift asks the API server this, of a pod's account, before it admits the pod.
fn may_use(lab: &Lab, account: &str, constraint: &str) -> bool {
    let asked = json!({"namespace": "varve", "verb": "use", "group": "security.openshift.io", "resource": "securitycontextconstraints", "name": constraint});
    let spec = json!({"user": format!("system:serviceaccount:varve:{account}"), "resourceAttributes": asked});
    let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
    fs::write(lab.file("review.json"), review.to_string()).unwrap();
    lab.kubectl(&format!("create -o jsonpath={{.status.allowed}} -f {}", lab.file("review.json").display())) == "true"
}

fn only_accounts_that_need_to_may_be_privileged(lab: &Lab) {
    let set = lab.get("statefulsets/varve-etcd");
    for account in
        [text(&set["spec"]["template"]["spec"]["serviceAccountName"]), "varve-storage-node", "varve-csi-node"]
    {
        assert!(may_use(lab, account, "privileged"), "{account}");
    }
    for account in ["default", "varve-operator", "varve-csi-controller"] {
        assert!(!may_use(lab, account, "privileged"), "{account}");
    }
    assert!(may_use(lab, "varve-operator", "nonroot-v2"));
}

fn a_control_plane_leaves_only_its_store_keys_and_authorities(lab: &Lab) {
    lab.kubectl("delete controlplane simplyblock");
    let left = lab.kubectl("get statefulsets,services,secrets -l app.kubernetes.io/managed-by=varve-operator -o name");
    let left: Vec<_> = left.lines().filter(|name| !name.contains("-csi-") && !name.contains("-pillar-")).collect();
    assert_eq!(
        left,
        ["authority", "etcd-authority", "keys", "monitor", "webhook-authority"].map(|it| format!("secret/varve-{it}"))
    );
    assert_eq!(lab.list("persistentvolumes").len(), 3);
}

#[test]
fn every_example_applies_and_a_bad_manifest_is_told_its_field() {
    const LAB: &str = "the admission lab";
    let Some(network) = can_run(LAB, &PROGRAMS, "/proc/self").then(|| Network::enter(LAB)).flatten() else { return };
    let lab = Lab::without_workers(&network);
    let on = json!({"enabled": true});
    lab.install_chart(&json!({"controlPlane": {"create": false}, "hub": true, "elastic": on, "pillar": on, "allowedImagePrefixes": ["localhost/"]}));
    let _operator = Operator::start(&lab, "only");
    define_snapshots(&lab);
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
    only_who_knows_its_path_gets_a_verdict_from_the_webhook(&lab);
    manifests_are_read_as_people_type_them(&lab);
    values_work_or_are_refused_by_field(&lab);
    what_is_fixed_cannot_change(&lab);
    extensions::bad_manifests_are_refused_by_field(&lab);
    extensions::what_is_fixed_cannot_change(&lab);
    a_cluster_takes_no_more_nodes_than_its_secret_holds(&lab);
    lab.kubectl("delete varve --all --wait=false");
    lab.await_message("storagepools/databases", "its deletion waits until the class databases is deleted");
    lab.kubectl("delete storageclass databases shop");
    wait_until("all are gone", || lab.kubectl("get varve -o name").is_empty());

    each_member_of_the_store_waits_for_a_worker_of_its_own(&lab);
    only_accounts_that_need_to_may_be_privileged(&lab);
    lab.apply(&manifest("SimplyblockDriver", "nodeResources: {limits: {Memory: 1Gi}}"));
    lab.await_message("simplyblockdrivers/trial", "resources.limits[Memory]");
    a_control_plane_leaves_only_its_store_keys_and_authorities(&lab);
}
