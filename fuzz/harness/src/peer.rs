//! Someone in the middle of two real nodes, who lets their handshake pass and then says anything to either.
//!
//! The first step's action says how many of the handshake's three messages pass. Afterwards the nodes must get
//! through to each other again.

use std::{
    cell::Cell,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use varve_device::{DeviceError, Request, Response};
use varve_io::{Inbox, Outbox};
use varve_link::Identity;
use varve_peer::Peers;
use varve_sim::Sim;
use varve_types::{ClusterMap, DeviceEntry, NodeEntry, NodeId, PeerKey};

use crate::{
    Tally,
    device::{LABEL, blank_store, life_of_a_journal},
    input::{length, script, steps, take},
};

const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 1);
const MIDDLE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 2)), 1);

// A step's action: whom it is said to in the low bit, and one of these above it.
const TO_SERVER: u8 = 0;
const TO_CLIENT: u8 = 1;
const RAW: u8 = 0;
/// A call's number, a kind, the length of the payload, the head, and the payload.
const FRAMED: u8 = 1;
/// A frame header of which only the checksum is put right.
const HEADER: u8 = 2;
const WAIT: u8 = 3;

/// Who receives each message of the handshake, and its length.
const HANDSHAKE: [(u8, usize); 3] = [(TO_SERVER, 116), (TO_CLIENT, 148), (TO_SERVER, 32)];
const HEADER_BYTES: usize = 28;
const REQUEST: u8 = 1;
const REPLY: u8 = 2;
/// The client's calls that await an answer from the middle.
const CALLS: u8 = 2;

fn map(server_address: SocketAddr) -> ClusterMap {
    ClusterMap {
        nodes: [(LABEL.node, NodeEntry { name: "server".into(), peer_address: server_address, reactors: 1 })].into(),
        devices: [(
            LABEL.device,
            DeviceEntry { node: LABEL.node, size_bytes: 64 << 20, online: true, condemned: false },
        )]
        .into(),
        ..ClusterMap::default()
    }
}

pub(crate) fn run(input: &[u8]) -> Tally {
    let sim = Sim::new(1);
    let [server, middle, client] = [SERVER.ip(), MIDDLE.ip(), [10, 0, 0, 3].into()].map(|ip| sim.start_process(ip));
    let identity =
        |node| Identity { cluster: LABEL.cluster, node, key: PeerKey([9; 32]), needs_tls: Default::default() };
    let (_, store) = blank_store(&sim, &server);
    let serving = Peers::new(server.runtime(), server.network(), identity(LABEL.node), [store]);
    server.runtime().spawn(serving.server().serve(server.network().listen(SERVER).unwrap()));
    let calling = Peers::new(client.runtime(), client.network(), identity(NodeId::from_bytes([5; 16])), []);
    calling.set_map(map(MIDDLE));

    let (runtime, tally, mut steps) = (middle.runtime(), Rc::new(Cell::new(Tally::default())), steps(input));
    let passed = steps.next().map_or(0, |(action, _)| usize::from(action));
    sim.block_on(async {
        let listener = middle.network().listen(MIDDLE).unwrap();
        for _ in 0..CALLS {
            let (call, tally) = (calling.call(LABEL.device, Request::Room, Vec::new()), tally.clone());
            client.runtime().spawn(async move {
                let answered = call.await.is_ok();
                tally.update(|tally| tally.with(answered));
            });
        }
        let streams = [middle.network().connect(SERVER).await.unwrap(), listener.accept().await.unwrap()];
        let mut inboxes = streams.clone().map(Inbox::new);
        let outboxes = streams.map(|stream| Outbox::start(&*runtime, stream));
        for (receiver, len) in HANDSHAKE.into_iter().take(passed) {
            outboxes[usize::from(receiver)].send(inboxes[usize::from(1 - receiver)].take(len).await.unwrap());
        }
        let [from_server, _] = inboxes;
        if passed >= HANDSHAKE.len() {
            runtime.spawn(count_replies(from_server, tally.clone()));
        }
        runtime.sleep(Duration::from_millis(20)).await;

        for (action, mut rest) in steps {
            let outbox = &outboxes[usize::from(action & 1)];
            match action >> 1 & 3 {
                RAW => outbox.send(Bytes::copy_from_slice(rest)),
                HEADER => outbox.send(with_checksum(&take::<{ HEADER_BYTES - 4 }>(&mut rest)).into()),
                WAIT => runtime.sleep(Duration::from_millis(u64::from(take::<1>(&mut rest)[0]) * 25)).await,
                _ => outbox.send(frame(rest)),
            }
        }
        runtime.sleep(Duration::from_millis(500)).await;
        let tally = tally.get();

        calling.set_map(map(SERVER));
        calling.call(LABEL.device, Request::Room, Vec::new()).await.unwrap();
        tally
    })
}

async fn count_replies(mut inbox: Inbox, tally: Rc<Cell<Tally>>) {
    while let Ok(header) = inbox.take(HEADER_BYTES).await {
        let [head_bytes, payload_bytes] = [12, 16].map(|at| u32::from_le_bytes(take(&mut &header[at..])) as usize);
        let Ok(body) = inbox.take(head_bytes + payload_bytes).await else { return };
        let reply: Result<Response, DeviceError> = postcard::from_bytes(&body[..head_bytes]).unwrap();
        tally.update(|tally| tally.with(reply.is_ok()));
    }
}

fn with_checksum(fields: &[u8]) -> Vec<u8> {
    [fields, &crc32fast::hash(fields).to_le_bytes()].concat()
}

fn frame(mut rest: &[u8]) -> Bytes {
    let [call, kind, payload_bytes] = take(&mut rest);
    let (head, payload) = rest.split_at(rest.len().saturating_sub(payload_bytes.into()));
    let fields = [[call, 0, 0, 0], [0; 4], [kind, 0, 0, 0], length(head.len()), length(payload.len())];
    let fields = [fields.as_flattened(), &crc32fast::hash(head).to_le_bytes()].concat();
    [&with_checksum(&fields), rest].concat().into()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let framed = |receiver, call, kind, head: Vec<u8>, payload: &[u8]| {
        (FRAMED << 1 | receiver, [&[call, kind, length(payload.len())[0]][..], &head, payload].concat())
    };
    let requests = life_of_a_journal().into_iter().zip(0..).flat_map(|((request, payload), call)| {
        let head = postcard::to_stdvec(&(LABEL.device, request)).unwrap();
        [framed(TO_SERVER, call, REQUEST, head, &payload), (WAIT << 1, vec![2])]
    });
    let answers = [Response::Done, Response::Batches { lengths: vec![1, 2], damaged: false, next: None }];
    let replies = answers.into_iter().zip(0..CALLS).map(|(response, call)| {
        framed(TO_CLIENT, call, REPLY, postcard::to_stdvec(&Ok::<_, DeviceError>(response)).unwrap(), b"abc")
    });
    vec![script([(3, Vec::new())].into_iter().chain(replies).chain(requests))]
}
