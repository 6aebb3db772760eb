//! Merging neighbouring runs into one, and dropping those of a layer that nothing needs.

use std::collections::BTreeMap;

use varve_format::{BlockNumber, Layer, Mapping, References, Run, RunId, SegmentKey, StoredBlock};

use super::{RunBuilder, Scan};
use crate::{StorageError, head::Head};

/// How many references to each segment are gone.
#[derive(Default)]
struct Dropped(BTreeMap<SegmentKey, References>);

impl Dropped {
    fn note(&mut self, stored: StoredBlock) {
        self.0.entry(stored.address.segment).or_default().count(stored.meta);
    }
}

impl Head {
    async fn scan_own(&self, runs: &[Run]) -> Result<Scan<'_>, StorageError> {
        Scan::start(self, &runs.iter().map(|run| (self.id, *run)).collect::<Vec<_>>(), BlockNumber(0)).await
    }

    fn forget_runs(&self, runs: &[Run], dropped: &Dropped) {
        let ids: Vec<RunId> = runs.iter().map(|run| run.id).collect();
        self.ledger.note_merge(&dropped.0, &ids);
        self.resources.cache.forget(self.id, &ids);
    }

    /// `runs` are neighbours in a layer, and no other merge is reading them. A fold may move them to another meanwhile.
    pub(crate) async fn merge(&self, runs: &[Run]) -> Result<(), StorageError> {
        let is_base = {
            let tree = &self.map.borrow().tree;
            let is_last = |layer: &Layer| layer.runs.last() == runs.last() && tree.has_nothing_below(layer);
            tree.layer_with(runs[0].id).is_some_and(is_last)
        };
        let (mut builder, mut dropped) = (RunBuilder::new(self, is_base)?, Dropped::default());
        let mut scan = self.scan_own(runs).await?;
        while let Some((_, entry)) = scan.next(|hidden| dropped.note(hidden)).await? {
            builder.push(entry).await?;
        }
        let built = builder.finish().await?;

        let tree = &mut self.map.borrow_mut().tree;
        let layer = tree.layer_with(runs[0].id).expect("only this merge replaces its runs").id;
        if tree.is_fixed(layer) {
            // It was lent meanwhile, and clones read the runs as they are.
            return Ok(());
        }
        tree.change(|layers| {
            let list = &mut layers.find_mut(layer).expect("it was just found").runs;
            let first = list.iter().position(|run| run.id == runs[0].id).expect("it was just found");
            let (replaced, older) = list[first..].split_at(runs.len());
            let merged = built.map(|built| built.file(replaced.iter().map(|run| run.hides_blocks).sum(), older));
            list.splice(first..first + runs.len(), merged);
        });
        self.forget_runs(runs, &dropped);
        Ok(())
    }

    /// A layer that is garbage, and whose runs no merge is reading.
    pub(crate) fn droppable_layer(&self) -> Option<Layer> {
        let map = self.map.borrow();
        let is_free = |layer: &&Layer| map.tree.is_garbage(layer) && !layer.runs.iter().any(|run| map.is_merging(run));
        map.tree.layers().own.iter().find(is_free).cloned()
    }

    /// Garbage stays garbage, and nothing else changes its runs.
    pub(crate) async fn drop_layer(&self) -> Result<(), StorageError> {
        let _turn = self.resources.major_merges.acquire().await;
        let Some(Layer { id, runs, .. }) = self.droppable_layer() else { return Ok(()) };
        let (mut scan, mut dropped) = (self.scan_own(&runs).await?, Dropped::default());
        while let Some((_, entry)) = scan.next(|hidden| dropped.note(hidden)).await? {
            if let Mapping::Data(stored) = entry.mapping {
                dropped.note(stored);
            }
        }
        self.map.borrow_mut().tree.remove(id);
        self.forget_runs(&runs, &dropped);
        Ok(())
    }
}
