//! The calling side. A link has at most one connection, and every call shares the fate of the one it was put on.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::select;
use tokio::sync::oneshot;
use varve_io::{Inbox, Network, Outbox, Runtime, Signal, Stream, Time};
use varve_types::NodeId;

use crate::{
    ENDPOINT_MARK, Endpoint, Identity, LinkError, Message,
    frame::{CallId, Incoming, Kind, Outgoing},
    handshake::{self, Attempt, Hello},
    tls,
};

/// For the connection and the handshake together.
const DIAL_DEADLINE: Duration = Duration::from_secs(1);
/// After a failed dial, calls fail at once for this long, so that a dead node costs few connects.
const DIAL_REST: Duration = Duration::from_millis(100);
/// Far beyond a healthy node's slowest answer. Callers that cannot wait this long turn to another node sooner.
const CALL_DEADLINE: Duration = Duration::from_secs(5);
/// What a frozen peer can make a link hold until that deadline. Far more than a server takes on at once.
pub(crate) const MAX_UNANSWERED_CALLS: usize = 65_536;
pub(crate) const MAX_UNANSWERED_BYTES: usize = 128 << 20;

type Outcome = Result<Message, LinkError>;

/// The way to one other node. It dials when it has a call to make, and dropping it fails the calls under way.
pub struct Link {
    route: Rc<Route>,
    attempt: Cell<Attempt>,
    connection: RefCell<Option<Rc<Connection>>>,
}

impl Link {
    pub fn new(
        runtime: Rc<dyn Runtime>,
        network: Rc<dyn Network>,
        identity: Identity,
        peer: NodeId,
        address: SocketAddr,
        endpoint: Option<Endpoint>,
    ) -> Self {
        let mut attempt = Attempt::default();
        runtime.fill_secret(&mut attempt.link);
        let route = Rc::new(Route { runtime, network, identity, peer, address, endpoint });
        Self { route, attempt: Cell::new(attempt), connection: RefCell::default() }
    }

    /// Queues the request at once, and never sends it twice. Dropping the future does not withdraw it.
    pub fn call(&self, message: Message) -> impl Future<Output = Result<Message, LinkError>> + 'static + use<> {
        let now = self.route.runtime.now();
        let queued = Outgoing::new(message).and_then(|request| self.connection(now)?.queue(request, now));
        async move { queued?.await.unwrap_or(Err(LinkError::Closed)) }
    }

    fn connection(&self, now: Time) -> Result<Rc<Connection>, LinkError> {
        if let Some(connection) = &*self.connection.borrow() {
            match &*connection.phase.borrow() {
                Phase::Dialling { .. } | Phase::Open(_) => return Ok(connection.clone()),
                Phase::Ended { cause, redial_at } if now < *redial_at => return Err(cause.clone()),
                Phase::Ended { .. } => {}
            }
        }
        self.attempt.update(|last| Attempt { number: last.number + 1, ..last });
        let connection = Connection::start(self.route.clone(), self.attempt.get());
        self.connection.replace(Some(connection.clone()));
        Ok(connection)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            connection.end(LinkError::Closed);
        }
    }
}

struct Route {
    runtime: Rc<dyn Runtime>,
    network: Rc<dyn Network>,
    identity: Identity,
    peer: NodeId,
    address: SocketAddr,
    endpoint: Option<Endpoint>,
}

impl Route {
    async fn dial(&self, attempt: Attempt) -> Result<(Rc<dyn Stream>, Inbox), LinkError> {
        let connected = self.network.connect(self.address).await;
        let stream =
            connected.map_err(|error| LinkError::Unreachable { kind: error.kind(), cause: error.to_string() })?;
        if let Some(endpoint) = &self.endpoint {
            stream.write_all(vec![[&[ENDPOINT_MARK], &endpoint[..]].concat().into()]).await?;
        }
        let stream = if self.identity.needs_tls.get() { tls::dial(&self.identity.key, stream).await? } else { stream };
        let mut inbox = Inbox::new(stream.clone());
        let hello = Hello::new(&*self.runtime, &self.identity, self.peer, attempt);
        handshake::as_dialler(&self.identity, &hello, &*stream, &mut inbox).await?;
        Ok((stream, inbox))
    }
}

enum Phase {
    Dialling { unsent: Vec<Bytes> },
    Open(Rc<Outbox>),
    Ended { cause: LinkError, redial_at: Time },
}

struct Call {
    deadline: Time,
    request_bytes: usize,
    caller: oneshot::Sender<Outcome>,
}

struct Connection {
    route: Rc<Route>,
    phase: RefCell<Phase>,
    /// Deadlines rise with the ids, so the first is always the next one due.
    unanswered: RefCell<BTreeMap<CallId, Call>>,
    unanswered_bytes: Cell<usize>,
    next_call: Cell<CallId>,
    called: Signal,
    ended: Signal,
}

