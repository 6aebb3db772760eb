//! Operations on the ring, and the ownership of what they point to.
//!
//! - An operation's memory belongs to its [`Op`]. If that is dropped early, the memory moves into the operation's
//!   slot, and is freed when the completion is reaped.
//! - The slot also holds the [`Handle`], so a descriptor is never closed, and its number never reused, while an
//!   entry names it.
//! - The kernel never has more entries than the completion queue has room for; the rest wait here, in order.
//!   Sockets, whose operations may be parked for ever, can fill only part of that room. No device can take more
//!   than its own depth, so a hung one holds up nothing else.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    collections::VecDeque,
    io, mem,
    os::fd::{AsRawFd, OwnedFd},
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use io_uring::{
    EnterFlags, IoUring, opcode,
    squeue::Entry,
    types::{Fd, SubmitArgs, Timespec},
};
use slab::Slab;

pub(crate) const SUBMISSION_ENTRIES: u32 = 512;
pub(crate) const COMPLETION_ENTRIES: u32 = 32_768;
/// With a read and a write parked on each, they leave room for 32 devices at full depth.
pub(crate) const MAX_SOCKETS: usize = 12_000;
/// Enough to saturate an NVMe drive. What waits beyond it is bounded by the callers' own buffers.
const DEVICE_DEPTH: usize = 256;
const _: () = assert!(2 * MAX_SOCKETS + 32 * DEVICE_DEPTH < COMPLETION_ENTRIES as usize);

/// Marks the completion of a cancellation itself, which belongs to no slot.
const CANCELLATION: u64 = u64::MAX;
/// Keeps a far deadline within the range of the kernel's timers.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// A descriptor that operations can name.
pub(crate) struct Handle {
    fd: OwnedFd,
    kind: Kind,
}

enum Kind {
    /// Its operations always run to their end.
    Device { in_flight: Cell<usize>, waiting: RefCell<VecDeque<Entry>> },
    /// Its operations may never end, and are cancelled when nobody waits for them.
    Pollable,
}

impl Handle {
    pub(crate) fn device(fd: impl Into<OwnedFd>) -> Rc<Self> {
        Rc::new(Self { fd: fd.into(), kind: Kind::Device { in_flight: Cell::new(0), waiting: RefCell::default() } })
    }

    pub(crate) fn pollable(fd: impl Into<OwnedFd>) -> Rc<Self> {
        Rc::new(Self { fd: fd.into(), kind: Kind::Pollable })
    }

    pub(crate) fn owned_fd(&self) -> &OwnedFd {
        &self.fd
    }

    pub(crate) fn fd(&self) -> Fd {
        Fd(self.fd.as_raw_fd())
    }

    fn is_pollable(&self) -> bool {
        matches!(self.kind, Kind::Pollable)
    }

    /// Gives `entry` back if it may start now, and otherwise keeps it.
    fn admit(&self, entry: Entry) -> Option<Entry> {
        if let Kind::Device { in_flight, waiting } = &self.kind {
            if in_flight.get() == DEVICE_DEPTH {
                waiting.borrow_mut().push_back(entry);
                return None;
            }
            in_flight.update(|count| count + 1);
        }
        Some(entry)
    }

    /// Notes a completion, and gives the entry that takes its place.
    fn admit_next(&self) -> Option<Entry> {
        let Kind::Device { in_flight, waiting } = &self.kind else { return None };
        let next = waiting.borrow_mut().pop_front();
        if next.is_none() {
            in_flight.update(|count| count - 1);
        }
        next
    }
}

enum Slot {
    Running { handle: Rc<Handle>, waker: Option<Waker> },
    Abandoned { handle: Rc<Handle>, _memory: Box<dyn Any> },
    Complete(i32),
}

pub(crate) struct Ring {
    uring: RefCell<IoUring>,
    /// A slot's key is its entry's user data. A cancellation cannot hit a key's next user, which queues behind it.
    slots: RefCell<Slab<Slot>>,
    unsubmitted: RefCell<VecDeque<Entry>>,
    /// Entries put in the submission queue whose completions have not been reaped.
    in_kernel: Cell<u32>,
    drained: Cell<bool>,
}

impl Ring {
    pub(crate) fn new(uring: IoUring) -> Self {
        Self {
            uring: RefCell::new(uring),
            slots: RefCell::default(),
            unsubmitted: RefCell::default(),
            in_kernel: Cell::new(0),
            drained: Cell::new(false),
        }
    }

