//! Connecting a volume and mounting its filesystem once for the worker, and undoing that.

use std::{path::Path, time::Duration};

use tokio::time::{Instant, sleep};
use tonic::Status;
use varve_probe::Contents;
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
    filesystem::{Wish, contents},
    mounts,
    nfs::Sharing,
    publish::top_device,
    vdo,
};
use crate::{
    Handle,
    capability::{Access, Filesystem, Form},
    handle::identity_of,
    parameters::MKFS_OPTIONS,
    reduction::Reduction,
    required, v1,
};

/// Long enough for a failover, and within the two minutes that the kubelet waits.
pub(super) const DEVICE_DEADLINE: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);
const RECONNECT_INTERVAL: Duration = Duration::from_secs(2);

/// What a call to stage asks for.
pub(super) struct Staging<'a> {
    pub(super) volume: VolumeId,
    pub(super) point: &'a Path,
    pub(super) access: Access,
}

impl<'a> Staging<'a> {
    pub(super) fn parse(request: &'a v1::NodeStageVolumeRequest) -> Result<Self, Status> {
        required("volume_id", &request.volume_id)?;
        let point = Path::new(required("staging_target_path", &request.staging_target_path)?);
        let access = Access::parse(request.volume_capability.as_ref())?;
        Ok(Self { volume: identity_of(&request.volume_id)?, point, access })
    }

    /// Runs `set_up` unless the volume is mounted already, and leaves nothing behind if that fails.
    pub(super) async fn run(
        &self,
        host_nqn: &str,
        set_up: impl Future<Output = Result<(), Status>>,
    ) -> Result<(), Status> {
        let before = top_device(self.volume);
        if let Some(mount) = mounts::at(self.point).map_err(failed("read the mount table"))? {
            return match before {
                Some(device) if device.number == mount.device => Ok(()),
                _ => Err(Status::already_exists(format!("another device is mounted at {}", self.point.display()))),
            };
        }
        blocking(fabrics::check_driver).await.map_err(Status::failed_precondition)?;
        let had_vdo = vdo::find(self.volume).is_some();
        let outcome = set_up.await;
        // The kubelet need not unstage what was never staged. A device that was here before may be in use.
        if outcome.is_err() && before.is_none() {
            _ = disconnect(self.volume, |host| host == host_nqn).await;
        } else if outcome.is_err() && !had_vdo {
            _ = vdo::close(self.volume).await;
        }
        outcome
    }
}

/// Gives the kernel a moment to make the device of a volume whose paths it has.
pub(super) async fn look_for(volume: VolumeId) -> Option<Namespace> {
    let next_attempt = Instant::now() + RECONNECT_INTERVAL;
    while Instant::now() < next_attempt {
        if let Some(namespace) = Namespace::find(volume).filter(Namespace::is_served) {
            return Some(namespace);
        }
        sleep(LOOK_INTERVAL).await;
    }
    None
}

/// It needs no control plane, and works too when the volume has been taken from this worker.
pub(super) async fn unmount(request: &v1::NodeUnstageVolumeRequest) -> Result<VolumeId, Status> {
    required("volume_id", &request.volume_id)?;
    let point = required("staging_target_path", &request.staging_target_path)?.to_owned();
    let volume = identity_of(&request.volume_id)?;
    blocking(move || mounts::unmount(point.as_ref()).map_err(failed(format!("unmount {point}")))).await?;
    let (device, mounts) = (top_device(volume), mounts::Mount::all().map_err(failed("read the mount table"))?);
    match mounts.iter().find(|mount| device.as_ref().is_some_and(|it| it.number == mount.device)) {
        Some(mount) => Err(Status::failed_precondition(format!("it is still mounted at {}", mount.point.display()))),
        None => Ok(volume),
    }
}

/// The paths of a shared subsystem stay. Its nodes take the namespace away when the volume is detached.
pub(super) async fn disconnect(volume: VolumeId, is_leaving: impl Fn(&str) -> bool) -> Result<(), Status> {
    vdo::close(volume).await?;
    let paths = Controller::of_hosts(|nqn| is_nqn_of(nqn, volume), is_leaving);
    blocking(move || paths.iter().try_for_each(Controller::disconnect)).await.map_err(failed("disconnect a path"))
}

impl Worker {
    pub(super) async fn stage(
        &self,
        request: &v1::NodeStageVolumeRequest,
        staging: &Staging<'_>,
        sharing: Option<&Sharing>,
    ) -> Result<(), Status> {
        let _turn = self.turns.take(&staging.volume.to_string()).await?;
        let options = request.volume_context.get(MKFS_OPTIONS).map_or("", String::as_str);
        let set_up = self.set_up(Handle::parse(&request.volume_id)?, staging, options, sharing);
        let outcome = staging.run(&self.host_nqn, set_up).await;
        self.staged.notify_one();
        outcome
    }

    async fn set_up(
        &self,
        handle: Handle,
        Staging { point, access, .. }: &Staging<'_>,
        mkfs_options: &str,
        sharing: Option<&Sharing>,
    ) -> Result<(), Status> {
        let (volume, Namespace(mut device)) = self.await_device(handle).await?;
        let (reduction, is_reader) = (Reduction::of(volume.options), volume.readers.contains(&self.host_nqn));
        if let Some(sharing) = sharing.filter(|_| !access.is_shared() && !is_reader) {
            sharing.release(handle.volume).await?;
        }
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
        let wish = Wish {
            volume: &volume.name,
            on_record: volume.format(),
            wanted: *wanted,
            usual: Filesystem::USUAL,
            mkfs_options,
            // dm-vdo takes minutes to discard a device that it has just made.
            skips_discard: reduction != Reduction::None,
            is_read_only,
            is_clone: volume.source.is_some(),
        };
        let filesystem = wish.provide(&device, |format| self.record(&volume, format)).await?;
        wish.mount(filesystem, &device, point, options).await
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

    pub(super) async fn record(&self, volume: &api::Volume, format: Format) -> Result<(), Status> {
        if volume.format() != Format::Done {
            let (cluster, name, host_nqn) = (volume.cluster_id.clone(), volume.id.clone(), self.host_nqn.clone());
            self.client
                .record_format(api::RecordFormatRequest { cluster, name, format: format.into(), host_nqn })
                .await?;
        }
        Ok(())
    }

    pub(super) async fn await_device(&self, handle: Handle) -> Result<(api::Volume, Namespace), Status> {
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
            if let Some(namespace) = look_for(handle.volume).await {
                return Ok((volume, namespace));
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
}
