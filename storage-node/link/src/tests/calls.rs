//! Honest nodes, under load and under faults.

use std::{io, io::ErrorKind};

use futures_util::{FutureExt, future::join_all};
use varve_io::{Listener, LocalFuture, Stream};
use varve_reactor::Reactor;

use super::*;
use crate::{
    MAX_HEAD_BYTES, MAX_PAYLOAD_BYTES,
    client::{MAX_UNANSWERED_BYTES, MAX_UNANSWERED_CALLS},
    session::{MAX_HANDLED_BYTES, MAX_HANDLED_REQUESTS},
};

fn echo_at_once() -> Handler {
    Rc::new(|request| Box::pin(async { request }))
}

#[test]
fn requests_arrive_in_call_order_and_each_gets_its_own_reply() {
    for seed in 0..10 {
        let pair = Pair::new(seed);
        let (link, runtime) = (pair.link(), pair.sim.runtime());
        let mut data = vec![0; 1 << 16];
        runtime.fill_secret(&mut data);
        let data = Bytes::from(data);
        let payload = |number: u32| data.slice(..(number as usize * 977) % data.len());
        let calls: Vec<_> = (0..300).map(|number| link.call(numbered(number, &payload(number)))).collect();
        let replies = pair.sim.block_on(join_all(calls.into_iter().rev()));
        for (number, reply) in (0..300).rev().zip(replies) {
            assert!(reply == Ok(numbered(number, &payload(number))));
        }
        assert_eq!(pair.arrived(), Vec::from_iter(0..300));
    }
}

#[test]
fn the_largest_message_passes_and_a_larger_one_fails_only_its_own_call() {
    let pair = Pair::without_server(0);
    pair.start_server(Rc::new(|mut request| {
        request.payload.push(Bytes::from_static(b"!"));
        Box::pin(async { request })
    }));
    let link = pair.link();
    let call = |head, payload| {
        let message = Message { head: vec![1; head].into(), payload: vec![vec![2; payload].into()] };
        pair.sim.block_on(link.call(message)).map(|reply| (reply.head.len(), reply.payload[0].len()))
    };
    assert!(matches!(call(MAX_HEAD_BYTES + 1, 0), Err(LinkError::TooLarge { .. })));
    assert!(matches!(call(0, MAX_PAYLOAD_BYTES + 1), Err(LinkError::TooLarge { .. })));
    assert_eq!(call(0, MAX_PAYLOAD_BYTES), Err(LinkError::ReplyTooLarge));
    assert_eq!(call(MAX_HEAD_BYTES, MAX_PAYLOAD_BYTES - 1), Ok((MAX_HEAD_BYTES, MAX_PAYLOAD_BYTES)));
}

#[test]
fn the_server_stops_reading_at_its_bounds() {
    for (payload_bytes, calls, admitted) in
        [(0, 3000, MAX_HANDLED_REQUESTS), ((1 << 20) - 4, 40, MAX_HANDLED_BYTES >> 20)]
    {
        let pair = Pair::new(1);
        let (link, payload) = (pair.link(), Bytes::from(vec![0; payload_bytes]));
        pair.echo.hold(true);
        let replies = join_all((0..calls).map(|number| link.call(numbered(number, &payload))));
        pair.wait(SECOND);
        assert_eq!(pair.arrived().len(), admitted);
        pair.echo.hold(false);
        assert!(pair.sim.block_on(replies).iter().all(Result::is_ok));
    }
}

#[test]
fn a_link_holds_a_bounded_amount_for_a_peer_that_does_not_answer() {
    for (payload_bytes, held) in [(0, MAX_UNANSWERED_CALLS), ((1 << 20) - 4, MAX_UNANSWERED_BYTES >> 20)] {
        let pair = Pair::new(2);
        let (link, payload) = (pair.link(), Bytes::from(vec![0; payload_bytes]));
        assert!((0..held).all(|_| link.call(numbered(0, &payload)).now_or_never().is_none()));
        assert_eq!(link.call(numbered(0, &payload)).now_or_never(), Some(Err(LinkError::Overloaded)));
    }
}

#[test]
fn a_crash_fails_calls_and_the_link_redials_after_a_rest() {
    let pair = Pair::without_server(3);
    let (server, link) = (pair.start_echo(), pair.link());
    pair.echo.hold(true);
    let call = link.call(ping(0));
    pair.wait(SECOND);
    server.crash();
    assert!(matches!(pair.sim.block_on(call), Err(LinkError::Disconnected(_))));
    let refused = pair.ping(&link, 1).unwrap_err();
    assert!(matches!(refused, LinkError::Unreachable { kind: ErrorKind::ConnectionRefused, .. }));

    pair.echo.hold(false);
    pair.start_echo();
    assert_eq!(link.call(ping(2)).now_or_never(), Some(Err(refused)));
    pair.wait(SECOND / 10);
    pair.ping(&link, 3).unwrap();
    assert_eq!(pair.arrived(), [0, 3]);
}

