//! Replication by resources, in drills, and through csi-addons.

use std::{
    fs,
    process::{Command, Stdio},
};

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use tonic::Code;

use super::{
    csi::{BLOCK, Volume},
    hub::Agents,
    lab::{Lab, example, resource, text},
    operator::Operator,
    rig::{Controller, Rig},
};
use crate::{
    harness::{HOST, MIB, VARVE, stdout, succeeds, wait_until},
    ledger::Ledger,
    site::{Daemon, Side, Site, control_plane_address},
};

const ANNOTATION: &str = "storage.simplyblock.io/replication-policy";
const CLAIMS: [&str; 2] = ["data", "log"];

fn slot(claim: &str) -> String {
    format!("shop:replicationslots/often-{claim}")
}

fn await_state(lab: &Lab, claim: &str, state: &str) -> Value {
    lab.await_object(&slot(claim), &format!("is {state}"), |it| it["status"]["state"] == state)["status"].take()
}

/// Returns the operation's path.
fn order(lab: &Lab, name: &str, spec: &Value) -> String {
    let mut op = resource("ReplicationOps", name, spec);
    op["apiVersion"] = "storage.simplyblock.io/v1alpha1".into();
    lab.apply(&op.to_string());
    format!("replicationops/{name}")
}

fn results(lab: &Lab, op: &str, phase: &str) -> Vec<String> {
    let results = lab.await_phase(op, phase)["status"]["results"].take();
    let mut all: Vec<_> = results
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {}", text(&it["slotRef"]), text(&it["status"])))
        .collect();
    all.sort();
    all
}

/// Compares every block, writes some, and detaches it again.
fn visit(site: &Site, cluster: &str, volume: &str, ledger: &mut Ledger) {
    ledger.follow(site.json(&format!("volume publish {volume} --cluster {cluster} --host-nqn {HOST} --timeout 600")));
    ledger.check_every_block();
    ledger.rewrite((0..1024).step_by(50));
    site.json(&format!("volume unpublish {volume} --cluster {cluster} --host-nqn {HOST}"));
}

fn await_round(site: &Site) {
    let times = || {
        site.list("--cluster standby replication").iter().map(|it| it["synced_unix_millis"].as_u64()).min().flatten()
    };
    let now = u64::try_from(std::time::UNIX_EPOCH.elapsed().unwrap().as_millis()).unwrap();
    wait_until("a round arrives", || times() > Some(now));
}

fn drills_read_the_replicas_and_leave_nothing(Rig { lab, site }: &Rig, ledgers: &[Ledger]) {
    let bubble = Lab::without_workers(&site.network);
    Agents::run(lab, &[("home", lab), ("away", &bubble)], || {
        await_round(site);
        let example = example("test-failover.yaml");
        let single = example
            .replace("scope: Group", "scope: Volume\n  sourceNamespace: shop")
            .replace("sourceRef: orders", "sourceRef: log");
        for (manifest, claims) in [(&example, &CLAIMS[..]), (&single, &CLAIMS[1..])] {
            lab.apply(manifest);
            let status = lab.await_phase("testfailovers/rehearsal", "Ready")["status"].take();
            assert_eq!(
                (&status["report"]["invariantsHeld"], status["clones"].as_array().unwrap().len()),
                (&true.into(), claims.len())
            );
            for (claim, ledger) in CLAIMS.iter().zip(ledgers).filter(|(claim, _)| claims.contains(claim)) {
                let bound = bubble.get(&format!("bubble:persistentvolumeclaims/{claim}"));
                assert_eq!([&bound["status"]["phase"], &bound["spec"]["volumeMode"]], ["Bound", "Block"]);
                let volume = bubble.get(&format!("persistentvolumes/{}", text(&bound["spec"]["volumeName"])));
                visit(
                    site,
                    "standby",
                    text(&volume["spec"]["csi"]["volumeHandle"]).rsplit(':').next().unwrap(),
                    &mut ledger.clone(),
                );
            }
            lab.apply(&manifest.replace("name: rehearsal", "name: rival"));
            assert!(text(&lab.await_phase("testfailovers/rival", "Failed")["status"]["message"]).contains("already"));
            lab.kubectl("delete testfailover rival");
            lab.patch("testfailovers/rehearsal", &json!({"spec": {"ttlSeconds": 1}}));
            lab.await_gone("testfailovers/rehearsal");
            assert!(
                bubble.list("bubble:persistentvolumeclaims").is_empty() && bubble.list("persistentvolumes").is_empty()
            );
            assert_eq!(site.list("--cluster standby volume").len(), 2);
        }
        assert_eq!(lab.kubectl("get manifestworks,managedclusterviews --all-namespaces -o name"), "");
    });
}

