//! Accepting connections, and deciding which of them are served.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::BTreeMap,
    fmt::Display,
    rc::{Rc, Weak},
    time::Duration,
};

use bytes::BytesMut;
use varve_io::{Inbox, Listener, LocalFuture, Runtime, Stream, Time, Usher};
use varve_types::NodeId;

use crate::{
    ENDPOINT_MARK, Endpoint, Identity, LinkError, Message,
    handshake::{self, Attempt, LinkId},
    session::{MAX_HANDLED_REQUESTS, Session},
    tls,
};

/// Longer than a dialler waits, so that it never cuts an honest handshake short.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(2);
/// One more closes the oldest, so silent connections cannot keep a real node out.
pub(crate) const MAX_STRANGERS: usize = 256;
/// An accept fails when descriptors or memory run out, which takes a moment to pass.
const ACCEPT_REST: Duration = Duration::from_millis(50);
/// Anyone can cause a refusal, and must not be able to fill the log.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Called in the order in which requests arrive. Its futures run side by side, each to its end even if the connection
/// dies.
pub type Handler = Rc<dyn Fn(Message) -> LocalFuture<'static, Message>>;

/// Finds the server of an endpoint that has a key and a handler of its own.
pub type Annex = Box<dyn Fn(&Endpoint) -> Option<Rc<Server>>>;

/// Answers other nodes' calls. A connection is not read while 1,024 of its requests or 16 MiB of them are being handled,
/// or 16 MiB of replies are unsent.
pub struct Server {
    runtime: Rc<dyn Runtime>,
    identity: Identity,
    handler: Handler,
    most_requests: usize,
    usher: OnceCell<Usher<Endpoint, BytesMut>>,
    annex: OnceCell<Annex>,
    arrivals: Cell<u64>,
    /// Connections that have not finished the handshake, in order of arrival.
    strangers: RefCell<BTreeMap<u64, Rc<dyn Stream>>>,
    newest: RefCell<BTreeMap<(NodeId, LinkId), Newest>>,
    quiet_until: Cell<Time>,
}

/// The only connection of a link that may still reach the handler.
struct Newest {
    number: u64,
    session: Weak<Session>,
}

struct Greeted {
    stream: Rc<dyn Stream>,
    inbox: Inbox,
    peer: NodeId,
    attempt: Attempt,
    has_tls: bool,
}

impl Server {
    pub fn new(runtime: Rc<dyn Runtime>, identity: Identity, handler: Handler) -> Rc<Self> {
        Self::with_limit(runtime, identity, handler, MAX_HANDLED_REQUESTS)
    }

    /// With fewer requests of a connection at once. Each may leave its reply unsent beyond the 16 MiB, so this is for large
    /// replies to callers that are not trusted to read them.
    pub fn with_limit(
        runtime: Rc<dyn Runtime>,
        identity: Identity,
        handler: Handler,
        most_requests: usize,
    ) -> Rc<Self> {
        let (usher, annex, arrivals, strangers, newest, quiet_until) = Default::default();
        Rc::new(Self {
            runtime,
            identity,
            handler,
            most_requests,
            usher,
            annex,
            arrivals,
            strangers,
            newest,
            quiet_until,
        })
    }

    /// Only the first counts. Without one, it serves every endpoint itself.
    pub fn set_usher(&self, usher: Usher<Endpoint, BytesMut>) {
        _ = self.usher.set(usher);
    }

    /// Only the first counts.
    pub fn set_annex(&self, annex: Annex) {
        _ = self.annex.set(annex);
    }

    /// Never returns. Dropping it closes the listener and leaves connections open.
    pub async fn serve(self: Rc<Self>, listener: Box<dyn Listener>) {
        loop {
            match listener.accept().await {
                Ok(stream) => self.admit(stream, BytesMut::new()),
                Err(error) => {
                    self.warn(format_args!("cannot accept a peer on {}: {error}", listener.local_address()));
                    self.runtime.sleep(ACCEPT_REST).await;
                }
            }
        }
    }

