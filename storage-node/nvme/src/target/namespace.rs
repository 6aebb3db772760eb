//! An export's state on this node.

use std::{
    cell::{Cell, Ref, RefCell},
    rc::Rc,
};

use varve_io::BlockDevice;

use super::{Export, reserve::Arbiter};
use crate::wire::log::ErrorEntry;

/// What this node has served since it took on the export.
#[derive(Default)]
pub(super) struct Counters {
    pub(super) reads: u64,
    pub(super) writes: u64,
    pub(super) bytes_read: u128,
    pub(super) bytes_written: u128,
    pub(super) media_errors: u64,
    pub(super) last_media_error: Option<ErrorEntry>,
}

pub(super) struct Namespace {
    /// Also that of its ANA group.
    pub(super) id: u32,
    pub(super) export: RefCell<Export>,
    pub(super) device: RefCell<Option<Rc<dyn BlockDevice>>>,
    pub(super) used_bytes: Cell<u64>,
    pub(super) counters: RefCell<Counters>,
    pub(super) arbiter: Arbiter,
}

impl Namespace {
    pub(super) fn new(export: Export) -> Self {
        let (id, used_bytes) = (export.id.namespace, Cell::new(u64::MAX));
        Self {
            id,
            export: RefCell::new(export),
            device: RefCell::default(),
            used_bytes,
            counters: RefCell::default(),
            arbiter: Arbiter::default(),
        }
    }

    pub(super) fn export(&self) -> Ref<'_, Export> {
        self.export.borrow()
    }

    pub(super) fn sector_bytes(&self) -> u32 {
        self.export().sector.bytes()
    }

    pub(super) fn sectors(&self) -> u64 {
        self.export().size_bytes / u64::from(self.sector_bytes())
    }

    /// `None` while the path is inaccessible.
    pub(super) fn device(&self) -> Option<Rc<dyn BlockDevice>> {
        self.device.borrow().clone()
    }

    /// Whether the host may write, or `None` if it may not even see the namespace.
    pub(super) fn is_writable_by(&self, host: &str) -> Option<bool> {
        self.export().access(host).map(|access| !access.is_read_only)
    }

    pub(super) fn lists(&self, host: &str) -> bool {
        self.export().access(host).is_some()
    }
}
