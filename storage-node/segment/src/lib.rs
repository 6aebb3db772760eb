//! Erasure-coded, append-only segments. To its user a segment is a run of 4 KiB pages.
//!
//! - Pages fill a row strip by strip, and a row counts only when all its k+m strips are durable.
//! - Nothing is overwritten, so parity always matches the rows that count.
//! - This crate does not know what pages mean: the reader says how to check them, and the owner when they die.

mod coder;
mod copies;
mod placement;
mod read;
mod vouch;
mod write;

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

pub use coder::{UnsupportedCpu, check_cpu, decode};
pub use copies::Copies;
pub use placement::is_narrower;
pub use read::{ReadError, Reader};
use varve_device::{DeviceError, MAX_LIST_SHARDS, Reply, Request, Response, Room, ShardId, ShardState};
use varve_format::{SegmentKey, SegmentNumber};
use varve_io::Time;
use varve_peer::{CallError, Peers};
use varve_types::{BLOCK_BYTES, DeviceId, Generation, Group, GroupId, Layout, Scheme, VolumeId};
pub use write::{CreateError, OpenSegment, SegmentPlan};

use crate::coder::Coder;

/// How long a device may lag behind the others of its group before a writer goes on without it. With the journal's
/// own patience and a new segment, a host's pause stays under a quarter of a second.
pub const PATIENCE: Duration = Duration::from_millis(80);

pub fn pages_per_row(layout: Layout) -> u32 {
    layout.row_bytes() / BLOCK_BYTES
}

/// One for each reactor, shared by its volumes.
pub struct SegmentStore {
    peers: Rc<Peers>,
    copies: Rc<Copies>,
    coders: RefCell<BTreeMap<Scheme, Rc<Coder>>>,
    /// What each device last said of its free space, and when.
    rooms: RefCell<BTreeMap<DeviceId, (Room, Time)>>,
    /// Groups that devices know a later generation of. They take no segments until the map catches up.
    outdated: RefCell<BTreeMap<GroupId, Generation>>,
}

impl SegmentStore {
    pub fn new(peers: Rc<Peers>, copies: Rc<Copies>) -> Rc<Self> {
        Rc::new(Self {
            peers,
            copies,
            coders: RefCell::default(),
            rooms: RefCell::default(),
            outdated: RefCell::default(),
        })
    }

    pub fn layout_of(&self, group: GroupId) -> Option<Layout> {
        self.peers.map().groups.get(&group).map(|group| group.layout)
    }

    fn coder(&self, scheme: Scheme) -> Rc<Coder> {
        self.coders.borrow_mut().entry(scheme).or_insert_with(|| Rc::new(Coder::new(scheme))).clone()
    }

    fn holders(&self, group: GroupId) -> Vec<DeviceId> {
        self.peers.map().groups.get(&group).into_iter().flat_map(Group::holders).collect()
    }

    /// For the requests that are answered with the device's room.
    fn note_room(&self, device: DeviceId, outcome: Result<Reply, CallError>) -> Result<(), CallError> {
        let Response::Room(room) = outcome?.response else { return Err(CallError::unexpected()) };
        self.rooms.borrow_mut().insert(device, (room, self.peers.runtime().now()));
        Ok(())
    }

    async fn change(&self, device: DeviceId, request: Request) -> Result<(), CallError> {
        self.note_room(device, self.peers.call(device, request, Vec::new()).await)
    }

    /// For changes that can be made up for later. Returns the devices that may have missed theirs.
    async fn try_changes(&self, changes: impl IntoIterator<Item = (DeviceId, Request)>) -> Vec<DeviceId> {
        let (away, present): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|(device, _)| self.peers.is_suspect(*device));
        let devices: Vec<_> = present.iter().map(|(device, _)| *device).collect();
        let calls = present.into_iter().map(|(device, request)| (device, self.peers.call(device, request, Vec::new())));
        let most = devices.len().div_ceil(2);
        let outcomes =
            self.peers.gather(calls.collect(), 2 * PATIENCE, |successes, failures| successes + failures >= most).await;
        let missed = devices.into_iter().zip(outcomes).filter_map(|(device, outcome)| {
            let is_made =
                matches!(self.note_room(device, outcome), Ok(()) | Err(CallError::Device(DeviceError::Absent)));
            (!is_made).then_some(device)
        });
        missed.chain(away.into_iter().map(|(device, _)| device)).collect()
    }

    /// Ends a segment after `rows`, which must all be durable. Returns the devices that may have missed that.
    pub async fn seal(&self, volume: VolumeId, key: SegmentKey, rows: u32) -> Vec<DeviceId> {
        let seal = |device| (device, Request::SealShard { id: ShardId { volume, number: key.number }, rows });
        self.try_changes(self.holders(key.group).into_iter().map(seal)).await
    }

    pub async fn seal_shard(&self, device: DeviceId, id: ShardId, rows: u32) -> Result<(), CallError> {
        self.change(device, Request::SealShard { id, rows }).await
    }

    /// The caller has a durable record that the segments are dead. Returns the devices that may still have some.
    pub async fn delete(&self, volume: VolumeId, keys: &[SegmentKey]) -> Vec<DeviceId> {
        let mut missed = Vec::new();
        for keys in keys.chunks(MAX_LIST_SHARDS) {
            let mut by_device: BTreeMap<DeviceId, Vec<SegmentNumber>> = BTreeMap::new();
            for key in keys {
                self.copies.forget_segment(ShardId { volume, number: key.number });
                self.holders(key.group)
                    .into_iter()
                    .for_each(|device| by_device.entry(device).or_default().push(key.number));
            }
            let deletions =
                by_device.into_iter().map(|(device, numbers)| (device, Request::DeleteShards { volume, numbers }));
            missed.extend(self.try_changes(deletions).await);
        }
        missed
    }

    pub async fn delete_shards(
        &self,
        device: DeviceId,
        volume: VolumeId,
        numbers: &[SegmentNumber],
    ) -> Result<(), CallError> {
        for numbers in numbers.chunks(MAX_LIST_SHARDS) {
            self.change(device, Request::DeleteShards { volume, numbers: numbers.to_vec() }).await?;
        }
        Ok(())
    }

    /// The next of a volume's shards on one device. Empty at the end.
    pub async fn list_shards(
        &self,
        device: DeviceId,
        volume: VolumeId,
        from: SegmentNumber,
    ) -> Result<Vec<(SegmentNumber, ShardState)>, CallError> {
        match self.peers.call(device, Request::ListShards { volume, from }, Vec::new()).await?.response {
            Response::Shards(shards) if shards.iter().all(|(number, _)| *number >= from) => Ok(shards),
            _ => Err(CallError::unexpected()),
        }
    }
}
