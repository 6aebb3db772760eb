//! Mounting an export, and giving the kernel a way straight to its volume.
//!
//! Without that way, or whenever it fails, the kernel sends the same I/O to the server.

use std::{
    fs::{self, File},
    io::{self, Write},
    net::{IpAddr, SocketAddr},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};
use tonic::Status;
use varve_crds::{
    NFSExport,
    names::fingerprint,
    nfs_export::{NFS_PORT, Phase, is_server_nqn, name_for},
};
use varve_proto::names::is_nqn_of;
use varve_types::VolumeId;

use super::{Sharing, ioctls, kernel_has_layouts};
use crate::{
    Handle,
    capability::Form,
    from_kubernetes,
    node::{
        blocking,
        device::children,
        fabrics::{self, Controller, Namespace},
        failed, filesystem, mounts,
        stage::Staging,
    },
};

/// Where the kernel looks for the device of a layout. udev names a namespace that has a UUID otherwise.
const LINKS: &str = "/dev/disk/by-id";
const LINK_PREFIX: &str = "nvme-eui.";
/// I/O waits for as long as there is no server. A silent connection is given up after 15 s.
const OPTIONS: &str = "vers=4.1,hard,timeo=50,retrans=2";
/// Each is within the two minutes that the kubelet waits.
const EXPORT_DEADLINE: Duration = Duration::from_secs(45);
const PROBE_DEADLINE: Duration = Duration::from_secs(60);
/// Without a path. Then the kernel sends the I/O to the server, well within its lease.
const PATIENCE: Duration = Duration::from_secs(5);
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// The kernel writes to whatever this leads to. So it keeps the device open, and no other volume can get that name.
pub(super) struct Link {
    path: PathBuf,
    _device: File,
}

impl Drop for Link {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

fn link_path(volume: VolumeId) -> PathBuf {
    Path::new(LINKS).join(format!("{LINK_PREFIX}{}", volume.0.simple()))
}

/// If the volume is used through layouts. A write that outwaited its lease could land on another file's blocks.
pub(in crate::node) fn limit_patience(volume: VolumeId) {
    if link_path(volume).is_symlink() {
        let paths = Controller::of_hosts(|nqn| is_nqn_of(nqn, volume), |host| !is_server_nqn(host));
        paths.iter().for_each(|path| path.fail_io_after(PATIENCE));
    }
}

/// Those of an earlier process. Only ours have an absolute target.
pub(super) fn remove_old_links() {
    let is_ours = |link: &PathBuf| {
        link.file_name().is_some_and(|name| name.to_string_lossy().starts_with(LINK_PREFIX))
            && link.read_link().is_ok_and(|target| target.is_absolute())
    };
    children(LINKS).filter(is_ours).for_each(|link| _ = fs::remove_file(link));
}

/// As the mount table has it.
fn source(export: &NFSExport) -> Option<(IpAddr, String)> {
    let ip = export.status.as_ref()?.service_address.as_ref()?.parse().ok()?;
    let with_port = SocketAddr::new(ip, 0).to_string();
    Some((ip, format!("{}/", with_port.strip_suffix('0')?)))
}

/// The kernel opens the device as the process that first needs it, and a pod may not. So this is the first.
fn probe(point: &Path, worker: &str) -> io::Result<()> {
    let path = point.join(format!(".varve-probe-{:.8}", fingerprint(worker).simple().to_string()));
    _ = fs::remove_file(&path);
    let written =
        File::create_new(&path).and_then(|mut file| file.write_all(&[0; 4096]).and_then(|()| file.sync_all()));
    written.and(fs::remove_file(&path))
}

impl Sharing {
    pub(in crate::node) async fn stage(&self, staging: &Staging<'_>) -> Result<(), Status> {
        match mounts::at(staging.point).map_err(failed("read the mount table"))? {
            Some(mount) if mount.is_nfs() => return Ok(()),
            Some(_) => {
                return Err(Status::already_exists(format!("a device is mounted at {}", staging.point.display())));
            }
            None => {}
        }
        let export = self.await_export(staging.volume).await?;
        let (ip, source) = source(&export).ok_or_else(|| Status::unavailable("its export has no address"))?;
        let turn = self.worker.turns.take(&staging.volume.to_string()).await?;
        let is_direct = !staging.access.is_read_only() && self.link(&export).await;
        if let Some(Namespace(device)) = Namespace::find(staging.volume).filter(|_| is_direct) {
            _ = blocking(move || ioctls::withdraw(&device.path)).await;
        }
        // This worker may have to become the server before the mount can end.
        drop(turn);
        let protocol = if ip.is_ipv4() { "tcp" } else { "tcp6" };
        let mut options = vec![format!("{OPTIONS},proto={protocol},addr={ip},port={NFS_PORT}")];
        if let Form::Mount { options: own, .. } = &staging.access.form {
            // The server has those of its filesystem.
            options.extend(own.iter().filter(|option| *option != "discard").cloned());
        }
        options.extend(staging.access.is_read_only().then(|| "ro".into()));
        if let Err(status) = filesystem::mount("nfs4", source.as_ref(), staging.point, &options).await {
            let _turn = self.worker.turns.take(&staging.volume.to_string()).await?;
            self.leave(staging.volume).await;
            _ = crate::node::stage::disconnect(staging.volume, |host| host == self.worker.host_nqn).await;
            return Err(status);
        }
        if is_direct {
            self.probe(staging.point).await;
        }
        Ok(())
    }

