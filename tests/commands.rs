//! A dev cluster as its user sees it.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use crate::{
    harness::{Cluster, HOST, MIB, number, stdout, wait_until},
    host::{Host, addresses, is_refused, noise},
    skip,
};

fn cluster(flags: &str) -> Cluster {
    Cluster::start(&std::env::temp_dir(), None, &format!("--device-size 256Mi {flags}"))
}

fn used_bytes(cluster: &Cluster) -> u64 {
    number(&cluster.json("status")["used_bytes"])
}

#[test]
fn a_volume_lives_from_create_to_delete() {
    let cluster = cluster("");
    let (status, empty) = (cluster.json("status"), used_bytes(&cluster));
    assert_eq!((&status["health"], number(&status["raw_bytes"])), (&"ok".into(), 1024 * MIB));
    for file in ["client.toml", "control-plane/pid", "control-plane/log", "node-4/log", "node-4/device-0.img"] {
        assert!(cluster.dir().join(file).exists(), "{file}");
    }

    let publication = cluster.volume("data", "1.5T");
    let shown = cluster.json("volume show data");
    assert_eq!((&shown["name"], number(&shown["size_bytes"])), (&"data".into(), 3 << 39));
    let paths = publication["paths"].as_array().unwrap();
    assert!(paths.len() == 3 && paths.iter().any(|path| path["node"] == shown["head"]), "{publication}");
    assert_eq!(cluster.json("volume list")[0]["name"], "data");
    let table = stdout(&mut cluster.command(&format!("volume publish data --host-nqn {HOST}")));
    assert!(table.contains("nvme connect") && table.contains(publication["nqn"].as_str().unwrap()), "{table}");

    let (host, data, end) = (Host::connect(&publication, HOST).unwrap(), noise(1, 32 * MIB), 256 << 40);
    host.write(0, &data).unwrap();
    assert!(host.write(end - MIB, &data[..4096]).is_err());
    cluster.json("volume resize data --size 256T");
    assert_eq!(host.size_bytes(), end);
    host.write(end - MIB, &data[..1 << 20]).unwrap();
    wait_until("the data shows in the status", || used_bytes(&cluster) >= empty + 48 * MIB);

    host.deallocate(8 * MIB..32 * MIB);
    wait_until("the discard gives space back", || used_bytes(&cluster) < empty + 24 * MIB);

    // Without hosts the volume is closed, and opened again on demand, here after a restart.
    cluster.json(&format!("volume unpublish data --host-nqn {HOST}"));
    assert_eq!(host.run(async |host, runtime| runtime.timeout(Duration::from_secs(1), host.read(0, 4096)).await), None);
    wait_until("every path refuses the host", || is_refused(&publication, HOST));
    wait_until("the volume is closed", || cluster.json("volume show data")["state"] == "closed");
    stdout(cluster.command("dev down").arg(cluster.dir()));
    cluster.restart();
    let host = Host::connect(&cluster.json(&format!("volume publish data --host-nqn {HOST}")), HOST).unwrap();
    assert!(host.read(0..32 * MIB).unwrap() == [&data[..8 << 20], &vec![0; 24 << 20]].concat());
    assert!(host.read(end - MIB..end).unwrap() == data[..1 << 20]);

    cluster.json("volume delete data --force");
    wait_until("the deletion gives all space back", || used_bytes(&cluster) == empty);
}

#[test]
fn io_goes_on_without_the_control_plane_and_one_node() {
    let cluster = cluster("");
    let publication = cluster.volume("data", "1G");
    let (host, data) = (Host::connect(&publication, HOST).unwrap(), noise(1, 64 * MIB));
    host.write(0, &data[..32 << 20]).unwrap();
    let head = cluster.json("volume show data")["head"].clone();
    let other = cluster.nodes().into_iter().find(|node| head != **node).unwrap();
    cluster.kill(&other);
    wait_until("the status is degraded", || cluster.json("status")["health"] == "degraded");
    cluster.kill("control-plane");
    host.write(32 * MIB, &data[32 << 20..]).unwrap();
    assert!(host.read(0..64 * MIB).unwrap() == data);

    cluster.restart();
    wait_until("the status is ok", || cluster.json("status")["health"] == "ok");
    assert!(host.read(0..64 * MIB).unwrap() == data);
}

