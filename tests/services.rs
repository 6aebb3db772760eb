//! Compression, lists of changes, pools as tenants and TLS between nodes, through the `varve` executable.

use std::process::Command;

use serde_json::json;

use crate::{
    harness::{Cluster, HOST, MIB, number, stdout, wait_until},
    host::{Host, noise},
    ledger::Ledger,
};

fn only_what_shrinks_is_compressed(cluster: &Cluster) {
    let host = Host::connect(&cluster.volume("text", "64M"), HOST).unwrap();
    let text: Vec<_> = (0..2048).flat_map(|block| [noise(block, 500), vec![b' '; 3596]].concat()).collect();
    let mut written = 0;
    for (flag, data, stored) in [
        ("--compress", &text, MIB..MIB * 3 / 2),
        ("--compress", &noise(1, 8 * MIB), 8 * MIB..9 * MIB),
        ("--compress=false", &text, 8 * MIB..9 * MIB),
    ] {
        cluster.json(&format!("volume set text {flag}"));
        host.write(0, data).unwrap();
        written += 8 * MIB;
        cluster.settled("text", written);
        wait_until(&format!("it takes {stored:?}"), || {
            stored.contains(&number(&cluster.json("volume show text")["live_bytes"]))
        });
        assert!(host.read(0..8 * MIB).unwrap() == *data);
    }

    cluster.json("snapshot create text before");
    host.write(32 * MIB, &text[..8192]).unwrap();
    host.deallocate(MIB..2 * MIB);
    cluster.json("snapshot create text after");
    // Its head has to open it again for the answer.
    cluster.json("volume delete text --force");
    let extent = |offset, length| json!({"offset": offset, "length": length});
    let written = extent(32 * MIB, 8192);
    assert_eq!(cluster.json("snapshot changes after"), json!([extent(0, MIB), extent(2 * MIB, 6 * MIB), written]));
    assert_eq!(cluster.json("snapshot changes after --since before"), json!([extent(MIB, MIB), written]));
}

fn a_pool_gives_its_volumes_its_terms(cluster: &Cluster) {
    let terms =
        format!("--encrypt --dhchap --max-iops 5000 --total-throughput 1G --max-namespaces 4 --allow-host {HOST}");
    cluster.json(&format!("pool create tenant {terms}"));
    let first = cluster.json("volume create first --size 8M --pool tenant --encrypt=false --priority high");
    let second = cluster.json("volume create second --size 8M --pool tenant --max-iops 0 --sector-size 512");
    assert_eq!(
        json!([first["encrypted"], first["max_iops"], first["priority"], second["max_iops"]]),
        json!([true, 5000, "high", null])
    );
    assert!(first["nqn"] == second["nqn"] && first["namespace"] != second["namespace"]);
    for (line, complaint) in [
        ("volume publish first --host-nqn nqn.other", "pool tenant allows 1 host(s)"),
        ("volume create first --size 8M --pool tenant --sector-size 512", "with sectors of 4096 bytes"),
        ("volume create odd --size 8M --sector-size 1k", "4096 or 512"),
        ("volume create odd --from-snapshot after --pool tenant", "has no encryption"),
        ("key set --schedule daily", "not a cron expression"),
    ] {
        assert!(cluster.refusal(line).contains(complaint), "{line}: {}", cluster.refusal(line));
    }
    for name in ["first", "second"] {
        cluster.json(&format!("volume publish {name} --host-nqn {HOST}"));
        assert_eq!(cluster.bench(name, "--pattern write --bytes 1M --verify")["verified_blocks"], 256);
    }
}

/// The local ends of the connections between nodes.
fn links(cluster: &Cluster) -> Vec<String> {
    let nodes = cluster.json("node list");
    let to_peer = |node: &serde_json::Value| {
        stdout(Command::new("ss").args(["-Htn", "state", "established", "dst", node["peer_address"].as_str().unwrap()]))
    };
    let table: String = nodes.as_array().unwrap().iter().map(to_peer).collect();
    table.lines().map(|line| line.split_whitespace().nth(2).unwrap().into()).collect()
}

fn nodes_switch_to_tls_under_load(cluster: &Cluster) {
    Ledger::fill(cluster.volume("busy", "64M"), 4 * MIB).under_load(|load| {
        let plain = links(cluster);
        assert!(!plain.is_empty() && cluster.json("cluster set --peer-tls")["peer_tls"] == true);
        wait_until("every plain link has ended", || links(cluster).iter().all(|link| !plain.contains(link)));
        load.advances();
    });
}

#[test]
fn volumes_get_the_services_that_they_and_their_pools_ask_for() {
    let cluster = Cluster::start(&std::env::temp_dir(), None, "--device-size 256Mi");
    only_what_shrinks_is_compressed(&cluster);
    nodes_switch_to_tls_under_load(&cluster);
    a_pool_gives_its_volumes_its_terms(&cluster);
}