    async fn await_export(&self, volume: VolumeId) -> Result<NFSExport, Status> {
        let (name, deadline) = (name_for(&volume.to_string()), Instant::now() + EXPORT_DEADLINE);
        loop {
            let export = self.exports.get_opt(&name).await.map_err(from_kubernetes)?;
            let export =
                export.filter(|it| it.spec.workers.as_ref().is_none_or(|all| all.contains_key(&self.worker.name)));
            let export = export.ok_or_else(|| {
                Status::failed_precondition(format!("the volume is not attached to {}", self.worker.name))
            })?;
            let status = export.status.clone().unwrap_or_default();
            if status.phase == Some(Phase::Ready) && status.observed_generation == export.metadata.generation {
                return Ok(export);
            }
            if Instant::now() > deadline {
                let why = status.message.unwrap_or("the operator has not looked at it".into());
                return Err(Status::unavailable(format!("the NFSExport {name} is not ready: {why}")));
            }
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// Connects the volume and names its device for the kernel, if this worker can use layouts. It needs the volume's turn.
    async fn link(&self, export: &NFSExport) -> bool {
        let Ok(handle) = Handle::parse(&export.spec.volume_ref) else { return false };
        let is_server = self.tenures.is_taken(&handle.volume.to_string())
            || export.status.as_ref().is_some_and(|it| it.mds_node_name.as_ref() == Some(&self.worker.name))
            || !Controller::of_hosts(|nqn| is_nqn_of(nqn, handle.volume), is_server_nqn).is_empty();
        if is_server || !export.spec.layouts || !kernel_has_layouts() {
            return false;
        }
        let connect = async {
            if crate::node::tools::load_module("blocklayoutdriver").await.is_err() {
                return Err(Status::unavailable("the worker lacks the kernel module blocklayoutdriver"));
            }
            blocking(fabrics::check_driver).await.map_err(Status::failed_precondition)?;
            let (_, Namespace(device)) = self.worker.await_device(handle).await?;
            let path = link_path(handle.volume);
            let held = File::open(&device.path).map_err(failed("open the volume"))?;
            if path.read_link().ok().as_ref() != Some(&device.path) {
                self.unlink(handle.volume);
                fs::create_dir_all(LINKS)
                    .and_then(|()| symlink(&device.path, &path))
                    .map_err(failed("name the volume's device"))?;
                self.links
                    .lock()
                    .expect("nothing panics while it holds the map")
                    .insert(handle.volume, Link { path, _device: held });
            }
            limit_patience(handle.volume);
            self.worker.staged.notify_one();
            Ok(())
        };
        let outcome = connect.await;
        outcome.inspect_err(|status| tracing::info!(volume = %handle.volume, "its I/O goes through its server: {}", status.message())).is_ok()
    }

    pub(super) fn unlink(&self, volume: VolumeId) -> bool {
        self.links.lock().expect("nothing panics while it holds the map").remove(&volume).is_some()
    }

    async fn probe(&self, point: &Path) {
        let (point, worker) = (point.to_owned(), self.worker.name.clone());
        if let Ok(Err(error)) = timeout(PROBE_DEADLINE, blocking(move || probe(&point, &worker))).await {
            tracing::info!("cannot write to a shared filesystem, so its I/O may go through its server: {error}");
        }
    }

    /// For an export that has started again, or grown, or that an earlier process has mounted.
    pub(super) async fn refresh(self: Arc<Self>, export: Arc<NFSExport>) {
        let (Ok(handle), Some((_, source))) = (Handle::parse(&export.spec.volume_ref), source(&export)) else { return };
        let mounted = || {
            mounts::Mount::all()
                .ok()?
                .into_iter()
                .find(|it| it.is_nfs() && it.source.as_os_str() == &*source && !it.is_read_only)
        };
        while mounted().is_some() {
            let Ok(turn) = self.worker.turns.take(&handle.volume.to_string()).await else { continue };
            if let Some(mount) = mounted()
                && self.link(&export).await
            {
                drop(turn);
                self.probe(&mount.point).await;
            }
            return;
        }
    }

    /// A server that has died or failed leaves its reservation, which would shut out a worker that has the volume alone.
    pub(in crate::node) async fn release(&self, volume: VolumeId) -> Result<(), Status> {
        if self.known.state().iter().any(|export| export.spec.volume_ref.ends_with(&volume.to_string()))
            && let Some(Namespace(device)) = Namespace::find(volume)
        {
            blocking(move || ioctls::release_all(&device.path)).await.map_err(failed("release the volume"))?;
        }
        Ok(())
    }

    /// After an unmount, and before the volume is disconnected.
    pub(in crate::node) async fn leave(&self, volume: VolumeId) {
        let was_direct = self.unlink(volume);
        if let Some(Namespace(device)) = Namespace::find(volume).filter(|it| was_direct && it.is_served()) {
            _ = blocking(move || ioctls::withdraw(&device.path)).await;
        }
    }
}
