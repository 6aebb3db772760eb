//! Ends that are misconfigured, broken or not Varve at all.

use futures_util::future::join;
use varve_io::{Inbox, Stream};
use zerocopy::{FromBytes, IntoBytes};

use super::*;
use crate::{
    frame::{Kind, Outgoing, WireHeader},
    handshake::{self, Attempt, HELLO_BYTES, Hello, PROOF_BYTES},
    server::MAX_STRANGERS,
};

/// One end of a connection, played by hand.
struct Raw<'a> {
    sim: &'a Sim,
    stream: Rc<dyn Stream>,
    inbox: Inbox,
}

impl<'a> Raw<'a> {
    fn new(sim: &'a Sim, stream: Rc<dyn Stream>) -> Self {
        Self { sim, inbox: Inbox::new(stream.clone()), stream }
    }

    fn connect(pair: &'a Pair) -> Self {
        Self::new(&pair.sim, pair.sim.block_on(pair.client.network().connect(SERVER)).unwrap())
    }

    fn authenticated(pair: &'a Pair, attempt: u64) -> Self {
        let mut raw = Self::connect(pair);
        let hello = hello(pair, attempt);
        pair.sim.block_on(handshake::as_dialler(&identity(1), &hello, &*raw.stream, &mut raw.inbox)).unwrap();
        raw
    }

    fn send(&self, bytes: &[u8]) {
        self.sim.block_on(self.stream.write_all(vec![Bytes::copy_from_slice(bytes)])).unwrap();
    }

    fn take(&mut self, len: usize) -> Bytes {
        self.sim.block_on(self.inbox.take(len)).unwrap()
    }

    #[track_caller]
    fn assert_closed_within(mut self, span: Duration) {
        let read = self.sim.block_on(self.sim.runtime().timeout(span, self.inbox.take(1)));
        assert!(matches!(read, Some(Err(_))), "{read:?}");
    }
}

fn hello(pair: &Pair, number: u64) -> Hello {
    Hello::new(&*pair.sim.runtime(), &identity(1), identity(2).node, Attempt { link: [5; 16], number })
}

fn frame(kind: Kind, call: u64) -> Vec<u8> {
    Outgoing::new(ping(1)).unwrap().encode(kind, call).flatten().collect()
}

/// A frame whose header is changed, and then given the right checksum.
fn forged(kind: Kind, change: impl FnOnce(&mut WireHeader)) -> Vec<u8> {
    let bytes = frame(kind, 0);
    let (mut header, head) = WireHeader::read_from_prefix(&bytes).unwrap();
    change(&mut header);
    header.header_crc = header.checksum();
    [header.as_bytes(), head].concat()
}

/// Frames that are out of bounds, and a good frame with each of its bytes damaged in turn.
fn bad_frames(kind: Kind) -> Vec<Vec<u8>> {
    let mut frames = vec![
        forged(kind, |header| header.head_bytes = ((1 << 20) + 1).into()),
        forged(kind, |header| header.payload_bytes = u32::MAX.into()),
        forged(kind, |header| header.kind = 77.into()),
    ];
    for index in 0..frame(kind, 0).len() {
        let mut damaged = frame(kind, 0);
        damaged[index] ^= 0x10;
        frames.push(damaged);
    }
    frames
}

#[test]
fn a_wrong_key_cluster_or_node_is_named_and_never_served() {
    let pair = Pair::new(0);
    let refusal = |identity, peer| pair.ping(&pair.link_as(identity, peer), 0).unwrap_err();
    let (server, other_cluster) = (identity(2), ClusterId::from_bytes([8; 16]));
    assert_eq!(refusal(Identity { key: PeerKey([8; 32]), ..identity(1) }, server.node), LinkError::WrongKey);
    assert_eq!(
        refusal(Identity { cluster: other_cluster, ..identity(1) }, server.node),
        LinkError::WrongCluster { ours: other_cluster, theirs: server.cluster }
    );
    let meant = identity(3).node;
    assert_eq!(refusal(identity(1), meant), LinkError::WrongNode { meant, reached: server.node });
    assert_eq!(pair.arrived(), []);
}

#[test]
fn versions_must_overlap() {
    let pair = Pair::new(1);
    let mut newer = hello(&pair, 1);
    newer.highest_version = 9.into();
    let mut raw = Raw::connect(&pair);
    pair.sim.block_on(handshake::as_dialler(&identity(1), &newer, &*raw.stream, &mut raw.inbox)).unwrap();
    raw.send(&frame(Kind::Request, 0));
    assert_eq!(raw.take(32), frame(Kind::Reply, 0));

    newer.lowest_version = 2.into();
    let mut raw = Raw::connect(&pair);
    raw.send(newer.as_bytes());
    raw.take(HELLO_BYTES);
    raw.assert_closed_within(SECOND);
}

