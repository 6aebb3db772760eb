//! One of this cluster's devices, as the control plane hears of it.

use std::{collections::BTreeMap, rc::Rc};

use varve_device::{DeviceStore, OpenError};
use varve_io::{Disk, Runtime};
use varve_repair::Keeper;
use varve_types::{DeviceId, DeviceReport, DeviceState};

/// One that cannot be opened is reported as failed, and the others serve on.
pub struct Device {
    id: DeviceId,
    path: String,
    size_bytes: u64,
    store: Result<Rc<DeviceStore>, OpenError>,
}

impl Device {
    pub async fn open(runtime: Rc<dyn Runtime>, disk: Rc<dyn Disk>, id: DeviceId, path: String) -> Self {
        let (size_bytes, store) = (disk.size_bytes(), DeviceStore::open(runtime, disk).await);
        if let Err(error) = &store {
            tracing::error!(?path, %id, %error, "a device cannot be opened");
        }
        Self { id, path, size_bytes, store }
    }

    pub fn store(&self) -> Option<&Rc<DeviceStore>> {
        self.store.as_ref().ok()
    }

    pub(crate) fn report(&self, keepers: &BTreeMap<DeviceId, Rc<Keeper>>) -> DeviceReport {
        let bare = |state, size_bytes| DeviceReport::bare(self.id, self.path.clone(), state, size_bytes);
        let usage = match &self.store {
            Ok(store) => store.usage(),
            Err(error) => return bare(DeviceState::Failed { reason: error.to_string() }, self.size_bytes),
        };
        let keeper = keepers.get(&self.id);
        DeviceReport {
            used_bytes: usage.used_bytes,
            written_bytes: usage.written_bytes,
            volumes: usage.volumes,
            room_bytes: usage.room_bytes,
            group_bytes: usage.group_bytes,
            copies: keeper.map(|keeper| keeper.copies()).unwrap_or_default(),
            scrub: keeper.and_then(|keeper| keeper.scrub()),
            ..bare(usage.state, usage.size_bytes)
        }
    }
}
