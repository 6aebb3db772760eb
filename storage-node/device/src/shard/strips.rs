//! Reading whole strips with their checksums, for repair and scrub, and taking checksums from a segment's owner.

use bytes::Bytes;
use varve_format::{SHARD_HEADER_BYTES, ShardHeader, Standing};

use super::Shards;
use crate::{DeviceError, MAX_READ_BYTES, Response, Seat, ShardId, StripCheck, index::Stored, protocol::require};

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

    /// Copies the shard with `vouched` as its checksums, since a header is never rewritten in place. It stays doubtful,
    /// so it is checked against them even if the process stops first.
    pub(crate) async fn vouch(&self, id: ShardId, seat: Seat, vouched: &[u32]) -> Result<Response, DeviceError> {
        self.locate(id, seat, 0)?;
        let stored = self.stored(id)?;
        let (shard, mut crcs) = (stored.shard, self.strip_crcs(id, &stored).await);
        require(shard.sealed && vouched.len() <= shard.rows as usize, "the shard is open, or has fewer rows")?;
        if !shard.is_doubtful() || crcs.iter().copied().take(vouched.len()).eq(vouched.iter().copied().map(Some)) {
            return self.suspect(id);
        }
        crcs.resize(shard.rows as usize, None);
        crcs.iter_mut().zip(vouched).for_each(|(crc, vouched)| *crc = Some(*vouched));

        let (mut draft, strip) = (self.draft(id, shard).await?, shard.layout.strip.bytes());
        let step = MAX_READ_BYTES / strip;
        for (crcs, first_row) in crcs.chunks(step as usize).zip((0..).step_by(step as usize)) {
            let strips = self.read_strips(id, seat, first_row, step).await?;
            if self.stored(id)? != stored {
                return Err(DeviceError::Closed);
            }
            // The sectors may be readable again one day, and zeros in their place never will.
            if strips.checks.contains(&StripCheck::Unreadable) {
                return self.suspect(id);
            }
            draft.append(vec![strips.data], crcs).await?;
        }
        draft.install(shard.standing).await.map(|()| Response::Done)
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
