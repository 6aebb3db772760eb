//! The actions that need no kubelet, against real nodes and under verified I/O. `lifecycle.rs` has the others.

use serde_json::{Value, json};

use super::{
    lab::{Lab, resource, text},
    rehearsal::{Op, Ordeal, Rehearsal, Script},
    rig::{Rig, WORKERS},
    snapshot_api::{define_contents, define_groups, define_snapshots},
};
use crate::{
    harness::{HOST, MIB, wait_until},
    ledger::Ledger,
    site::Site,
};

const NODE: &str = "StorageNodeOps";
const CLUSTER: &str = "StorageClusterOps";

struct Stage<'a> {
    lab: &'a Lab,
    site: &'a Site,
    rehearsal: Rehearsal<'a>,
    ledger: Ledger,
}

fn on_node(node: u8, action: &str) -> Value {
    json!({"nodeRef": format!("node-{node}"), "action": action})
}

fn shown(site: &Site, node: u8) -> Value {
    site.json(&format!("node show node-{node}"))
}

fn restarts(site: &Site, node: u8) -> usize {
    site.log(&format!("node-{node}")).matches("stopped, until the control plane starts").count()
}

/// Nothing that an operation has done is left: no lock, no stop, no suspension and no drain.
fn await_as_new(lab: &Lab, site: &Site) {
    let is_in_use = |it: &Value| it["state"] == "online" && it["drained"] == false && it["suspended"] == false;
    wait_until("all nodes are in use", || {
        let status = site.json("status");
        site.list("node").iter().all(is_in_use)
            && status["health"] == "ok"
            && status["devices_online"] == 4
            && site.is_quiet()
    });
    for kind in ["storageclusters", "storagenodes", "storagedevices", "storagepools"] {
        assert!(lab.list(kind).iter().all(|it| it["status"]["activeOpsRef"].is_null()), "{kind}");
    }
}

impl<'a> Stage<'a> {
    fn set(rig: &'a Rig) -> Self {
        let (Rig { lab, site }, rehearsal) = (rig, Rehearsal::start(&rig.lab));
        rig.declare_the_nodes();
        let ledger = Ledger::fill(site.volume("data", "64M"), 4 * MIB);
        lab.claim("varve", "main", &site.show("data"));
        Self { lab, site, rehearsal, ledger }
    }

