//! The bound on data in flight.
//!
//! - Bytes are taken from the controller's, the host's and the target's share, in that order and first come, first
//!   served. So a stalled controller or host holds no more than its own share.
//! - A connection's reader waits only for [`Pool::Capsules`], whose holders never need a waiting reader. With one pool,
//!   a reader could wait for bytes that are held for H2CData behind it in its own stream.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    pin::pin,
    rc::{Rc, Weak},
};

use futures_util::future::{Either, select};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{CAPSULE_BYTES, MAX_TRANSFER_BYTES};

const HOST_DIVISOR: usize = 2;
const CONTROLLER_DIVISOR: usize = 4;

#[derive(Clone, Copy)]
pub(super) enum Pool {
    /// Data that comes unasked, with its command.
    Capsules,
    /// Data of reads, and of writes that wait for an R2T.
    Transfers,
    /// Capsules whose commands wait for a ceiling or a priority, and so would hold up the readers of other volumes.
    Held,
}

/// Bytes, by pool.
struct Share([Semaphore; 3]);

impl Share {
    fn new(totals: [usize; 3], divisor: usize) -> Self {
        Self(totals.map(|bytes| Semaphore::new(bytes / divisor)))
    }
}

pub(super) struct Budget {
    totals: [usize; 3],
    target: Rc<Share>,
    hosts: RefCell<BTreeMap<String, Weak<Share>>>,
}

impl Budget {
    pub(super) fn new(bytes: usize) -> Self {
        let bytes = bytes.min(Semaphore::MAX_PERMITS);
        let fitting = |bytes: usize, largest: u32| bytes.max(largest as usize * CONTROLLER_DIVISOR);
        let totals = [
            fitting(bytes / 4, CAPSULE_BYTES),
            fitting(bytes / 4 * 3, MAX_TRANSFER_BYTES),
            fitting(bytes / 2, CAPSULE_BYTES),
        ];
        Self { totals, target: Rc::new(Share::new(totals, 1)), hosts: RefCell::default() }
    }

    /// The account of a new controller.
    pub(super) fn open(&self, host: &str) -> Rc<Account> {
        let mut hosts = self.hosts.borrow_mut();
        let share = hosts.get(host).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Rc::new(Share::new(self.totals, HOST_DIVISOR));
            hosts.retain(|_, share| share.strong_count() > 0);
            hosts.insert(host.to_owned(), Rc::downgrade(&share));
            share
        });
        let controller = Share::new(self.totals, CONTROLLER_DIVISOR);
        // With the usual buffer, the host's share has room for all that one controller can send.
        controller.0[Pool::Held as usize].add_permits(self.totals[Pool::Held as usize] / CONTROLLER_DIVISOR);
        Rc::new(Account { controller, host: share, target: self.target.clone() })
    }
}

pub(super) struct Account {
    controller: Share,
    host: Rc<Share>,
    target: Rc<Share>,
}

impl Account {
    pub(super) fn try_reserve(self: &Rc<Self>, pool: Pool, bytes: u32) -> Option<Reservation> {
        let [controller, host, target] = self.semaphores(pool).map(|semaphore| semaphore.try_acquire_many(bytes).ok());
        Some(self.reservation(pool, bytes, [controller?, host?, target?]))
    }

    /// Waits for room. `None` if `cancelled` completes first.
    pub(super) async fn reserve(
        self: &Rc<Self>,
        pool: Pool,
        bytes: u32,
        cancelled: impl Future<Output = ()>,
    ) -> Option<Reservation> {
        let in_order = async {
            let [controller, host, target] = self.semaphores(pool).map(|semaphore| semaphore.acquire_many(bytes));
            Some([controller.await.ok()?, host.await.ok()?, target.await.ok()?])
        };
        match select(pin!(cancelled), pin!(in_order)).await {
            Either::Left(_) => None,
            Either::Right((permits, _)) => Some(self.reservation(pool, bytes, permits?)),
        }
    }

    fn reservation(self: &Rc<Self>, pool: Pool, bytes: u32, permits: [SemaphorePermit<'_>; 3]) -> Reservation {
        permits.into_iter().for_each(SemaphorePermit::forget);
        Reservation { account: self.clone(), pool, bytes: bytes as usize }
    }

    fn semaphores(&self, pool: Pool) -> [&Semaphore; 3] {
        [&self.controller, &self.host, &self.target].map(|share| &share.0[pool as usize])
    }
}

/// Gives its bytes back when dropped.
pub(super) struct Reservation {
    account: Rc<Account>,
    pool: Pool,
    bytes: usize,
}

impl Reservation {
    /// `other` is of the same account and pool.
    pub(super) fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for semaphore in self.account.semaphores(self.pool) {
            semaphore.add_permits(self.bytes);
        }
    }
}
