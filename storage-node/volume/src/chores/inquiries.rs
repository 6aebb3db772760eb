//! Telling the control plane which blocks a snapshot has, or where two differ. It reads map pages and no data.

use varve_format::{BlockNumber, Mapping};
use varve_types::{Answer, Extents, Inquiry};

use super::orders::NO_SNAPSHOT;
use crate::{StorageError, head::Head, map::Scan};

/// An answer looks at no more entries than this, so that it comes within seconds.
const ENTRIES_PER_ANSWER: usize = 1 << 20;

impl Head {
    /// A merge may delete a run meanwhile. That is an error, and the next attempt takes the new runs.
    pub(super) async fn answer(&self) -> Result<(), StorageError> {
        let _turn = self.resources.inquiries.acquire().await;
        if let Some((id, inquiry)) = self.agenda.open_inquiry() {
            let answer = self.look_into(inquiry).await?;
            self.agenda.note_answer(id, answer);
        }
        Ok(())
    }

    async fn look_into(&self, Inquiry { snapshot, base, from_block }: Inquiry) -> Result<Answer, StorageError> {
        let runs = self.map.borrow().tree.runs_apart(snapshot, base);
        let Some(runs) = runs else { return Ok(Err(NO_SNAPSHOT.into())) };
        let (mut scan, mut found) = (Scan::start(self, &runs, BlockNumber(from_block)).await?, Extents::default());
        for count in 1.. {
            let Some((_, entry)) = scan.next(drop).await? else { break };
            let (start, end) = (entry.start.0, entry.end().0);
            if found.ranges.len() == Extents::MAX_RANGES || count == ENTRIES_PER_ANSWER {
                found.resume_at = Some(start);
                break;
            }
            match found.ranges.last_mut() {
                _ if base.is_none() && matches!(entry.mapping, Mapping::Zeros { .. }) => {}
                Some(last) if last.end == start => last.end = end,
                _ => found.ranges.push(start..end),
            }
        }
        Ok(Ok(found))
    }
}