    /// Takes on a connection from which `received` has been read already.
    pub fn admit(self: &Rc<Self>, stream: Rc<dyn Stream>, received: BytesMut) {
        let (arrival, mut strangers) = (self.arrivals.replace(self.arrivals.get() + 1), self.strangers.borrow_mut());
        if strangers.len() == MAX_STRANGERS
            && let Some((_, oldest)) = strangers.pop_first()
        {
            oldest.shutdown();
        }
        strangers.insert(arrival, stream.clone());
        self.runtime.spawn(self.clone().attend(arrival, stream, received));
    }

    /// `None` if it has gone to another reactor or server.
    async fn greet(&self, mut stream: Rc<dyn Stream>, received: BytesMut) -> Result<Option<Greeted>, LinkError> {
        let mut inbox = Inbox::resume(stream.clone(), received);
        if inbox.peek(1).await? == [ENDPOINT_MARK] {
            let endpoint = inbox.peek(1 + size_of::<Endpoint>()).await?[1..].try_into().expect("one endpoint");
            if let Some(sibling) = self.usher.get().and_then(|usher| usher(&endpoint)) {
                sibling(stream, inbox.take_rest());
                return Ok(None);
            }
            inbox.skip(1 + size_of::<Endpoint>());
            if let Some(annex) = self.annex.get().and_then(|annex| annex(&endpoint)) {
                annex.admit(stream, inbox.take_rest());
                return Ok(None);
            }
        }
        let has_tls = inbox.peek(1).await? == [tls::HANDSHAKE_RECORD];
        if has_tls {
            stream = tls::accept(&self.identity.key, stream, inbox.take_rest()).await?;
            inbox = Inbox::new(stream.clone());
        } else if self.identity.needs_tls.get() {
            return Err(LinkError::Plaintext);
        }
        let (peer, attempt) = handshake::as_acceptor(&*self.runtime, &self.identity, &*stream, &mut inbox).await?;
        Ok(Some(Greeted { stream, inbox, peer, attempt, has_tls }))
    }

    async fn attend(self: Rc<Self>, arrival: u64, stream: Rc<dyn Stream>, received: BytesMut) {
        let address = stream.peer_address();
        let outcome = self.runtime.timeout(HANDSHAKE_DEADLINE, self.greet(stream, received)).await;
        self.strangers.borrow_mut().remove(&arrival);
        let Greeted { stream, inbox, peer, attempt, has_tls } =
            match outcome.unwrap_or(Err(LinkError::HandshakeTimeout(HANDSHAKE_DEADLINE))) {
                Ok(Some(dialler)) => dialler,
                Ok(None) => return,
                Err(cause) => return self.warn(format_args!("no handshake with {address}: {cause}")),
            };
        let session = Session::start(self.runtime.clone(), stream, self.most_requests);
        if !self.supersede(peer, attempt, &session) {
            return session.close();
        }
        match session.run(inbox, &self.handler, || !has_tls && self.identity.needs_tls.get()).await {
            cause @ (LinkError::Disconnected(_) | LinkError::Closed) => tracing::debug!(%peer, %cause, "peer left"),
            cause => self.warn(format_args!("closed the connection of node {peer} at {address}: {cause}")),
        }
        // An older connection may still be in its handshake, and must find that it has been superseded.
        self.runtime.sleep(HANDSHAKE_DEADLINE).await;
        let (mut newest, link) = (self.newest.borrow_mut(), (peer, attempt.link));
        if newest.get(&link).is_some_and(|newest| newest.number == attempt.number) {
            newest.remove(&link);
        }
    }

    /// Closes the link's older connection, whose delayed requests would otherwise follow newer ones. False if
    /// `session` is itself the older.
    fn supersede(&self, peer: NodeId, attempt: Attempt, session: &Rc<Session>) -> bool {
        let (mut newest, link) = (self.newest.borrow_mut(), (peer, attempt.link));
        if newest.get(&link).is_some_and(|newest| newest.number >= attempt.number) {
            return false;
        }
        let older = newest.insert(link, Newest { number: attempt.number, session: Rc::downgrade(session) });
        if let Some(older) = older.and_then(|older| older.session.upgrade()) {
            older.close();
        }
        true
    }

    fn warn(&self, event: impl Display) {
        let now = self.runtime.now();
        if now < self.quiet_until.get() {
            return tracing::debug!("{event}");
        }
        self.quiet_until.set(now + WARNING_INTERVAL);
        tracing::warn!("{event}");
    }
}
