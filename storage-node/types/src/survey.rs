//! What devices say of themselves, for a control plane whose records are old or gone.

use crate::{DeviceId, Epoch, Generation, GroupId, Layout, OrderNumber, SnapshotId, VolumeId};

/// While the control plane recovers a cluster, nodes serve no volume and neither copy nor delete a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recovery {
    /// Set once all is still. Each device then tells what it holds, once for each number.
    pub survey: Option<u64>,
}

/// One thing that one device holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sighting {
    /// `generation` is the newest in which one of the shards was created.
    Seat {
        group: GroupId,
        slot: u8,
        layout: Layout,
        generation: Generation,
        shards: u64,
    },
    Floor {
        group: GroupId,
        generation: Generation,
    },
    /// The newest epoch among a volume's shards. Only an activated one writes any.
    Shards {
        volume: VolumeId,
        epoch: Epoch,
    },
    /// `fence` is the newest epoch that has tried to take it over.
    Journal {
        volume: VolumeId,
        epoch: Epoch,
        fence: Epoch,
        members: u8,
        write_quorum: u8,
        /// False also if this member has missed the proof.
        was_activated: bool,
        state: StoredState,
    },
    /// The root that an epoch stored when it closed the volume.
    Root {
        volume: VolumeId,
        epoch: Epoch,
        root: Vec<u8>,
        state: StoredState,
    },
}

/// The newest of each part that was found, with the number of its journal record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredState {
    pub outline: Option<(u64, Outline)>,
    pub label: Option<(u64, Vec<u8>)>,
}

/// What the control plane has to know of a root.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    pub size_bytes: u64,
    pub orders_done: OrderNumber,
    pub borrows: bool,
    /// Oldest first, each with its image if it is lent.
    pub snapshots: Vec<(SnapshotId, Option<Vec<u8>>)>,
}

/// Page 0 begins a device's answer anew.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SurveyPage {
    pub survey: u64,
    pub device: DeviceId,
    pub number: u32,
    pub is_last: bool,
    pub sightings: Vec<Sighting>,
}
