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
pub(crate) const LEASE_WITH_DRIFT: Duration = Duration::from_millis(1120);

const RETRY: Duration = Duration::from_millis(50);

impl Head {
    pub(crate) fn extend_lease(&self, asked_at: Time) {
        self.lease_until.set(self.lease_until.get().max(asked_at + LEASE));
        self.unanswered_since.set(None);
    }

    /// Notes that a quorum is being asked for, and returns the time.
    pub(crate) fn begin_asking(&self) -> Time {
        let now = self.peers.runtime().now();
        self.unanswered_since.update(|since| since.or(Some(now)));
        now
    }

    async fn renew_lease(self: Rc<Self>) {
        let asked_at = self.begin_asking();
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

    /// Whether it has been without a quorum for longer than a successor needs to take over. It then keeps asking
    /// for as long as this is called.
    pub fn is_cut_off(&self) -> bool {
        let Some(since) = self.head.unanswered_since.get() else { return false };
        self.has_lease() == Ok(false) && self.head.peers.runtime().now() - since > LEASE_WITH_DRIFT
    }

    /// Waits until [`Journal::has_lease`] is worth asking again.
    pub async fn lease_renewal(&self) {
        self.head.progress.wait_until(|| self.has_lease() != Ok(false)).await;
    }
}
