//! Byte streams.

use std::{io, net::SocketAddr, os::fd::OwnedFd, rc::Rc};

use bytes::{Bytes, BytesMut};

use crate::LocalFuture;

pub trait Network {
    fn connect(&self, address: SocketAddr) -> LocalFuture<'static, io::Result<Rc<dyn Stream>>>;

    fn listen(&self, address: SocketAddr) -> io::Result<Box<dyn Listener>>;
}

pub trait Listener {
    fn local_address(&self) -> SocketAddr;

    fn accept(&self) -> LocalFuture<'_, io::Result<Rc<dyn Stream>>>;
}

/// A TCP connection, with at most one read and one write under way. It closes when it is dropped.
pub trait Stream {
    fn local_address(&self) -> SocketAddr;

    fn peer_address(&self) -> SocketAddr;

    /// Appends at least one byte to the spare capacity of `buffer`. The end of the stream is `UnexpectedEof`.
    fn read(&self, buffer: BytesMut) -> LocalFuture<'_, io::Result<BytesMut>>;

    fn write_all(&self, parts: Vec<Bytes>) -> LocalFuture<'_, io::Result<()>>;

    /// Fails the operations under way and all later ones. Bytes already written still go out.
    fn shutdown(&self);

    /// Gives the connection up without ending it, for another reactor to go on with. No operation may be under way.
    fn detach(&self) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// Passes a connection to another reactor of the process, along with what has been learnt from it so far.
pub type Sibling<T> = Box<dyn FnOnce(Rc<dyn Stream>, T)>;

/// Finds the reactor that has what a connection asks for. `None` stands for the one that asks.
pub type Usher<K, T> = Box<dyn Fn(&K) -> Option<Sibling<T>>>;
