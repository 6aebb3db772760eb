//! An export's state on this node.

use std::{
    cell::{Cell, Ref, RefCell},
    rc::Rc,
};

use varve_io::BlockDevice;

use super::{
    BLOCK_BYTES, Export,
    controller::{Ending, Roster},
};
use crate::wire::log::{ErrorEntry, Notice};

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

pub(super) struct Subsystem {
    export: RefCell<Export>,
    device: RefCell<Option<Rc<dyn BlockDevice>>>,
    pub(super) ana_changes: Cell<u64>,
    pub(super) used_bytes: Cell<u64>,
    pub(super) counters: RefCell<Counters>,
    pub(super) controllers: Roster,
}

impl Subsystem {
    pub(super) fn new(export: Export) -> Self {
        Self {
            export: RefCell::new(export),
            device: RefCell::default(),
            ana_changes: Cell::new(1),
            used_bytes: Cell::new(u64::MAX),
            counters: RefCell::default(),
            controllers: Roster::default(),
        }
    }

    pub(super) fn export(&self) -> Ref<'_, Export> {
        self.export.borrow()
    }

    pub(super) fn blocks(&self) -> u64 {
        self.export().size_bytes / u64::from(BLOCK_BYTES)
    }

    /// `None` while the path is inaccessible.
    pub(super) fn device(&self) -> Option<Rc<dyn BlockDevice>> {
        self.device.borrow().clone()
    }

    pub(super) fn update(&self, export: Export) {
        self.controllers.end_where(Ending::HostRemoved, |controller| !export.hosts.contains(&controller.host.nqn));
        self.controllers.end_where(Ending::IdWithdrawn, |controller| !export.controller_ids.contains(&controller.id));
        let size_bytes = export.size_bytes;
        if self.export.replace(export).size_bytes != size_bytes {
            self.raise(Notice::NamespaceChanged);
        }
    }

    pub(super) fn set_device(&self, device: Option<Rc<dyn BlockDevice>>) {
        match (self.device(), &device) {
            (None, None) => return,
            (Some(old), Some(new)) if Rc::ptr_eq(&old, new) => return,
            (Some(_), _) => self.controllers.end_where(Ending::DeviceWithdrawn, |_| true),
            (None, Some(_)) => {}
        }
        self.device.replace(device);
        self.ana_changes.set(self.ana_changes.get() + 1);
        self.raise(Notice::AnaChanged);
    }

    fn raise(&self, notice: Notice) {
        self.controllers.live().iter().for_each(|controller| controller.raise(notice));
    }
}
