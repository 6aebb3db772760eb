//! The oldest generation of each group whose writers the device still obeys.
//!
//! A row counts only when every device of its writer's map has it. So once one of those has raised its floor, the
//! segments of older generations are final, and a slot's new device can copy them without missing a row.

use varve_format::{EntryBody, TableEntry};
use varve_types::{Epoch, Generation, GroupId, VolumeId};

use super::Shards;
use crate::{DeviceError, ShardId};

impl Shards {
    pub(crate) fn floors(&self) -> Vec<(GroupId, Generation)> {
        self.holdings.borrow().floors.iter().map(|(group, (_, floor))| (*group, *floor)).collect()
    }

    pub(crate) fn check_floor(&self, group: GroupId, generation: Generation) -> Result<(), DeviceError> {
        match self.holdings.borrow().floors.get(&group) {
            Some((_, floor)) if *floor > generation => Err(DeviceError::Outdated(*floor)),
            _ => Ok(()),
        }
    }

    /// Takes effect at once, and returns when it is durable and the older writers' appends have ended.
    pub(crate) async fn raise_floor(&self, group: GroupId, generation: Generation) -> Result<(), DeviceError> {
        let table = &self.allocator.table;
        let body = EntryBody::GroupFloor { group, generation };
        let entry =
            TableEntry { volume: VolumeId::from_bytes([0; 16]), epoch: Epoch(0), nonce: 0, units: Vec::new(), body };
        let known = self.holdings.borrow().floors.get(&group).copied();
        if known.is_none_or(|(_, floor)| floor < generation) {
            let (index, _committed_below) = match known {
                Some((index, _)) => (index, table.replace(index, entry)),
                // Floors are never dropped, so they must not take the entries that a takeover needs.
                None if self.holdings.borrow().floors.len() as u64 >= self.allocator.superblock.max_floors() => {
                    return Err(DeviceError::NoSpace);
                }
                None => table.insert(entry)?,
            };
            self.holdings.borrow_mut().floors.insert(group, (index, generation));
        }
        table.commit(table.latest()).await?;

        let is_older = |id: &ShardId| {
            self.stored(*id).is_ok_and(|stored| stored.shard.group == group && stored.shard.generation < generation)
        };
        let older: Vec<_> = self.holdings.borrow().open.keys().copied().filter(is_older).collect();
        for id in older {
            self.hold(id).await;
        }
        Ok(())
    }
}
