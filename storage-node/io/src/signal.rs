//! A condition variable for the tasks of one thread.

use std::{
    cell::RefCell,
    future::poll_fn,
    task::{Poll, Waker},
};

/// Whoever changes what a condition reads calls [`Signal::notify`].
#[derive(Default)]
pub struct Signal {
    waiters: RefCell<Waiters>,
}

#[derive(Default)]
struct Waiters {
    next_ticket: u64,
    /// In ticket order, which is the order of waking.
    wakers: Vec<(u64, Waker)>,
}

/// Withdraws a waiter when its future is dropped, so that timed-out waits do not pile up.
struct Registration<'a> {
    signal: &'a Signal,
    ticket: Option<u64>,
}

impl Registration<'_> {
    fn withdraw(&mut self) {
        let Some(ticket) = self.ticket.take() else { return };
        let mut waiters = self.signal.waiters.borrow_mut();
        if let Ok(index) = waiters.wakers.binary_search_by_key(&ticket, |(ticket, _)| *ticket) {
            waiters.wakers.remove(index);
        }
    }

    fn renew(&mut self, waker: &Waker) {
        self.withdraw();
        let mut waiters = self.signal.waiters.borrow_mut();
        let ticket = waiters.next_ticket;
        waiters.next_ticket += 1;
        waiters.wakers.push((ticket, waker.clone()));
        self.ticket = Some(ticket);
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.withdraw();
    }
}

impl Signal {
    /// Makes every waiter check its condition again.
    pub fn notify(&self) {
        for (_, waker) in self.waiters.borrow_mut().wakers.drain(..) {
            waker.wake();
        }
    }

    /// Waits until `check` gives a value. It runs at once, and after each notification.
    pub async fn wait_for<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        let mut registration = Registration { signal: self, ticket: None };
        poll_fn(|context| match check() {
            Some(value) => Poll::Ready(value),
            None => {
                registration.renew(context.waker());
                Poll::Pending
            }
        })
        .await
    }

    pub async fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        self.wait_for(|| condition().then_some(())).await;
    }
}
