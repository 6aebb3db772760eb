//! A store or a head that fails. The outcome is a retry or a clear failure.

use std::{
    env::temp_dir,
    net::TcpStream,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::{
    back_up,
    backups::lab,
    check_restore, found_in,
    minio::{BUCKET, KEYS, use_bucket},
    proxy::{Fault, Proxy},
    text,
};
use crate::{
    can_run,
    harness::{Cluster, HOST, MIB, free_ports, stdout, wait_until},
    ledger::Ledger,
    site::Daemon,
};

fn is_pack(line: &str, method: &str) -> bool {
    line.starts_with(method) && line.contains("/layers/") && !line.contains("/index ")
}

fn show(cluster: &Cluster, task: &Value, flags: &str) -> Value {
    cluster.json(&format!("task show {} {flags}", task["id"]))
}

#[test]
fn a_store_that_throttles_times_out_or_pages_is_waited_for_and_one_that_is_wrong_restores_nothing() {
    let Some((minio, _network)) = lab() else { return };
    let (proxy, cluster) = (Proxy::start(minio.port), Cluster::start(&temp_dir(), None, "--device-size 256Mi"));
    use_bucket(&cluster, proxy.port, "--request-timeout 3s");
    let mut data = Ledger::fill(cluster.volume("data", "64M"), 16 * MIB);

    proxy.follow(|_| Some(Fault::Throttle));
    let task = cluster.json("backup create data");
    wait_until("the task says why it waits", || {
        show(&cluster, &task, "")["reason"].to_string().contains("Reduce your rate")
    });
    // Each of them strikes a write of a pack, a read of one, and some other request.
    let faults = [Fault::Throttle, Fault::Silence, Fault::Cut];
    let mut due = [faults; 3].map(|faults| faults.into_iter());
    proxy.follow(move |line| due[usize::from(is_pack(line, "PUT")) + 2 * usize::from(is_pack(line, "GET"))].next());
    show(&cluster, &task, "--wait");
    check_restore(&cluster, &text(&task["backup"]), &data);
    assert_eq!(proxy.count(|_, fault| fault.is_some()), 9);

    let anyone = json!({"Effect": "Allow", "Principal": "*", "Action": "s3:ListBucket", "Resource": format!("arn:aws:s3:::{BUCKET}")});
    let policy = json!({"Version": "2012-10-17", "Statement": [anyone]}).to_string();
    stdout(minio.curl("?policy=").args(["-X", "PUT", "--data-binary", &policy]));
    proxy.follow(|line| line.contains("list-type=2").then_some(Fault::ShortPages));
    data.rewrite(0..2048);
    let backup = back_up(&cluster, "data");
    assert_eq!(cluster.json("backup list").as_array().unwrap().len(), 2);
    check_restore(&cluster, &backup, &data);
    assert!(proxy.count(|line, _| line.contains("continuation-token")) >= 3);

    let refused = |complaint: &str| {
        for line in [format!("backup restore {backup} bad --wait"), format!("backup verify {backup}")] {
            let said = cluster.refusal(&line);
            assert!(said.contains(complaint), "{line}: {said}");
        }
        assert_eq!(cluster.json("status")["volumes"], 1);
    };
    proxy.follow(|line| (is_pack(line, "PUT") || is_pack(line, "GET")).then_some(Fault::Deny));
    assert!(cluster.refusal("backup create data --wait").contains("denies access"));
    refused("denies access");
    proxy.follow(|line| is_pack(line, "GET").then_some(Fault::FlipBit));
    refused("is damaged");
    proxy.follow(|_| None);
    wait_until("the failed one is gone", || cluster.json("backup list").as_array().unwrap().len() == 2);
    cluster.json(&format!("backup verify {backup}"));

    let listing = stdout(&mut minio.curl("?list-type=2"));
    let keys: Vec<_> = listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0).collect();
    let key_with = |part: String| format!("/{}", keys.iter().find(|key| key.contains(&part)).unwrap());
    stdout(minio.curl(&key_with(format!("{backup}/0"))).args(["-X", "DELETE"]));
    refused("lacks layers/");
    check_restore(&cluster, &back_up(&cluster, "data"), &data);
    stdout(minio.curl(&key_with(format!("{backup}/index"))).args(["-X", "PUT", "--data-binary", "rubbish"]));
    refused("index in the backup store is damaged");
    stdout(minio.curl(&key_with(format!("{backup}.json"))).args(["-X", "PUT", "--data-binary", "{}"]));
    refused("is damaged");
    assert_eq!(cluster.json(&format!("backup show {backup}"))["state"], "damaged");
    check_restore(&cluster, &back_up(&cluster, "data"), &data);
}

