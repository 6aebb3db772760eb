//! Volumes that move by themselves, on what each of the three sources says. One is a real Prometheus.

use std::{
    fs,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::{
    lab::{Lab, text},
    operator::Operator,
    rig::Rig,
};
use crate::{
    can_run,
    harness::{MIB, free_ports, wait_until},
    ledger::Ledger,
    site::{Daemon, Site, monitor_address},
};

const CLUSTER: &str = "storageclusters/main";

fn prometheus(site: &Site) -> (Daemon, String) {
    let (address, targets) = (format!("127.0.0.1:{}", free_ports()), site.nodes().into_iter().map(monitor_address));
    let job = json!({
        "job_name": "varve",
        "scrape_interval": "500ms",
        "authorization": {"credentials_file": "token"},
        "static_configs": [{"targets": targets.collect::<Vec<_>>()}],
    });
    fs::write(site.file("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=samples", "--web.listen-address", &address]);
    (Daemon(command.current_dir(site.file("")).stderr(Stdio::null()).spawn().unwrap()), format!("http://{address}"))
}

fn place(lab: &Lab, mut settings: Value) {
    settings["evaluationInterval"] = "2s".into();
    lab.patch(CLUSTER, &json!({"spec": {"enableVolumeAutoPlacement": true, "volumeAutoPlacement": settings}}));
}

fn await_cycles(lab: &Lab, count: usize) {
    let last = |cluster: &Value| cluster["status"]["rebalancingMetrics"]["lastEvaluatedAt"].clone();
    for _ in 0..count {
        let before = last(&lab.get(CLUSTER));
        lab.await_object(CLUSTER, "is evaluated", |it| last(it) != before);
    }
}

fn await_moves(lab: &Lab, count: usize) {
    let has_succeeded = |op: &Value| op["status"]["phase"] == "Succeeded" && op["spec"]["creatorRef"]["name"] == "main";
    wait_until("the moves have succeeded", || {
        lab.list("persistentvolumeops").iter().filter(|op| has_succeeded(op)).count() >= count
    });
}

/// Four volumes on one of four nodes.
fn counts_are_evened_out(lab: &Lab, site: &Site) {
    let names = ["a", "b", "c", "pinned"];
    for name in names {
        lab.claim("varve", "main", &site.json(&format!("volume create {name} --size 16M")));
        site.json(&format!("volume migrate {name} --to node-1"));
    }
    lab.kubectl("annotate pvc pinned storage.simplyblock.io/selected-storage-node=node-1");
    place(lab, json!({"metricsBackend": "Uniform", "disableMigration": true}));
    assert!(lab.await_event("main", "MoveWithheld").contains("from node-1"));
    await_cycles(lab, 1);
    let metrics = lab.get(CLUSTER)["status"]["rebalancingMetrics"].take();
    assert_eq!(metrics["maxDeviationPct"].as_f64(), Some(300.0));
    assert_eq!(metrics["hottestNodeUUID"], site.json("node show node-1")["id"]);
    assert!(lab.list("persistentvolumeops").is_empty());

    place(lab, json!({"disableMigration": false}));
    await_moves(lab, 3);
    await_cycles(lab, 2);
    assert!(site.list("node").iter().all(|node| node["volumes"] == 1) && site.head("pinned") == 1);
    let status =
        lab.await_object(CLUSTER, "is realigned", |it| it["status"]["realignedGeneration"].is_number())["status"]
            .take();
    assert!(
        status["volumeMoveGeneration"].as_u64() >= Some(3)
            && status["realignedGeneration"] != status["volumeMoveGeneration"]
    );
    lab.kubectl("annotate stc main varve.io/realign=now");
    lab.await_object(CLUSTER, "is realigned at once", |it| {
        it["status"]["realignedGeneration"] == status["volumeMoveGeneration"]
    });
}

/// The node's baseline is made to say that it once was far quicker.
fn a_slow_node_is_relieved_once(lab: &Lab, site: &Site, settings: Value) {
    let (head, earlier) = (site.head("data"), lab.list("persistentvolumeops").len());
    let node = format!("storagenodes/node-{head}");
    place(lab, settings);
    let measured = lab.await_object(&node, "has a baseline", |it| it["status"]["latencyMetrics"].is_object());
    let baseline = &measured["status"]["latencyMetrics"];
    assert!(
        baseline["baselineP50NS"].as_u64() <= baseline["baselineP99NS"].as_u64()
            && baseline["baselineP50NS"].as_u64() > Some(16_000)
    );
    let quick = json!({"status": {"latencyMetrics": {"baselineP50NS": 1}}});
    lab.merge(&format!("{node}/status"), &quick);
    await_moves(lab, earlier + 1);
    assert_ne!(site.head("data"), head);

    // The cool-down keeps it there.
    let node = format!("storagenodes/node-{}", site.head("data"));
    lab.await_object(&node, "has a baseline", |it| it["status"]["latencyMetrics"].is_object());
    lab.merge(&format!("{node}/status"), &quick);
    await_cycles(lab, 2);
    assert_eq!(lab.list("persistentvolumeops").len(), earlier + 1);

    lab.patch(CLUSTER, &json!({"spec": {"enableVolumeAutoPlacement": false}}));
    lab.await_object(CLUSTER, "has been seen", |it| it["status"]["observedGeneration"] == it["metadata"]["generation"]);
    lab.kubectl("delete pvops --all");
    for node in lab.list("storagenodes") {
        lab.merge(
            &format!("storagenodes/{}/status", text(&node["metadata"]["name"])),
            &json!({"status": {"latencyMetrics": null}}),
        );
    }
}

#[test]
fn volumes_leave_a_node_that_is_crowded_or_slow() {
    const LAB: &str = "the placement lab";
    let Some(rig) = can_run(LAB, &["prometheus"], "/proc/self").then(|| Rig::start(LAB)).flatten() else { return };
    let (Rig { lab, site }, _operator) = (&rig, Operator::start(&rig.lab, "only"));
    rig.declare_the_nodes();
    counts_are_evened_out(lab, site);

    // No load on this machine makes a node a thousand times slower.
    place(
        lab,
        json!({"metricsBackend": "ControlPlane", "baselineStrategy": "Benchmark", "imbalanceThreshold": 100_000}),
    );
    let mut ledger = Ledger::fill(site.volume("data", "64M"), 4 * MIB);
    lab.claim("varve", "main", &site.show("data"));
    let (_prometheus, url) = prometheus(site);
    ledger.under_load(|_| {
        a_slow_node_is_relieved_once(lab, site, json!({}));
        a_slow_node_is_relieved_once(lab, site, json!({"metricsBackend": "Prometheus", "prometheusURL": url}));
    });
}