#[test]
fn a_recorded_handshake_fools_neither_end() {
    let pair = Pair::new(2);
    let tap_process = pair.sim.start_process([192, 0, 2, 3].into());
    let tap = tap_process.network().listen(([0; 4], 0).into()).unwrap();
    let link = Link::new(
        pair.client.runtime(),
        pair.client.network(),
        identity(1),
        identity(2).node,
        tap.local_address(),
        None,
    );
    let accept = || Raw::new(&pair.sim, pair.sim.block_on(tap.accept()).unwrap());

    let call = link.call(ping(1));
    let (mut client, mut server) = (accept(), Raw::connect(&pair));
    let client_hello = client.take(HELLO_BYTES);
    server.send(&client_hello);
    let server_answer = server.take(HELLO_BYTES + PROOF_BYTES);
    client.send(&server_answer);
    let client_proof = client.take(PROOF_BYTES);
    drop((client, server));
    assert!(pair.sim.block_on(call).is_err());

    for reflect in [false, true] {
        let mut server = Raw::connect(&pair);
        server.send(&client_hello);
        let answer = server.take(HELLO_BYTES + PROOF_BYTES);
        let proof = if reflect { &answer[HELLO_BYTES..] } else { &client_proof };
        server.send(&[proof, &frame(Kind::Request, 0)].concat());
        server.assert_closed_within(SECOND);
    }
    assert_eq!(pair.arrived(), []);

    let call = link.call(ping(1));
    let mut client = accept();
    client.take(HELLO_BYTES);
    client.send(&server_answer);
    assert_eq!(pair.sim.block_on(call), Err(LinkError::WrongKey));
}

#[test]
fn garbage_and_silence_get_a_closed_socket_while_real_nodes_carry_on() {
    let pair = Pair::new(3);
    let garbage = Raw::connect(&pair);
    garbage.send(b"GET / HTTP/1.1\r\n");
    garbage.assert_closed_within(SECOND / 10);

    let mut silent: Vec<_> = (0..=MAX_STRANGERS).map(|_| Raw::connect(&pair)).collect();
    silent.remove(0).assert_closed_within(SECOND / 10);
    pair.ping(&pair.link(), 0).unwrap();
    pair.wait(SECOND * 2);
    silent.into_iter().for_each(|raw| raw.assert_closed_within(Duration::ZERO));
}

#[test]
fn a_bad_request_closes_its_connection_and_reaches_no_handler() {
    let pair = Pair::new(4);
    for (attempt, bytes) in (1..).zip(bad_frames(Kind::Request).into_iter().chain([frame(Kind::Reply, 0)])) {
        let raw = Raw::authenticated(&pair, attempt);
        raw.send(&bytes);
        raw.assert_closed_within(SECOND / 10);
    }
    pair.ping(&pair.link(), 0).unwrap();
    assert_eq!(pair.arrived(), [0]);
}

#[test]
fn a_bad_reply_fails_the_call() {
    let pair = Pair::without_server(5);
    let listener = pair.sim.start_process(SERVER.ip()).network().listen(SERVER).unwrap();
    let (link, runtime) = (pair.link(), pair.sim.runtime());
    for bytes in bad_frames(Kind::Reply).into_iter().chain([frame(Kind::Request, 0), frame(Kind::Reply, 9)]) {
        let call = link.call(ping(0));
        let mut raw = Raw::new(&pair.sim, pair.sim.block_on(listener.accept()).unwrap());
        pair.sim.block_on(handshake::as_acceptor(&*runtime, &identity(2), &*raw.stream, &mut raw.inbox)).unwrap();
        raw.send(&bytes);
        assert!(matches!(pair.sim.block_on(call), Err(LinkError::Malformed(_) | LinkError::TooLarge { .. })));
    }

    let (outcome, _silent) = pair.sim.block_on(join(link.call(ping(0)), listener.accept()));
    assert_eq!(outcome, Err(LinkError::HandshakeTimeout(SECOND)));
}

#[test]
fn an_older_connection_that_authenticates_late_is_not_served() {
    let pair = Pair::new(6);
    drop(Raw::authenticated(&pair, 2));
    pair.wait(SECOND);
    let late = Raw::authenticated(&pair, 1);
    late.send(&frame(Kind::Request, 0));
    late.assert_closed_within(SECOND / 10);
    assert_eq!(pair.arrived(), []);
}

#[test]
fn a_caller_that_reads_no_replies_is_not_read_either() {
    let pair = Pair::without_server(7);
    let (handled, reply) = (Rc::new(Cell::new(0)), numbered(0, &vec![0; 4 << 20].into()));
    let count = handled.clone();
    pair.start_server(Rc::new(move |_| {
        count.update(|count| count + 1);
        Box::pin(std::future::ready(reply.clone()))
    }));
    let raw = Raw::authenticated(&pair, 1);
    for call in 0..20 {
        raw.send(&frame(Kind::Request, call));
        pair.wait(SECOND);
    }
    assert_eq!(handled.get(), 4);
}