fn addons_move_a_volume_there_and_back(Rig { lab, site }: &Rig, Controller { csi, .. }: &Controller, volume: &Volume) {
    let ids =
        ["main", "standby"].map(|name| text(&lab.get(&format!("storageclusters/{name}"))["status"]["uuid"]).to_owned());
    let [here, there] =
        ids.each_ref().map(|id| csi.addons(volume, &[("replication_policy", "often"), ("cluster_id", id)]));
    let mut ledger = Ledger::fill(site.json(&format!("volume publish {} --host-nqn {HOST}", volume.name)), 4 * MIB);
    site.json(&format!("volume unpublish {} --host-nqn {HOST}", volume.name));
    here.enable().unwrap();
    wait_until("it has a time", || here.last_sync_seconds().is_ok_and(|seconds| seconds > 0));
    assert_eq!(there.promote(false).unwrap_err().code(), Code::FailedPrecondition);
    super::csi::retry("it is demoted", || here.demote());
    there.promote(false).unwrap();
    assert!(here.resync().is_ok() && here.disable().is_ok());
    visit(site, "standby", &volume.name, &mut ledger);
    await_round(site);
    wait_until("the origin has it", || {
        here.resync().unwrap() && site.list("replication").iter().all(|it| it["lag_seconds"] == 0)
    });
    super::csi::retry("it is demoted", || there.demote());
    here.promote(false).unwrap();
    visit(site, "main", &volume.name, &mut ledger);
    csi.delete(volume).unwrap();
    assert!(
        site.list("volume").iter().chain(&site.list("--cluster standby volume")).all(|it| it["name"] != *volume.name)
    );
}

