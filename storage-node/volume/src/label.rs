//! What lets a volume be found again from its devices alone: its label, and the copy of a closed volume's root.

use bytes::Bytes;
use varve_format::{Content, PAGE_BYTES, Record, Root, SegmentKey, root_for_shard};
use varve_types::Outline;

use crate::{StorageError, head::Head, map::Tree};

impl Head {
    /// The first call comes before the epoch's first command, so its record is durable before any is acknowledged.
    pub(crate) fn relabel(&self, label: &[u8]) {
        let is_first = !self.has_labelled.get();
        if label.is_empty() || self.halted.get() || !is_first && *self.label.borrow() == label {
            return;
        }
        self.has_labelled.set(true);
        let label = Bytes::copy_from_slice(label);
        self.label.replace(label.clone());
        if is_first || !self.journal.is_full() {
            self.journal.append(Record::Label { epoch: self.journal.epoch(), label }.encode());
        } else {
            self.ledger.ask_for_checkpoint();
        }
    }

    /// All data strips of a row are alike, and then so is its parity. So any one shard has the whole root.
    pub(crate) async fn store_root(&self, root: &[u8]) -> Result<(), StorageError> {
        let strip_bytes = self.layout.strip.bytes() as usize;
        let mut framed = root_for_shard(root);
        framed.resize(framed.len().next_multiple_of(strip_bytes), 0);
        let framed = varve_io::AlignedBuf::padded(&framed);
        let most = usize::from(self.layout.scheme.data());
        let pages = |key: SegmentKey| {
            let map = self.resources.peers.map();
            let k = map.groups.get(&key.group).map_or(most, |group| most.min(group.layout.scheme.data().into()));
            let strips = framed.chunks(strip_bytes).flat_map(|strip| std::iter::repeat_n(strip, k));
            strips.flat_map(|strip| strip.chunks(PAGE_BYTES)).map(|page| framed.slice_ref(page)).collect()
        };
        self.write_segment(Content::Root, framed.len() / PAGE_BYTES * most, pages).await.map(drop)
    }
}

pub fn outline(root: &Root) -> Outline {
    let tree = Tree::new(root.volume, root.layers.clone());
    let snapshots = root.layers.own.iter().filter_map(|layer| layer.snapshot);
    Outline {
        size_bytes: root.size_bytes,
        orders_done: root.layers.orders_done,
        borrows: !root.layers.borrowed.is_empty(),
        snapshots: snapshots.map(|id| (id, tree.image(id).map(|image| image.encode()))).collect(),
    }
}
