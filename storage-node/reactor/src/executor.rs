//! Tasks and their wakers.
//!
//! A task is in the ready queue at most once. A waker on the reactor's own thread puts it there directly; on any
//! other thread it leaves it in a mailbox and rings an eventfd, which a task of the executor's own reads.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io, mem,
    os::fd::AsFd,
    pin::Pin,
    rc::Rc,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::AcqRel},
    },
    task::{Context, Poll, Wake, Waker},
};

use io_uring::opcode;
use nix::sys::eventfd::{EfdFlags, EventFd};
use slab::Slab;
use varve_io::LocalFuture;

use crate::ring::{Handle, Ring};

const MAX_SPARE_ALARMS: usize = 256;

thread_local! {
    /// The executor that is inside `block_on` on this thread.
    static RUNNING: RefCell<Option<Rc<Executor>>> = const { RefCell::new(None) };
}

/// Keys are reused and serials are not, so a late wake-up cannot move another task up the queue.
#[derive(Clone, Copy, PartialEq, Eq)]
struct TaskId {
    key: usize,
    serial: u64,
}

struct Mailbox {
    woken: Mutex<Vec<TaskId>>,
    bell: EventFd,
}

impl Mailbox {
    fn woken(&self) -> MutexGuard<'_, Vec<TaskId>> {
        self.woken.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, task: TaskId) {
        let mut woken = self.woken();
        woken.push(task);
        let first = woken.len() == 1;
        drop(woken);
        if first {
            self.bell.write(1).expect("an eventfd takes a write until its counter overflows");
        }
    }
}

struct Alarm {
    task: TaskId,
    queued: AtomicBool,
    mailbox: Arc<Mailbox>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.queued.swap(true, AcqRel) {
            return;
        }
        let queued_here = RUNNING.try_with(|running| {
            let running = running.borrow();
            let own = running.as_ref().filter(|executor| Arc::ptr_eq(&executor.mailbox, &self.mailbox));
            own.map(|executor| executor.ready.borrow_mut().push_back(self.task)).is_some()
        });
        if queued_here != Ok(true) {
            self.mailbox.post(self.task);
        }
    }
}

struct Poller {
    alarm: Arc<Alarm>,
    waker: Waker,
}

impl Poller {
    fn poll<T>(&self, future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
        // A swap, so that the poll sees what a waker wrote before it found the task already queued.
        self.alarm.queued.swap(false, AcqRel);
        future.poll(&mut Context::from_waker(&self.waker))
    }
}

struct Task {
    future: LocalFuture<'static, ()>,
    poller: Poller,
}

pub(crate) struct Executor {
    /// A slot is empty while its task is polled.
    tasks: RefCell<Slab<Option<Task>>>,
    ready: RefCell<VecDeque<TaskId>>,
    /// Of tasks that have ended. One that a waker still refers to is not used again.
    spare_alarms: RefCell<Vec<Arc<Alarm>>>,
    next_serial: Cell<u64>,
    polls_in_turn: Cell<usize>,
    mailbox: Arc<Mailbox>,
    stopped: Cell<bool>,
}

