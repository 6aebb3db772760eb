//! Merging neighbouring runs into one. It streams, so its memory does not depend on their size.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use varve_format::{BlockNumber, FormatError, MapEntry, MapPage, Mapping, PageRef, Run, SegmentKey};

use super::RunBuilder;
use crate::{StorageError, head::Head};

/// How many leaves a cursor reads at once.
const READ_AHEAD: usize = 32;

/// Walks a run in order. It bypasses the cache, as it needs each page once.
struct Cursor {
    /// Pages still to visit with their levels, the next one last.
    pending: Vec<(u8, PageRef)>,
    leaves: VecDeque<Bytes>,
    entries: std::vec::IntoIter<MapEntry>,
    current: Option<MapEntry>,
}

impl Cursor {
    async fn start(head: &Head, run: &Run) -> Result<Self, StorageError> {
        let pending = vec![(run.height, run.root)];
        let mut cursor = Self { pending, leaves: VecDeque::new(), entries: Vec::new().into_iter(), current: None };
        cursor.refill(head).await?;
        Ok(cursor)
    }

    /// Moves to the first entry of the next leaf, if there is one.
    async fn refill(&mut self, head: &Head) -> Result<(), StorageError> {
        let misplaced = FormatError::Invalid("place in the map");
        while self.leaves.is_empty() {
            let Some(&(level, _)) = self.pending.last() else { return Ok(()) };
            let next = std::iter::from_fn(|| self.pending.pop_if(|(other, _)| *other == level));
            let references: Vec<_> = next.take(if level == 0 { READ_AHEAD } else { 1 }).map(|(_, page)| page).collect();
            let pages = head.resources.segments.read_blocks(head.id, &references).await?;
            if level == 0 {
                self.leaves = pages.into();
            } else {
                let MapPage::Index(children) = MapPage::decode(&pages[0])? else { return Err(misplaced.into()) };
                self.pending.extend(children.iter().rev().map(|child| (level - 1, child.page)));
            }
        }
        let leaf = self.leaves.pop_front().unwrap_or_default();
        let MapPage::Leaf(entries) = MapPage::decode(&leaf)? else { return Err(misplaced.into()) };
        self.entries = entries.into_iter();
        self.current = self.entries.next();
        Ok(())
    }

    /// Skips what lies before `end`, and shows `passed` each entry that it leaves wholly behind.
    async fn skip_to(
        &mut self,
        head: &Head,
        end: BlockNumber,
        mut passed: impl FnMut(MapEntry),
    ) -> Result<(), StorageError> {
        while let Some(entry) = self.current.filter(|entry| entry.start < end) {
            if entry.end() > end {
                self.current = Some(MapEntry { start: end, mapping: Mapping::Zeros { blocks: entry.end().0 - end.0 } });
                break;
            }
            passed(entry);
            self.current = self.entries.next();
            if self.current.is_none() {
                Box::pin(self.refill(head)).await?;
            }
        }
        Ok(())
    }
}

/// The entry that starts first, from the newest run that has one there, cut short where a newer run has its next.
fn winner(cursors: &[Cursor]) -> Option<(usize, MapEntry)> {
    let entries = cursors.iter().enumerate().filter_map(|(age, cursor)| Some((age, cursor.current?)));
    let (age, mut entry) = entries.min_by_key(|(_, entry)| entry.start)?;
    if let Mapping::Zeros { .. } = entry.mapping {
        let end = cursors[..age].iter().filter_map(|newer| Some(newer.current?.start)).fold(entry.end(), Ord::min);
        entry.mapping = Mapping::Zeros { blocks: end.0 - entry.start.0 };
    }
    Some((age, entry))
}

impl Head {
    /// `runs` are neighbours in the map, and no other merge is reading them.
    pub(crate) async fn merge(&self, runs: &[Run]) -> Result<(), StorageError> {
        let ids: Vec<_> = runs.iter().map(|run| run.id).collect();
        let is_base = self.map.borrow().runs.last() == runs.last();
        let mut builder = RunBuilder::new(self, is_base)?;
        let mut cursors = Vec::new();
        for run in runs {
            cursors.push(Cursor::start(self, run).await?);
        }
        let mut dropped: BTreeMap<SegmentKey, u16> = BTreeMap::new();
        while let Some((newest, entry)) = winner(&cursors) {
            builder.push(entry).await?;
            for (age, cursor) in cursors.iter_mut().enumerate() {
                let note_hidden = |hidden: MapEntry| match hidden.mapping {
                    Mapping::Data(stored) if age != newest => *dropped.entry(stored.address.segment).or_default() += 1,
                    _ => {}
                };
                cursor.skip_to(self, entry.end(), note_hidden).await?;
            }
        }
        let built = builder.finish().await?;

        let mut map = self.map.borrow_mut();
        let mut list = map.runs.to_vec();
        let first = list.iter().position(|run| run.id == ids[0]).expect("only this merge replaces its runs");
        let hides = runs.iter().map(|run| run.hides_blocks).sum();
        let merged = built.map(|built| built.file(hides, &list[first + ids.len()..]));
        list.splice(first..first + ids.len(), merged);
        map.runs = list.into();
        self.ledger.note_merge(&dropped, &ids);
        self.resources.cache.forget(self.id, &ids);
        Ok(())
    }
}
