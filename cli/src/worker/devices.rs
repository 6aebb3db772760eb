//! Which of the worker's devices each node gets.
//!
//! Names in /dev change from boot to boot, and a blank disk may be another driver's volume. So only a node that has
//! never joined erases a device or takes one that no name picks, and none ever erases what Varve has written.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use varve_crds::worker_plan::{DeviceChoice, WorkerPlan, is_pci_address};
use varve_format::MIN_DEVICE_BYTES;
use varve_probe::{Contents, OpenDevice};
use varve_types::ClusterId;

use crate::label;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Chosen {
    pub(super) path: PathBuf,
    pub(super) erase: bool,
}

/// A whole disk that is attached to the worker itself.
pub(super) struct Disk {
    pub(super) path: PathBuf,
    pub(super) size_bytes: u64,
    pub(super) model: String,
    /// Set for an NVMe drive.
    pub(super) pci_address: Option<String>,
}

impl Disk {
    pub(super) fn all(root: &Path) -> Vec<Self> {
        let describe = |entry: fs::DirEntry| {
            let (dir, name) = (entry.path(), entry.file_name());
            let text = |file: &str| fs::read_to_string(dir.join(file)).unwrap_or_default().trim().to_owned();
            // With native multipath, the device above a namespace is its subsystem, which has the controllers.
            let mut controllers =
                fs::read_dir(dir.join("device")).ok()?.flatten().map(|it| it.path()).chain([dir.join("device")]);
            let address =
                |controller: PathBuf| Some(fs::read_to_string(controller.join("address")).ok()?.trim().to_owned());
            let pci_address = controllers.find_map(|it| address(it).filter(|address| is_pci_address(address)));
            let is_nvme = name.to_string_lossy().starts_with("nvme");
            // An NVMe device with no PCI address is a volume from the network, and may well be Varve's own.
            let is_fit =
                is_nvme == pci_address.is_some() && ["removable", "ro", "hidden"].iter().all(|flag| text(flag) != "1");
            let size_bytes = text("size").parse::<u64>().ok().filter(|_| is_fit)?.saturating_mul(512);
            Some(Self { path: root.join("dev").join(name), size_bytes, model: text("device/model"), pci_address })
        };
        let mut disks: Vec<_> =
            fs::read_dir(root.join("sys/block")).into_iter().flatten().flatten().filter_map(describe).collect();
        disks.sort_by(|a, b| a.path.cmp(&b.path));
        disks
    }

    fn is_at(&self, address: &str) -> bool {
        self.pci_address.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(address))
    }

    pub(super) fn passes(&self, choice: &DeviceChoice) -> bool {
        let (least, most) = choice.size_bytes.unwrap_or((0, u64::MAX));
        (self.pci_address.is_some() || !choice.nvme_only)
            && (choice.allowed_addresses.is_empty() || choice.allowed_addresses.iter().any(|it| self.is_at(it)))
            && !choice.denied_addresses.iter().any(|it| self.is_at(it))
            && choice.model.as_ref().is_none_or(|model| self.model.contains(model))
            && (least.max(MIN_DEVICE_BYTES)..=most).contains(&self.size_bytes)
    }
}

/// What tells this disk from any that had or will have its name. Before Linux 5.15 that holds only across boots.
pub(super) fn attachment(root: &Path, path: &Path) -> String {
    let (text, name) =
        (|file: PathBuf| fs::read_to_string(file).unwrap_or_default(), path.file_name().unwrap_or_default());
    let (boot, number) =
        (text(root.join("proc/sys/kernel/random/boot_id")), text(root.join("sys/block").join(name).join("diskseq")));
    format!("{}/{}/{}", boot.trim(), name.display(), number.trim())
}

/// The real paths of the local devices that have that name or PCI address.
pub(super) fn resolve(root: &Path, disks: &[Disk], name: &str) -> Vec<PathBuf> {
    if is_pci_address(name) {
        return disks.iter().filter(|disk| disk.is_at(name)).map(|disk| disk.path.clone()).collect();
    }
    let path = root.join("dev").join(name.strip_prefix("/dev/").unwrap_or(name)).canonicalize();
    path.into_iter().filter(|path| !is_from_the_network(disks, path)).collect()
}

/// A pod's volume may be given the very name of a drive that is missing. A partition goes by its namespace.
fn is_from_the_network(disks: &[Disk], path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let namespace = name.split('p').next().unwrap_or_default();
    name.starts_with("nvme") && !disks.iter().any(|disk| disk.path.ends_with(namespace))
}

#[derive(PartialEq, Eq)]
enum Mark {
    None,
    Ours,
    /// Of another cluster, of a newer release, partly overwritten, or not readable now.
    Other,
}