#[test]
fn a_backup_and_a_restore_go_on_where_they_were_when_their_head_and_the_control_plane_die() {
    const PACKS: usize = 12;
    let Some((minio, _network)) = lab() else { return };
    let (proxy, cluster) = (Proxy::start(minio.port), Cluster::start(&temp_dir(), None, "--device-size 256Mi"));
    use_bucket(&cluster, proxy.port, "");
    let mut data = Ledger::fill(cluster.volume("data", "64M"), PACKS as u64 * 4 * MIB);
    let hold_up = |method: &'static str| {
        let mut allowed = 0..PACKS * 2 / 3;
        proxy.follow(move |line| (is_pack(line, method) && allowed.next().is_none()).then_some(Fault::Silence));
    };
    let kill_head_of = |volume: &str| {
        let head = text(&cluster.json(&format!("volume show {volume}"))["head"]);
        cluster.kill(&head);
        proxy.follow(|_| None);
        wait_until("another node takes over", || cluster.json(&format!("volume show {volume}"))["head"] != head);
        cluster.kill("control-plane");
        cluster.restart();
    };

    hold_up("PUT");
    let task = cluster.json("backup create data");
    let backup = text(&task["backup"]);
    wait_until("it is stuck", || proxy.count(|_, fault| fault.is_some()) > 0);
    assert_eq!(cluster.json(&format!("backup show {backup}"))["state"], "creating");
    cluster.refusal(&format!("backup restore {backup} early"));
    kill_head_of("data");
    show(&cluster, &task, "--wait");
    let sent_again = proxy.count(|line, _| is_pack(line, "PUT"));
    assert!((1..PACKS).contains(&sent_again), "{sent_again}");

    hold_up("GET");
    let task = cluster.json(&format!("backup restore {backup} restored"));
    wait_until("it is stuck", || proxy.count(|_, fault| fault.is_some()) > 0);
    assert!(cluster.refusal(&format!("volume publish restored --host-nqn {HOST}")).contains("still being restored"));
    kill_head_of("restored");
    show(&cluster, &task, "--wait");
    found_in(&cluster, "restored", &data);

    // A difference must not be taken for a whole backup in a store that lacks its base.
    proxy.follow(|line| is_pack(line, "PUT").then_some(Fault::Silence));
    data.follow(cluster.json(&format!("volume publish data --host-nqn {HOST} --timeout 600")));
    data.rewrite([5]);
    let task = cluster.json("backup create data");
    wait_until("it is stuck", || proxy.count(|_, fault| fault.is_some()) > 0);
    cluster.nodes().iter().for_each(|node| cluster.kill(node));
    cluster.json(&format!("backup store set --folder {}", cluster.dir().display()));
    cluster.kill("control-plane");
    cluster.restart();
    assert!(cluster.refusal(&format!("task show {} --wait", task["id"])).contains("the backup store"));
    assert!(cluster.json("backup list").as_array().unwrap().iter().all(|backup| backup["state"] != "available"));
    cluster.json("volume delete restored --force");
    check_restore(&cluster, &back_up(&cluster, "data"), &data);
}

#[test]
fn a_store_behind_tls_is_used_only_with_its_authority() {
    let Some((minio, _network)) = lab().filter(|_| can_run("the lab with TLS", &["openssl", "socat"], "/proc/self"))
    else {
        return;
    };
    let (cluster, port) = (Cluster::start(&temp_dir(), None, "--device-size 256Mi"), free_ports());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=s3 -keyout s3.key -out s3.crt \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    stdout(Command::new("openssl").args(request.split_whitespace()).current_dir(cluster.dir()));
    let ends = [
        format!("OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,cert=s3.crt,key=s3.key,verify=0"),
        format!("TCP:127.0.0.1:{}", minio.port),
    ];
    let _front =
        Daemon(Command::new("socat").args(ends).current_dir(cluster.dir()).stderr(Stdio::null()).spawn().unwrap());
    wait_until("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let set = |flags: &str| {
        let line = format!("backup store set --endpoint https://127.0.0.1:{port} --bucket {BUCKET} {flags}");
        String::from_utf8(cluster.command(&line).envs(KEYS).current_dir(cluster.dir()).output().unwrap().stderr)
            .unwrap()
    };
    assert!(set("").contains("certificate"), "{}", set(""));
    assert_eq!(set("--ca-file s3.crt"), "");
    let data = Ledger::fill(cluster.volume("data", "64M"), 4 * MIB);
    check_restore(&cluster, &back_up(&cluster, "data"), &data);
}