#[test]
fn annotated_claims_are_replicated_drilled_failed_over_and_brought_back() {
    let Some(mut rig) = Rig::start("the replication resources' lab") else { return };
    rig.site.add_cluster("standby");
    let (Rig { lab, site }, controller) = (&rig, rig.controller("controller"));
    lab.upgrade_chart("--set hub=true");
    let mut operator = Operator::start(lab, "first");
    rig.declare_the_site();
    lab.apply(
        &resource("StorageCluster", "standby", &json!({"stripe": {"dataChunks": 1, "parityChunks": 0}})).to_string(),
    );
    lab.kubectl("create namespace shop");
    let metadata =
        json!({"annotations": {ANNOTATION: "often"}, "labels": {"storage.simplyblock.io/consistency-group": "orders"}});
    let volumes = CLAIMS.map(|name| rig.claim(&controller, "shop", name, BLOCK, &metadata));
    let mut ledgers = CLAIMS.map(|name| {
        let ledger = Ledger::fill(site.json(&format!("volume publish pvc-{name} --host-nqn {HOST}")), 4 * MIB);
        site.json(&format!("volume unpublish pvc-{name} --host-nqn {HOST}"));
        ledger
    });
    assert!(text(&await_state(lab, "data", "error")["message"]).contains("often"));
    lab.apply(&example("replication.yaml").replace("interval: 5m", "interval: 1s"));
    for claim in CLAIMS {
        assert!(!await_state(lab, claim, "replicating")["lastReplicatedAt"].is_null());
    }
    lab.await_object("replicationpolicies/often", "counts", |it| it["status"]["slotCount"] == 2);
    wait_until("each copy has a ShardGroup of its own", || lab.list("shardgroups").len() == 2 * CLAIMS.len());
    lab.apply(
        &resource(
            "ReplicationPolicy",
            "never",
            &json!({"pairRef": "offsite", "interval": "18446744073709551615s1000ms"}),
        )
        .to_string()
        .replace("v1alpha2", "v1alpha1"),
    );
    lab.await_object("replicationpolicies/never", "is refused", |it| {
        it["status"].to_string().contains("spec.interval")
    });
    lab.kubectl("delete replicationpolicy never");
    drills_read_the_replicas_and_leave_nothing(&rig, &ledgers);

    // One member takes its whole group along, and the driver follows the handle to the copy that leads.
    let op = order(lab, "lost", &json!({"action": "failover", "scope": "volume", "ref": "often-data"}));
    assert_eq!(results(lab, &op, "Succeeded"), ["often-data succeeded"]);
    for (claim, ledger) in CLAIMS.iter().zip(&mut ledgers) {
        assert_eq!(await_state(lab, claim, "failed_over")["direction"], "target");
        visit(site, "standby", &format!("pvc-{claim}"), ledger);
    }
    let op = order(lab, "again", &json!({"action": "failover", "scope": "target", "ref": "offsite"}));
    assert_eq!(results(lab, &op, "Succeeded"), ["often-data skipped", "often-log skipped"]);
    // Its deposed source may have the only copy of some writes.
    let op =
        order(lab, "tidy", &json!({"action": "migration", "scope": "policy", "ref": "often", "deleteSource": true}));
    assert_eq!((results(lab, &op, "Succeeded").len(), site.list("replication").len()), (2, 2));
    controller.csi.attach(&volumes[0], "worker-1").unwrap();
    assert_eq!(site.json("volume show pvc-data --cluster standby")["hosts"].as_array().unwrap().len(), 1);

    let op = order(lab, "back", &json!({"action": "failback", "scope": "policy", "ref": "often"}));
    await_state(lab, "data", "cutover_pending");
    let queued = order(
        lab,
        "move",
        &json!({"action": "migration", "scope": "volume", "ref": "shop/often-log", "deleteSource": true}),
    );
    lab.await_message(&queued, "waiting for the operation back");
    lab.await_object("replicationpolicies/often", "is locked", |it| it["status"]["activeOpsRef"] == "back");
    operator.kill_and_restart();
    controller.csi.detach(&volumes[0], "worker-1").unwrap();
    assert_eq!(results(lab, &op, "Succeeded"), ["often-data succeeded", "often-log succeeded"]);
    visit(site, "main", "pvc-data", &mut ledgers[0]);
    assert_eq!(results(lab, &queued, "Succeeded"), ["often-log succeeded"]);
    await_state(lab, "log", "cutover_done");
    visit(site, "standby", "pvc-log", &mut ledgers[1]);
    assert_eq!(site.list("volume").len(), 1);
    controller.csi.attach(&volumes[1], "worker-2").unwrap();
    // Its only copy is in another cluster than its handle names.
    assert!(controller.csi.listed_ids().contains(&volumes[1].id()));
    let group = controller.csi.snapshot_group("moved", &volumes[1..]).unwrap();
    assert_eq!(group.snapshots[0].source_volume_id, volumes[1].id());
    controller.csi.delete_group(&group).unwrap();

    addons_move_a_volume_there_and_back(&rig, &controller, &rig.claim(&controller, "shop", "moved", BLOCK, &json!({})));

    // The slot only reports. It is the annotation that ends replication.
    let before = lab.get(&slot("data"))["metadata"]["uid"].take();
    lab.kubectl("delete --namespace shop replicationslot often-data --wait=false");
    lab.await_object(&slot("data"), "is back", |it| {
        it["metadata"]["uid"] != before && it["status"]["state"] == "replicating"
    });
    lab.kubectl("delete replicationpair/offsite replicationpolicy/often --wait=false");
    lab.await_message("replicationpairs/offsite", "waits for the ReplicationPolicy often");
    assert_eq!(site.list("--cluster standby volume").len(), 2);
    lab.kubectl(&format!("annotate --namespace shop pvc data log {ANNOTATION}-"));
    lab.await_gone("replicationpairs/offsite");
    assert_eq!((site.list("--cluster standby volume").len(), site.list("replication").len()), (1, 0));
    visit(site, "main", "pvc-data", &mut ledgers[0]);
}