impl Executor {
    pub(crate) fn start(ring: Rc<Ring>) -> io::Result<Rc<Self>> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?;
        let handle = Handle::pollable(bell.as_fd().try_clone_to_owned()?);
        let executor = Rc::new(Self {
            tasks: RefCell::default(),
            ready: RefCell::default(),
            spare_alarms: RefCell::default(),
            next_serial: Cell::new(0),
            polls_in_turn: Cell::new(0),
            mailbox: Arc::new(Mailbox { woken: Mutex::default(), bell }),
            stopped: Cell::new(false),
        });
        executor.spawn(Box::pin(executor.clone().answer_bell(ring, handle)));
        Ok(executor)
    }

    pub(crate) fn spawn(&self, future: LocalFuture<'static, ()>) {
        if !self.stopped.get() {
            let mut tasks = self.tasks.borrow_mut();
            let poller = self.ready_poller(tasks.vacant_key());
            tasks.insert(Some(Task { future, poller }));
        }
    }

    pub(crate) fn has_ready_tasks(&self) -> bool {
        !self.ready.borrow().is_empty()
    }

    pub(crate) fn polls_in_turn(&self) -> usize {
        self.polls_in_turn.get()
    }

    /// Makes this the thread's running executor, for as long as the session lives.
    pub(crate) fn enter(self: &Rc<Self>) -> Session<'_> {
        RUNNING.with_borrow_mut(|running| {
            assert!(running.is_none(), "block_on was called from inside block_on");
            *running = Some(self.clone());
        });
        self.empty_mailbox();
        Session { executor: self, main: self.ready_poller(usize::MAX) }
    }

    /// Drops every task, and takes no more.
    pub(crate) fn stop(&self) {
        self.stopped.set(true);
        drop(self.tasks.take());
    }

    fn ready_poller(&self, key: usize) -> Poller {
        let task = TaskId { key, serial: self.next_serial.replace(self.next_serial.get() + 1) };
        self.ready.borrow_mut().push_back(task);
        let reuse = |mut alarm: Arc<Alarm>| {
            let unshared = Arc::get_mut(&mut alarm)?;
            (unshared.task, unshared.queued) = (task, AtomicBool::new(true));
            Some(alarm)
        };
        let fresh = || Arc::new(Alarm { task, queued: AtomicBool::new(true), mailbox: self.mailbox.clone() });
        let alarm = self.spare_alarms.borrow_mut().pop().and_then(reuse).unwrap_or_else(fresh);
        Poller { waker: alarm.clone().into(), alarm }
    }

    fn run_task(&self, id: TaskId) {
        let claim = |slot: &mut Option<Task>| slot.take_if(|task| task.poller.alarm.task == id);
        let Some(mut task) = self.tasks.borrow_mut().get_mut(id.key).and_then(claim) else { return };
        if task.poller.poll(task.future.as_mut()).is_pending() {
            self.tasks.borrow_mut()[id.key] = Some(task);
        } else {
            self.tasks.borrow_mut().remove(id.key);
            let Task { future, poller: Poller { alarm, waker } } = task;
            drop((future, waker));
            let mut spare = self.spare_alarms.borrow_mut();
            if spare.len() < MAX_SPARE_ALARMS {
                spare.push(alarm);
            }
        }
    }

    fn empty_mailbox(&self) {
        let woken = mem::take(&mut *self.mailbox.woken());
        self.ready.borrow_mut().extend(woken);
    }

    async fn answer_bell(self: Rc<Self>, ring: Rc<Ring>, bell: Rc<Handle>) {
        let mut counter = vec![0; 8];
        loop {
            let entry = opcode::Read::new(bell.fd(), counter.as_mut_ptr(), 8).build();
            let outcome;
            // SAFETY: the entry names `bell`, and points to the eight heap bytes of `counter`.
            (outcome, counter) = unsafe { ring.submit(&bell, entry, counter) }.await;
            if let Err(error) = outcome {
                assert_eq!(error.kind(), io::ErrorKind::Interrupted, "cannot read the reactor's eventfd: {error}");
            }
            self.empty_mailbox();
        }
    }
}

/// One call of `block_on`, whose future takes its place in the ready queue like any task.
pub(crate) struct Session<'a> {
    executor: &'a Executor,
    main: Poller,
}

impl Session<'_> {
    /// Polls ready tasks in order, until `future` ends, none is left, or `polls` are used up.
    pub(crate) fn run<T>(&self, polls: usize, mut future: Pin<&mut impl Future<Output = T>>) -> Poll<T> {
        for nth in 1..=polls {
            let Some(id) = self.executor.ready.borrow_mut().pop_front() else { break };
            self.executor.polls_in_turn.set(nth);
            if id != self.main.alarm.task {
                self.executor.run_task(id);
            } else if let Poll::Ready(value) = self.main.poll(future.as_mut()) {
                return Poll::Ready(value);
            }
        }
        Poll::Pending
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        RUNNING.take();
    }
}
