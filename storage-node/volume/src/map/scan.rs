//! Walking several runs side by side, in order. It streams, so its memory does not depend on their size.

use std::collections::VecDeque;

use bytes::Bytes;
use varve_format::{BlockNumber, FormatError, MapEntry, MapPage, Mapping, PageRef, Run, StoredBlock};
use varve_segment::Reader;
use varve_types::VolumeId;

use crate::{StorageError, head::Head};

/// How many leaves a cursor reads at once, and how many all cursors together.
const READ_AHEAD: usize = 32;
const MAX_LEAVES: usize = 1536;
/// A scan seldom waits by itself, and clients share its thread.
const ENTRIES_PER_TURN: u64 = 2048;

/// Walks a run in order. It bypasses the cache, as it needs each page once.
struct Cursor {
    owner: VolumeId,
    /// Pages that end before this block are not read.
    from: BlockNumber,
    read_ahead: usize,
    /// Pages still to visit with their levels, the next one last.
    pending: Vec<(u8, PageRef)>,
    leaves: VecDeque<Bytes>,
    entries: std::vec::IntoIter<MapEntry>,
    current: Option<MapEntry>,
}

impl Cursor {
    /// Moves to the first entry of the next leaf, if there is one.
    async fn refill(&mut self, head: &Head) -> Result<(), StorageError> {
        let misplaced = FormatError::Invalid("place in the map");
        while self.leaves.is_empty() {
            let Some(&(level, _)) = self.pending.last() else { return Ok(()) };
            let next = std::iter::from_fn(|| self.pending.pop_if(|(other, _)| *other == level));
            let references: Vec<_> =
                next.take(if level == 0 { self.read_ahead } else { 1 }).map(|(_, page)| page).collect();
            let pages = head.resources.segments.read_blocks(Reader::Chore, self.owner, &references).await?;
            if level == 0 {
                self.leaves = pages.into();
            } else {
                let MapPage::Index(children) = MapPage::decode(&pages[0])? else { return Err(misplaced.into()) };
                let passed = children.partition_point(|child| child.start <= self.from).saturating_sub(1);
                self.pending.extend(children[passed..].iter().rev().map(|child| (level - 1, child.page)));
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

pub(crate) struct Scan<'a> {
    head: &'a Head,
    cursors: Vec<Cursor>,
    entries: u64,
}

impl<'a> Scan<'a> {
    /// `runs` are newest first, each with its owner.
    pub(crate) async fn start(
        head: &'a Head,
        runs: &[(VolumeId, Run)],
        from: BlockNumber,
    ) -> Result<Self, StorageError> {
        let (mut cursors, read_ahead) = (Vec::new(), (MAX_LEAVES / runs.len().max(1)).clamp(1, READ_AHEAD));
        for &(owner, run) in runs {
            let (pending, leaves, entries) = (vec![(run.height, run.root)], VecDeque::new(), Vec::new().into_iter());
            let mut cursor = Cursor { owner, from, read_ahead, pending, leaves, entries, current: None };
            cursor.refill(head).await?;
            cursor.skip_to(head, from, drop).await?;
            cursors.push(cursor);
        }
        Ok(Self { head, cursors, entries: 0 })
    }

    /// The next entry that shows, with the position of its run. `hidden` is shown the blocks that it covers.
    pub(crate) async fn next(
        &mut self,
        mut hidden: impl FnMut(StoredBlock),
    ) -> Result<Option<(usize, MapEntry)>, StorageError> {
        self.entries += 1;
        if self.entries.is_multiple_of(ENTRIES_PER_TURN) {
            self.head.runtime().give_way().await;
        }
        let Some((newest, entry)) = winner(&self.cursors) else { return Ok(None) };
        for (age, cursor) in self.cursors.iter_mut().enumerate() {
            let note = |passed: MapEntry| match passed.mapping {
                Mapping::Data(stored) if age != newest => hidden(stored),
                _ => {}
            };
            cursor.skip_to(self.head, entry.end(), note).await?;
        }
        Ok(Some((newest, entry)))
    }
}
