//! What a snapshot may hold. Each read of a clone or of a reverted volume narrows it, so all of them have to agree.

use std::{
    cell::{OnceCell, RefCell},
    fmt,
    rc::Rc,
};

use crate::{
    Volume,
    history::{Content, Tick},
};

pub(crate) struct Picture {
    /// Until it is settled.
    source: RefCell<Option<Rc<Volume>>>,
    asked_for: Tick,
    blocks: OnceCell<RefCell<Vec<Vec<Content>>>>,
}

impl Picture {
    pub(crate) fn begin(volume: &Rc<Volume>) -> Rc<Self> {
        let asked_for = volume.history.borrow_mut().tick();
        Rc::new(Self { source: RefCell::new(Some(volume.clone())), asked_for, blocks: OnceCell::new() })
    }

    /// The snapshot has been taken by now.
    pub(crate) fn settle(&self) -> &RefCell<Vec<Vec<Content>>> {
        self.blocks.get_or_init(|| {
            let source = self.source.take().expect("it is settled once");
            RefCell::new(source.history.borrow_mut().candidates(self.asked_for))
        })
    }

    /// Past the end that its volume had, there are zeros.
    pub(crate) fn candidates(&self, block: usize) -> Vec<Content> {
        self.settle().borrow().get(block).map_or(vec![None], Vec::clone)
    }

    pub(crate) fn narrow(&self, block: usize, content: Content) {
        if let Some(candidates) = self.settle().borrow_mut().get_mut(block) {
            *candidates = vec![content];
        }
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a snapshot asked for at {:?}", self.asked_for)
    }
}
