//! Connections: two pipes, each ordered and bounded by a window.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io::{self, ErrorKind},
    net::SocketAddr,
    rc::Rc,
};

use bytes::{Buf, Bytes, BytesMut};
use varve_io::{LocalFuture, Signal, Stream, Time};

use crate::{network::Fabric, scheduler::Owner};

/// One direction. `queue` holds the bytes from `consumed` to `sent`, and `consumed <= arrived <= sent`.
#[derive(Default)]
struct Pipe {
    queue: RefCell<VecDeque<Bytes>>,
    sent: Cell<usize>,
    arrived: Cell<usize>,
    consumed: Cell<usize>,
    /// No later packet arrives before this.
    last_arrival: Cell<Time>,
    /// Set when the news arrives that the sender is gone.
    ended: Cell<Option<ErrorKind>>,
    changed: Signal,
}

impl Pipe {
    fn readable(&self) -> usize {
        self.arrived.get() - self.consumed.get()
    }

    fn unread(&self) -> usize {
        self.sent.get() - self.consumed.get()
    }

    fn consume(&self, len: usize, buffer: &mut BytesMut) {
        let mut queue = self.queue.borrow_mut();
        let mut missing = len;
        while missing > 0 {
            let front = queue.front_mut().expect("arrived bytes are queued");
            let step = missing.min(front.len());
            buffer.extend_from_slice(&front[..step]);
            front.advance(step);
            missing -= step;
            if front.is_empty() {
                queue.pop_front();
            }
        }
        self.consumed.update(|consumed| consumed + len);
        self.changed.notify();
    }
}

pub(crate) struct Endpoint {
    fabric: Rc<Fabric>,
    owner: Rc<Owner>,
    local: SocketAddr,
    peer: SocketAddr,
    incoming: Rc<Pipe>,
    outgoing: Rc<Pipe>,
    window_bytes: usize,
    closed: Cell<bool>,
}

impl Endpoint {
    /// Any part of what was written may still arrive before the reset does.
    pub(crate) fn reset_if_crashed(&self) {
        if self.owner.has_crashed() && !self.closed.get() {
            let pipe = &self.outgoing;
            pipe.sent.set(self.fabric.scheduler.rng().usize(pipe.arrived.get()..=pipe.sent.get()));
            self.close(ErrorKind::ConnectionReset);
        }
    }

    fn close(&self, seen_as: ErrorKind) {
        if self.closed.replace(true) {
            return;
        }
        let (outgoing, incoming) = (self.outgoing.clone(), self.incoming.clone());
        self.send(move || {
            outgoing.ended.set(Some(seen_as));
            outgoing.changed.notify();
            incoming.changed.notify();
        });
        self.incoming.changed.notify();
        self.outgoing.changed.notify();
    }

    fn send(&self, packet: impl FnOnce() + 'static) {
        let arrival = self.fabric.arrival(self.local.ip(), self.peer.ip()).max(self.outgoing.last_arrival.get());
        self.outgoing.last_arrival.set(arrival);
        self.fabric.send(self.local.ip(), self.peer.ip(), arrival, packet);
    }

    /// Usually all of `available`; else any part, with a liking for parts that split a header.
    fn chunk(&self, available: usize) -> usize {
        let mut rng = self.fabric.scheduler.rng();
        match rng.u8(..8) {
            0 => rng.usize(1..=available.min(32)),
            1 => rng.usize(1..=available),
            _ => available,
        }
    }

    async fn read(&self, mut buffer: BytesMut) -> io::Result<BytesMut> {
        let spare = buffer.capacity() - buffer.len();
        assert!(spare > 0, "a read needs spare capacity");
        let pipe = &self.incoming;
        pipe.changed.wait_until(|| self.closed.get() || pipe.readable() > 0 || pipe.ended.get().is_some()).await;
        match pipe.ended.get() {
            _ if self.closed.get() => return Err(ErrorKind::ConnectionAborted.into()),
            Some(kind) if pipe.readable() == 0 => return Err(kind.into()),
            _ => pipe.consume(self.chunk(pipe.readable().min(spare)), &mut buffer),
        }
        Ok(buffer)
    }

    async fn write_all(&self, parts: Vec<Bytes>) -> io::Result<()> {
        let mut parts: VecDeque<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        let mut unsent: usize = parts.iter().map(Bytes::len).sum();
        let pipe = &self.outgoing;
        let broken = || self.closed.get() || self.incoming.ended.get().is_some();
        while unsent > 0 && !broken() {
            let room = self.window_bytes - pipe.unread();
            if room == 0 {
                pipe.changed.wait_until(|| broken() || pipe.unread() < self.window_bytes).await;
                continue;
            }
            let len = self.chunk(unsent.min(room));
            self.send_from(&mut parts, len);
            unsent -= len;
        }
        if broken() { Err(ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }

    fn send_from(&self, parts: &mut VecDeque<Bytes>, len: usize) {
        let pipe = self.outgoing.clone();
        let mut missing = len;
        while missing > 0 {
            let mut part = parts.pop_front().expect("unsent bytes are in the parts");
            if part.len() > missing {
                parts.push_front(part.split_off(missing));
            }
            missing -= part.len();
            pipe.queue.borrow_mut().push_back(part);
        }
        let end = pipe.sent.get() + len;
        pipe.sent.set(end);
        self.send(move || {
            // A crash may have taken bytes back.
            pipe.arrived.set(end.min(pipe.sent.get()));
            pipe.changed.notify();
        });
    }
}

pub(crate) struct SimStream(Rc<Endpoint>);

impl SimStream {
    pub(crate) fn pair(fabric: &Rc<Fabric>, ends: [(SocketAddr, Rc<Owner>); 2]) -> [Self; 2] {
        let pipes: [Rc<Pipe>; 2] = Default::default();
        let window_bytes = (64 << 10) << fabric.scheduler.rng().u8(..=5);
        [0, 1].map(|side| {
            let endpoint = Rc::new(Endpoint {
                fabric: fabric.clone(),
                owner: ends[side].1.clone(),
                local: ends[side].0,
                peer: ends[1 - side].0,
                incoming: pipes[side].clone(),
                outgoing: pipes[1 - side].clone(),
                window_bytes,
                closed: Cell::new(false),
            });
            fabric.track(&endpoint);
            // The client may have crashed while its request was under way.
            endpoint.reset_if_crashed();
            Self(endpoint)
        })
    }
}

impl Stream for SimStream {
    fn local_address(&self) -> SocketAddr {
        self.0.local
    }

    fn peer_address(&self) -> SocketAddr {
        self.0.peer
    }

    fn read(&self, buffer: BytesMut) -> LocalFuture<'_, io::Result<BytesMut>> {
        Box::pin(self.0.read(buffer))
    }

    fn write_all(&self, parts: Vec<Bytes>) -> LocalFuture<'_, io::Result<()>> {
        Box::pin(self.0.write_all(parts))
    }

    fn shutdown(&self) {
        self.0.close(ErrorKind::UnexpectedEof);
    }
}

impl Drop for SimStream {
    fn drop(&mut self) {
        self.shutdown();
    }
}
