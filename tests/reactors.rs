//! Nodes with several reactors and several devices.

use std::fs::{self, File};

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;
use varve_nvme::host::{Options, discover};
use varve_reactor::Reactor;

use crate::{
    by_hand::Site,
    harness::{HOST, MIB, number, wait_until},
    host::{Host, addresses, is_refused},
    ledger::Ledger,
    site::Daemon,
};

const BAYS: u8 = 2;

fn start(site: &Site, node: u16, reactors: u8) -> Daemon {
    let device = |bay| {
        let name = format!("node-{node}/{bay}.img");
        File::options().create(true).append(true).open(site.dir.join(&name)).unwrap().set_len(128 * MIB).unwrap();
        format!("--device {name} ")
    };
    site.spawn(node, &format!("--reactors {reactors} {}", (0..BAYS).map(device).collect::<String>())).0
}

fn devices(site: &Site) -> Vec<Value> {
    serde_json::from_value(site.json("main", "device list")).unwrap()
}

fn await_health(site: &Site) {
    let online = || devices(site).iter().filter(|device| device["state"] == "online").count();
    wait_until("all is well", || online() == 3 * usize::from(BAYS) && site.json("main", "status")["health"] == "ok");
}

/// One for each of two reactors, published and with node 1 as its head.
fn volumes(site: &Site) -> [Value; 2] {
    let mut names = (0..).map(|number| format!("v{number}"));
    [0, 1].map(|reactor| {
        let is_there = |name: &String| {
            let created = site.json("main", &format!("volume create {name} --size 64M"));
            crc32fast::hash(created["nqn"].as_str().unwrap().as_bytes()) % 2 == reactor
        };
        let name = names.find(is_there).unwrap();
        site.json("main", &format!("volume migrate {name} --to node-1"));
        site.json("main", &format!("volume publish {name} --host-nqn {HOST}"))
    })
}

fn has_worked(node: &Daemon, thread: &str) -> bool {
    fs::read_dir(format!("/proc/{}/task", node.0.id())).unwrap().any(|task| {
        let stat = fs::read_to_string(task.unwrap().path().join("stat")).unwrap_or_default();
        stat.split_once(&format!("({thread}) ")).is_some_and(|(_, fields)| fields.split(' ').nth(11) != Some("0"))
    })
}

#[test]
fn reactors_divide_a_node_and_their_number_can_change() {
    let dir = TempDir::new().unwrap();
    let site = Site::new(dir.path());
    let mut nodes = [1, 2, 3].map(|node| start(&site, node, 2));
    await_health(&site);
    let publications = volumes(&site);

    let reactor = Reactor::new().unwrap();
    let (network, options, head) = (reactor.network(), Options::new(HOST), addresses(&publications[0])[0]);
    let listed = reactor.block_on(discover(reactor.runtime(), &*network, head, &options)).unwrap();
    for publication in &publications {
        assert!(listed.iter().any(|path| publication["nqn"] == path.nqn), "{listed:?}");
        assert!(is_refused(publication, "nqn.2026-01.io.varve:stranger"));
        let host = Host::connect_with(publication, &Options { digests: true, ..options.clone() }).unwrap();
        assert_eq!(host.read(0..4096).unwrap(), [0; 4096]);
    }

    let [mut first, mut second] = publications.map(|publication| Ledger::fill(publication, 16 * MIB));
    first.under_load(|first| {
        second.under_load(|second| {
            wait_until("every device takes data", || {
                devices(&site).iter().all(|it| number(&it["written_bytes"]) > MIB)
            });
            wait_until("every reactor works", || nodes.iter().all(|node| has_worked(node, "varve-reactor-1")));
            site.json("main", "cluster set --peer-tls");
            for (node, signal, reactors) in [(1, Signal::SIGTERM, 1), (2, Signal::SIGKILL, 3), (3, Signal::SIGTERM, 2)]
            {
                let daemon = &mut nodes[usize::from(node) - 1];
                daemon.signal(signal);
                assert_eq!(daemon.0.wait().unwrap().success(), signal == Signal::SIGTERM);
                [first, second].iter().for_each(|load| load.advances());
                *daemon = start(&site, node, reactors);
                await_health(&site);
            }
        });
    });

    drop(nodes);
    let _nodes = [1, 2, 3].map(|node| start(&site, node, 2));
    [first, second].iter().for_each(Ledger::check_every_block);
}
