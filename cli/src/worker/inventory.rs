//! `varve run inventory`: keeps a BlockDevice for each of the worker's disks. It only reads them.
//!
//! sysfs is looked at often, and a disk itself only when that shows a change, or ever more rarely.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use varve_crds::{
    BlockDevice,
    block_device::{BlockDeviceSpec, DeviceType, LABEL_PREFIX},
    common::{Labels, quantity},
    names::fingerprint,
};
use varve_format::MIN_DEVICE_BYTES;
use varve_probe::{Contents, OpenDevice};
use varve_proto::stop::stop_signal;

use super::{
    devices::{Disk, attachment},
    probe::{is_remote, lasting_name},
};

const LOOK_INTERVAL: Duration = Duration::from_secs(3);
/// The pause between two readings of a disk doubles up to this. The objects are written afresh as often.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Its value stands for the worker, whose name may be too long for a label.
const WORKER_LABEL: &str = "varve.io/worker";
const HOSTNAME: &str = "kubernetes.io/hostname";

/// A disk as sysfs shows it.
#[derive(Clone, PartialEq)]
struct Sighting {
    /// What stays the same through a reboot, as far as anything does.
    identity: String,
    path: PathBuf,
    spec: BlockDeviceSpec,
    /// Its counts of writes and of discards.
    activity: String,
}

struct Known {
    sighting: Sighting,
    spec: BlockDeviceSpec,
    /// Whether it could be opened. Writes to one that is in use are no news.
    is_unused: bool,
    read_at: Instant,
    pause: Duration,
}

fn sight(root: &Path, dir: &Path, disks: &[Disk], worker: &str) -> Option<Sighting> {
    let text =
        |file: &str| Some(fs::read_to_string(dir.join(file)).ok()?.trim().to_owned()).filter(|it| !it.is_empty());
    let (path, backing) = (root.join("dev").join(dir.file_name()?), text("loop/backing_file"));
    let (r#type, size_bytes, model) =
        match (disks.iter().find(|disk| disk.path == path && !is_remote(root, disk)), &backing) {
            (Some(disk), _) => {
                (DeviceType::Disk, disk.size_bytes, Some(disk.model.clone()).filter(|it| !it.is_empty()))
            }
            // The kubelet puts one on each raw volume of a pod.
            (None, Some(file)) if !file.starts_with("/dev/") && !file.contains("/volumeDevices/") => {
                (DeviceType::Loop, text("size")?.parse::<u64>().ok()?.saturating_mul(512), None)
            }
            _ => return None,
        };
    let (serial, wwn) =
        (text("serial").or_else(|| text("device/serial")), text("wwid").or_else(|| text("device/wwid")));
    let name = lasting_name(root, &path).filter(|_| path.exists())?;
    let identity = format!(
        "{worker} {name} {}",
        [&wwn, &serial, &backing].into_iter().flatten().next().map_or("", String::as_str)
    );
    let counts = text("stat").unwrap_or_default();
    let activity = counts
        .split_whitespace()
        .enumerate()
        .filter(|(index, _)| [4, 11].contains(index))
        .map(|(_, count)| count)
        .collect();
    let rotational = text("queue/rotational").as_deref() == Some("1");
    let spec = BlockDeviceSpec {
        node_name: worker.into(),
        path: name,
        attachment: attachment(root, &path),
        r#type,
        size_bytes,
        model,
        serial,
        wwn,
        rotational,
        ..Default::default()
    };
    Some(Sighting { identity, path, spec, activity })
}

/// With whether nothing uses it.
fn examine(Sighting { path, spec, .. }: &Sighting) -> (BlockDeviceSpec, bool) {
    if let Ok(label) = crate::label::read(path) {
        let (obstacle, cluster_id) = (Some("it is a device of Varve's".into()), Some(label.cluster.to_string()));
        return (BlockDeviceSpec { obstacle, cluster_id, ..spec.clone() }, false);
    }
    let contents = OpenDevice::open_to_read(path).and_then(|device| device.contents());
    let obstacle = match &contents {
        Err(error) => Some(format!("it {}", error.cause)),
        Ok(Contents::Foreign(what)) => Some(format!("it holds {what}")),
        Ok(Contents::Blank) => (spec.size_bytes < MIN_DEVICE_BYTES).then(|| "it is too small".into()),
    };
    (BlockDeviceSpec { consumable: obstacle.is_none(), obstacle, ..spec.clone() }, contents.is_ok())
}

/// By the names of their objects.
fn survey(root: &Path, worker: &str, mut before: BTreeMap<String, Known>) -> BTreeMap<String, Known> {
    let (disks, dirs) = (Disk::all(root), fs::read_dir(root.join("sys/block")).into_iter().flatten().flatten());
    let update = |sighting: Sighting| {
        let name = format!("dev-{}", fingerprint(&sighting.identity).simple());
        let is_same = |it: &Known| {
            it.sighting.spec == sighting.spec && (!it.is_unused || it.sighting.activity == sighting.activity)
        };
        let known = match before.remove(&name).filter(is_same) {
            Some(known) if known.read_at.elapsed() < known.pause => known,
            earlier => {
                let (spec, is_unused) = examine(&sighting);
                let pause =
                    earlier.filter(|it| it.spec == spec).map_or(LOOK_INTERVAL, |it| LONGEST_PAUSE.min(2 * it.pause));
                Known { sighting, spec, is_unused, read_at: Instant::now(), pause }
            }
        };
        (name, known)
    };
    dirs.filter_map(|entry| sight(root, &entry.path(), &disks, worker)).map(update).collect()
}

/// As much of it as a label can hold.
fn label_value(text: &str) -> String {
    let plain: String =
        text.chars().map(|c| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '-' }).take(63).collect();
    plain.trim_matches(|c: char| !c.is_ascii_alphanumeric()).into()
}

