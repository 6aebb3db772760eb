//! A message on the wire: a fixed header, the head, then the payload. Integers are little-endian.

use bytes::Bytes;
use varve_io::{Inbox, Outbox};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use crate::{LinkError, MAX_HEAD_BYTES, MAX_PAYLOAD_BYTES, Message};

/// Pairs a reply with its request. Counts up from 0 on each connection.
pub(crate) type CallId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request = 1,
    Reply = 2,
    /// Takes the place of a reply that passes the limits.
    ReplyTooLarge = 3,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct WireHeader {
    pub(crate) call: U64,
    pub(crate) kind: U32,
    pub(crate) head_bytes: U32,
    pub(crate) payload_bytes: U32,
    pub(crate) head_crc: U32,
    /// Of the fields above. It stands apart from the head's, so that a damaged length is never waited for.
    pub(crate) header_crc: U32,
}

const HEADER_BYTES: usize = size_of::<WireHeader>();
const _: () = assert!(HEADER_BYTES == 28);

impl WireHeader {
    pub(crate) fn checksum(&self) -> U32 {
        crc32fast::hash(&self.as_bytes()[..HEADER_BYTES - 4]).into()
    }
}

/// A message that is known to be within the limits.
#[derive(Default)]
pub(crate) struct Outgoing {
    message: Message,
    payload_bytes: usize,
}

impl Outgoing {
    pub(crate) fn new(message: Message) -> Result<Self, LinkError> {
        let payload_bytes = message.payload.iter().map(Bytes::len).sum();
        check_limits(message.head.len(), payload_bytes)?;
        Ok(Self { message, payload_bytes })
    }

    pub(crate) fn body_bytes(&self) -> usize {
        self.message.head.len() + self.payload_bytes
    }

    pub(crate) fn encode(self, kind: Kind, call: CallId) -> impl Iterator<Item = Bytes> {
        let start = [self.header(kind, call).as_bytes(), &self.message.head].concat();
        std::iter::once(start.into()).chain(self.message.payload)
    }

    pub(crate) fn send(self, kind: Kind, call: CallId, outbox: &Outbox) {
        if HEADER_BYTES + self.message.head.len() > Outbox::SMALL_BYTES {
            return self.encode(kind, call).for_each(|part| outbox.send(part));
        }
        outbox.send_small(|out| {
            out.extend_from_slice(self.header(kind, call).as_bytes());
            out.extend_from_slice(&self.message.head);
        });
        self.message.payload.into_iter().for_each(|part| outbox.send(part));
    }

    fn header(&self, kind: Kind, call: CallId) -> WireHeader {
        let head = &self.message.head;
        let length = |bytes: usize| U32::new(bytes.try_into().expect("within the limits"));
        let mut header = WireHeader {
            call: call.into(),
            kind: (kind as u32).into(),
            head_bytes: length(head.len()),
            payload_bytes: length(self.payload_bytes),
            head_crc: crc32fast::hash(head).into(),
            header_crc: U32::ZERO,
        };
        header.header_crc = header.checksum();
        header
    }
}

/// A checked header, whose body is next in the stream.
pub(crate) struct Incoming {
    pub(crate) kind: Kind,
    pub(crate) call: CallId,
    head_bytes: usize,
    payload_bytes: usize,
    head_crc: u32,
}

impl Incoming {
    pub(crate) async fn read_header(inbox: &mut Inbox) -> Result<Self, LinkError> {
        let header = WireHeader::read_from_bytes(inbox.peek(HEADER_BYTES).await?).expect("exactly one header");
        inbox.skip(HEADER_BYTES);
        if header.header_crc != header.checksum() {
            return Err(LinkError::Malformed("a frame header with a wrong checksum"));
        }
        let kind = [Kind::Request, Kind::Reply, Kind::ReplyTooLarge]
            .into_iter()
            .find(|kind| *kind as u32 == header.kind.get())
            .ok_or(LinkError::Malformed("a frame of an unknown kind"))?;
        let (head_bytes, payload_bytes) = (header.head_bytes.get() as usize, header.payload_bytes.get() as usize);
        check_limits(head_bytes, payload_bytes)?;
        Ok(Self { kind, call: header.call.get(), head_bytes, payload_bytes, head_crc: header.head_crc.get() })
    }

    pub(crate) fn body_bytes(&self) -> usize {
        self.head_bytes + self.payload_bytes
    }

    pub(crate) async fn read_body(&self, inbox: &mut Inbox) -> Result<Message, LinkError> {
        let head = inbox.take(self.head_bytes).await?;
        if crc32fast::hash(&head) != self.head_crc {
            return Err(LinkError::Malformed("a message head with a wrong checksum"));
        }
        let body = match self.kind {
            Kind::Request => inbox.take_aligned(self.payload_bytes).await?,
            Kind::Reply | Kind::ReplyTooLarge => inbox.take(self.payload_bytes).await?,
        };
        Ok(Message { head, payload: if body.is_empty() { Vec::new() } else { vec![body] } })
    }
}

fn check_limits(head_bytes: usize, payload_bytes: usize) -> Result<(), LinkError> {
    if head_bytes > MAX_HEAD_BYTES || payload_bytes > MAX_PAYLOAD_BYTES {
        return Err(LinkError::TooLarge { head_bytes, payload_bytes });
    }
    Ok(())
}
