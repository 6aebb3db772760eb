//! Deciding which devices are ours to use.
//!
//! Every device is judged before any is written to, so a node that refuses one has touched none.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use varve_device::{DeviceStore, OpenError};
use varve_format::{Label, MIN_DEVICE_BYTES, PAGE_BYTES, SUPERBLOCK_OFFSETS, Superblock, SuperblockError};
use varve_probe::{Contents, OpenDevice};
use varve_reactor::Reactor;
use varve_types::{ClusterId, DeviceId, NodeId};

use crate::{Device, NodeError};

#[derive(Debug, thiserror::Error)]
#[error("device {} {refusal}", path.to_string_lossy().escape_debug())]
pub struct DeviceRefusal {
    pub path: PathBuf,
    pub refusal: Refusal,
}

/// Each reads on from the name of the device.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("holds {0}: to erase that for good, name the device with --wipe")]
    Holds(String),
    #[error("is refused: {0}")]
    Newer(SuperblockError),
    #[error("has {0} bytes, and needs at least {least} MiB", least = MIN_DEVICE_BYTES >> 20)]
    TooSmall(u64),
    #[error("has the same id as {}, so one is a copy of the other", .0.to_string_lossy().escape_debug())]
    Twin(PathBuf),
    #[error("is given twice")]
    Repeated,
    #[error("is named by --wipe, but not by --device")]
    WipeOnly,
    #[error("cannot be formatted: {0}")]
    Format(OpenError),
    #[error("cannot be formatted: {0}")]
    Handle(std::io::Error),
}

fn refuse(path: &Path, refusal: Refusal) -> NodeError {
    DeviceRefusal { path: path.to_owned(), refusal }.into()
}

enum Found {
    Blank,
    Labelled(Superblock),
    Newer(ClusterId, SuperblockError),
    Foreign(String),
}

/// Open, exclusively, and not yet written to.
pub(crate) struct Candidate {
    device: OpenDevice,
    found: Found,
    may_wipe: bool,
}

impl Candidate {
    /// Refuses at once what can be refused without knowing which cluster this is.
    pub(crate) fn inspect_all(paths: &[PathBuf], wipe: &[PathBuf]) -> Result<Vec<Self>, NodeError> {
        if let Some(stray) = wipe.iter().find(|path| !paths.contains(path)) {
            return Err(refuse(stray, Refusal::WipeOnly));
        }
        let mut candidates: Vec<Self> = Vec::new();
        for path in paths {
            if candidates.iter().any(|other| other.device.path() == path) {
                return Err(refuse(path, Refusal::Repeated));
            }
            let device = OpenDevice::open(path)?;
            if device.size_bytes() < MIN_DEVICE_BYTES {
                return Err(refuse(path, Refusal::TooSmall(device.size_bytes())));
            }
            let candidate = Self { found: look_at(&device)?, device, may_wipe: wipe.contains(path) };
            candidate.judge(None)?;
            if let Some(twin) = candidates.iter().find(|other| other.id().is_some() && other.id() == candidate.id()) {
                return Err(refuse(path, Refusal::Twin(twin.device.path().to_owned())));
            }
            candidates.push(candidate);
        }
        Ok(candidates)
    }

    fn id(&self) -> Option<DeviceId> {
        if let Found::Labelled(superblock) = &self.found { Some(superblock.label.device) } else { None }
    }

    /// The superblock if the device is ours already, and `None` if it may be formatted.
    ///
    /// `--wipe` never erases a device whose label names this cluster, so it does no harm when it is left on the command line.
    fn judge(&self, ours: Option<ClusterId>) -> Result<Option<Superblock>, NodeError> {
        let may_be_ours = |cluster: &ClusterId| ours.is_none_or(|ours| ours == *cluster);
        let refusal = match &self.found {
            Found::Blank => return Ok(None),
            Found::Labelled(superblock) if may_be_ours(&superblock.label.cluster) => return Ok(Some(*superblock)),
            Found::Newer(cluster, error) if !self.may_wipe || ours == Some(*cluster) => Refusal::Newer(*error),
            _ if self.may_wipe => return Ok(None),
            Found::Labelled(superblock) => {
                Refusal::Holds(format!("the label of another cluster, {}", superblock.label.cluster))
            }
            Found::Newer(_, error) => Refusal::Newer(*error),
            Found::Foreign(what) => Refusal::Holds(what.clone()),
        };
        Err(refuse(self.device.path(), refusal))
    }
}

