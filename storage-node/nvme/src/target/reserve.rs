//! Enforcing a namespace's reservations, and changing them.
//!
//! - A change is durable in the volume before it completes, so it holds on any later head.
//! - The commands of a host that loses its access are revoked before the change is stored. So each is either ordered
//!   before the change, or sent again and refused.

use std::cell::RefCell;

use bytes::Bytes;
use tokio::sync::Mutex;
use varve_io::{BlockDevice, Issuer};
use varve_types::{HostId, Reservations};
use zerocopy::{FromZeros, IntoBytes};

use super::{
    io_command::status_of,
    namespace::Namespace,
    reservations::{Change, Use, allows, holds},
    subsystem::Subsystem,
};
use crate::wire::{
    command::DYNAMIC_CONTROLLER,
    reservation::{Registrant, ReportHeader},
    status::Status,
};

#[derive(Default)]
pub(super) struct Arbiter {
    turn: Mutex<()>,
    /// What is being stored, by the holder of the turn.
    coming: RefCell<Option<Reservations>>,
}

/// One command's view of a namespace.
pub(super) struct Session<'a> {
    pub(super) subsystem: &'a Subsystem,
    pub(super) namespace: &'a Namespace,
    pub(super) device: &'a dyn BlockDevice,
    pub(super) host: HostId,
    pub(super) issuer: &'a Issuer,
}

impl Session<'_> {
    pub(super) fn plainly_allows(&self, wanted: Use) -> bool {
        let coming = self.namespace.arbiter.coming.borrow();
        coming.iter().chain([&*self.device.reservations()]).all(|state| allows(state, &self.host, wanted))
    }

    /// A conflict is an I/O error for the host, so it rests neither on a change that may fail nor on a deposed head.
    pub(super) async fn admit(&self, wanted: Use) -> Result<(), Status> {
        drop(self.namespace.arbiter.turn.lock().await);
        if self.plainly_allows(wanted) {
            return Ok(());
        }
        self.confirm().await?;
        let is_refused = !allows(&self.device.reservations(), &self.host, wanted);
        Err(if is_refused { Status::RESERVATION_CONFLICT } else { Status::INTERNAL_PATH_ERROR })
    }

    async fn confirm(&self) -> Result<(), Status> {
        self.device.confirm(self.issuer).await.map_err(status_of)
    }

    pub(super) async fn change(&self, change: Change, data: &[u8]) -> Result<(), Status> {
        // All hosts that state no id would be one registrant.
        if self.host == [0; 16] {
            return Err(Status::HOST_ID_FORMAT);
        }
        let Arbiter { turn, coming } = &self.namespace.arbiter;
        let key = |index: usize| data.as_chunks().0.get(index).map_or(0, |bytes| u64::from_le_bytes(*bytes));
        let _turn = turn.lock().await;
        self.confirm().await?;
        let present = self.device.reservations();
        let next = change.apply(&present, self.host, [key(0), key(1)])?;
        for controller in self.subsystem.controllers.live() {
            let loses =
                |wanted| allows(&present, &controller.host.id, wanted) && !allows(&next, &controller.host.id, wanted);
            if loses(Use::Read) || loses(Use::Write) {
                controller.revoke(self.namespace.id);
            }
        }
        coming.replace(Some(next.clone()));
        // With the host's own issuer this could end early, and the change come into force unawaited.
        let outcome = self.device.keep(next, &Issuer::default()).await;
        coming.take();
        outcome.map_err(status_of)
    }

    pub(super) async fn report(&self, len: u32) -> Result<Bytes, Status> {
        self.confirm().await?;
        let (state, controllers) = (self.device.reservations(), self.subsystem.controllers.live());
        let header = ReportHeader {
            generation: state.generation.into(),
            kind: state.held.map_or(0, |(kind, _)| kind as u8),
            registrants: u16::try_from(state.registrants.len()).unwrap_or(u16::MAX).into(),
            survives_power_loss: 1,
            ..FromZeros::new_zeroed()
        };
        let mut report = header.as_bytes().to_vec();
        for (&host, &key) in &state.registrants {
            let controller = controllers.iter().find(|it| it.host.id == host).map_or(DYNAMIC_CONTROLLER, |it| it.id);
            let (controller, holds, key) = (controller.into(), holds(&state, &host).into(), key.into());
            report.extend(Registrant { controller, holds, key, host, ..FromZeros::new_zeroed() }.as_bytes());
        }
        report.resize(len as usize, 0);
        Ok(report.into())
    }
}
