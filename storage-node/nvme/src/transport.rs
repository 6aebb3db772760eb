//! PDUs over a stream, for both ends.

use std::{cell::Cell, io, rc::Rc, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use varve_io::{Inbox, Outbox, Runtime, Stream};

use crate::wire::pdu::{
    COMMON_BYTES, DIGEST_BYTES, Framing, Header, MAX_HEADER_BYTES, Pdu, Termination, Violation, data_digest,
};

/// Why a connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Broken {
    #[error(transparent)]
    Stream(#[from] io::Error),
    #[error(transparent)]
    Violation(#[from] Violation),
    #[error("the other end reported: {0}")]
    Terminated(Violation),
}

/// Whether data matched its digest. A mismatch fails one command, not the connection.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(crate) enum Integrity {
    Intact,
    Damaged,
}

pub(crate) struct Receiver {
    inbox: Inbox,
    pub(crate) framing: Framing,
    /// The latest header, which a termination quotes.
    header: Vec<u8>,
}

impl Receiver {
    pub(crate) fn new(stream: Rc<dyn Stream>) -> Self {
        Self::resume(stream, BytesMut::new())
    }

    /// Begins with what [`Receiver::take_rest`] gave.
    pub(crate) fn resume(stream: Rc<dyn Stream>, rest: BytesMut) -> Self {
        Self { inbox: Inbox::resume(stream, rest), framing: Framing::default(), header: Vec::new() }
    }

    pub(crate) fn take_rest(&mut self) -> BytesMut {
        self.inbox.take_rest()
    }

    /// The next header. The caller bounds the length of its data, and consumes that before it calls again.
    pub(crate) async fn next(&mut self) -> Result<Pdu, Broken> {
        let start = self.inbox.peek(COMMON_BYTES).await?;
        self.header.clear();
        self.header.extend_from_slice(start);
        let len = self.framing.header_len(start)?;
        let header = self.inbox.peek(len).await?;
        self.header.extend_from_slice(&header[COMMON_BYTES..len.min(MAX_HEADER_BYTES)]);
        let pdu = self.framing.decode(header)?;
        if let Header::HostTermination(termination) | Header::ControllerTermination(termination) = pdu.header {
            return Err(Broken::Terminated(termination.into()));
        }
        if pdu.data_offset > len {
            self.inbox.peek(pdu.data_offset).await?;
        }
        self.inbox.skip(pdu.data_offset);
        Ok(pdu)
    }

    /// Appends the PDU's data to `buffer`. Unlike a slice of the receive buffer, a copy pins only its own size.
    pub(crate) async fn copy_data(&mut self, pdu: &Pdu, buffer: &mut BytesMut) -> io::Result<Integrity> {
        let start = buffer.len();
        self.inbox.copy_to(buffer, pdu.data_len as usize).await?;
        self.check_digest(pdu, &buffer[start..]).await
    }

    /// The PDU's data, without a copy.
    pub(crate) async fn take_data(&mut self, pdu: &Pdu) -> io::Result<(Bytes, Integrity)> {
        let data = self.inbox.take(pdu.data_len as usize).await?;
        let integrity = self.check_digest(pdu, &data).await?;
        Ok((data, integrity))
    }

    pub(crate) async fn skip_data(&mut self, pdu: &Pdu) -> io::Result<()> {
        let len = pdu.data_len as usize + if pdu.data_digest { DIGEST_BYTES } else { 0 };
        self.inbox.peek(len).await?;
        self.inbox.skip(len);
        Ok(())
    }

    async fn check_digest(&mut self, pdu: &Pdu, data: &[u8]) -> io::Result<Integrity> {
        if !pdu.data_digest {
            return Ok(Integrity::Intact);
        }
        let intact = self.inbox.peek(DIGEST_BYTES).await? == data_digest(&[data]);
        self.inbox.skip(DIGEST_BYTES);
        Ok(if intact { Integrity::Intact } else { Integrity::Damaged })
    }
}

pub(crate) struct Sender {
    pub(crate) outbox: Rc<Outbox>,
    pub(crate) framing: Cell<Framing>,
    /// Nothing may follow a termination.
    terminating: Cell<bool>,
}

impl Sender {
    /// How long the other end gets to take a termination before the connection closes anyway.
    const TERMINATION_GRACE: Duration = Duration::from_secs(2);

    pub(crate) fn start(runtime: &(dyn Runtime + 'static), stream: Rc<dyn Stream>) -> Self {
        Self { outbox: Outbox::start(runtime, stream), framing: Cell::default(), terminating: Cell::new(false) }
    }

    /// Queues a PDU whose data is `parts`, joined, without copying them.
    pub(crate) fn send(&self, header: &Header, parts: &[Bytes]) {
        if self.terminating.get() {
            return;
        }
        let len = u32::try_from(parts.iter().map(Bytes::len).sum::<usize>()).expect("transfers are bounded");
        let needs_digest = self.outbox.send_small(|out| self.framing.get().encode(header, len, out));
        parts.iter().for_each(|part| self.outbox.send(part.clone()));
        if needs_digest {
            self.outbox.send_small(|out| out.put_slice(&data_digest(parts)));
        }
    }

    /// Queues a termination that quotes the offending header, as the last PDU of the connection.
    pub(crate) fn terminate(&self, header: fn(Termination) -> Header, violation: Violation, receiver: &Receiver) {
        self.send(&header(violation.into()), &[Bytes::copy_from_slice(&receiver.header)]);
        self.terminating.set(true);
    }

    /// Closes the connection, unless a termination has yet to leave; [`Sender::finish`] closes it then.
    pub(crate) fn close(&self) {
        if !self.terminating.get() {
            self.outbox.close();
        }
    }

    pub(crate) async fn finish(&self, runtime: &(dyn Runtime + 'static)) {
        if self.terminating.get() {
            runtime.timeout(Self::TERMINATION_GRACE, self.outbox.flushed()).await;
        }
        self.outbox.close();
    }
}
