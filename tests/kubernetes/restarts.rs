//! The operator is killed after each of its writes, while it installs, updates and shrinks a cluster.

use std::{
    collections::HashSet,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    lab::{Lab, example, text},
    operator::Operator,
    workers::{CLUSTER, Workers},
};
use crate::harness::{number, wait_until};

/// Returns how often it was killed. A write that leaves an object as it was is no step.
fn killing_at_each_step(lab: &Lab, operator: &mut Operator, events: impl FnOnce()) -> usize {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let killer = scope.spawn(|| {
            let (mut audit, mut seen, mut kills) = (lab.audit(), HashSet::new(), 0);
            while !is_over.load(Relaxed) {
                let (writes, known) = (audit.new_writes(), seen.len());
                seen.extend(writes.iter().filter(|write| number(&write["responseStatus"]["code"]) < 300).map(
                    |write| {
                        let metadata = &write["responseObject"]["metadata"];
                        let is_status = write["objectRef"]["subresource"] == "status";
                        // A workload's version also moves with its status, which is not the operator's doing.
                        let version =
                            metadata.get("generation").filter(|_| !is_status).unwrap_or(&metadata["resourceVersion"]);
                        json!([write["requestURI"], version, metadata["finalizers"], metadata["ownerReferences"]])
                            .to_string()
                    },
                ));
                if seen.len() > known {
                    operator.kill_and_restart();
                    kills += 1;
                }
                thread::sleep(Duration::from_millis(2));
            }
            kills
        });
        let outcome = catch_unwind(AssertUnwindSafe(events));
        is_over.store(true, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        killer.join().unwrap()
    })
}

/// Has the leader look at a new resource, which goes with a look at every other.
fn make_a_pool(lab: &Lab, name: &str) {
    lab.apply(&example("pool.yaml").split("---").next().unwrap().replace("databases", name));
    lab.await_phase(&format!("storagepools/{name}"), "Ready");
}

#[test]
fn an_operator_that_is_killed_at_every_step_loses_nothing() {
    let Some(workers) = Workers::start("the operator's lab") else { return };
    let lab = &workers.lab;
    let nowhere = json!({"nodeSelector": {"kubernetes.io/hostname": "none"}});
    lab.install_chart(&json!({"operator": nowhere, "controlPlane": {"spec": {"replicas": 3}}}));
    let mut first = Operator::start(lab, "first");

    let kills = killing_at_each_step(lab, &mut first, || {
        lab.apply(&workers.cluster_manifest());
        lab.await_object(CLUSTER, "is activated", |cluster| {
            let joining = cluster["status"]["provisioningSlots"].as_array().map_or(0, Vec::len);
            assert!(joining <= 2, "{joining} workers join at once, with a budget of two");
            cluster["status"]["configured"] == true
        });
        assert_eq!(workers.varve("status")["devices_online"], 4, "it was activated with too few nodes");
        workers.await_online();
        let mut ledger = workers.fill_a_volume();
        ledger.under_load(|_| workers.update_the_pods());
        workers.remove_the_head(&mut ledger);
    });
    assert!(kills >= 20, "it was killed only {kills} times");
    let plane = lab.await_phase("controlplanes/simplyblock", "Available");
    let ready = |it: &Value| format!("{} {}", text(&it["name"]), it["ready"]);
    let components: Vec<_> = plane["status"]["components"].as_array().unwrap().iter().map(ready).collect();
    assert_eq!(components, ["varve-control-plane 3", "varve-etcd 3"]);
    let count = |things: &str| workers.varve(&format!("{things} list")).as_array().unwrap().len();
    assert_eq!(["cluster", "node", "device", "pool"].map(count), [1, 4, 4, 2]);

    lab.await_phase("simplyblockdrivers/varve", "Ready");
    // A node's object goes before its removal has recorded its last steps.
    let has_succeeded = |op: &Value| op["status"]["phase"] == "Succeeded";
    wait_until("the removal has ended", || {
        lab.get("storagenodeops")["items"].as_array().unwrap().iter().all(has_succeeded)
    });
    wait_until("the volume settles", || workers.varve("volume show data")["settled"] == true);
    let (_second, mut audit) = (Operator::start(lab, "second"), lab.audit());
    make_a_pool(lab, "one");
    audit.news();
    make_a_pool(lab, "two");
    let others = audit.new_writes().into_iter().filter(|write| write["objectRef"]["name"] != "two");
    assert_eq!(
        others.map(|write| write["requestURI"].clone()).collect::<Vec<_>>(),
        [""; 0],
        "nothing else had changed"
    );

    let leader = || lab.get("leases/varve-operator")["spec"]["holderIdentity"].clone();
    assert_eq!(leader(), "first");
    first.daemon.signal(Signal::SIGTERM);
    make_a_pool(lab, "three");
    assert_eq!(leader(), "second");
}
