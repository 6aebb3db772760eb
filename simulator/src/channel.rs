//! What stands for gRPC: typed messages over a simulated stream, with the same keep-alive.
//!
//! The messages stay in memory, and one byte for each crosses the network. So they are delayed, held back and lost
//! exactly as that stream's bytes are.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use varve_io::{Inbox, Network, Outbox, Runtime, Stream};
use varve_types::timing::{CLIENT_PINGS, CONNECT_TIMEOUT, Pings, SERVER_PINGS};

const PING: &[u8] = &[0];
const MESSAGE: &[u8] = &[1];

type Queue<T> = Rc<RefCell<VecDeque<T>>>;
type Line<Up, Down> = (Queue<Up>, Queue<Down>);

/// Where a server finds the queues of a client that has connected.
pub(crate) struct Exchange<Up, Down> {
    lines: RefCell<BTreeMap<u64, Line<Up, Down>>>,
}

impl<Up, Down> Exchange<Up, Down> {
    pub(crate) fn new() -> Self {
        Self { lines: RefCell::default() }
    }

    pub(crate) async fn dial(
        &self,
        runtime: &Rc<dyn Runtime>,
        network: &dyn Network,
        address: SocketAddr,
    ) -> Option<(Sender<Up>, Receiver<Down>)> {
        let stream = runtime.timeout(CONNECT_TIMEOUT, network.connect(address)).await?.ok()?;
        let (line, up, down) = (runtime.random(), Queue::default(), Queue::default());
        self.lines.borrow_mut().insert(line, (up.clone(), down.clone()));
        stream.write_all(vec![line.to_le_bytes().to_vec().into()]).await.ok()?;
        Some(ends(runtime, stream.clone(), Inbox::new(stream), (up, down), CLIENT_PINGS))
    }

    pub(crate) async fn answer(
        &self,
        runtime: &Rc<dyn Runtime>,
        stream: Rc<dyn Stream>,
    ) -> Option<(Sender<Down>, Receiver<Up>)> {
        let mut inbox = Inbox::new(stream.clone());
        let line = runtime.timeout(CONNECT_TIMEOUT, inbox.take(8)).await?.ok()?;
        let (up, down) = self.lines.borrow_mut().remove(&u64::from_le_bytes(*line.first_chunk()?))?;
        Some(ends(runtime, stream, inbox, (down, up), SERVER_PINGS))
    }
}

fn ends<Out, In>(
    runtime: &Rc<dyn Runtime>,
    stream: Rc<dyn Stream>,
    inbox: Inbox,
    (outgoing, incoming): (Queue<Out>, Queue<In>),
    pings: Pings,
) -> (Sender<Out>, Receiver<In>) {
    let outbox = Outbox::start(&**runtime, stream);
    // Both ends send unasked, as often as the server would have asked.
    let (pinging, clock) = (outbox.clone(), runtime.clone());
    runtime.spawn(async move {
        while !pinging.is_closed() {
            clock.sleep(SERVER_PINGS.interval).await;
            pinging.send(Bytes::from_static(PING));
        }
    });
    (
        Sender { outbox: outbox.clone(), queue: outgoing },
        Receiver { runtime: runtime.clone(), inbox, outbox, queue: incoming, patience: pings.interval + pings.timeout },
    )
}

pub(crate) struct Sender<T> {
    outbox: Rc<Outbox>,
    queue: Queue<T>,
}

impl<T> Sender<T> {
    pub(crate) fn send(&self, message: T) {
        self.queue.borrow_mut().push_back(message);
        self.outbox.send(Bytes::from_static(MESSAGE));
    }
}

/// Dropping it hangs up.
pub(crate) struct Receiver<T> {
    runtime: Rc<dyn Runtime>,
    patience: Duration,
    inbox: Inbox,
    outbox: Rc<Outbox>,
    queue: Queue<T>,
}

impl<T> Receiver<T> {
    /// `None` once the other end has hung up or fallen silent.
    pub(crate) async fn next(&mut self) -> Option<T> {
        loop {
            let byte = self.runtime.timeout(self.patience, self.inbox.take(1)).await?.ok()?;
            if byte == MESSAGE {
                return self.queue.borrow_mut().pop_front();
            }
        }
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.outbox.close();
    }
}
