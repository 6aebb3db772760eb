//! Node affinity, with real nodes and devices.

use crate::harness::{Cluster, MIB, number, wait_until};

#[test]
fn a_head_copies_what_is_read_often_and_takes_no_room_for_it() {
    let cluster = Cluster::start(&std::env::temp_dir(), None, "--device-size 256Mi");
    cluster.json("cluster set --node-affinity");
    cluster.volume("main", "16M");
    let write = "--pattern write --block-size 128k --bytes 16M --verify";
    cluster.bench("main", write);
    cluster.settled("main", 16 * MIB);
    let used = || number(&cluster.json("status")["used_bytes"]);
    let before = used();
    wait_until("most of what other nodes have is copied", || {
        cluster.bench("main", "--pattern randread --bytes 32M --verify");
        number(&cluster.json("volume show main")["local_copy_bytes"]) >= 6 * MIB
    });
    wait_until("the copies count as free", || used() <= before);
    cluster.bench("main", write);
}
