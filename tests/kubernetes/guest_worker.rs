//! The worker `guest`: a QEMU guest with Linux's nvme-tcp driver, in which the node plugin runs.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use super::{
    csi::{Csi, Volume},
    rig::Rig,
};
use crate::{
    guest::Guest,
    harness::{VARVE, wait_until},
    site::control_plane_address,
};

const ADDRESS: &str = "10.77.0.2";

/// Its power is cut when it is dropped.
pub(super) struct GuestWorker {
    pub(super) csi: Csi,
    plugin: String,
    _guest: Guest,
}

impl GuestWorker {
    /// With `is_controller_too`, the plugin serves all of CSI.
    pub(super) fn boot(rig: &Rig, is_controller_too: bool) -> Self {
        let (account, identity, more) = match is_controller_too {
            true => ("varve-csi-controller", "ops", "--controller varve"),
            false => {
                rig.site.json("cert issue host csi-node --ca ca --out host");
                ("varve-csi-node", "host", "")
            }
        };
        let plugin = format!(
            "KUBECONFIG={} PATH=/run/tools {VARVE} run csi-driver --socket /run/csi.sock --node guest --tls-dir {} \
             --control-plane https://{} {more}",
            rig.lab.kubeconfig_of(account).display(),
            rig.site.file(identity).display(),
            control_plane_address(),
        );
        let mut guest = Guest::boot(&rig.site.network, "worker", &[]);
        // An earlier guest had the same address.
        guest.when_asked("serving", || crate::tool("ip", &["neighbour", "flush", "all"]));
        let worker =
            Self { csi: Csi::new(rig.lab.runtime.handle(), format!("http://{ADDRESS}:10000")), plugin, _guest: guest };
        worker.start_plugin();
        worker
    }

    pub(super) fn start_plugin(&self) {
        self.run(&format!("{} &>/run/output & echo $! >/run/plugin.pid", self.plugin));
        self.csi.await_ready();
    }

    pub(super) fn kill_plugin(&self) {
        self.run("kill -KILL $(</run/plugin.pid)");
    }

    /// What a shell script printed, by whether it succeeded.
    pub(super) fn try_run(&self, script: &str) -> Result<String, String> {
        let (mut shell, mut output) = (TcpStream::connect((ADDRESS, 2200)).unwrap(), String::new());
        writeln!(shell, "(set -e -o pipefail; trap '' PIPE; {script}) </dev/null 2>&1; echo \"status $?\"; exit")
            .unwrap();
        shell.read_to_string(&mut output).unwrap();
        output.strip_suffix("status 0\n").map(|printed| printed.trim().into()).ok_or(output)
    }

    #[track_caller]
    pub(super) fn run(&self, script: &str) -> String {
        self.try_run(script).unwrap_or_else(|output| panic!("{script}: {output}"))
    }

    /// The address and the state of each of the kernel's controllers, in order.
    pub(super) fn paths(&self) -> Vec<String> {
        let script = "shopt -s nullglob; for it in /sys/class/nvme/*; do \
            IFS==, read -r _ address _ <$it/address && read -r state <$it/state && echo $address $state || :; done";
        let mut paths: Vec<_> = self.run(script).lines().map(Into::into).collect();
        paths.sort();
        paths
    }

    /// Waits until the kernel has a live path to each export of the only staged volume, and no other.
    pub(super) fn await_right_paths(&self, rig: &Rig, volume: &Volume) {
        wait_until("the paths are those of the exports", || {
            let exports = crate::host::addresses(&rig.site.show(&volume.name));
            let mut wanted: Vec<_> = exports.iter().map(|address| format!("{} live", address.ip())).collect();
            wanted.sort();
            self.paths() == wanted
        });
    }

    pub(super) fn mount(&self, volume: &Volume) {
        self.csi.stage(volume).and_then(|()| self.csi.publish(volume, false)).unwrap();
    }

    /// It is the only volume, so nothing may be left in the kernel.
    pub(super) fn unmount(&self, volume: &Volume) {
        self.csi.unpublish(volume).and_then(|()| self.csi.unstage(volume)).unwrap();
        assert_eq!(self.paths(), [""; 0]);
        self.run(&format!("[[ ! -e {} && $(</proc/mounts) != *nvme* ]]", volume.pod_path()));
    }
}
