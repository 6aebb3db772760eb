//! A staged volume as a pod has it: bound into the pod's folder, grown, and measured.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::MetadataExt,
    path::Path,
    time::Duration,
};

use nix::sys::statvfs::{FsFlags, statvfs};
use tokio::time::{Instant, sleep};
use tonic::Status;
use varve_types::VolumeId;

use super::{
    blocking,
    device::Device,
    fabrics::Namespace,
    failed, filesystem,
    mounts::{self, Mount},
    vdo,
};
use crate::{
    capability::{Access, Filesystem, Form},
    handle::identity_of,
    reduction::vdo_inner,
    required, signed,
    v1::{self, volume_usage::Unit},
};

const GROWTH_DEADLINE: Duration = Duration::from_secs(30);
const RESCAN_INTERVAL: Duration = Duration::from_millis(250);

/// The device that pods get.
pub(super) fn top_device(volume: VolumeId) -> Option<Device> {
    let Namespace(below) = Namespace::find(volume)?;
    // A dm-vdo may be left on a device that was taken away by force.
    vdo::find(volume).map_or(Some(below.clone()), |top| top.is_above(&below).then_some(top))
}

/// Also if that cannot be told.
pub(super) fn is_in_use(device: &Device) -> bool {
    device.holders().next().is_some()
        || !mounts::Mount::all().is_ok_and(|all| !all.iter().any(|it| leads_to(it, device)))
}

fn mount_at(point: &Path) -> Result<Option<Mount>, Status> {
    mounts::at(point).map_err(failed("read the mount table"))
}

/// Whether it is the volume's filesystem, or its device node.
fn leads_to(mount: &Mount, device: &Device) -> bool {
    mount.device == device.number || is_node_of(mount, device)
}

/// Other mounts are not looked at, since a filesystem that is waiting for its server would hold that up.
fn is_node_of(mount: &Mount, device: &Device) -> bool {
    mount.filesystem.ends_with("tmpfs") && fs::metadata(&mount.point).is_ok_and(|node| node.rdev() == device.number)
}

pub(super) fn publish(request: v1::NodePublishVolumeRequest) -> Result<v1::NodePublishVolumeResponse, Status> {
    required("volume_id", &request.volume_id)?;
    let target = Path::new(required("target_path", &request.target_path)?);
    let access = Access::parse(request.volume_capability.as_ref())?;
    let staging = Path::new(required("staging_target_path", &request.staging_target_path)?);
    let not_staged = || Status::failed_precondition("the volume is not staged on this worker");
    let volume = identity_of(&request.volume_id)?;
    // For a shared filesystem, it is the number that NFS has made up for it.
    let (device, number) = match access.is_exported {
        true => (None, mount_at(staging)?.filter(Mount::is_nfs).ok_or_else(not_staged)?.device),
        false => top_device(volume).map(|device| (Some(device.clone()), device.number)).ok_or_else(not_staged)?,
    };
    let raw = device.filter(|_| access.form == Form::Block);
    let is_read_only = request.readonly || access.is_read_only();
    if let Some(device) = &raw {
        // A read-only mount of a device node lets writes through. The device's own flag holds for all its pods, so it is
        // set only for the first. Beside a writer, a reader is held back by the kubelet's rule in its cgroup.
        let mounts = mounts::Mount::all().map_err(failed("read the mount table"))?;
        if !is_read_only || !mounts.iter().any(|mount| is_node_of(mount, device)) {
            device.set_read_only(is_read_only).map_err(failed("set whether the device is read-only"))?;
        }
    }
    match mount_at(target)? {
        Some(mount) if mount.device == number || raw.as_ref().is_some_and(|it| is_node_of(&mount, it)) => {}
        Some(_) => return Err(Status::already_exists(format!("another device is mounted at {}", target.display()))),
        None => {
            let (source, made) = match &raw {
                Some(device) => (&*device.path, File::options().append(true).create(true).open(target).map(drop)),
                // Binding the bare folder would put the pod's data on the worker's own disk.
                None if mount_at(staging)?.is_none_or(|it| it.device != number) => return Err(not_staged()),
                None => (staging, fs::create_dir_all(target)),
            };
            made.and_then(|()| mounts::bind(source, target)).map_err(failed(format!("mount {}", target.display())))?;
        }
    }
    if is_read_only {
        mounts::make_read_only(target).map_err(failed(format!("make {} read-only", target.display())))?;
    }
    Ok(v1::NodePublishVolumeResponse {})
}

pub(super) fn unpublish(request: v1::NodeUnpublishVolumeRequest) -> Result<v1::NodeUnpublishVolumeResponse, Status> {
    required("volume_id", &request.volume_id)?;
    let target = Path::new(required("target_path", &request.target_path)?);
    mounts::unmount(target).map_err(failed(format!("unmount {}", target.display())))?;
    match if target.is_dir() { fs::remove_dir(target) } else { fs::remove_file(target) } {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(failed(format!("remove {}", target.display()))(error)),
        _ => Ok(v1::NodeUnpublishVolumeResponse {}),
    }
}

