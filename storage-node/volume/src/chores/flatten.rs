//! Copying the blocks that a clone borrows into its own bottom layer, until it needs its source no more.
//!
//! A block that the bottom layer mentions is not borrowed by any snapshot either. So what has been copied is skipped
//! by itself after a restart, and no position is stored.

use varve_device::Priority;
use varve_format::{BlockNumber, Mapping};
use varve_types::BLOCK_BYTES;

use super::relocate::{Load, Move};
use crate::{
    StorageError,
    head::Head,
    map::{Located, Scan},
};

/// A step looks at no more entries than this, so that flushes and orders get their turn.
const ENTRIES_PER_STEP: usize = 256 << 10;

impl Head {
    /// Clones of this volume read what it borrows, so it keeps that for as long as it lends anything.
    pub(super) fn wants_flattening(&self) -> bool {
        let tree = &self.map.borrow().tree;
        self.agenda.asks_to_flatten()
            && !tree.layers().borrowed.is_empty()
            && !tree.is_fixed(tree.bottom().id)
            && self.has_room_for_runs()
    }

    pub(super) fn borrowed_bytes(&self) -> u64 {
        let map = self.map.borrow();
        let blocks: u64 = map.tree.layers().borrowed.iter().flat_map(|it| &it.runs).map(|run| run.data_entries).sum();
        blocks.saturating_sub(self.agenda.flattened.get().1).saturating_mul(BLOCK_BYTES.into())
    }

    pub(super) async fn flatten(&self) -> Result<(), StorageError> {
        let _turn = self.resources.cleanings.acquire().await;
        let (from, copied) = self.agenda.flattened.get();
        let (mut moves, until) = self.borrowed_blocks(from).await?;
        if !moves.is_empty() {
            moves.sort_by_key(|it| (it.from.owner, it.address()));
            let blocks = self.read_moves(&moves).await.map_err(|(_, error)| error)?;
            // It frees nothing, so it must leave the reserves alone.
            self.store_moves(blocks, Priority::Client).await?;
        }
        self.agenda.flattened.set((until, copied + moves.len() as u64));
        if until == BlockNumber::END {
            self.map.borrow_mut().tree.change(|layers| layers.borrowed.clear());
            self.ledger.ask_for_checkpoint();
        }
        Ok(())
    }

    /// The next segment's worth, and the block before which there are no others.
    async fn borrowed_blocks(&self, from: BlockNumber) -> Result<(Vec<Move>, BlockNumber), StorageError> {
        let (layer, sequence, is_top, runs) = {
            let tree = &self.map.borrow().tree;
            let (layers, bottom) = (tree.layers(), tree.bottom());
            let era = layers.eras.iter().find(|(_, id)| *id == bottom.id).map(|(since, _)| *since);
            let borrowed = layers.borrowed.iter().flat_map(|stack| stack.runs.iter().map(|run| (stack.owner, *run)));
            let runs: Vec<_> = bottom.runs.iter().map(|run| (self.id, *run)).chain(borrowed).collect();
            (bottom.id, era.unwrap_or_default(), bottom.id == layers.top().id, runs)
        };
        let (mut scan, mut moves) = (Scan::start(self, &runs, from).await?, Vec::new());
        let (mut load, pages) = (Load::default(), self.whole_segment_pages());
        for count in 1.. {
            let Some((position, entry)) = scan.next(drop).await? else { break };
            let (owner, block) = (runs[position].0, entry.start);
            if let Mapping::Data(stored) = entry.mapping
                && owner != self.id
                && !(is_top && self.map.borrow().recent(block).is_some())
            {
                let next = Move { layer, block, sequence, from: Located { owner, stored } };
                load = load.with(&next);
                if !load.fits(pages) {
                    return Ok((moves, block));
                }
                moves.push(next);
            }
            if count == ENTRIES_PER_STEP {
                return Ok((moves, entry.end()));
            }
        }
        Ok((moves, BlockNumber::END))
    }
}
