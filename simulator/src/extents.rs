//! Checks the lists of a snapshot's blocks against what its clone reads.

use std::time::Duration;

use varve_types::{Extents, Inquiry, InquiryId};

use crate::{Event, Snapshot, World, history::BLOCK};

impl World {
    async fn extents(&self, snapshot: &Snapshot, base: Option<&Snapshot>) -> Extents {
        let (id, volume) = (InquiryId(self.number() as u64), snapshot.volume.id);
        let inquiry = Inquiry { snapshot: snapshot.id, base: base.map(|base| base.id), from_block: 0 };
        self.plane.tell(|cluster| cluster.inquiries.insert(volume, [(id, inquiry)].into()));
        let answer = || {
            self.inspect(|cluster| {
                let progress = cluster.progress_of(&cluster.volumes[&volume]);
                progress.and_then(|progress| progress.answers.get(&id)).cloned().ok_or_else(|| format!("{progress:?}"))
            })
        };
        let answer = self.eventually("an inquiry is not answered", Duration::from_secs(60), answer).await;
        self.plane.tell(|cluster| cluster.inquiries.remove(&volume));
        answer.expect("the snapshot exists")
    }

    /// Each with its contents. Without a base, blocks are compared with zeros.
    pub(crate) async fn check_extents(&self, (snapshot, data): (&Snapshot, &[u8]), base: Option<(&Snapshot, &[u8])>) {
        let Extents { ranges, resume_at } = self.extents(snapshot, base.map(|(base, _)| base)).await;
        assert_eq!(resume_at, None, "the volumes are small");
        for (block, found) in data.chunks(BLOCK).enumerate() {
            let differs = found != base.map_or(&[0; BLOCK][..], |(_, before)| &before[block * BLOCK..][..BLOCK]);
            let is_listed = ranges.iter().any(|range| range.contains(&(block as u64)));
            // A change may have been undone, and no host writes zeros.
            let is_right = if base.is_some() { is_listed || !differs } else { is_listed == differs };
            assert!(
                is_right,
                "wrong extents: block {block} of {}, against {:?}: {ranges:?}",
                snapshot.id,
                base.map(|it| it.0.id)
            );
        }
        self.tally.note(Event::ExtentsChecked);
    }
}
