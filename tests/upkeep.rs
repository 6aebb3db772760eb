//! Devices that fail or rot, and clusters that shrink, grow and fill up.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    process::Command,
};

use serde_json::Value;
use tempfile::TempDir;
use varve_nvme::{Status, host::Error};

use crate::{
    can_run,
    harness::{HOST, MIB, number, succeeds, wait_until},
    host::{Host, noise},
    ledger::Ledger,
    site::{Daemon, Plan, Site},
    tool,
};

/// Harms the device of node 3, the last, while no host is connected. Status, event and repair must follow by themselves.
fn lose_idle_device(site: &mut Site, state: &str, harm: impl FnOnce(&Path)) {
    let ledger = Ledger::fill(site.volume("data", "1G"), 48 * MIB);
    site.json(&format!("volume unpublish data --host-nqn {HOST}"));
    wait_until("the volume is closed", || site.show("data")["state"] == "closed");
    let (id, earlier_events) = (site.device_id(3), site.list("event").len());

    harm(site.device_file(3));
    let is_found_out = |device: &Value| device["id"] == id && device["state"] == state;
    wait_until("the device is found out", || site.list("device").iter().any(is_found_out));
    let tells = |text: &Value| text.as_str().is_some_and(|text| text.contains("node-3") && text.contains(state));
    let status = site.json("status");
    assert!(status["problems"].as_array().unwrap().iter().any(tells) && status["tolerance"] == 0, "{status}");
    wait_until("there is an event", || site.list("event")[earlier_events..].iter().any(|event| tells(&event["text"])));

    // Until now there was nowhere to repair to, which kept all that in sight.
    site.add_node(None);
    site.await_vacated(&[id], 1);
    assert!(site.copied_bytes("repair") > 0);
    site.kill(1);
    site.json(&format!("volume publish data --host-nqn {HOST} --timeout 600"));
    ledger.check_every_block();
}

fn quick_to_repair(nodes: u8) -> Plan {
    Plan { nodes, repair_grace: "5s", ..Plan::default() }
}

#[test]
fn an_idle_device_that_fails_is_noticed_and_repaired() {
    let Some(mut site) = Site::start("the failing device test", quick_to_repair(3)) else { return };
    lose_idle_device(&mut site, "failed", |file| File::create(file).map(drop).unwrap());
}

#[test]
fn an_idle_device_that_vanishes_is_noticed_and_repaired() {
    let Some(mut site) = Site::start("the vanishing device test", quick_to_repair(3)) else { return };
    lose_idle_device(&mut site, "failed", |file| fs::remove_file(file).unwrap());
}

/// A loop device over a file in a filesystem of its own.
struct HangingDevice {
    path: String,
    mount_point: String,
    stuck_writer: Option<Daemon>,
    _dir: TempDir,
}

impl HangingDevice {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let within = |name: &str| dir.path().join(name).to_str().unwrap().to_owned();
        let (image, mount_point, file) = (within("image"), within("mounted"), within("mounted/device.img"));
        File::create(&image).unwrap().set_len(384 * MIB).unwrap();
        fs::create_dir(&mount_point).unwrap();
        tool("mkfs.ext4", &["-q", &image]);
        tool("mount", &["-o", "loop", &image, &mount_point]);
        File::create(&file).unwrap().set_len(256 * MIB).unwrap();
        Self {
            path: tool("losetup", &["--find", "--show", &file]).trim().into(),
            mount_point,
            stuck_writer: None,
            _dir: dir,
        }
    }

    /// A frozen filesystem holds up only writes. But a loop device works in order, so one write holds up all after it.
    fn hang(&mut self) {
        tool("fsfreeze", &["--freeze", &self.mount_point]);
        // Nothing is stored between the two superblocks.
        let mut write = Command::new("dd");
        write.args([
            "if=/dev/zero",
            &format!("of={}", self.path),
            "bs=4096",
            "seek=16",
            "count=1",
            "oflag=direct",
            "status=none",
        ]);
        self.stuck_writer = Some(Daemon(write.spawn().unwrap()));
    }
}

impl Drop for HangingDevice {
    fn drop(&mut self) {
        succeeds(Command::new("fsfreeze").args(["--unfreeze", &self.mount_point]));
        // Both take effect once the node has let go.
        succeeds(Command::new("losetup").args(["--detach", &self.path]));
        succeeds(Command::new("umount").args(["--lazy", &self.mount_point]));
    }
}

#[test]
fn an_idle_device_that_hangs_is_noticed_and_repaired() {
    const LAB: &str = "the hanging device test";
    if !can_run(LAB, &["mkfs.ext4", "fsfreeze", "losetup"], "/dev/loop-control") {
        return;
    }
    let Some(mut site) = Site::start(LAB, quick_to_repair(2)) else { return };
    // It is dropped before the site, since a process that hangs on it cannot be killed.
    let mut device = HangingDevice::new();
    site.add_node(Some(device.path.as_ref()));
    lose_idle_device(&mut site, "stalled", |_| device.hang());
}