#[test]
fn a_class_replicates_to_a_cluster_of_another_control_plane() {
    let Some(rig) = Rig::start("the lab of a remote pair") else { return };
    let (Rig { lab, site }, controller, _operator) =
        (&rig, rig.controller("controller"), Operator::start(&rig.lab, "first"));
    rig.declare_the_site();
    let (plane, there) = (format!("{}:14500", Side::Storage.hub_address()), lab.file("there"));
    fs::create_dir(&there).unwrap();
    let varve = |line: &str| {
        let mut command = Command::new(VARVE);
        command.args(line.split_whitespace()).current_dir(&there).env("VARVE_CONFIG", "ops");
        command
    };
    for line in [
        "cert init ca".into(),
        "cert issue control-plane --ca ca --out plane".into(),
        "cert issue node far --cluster standby --ca ca --out far".into(),
        format!("cert issue admin ops --ca ca --out ops --control-plane https://{plane}"),
        format!("cert issue partner offsite --cluster standby --ca ca --out ours --control-plane https://{plane}"),
    ] {
        stdout(&mut varve(&line));
    }
    let run = |line: String| Daemon(varve(&line).stderr(Stdio::null()).spawn().unwrap());
    let _plane = run(format!("run control-plane --listen {plane} --store-dir store --tls-dir plane"));
    wait_until("it answers", || succeeds(&mut varve("cluster create standby --stripe 1+0")));
    fs::File::create(there.join("device")).unwrap().set_len(256 * MIB).unwrap();
    let ports = format!("--peer-address {0}:14501 --nvme-address {0}:14502", Side::Storage.hub_address());
    let _node = run(format!("run storage-node --control-plane https://{plane} --tls-dir far {ports} --device device"));

    lab.apply(&example("replication.yaml").replace("interval: 5m", "interval: 1s"));
    lab.await_message("replicationpairs/offsite", "copy the Secret offsite-invitation");
    let files = ["ca.crt", "tls.crt", "tls.key"];
    let theirs = files.map(|file| format!("--from-file {}", there.join("ours").join(file).display())).join(" ");
    lab.kubectl(&format!("create secret generic offsite-partner {theirs} --from-literal urls=https://{plane}"));
    lab.await_message("replicationpairs/offsite", "the partner says");
    fs::create_dir(there.join("theirs")).unwrap();
    for file in files {
        let bytes: ByteString =
            serde_json::from_value(lab.get("secrets/offsite-invitation")["data"][file].take()).unwrap();
        fs::write(there.join("theirs").join(file), bytes.0).unwrap();
    }
    fs::write(
        there.join("theirs/client.toml"),
        format!("control_plane = ['https://{}']\ntls_dir = '.'", control_plane_address()),
    )
    .unwrap();
    stdout(&mut varve("pair set offsite --invitation theirs"));
    lab.await_object("replicationpairs/offsite", "is ready", |it| it["status"]["ready"] == true);

    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "safe"},
        "provisioner": "csi.simplyblock.io", "parameters": {"replicate": "true"}});
    lab.apply(&class.to_string());
    lab.kubectl("create namespace shop");
    rig.claim_of_class(&controller, "shop", "data", BLOCK, &json!({}), "safe");
    let mut ledger = Ledger::fill(site.json(&format!("volume publish pvc-data --host-nqn {HOST}")), 4 * MIB);
    site.json(&format!("volume unpublish pvc-data --host-nqn {HOST}"));
    await_state(lab, "data", "replicating");
    let op = order(lab, "move", &json!({"action": "migration", "scope": "target", "ref": "offsite"}));
    assert_eq!(results(lab, &op, "Succeeded"), ["often-data succeeded"]);
    ledger.follow(
        serde_json::from_str(&stdout(&mut varve(&format!("volume publish pvc-data --host-nqn {HOST} -o json"))))
            .unwrap(),
    );
    ledger.check_every_block();
    let manifests: Value = serde_json::from_str(&stdout(&mut varve("volume manifests -o json"))).unwrap();
    assert_eq!([&manifests[1]["metadata"]["namespace"], &manifests[1]["spec"]["volumeMode"]], ["shop", "Block"]);

    // The claim that was left behind goes, and the other site's volume keeps its replica.
    await_state(lab, "data", "cutover_done");
    lab.kubectl("delete --namespace shop pvc data");
    lab.await_gone(&slot("data"));
    assert!(stdout(&mut varve("replication list")).contains("primary") && site.list("replication").len() == 1);
}
