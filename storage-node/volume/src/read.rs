//! Serving a read: the newest acknowledged data, or an error, or a wait. Never a guess.

use std::{cell::Cell, collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use varve_format::{BlockNumber, BlockRange, PAGE_BYTES, StoredBlock};
use varve_io::{BlockError, Issuer};
use varve_segment::{ReadError, Reader};
use varve_types::VolumeId;

use crate::{
    StorageError,
    head::{BLOCKED_AFTER, Head},
    map::{Found, Located},
};

static ZERO_BLOCK: [u8; PAGE_BYTES] = [0; PAGE_BYTES];

/// How often a waiting read looks again.
const RETRY: Duration = Duration::from_millis(100);

/// Counts a read as blocked until it ends.
struct Blocked<'a>(&'a Cell<u32>);

impl Drop for Blocked<'_> {
    fn drop(&mut self) {
        self.0.update(|reads| reads - 1);
    }
}

impl Head {
    pub(crate) async fn read(&self, range: BlockRange, issuer: &Issuer) -> Result<Vec<Bytes>, BlockError> {
        let has_lease = || self.journal.has_lease().map_err(|_| BlockError::NotServing);
        let (mut waiting_since, mut blocked) = (None, None);
        loop {
            self.check_serving(issuer)?;
            if !has_lease()? {
                self.runtime().timeout(RETRY, self.journal.lease_renewal()).await;
                continue;
            }
            let revision = self.ledger.revision();
            match self.read_as_of_now(range).await {
                Ok(blocks) => return Ok(blocks),
                Err(StorageError::Read(ReadError::Unavailable(_))) => {
                    let (now, stamp) = (self.runtime().now(), self.resources.peers.stamp());
                    if now - *waiting_since.get_or_insert(now) >= BLOCKED_AFTER && blocked.is_none() {
                        self.blocked_reads.update(|reads| reads + 1);
                        blocked = Some(Blocked(&self.blocked_reads));
                    }
                    self.runtime().timeout(RETRY, self.resources.peers.changed_since(stamp)).await;
                }
                // The cleaner, a merge or a successor may have deleted the segment meanwhile.
                Err(_) if revision != self.ledger.revision() || !has_lease()? => {}
                Err(error) => {
                    tracing::error!(volume = %self.id, block = range.start.0, %error, "a read failed");
                    return Err(BlockError::Unrecoverable);
                }
            }
        }
    }

    /// All that can change is looked at before the first await, so in the same instant as the lease.
    async fn read_as_of_now(&self, range: BlockRange) -> Result<Vec<Bytes>, StorageError> {
        if range.blocks() != 1 {
            return Box::pin(self.read_many(range)).await;
        }
        let (recent, view) = {
            let map = self.map.borrow();
            (map.recent(range.start), map.tree.view().clone())
        };
        let located = match recent {
            Some(Found::Buffered(data)) => return Ok(vec![self.codec.decode(range.start, data)?]),
            Some(Found::Stored(stored)) => Some(Located { owner: self.id, stored }),
            Some(Found::Zero) => None,
            None => self.look_up_one(&view, range.start).await?,
        };
        let Some(Located { owner, stored }) = located else { return Ok(vec![Bytes::from_static(&ZERO_BLOCK)]) };
        let mut read = self.resources.segments.read_blocks(Reader::Host, owner, &[stored]).await?;
        read[0] = self.codec.decode(range.start, std::mem::take(&mut read[0]))?;
        Ok(read)
    }

    async fn read_many(&self, range: BlockRange) -> Result<Vec<Bytes>, StorageError> {
        let blocks = (range.start.0..range.end.0).map(BlockNumber);
        let (recent, view) = {
            let map = self.map.borrow();
            (blocks.clone().map(|block| map.recent(block)).collect::<Vec<_>>(), map.tree.view().clone())
        };
        let older: Vec<_> = blocks.zip(&recent).filter(|(_, found)| found.is_none()).map(|(block, _)| block).collect();
        let mut older = self.look_up(&view, &older).await?.into_iter();

        let locate = |found: &Option<Found>| match found {
            Some(Found::Stored(stored)) => Some(Located { owner: self.id, stored: *stored }),
            Some(Found::Buffered(_) | Found::Zero) => None,
            None => older.next().flatten(),
        };
        let places: Vec<_> = recent.iter().map(locate).collect();
        let read = self.read_located(Reader::Host, &places).await?;
        let decode = |((found, stored), block): ((_, Bytes), u64)| match found {
            Some(Found::Buffered(data)) => self.codec.decode(BlockNumber(block), data),
            _ if stored.is_empty() => Ok(Bytes::from_static(&ZERO_BLOCK)),
            _ => self.codec.decode(BlockNumber(block), stored),
        };
        Ok(recent.into_iter().zip(read).zip(range.start.0..).map(decode).collect::<Result<_, _>>()?)
    }

    /// The blocks as they are stored. One that has no place is empty.
    pub(crate) async fn read_located(
        &self,
        reader: Reader,
        places: &[Option<Located>],
    ) -> Result<Vec<Bytes>, StorageError> {
        let mut wanted = BTreeMap::<VolumeId, (Vec<usize>, Vec<StoredBlock>)>::new();
        for (index, located) in places.iter().enumerate() {
            located.inspect(|located| wanted.entry(located.owner).or_default().extend([(index, located.stored)]));
        }
        let mut blocks = vec![Bytes::new(); places.len()];
        let reads =
            wanted.iter().map(|(owner, (_, stored))| self.resources.segments.read_blocks(reader, *owner, stored));
        for (read, (indices, _)) in join_all(reads).await.into_iter().zip(wanted.values()) {
            read?.into_iter().zip(indices).for_each(|(stored, index)| blocks[*index] = stored);
        }
        Ok(blocks)
    }
}
