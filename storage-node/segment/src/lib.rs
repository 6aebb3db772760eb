//! Erasure-coded, append-only segments. To its user a segment is a run of 4 KiB pages.
//!
//! - Pages fill a row strip by strip, and a row counts only when all its k+m strips are durable.
//! - Nothing is overwritten, so parity always matches the rows that count.
//! - This crate does not know what pages mean: the reader says how to check them, and the owner when they die.

mod coder;
mod placement;
mod read;
mod write;

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

pub use coder::{UnsupportedCpu, check_cpu};
use futures_util::future::join_all;
pub use read::ReadError;
use varve_device::{MAX_LIST_SHARDS, Request, Response, Room, ShardId};
use varve_format::{SegmentKey, SegmentNumber};
use varve_io::Time;
use varve_peer::{CallError, Peers};
use varve_types::{BLOCK_BYTES, DeviceId, GroupId, Layout, Scheme, VolumeId};
pub use write::{CreateError, OpenSegment, SegmentPlan};

use crate::coder::Coder;

pub fn pages_per_row(layout: Layout) -> u32 {
    layout.row_bytes() / BLOCK_BYTES
}

/// One for each reactor, shared by its volumes.
pub struct SegmentStore {
    peers: Rc<Peers>,
    coders: RefCell<BTreeMap<Scheme, Rc<Coder>>>,
    /// What each device last said of its free space, and when.
    rooms: RefCell<BTreeMap<DeviceId, (Room, Time)>>,
}

impl SegmentStore {
    pub fn new(peers: Rc<Peers>) -> Rc<Self> {
        Rc::new(Self { peers, coders: RefCell::default(), rooms: RefCell::default() })
    }

    pub fn layout_of(&self, group: GroupId) -> Option<Layout> {
        self.peers.map().groups.get(&group).map(|group| group.layout)
    }

    fn coder(&self, scheme: Scheme) -> Rc<Coder> {
        self.coders.borrow_mut().entry(scheme).or_insert_with(|| Rc::new(Coder::new(scheme))).clone()
    }

    fn members(&self, group: GroupId) -> Vec<DeviceId> {
        self.peers.map().groups.get(&group).iter().flat_map(|group| &group.slots).map(|slot| slot.device).collect()
    }

    /// For the requests that are answered with the device's room.
    async fn change(&self, device: DeviceId, request: Request) -> Result<(), CallError> {
        let Response::Room(room) = self.peers.call(device, request, Vec::new()).await?.response else {
            return Err(CallError::unexpected());
        };
        self.rooms.borrow_mut().insert(device, (room, self.peers.runtime().now()));
        Ok(())
    }

    /// Ends a segment after `rows`, which must all be durable. It can be read whether or not this succeeds.
    pub async fn seal(&self, volume: VolumeId, key: SegmentKey, rows: u32) -> Result<(), CallError> {
        let seal = |device| self.seal_shard(device, ShardId { volume, number: key.number }, rows);
        join_all(self.members(key.group).into_iter().map(seal)).await.into_iter().collect()
    }

    pub async fn seal_shard(&self, device: DeviceId, id: ShardId, rows: u32) -> Result<(), CallError> {
        self.change(device, Request::SealShard { id, rows }).await
    }

    /// Deletes what it can reach. The caller has a durable record that the segments are dead.
    pub async fn delete(&self, volume: VolumeId, keys: &[SegmentKey]) -> Result<(), CallError> {
        let mut by_device: BTreeMap<DeviceId, Vec<SegmentNumber>> = BTreeMap::new();
        for key in keys {
            self.members(key.group)
                .into_iter()
                .for_each(|device| by_device.entry(device).or_default().push(key.number));
        }
        let deletions = by_device.iter().map(|(device, numbers)| self.delete_shards(*device, volume, numbers));
        join_all(deletions).await.into_iter().collect()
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

    /// The next of a volume's shards on one device, each with whether it is sealed. Empty at the end.
    pub async fn list_shards(
        &self,
        device: DeviceId,
        volume: VolumeId,
        from: SegmentNumber,
    ) -> Result<Vec<(SegmentNumber, bool)>, CallError> {
        match self.peers.call(device, Request::ListShards { volume, from }, Vec::new()).await?.response {
            Response::Shards(shards) if shards.iter().all(|(number, _)| *number >= from) => Ok(shards),
            _ => Err(CallError::unexpected()),
        }
    }
}
