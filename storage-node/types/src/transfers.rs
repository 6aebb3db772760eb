//! Moving a snapshot's blocks out of a cluster, or into a volume. Blocks travel as they are stored, so no key is needed.
//!
//! A transfer that writes gives each block only its final contents. So it can be repeated from any earlier block.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{BackupId, Epoch, LinkKey, SecretText, SnapshotId, VolumeId};

/// The control plane stores it, so the order of fields and variants is a format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackupStore {
    /// An absolute path, the same on every node and for the control plane.
    Folder(String),
    S3(Bucket),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    pub endpoint: String,
    pub name: String,
    /// Without a slash at either end. It may be empty.
    pub prefix: String,
    pub region: String,
    pub access_key: String,
    pub secret_key: SecretText,
    /// In PEM form, trusted beside the system's authorities. It may be empty.
    pub authority: String,
    /// For one request, which carries up to 4 MiB.
    pub timeout_seconds: u32,
}

/// Where it is, without the credentials.
impl fmt::Display for BackupStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => f.write_str(path),
            Self::S3(Bucket { endpoint, name, prefix, .. }) => {
                write!(f, "{endpoint}/{name}{}{prefix}", if prefix.is_empty() { "" } else { "/" })
            }
        }
    }
}

/// The control plane stores these too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    /// Writes the layer that has the snapshot's id: what differs from `base`, or else all its data.
    ToStore { snapshot: SnapshotId, base: Option<SnapshotId> },
    /// Fills a blank volume with a backup of `volume`.
    FromStore { volume: VolumeId, backup: BackupId },
    /// Lets whoever has the key read the snapshot. It is never done.
    Offer { snapshot: SnapshotId, key: LinkKey },
    /// Makes the volume equal to the snapshot that the head of `volume` offers. With a `base`, it begins equal to that.
    Pull { address: SocketAddr, volume: VolumeId, key: LinkKey, base: Option<SnapshotId> },
}

impl Route {
    pub fn writes(&self) -> bool {
        matches!(self, Self::FromStore { .. } | Self::Pull { .. })
    }

    pub fn needs_store(&self) -> bool {
        matches!(self, Self::ToStore { .. } | Self::FromStore { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub route: Route,
    /// For a route that writes: the blocks before this one are in place.
    pub from_block: u64,
    /// Only the head of this epoch may carry it out. So a plan that is out of date cannot write to a newer epoch.
    pub epoch: Epoch,
    /// Set if the route needs one.
    pub store: Option<BackupStore>,
}

impl Transfer {
    /// How many a volume has at once: a backup or a restore, and a round of replication.
    pub const MAX_OPEN: usize = 2;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TransferReport {
    /// All before it has been moved, durably.
    pub next_block: u64,
    /// Since this head took it up.
    pub moved_bytes: u64,
    pub state: TransferState,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum TransferState {
    #[default]
    Running,
    /// It tries again by itself.
    Waiting(String),
    Done,
    Failed(String),
}
