//! The task queue, the virtual clock and the one source of randomness.
//!
//! No task or event is run or dropped while a table here is borrowed, because either may call back in.

use std::{
    cell::{Cell, RefCell, RefMut},
    collections::{BTreeMap, VecDeque},
    pin::{Pin, pin},
    rc::Rc,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use fastrand::Rng;
use varve_io::{LocalFuture, Runtime, Signal, Time};

use crate::Clock;

/// Far beyond any scenario, and soon reached by one that only its periodic timers keep alive.
const TIME_LIMIT: Duration = Duration::from_secs(6 * 3600);
/// A busy turn takes time, so that a task which keeps yielding cannot stop the clock.
const TURN_POLLS: u64 = 1024;
const TURN_TIME: Duration = Duration::from_micros(100);
/// This many polls without a moment's rest are a livelock.
const POLL_LIMIT: u64 = 50_000_000;

/// Never reused, so a late wake-up finds nothing.
type TaskId = u64;
/// The deadline, then the order of scheduling.
type EventKey = (Time, u64);
type ReadyQueue = Mutex<VecDeque<TaskId>>;

/// Stands for the life of one process.
#[derive(Default)]
pub(crate) struct Owner {
    crashed: Cell<bool>,
    /// While it is paused, the tasks that have woken since, in that order.
    parked: RefCell<Option<Vec<TaskId>>>,
}

impl Owner {
    pub(crate) fn has_crashed(&self) -> bool {
        self.crashed.get()
    }

    pub(crate) fn mark_crashed(&self) {
        self.crashed.set(true);
    }

    pub(crate) fn pause(&self) {
        self.parked.borrow_mut().get_or_insert_default();
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.parked.borrow().is_some()
    }
}

struct Task {
    future: LocalFuture<'static, ()>,
    owner: Rc<Owner>,
    alarm: Arc<Alarm>,
}

/// Puts a task in the ready queue, at most once.
struct Alarm {
    task: TaskId,
    queued: AtomicBool,
    ready: Arc<ReadyQueue>,
}

impl Alarm {
    fn poll<T>(self: &Arc<Self>, future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
        self.queued.store(false, Relaxed);
        future.poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.queued.swap(true, Relaxed) {
            lock(&self.ready).push_back(self.task);
        }
    }
}

fn lock(ready: &ReadyQueue) -> MutexGuard<'_, VecDeque<TaskId>> {
    ready.lock().unwrap_or_else(PoisonError::into_inner)
}

enum Event {
    Wake(Waker),
    Run(Box<dyn FnOnce()>),
}

pub(crate) struct Scheduler {
    seed: u64,
    rng: RefCell<Rng>,
    now: Cell<Time>,
    next_id: Cell<u64>,
    /// A task is absent while it is polled.
    tasks: RefCell<BTreeMap<TaskId, Task>>,
    ready: Arc<ReadyQueue>,
    events: RefCell<BTreeMap<EventKey, Event>>,
    stopped: Cell<bool>,
    trace_hash: Cell<u64>,
}

