//! Linux's own nvme-tcp driver, in a QEMU guest, runs ext4 and xfs on volumes of a real cluster.
//!
//! The guest runs lab/filesystems, and asks this side for things by making files in a shared folder.

use std::{
    fs,
    process::{Child, Command},
};

use crate::{
    can_run,
    harness::{Cluster, HOST, MIB, number, succeeds, wait_until},
    skip, tool,
};

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/lab");
const FILESYSTEMS: [&str; 2] = ["ext4", "xfs"];
/// What the guest writes to each filesystem, deletes, and trims.
const TRIMMED_BYTES: u64 = 48 * MIB;

/// A network namespace with a bridge at 10.77.0.1, and no way out.
struct Network(String);

impl Network {
    fn new() -> Option<Self> {
        let name = format!("varve-lab-{}", std::process::id());
        let network = succeeds(Command::new("ip").args(["netns", "add", &name])).then_some(()).map(|()| Self(name))?;
        for line in ["link set lo up", "link add br0 type bridge", "addr add 10.77.0.1/24 dev br0", "link set br0 up"] {
            tool("ip", &["-n", &network.0].into_iter().chain(line.split(' ')).collect::<Vec<_>>());
        }
        Some(network)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        succeeds(Command::new("ip").args(["netns", "delete", &self.0]));
    }
}

struct Guest {
    process: Child,
    share: tempfile::TempDir,
}

impl Guest {
    fn file(&self, name: &str) -> std::path::PathBuf {
        self.share.path().join(name)
    }

    fn output(&self) -> String {
        fs::read_to_string(self.file("output")).unwrap()
    }

    /// Waits for the guest to ask, does the deed, and lets the guest go on.
    fn when_asked(&mut self, request: &str, deed: impl FnOnce()) {
        wait_until(request, || {
            assert_eq!(self.process.try_wait().unwrap(), None, "before {request}:\n{}", self.output());
            self.file(request).exists()
        });
        deed();
        fs::write(self.file(&format!("{request}.done")), "").unwrap();
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if let (Ok(None), Ok(pid)) = (self.process.try_wait(), self.process.id().try_into()) {
            let _ = (
                nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), nix::sys::signal::SIGTERM),
                self.process.wait(),
            );
        }
    }
}

#[test]
fn linux_runs_ext4_and_xfs_and_finds_them_whole_after_kill_9() {
    let tools = [
        "qemu-system-x86_64",
        "busybox",
        "cpio",
        "depmod",
        "xz",
        "ip",
        "apt-get",
        "nvme",
        "fio",
        "mkfs.xfs",
        "mkfs.ext4",
    ];
    if !can_run("the kernel lab", &tools, "/dev/net/tun") {
        return;
    }
    if !cfg!(target_arch = "x86_64") {
        return skip("the kernel lab", "its guest runs this machine's programs, and is x86-64");
    }
    let Some(network) = Network::new() else { return skip("the kernel lab", "network namespaces cannot be made") };
    let cluster = Cluster::start(&std::env::temp_dir(), Some(&network.0), "--device-size 512Mi --address 10.77.0.1");

    let share = tempfile::tempdir().unwrap();
    for filesystem in FILESYSTEMS {
        let publication = cluster.volume(filesystem, "1G");
        let (nqn, port, connect) = (&publication["nqn"], &publication["paths"][0]["port"], &publication["connect"][0]);
        let facts = format!("{}\n{port}\n{}\n", nqn.as_str().unwrap(), connect.as_str().unwrap());
        fs::write(share.path().join(filesystem), facts).unwrap();
    }
    let output = fs::File::create(share.path().join("output")).unwrap();
    let mut command = Command::new(format!("{LAB}/guest-run"));
    command.args(["-t", "1500", "-n", &network.0, "-i", "br0,10.77.0.2/24", "-d"]).arg(share.path());
    command.args([&format!("{LAB}/filesystems"), HOST]).stderr(output.try_clone().unwrap()).stdout(output);
    let mut guest = Guest { process: command.spawn().unwrap(), share };

    let allocated = |volume: &str| number(&cluster.json(&format!("volume show {volume}"))["allocated_bytes"]);
    let mut before = [0; 2];
    guest.when_asked("note-space", || {
        before = FILESYSTEMS.map(|volume| number(&cluster.settled(volume, TRIMMED_BYTES)["allocated_bytes"]));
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
    let status = guest.process.wait().unwrap();
    assert!(status.success() && guest.output().ends_with("all passed\n"), "{status}:\n{}", guest.output());
}
