//! The kernel's NVMe host: what it has connected, as sysfs says, and connecting through /dev/nvme-fabrics.
//!
//! Nothing here needs udev or nvme-cli. All calls block.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use nix::errno::Errno;
use varve_crds::names::fingerprint;
use varve_proto::{
    chap_secret,
    names::{is_nqn_of, is_shared_nqn},
};
use varve_types::{ChapKeys, VolumeId};

use super::device::{Device, attribute, children};

const FABRICS: &str = "/dev/nvme-fabrics";
/// A silent head is noticed in two seconds, and no outage is ever long enough to fail I/O.
pub(super) const OPTIONS: &str = "keep_alive_tmo=2,reconnect_delay=1,ctrl_loss_tmo=-1";

/// Says what the worker lacks, if it cannot attach volumes.
pub(super) fn check_driver() -> Result<(), String> {
    if !Path::new("/sys/module/nvme_tcp").exists() {
        // It may be built in, and then has no folder. What matters is looked at below, and by connecting.
        _ = Command::new("modprobe").arg("nvme-tcp").output();
    }
    if !Path::new(FABRICS).exists() {
        return Err(format!("the worker has no {FABRICS}: install and load the kernel module nvme-tcp"));
    }
    match attribute(Path::new("/sys/module/nvme_core/parameters"), "multipath").as_str() {
        "N" => Err("the worker cannot fail over between paths: boot it with nvme_core.multipath=Y".into()),
        _ => Ok(()),
    }
}

/// One path to a subsystem.
#[derive(Clone, Debug)]
pub(super) struct Controller {
    dir: PathBuf,
    pub(super) address: Option<SocketAddr>,
}

impl Controller {
    pub(super) fn all(nqn: &str, host_nqn: &str) -> Vec<Self> {
        Self::matching(|found| found == nqn, host_nqn)
    }

    pub(super) fn matching(is_wanted_nqn: impl Fn(&str) -> bool, host_nqn: &str) -> Vec<Self> {
        Self::of_hosts(is_wanted_nqn, |found| found == host_nqn)
    }

    /// Those that are not being deleted already.
    pub(super) fn of_hosts(is_wanted_nqn: impl Fn(&str) -> bool, is_wanted_host: impl Fn(&str) -> bool) -> Vec<Self> {
        let is_ours = |dir: &PathBuf| {
            is_wanted_nqn(&attribute(dir, "subsysnqn"))
                && is_wanted_host(&attribute(dir, "hostnqn"))
                && !attribute(dir, "state").starts_with("de")
        };
        let address = |dir: &Path| {
            let text = attribute(dir, "address");
            let field = |key| text.split(',').find_map(|pair| pair.strip_prefix(key));
            Some(SocketAddr::new(field("traddr=")?.parse().ok()?, field("trsvcid=")?.parse().ok()?))
        };
        children("/sys/class/nvme").filter(is_ours).map(|dir| Self { address: address(&dir), dir }).collect()
    }

    /// It succeeds too if that path is there already.
    pub(super) fn connect(
        nqn: &str,
        host_nqn: &str,
        keys: Option<&ChapKeys>,
        address: SocketAddr,
        options: &str,
    ) -> io::Result<()> {
        let (ip, port, host_id) = (address.ip(), address.port(), fingerprint(host_nqn));
        let mut line =
            format!("transport=tcp,traddr={ip},trsvcid={port},nqn={nqn},hostnqn={host_nqn},hostid={host_id},{options}");
        if let Some(ChapKeys { host, controller }) = keys {
            // A kernel that does not know an option logs it, value and all.
            if !fs::read_to_string(FABRICS).is_ok_and(|options| options.contains("dhchap_ctrl_secret")) {
                return Err(io::Error::other("the worker's kernel has no DH-HMAC-CHAP"));
            }
            line += &format!(",dhchap_secret={},dhchap_ctrl_secret={}", chap_secret(host), chap_secret(controller));
        }
        match OpenOptions::new().read(true).write(true).open(FABRICS)?.write_all(line.as_bytes()) {
            Err(error) if error.raw_os_error() == Some(Errno::EALREADY as i32) => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) fn disconnect(&self) -> io::Result<()> {
        match fs::write(self.dir.join("delete_controller"), "1") {
            Err(_) if !self.dir.exists() => Ok(()),
            outcome => outcome,
        }
    }

    /// Once it has been trying to reconnect for that long. Any other path that is still there keeps I/O waiting.
    pub(super) fn fail_io_after(&self, patience: std::time::Duration) {
        _ = fs::write(self.dir.join("fast_io_fail_tmo"), patience.as_secs().to_string());
    }

    /// The block devices of its subsystem.
    pub(super) fn devices(&self) -> Vec<Device> {
        let nqn = attribute(&self.dir, "subsysnqn");
        let subsystems = children("/sys/class/nvme-subsystem").filter(|dir| attribute(dir, "subsysnqn") == nqn);
        subsystems.flat_map(children).filter_map(Device::at).collect()
    }

    pub(super) fn is_live(&self) -> bool {
        attribute(&self.dir, "state") == "live"
    }
}

/// The block device of a volume. The kernel makes it once a path is optimized.
#[derive(Clone, Debug)]
pub(super) struct Namespace(pub(super) Device);

impl Namespace {
    pub(super) fn find(volume: VolumeId) -> Option<Self> {
        let may_have_it = |nqn: String| is_nqn_of(&nqn, volume) || is_shared_nqn(&nqn);
        let subsystems = children("/sys/class/nvme-subsystem").filter(|dir| may_have_it(attribute(dir, "subsysnqn")));
        Device::at(subsystems.flat_map(children).find(|dir| attribute(dir, "uuid").parse() == Ok(volume))?).map(Self)
    }

    fn controller_dirs(&self) -> impl Iterator<Item = PathBuf> {
        self.0.dir.parent().into_iter().flat_map(children).filter(|dir| dir.join("rescan_controller").exists())
    }

    /// Whether a live path leads to the head.
    pub(super) fn is_served(&self) -> bool {
        let live = self.controller_dirs().filter(|dir| attribute(dir, "state") == "live");
        let id = attribute(&self.0.dir, "nsid");
        live.flat_map(children)
            .any(|path| attribute(&path, "ana_state") == "optimized" && attribute(&path, "nsid") == id)
    }

    /// For a notice of growth that was missed. A path that is down rescans when it is back.
    pub(super) fn rescan(&self) {
        self.controller_dirs().for_each(|dir| _ = fs::write(dir.join("rescan_controller"), "1"));
    }
}
