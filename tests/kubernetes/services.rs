//! Data services, as the CSI controller and the operator offer them.

use serde_json::{Value, json};
use tonic::Code;
use varve_csi::{
    host_nqn,
    v1::{
        CreateVolumeRequest, VolumeContentSource,
        volume_capability::access_mode::Mode,
        volume_content_source::{SnapshotSource, Type},
    },
};

use super::{
    controller::refused,
    csi::{BLOCK, Csi, Volume, creation},
    lab::text,
    rig::Rig,
    snapshot_api::{define_contents, define_snapshots},
};
use crate::{
    harness::{MIB, wait_until},
    host::{Host, noise},
};

fn host(rig: &Rig, volume: &Volume, worker: &str) -> Host {
    Host::connect(&rig.site.show(&volume.name), &host_nqn(worker).unwrap()).unwrap()
}

fn claim(rig: &Rig, name: &str, annotations: Value) -> [(&'static str, String); 2] {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "", "resources": {"requests": {"storage": "1Mi"}}});
    let metadata = json!({"name": name, "annotations": annotations});
    rig.lab.apply(
        &json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}).to_string(),
    );
    [("csi.storage.k8s.io/pvc/namespace", "varve".into()), ("csi.storage.k8s.io/pvc/name", name.into())]
}

fn several_workers_share_a_block_volume_and_its_changes_are_listed(rig: &Rig, csi: &Csi) {
    let only =
        csi.create(creation("pvc-many", BLOCK, 8 * MIB, &[("encryption", "True"), ("max_iops", "900")])).unwrap();
    let [writers, readers] =
        [Mode::MultiNodeMultiWriter, Mode::MultiNodeReaderOnly].map(|mode| Volume { mode, ..only.clone() });
    refused(
        csi.attach(&Volume { form: "xfs".into(), ..writers.clone() }, "worker-1"),
        Code::InvalidArgument,
        "enablePNFS",
    );
    let (workers, data) = (["worker-1", "worker-2"], noise(3, 8192));
    workers.iter().for_each(|worker| csi.attach(&writers, worker).unwrap());
    [&only, &readers]
        .iter()
        .for_each(|other| refused(csi.attach(other, "worker-3"), Code::FailedPrecondition, "still attached"));
    host(rig, &only, "worker-1").write(0, &data).unwrap();
    let before = csi.snapshot("before", &only);
    host(rig, &only, "worker-2").write(MIB, &data).unwrap();
    let after = csi.snapshot("after", &only);

    csi.modify(&only, &[("max_write_mbytes_per_sec", "20"), ("priority_class", "low")]).unwrap();
    refused(csi.modify(&only, &[("encryption", "false")]), Code::InvalidArgument, "encryption");
    let shown = rig.site.show(&only.name);
    let found = ["encrypted", "max_iops", "max_write_throughput_bytes", "priority"].map(|key| &shown[key]);
    assert_eq!(json!(found), json!([true, 900, 20 * MIB, "low"]));

    csi.detach(&only, "").unwrap();
    assert_eq!(csi.extents(&after, None, 0).unwrap(), [[0, 8192], [1 << 20, 8192]]);
    assert_eq!(csi.extents(&after, Some(&before), (1 << 20) + 4096).unwrap(), [[(1 << 20) + 4096, 4096]]);
    refused(csi.extents(&after, None, 9 << 20), Code::OutOfRange, "starting_offset");
    workers.iter().for_each(|worker| csi.attach(&readers, worker).unwrap());
    let reader = host(rig, &only, "worker-1");
    assert!(reader.read(MIB..MIB + 8192).unwrap() == data && reader.write(0, &data).is_err());
    csi.detach(&only, "").and_then(|()| csi.delete(&only)).unwrap();
    ["before", "after"].iter().for_each(|name| _ = rig.site.json(&format!("snapshot delete {name}")));
}

/// Binds a claim and a VolumeSnapshot, both called `name`, as Kubernetes's controllers would.
fn bind(rig: &Rig, name: &str, volume: &Volume, snapshot: &str) {
    claim(rig, name, json!({}));
    rig.lab.kubectl(&format!("patch pvc/{name} -p {}", json!({"spec": {"volumeName": name}})));
    let uid = rig.lab.kubectl(&format!("get pvc/{name} -o jsonpath={{.metadata.uid}}"));
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Mi"},
        "claimRef": {"namespace": "varve", "name": name, "uid": uid.trim()},
        "csi": {"driver": "csi.simplyblock.io", "volumeHandle": volume.id()},
    });
    let (version, metadata) = ("snapshot.storage.k8s.io/v1", json!({"name": name}));
    for object in [
        json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}),
        json!({"apiVersion": version, "kind": "VolumeSnapshot", "metadata": metadata, "status": {"boundVolumeSnapshotContentName": name}}),
        json!({"apiVersion": version, "kind": "VolumeSnapshotContent", "metadata": metadata, "status": {"snapshotHandle": snapshot}}),
    ] {
        rig.lab.apply(&object.to_string());
    }
}

