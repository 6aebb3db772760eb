//! Making connections: the ring waits for readiness, and a call that cannot block does the rest.
//!
//! So a dropped `accept` loses no connection.

use std::{
    cell::Cell,
    io::{self, ErrorKind},
    net::SocketAddr,
    os::fd::OwnedFd,
    rc::Rc,
    time::Duration,
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use socket2::{Domain, SockAddr, SockRef, Socket, TcpKeepalive, Type};
use varve_io::{Listener, LocalFuture, Network, Stream};

use crate::{
    ring::{Handle, MAX_SOCKETS, Ring},
    stream::RingStream,
};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;
/// Frees the connection of a vanished peer after about a minute. Protocols keep their own, shorter deadlines.
const KEEP_ALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(10)).with_retries(3);

/// One socket's share of the ring.
pub(crate) struct SocketPermit(Rc<Cell<usize>>);

impl Drop for SocketPermit {
    fn drop(&mut self) {
        self.0.update(|open| open - 1);
    }
}

#[derive(Clone)]
pub(crate) struct RingNetwork {
    ring: Rc<Ring>,
    open_sockets: Rc<Cell<usize>>,
}

impl RingNetwork {
    pub(crate) fn new(ring: Rc<Ring>) -> Self {
        Self { ring, open_sockets: Rc::default() }
    }

    fn permit(&self) -> io::Result<SocketPermit> {
        if self.open_sockets.get() == MAX_SOCKETS {
            return Err(io::Error::other(format!("the reactor already has its limit of {MAX_SOCKETS} sockets")));
        }
        self.open_sockets.update(|open| open + 1);
        Ok(SocketPermit(self.open_sockets.clone()))
    }

    async fn dial(self, address: SocketAddr) -> io::Result<Rc<dyn Stream>> {
        let permit = self.permit()?;
        let handle = Handle::pollable(new_socket(address)?);
        let socket = SockRef::from(handle.owned_fd());
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
                self.ring.ready(&handle, libc::POLLOUT).await?;
                socket.take_error()?.map_or(Ok(()), Err)?;
            }
            outcome => outcome?,
        }
        // Dialling a free local port can pick that very port, which would keep its owner from listening again.
        if socket.local_addr()?.as_socket() == Some(address) {
            socket.set_linger(Some(Duration::ZERO))?;
            return Err(ErrorKind::ConnectionRefused.into());
        }
        // The ring waits on a blocking socket, where some kernels would give EAGAIN for a non-blocking one.
        socket.set_nonblocking(false)?;
        self.adopt(handle, &address.into(), permit)
    }

    pub(crate) fn attach(&self, socket: OwnedFd) -> io::Result<Rc<dyn Stream>> {
        let peer = SockRef::from(&socket).peer_addr()?;
        self.adopt(Handle::pollable(socket), &peer, self.permit()?)
    }

    fn adopt(&self, handle: Rc<Handle>, peer: &SockAddr, permit: SocketPermit) -> io::Result<Rc<dyn Stream>> {
        let socket = SockRef::from(handle.owned_fd());
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEP_ALIVE)?;
        let (local, peer) = (canonical(&socket.local_addr()?)?, canonical(peer)?);
        Ok(Rc::new(RingStream::new(self.ring.clone(), handle, local, peer, permit)))
    }
}

impl Network for RingNetwork {
    fn connect(&self, address: SocketAddr) -> LocalFuture<'static, io::Result<Rc<dyn Stream>>> {
        Box::pin(self.clone().dial(address))
    }

    /// `[::]` takes IPv4 connections too.
    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>> {
        let permit = self.permit()?;
        let socket = new_socket(address)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let watcher = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        watcher.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(Box::new(RingListener {
            network: self.clone(),
            address: canonical(&socket.local_addr()?)?,
            socket,
            watcher: Handle::pollable(watcher.0),
            _permit: permit,
        }))
    }
}

struct RingListener {
    network: RingNetwork,
    address: SocketAddr,
    socket: Socket,
    /// The ring polls this epoll set and not the socket. A ring keeps what it polls open for a while after its
    /// process is killed, and an epoll set does not, so a restarted node finds its port free.
    watcher: Rc<Handle>,
    _permit: SocketPermit,
}

impl Listener for RingListener {
    fn local_address(&self) -> SocketAddr {
        self.address
    }

    fn accept(&self) -> LocalFuture<'_, io::Result<Rc<dyn Stream>>> {
        Box::pin(async {
            loop {
                // Waiting first gives other tasks a turn between any two connections of a flood.
                self.network.ring.ready(&self.watcher, libc::POLLIN).await?;
                match self.socket.accept() {
                    Ok((socket, peer)) => {
                        return self.network.adopt(Handle::pollable(socket), &peer, self.network.permit()?);
                    }
                    Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) => {}
                    Err(error) => return Err(error),
                }
            }
        })
    }
}

/// Non-blocking and close-on-exec. With address reuse, no closed connection keeps a listener from its port.
fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    Ok(socket)
}

/// Shows an IPv4 address on a dual-stack socket as IPv4.
fn canonical(address: &SockAddr) -> io::Result<SocketAddr> {
    let mut address = address.as_socket().ok_or(ErrorKind::AddrNotAvailable)?;
    address.set_ip(address.ip().to_canonical());
    Ok(address)
}
