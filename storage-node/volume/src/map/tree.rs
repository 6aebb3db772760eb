//! The tree of layers in memory, and what follows from its shape.
//!
//! - Each stored block and each run belongs to one layer. A layer's runs refer only to blocks of its own eras.
//! - A layer that is neither the top nor a snapshot is *spent*. Without children it is dropped, with one it is folded
//!   into that, and with more it stays.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use varve_format::{Image, Layer, LayerId, Layers, Run, RunId, Sequence, Stack};
use varve_types::{OrderNumber, SnapshotId, VolumeId};

/// A fold waits for merges rather than make a layer of more runs. Merges bring any layer down to half of this.
const MAX_FOLDED_RUNS: usize = 32;

/// What reads go through. A lookup works on the view as it was when it began.
#[derive(Default)]
pub(crate) struct View {
    pub(crate) top: Vec<Run>,
    /// Newest first, each with a number that no other list of runs has had since the volume was opened.
    pub(crate) below: Vec<(u32, Stack)>,
}

pub(crate) struct Tree {
    owner: VolumeId,
    layers: Layers,
    /// The lent layers and their ancestors.
    fixed: BTreeSet<LayerId>,
    children: BTreeMap<LayerId, Vec<LayerId>>,
    run_count: usize,
    view: Rc<View>,
    stacks_numbered: u32,
}

impl Tree {
    pub(crate) fn new(owner: VolumeId, layers: Layers) -> Self {
        let (fixed, children, run_count, view, stacks_numbered) = Default::default();
        let mut tree = Self { owner, layers, fixed, children, run_count, view, stacks_numbered };
        tree.change(|_| {});
        tree
    }

    pub(crate) fn layers(&self) -> &Layers {
        &self.layers
    }

    pub(crate) fn view(&self) -> &Rc<View> {
        &self.view
    }

    /// Borrowed ones too, since the root has them all.
    pub(crate) fn run_count(&self) -> usize {
        self.run_count
    }

    pub(crate) fn change<T>(&mut self, change: impl FnOnce(&mut Layers) -> T) -> T {
        let result = change(&mut self.layers);
        let Layers { own, borrowed, .. } = &self.layers;
        (self.fixed, self.children) = Default::default();
        for layer in own.iter().rev() {
            if layer.is_lent || self.fixed.contains(&layer.id) {
                self.fixed.extend([layer.id].into_iter().chain(layer.parent));
            }
            layer.parent.inspect(|parent| self.children.entry(*parent).or_default().push(layer.id));
        }
        let lists = own.iter().map(|layer| &layer.runs).chain(borrowed.iter().map(|stack| &stack.runs));
        self.run_count = lists.map(Vec::len).sum();

        let stacks = self.shown_by(self.layers.top().parent);
        let number = |stack: Stack| {
            let known = self.view.below.iter().find(|(_, known)| *known == stack).map(|(number, _)| *number);
            self.stacks_numbered += u32::from(known.is_none());
            (known.unwrap_or(self.stacks_numbered), stack)
        };
        let below = stacks.into_iter().map(number).collect();
        self.view = Rc::new(View { top: self.layers.top().runs.clone(), below });
        result
    }

    fn ancestry(&self, layer: Option<LayerId>) -> impl Iterator<Item = &Layer> {
        let find = |id: Option<LayerId>| self.layers.find(id?);
        std::iter::successors(find(layer), move |layer| find(layer.parent))
    }

    fn shown_by(&self, layer: Option<LayerId>) -> Vec<Stack> {
        let runs = self.ancestry(layer).flat_map(|layer| &layer.runs).copied().collect();
        let stacks = [Stack { owner: self.owner, key: self.layers.top().key, runs }]
            .into_iter()
            .chain(self.layers.borrowed.iter().cloned());
        stacks.filter(|stack| !stack.runs.is_empty()).collect()
    }

    pub(crate) fn snapshot(&self, id: SnapshotId) -> Option<&Layer> {
        self.layers.own.iter().find(|layer| layer.snapshot == Some(id))
    }

    pub(crate) fn lends(&self) -> bool {
        !self.fixed.is_empty()
    }

    /// `None` unless it is lent.
    pub(crate) fn image(&self, id: SnapshotId) -> Option<Image> {
        self.snapshot(id).filter(|layer| layer.is_lent).map(|layer| Image(self.shown_by(Some(layer.id))))
    }

    /// The runs that the snapshot shows, newest first, each with its owner.
    pub(crate) fn runs_of(&self, snapshot: SnapshotId) -> Option<Vec<(VolumeId, Run)>> {
        let stacks = self.shown_by(Some(self.snapshot(snapshot)?.id)).into_iter();
        Some(stacks.flat_map(|Stack { owner, runs, .. }| runs.into_iter().map(move |run| (owner, run))).collect())
    }

