//! A shard that is being copied or rebuilt on this device.
//!
//! The table learns of it only when all of it is durable, in one change that also drops the shard it replaces. So
//! a half-built copy is never read, and a crash leaves no trace of one.

use bytes::Bytes;
use varve_format::{SHARD_HEADER_BYTES, ShardEntry, Standing, shard_units};

use super::{Shards, aligned, table_entry};
use crate::{
    DeviceError, Priority, ShardId,
    index::Stored,
    protocol::require,
    space::{Holder, Units},
};

/// Dropping it gives its room back, so it must not be dropped during a call.
pub struct ShardDraft<'a> {
    shards: &'a Shards,
    id: ShardId,
    shard: ShardEntry,
    replaces: Option<Stored>,
    units: Vec<u32>,
    strip_crcs: Vec<Option<u32>>,
}

impl Shards {
    pub(crate) async fn draft(&self, id: ShardId, shard: ShardEntry) -> Result<ShardDraft<'_>, DeviceError> {
        require(shard.is_valid() && shard.sequence == id.number.sequence, "the shard's slot or size is out of range")?;
        self.hold(id).await;
        let replaces = self.stored(id).ok();
        // A replacement takes no more room in the end, so a full device can still be mended.
        let priority = if replaces.is_some() { Priority::Maintenance } else { Priority::Client };
        let units =
            self.allocator.space.borrow_mut().allocate_shard(shard_units(shard.layout.strip, shard.rows), priority)?;
        Ok(ShardDraft { shards: self, id, shard, replaces, units, strip_crcs: Vec::new() })
    }
}

impl ShardDraft<'_> {
    /// Writes the next rows: one strip for each checksum, which is `None` where nobody can vouch for it.
    pub async fn append(&mut self, strips: Vec<Bytes>, strip_crcs: &[Option<u32>]) -> Result<(), DeviceError> {
        let (data, strip) = (aligned(strips), self.shard.layout.strip.bytes());
        let first_row = u32::try_from(self.strip_crcs.len()).expect("a shard has few rows");
        self.strip_crcs.extend(strip_crcs);
        assert!(data.len() == strip_crcs.len() * strip as usize && self.strip_crcs.len() <= self.shard.rows as usize);
        let offset = SHARD_HEADER_BYTES + first_row * strip;
        self.shards.allocator.media.write_units(&Units::new(&self.units), offset, data).await
    }

    /// Fails with [`DeviceError::Closed`] if the shard was created, sealed, replaced or deleted meanwhile.
    pub async fn install(mut self, standing: Standing) -> Result<(), DeviceError> {
        assert_eq!(self.strip_crcs.len(), self.shard.rows as usize);
        let (Self { shards, id, .. }, shard) = (&self, ShardEntry { standing, ..self.shard });
        let (shards, id, table) = (*shards, *id, &shards.allocator.table);
        let entry = table_entry(id, shard, self.units.clone());
        if shard.sealed {
            shards.write_header(&entry, &self.strip_crcs).await?;
        }
        let _alone = shards.hold(id).await;
        if shards.stored(id).ok() != self.replaces || !shards.holdings.borrow().index.fits_its_group(&shard) {
            return Err(DeviceError::Closed);
        }
        let (index, ticket) = match &self.replaces {
            Some(old) => (old.index, table.replace(old.index, entry)),
            None => table.insert(entry)?,
        };
        {
            let (mut holdings, units) = (shards.holdings.borrow_mut(), Units::new(&std::mem::take(&mut self.units)));
            holdings.remove(id);
            holdings.insert(id, Stored { index, shard, units }, std::mem::take(&mut self.strip_crcs));
        }
        table.commit(ticket).await?;
        self.units = self.replaces.take().map(|old| old.units.to_vec()).unwrap_or_default();
        if shard.is_doubtful() {
            shards.suspected.notify();
        }
        Ok(())
    }
}

impl Drop for ShardDraft<'_> {
    fn drop(&mut self) {
        self.shards.allocator.space.borrow_mut().release(&self.units, Holder::Shard);
    }
}