impl Connection {
    fn start(route: Rc<Route>, attempt: Attempt) -> Rc<Self> {
        let connection = Rc::new(Self {
            route,
            phase: RefCell::new(Phase::Dialling { unsent: Vec::new() }),
            unanswered: RefCell::default(),
            unanswered_bytes: Cell::new(0),
            next_call: Cell::new(0),
            called: Signal::default(),
            ended: Signal::default(),
        });
        connection.spawn_until_ended(async move |connection| connection.dial_and_read(attempt).await);
        connection.spawn_until_ended(Self::watch_deadlines);
        connection
    }

    fn spawn_until_ended(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) -> Result<Infallible, LinkError> + 'static) {
        let connection = self.clone();
        self.route.runtime.spawn(async move {
            // Polled first, so that `work` never runs on an ended connection.
            let ended = connection.ended.wait_until(|| matches!(*connection.phase.borrow(), Phase::Ended { .. }));
            let failed = async {
                let Err(cause) = work(&connection).await;
                connection.end(cause);
            };
            select(pin!(ended), pin!(failed)).await;
        });
    }

    fn queue(&self, request: Outgoing, now: Time) -> Result<oneshot::Receiver<Outcome>, LinkError> {
        let mut unanswered = self.unanswered.borrow_mut();
        let request_bytes = request.body_bytes();
        let total_bytes = self.unanswered_bytes.get() + request_bytes;
        if unanswered.len() == MAX_UNANSWERED_CALLS || total_bytes > MAX_UNANSWERED_BYTES {
            return Err(LinkError::Overloaded);
        }
        let id = self.next_call.replace(self.next_call.get() + 1);
        match &mut *self.phase.borrow_mut() {
            Phase::Dialling { unsent } => unsent.extend(request.encode(Kind::Request, id)),
            Phase::Open(outbox) => request.send(Kind::Request, id, outbox),
            Phase::Ended { cause, .. } => return Err(cause.clone()),
        }
        let (caller, reply) = oneshot::channel();
        unanswered.insert(id, Call { deadline: now + CALL_DEADLINE, request_bytes, caller });
        self.unanswered_bytes.set(total_bytes);
        self.called.notify();
        Ok(reply)
    }

    async fn dial_and_read(&self, attempt: Attempt) -> Result<Infallible, LinkError> {
        let runtime = &self.route.runtime;
        let dialled = runtime.timeout(DIAL_DEADLINE, self.route.dial(attempt)).await;
        let (stream, mut inbox) = dialled.ok_or(LinkError::HandshakeTimeout(DIAL_DEADLINE))??;
        let outbox = Outbox::start_gathering(runtime, stream);
        if let Phase::Dialling { unsent } = self.phase.replace(Phase::Open(outbox.clone())) {
            unsent.into_iter().for_each(|part| outbox.send(part));
        }
        loop {
            let frame = Incoming::read_header(&mut inbox).await?;
            let reply = frame.read_body(&mut inbox).await?;
            let outcome = match frame.kind {
                Kind::Reply => Ok(reply),
                Kind::ReplyTooLarge => Err(LinkError::ReplyTooLarge),
                Kind::Request => return Err(LinkError::Malformed("a request in place of a reply")),
            };
            let call = self.unanswered.borrow_mut().remove(&frame.call);
            let call = call.ok_or(LinkError::Malformed("a reply to no call"))?;
            self.unanswered_bytes.update(|total| total - call.request_bytes);
            // The caller may have stopped waiting.
            let _ = call.caller.send(outcome);
        }
    }

    /// One timer serves all calls, and is not set again once none is unanswered.
    async fn watch_deadlines(&self) -> Result<Infallible, LinkError> {
        let runtime = &self.route.runtime;
        let next_deadline = || self.unanswered.borrow().first_key_value().map(|(_, call)| call.deadline);
        loop {
            let deadline = self.called.wait_for(next_deadline).await;
            if runtime.now() >= deadline {
                return Err(LinkError::Unanswered(CALL_DEADLINE));
            }
            runtime.sleep_until(deadline).await;
        }
    }

    fn end(&self, cause: LinkError) {
        let rest = match &*self.phase.borrow() {
            Phase::Ended { .. } => return,
            Phase::Dialling { .. } => DIAL_REST,
            Phase::Open(outbox) => {
                outbox.close();
                Duration::ZERO
            }
        };
        tracing::debug!(peer = %self.route.peer, address = %self.route.address, %cause, "link down");
        for call in self.unanswered.take().into_values() {
            let _ = call.caller.send(Err(cause.clone()));
        }
        self.phase.replace(Phase::Ended { cause, redial_at: self.route.runtime.now() + rest });
        self.ended.notify();
    }
}
