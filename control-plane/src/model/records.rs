//! What is stored. The order of fields and variants here is the stored format: see `codec.rs` before changing it.

use std::{collections::BTreeSet, net::SocketAddr, ops::RangeInclusive};

use serde::{Deserialize, Serialize};
use varve_types::{
    ClusterId, DeviceId, Epoch, Generation, GroupId, JournalSet, Layout, NodeId, PeerKey, PoolId, VolumeId,
};

use super::Settings;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Record {
    Cluster(ClusterSpec),
    Node(Node),
    Device(Device),
    Pool(Pool),
    Group(Group),
    Volume(Volume),
    /// Permanent: a device may come back with the volume's data at any time.
    Tombstone(VolumeId),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterSpec {
    pub id: ClusterId,
    pub name: String,
    pub layout: Layout,
    #[serde(with = "StoredPeerKey")]
    pub peer_key: PeerKey,
    pub settings: Settings,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PeerKey")]
struct StoredPeerKey([u8; 32]);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub name: String,
    pub failure_domain: Option<String>,
    pub peer_address: SocketAddr,
    pub nvme_address: SocketAddr,
}

/// `node` and `path` say where it was last seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Device {
    pub id: DeviceId,
    pub node: NodeId,
    pub path: String,
    pub size_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub id: PoolId,
    pub name: String,
    pub layout: Layout,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub id: GroupId,
    pub generation: Generation,
    pub layout: Layout,
    /// The data slots, then the parity slots.
    pub slots: Vec<DeviceId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub name: String,
    pub pool: PoolId,
    pub size_bytes: u64,
    pub layout: Layout,
    pub nqn: String,
    /// Always among the exports.
    pub head: NodeId,
    pub exports: Vec<Export>,
    pub hosts: BTreeSet<String>,
    /// The highest grant. Its epoch is never below the activated one.
    pub granted: Option<Tenure>,
    pub activated: Option<Activated>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    pub node: NodeId,
    pub controller_ids: RangeInclusive<u16>,
}

/// One epoch: who got it, and where its journal is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenure {
    pub epoch: Epoch,
    pub node: NodeId,
    #[serde(with = "StoredJournalSet")]
    pub journal: JournalSet,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "JournalSet")]
struct StoredJournalSet {
    members: Vec<DeviceId>,
    write_quorum: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activated {
    pub tenure: Tenure,
    /// The epoch that it took over from. It tells a repeated activation from a different one.
    pub recovered: Epoch,
    /// Set once the epoch is closed, when it replaces the journal as the volume's newest state.
    pub root: Option<Vec<u8>>,
}

impl Volume {
    /// The last activated epoch, or 0.
    pub fn epoch(&self) -> Epoch {
        self.activated.as_ref().map_or(Epoch(0), |activated| activated.tenure.epoch)
    }

    /// The last activated epoch, unless it was closed.
    pub fn open_tenure(&self) -> Option<&Tenure> {
        self.activated.as_ref().filter(|activated| activated.root.is_none()).map(|activated| &activated.tenure)
    }

    /// Whether its exporters have work to do: hosts to serve, or a journal to close.
    pub fn is_assigned(&self) -> bool {
        !self.hosts.is_empty() || self.open_tenure().is_some()
    }
}
