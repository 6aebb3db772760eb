//! Turning the memtable into a run, and taking turns at merging runs.

use std::collections::BTreeMap;

use tokio::sync::Semaphore;
use varve_format::{Mapping, References, Run, SegmentKey};

use crate::{StorageError, head::Head, map::RunBuilder};

impl Head {
    /// After a failure the memtable stays frozen, and the next call goes on with it.
    pub(super) async fn flush(&self) -> Result<(), StorageError> {
        let before = self.map.borrow_mut().freeze(self.applied.get()).before;
        // A run may only refer to segments that the table lists.
        self.drain();
        self.signals.chores.wait_until(|| self.replay_point() >= before).await;
        let _turn = self.resources.flushes.acquire().await;

        let (entries, changes, is_base) = {
            let map = self.map.borrow();
            let memtable = &map.frozen.as_ref().expect("only this chore thaws it").memtable;
            (
                memtable.entries(),
                memtable.changes(),
                map.runs().is_empty() && map.tree.has_nothing_below(map.tree.layers().top()),
            )
        };
        let mut builder = RunBuilder::new(self, is_base)?;
        let mut references: BTreeMap<SegmentKey, References> = BTreeMap::new();
        for entry in entries {
            if let Mapping::Data(stored) = entry.mapping {
                references.entry(stored.address.segment).or_default().count(stored.meta);
            }
            builder.push(entry).await?;
        }
        let built = builder.finish().await?;

        {
            let mut map = self.map.borrow_mut();
            map.tree.change(|layers| {
                let runs = &mut layers.own.last_mut().expect("there is always a top").runs;
                let run = built.map(|built| built.file(changes, runs));
                runs.splice(..0, run);
            });
            if let Some(cut) = map.frozen.take().and_then(|frozen| frozen.cut) {
                map.tree.cut(cut, before);
            }
            map.mapped_before = before;
            map.discards.retain(|discard| discard.sequence >= before);
        }
        self.ledger.note_flush(&references, before);
        self.account_for_memtables();
        Ok(())
    }

    /// The runs are chosen only when it is this volume's turn, since more may have come while it waited.
    pub(super) async fn merge_in_turn(
        &self,
        turns: &Semaphore,
        choose: fn(&Self) -> Option<Vec<Run>>,
    ) -> Result<(), StorageError> {
        let _turn = turns.acquire().await;
        let Some(runs) = choose(self) else { return Ok(()) };
        self.map.borrow_mut().merging.extend(runs.iter().map(|run| run.id));
        let outcome = self.merge(&runs).await;
        self.map.borrow_mut().merging.retain(|id| !runs.iter().any(|run| run.id == *id));
        outcome
    }
}