/// Flips a bit in every tenth of the volume's blocks that `device` holds. Returns how many that were.
fn plant_rot(device: &Path, ledger: &Ledger) -> usize {
    let starts = |data: Vec<u8>| data.chunks(4096).map(|block| block[..16].to_vec()).collect::<Vec<_>>();
    let known: BTreeSet<_> = ledger.mebibytes().flat_map(|(_, data)| starts(data)).collect();
    let (image, file) = (fs::read(device).unwrap(), File::options().write(true).open(device).unwrap());
    let blocks = (0..).step_by(4096).zip(image.chunks(4096)).filter(|(_, page)| known.contains(&page[..16]));
    let rotten = blocks.step_by(10).map(|(at, page)| file.write_all_at(&[page[100] ^ 1], at + 100).unwrap()).count();
    file.sync_all().unwrap();
    rotten
}

#[test]
fn scrub_mends_rot_that_no_host_has_read() {
    let Some(mut site) = Site::start("the scrub test", Plan { nodes: 3, ..Plan::default() }) else { return };
    let ledger = Ledger::fill(site.volume("data", "1G"), 96 * MIB);
    wait_until("the volume settles", || site.show("data")["settled"] == true);
    let scrub = |site: &Site| {
        let report = site.json("scrub --wait");
        (number(&report["repaired"]), number(&report["lost"]))
    };
    assert_eq!(scrub(&site), (0, 0));

    // Some node holds data strips, and not only parity.
    let rotten = site.nodes().into_iter().find(|node| plant_rot(site.device_file(*node), &ledger) > 0).unwrap();
    let (repaired, lost) = scrub(&site);
    assert!(repaired > 0 && lost == 0, "{repaired} repaired, {lost} lost");
    assert_eq!(scrub(&site), (0, 0));
    site.kill(site.other_than(&[rotten]));
    ledger.check_every_block();
}

#[test]
fn a_drained_head_can_go_and_another_node_with_it() {
    let Some(mut site) = Site::start("the drain test", Plan::default()) else { return };
    let mut ledger = Ledger::fill(site.volume("data", "1G"), 96 * MIB);
    let drained = site.head("data");
    ledger.under_load(|_| {
        let device = site.device_id(drained);
        site.json(&format!("node drain node-{drained}"));
        site.await_vacated(std::slice::from_ref(&device), 1);
        site.await_head_other_than("data", &[drained]);
    });
    assert!(site.copied_bytes("drain") > 0);
    ledger.under_load(|_| {
        site.kill(drained);
        site.kill(site.other_than(&[drained]));
    });
}

#[test]
fn small_writes_stay_right_while_the_cluster_grows() {
    let Some(mut site) = Site::start("the growth test", Plan { nodes: 3, ..Plan::default() }) else { return };
    let mut ledger = Ledger::fill(site.volume("data", "1G"), 256 * MIB);
    ledger.under_load(|_| {
        let added = [site.add_node(None), site.add_node(None)];
        wait_until("data has moved to the new nodes", || {
            let used_bytes = |node: u8| site.online_device(node).map_or(0, |device| number(&device["used_bytes"]));
            site.is_quiet()
                && site.copied_bytes("rebalance") > 0
                && added.map(used_bytes).iter().all(|used| *used > 16 * MIB)
        });
    });
    site.kill(1);
    ledger.check_every_block();
}

#[test]
fn a_full_cluster_refuses_writes_serves_all_else_and_recovers() {
    let Some(mut site) = Site::start("the full cluster test", Plan { device_bytes: 128 * MIB, ..Plan::default() })
    else {
        return;
    };
    let spare = Ledger::fill(site.volume("spare", "1G"), 64 * MIB);
    let host = Host::connect(&site.volume("data", "1G"), HOST).unwrap();
    let write = |index: u64| host.write(index * MIB, &noise(index, MIB));
    let is_right = |index: u64| host.read(index * MIB..(index + 1) * MIB).unwrap() == noise(index, MIB);
    // Returns the first MiB that did not fit.
    let fill_from = |first: u64| {
        let (end, error) = (first..).find_map(|index| Some((index, write(index).err()?))).unwrap();
        assert_eq!(error, Error::Failed { command: "Write", status: Status::CAPACITY_EXCEEDED });
        end
    };

    let full = fill_from(0);
    assert!(full > 150, "only {full} MiB fitted");
    wait_until("the status says so", || site.json("status")["capacity"] == "full");
    assert!((0..full).all(is_right));

    let head = site.head("data");
    site.kill(head);
    assert!((0..full).all(is_right));
    host.deallocate(0..48 * MIB);
    assert!(host.read(0..48 * MIB).unwrap().iter().all(|byte| *byte == 0));
    site.revive(head);
    wait_until("the discard makes room", || write(full).is_ok());

    let full_again = fill_from(full);
    assert!(full_again >= full + 16, "only {} MiB of the 48 came back", full_again - full);
    spare.check_every_block();
    site.json("volume delete spare --force");
    wait_until("the deletion makes room", || write(full_again).is_ok());
    assert!((48..=full_again).all(is_right));
}
