//! An ElasticCluster on real kubelets, as it grows from two storage nodes to five, with a class of each preset.

use std::{
    fs::File,
    os::unix::fs::{OpenOptionsExt, symlink},
    thread,
    time::Duration,
};

use nix::fcntl::OFlag;
use serde_json::{Value, json};
use varve_csi::v1::volume_capability::access_mode::Mode;

use super::{
    csi::{BLOCK, Csi, creation, retry},
    install::PLANE,
    lab::{condition, text},
    workers::Workers,
};
use crate::{
    can_run,
    harness::{HOST, MIB, wait_until},
    ledger::{Ledger, Load},
    loop_device::Loop,
    tool,
    vault::Vault,
};

const CLUSTER: &str = "elasticclusters/big";
/// The first stores nothing: the test's way to Services leads through it.
const WORKERS: u8 = 6;

fn elastic(kind: &str, name: &str, spec: &Value) -> String {
    json!({"apiVersion": "storage.deckhouse.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
        .to_string()
}

struct Scene {
    workers: Workers,
}

impl Scene {
    /// A loop device that only that worker sees.
    fn plug_in(&self, worker: u8, name: &str, size_bytes: u64, prepare: impl FnOnce(&str)) -> Loop {
        let drive = Loop::new(&self.workers.lab.file(name), size_bytes, 4096);
        prepare(&drive.path);
        self.workers.run(worker, &format!("mknod {} b 7 {}", drive.path, drive.path.trim_start_matches("/dev/loop")));
        drive
    }

    fn enlist(&self, worker: u8) -> Loop {
        self.workers.lab.kubectl(&format!("label node node{worker} varve.io/storage=true"));
        self.plug_in(worker, &format!("drive-{worker}"), 512 * MIB, |_| {})
    }

    fn await_devices(&self, cluster: &str, count: u64) -> Value {
        self.workers.lab.await_object(cluster, &format!("is healthy with {count} devices"), |it| {
            let status = &it["status"];
            status["osds"]["knownToCeph"] == count
                && status["osds"]["desired"] == count
                && status["phase"] == "Ready"
                && status["health"]["status"] == "HEALTH_OK"
        })
    }

    fn declare(&self, name: &str, cluster: &str, preset: &str) -> String {
        let spec = json!({"clusterRef": cluster, "type": "RBD", "replication": preset});
        self.workers.lab.apply(&elastic("ElasticStorageClass", name, &spec));
        format!("elasticstorageclasses/{name}")
    }

    /// That in the CSI controller's pod.
    fn controller(&self) -> Csi {
        let lab = &self.workers.lab;
        let pod =
            lab.list("pods").into_iter().find(|pod| text(&pod["metadata"]["name"]).contains("csi-controller")).unwrap();
        let (node, uid) = (text(&pod["spec"]["nodeName"]).trim_start_matches("node"), text(&pod["metadata"]["uid"]));
        // A socket's path is short.
        let link = lab.file(uid);
        _ = symlink(
            lab.file(&format!(
                "lab/nodes/{node}/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/socket/csi.sock"
            )),
            &link,
        );
        Csi::new(lab.runtime.handle(), format!("unix://{}", link.display()))
    }

    /// A volume of the class, made as the provisioner would.
    fn fill(&self, class: &str, cluster: &str, scheme: &str) -> Ledger {
        let lab = &self.workers.lab;
        lab.await_phase(&format!("elasticstorageclasses/{class}"), "Ready");
        let mut request = creation(class, BLOCK, 64 * MIB, &[]);
        request.parameters =
            serde_json::from_value(lab.get(&format!("storageclasses/{class}"))["parameters"].take()).unwrap();
        retry("creating", || self.controller().create(request.clone()));
        let publication =
            self.workers.varve(&format!("volume publish {class} --cluster {cluster} --host-nqn {HOST} --timeout 600"));
        let shown = self.workers.varve(&format!("volume show {class} --cluster {cluster}"));
        assert_eq!([&shown["scheme"], &shown["encrypted"]], [&json!(scheme), &json!(true)], "{shown}");
        Ledger::fill(publication, 4 * MIB)
    }

    /// To the storage nodes of the cluster `big` on those workers.
    fn signal(&self, workers: &[u8], signal: &str) {
        for worker in workers {
            self.workers.run(*worker, &format!("kill -{signal} $(pgrep -f '^[^ ]*varve run storage-node.*big-node')"));
        }
    }

    fn await_check(&self, name: &str, words: &str) {
        self.workers.lab.await_object(CLUSTER, &format!("shows {name}"), |it| {
            let mut checks = it["status"]["health"]["checks"].as_array().into_iter().flatten();
            checks.any(|check| check["name"] == name && text(&check["message"]).contains(words))
        });
    }

    /// The volume's head first.
    fn victims(&self, class: &str, nodes: u8) -> Vec<u8> {
        let head = self.workers.varve(&format!("volume show {class} --cluster big"))["head"].take();
        let mut workers: Vec<_> = (2..=nodes + 1).collect();
        workers.sort_by_key(|worker| head != format!("big-node{worker}"));
        workers
    }

    /// It serves with that many nodes frozen. With one more it waits, and then goes on with nothing lost.
    fn it_serves_through_exactly(
        &self,
        class: &str,
        ledger: &mut Ledger,
        (failures, nodes): (usize, u8),
        devices: u64,
    ) {
        let victims = self.victims(class, nodes);
        ledger.under_load(|load| {
            for down in 1..=failures + 1 {
                self.signal(&victims[down - 1..down], "STOP");
                self.await_check("OSD_HOST_DOWN", &format!("{down} of {nodes}"));
                if down <= failures { load.advances() } else { stands_still(load) }
            }
            self.signal(&victims[..=failures], "CONT");
        });
        self.await_devices(CLUSTER, devices);
    }

    fn a_disk_that_is_in_use_never_joins(&self) -> ([Loop; 2], File) {
        let formatted = self.plug_in(2, "formatted", 512 * MIB, |path| drop(tool("mkfs.xfs", &["-q", path])));
        let mut holder = None;
        let exclusively =
            |path: &str| holder = File::options().read(true).custom_flags(OFlag::O_EXCL.bits()).open(path).ok();
        let busy = self.plug_in(2, "busy", 512 * MIB, exclusively);
        for (drive, words) in [(&formatted, "XFS"), (&busy, "it is")] {
            wait_until("the inventory has it", || {
                let is_it =
                    |it: &Value| it["spec"]["path"] == drive.path && text(&it["spec"]["obstacle"]).contains(words);
                self.workers.lab.list("blockdevices").iter().any(is_it)
            });
        }
        ([formatted, busy], holder.unwrap())
    }
}

/// For longer than a failover takes. Each worker may read until its next write. A slow machine cannot make this fail.
fn stands_still(load: &Load<'_>) {
    let before = load.completed();
    thread::sleep(Duration::from_secs(8));
    assert!(
        load.completed().into_iter().zip(before).all(|(now, then)| now < then + 50),
        "it serves with too few copies"
    );
}

fn storage(size: &str) -> Value {
    json!({
        "nodeSelector": {"matchLabels": {"varve.io/storage": "true"}},
        "blockDeviceSelector": {"matchLabels": {"status.blockdevice.storage.deckhouse.io/size": size}},
        "encrypted": true,
    })
}

fn start_with_vault(scene: &Scene) -> Vault {
    let lab = &scene.workers.lab;
    let vault = Vault::start(lab.file("vault"), &lab.address);
    vault.trust(lab, "kubernetes_local", ["varve", "varve-control-plane"]);
    lab.kubectl(&format!(
        "create secret generic vault-ca --from-file cert={}",
        vault.dir.join("vault-ca.pem").display()
    ));
    let mut storage = storage("512Mi");
    let stronghold = json!({"address": vault.url, "caCertSecretName": "vault-ca", "kvPath": "secret", "role": "varve"});
    storage["encryptionKeyStore"] = json!({"type": "Stronghold", "stronghold": stronghold});
    let network = json!({"public": ["10.9.0.0/16", "10.200.0.0/24"], "cluster": ["10.201.0.0/24"]});
    lab.apply(&elastic("ElasticCluster", "big", &json!({"storage": storage, "network": network})));
    vault
}

fn keys_are_in_vault_and_rotate(scene: &Scene, vault: &Vault) {
    let (lab, current) = (&scene.workers.lab, || scene.workers.varve("key show --cluster big")["current"].take());
    let rotate = |rotation: Value| lab.patch(CLUSTER, &json!({"spec": {"storage": {"keyRotation": rotation}}}));
    let first = current();
    rotate(json!({"enabled": true, "schedule": "weekly"}));
    lab.await_reason(CLUSTER, "CredentialsReady", "KeyStoreNotReady");
    rotate(json!({"schedule": "*/5 * * * * *"}));
    wait_until("the key is replaced", || current() != first);
    rotate(json!({"enabled": false}));
    let id = lab.await_ready(CLUSTER)["status"]["cephFSID"].take();
    assert!(vault.run(&format!("kv list secret/varve/{}", text(&id))).contains(text(&current())));
}

/// On the same workers, and with its keys in a Secret.
fn a_second_cluster_takes_other_disks_and_goes_again(scene: &Scene) {
    let (lab, cluster) = (&scene.workers.lab, "elasticclusters/small");
    let drives = [2, 3].map(|worker| scene.plug_in(worker, &format!("small-{worker}"), 384 * MIB, |_| {}));
    lab.apply(&elastic("ElasticCluster", "small", &json!({"storage": storage("384Mi")})));
    let class = scene.declare("lesser", "small", "AvailabilityWithoutConsistency");
    scene.fill("lesser", "small", "1+1").check_every_block();
    let key = scene.workers.varve("key show --cluster small")["current"].take();
    assert!(lab.get("secrets/varve-keys")["data"].as_object().unwrap().keys().any(|name| name.contains(text(&key))));

    lab.kubectl("delete elasticcluster/small elasticstorageclass/lesser --wait=false");
    assert!(lab.await_reason(cluster, "Ready", "Deleting").contains("lesser"));
    lab.await_object(&class, "waits for its volume", |it| text(&condition(it, "Ready")["message"]).contains("volume"));
    scene.workers.varve(&format!("volume unpublish lesser --cluster small --host-nqn {HOST}"));
    scene.workers.varve("volume delete lesser --cluster small");
    [cluster, "storageclasses/lesser"].into_iter().for_each(|it| lab.await_gone(it));
    wait_until("its pods are gone", || lab.list("pods?labelSelector=varve.io/workload%3Dsmall-nodes").is_empty());
    // Their numbers are given out again.
    (2..).zip(drives).for_each(|(worker, drive)| _ = scene.workers.run(worker, &format!("rm {}", drive.path)));
}

fn an_upgrade_shows_its_progress(scene: &Scene, ledger: &mut Ledger) {
    let lab = &scene.workers.lab;
    scene.workers.load_image("next", &lab.file("image"));
    ledger.under_load(|_| {
        lab.patch("storageclusters/big", &json!({"spec": {"storageNodes": {"image": "localhost/next:lab"}}}));
        let progress = |cluster: &Value| cluster["status"]["cephVersion"]["upgradeProgress"].clone();
        let done = progress(&lab.await_object(CLUSTER, "is upgraded", |it| progress(it)["phase"] == "Completed"));
        assert_eq!([&done["completed"], &done["total"]], [3, 3]);
        let images = lab.kubectl("get pods -l varve.io/workload=big-nodes -o jsonpath={..spec.containers[0].image}");
        assert_eq!(images.matches("next").count(), 3, "{images}");
    });
}

/// The workers themselves are cut off, with whatever part of the control plane they have.
fn high_redundancy_outlives_two_workers(scene: &Scene, ledger: &mut Ledger) {
    let victims = &scene.victims("four", 5)[..2];
    ledger.under_load(|load| {
        victims.iter().for_each(|worker| drop(tool("ip", &["link", "set", &format!("node{worker}"), "nomaster"])));
        load.advances();
        victims.iter().for_each(|worker| drop(tool("ip", &["link", "set", &format!("node{worker}"), "master", "lab"])));
    });
}

#[test]
fn an_elastic_cluster_grows_by_itself_and_each_preset_keeps_its_promise() {
    const LAB: &str = "the elastic lab";
    let workers =
        can_run(LAB, &["vault", "pgrep"], "/proc/self").then(|| Workers::without_drives(LAB, WORKERS, &["bare"]));
    let Some(workers) = workers.flatten() else { return };
    let scene = Scene { workers };
    let lab = &scene.workers.lab;
    (1..=WORKERS)
        .for_each(|worker| drop(scene.workers.run(worker, &format!("ip address add 10.201.0.{worker}/24 dev eth0"))));
    let first = json!({"nodeSelector": {"kubernetes.io/hostname": "node1"}});
    lab.install_chart(
        &json!({"elastic": {"enabled": true}, "operator": first, "controlPlane": {"spec": {"replicas": 2}}}),
    );
    lab.await_phase(PLANE, "Available");
    let vault = start_with_vault(&scene);
    lab.await_reason(CLUSTER, "StorageReady", "NoDevices");

    let unselected = scene.plug_in(1, "unselected", 512 * MIB, |_| {});
    let ([formatted, busy], _holder) = scene.a_disk_that_is_in_use_never_joins();
    let mut drives = vec![scene.enlist(2), scene.enlist(3)];
    let status = scene.await_devices(CLUSTER, 2)["status"].take();
    assert_eq!(
        [&status["cephTopology"]["monCount"], &status["mons"]["knownToCeph"], &status["mgrs"]["knownToCeph"]],
        [3, 3, 2]
    );
    assert_eq!(status["cephVersion"]["running"], env!("CARGO_PKG_VERSION"));
    let nodes = scene.workers.varve("node list --cluster big").to_string();
    assert!(nodes.contains("10.201.0.2:") && nodes.contains("10.200.0.12:"), "{nodes}");

    let presets = [
        ("two", "AvailabilityWithoutConsistency"),
        ("three", "ConsistencyAndAvailability"),
        ("coded", "ErasureCodedCompact"),
    ];
    let [_, three, _] = presets.map(|(class, preset)| scene.declare(class, "big", preset));
    lab.await_reason(&three, "PoolReady", "NotEnoughNodes");
    let mut two = scene.fill("two", "big", "1+1");
    scene.it_serves_through_exactly("two", &mut two, (1, 2), 2);
    keys_are_in_vault_and_rotate(&scene, &vault);
    a_second_cluster_takes_other_disks_and_goes_again(&scene);

    drives.push(scene.enlist(4));
    let mut three = scene.fill("three", "big", "1+2");
    scene.await_devices(CLUSTER, 3);
    scene.it_serves_through_exactly("three", &mut three, (1, 3), 3);
    an_upgrade_shows_its_progress(&scene, &mut three);

    drives.push(scene.enlist(5));
    let mut coded = scene.fill("coded", "big", "2+2");
    // For a worker that has a node already.
    coded.under_load(|_| {
        drives.push(scene.plug_in(2, "late", 512 * MIB, |_| {}));
        scene.await_devices(CLUSTER, 5);
    });
    scene.it_serves_through_exactly("coded", &mut coded, (1, 4), 5);

    drives.push(scene.enlist(6));
    let class = scene.declare("four", "big", "HighRedundancy");
    lab.await_phase(&class, "Ready");
    let replicas = lab.kubectl("get pods -l varve.io/workload=varve-control-plane -o jsonpath={..containers[0].args}");
    assert_eq!(replicas.matches("varve-etcd-4.").count(), 3, "a replica has yet to be restarted: {replicas}");
    let mut four = scene.fill("four", "big", "1+3");
    let status = scene.await_devices(CLUSTER, 6)["status"].take();
    assert_eq!([&status["mons"]["knownToCeph"], &status["mgrs"]["knownToCeph"]], [5, 3]);
    assert_eq!(status["cephTopology"]["reason"], "HighRedundancyESCPresent");
    high_redundancy_outlives_two_workers(&scene, &mut four);
    scene.await_devices(CLUSTER, 6);
    scene.it_serves_through_exactly("four", &mut four, (3, 5), 6);
    [two, three, coded].iter().for_each(Ledger::check_every_block);

    scene.workers.varve(&format!("volume unpublish four --cluster big --host-nqn {HOST}"));
    scene.workers.varve("volume delete four --cluster big");
    lab.kubectl(&format!("delete {class}"));
    let sticky = lab
        .await_object(CLUSTER, "stays promoted", |it| it["status"]["cephTopology"]["reason"] == "StickyHighWaterMark");
    assert_eq!(
        [&sticky["status"]["cephTopology"]["monCount"], &lab.get("statefulsets/varve-etcd")["spec"]["replicas"]],
        [5, 5]
    );

    lab.apply(&elastic("ElasticStorageClass", "files", &json!({"clusterRef": "big", "type": "CephFS"})));
    lab.await_phase("elasticstorageclasses/files", "Ready");
    let mut request = creation("files", "xfs", 320 * MIB, &[]);
    request.parameters = serde_json::from_value(lab.get("storageclasses/files")["parameters"].take()).unwrap();
    request.volume_capabilities[0].access_mode.as_mut().unwrap().set_mode(Mode::MultiNodeMultiWriter);
    retry("creating", || scene.controller().create(request.clone()));

    assert!(formatted.start(4).starts_with(b"XFSB"));
    assert!([&unselected, &busy].iter().all(|drive| drive.start(MIB).iter().all(|byte| *byte == 0)));
}
