//! Snapshots, clones and changes of scheme, through the `varve` executable.

use crate::{
    harness::{Cluster, HOST, MIB, number, wait_until},
    ledger::Ledger,
};

/// What `ledger` says, in a new volume.
fn cloned(cluster: &Cluster, ledger: &Ledger, name: &str, source: &str) -> Ledger {
    cluster.json(&format!("volume create {name} {source}"));
    let mut clone = ledger.clone();
    clone.follow(cluster.json(&format!("volume publish {name} --host-nqn {HOST}")));
    clone.check_every_block();
    clone
}

#[test]
fn snapshots_and_clones_keep_their_data_through_kill_9_and_give_their_space_back() {
    let cluster = Cluster::start(&std::env::temp_dir(), None, "--device-size 256Mi");
    let used_bytes = || number(&cluster.json("status")["used_bytes"]);
    let (empty, mut data) = (used_bytes(), Ledger::fill(cluster.volume("data", "64M"), 8 * MIB));
    let (then, taken) = (data.clone(), cluster.json("snapshot create data first"));
    assert_eq!((&taken["state"], &taken["created"]), (&"ready".into(), &true.into()));
    assert_eq!(cluster.json("snapshot create data first")["id"], taken["id"]);
    data.under_load(|_| _ = cluster.json("snapshot create data busy"));

    let mut old = cloned(&cluster, &then, "old", "--from-snapshot first --size 128M");
    let copy = cloned(&cluster, &data, "copy", "--from-volume data");
    assert_eq!(number(&cluster.json("volume show copy")["size_bytes"]), 64 * MIB);
    for (line, complaint) in [
        ("volume create small --from-snapshot first --size 1M", "at least the 67108864 bytes"),
        ("volume create old --from-snapshot busy --size 128M", "another source"),
        ("snapshot create copy first", "already exists, with volume data"),
        ("snapshot create-group g data data", "each named once"),
        ("volume revert data --to first", "unpublish it first"),
        ("volume revert copy --to first", "is not of volume copy"),
        ("volume recode data --stripe 2+2", "has clones"),
        ("volume recode copy --stripe 4+2", "needs 6 failure domain(s)"),
    ] {
        assert!(cluster.refusal(line).contains(complaint), "{line}: {}", cluster.refusal(line));
    }

    cluster.json(&format!("volume unpublish data --host-nqn {HOST}"));
    cluster.json("volume revert data --to first");
    cluster.kill_all();
    cluster.restart();
    cluster.json(&format!("volume publish data --host-nqn {HOST}"));
    [&then, &old, &copy].into_iter().for_each(Ledger::check_every_block);

    cluster.json("volume delete data --force");
    assert_eq!(cluster.json("snapshot list --volume data")[1]["clones"], 1);
    cluster.json("snapshot delete first");
    old.under_load(|_| {
        cluster.json("volume flatten old --wait");
        cluster.json("volume recode old --stripe 2+2 --wait");
    });
    let shown = cluster.json("volume show old");
    assert_eq!((&shown["borrows"], &shown["scheme"]), (&false.into(), &"2+2".into()));
    wait_until("it can take two failures", || cluster.json("volume show old")["tolerance"] == 2);
    copy.check_every_block();

    for line in ["volume delete old --force", "snapshot delete busy", "volume delete copy --force"] {
        cluster.json(line);
    }
    wait_until("the space is back", || used_bytes() == empty);
    assert_eq!(cluster.json("status")["volumes"], 0);
}
