//! Connecting a volume and mounting its filesystem once for the worker, and undoing that.

use std::{fs, path::Path, time::Duration};

use tokio::time::{Instant, sleep};
use tonic::Status;
use varve_probe::{Contents, OpenDevice};
use varve_proto::{
    names::is_nqn_of,
    v1::{self as api, Format},
};
use varve_types::VolumeId;

use super::{
    Worker, blocking,
    device::Device,
    fabrics::{self, Controller, Namespace},
    failed,
    filesystem::{self, Verdict},
    mounts,
    publish::top_device,
    vdo,
};
use crate::{
    Handle,
    capability::{Access, Filesystem, Form},
    parameters::{MKFS_OPTIONS, mkfs_arguments},
    reduction::Reduction,
    required, v1,
};

/// Long enough for a failover, and within the two minutes that the kubelet waits.
const DEVICE_DEADLINE: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);

async fn contents(device: &Device) -> Result<Contents, Status> {
    let path = device.path.clone();
    blocking(move || OpenDevice::open_to_read(&path)?.contents())
        .await
        .map_err(|error| Status::unavailable(error.to_string()))
}

impl Worker {
    pub(super) async fn stage(
        &self,
        request: v1::NodeStageVolumeRequest,
    ) -> Result<v1::NodeStageVolumeResponse, Status> {
        required("volume_id", &request.volume_id)?;
        let point = Path::new(required("staging_target_path", &request.staging_target_path)?);
        let access = Access::parse(request.volume_capability.as_ref())?;
        let handle = Handle::parse(&request.volume_id)?;
        let before = top_device(handle.volume);
        if let Some(mount) = mounts::at(point).map_err(failed("read the mount table"))? {
            return match before {
                Some(device) if device.number == mount.device => Ok(v1::NodeStageVolumeResponse {}),
                _ => Err(Status::already_exists(format!("another device is mounted at {}", point.display()))),
            };
        }
        blocking(fabrics::check_driver).await.map_err(Status::failed_precondition)?;
        let options = request.volume_context.get(MKFS_OPTIONS).map_or("", String::as_str);
        let had_vdo = vdo::find(handle.volume).is_some();
        let outcome = self.set_up(handle, point, &access, options).await;
        // The kubelet need not unstage what was never staged. A device that was here before may be in use.
        if outcome.is_err() && before.is_none() {
            _ = self.disconnect(handle.volume).await;
        } else if outcome.is_err() && !had_vdo {
            _ = vdo::close(handle.volume).await;
        }
        self.staged.notify_one();
        outcome.map(|()| v1::NodeStageVolumeResponse {})
    }

    async fn set_up(&self, handle: Handle, point: &Path, access: &Access, mkfs_options: &str) -> Result<(), Status> {
        let (volume, Namespace(mut device)) = self.await_device(handle).await?;
        let (reduction, is_reader) = (Reduction::of(volume.options), volume.readers.contains(&self.host_nqn));
        let is_read_only = access.is_read_only() || is_reader;
        if let Reduction::Vdo { compresses, deduplicates } = reduction {
            self.format_vdo(handle.volume, &volume, &device).await?;
            let top = vdo::open(handle.volume, &device, compresses, deduplicates).await?;
            if let Err(status) = vdo::grow(handle.volume, &device, &top).await {
                tracing::warn!(volume = volume.name, "its dm-vdo is smaller than it: {}", status.message());
            }
            device = top;
        }
        let Form::Mount { filesystem: wanted, options } = &access.form else {
            return self.record(&volume, Format::Done).await;
        };
        let contents = contents(&device).await?;
        let untouched = |why| Status::failed_precondition(format!("volume {} is left as it is: {why}", volume.name));
        let filesystem = match filesystem::judge(volume.format(), &contents, *wanted).map_err(untouched)? {
            Verdict::Mount(filesystem) => filesystem,
            Verdict::Format(_) if is_read_only => {
                return Err(untouched("it is blank, and wanted read-only".into()));
            }
            Verdict::Format(filesystem) => {
                let arguments = mkfs_arguments(filesystem, mkfs_options).map_err(Status::invalid_argument)?;
                // dm-vdo takes minutes to discard a device that it has just made.
                let no_discard: &[_] = if filesystem == Filesystem::Xfs { &["-K"] } else { &["-E", "nodiscard"] };
                let arguments = [if reduction == Reduction::None { &[] } else { no_discard }, &arguments].concat();
                self.record(&volume, Format::Begun).await?;
                filesystem::make(filesystem, &device.path, &arguments).await?;
                filesystem
            }
        };
        self.record(&volume, Format::Done).await?;
        fs::create_dir_all(point).map_err(failed(format!("create {}", point.display())))?;
        // A clone's xfs has the UUID of its source, which may be mounted here too.
        let is_twin = volume.source.is_some() && filesystem == Filesystem::Xfs;
        let added = [(is_read_only, "ro"), (is_twin, "nouuid")].into_iter().filter(|(is_due, _)| *is_due);
        let options: Vec<_> = options.iter().cloned().chain(added.map(|(_, option)| option.into())).collect();
        let hint = "; a filesystem that was not unmounted cleanly needs one writable mount, or the option norecovery";
        let mounted = filesystem::mount(filesystem, &device.path, point, &options).await;
        mounted.map_err(|status| {
            Status::new(status.code(), status.message().to_owned() + if is_reader { hint } else { "" })
        })?;
        // A clone or a reverted volume may be larger than its filesystem, and Kubernetes would not ask for growth.
        if !options.iter().any(|option| option == "ro")
            && let Err(status) = filesystem::grow(filesystem, &device.path, point).await
        {
            tracing::warn!(volume = volume.name, "its filesystem may be smaller than it: {}", status.message());
        }
        Ok(())
    }

