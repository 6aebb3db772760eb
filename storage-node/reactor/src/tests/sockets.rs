//! The other end is the standard library's blocking socket wherever that shows more.

use std::{
    cell::Cell,
    io::{ErrorKind, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    pin::pin,
    rc::Rc,
    thread,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures_util::future::{Either, join, join_all, select};
use varve_io::{Inbox, SECTOR_BYTES, Stream};

use super::disks::temporary_disk;
use crate::Reactor;

const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// Long enough for an operation to be submitted and parked; no test needs it to be longer.
const MOMENT: Duration = Duration::from_millis(5);

fn accepted(reactor: &Reactor) -> (Rc<dyn Stream>, TcpStream) {
    let listener = reactor.network().listen(LOOPBACK).unwrap();
    let far = TcpStream::connect(listener.local_address()).unwrap();
    (reactor.block_on(listener.accept()).unwrap(), far)
}

#[test]
fn thousands_of_parts_make_the_round_trip_over_ipv4_and_ipv6() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let listener = TcpListener::bind(address).unwrap();
        let address = listener.local_addr().unwrap();
        let echo = thread::spawn(move || {
            let (stream, peer) = listener.accept().unwrap();
            std::io::copy(&mut &stream, &mut &stream).unwrap();
            peer
        });
        let mut rng = fastrand::Rng::with_seed(2);
        let mut part = |_| {
            let mut part = vec![0; [0, 1, 100, 20_000][rng.usize(..4)]];
            rng.fill(&mut part);
            Bytes::from(part)
        };
        let parts: Vec<_> = (0..4000).map(&mut part).collect();
        let whole = parts.concat();

        let reactor = Reactor::new().unwrap();
        let stream = reactor.block_on(reactor.network().connect(address)).unwrap();
        let mut inbox = Inbox::new(stream.clone());
        let (sent, received) = reactor.block_on(join(stream.write_all(parts), inbox.take(whole.len())));
        sent.unwrap();
        assert!(received.unwrap() == whole);
        stream.shutdown();
        assert_eq!((stream.local_address(), stream.peer_address()), (echo.join().unwrap(), address));
    }
}

