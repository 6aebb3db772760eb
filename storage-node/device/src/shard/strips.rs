//! Reading whole strips with their checksums, for repair and scrub.

use bytes::Bytes;
use varve_format::{SHARD_HEADER_BYTES, ShardHeader, Standing};

use super::Shards;
use crate::{DeviceError, MAX_READ_BYTES, Seat, ShardId, StripCheck, index::Stored, protocol::require};

pub(crate) struct Strips {
    pub(crate) checks: Vec<StripCheck>,
    pub(crate) sealed_rows: Option<u32>,
    pub(crate) data: Bytes,
}

impl Shards {
    pub(crate) async fn read_strips(
        &self,
        id: ShardId,
        seat: Seat,
        first_row: u32,
        rows: u32,
    ) -> Result<Strips, DeviceError> {
        loop {
            self.locate(id, seat, 0)?;
            // A checksum is noted before its strip is written, so appends must end first. Later ones only add rows.
            if let Some(open) = self.open_shard(id) {
                drop(open.writing.write().await);
            }
            let Ok(stored) = self.stored(id) else { continue };
            let strip = stored.shard.layout.strip.bytes();
            require(rows <= MAX_READ_BYTES / strip, "the read is too long")?;
            let rows = first_row.min(stored.shard.rows)..first_row.saturating_add(rows).min(stored.shard.rows);
            let crcs = self.strip_crcs(id, &stored).await;
            let none =
                if stored.shard.standing == Standing::Guessed { StripCheck::Guessed } else { StripCheck::Unknown };
            let check = |row: u32| crcs.get(row as usize).copied().flatten().map_or(none, StripCheck::Crc);
            let mut checks: Vec<_> = rows.clone().map(check).collect();

            let (offset, len) = (SHARD_HEADER_BYTES + rows.start * strip, rows.len() * strip as usize);
            let (data, unreadable) = self.allocator.media.salvage(&stored.units, offset, len).await;
            unreadable.into_iter().for_each(|at| checks[at / strip as usize] = StripCheck::Unreadable);
            if self.stored(id).as_ref() == Ok(&stored) {
                return Ok(Strips { checks, sealed_rows: stored.shard.sealed.then_some(stored.shard.rows), data });
            }
        }
    }

    /// Empty if the header is damaged, or is not this shard's.
    async fn strip_crcs(&self, id: ShardId, stored: &Stored) -> Vec<Option<u32>> {
        if let Some(open) = self.open_shard(id) {
            return open.strip_crcs.borrow().clone();
        }
        let page = self.allocator.media.read_units(&stored.units, 0, SHARD_HEADER_BYTES as usize).await;
        let header = ShardHeader::decode(&page.unwrap_or_default()).ok();
        let header =
            header.filter(|header| header.entry == super::table_entry(id, stored.shard, stored.units.to_vec()));
        let crcs = header.into_iter().flat_map(|header| header.strip_crcs);
        crcs.map(|crc| (crc != ShardHeader::UNKNOWN_CRC).then_some(crc)).collect()
    }
}
