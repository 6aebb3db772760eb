//! A worker that is a QEMU guest with Linux's nvme-tcp driver, in which the node plugin runs.

use std::ops::Deref;

use super::{
    csi::{Csi, Volume},
    guest_shell::GuestShell,
    lab::Lab,
    rig::Rig,
};
use crate::{
    guest::FIRST_ADDRESS,
    harness::{VARVE, wait_until},
};

pub(super) struct GuestWorker {
    pub(super) csi: Csi,
    plugin: String,
    shell: GuestShell,
}

fn plugin(lab: &Lab, account: &str, flags: &str) -> String {
    let kubeconfig = lab.kubeconfig_of(account);
    format!("KUBECONFIG={} PATH=/run/tools {VARVE} run csi-driver --socket /run/csi.sock {flags}", kubeconfig.display())
}

impl Deref for GuestWorker {
    type Target = GuestShell;

    fn deref(&self) -> &GuestShell {
        &self.shell
    }
}

impl GuestWorker {
    /// The worker `guest`. With `is_controller_too`, the plugin serves all of CSI.
    pub(super) fn boot(rig: &Rig, is_controller_too: bool) -> Self {
        let (account, flags) = match is_controller_too {
            true => ("varve-csi-controller", format!("{} --controller varve", rig.access_of("ops"))),
            false => ("varve-csi-node", rig.access_of("host")),
        };
        Self::on(
            GuestShell::boot(&rig.site.network, FIRST_ADDRESS, &[]),
            &rig.lab,
            account,
            &format!("--node guest {flags}"),
        )
    }

    /// Starts a plugin with those flags, under a service account of the chart.
    pub(super) fn on(shell: GuestShell, lab: &Lab, account: &str, flags: &str) -> Self {
        let csi = Csi::new(lab.runtime.handle(), format!("http://{}:10000", shell.address));
        let worker = Self { csi, plugin: plugin(lab, account, flags), shell };
        worker.start_plugin();
        worker
    }

    pub(super) fn restart_plugin_as(&mut self, lab: &Lab, account: &str, flags: &str) {
        self.kill_plugin();
        self.plugin = plugin(lab, account, flags);
        self.start_plugin();
    }

    pub(super) fn start_plugin(&self) {
        self.start("plugin", &self.plugin);
        self.csi.await_ready();
    }

    pub(super) fn kill_plugin(&self) {
        self.kill("plugin");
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