fn is_blank(path: &Path) -> bool {
    OpenDevice::open(path).and_then(|device| device.contents()).is_ok_and(|contents| contents == Contents::Blank)
}

pub(super) struct Chooser {
    root: PathBuf,
    cluster: ClusterId,
    disks: Vec<Disk>,
    /// The real paths of those that a node has, or that another node names.
    taken: BTreeSet<PathBuf>,
    named: BTreeSet<PathBuf>,
}

impl Chooser {
    /// `root` is where `dev` and `sys` are, and `taken` what the other nodes have.
    pub(super) fn new(root: &Path, plan: &WorkerPlan, taken: BTreeSet<PathBuf>) -> Result<Self> {
        let cluster = plan.cluster_id.parse().context("the plan names no cluster")?;
        let mut chooser = Self { root: root.into(), cluster, disks: Disk::all(root), taken, named: BTreeSet::new() };
        let names = plan.nodes.iter().flat_map(|node| node.devices.names.iter().chain(&node.devices.added));
        chooser.named = names.flat_map(|name| chooser.resolve(name)).collect();
        Ok(chooser)
    }

    fn resolve(&self, name: &str) -> Vec<PathBuf> {
        resolve(&self.root, &self.disks, name)
    }

    fn mark(&self, path: &Path) -> Mark {
        match label::read(path) {
            Ok(label) if label.cluster == self.cluster => Mark::Ours,
            Err(error) if error.is_absent() => Mark::None,
            _ => Mark::Other,
        }
    }

