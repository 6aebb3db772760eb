//! A subsystem on this node: its namespaces, and what their changes mean for its controllers.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ops::RangeInclusive,
    rc::Rc,
};

use uuid::Uuid;
use varve_io::BlockDevice;
use varve_types::ChapKeys;

use super::{
    Export,
    controller::{Controller, Ending, Roster},
    namespace::Namespace,
};
use crate::wire::log::Notice;

pub(super) struct Subsystem {
    pub(super) nqn: String,
    pub(super) serial: Uuid,
    pub(super) is_shared: bool,
    pub(super) controller_ids: RefCell<RangeInclusive<u16>>,
    namespaces: RefCell<BTreeMap<u32, Rc<Namespace>>>,
    pub(super) ana_changes: Cell<u64>,
    pub(super) controllers: Roster,
}

impl Subsystem {
    /// Without the export itself.
    pub(super) fn new(export: &Export) -> Self {
        Self {
            nqn: export.id.nqn.clone(),
            serial: export.shared.map_or(export.uuid, |subsystem| subsystem.0),
            is_shared: export.shared.is_some(),
            controller_ids: RefCell::new(export.controller_ids.clone()),
            namespaces: RefCell::default(),
            ana_changes: Cell::new(0),
            controllers: Roster::default(),
        }
    }

    pub(super) fn namespace(&self, id: u32) -> Option<Rc<Namespace>> {
        self.namespaces.borrow().get(&id).cloned()
    }

    /// In order of id.
    pub(super) fn namespaces(&self) -> Vec<Rc<Namespace>> {
        self.namespaces.borrow().values().cloned().collect()
    }

    pub(super) fn seen_by(&self, host: &str) -> impl Iterator<Item = Rc<Namespace>> {
        self.namespaces().into_iter().filter(move |namespace| namespace.lists(host))
    }

    pub(super) fn lists(&self, host: &str) -> bool {
        self.seen_by(host).next().is_some()
    }

    pub(super) fn keys_of(&self, host: &str) -> Option<ChapKeys> {
        self.namespaces().iter().find_map(|namespace| namespace.export().hosts.get(host)?.keys.clone())
    }

    /// The controllers whose hosts see the namespace.
    pub(super) fn users(&self, namespace: &Namespace) -> Vec<Rc<Controller>> {
        self.controllers.live().into_iter().filter(|controller| namespace.lists(&controller.host.nqn)).collect()
    }

    pub(super) fn add(&self, export: Export) {
        let namespace = Rc::new(Namespace::new(export));
        self.namespaces.borrow_mut().insert(namespace.id, namespace.clone());
        self.users(&namespace).iter().for_each(|controller| self.introduce(&namespace, controller));
    }

    /// Linux may remember the state of the namespace's group from an earlier time.
    fn introduce(&self, namespace: &Namespace, controller: &Controller) {
        self.ana_changes.update(|changes| changes + 1);
        controller.note_changed(namespace.id);
        controller.raise(Notice::AnaChanged);
    }

    pub(super) fn remove(&self, namespace: &Namespace) {
        self.namespaces.borrow_mut().remove(&namespace.id);
        self.controllers.end_where(Ending::ExportRemoved, |controller| !self.lists(&controller.host.nqn));
        self.set_device(namespace, None);
        self.users(namespace).iter().for_each(|controller| controller.note_changed(namespace.id));
    }

    pub(super) fn update(&self, namespace: &Namespace, export: Export) {
        let ids = export.controller_ids.clone();
        let (old, new) = (namespace.export.replace(export), namespace.export());
        self.controllers.end_where(Ending::HostRemoved, |controller| !self.lists(&controller.host.nqn));
        self.controllers.end_where(Ending::IdWithdrawn, |controller| !ids.contains(&controller.id));
        self.controller_ids.replace(ids);
        for controller in self.controllers.live() {
            let [before, after] = [&old, &new].map(|export| export.access(&controller.host.nqn));
            if before != after {
                controller.revoke(namespace.id);
            }
            if before.is_none() && after.is_some() {
                self.introduce(namespace, &controller);
            } else if before != after || after.is_some() && old.size_bytes != new.size_bytes {
                controller.note_changed(namespace.id);
            }
        }
    }

    pub(super) fn set_device(&self, namespace: &Namespace, device: Option<Rc<dyn BlockDevice>>) {
        match (namespace.device(), &device) {
            (None, None) => return,
            (Some(old), Some(new)) if Rc::ptr_eq(&old, new) => return,
            // Its controllers serve other volumes too, whose hosts should not have to connect again.
            (Some(_), _) if self.is_shared => self.controllers.live().iter().for_each(|it| it.revoke(namespace.id)),
            (Some(_), _) => self.controllers.end_where(Ending::DeviceWithdrawn, |_| true),
            (None, Some(_)) => {}
        }
        namespace.device.replace(device);
        self.ana_changes.update(|changes| changes + 1);
        self.users(namespace).iter().for_each(|controller| controller.raise(Notice::AnaChanged));
    }
}
