//! `varve run probe`: the devices that a worker can offer. It only reads, and opens none that a filter leaves out.
//!
//! A device is opened exclusively, which the kernel refuses while it or a partition of it is mounted or held, in
//! whatever namespace.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use varve_crds::worker_plan::{Offer, Search};
use varve_format::MIN_DEVICE_BYTES;
use varve_probe::{Contents, OpenDevice};
use varve_proto::limits::MAX_DEVICES_PER_NODE;

use super::devices::{Disk, resolve};
use crate::output::Format;

pub(crate) fn probe(search: &str) -> Result<()> {
    let search = serde_json::from_str(search).context("the search cannot be read")?;
    Format::Table.print(&serde_json::Value::Null, &serde_json::to_string(&offers(Path::new("/"), &search))?)
}

/// Whether it has a partition table, if it can be offered.
fn examine(path: &Path, search: &Search) -> Option<bool> {
    let (device, (least, most)) = (OpenDevice::open(path).ok()?, search.choice.size_bytes.unwrap_or((0, u64::MAX)));
    match device.contents().ok().filter(|_| (least.max(MIN_DEVICE_BYTES)..=most).contains(&device.size_bytes()))? {
        Contents::Blank => Some(false),
        contents => (search.choice.may_erase && contents.is_partition_table()).then_some(true),
    }
}

/// The kernel's own name may be another disk's after a reboot, and the draft may be approved after one.
pub(super) fn lasting_name(root: &Path, path: &Path) -> Option<String> {
    let links = fs::read_dir(root.join("dev/disk/by-id")).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut names: Vec<_> = links.filter(|link| link.canonicalize().is_ok_and(|it| it == path)).collect();
    names.sort();
    let is_plain = |name: &String| name.chars().all(|c| c.is_ascii_alphanumeric() || "._:/-".contains(c));
    let text = |name: &PathBuf| Some(format!("/{}", name.strip_prefix(root).ok()?.to_str()?)).filter(is_plain);
    names.iter().chain([&path.to_owned()]).find_map(text)
}

/// By iSCSI or Fibre Channel, and so perhaps another driver's volume that a pod uses raw.
pub(super) fn is_remote(root: &Path, disk: &Disk) -> bool {
    let place =
        root.join("sys/block").join(disk.path.file_name().unwrap_or_default()).canonicalize().unwrap_or_default();
    place.iter().filter_map(|part| part.to_str()).any(|part| part.starts_with("session") || part.starts_with("rport-"))
}

fn offers(root: &Path, search: &Search) -> Vec<Offer> {
    let (disks, choice) = (Disk::all(root), &search.choice);
    let real = |names: &[String]| names.iter().flat_map(|name| resolve(root, &disks, name)).collect::<BTreeSet<_>>();
    let passing = || disks.iter().filter(|disk| disk.passes(choice) && !is_remote(root, disk));
    let mut offers = Vec::new();
    if choice.nvme_only {
        // An address stands for all namespaces of its drive.
        for address in passing().filter_map(|disk| disk.pci_address.clone()).collect::<BTreeSet<_>>() {
            let tables: Option<Vec<_>> =
                resolve(root, &disks, &address).iter().map(|path| examine(path, search)).collect();
            offers.extend(tables.map(|tables| Offer { name: address, is_partitioned: tables.contains(&true) }));
        }
    } else {
        let all = if choice.names.is_empty() {
            passing().map(|disk| disk.path.clone()).collect()
        } else {
            real(&choice.names)
        };
        let offer =
            |path: &PathBuf| Some(Offer { is_partitioned: examine(path, search)?, name: lasting_name(root, path)? });
        offers.extend(all.difference(&real(&search.denied_names)).filter_map(offer));
    }
    offers.truncate(MAX_DEVICES_PER_NODE);
    offers
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, symlink};

    use serde_json::json;

    use super::{super::devices::tests::worker, *};

    #[test]
    fn only_unused_local_drives_that_pass_the_filters_are_offered() {
        let root = worker(&[
            ("nvme0n1", "0000:5e:00.0", ""),
            ("nvme1n1", "0000:5f:00.0", ""),
            ("nvme1n2", "0000:5f:00.0", "XFSB"),
            ("nvme2n1", "traddr=10.0.0.1,trsvcid=4420", ""),
            ("nvme3n1", "0000:60:00.0", ""),
            ("sda", "", "ours"),
            ("sdb", "", ""),
            ("sdc", "", ""),
            ("sdd", "", ""),
            ("sde", "", ""),
        ]);
        let at = |path: &str| root.path().join(path);
        fs::write(at("sys/block/nvme3n1/device/model"), "Fast One").unwrap();
        fs::File::options().write(true).open(at("dev/sdc")).unwrap().write_all_at(b"EFI PART", 512).unwrap();
        fs::create_dir_all(at("dev/disk/by-id"))
            .and_then(|()| symlink("../../sdb", at("dev/disk/by-id/wwn-1")))
            .unwrap();
        fs::rename(at("sys/block/sde"), at("sys/session1"))
            .and_then(|()| symlink("../session1", at("sys/block/sde")))
            .unwrap();
        let _busy = OpenDevice::open(&at("dev/sdd")).unwrap();
        for (search, expected) in [
            (json!({"choice": {"nvmeOnly": true}}), "0000:5e:00.0 0000:60:00.0"),
            (json!({"choice": {"nvmeOnly": true, "allowedAddresses": ["0000:5E:00.0"]}}), "0000:5e:00.0"),
            (json!({"choice": {"nvmeOnly": true, "deniedAddresses": ["0000:5e:00.0"]}}), "0000:60:00.0"),
            (json!({"choice": {"nvmeOnly": true, "model": "Fast"}}), "0000:60:00.0"),
            (json!({"choice": {"nvmeOnly": true, "sizeBytes": [0, MIN_DEVICE_BYTES]}}), ""),
            (json!({"deniedNames": ["/dev/nvme1n1", "/dev/nvme3n1"]}), "/dev/nvme0n1 /dev/disk/by-id/wwn-1"),
            (
                json!({"choice": {"names": ["/dev/sda", "/dev/sdc", "/dev/nvme2n1", "/dev/nvme1n2"], "mayErase": true}}),
                "/dev/sdc!",
            ),
            (json!({"choice": {"names": ["/dev/sdb"]}, "deniedNames": ["/dev/disk/by-id/wwn-1"]}), ""),
        ] {
            let found = offers(root.path(), &serde_json::from_value(search.clone()).unwrap());
            let names: Vec<_> =
                found.iter().map(|it| it.name.clone() + if it.is_partitioned { "!" } else { "" }).collect();
            assert_eq!(names.join(" "), expected, "{search}");
        }
    }
}
