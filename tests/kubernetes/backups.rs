//! Backups and restores, from resources alone.

use std::env::temp_dir;

use serde_json::{Value, json};

use super::{
    csi::BLOCK,
    lab::{Lab, example, resource, text},
    operator::Operator,
    rig::Rig,
};
use crate::{
    can_run,
    harness::{HOST, MIB, stdout, wait_until},
    ledger::Ledger,
    protection::minio::{BUCKET, KEYS, Minio},
};

/// The example's Secret and store, for the StorageCluster `main`.
pub(super) fn declare_store(lab: &Lab, minio: &Minio) {
    let keys = format!("--from-literal access_key_id={} --from-literal secret_access_key={}", KEYS[0].1, KEYS[1].1);
    lab.kubectl(&format!("create secret generic backup-keys {keys}"));
    let store = json!({"endpoint": minio.url(), "bucket": BUCKET, "credentialsSecretRef": {"name": "backup-keys"}});
    lab.patch("storageclusters/main", &json!({"spec": {"backup": store}}));
}

pub(super) fn await_backup(lab: &Lab, claim: &str) -> Value {
    let is_it = |it: &Value| it["status"]["source"]["claimName"] == claim && it["status"]["phase"] == "Available";
    wait_until("its backup is listed", || lab.list("storagebackups").iter().any(is_it));
    lab.list("storagebackups").into_iter().find(is_it).unwrap()
}

/// From the example. Returns the operation's path.
pub(super) fn restore(lab: &Lab, namespace: &str, backup: &Value, claim: &str) -> String {
    let manifest =
        example("restore.yaml").replace("00000000-0000-0000-0000-000000000000", text(&backup["metadata"]["name"]));
    lab.apply_in(namespace, &manifest.replace("data-restored", claim));
    format!("{namespace}:storagebackupops/{claim}")
}

#[test]
fn selected_claims_are_backed_up_and_come_back_bound_as_they_were() {
    const LAB: &str = "the backup resources' lab";
    let Some(rig) = can_run(LAB, &["minio", "curl"], "/proc/self").then(|| Rig::start(LAB)).flatten() else { return };
    let (Rig { lab, site }, controller) = (&rig, rig.controller("controller"));
    let (minio, _operator) =
        (Minio::start_on(&temp_dir(), &crate::site::Side::Storage.hub_address()), Operator::start(lab, "first"));
    rig.declare_the_site();
    lab.kubectl("create namespace shop");
    let labels = [json!({"backup": "hourly"}), json!({"backup": "hourly"}), json!({})];
    let ledgers: Vec<_> = [("data", "xfs"), ("disk", BLOCK), ("scratch", "ext4")]
        .into_iter()
        .zip(labels)
        .map(|((name, form), labels)| {
            rig.claim(&controller, "shop", name, form, &json!({"labels": labels}));
            Ledger::fill(site.json(&format!("volume publish pvc-{name} --host-nqn {HOST}")), 4 * MIB)
        })
        .collect();

    let policy = "shop:storagebackuppolicies/hourly";
    lab.apply_in("shop", &example("backup-policy.yaml"));
    lab.await_message(policy, "has no backup store yet");
    declare_store(lab, &minio);
    let status =
        lab.await_object(policy, "has backed up", |it| !it["status"]["lastBackupAt"].is_null())["status"].take();
    let attached: Vec<_> = status["attachedClaims"].as_array().unwrap().iter().map(|it| text(&it["name"])).collect();
    assert_eq!((text(&status["phase"]), attached), ("Active", vec!["data", "disk"]));

    for ((name, mode, filesystem), ledger) in
        [("data", "Filesystem", json!("xfs")), ("disk", "Block", Value::Null)].into_iter().zip(&ledgers)
    {
        let (backup, again) = (await_backup(lab, name), format!("{name}-again"));
        assert_eq!(backup["status"]["source"]["fsType"], filesystem);
        let op = restore(lab, "shop", &backup, &again);
        let status = lab.await_phase(&op, "Succeeded")["status"].take();
        lab.kubectl(&format!("delete --namespace shop sbops {again}"));
        let [claim, original] = [&again, name].map(|name| lab.get(&format!("shop:persistentvolumeclaims/{name}")));
        assert_eq!([&claim["status"]["phase"], &claim["spec"]["volumeMode"]], ["Bound", mode]);
        assert_eq!(claim["status"]["capacity"], original["status"]["capacity"]);
        let volume = lab.get(&format!("persistentvolumes/{}", text(&status["persistentVolumeName"])));
        assert_eq!(
            [&volume["spec"]["csi"]["fsType"], &volume["spec"]["storageClassName"]],
            [&filesystem, &json!("simplyblock-varve-main")]
        );
        let mut copy = ledger.clone();
        copy.follow(site.json(&format!("volume publish {} --host-nqn {HOST}", text(&status["restoredLvolID"]))));
        copy.check_every_block();
    }

    let backup = await_backup(lab, "data");
    for (namespace, claim, complaint) in [
        ("shop", "scratch", "there is a claim scratch already"),
        ("default", "stolen", "that this namespace may restore"),
    ] {
        let failed = lab.await_phase(&restore(lab, namespace, &backup, claim), "Failed");
        assert!(text(&failed["status"]["message"]).contains(complaint), "{failed}");
    }
    let forged = resource("StorageBackup", "forged", &backup["spec"]).to_string();
    assert!(lab.offer("create -f -", &forged).unwrap_err().contains("only the operator makes a StorageBackup"));

    let blob_store = format!("{}/daily?bucket={BUCKET}&sc=0", minio.url().replace("http:", "blobstore:"));
    let spec = json!({"controlPlaneRef": "simplyblock", "action": "Backup", "backup": {"blobStore": blob_store}});
    lab.apply(&resource("ControlPlaneOps", "records", &spec).to_string());
    assert_eq!(lab.await_phase("controlplaneops/records", "Succeeded")["status"]["backupRef"], "daily");
    assert!(stdout(&mut minio.curl("?list-type=2")).contains("<Key>catalogues/main/daily<"));

    // Neither a claim that leaves, nor the deletion of the objects, deletes a backup.
    lab.kubectl("label --namespace shop pvc disk backup-");
    wait_until("it is detached", || site.show("pvc-disk")["backup_policies"].is_null());
    lab.kubectl("delete --namespace shop sbp hourly");
    lab.kubectl("delete storagebackups --all --wait=false");
    assert_eq!((site.list("backup policy").len(), site.list("backup").len()), (0, 2));
    site.json(&format!("backup delete {}", text(&await_backup(lab, "disk")["metadata"]["name"])));
    wait_until("one is left", || lab.list("storagebackups").len() == 1);
}
