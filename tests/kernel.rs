//! Linux's own nvme-tcp driver and native multipath, in a QEMU guest, on volumes of a real cluster.

use crate::{
    guest::{Guest, can_boot},
    harness::{Cluster, HOST, MIB, RawExport, number, wait_until},
    site::{Network, Plan, Side, Site},
};

const FILESYSTEMS: [&str; 2] = ["ext4", "xfs"];
/// What the guest writes to each filesystem, deletes, and trims.
const TRIMMED_BYTES: u64 = 48 * MIB;

/// The guest runs lab/filesystems.
#[test]
fn linux_runs_ext4_and_xfs_and_finds_them_whole_after_kill_9_and_in_snapshots() {
    const LAB: &str = "the kernel lab";
    let Some(network) = can_boot(LAB).then(|| Network::enter(LAB)).flatten() else { return };
    let flags = format!("--device-size 512Mi --address {}", Side::Hosts.hub_address());
    let cluster = Cluster::start(&std::env::temp_dir(), Some(network.hub()), &flags);
    let mut guest = Guest::boot(&network, "filesystems", &FILESYSTEMS.map(|name| cluster.volume(name, "1G")));

    let allocated = |volume: &str| number(&cluster.json(&format!("volume show {volume}"))["allocated_bytes"]);
    let before = guest.when_asked("note-space", || {
        FILESYSTEMS.map(|volume| number(&cluster.settled(volume, TRIMMED_BYTES)["allocated_bytes"]))
    });
    guest.when_asked("check-space", || {
        for (volume, before) in FILESYSTEMS.into_iter().zip(before) {
            wait_until("fstrim gives space back", || allocated(volume) + TRIMMED_BYTES * 2 / 3 < before);
        }
    });
    guest.when_asked("grow", || drop(cluster.json("volume resize xfs --size 2G")));
    for request in ["crash-unmounted", "crash-under-load"] {
        guest.when_asked(request, || {
            cluster.kill_all();
            cluster.restart();
        });
    }
    guest.offer_when_asked("snapshot", || {
        cluster.json("snapshot create-group both ext4 xfs");
        let restore = |(filesystem, number)| {
            cluster.json(&format!("volume create {filesystem}-clone --from-snapshot both.{number}"));
            cluster.json(&format!("volume publish {filesystem}-clone --host-nqn {HOST}"))
        };
        FILESYSTEMS.into_iter().zip(1..).map(restore).collect()
    });
    guest.finish();
}

/// The guest runs lab/failover. After each fault it sees its load advance before it asks for the cure, and after each
/// cure it waits for all its paths.
#[test]
fn linux_multipath_carries_xfs_through_every_failure() {
    const LAB: &str = "the kernel failover lab";
    let plan = Plan { device_bytes: 512 * MIB, ..Plan::default() };
    let Some(mut site) = can_boot(LAB).then(|| Site::start(LAB, plan)).flatten() else { return };
    let mut guest = Guest::boot(&site.network, "failover", &[site.volume("xfs", "1G")]);

    type Deed = fn(&mut Site, u8);
    let plug_in: Deed = |site, node| site.network.plug_in(node);
    let losses_of_the_head: [(&str, Deed, Deed); 5] = [
        ("kill-head", Site::kill, Site::revive),
        ("freeze-head", |site, node| site.freeze(node), |site, node| site.thaw(node)),
        ("cut-head-off", |site, node| site.network.cut(node, &Side::BOTH), plug_in),
        ("cut-head-from-cluster", |site, node| site.network.cut(node, &[Side::Storage]), plug_in),
        ("cut-head-from-host", |site, node| site.network.cut(node, &[Side::Hosts]), plug_in),
    ];
    let cure = |guest: &mut Guest, site: &mut Site, deed: Deed, node: u8| {
        guest.when_asked("cure", || {
            deed(site, node);
            site.await_health("ok");
        });
    };
    for (request, fault, remedy) in losses_of_the_head {
        let head = guest.when_asked(request, || {
            let head = site.head("xfs");
            fault(&mut site, head);
            site.await_head_other_than("xfs", &[head]);
            head
        });
        cure(&mut guest, &mut site, remedy, head);
    }

    let other = guest.when_asked("kill-another", || {
        let other = site.other_than(&[site.head("xfs")]);
        site.kill(other);
        other
    });
    cure(&mut guest, &mut site, Site::revive, other);

    guest.when_asked("migrate", || {
        let standby = site.standbys("xfs")[0];
        site.json(&format!("volume migrate xfs --to node-{standby}"));
        assert_eq!(site.head("xfs"), standby);
    });

    for node in site.nodes() {
        guest.when_asked("stop-next-node", || site.stop(node));
        cure(&mut guest, &mut site, Site::revive, node);
    }

    guest.when_asked("drop-all-paths", || site.nodes().iter().for_each(|node| site.network.cut(*node, &[Side::Hosts])));
    guest.when_asked("cure", || site.nodes().iter().for_each(|node| site.network.plug_in(*node)));

    let others = guest.when_asked("freeze-all-but-head", || {
        let head = site.head("xfs");
        let others: Vec<_> = site.nodes().into_iter().filter(|node| *node != head).collect();
        others.iter().for_each(|node| site.freeze(*node));
        others
    });
    guest.when_asked("cure", || others.iter().for_each(|node| site.thaw(*node)));
    guest.finish();
}

/// The guest runs lab/access.
#[test]
fn linux_authenticates_reserves_and_shares_subsystems() {
    const LAB: &str = "the kernel access lab";
    let Some(mut site) = can_boot(LAB).then(|| Site::start(LAB, Plan::default())).flatten() else { return };
    let publish =
        |site: &Site, volume: &str, flags: &str| site.json(&format!("volume publish {volume} --host-nqn {flags}"));
    let volumes = [
        ("guarded", "--dhchap"),
        ("ext4-small", "--sector-size 512 --compress"),
        ("shared-1", "--max-namespaces 8 --dhchap"),
        ("shared-2", "--max-namespaces 8 --dhchap"),
        ("reserved", ""),
    ];
    let mut publications = Vec::new();
    for (name, flags) in volumes {
        site.json(&format!("volume create {name} --size 64M {flags}"));
        publications.push(publish(&site, name, HOST));
    }
    for (name, flags) in [("rival", ""), ("reader", "--read-only")] {
        publications.push(publish(&site, "reserved", &format!("{HOST}-{name} {flags}")));
        publications.last_mut().unwrap()["name"] = name.into();
    }
    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(32 * MIB).unwrap();
    let export = RawExport::start(image.path(), &Side::Hosts.hub_address(), &[]);
    publications.push(export.publication("ext4-raw"));
    let mut guest = Guest::boot(&site.network, "access", &publications);
    let export = guest.when_asked("restart-export", || {
        let address = export.address;
        drop(export);
        RawExport::start_at(image.path(), address, &[])
    });
    for (request, volume) in [("fail-guarded", "guarded"), ("fail-shared", "shared-1"), ("fail-reserved", "reserved")] {
        guest.when_asked(request, || {
            let head = site.head(volume);
            site.kill(head);
            site.await_head_other_than(volume, &[head]);
            site.revive(head);
            site.await_health("ok");
        });
    }
    guest.when_asked("withdraw", || site.json(&format!("volume unpublish shared-1 --host-nqn {HOST}")));
    guest.finish();
    drop(export);
    let listed = crate::tool("debugfs", &["-R", "ls /files", image.path().to_str().unwrap()]);
    assert!(listed.contains("GPL-3"), "the exported file does not hold the guest's filesystem: {listed}");
}
