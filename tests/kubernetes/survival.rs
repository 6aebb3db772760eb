//! F7 and F8 on real kubelets: what is left when Kubernetes forgets.

use std::{env::temp_dir, fs};

use serde_json::json;

use super::{
    backups::{await_backup, declare_store, restore},
    install::{PLANE, install, remove_everything_by_force},
    lab::{example, text},
    workers::Workers,
};
use crate::{
    can_run,
    harness::{HOST, stdout},
    protection::{minio::Minio, runbook},
};

#[test]
fn data_backups_and_claims_outlive_the_release_and_then_kubernetes_and_the_control_plane() {
    const LAB: &str = "the survival lab";
    let Some(workers) = can_run(LAB, &["minio", "curl"], "/proc/self").then(|| Workers::start(LAB)).flatten() else {
        return;
    };
    let (lab, manifest) = (&workers.lab, workers.cluster_manifest());
    let (minio, id) =
        (Minio::start_on(&temp_dir(), &lab.address), install(&workers, &manifest)["status"]["uuid"].take());
    let mut ledger = workers.fill_a_volume();
    lab.kubectl("create namespace shop");
    lab.claim("shop", "main", &workers.varve("volume show data"));
    lab.kubectl("label --namespace shop pvc data backup=hourly");
    declare_store(lab, &minio);
    lab.apply_in("shop", &example("backup-policy.yaml"));
    let (backup, then) = (await_backup(lab, "data"), ledger.clone());
    ledger.rewrite(0..100);
    let reinstall = |keys| {
        lab.install_chart(&json!({}));
        lab.await_phase(PLANE, "Available");
        lab.patch("secrets/varve-keys", &json!({"data": keys}));
    };

    // F7. The release, the CRDs and the namespace go, and a reinstall adopts the data and the backups.
    let before = stdout(&mut minio.curl("?list-type=2"));
    reinstall(remove_everything_by_force(lab));
    lab.apply(&manifest);
    assert_eq!(workers.await_online()["status"]["uuid"], id);
    declare_store(lab, &minio);
    assert_eq!(await_backup(lab, "data")["status"]["backup"], backup["status"]["backup"]);
    assert_eq!(stdout(&mut minio.curl("?list-type=2")), before);
    ledger.follow(workers.publish());
    ledger.check_every_block();
    let status = lab.await_phase(&restore(lab, "shop", &backup, "older"), "Succeeded")["status"].take();
    let (restored, mut older) = (text(&status["restoredLvolID"]), then);

    // F8. So do the claims, their volumes' objects, and the control plane's store.
    let keys = remove_everything_by_force(lab);
    lab.kubectl("delete namespace shop");
    lab.kubectl("delete persistentvolumes,storageclasses --all");
    let stores = (1..=4).filter(|node| fs::remove_dir_all(lab.file(&format!("lab/nodes/{node}/lib/varve"))).is_ok());
    assert_eq!(stores.count(), 1);
    reinstall(keys);
    assert_eq!(workers.varve("cluster list"), json!([]));
    lab.kubectl("create namespace shop");
    fs::write(lab.file("cluster.yaml"), &manifest).unwrap();
    let mut like = lab.client("kubectl", "");
    let given = [("CLUSTER", "main"), ("NODES", "4"), ("DEVICE", &workers.drives[0].path)];
    runbook::follow("Kubernetes is lost", like.current_dir(lab.file("")), &given);
    assert_eq!(workers.await_online()["status"]["uuid"], id);
    for (claim, ledger, volume) in [("data", &mut ledger, "data"), ("older", &mut older, restored)] {
        let bound = lab.await_object(&format!("shop:persistentvolumeclaims/{claim}"), "is bound", |it| {
            it["status"]["phase"] == "Bound"
        });
        let handle = lab.get(&format!("persistentvolumes/{}", text(&bound["spec"]["volumeName"])))["spec"]["csi"]["volumeHandle"].take();
        assert!(text(&handle).ends_with(text(&workers.varve(&format!("volume show {volume}"))["id"])));
        ledger.follow(workers.varve(&format!("volume publish {volume} --host-nqn {HOST} --timeout 600")));
        ledger.check_every_block();
    }
}