fn labels(name: &str, spec: &BlockDeviceSpec, node: &Node) -> Labels {
    let described = [
        ("type", Some(format!("{:?}", spec.r#type).to_lowercase())),
        ("size", Some(quantity(spec.size_bytes).0)),
        ("model", spec.model.clone()),
        ("serial", spec.serial.clone()),
        ("wwn", spec.wwn.clone()),
        ("rota", Some(spec.rotational.to_string())),
    ];
    let described =
        described.into_iter().filter_map(|(key, value)| Some((format!("{LABEL_PREFIX}{key}"), label_value(&value?))));
    let hostname = node.labels().get(HOSTNAME).cloned().unwrap_or_else(|| label_value(&spec.node_name));
    let own = [
        (HOSTNAME, hostname),
        ("kubernetes.io/metadata.name", name.into()),
        (WORKER_LABEL, fingerprint(&spec.node_name).simple().to_string()),
    ];
    described.chain(own.map(|(key, value)| (key.into(), value))).collect()
}

async fn publish(client: &kube::Client, worker: &str, wanted: &BTreeMap<String, BlockDeviceSpec>) -> kube::Result<()> {
    let (api, node) = (Api::<BlockDevice>::all(client.clone()), Api::<Node>::all(client.clone()).get(worker).await?);
    let present = api
        .list(&ListParams::default().labels(&format!("{WORKER_LABEL}={}", fingerprint(worker).simple())))
        .await?
        .items;
    for (name, spec) in
        wanted.iter().filter(|(name, spec)| !present.iter().any(|it| it.name_any() == **name && it.spec == **spec))
    {
        let mut device = BlockDevice::new(name, spec.clone());
        (device.metadata.labels, device.metadata.owner_references) =
            (Some(labels(name, spec, &node)), node.owner_ref(&()).map(|it| vec![it]));
        api.patch(name, &PatchParams::apply("varve-inventory").force(), &Patch::Apply(device)).await?;
        tracing::info!(path = spec.path, consumable = spec.consumable, obstacle = spec.obstacle, "reported");
    }
    for gone in present.iter().filter(|it| !wanted.contains_key(&it.name_any())) {
        api.delete_opt(&gone.name_any(), &DeleteParams::default()).await?;
    }
    Ok(())
}

/// Blocks until SIGTERM or SIGINT.
pub(crate) fn run(worker: &str) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut stop = stop_signal()?;
        let client = kube::Client::try_default().await.context("cannot reach Kubernetes")?;
        let (mut known, mut published) = (BTreeMap::new(), None);
        loop {
            known = survey(Path::new("/"), worker, known);
            let wanted: BTreeMap<_, _> = known.iter().map(|(name, it)| (name.clone(), it.spec.clone())).collect();
            if !published
                .as_ref()
                .is_some_and(|(specs, at): &(_, Instant)| *specs == wanted && at.elapsed() < LONGEST_PAUSE)
            {
                let outcome = publish(&client, worker, &wanted)
                    .await
                    .inspect_err(|error| tracing::warn!("cannot report the disks: {error}"));
                published = outcome.is_ok().then(|| (wanted, Instant::now()));
            }
            if tokio::time::timeout(LOOK_INTERVAL, &mut stop).await.is_ok() {
                return Ok(());
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::{super::devices::tests::worker, *};

    #[test]
    fn only_blank_local_disks_that_nothing_uses_are_consumable() {
        let root = worker(&[
            ("loop0", "", ""),
            ("loop1", "", ""),
            ("nvme0n1", "traddr=10.0.0.1,trsvcid=4420", ""),
            ("sda", "", ""),
            ("sdb", "", "XFSB"),
            ("sdc", "", "ours"),
            ("sdd", "", ""),
        ]);
        let at = |path: &str| root.path().join(path);
        for (name, file) in
            [("loop0", "/srv/disk.img"), ("loop1", "/var/lib/kubelet/plugins/csi/volumeDevices/pv/dev/pod")]
        {
            let dir = at("sys/block").join(name);
            fs::remove_dir_all(dir.join("device")).and(fs::create_dir(dir.join("loop"))).unwrap();
            fs::write(dir.join("loop/backing_file"), file).unwrap();
        }
        let shown = |known: &BTreeMap<String, Known>| {
            let mut lines: Vec<_> = known
                .values()
                .map(|it| format!("{} {}", it.spec.path, it.spec.obstacle.as_deref().unwrap_or("free")))
                .collect();
            lines.sort();
            lines.join("; ")
        };
        let _busy = OpenDevice::open(&at("dev/sdd")).unwrap();
        let first = survey(root.path(), "w", BTreeMap::new());
        let rest = "/dev/sdb it holds an XFS filesystem; /dev/sdc it is a device of Varve's; /dev/sdd it is locked by another process";
        assert_eq!(shown(&first), format!("/dev/loop0 free; /dev/sda free; {rest}"));

        fs::File::options().write(true).open(at("dev/sda")).unwrap().write_all_at(b"LABELONE", 512).unwrap();
        fs::write(at("sys/block/sda/stat"), "0 0 0 0 1 0 0 0 0 0 0 0").unwrap();
        assert!(shown(&survey(root.path(), "w", first)).contains("/dev/sda it holds an LVM physical volume"));
        assert_eq!(label_value(" Samsung SSD (980) "), "Samsung-SSD--980");
    }
}
