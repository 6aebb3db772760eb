//! Why a call or a connection failed.

use std::{io, ops::RangeInclusive, time::Duration};

use varve_types::{ClusterId, NodeId};

use crate::{MAX_HEAD_BYTES, MAX_PAYLOAD_BYTES};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    #[error("cannot connect: {cause}")]
    Unreachable { kind: io::ErrorKind, cause: String },
    #[error("no connection and handshake within {0:?}")]
    HandshakeTimeout(Duration),
    #[error("the other end does not speak Varve's peer protocol")]
    NotAPeer,
    #[error("the other end speaks versions {theirs:?} of the peer protocol, and this node {ours:?}")]
    NoCommonVersion { ours: RangeInclusive<u16>, theirs: RangeInclusive<u16> },
    #[error("the other end belongs to cluster {theirs}, not {ours}")]
    WrongCluster { ours: ClusterId, theirs: ClusterId },
    #[error("a connection meant for node {meant} reached node {reached}")]
    WrongNode { meant: NodeId, reached: NodeId },
    #[error("the other end did not prove that it holds this node's peer key")]
    WrongKey,
    #[error("the other end does not use TLS, which this cluster requires")]
    Plaintext,
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("the connection was lost: {0}")]
    Disconnected(io::ErrorKind),
    #[error("a call went unanswered for {0:?}")]
    Unanswered(Duration),
    #[error("the other end sent {0}")]
    Malformed(&'static str),
    #[error(
        "a head of {head_bytes} bytes and a payload of {payload_bytes} pass the limits of {MAX_HEAD_BYTES} and \
         {MAX_PAYLOAD_BYTES}"
    )]
    TooLarge { head_bytes: usize, payload_bytes: usize },
    /// The request was handled.
    #[error("the reply was too large to send")]
    ReplyTooLarge,
    /// The request was not sent.
    #[error("too many calls already wait for this node")]
    Overloaded,
    #[error("the link was closed")]
    Closed,
}

impl From<io::Error> for LinkError {
    fn from(error: io::Error) -> Self {
        Self::Disconnected(error.kind())
    }
}
