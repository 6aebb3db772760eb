use std::{
    cell::{Cell, RefCell},
    future::{pending, poll_fn},
    rc::Rc,
    task::Poll,
    thread,
    time::Duration,
};

use nix::sys::resource::{UsageWho, getrusage};
use tokio::sync::mpsc;
use varve_io::yield_now;

use crate::Reactor;

#[test]
fn tasks_run_in_order_even_when_a_finished_one_left_a_wake_up_behind() {
    let reactor = Reactor::new().unwrap();
    let (runtime, order) = (reactor.runtime(), Rc::new(RefCell::new(Vec::new())));
    let wake_and_end = || {
        poll_fn(|context| {
            context.waker().wake_by_ref();
            Poll::Ready(())
        })
    };
    runtime.spawn(wake_and_end());
    runtime.spawn(wake_and_end());
    reactor.block_on(async {
        for index in 0..1000 {
            let order = order.clone();
            runtime.spawn(async move { order.borrow_mut().push(index) });
        }
        yield_now().await;
    });
    assert_eq!(order.take(), Vec::from_iter(0..1000));
}

#[test]
fn timers_fire_beside_a_busy_task_and_never_early() {
    let reactor = Reactor::new().unwrap();
    let (runtime, fired) = (reactor.runtime(), Rc::new(RefCell::new(Vec::new())));
    for millis in [30, 10, 20] {
        let (clock, fired) = (runtime.clone(), fired.clone());
        let deadline = runtime.now() + Duration::from_millis(millis);
        runtime.spawn(async move {
            clock.sleep_until(deadline).await;
            fired.borrow_mut().push((deadline, clock.now()));
        });
    }
    reactor.block_on(async {
        while fired.borrow().len() < 3 {
            yield_now().await;
        }
    });
    assert!(fired.borrow().iter().all(|(deadline, woken)| woken >= deadline));
}

#[test]
fn a_cancelled_timer_leaves_nothing_behind() {
    let reactor = Reactor::new().unwrap();
    assert!(reactor.block_on(reactor.runtime().timeout(Duration::MAX, yield_now())).is_some());
    assert_eq!(reactor.runtime.timers.until_next(), None);
}

#[test]
fn an_idle_reactor_sleeps_in_one_piece() {
    let reactor = Reactor::new().unwrap();
    let runtime = reactor.runtime();
    runtime.spawn(runtime.sleep(Duration::MAX));
    reactor.block_on(runtime.sleep(Duration::from_millis(1)));
    let usage = || getrusage(UsageWho::RUSAGE_THREAD).unwrap();
    let before = usage();
    reactor.block_on(runtime.sleep(Duration::from_millis(300)));
    assert!(usage().voluntary_context_switches() - before.voluntary_context_switches() < 10);
}

#[test]
fn no_wake_up_from_another_thread_is_lost() {
    let (to_reactor, mut from_thread) = mpsc::channel(1);
    let (to_other, mut from_reactor) = mpsc::channel(1);
    let other = thread::spawn(move || {
        Reactor::new().unwrap().block_on(async {
            while let Some(count) = from_reactor.recv().await {
                to_reactor.send(count + 1).await.unwrap();
            }
        });
    });
    let total = Reactor::new().unwrap().block_on(async move {
        let mut count = 0;
        for _ in 0..2000 {
            to_other.send(count).await.unwrap();
            count = from_thread.recv().await.unwrap();
        }
        count
    });
    assert_eq!(total, 2000);
    other.join().unwrap();
}

#[test]
fn dropping_the_reactor_drops_its_tasks_and_leaves_their_wakers_harmless() {
    let reactor = Reactor::new().unwrap();
    let (ring, waker) = (Rc::downgrade(&reactor.ring), Rc::new(Cell::new(None)));
    let (slot, runtime) = (waker.clone(), reactor.runtime());
    reactor.runtime().spawn(async move {
        let _cycle = runtime;
        slot.set(Some(poll_fn(|context| Poll::Ready(context.waker().clone())).await));
        pending::<()>().await;
    });
    reactor.block_on(yield_now());
    drop(reactor);
    assert_eq!((Rc::strong_count(&waker), ring.strong_count()), (1, 0));
    let waker = waker.take().unwrap();
    thread::spawn(|| waker.wake()).join().unwrap();
}