    pub(super) fn choose(&mut self, choice: &DeviceChoice, is_new: bool) -> Result<Vec<Chosen>> {
        let (mut chosen, mut is_short) = (Vec::new(), false);
        for name in &choice.names {
            let paths = self.resolve(name);
            ensure!(!is_new || !paths.is_empty(), "this worker has no local device {name}");
            is_short |= paths.is_empty();
            for path in paths {
                let mark = self.mark(&path);
                if is_new || mark == Mark::Ours || is_blank(&path) {
                    is_short |= !is_new && mark != Mark::Ours;
                    chosen.push(Chosen { erase: is_new && choice.may_erase && mark == Mark::None, path });
                } else {
                    tracing::warn!("leaving {name} alone: it is no longer the device that this node had");
                    is_short = true;
                }
            }
        }
        let is_in_place = |name: &String| self.resolve(name).iter().any(|path| self.mark(path) == Mark::Ours);
        is_short |= !is_new && !choice.added.iter().all(is_in_place);
        // A device whose name has changed is found by its label.
        let is_candidate =
            |disk: &&Disk| is_short || choice.names.is_empty() && choice.picked.is_none() && disk.passes(choice);
        for disk in self.disks.iter().filter(|disk| !self.named.contains(&disk.path)).filter(is_candidate) {
            if self.mark(&disk.path) == Mark::Ours || is_new && is_blank(&disk.path) {
                chosen.push(Chosen { path: disk.path.clone(), erase: false });
            }
        }
        for path in choice.added.iter().flat_map(|name| self.resolve(name)) {
            let is_picked = choice.picked.as_ref().is_none_or(|all| all.contains(&attachment(&self.root, &path)));
            if path.starts_with(self.root.join("dev"))
                && (self.mark(&path) == Mark::Ours || is_picked && is_blank(&path))
            {
                chosen.push(Chosen { path, erase: false });
            }
        }
        chosen.retain(|device| self.taken.insert(device.path.clone()));
        match (chosen.is_empty(), is_new) {
            (true, true) => bail!("this worker has no blank, unused device that passes the node's filters"),
            (true, false) => bail!("this worker has none of the node's devices any more"),
            (false, _) => Ok(chosen),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::{fs::File, os::unix::fs::FileExt};

    use varve_crds::worker_plan::NodePlan;
    use varve_format::{Label, SUPERBLOCK_OFFSETS, Superblock};
    use varve_types::{DeviceId, NodeId};

    use super::*;

    const OURS: ClusterId = ClusterId::from_bytes([1; 16]);

    /// Each disk is a name, an NVMe controller's address, and what it holds.
    pub(in crate::worker) fn worker(disks: &[(&str, &str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("dev")).unwrap();
        for (name, address, holds) in disks {
            let (dir, size_bytes) = (root.path().join("sys/block").join(name), 2 * MIN_DEVICE_BYTES);
            fs::create_dir_all(dir.join("device")).unwrap();
            fs::write(dir.join("size"), (size_bytes / 512).to_string()).unwrap();
            fs::write(dir.join("device/address"), address).unwrap();
            let label = |cluster| Label { cluster, node: NodeId::random(), device: DeviceId::random() };
            let start = match *holds {
                "ours" => Superblock::plan(label(OURS), size_bytes, 1).unwrap().encode().to_vec(),
                "other" => Superblock::plan(label(ClusterId::random()), size_bytes, 1).unwrap().encode().to_vec(),
                text => text.into(),
            };
            let file = File::create(root.path().join("dev").join(name)).unwrap();
            file.set_len(size_bytes).and_then(|()| file.write_all_at(&start, 0)).unwrap();
        }
        root
    }

    /// The names, each with a `!` if it is to be erased.
    fn chosen(root: &Path, devices: DeviceChoice, is_new: bool) -> Option<String> {
        let nodes = vec![NodePlan { devices: devices.clone(), ..NodePlan::default() }];
        let mut chooser = Chooser::new(
            root,
            &WorkerPlan { cluster_id: OURS.to_string(), nodes, ..WorkerPlan::default() },
            BTreeSet::new(),
        )
        .unwrap();
        let name =
            |it: &Chosen| format!("{}{}", it.path.file_name().unwrap().display(), if it.erase { "!" } else { "" });
        Some(chooser.choose(&devices, is_new).ok()?.iter().map(name).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_device_that_cannot_be_read_or_was_formatted_since_is_neither_ours_nor_erased() {
        let root = worker(&[("sda", "", "ours"), ("sdb", "", "ours")]);
        let [damaged, reused] = ["sda", "sdb"].map(|name| root.path().join("dev").join(name));
        for (path, start) in [(&damaged, b"...."), (&reused, b"XFSB")] {
            let (file, mut copy) = (File::options().read(true).write(true).open(path).unwrap(), [0; 4096]);
            file.read_exact_at(&mut copy, 0).unwrap();
            file.write_all_at(&copy, SUPERBLOCK_OFFSETS[1]).and_then(|()| file.write_all_at(start, 0)).unwrap();
        }
        assert_eq!(chosen(root.path(), DeviceChoice::default(), false).as_deref(), Some("sda"));

        // Every read of a folder fails.
        fs::create_dir(root.path().join("dev/sdc")).unwrap();
        let named = DeviceChoice { names: vec!["sdb".into(), "sdc".into()], may_erase: true, ..Default::default() };
        assert_eq!(chosen(root.path(), named, true).as_deref(), Some("sdb sdc"));
    }

    #[test]
    fn only_a_new_node_erases_or_takes_what_no_name_picks_and_never_what_varve_has_written() {
        let root = worker(&[
            ("nvme0n1", "0000:5e:00.0", ""),
            ("nvme1n1", "0000:5f:00.0", "XFSB"),
            ("nvme2n1", "traddr=10.0.0.1,trsvcid=4420", ""),
            ("sda", "", "XFSB"),
            ("sdb", "", "ours"),
            ("sdc", "", "other"),
            ("sdd", "", ""),
        ]);
        let named = |names: &str| DeviceChoice {
            names: names.split(' ').map(Into::into).collect(),
            may_erase: true,
            ..Default::default()
        };
        let picked = |attachments: [&str; 2]| DeviceChoice {
            added: vec!["sda".into(), "sdd".into()],
            picked: Some(attachments.map(Into::into).into()),
            ..Default::default()
        };
        let nvme = DeviceChoice { nvme_only: true, may_erase: true, ..Default::default() };
        for (choice, is_new, expected) in [
            (named("sda /dev/sdc sdb"), true, Some("sda! sdc sdb")),
            (named("0000:5F:00.0"), true, Some("nvme1n1!")),
            (named("sda absent"), true, None),
            (named("nvme1n1"), true, Some("nvme1n1!")),
            (named("/dev/nvme2n1"), true, None),
            (named("nvme2n1"), false, Some("sdb")),
            (named("sda"), false, Some("sdb")),
            (named("sdb absent"), false, Some("sdb")),
            (
                DeviceChoice { added: vec!["sda".into(), "0000:5e:00.0".into()], ..named("sdb") },
                false,
                Some("sdb nvme0n1"),
            ),
            (DeviceChoice { added: vec!["absent".into()], ..named("sdd") }, false, Some("sdd sdb")),
            (picked(["/sda/", "/sdd/"]), true, Some("sdd")),
            (picked(["earlier-boot/sdd/", "/sdd/7"]), false, Some("sdb")),
            (nvme.clone(), true, Some("nvme0n1")),
            (nvme.clone(), false, None),
            (DeviceChoice { denied_addresses: vec!["0000:5e:00.0".into()], ..nvme }, true, None),
            (DeviceChoice::default(), true, Some("nvme0n1 sdb sdd")),
            (DeviceChoice::default(), false, Some("sdb")),
        ] {
            assert_eq!(chosen(root.path(), choice.clone(), is_new).as_deref(), expected, "{choice:?}");
        }
    }
}
