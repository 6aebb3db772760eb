//! A QEMU guest on the hosts' network, which runs a script of lab/ and talks to the test by files in a shared folder.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    can_run,
    harness::{HOST, wait_until},
    site::{Network, Side},
    skip, tool,
};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/lab");
pub(crate) const FIRST_ADDRESS: &str = "10.77.0.2";

/// It fetches the kernel, so it has to come before the test enters its network.
pub(crate) fn can_boot(lab: &str) -> bool {
    let tools = "qemu-system-x86_64 busybox cpio depmod xz ip apt-get nvme fio mkfs.xfs mkfs.ext4";
    if !cfg!(target_arch = "x86_64") {
        skip(lab, "its guest runs this machine's programs, and is x86-64");
        return false;
    }
    let can_boot = can_run(lab, &tools.split(' ').collect::<Vec<_>>(), "/dev/net/tun");
    if can_boot {
        tool(&format!("{SCRIPTS}/guest-run"), &["-f"]);
    }
    can_boot
}

fn describe(share: &Path, publication: &Value) {
    let mut text = format!("{} {}\n", publication["nqn"].as_str().unwrap(), publication["namespace"]);
    text.extend(publication["connect"].as_array().unwrap().iter().map(|line| format!("{}\n", line.as_str().unwrap())));
    fs::write(share.join(publication["name"].as_str().unwrap()), text).unwrap();
}

pub(crate) struct Guest {
    process: Child,
    share: TempDir,
}

impl Guest {
    /// The script finds each publication as a file with the volume's name: NQN and namespace, then connect lines.
    pub(crate) fn boot(network: &Network, script: &str, publications: &[Value]) -> Self {
        Self::boot_at(network, FIRST_ADDRESS, &[], script, publications)
    }

    /// `flags` are for guest-run.
    pub(crate) fn boot_at(
        network: &Network,
        address: &str,
        flags: &[&str],
        script: &str,
        publications: &[Value],
    ) -> Self {
        let share = TempDir::new().unwrap();
        publications.iter().for_each(|publication| describe(share.path(), publication));
        fs::copy(format!("{SCRIPTS}/common.sh"), share.path().join("common.sh")).unwrap();
        let output = fs::File::create(share.path().join("output")).unwrap();
        let interface = format!("{},{address}/24", Side::Hosts.bridge());
        let mut command = Command::new(format!("{SCRIPTS}/guest-run"));
        command.args(flags).args(["-t", "1500", "-n", network.hub(), "-i", &interface, "-d"]).arg(share.path());
        command.args([&format!("{SCRIPTS}/{script}"), HOST]).stderr(output.try_clone().unwrap()).stdout(output);
        Self { process: command.spawn().unwrap(), share }
    }

    /// Waits for the guest to ask, does the deed, and lets the guest go on.
    pub(crate) fn when_asked<T>(&mut self, request: &str, deed: impl FnOnce() -> T) -> T {
        let asked = self.file(request);
        wait_until(request, || {
            assert_eq!(self.process.try_wait().unwrap(), None, "the guest ended before {request}");
            asked.exists()
        });
        fs::remove_file(asked).unwrap();
        let outcome = deed();
        fs::write(self.file(&format!("{request}.done")), "").unwrap();
        outcome
    }

    /// For a deed that publishes further volumes.
    pub(crate) fn offer_when_asked(&mut self, request: &str, deed: impl FnOnce() -> Vec<Value>) {
        let share = self.share.path().to_owned();
        self.when_asked(request, || deed().iter().for_each(|publication| describe(&share, publication)));
    }

    pub(crate) fn finish(mut self) {
        let status = self.process.wait().unwrap();
        assert!(status.success() && self.output().ends_with("all passed\n"), "the guest ended with {status}");
    }

    fn file(&self, name: &str) -> PathBuf {
        self.share.path().join(name)
    }

    fn output(&self) -> String {
        fs::read_to_string(self.file("output")).unwrap_or_default()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if let (Ok(None), Ok(pid)) = (self.process.try_wait(), self.process.id().try_into()) {
            let _ = (kill(Pid::from_raw(pid), Signal::SIGTERM), self.process.wait());
        }
        eprintln!("{}", self.output());
    }
}
