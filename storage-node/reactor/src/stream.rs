//! Receiving and sending on an established connection.

use std::{
    cell::Cell,
    collections::VecDeque,
    io::{self, ErrorKind},
    net::{Shutdown, SocketAddr},
    os::fd::OwnedFd,
    rc::Rc,
};

use bytes::{Buf, Bytes, BytesMut};
use io_uring::opcode;
use socket2::SockRef;
use varve_io::{LocalFuture, Stream};

use crate::{
    network::SocketPermit,
    ring::{Handle, Ring, transfer_len},
};

/// The most parts that one `sendmsg` takes.
const IOV_MAX: usize = libc::UIO_MAXIOV as usize;

pub(crate) struct RingStream {
    ring: Rc<Ring>,
    socket: Rc<Handle>,
    local: SocketAddr,
    peer: SocketAddr,
    shut_down: Cell<bool>,
    _permit: SocketPermit,
}

impl RingStream {
    pub(crate) fn new(
        ring: Rc<Ring>,
        socket: Rc<Handle>,
        local: SocketAddr,
        peer: SocketAddr,
        permit: SocketPermit,
    ) -> Self {
        Self { ring, socket, local, peer, shut_down: Cell::new(false), _permit: permit }
    }

    /// The kernel goes on handing out what it received before a shutdown.
    fn check_open(&self) -> io::Result<()> {
        if self.shut_down.get() { Err(ErrorKind::ConnectionAborted.into()) } else { Ok(()) }
    }

    async fn receive(&self, mut buffer: BytesMut) -> io::Result<BytesMut> {
        self.check_open()?;
        let spare = buffer.spare_capacity_mut();
        assert!(!spare.is_empty(), "a read needs spare capacity");
        let entry = opcode::Recv::new(self.socket.fd(), spare.as_mut_ptr().cast(), transfer_len(spare.len())).build();
        // SAFETY: the entry names `socket`, and points to heap capacity that `buffer` alone owns.
        let (count, mut buffer) = unsafe { self.ring.submit(&self.socket, entry, buffer) }.await;
        self.check_open()?;
        match count? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            // SAFETY: the kernel has written `count` bytes to the start of the spare capacity.
            count => unsafe { buffer.set_len(buffer.len() + count) },
        }
        Ok(buffer)
    }

    async fn send(&self, parts: Vec<Bytes>) -> io::Result<()> {
        self.check_open()?;
        let mut unsent = Unsent::new(parts);
        while !unsent.parts.is_empty() {
            let send = opcode::SendMsg::new(self.socket.fd(), unsent.describe()).flags(libc::MSG_NOSIGNAL as u32);
            let count;
            // SAFETY: the entry names `socket`. The kernel only reads the header, the vectors and the parts, all of
            // which `unsent` keeps in place on the heap.
            (count, unsent) = unsafe { self.ring.submit(&self.socket, send.build(), unsent) }.await;
            self.check_open()?;
            match count? {
                0 => return Err(ErrorKind::WriteZero.into()),
                count => unsent.advance(count),
            }
        }
        Ok(())
    }
}

impl Stream for RingStream {
    fn local_address(&self) -> SocketAddr {
        self.local
    }

    fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    fn read(&self, buffer: BytesMut) -> LocalFuture<'_, io::Result<BytesMut>> {
        Box::pin(self.receive(buffer))
    }

    fn write_all(&self, parts: Vec<Bytes>) -> LocalFuture<'_, io::Result<()>> {
        Box::pin(self.send(parts))
    }

    fn shutdown(&self) {
        if !self.shut_down.replace(true) {
            // This fails only on a connection that is dead already, whose operations end by themselves.
            let _ = SockRef::from(self.socket.owned_fd()).shutdown(Shutdown::Both);
        }
    }

    fn detach(&self) -> io::Result<OwnedFd> {
        self.check_open()?;
        self.socket.owned_fd().try_clone().inspect(|_| self.shut_down.set(true))
    }
}

impl Drop for RingStream {
    /// An abandoned operation keeps the descriptor open until a later turn. The peer need not wait for that.
    fn drop(&mut self) {
        self.shutdown();
    }
}

/// What is left of a write, and its description for the kernel.
struct Unsent {
    /// None is empty.
    parts: VecDeque<Bytes>,
    vectors: Vec<libc::iovec>,
    header: libc::msghdr,
}

impl Unsent {
    fn new(mut parts: Vec<Bytes>) -> Box<Self> {
        parts.retain(|part| !part.is_empty());
        // SAFETY: all zeros is a valid, empty `msghdr`. It has private padding on some targets, so no literal will do.
        let header = unsafe { std::mem::zeroed() };
        Box::new(Self { parts: parts.into(), vectors: Vec::new(), header })
    }

    fn describe(&mut self) -> *const libc::msghdr {
        let vector = |part: &Bytes| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() };
        self.vectors.clear();
        self.vectors.extend(self.parts.iter().take(IOV_MAX).map(vector));
        self.header.msg_iov = self.vectors.as_mut_ptr();
        self.header.msg_iovlen = self.vectors.len() as _;
        &raw const self.header
    }

    fn advance(&mut self, mut sent: usize) {
        while let Some(part) = self.parts.pop_front_if(|part| part.len() <= sent) {
            sent -= part.len();
        }
        if let Some(part) = self.parts.front_mut() {
            part.advance(sent);
        }
    }
}
