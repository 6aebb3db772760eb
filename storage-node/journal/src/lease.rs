//! The head's right to answer reads.
//!
//! w members that were not yet fenced grant it, for [`LEASE`] from when the head *asked*. A successor waits longer
//! than that after its r-th fence, so the two never serve at once. Appends renew it too, and an idle head lets
//! it lapse, so leases cost nothing at rest.

use std::{rc::Rc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use varve_device::Request;
use varve_io::Time;

use crate::{Journal, Stop, head::Head};

pub const LEASE: Duration = Duration::from_secs(1);
/// What a successor waits. It allows for clocks that run 10% apart.
pub(crate) const LEASE_WITH_DRIFT: Duration = Duration::from_millis(1100);

const RETRY: Duration = Duration::from_millis(50);

impl Head {
    pub(crate) fn extend_lease(&self, asked_at: Time) {
        self.lease_until.set(self.lease_until.get().max(asked_at + LEASE));
    }

    async fn renew_lease(self: Rc<Self>) {
        let asked_at = self.peers.runtime().now();
        let calls = self.call_all(&Request::RenewLease { id: self.id }).into_iter();
        let mut answers: FuturesUnordered<_> =
            calls.map(|(member, call)| call.map(move |result| (member, result))).collect();
        let mut grants = 0;
        while grants < self.write_quorum
            && let Some((member, result)) = answers.next().await
        {
            match result {
                Ok(_) => grants += 1,
                Err(error) => self.note_refusal(member, &error),
            }
        }
        if grants == self.write_quorum {
            self.extend_lease(asked_at);
        } else {
            self.peers.runtime().sleep(RETRY).await;
        }
        self.renewing.set(false);
        self.progress.notify();
    }
}

impl Journal {
    /// Whether what the head knows at this instant is the newest state. Starts a renewal when one is due.
    pub fn has_lease(&self) -> Result<bool, Stop> {
        let head = &self.head;
        head.stop.get().map_or(Ok(()), Err)?;
        let left = head.lease_until.get() - head.peers.runtime().now();
        if left < LEASE / 2 && !head.renewing.replace(true) {
            head.peers.runtime().spawn(head.clone().renew_lease());
        }
        Ok(!left.is_zero())
    }

    /// Waits until [`Journal::has_lease`] is worth asking again.
    pub async fn lease_renewal(&self) {
        self.head.progress.wait_until(|| self.has_lease() != Ok(false)).await;
    }
}