/// The mount at `path`, and the volume's device unless that has gone from under it.
fn locate(volume_id: &str, path: &str) -> Result<(Mount, Option<Device>), Status> {
    required("volume_id", volume_id)?;
    let path = Path::new(required("volume_path", path)?);
    let device = top_device(identity_of(volume_id)?);
    let mount =
        mount_at(path)?.filter(|mount| mount.is_nfs() || device.as_ref().is_none_or(|device| leads_to(mount, device)));
    Ok((mount.ok_or_else(|| Status::not_found(format!("the volume is not mounted at {}", path.display())))?, device))
}

pub(super) async fn expand(request: v1::NodeExpandVolumeRequest) -> Result<v1::NodeExpandVolumeResponse, Status> {
    let wanted = request.capacity_range.unwrap_or_default().required_bytes;
    let id = request.volume_id.clone();
    let (mount, device) = blocking(move || locate(&request.volume_id, &request.volume_path)).await?;
    if mount.is_nfs() {
        // Its server has grown it.
        return Ok(v1::NodeExpandVolumeResponse { capacity_bytes: wanted });
    }
    let volume = identity_of(&id)?;
    let (device, namespace) =
        device.zip(Namespace::find(volume)).ok_or_else(|| Status::not_found("the volume's device is gone"))?;
    let (deadline, has_vdo) = (Instant::now() + GROWTH_DEADLINE, device.number != namespace.0.number);
    while signed(if has_vdo { vdo_inner(namespace.0.size_bytes()) } else { device.size_bytes() }) < wanted {
        if Instant::now() > deadline {
            return Err(Status::unavailable(format!("the device still has {} bytes", device.size_bytes())));
        }
        namespace.rescan();
        sleep(RESCAN_INTERVAL).await;
    }
    if has_vdo {
        vdo::grow(volume, &namespace.0, &device).await?;
    }
    if mount.device == device.number {
        let filesystem = Filesystem::parse(&mount.filesystem).map_err(Status::failed_precondition)?;
        // The pod's own mount may be read-only.
        let all = mounts::Mount::all().map_err(failed("read the mount table"))?;
        let writable = all.into_iter().find(|other| other.device == mount.device && !other.is_read_only);
        filesystem::grow(filesystem, &device.path, &writable.unwrap_or(mount).point).await?;
    }
    Ok(v1::NodeExpandVolumeResponse { capacity_bytes: signed(device.size_bytes()) })
}

pub(super) fn stats(request: v1::NodeGetVolumeStatsRequest) -> Result<v1::NodeGetVolumeStatsResponse, Status> {
    let (mount, device) = locate(&request.volume_id, &request.volume_path)?;
    let namespace = Namespace::find(identity_of(&request.volume_id)?).filter(|_| !mount.is_nfs());
    let usage = |unit: Unit, total, free, available| v1::VolumeUsage {
        unit: unit.into(),
        total: signed(total),
        used: signed(u64::saturating_sub(total, free)),
        available: signed(available),
    };
    let (usage, trouble) = match &device {
        None if !mount.is_nfs() => {
            (Vec::new(), Some("its device is gone: it was detached by force, so restart the pod".to_owned()))
        }
        Some(it) if it.number != mount.device && !mount.is_nfs() => {
            (vec![usage(Unit::Bytes, it.size_bytes(), it.size_bytes(), 0)], None)
        }
        _ => match statvfs(&mount.point) {
            Err(error) => (Vec::new(), Some(format!("its filesystem fails: {error}"))),
            Ok(it) => {
                let bytes = |blocks: u64| blocks.saturating_mul(it.fragment_size());
                let space =
                    usage(Unit::Bytes, bytes(it.blocks()), bytes(it.blocks_free()), bytes(it.blocks_available()));
                let has_stopped = it.flags().contains(FsFlags::ST_RDONLY) && !mount.is_read_only;
                let trouble = has_stopped.then(|| "its filesystem has turned read-only after an error".into());
                (vec![space, usage(Unit::Inodes, it.files(), it.files_free(), it.files_available())], trouble)
            }
        },
    };
    let unserved =
        namespace.is_some_and(|it| !it.is_served()).then(|| "no path leads to its head, so I/O waits".into());
    let trouble = trouble.or(unserved);
    let condition =
        v1::VolumeCondition { abnormal: trouble.is_some(), message: trouble.unwrap_or("it is served".into()) };
    Ok(v1::NodeGetVolumeStatsResponse { usage, volume_condition: Some(condition) })
}