    /// Queues `entry` for the next turn, whether or not the result is ever polled.
    ///
    /// # Safety
    /// `entry` names no descriptor but `handle`'s. Its pointers lead only to heap memory that `memory` keeps
    /// alive, that stays in place when `memory` moves, and that nothing else uses if the kernel writes to it.
    pub(crate) unsafe fn submit<T: 'static>(self: &Rc<Self>, handle: &Rc<Handle>, entry: Entry, memory: T) -> Op<T> {
        let mut slots = self.slots.borrow_mut();
        let key = slots.insert(Slot::Running { handle: handle.clone(), waker: None });
        if self.drained.get() {
            slots[key] = Slot::Complete(-libc::ECANCELED);
        } else {
            self.unsubmitted.borrow_mut().extend(handle.admit(entry.user_data(key as u64)));
        }
        Op { ring: self.clone(), key, memory: Some(memory) }
    }

    /// Waits until `handle` has one of the poll `events`, or an error.
    pub(crate) async fn ready(self: &Rc<Self>, handle: &Rc<Handle>, events: i16) -> io::Result<()> {
        let entry = opcode::PollAdd::new(handle.fd(), events.cast_unsigned().into()).build();
        // SAFETY: the entry names `handle` and holds no pointer.
        unsafe { self.submit(handle, entry, ()) }.await.0.map(drop)
    }

    /// Submits what is queued, waits up to `patience` for a completion, and wakes the tasks that have one. Returns how
    /// many there were.
    pub(crate) fn turn(&self, patience: Option<Duration>) -> u32 {
        let more_to_submit = self.fill_submission_queue();
        self.enter(if more_to_submit { Some(Duration::ZERO) } else { patience });
        let before = self.in_kernel.get();
        loop {
            let Some(completion) = self.uring.borrow_mut().completion().next() else {
                return before - self.in_kernel.get();
            };
            self.in_kernel.update(|count| count - 1);
            if completion.user_data() != CANCELLATION {
                self.complete(usize::try_from(completion.user_data()).expect("a slot's key"), completion.result());
            }
        }
    }

    /// Ends every operation, and fails all later ones.
    pub(crate) fn drain(&self) {
        self.drained.set(true);
        for (key, slot) in &*self.slots.borrow() {
            if matches!(slot, Slot::Running { handle, .. } if handle.is_pollable()) {
                self.cancel(key);
            }
        }
        while self.in_kernel.get() > 0 || !self.unsubmitted.borrow().is_empty() {
            self.turn(None);
        }
    }

    /// True if only the size of the submission queue held entries back.
    fn fill_submission_queue(&self) -> bool {
        let (mut uring, mut unsubmitted) = (self.uring.borrow_mut(), self.unsubmitted.borrow_mut());
        let mut queue = uring.submission();
        while self.in_kernel.get() < COMPLETION_ENTRIES
            && let Some(entry) = unsubmitted.front()
        {
            // SAFETY: by the contract of `submit`, all that the entry refers to belongs to its `Op` or its slot.
            // Neither lets go before the completion is reaped, and `Drop` reaps before it frees any slot.
            if unsafe { queue.push(entry) }.is_err() {
                return true;
            }
            unsubmitted.pop_front();
            self.in_kernel.update(|count| count + 1);
        }
        false
    }

    fn enter(&self, patience: Option<Duration>) {
        let mut uring = self.uring.borrow_mut();
        let queued = u32::try_from(uring.submission().len()).expect("at most the size of the queue");
        // Otherwise a parked socket read makes an idle core look as if it waited for a disk.
        let flags = if uring.params().is_feature_no_iowait() { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() };
        let wait = |args| uring.submitter().submit_with_args_and_flags(1, &args, flags);
        let timeout = Timespec::from(patience.unwrap_or_default().min(LONGEST_WAIT));
        let outcome = match patience {
            // SAFETY: no argument is passed. Unlike a plain submit, this also runs the kernel's deferred work.
            Some(Duration::ZERO) => unsafe {
                uring.submitter().enter::<libc::sigset_t>(queued, 0, EnterFlags::GETEVENTS.bits(), None)
            },
            Some(_) => wait(SubmitArgs::new().timespec(&timeout)),
            None => wait(SubmitArgs::new()),
        };
        if let Err(error) = outcome {
            // Entries that the kernel did not take stay queued for the next turn.
            let passing = matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR | libc::EAGAIN | libc::EBUSY));
            assert!(passing, "io_uring_enter failed: {error}");
        }
    }

    fn complete(&self, key: usize, result: i32) {
        let slot = mem::replace(&mut self.slots.borrow_mut()[key], Slot::Complete(result));
        let handle = match slot {
            Slot::Running { handle, waker } => {
                waker.into_iter().for_each(Waker::wake);
                handle
            }
            Slot::Abandoned { handle, .. } => {
                self.slots.borrow_mut().remove(key);
                handle
            }
            Slot::Complete(_) => unreachable!("an entry completes once"),
        };
        self.unsubmitted.borrow_mut().extend(handle.admit_next());
    }

    fn cancel(&self, key: usize) {
        self.unsubmitted.borrow_mut().push_back(opcode::AsyncCancel::new(key as u64).build().user_data(CANCELLATION));
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.drain();
    }
}

/// One operation. It ends with the kernel's count or error, and gives the memory back.
pub(crate) struct Op<T: 'static> {
    ring: Rc<Ring>,
    key: usize,
    /// Present for as long as the slot is this operation's.
    memory: Option<T>,
}

impl<T: Unpin> Future for Op<T> {
    type Output = (io::Result<usize>, T);

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { ring, key, memory } = self.get_mut();
        assert!(memory.is_some(), "an operation was polled after its end");
        let mut slots = ring.slots.borrow_mut();
        match &mut slots[*key] {
            Slot::Running { waker: Some(waker), .. } => waker.clone_from(context.waker()),
            Slot::Running { waker, .. } => *waker = Some(context.waker().clone()),
            Slot::Abandoned { .. } => unreachable!("only a dropped operation is abandoned"),
            &mut Slot::Complete(result) => {
                slots.remove(*key);
                let count = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
                return Poll::Ready((count, memory.take().expect("checked above")));
            }
        }
        Poll::Pending
    }
}

impl<T> Drop for Op<T> {
    fn drop(&mut self) {
        let Some(memory) = self.memory.take() else { return };
        let mut slots = self.ring.slots.borrow_mut();
        if let Slot::Running { handle, .. } = &slots[self.key] {
            if handle.is_pollable() {
                self.ring.cancel(self.key);
            }
            slots[self.key] = Slot::Abandoned { handle: handle.clone(), _memory: Box::new(memory) };
        } else {
            slots.remove(self.key);
        }
    }
}

/// The length for an entry. A longer transfer comes out short, and is continued like any other.
pub(crate) fn transfer_len(len: usize) -> u32 {
    const MAX_BYTES: u32 = 1 << 30;
    u32::try_from(len).map_or(MAX_BYTES, |len| len.min(MAX_BYTES))
}