    /// By the same rule as a filesystem, which is then made in the same step of the record.
    async fn format_vdo(&self, id: VolumeId, volume: &api::Volume, below: &Device) -> Result<(), Status> {
        let is_new = match volume.format() {
            Format::Begun => true,
            Format::Never => vdo::find(id).is_none() && contents(below).await? == Contents::Blank,
            Format::Done | Format::Unspecified => false,
        };
        if is_new {
            self.record(volume, Format::Begun).await?;
            vdo::close(id).await?;
            vdo::format(below).await?;
        }
        Ok(())
    }

    /// The control plane refuses to go back from `Done`, so a format cannot rest on a stale answer.
    async fn record(&self, volume: &api::Volume, format: Format) -> Result<(), Status> {
        if volume.format() != Format::Done {
            let (cluster, name, host_nqn) = (volume.cluster_id.clone(), volume.id.clone(), self.host_nqn.clone());
            self.client
                .record_format(api::RecordFormatRequest { cluster, name, format: format.into(), host_nqn })
                .await?;
        }
        Ok(())
    }

    async fn await_device(&self, handle: Handle) -> Result<(api::Volume, Namespace), Status> {
        let deadline = Instant::now() + DEVICE_DEADLINE;
        loop {
            let volume = self.client.locate_volume(handle.request()).await?;
            if !volume.hosts.contains(&self.host_nqn) {
                return Err(Status::failed_precondition(format!(
                    "volume {} is not attached to {}",
                    volume.name, self.name
                )));
            }
            let troubles = self.connect_paths(&volume).await;
            let next_attempt = Instant::now() + RECONNECT_INTERVAL;
            while Instant::now() < next_attempt {
                if let Some(namespace) = Namespace::find(handle.volume).filter(Namespace::is_served) {
                    return Ok((volume, namespace));
                }
                sleep(LOOK_INTERVAL).await;
            }
            if Instant::now() > deadline {
                let why = if troubles.is_empty() { "all its paths are connected".into() } else { troubles.join("; ") };
                return Err(Status::unavailable(format!(
                    "no block device has appeared for volume {} ({why})",
                    volume.name
                )));
            }
        }
    }

    /// It needs no control plane, and works too when the volume has been taken from this worker.
    pub(super) async fn unstage(
        &self,
        request: v1::NodeUnstageVolumeRequest,
    ) -> Result<v1::NodeUnstageVolumeResponse, Status> {
        required("volume_id", &request.volume_id)?;
        let point = required("staging_target_path", &request.staging_target_path)?.to_owned();
        let handle = Handle::parse(&request.volume_id)?;
        blocking(move || mounts::unmount(point.as_ref()).map_err(failed(format!("unmount {point}")))).await?;
        let (device, mounts) = (top_device(handle.volume), mounts::all().map_err(failed("read the mount table"))?);
        if let Some(mount) = mounts.iter().find(|mount| device.as_ref().is_some_and(|it| it.number == mount.device)) {
            return Err(Status::failed_precondition(format!("it is still mounted at {}", mount.point.display())));
        }
        self.disconnect(handle.volume).await?;
        Ok(v1::NodeUnstageVolumeResponse {})
    }

    /// The paths of a shared subsystem stay. Its nodes take the namespace away when the volume is detached.
    async fn disconnect(&self, volume: VolumeId) -> Result<(), Status> {
        vdo::close(volume).await?;
        let paths = Controller::matching(|nqn| is_nqn_of(nqn, volume), &self.host_nqn);
        blocking(move || paths.iter().try_for_each(Controller::disconnect)).await.map_err(failed("disconnect a path"))
    }
}
