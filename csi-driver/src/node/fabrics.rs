//! The kernel's NVMe host: what it has connected, as sysfs says, and connecting through /dev/nvme-fabrics.
//!
//! Nothing here needs udev or nvme-cli. All calls block.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    process::Command,
};

use nix::{errno::Errno, sys::stat::makedev};
use varve_crds::names::fingerprint;
use varve_proto::names::volume_nqn;
use varve_types::VolumeId;

const FABRICS: &str = "/dev/nvme-fabrics";
/// A silent head is noticed in two seconds, and no outage is ever long enough to fail I/O.
const OPTIONS: &str = "keep_alive_tmo=2,reconnect_delay=1,ctrl_loss_tmo=-1";

fn attribute(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap_or_default().trim().to_owned()
}

fn children(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// As sysfs and mountinfo write it: `259:0`.
pub(super) fn parse_device_number(text: &str) -> Option<u64> {
    let (major, minor) = text.split_once(':')?;
    Some(makedev(major.parse().ok()?, minor.parse().ok()?))
}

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

/// One path to a volume.
#[derive(Clone, Debug)]
pub(super) struct Controller {
    dir: PathBuf,
    pub(super) address: Option<SocketAddr>,
}

impl Controller {
    /// Those that are not being deleted already.
    pub(super) fn all(volume: VolumeId, host_nqn: &str) -> Vec<Self> {
        let is_ours = |dir: &PathBuf| {
            attribute(dir, "subsysnqn") == volume_nqn(volume)
                && attribute(dir, "hostnqn") == host_nqn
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
    pub(super) fn connect(volume: VolumeId, host_nqn: &str, address: SocketAddr) -> io::Result<()> {
        let (ip, port, nqn, host_id) = (address.ip(), address.port(), volume_nqn(volume), fingerprint(host_nqn));
        let line =
            format!("transport=tcp,traddr={ip},trsvcid={port},nqn={nqn},hostnqn={host_nqn},hostid={host_id},{OPTIONS}");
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

    pub(super) fn is_live(&self) -> bool {
        attribute(&self.dir, "state") == "live"
    }
}

/// The block device of a volume. The kernel makes it once a path is optimized.
#[derive(Clone, Debug)]
pub(super) struct Namespace {
    dir: PathBuf,
    pub(super) path: PathBuf,
    pub(super) number: u64,
}

impl Namespace {
    /// `None` too while its node in /dev is missing, or is that of another device.
    pub(super) fn find(volume: VolumeId) -> Option<Self> {
        let nqn = volume_nqn(volume);
        let subsystems = children("/sys/class/nvme-subsystem").filter(|dir| attribute(dir, "subsysnqn") == nqn);
        let dir = subsystems.flat_map(children).find(|dir| attribute(dir, "uuid").parse() == Ok(volume))?;
        let (path, number) = (Path::new("/dev").join(dir.file_name()?), parse_device_number(&attribute(&dir, "dev"))?);
        let node = fs::metadata(&path).ok()?;
        (node.file_type().is_block_device() && node.rdev() == number).then_some(Self { dir, path, number })
    }

    pub(super) fn size_bytes(&self) -> u64 {
        attribute(&self.dir, "size").parse::<u64>().unwrap_or(0).saturating_mul(512)
    }

    pub(super) fn set_read_only(&self, is_read_only: bool) -> io::Result<()> {
        if attribute(&self.dir, "ro") == u8::from(is_read_only).to_string() {
            return Ok(());
        }
        let output =
            Command::new("blockdev").arg(if is_read_only { "--setro" } else { "--setrw" }).arg(&self.path).output()?;
        output
            .status
            .success()
            .then_some(())
            .ok_or_else(|| io::Error::other(String::from_utf8_lossy(&output.stderr).trim()))
    }

    fn controller_dirs(&self) -> impl Iterator<Item = PathBuf> {
        self.dir.parent().into_iter().flat_map(children).filter(|dir| dir.join("rescan_controller").exists())
    }

    /// Whether a live path leads to the head.
    pub(super) fn is_served(&self) -> bool {
        let live = self.controller_dirs().filter(|dir| attribute(dir, "state") == "live");
        live.flat_map(children).any(|path| attribute(&path, "ana_state") == "optimized")
    }

    /// For a notice of growth that was missed. A path that is down rescans when it is back.
    pub(super) fn rescan(&self) {
        self.controller_dirs().for_each(|dir| _ = fs::write(dir.join("rescan_controller"), "1"));
    }
}
