//! The connections that a gRPC port takes. Anyone can open one, so without a bound anyone could use up the descriptors
//! that the store needs.

use std::{
    collections::{HashMap, hash_map::Entry},
    convert::Infallible,
    io::{self, IoSlice},
    net::IpAddr,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{Stream, stream};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    time::sleep,
};
use tonic::transport::server::{Connected, TcpConnectInfo};

/// An accept fails when descriptors or memory run out, which takes a moment to pass.
const ACCEPT_REST: Duration = Duration::from_millis(50);

/// A connection beyond either is closed at once.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub total: usize,
    pub per_address: usize,
}

#[derive(Default)]
struct Census {
    total: usize,
    by_address: HashMap<IpAddr, usize>,
}

fn lock(census: &Mutex<Census>) -> MutexGuard<'_, Census> {
    census.lock().expect("nothing panics while it holds the census")
}

/// It is counted for as long as it lives.
pub struct Connection {
    stream: TcpStream,
    address: IpAddr,
    census: Arc<Mutex<Census>>,
}

impl Connection {
    fn admit(stream: TcpStream, address: IpAddr, census: &Arc<Mutex<Census>>, bounds: Bounds) -> Option<Self> {
        stream.set_nodelay(true).ok()?;
        let mut counts = lock(census);
        if counts.total >= bounds.total || counts.by_address.get(&address).is_some_and(|it| *it >= bounds.per_address) {
            return None;
        }
        counts.total += 1;
        *counts.by_address.entry(address).or_default() += 1;
        Some(Self { stream, address, census: Arc::clone(census) })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut counts = lock(&self.census);
        counts.total -= 1;
        match counts.by_address.entry(self.address) {
            Entry::Occupied(mut count) if *count.get() > 1 => *count.get_mut() -= 1,
            Entry::Occupied(count) => _ = count.remove(),
            Entry::Vacant(_) => {}
        }
    }
}

/// It never ends.
pub fn accept(listener: TcpListener, bounds: Bounds) -> impl Stream<Item = Result<Connection, Infallible>> + Send {
    stream::unfold((listener, Arc::default()), move |(listener, census)| async move {
        loop {
            let Ok((stream, from)) = listener.accept().await else {
                sleep(ACCEPT_REST).await;
                continue;
            };
            if let Some(connection) = Connection::admit(stream, from.ip(), &census, bounds) {
                return Some((Ok(connection), (listener, census)));
            }
        }
    })
}

impl Connected for Connection {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.stream.connect_info()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::{net::Ipv4Addr, pin::pin};

    use futures_util::StreamExt;
    use tokio::{io::AsyncReadExt, net::TcpSocket};

    use super::*;

    #[tokio::test]
    async fn one_address_cannot_take_every_place_and_a_place_that_is_left_is_given_again() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut incoming = pin!(accept(listener, Bounds { total: 3, per_address: 2 }));
        let mut dial_from = async |host| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind((Ipv4Addr::new(127, 0, 0, host), 0).into()).unwrap();
            let mut client = socket.connect(address).await.unwrap();
            tokio::select! {
                taken = incoming.next() => taken,
                _closed = client.read_u8() => None,
            }
        };
        let mut held = Vec::new();
        for (host, has_room) in [(2, true), (2, true), (2, false), (3, true), (4, false)] {
            held.push(dial_from(host).await);
            assert_eq!(held.last().unwrap().is_some(), has_room, "connection {}", held.len());
        }
        held.remove(0);
        assert!(dial_from(2).await.is_some());
    }
}