    fn under_load(&mut self, events: impl FnOnce(&mut Rehearsal<'a>)) {
        self.ledger.follow(self.site.json(&format!("volume publish data --host-nqn {HOST} --timeout 600")));
        self.ledger.under_load(|_| events(&mut self.rehearsal));
    }

    /// `prepare` gives the spec. After the run that succeeds, `check` gets that and the status, and puts things back.
    fn rehearse(&mut self, script: &Script, prepare: impl Fn(Ordeal) -> Value, check: impl Fn(&Value, &Value)) {
        self.rehearse_with(script, prepare, &|_| {}, check);
    }

    fn rehearse_with(
        &mut self,
        script: &Script,
        prepare: impl Fn(Ordeal) -> Value,
        help: &dyn Fn(&str),
        check: impl Fn(&Value, &Value),
    ) {
        let (lab, site) = (self.lab, self.site);
        for ordeal in script.ordeals() {
            self.under_load(|rehearsal| {
                let spec = prepare(ordeal);
                let status = rehearsal.undergo(script, ordeal, &spec, help);
                if ordeal == Ordeal::Walk {
                    check(&spec, &status);
                }
                if spec["action"] != "Remove" || ordeal != Ordeal::Walk {
                    await_as_new(lab, site);
                }
            });
        }
    }
}

fn node_of(spec: &Value) -> u8 {
    text(&spec["nodeRef"]).strip_prefix("node-").unwrap().parse().unwrap()
}

fn nodes_stop_and_start(stage: &mut Stage<'_>) {
    let (lab, site) = (stage.lab, stage.site);
    let on_head = |action: &'static str| move |_| on_node(site.head("data"), action);
    let script = Script { kind: NODE, steps: "Requesting Awaiting!" };
    let before = std::cell::Cell::new(0);
    let count_first = |_| {
        before.set(restarts(site, site.head("data")));
        on_node(site.head("data"), "Restart")
    };
    stage.rehearse(&script, count_first, |spec, _| assert_eq!(restarts(site, node_of(spec)), before.get() + 1));
    stage.rehearse(&script, on_head("Shutdown"), |spec, _| {
        let resource = format!("storagenodes/{}", text(&spec["nodeRef"]));
        assert_eq!(lab.await_phase(&resource, "Offline")["status"]["status"], "offline");
        assert_eq!(shown(site, node_of(spec))["stopped_for"], json!(["shutdown"]));
        site.json(&format!("node start {}", text(&spec["nodeRef"])));
    });
    stage.rehearse(&Script { kind: NODE, steps: "Requesting Awaiting" }, on_head("Suspend"), |spec, _| {
        let node = shown(site, node_of(spec));
        assert_eq!([&node["suspended"], &node["volumes"]], [&json!(true), &json!(0)]);
        site.json(&format!("node resume {}", text(&spec["nodeRef"])));
    });
    let suspend_first = |_| {
        site.json("node suspend node-2");
        on_node(2, "Resume")
    };
    stage.rehearse(&Script { kind: NODE, steps: "Requesting! Awaiting!" }, suspend_first, |_, _| {});
}

fn a_node_waits_for_its_workers_reboot(stage: &mut Stage<'_>) {
    let (lab, site, boots) = (stage.lab, stage.site, std::cell::Cell::new(0));
    let has_guard = || !lab.get(&format!("poddisruptionbudgets/varve-guard-{}", WORKERS[1])).is_null();
    let help = |step: &str| match step {
        "Holding" | "ShuttingDown" => assert!(has_guard()),
        "AwaitingHost" => {
            assert!(!has_guard() && !site.is_online(2));
            boots.set(boots.get() + 1);
            let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": format!("2030-01-01T00:00:0{}Z", boots.get())});
            let status = json!({"conditions": [ready], "nodeInfo": {"bootID": boots.get().to_string()}});
            lab.merge(&format!("nodes/{}/status", WORKERS[1]), &json!({"status": status}));
        }
        _ => {}
    };
    let script = Script { kind: NODE, steps: "Holding ShuttingDown! Releasing AwaitingHost Restarting! Cleanup!" };
    let prepare = |_| {
        wait_until("the worker has a guard", has_guard);
        on_node(2, "HostMaintenance")
    };
    stage.rehearse_with(&script, prepare, &help, |_, _| {});
}

fn operations_take_turns_and_wait_for_redundancy(lab: &Lab, site: &Site, rehearsal: &mut Rehearsal<'_>) {
    rehearsal.perform(NODE, &on_node(1, "Shutdown"));
    let waiting = rehearsal.create(NODE, &on_node(2, "Restart"), "none");
    lab.await_message(&waiting.to_string(), "with node-1 down");
    lab.await_message("storagenodes/node-2", "with node-1 down");
    assert_eq!(lab.get("storagenodes/node-2")["status"]["activeOpsRef"], waiting.name);

    // They are created within a second, and not in the order of their names.
    let queue = [("z", "Resume"), ("never", "Shutdown"), ("y", "Resume"), ("x", "Suspend")];
    let items = queue.map(|(name, action)| resource(NODE, name, &on_node(2, action)));
    lab.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    assert_eq!(lab.await_event("x", "OperationQueued"), format!("waiting for the operation {}", waiting.name));
    for (spec, expected) in [(json!({"action": "Resume"}), "spec.action"), (json!({"force": true}), "spec.force")] {
        assert!(lab.try_patch("snops/x", &json!({"spec": spec})).is_err_and(|reason| reason.contains(expected)));
    }
    lab.kubectl("delete snops never");
    assert!(site.is_online(2));
    assert!(
        !lab.get(&format!("poddisruptionbudgets/varve-guard-{}", WORKERS[0])).is_null(),
        "it may start at any time"
    );

    rehearsal.perform(NODE, &on_node(1, "Restart"));
    waiting.await_end(lab, "Succeeded");
    let ends = ["z", "y", "x"].map(|name| Op::named(NODE, name).await_end(lab, "Succeeded"));
    assert!(
        ends.is_sorted_by_key(|status| text(&status["startedAt"]).to_owned()) && shown(site, 2)["suspended"] == true
    );
    assert!(lab.try_patch("snops/x", &json!({"spec": {"abort": true}})).is_err_and(|it| it.contains("has ended")));
    let mirrored = || lab.list("events?fieldSelector=involvedObject.name%3Dnode-2,reason%3DOperationSucceeded");
    assert!(mirrored().iter().any(|event| text(&event["message"]).starts_with("y: ")));
    rehearsal.perform(NODE, &on_node(2, "Resume"));

    let deleted = rehearsal.create(NODE, &on_node(3, "Shutdown"), "Requesting");
    wait_until("the node is stopped", || shown(site, 3)["state"] == "stopped");
    lab.kubectl(&format!("delete {deleted}"));
    let astray = rehearsal.create(NODE, &on_node(9, "Restart"), "none").await_end(lab, "Failed");
    assert_eq!(astray["message"], "there is no StorageNode node-9");
    await_as_new(lab, site);
}

fn a_node_is_removed(stage: &mut Stage<'_>) {
    let (lab, site) = (stage.lab, stage.site);
    let pin = |node: Value| {
        let annotations = json!({"storage.simplyblock.io/selected-storage-node": node});
        lab.merge("persistentvolumeclaims/data", &json!({"metadata": {"annotations": annotations}}));
    };
    pin("node-1".into());
    let held = stage.rehearsal.create(NODE, &on_node(1, "Remove"), "Validating");
    lab.await_message(&held.to_string(), "the claim varve/data is pinned");
    lab.kubectl(&format!("delete {held}"));
    pin(Value::Null);

    let steps = "Validating MigratingVolumes MigratingDevices Verifying Removing! AwaitingRemoval!";
    stage.rehearse(
        &Script { kind: NODE, steps },
        |_| on_node(site.head("data"), "Remove"),
        |spec, status| {
            assert_eq!(status["drain"], json!({"volumesTotal": 1, "volumesMigrated": 1}));
            assert_eq!(status["removal"]["nodeStatus"], "removed");
            lab.await_phase(&format!("storagenodes/{}", text(&spec["nodeRef"])), "Removed");
            assert!(!site.is_online(node_of(spec)) && site.tolerance() == Some(1));
        },
    );
    let last = stage.rehearsal.create(NODE, &on_node(site.head("data"), "Remove"), "none");
    lab.await_message(&last.to_string(), "2+1 needs 3 failure domains, and 2 would be left");
    lab.kubectl(&format!("delete {last}"));

    let head = site.head("data");
    let maintenance = stage.rehearsal.create(NODE, &on_node(head, "HostMaintenance"), "none");
    lab.await_message(&maintenance.to_string(), "may be drained and rebooted");
    stage.rehearsal.create(NODE, &on_node(head, "Remove"), "none");
    assert!(text(&maintenance.await_end(lab, "Aborted")["message"]).starts_with("it has made way for remove-"));
    assert_eq!(shown(site, head)["stopped_for"], json!(["shutdown"]));
    assert!(!lab.list("persistentvolumeops").is_empty());
    lab.kubectl("delete snops --all");
    wait_until("their moves have gone with them", || lab.list("persistentvolumeops").is_empty());
}

#[test]
fn every_action_on_a_node_outlasts_kills_aborts_and_deadlines() {
    let Some(rig) = Rig::start("the nodes' operations") else { return };
    let mut stage = Stage::set(&rig);
    stage.under_load(|rehearsal| operations_take_turns_and_wait_for_redundancy(&rig.lab, &rig.site, rehearsal));
    nodes_stop_and_start(&mut stage);
    a_node_waits_for_its_workers_reboot(&mut stage);
    a_node_is_removed(&mut stage);
}

fn a_cluster_stops_and_starts(stage: &mut Stage<'_>) {
    let (lab, site) = (stage.lab, stage.site);
    let spec = |action: &str| json!({"clusterRef": "main", "action": action});
    let script = |steps| Script { kind: CLUSTER, steps };
    let all_restarts = || site.nodes().into_iter().map(|node| restarts(site, node)).collect::<Vec<_>>();
    let before = std::cell::RefCell::new(Vec::new());
    for (action, steps) in [
        ("Restart", "ShuttingDown Starting!"),
        ("RollingRestart", "CheckingPeers ShuttingDownNode! RestartingNode! Rebalancing"),
    ] {
        let count_first = |_| {
            before.replace(all_restarts().iter().map(|count| count + 1).collect());
            spec(action)
        };
        stage.rehearse(&script(steps), count_first, |_, _| assert_eq!(all_restarts(), *before.borrow()));
    }
    stage.rehearse(
        &script("Requesting Awaiting!"),
        |_| spec("Shutdown"),
        |_, _| {
            lab.await_phase("storageclusters/main", "Suspended");
            wait_until("all are stopped", || site.list("node").iter().all(|node| node["state"] == "stopped"));
            lab.apply(&resource(CLUSTER, "start", &spec("Start")).to_string());
            Op::named(CLUSTER, "start").await_end(lab, "Succeeded");
        },
    );
    let stop_one = || {
        wait_until("a node can be spared", || site.succeeds("node stop node-4"));
        wait_until("it has stopped", || shown(site, 4)["state"] == "stopped");
    };
    for (action, steps) in [("Start", "Requesting! Awaiting!"), ("Activate", "Requesting Awaiting!")] {
        let prepare = |ordeal| {
            if ordeal == Ordeal::Walk {
                stop_one();
            }
            spec(action)
        };
        stage.rehearse(&script(steps), prepare, |_, _| assert!(site.is_online(4)));
    }
    // A scrub waits for a device that is away.
    let scrub_first = |_| {
        stop_one();
        json!({"clusterRef": "main", "action": "CancelTask", "cancelTask": {"taskID": site.json("scrub")["id"].to_string()}})
    };
    let start_it = |step: &str| {
        if step == "Requesting" {
            wait_until("the scrub is cancelled", || site.is_quiet());
            site.json("node start node-4");
        }
    };
    stage.rehearse_with(&script("Requesting! Awaiting!"), scrub_first, &start_it, |spec, _| {
        assert_eq!(site.json(&format!("task show {}", text(&spec["cancelTask"]["taskID"])))["state"], "cancelled");
    });
    stage.rehearse(
        &script("Requesting Awaiting"),
        |_| spec("Expand"),
        |_, status| {
            assert!(text(&status["message"]).starts_with("all nodes have joined"));
        },
    );
}

fn devices_are_tested_emptied_and_replaced(stage: &mut Stage<'_>) {
    let (lab, site) = (stage.lab, stage.site);
    let (id, script) = (site.device_id(3), |steps| Script { kind: "StorageDeviceOps", steps });
    let device = format!("node-3-{id:.8}");
    let spec = |action: &str| json!({"deviceRef": device, "action": action});
    stage.rehearse(
        &script("Requesting Awaiting!"),
        |_| spec("Restart"),
        |_, status| {
            assert_eq!(status["deviceStatusBefore"], "online");
        },
    );
    stage.rehearse(
        &script("Requesting Awaiting"),
        |_| spec("SelfTest"),
        |_, status| {
            assert!(text(&status["message"]).ends_with("0 lost") && site.copied_bytes("scrub") > 0);
        },
    );
    for (action, steps, phase) in
        [("Migrate", "Requesting Awaiting", "Migrated"), ("Fail", "Removing Failing! Awaiting!", "Removed")]
    {
        stage.rehearse(
            &script(steps),
            |_| spec(action),
            |_, _| {
                lab.await_phase(&format!("storagedevices/{device}"), phase);
                assert_eq!(site.tolerance(), Some(1));
                site.json(&format!("device resume {id}"));
            },
        );
    }
    let swap_last = |ordeal| {
        if ordeal == Ordeal::Walk {
            site.swap_device(3);
        }
        spec("Replace")
    };
    stage.rehearse(&script("Requesting Adding! Removing! Awaiting!"), swap_last, |_, _| {
        assert_ne!(site.device_id(3), id)
    });
}

fn the_only_copy_of_a_volume_is_not_given_up(Stage { lab, site, rehearsal, .. }: &mut Stage<'_>) {
    let lands_on_it =
        |n: &u8| site.json(&format!("volume create bare-{n} --size 64M --scheme 1+0"))["head"] == "node-1";
    let (last, device) = ((0..16).find(lands_on_it).unwrap(), format!("node-1-{:.8}", site.device_id(1)));
    // It shows that the operator's copy has the volume.
    wait_until("each has a ShardGroup", || lab.list("shardgroups").len() == site.list("volume").len());
    let held = rehearsal.create("StorageDeviceOps", &json!({"deviceRef": device, "action": "Fail"}), "none");
    lab.await_message(&held.to_string(), &format!("volume bare-{last} has no parity"));
}

fn volumes_move(stage: &mut Stage<'_>) {
    let (lab, site) = (stage.lab, stage.site);
    let to_a_standby = |_| {
        let target = json!({"namespace": "varve", "name": format!("node-{}", site.standbys("data")[0])});
        json!({"persistentVolumeName": "data", "action": "Migrate", "migrate": {"targetNodeRef": target}})
    };
    stage.rehearse(
        &Script { kind: "PersistentVolumeOps", steps: "Validating Migrating Verifying!" },
        to_a_standby,
        |spec, status| {
            let volume = site.show("data");
            assert_eq!(
                [&volume["head"], &volume["id"]],
                [&spec["migrate"]["targetNodeRef"]["name"], &status["migration"]["volumeUUID"]]
            );
            assert!(
                lab.get("persistentvolumes/data")["metadata"]["annotations"]["storage.simplyblock.io/active-ops"]
                    .is_null()
            );
        },
    );

    lab.apply(
        &resource("StoragePool", "near", &json!({"clusterRef": "main", "volumeDefaults": {"enableDHCHAP": true}}))
            .to_string(),
    );
    lab.await_phase("storagepools/near", "Ready");
    lab.claim("varve", "main", &site.json("volume create astray --size 64M --pool near"));
    let allowed = std::cell::Cell::new(0);
    let allow_another = |_| {
        allowed.set(site.other_than(&[site.head("astray")]));
        lab.patch("storagepools/near", &json!({"spec": {"allowedNodes": [WORKERS[usize::from(allowed.get()) - 1]]}}));
        lab.await_phase("storagepools/near", "Ready");
        json!({"poolRef": "near", "action": "Rebalance"})
    };
    stage.rehearse(&Script { kind: "StoragePoolOps", steps: "Validating Migrating" }, allow_another, |_, _| {
        assert_eq!(site.head("astray"), allowed.get());
    });
}

/// The snapshots are stand-ins, and the claims are bound by hand: no sidecar runs here.
fn a_group_is_restored(lab: &Lab, rehearsal: &mut Rehearsal<'_>) {
    [define_snapshots, define_contents, define_groups].iter().for_each(|define| define(lab));
    let put = |group: &str, kind: &str, metadata: Value, spec: Value, status: Value| {
        let version = format!("{group}.storage.k8s.io/v1");
        lab.apply(
            &json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec, "status": status})
                .to_string(),
        );
    };
    let named = || json!({"name": "night"});
    put(
        "groupsnapshot",
        "VolumeGroupSnapshotContent",
        named(),
        json!({}),
        json!({"volumeSnapshotInfoList": [{}, {}, {}]}),
    );
    put(
        "groupsnapshot",
        "VolumeGroupSnapshot",
        named(),
        json!({}),
        json!({"readyToUse": true, "boundVolumeGroupSnapshotContentName": "night"}),
    );
    let uid = lab.get("volumegroupsnapshots/night")["metadata"]["uid"].take();
    for claim in ["data", "gone"] {
        let owner = json!({"apiVersion": "groupsnapshot.storage.k8s.io/v1", "kind": "VolumeGroupSnapshot", "name": "night", "uid": uid});
        let (metadata, source) = (
            json!({"name": format!("of-{claim}"), "ownerReferences": [owner]}),
            json!({"persistentVolumeClaimName": claim}),
        );
        put(
            "snapshot",
            "VolumeSnapshot",
            metadata,
            json!({"source": source}),
            json!({"readyToUse": true, "restoreSize": "1Gi"}),
        );
    }
    let (kind, spec) = (
        "VolumeGroupSnapshotOps",
        |restore: Value| json!({"volumeGroupSnapshotRef": "night", "action": "Restore", "restore": restore}),
    );
    for (restore, expected) in
        [(json!({}), "only 2 of its 3 members"), (json!({"enablePartialRestore": true}), "the claim gone is gone")]
    {
        let status = rehearsal.create(kind, &spec(restore), "none").await_end(lab, "Failed");
        assert!(text(&status["message"]).contains(expected), "{status}");
    }
    let spec = spec(
        json!({"enablePartialRestore": true, "namePrefix": "new", "storageClassName": "any", "consistencyGroup": "day"}),
    );
    let bind = |step: &str| {
        for claim in ["new-data", "new-gone"].iter().filter(|_| step == "WaitingForBind") {
            let spec = json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "storageClassName": "any",
                "claimRef": {"namespace": "varve", "name": claim}, "hostPath": {"path": "/none"}});
            lab.apply(
                &json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": claim}, "spec": spec})
                    .to_string(),
            );
        }
    };
    let script = Script { kind, steps: "Validating CreatingClaims! WaitingForBind" };
    let last = script
        .ordeals()
        .into_iter()
        .map(|ordeal| rehearsal.undergo(&script, ordeal, &spec, &bind))
        .collect::<Vec<_>>()
        .pop()
        .unwrap();
    assert_eq!([&last["membersExpected"], &last["membersBound"]], [3, 2]);
    let fields = json!({"manager": "a", "operation": "Update", "apiVersion": "storage.simplyblock.io/v1alpha2", "fieldsType": "FieldsV1",
        "fieldsV1": {"f:spec": {}}, "time": "9999-12-31T23:59:59Z"});
    let name = lab.list("volumegroupsnapshotops")[0]["metadata"]["name"].take();
    let outcome = lab.try_patch(
        &format!("vgsops/{}", text(&name)),
        &json!({"metadata": {"labels": {"a": "b"}, "managedFields": [fields]}}),
    );
    assert!(outcome.as_ref().is_err_and(|it| it.contains("validate.varve.io")), "{outcome:?}");
    let claim = lab.get("persistentvolumeclaims/new-gone");
    assert_eq!(
        [
            &claim["spec"]["dataSource"]["name"],
            &claim["metadata"]["labels"]["storage.simplyblock.io/consistency-group"]
        ],
        ["of-gone", "day"]
    );
    assert_eq!(
        rehearsal.create(kind, &spec, "none").await_end(lab, "Failed")["message"],
        "there is a claim new-data already"
    );
}

#[test]
fn every_action_on_a_cluster_outlasts_kills_aborts_and_deadlines() {
    let Some(rig) = Rig::start("the cluster's operations") else { return };
    a_cluster_stops_and_starts(&mut Stage::set(&rig));
}

#[test]
fn every_action_on_a_device_or_volume_outlasts_kills_aborts_and_deadlines() {
    let Some(rig) = Rig::start("the devices' and volumes' operations") else { return };
    let mut stage = Stage::set(&rig);
    volumes_move(&mut stage);
    a_group_is_restored(&rig.lab, &mut stage.rehearsal);
    devices_are_tested_emptied_and_replaced(&mut stage);
    the_only_copy_of_a_volume_is_not_given_up(&mut stage);
}
