//! The buffering that both wire protocols put around a stream.

use std::{
    cell::{Cell, RefCell},
    io,
    rc::Rc,
};

use bytes::{Buf, Bytes, BytesMut};

use crate::{Runtime, SECTOR_BYTES, Signal, Stream, yield_now};

/// The receiving half of a stream. After an error or a dropped future it must not be used again.
pub struct Inbox {
    stream: Rc<dyn Stream>,
    buffer: BytesMut,
    /// Follows the traffic, so that a quiet connection holds little and a busy one reads in bulk.
    read_bytes: usize,
}

impl Inbox {
    const MIN_READ_BYTES: usize = 2 << 10;
    const MAX_READ_BYTES: usize = 256 << 10;
    /// From here on, a system call of its own costs less than a copy.
    const DIRECT_BYTES: usize = 48 << 10;

    pub fn new(stream: Rc<dyn Stream>) -> Self {
        Self::resume(stream, BytesMut::new())
    }

    /// Begins with what an earlier reader has left.
    pub fn resume(stream: Rc<dyn Stream>, rest: BytesMut) -> Self {
        Self { stream, buffer: rest, read_bytes: Self::MIN_READ_BYTES }
    }

    /// The next `len` bytes, left in place. The caller bounds `len`.
    pub async fn peek(&mut self, len: usize) -> io::Result<&[u8]> {
        while self.buffer.len() < len {
            let missing = len - self.buffer.len();
            if self.buffer.capacity() - self.buffer.len() < missing.max(self.read_bytes / 4) {
                self.make_room(missing.max(self.read_bytes));
            }
            let before = self.buffer.len();
            self.buffer = self.stream.read(std::mem::take(&mut self.buffer)).await?;
            let received = self.buffer.len() - before;
            let decayed = self.read_bytes - self.read_bytes / 16;
            self.read_bytes = decayed.max(received * 2).clamp(Self::MIN_READ_BYTES, Self::MAX_READ_BYTES);
        }
        Ok(&self.buffer[..len])
    }

    /// The next `len` bytes, without a copy. They keep the whole receive buffer alive, so do not hold them long.
    pub async fn take(&mut self, len: usize) -> io::Result<Bytes> {
        self.peek(len).await?;
        Ok(self.buffer.split_to(len).freeze())
    }

    /// Appends the next `len` bytes to `buffer`. Those of a long run that have not been received yet go straight
    /// there, so the receive buffer never grows to fit it.
    pub async fn copy_to(&mut self, buffer: &mut BytesMut, len: usize) -> io::Result<()> {
        if len < Self::DIRECT_BYTES {
            buffer.extend_from_slice(self.peek(len).await?);
            self.skip(len);
            return Ok(());
        }
        let (end, at_hand) = (buffer.len() + len, len.min(self.buffer.len()));
        buffer.reserve(len);
        buffer.extend_from_slice(&self.buffer[..at_hand]);
        self.skip(at_hand);
        // A read fills all the room that it is given.
        let beyond = buffer.split_off(end);
        while buffer.len() < end {
            *buffer = self.stream.read(std::mem::take(buffer)).await?;
        }
        buffer.unsplit(beyond);
        // Another long run is likely, and whatever the next read takes of it has to be copied.
        self.read_bytes = Self::MIN_READ_BYTES;
        if self.buffer.is_empty() {
            self.buffer = BytesMut::new();
        }
        Ok(())
    }

    /// Like [`Inbox::take`], but a long run starts at a sector boundary in memory, ready for a disk.
    pub async fn take_aligned(&mut self, len: usize) -> io::Result<Bytes> {
        if len < Self::DIRECT_BYTES || self.buffer.len() >= len {
            return self.take(len).await;
        }
        let mut buffer = BytesMut::with_capacity(len + SECTOR_BYTES);
        buffer.resize(buffer.as_ptr().addr().wrapping_neg() % SECTOR_BYTES, 0);
        buffer.advance(buffer.len());
        self.copy_to(&mut buffer, len).await?;
        Ok(buffer.freeze())
    }

    /// What was received and not taken.
    pub fn take_rest(&mut self) -> BytesMut {
        std::mem::take(&mut self.buffer)
    }

    /// Drops bytes that were peeked at.
    pub fn skip(&mut self, len: usize) {
        self.buffer.advance(len);
    }

    /// Unlike `reserve`, this never inherits the size of a larger, earlier buffer.
    fn make_room(&mut self, spare: usize) {
        if !self.buffer.try_reclaim(spare) {
            let mut larger = BytesMut::with_capacity(self.buffer.len() + spare);
            larger.extend_from_slice(&self.buffer);
            self.buffer = larger;
        }
    }
}

