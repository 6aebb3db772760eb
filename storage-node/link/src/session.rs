//! One authenticated connection on the serving side.

use std::{cell::Cell, convert::Infallible, rc::Rc};

use varve_io::{Inbox, Outbox, Runtime, Signal, Stream};

use crate::{
    Handler, LinkError, MAX_HEAD_BYTES, MAX_PAYLOAD_BYTES, Message,
    frame::{CallId, Incoming, Kind, Outgoing},
};

/// Enough to keep several devices busy. Beyond these, TCP's window pushes back on the caller.
pub(crate) const MAX_HANDLED_REQUESTS: usize = 1024;
pub(crate) const MAX_HANDLED_BYTES: usize = 16 << 20;
const MAX_UNSENT_BYTES: u64 = 16 << 20;
const _: () = assert!(MAX_HEAD_BYTES + MAX_PAYLOAD_BYTES <= MAX_HANDLED_BYTES, "any one request must fit");

pub(crate) struct Session {
    runtime: Rc<dyn Runtime>,
    outbox: Rc<Outbox>,
    most_requests: usize,
    handled_requests: Cell<usize>,
    handled_bytes: Cell<usize>,
    changed: Signal,
}

impl Session {
    pub(crate) fn start(runtime: Rc<dyn Runtime>, stream: Rc<dyn Stream>, most_requests: usize) -> Rc<Self> {
        Rc::new(Self {
            outbox: Outbox::start(&*runtime, stream),
            runtime,
            most_requests,
            handled_requests: Cell::new(0),
            handled_bytes: Cell::new(0),
            changed: Signal::default(),
        })
    }

    /// Serves until the connection ends, and says why it did.
    pub(crate) async fn run(
        self: Rc<Self>,
        mut inbox: Inbox,
        handler: &Handler,
        lacks_tls: impl Fn() -> bool,
    ) -> LinkError {
        let Err(cause) = self.dispatch(&mut inbox, handler, lacks_tls).await;
        self.close();
        cause
    }

    /// No request reaches the handler after this, not even one that has been received.
    pub(crate) fn close(&self) {
        self.outbox.close();
        self.changed.notify();
    }

    async fn dispatch(
        self: &Rc<Self>,
        inbox: &mut Inbox,
        handler: &Handler,
        lacks_tls: impl Fn() -> bool,
    ) -> Result<Infallible, LinkError> {
        loop {
            let frame = Incoming::read_header(inbox).await?;
            if lacks_tls() {
                return Err(LinkError::Plaintext);
            }
            if frame.kind != Kind::Request {
                return Err(LinkError::Malformed("a reply in place of a request"));
            }
            let bytes = frame.body_bytes();
            self.changed.wait_until(|| self.outbox.is_closed() || self.has_room(bytes)).await;
            self.outbox.below(MAX_UNSENT_BYTES).await;
            let request = frame.read_body(inbox).await?;
            if self.outbox.is_closed() {
                return Err(LinkError::Closed);
            }
            self.handled_requests.update(|count| count + 1);
            self.handled_bytes.update(|total| total + bytes);
            let (session, reply) = (self.clone(), handler(request));
            self.runtime.spawn(async move { session.answer(frame.call, bytes, reply.await) });
        }
    }

    fn has_room(&self, bytes: usize) -> bool {
        self.handled_requests.get() < self.most_requests && self.handled_bytes.get() + bytes <= MAX_HANDLED_BYTES
    }

    fn answer(&self, call: CallId, request_bytes: usize, reply: Message) {
        match Outgoing::new(reply) {
            Ok(reply) => reply.send(Kind::Reply, call, &self.outbox),
            Err(_) => Outgoing::default().send(Kind::ReplyTooLarge, call, &self.outbox),
        }
        self.handled_requests.update(|count| count - 1);
        self.handled_bytes.update(|total| total - request_bytes);
        self.changed.notify();
    }
}