fn look_at(device: &OpenDevice) -> Result<Found, NodeError> {
    let [first, second] = SUPERBLOCK_OFFSETS.map(|offset| device.read_at(offset, PAGE_BYTES));
    let (first, second) = match (first, second) {
        (Err(error), Err(_)) => return Err(error.into()),
        (first, second) => (first.unwrap_or_default(), second.unwrap_or_default()),
    };
    // mkfs and fdisk overwrite the first copy and may spare the second, which must not then reclaim the device.
    if !first.is_empty()
        && matches!(Superblock::decode(&first), Err(SuperblockError::Absent | SuperblockError::Damaged(_)))
    {
        let contents = device.contents()?;
        if let (true, Contents::Foreign(what)) = (contents.is_recognised(), contents) {
            return Ok(Found::Foreign(what));
        }
    }
    Ok(match Superblock::choose([&first, &second]) {
        Ok(superblock) => Found::Labelled(superblock),
        Err(error @ (SuperblockError::Newer { cluster, .. } | SuperblockError::Features { cluster, .. })) => {
            Found::Newer(cluster, error)
        }
        Err(SuperblockError::Damaged(cause)) => Found::Foreign(format!("a damaged Varve label ({cause})")),
        Err(SuperblockError::Absent) => match device.contents()? {
            Contents::Blank => Found::Blank,
            Contents::Foreign(what) => Found::Foreign(what),
        },
    })
}

/// One of ours, and not yet any reactor's.
pub(crate) struct Admitted {
    pub(crate) id: DeviceId,
    path: PathBuf,
    file: File,
    size_bytes: u64,
}

impl Admitted {
    pub(crate) async fn open(self, reactor: &Reactor) -> Device {
        let disk = reactor.disk(self.file, self.size_bytes);
        Device::open(reactor.runtime(), disk, self.id, self.path.to_string_lossy().into_owned()).await
    }
}

pub(crate) async fn admit(
    reactor: &Reactor,
    candidates: Vec<Candidate>,
    cluster: ClusterId,
    node: NodeId,
) -> Result<Vec<Admitted>, NodeError> {
    let verdicts = candidates.iter().map(|candidate| candidate.judge(Some(cluster))).collect::<Result<Vec<_>, _>>()?;
    let mut devices = Vec::new();
    for (Candidate { device, found, .. }, ours) in candidates.into_iter().zip(verdicts) {
        let (path, size_bytes) = (device.path().to_owned(), device.size_bytes());
        if ours.is_none() {
            if !matches!(found, Found::Blank) {
                tracing::warn!(?path, "wiping a device");
                device.wipe()?;
            }
            device.reserve_space()?;
        }
        let (file, size_bytes) = (device.into_file(), size_bytes - size_bytes % PAGE_BYTES as u64);
        let id = ours.map_or_else(DeviceId::random, |superblock| superblock.label.device);
        if ours.is_none() {
            let disk =
                reactor.disk(file.try_clone().map_err(|error| refuse(&path, Refusal::Handle(error)))?, size_bytes);
            let formatted = DeviceStore::format(&*reactor.runtime(), disk, Label { cluster, node, device: id }).await;
            formatted.map_err(|error| refuse(&path, Refusal::Format(error)))?;
            tracing::info!(?path, %id, "formatted a device");
        }
        devices.push(Admitted { id, path, file, size_bytes });
    }
    Ok(devices)
}