#[test]
fn a_dropped_listener_frees_its_port_and_a_dropped_accept_loses_nothing() {
    let reactor = Reactor::new().unwrap();
    let (runtime, network) = (reactor.runtime(), reactor.network());
    // An address of this test's own, so that no other test takes the port in between.
    let listener = network.listen("127.0.0.77:0".parse().unwrap()).unwrap();
    let address = listener.local_address();
    assert_eq!(network.listen(address).err().unwrap().kind(), ErrorKind::AddrInUse);

    let mut accept = listener.accept();
    assert!(reactor.block_on(runtime.timeout(MOMENT, &mut accept)).is_none());
    let client = TcpStream::connect(address).unwrap();
    reactor.block_on(runtime.sleep(MOMENT));
    drop(accept);
    assert_eq!(reactor.block_on(listener.accept()).unwrap().peer_address(), client.local_addr().unwrap());

    let mut accept = listener.accept();
    assert!(reactor.block_on(runtime.timeout(MOMENT, &mut accept)).is_none());
    drop(accept);
    drop(listener);
    drop(network.listen(address).unwrap());
    assert_eq!(reactor.block_on(network.connect(address)).err().unwrap().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn shutdown_fails_a_parked_read_and_a_blocked_write() {
    let reactor = Reactor::new().unwrap();
    let (near, _far) = accepted(&reactor);
    let flood = vec![Bytes::from(vec![0; 1 << 20]); 1024];
    let mut both = join(near.read(BytesMut::with_capacity(16)), near.write_all(flood));
    assert!(reactor.block_on(reactor.runtime().timeout(MOMENT, &mut both)).is_none());
    near.shutdown();
    let (read, write) = reactor.block_on(both);
    assert!(read.is_err() && write.is_err());
}

#[test]
fn a_stream_dropped_with_a_parked_read_closes_after_its_last_bytes() {
    let reactor = Reactor::new().unwrap();
    let (near, mut far) = accepted(&reactor);
    reactor.block_on(async {
        near.write_all(vec![Bytes::from_static(b"goodbye")]).await.unwrap();
        assert!(reactor.runtime().timeout(MOMENT, near.read(BytesMut::with_capacity(16))).await.is_none());
    });
    drop(near);
    let mut text = String::new();
    far.read_to_string(&mut text).unwrap();
    assert_eq!(text, "goodbye");
}

#[test]
fn a_closed_peer_ends_reads_and_fails_writes() {
    let reactor = Reactor::new().unwrap();
    let (near, mut far) = accepted(&reactor);
    far.write_all(b"last").unwrap();
    drop(far);
    reactor.block_on(async {
        let mut inbox = Inbox::new(near.clone());
        assert_eq!(inbox.take(4).await.unwrap(), "last");
        assert_eq!(inbox.take(1).await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
        while near.write_all(vec![Bytes::from_static(b"anyone?")]).await.is_ok() {}
    });
}

#[test]
fn parked_reads_do_not_hold_up_a_disk_and_end_with_the_reactor() {
    let reactor = Reactor::new().unwrap();
    let (_file, disk) = temporary_disk(&reactor);
    let pairs: Vec<_> = (0..300).map(|_| accepted(&reactor)).collect();
    let mut reads = join_all(pairs.iter().map(|(near, _)| near.read(BytesMut::with_capacity(16))));
    assert!(reactor.block_on(reactor.runtime().timeout(MOMENT, &mut reads)).is_none());
    assert_eq!(reactor.block_on(disk.read(0, 4096)).unwrap()[..], [0; 4096]);

    drop(reactor);
    let outcomes = Reactor::new().unwrap().block_on(reads);
    assert!(outcomes.iter().all(|read| read.as_ref().unwrap_err().raw_os_error() == Some(libc::ECANCELED)));
}

#[test]
fn long_runs_go_straight_to_their_buffers_and_leave_what_follows() {
    let (reactor, mut rng) = (Reactor::new().unwrap(), fastrand::Rng::with_seed(3));
    let ((near, mut far), mut sent) = (accepted(&reactor), vec![0; 16 << 20]);
    rng.fill(&mut sent);
    thread::scope(|scope| {
        scope.spawn(|| far.write_all(&sent).unwrap());
        reactor.block_on(async {
            let (mut inbox, mut rest) = (Inbox::new(near), &sent[..]);
            while !rest.is_empty() {
                let len = (rng.usize(..100) + [1, 40_000, 50_000, 1 << 20][rng.usize(..4)]).min(rest.len());
                let expected = rest.split_off(..len).unwrap();
                if rng.bool() {
                    let mut buffer = BytesMut::with_capacity(rng.usize(..2 * len));
                    buffer.extend_from_slice(b"kept");
                    inbox.copy_to(&mut buffer, len).await.unwrap();
                    assert!(buffer.strip_prefix(b"kept") == Some(expected));
                } else {
                    let run = inbox.take_aligned(len).await.unwrap();
                    assert!(run == expected);
                    assert!(len < 1 << 20 || run.as_ptr().addr().is_multiple_of(SECTOR_BYTES));
                }
            }
        });
    });
}

#[test]
fn a_busy_reactor_takes_in_waiting_input_before_a_batch_goes() {
    let reactor = Reactor::new().unwrap();
    let ((near, mut far), runtime) = (accepted(&reactor), reactor.runtime());
    let has_read = Rc::new(Cell::new(false));
    far.write_all(b"x").unwrap();
    let note = has_read.clone();
    runtime.spawn(async move { note.set(Inbox::new(near).take(1).await.is_ok()) });
    (0..20).for_each(|_| runtime.spawn(async {}));
    reactor.block_on(runtime.lull());
    assert!(has_read.get());
}

#[test]
fn a_chore_that_gives_way_lets_input_in() {
    let reactor = Reactor::new().unwrap();
    let ((near, mut far), runtime) = (accepted(&reactor), reactor.runtime());
    far.write_all(b"x").unwrap();
    let chore = pin!(async {
        for _ in 0..3 {
            runtime.give_way().await;
        }
    });
    let first = reactor.block_on(select(near.read(BytesMut::with_capacity(1)), chore));
    assert!(matches!(first, Either::Left((Ok(_), _))));
}