    /// Likewise, but with a `base` those that only one of the two shows, in no useful order.
    pub(crate) fn runs_apart(&self, snapshot: SnapshotId, base: Option<SnapshotId>) -> Option<Vec<(VolumeId, Run)>> {
        let (mut ours, mut theirs) = (self.runs_of(snapshot)?, base.map_or(Some(Vec::new()), |id| self.runs_of(id))?);
        while ours.last().is_some() && ours.last() == theirs.last() {
            ours.pop();
            theirs.pop();
        }
        Some([ours, theirs].concat())
    }

    /// The layer that lies directly on the borrowed runs.
    pub(crate) fn bottom(&self) -> &Layer {
        self.ancestry(Some(self.layers.top().id)).last().expect("the top is among them")
    }

    /// With nothing below it, zeros are the same as absence.
    pub(crate) fn has_nothing_below(&self, layer: &Layer) -> bool {
        layer.parent.is_none() && self.layers.borrowed.is_empty()
    }

    pub(crate) fn is_fixed(&self, layer: LayerId) -> bool {
        self.fixed.contains(&layer)
    }

    fn is_spent(&self, layer: &Layer) -> bool {
        layer.snapshot.is_none() && layer.id != self.layers.top().id
    }

    pub(crate) fn is_garbage(&self, layer: &Layer) -> bool {
        self.is_spent(layer) && !self.children.contains_key(&layer.id)
    }

    /// Those whose runs may be replaced, the top first.
    pub(crate) fn changeable(&self) -> impl Iterator<Item = &Layer> {
        self.layers.own.iter().rev().filter(|layer| !self.is_fixed(layer.id) && !self.is_garbage(layer))
    }

    pub(crate) fn layer_with(&self, run: RunId) -> Option<&Layer> {
        self.layers.own.iter().rev().find(|layer| layer.runs.iter().any(|other| other.id == run))
    }

    /// The only layer that may still refer to a block which this record wrote.
    pub(crate) fn layer_of(&self, sequence: Sequence) -> Option<&Layer> {
        let eras = &self.layers.eras;
        let (_, id) = eras[..eras.partition_point(|(since, _)| *since <= sequence)].last()?;
        self.layers.find(*id).filter(|layer| !self.is_garbage(layer))
    }

    /// Freezes the top, which has the records before `since`, and begins another.
    pub(crate) fn cut(&mut self, cut: Cut, since: Sequence) {
        self.change(|layers| {
            let (old, new) = (layers.top().id, LayerId(cut.order.0));
            let parent = match cut.kind {
                CutKind::Snapshot(id) => {
                    layers.find_mut(old).expect("it is the top").snapshot = Some(id);
                    Some(old)
                }
                CutKind::StartOver(parent) => parent,
            };
            layers.own.push(Layer::empty(new, parent, layers.top().key));
            layers.eras.push((since, new));
            layers.orders_done = cut.order;
        });
    }

    /// A spent layer and its only child, if they can become one now.
    pub(crate) fn foldable(&self) -> Option<(LayerId, LayerId)> {
        self.layers.own.iter().filter(|layer| self.is_spent(layer)).find_map(|parent| {
            let [child] = self.children.get(&parent.id)?[..] else { return None };
            let child = self.layers.find(child).filter(|child| !self.is_garbage(child))?;
            // No merge shortens fixed layers, and none is to work on them, so their length does not matter.
            let fits = self.is_fixed(child.id) || parent.runs.len() + child.runs.len() <= MAX_FOLDED_RUNS;
            fits.then_some((parent.id, child.id))
        })
    }

    /// No page is read or written. The blocks that the child hides come to light in a later merge.
    pub(crate) fn fold(&mut self, (parent, child): (LayerId, LayerId)) {
        self.change(|layers| {
            let parent = layers.own.extract_if(.., |layer| layer.id == parent).next().expect("it was just found");
            let layer = layers.find_mut(child).expect("it was just found");
            let below: u64 = parent.runs.iter().map(|run| run.data_entries).sum();
            let covers = |run: &Run| if run.zero_entries > 0 { below } else { run.data_entries };
            let hidden = layer.runs.iter().map(covers).sum::<u64>().min(below);
            layer.runs.last_mut().into_iter().for_each(|base| base.hides_blocks = hidden);
            layer.runs.extend(parent.runs);
            layer.parent = parent.parent;
            layers.eras.iter_mut().filter(|(_, id)| *id == parent.id).for_each(|(_, id)| *id = child);
            layers.eras.dedup_by_key(|(_, id)| *id);
        });
    }

    /// Its eras fall to the layers before them, whose runs lead to none of its blocks.
    pub(crate) fn remove(&mut self, garbage: LayerId) {
        self.change(|layers| {
            layers.own.retain(|layer| layer.id != garbage);
            layers.eras.retain(|(_, id)| *id != garbage);
            layers.eras.dedup_by_key(|(_, id)| *id);
        });
    }
}

/// What becomes of the top once a flush has given it all records up to some point.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    pub(crate) order: OrderNumber,
    pub(crate) kind: CutKind,
}

#[derive(Clone, Copy)]
pub(crate) enum CutKind {
    Snapshot(SnapshotId),
    /// It is spent, and the new top lies on this layer.
    StartOver(Option<LayerId>),
}