fn a_claim_is_reverted_once_and_its_clone_is_flattened_and_recoded(rig: &Rig, csi: &Csi) {
    define_snapshots(&rig.lab);
    define_contents(&rig.lab);
    let volume = csi.create(creation("pvc-undo", BLOCK, 8 * MIB, &[])).unwrap();
    let (old, new) = (noise(1, 8192), noise(2, 8192));
    csi.attach(&volume, "worker-1").unwrap();
    host(rig, &volume, "worker-1").write(0, &old).unwrap();
    let snapshot = csi.snapshot("undo", &volume).snapshot_id;
    host(rig, &volume, "worker-1").write(0, &new).unwrap();
    let clone_of = |name, parameters: &[_]| {
        let source = Type::Snapshot(SnapshotSource { snapshot_id: snapshot.clone() });
        let volume_content_source = Some(VolumeContentSource { r#type: Some(source) });
        csi.create(CreateVolumeRequest { volume_content_source, ..creation(name, BLOCK, 8 * MIB, parameters) })
    };
    refused(clone_of("pvc-unlike", &[("encryption", "true")]), Code::InvalidArgument, "differ in their encryption");
    let clone = clone_of("pvc-fork", &[("sector_size", "4096")]).unwrap();
    bind(rig, "undo", &volume, &snapshot);
    bind(rig, "fork", &clone, &snapshot);

    let revert = |name: &str, claim: &str, phase: &str| {
        let spec = json!({"persistentVolumeClaimName": claim, "volumeSnapshotName": "undo"});
        let request = json!({"apiVersion": "varve.io/v1alpha1", "kind": "VolumeRevert", "metadata": {"name": name}, "spec": spec});
        rig.lab.apply(&request.to_string());
        let has_ended = |it: &Value| !["", "Running"].contains(&text(&it["status"]["phase"]));
        let status = &rig.lab.await_object(&format!("volumereverts/{name}"), "has ended", has_ended)["status"];
        assert_eq!(status["phase"], phase, "{status}");
        status["message"].to_string()
    };
    let contents = || {
        csi.attach(&volume, "worker-1").unwrap();
        let found = host(rig, &volume, "worker-1").read(0..8192).unwrap();
        csi.detach(&volume, "").map(|()| found).unwrap()
    };
    for (name, claim, why) in
        [("in-use", "undo", "is published"), ("other", "fork", "not of claim fork"), ("absent", "none", "not found")]
    {
        let message = revert(name, claim, "Failed");
        assert!(message.contains(why), "{message}");
    }
    assert!(contents() == new);
    revert("now", "undo", "Succeeded");
    assert!(contents() == old);

    refused(csi.modify(&clone, &[("distr_ndcs", "1")]), Code::InvalidArgument, "both or neither");
    csi.modify(&clone, &[("distr_ndcs", "1"), ("distr_npcs", "1"), ("flatten", "true")]).unwrap();
    assert_eq!(rig.site.show(&clone.name)["scheme"], "1+1");
    rig.lab.await_object("shardgroups/pvc-fork", "has the new scheme", |it| it["spec"]["dataChunks"] == 1);
    wait_until("the clone stands alone", || rig.site.json("snapshot show undo")["clones"] == 0);
    rig.lab.kubectl("delete --wait=false volumesnapshots,volumesnapshotcontents,pvc,pv undo fork --ignore-not-found");
    rig.site.json("snapshot delete undo");
    [volume, clone].iter().for_each(|volume| csi.delete(volume).unwrap());
}

fn a_pool_keeps_its_volumes_to_its_workers(rig: &Rig, csi: &Csi) {
    const LABEL: &str = "allowed.varve.io/tenant";
    let defaults = json!({"enableDHCHAP": true, "enableEncryption": true, "iops": 100, "priorityClass": "high"});
    let spec = json!({"clusterRef": "main", "allowedNodes": ["worker-2", "absent"], "limits": {"throughput": {"read": 5}}, "volumeDefaults": defaults});
    let (version, metadata) = ("storage.simplyblock.io/v1alpha2", json!({"name": "tenant"}));
    rig.lab
        .apply(&json!({"apiVersion": version, "kind": "StoragePool", "metadata": metadata, "spec": spec}).to_string());
    let status = rig.lab.await_phase("storagepools/tenant", "Ready")["status"].clone();
    assert_eq!(json!([status["allowedNodes"], status["limits"]["throughput"]["read"]]), json!([["worker-2"], 5]));
    assert_eq!(rig.site.json("pool show tenant")["total_read_throughput_bytes"], 5 * MIB);
    let labelled = || rig.lab.kubectl(&format!("get nodes -l {LABEL}=allowed -o name"));
    assert_eq!(labelled().trim(), "node/worker-2");

    let create = |worker: &str, more: &[(&str, &str)]| {
        let annotations =
            json!({"volume.kubernetes.io/selected-node": worker, "storage.simplyblock.io/max-iops": "250"});
        let claim = claim(rig, "scheduled", annotations);
        let claim = claim.each_ref().map(|(key, value)| (*key, value.as_str()));
        let class = [("pool_name", "tenant"), ("dhchap_node_selector", LABEL)];
        csi.create(creation("pvc-tenant", BLOCK, MIB, &[&class, &claim, more].concat()))
    };
    refused(create("worker-1", &[]), Code::ResourceExhausted, "does not allow worker worker-1");
    refused(create("worker-2", &[("client_compression", "true")]), Code::ResourceExhausted, "topology.varve.io/vdo");
    let volume = create("worker-2", &[]).unwrap();
    assert_eq!(volume.created.accessible_topology[0].segments, [(LABEL.into(), "allowed".into())].into());
    let shown = rig.site.show(&volume.name);
    assert_eq!(
        json!(["encrypted", "dhchap", "max_iops", "priority"].map(|key| &shown[key])),
        json!([true, true, 250, "high"])
    );
    refused(csi.attach(&volume, "worker-1"), Code::FailedPrecondition, "does not allow worker worker-1");
    csi.attach(&volume, "worker-2").and_then(|()| csi.detach(&volume, "")).and_then(|()| csi.delete(&volume)).unwrap();
    rig.lab.patch("storagepools/tenant", &json!({"spec": {"allowedNodes": null}}));
    wait_until("all workers are allowed", || labelled().lines().count() == 4);
    rig.lab.kubectl("delete storagepool/tenant pvc/scheduled");
    assert_eq!(labelled(), "");
}

fn a_cluster_gets_its_rotation_and_tls(rig: &Rig) {
    let configure = |spec: Value| rig.lab.patch("storageclusters/main", &json!({"spec": spec}));
    wait_until("the cluster has node affinity", || rig.site.json("cluster list")[0]["node_affinity"] == true);
    configure(json!({"keyRotation": {"enabled": true, "schedule": "at night"}}));
    rig.lab.await_message("storageclusters/main", "spec.keyRotation: the schedule is not a cron expression");
    for (kms, vault) in [
        (json!({"vault": {"endpoint": "https://127.0.0.1:1/"}}), json!("https://127.0.0.1:1")),
        (Value::Null, Value::Null),
    ] {
        wait_until("no volume has a key", || rig.site.json("key show")["in_use"] == json!([]));
        configure(json!({"kms": kms}));
        wait_until("the cluster has its key store", || rig.site.json("key show")["vault"] == vault);
    }
    for (spec, schedule, peer_tls) in [
        (json!({"keyRotation": {"schedule": null}, "enablePeerTLS": true}), json!("@weekly"), true),
        (json!({"keyRotation": null, "enablePeerTLS": null}), Value::Null, false),
    ] {
        configure(spec);
        wait_until("the cluster has its settings", || {
            rig.site.json("key show")["schedule"] == schedule
                && rig.site.json("cluster list")[0]["peer_tls"] == peer_tls
        });
    }
}

pub(super) fn check_all(rig: &Rig, csi: &Csi) {
    several_workers_share_a_block_volume_and_its_changes_are_listed(rig, csi);
    a_claim_is_reverted_once_and_its_clone_is_flattened_and_recoded(rig, csi);
    a_pool_keeps_its_volumes_to_its_workers(rig, csi);
    a_cluster_gets_its_rotation_and_tls(rig);
    wait_until("nothing is left", || rig.site.json("status")["volumes"] == 0);
}