impl Scheduler {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            seed,
            rng: RefCell::new(Rng::with_seed(seed)),
            // As on a real machine, the default time is in the past.
            now: Cell::new(Time(Duration::from_secs(1))),
            next_id: Cell::new(0),
            tasks: RefCell::default(),
            ready: Arc::default(),
            events: RefCell::default(),
            stopped: Cell::new(false),
            trace_hash: Cell::new(0),
        }
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed
    }

    pub(crate) fn now(&self) -> Time {
        self.now.get()
    }

    pub(crate) fn rng(&self) -> RefMut<'_, Rng> {
        self.rng.borrow_mut()
    }

    pub(crate) fn trace_hash(&self) -> u64 {
        self.trace_hash.get()
    }

    /// Folds something that has happened into the trace hash.
    pub(crate) fn trace(&self, what: u64) {
        self.trace_hash.update(|hash| (hash.rotate_left(5) ^ what).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    }

    /// When a disk operation or a packet that starts now arrives: one in 64 is a straggler, and each is held up for
    /// as much as `delay` more.
    pub(crate) fn arrival(&self, delay: Duration) -> Time {
        let mut rng = self.rng();
        let micros = if rng.u8(..64) == 0 { rng.u64(1000..8000) } else { rng.u64(20..300) };
        let held_up = if delay.is_zero() { delay } else { delay.mul_f32(rng.f32()) };
        self.now() + Duration::from_micros(micros) + held_up
    }

    pub(crate) fn resume(&self, owner: &Owner) {
        lock(&self.ready).extend(owner.parked.take().into_iter().flatten());
    }

    /// Events with the same time run in the order in which they were scheduled.
    pub(crate) fn at(&self, time: Time, event: impl FnOnce() + 'static) {
        if !self.stopped.get() {
            self.events.borrow_mut().insert((time, self.new_id()), Event::Run(Box::new(event)));
        }
    }

    pub(crate) fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        let main = self.ready_alarm();
        let limit = self.now() + TIME_LIMIT;
        let mut polls = 0;
        loop {
            let next = lock(&self.ready).pop_front();
            let Some(id) = next else {
                let next_event = self.events.borrow().first_key_value().map(|((time, _), _)| *time);
                let Some(time) = next_event else { panic!("seed {}: deadlock: nothing can make progress", self.seed) };
                assert!(time <= limit, "seed {}: not done after {TIME_LIMIT:?} of virtual time", self.seed);
                self.advance_to(time);
                polls = 0;
                continue;
            };
            if id != main.task {
                self.run_task(id);
            } else if let Poll::Ready(value) = main.poll(future.as_mut()) {
                return value;
            }
            polls += 1;
            if polls % TURN_POLLS == 0 {
                assert!(polls < POLL_LIMIT, "seed {}: livelock: tasks keep waking and never wait", self.seed);
                self.advance_to(self.now() + TURN_TIME);
            }
        }
    }

    pub(crate) fn drop_crashed_tasks(&self) {
        let doomed: Vec<_> = self.tasks.borrow_mut().extract_if(.., |_, task| task.owner.has_crashed()).collect();
        drop(doomed);
    }

    /// Drops every task and event, and takes no more. They refer to the scheduler, so nothing else would.
    pub(crate) fn stop(&self) {
        self.stopped.set(true);
        drop(self.tasks.take());
        drop(self.events.take());
    }

    fn new_id(&self) -> u64 {
        self.next_id.replace(self.next_id.get() + 1)
    }

    fn ready_alarm(&self) -> Arc<Alarm> {
        let alarm = Arc::new(Alarm { task: self.new_id(), queued: AtomicBool::new(false), ready: self.ready.clone() });
        alarm.wake_by_ref();
        alarm
    }

    fn run_task(&self, id: TaskId) {
        let Some(mut task) = self.tasks.borrow_mut().remove(&id) else { return };
        if let Some(parked) = &mut *task.owner.clone().parked.borrow_mut() {
            // Its alarm stays set, so it is parked only once.
            parked.push(id);
            self.tasks.borrow_mut().insert(id, task);
            return;
        }
        self.trace(id ^ u64::from(self.now().0.subsec_nanos()) << 32);
        // The task may crash its own process.
        if task.alarm.poll(task.future.as_mut()).is_pending() && !task.owner.has_crashed() {
            self.tasks.borrow_mut().insert(id, task);
        }
    }

    fn advance_to(&self, time: Time) {
        self.now.set(self.now().max(time));
        while let Some(event) = self.take_due_event() {
            match event {
                Event::Wake(waker) => waker.wake(),
                Event::Run(run) => run(),
            }
        }
    }

    fn take_due_event(&self) -> Option<Event> {
        let mut events = self.events.borrow_mut();
        events.first_entry().filter(|first| first.key().0 <= self.now()).map(|first| first.remove())
    }
}

pub(crate) struct SimRuntime {
    pub(crate) scheduler: Rc<Scheduler>,
    pub(crate) owner: Rc<Owner>,
    pub(crate) clock: Clock,
}

impl Runtime for SimRuntime {
    fn now(&self) -> Time {
        self.clock.reading_at(self.scheduler.now())
    }

    fn sleep_until(&self, deadline: Time) -> LocalFuture<'static, ()> {
        let key = (self.clock.time_of(deadline), self.scheduler.new_id());
        Box::pin(Sleep { scheduler: self.scheduler.clone(), key })
    }

    fn spawn_boxed(&self, future: LocalFuture<'static, ()>) {
        if !self.owner.has_crashed() && !self.scheduler.stopped.get() {
            let alarm = self.scheduler.ready_alarm();
            self.scheduler.tasks.borrow_mut().insert(alarm.task, Task { future, owner: self.owner.clone(), alarm });
        }
    }

    fn random(&self) -> u64 {
        self.scheduler.rng().u64(..)
    }

    fn fill_secret(&self, bytes: &mut [u8]) {
        self.scheduler.rng().fill(bytes);
    }
}

struct Sleep {
    scheduler: Rc<Scheduler>,
    key: EventKey,
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if self.scheduler.now() >= self.key.0 {
            return Poll::Ready(());
        }
        self.scheduler.events.borrow_mut().insert(self.key, Event::Wake(context.waker().clone()));
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.scheduler.events.borrow_mut().remove(&self.key);
    }
}

/// Carries the outcome of an event to the one future that waits for it.
pub(crate) struct Promise<T> {
    value: Cell<Option<T>>,
    kept: Signal,
}

impl<T> Promise<T> {
    pub(crate) fn new() -> Rc<Self> {
        Rc::new(Self { value: Cell::new(None), kept: Signal::default() })
    }

    pub(crate) fn keep(&self, value: T) {
        self.value.set(Some(value));
        self.kept.notify();
    }

    pub(crate) async fn wait(self: Rc<Self>) -> T {
        self.kept.wait_for(|| self.value.take()).await
    }
}
