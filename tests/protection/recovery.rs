//! A control plane whose records are old or gone.

use std::fs;

use serde_json::Value;

use super::runbook;
use crate::{
    harness::{HOST, MIB, number, wait_until},
    ledger::Ledger,
    site::{Plan, Site},
};

const LAB: &str = "the recovery lab";

fn filled(site: &Site, name: &str, flags: &str) -> Ledger {
    site.json(&format!("volume create {name} --size 64M {flags}"));
    Ledger::fill(publish(site, name), 4 * MIB)
}

fn publish(site: &Site, name: &str) -> Value {
    site.json(&format!("volume publish {name} --host-nqn {HOST} --timeout 600"))
}

fn check(site: &Site, name: &str, ledger: &Ledger) -> Ledger {
    let mut found = ledger.clone();
    found.follow(publish(site, name));
    found.check_every_block();
    found
}

fn close(site: &Site, name: &str) {
    site.json(&format!("volume unpublish {name} --host-nqn {HOST}"));
    wait_until("it is closed", || site.json(&format!("volume show {name}"))["state"] == "closed");
}

fn lose_the_store(site: &mut Site) {
    site.kill_control_plane();
    fs::remove_dir_all(site.file("store")).unwrap();
    site.revive_control_plane();
}

/// What has to come back of each.
fn catalogue(site: &Site) -> Vec<Vec<Value>> {
    let keys = ["id", "name", "pool", "size_bytes", "scheme", "nqn", "encrypted", "volume", "clones"];
    let listed = ["volume list", "snapshot list"].map(|line| site.json(line).as_array().unwrap().clone()).concat();
    listed.iter().map(|it| keys.map(|key| it[key].clone()).into()).collect()
}

/// F8, without Kubernetes.
#[test]
fn the_devices_alone_give_back_every_volume_snapshot_and_key() {
    let Some(mut site) = Site::start(LAB, Plan { repair_grace: "2s", ..Plan::default() }) else { return };
    site.await_health("ok");
    site.json("pool create mirrored --stripe 1+1");
    let (mut busy, detached) = (filled(&site, "busy", "--encrypt"), filled(&site, "detached", "--pool mirrored"));
    let (parent, then) = (filled(&site, "parent", "--encrypt --compress"), busy.clone());
    site.json("snapshot create busy then");
    site.json("snapshot create parent kept");
    site.json("volume create clone --from-snapshot kept --size 128M");
    let mut clone = check(&site, "clone", &parent);
    clone.rewrite(0..10);
    site.json("volume delete parent --force");
    close(&site, "detached");
    close(&site, "clone");
    site.json("key rotate");
    site.json("volume resize detached --size 96M");
    site.json("snapshot create detached asleep");

    // Shards move, so that a node which comes back has old ones.
    site.kill(2);
    wait_until("it is degraded", || site.json("status")["health"] != "ok");
    busy.rewrite(0..512);
    wait_until("it is repaired", || site.json("volume show busy")["health"] == "ok");
    site.revive(2);
    site.await_health("ok");
    busy.rewrite([3]);
    let before = catalogue(&site);

    site.nodes().into_iter().for_each(|node| site.kill(node));
    lose_the_store(&mut site);
    site.nodes().into_iter().for_each(|node| site.power_on(node));
    let device = site.device_file(1).display().to_string();
    let given = [("CLUSTER", "main"), ("NODES", "4"), ("DEVICE", &device)];
    runbook::follow("From the devices alone", &site.command(""), &given);
    assert_eq!(catalogue(&site), before);
    let mut busy = check(&site, "busy", &busy);
    check(&site, "detached", &detached);
    check(&site, "clone", &clone);
    for (snapshot, ledger) in [("then", &then), ("kept", &parent), ("asleep", &detached)] {
        site.json(&format!("volume create from-{snapshot} --from-snapshot {snapshot}"));
        check(&site, &format!("from-{snapshot}"), ledger);
    }

    // It is a whole cluster again.
    site.await_health("ok");
    assert_eq!(number(&site.json("scrub --wait")["lost"]), 0);
    let head = site.head("busy");
    busy.under_load(|_| site.kill(head));
}

#[test]
fn old_records_neither_delete_nor_roll_back_a_volume() {
    let Some(mut site) = Site::start(LAB, Plan::default()) else { return };
    site.await_health("ok");
    let folder = site.file("backups").display().to_string();
    fs::create_dir(&folder).unwrap();
    site.json(&format!("backup store set --folder {folder}"));
    let [mut open, mut closed, _] = ["open", "closed", "replaced"].map(|name| filled(&site, name, "--encrypt"));
    close(&site, "closed");
    site.json("snapshot create open dropped");
    runbook::follow("Before anything is lost", &site.command(""), &[("VOLUME", "open")]);
    assert!(
        !fs::read_dir(format!("{folder}/catalogues/main"))
            .unwrap()
            .any(|file| { String::from_utf8_lossy(&fs::read(file.unwrap().path()).unwrap()).contains("replaced") })
    );

    let head = site.head("open");
    open.under_load(|_| site.kill(head));
    site.revive(head);
    site.await_health("ok");
    closed.follow(publish(&site, "closed"));
    closed.rewrite(0..100);
    close(&site, "closed");
    site.json("snapshot delete dropped");
    site.json("snapshot create open new");
    site.json("volume resize open --size 128M");
    site.json("volume delete replaced --force");
    let (then, mut unknown, namesake) =
        (open.clone(), filled(&site, "unknown", "--encrypt"), filled(&site, "replaced", ""));
    let fifth = site.add_node(None);
    site.json("rebalance --wait");

    // The nodes run on, and their hosts only wait.
    unknown.under_load(|load| {
        lose_the_store(&mut site);
        load.advances();
        let given = [("CLUSTER", "main"), ("NODES", &fifth.to_string()), ("STORE", &format!("--folder {folder}"))];
        runbook::follow("From a backup of its records", &site.command(""), &given);
    });
    for (name, ledger) in [("open", &open), ("closed", &closed), ("unknown", &unknown), ("replaced", &namesake)] {
        check(&site, name, ledger);
    }
    assert_eq!(number(&site.json("volume show open")["size_bytes"]), 128 * MIB);
    assert_eq!(site.json("volume show open")["backup_policies"][0], "tiered");
    assert!(!site.succeeds("volume create gone --from-snapshot dropped"));
    site.json("volume create new --from-snapshot new");
    check(&site, "new", &then);
    site.await_health("ok");
    assert_eq!(number(&site.json("scrub --wait")["lost"]), 0);
}