#[test]
fn a_partition_fails_every_call_at_the_first_deadline_and_then_the_dial() {
    let pair = Pair::new(4);
    let (link, runtime) = (pair.link(), pair.sim.runtime());
    pair.ping(&link, 0).unwrap();
    pair.wait(SECOND);
    pair.sim.cut(CLIENT, SERVER.ip());
    let start = runtime.now();
    drop(link.call(ping(1)));
    pair.wait(SECOND * 4);
    assert_eq!(pair.ping(&link, 2), Err(LinkError::Unanswered(SECOND * 5)));
    assert_eq!(pair.ping(&link, 3), Err(LinkError::HandshakeTimeout(SECOND)));
    assert_eq!(runtime.now() - start, SECOND * 6);
    pair.sim.heal(CLIENT, SERVER.ip());
    pair.wait(SECOND);
    pair.ping(&link, 4).unwrap();
    assert_eq!(pair.arrived(), [0, 1, 2, 4]);
}

#[test]
fn requests_left_on_an_old_connection_never_follow_those_of_a_new_one() {
    let pair = Pair::new(5);
    let link = pair.link();
    pair.echo.hold(true);
    let stuck = join_all((0..1100).map(|number| link.call(ping(number))));
    assert!(pair.sim.block_on(stuck).iter().all(Result::is_err));
    let fresh = link.call(ping(2000));
    pair.wait(SECOND);
    pair.echo.hold(false);
    pair.sim.block_on(fresh).unwrap();
    pair.wait(SECOND);
    assert_eq!(pair.arrived(), Vec::from_iter((0..1024).chain([2000])));
}

#[test]
fn two_links_of_one_node_do_not_disturb_each_other() {
    let pair = Pair::new(6);
    let (first, second) = (pair.link(), pair.link());
    pair.echo.hold(true);
    let calls = join_all([first.call(ping(0)), second.call(ping(1))]);
    pair.wait(SECOND);
    pair.echo.hold(false);
    assert_eq!(pair.sim.block_on(calls), [Ok(ping(0)), Ok(ping(1))]);
}

#[test]
fn dropping_a_link_fails_its_calls_and_their_handlers_still_finish() {
    let pair = Pair::new(7);
    let link = pair.link();
    pair.echo.hold(true);
    let call = link.call(ping(0));
    pair.wait(SECOND);
    drop(link);
    assert_eq!(pair.sim.block_on(call), Err(LinkError::Closed));
    let never_dialled = pair.link().call(ping(1));
    assert_eq!(pair.sim.block_on(never_dialled), Err(LinkError::Closed));
    pair.wait(SECOND * 10);
    pair.echo.hold(false);
    pair.wait(SECOND);
    assert_eq!(pair.echo.finished.get(), 1);
}

/// The simulator calls it a deadlock when no timer is set and no packet is under way.
#[test]
#[should_panic(expected = "nothing can make progress")]
fn an_idle_link_has_no_timer_and_no_traffic() {
    let pair = Pair::new(8);
    let link = pair.link();
    pair.ping(&link, 0).unwrap();
    pair.sim.block_on(std::future::pending::<()>());
}

struct FlakyListener {
    inner: Box<dyn Listener>,
    failures_left: Cell<u8>,
}

impl Listener for FlakyListener {
    fn local_address(&self) -> SocketAddr {
        self.inner.local_address()
    }

    fn accept(&self) -> LocalFuture<'_, io::Result<Rc<dyn Stream>>> {
        match self.failures_left.replace(self.failures_left.get().saturating_sub(1)) {
            0 => self.inner.accept(),
            _ => Box::pin(async { Err(io::Error::other("too many open files")) }),
        }
    }
}

#[test]
fn the_server_outlives_accept_errors() {
    let pair = Pair::without_server(9);
    let server = pair.sim.start_process(SERVER.ip());
    let listener = FlakyListener { inner: server.network().listen(SERVER).unwrap(), failures_left: Cell::new(3) };
    server.runtime().spawn(Server::new(server.runtime(), identity(2), echo_at_once()).serve(Box::new(listener)));
    pair.ping(&pair.link(), 0).unwrap();
}

#[test]
fn calls_work_on_the_real_reactor() {
    let reactor = Reactor::new().unwrap();
    let listener = reactor.network().listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let link =
        Link::new(reactor.runtime(), reactor.network(), identity(1), identity(2).node, listener.local_address(), None);
    reactor.runtime().spawn(Server::new(reactor.runtime(), identity(2), echo_at_once()).serve(listener));
    let mut data = vec![0; MAX_PAYLOAD_BYTES];
    reactor.runtime().fill_secret(&mut data);
    let data = Bytes::from(data);
    let request = |number: u32| numbered(number, &data.slice(..if number % 500 == 1 { data.len() } else { 4096 }));
    let replies = reactor.block_on(join_all((0..2000).map(|number| link.call(request(number)))));
    assert!((0..).zip(replies).all(|(number, reply)| reply == Ok(request(number))));
}
