//! Storage nodes on loop devices.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
};

use serde_json::Value;
use tempfile::TempDir;

use crate::{
    by_hand::Site,
    can_run,
    harness::{HOST, MIB, wait_until},
    host::{Host, noise},
    loop_device::Loop,
    site::Daemon,
    tool,
};

const DEVICE_BYTES: u64 = 96 * MIB;

impl Loop {
    fn bytes(&self) -> Vec<u8> {
        self.start(DEVICE_BYTES)
    }

    /// Makes both superblocks claim another format version, with checksums to match.
    fn set_format_version(&self, version: u32) {
        let (bytes, file) = (self.bytes(), File::options().write(true).open(&self.path).unwrap());
        for offset in [0, 128 << 10] {
            let mut page = bytes[offset..offset + 4092].to_vec();
            page[8..12].copy_from_slice(&version.to_le_bytes());
            page.extend(crc32fast::hash(&page).to_le_bytes());
            file.write_all_at(&page, offset as u64).unwrap();
        }
        file.sync_all().unwrap();
    }
}

impl Site {
    /// Node 4 is the one of the cluster `other`.
    fn start(&self, node: u16, device: &Loop, flags: &str) -> Daemon {
        let (mut daemon, log) = self.spawn(node, &format!("--device {} {flags}", device.path));
        wait_until("the device is online", || {
            assert_eq!(daemon.0.try_wait().unwrap(), None, "{}", fs::read_to_string(&log).unwrap());
            let listed = self.json(if node == 4 { "other" } else { "main" }, "device list");
            let is_it = |listed: &Value| listed["node"] == *format!("node-{node}") && listed["path"] == *device.path;
            fs::read_to_string(&log).unwrap().contains("serving")
                && listed.as_array().unwrap().iter().any(|listed| is_it(listed) && listed["state"] == "online")
        });
        daemon
    }

    /// The node is also given a blank device first, which must stay blank.
    fn assert_refused(&self, node: u16, device: &Loop, flags: &str, cause: &str) {
        let blank = Loop::new(&self.dir.join("blank.img"), DEVICE_BYTES, 512);
        let before = device.bytes();
        let (mut daemon, log) = self.spawn(node, &format!("--device {} --device {} {flags}", blank.path, device.path));
        wait_until("the node gives up", || daemon.0.try_wait().unwrap().is_some());
        assert_eq!(daemon.0.wait().unwrap().code(), Some(1));
        let log = fs::read_to_string(log).unwrap();
        let last = log.lines().last().unwrap();
        assert!(last.contains(&device.path) && last.contains(cause), "{last}");
        assert!(device.bytes() == before && blank.bytes().iter().all(|byte| *byte == 0), "a device was touched");
    }
}

fn has_loop_devices() -> bool {
    can_run("the loop device test", &["losetup", "blockdev", "mkfs.ext4", "sfdisk"], "/dev/loop-control")
}

#[test]
fn data_on_loop_devices_is_found_again_after_they_change_hosts() {
    if !has_loop_devices() {
        return;
    }
    let dir = TempDir::new().unwrap();
    let devices = [("a", 512), ("b", 4096), ("c", 512)]
        .map(|(name, sector)| Loop::new(&dir.path().join(name), DEVICE_BYTES, sector));
    let site = Site::new(dir.path());
    let nodes: Vec<_> = (1..).zip(&devices).map(|(node, device)| site.start(node, device, "")).collect();
    site.json("main", "volume create data --size 1G");
    let (publish, data) = (format!("volume publish data --host-nqn {HOST}"), noise(1, 40 * MIB + 4096));
    Host::connect(&site.json("main", &publish), HOST).unwrap().write(0, &data).unwrap();
    drop(nodes);

    // A --wipe that was left on the command line does nothing to the cluster's own devices.
    let start = |(node, device): (u16, &Loop)| site.start(node, device, &format!("--wipe {}", device.path));
    let _nodes: Vec<_> = [2, 3, 1].into_iter().zip(&devices).map(start).collect();
    let host = Host::connect(&site.json("main", &publish), HOST).unwrap();
    assert!(host.read(0..data.len() as u64).unwrap() == data);
}

#[test]
fn a_device_that_is_not_ours_is_refused_untouched_until_it_is_wiped() {
    if !has_loop_devices() {
        return;
    }
    let dir = TempDir::new().unwrap();
    let (device, mount_point) =
        (Loop::new(&dir.path().join("device.img"), DEVICE_BYTES, 512), dir.path().join("mounted"));
    let (site, wipe) = (Site::new(dir.path()), format!("--wipe {}", device.path));

    tool("mkfs.ext4", &["-q", &device.path]);
    site.assert_refused(1, &device, "", "ext4 filesystem");
    fs::create_dir(&mount_point).unwrap();
    tool("mount", &["-o", "ro", &device.path, mount_point.to_str().unwrap()]);
    site.assert_refused(1, &device, &wipe, &format!("mounted at {}", mount_point.display()));
    tool("umount", &[&device.path]);

    let running = site.start(4, &device, &wipe);
    site.assert_refused(1, &device, &wipe, "held by another process");
    drop(running);
    site.assert_refused(1, &device, "", "another cluster");

    device.set_format_version(2);
    site.assert_refused(4, &device, "", "format version 2");
    site.assert_refused(4, &device, &wipe, "format version 2");
    device.set_format_version(1);
    drop(site.start(4, &device, ""));

    // The partition table spares the second superblock, and still the device is no longer ours.
    for (label, cause) in [("dos", "MBR partition table"), ("gpt", "GPT partition table")] {
        tool(
            "sh",
            &[
                "-c",
                "printf 'label: %s\\n,\\n' \"$1\" | sfdisk -q --no-reread --no-tell-kernel \"$0\"",
                &device.path,
                label,
            ],
        );
        site.assert_refused(4, &device, "", cause);
    }
    drop(site.start(1, &device, &wipe));
}
