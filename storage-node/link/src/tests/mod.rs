mod calls;
mod strangers;
mod tls;

use std::{
    cell::{Cell, RefCell},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use varve_io::Signal;
use varve_sim::{Process, Sim};
use varve_types::{ClusterId, NodeId, PeerKey};

use crate::{Handler, Identity, Link, LinkError, Message, Server};

const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2)), 7000);
const SECOND: Duration = Duration::from_secs(1);

fn identity(node: u8) -> Identity {
    Identity {
        cluster: ClusterId::from_bytes([9; 16]),
        node: NodeId::from_bytes([node; 16]),
        key: PeerKey([7; 32]),
        needs_tls: Rc::default(),
    }
}

fn numbered(number: u32, payload: &Bytes) -> Message {
    let payload = if payload.is_empty() { Vec::new() } else { vec![payload.clone()] };
    Message { head: Bytes::copy_from_slice(&number.to_le_bytes()), payload }
}

fn ping(number: u32) -> Message {
    numbered(number, &Bytes::new())
}

/// What the echoing server has seen, and a gate that holds its answers back.
#[derive(Default)]
struct Echo {
    arrived: RefCell<Vec<u32>>,
    finished: Cell<usize>,
    held: Cell<bool>,
    changed: Signal,
}

impl Echo {
    fn hold(&self, held: bool) {
        self.held.set(held);
        self.changed.notify();
    }
}

/// Node 1 calls node 2.
struct Pair {
    sim: Sim,
    client: Process,
    echo: Rc<Echo>,
}

impl Pair {
    fn without_server(seed: u64) -> Self {
        let sim = Sim::new(seed);
        Self { client: sim.start_process(CLIENT), sim, echo: Rc::default() }
    }

    fn new(seed: u64) -> Self {
        let pair = Self::without_server(seed);
        pair.start_echo();
        pair
    }

    fn start_server(&self, handler: Handler) -> Process {
        let server = self.sim.start_process(SERVER.ip());
        let listener = server.network().listen(SERVER).unwrap();
        server.runtime().spawn(Server::new(server.runtime(), identity(2), handler).serve(listener));
        server
    }

    /// Answers each request with itself, after a random delay.
    fn start_echo(&self) -> Process {
        let (echo, runtime) = (self.echo.clone(), self.sim.runtime());
        self.start_server(Rc::new(move |request| {
            echo.arrived.borrow_mut().push(u32::from_le_bytes(request.head[..4].try_into().unwrap()));
            let (echo, delay) = (echo.clone(), runtime.sleep(Duration::from_micros(runtime.random() % 1000)));
            Box::pin(async move {
                delay.await;
                echo.changed.wait_until(|| !echo.held.get()).await;
                echo.finished.update(|count| count + 1);
                request
            })
        }))
    }

    fn link_as(&self, identity: Identity, peer: NodeId) -> Link {
        Link::new(self.client.runtime(), self.client.network(), identity, peer, SERVER, None)
    }

    fn link(&self) -> Link {
        self.link_as(identity(1), identity(2).node)
    }

    fn ping(&self, link: &Link, number: u32) -> Result<(), LinkError> {
        self.sim.block_on(link.call(ping(number))).map(|reply| assert_eq!(reply, ping(number)))
    }

    fn wait(&self, span: Duration) {
        self.sim.block_on(self.sim.runtime().sleep(span));
    }

    fn arrived(&self) -> Vec<u32> {
        self.echo.arrived.borrow().clone()
    }
}