/// The sending half of a stream: what is queued during one turn of the reactor leaves in one write.
///
/// Queueing never waits. Whoever produces output bounds it, by waiting on [`Outbox::below`] before taking on more.
pub struct Outbox {
    stream: Rc<dyn Stream>,
    queue: RefCell<Vec<Bytes>>,
    /// The small pieces that follow the queue. They become one part, since each part costs the kernel as much as a copy of them.
    tail: RefCell<BytesMut>,
    queued_total: Cell<u64>,
    written_total: Cell<u64>,
    closed: Cell<bool>,
    queued: Signal,
    written: Signal,
}

impl Outbox {
    /// What [`Outbox::send_small`] is made for.
    pub const SMALL_BYTES: usize = 256;
    const TAIL_BYTES: usize = 4 << 10;

    /// Starts the writing task, which lives until [`Outbox::close`] or a failed write.
    pub fn start(runtime: &(dyn Runtime + 'static), stream: Rc<dyn Stream>) -> Rc<Self> {
        Self::start_with(runtime, stream, yield_now)
    }

    /// Like [`Outbox::start`], but each write waits for a [lull](Runtime::lull).
    pub fn start_gathering(runtime: &Rc<dyn Runtime>, stream: Rc<dyn Stream>) -> Rc<Self> {
        let own = runtime.clone();
        Self::start_with(&**runtime, stream, move || own.lull())
    }

    fn start_with<F: Future<Output = ()> + 'static>(
        runtime: &(dyn Runtime + 'static),
        stream: Rc<dyn Stream>,
        gather: impl Fn() -> F + 'static,
    ) -> Rc<Self> {
        let outbox = Rc::new(Self {
            stream,
            queue: RefCell::default(),
            tail: RefCell::default(),
            queued_total: Cell::new(0),
            written_total: Cell::new(0),
            closed: Cell::new(false),
            queued: Signal::default(),
            written: Signal::default(),
        });
        runtime.spawn(outbox.clone().write_until_closed(gather));
        outbox
    }

    /// Does nothing once closed.
    pub fn send(&self, part: Bytes) {
        if !self.closed.get() && !part.is_empty() {
            self.queued_total.set(self.queued_total.get() + part.len() as u64);
            self.cut_tail();
            self.queue.borrow_mut().push(part);
            self.queued.notify();
        }
    }

    /// Queues what `append` adds to a buffer, unless it is closed.
    pub fn send_small<T>(&self, append: impl FnOnce(&mut BytesMut) -> T) -> T {
        let mut tail = self.tail.borrow_mut();
        if tail.capacity() - tail.len() < Self::SMALL_BYTES {
            let full = std::mem::replace(&mut *tail, BytesMut::with_capacity(Self::TAIL_BYTES));
            self.queue.borrow_mut().extend(Some(full.freeze()).filter(|full| !full.is_empty()));
        }
        let before = tail.len();
        let value = append(&mut tail);
        if self.closed.get() {
            tail.clear();
        } else {
            self.queued_total.update(|total| total + (tail.len() - before) as u64);
            self.queued.notify();
        }
        value
    }

    fn cut_tail(&self) {
        let mut tail = self.tail.borrow_mut();
        if !tail.is_empty() {
            self.queue.borrow_mut().push(tail.split().freeze());
        }
    }

    /// Waits until at most `bytes` are unwritten, or the outbox is closed.
    pub async fn below(&self, bytes: u64) {
        self.written
            .wait_until(|| self.closed.get() || self.queued_total.get() - self.written_total.get() <= bytes)
            .await;
    }

    /// Waits until all that is queued now has been written, or the outbox is closed.
    pub async fn flushed(&self) {
        let target = self.queued_total.get();
        self.written.wait_until(|| self.closed.get() || self.written_total.get() >= target).await;
    }

    pub fn is_closed(&self) -> bool {
        self.closed.get()
    }

    /// Drops what is unwritten and shuts the stream down, which also ends its reader.
    pub fn close(&self) {
        if !self.closed.replace(true) {
            self.queue.take();
            self.tail.take();
            self.stream.shutdown();
            self.queued.notify();
            self.written.notify();
        }
    }

    async fn write_until_closed<F: Future<Output = ()>>(self: Rc<Self>, gather: impl Fn() -> F) {
        while !self.closed.get() {
            self.queued.wait_until(|| self.closed.get() || self.queued_total.get() > self.written_total.get()).await;
            gather().await;
            self.cut_tail();
            let (parts, total) = (self.queue.take(), self.queued_total.get());
            if self.closed.get() || self.stream.write_all(parts).await.is_err() {
                return self.close();
            }
            self.written_total.set(total);
            self.written.notify();
        }
    }
}
