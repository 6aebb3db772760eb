//! The room that this reactor's devices can lend.

use std::{pin::pin, rc::Rc, time::Duration};

use bytes::Bytes;
use futures_util::future::{Either, select};
use varve_device::{DeviceStore, Loan, Reply, Response};
use varve_types::DeviceId;

use crate::{CallError, Peers};

impl Peers {
    pub fn lenders(&self) -> impl Iterator<Item = &Rc<DeviceStore>> {
        self.local.iter().filter(|(device, _)| !self.is_suspect(**device)).map(|(_, store)| store)
    }

    /// Whether it takes new segments. One that is being drained or given up must get no data.
    pub fn is_in_service(&self, device: DeviceId) -> bool {
        let map = self.map.borrow();
        map.devices.get(&device).is_some_and(|entry| !entry.condemned)
            && map.groups.values().any(|group| !group.retired && group.slots.iter().any(|slot| slot.device == device))
    }

    /// Like a call, it counts towards what is known of the device. `None` if that is suspect, or falls silent.
    pub async fn read_loan(
        self: &Rc<Self>,
        loan: &Loan,
        (offset, len): (u32, u32),
        patience: Duration,
    ) -> Option<Result<Bytes, CallError>> {
        let device = Some(loan.device()).filter(|device| !self.is_suspect(*device))?;
        let (read, silence) = (pin!(loan.read(offset, len)), pin!(self.silence(device, patience)));
        let Either::Left((read, _)) = select(read, silence).await else { return None };
        let reply = read.map(|payload| Reply { response: Response::Done, payload }).map_err(CallError::from);
        Some(self.note(device, true, reply).map(|reply| reply.payload))
    }
}