#[test]
fn every_scheme_of_a_pool_or_volume_survives_kill_9() {
    let cluster = cluster("--nodes 6 --stripe 4+2");
    cluster.json("pool create wide --stripe 3+1 --strip-size 64k");
    let flags = ["", "--stripe 1+0", "--stripe 4+0", "--stripe 1+1", "--stripe 2+2", "--pool wide"];
    let write = |(flags, seed): (&&str, u64)| {
        cluster.json(&format!("volume create v{seed} --size 1G {flags}"));
        let publication = cluster.json(&format!("volume publish v{seed} --host-nqn {HOST}"));
        Host::connect(&publication, HOST).unwrap().write(0, &noise(seed, 5 * MIB + 4096)).unwrap();
        (publication, seed)
    };
    let written: Vec<_> = flags.iter().zip(0..).map(write).collect();
    cluster.kill_all();
    cluster.restart();
    for (publication, seed) in written {
        let found = Host::connect(&publication, HOST).unwrap().read(0..5 * MIB + 4096).unwrap();
        assert!(found == noise(seed, 5 * MIB + 4096), "volume {seed}");
    }
}

#[test]
fn bench_verifies_over_ipv6_with_digests() {
    if TcpListener::bind("[::1]:0").is_err() {
        return skip("the IPv6 test", "loopback has no IPv6 address");
    }
    let cluster = cluster("--address ::1");
    cluster.json("volume create scratch --size 32M");
    let report = cluster.json("bench scratch --pattern write --block-size 128k --bytes 32M --digests --verify");
    assert_eq!(report["verified_blocks"], 8192);
    assert_eq!(cluster.json("bench scratch --pattern randrw --bytes 16M --digests --verify")["ops"], 4096);
    assert_eq!(cluster.json("volume show scratch")["hosts"], serde_json::json!([]));

    // It takes a flag to overwrite what bench did not write, and verification notices such data.
    let publication = cluster.json(&format!("volume publish scratch --host-nqn {HOST}"));
    assert!(addresses(&publication)[0].is_ipv6());
    Host::connect(&publication, HOST).unwrap().write(MIB, &noise(1, 4096)).unwrap();
    assert!(complaint(&cluster, "bench scratch --pattern write").contains("--overwrite"));
    assert!(complaint(&cluster, "bench scratch --pattern read --bytes 32M --verify").contains("1048576"));
}

/// The one line of a command that has to fail.
fn complaint(cluster: &Cluster, line: &str) -> String {
    let output = cluster.command(line).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)) && text.lines().count() == 1, "{line}: {text}");
    text
}

#[test]
fn bad_input_gets_one_clear_line_or_a_closed_socket_and_others_carry_on() {
    let cluster = cluster("");
    let publication = cluster.volume("data", "1G");
    let (host, data) = (Host::connect(&publication, HOST).unwrap(), noise(1, MIB));
    host.write(0, &data).unwrap();

    for (line, names) in [
        ("volume create ../etc --size 1G", "../etc"),
        ("volume create v --size lots", "lots"),
        ("volume create v --size 0", "1 MiB"),
        ("volume create v --size 2P", "1 PiB"),
        ("volume create v --size 1G --stripe 17+1", "17"),
        ("volume create v --size 1G --stripe 4+2", "6 failure domain"),
        ("volume create v --size 1G --pool nowhere", "nowhere"),
        ("volume create data --size 2G", "data"),
        ("volume resize data --size 1M", "data"),
        ("volume show nothing", "nothing"),
        ("volume delete data", "published"),
        ("volume publish data --host-nqn somebody", "somebody"),
    ] {
        let text = complaint(&cluster, line);
        assert!(text.contains(names), "{line}: {text}");
    }
    assert_eq!(cluster.json("volume list").as_array().unwrap().len(), 1);

    assert!(is_refused(&publication, "nqn.2026-01.io.varve:stranger"));
    assert!(host.read(1 << 30..(1 << 30) + 4096).is_err());
    let head = cluster.json("volume show data")["head"].clone();
    let to_head = publication["paths"].as_array().unwrap().iter().position(|path| path["node"] == head).unwrap();
    let nvme = addresses(&publication)[to_head];
    let peer = std::net::SocketAddr::new(nvme.ip(), nvme.port() - 1);
    let oversized_icreq = [[0, 0, 128, 0], [0xff; 4]].concat().repeat(16);
    for address in [nvme, peer] {
        for bytes in [noise(2, 4096), oversized_icreq.clone(), Vec::new()] {
            let mut socket = TcpStream::connect(address).unwrap();
            socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
            socket.write_all(&bytes).unwrap();
            let ended = socket.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(matches!(ended, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{address}: {ended:?}");
        }
    }
    assert!(host.read(0..MIB).unwrap() == data && host.switches() == 0);
    assert_eq!(cluster.json("status")["health"], "ok");
}
